"""Attribution and Grad-CAM, computed in NumPy from a model's class maps.

A class map has one term per cell and logit, with the axes (..., y, x, logit). Up to a constant, the
mean of its cells is the logit. Attribution is the same decomposition of the calibrated log-odds of
a set of target classes against the rest.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from explain.methods.heatmaps import resample_maps
from models.bundle.card import AttributionMethod, OutputSpec
from models.bundle.probabilities import Floats, to_log_probabilities

ATTRIBUTION_TITLE, ATTRIBUTION_UNIT = "Attribution", "log-odds"
ATTRIBUTION_DISPLAY_MAX = 6.0  # a probability of 0.9975

_LIMITATIONS = {
    "patch_head": "{} scores a tile from its class token. Within the tile, its attribution follows "
    "the same head applied to each patch, as it was trained to.",
    "class_token": "{} classifies from its class token alone. Its attribution shows which patches "
    "the token read its evidence from, which need not be where the tumour is. Read it tile by "
    "tile.",
    "none": "{} has no heatmap, so its log-odds are spread evenly over each tile.",
}


class AttributedModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def attribution(self) -> AttributionMethod | None: ...


def describe_attribution_limits(models: Sequence[AttributedModel]) -> list[str]:
    """Return a caveat for each model whose attribution is not a term of its logit for each cell."""
    return [
        _LIMITATIONS[model.attribution].format(model.name)
        for model in models
        if model.attribution in _LIMITATIONS
    ]


def to_display_attribution(attribution: Floats) -> Floats:
    """Scale log-odds to [-1, 1], on one scale for all models and slides. NaN becomes 0."""
    return np.clip(np.nan_to_num(attribution) / ATTRIBUTION_DISPLAY_MAX, -1, 1)


def compute_attribution(
    model: OutputSpec, logits: Floats, class_maps: Floats | None, is_target: ArrayLike, cells: int
) -> Floats:
    """Decompose the calibrated log-odds of the target classes into `cells` × `cells` terms.

    Whatever has no location in the tile (the bias, the class token and the context) is spread
    evenly, so each map's mean is the log-odds. With more than two classes, the log-odds are
    linearized at the tile's logits.

    Args:
        model: The model's classes and calibration.
        logits: Uncalibrated logits, with the axes (..., logit).
        class_maps: The model's class maps. If None or empty, the result is constant in each tile.
        is_target: For each class, or for each tile and class, whether it is explained.
        cells: The side of the result.
    """
    is_target = np.asarray(is_target)
    with np.errstate(invalid="ignore"):  # unscored tiles are NaN
        by_class = to_log_probabilities(model, logits)
        log_odds = _sum_in_log_space(by_class, is_target) - _sum_in_log_space(by_class, ~is_target)
    contrast: Floats = np.zeros((cells, cells), np.float32)
    if class_maps is not None and class_maps.size:
        gradient = model.calibration.scale * _compute_margin_gradient(by_class, is_target)
        contrast = resample_maps(_combine_class_maps(class_maps, gradient), cells)
        contrast = contrast - contrast.mean(axis=(-2, -1), keepdims=True)
    return contrast + log_odds.astype(np.float32)[..., None]


def compute_grad_cam(model: OutputSpec, logits: Floats, class_maps: Floats) -> Floats:
    """Return the signed Grad-CAM, before its ReLU, of the margin of the malignant classes.

    Its positive part is the map for malignant, and its negative part the map for benign. Without a
    malignant class, it explains the predicted class, or the second class of a single logit.
    """
    if model.logit_count == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    is_target = np.array(model.is_malignant)
    if not model.malignant_classes:
        predicted = 1 if model.logit_count == 1 else logits.argmax(axis=-1, keepdims=True)
        is_target = np.arange(len(is_target)) == predicted
    cell_count = class_maps.shape[-3] * class_maps.shape[-2]
    return _combine_class_maps(class_maps, _compute_margin_gradient(logits, is_target) / cell_count)


def _sum_in_log_space(scores: Floats, is_included: np.ndarray) -> Floats:
    return np.logaddexp.reduce(np.where(is_included, scores, -np.inf), axis=-1, keepdims=True)


def _compute_margin_gradient(scores: Floats, is_target: np.ndarray) -> Floats:
    """Differentiate logsumexp(targets) - logsumexp(rest) by the score of each class."""
    with np.errstate(invalid="ignore", over="ignore"):  # rescoring handles an overflow
        totals = np.where(
            is_target, _sum_in_log_space(scores, is_target), _sum_in_log_space(scores, ~is_target)
        )
        return np.where(is_target, 1, -1) * np.exp(scores - totals)


def _combine_class_maps(class_maps: Floats, class_weights: Floats) -> Floats:
    """Return the weighted sum of the class maps. A single logit is that of the last class."""
    weights = class_weights[..., -class_maps.shape[-1] :].astype(np.float32)
    return np.einsum("...yxl,...l->...yx", class_maps.astype(np.float32, copy=False), weights)
