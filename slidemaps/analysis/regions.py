"""Extract polygons from maps: labeled regions, small regions to filter, and heatmap hot spots."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import shapely

from explain.methods.attribution import ATTRIBUTION_TITLE, to_display_attribution
from models.bundle.probabilities import Floats
from slidemaps.analysis.tile_table import TileTable
from slidemaps.results.label_map import LabelMap, Region
from slidemaps.results.map_store import (
    ATTRIBUTION,
    BENIGN,
    MALIGNANT,
    PREDICTION,
    MapStore,
    get_class_values,
)
from slidemaps.results.run_record import RunRecord
from tiling.grid import Block, TileGrid
from tiling.measurements import TissueAreas
from wsi.annotations.polygonization import polygonize_labels
from wsi.geometry import Mask


def polygonize_cells(grid: TileGrid, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    edges = (grid.get_cell_edges_px(axis, np.arange(cells.shape[1 - axis] + 1)) for axis in (0, 1))
    return polygonize_labels(cells, *edges)


def mask_small_regions(grid: TileGrid, cells: Mask, areas: TissueAreas, min_mm2: float) -> Mask:
    """Mask the cells that belong to a region with less than `min_mm2` of tissue."""
    polygons, _ = polygonize_cells(grid, cells.view(np.uint8))
    x, y = (
        grid.get_cell_edges_px(axis, np.arange(count)) + 0.5
        for axis, count in enumerate(cells.shape[::-1])
    )
    is_small = np.zeros(cells.shape, bool)
    for polygon in polygons[areas.measure_mm2(polygons) < min_mm2]:
        left, top, right, bottom = polygon.bounds
        rows, columns = slice(*y.searchsorted([top, bottom])), slice(*x.searchsorted([left, right]))
        is_small[rows, columns] |= shapely.contains_xy(polygon, x[columns], y[rows, None])
    return is_small


def find_regions(
    label_map: LabelMap, table: TileTable, areas: TissueAreas, by_class: bool
) -> list[Region]:
    """Find the regions of each label or, if `by_class`, of each class, largest first."""
    cells, names = label_map.prediction, {BENIGN: "benign", MALIGNANT: "malignant"}
    if by_class and label_map.classes is not None:
        pixel_values = get_class_values(label_map.record).tolist()
        cells, names = (
            label_map.classes,
            dict(zip(pixel_values, label_map.record.mapped_classes, strict=True)),
        )
    polygons, values = polygonize_cells(label_map.grid, cells)
    x, y, width, height = table.boxes[table.is_scored].T
    centers = shapely.STRtree(shapely.points(x + width / 2, y + height / 2))
    polygon_indices, tile_indices = centers.query(polygons, predicate="contains")
    counts = np.bincount(polygon_indices, minlength=len(polygons))
    totals = np.bincount(
        polygon_indices, table.p_malignant[table.is_scored][tile_indices], len(polygons)
    )
    areas_mm2, labels = areas.measure_mm2(polygons), table.label_by_class
    regions = []
    for i in np.argsort(-areas_mm2, kind="stable"):
        name, mean_p = names[values[i]], float(totals[i] / counts[i]) if counts[i] else None
        label, class_name = (labels[name], name) if by_class else (name, None)
        regions.append(Region(label, polygons[i], float(areas_mm2[i]), mean_p, class_name))
    return regions


class HotSpot(NamedTuple):
    title: str
    method: str
    polygon: shapely.Polygon
    area_mm2: float


def find_hot_spots(
    record: RunRecord, map_store: MapStore, chunks: list[Block], areas: TissueAreas, level: float
) -> list[HotSpot]:
    """Find connected malignant cells whose displayed value (up to 1) is at least `level`."""
    heatmaps: list[tuple[str, str, str, Callable[[Floats], Floats]]] = []
    if ATTRIBUTION in map_store.channels:
        heatmaps.append((ATTRIBUTION, ATTRIBUTION_TITLE, ATTRIBUTION, to_display_attribution))
    for index in record.ensemble.heatmap_indices:
        model = record.models[index]
        scale_map = functools.partial(record.ensemble.to_display_heatmap, index)
        heatmaps.append((model.channel, model.title, model.heatmap.method, scale_map))
    grid, prediction, hot_spots = record.source.grid, map_store.get_level(0, PREDICTION), []
    is_malignant = {chunk: prediction[chunk.window] == MALIGNANT for chunk in chunks}
    malignant_chunks = [chunk for chunk in chunks if is_malignant[chunk].any()]
    for channel, title, method, to_display in heatmaps if malignant_chunks else []:
        mask, channel_index = np.zeros(grid.cell_shape, np.uint8), map_store.channels.index(channel)
        for chunk in malignant_chunks:
            values = to_display(map_store.get_level(0)[(channel_index, *chunk.window)])
            mask[chunk.window] = (values >= level) & is_malignant[chunk]
        hot_spots += _polygonize_hot_spots(title, method, grid, mask, areas)
    return hot_spots


def find_format_2_hot_spots(
    record: RunRecord, map_store: MapStore, chunks: list[Block], areas: TissueAreas, level: float
) -> list[HotSpot]:
    """Find hot spots as formats 1 and 2 did: in any tissue, with Rollout times the probability."""
    grid, channels, hot_spots = record.source.grid, map_store.get_level(0), []
    for model in (record.models[index] for index in record.ensemble.heatmap_indices):
        mask, method = np.zeros(grid.cell_shape, np.uint8), model.heatmap.method
        for chunk in chunks:
            values = channels[(map_store.channels.index(model.channel), *chunk.window)]
            weights = channels[(0, *chunk.window)] if method == "rollout" else 1
            mask[chunk.window] = values * weights / model.heatmap.display_max >= level
        hot_spots += _polygonize_hot_spots(model.title, method, grid, mask, areas)
    return hot_spots


def _polygonize_hot_spots(
    title: str, method: str, grid: TileGrid, mask: np.ndarray, areas: TissueAreas
) -> list[HotSpot]:
    polygons, _ = polygonize_cells(grid, mask)
    pairs = zip(polygons, areas.measure_mm2(polygons).tolist(), strict=True)
    return [HotSpot(title, method, polygon, area) for polygon, area in pairs]
