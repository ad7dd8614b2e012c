"""Draw a publication figure with matplotlib, using the raster styles as vectors and text."""

import io
import math
import string
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import matplotlib as mpl
import numpy as np
import shapely
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse, PathPatch, Rectangle
from matplotlib.path import Path

from slidemaps.errors import UsageError
from slidemaps.rendering.layers import Layer
from slidemaps.rendering.markers import RING_RADIUS_PX, locate_region_markers
from slidemaps.rendering.panels import choose_scale_bar
from slidemaps.rendering.styles import (
    CONFIDENT_BENIGN,
    LABEL_STYLES,
    PATTERN_OPACITY,
    UNCERTAIN_BENIGN,
    Style,
)
from slidemaps.results.label_map import Region
from tiling.measurements import extract_polygons
from wsi.geometry import Pixels

MM_PER_INCH = 25.4
_PX_PER_INCH = 150  # the resolution at which print shows about as much detail as a screen
_MARKER_PX_PER_INCH = 190  # at which the markers fit the font
_MARGIN_MM, _GAP_MM, _TITLE_MM, _LINE_MM = 1, 3, 5, 3.8
_MIN_PANEL_WIDTH_MM, _DEFAULT_PANEL_WIDTH_MM, _MAX_PANEL_HEIGHT_MM = 40, 55, 150
_SWATCH_MM, _COLORBAR_MM = (4.5, 2.6), 20
_FONT_PT, _CHARACTER_MM, _OUTLINE_PT = 7, 1.4, 0.7
# Keep text editable, in a font type that journals accept.
RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": _FONT_PT,
    "hatch.linewidth": 0.35,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
_TEXT_STYLE: dict[str, Any] = {"color": "black", "parse_math": False, "va": "center"}
_FRAME_STYLE: dict[str, Any] = {"facecolor": "none", "edgecolor": "0.6", "linewidth": 0.4}
_NUMBER_BOX_STYLE = {
    "boxstyle": "round,pad=0.1",
    "facecolor": "white",
    "alpha": 0.85,
    "linewidth": 0,
}
_LABEL_TINTS = (*LABEL_STYLES, UNCERTAIN_BENIGN, CONFIDENT_BENIGN)


