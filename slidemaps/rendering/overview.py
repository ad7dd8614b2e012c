"""The whole-slide panels that overview.png and the report share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from slidemaps.rendering.layers import Layer, Overlay, build_layers
from slidemaps.rendering.markers import RegionMarker, draw_region_markers, locate_region_markers
from slidemaps.rendering.panels import Panel, compose_panels, draw_tags
from slidemaps.rendering.styles import blend_overlay
from slidemaps.results import messages
from slidemaps.results.label_map import LabelMap, Region
from slidemaps.results.map_store import ATTRIBUTION, MapStore
from slidemaps.results.source_slide import SlideImage
from slidemaps.results.summary import Summary
from tiling.measurements import TissueAreas
from wsi.geometry import Pixels, SizePx

_SIDE_PX = 720
_OMITTED_LAYERS = ("certainty", "siou")
_CLOSE_UP_TITLES = {
    "labels": "The most suspicious spot, close up",
    ATTRIBUTION: "Attribution, close up",
}
_FRAME_COLOR, _TISSUE_GRAY = (20, 20, 20), 185


class CloseUp(NamedTuple):
    image: SlideImage
    top_window_px: Sequence[int]  # the box of the tiles that determine the slide's score


def build_overview_panels(
    summary: Summary,
    label_map: LabelMap,
    regions: Sequence[Region],
    maps: MapStore,
    areas: TissueAreas,
    preview: SlideImage,
    close_up: CloseUp | None,
    fragment_positions_px: Mapping[int, tuple[float, float]],
) -> dict[str, Panel]:
    """Return the panels by name. `fragment_positions_px` locates each fragment's number."""
    overview, panels = _resize_to_panel(preview), {}
    if summary.has_roi and areas.tissue is not None:
        panels["locator"] = _build_locator_panel(areas, overview.box_px)
    panels["slide"] = _build_slide_panel(summary, overview, close_up, fragment_positions_px, areas)
    size = _get_size(overview.pixels)
    overlay = Overlay(label_map, maps, overview.box_px, size)
    markers = locate_region_markers(regions, overview.box_px, size)
    for layer in build_layers(summary, label_map, maps.channels):
        if layer.id in _OMITTED_LAYERS or (layer.is_attribution and layer.id != ATTRIBUTION):
            continue
        panels[layer.id] = panel = _build_layer_panel(layer, overview, overlay, areas)
        if layer.id in _CLOSE_UP_TITLES and markers:
            panels[layer.id] = _add_region_markers(panel, markers)
        if layer.id in _CLOSE_UP_TITLES and close_up:
            panels[f"{layer.id} close-up"] = _build_close_up_panel(
                layer, close_up, label_map, maps, areas
            )
    return panels


def _add_region_markers(panel: Panel, markers: Sequence[RegionMarker]) -> Panel:
    note = "The largest regions called malignant are numbered"
    note += ", and small ones are ringed." if any(marker.has_ring for marker in markers) else "."
    pixels = draw_region_markers(panel.pixels, markers)
    return dataclasses.replace(panel, pixels=pixels, caption=f"{panel.caption} {note}")


def _build_close_up_panel(
    layer: Layer, close_up: CloseUp, label_map: LabelMap, maps: MapStore, areas: TissueAreas
) -> Panel:
    image = close_up.image
    overlay = Overlay(label_map, maps, image.box_px, _get_size(image.pixels))
    panel = _build_layer_panel(layer, image, overlay, areas)
    return dataclasses.replace(
        panel,
        title=_CLOSE_UP_TITLES[layer.id],
        pixels=_draw_box(image._replace(pixels=panel.pixels), close_up.top_window_px),
        caption="The boxed square has the slide's highest mean probability. A single tile "
        "elsewhere may have a higher one.",
    )


