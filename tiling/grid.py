"""The tile grid, its blocks and tile statuses, and the finer grid of cells that maps use.

A block is a rectangle of tiles, and the unit of reading, scheduling, writing and resuming.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsi.geometry import BoxesPx, Mask, SizePx, SpacingUm

_MAX_CELL_REFINEMENT = 4
_ONE_TILE_TOLERANCE = 0.03  # an image within this fraction of the tile size is one tile

BLOCK_SIDE_PX = 2048
# A GPU finishes smaller blocks faster than a scheduler can dispatch them.
GPU_BLOCK_SIDE_PX = 4096


class TileStatus(IntEnum):
    """The numbers are stored in results, so they never change."""

    NONE = 0  # background, or outside the region of interest
    OK = 1
    UNREADABLE = 2
    INK = 3
    BLURRED = 4

    @property
    def label(self) -> str:
        return self.name.lower()


TISSUE_STATUSES = [status for status in TileStatus if status]


@dataclass(frozen=True)
class TileGrid:
    """A grid of tiles that starts at the slide's origin.

    A tile is `tile_cells` cells wide, and the stride is `stride_cells`. Both are integers, so a
    tile's heatmap always aligns with the cells of the slide's map.
    """

    slide: SizePx
    spacing: SpacingUm
    tile: SizePx
    tile_cells: int
    stride_cells: int

    @classmethod
    def create(
        cls,
        slide: SizePx,
        spacing: SpacingUm,
        field_um: float,
        heatmap_cells: int = 1,
        overlap: float = 0,
        steps_per_tile: int | None = None,
    ) -> "TileGrid":
        """Build a grid. `steps_per_tile`, a divisor of `heatmap_cells`, quantizes the stride."""
        tile = SizePx(*(max(1, round(field_um / um)) for um in spacing))
        if np.allclose(slide, tile, rtol=_ONE_TILE_TOLERANCE):
            tile = slide
        if steps_per_tile:
            steps = max(1, steps_per_tile - round(steps_per_tile * overlap))
            return cls(slide, spacing, tile, heatmap_cells, steps * heatmap_cells // steps_per_tile)
        # Divide the heatmap's cells only as far as the overlap needs.
        choices = [max(1, heatmap_cells) * factor for factor in range(1, _MAX_CELL_REFINEMENT + 1)]
        cells = min(choices, key=lambda n: round(abs(round(n * overlap) / n - overlap), 6))
        return cls(slide, spacing, tile, cells, max(1, cells - round(cells * overlap)))

    @property
    def overlap(self) -> float:
        return 1 - self.stride_cells / self.tile_cells

    @property
    def cell_px(self) -> NDArray[np.float64]:
        """A cell's width and height in level-0 pixels."""
        return np.array(self.tile) / self.tile_cells

    @property
    def cell_shape(self) -> tuple[int, int]:
        """Rows and columns of the cells that cover the slide."""
        columns, rows = (
            -(-side * self.tile_cells // tile)
            for side, tile in zip(self.slide, self.tile, strict=True)
        )
        return rows, columns

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns of tiles."""
        rows, columns = (
            1 + max(0, math.ceil((cells - self.tile_cells) / self.stride_cells))
            for cells in self.cell_shape
        )
        return rows, columns

    def get_cell_edges_px(self, axis: int, cells: ArrayLike) -> NDArray[np.int64]:
        """Return where cells start along x (0) or y (1), in level-0 pixels within the slide."""
        edges = np.asarray(cells, np.int64) * self.tile[axis] // self.tile_cells
        return np.minimum(edges, self.slide[axis])

    def get_boxes(self, rows: ArrayLike, columns: ArrayLike, clipped: bool = False) -> BoxesPx:
        """Return tile boxes. Those at the right and bottom exceed the slide unless `clipped`."""
        x = self.get_cell_edges_px(0, np.asarray(columns) * self.stride_cells)
        y = self.get_cell_edges_px(1, np.asarray(rows) * self.stride_cells)
        origins = np.column_stack([x, y])
        sizes = np.broadcast_to(self.tile, origins.shape)
        return np.hstack([origins, np.minimum(sizes, self.slide - origins) if clipped else sizes])


@dataclass(frozen=True)
class Block:
    row: int
    column: int
    side: int  # in tiles, or in cells for a chunk of the map

    @property
    def window(self) -> tuple[slice, slice]:
        top, left = self.row * self.side, self.column * self.side
        return slice(top, top + self.side), slice(left, left + self.side)

    @property
    def name(self) -> str:
        return f"{self.row}-{self.column}"

    def get_positions(self, selected: Mask) -> tuple[np.ndarray, np.ndarray]:
        """Return the grid rows and columns of `selected`, a mask of this block's window."""
        rows, columns = np.nonzero(selected)
        return rows + self.row * self.side, columns + self.column * self.side


def compute_block_side(tile_px: int, block_px: int = BLOCK_SIDE_PX) -> int:
    """Return a block's side in tiles: seconds of work and tens of megabytes for any `tile_px`."""
    return max(2, block_px // tile_px)


def count_tiles_by_block(selected: Mask, side: int) -> dict[Block, int]:
    """Map each block that has selected tiles to their count, in row-major order."""
    rows, columns = np.nonzero(selected)
    column_count = selected.shape[1] // side + 1
    indices, counts = np.unique(rows // side * column_count + columns // side, return_counts=True)
    return {
        Block(index // column_count, index % column_count, side): count
        for index, count in zip(indices.tolist(), counts.tolist(), strict=True)
    }


def blend_tiles(grid: TileGrid, values: np.ndarray) -> np.ndarray:
    """Average overlapping tiles with weights that taper toward their edges, to avoid seams."""
    if not grid.overlap:
        return stitch_tiles(grid, values, np.add)
    fade = np.sin(np.pi * (np.arange(grid.tile_cells) + 0.5) / grid.tile_cells) ** 2
    weights = np.outer(fade, fade).astype(np.float32) * np.isfinite(values)
    total = stitch_tiles(grid, np.nan_to_num(values) * weights, np.add)
    with np.errstate(invalid="ignore"):
        return total / stitch_tiles(grid, weights, np.add)


def stitch_tiles(grid: TileGrid, values: np.ndarray, combine: Callable[..., object]) -> np.ndarray:
    """Stitch tiles, merging overlapping values with the ufunc `combine`."""
    (rows, columns), cells, stride = values.shape[:2], grid.tile_cells, grid.stride_cells
    values = np.broadcast_to(values, (rows, columns, cells, cells))
    canvas = np.zeros(((rows - 1) * stride + cells, (columns - 1) * stride + cells), values.dtype)
    for y, x in np.ndindex(cells, cells):
        target = canvas[y::stride, x::stride][:rows, :columns]
        combine(target, values[:, :, y, x], out=target)
    return canvas
