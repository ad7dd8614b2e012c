"""Render Deep Zoom tiles of a slide, and of its map at one threshold, fine-tuned or not."""

import functools
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from slidemaps.analysis.slide_map import SlideMap
from slidemaps.errors import NotFoundError, describe_error
from slidemaps.rendering.layers import Overlay, build_layers
from slidemaps.results import messages
from slidemaps.results.label_map import Region
from slidemaps.results.map_store import MapStore
from slidemaps.results.palette import COLORS
from slidemaps.results.source_slide import open_source_slide
from slidemaps.results.summary import Summary
from slidemaps.results.tile_store import TileStore
from wsi.errors import SlideError
from wsi.geometry import Mask, Pixels, SizePx
from wsi.slide import Slide, Thumbnail, read_thumbnail

Box = tuple[int, int, int, int]  # x, y, width and height in level-0 pixels

DEEP_ZOOM_TILE_PX = 256
OVERZOOM_LEVELS = 2  # zoom levels beyond full resolution at which overlays are still rendered
_MAX_READ_DOWNSAMPLE = 8  # without a pyramid, coarser tiles are resampled from a thumbnail
_PATCHES_PER_SIDE = 16  # a corrupt tile is reread in patches, to recover the readable ones
_STRIPE_PX = 8

_MAX_GALLERY_TILES = 50
_MAX_LISTED_REGIONS = 100


class DeepZoomImage:
    def __init__(self, tile_store: TileStore, name: str, slide_directory: Path | None) -> None:
        self._tile_store, self._size = tile_store, tile_store.grid.slide
        self.max_zoom = max(0, math.ceil(math.log2(max(self._size) / DEEP_ZOOM_TILE_PX)))
        self._read_lock = threading.Lock()
        self.slide: Slide | None = None
        self.notices: list[str] = []
        try:
            self.slide = open_source_slide(tile_store, name, slide_directory)
        except (SlideError, OSError) as error:
            self.notices.append(f"Showing a preview only: {describe_error(error)}.")

    def get_tile_box(self, zoom: int, column: int, row: int) -> Box | None:
        """Return a Deep Zoom tile's box, or None if it is outside the pyramid."""
        if zoom > self.max_zoom + OVERZOOM_LEVELS:
            return None
        side_px = (DEEP_ZOOM_TILE_PX << self.max_zoom) >> zoom
        x, y = column * side_px, row * side_px
        return (x, y, side_px, side_px) if x < self._size.width and y < self._size.height else None

    def read_tile(self, box: Box) -> Pixels:
        """Read a tile. Undecodable areas are striped, to distinguish them from background."""
        with self._read_lock:
            if (slide := self.slide) is None:
                return _warp_to_tile(self._preview, self._tile_store.record.preview_box_px, box)
            level = slide.reader.level_sizes[slide.get_best_level(box[2] / DEEP_ZOOM_TILE_PX)]
            if box[2] * level.width / slide.size.width <= _MAX_READ_DOWNSAMPLE * DEEP_ZOOM_TILE_PX:
                return _read_slide_tile(slide, box)
            thumbnail = self._thumbnail
        (height, width), step = thumbnail.unreadable.shape, thumbnail.step
        thumbnail_box = (0, 0, width * step.width, height * step.height)
        is_damaged = (
            _warp_to_tile(thumbnail.unreadable.view(np.uint8), thumbnail_box, box, fill_value=0) > 0
        )
        return _draw_stripes(_warp_to_tile(thumbnail.pixels, thumbnail_box, box), is_damaged)

    @functools.cached_property
    def _preview(self) -> Pixels:
        return self._tile_store.get_array("preview")[:]

    @functools.cached_property
    def _thumbnail(self) -> Thumbnail:
        assert self.slide is not None
        return read_thumbnail(
            self.slide, 2 * _MAX_READ_DOWNSAMPLE * self._tile_store.grid.spacing.x
        )


def _read_slide_tile(slide: Slide, box: Box) -> Pixels:
    [pixels], [is_readable] = slide.read_boxes(np.array([box]), DEEP_ZOOM_TILE_PX, "box")
    if is_readable:
        return pixels
    side_px, patch_px = box[2] // _PATCHES_PER_SIDE, DEEP_ZOOM_TILE_PX // _PATCHES_PER_SIDE
    corners = (
        np.array(list(np.ndindex(_PATCHES_PER_SIDE, _PATCHES_PER_SIDE)))[:, ::-1] * side_px
        + box[:2]
    )
    boxes = np.hstack([corners, np.full_like(corners, side_px)])
    level = slide.get_best_level(box[2] / DEEP_ZOOM_TILE_PX)
    patches, are_readable = slide.read_boxes(boxes, patch_px, "box", level)
    if level:  # the next finer level may be intact
        failed = np.flatnonzero(~are_readable)
        patches[failed], are_readable[failed] = slide.read_boxes(
            boxes[failed], patch_px, "box", level - 1
        )
    rows = patches.reshape(_PATCHES_PER_SIDE, _PATCHES_PER_SIDE, patch_px, patch_px, 3).swapaxes(
        1, 2
    )
    is_damaged = ~are_readable.reshape(_PATCHES_PER_SIDE, -1).repeat(patch_px, 0).repeat(
        patch_px, 1
    )
    return _draw_stripes(rows.reshape(DEEP_ZOOM_TILE_PX, DEEP_ZOOM_TILE_PX, 3), is_damaged)


