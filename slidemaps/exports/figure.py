"""Publication figures: select the box and layers, read their data, and save the figure."""

import logging
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slidemaps.analysis.slide_map import SlideMap
from slidemaps.errors import UsageError, describe_error, describe_value, require_between
from slidemaps.output_directory import OutputDirectory, PathLike, to_path
from slidemaps.rendering.cohort_figure import draw_cohort_figure
from slidemaps.rendering.figure import MM_PER_INCH, FigurePanel, PanelGrid, draw_figure
from slidemaps.rendering.layers import Layer, Overlay, build_layers
from slidemaps.rendering.styles import blend_overlay
from slidemaps.results import layout, messages
from slidemaps.results.cohort import describe_mixed_settings
from slidemaps.results.map_store import ATTRIBUTION, MapStore
from slidemaps.results.source_slide import (
    SlideImage,
    open_source_slide,
    read_preview,
    read_slide_image,
)
from slidemaps.results.summary import Outcome, Summary
from slidemaps.results.tile_store import TileStore, open_tile_store
from wsi.errors import SlideError
from wsi.geometry import SizePx

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_SUFFIXES = (".png", ".pdf", ".svg")
_MAX_PANELS, _MAX_PIXELS = 16, 100_000_000
_MIN_BOX_PX = 16
_REGION_MARGIN, _MIN_REGION_MARGIN_UM = 0.15, 200
_NUMBERS_LAYER = Layer("numbers", "", "")


@dataclass(frozen=True)
class FigureSettings:
    layers: Sequence[str]
    box: Sequence[float] | None
    region: int | None
    width_mm: float
    dpi: int
    columns: int | None
    slides: PathLike | None

    def __post_init__(self) -> None:
        for flag, value, expected_type, bounds in (
            ("--region", self.region, numbers.Integral | None, (1, 1e9)),
            ("--width-mm", self.width_mm, numbers.Real, (50, 1000)),
            ("--dpi", self.dpi, numbers.Real, (50, 1200)),
            ("--columns", self.columns, numbers.Integral | None, (1, _MAX_PANELS)),
        ):
            if not isinstance(value, expected_type):
                expected = "a number" if expected_type is numbers.Real else "an integer"
                raise UsageError(f"{flag} must be {expected}, not {describe_value(value)}")
            require_between(flag, value, *bounds)
        if self.box is not None and self.region is not None:
            raise UsageError("give --box or --region, not both")


def write_figure(
    result_directory: Path, slide_name: str, summary: Summary, path: Path, settings: FigureSettings
) -> Path:
    slide_path = Path(summary.provenance.slide.path)
    return _save_figure(
        lambda: plot_slide(result_directory, slide_name, summary, settings), path, [slide_path]
    )


def write_cohort_figure(outcomes: Sequence[Outcome], path: Path, settings: FigureSettings) -> Path:
    """Draw the slides' scores. `outcomes` are in the order of slides.csv."""
    summaries = {
        row: outcome
        for row, outcome in enumerate(outcomes, 1)
        if isinstance(outcome, Summary) and outcome.scored_mm2
    }
    if not summaries:
        raise SlideError("none of these slides has scored tissue, so there is nothing to draw")
    note = _format_cohort_note(list(summaries.values()), len(outcomes) - len(summaries))
    return _save_figure(
        lambda: draw_cohort_figure(summaries, note, settings.width_mm, settings.dpi),
        path,
        [Path(summary.provenance.slide.path) for summary in summaries.values()],
    )


def _format_cohort_note(summaries: Sequence[Summary], omitted_count: int) -> str:
    sentences = ["These are a model's calls, not findings."]
    if describe_mixed_settings(summaries):
        sentences.append("The slides were mapped with different settings; see index.html.")
    else:
        sentences.append(messages.format_label_rule(summaries[0]))
    for count, text in (
        (sum(summary.has_roi for summary in summaries), "Scored only in a region"),
        (sum(summary.status == "partial" for summary in summaries), "Partly unreadable"),
        (omitted_count, "Omitted, as failed or without scored tissue"),
    ):
        if count:
            sentences.append(f"{text}: {messages.format_count(count, 'slide')}.")
    return " ".join(sentences)


