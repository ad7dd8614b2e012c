"""Detect artifacts: pen marks and coverslip edges in a thumbnail, and out-of-focus tiles.

A coverslip edge and its mounting medium can be purple enough to be mistaken for stain. Unlike
tissue, they have low saturation and are uniform along their length for millimeters.
"""

import math

import cv2
import numpy as np
from cv2.typing import MatLike

from tiling import morphology
from wsi.geometry import Mask, Pixels

# Pen strokes are wider than twice this; dark nuclei, pigment and capillaries are not.
_MIN_HALF_WIDTH_UM = 24
_EDGE_UM = 200
_RIM_UM = 100
_STROKE_LENGTH_IN_WIDTHS = 3
_ON_BACKGROUND_FRACTION = 0.1
_SMOOTH_GRAY_LEVELS = 2.0

# The fraction of absorbance that is in green alone: 0.5 to 0.7 for stains, and 0 for gray.
_MAX_COLOR_FRACTION = 0.45
_MIN_LENGTH_UM = 1_000
_MIN_LENGTH_IN_WIDTHS = 8
_MIN_LENGTH_IN_WIDTHS_AT_BORDER = 3
_TEXTURE_WINDOW_PX = 7
_TISSUE_BORDER_UM = 64
_MAX_TEXTURE_LEVELS = 1.2
_MAX_GRADIENT_RATIO = 0.15

# Differences between these blurs hold detail at the scale of nuclear edges, and the structure of
# whole cells.
_FINE_UM, _MIDDLE_UM, _COARSE_UM = 0.7, 1.4, 4
_MIN_STRUCTURE_LEVELS = 1.0
# Sharp scans measure 0.3 to 0.9. Tiles under a Gaussian blur of 2.5 µm measure about 0.21.
_MIN_SHARPNESS = 0.24
_CLEAR_SHARPNESS = 0.28  # well above the error of `_estimate_bands`
_RESIDUAL_MIDDLE_KERNEL = np.array([0.12, 0.76, 0.12])  # its variance is (1.4² - 1) / 2²


def find_ink(pixels: Pixels, background: Mask, spacing_um: float) -> Mask:
    red, green, blue = cv2.split(pixels)
    # Prefilter: few pixels are dark, green or blue enough to be ink.
    candidates = (green < 128) | (cv2.subtract(green, red) > 8) | (cv2.subtract(blue, red) > 70)
    indices = np.flatnonzero(candidates)
    ink, reds = np.zeros_like(candidates), np.zeros_like(candidates)
    ink.flat[indices], reds.flat[indices] = _classify_pen_colors(
        pixels.reshape(-1, 3).take(indices, axis=0)
    )
    ink = morphology.open_mask(ink, _MIN_HALF_WIDTH_UM, spacing_um)
    reds = morphology.open_mask(reds, _MIN_HALF_WIDTH_UM, spacing_um)
    if ink.any():
        # A stroke fades toward its edges, where color alone cannot identify it.
        brightest = np.maximum(red, blue)
        is_gray = (brightest < 150) & (cv2.subtract(brightest, green) < 24)
        tinted = (cv2.subtract(green, red) > 3) | is_gray
        ink = morphology.select_seeded_regions(
            ink | (tinted & morphology.dilate_mask(ink, _EDGE_UM, spacing_um)), ink
        )
    return ink | _find_red_pen(reds, pixels, background, spacing_um) if reds.any() else ink


