"""Colors, patterns and outlines for each tissue category, and encoding of the rendered images.

Confidently benign tissue is not marked. Categories differ in pattern, and in lightness or along the
blue-yellow axis, so that colour-blind readers can distinguish them.
"""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from models.bundle.probabilities import Floats
from slidemaps.results.label_map import MALIGNANT_CATEGORIES, CellArray, CellCategory
from slidemaps.results.messages import UNSCORED_CAUSES
from slidemaps.results.palette import Color
from wsi.geometry import Pixels

# Chroma subsampling is off, because it would blur thin outlines.
_JPEG_OPTIONS = [
    cv2.IMWRITE_JPEG_QUALITY, 88,
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
]  # fmt: skip

Pattern = Literal["", "/", "\\", "x", "-", "."]  # as matplotlib names them
_OUTLINE_PX = 2
BORDER_PX = 7  # a faded tint keeps this border at full opacity, to show which side is inside
PATTERN_OPACITY = 0.6
SEAM_BLUR_TILES = 1 / 7
_FADING_TILE_PX, _FADED_OPACITY_FRACTION = (20, 70), 0.3
_PATTERN_PERIOD_PX = 12
_SWATCH_SIZE = (26, 18)
_COLORBAR_SIZE = (128, 14)
# For user annotations; distinct from the red, amber, blue and grey of predictions.
ANNOTATION_COLORS = {"benign": (0, 200, 200), "malignant": (110, 0, 160), "outlines": (0, 0, 0)}


def encode_image(image: Pixels, suffix: str) -> bytes:
    """Encode RGB(A) as `.png` or `.jpg`. OpenCV writes PNG several times faster than Pillow."""
    conversion = cv2.COLOR_RGB2BGR if image.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
    options = _JPEG_OPTIONS if suffix == ".jpg" else []
    return cv2.imencode(suffix, cv2.cvtColor(image, conversion), options)[1].tobytes()


def encode_data_url(image: Pixels, suffix: str) -> str:
    subtype = {".png": "png", ".jpg": "jpeg"}[suffix]
    return f"data:image/{subtype};base64,{base64.b64encode(encode_image(image, suffix)).decode()}"


@dataclass(frozen=True)
class Style:
    name: str
    color: Color
    filled: tuple[int, ...]  # the values of the image that get the tint and the pattern
    tint_opacity: float = 0
    pattern: Pattern = ""
    outlined: tuple[int, ...] = ()  # the values that lie within the outline
    tint_color: Color | None = None  # if it differs from `color`

    def get_tint_opacity(self, tile_px: float) -> float:
        """Return the tint's opacity, which fades for outlined styles once nuclei become visible."""
        fraction = (
            np.interp(tile_px, _FADING_TILE_PX, (1, _FADED_OPACITY_FRACTION))
            if self.outlined
            else 1
        )
        return self.tint_opacity * float(fraction)


def make_tint_style(name: str, color: Color, tint_opacity: float) -> Style:
    """Make the legend style of an area that has a tint but no outline or pattern."""
    return Style(name, color, (1,), tint_opacity)


_GRAY = (55, 55, 55)
_RED, _AMBER, _BLUE = (200, 10, 20), (250, 160, 0), (0, 90, 230)


def _make_outlined_style(
    name: str, color: Color, category: CellCategory, tint_opacity: float, pattern: Pattern
) -> Style:
    return Style(name, color, (category,), tint_opacity, pattern, (category,))


CONFIDENT_MALIGNANT = _make_outlined_style(
    "Called malignant, sure", _RED, CellCategory.CONFIDENT_MALIGNANT, 0.22, ""
)
UNCERTAIN_MALIGNANT = Style(
    "Called malignant, unsure",
    _AMBER,
    (CellCategory.UNCERTAIN_MALIGNANT,),
    0.15,
    "/",
    MALIGNANT_CATEGORIES,
)
OOD_BENIGN = _make_outlined_style(
    "Called benign, unfamiliar", _BLUE, CellCategory.OOD_BENIGN, 0.1, "."
)
OOD_MALIGNANT = dataclasses.replace(
    _make_outlined_style(
        "Called malignant, unfamiliar", _BLUE, CellCategory.OOD_MALIGNANT, 0.3, "."
    ),
    tint_color=_AMBER,
)
UNCERTAIN_BENIGN = Style(
    "Called benign, unsure", (255, 235, 50), (CellCategory.UNCERTAIN_BENIGN,), 0.28
)
CONFIDENT_BENIGN = Style(
    "Called benign, sure", (0, 170, 190), (CellCategory.CONFIDENT_BENIGN,), 0.25
)
UNMARKED_CONFIDENT_BENIGN = Style("Called benign, sure (left bare)", (255, 255, 255), ())
# For a model that is never confident of a benign label, where a tint would cover all the tissue.
UNMARKED_UNCERTAIN_BENIGN = Style("Called benign, unsure (left bare)", (255, 255, 255), ())


