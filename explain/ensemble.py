"""Convert model outputs to predictions for a tile, image or slide.

Every command gets probabilities, labels, classes, confidence levels and display heatmaps from
`Ensemble`. It runs no network, so it also serves stored results. Arrays may have any leading axes.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from explain.methods.attribution import compute_attribution
from explain.methods.heatmaps import compute_siou, select_class_maps
from models.bundle.card import ConfidentRanges, OutputSpec
from models.bundle.class_labels import LABELS, normalize_class_name
from models.bundle.probabilities import Floats, to_probabilities
from models.errors import ModelError

Mask = NDArray[np.bool_]
DEFAULT_THRESHOLD = 0.5
CONFIDENCE_LEVELS = ("sure", "unsure", "unfamiliar")
CONFIDENT, UNCERTAIN, OOD = range(len(CONFIDENCE_LEVELS))
SlideLabel = Literal["malignant", "unsure", "benign"]
# The slide score required for malignant if no accuracy was measured, as for an imported model.
_DEFAULT_MALIGNANT_FROM = 0.9
_MAX_EXCLUDED_FRACTION = 0.2
# Sparse infiltration scores just under the threshold, and must not make a slide benign.
_BENIGN_THRESHOLD_FACTOR = 2 / 3
_MIN_PROBABILITY = 1e-7
_NEVER_CONFIDENT = ConfidentRanges(benign_up_to=None, malignant_from=None)


class Probabilities(NamedTuple):
    """Calibrated, and NaN where nothing was scored."""

    by_model: Floats  # of malignancy; the last axis is the model
    malignant: Floats
    by_class: Floats  # the last axis follows `Ensemble.class_names`


class Ensemble:
    def __init__(self, models: Sequence[OutputSpec]) -> None:
        self.models, first = list(models), models[0]
        self.has_malignant_class = all(model.malignant_classes for model in models)
        self.has_same_classes = all(
            _get_binary_labels(model) == _get_binary_labels(first) for model in models
        )
        if not (self.has_same_classes or self.has_malignant_class):
            raise ModelError(
                "these models have different classes, and not all have a malignant one; use them "
                "apart"
            )
        # Models with different classes can still agree on malignancy.
        self.class_names: Sequence[str] = (
            first.class_names if self.has_same_classes else list(LABELS)
        )
        self.is_malignant_class = first.is_malignant if self.has_same_classes else [False, True]
        # Whether the classes are more specific than `benign` and `malignant`.
        self.has_finer_classes = len(self.class_names) > 2 or not self.has_malignant_class
        # The indices of the models that have heatmaps. sIoU compares the first two.
        self.heatmap_indices = [index for index, model in enumerate(models) if model.heatmap.cells]
        self.has_attribution = bool(self.heatmap_indices)
        # If any model has no measured confidence range, the ensemble is never confident.
        ranges = [
            m.sure if m.sure and m.sure.models in (1, len(models)) else _NEVER_CONFIDENT
            for m in models
        ]
        self._benign_up_to = _average_bounds([bounds.benign_up_to for bounds in ranges])
        self._malignant_from = _average_bounds([bounds.malignant_from for bounds in ranges])
        self.can_be_confident = bool(np.isfinite(self._malignant_from))  # of malignancy

    def compute_probabilities(self, logits: Sequence[Floats]) -> Probabilities:
        """Calibrate and average each model's raw logits."""
        with np.errstate(invalid="ignore"):
            by_classes = [
                to_probabilities(m, raw) for m, raw in zip(self.models, logits, strict=True)
            ]
        pairs = list(zip(self.models, by_classes, strict=True))
        by_model = np.stack([p[..., m.is_malignant].sum(axis=-1) for m, p in pairs], axis=-1)
        malignant = self.average_models(by_model := by_model.astype(np.float32))
        if self.has_same_classes:
            by_class = np.mean([p[..., self._get_class_order(m)] for m, p in pairs], axis=0)
        else:
            by_class = np.stack([1 - malignant, malignant], axis=-1)
        return Probabilities(by_model, malignant, by_class.astype(np.float32))

    def _get_class_order(self, model: OutputSpec) -> list[int]:
        keys = list(_get_binary_labels(model))
        return [keys.index(normalize_class_name(name)) for name in self.class_names]

    @staticmethod
    def average_models(p_by_model: Floats) -> Floats:
        return p_by_model.mean(axis=-1)

    @staticmethod
    def is_malignant(p_malignant: Floats, threshold: float) -> Mask:
        return p_malignant >= threshold

    @staticmethod
    def is_ood(ood_scores: Floats) -> Mask:
        """Threshold OOD scores: distances from the training tiles over a limit; NaN if unknown."""
        return np.nansum(ood_scores - 1, axis=-1) > 0

    def classify_confidence(
        self, p_malignant: Floats, is_malignant: Mask, is_ood: Mask
    ) -> NDArray[np.intp]:
        """Return indices into `CONFIDENCE_LEVELS` for the labels in `is_malignant`."""
        is_confident = np.where(
            is_malignant, p_malignant >= self._malignant_from, p_malignant <= self._benign_up_to
        )
        return np.where(is_ood, OOD, np.where(is_confident, CONFIDENT, UNCERTAIN))

    def classify_slide(
        self, score: float, in_distribution_score: float, excluded_fraction: float, threshold: float
    ) -> SlideLabel:
        """Label a slide from its top window score over all tiles and over in-distribution ones.

        `excluded_fraction` is the fraction of tissue that is unscored or out of distribution.
        """
        benign_below, malignant_from = self.get_slide_bounds(threshold)
        if in_distribution_score >= malignant_from:
            return "malignant"
        is_benign = score < benign_below and excluded_fraction <= _MAX_EXCLUDED_FRACTION
        return "benign" if is_benign else "unsure"

    def get_slide_bounds(self, threshold: float) -> tuple[float, float]:
        """Return a slide score's upper bound for benign and lower bound for malignant."""
        required = float(np.nan_to_num(self._malignant_from, nan=_DEFAULT_MALIGNANT_FROM))
        return _BENIGN_THRESHOLD_FACTOR * threshold, max(required, threshold)

    def predict_classes(self, p_by_class: Floats, is_malignant: Mask) -> NDArray[np.intp]:
        """Return the index of the most probable class that is consistent with the label."""
        if not self.has_malignant_class:
            return p_by_class.argmax(axis=-1)
        fits_label = np.equal(self.is_malignant_class, np.asarray(is_malignant)[..., None])
        return np.where(fits_label, np.nan_to_num(p_by_class), -1).argmax(axis=-1)

    def get_target_classes(self, model: int, class_index: int | None) -> Mask:
        """Return which of a model's classes form the ensemble's class; None means malignancy."""
        spec = self.models[model]
        if class_index is None:
            return np.array(spec.is_malignant)
        if self.has_same_classes:
            return np.arange(len(spec.class_names)) == self._get_class_order(spec)[class_index]
        return np.equal(spec.is_malignant, self.is_malignant_class[class_index])

    def compute_attribution(
        self,
        outputs: Mapping[int, tuple[Floats, Floats | None]],
        cells: int,
        class_index: int | None = None,
    ) -> Floats:
        """Return the mean attribution of some models, in log-odds, with the axes (..., y, x).

        Args:
            outputs: The raw logits and class maps of each model to include, by its index.
            cells: The side of the result.
            class_index: An index into `class_names`, or None for malignancy.
        """
        by_model = [
            compute_attribution(
                self.models[model], *arrays, self.get_target_classes(model, class_index), cells
            )
            for model, arrays in outputs.items()
        ]
        return np.mean(by_model, axis=0)

    @staticmethod
    def compute_mean_log_odds(p_by_model: Floats) -> Floats:
        """Return the mean attribution of a tile, as far as float32 probabilities resolve it."""
        p = p_by_model.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return np.log(p / (1 - p)).mean(axis=-1)

    def get_label_maps(self, model: int, raw: Floats, is_positive: ArrayLike) -> Floats:
        """Return non-negative maps for each tile's label; `is_positive` means malignant."""
        return select_class_maps(self.models[model].heatmap.method, raw, is_positive)

    def is_positive_class(self, model: int, class_index: int) -> bool:
        """Return whether the positive part of the model's signed Grad-CAM explains the class."""
        if self.has_malignant_class:
            return self.is_malignant_class[class_index]
        readout = self.models[model]
        return readout.logit_count > 1 or self._get_class_order(readout)[class_index] == 1

    def compute_siou(self, raw_maps: Sequence[Floats], is_positive: ArrayLike) -> Floats:
        """Return the sIoU of the first two heatmaps for each tile's label; NaN without two."""
        if len(self.heatmap_indices) < 2:
            return np.full(raw_maps[0].shape[:-2], np.nan)
        return compute_siou(
            *(self.get_label_maps(m, raw_maps[m], is_positive) for m in self.heatmap_indices[:2])
        )

    def to_display_heatmap(
        self, model: int, raw: Floats, has_label: ArrayLike = True, is_positive: bool = True
    ) -> Floats:
        """Scale heatmaps to [0, 1] with the model's fixed display maximum.

        Rollout is class-agnostic, so it is blank wherever `has_label` is False: in tissue whose
        label is not the explained one.
        """
        heatmap, maps = self.models[model].heatmap, self.get_label_maps(model, raw, is_positive)
        masked = maps * np.asarray(has_label) if heatmap.method == "rollout" else maps
        return np.clip(np.nan_to_num(masked) / heatmap.display_max, 0, 1)


def _average_bounds(bounds: list[float | None]) -> float:
    """Return the mean, or NaN (which fails every comparison) if any bound is None."""
    return float(np.array(bounds, float).mean())


def _get_binary_labels(model: OutputSpec) -> dict[str, bool]:
    return dict(zip(map(normalize_class_name, model.class_names), model.is_malignant, strict=True))
