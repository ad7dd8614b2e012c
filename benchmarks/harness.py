"""Shared benchmark helpers: command-line arguments, process timing and table output."""

import functools
import shutil
import statistics
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tests.support.outputs import build_command
from tests.support.resource_usage import ResourceUsage, measure_command


@functools.cache
def get_directories() -> tuple[Path, Path]:
    """Return the DATA and WORK directories from the command line."""
    data, work = (Path(argument).resolve() for argument in sys.argv[1:3])
    work.mkdir(parents=True, exist_ok=True)
    return data, work


def extract_dataset(name: str) -> Path:
    data, work = get_directories()
    if not (work / name).exists():
        with zipfile.ZipFile(data / f"{name}.zip") as archive:
            archive.extractall(work)
    return work / name


def run_slidemaps(*arguments: object) -> None:
    subprocess.run(build_command(*arguments), check=True)


def ensure_bundle(bundle: Path, *arguments: object) -> Path:
    """Run the command that creates `bundle`, unless it already exists."""
    if not (bundle / "card.json").exists():
        run_slidemaps(*arguments, "-o", bundle)
    return bundle


def time_process(
    arguments: Sequence[object],
    output_directory: Path | None = None,
    expected_status: int = 0,
    **options: object,
) -> ResourceUsage:
    """Delete `output_directory`, then measure a subprocess from start to exit."""
    if output_directory:
        shutil.rmtree(output_directory, ignore_errors=True)
    log = get_directories()[1] / "last.log"
    with log.open("w") as log_file:
        cost = measure_command(list(map(str, arguments)), stderr=log_file, **options)
    if cost.exit_status != expected_status:
        raise SystemExit(f"{arguments} exited with {cost.exit_status}:\n{log.read_text()[-2000:]}")
    return cost


def select_median_cost(costs: Sequence[ResourceUsage]) -> ResourceUsage:
    median_s = statistics.median_low(cost.seconds for cost in costs)
    return next(cost for cost in costs if cost.seconds == median_s)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for cells in rows:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
