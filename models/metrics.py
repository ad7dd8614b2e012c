"""Classification metrics, with bootstrap intervals that resample patients."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.bundle.probabilities import Floats

Labels = NDArray[np.int64]
CALIBRATION_BINS = 10
MIN_GROUPS, MIN_GROUPS_PER_CLASS = 5, 2
_BOOTSTRAP_ROUNDS = 1000


class RocCurve(NamedTuple):
    false_positive_rates: Floats
    true_positive_rates: Floats
    thresholds: Floats  # the score threshold of each point


class Predictions:
    """Metrics take a weight per image, so that a bootstrap round needs no copying or sorting."""

    def __init__(
        self,
        ground_truth: Labels,
        probabilities: Floats,
        predicted: Labels | None = None,
        positive_class: int = 1,
        is_malignant_class: Sequence[bool] = (),
    ) -> None:
        """`predicted` defaults to the argmax. `positive_class` applies only to two classes."""
        self.ground_truth, self.probabilities = ground_truth, probabilities
        self._is_malignant_class = np.array(is_malignant_class, bool)
        self.class_count = probabilities.shape[1]
        self.predicted = probabilities.argmax(axis=1) if predicted is None else predicted
        self.positive = positive_class if self.class_count == 2 else None
        # Calibration is evaluated on the positive class, or else on the predicted one.
        target_class = (
            self.predicted if self.positive is None else np.full_like(ground_truth, self.positive)
        )
        self.confidence = probabilities[np.arange(len(ground_truth)), target_class]
        self.is_correct = ground_truth == target_class
        self.ranked_classes = range(self.class_count) if self.positive is None else [self.positive]
        self._ranks = {
            label: np.unique(probabilities[:, label], return_inverse=True)[1]
            for label in self.ranked_classes
        }

    def compute_confusion_matrix(self, weights: Floats) -> np.ndarray:
        """Return the weighted matrix, with true classes as rows and predictions as columns."""
        cells = np.bincount(
            self.ground_truth * self.class_count + self.predicted, weights, self.class_count**2
        )
        return cells.reshape(self.class_count, -1)

    def compute_class_metrics(self, weights: Floats) -> dict[str, Floats]:
        confusion = self.compute_confusion_matrix(weights)
        true_positives, predicted, true = (
            confusion.diagonal(),
            confusion.sum(axis=0),
            confusion.sum(axis=1),
        )
        with np.errstate(invalid="ignore"):
            # A class that is there but never predicted scores 0; an absent one has no score.
            precision = np.where(true > 0, np.nan_to_num(true_positives / predicted), np.nan)
            return {
                "precision": precision,
                "recall": true_positives / true,
                "f1": np.where(true > 0, 2 * true_positives / (predicted + true), np.nan),
            }

    def compute_roc_auc(self, weights: Floats) -> float:
        """Return the macro-averaged one-vs-rest AUC. Ties count half."""
        areas = []
        for label in self.ranked_classes:
            positive, negative = self._sum_by_rank(label, weights)
            if pairs := positive.sum() * negative.sum():
                areas.append(positive @ (negative.cumsum() - negative / 2) / pairs)
        return float(np.mean(areas)) if areas else np.nan

    def compute_roc_curve(self, label: int) -> RocCurve | None:
        """Return the one-vs-rest curve, or None without both positives and negatives."""
        positive, negative = self._sum_by_rank(label, np.ones(len(self.ground_truth)))
        if not (positive.any() and negative.any()):
            return None
        false_rates, true_rates = (
            np.append(0, counts[::-1].cumsum()) / counts.sum() for counts in (negative, positive)
        )
        thresholds = np.append(np.inf, np.unique(self.probabilities[:, label])[::-1])
        return RocCurve(false_rates, true_rates, thresholds)

    def _sum_by_rank(self, label: int, weights: Floats) -> tuple[np.ndarray, np.ndarray]:
        """Sum the weights of positives and of negatives per distinct score, ascending."""
        is_class, ranks = self.ground_truth == label, self._ranks[label]
        return np.bincount(ranks, weights * is_class), np.bincount(ranks, weights * ~is_class)

    def compute_reliability(self, weights: Floats) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the image count, summed confidence and correct count per confidence bin."""
        bins = np.minimum((self.confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        images, confidence_sums, correct_counts = (
            np.bincount(bins, weights * v, CALIBRATION_BINS)
            for v in (1, self.confidence, self.is_correct)
        )
        return images, confidence_sums, correct_counts

    def compute_binary_metrics(self, weights: Floats) -> dict[str, float]:
        """Return metrics of malignant versus benign; empty without a malignant class."""
        if not (malignant := self._is_malignant_class).any():
            return {}
        confusion = self.compute_confusion_matrix(weights)
        (true_positives, false_negatives), (false_positives, true_negatives) = (
            [confusion[true][:, predicted].sum() for predicted in (malignant, ~malignant)]
            for true in (malignant, ~malignant)
        )
        with np.errstate(invalid="ignore"):
            return {
                "malignant_sensitivity": float(true_positives / (true_positives + false_negatives)),
                "malignant_specificity": float(true_negatives / (true_negatives + false_positives)),
                "malignant_precision": float(true_positives / (true_positives + false_positives)),
            }

    def compute_summary(self, weights: np.ndarray) -> dict[str, float]:
        _, confidence_sums, correct_counts = self.compute_reliability(weights)
        return {
            **self.compute_binary_metrics(weights),
            "accuracy": float(self.compute_confusion_matrix(weights).trace() / weights.sum()),
            "roc_auc": self.compute_roc_auc(weights),
            **{
                name: float(np.nanmean(values))
                for name, values in self.compute_class_metrics(weights).items()
            },
            "calibration_error": float(
                np.abs(confidence_sums - correct_counts).sum() / weights.sum()
            ),
        }


def compute_metrics(
    predictions: Predictions, class_names: Sequence[str], groups: Sequence[str]
) -> dict[str, Any]:
    """Return all metrics in JSON-serializable form, with None for undefined ones."""
    unit_weights = np.ones(len(groups))
    per_class, confusion = (
        predictions.compute_class_metrics(unit_weights),
        predictions.compute_confusion_matrix(unit_weights).astype(int),
    )
    metrics = predictions.compute_summary(unit_weights)
    min_class_groups = count_rarest_class_groups(predictions.ground_truth, groups)
    proportions = dict.fromkeys(metrics.keys() - {"calibration_error"}, min_class_groups)
    return {
        **{name: to_finite_or_none(value) for name, value in metrics.items()},
        "macro_averages": [*per_class, *(["roc_auc"] if predictions.positive is None else [])],
        "intervals_95": bootstrap_intervals(
            predictions.compute_summary, groups, min_class_groups, proportions
        ),
        "classes": list(class_names),
        "per_class": {
            name: {metric: to_finite_or_none(values[label]) for metric, values in per_class.items()}
            | {"images": int(confusion[label].sum())}
            for label, name in enumerate(class_names)
        },
        "confusion_matrix": confusion.tolist(),
        "images": len(groups),
    }


def iter_bootstrap_weights(groups: Sequence[str]) -> Iterator[Labels]:
    """Yield how often each image is sampled in each round. Groups are sampled as units."""
    names, members = np.unique(groups, return_inverse=True)
    rng = np.random.default_rng(0)
    for _ in range(_BOOTSTRAP_ROUNDS):
        yield np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))[members]


