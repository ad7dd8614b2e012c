"""`evaluate`: select labeled test images, check them for leakage, and write metrics and plots."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from explain.ensemble import Ensemble, Probabilities
from models.bundle.class_labels import (
    LABELS,
    ClassLabelMapping,
    describe_labels,
    normalize_class_name,
)
from models.bundle.loader import Bundle
from models.data.datasets import (
    UNITS,
    LabeledImage,
    SplitUnit,
    find_labeled_images,
    get_split_unit,
    validate_images,
)
from models.errors import ModelError
from models.metrics import Labels, Predictions, compute_metrics
from slidemaps.console import ProgressBar
from slidemaps.images.heatmap_metrics import GroundTruthMasks, HeatmapEvaluation
from slidemaps.images.scoring import ImageScorer
from slidemaps.modeling.bundle_writer import amend_card
from slidemaps.modeling.provenance import find_previous_splits, read_training_records
from slidemaps.output_directory import OutputDirectory, write_csv, write_json

log = logging.getLogger(__name__)

_TRAINING_SPLITS = ("train", "valid")
_LEAKAGE_WARNINGS = {
    "slide": "These images are held out by slide: if a patient has several, figures are flattered.",
    "image": "Nothing shows these images to be from other slides or patients than the training "
    "images; if they are not, figures are flattered.",
}

_CARD_METRICS = (
    "images", "patients", "split", "split_unit", "interval_unit", "images_seen_in_training",
    "accuracy", "roc_auc", "f1", "calibration_error", "intervals_95", "macro_averages",
    "malignant_sensitivity", "malignant_specificity", "malignant_precision", "threshold",
)  # fmt: skip
_SCORES_FILE, _METRICS_FILE, _FAITHFULNESS_FILE = "scores.csv", "metrics.json", "faithfulness.png"
_OUTPUT_FILES = (
    _SCORES_FILE,
    _METRICS_FILE,
    _FAITHFULNESS_FILE,
    "roc.png",
    "confusion.png",
    "calibration.png",
)


@dataclass(frozen=True)
class ImageSelection:
    images: list[LabeledImage]
    split: str
    unit: SplitUnit  # the largest unit that is known to be disjoint from the other splits
    leaked_count: int  # images that were used in training, or whose slide or patient was


def select_evaluation_images(
    images: list[LabeledImage], bundles: Sequence[Bundle], split: str | None
) -> ImageSelection:
    """Select the images of `split`. Training images are never test data, whatever their split."""
    trainings = [training for bundle in bundles for training in read_training_records(bundle)]
    training_splits = find_previous_splits(images, trainings)
    # If the model was trained on some of the images, the others default to the test split.
    default_split = "test" if any(training_splits) else None
    splits = [
        training_split if training_split in _TRAINING_SPLITS else image.split or default_split
        for image, training_split in zip(images, training_splits, strict=True)
    ]
    if split not in (None, "all") and not any(splits):
        raise ModelError(
            f"neither the data nor the model's training says which images are in the {split} "
            "split; add a split column, or leave --split out to score them all"
        )
    split = split or ("test" if any(splits) else "all")
    indices = [i for i, image_split in enumerate(splits) if split in ("all", image_split)]
    used_count = sum(training_split in _TRAINING_SPLITS for training_split in training_splits)
    if not indices:
        cause = f" ({used_count} are of images, slides or patients that the model was trained on)"
        raise ModelError(
            f"the data has no {split} images{cause if used_count else ''}; give other data, or "
            "--split valid or all"
        )
    selected = [images[i] for i in indices]
    leaked_count = sum(training_splits[i] in _TRAINING_SPLITS for i in indices)
    unit = get_split_unit(selected)
    if unit != "patient":  # use the unit by which training held these images out
        units = [t.unit for t in trainings if any(map(t.get_split, selected))]
        unit = max(units, key=UNITS.index, default=unit)
    if leaked_count:
        log.warning(
            "The model was trained or tuned on %d of these images, or on their slides or patients, "
            "so its figures are flattered.", leaked_count,
        )  # fmt: skip
    elif split == "test":
        if used_count:
            log.info("Left out %d images, of slides or patients used in training.", used_count)
        if unit in _LEAKAGE_WARNINGS:
            log.warning("%s", _LEAKAGE_WARNINGS[unit])
    return ImageSelection(selected, split, unit, leaked_count)


def plot_evaluation(
    predictions: Predictions, class_names: Sequence[str]
) -> Iterator[tuple[str, Figure]]:
    names = [name.replace("$", r"\$") for name in class_names]  # disable mathtext
    for title, draw in (
        ("roc", _plot_roc),
        ("confusion", _plot_confusion),
        ("calibration", _plot_calibration),
    ):
        figure = Figure(figsize=(5, 4.6), dpi=130, layout="constrained")
        draw(figure.subplots(), predictions, names)
        yield title, figure


def plot_faithfulness(curves_by_map: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure(figsize=(9, 4.2), dpi=130, layout="constrained")
    for axes, kind in zip(
        figure.subplots(1, 2, sharey=True), ("deletion", "insertion"), strict=True
    ):
        for index, (name, curves) in enumerate(curves_by_map.items()):
            if kind not in curves:
                continue
            fractions = np.linspace(0, 1, len(curves[kind]))
            [line] = axes.plot(fractions, curves[kind], f"C{index}o-", label=f" {name}")
            axes.plot(fractions, curves[f"{kind}_random"], ":", color=line.get_color())
        axes.set(title=f"{kind.capitalize()} (dotted: random order)", ylim=(0, 1))
        axes.set(xlabel="Share of the tile, hottest first", ylabel="Probability of the class")
        axes.legend()
    return figure


def _plot_roc(axes: Axes, predictions: Predictions, names: list[str]) -> None:
    for label in predictions.ranked_classes:
        if curve := predictions.compute_roc_curve(label):
            axes.plot(*curve[:2], label=f" {names[label]}")
            axes.legend(loc="lower right")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(title="ROC curve", xlabel="False positive rate", ylabel="True positive rate")


def _plot_confusion(axes: Axes, predictions: Predictions, names: list[str]) -> None:
    counts = predictions.compute_confusion_matrix(np.ones(len(predictions.ground_truth))).astype(
        int
    )
    axes.imshow(counts, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if count > counts.max() / 2 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    axes.set_xticks(range(len(names)), names, rotation=30)
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Confusion matrix", xlabel="Predicted", ylabel="True")


def _plot_calibration(axes: Axes, predictions: Predictions, names: list[str]) -> None:
    images, confidence_sums, correct_counts = predictions.compute_reliability(
        np.ones(len(predictions.ground_truth))
    )
    used = images > 0
    axes.plot(confidence_sums[used] / images[used], correct_counts[used] / images[used], "o-")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    subject = "the predicted class" if predictions.positive is None else names[predictions.positive]
    axes.set(title="Calibration", xlabel=f"Probability of {subject}", ylabel="Share that truly is")


class ImageEvaluation:
    """Evaluates per class if the data has the models' classes, otherwise as benign or malignant."""

    def __init__(
        self,
        scorer: ImageScorer,
        data: Path,
        output_directory: Path,
        split: str | None,
        mpp: float | None,
        class_labels: ClassLabelMapping,
    ) -> None:
        all_images, ensemble = validate_images(find_labeled_images(data, mpp)), scorer.ensemble
        self._scorer, self._directory = scorer, OutputDirectory(output_directory)
        input_paths = [data, *(image.path for image in all_images)]
        self._directory.require_free(
            _OUTPUT_FILES, input_paths, signatures={_SCORES_FILE: "path,patient,truth,predicted"}
        )
        self._selection = select_evaluation_images(all_images, scorer.bundles, split)
        self._images = images = self._selection.images
        class_indices = {
            normalize_class_name(name): index for index, name in enumerate(ensemble.class_names)
        }
        self._is_by_class = not (class_labels.malignant or class_labels.benign) and all(
            normalize_class_name(image.label) in class_indices for image in images
        )
        if self._is_by_class:
            self._class_names, self._is_malignant = (
                ensemble.class_names,
                ensemble.is_malignant_class,
            )
            self._ground_truth = np.array(
                [class_indices[normalize_class_name(image.label)] for image in images], np.int64
            )
        else:
            self._class_names, self._is_malignant = list(LABELS), [False, True]
            self._ground_truth = _get_binary_ground_truth(images, ensemble, class_labels)

    def run(
        self,
        explain_tiles: int,
        ground_truth_masks: GroundTruthMasks | None,
        record_as: str | None,
        progress: bool,
    ) -> dict[str, Any]:
        images, scorer, heatmaps = self._images, self._scorer, None
        if explain_tiles:
            is_malignant = np.array(self._is_malignant, np.int64)[self._ground_truth]
            classes = is_malignant if scorer.ensemble.has_malignant_class else self._ground_truth
            heatmaps = HeatmapEvaluation(scorer, images, classes, explain_tiles, ground_truth_masks)
        predictions = self._predict(heatmaps, progress)
        metrics = compute_metrics(
            predictions, self._class_names, [image.group for image in images]
        ) | {
            "patients": len({image.group for image in images if image.patient}) or None,
            "split": self._selection.split,
            "split_unit": self._selection.unit,
            "interval_unit": get_split_unit(images),
            "images_seen_in_training": self._selection.leaked_count,
            "threshold": scorer.threshold,
            "models": [
                card.model_dump(include={"name", "weights_sha256"}) for card in scorer.cards
            ],
            "explanations": heatmaps and heatmaps.compute_metrics(),
        }
        self._write_outputs(metrics, predictions)
        if record_as:
            [bundle], card_metrics = (
                scorer.bundles,
                {name: metrics[name] for name in _CARD_METRICS if name in metrics},
            )
            recorded = bundle.card.metrics | {record_as: card_metrics}
            amend_card(bundle, bundle.card.model_copy(update={"metrics": recorded}))
        return metrics

    def _predict(self, heatmaps: HeatmapEvaluation | None, progress: bool) -> Predictions:
        scorer, image_probabilities = self._scorer, list[Probabilities]()
        with ProgressBar("images", progress) as bar:
            for scored in scorer.score((image.path, image.mpp) for image in self._images):
                if isinstance(scored, ModelError):
                    raise scored
                if heatmaps:
                    heatmaps.add_image(len(image_probabilities), scored)
                image_probabilities.append(scored.image_probabilities)
                bar.update(len(image_probabilities), len(self._images))
        stacked = Probabilities(*map(np.stack, zip(*image_probabilities, strict=True)))
        probabilities, predicted = stacked.by_class, scorer.predict_class_indices(stacked)
        if not self._is_by_class:
            probabilities = np.column_stack([1 - stacked.malignant, stacked.malignant])
            predicted = np.array(scorer.ensemble.is_malignant_class, np.intp)[predicted]
        positive_class = self._is_malignant.index(True) if any(self._is_malignant) else 1
        return Predictions(
            self._ground_truth,
            probabilities.astype(float),
            predicted,
            positive_class,
            self._is_malignant,
        )

    def _write_outputs(self, metrics: dict[str, Any], predictions: Predictions) -> None:
        names, directory = list(self._class_names), self._directory
        columns = (
            self._images,
            self._ground_truth,
            predictions.predicted,
            predictions.probabilities.round(6),
        )
        rows = (
            [str(image.path), image.patient, names[true_class], names[predicted], *probabilities]
            for image, true_class, predicted, probabilities in zip(*columns, strict=True)
        )
        with directory.write(_SCORES_FILE) as path:
            write_csv(
                path, ["path", "patient", "truth", "predicted", *(f"p_{n}" for n in names)], rows
            )
        figures = {f"{title}.png": figure for title, figure in plot_evaluation(predictions, names)}
        if metrics["explanations"]:
            explanations = metrics["explanations"]
            curves = {"attribution": explanations["attribution"]["curves"]} | {
                f"{model['method']} {name}": model["curves"]
                for name, model in explanations["models"].items()
            }
            figures[_FAITHFULNESS_FILE] = plot_faithfulness(curves)
        else:  # a previous plot would be stale
            directory.discard([_FAITHFULNESS_FILE])
        for name, figure in figures.items():
            with directory.write(name) as path:
                figure.savefig(path)
        with directory.write(_METRICS_FILE) as path:
            write_json(path, metrics)


def _get_binary_ground_truth(
    images: list[LabeledImage], ensemble: Ensemble, class_labels: ClassLabelMapping
) -> Labels:
    pairs = zip(ensemble.class_names, ensemble.is_malignant_class, strict=True)
    model_labels = {
        normalize_class_name(name): LABELS[is_malignant] for name, is_malignant in pairs
    }
    declared = {image.label: image.counts_as for image in images}
    labels = {
        name: class_labels.get_explicit_label(name)
        or declared[name]
        or class_labels.get_label(name)
        or model_labels.get(normalize_class_name(name))
        for name in sorted(declared)
    }
    unknown = [name for name, label in labels.items() if not label]
    if unknown or not ensemble.has_malignant_class:
        remedy = (
            "give it with --malignant or --benign" if ensemble.has_malignant_class else "rename it"
        )
        unmatched = unknown or [
            name for name in labels if normalize_class_name(name) not in model_labels
        ]
        raise ModelError(
            f"the data has the class {(unmatched or list(labels))[0]!r}, but the model knows "
            f"{', '.join(ensemble.class_names)}; {remedy}"
        )
    log.info("Classes of the data: %s.", describe_labels(labels))
    return np.array([labels[image.label] == "malignant" for image in images], np.int64)
