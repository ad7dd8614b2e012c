"""Normalize raw heatmaps, and compare two of them by soft intersection over union (sIoU)."""

import numpy as np
from numpy.typing import ArrayLike

from models.bundle.card import Explanation
from models.bundle.probabilities import Floats

METHOD_TITLES = {"gradcam": "Grad-CAM", "rollout": "Attention Rollout"}
METHOD_DESCRIPTIONS = {"gradcam": "evidence of malignancy", "rollout": "attention × probability"}

_MIN_TILES, _Z_95 = 20, 1.96


def select_class_maps(method: Explanation, maps: Floats, is_explained_class: ArrayLike) -> Floats:
    """Return non-negative maps for each tile's class. Rollout is class-agnostic."""
    if method != "gradcam":
        return maps
    return np.maximum(np.where(np.asarray(is_explained_class)[..., None, None], maps, -maps), 0)


def resample_maps(maps: Floats, cells: int) -> Floats:
    """Resample square maps to `cells` per side, by linear interpolation between cell centers."""
    source = maps.shape[-1]
    if source == cells:
        return maps
    centers = (np.arange(cells) + 0.5) * source / cells - 0.5
    weights = np.stack(
        [np.interp(centers, np.arange(source), unit) for unit in np.eye(source)], axis=1
    )
    return weights.astype(maps.dtype) @ maps @ weights.T.astype(maps.dtype)


def compute_siou(first: Floats, second: Floats) -> Floats:
    """Compute 2 Σ min(A, B) / Σ (A + B) on a common grid, with each map divided by its maximum.

    The last two axes are the non-negative map. The result is NaN where either map is all zero.
    """
    cells = max(first.shape[-1], second.shape[-1])
    a, b = (resample_maps(np.asarray(maps, np.float64), cells) for maps in (first, second))
    with np.errstate(invalid="ignore"):
        a, b = (maps / maps.max(axis=(-2, -1), keepdims=True) for maps in (a, b))
    return 2 * np.minimum(a, b).sum(axis=(-2, -1)) / (a + b).sum(axis=(-2, -1))


def compute_shuffled_siou(first: Floats, second: Floats) -> Floats:
    """Return the defined sIoU values between maps of different tiles."""
    if len(first) < 2:
        return np.empty(0)
    order = np.random.default_rng(0).permutation(len(first))
    scores = compute_siou(first[order], second[np.roll(order, 1)])
    return scores[np.isfinite(scores)]


def compute_chance_siou(first: Floats, second: Floats) -> float | None:
    """Return the mean sIoU between maps of different tiles, the chance level."""
    return float(scores.mean()) if len(scores := compute_shuffled_siou(first, second)) else None


def compute_excess_interval(
    paired: Floats, shuffled: Floats, overlap: float = 0
) -> list[float] | None:
    """Return a 95% interval for the mean sIoU minus chance, or None if there are too few tiles.

    Overlapping tiles are correlated, so the sample size is scaled by their non-overlapping area.
    """
    counts = np.array([len(paired), len(shuffled)]) * (1 - overlap) ** 2
    if counts.min() < _MIN_TILES:
        return None
    error = np.sqrt(np.sum([paired.var(ddof=1), shuffled.var(ddof=1)] / counts))
    return (paired.mean() - shuffled.mean() + _Z_95 * error * np.array([-1, 1])).tolist()
