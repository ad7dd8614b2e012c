"""Measure the wall time and peak memory of a command and its descendants."""

import contextlib
import subprocess
import time
from dataclasses import dataclass, field

import psutil


@dataclass
class ResourceUsage:
    exit_status: int = 0
    seconds: float = 0
    largest_process_bytes: int = 0
    total_bytes: list[int] = field(default_factory=list)  # RSS at each sample


def measure_command(arguments, **options):
    usage, start_time = ResourceUsage(), time.perf_counter()
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, **options)
    while True:
        with contextlib.suppress(psutil.Error):
            sizes = [
                member.memory_info().rss for member in (process, *process.children(recursive=True))
            ]
            usage.total_bytes.append(sum(sizes))
            usage.largest_process_bytes = max(usage.largest_process_bytes, *sizes)
        with contextlib.suppress(psutil.TimeoutExpired):
            usage.exit_status = process.wait(0.2)
            usage.seconds = time.perf_counter() - start_time
            return usage