class PublicationFigure(Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        with mpl.rc_context(RC_PARAMS):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """Render for a notebook, without requiring pyplot."""
        self.savefig(buffer := io.BytesIO(), format="png", dpi=150)
        return buffer.getvalue()


class FigurePanel(NamedTuple):
    layers: Sequence[Layer]
    threshold: float
    tile_px: int  # tile size in level-0 pixels
    pixels: Pixels  # the histology, with any colormap layer blended in
    shapes: Mapping[Style, tuple[np.ndarray, np.ndarray]]  # the polygons to fill, and to outline
    numbered_regions: Sequence[Region] = ()

    @property
    def title(self) -> str:
        titles = {
            "labels": f"Labels (threshold {self.threshold:g})"
            if len(self.layers) == 1
            else "labels",
            "probability": "Probability of malignancy",
            "siou": "Overlap of the heatmaps (sIoU)",
        }
        return ", ".join(titles.get(layer.id, layer.title) for layer in self.layers)

    @property
    def legend_styles(self) -> list[Style]:
        has_colormap = any(layer.colormap for layer in self.layers)
        styles = dict.fromkeys(style for layer in self.layers for style in layer.legend_styles)
        return [
            style
            for style in styles
            if not has_colormap or style.outlined or (style.filled and self.is_filled(style))
        ]

    def is_filled(self, style: Style) -> bool:
        """Return False for a label's tint over a colormap, where it would read as a value."""
        return style not in _LABEL_TINTS or not any(layer.colormap for layer in self.layers)

    @property
    def legend_line_count(self) -> int:
        colormap_lines = (bool(layer.colormap) + bool(layer.legend_note) for layer in self.layers)
        return len(self.legend_styles) + sum(colormap_lines)


class PanelGrid(NamedTuple):
    rows: int
    columns: int
    width_mm: float
    panel_width_mm: float
    panel_height_mm: float

    @classmethod
    def fit(cls, panel_count: int, aspect: float, width_mm: float, columns: int | None) -> Self:
        """Choose the rows, columns and panel size. `aspect` is a panel's height over its width."""
        max_columns = max(1, int(width_mm / _DEFAULT_PANEL_WIDTH_MM))
        columns = min(
            panel_count, columns or math.ceil(panel_count / math.ceil(panel_count / max_columns))
        )
        cell_mm = (width_mm - 2 * _MARGIN_MM + _GAP_MM) / columns - _GAP_MM
        if cell_mm < _MIN_PANEL_WIDTH_MM:
            raise UsageError(
                f"{columns} panels in a row are too narrow for their legends; lower --columns, "
                "or raise --width-mm"
            )
        panel_mm = min(cell_mm, max(_MAX_PANEL_HEIGHT_MM, cell_mm) / aspect)
        return cls(math.ceil(panel_count / columns), columns, width_mm, panel_mm, panel_mm * aspect)

    def get_left_mm(self, column: int) -> float:
        return _MARGIN_MM + column * (self.width_mm - 2 * _MARGIN_MM + _GAP_MM) / self.columns


def draw_figure(
    panels: Sequence[FigurePanel],
    grid: PanelGrid,
    box_px: np.ndarray,
    pixels_box_px: Sequence[int],
    width_um: float,
    note: str,
    dpi: float,
) -> Figure:
    """Draw the panels. They are the first of `figure.axes`, in level-0 pixel coordinates."""
    rows = [panels[start : start + grid.columns] for start in range(0, len(panels), grid.columns)]
    legends_mm = [_LINE_MM * max(panel.legend_line_count for panel in row) for row in rows]
    tops_mm = np.cumsum([0] + [_TITLE_MM + grid.panel_height_mm + mm + 2 for mm in legends_mm])
    notes = textwrap.wrap(note, int(grid.width_mm / _CHARACTER_MM))
    size_mm = np.array([grid.width_mm, tops_mm[-1] + _LINE_MM * len(notes)])
    with mpl.rc_context(RC_PARAMS):
        figure = PublicationFigure(tuple(size_mm / MM_PER_INCH), dpi, facecolor="white")
        corners_mm = [
            (grid.get_left_mm(index % grid.columns), tops_mm[index // grid.columns] + _TITLE_MM)
            for index in range(len(panels))
        ]
        for panel, (left_mm, top_mm) in zip(panels, corners_mm, strict=True):
            bottom_mm = size_mm[1] - top_mm - grid.panel_height_mm
            bounds_mm = np.array([(left_mm, bottom_mm), grid[-2:]])
            axes = figure.add_axes(tuple((bounds_mm / size_mm).ravel()))
            _draw_panel(axes, panel, box_px, pixels_box_px)
            _draw_scale_bar(axes, width_um)
            _draw_region_markers(axes, panel.numbered_regions, box_px)
        page = figure.add_axes((0, 0, 1, 1), zorder=-1)  # for titles and legends, in mm
        page.set_axis_off()
        letters = string.ascii_uppercase if len(panels) > 1 else [""]
        for panel, letter, (left_mm, top_mm) in zip(panels, letters, corners_mm, strict=False):
            title_y_mm = top_mm - _TITLE_MM / 2.2
            page.text(left_mm, title_y_mm, letter, size=9, weight="bold", **_TEXT_STYLE)
            page.text(left_mm + 4 * len(letter), title_y_mm, panel.title, size=8, **_TEXT_STYLE)
            _draw_legend(page, panel, left_mm, top_mm + grid.panel_height_mm + 0.75 * _LINE_MM)
        for index, line in enumerate(notes):
            page.text(_MARGIN_MM, tops_mm[-1] + (index + 0.4) * _LINE_MM, line, **_TEXT_STYLE)
        page.set(xlim=(0, size_mm[0]), ylim=(size_mm[1], 0))
    return figure


def _draw_panel(
    axes: Axes, panel: FigurePanel, box_px: np.ndarray, pixels_box_px: Sequence[int]
) -> None:
    x, y, width, height = pixels_box_px
    axes.imshow(panel.pixels, extent=(x, x + width, y + height, y), aspect="auto", origin="upper")
    low, high = np.cumsum(box_px.reshape(2, 2), axis=0)
    # Clip outside the visible box, so that the clipped edges get no outline.
    clip_box = shapely.box(*(low - box_px[2:] / 10), *(high + box_px[2:] / 10))
    tile_in_print_px = panel.tile_px / box_px[2] * axes.bbox.width / axes.figure.dpi * _PX_PER_INCH

    def add_polygons(polygons: np.ndarray, style: Style, patch_style: dict[str, Any]) -> None:
        if len(visible := extract_polygons(shapely.intersection(polygons, clip_box))):
            rings = shapely.get_rings(shapely.orient_polygons(visible))
            path = Path.make_compound_path(*(Path(ring.coords, closed=True) for ring in rings))
            axes.add_artist(PathPatch(path, label=style.name, **patch_style))

    for style, (filled, _) in panel.shapes.items():
        if panel.is_filled(style):
            add_polygons(filled, style, _get_fill_style(style, tile_in_print_px))
    for style, (_, outlined) in panel.shapes.items():
        add_polygons(outlined, style, _get_outline_style(style))
    axes.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), xticks=[], yticks=[])
    axes.spines[:].set(linewidth=0.4, color="0.6")


def _get_fill_style(style: Style, tile_px: float = 0) -> dict[str, Any]:
    color = np.divide(style.color, 255)
    return {
        "facecolor": (
            *np.divide(style.tint_color or style.color, 255),
            style.get_tint_opacity(tile_px),
        ),
        "edgecolor": (*color, PATTERN_OPACITY),  # of the pattern
        "hatch": style.pattern * 4 or None,
        "linewidth": 0,
    }


def _get_outline_style(style: Style) -> dict[str, Any]:
    color = np.divide(style.color, 255)
    return {"facecolor": "none", "edgecolor": color, "linewidth": _OUTLINE_PT}


def _draw_scale_bar(axes: Axes, width_um: float) -> None:
    bar, transform = choose_scale_bar(width_um), axes.transAxes
    halo = [patheffects.withStroke(linewidth=3, foreground="white")]
    ends = 0.96 - np.array([bar.width_fraction, 0])
    [line] = axes.plot(
        ends, [0.04, 0.04], transform=transform, path_effects=halo, label="scale bar"
    )
    line.set(color="black", linewidth=1.8, solid_capstyle="butt")
    background = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
    text_style: dict[str, Any] = _TEXT_STYLE | {"ha": "right", "va": "bottom", "bbox": background}
    axes.annotate(bar.text, (0.96, 0.04), (-1, 3), transform, "offset points", **text_style)


def _draw_region_markers(axes: Axes, regions: Sequence[Region], box_px: np.ndarray) -> None:
    size = np.array(axes.bbox.size) / axes.figure.dpi * _MARKER_PX_PER_INCH
    slide_px_per_px = box_px[2:] / size
    halo = [patheffects.withStroke(linewidth=1.6, foreground="white")]
    line_style: dict[str, Any] = {"color": "black", "linewidth": 0.4, "path_effects": halo}
    for marker in locate_region_markers(regions, box_px.tolist(), size.tolist()):
        anchor, number_center, *leader_line = box_px[:2] + slide_px_per_px * np.vstack(
            [marker.anchor, marker.number_center, marker.leader_line]
        )
        if marker.has_ring:
            width, height = 2 * RING_RADIUS_PX * slide_px_per_px
            axes.add_artist(Ellipse(anchor, width, height, fill=False, **line_style))
        axes.add_artist(Line2D(*np.transpose(leader_line), **line_style))
        # Text with a path effect would be saved as outlines, so it gets a box instead of a halo.
        x, y = number_center
        axes.text(x, y, str(marker.number), ha="center", bbox=_NUMBER_BOX_STYLE, **_TEXT_STYLE)


def _draw_legend(page: Axes, panel: FigurePanel, left_mm: float, y_mm: float) -> None:
    """Draw a panel's legend, with its first line centred on `y_mm`."""
    width_mm, height_mm = _SWATCH_MM
    for layer in panel.layers:
        if layer.colormap:
            low, high = layer.limit_labels
            start_mm = left_mm + _CHARACTER_MM * len(low) + 1.5
            extent = (start_mm, start_mm + _COLORBAR_MM, y_mm + height_mm / 2, y_mm - height_mm / 2)
            page.imshow(layer.colormap.colorbar, extent=extent, aspect="auto")
            page.add_patch(
                Rectangle((start_mm, extent[3]), _COLORBAR_MM, height_mm, **_FRAME_STYLE)
            )
            page.text(left_mm, y_mm, low, **_TEXT_STYLE)
            page.text(start_mm + _COLORBAR_MM + 1, y_mm, high, **_TEXT_STYLE)
            y_mm += _LINE_MM
        if layer.legend_note:
            page.text(left_mm, y_mm, layer.legend_note, **_TEXT_STYLE)
            y_mm += _LINE_MM
    for style in panel.legend_styles:
        frame = _get_outline_style(style) if style.outlined else _FRAME_STYLE
        for patch_style in [_get_fill_style(style)] * panel.is_filled(style) + [frame]:
            page.add_patch(
                Rectangle((left_mm + 0.2, y_mm - height_mm / 2), *_SWATCH_MM, **patch_style)
            )
        page.text(left_mm + width_mm + 1.5, y_mm, style.name, **_TEXT_STYLE)
        y_mm += _LINE_MM
