"""Scaling with slide count, slide size and worker count, and the scheduler's overhead."""

import functools
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import get_directories, print_table, time_process
from benchmarks.mosaics import write_mosaic
from benchmarks.speed import write_full_size_slide
from models.bundle.loader import find_bundles
from slidemaps.cluster.dispatcher import Dispatcher, Task, TaskGenerator
from slidemaps.cluster.workers import ClusterOptions, DaskWorkers, WorkerRequirements
from slidemaps.pipeline.job import RunSettings
from tests.support import slides
from tests.support.bundles import save_darkness_pair
from tests.support.outputs import build_command
from wsi.geometry import SizePx

HUGE_SLIDE_SIZE = SizePx(200_000, 100_000)


@functools.cache
def prepare_tiny_model() -> list[object]:
    work = get_directories()[1]
    options = ["--model", save_darkness_pair(work / "tiny")[0].directory]
    time_process(
        build_command(
            "run", slides.write_svs_slide(work / "warm.svs"), "-o", work / "out", *options
        ),
        work / "out",
    )
    return options


def benchmark_many_slides() -> str:
    work = get_directories()[1]
    content = slides.write_svs_slide(work / "small.svs").read_bytes()
    (directory := work / "thousand").mkdir(exist_ok=True)
    for index in range(1000):
        corrupt = [b"", b"no slide", content[: len(content) // 2], bytes(5000)][index // 50 % 4]
        (directory / f"{index:04}.svs").write_bytes(corrupt if index % 50 == 7 else content)
    out = work / "out"
    cost = time_process(
        build_command("run", directory, "-o", out, *prepare_tiny_model()), out, expected_status=1
    )
    table = pd.read_csv(out / "slides.csv")
    quarters = [f"{max(part) / 1e9:.2f}" for part in np.array_split(cost.total_bytes, 4)]
    rerun = time_process(
        build_command("run", directory, "-o", out, *prepare_tiny_model()), expected_status=1
    )
    return (
        f"{(table.status == 'done').sum()} done and {table.error.notna().sum()} explained in "
        f"{cost.seconds:.0f} s; peak GB by quarter {', '.join(quarters)}; "
        f"again in {rerun.seconds:.1f} s"
    )


def benchmark_huge_slide(copies: int) -> tuple[int, float, float]:
    data, work = get_directories()
    source, out = data / "slides/breast-40x-crop.svs", work / "out"
    slide = write_mosaic(work / f"huge-{copies}.svs", source, HUGE_SLIDE_SIZE, copies)
    cost = time_process(build_command("run", slide, "-o", out, *prepare_tiny_model()), out)
    tiles = len(pd.read_csv(out / slide.name / "tiles.csv"))
    return tiles, cost.seconds, cost.largest_process_bytes / 1e9


def benchmark_two_workers() -> str:
    out, seconds = get_directories()[1] / "out", []
    for workers in (1, 2):
        arguments = build_command("run", write_full_size_slide(), "-o", out, "--workers", workers)
        seconds.append(
            time_process(arguments, out, env=os.environ | {"SLIDEMAPS_THREADS": "1"}).seconds
        )
    return f"{seconds[0]:.1f} s on one, {seconds[1]:.1f} s on two: {seconds[0] / seconds[1]:.2f}×"


def measure_scheduler_overhead() -> str:
    """Measure CPU time per block-sized task in the main process, which runs the scheduler."""
    settings = RunSettings(tuple(find_bundles(None)), 0, 0.5, "cpu", "auto", 60)
    workers = DaskWorkers(
        ClusterOptions(workers=2), WorkerRequirements(lambda: "cpu", 0), get_directories()[1]
    )

    def time_tasks(count: int) -> float:
        def generate_tasks() -> TaskGenerator:
            yield [Task(id, (settings,))] * count

        started = time.process_time()
        Dispatcher(workers, 60).run([generate_tasks()])
        return time.process_time() - started

    time_tasks(20)
    cost = f"{time_tasks(2000) / 2:.1f} ms"
    workers.close()
    return cost


def main(work: Path) -> None:
    small, large = benchmark_huge_slide(10), benchmark_huge_slide(100)
    print_table(
        ["case", "result"],
        [
            ["1,000 small slides, 20 broken", benchmark_many_slides()],
            *(
                [
                    f"200,000 × 100,000 px, {tiles:,} tiles",
                    f"{seconds:.1f} s, {gb:.2f} GB a process",
                ]
                for tiles, seconds, gb in (small, large)
            ),
            ["single-threaded workers", benchmark_two_workers()],
            ["scheduler, per block", measure_scheduler_overhead()],
        ],
    )
    shutil.rmtree(work / "out")


if __name__ == "__main__":
    main(get_directories()[1])