def _save_figure(draw: Callable[[], "Figure"], path: Path, slide_paths: list[Path]) -> Path:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise UsageError(f"{path} must end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    directory = OutputDirectory(path.absolute().parent)
    directory.require_free([path.name], slide_paths)
    figure = draw()
    with directory.write(path.name) as temporary_path:
        figure.savefig(temporary_path, format=suffix[1:])
    return path


def plot_slide(
    result_directory: Path, slide_name: str, summary: Summary, settings: FigureSettings
) -> "Figure":
    tile_store = open_tile_store(result_directory / layout.TILE_STORE)
    slide_map = SlideMap.from_store(tile_store, summary.threshold, summary.min_region_mm2)
    maps = MapStore(result_directory / layout.MAPS)
    layers_by_panel = _select_layers(
        settings.layers, build_layers(summary, slide_map.label_map, maps.channels)
    )
    box_px, spacing = _select_box(settings, slide_map), tile_store.grid.spacing
    width_um, height_um = box_px[2:] * spacing
    grid = PanelGrid.fit(
        len(layers_by_panel), height_um / width_um, settings.width_mm, settings.columns
    )
    px_per_mm = settings.dpi / MM_PER_INCH
    if settings.width_mm * grid.rows * grid.panel_height_mm * px_per_mm**2 > _MAX_PIXELS:
        raise UsageError(
            f"this figure would have over {_MAX_PIXELS:,} pixels; lower --dpi or --width-mm"
        )
    um_per_px = width_um / (grid.panel_width_mm * px_per_mm)
    histology = _read_histology_image(tile_store, slide_name, settings.slides, box_px, um_per_px)
    size = SizePx(*histology.pixels.shape[1::-1])
    overlay = Overlay(slide_map.label_map, maps, histology.box_px, size)
    panels = [
        _build_figure_panel(layers, histology, overlay, slide_map) for layers in layers_by_panel
    ]
    note = messages.format_roi_notice(summary)
    if summary.min_region_mm2:
        note = f"{messages.format_label_rule(summary)} {note}"
    return draw_figure(panels, grid, box_px, histology.box_px, width_um, note, settings.dpi)


def _select_layers(names: Any, available: list[Layer]) -> list[list[Layer]]:
    """Return each panel's layers, from bottom to top."""
    by_id = {layer.id: layer for layer in [Layer("slide", "H&E", ""), *available, _NUMBERS_LAYER]}
    by_folded_id = {layer_id.casefold(): layer for layer_id, layer in by_id.items()}
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"--layers must be names, not {describe_value(names)}")
    if len(names) > _MAX_PANELS:
        raise UsageError(f"a figure has at most {_MAX_PANELS} panels, not {len(names)}")
    default_names = [
        "slide",
        "labels+numbers",
        *(layer.id for layer in available if layer.id == ATTRIBUTION or layer.model is not None),
    ]
    panels = []
    for name in names or default_names:
        # A class name in a layer's id may itself contain a "+".
        ids = [name.casefold()] if name.casefold() in by_folded_id else name.casefold().split("+")
        if unknown := [layer_id for layer_id in ids if layer_id not in by_folded_id]:
            message = f"these results have no layer {unknown[0]!r}, but {', '.join(by_id)}"
            hint = "; `run --overwrite` adds it to older results" * (unknown[0] == ATTRIBUTION)
            raise UsageError(message + hint)
        layers = [by_folded_id[layer_id] for layer_id in dict.fromkeys(ids)]
        if sum(layer.colormap is not None for layer in layers) > 1:
            raise UsageError(f"{name} would mix two colour scales; give each its own panel")
        panels.append(layers)
    return panels


def _select_box(settings: FigureSettings, slide_map: SlideMap) -> np.ndarray:
    """Return the x, y, width and height to show, clipped to the slide."""
    record = slide_map.label_map.record
    slide, box = record.source.grid.slide, np.array(record.preview_box_px, float)
    if settings.region is not None:
        box = _get_region_box(settings.region, slide_map)
    elif settings.box is not None:
        try:
            box = np.asarray_chkfinite(settings.box, float).reshape(4)
        except (TypeError, ValueError):
            raise UsageError("--box must be four numbers: x, y, width and height") from None
    low, high = np.round(np.cumsum(box.reshape(2, 2), axis=0).clip(0, slide)).astype(int)
    if (high - low < np.minimum(_MIN_BOX_PX, slide)).any():
        raise UsageError(
            f"--box must cover at least {_MIN_BOX_PX} × {_MIN_BOX_PX} of the slide's "
            f"{slide.width} × {slide.height} px; it is x, y, width and height"
        )
    return np.concatenate([low, high - low])


def _get_region_box(number: int, slide_map: SlideMap) -> np.ndarray:
    regions = [region for region in slide_map.regions if region.label == "malignant"]
    if number > len(regions):
        count = messages.format_count(len(regions), "region")
        raise SlideError(f"there is no region {number}: this slide has {count} called malignant")
    low, high = np.reshape(regions[number - 1].polygon.bounds, (2, 2))
    spacing = np.array(slide_map.areas.spacing)
    margin_px = max(_MIN_REGION_MARGIN_UM, _REGION_MARGIN * max((high - low) * spacing)) / spacing
    return np.concatenate([low - margin_px, high - low + 2 * margin_px])


def _read_histology_image(
    tile_store: TileStore,
    name: str,
    slide_directory: PathLike | None,
    box_px: np.ndarray,
    um_per_px: float,
) -> SlideImage:
    """Read the box from the slide. If that fails, use the stored preview if it covers the box."""
    step = np.array([max(1, math.floor(um_per_px / um)) for um in tile_store.grid.spacing])
    try:
        with open_source_slide(
            tile_store, name, None if slide_directory is None else to_path(slide_directory)
        ) as slide:
            return read_slide_image(slide, box_px[:2], box_px[2:], step)
    except SlideError as error:
        preview = read_preview(tile_store)
        if (np.abs(box_px - preview.box_px) > box_px[2:].max() / 20).any():
            raise
        log.warning("The figure shows a coarse preview: %s.", describe_error(error))
        return preview


def _build_figure_panel(
    layers: list[Layer], histology: SlideImage, overlay: Overlay, slide_map: SlideMap
) -> FigurePanel:
    pixels, shapes = histology.pixels, {}
    for layer in layers:
        if (shading := overlay.render_colormap(layer)) is not None:
            pixels = blend_overlay(pixels, shading)
        for style in layer.class_styles:
            polygons = np.array(
                [r.polygon for r in slide_map.class_regions if r.class_name == style.name]
            )
            shapes[style] = polygons, polygons
        for style in layer.styles:
            shapes[style] = (
                slide_map.polygonize_categories(style.filled),
                slide_map.polygonize_categories(style.outlined),
            )
    return FigurePanel(
        [layer for layer in layers if layer is not _NUMBERS_LAYER],
        slide_map.table.threshold,
        slide_map.label_map.grid.tile.width,
        pixels,
        shapes,
        slide_map.regions if _NUMBERS_LAYER in layers else (),
    )
