"""Select the tiles to score from the tissue mask and the ROI, and label tiles from annotations."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from tiling.grid import TileGrid, TileStatus
from tiling.tissue import TissueMask
from wsi.geometry import BoxesPx, Mask, SizePx

# Low, since missing tumour is worse than scoring background.
MIN_TISSUE_FRACTION = 0.1
MAX_INK_FRACTION = 0.2


def select_tiles(
    grid: TileGrid, tissue_mask: TissueMask, roi: Sequence[BaseGeometry] | None = None
) -> NDArray[np.uint8]:
    """Return a `TileStatus` for each grid position, without reading any tile."""
    selected = (
        compute_tile_coverage(grid, tissue_mask.tissue, tissue_mask.thumbnail.step)
        >= MIN_TISSUE_FRACTION
    )
    if roi is not None:
        selected &= _select_in_roi(grid, selected, roi)
    status = np.where(selected, TileStatus.OK, TileStatus.NONE).astype(np.uint8)
    status[
        selected
        & (
            compute_tile_coverage(grid, tissue_mask.ink, tissue_mask.thumbnail.step)
            > MAX_INK_FRACTION
        )
    ] = TileStatus.INK
    return status


def compute_tile_coverage(grid: TileGrid, mask: Mask, step: SizePx) -> NDArray[np.floating]:
    """Return the fraction of each tile, clipped to the slide, that a thumbnail `mask` covers."""
    spans = []
    for axis, (count, length) in enumerate(zip(grid.shape[::-1], mask.shape[::-1], strict=True)):
        starts_px = grid.get_cell_edges_px(axis, np.arange(count) * grid.stride_cells)
        starts = np.minimum(np.round(starts_px / step[axis]).astype(int), length - 1)
        ends = np.round((starts_px + grid.tile[axis]) / step[axis]).astype(int)
        spans.append((starts, np.clip(ends, starts + 1, length)))
    (left, right), (top, bottom) = spans
    sums = cv2.integral(np.ascontiguousarray(mask).view(np.uint8))
    bands = sums[bottom] - sums[top]
    return (bands[:, right] - bands[:, left]) / np.outer(bottom - top, right - left).astype(
        np.float32
    )


def _select_in_roi(grid: TileGrid, candidates: Mask, roi: Sequence[BaseGeometry]) -> Mask:
    """Select tiles centered in `roi`. A part with no tile center selects the tiles it touches."""
    rows, columns = np.nonzero(candidates)
    x, y, width, height = grid.get_boxes(rows, columns, clipped=True).T
    parts = shapely.get_parts(list(roi))
    centers = shapely.STRtree(shapely.points(x + width / 2, y + height / 2))
    matched, indices = centers.query(parts, predicate="intersects")
    if len(unmatched := np.delete(parts, matched)):
        interiors = shapely.STRtree(
            shapely.box(x + 0.01, y + 0.01, x + width - 0.01, y + height - 0.01)
        )
        indices = np.concatenate([indices, interiors.query(unmatched, predicate="intersects")[1]])
    inside = np.zeros_like(candidates)
    inside[rows[indices], columns[indices]] = True
    return inside


class Coverage:
    """The fraction of each box that `areas` cover, and whether they cover its center."""

    def __init__(self, boxes: BoxesPx, areas: Sequence[BaseGeometry]) -> None:
        x, y, width, height = boxes.T
        squares = shapely.box(x, y, x + width, y + height)
        self.fraction = np.zeros(len(boxes))
        self.has_center: Mask = np.zeros(len(boxes), bool)
        tree = shapely.STRtree(squares)
        # Merged first, so that overlapping annotations count once.
        for part in shapely.get_parts(shapely.union_all(areas)):
            shapely.prepare(part)
            touched = tree.query(part, predicate="intersects")
            is_inside = shapely.contains(part, squares[touched])
            self.fraction[touched[is_inside]] = 1
            for index in touched[~is_inside]:
                self.fraction[index] += (
                    shapely.clip_by_rect(part, *squares[index].bounds).area / squares[index].area
                )
            centers = (x[touched] + width[touched] / 2, y[touched] + height[touched] / 2)
            self.has_center[touched] |= shapely.contains_xy(part, *centers)

    def is_covered(self, fraction: float) -> Mask:
        return (self.fraction >= fraction - 1e-9) & self.has_center

    @property
    def is_untouched(self) -> Mask:
        return self.fraction == 0
