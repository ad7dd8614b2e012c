"""Compute the label map, regions and statistics of a slide at one threshold, in memory.

Exports and the viewer's live map both use this module, so their values agree.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from explain.ensemble import CONFIDENT, UNCERTAIN, Probabilities
from models.bundle.probabilities import Floats
from slidemaps.analysis import statistics
from slidemaps.analysis.regions import find_regions, mask_small_regions, polygonize_cells
from slidemaps.analysis.statistics import compute_slide_prediction
from slidemaps.analysis.tile_table import TileTable
from slidemaps.results.label_map import (
    OOD_CATEGORIES,
    UNSCORED_CATEGORIES,
    CellArray,
    CellCategory,
    LabelMap,
    Region,
    categorize_predictions,
    mask_values,
)
from slidemaps.results.map_store import (
    BENIGN,
    MALIGNANT,
    ChunkStitcher,
    build_class_image,
    build_prediction_image,
    find_covering_chunks,
)
from slidemaps.results.summary import ModelRecord, Summary
from slidemaps.results.tile_store import TileStore
from tiling.grid import TileStatus
from tiling.measurements import TissueAreas, TissueLengths
from wsi.geometry import Mask

_CATEGORY_BY_STATUS = np.array(
    [
        CellCategory.BACKGROUND,
        CellCategory.BACKGROUND,
        CellCategory.UNREADABLE,
        CellCategory.INK,
        CellCategory.BLURRED,
    ],
    "u1",
)


class CellRasterizer:
    """Processes one chunk at a time and stores one byte per cell, so background costs little."""

    def __init__(self, table: TileTable) -> None:
        self._table, grid = table, table.record.source.grid
        # Without overlap, all cells of a tile are equal, so one cell per tile is enough.
        self.grid = (
            grid if grid.overlap else dataclasses.replace(grid, tile_cells=1, stride_cells=1)
        )
        self._status = table.to_grid(table.status)
        self._stitchers = [
            ChunkStitcher(self.grid, chunk)
            for chunk in find_covering_chunks(self.grid, self._status)
        ]
        self.prediction, self._probability = self._allocate_cells(), self._allocate_cells()
        p_malignant = table.to_grid(table.p_malignant, np.nan)
        for stitcher in self._stitchers:
            cells = stitcher.blend(p_malignant[stitcher.tile_window][..., None, None])
            self.prediction[stitcher.cell_window] = build_prediction_image(cells, table.threshold)
            self._probability[stitcher.cell_window] = np.round(255 * np.nan_to_num(cells))

    def _allocate_cells(self) -> CellArray:
        return np.zeros(self.grid.cell_shape, np.uint8)

    def sample_tile_centers(self) -> CellArray:
        """Return the prediction at the centre of each tile of the table."""
        centers_px = self._table.boxes[:, :2] + self._table.boxes[:, 2:] / 2
        columns, rows = (centers_px / self.grid.cell_px).astype(int).T
        return self.prediction[rows, columns]

    def build_label_map(self, table: TileTable) -> LabelMap:
        """Build the map from `table`, whose labels reflect the removal of small regions."""
        classes = self._compute_classes(table) if table.record.mapped_classes else None
        categories = self._compute_categories(table)
        shift = self._compute_attribution_shift(table)
        return LabelMap(
            table.record, self.grid, categories, self.prediction, self._probability, classes, shift
        )

    def _compute_attribution_shift(self, table: TileTable) -> Floats | None:
        if (by_row := table.log_odds_shift) is None:
            return None
        by_tile, shift = table.to_grid(by_row, np.nan), np.zeros(self.grid.cell_shape, np.float32)
        for stitcher in self._stitchers:
            cells = stitcher.blend(by_tile[stitcher.tile_window][..., None, None])
            shift[stitcher.cell_window] = np.nan_to_num(cells)
        return shift

    def _compute_categories(self, table: TileTable) -> CellArray:
        """Give each cell the nearest tile's confidence, downgraded if their labels differ."""
        tile_confidence = table.to_grid(table.confidence.astype(np.uint8), UNCERTAIN)
        is_tile_malignant, categories = table.to_grid(table.is_malignant), self._allocate_cells()
        for stitcher in self._stitchers:
            prediction, confidence = (
                self.prediction[stitcher.cell_window],
                stitcher.sample_nearest(tile_confidence),
            )
            is_malignant = prediction == MALIGNANT
            confidence[
                (confidence == CONFIDENT)
                & (stitcher.sample_nearest(is_tile_malignant) != is_malignant)
            ] = UNCERTAIN
            unscored_categories = _CATEGORY_BY_STATUS[
                stitcher.stitch_unscored_status(self._status[stitcher.tile_window])
            ]
            categories[stitcher.cell_window] = np.where(
                prediction, categorize_predictions(is_malignant, confidence), unscored_categories
            )
        if table.record.has_roi:
            categories[categories == CellCategory.BACKGROUND] = CellCategory.OUTSIDE_ROI
        return categories

    def _compute_classes(self, table: TileTable) -> CellArray:
        classes, table_rows = self._allocate_cells(), table.to_grid(np.arange(len(table.status)))
        for stitcher in self._stitchers:
            p_by_class = np.moveaxis(table.p_by_class[table_rows[stitcher.tile_window]], -1, 0)
            p_by_class[:, self._status[stitcher.tile_window] != TileStatus.OK] = np.nan
            channels = np.stack([stitcher.blend(p[..., None, None]) for p in p_by_class])
            classes[stitcher.cell_window] = build_class_image(
                table.record, channels, self.prediction[stitcher.cell_window]
            )
        return classes


