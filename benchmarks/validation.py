"""`validate` on BCSS's regions against their masks, and its cost on a cohort of 200 slides."""

import json
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from benchmarks.harness import (
    extract_dataset,
    get_directories,
    print_table,
    run_slidemaps,
    time_process,
)
from slidemaps.api import SlideResult, open_results
from tests.support.outputs import build_command
from tests.support.slides import make_feature, write_geojson

BCSS_MPP = 0.8
COHORT_SIZES = (50, 200)
METRIC_NAMES = ("dice", "iou", "sensitivity", "specificity")
_COPIED_STORES = ("tiles.zarr", "maps.zarr")


def validate_bcss() -> None:
    work = get_directories()[1]
    regions = extract_dataset("more-breast").with_name("bcss")
    run_directory, report_directory = work / "bcss-maps", work / "bcss-validated"
    run_slidemaps(
        "run", *sorted(regions.glob("*.jpg")), "--mpp", BCSS_MPP, "-o", run_directory, "--overwrite"
    )
    run_slidemaps(
        "validate", run_directory, "-o", report_directory, "--annotations", regions / "masks"
    )
    rows = pd.read_csv(report_directory / "by-slide.csv").to_dict("records")
    metrics = json.loads((report_directory / "metrics.json").read_text())
    rows.append(metrics | {"slide": "pooled"})
    cells = ([row["slide"], *(f"{row[name]:.3f}" for name in METRIC_NAMES)] for row in rows)
    print_table(["BCSS region", *METRIC_NAMES], cells)
    print_table(
        ["map", *metrics["heatmaps"]["attribution"]],
        ([name, *(round(v, 3) for v in m.values())] for name, m in metrics["heatmaps"].items()),
    )


def generate_annotations(result: SlideResult, rng: np.random.Generator) -> list[dict]:
    """Generate twelve polygons of 1,000 vertices on tissue, resembling freehand annotations."""
    angles = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    annotations = []
    for center in rng.choice(result.tiles[["x", "y"]].to_numpy(), 12):
        radii_px = rng.uniform(50, 600) * (1 + 0.2 * np.sin(rng.integers(3, 12) * angles))
        points = center + radii_px[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        annotations.append(make_feature(shapely.Polygon(points), "Tumor"))
    return annotations


def write_cohort(run_directory: Path, directory: Path, count: int) -> None:
    """Write `count` copies of the biopsy results, each with a unique name and annotations."""
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "outlines").mkdir(parents=True)
    results, rng = open_results(run_directory), np.random.default_rng(0)
    for index in range(count):
        result, name = results[index % len(results)], f"{index:03}.svs"
        for store in _COPIED_STORES:
            shutil.copytree(result.directory / store, directory / "out" / name / store)
        summary = result.finished_summary.model_copy(deep=True)
        summary.slide, summary.patient = name, f"P{index // 2}"
        summary.provenance.slide.path = summary.provenance.slide.fingerprint = name
        summary.manifest = {"label": "malignant" if index % 4 < 2 else "benign"}
        summary.write(directory / "out" / name / "summary.json")
        if summary.manifest["label"] == "malignant":
            write_geojson(
                directory / f"outlines/{index:03}.geojson", *generate_annotations(result, rng)
            )


def measure_cost(run_directory: Path, count: int) -> list[object]:
    directory = get_directories()[1] / "validated-cohort"
    write_cohort(run_directory, directory, count)
    arguments = build_command("validate", directory / "out", "-o", directory / "checked")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process_cost = time_process([*arguments, "--annotations", directory / "outlines"])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    peaks_mb = [
        size // 10**6
        for size in (process_cost.largest_process_bytes, max(process_cost.total_bytes))
    ]
    return [count, f"{process_cost.seconds:.1f}", f"{cpu_seconds:.1f}", *peaks_mb]


def benchmark_scaling() -> None:
    data, work = get_directories()
    if not (run_directory := work / "biopsy-maps").exists():
        run_slidemaps("run", data / "biopsies/manifest.csv", "-o", run_directory)
    header = ["slides", "seconds", "CPU seconds", "largest process, MB", "all processes, MB"]
    print_table(header, (measure_cost(run_directory, count) for count in COHORT_SIZES))


if __name__ == "__main__":
    for name, part in {"bcss": validate_bcss, "scale": benchmark_scaling}.items():
        if name in sys.argv[3:] or not sys.argv[3:]:
            part()