def draw_overview(summary: Summary, panels: Sequence[Panel]) -> Pixels:
    heading = [
        summary.slide,
        f"{messages.format_slide_label(summary)}. {messages.explain_slide_label(summary)}",
        messages.format_areas(summary),
        *messages.collect_warnings(summary),
        f"{messages.RESEARCH_USE_NOTICE} {messages.format_training_notice(summary)}",
    ]
    return compose_panels(
        heading, panels, columns=2 if len(panels) in (2, 4) else 3, min_width_px=520
    )


def _build_layer_panel(
    layer: Layer, background: SlideImage, overlay: Overlay, areas: TissueAreas
) -> Panel:
    pixels = blend_overlay(background.pixels, overlay.render_layer(layer))
    legend = layer.caption, layer.legend_styles, layer.colormap, layer.limit_labels
    return Panel(layer.title, pixels, *legend, um_per_px=_get_um_per_px(background, areas))


def _build_slide_panel(
    summary: Summary,
    overview: SlideImage,
    close_up: CloseUp | None,
    fragment_positions_px: Mapping[int, tuple[float, float]],
    areas: TissueAreas,
) -> Panel:
    corner_px, extent_px = np.reshape(overview.box_px, (2, 2))
    tags = {
        str(number): (position_px - corner_px) / extent_px * _get_size(overview.pixels)
        for number, position_px in fragment_positions_px.items()
    }
    pixels, sentences = overview.pixels, []
    if close_up:
        pixels = _draw_box(overview, close_up.image.box_px)
        sentences.append("The box is the close-up.")
    if len(tags) > 1:
        pixels = draw_tags(pixels, tags, 22 if len(tags) < 50 else 11)
        sentences.append("The numbers here are those of the pieces of tissue.")
    title = "The scored region" if summary.has_roi else "Slide"
    return Panel(title, pixels, " ".join(sentences), um_per_px=_get_um_per_px(overview, areas))


def _build_locator_panel(areas: TissueAreas, box_px: Sequence[int]) -> Panel:
    """Locate the region on the tissue mask, because the preview covers only the tiled area."""
    assert areas.tissue is not None
    gray = np.where(areas.tissue, np.uint8(_TISSUE_GRAY), np.uint8(255))
    width_px, height_px = np.multiply(_get_size(gray), areas.step).tolist()
    resized = _resize_to_panel(SlideImage(gray, (0, 0, width_px, height_px)), enlarge=True)
    slide = resized._replace(pixels=np.dstack([resized.pixels] * 3))
    caption = "Tissue is grey. The other pictures show only what lies in the box."
    title = "Where the region lies on the slide"
    return Panel(title, _draw_box(slide, box_px), caption, um_per_px=_get_um_per_px(slide, areas))


def _draw_box(image: SlideImage, box_px: Sequence[int]) -> Pixels:
    corner_px, extent_px = np.reshape(image.box_px, (2, 2))
    corners_px = np.cumsum(np.reshape(box_px, (2, 2)), axis=0)
    low, high = (
        ((corners_px - corner_px) / extent_px * _get_size(image.pixels)).astype(int).tolist()
    )
    return np.asarray(cv2.rectangle(image.pixels.copy(), low, high, _FRAME_COLOR, 2), np.uint8)


def _resize_to_panel(image: SlideImage, enlarge: bool = False) -> SlideImage:
    if (zoom := _SIDE_PX / max(size := _get_size(image.pixels))) >= 1 and not enlarge:
        return image
    target_size = [max(1, round(side * zoom)) for side in size]
    pixels = cv2.resize(image.pixels, target_size, interpolation=cv2.INTER_AREA)
    return image._replace(pixels=np.asarray(pixels, np.uint8))


def _get_size(pixels: np.ndarray) -> SizePx:
    return SizePx(*pixels.shape[1::-1])


def _get_um_per_px(image: SlideImage, areas: TissueAreas) -> float:
    return image.box_px[2] * areas.spacing.x / image.pixels.shape[1]
