"""Evaluation on labeled images from other labs, and on images that are not histology."""

from pathlib import Path

import numpy as np
import pandas as pd

import slidemaps
from benchmarks.bundled.metrics import Metric, Metrics, estimate_proportion
from benchmarks.harness import get_directories
from models.bundle.loader import BUNDLED_NAMES
from models.bundle.preprocessing import iter_image_files
from models.metrics import Predictions, compute_metrics

_OOD_IMAGE_COUNT = 100


def _predict_images(paths: list[Path], name: str, mpp: float, models: list[Path]) -> pd.DataFrame:
    out = get_directories()[1] / "checked" / name
    return slidemaps.predict(paths, out, model=models, mpp=mpp, pictures=False)


def _compute_classification_metrics(
    name: str, scores: pd.DataFrame, ground_truth: pd.Series, groups: pd.Series
) -> Metrics:
    results, is_malignant = {}, (ground_truth == "malignant").to_numpy(np.int64)
    for column in ("malignant", *BUNDLED_NAMES):
        p = scores[f"p_{column}"].to_numpy()
        predictions = Predictions(is_malignant, np.column_stack([1 - p, p]))
        metrics = compute_metrics(predictions, ["benign", "malignant"], groups.tolist())
        titles = {"roc_auc": "AUC", "accuracy": "accuracy"}
        if column != "malignant":
            titles = {"roc_auc": f"AUC of {column} alone"}
        for metric, title in titles.items():
            results[f"{name}: {title}"] = Metric(metrics[metric], metrics["intervals_95"][metric])
    return results


def evaluate_bach(models: list[Path]) -> Metrics:
    directory = get_directories()[1] / "data/bach"
    ground_truth = pd.read_csv(directory / "labels.csv")
    scores = _predict_images([directory / path for path in ground_truth["path"]], "bach", 1, models)
    results = _compute_classification_metrics(
        "BACH", scores, ground_truth["label"], ground_truth["group"]
    )
    is_confident, is_correct = (
        scores["certainty"] == "sure",
        scores["label"] == ground_truth["label"],
    )
    for name, rows in ground_truth.groupby("class"):
        is_predicted = scores["label"][rows.index] == "malignant"
        results[f"BACH: {name} called malignant"] = estimate_proportion(is_predicted, rows["group"])
    tiles = pd.read_csv(get_directories()[1] / "checked/bach/tile-predictions.csv")
    return results | {
        "BACH: sure": estimate_proportion(is_confident, ground_truth["group"]),
        "BACH: right when sure": estimate_proportion(
            is_correct[is_confident], ground_truth["group"][is_confident]
        ),
        "BACH: unfamiliar tiles": estimate_proportion(
            tiles["certainty"] == "unfamiliar", tiles["path"]
        ),
    }


def evaluate_patch_camelyon(models: list[Path]) -> Metrics:
    directory = get_directories()[1] / "data"
    ground_truth = pd.read_csv(directory / "pcam.csv").query("split == 'test'")
    scores = _predict_images(
        [directory / path for path in ground_truth["path"]], "pcam", 0.972, models
    )
    return _compute_classification_metrics(
        "PatchCamelyon", scores, ground_truth["label"], ground_truth["path"]
    )


def evaluate_ood_images(models: list[Path]) -> Metrics:
    results = {}
    for name, directory in (("brain MRI", "brain-mri/Testing"), ("pet photographs", "pets/images")):
        paths = list(iter_image_files(get_directories()[1] / "data" / directory))
        scores = _predict_images(paths[:: len(paths) // _OOD_IMAGE_COUNT], name, 1, models)
        results[f"{name}: unfamiliar"] = estimate_proportion(scores["certainty"] == "unfamiliar")
    return results