def _make_unscored_style(category: CellCategory, pattern: Pattern) -> Style:
    name = f"Not scored: {UNSCORED_CAUSES[category.name.lower()]}"
    return _make_outlined_style(name, _GRAY, category, 0.25, pattern)


INK = _make_unscored_style(CellCategory.INK, "\\")
UNSCORED = (
    Style("Not scored: outside the region", (190, 190, 190), (CellCategory.OUTSIDE_ROI,), 0.6),
    _make_unscored_style(CellCategory.BLURRED, "-"),
    INK,
    _make_unscored_style(CellCategory.UNREADABLE, "x"),
)
# Later styles are drawn on top.
LABEL_STYLES = (OOD_BENIGN, UNCERTAIN_MALIGNANT, OOD_MALIGNANT, CONFIDENT_MALIGNANT)


@dataclass(frozen=True)
class Colormap:
    """Maps values to RGBA. Each stop is a value, a colour and an opacity; the last value is 1."""

    stops: tuple[tuple[float, Color, float], ...]

    @property
    def minimum(self) -> float:
        return self.stops[0][0]

    @functools.cached_property
    def lookup_table(self) -> Pixels:
        """RGBA for 256 levels."""
        values, rgba = [s[0] for s in self.stops], [(*c, 255 * a) for _, c, a in self.stops]
        levels = np.linspace(self.minimum, 1, 256)
        channels = [np.interp(levels, values, channel) for channel in np.transpose(rgba)]
        return np.column_stack(channels).round().astype(np.uint8)

    def __call__(self, values: Floats) -> Pixels:
        """Map `values` to RGBA, treating NaN as 0."""
        offsets = np.maximum(np.nan_to_num(values) - self.minimum, 0, dtype=np.float32)
        return self.map_levels(cv2.convertScaleAbs(offsets, alpha=255 / (1 - self.minimum)))

    def map_levels(self, levels: np.ndarray) -> Pixels:
        return _lookup_colors(self.lookup_table, levels)

    @functools.cached_property
    def colorbar(self) -> Pixels:
        width, height = _COLORBAR_SIZE
        return _blend_on_white(self(np.tile(np.linspace(self.minimum, 1, width), (height, 1))))


# For heatmaps and probabilities. H&E has no yellow or orange, so stain cannot be mistaken for them.
HEATMAP_COLORMAP = Colormap(
    (
        (0, (255, 230, 40), 0),
        (0.07, (255, 230, 40), 0),
        (0.28, (255, 220, 30), 0.42),
        (0.6, (250, 130, 0), 0.54),
        (1, (175, 15, 0), 0.66),
    )
)
# For a heatmap that explains a benign label, where warm colours would suggest malignancy.
BENIGN_HEATMAP_COLORMAP = Colormap(
    (
        (0, (90, 235, 255), 0),
        (0.07, (90, 235, 255), 0),
        (0.28, (70, 225, 250), 0.38),
        (0.6, (0, 160, 225), 0.52),
        (1, (0, 60, 150), 0.66),
    )
)
# Diverges from a transparent zero along the blue-yellow axis, which red-green deficiencies spare.
# Blue is fainter than orange, because it covers most of a typical slide.
ATTRIBUTION_COLORMAP = Colormap(
    (
        (-1, (0, 125, 215), 0.32),
        (-0.55, (0, 185, 235), 0.21),
        (-0.04, (90, 235, 255), 0),
        (0.04, (255, 230, 40), 0),
        (0.18, (255, 210, 20), 0.45),
        (0.5, (250, 125, 0), 0.56),
        (1, (175, 15, 0), 0.66),
    )
)
SIOU_COLORMAP = Colormap(
    ((0, (190, 235, 255), 0.45), (0.5, (40, 150, 230), 0.55), (1, (0, 20, 120), 0.7))
)