def _draw_stripes(pixels: Pixels, is_damaged: Mask) -> Pixels:
    is_stripe = np.indices(is_damaged.shape).sum(axis=0) // _STRIPE_PX % 2 == 0
    pixels[is_damaged & is_stripe] = COLORS["unreadable"]
    return pixels


def _warp_to_tile(image: Pixels, image_box: Box, box: Box, fill_value: int = 255) -> Pixels:
    """Resample `box` from `image`, which covers `image_box`. Both boxes are in level-0 pixels."""
    image_scale = np.divide(image.shape[1::-1], image_box[2:])
    zoom = image_scale * box[2] / DEEP_ZOOM_TILE_PX
    corner = np.subtract(box[:2], image_box[:2]) * image_scale + zoom / 2 - 0.5
    pixels = cv2.warpAffine(
        image,
        np.column_stack([np.diag(zoom), corner]),
        (DEEP_ZOOM_TILE_PX, DEEP_ZOOM_TILE_PX),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=(fill_value,) * 3,
    )
    return np.asarray(pixels, np.uint8)


class MapView:
    """A slide's map at one threshold, scored by the base or the fine-tuned heads."""

    def __init__(
        self,
        slide_map: SlideMap,
        summary: Summary,
        map_store: MapStore | None,
        warnings: Sequence[str] = (),
    ) -> None:
        """`warnings` describe the effects of fine-tuning on this map."""
        self.warnings = warnings
        self.table, self._map, self._summary, self._map_store = (
            slide_map.table,
            slide_map,
            summary,
            map_store,
        )
        layers = build_layers(summary, slide_map.label_map, map_store.channels if map_store else ())
        self._layers = {layer.id: layer for layer in layers}

    def to_json(self) -> dict[str, Any]:
        summary = self._summary
        regions = [region for region in self._map.exported_regions if region.label == "malignant"]
        return {
            "call": summary.slide_call,
            "callText": messages.format_slide_label(summary),
            "reason": messages.explain_slide_label(summary),
            "areas": messages.format_areas(summary),
            "malignantMm2": summary.malignant_mm2,
            "notices": messages.collect_warnings(summary),
            "trainedOn": messages.format_training_notice(summary),
            "errorRates": messages.format_error_rates(summary),
            "errorCaveat": messages.format_error_caveat(summary),
            "limits": messages.list_limitations(summary),
            "layers": [
                layer.to_json() | {"isHeatmap": layer.model is not None}
                for layer in self._layers.values()
            ],
            "regionCount": len(regions),
            "regions": list(map(_serialize_region, regions[:_MAX_LISTED_REGIONS])),
            "notable": [
                {
                    "title": title,
                    "meaning": messages.GALLERY_DESCRIPTIONS[title],
                    "places": [{"box": box} for box in self.table.boxes[rows].tolist()],
                }
                for title, rows in self.table.select_gallery_tiles(_MAX_GALLERY_TILES).items()
            ],
        }

    def describe_tile(self, row: int) -> dict[str, Any]:
        [cells] = self.table.iter_rows(slice(row, row + 1))
        pairs = zip(self.table.header, cells, strict=True)
        return {
            "box": self.table.boxes[row].tolist(),
            "isScored": bool(self.table.is_scored[row]),
            "words": self.table.describe_tile(row),
            "cells": {name: None if cell != cell else cell for name, cell in pairs},
        }

    def render_tile(self, layer: str, box: Box) -> Pixels:
        if layer not in self._layers:
            raise NotFoundError(f"this slide has no layer {layer}")
        overlay = Overlay(
            self._map.label_map, self._map_store, box, SizePx(DEEP_ZOOM_TILE_PX, DEEP_ZOOM_TILE_PX)
        )
        return overlay.render_layer(self._layers[layer])


def _serialize_region(region: Region) -> dict[str, Any]:
    left, top, right, bottom = region.polygon.bounds
    return {
        "box": [left, top, right - left, bottom - top],
        "point": region.polygon.point_on_surface().coords[0],
        "areaMm2": region.area_mm2,
        "meanProbability": region.mean_p_malignant,
    }
