"""Whole slides: a lobular carcinoma, and benign biopsies that were left out of training."""

from pathlib import Path

import pandas as pd

import slidemaps
from benchmarks.bundled.metrics import Metric, Metrics, estimate_mean, estimate_proportion
from benchmarks.harness import get_directories
from models.bundle.loader import BUNDLED_NAMES
from scripts.bundled.dataset import BIOPSY_HALVES
from slidemaps.api import SlideResult
from tests.support.outputs import select_tiles_inside
from wsi.annotations import read_annotations

_SQUARE_PX = 300  # bootstrap block size: neighboring tiles have overlapping context


def _get_slide_metrics(result: SlideResult) -> Metrics:
    summary = result.finished_summary
    name = f"{result.name}, called {summary.slide_call}"
    return {
        f"{name}: score": Metric(summary.slide_score or 0),
        f"{name}: malignant share": Metric(summary.malignant_fraction or 0),
        f"{name}: sure malignant mm²": Metric(summary.sure_malignant_mm2 or 0),
    }


def evaluate_breast_core(models: list[Path]) -> Metrics:
    data, work = get_directories()
    path = data / "slides/breast-10x.svs"
    [result] = slidemaps.run(path, work / "checked/core", model=models, overwrite=True)
    metrics, boxes = (
        _get_slide_metrics(result),
        read_annotations(path.with_suffix(".geojson")).areas,
    )
    for name in ("Tumor", "Stroma"):
        box_tiles = (
            select_tiles_inside(result.tiles, box.geometry)
            for box in boxes
            if box.class_name == name
        )
        metrics[f"its {name} boxes: malignant"] = estimate_proportion(
            pd.concat(box_tiles)["label"] == "malignant"
        )
    if siou := result.finished_summary.siou:
        malignant = result.tiles.query("label == 'malignant'").dropna(subset="siou")
        squares = (malignant[["x", "y"]] // _SQUARE_PX).agg(tuple, axis=1).astype(str)
        metrics["its malignant tiles: sIoU"] = estimate_mean(malignant["siou"], squares)
        metrics["its malignant tiles: chance sIoU"] = Metric(siou.malignant.chance or 0)
    if statistics := result.finished_summary.attribution_siou:
        metrics["its malignant tiles: attribution sIoU"] = Metric(statistics.mean or 0)
        metrics["its malignant tiles: chance attribution sIoU"] = Metric(statistics.chance or 0)
    return metrics


def evaluate_benign_biopsies(_: list[Path]) -> Metrics:
    """Score each biopsy with the pair trained without it; the bundled pair was trained on all."""
    (data, work), metrics = get_directories(), {}
    for index, names in enumerate(BIOPSY_HALVES):
        models = [work / f"bundled/pair-without-{index}" / name for name in BUNDLED_NAMES]
        paths = [data / f"biopsies/{name}.svs" for name in names]
        out = work / f"checked/without-{index}"
        for result in slidemaps.run(paths, out, model=models, overwrite=True):
            metrics |= _get_slide_metrics(result)
    return metrics