class SlideMap:
    def __init__(self, table: TileTable, areas: TissueAreas, min_region_mm2: float) -> None:
        self.areas, self.min_region_mm2 = areas, min_region_mm2
        rasterizer = CellRasterizer(table)
        if min_region_mm2:
            is_malignant = rasterizer.prediction == MALIGNANT
            rasterizer.prediction[
                mask_small_regions(rasterizer.grid, is_malignant, areas, min_region_mm2)
            ] = BENIGN
            table = table.mask_malignant_labels(rasterizer.sample_tile_centers() == MALIGNANT)
        self.table, self.label_map = table, rasterizer.build_label_map(table)

    @classmethod
    def from_store(cls, tile_store: TileStore, threshold: float, min_region_mm2: float = 0) -> Self:
        return cls(TileTable(tile_store, threshold), tile_store.read_tissue_areas(), min_region_mm2)

    def copy_with(
        self,
        threshold: float | None = None,
        models: Sequence[ModelRecord] | None = None,
        probabilities: Probabilities | None = None,
        is_ood: Mask | None = None,
    ) -> "SlideMap":
        """Recompute the map without reading the store. Arrays have one row per row of `table`."""
        table = self.table.copy_with(threshold, models, probabilities, is_ood)
        return SlideMap(table, self.areas, self.min_region_mm2)

    @functools.cached_property
    def regions(self) -> list[Region]:
        """The regions of both labels, largest first."""
        return find_regions(self.label_map, self.table, self.areas, by_class=False)

    @property
    def exported_regions(self) -> list[Region]:
        """The regions that are written to regions.geojson."""
        return [region for region in self.regions if region.area_mm2 >= self.min_region_mm2]

    @functools.cached_property
    def class_regions(self) -> list[Region]:
        if self.label_map.classes is None:
            return []
        return find_regions(self.label_map, self.table, self.areas, by_class=True)

    def polygonize_categories(self, categories: tuple[int, ...]) -> np.ndarray:
        """Return level-0 polygons around the cells that have any of `categories`."""
        if not self.label_map.present_categories.intersection(categories):
            return np.empty(0, object)
        cells = mask_values(self.label_map.categories, categories)
        return polygonize_cells(self.label_map.grid, cells.view(np.uint8))[0]

    def _measure_area_mm2(self, categories: tuple[int, ...]) -> float:
        return float(self.areas.measure_mm2(self.polygonize_categories(categories)).sum())

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The summary fields that depend on the labels, except those of tissue fragments."""
        table, unscored_mm2 = self.table, self._measure_area_mm2(UNSCORED_CATEGORIES)
        metrics = statistics.compute_area_metrics(self.regions, self.exported_regions, unscored_mm2)
        if table.has_confidence and table.is_scored.any():
            metrics |= compute_slide_prediction(
                table, unscored_mm2 / (metrics["tissue_mm2"] or 1)
            ) | {
                "sure_malignant_mm2": self._measure_area_mm2((CellCategory.CONFIDENT_MALIGNANT,)),
                "unfamiliar_mm2": self._measure_area_mm2(OOD_CATEGORIES),
            }
        malignant = [region.polygon for region in self.regions if region.label == "malignant"]
        return metrics | {
            "largest_malignant_mm": TissueLengths(self.areas).measure_longest_mm(
                np.array(malignant)
            ),
            "classes": statistics.compute_class_metrics(table, self.class_regions),
            "model_disagreement": statistics.compute_model_disagreement(table, table.is_scored),
            "model_disagreement_malignant": statistics.compute_model_disagreement(
                table, table.is_malignant
            ),
        }

    def build_summary(self, stored_summary: Summary) -> Summary:
        """Return a copy of `stored_summary` with this map's threshold, models and metrics."""
        provenance = stored_summary.provenance.model_copy(
            update={"models": self.table.record.models}
        )
        changes = {"threshold": self.table.threshold, "provenance": provenance}
        return stored_summary.model_copy(update=self.metrics | changes)