def _classify_pen_colors(colors: np.ndarray) -> tuple[Mask, Mask]:
    """Return a mask of green, blue or black pen colors, and a mask of red ones.

    Both stains absorb green most, so a color with more green than red is not stain.
    """
    red, green, blue = colors.T.astype(np.int16, order="C")
    brightest = np.maximum(red, blue)
    is_green = (green > red + 8) & (green >= blue - 12)
    is_blue = (green > red + 28) | ((green >= red - 5) & (blue > red + 70))
    is_black = (brightest < 100) & ((red + blue) // 2 - green <= brightest // 8 + 3)
    is_red = (red > 90) & (2 * green < red) & (5 * (blue - green) < red - green + 30)
    return is_green | is_blue | is_black, is_red


def _find_red_pen(reds: Mask, pixels: Pixels, background: Mask, spacing_um: float) -> Mask:
    """Separate red pen from blood, which has its color, by two of: long, smooth, on background."""
    labels, statistics = morphology.label_components(reds)
    pen = np.zeros_like(reds)
    margin = int(_RIM_UM / spacing_um) + 3
    for label, (left, top, width, height, area_px) in enumerate(statistics[1:], 1):
        window = np.s_[
            max(0, top - margin) : top + height + margin,
            max(0, left - margin) : left + width + margin,
        ]
        component = labels[window] == label
        width_px = 2 * morphology.compute_distance_px(np.pad(component, 1)).max()
        outside_px = morphology.compute_distance_px(~component)
        rim = (outside_px > margin - 2) & (outside_px <= margin)

        is_long = area_px >= _STROKE_LENGTH_IN_WIDTHS * width_px**2
        is_smooth = np.median(_compute_grain(pixels[window])[component]) < _SMOOTH_GRAY_LEVELS
        is_on_background = rim.any() and background[window][rim].mean() >= _ON_BACKGROUND_FRACTION
        if int(is_long) + int(is_smooth) + int(is_on_background) >= 2:
            pen[window] |= component
    return pen


def find_textured_ink(pixels: Pixels, ink: Mask) -> Mask:
    """Return the components of `ink` that are mostly textured, as densely stained tissue is."""
    if not ink.any():
        return ink
    labels, statistics = morphology.label_components(ink)
    textured = ink & (_compute_grain(pixels) >= _SMOOTH_GRAY_LEVELS)
    textured_px = np.bincount(labels[textured], minlength=len(statistics))
    return (2 * textured_px > statistics[:, cv2.CC_STAT_AREA])[labels]


def _compute_grain(pixels: Pixels) -> np.ndarray:
    """Return each pixel's difference from the mean of its neighbors, in gray levels."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.absdiff(gray, cv2.blur(gray, (3, 3)))


def find_coverslip_edge(
    pixels: Pixels, stained: Mask, background_level: int, spacing_um: float
) -> Mask:
    """Find the edge among the `stained` pixels of a thumbnail with a neutral background."""
    edge, border = np.zeros_like(stained), np.ones_like(stained)
    border[1:-1, 1:-1] = False
    grayish = stained & _is_grayish(pixels, background_level)
    for window in _find_long_components(grayish, spacing_um):
        uniform = grayish[window] & _has_uniform_direction(pixels[window][..., 1])
        if _find_bands(uniform, border[window], spacing_um).any():
            # The border of a tissue section is also grayish, and may be straight.
            tissue = morphology.open_mask(
                stained[window] & ~grayish[window], _TISSUE_BORDER_UM, spacing_um
            )
            uniform &= ~morphology.dilate_mask(tissue, _TISSUE_BORDER_UM, spacing_um)
            edge[window] |= _find_bands(uniform, border[window], spacing_um)
    return edge


def _is_grayish(pixels: Pixels, background_level: int) -> Mask:
    absorbance = np.log(background_level / np.arange(256).clip(1, background_level))
    in_hundredths = (100 * absorbance).round().clip(max=255).astype(np.uint8)
    # Blurred, since JPEG spreads a thin line's colour further than its darkness.
    red, green, blue = cv2.split(cv2.LUT(cv2.blur(pixels, (3, 3)), in_hundredths))
    return cv2.addWeighted(red, 0.5, blue, 0.5, 0) > cv2.convertScaleAbs(
        green, alpha=1 - _MAX_COLOR_FRACTION
    )


def _find_long_components(mask: Mask, spacing_um: float) -> list[tuple[slice, slice]]:
    """Return a window around each connected component that is long enough to be an edge."""
    margin = _TEXTURE_WINDOW_PX + round(3 * _TISSUE_BORDER_UM / spacing_um)
    boxes = morphology.label_components(mask)[1][1:, :4]
    return [
        np.s_[max(0, y - margin) : y + height + margin, max(0, x - margin) : x + width + margin]
        for x, y, width, height in boxes[np.hypot(*boxes[:, 2:].T) * spacing_um >= _MIN_LENGTH_UM]
    ]


def _has_uniform_direction(green: np.ndarray) -> Mask:
    """Test the structure tensor, whose eigenvalues are the squared gradients along and across."""
    dx, dy = (cv2.Sobel(green, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    xx, xy, yy = (
        cv2.blur(product, (_TEXTURE_WINDOW_PX,) * 2) for product in (dx * dx, dx * dy, dy * dy)
    )
    mean, spread = (xx + yy) / 2, cv2.magnitude((xx - yy) / 2, xy)
    return mean - spread <= _MAX_TEXTURE_LEVELS**2 + _MAX_GRADIENT_RATIO**2 * (mean + spread)


def _find_bands(mask: Mask, border: Mask, spacing_um: float) -> Mask:
    """Keep long, narrow components. Those cut by the image border need a lower aspect ratio."""
    labels, statistics = morphology.label_components(mask)
    length_px = np.hypot(statistics[:, cv2.CC_STAT_WIDTH], statistics[:, cv2.CC_STAT_HEIGHT])
    width_px = statistics[:, cv2.CC_STAT_AREA] / np.maximum(length_px, 1)
    min_aspect_ratios = np.full(len(statistics), _MIN_LENGTH_IN_WIDTHS)
    min_aspect_ratios[labels[border]] = _MIN_LENGTH_IN_WIDTHS_AT_BORDER
    is_band = (length_px * spacing_um >= _MIN_LENGTH_UM) & (
        length_px >= min_aspect_ratios * width_px
    )
    return mask & is_band[labels]


def is_blurred(tile: Pixels, spacing_um: float) -> bool:
    """Detect structure without fine detail. Background and uniform stroma have neither."""
    green: MatLike = cv2.extractChannel(tile, 1).astype(np.float32)
    if abs(spacing_um - 1) > 0.1:  # evaluate every model's tiles at 1 µm/px
        side = max(16, round(len(green) * min(spacing_um, 1.0)))
        green = cv2.resize(green, (side, side), interpolation=cv2.INTER_AREA)
    approx_detail, approx_structure = _estimate_bands(green)
    if approx_detail > _CLEAR_SHARPNESS * approx_structure:  # as most tiles are
        return False
    detail, structure = _measure_bands(green)
    return structure > _MIN_STRUCTURE_LEVELS and detail < _MIN_SHARPNESS * structure


def _measure_bands(green: MatLike) -> tuple[float, float]:
    """Return the amplitudes of the detail and structure bands, in gray levels."""
    fine, middle, coarse = (_blur_image(green, um) for um in (_FINE_UM, _MIDDLE_UM, _COARSE_UM))
    return _compute_difference_std(fine, middle), _compute_difference_std(middle, coarse)


def _estimate_bands(green: MatLike) -> tuple[float, float]:
    """Approximate `_measure_bands` within a few percent from every fourth pixel, 4× faster."""
    fine = np.ascontiguousarray(cv2.GaussianBlur(green, (3, 3), 0)[::2, ::2])  # σ is 0.71
    halved = cv2.pyrDown(green)  # which blurs with a σ of 1
    middle = cv2.sepFilter2D(halved, -1, _RESIDUAL_MIDDLE_KERNEL, _RESIDUAL_MIDDLE_KERNEL)
    coarse = cv2.GaussianBlur(halved, (11, 11), math.sqrt(_COARSE_UM**2 - 1) / 2)
    return _compute_difference_std(fine, middle), _compute_difference_std(middle, coarse)


def _blur_image(image: MatLike, sigma_px: float) -> MatLike:
    return cv2.GaussianBlur(image, (0, 0), sigma_px)


def _compute_difference_std(first: MatLike, second: MatLike) -> float:
    return cv2.meanStdDev(cv2.subtract(first, second))[1].item()
