"""Time whole processes side by side, and compare reduced precision with float32."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import get_directories, print_table, select_median_cost, time_process
from explain.methods.heatmaps import compute_siou, select_class_maps
from slidemaps.results.tile_store import open_tile_store
from tests.support.resource_usage import ResourceUsage
from tiling.grid import TileStatus

_REPEATS = 3
_SINGLE_RUN_MIN_S = 10  # a run this long is timed once


@dataclass
class TimedCommand:
    title: str
    arguments: list[object]
    output_directory: Path  # emptied before each run
    table: Path  # output CSV with one row per tile or image
    environment: dict[str, str] = field(default_factory=dict)

    def run(self) -> ResourceUsage:
        return time_process(
            self.arguments, self.output_directory, env=os.environ | self.environment
        )

    def count_tiles(self) -> int:
        rows = pd.read_csv(self.table)
        return int((rows["status"] == "ok").sum()) if "status" in rows else len(rows)


def compare_commands(
    title: str, candidates: list[TimedCommand], baselines: list[TimedCommand]
) -> None:
    """Time the commands interleaved, and print a column of throughput ratios per baseline."""
    commands = [*candidates, *baselines]
    costs: list[list[ResourceUsage]] = [[] for _ in commands]
    for _ in range(_REPEATS):
        for command, samples in zip(commands, costs, strict=True):
            if not samples or samples[0].seconds < _SINGLE_RUN_MIN_S:
                samples.append(command.run())
    medians = [select_median_cost(samples) for samples in costs]
    rates = [
        command.count_tiles() / cost.seconds
        for command, cost in zip(commands, medians, strict=True)
    ]
    ratio_headings = [f"× {baseline.title}" for baseline in baselines]
    print_table(
        [title, "tiles", "seconds", "tiles/s", *ratio_headings, "peak GB"],
        (
            [
                command.title, command.count_tiles(), f"{cost.seconds:.1f}", f"{rate:.1f}",
                *(f"{rate / base:.2f}" for base in rates[len(candidates) :]),
                f"{max(cost.total_bytes) / 1e9:.2f}",
            ]
            for command, cost, rate in zip(commands, medians, rates, strict=True)
        ),
    )  # fmt: skip


def get_output_directory(benchmark_name: str, title: str) -> Path:
    return get_directories()[1] / "races" / benchmark_name / "".join(filter(str.isalnum, title))


def print_agreement(exact: TimedCommand, *reduced: TimedCommand) -> None:
    """Compare each of `reduced` with the float32 run `exact`, over all scored tiles."""
    header = ["against float32", "in", "scored again", "same label", "mean Δp", "heatmap sIoU"]
    print_table(
        header,
        ([command.title, *_measure_agreement(exact.table, command.table)] for command in reduced),
    )


def _measure_agreement(*tables: Path) -> list[str]:
    exact, reduced = (pd.read_csv(table).query("status == 'ok'") for table in tables)
    provenance = json.loads(tables[1].with_name("summary.json").read_text())["provenance"]
    stores, overlaps = [open_tile_store(table.with_name("tiles.zarr")) for table in tables], []
    for index, model in enumerate(provenance["models"]):
        maps = (
            store.read_heatmaps(index)[store.read_status() == TileStatus.OK] for store in stores
        )
        method, is_malignant = model["heatmap"]["method"], exact.label == "malignant"
        overlaps.append(
            np.nanmean(compute_siou(*(select_class_maps(method, m, is_malignant) for m in maps)))
        )
    return [
        provenance["precision"],
        f"{provenance['tiles_in_float32'] / len(exact):.1%}",
        f"{(exact.label == reduced.label).mean():.2%}",
        f"{(exact.p_malignant - reduced.p_malignant).abs().mean():.4f}",
        f"{min(overlaps):.3f}",
    ]