def count_rarest_class_groups(ground_truth: Labels, groups: Sequence[str]) -> int:
    pairs = set(zip(ground_truth.tolist(), groups, strict=True))
    return min(Counter(label for label, _ in pairs).values(), default=0)


def bootstrap_intervals(
    metric_function: Callable[[np.ndarray], dict[str, float]],
    groups: Sequence[str],
    min_class_groups: int,
    proportions: Mapping[str, int],
) -> dict[str, list[float] | None]:
    """Return 95% intervals of the metrics that `metric_function` computes from sample weights.

    `proportions` maps each metric that is a success rate to the number of groups behind it.
    """
    metrics = metric_function(np.ones(len(groups)))
    # Too few groups cannot estimate the variance between patients.
    if len(set(groups)) < MIN_GROUPS or min_class_groups < MIN_GROUPS_PER_CLASS:
        return dict.fromkeys(metrics)
    bootstrap_metrics = [metric_function(weights) for weights in iter_bootstrap_weights(groups)]
    intervals: dict[str, list[float] | None] = {}
    for metric, estimate in metrics.items():
        if not np.isfinite(estimate):
            intervals[metric] = None
        elif metric in proportions and estimate in (0, 1):
            # The bootstrap is degenerate at 0 and 1, so use the Clopper-Pearson bound.
            bound = 0.025 ** (1 / proportions[metric])
            intervals[metric] = [bound, 1.0] if estimate else [0.0, 1 - bound]
        else:
            replicates = [replicate[metric] for replicate in bootstrap_metrics]
            intervals[metric] = np.nanpercentile(replicates, [2.5, 97.5]).tolist()
    return intervals


def to_finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
