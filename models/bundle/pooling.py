"""The top-scoring window: the square of tiles whose mean probability scores an image or a slide.

A global mean would hide a small tumor, and a maximum would let a single tile decide.
"""

import cv2
import numpy as np

from models.bundle.probabilities import Floats

TOP_WINDOW_UM = 288
_MIN_FIELDS_PER_SIDE = 2
# A window with less tissue than this fraction is padded with benign tissue up to it.
_MIN_TISSUE_FRACTION = 0.5

Window = tuple[slice, slice]


def compute_window_side(field_um: float, overlap: float = 0) -> int:
    """Return the side of the top-scoring window, in tiles."""
    fields_per_side = max(_MIN_FIELDS_PER_SIDE, round(TOP_WINDOW_UM / field_um))
    return 1 + round((fields_per_side - 1) / (1 - overlap))


def find_top_window(p_malignant: Floats, weights: Floats, side: int) -> tuple[Window, float]:
    """Return the square window with the highest weighted mean, and that mean.

    A weight is 1 for a complete tile, less for one that overhangs, and 0 for an unscored one.
    """
    height, width = np.minimum(side, weights.shape).tolist()

    def compute_window_means(values: Floats) -> np.ndarray:
        means = cv2.blur(values.astype(np.float64), (width, height), anchor=(0, 0))
        return means[: len(means) - height + 1, : means.shape[1] - width + 1]

    tissue = compute_window_means(weights)
    min_tissue = (
        _MIN_TISSUE_FRACTION if (weights == 0).any() else min(_MIN_TISSUE_FRACTION, tissue.max())
    )
    scores = compute_window_means(np.nan_to_num(p_malignant) * weights) / np.maximum(
        tissue, min_tissue
    )
    top, left = np.unravel_index(scores.argmax(), scores.shape)
    return np.s_[top : top + height, left : left + width], float(scores[top, left].clip(0, 1))
