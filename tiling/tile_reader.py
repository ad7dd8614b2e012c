"""Read the tiles of a block, with or without their context, and check that each can be scored.

The slide is resampled in tile-sized patches on a fixed grid from its origin, so a pixel has the
same value whichever tiles it is read for.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tiling.artifacts import is_blurred
from tiling.grid import (
    BLOCK_SIDE_PX,
    TileGrid,
    TileStatus,
    compute_block_side,
    count_tiles_by_block,
)
from wsi.errors import RegionDecodeError
from wsi.geometry import Mask, Pixels
from wsi.slide import Slide

if TYPE_CHECKING:
    import dask.array

BLACK_FILL_RADIUS_PX = 6  # how far away a pixel can decide whether another one is whitened
_MIN_MIRRORED_FRACTION = 0.25
_RESAMPLING_RADIUS_PX = 1  # how far the white beyond the slide's edge bleeds into a resampled tile


@dataclass(frozen=True)
class TileSource:
    """Everything that any process needs in order to read a slide's tiles."""

    path: Path
    mpp: float | None
    grid: TileGrid
    tile_px: int
    resampling: str = "bicubic"
    has_black_fill: bool = False
    mirrors_edges: bool = False
    margin_px: int = 0  # context that the models need around a tile
    block_px: int = BLOCK_SIDE_PX

    @property
    def block_side(self) -> int:
        """In tiles. With a margin, a block spans as much at any overlap, to keep that small."""
        stride_px = self.tile_px * self.grid.stride_cells // self.grid.tile_cells
        return compute_block_side(
            max(1, stride_px) if self.margin_px else self.tile_px, self.block_px
        )

    def open(self) -> Slide:
        return Slide(self.path, self.mpp)

    def read_pixels(
        self, slide: Slide, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[Pixels, Mask]:
        """Read tiles, and return them with a mask of the readable ones."""
        boxes = self.grid.get_boxes(rows, columns)
        tiles, readable = slide.read_boxes(boxes, self.tile_px, self.resampling)
        on_slide = (self.grid.slide - boxes[:, :2]) / self.grid.tile
        for index in np.flatnonzero((on_slide < 1).any(axis=1) & self.mirrors_edges):
            tiles[index] = self._mirror_overhang(
                tiles[index], on_slide[index], boxes[index, :2] == 0
            )
        return tiles, readable

    def _mirror_overhang(
        self, tile: Pixels, slide_fraction: np.ndarray, is_first: np.ndarray
    ) -> Pixels:
        """Fill the part outside the slide by reflection, since white would dilute the tile.

        Reflecting a narrow strip would give stripes, so it stays on white unless it is the only
        tile along that axis.
        """
        is_mirrored = (slide_fraction < 1) & (is_first | (slide_fraction >= _MIN_MIRRORED_FRACTION))
        valid_px = [self.count_valid_px(fraction) for fraction in slide_fraction]
        width, height = np.where(is_mirrored, valid_px, self.tile_px).astype(int)
        padding = [(0, self.tile_px - height), (0, self.tile_px - width), (0, 0)]
        return np.pad(tile[:height, :width], padding, mode="symmetric")

    def count_valid_px(self, length_in_tiles: float) -> int:
        """Count resampled pixels up to the slide's edge, excluding those blended with padding."""
        has_edge_bleed = self.grid.tile != (self.tile_px,) * 2 and length_in_tiles % 1 > 0
        length_px = int(length_in_tiles * self.tile_px + 1e-6)
        return max(1, length_px - _RESAMPLING_RADIUS_PX * has_edge_bleed)

    def read(
        self, slide: Slide, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[Pixels, NDArray[np.uint8]]:
        """Read tiles, and return them with a `TileStatus` for each."""
        tiles, readable = self.read_pixels(slide, rows, columns)
        for tile in tiles if self.has_black_fill else ():
            whiten_black_fill(tile)
        return tiles, self.classify_tiles(tiles, readable)

    def classify_tiles(self, tiles: Iterable[Pixels], readable: Mask) -> NDArray[np.uint8]:
        status = np.where(readable, TileStatus.OK, TileStatus.UNREADABLE).astype(np.uint8)
        spacing_um = self.grid.tile.width * self.grid.spacing.x / self.tile_px
        for index, tile in enumerate(tiles):
            if readable[index] and is_blurred(tile, spacing_um):
                status[index] = TileStatus.BLURRED
        return status

    def to_dask_array(self, selected: Mask) -> "dask.array.Array":
        """Return selected tiles as a lazy (tile, y, x, RGB) array in row order, a chunk a block."""
        import dask.array

        shape = (self.tile_px, self.tile_px, 3)
        # dask's automatic chunking divides by the length of the empty axis.
        chunks = [dask.array.empty((0, *shape), dtype=np.uint8, chunks=-1)]
        flat_indices = [np.empty(0, int)]
        for block, count in count_tiles_by_block(
            selected, compute_block_side(self.tile_px)
        ).items():
            rows, columns = block.get_positions(selected[block.window])
            task = dask.delayed(self._read_all)(rows, columns)
            chunks.append(dask.array.from_delayed(task, (count, *shape), np.uint8))
            flat_indices.append(np.ravel_multi_index((rows, columns), selected.shape))
        return dask.array.concatenate(chunks)[np.argsort(np.concatenate(flat_indices))]

    def _read_all(self, rows: np.ndarray, columns: np.ndarray) -> Pixels:
        with self.open() as slide:
            tiles, status = self.read(slide, rows, columns)
        if (status == TileStatus.UNREADABLE).any():
            raise RegionDecodeError(f"{self.path} has tiles that cannot be decoded")
        return tiles


def whiten_black_fill(tile: Pixels) -> None:
    black = cv2.morphologyEx(
        cv2.inRange(tile, np.zeros(3), np.full(3, 12.0)), cv2.MORPH_OPEN, np.ones((5, 5))
    )
    tile[cv2.dilate(black, np.ones((5, 5))) > 0] = 255


class TileContext(NamedTuple):
    pixels: Pixels  # complete patches; white where unused or unreadable
    corners: NDArray[np.float64]  # (tile, 2): each tile's (y, x) in the image, in tile units
    readable: Mask  # per tile, ignoring its context


class _Axis:
    """Where tiles and their margins lie along x (0) or y (1), in resampled pixels."""

    def __init__(self, source: TileSource, axis: int, positions: np.ndarray) -> None:
        grid, side_px = source.grid, source.tile_px
        margin_px = source.margin_px + BLACK_FILL_RADIUS_PX * source.has_black_fill
        distinct, self._tile_indices = np.unique(positions, return_inverse=True)
        starts = distinct * grid.stride_cells * side_px // grid.tile_cells
        first = (starts[0] - margin_px) // side_px
        last = (starts[-1] + side_px + margin_px - 1) // side_px
        self.corners = positions * grid.stride_cells / grid.tile_cells - first

        length_px = source.count_valid_px(grid.slide[axis] / grid.tile[axis])
        on_slide = _reflect_positions(np.arange(first * side_px, (last + 1) * side_px), length_px)
        self.patches = np.arange(on_slide.min() // side_px, on_slide.max() // side_px + 1)
        # For each pixel of the output image, its source index in the patch mosaic.
        self.source_indices = on_slide - self.patches[0] * side_px

        self._needed, self._covered = np.zeros((2, len(distinct), len(self.patches)), np.float32)
        for index, start in enumerate((starts - first * side_px).tolist()):
            with_margin = self.source_indices[start - margin_px : start + side_px + margin_px]
            self._needed[index, with_margin // side_px] = 1
            self._covered[index, self.source_indices[start : start + side_px] // side_px] = 1

    @property
    def needed(self) -> NDArray[np.float32]:
        """Shape (tile, patch): 1 where the tile or its margin overlaps the patch."""
        return self._needed[self._tile_indices]

    @property
    def covered(self) -> NDArray[np.float32]:
        """Like `needed`, without the margin."""
        return self._covered[self._tile_indices]


def read_context(
    source: TileSource, slide: Slide, rows: np.ndarray, columns: np.ndarray
) -> TileContext:
    """Read one or more nearby tiles with context. The slide is mirrored beyond its edges."""
    y_axis, x_axis, side_px = _Axis(source, 1, rows), _Axis(source, 0, columns), source.tile_px
    needed = y_axis.needed.T @ x_axis.needed > 0
    patch_rows, patch_columns = np.nonzero(needed)
    positions = np.column_stack([x_axis.patches[patch_columns], y_axis.patches[patch_rows]])
    sizes = np.broadcast_to(source.grid.tile, positions.shape)
    patches, is_read = slide.read_boxes(
        np.hstack([positions * sizes, sizes]), side_px, source.resampling
    )
    mosaic = np.full((len(y_axis.patches), side_px, len(x_axis.patches), side_px, 3), 255, np.uint8)
    mosaic[patch_rows, :, patch_columns] = patches
    pixels = mosaic.reshape(len(y_axis.patches) * side_px, -1, 3)
    for axis, indices in enumerate((y_axis.source_indices, x_axis.source_indices)):
        if not np.array_equal(indices, np.arange(pixels.shape[axis])):
            pixels = pixels.take(indices, axis)
    if source.has_black_fill:
        whiten_black_fill(pixels)

    unreadable = np.zeros(needed.shape, np.float32)
    unreadable[patch_rows, patch_columns] = ~is_read
    readable = (y_axis.covered @ unreadable * x_axis.covered).sum(axis=1) == 0
    return TileContext(pixels, np.column_stack([y_axis.corners, x_axis.corners]), readable)


def _reflect_positions(positions: np.ndarray, length: int) -> np.ndarray:
    """Map positions into `range(length)` by symmetric reflection."""
    folded = positions % (2 * length)
    return np.minimum(folded, 2 * length - 1 - folded)
