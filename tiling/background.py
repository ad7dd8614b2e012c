"""Estimate the background color of a slide, and correct its thumbnail for tint and illumination.

Background is bright and flat. It is detected in cells of a few thumbnail pixels, and its color is
fitted as a smooth surface that follows uneven illumination and extends under the tissue. Padding
and pale tissue can also be bright and flat, and must be distinguished from it.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from tiling import morphology
from wsi.geometry import Mask, Pixels
from wsi.slide import Slide, Thumbnail

DEFAULT_BACKGROUND_LEVEL = 242
_MIN_CELL_PX = 4
_MAX_CELLS = 30_000
_MAX_FLAT_RANGE_LEVELS = 5
_MIN_BACKGROUND_LEVEL = 110
_MAX_TINT_LEVELS = 50
_PURE_WHITE_LEVEL = 253
_MIN_BACKGROUND_FRACTION = 0.005
_MIN_CANDIDATE_FRACTION = 0.05
_DARK_RATIO = 0.85
_MIN_STAIN_LEVELS = 4
_MAX_RESIDUAL_LEVELS = 3
_FIT_ROUNDS = 3
_MAX_FITTED_CELLS = 2_000
_MIN_BORDER_FRACTION = 0.1
_NEIGHBORHOOD = np.ones((7, 7))
_MAX_GRAIN_LEVELS = 0.5  # scanned glass measures up to 0.3
_GRAIN_PATCHES = 9
_GRAIN_PATCH_PX = 24

_NOISE_LEVELS = 2
_MAX_BLEED_LEVELS = 8
_MIN_SHADE_LEVELS = 5


@dataclass(frozen=True)
class _Background:
    """A bright, flat region that may be the background."""

    surface: Pixels  # its colour in every cell
    flat_cells: Mask
    matching_cells: Mask  # all cells of its color, flat or not


def estimate_background(slide: Slide, thumbnail: Thumbnail) -> Pixels | None:
    """Return a low-resolution image of the background, or None if there is no tint to correct."""
    height, width = thumbnail.pixels.shape[:2]
    cell_px = max(_MIN_CELL_PX, round(math.sqrt(height * width / _MAX_CELLS)))
    if min(height, width) < cell_px:
        return None
    cells = _average_cells(thumbnail.pixels, cell_px)
    # Pure white is padding or overexposed background. Neither has a tint to correct.
    white = np.minimum.reduce(cv2.split(cells)) >= _PURE_WHITE_LEVEL
    candidates = _find_bright_flat_cells(thumbnail.pixels, cells, cell_px) & ~white
    if candidates.sum() <= _MIN_BACKGROUND_FRACTION * (~white).sum():
        return None

    def has_grain(background: _Background) -> bool:
        corners_px = np.argwhere(background.flat_cells)[:, ::-1] * cell_px * thumbnail.step
        return _measure_grain(slide, corners_px) > _MAX_GRAIN_LEVELS

    best = _fit_background(cells, candidates)
    others = candidates & ~best.matching_cells
    if others.sum() > _MIN_CANDIDATE_FRACTION * candidates.sum():
        # Some scanners pad with light gray. The background is then the region around the tissue.
        other = _fit_background(cells, others)
        is_around_tissue = _is_around_tissue(cells, other, alternative=best.matching_cells)
        if is_around_tissue and _is_on_border(other) and not has_grain(other):
            best = other

    colors = cells[best.flat_cells]
    best_lit = colors[:, 1] >= np.percentile(colors[:, 1], 90)  # a lens tints its dim corners
    color = np.median(colors[best_lit], axis=0)
    if not has_stain_hue(color):
        return best.surface
    # Color cannot separate a pink background from pale tissue. Require two of three criteria:
    # bright, without grain, and surrounding darker tissue.
    is_around_tissue = _is_around_tissue(cells, best, alternative=white)
    is_smooth = not has_grain(best)
    if white.sum() > _MIN_CANDIDATE_FRACTION * len(colors) and not (is_around_tissue and is_smooth):
        return None  # the white region is the background
    criteria = [color.max() >= DEFAULT_BACKGROUND_LEVEL - 2, is_smooth, is_around_tissue]
    return best.surface if sum(criteria) >= 2 else None


def has_stain_hue(color: np.ndarray) -> bool:
    """Test for a hue that absorbs green most, as H&E does: not blue, green or yellow."""
    red, green, blue = color
    return bool(max(red, blue) - green > _MIN_STAIN_LEVELS and green <= min(red, blue) + 3)


def _find_bright_flat_cells(pixels: Pixels, cells: Pixels, cell_px: int) -> Mask:
    channels = cv2.split(cells)
    dimmest, brightest = np.minimum.reduce(channels), np.maximum.reduce(channels)
    within_cell = _average_cells(_compute_local_range(cv2.extractChannel(pixels, 1)), cell_px)
    between_cells = [_compute_local_range(channel) for channel in channels]
    is_flat = np.maximum.reduce([within_cell, *between_cells]) <= _MAX_FLAT_RANGE_LEVELS
    return is_flat & (dimmest >= _MIN_BACKGROUND_LEVEL) & (brightest - dimmest <= _MAX_TINT_LEVELS)


def _average_cells(image: np.ndarray, cell_px: int) -> np.ndarray:
    rows, columns = image.shape[0] // cell_px, image.shape[1] // cell_px
    cropped = image[: rows * cell_px, : columns * cell_px]
    return cv2.resize(cropped, (columns, rows), interpolation=cv2.INTER_AREA)


def _compute_local_range(image: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3)))


def _find_least_stained_region(cells: np.ndarray, candidates: Mask) -> Mask:
    """Return the largest flat region, or a less stained one if the largest is pale tissue."""
    labels, statistics = morphology.label_components(candidates)
    areas = statistics[1:, cv2.CC_STAT_AREA]
    red, green, blue = (
        np.bincount(labels[candidates], channel)[1:] / areas for channel in cells[candidates].T
    )
    stain, largest = (red + blue) / 2 - green, areas.argmax()
    is_candidate = (
        (stain <= stain[largest] - _MIN_STAIN_LEVELS)
        & (areas >= _MIN_CANDIDATE_FRACTION * areas[largest])
        & (green >= _DARK_RATIO * green[largest])
    )
    return labels == 1 + ((areas * is_candidate).argmax() if is_candidate.any() else largest)


def _fit_background(cells: Pixels, candidates: Mask) -> _Background:
    """Fit a quadratic surface per channel, growing the inliers from one seed region."""
    rows, columns = candidates.shape
    y, x = (np.indices((rows, columns)).reshape(2, -1) * [[2 / rows], [2 / columns]]) - 1
    terms = np.array([np.ones_like(x), x, y, x * x, x * y, y * y], np.float32)
    inliers = _find_least_stained_region(cells, candidates)
    for _ in range(_FIT_ROUNDS):
        indices = np.flatnonzero(inliers)[:: 1 + inliers.sum() // _MAX_FITTED_CELLS]
        samples = cells.reshape(-1, 3)[indices].astype(np.float32)
        mean = samples.mean(axis=0)
        # `rcond` drops the terms that a small background region cannot constrain.
        weights = np.linalg.lstsq(terms[:, indices].T, samples - mean, rcond=0.01)[0]
        planes = mean[:, None] + np.einsum("tc,tn->cn", weights, terms)
        planes = planes.clip(samples.min(axis=0)[:, None], samples.max(axis=0)[:, None])
        surface = planes.T.round().astype(np.uint8, order="C").reshape(cells.shape)
        residual = np.maximum.reduce(cv2.split(cv2.absdiff(cells, surface)))
        if (new_inliers := candidates & (residual <= _MAX_RESIDUAL_LEVELS)).any():
            inliers = new_inliers
    return _Background(surface, inliers, residual <= 2 * _MAX_RESIDUAL_LEVELS)


def _is_around_tissue(cells: Pixels, background: _Background, alternative: Mask) -> bool:
    """Return whether more dark tissue borders on `background` than on `alternative`."""
    darker = cells[..., 1] < _DARK_RATIO * background.surface[..., 1]
    neighborhood = cv2.dilate(darker.view(np.uint8), _NEIGHBORHOOD) > 0
    return bool(
        (neighborhood & background.matching_cells).sum() > (neighborhood & alternative).sum()
    )


def _is_on_border(background: _Background) -> bool:
    return bool(morphology.get_border(background.flat_cells).mean() >= _MIN_BORDER_FRACTION)


def _measure_grain(slide: Slide, corners_px: np.ndarray) -> float:
    """Measure texture at about 1 µm, which a thumbnail averages out, at a few of `corners_px`."""
    corners_px = corners_px[np.linspace(0, len(corners_px) - 1, _GRAIN_PATCHES).astype(int)]
    side_px = _GRAIN_PATCH_PX * max(1, round(1 / max(slide.spacing)))
    boxes = np.hstack([corners_px, np.full_like(corners_px, side_px)])
    greens = slide.read_boxes(boxes, _GRAIN_PATCH_PX, "box")[0][..., 1].astype(np.float32)
    return float(np.median([np.abs(green - cv2.blur(green, (5, 5))).mean() for green in greens]))


@dataclass(frozen=True)
class CorrectedThumbnail:
    """A thumbnail corrected to a neutral, uniform background."""

    pixels: Pixels
    background_level: int  # the same in all three channels
    gain: float  # the factor applied to the green channel
    darker_than_background: Mask | None  # None unless the background is pink


def correct_illumination(slide: Slide, thumbnail: Thumbnail) -> CorrectedThumbnail:
    pixels, surface = thumbnail.pixels, estimate_background(slide, thumbnail)
    if surface is None:
        return CorrectedThumbnail(
            pixels.copy(), max(DEFAULT_BACKGROUND_LEVEL, int(pixels.max())), 1.0, None
        )
    color = np.array(cv2.mean(surface)[:3])
    level = max(DEFAULT_BACKGROUND_LEVEL, round(color.mean()))
    illumination = np.asarray(cv2.resize(surface, pixels.shape[1::-1]), np.uint8)
    white_level = max(level, round(color.max()))
    if white_level - color.min() > _NOISE_LEVELS:
        illumination = _whiten_bright_regions(
            illumination, pixels, int(color.argmin()), white_level
        )
    result = np.asarray(
        cv2.divide(_remove_color_bleed(pixels, illumination), illumination, scale=level), np.uint8
    )
    is_pink = has_stain_hue(color)
    darker = result[..., 1] <= level - _MIN_SHADE_LEVELS if is_pink else None
    return CorrectedThumbnail(result, level, level / color[1], darker)


def _remove_color_bleed(pixels: Pixels, illumination: Pixels) -> Pixels:
    """Remove JPEG color bleed, which makes a channel slightly brighter than the illumination."""
    excess = np.arange(256)
    bleed = (
        np.where(excess <= _MAX_BLEED_LEVELS, excess - _NOISE_LEVELS, 0).clip(0).astype(np.uint8)
    )
    return np.asarray(
        cv2.subtract(pixels, cv2.LUT(cv2.subtract(pixels, illumination), bleed)), np.uint8
    )


def _whiten_bright_regions(
    background: Pixels, pixels: Pixels, channel: int, white_level: int
) -> Pixels:
    """Shift the background toward white where pixels, such as padding, are brighter than it.

    Such pixels lack the tint, so correction would give them the complementary color. `channel` is
    the background's darkest channel.
    """
    excess = cv2.extractChannel(cv2.subtract(pixels, background), channel)
    excess[excess <= _MAX_BLEED_LEVELS] = 0
    to_white = cv2.subtract(np.full_like(background, white_level), background)
    fraction = cv2.divide(excess, np.maximum(cv2.extractChannel(to_white, channel), 1), scale=255)
    whitening = cv2.multiply(to_white, cv2.merge([fraction] * 3), scale=1 / 255)
    return np.asarray(cv2.add(background, whitening), np.uint8)