def paint_styles(
    image: CellArray, styles: Sequence[Style], tile_px: float = 0, corner_px: Sequence[int] = (0, 0)
) -> Pixels:
    """Render an array of categories as RGBA.

    `tile_px` is the tile size in image pixels. `corner_px` is this image's offset in a larger one,
    so that patterns align across images.
    """
    color_indices, colors = np.zeros(image.shape, np.uint8), [(0, 0, 0, 0)]

    def paint_mask(mask: np.ndarray, color: Color, opacity: float) -> None:
        colors.append((*color, round(255 * opacity)))
        np.copyto(color_indices, len(colors) - 1, where=mask > 0)

    for style in styles:
        if (mask := _select_values(image, style.filled)).any():
            tint_color, tint_opacity = (
                style.tint_color or style.color,
                style.get_tint_opacity(tile_px),
            )
            paint_mask(mask, tint_color, tint_opacity)
            if tint_opacity < style.tint_opacity:
                paint_mask(_get_inner_border(mask, BORDER_PX), tint_color, style.tint_opacity)
            if style.pattern:
                lines = _make_pattern_mask(style.pattern, image.shape, corner_px)
                paint_mask(mask & lines, style.color, PATTERN_OPACITY)
    for style in styles:
        if style.outlined and (mask := _select_values(image, style.outlined)).any():
            paint_mask(_get_inner_border(mask, _OUTLINE_PX), style.color, 1)
    return _lookup_colors(np.array(colors, np.uint8), color_indices)


@functools.lru_cache(maxsize=128)
def render_swatch(style: Style) -> Pixels:
    """Render a legend's sample of `style`."""
    if not style.filled:
        return _blend_on_white(np.zeros((*_SWATCH_SIZE[::-1], 4), np.uint8), frame=True)
    image = np.pad(np.full(_SWATCH_SIZE[::-1], style.filled[0], np.uint8), 1)
    return _blend_on_white(paint_styles(image, [style])[1:-1, 1:-1])


def blend_overlay(image: Pixels, rgba: Pixels) -> Pixels:
    result = image.copy()
    left, top, width, height = cv2.boundingRect(cv2.extractChannel(rgba, 3))
    if width:
        window = np.s_[top : top + height, left : left + width]
        opacity = rgba[window][..., 3] / np.float32(255)
        colors = cv2.cvtColor(rgba[window], cv2.COLOR_RGBA2RGB)
        result[window] = cv2.blendLinear(colors, result[window], opacity, 1 - opacity)
    return result


def blur_tile_seams(heatmap: Floats, tile_cells: float) -> Floats:
    """Smooth the discontinuities between tiles, for a network that sees each tile separately."""
    sigma_cells = SEAM_BLUR_TILES * tile_cells
    if not heatmap.size:
        return heatmap
    blurred = cv2.GaussianBlur(heatmap, (0, 0), sigma_cells, borderType=cv2.BORDER_REPLICATE)
    return np.asarray(blurred, np.float32)


def blend_heatmap(image: Pixels, heatmap: Floats, colormap: Colormap = HEATMAP_COLORMAP) -> Pixels:
    """Resize `heatmap`, with values in the range of `colormap`, to `image` and composite it."""
    resized = cv2.resize(heatmap.astype(np.float32), image.shape[1::-1])
    return blend_overlay(image, colormap(np.asarray(resized, np.float32)))


def _blend_on_white(rgba: Pixels, frame: bool = False) -> Pixels:
    image = blend_overlay(np.full((*rgba.shape[:2], 3), 255, np.uint8), rgba)
    if frame:
        image[[0, -1]] = image[:, [0, -1]] = 190
    return image


def _lookup_colors(table: Pixels, indices: np.ndarray) -> Pixels:
    """Index an RGBA table. Viewing each entry as one uint32 is several times faster."""
    return table.view(np.uint32)[:, 0].take(indices)[..., None].view(np.uint8)


def _select_values(image: CellArray, values: tuple[int, ...]) -> np.ndarray:
    table = np.zeros(256, np.uint8)
    table[list(values)] = 1
    return cv2.LUT(image, table)


def _get_inner_border(mask: np.ndarray, width_px: int) -> np.ndarray:
    return mask - cv2.erode(mask, np.ones((2 * width_px + 1,) * 2, np.uint8))


def _make_pattern_mask(name: str, shape: tuple[int, ...], corner_px: Sequence[int]) -> np.ndarray:
    period = _PATTERN_PERIOD_PX
    y, x = (np.indices((period, period)) + np.reshape(corner_px[::-1], (2, 1, 1))) % period
    rising, falling = (x + y) % period == 0, x == y
    dots = (x % (period // 2) < 2) & (y % (period // 2) < 2) & (x // 6 == y // 6)
    unit = {"/": rising, "\\": falling, "x": rising | falling, "-": y % 6 == 0, ".": dots}[name]
    return np.tile(unit, np.floor_divide(shape, period) + 1)[: shape[0], : shape[1]]
