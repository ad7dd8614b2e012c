"""Inject faults into a CLI run, to detect lost or repeated work."""

import contextlib
import os
import signal
import subprocess
import time

import psutil

from tests.support import slides
from tests.support.outputs import build_command, build_model_options

WORKER_COUNT = 2


def write_cohort(directory):
    """Write one slide of nine blocks and two slides of one block."""
    pixels = slides.paint_box(slides.make_background(2400, 2400), (50, 50, 2350, 2350))
    slides.paint_box(pixels, (500, 400, 1500, 1300), slides.PURPLE)
    slides.write_svs_slide(directory / "a-large.svs", pixels[:1800], mpp=2.4)
    slides.write_svs_slide(directory / "b.svs")
    slides.write_svs_slide(directory / "c.svs", slides.make_section()[::-1])
    return directory


def start_run(cohort, output_directory, models, **options):
    # A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments = build_command(
        "run",
        cohort,
        "-o",
        output_directory,
        "--workers",
        WORKER_COUNT,
        *build_model_options(models),
    )
    return subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True,
        start_new_session=True, **options,
    )  # fmt: skip


def wait_for_exit(process, timeout_s=300):
    _, stderr = process.communicate(timeout=timeout_s)
    return process.returncode, stderr


def get_finished_blocks(output_directory):
    """Return each status chunk's inode and mtime. Rescoring changes them; publishing does not."""
    block_ids = set()
    for directory, _, names in os.walk(output_directory):
        for name in names if directory.endswith("tiles.zarr/status") else []:
            if name.replace(".", "").isdigit():
                with contextlib.suppress(FileNotFoundError):
                    stat = os.stat(f"{directory}/{name}")  # noqa: PTH116
                    block_ids.add((stat.st_ino, stat.st_mtime_ns))
    return block_ids


def wait_for_blocks(process, output_directory, count):
    while len(get_finished_blocks(output_directory)) < count and process.poll() is None:
        time.sleep(0.02)


def get_workers(process):
    """Return the worker processes, which are the children of the fork server."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children():
            if "forkserver" in " ".join(child.cmdline()):
                return child.children()
    return []


def inject_fault(process, fault):
    """Inject `fault`, and return False if its target process no longer exists."""
    if process.poll() is not None:
        return False
    if fault == "kill worker":
        if not (workers := get_workers(process)):
            return False
        workers[0].kill()
    elif fault == "kill run":
        os.killpg(process.pid, signal.SIGKILL)
    elif fault == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal({"kill main": signal.SIGKILL, "sigterm": signal.SIGTERM}[fault])
    return True
