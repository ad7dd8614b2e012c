"""Compose panels into one raster image, with titles, legends and scale bars."""

import functools
import importlib.util
import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from slidemaps.rendering.styles import Colormap, Style, render_swatch
from wsi.geometry import Pixels

_GAP_PX = 16
_TEXT_GRAY, _FRAME_GRAY = 30, 200
_CHARACTER_WIDTH = 0.56  # the mean character width, relative to the font size
_MIN_FONT_PX, _FONT_WIDTH_FRACTION = 14, 0.009  # wide images are viewed scaled down


@dataclass(frozen=True)
class Panel:
    title: str
    pixels: Pixels
    caption: str = ""
    legend_styles: Sequence[Style] = ()
    colormap: Colormap | None = None
    limit_labels: tuple[str, str] = ("0", "1")
    um_per_px: float | None = None


class ScaleBar(NamedTuple):
    width_fraction: float
    text: str


def choose_scale_bar(width_um: float) -> ScaleBar:
    """Choose a round length of at most a quarter of `width_um`."""
    decade = 10 ** math.floor(math.log10(max_length_um := width_um / 4))
    length_um = max(
        step * decade for step in (1, 2, 5) if step * decade <= max_length_um * 1.000001
    )
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    return ScaleBar(length_um / width_um, text)


def draw_tags(pixels: Pixels, tags: Mapping[str, np.ndarray], font_px: int) -> Pixels:
    """Return a copy of `pixels` with each tag centred on its (x, y)."""
    image = Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(image), _load_font(font_px)
    for tag, (x, y) in tags.items():
        draw.text((x, y), tag, (_TEXT_GRAY,) * 3, font, "mm", stroke_width=2, stroke_fill="white")
    return np.array(image)


def compose_panels(
    heading: Sequence[str], panels: Sequence[Panel], columns: int, min_width_px: int = 420
) -> Pixels:
    """Arrange `panels` in rows under `heading`, whose first line is the title."""
    columns = min(columns, len(panels))
    cell_px = max(min_width_px, *(panel.pixels.shape[1] for panel in panels))
    width_px = columns * (cell_px + _GAP_PX) - _GAP_PX
    font_px = max(_MIN_FONT_PX, round(width_px * _FONT_WIDTH_FRACTION))
    lines = _render_paragraph(heading[0], font_px * 3 // 2, width_px, bold=True)
    lines += [
        line for text in heading[1:] for line in _render_paragraph(text, font_px + 1, width_px)
    ]
    rows = [[lines]] + [
        [_render_panel(panel, cell_px, font_px) for panel in panels[start : start + columns]]
        for start in range(0, len(panels), columns)
    ]
    heights = [max(sum(map(len, cell)) for cell in row) + _GAP_PX for row in rows]
    canvas = np.full((_GAP_PX + sum(heights), width_px + 2 * _GAP_PX, 3), 255, np.uint8)
    for row, row_top in zip(rows, itertools.accumulate([_GAP_PX, *heights]), strict=False):
        for column, cell in enumerate(row):
            top, left = row_top, _GAP_PX + column * (cell_px + _GAP_PX)
            for strip in cell:
                target = canvas[top : top + len(strip), left : left + strip.shape[1]]
                target[:] = strip[:, : target.shape[1]]
                top += len(strip)
    return canvas


def _render_panel(panel: Panel, width_px: int, font_px: int) -> list[Pixels]:
    """Return the horizontal strips of a panel, from top to bottom."""
    image = panel.pixels.copy()
    image[[0, -1]] = image[:, [0, -1]] = _FRAME_GRAY
    scale, entries = [], []
    if panel.um_per_px:
        bar = choose_scale_bar(image.shape[1] * panel.um_per_px)
        line = np.full((4, round(bar.width_fraction * image.shape[1]), 3), _TEXT_GRAY, np.uint8)
        scale.append(_stack_horizontally([line, _render_text(bar.text, font_px)]))
    if panel.colormap:
        low, high = (_render_text(end, font_px) for end in panel.limit_labels)
        entries.append(_stack_horizontally([low, panel.colormap.colorbar, high]))
    entries += [
        _stack_horizontally([render_swatch(style), _render_text(style.name, font_px)])
        for style in panel.legend_styles
    ]
    legend: list[Pixels] = []
    for entry in entries:
        if legend and legend[-1].shape[1] + _GAP_PX + entry.shape[1] <= width_px:
            entry = _stack_horizontally([legend.pop(), entry], _GAP_PX)
        legend.append(entry)
    title = _render_text(panel.title, font_px + 1, bold=True)[:, :width_px]
    return [title, image, *scale, *legend, *_render_paragraph(panel.caption, font_px, width_px)]


def _stack_horizontally(parts: Sequence[Pixels], gap_px: int = 6) -> Pixels:
    height, width = max(map(len, parts)), sum(part.shape[1] + gap_px for part in parts) - gap_px
    strip, left = np.full((height, width, 3), 255, np.uint8), 0
    for part in parts:
        top = (height - len(part)) // 2
        strip[top : top + len(part), left : left + part.shape[1]] = part
        left += part.shape[1] + gap_px
    return strip


def _render_paragraph(text: str, font_px: int, width_px: int, bold: bool = False) -> list[Pixels]:
    characters = int(width_px / font_px / _CHARACTER_WIDTH / (1.2 if bold else 1))
    return [_render_text(line, font_px, bold) for line in textwrap.wrap(text, characters)]


@functools.lru_cache(maxsize=256)  # most text repeats between images
def _render_text(text: str, font_px: int, bold: bool = False) -> Pixels:
    printable = "".join(character if character.isprintable() else "?" for character in text)
    font, height = _load_font(font_px, bold), font_px * 8 // 5
    image = Image.new("L", (math.ceil(font.getlength(printable)) + 1, height), 255)
    ImageDraw.Draw(image).text((0, height / 2), printable, _TEXT_GRAY, font, "lm")
    return np.asarray(image.convert("RGB"))


@functools.cache
def _load_font(size_px: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    # Locate the font by path: importing matplotlib would take longer than all the drawing.
    package = importlib.util.find_spec("matplotlib")
    assert package is not None and package.origin is not None
    file = f"mpl-data/fonts/ttf/DejaVuSans{'-Bold' * bold}.ttf"
    return ImageFont.truetype(Path(package.origin).parent / file, size_px)
