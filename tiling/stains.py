"""Distinguish H&E from other stains by the absorbance of a thumbnail's tissue pixels.

A pixel's absorbance is normalized to sum to 1 over the channels, which removes the strength of the
staining. Its `pinkness` is green minus red, and its `blueness` is green minus blue. Hematoxylin
measures about (0.03, 0.25) and eosin about (0.5, 0.3), so both values are positive in H&E.
"""

import cv2
import numpy as np

from wsi.geometry import Mask, Pixels

_MAX_SAMPLE_PIXELS = 100_000
_MIN_SAMPLE_PIXELS = 200
_MIN_ABSORBANCE = 0.1  # below it, noise determines the color
_WHITE_PERCENTILE = 99.5
_MIN_WHITE_LEVEL = 200

# Blue, green, yellow and brown dyes absorb red or blue more than green, by over this margin.
_FOREIGN_MARGIN = 0.05
_MAX_FOREIGN_FRACTION = 0.2
_MAX_FOREIGN_FRACTION_WITH_INK = 0.03
_EXTENSIVE_INK_RATIO, _ALL_INK_RATIO = 0.4, 20  # of textured ink to the remaining tissue

# A hematoxylin counterstain has a pinkness under 0.08, and DAB a sum of both values under 0.2.
_MIN_EOSIN_PINKNESS, _MIN_EOSIN_SUM = 0.1, 0.28
_MIN_EOSIN_FRACTION = 0.01

# The slope of blueness on pinkness: 0 to 1 in H&E, -0.3 in a trichrome, and lower with DAB.
_MIN_SLOPE = -0.2
_MIN_SLOPE_PIXELS = 2_000
# Blood also lowers the slope, but a tenth of such a slide is strongly eosinophilic.
_STRONG_EOSIN_SUM, _STRONG_EOSIN_FRACTION = 0.45, 0.1


def has_other_stain(
    pixels: Pixels, background_level: int, tissue: Mask, textured_ink: Mask
) -> bool:
    """Return whether the colors of the tissue rule out H&E.

    Args:
        pixels: A thumbnail with a neutral background.
        background_level: The gray level of that background.
        tissue: The tissue that is clear of ink.
        textured_ink: The pixels that have the color of a pen but the texture of tissue.
    """
    # An image without background is not white-balanced; its lumina show the illumination's color.
    all_colors = pixels.reshape(-1, 3)[:: 1 + tissue.size // _MAX_SAMPLE_PIXELS]
    white = np.percentile(all_colors, _WHITE_PERCENTILE, axis=0)
    white = white.clip(_MIN_WHITE_LEVEL, background_level)
    colors = sample_colors(pixels, tissue)
    pinkness, blueness = _compute_chromaticity(colors, white)
    has_extensive_ink = textured_ink.sum() > max(
        _EXTENSIVE_INK_RATIO * tissue.sum(), _MIN_SAMPLE_PIXELS
    )
    if len(pinkness) < _MIN_SAMPLE_PIXELS:
        return bool(has_extensive_ink and textured_ink.sum() > _ALL_INK_RATIO * tissue.sum())

    # A dye that is dense enough to pass for ink also shows in paler parts of the tissue.
    max_fraction = _MAX_FOREIGN_FRACTION_WITH_INK if has_extensive_ink else _MAX_FOREIGN_FRACTION
    is_foreign = np.minimum(pinkness, blueness) < -_FOREIGN_MARGIN
    # On a faded slide, the few measurable pixels may be traces of pen.
    if is_foreign.sum() > max_fraction * max(len(pinkness), len(colors) / 2):
        return True
    is_eosin = (pinkness >= _MIN_EOSIN_PINKNESS) & (pinkness + blueness >= _MIN_EOSIN_SUM)
    if is_eosin.mean() < _MIN_EOSIN_FRACTION:
        return True
    # Blurred, since noise in the green channel raises the slope.
    return _has_red_counterstain(sample_colors(cv2.blur(pixels, (3, 3)), tissue), white)


def _has_red_counterstain(colors: np.ndarray, white: np.ndarray) -> bool:
    """Return whether the colors run from blue to red or brown, instead of from blue to magenta."""
    pinkness, blueness = _compute_chromaticity(colors, white)
    if len(pinkness) < _MIN_SLOPE_PIXELS:
        return False
    (variance, covariance), _ = np.cov(pinkness, blueness)
    has_strong_eosin = (pinkness + blueness >= _STRONG_EOSIN_SUM).mean() >= _STRONG_EOSIN_FRACTION
    return bool(covariance < _MIN_SLOPE * variance and not has_strong_eosin)


def sample_colors(pixels: np.ndarray, mask: Mask) -> Pixels:
    """Return evenly spaced pixels of `mask`, as an array of shape (count, 3)."""
    indices = np.flatnonzero(mask)
    return pixels.reshape(-1, 3)[indices[:: 1 + len(indices) // _MAX_SAMPLE_PIXELS]]


def _compute_chromaticity(colors: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pinkness and blueness of the `colors` that absorb enough light to measure."""
    absorbance = np.log(white / colors.clip(1)).clip(0)
    absorbance = absorbance[absorbance.mean(axis=1) > _MIN_ABSORBANCE]
    red, green, blue = (absorbance / absorbance.sum(axis=1, keepdims=True)).T
    return green - red, green - blue
