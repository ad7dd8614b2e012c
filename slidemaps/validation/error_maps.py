"""Maps of a slide's labelling errors, and of the differences between two runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from slidemaps.exports import geojson
from slidemaps.rendering.panels import Panel, compose_panels
from slidemaps.rendering.styles import blend_overlay, encode_image, make_tint_style
from slidemaps.results.palette import Color
from slidemaps.validation.segmentation_metrics import StoredMap
from tiling.measurements import extract_polygons
from wsi.geometry import Pixels

MAP_SUFFIXES = (".png", ".geojson")
_OPACITY = 0.6
_OUTLINE_COLOR, _TISSUE_GRAY = (0, 0, 0), 215
_SUBPIXEL_BITS = 4
_QUPATH_PRECISION_PX = 0.01


class PolygonLayer(NamedTuple):
    name: str
    color: Color
    area: BaseGeometry


def write_comparison_map(
    stem: Path,
    stored_map: StoredMap,
    heading: Sequence[str],
    layers: Sequence[PolygonLayer],
    tumor_geometry: BaseGeometry | None,
) -> None:
    """Write `layers` as PNG and GeoJSON. The PNG also shows the outline of `tumor_geometry`."""
    image_path, geojson_path = (stem.with_name(stem.name + suffix) for suffix in MAP_SUFFIXES)
    stem.parent.mkdir(parents=True, exist_ok=True)
    detections, visible_layers = [], {}
    for name, color, area in layers:
        # QuPath rounds coordinates, and rejects the whole file if a polygon becomes invalid.
        polygons = extract_polygons(
            shapely.set_precision(extract_polygons(area), _QUPATH_PRECISION_PX)
        )
        areas_mm2 = stored_map.areas.measure_mm2(polygons).round(9)
        visible_layers[name] = color, polygons[areas_mm2 > 0]
        pairs = zip(polygons, areas_mm2.tolist(), strict=True)
        detections += [geojson.Detection(name, color, *pair) for pair in pairs if pair[1]]
    geojson.write_detections(
        geojson_path, detections, geojson.QuPathFrame(stored_map.tile_store.record.qupath_origin)
    )
    image_path.write_bytes(
        encode_image(
            compose_panels(
                heading, [_build_map_panel(stored_map, visible_layers, tumor_geometry)], 1, 760
            ),
            ".png",
        )
    )


def _build_map_panel(
    stored_map: StoredMap,
    layers: dict[str, tuple[Color, np.ndarray]],
    tumor_geometry: BaseGeometry | None,
) -> Panel:
    tumor_polygons = extract_polygons([] if tumor_geometry is None else tumor_geometry)
    all_polygons = np.concatenate([tumor_polygons, *(polygons for _, polygons in layers.values())])
    image, corner_px, zoom = _render_background(stored_map, all_polygons)

    def project_rings(polygons: np.ndarray) -> list[np.ndarray]:
        points_px, rings = shapely.get_coordinates(shapely.get_rings(polygons), return_index=True)
        points = np.round(((points_px - corner_px) * zoom - 0.5) * 2**_SUBPIXEL_BITS)
        return np.split(points.astype(np.int32), np.flatnonzero(np.diff(rings)) + 1)

    overlay = np.zeros((*image.shape[:2], 4), np.uint8)
    for color, polygons in layers.values():
        if len(polygons):
            cv2.fillPoly(
                overlay,
                project_rings(polygons),
                (*color, round(255 * _OPACITY)),
                shift=_SUBPIXEL_BITS,
            )
    image, title = blend_overlay(image, overlay), ""
    if len(tumor_polygons):
        rings, title = project_rings(tumor_polygons), "Black lines are the malignant outlines"
        cv2.polylines(image, rings, True, _OUTLINE_COLOR, 1, cv2.LINE_AA, _SUBPIXEL_BITS)
    legend_styles = [make_tint_style(name, color, _OPACITY) for name, (color, _) in layers.items()]
    return Panel(
        title, image, legend_styles=legend_styles, um_per_px=stored_map.grid.spacing.x / zoom[0]
    )


def _render_background(
    stored_map: StoredMap, polygons: np.ndarray
) -> tuple[Pixels, np.ndarray, np.ndarray]:
    """Return the slide in pale grey, its level-0 corner, and its pixels per level-0 pixel.

    The stored preview covers only the tiled area, so the tissue mask is drawn outside it.
    """
    preview = (
        cv2.cvtColor(stored_map.tile_store.get_array("preview")[:], cv2.COLOR_RGB2GRAY) // 2 + 128
    )
    preview_corner_px, preview_extent_px = np.reshape(
        stored_map.tile_store.record.preview_box_px, (2, 2)
    )
    preview_zoom = preview.shape[::-1] / preview_extent_px
    corners_px = np.vstack(
        [
            preview_corner_px,
            preview_corner_px + preview_extent_px,
            shapely.bounds(polygons).reshape(-1, 2),
        ]
    )
    corner_px, extent_px = corners_px.min(axis=0), np.ptp(corners_px, axis=0)
    zoom = preview_zoom * (preview_extent_px / extent_px).min()
    width, height = np.maximum(1, np.round(extent_px * zoom)).astype(int).tolist()
    canvas = np.full((height, width), 255, np.uint8)

    def draw_on_canvas(
        pixels: np.ndarray, source_corner_px: np.ndarray, source_zoom: np.ndarray
    ) -> None:
        scale = zoom / source_zoom
        shift = (source_corner_px - corner_px) * zoom + (scale - 1) / 2
        transform = np.column_stack([np.diag(scale), shift])
        cv2.warpAffine(
            pixels, transform, (width, height), canvas, borderMode=cv2.BORDER_TRANSPARENT
        )

    if (tissue := stored_map.areas.tissue) is not None and (extent_px > preview_extent_px).any():
        gray = np.where(tissue, np.uint8(_TISSUE_GRAY), np.uint8(255))
        draw_on_canvas(gray, np.zeros(2), 1 / np.array(stored_map.areas.step))
    draw_on_canvas(preview, preview_corner_px, preview_zoom)
    return np.asarray(cv2.cvtColor(canvas, cv2.COLOR_GRAY2RGB), np.uint8), corner_px, zoom
