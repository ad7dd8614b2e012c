"""Planes: the stored samples of one pyramid level, with random access to any window.

Reading a window from a plane stored in strips takes time independent of the strip width.
"""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np

from wsi.errors import SlideError, StorageError
from wsi.files import RANDOM_ACCESS_BUFFER_BYTES
from wsi.geometry import PointPx, SizePx
from wsi.readers.base import read_exactly

Alpha = Literal["straight", "premultiplied", "unused"]
# Tile sampling ignores these codec errors: corruption is reported when the region is read.
DECODE_ERRORS = (ValueError, RuntimeError)
_SAMPLED_TILES = 5

MAX_STRIP_BYTES = 450_000_000
# A row of blocks spans about 8,200 rows of a 40× scan that has no pyramid.
_CACHED_ROWS = 10_240
_MAX_BYTES_IN_MEMORY = 32 * 2**20


class Plane(ABC):
    # The bytes that each tile takes, by row and column, where known. A gap takes none.
    tile_bytes: np.ndarray | None = None
    is_tiled = True
    alpha: Alpha | None = None  # what a fourth sample is, unless it is a fourth channel
    unsupported_color_space: str | None = None  # such as CMYK

    def __init__(self, size: SizePx, tile: SizePx, channels: int, dtype: np.dtype) -> None:
        self.size, self.tile, self.channels, self.dtype = size, tile, channels, dtype
        self.notes: list[str] = []

    @abstractmethod
    def read(self, origin: PointPx, size: SizePx) -> np.ndarray:
        """Read a window inside the plane, as an array of shape (height, width, channels)."""

    def sample_tile_indices(self) -> list[int]:
        """Pick a few stored tiles, from the fewest bytes (background) to the most (tissue)."""
        assert self.tile_bytes is not None
        stored = np.flatnonzero(self.tile_bytes)
        ranked = stored[np.argsort(self.tile_bytes.flat[stored], kind="stable")]
        ranks = np.linspace(0, len(ranked) - 1, min(_SAMPLED_TILES, len(ranked)), dtype=int)
        return ranked[ranks].tolist()

    def get_tile_window(self, index: int) -> tuple[PointPx, SizePx]:
        """Return the origin and size of a tile, clipped to the plane."""
        row, column = divmod(index, get_grid_shape(self.size, self.tile)[1])
        x, y = column * self.tile.width, row * self.tile.height
        width, height = self.size.width - x, self.size.height - y
        return PointPx(x, y), SizePx(min(width, self.tile.width), min(height, self.tile.height))


def get_grid_shape(size: SizePx, tile: SizePx) -> tuple[int, int]:
    """Return the number of tile rows and columns."""
    return -(-size.height // tile.height), -(-size.width // tile.width)


class TiledPlane(Plane):
    """Tiles that lie side by side from the origin. A strip is a tile as wide as the plane."""

    tile_bytes: np.ndarray

    @abstractmethod
    def decode(self, index: int) -> np.ndarray:
        """Decode one tile, which may extend beyond the plane."""

    def read_part(self, index: int, rows: slice, columns: slice) -> np.ndarray:
        return self.decode(index)[rows, columns]

    def read(self, origin: PointPx, size: SizePx) -> np.ndarray:
        pixels = np.empty((size.height, size.width, self.channels), self.dtype)
        (width, height), column_count = self.tile, self.tile_bytes.shape[1]
        for top in range(-(origin.y % height), size.height, height):
            for left in range(-(origin.x % width), size.width, width):
                row, column = (origin.y + top) // height, (origin.x + left) // width
                target = pixels[max(0, top) : top + height, max(0, left) : left + width]
                if not self.tile_bytes[row, column]:
                    target[:] = np.iinfo(self.dtype).max if self.dtype.kind == "u" else 0
                    continue
                rows = slice(max(0, -top), max(0, -top) + target.shape[0])
                columns = slice(max(0, -left), max(0, -left) + target.shape[1])
                part = self.read_part(row * column_count + column, rows, columns)
                if part.shape != target.shape:
                    raise ValueError("a tile has another shape than the file states")
                target[:] = part
        return pixels


class StackedPlanes(Plane):
    """Channels that are stored apart."""

    def __init__(self, parts: Sequence[Plane]) -> None:
        first = parts[0]
        super().__init__(first.size, first.tile, sum(p.channels for p in parts), first.dtype)
        self._parts, self.tile_bytes, self.is_tiled = parts, first.tile_bytes, first.is_tiled

    def read(self, origin: PointPx, size: SizePx) -> np.ndarray:
        return np.concatenate([part.read(origin, size) for part in self._parts], axis=2)


def read_raw_window(
    file: Any, offset: int, row_px: int, pixel_dtype: np.dtype, rows: slice, columns: slice
) -> np.ndarray:
    """Read a window from uncompressed rows at `offset`. `pixel_dtype` spans all channels."""
    width = columns.stop - columns.start
    starts = (row * row_px + columns.start for row in range(rows.start, rows.stop))
    lines = [
        read_exactly(file, offset + s * pixel_dtype.itemsize, width * pixel_dtype.itemsize)
        for s in starts
    ]
    return np.frombuffer(b"".join(lines), pixel_dtype.base).reshape(len(lines), width, -1)


class StripCache:
    """Caches recently decoded strips for adjacent windows.

    A compressed strip can only be decoded completely, and a band of strips exceeds a worker's
    memory, so the cache is an anonymous temporary file.
    """

    def __init__(self, plane: TiledPlane, open_files: ExitStack) -> None:
        self._plane, self._strip = plane, SizePx(plane.size.width, plane.tile.height)
        self._pixel = np.dtype((plane.dtype, (plane.channels,)))
        if math.prod(self._strip) * self._pixel.itemsize > MAX_STRIP_BYTES:
            raise SlideError(
                f"must be decoded in pieces over the limit of {MAX_STRIP_BYTES // 10**6} MB; "
                "convert it to a tiled TIFF"
            )
        self._slot_count = _CACHED_ROWS // self._strip.height + 2
        self._strip_in_slot: dict[int, int] = {}
        self._file = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            _MAX_BYTES_IN_MEMORY, buffering=RANDOM_ACCESS_BUFFER_BYTES
        )
        open_files.callback(self._file.close)

    def read(self, index: int, rows: slice, columns: slice) -> np.ndarray:
        slot = index % self._slot_count
        offset = slot * self._strip.width * self._strip.height * self._pixel.itemsize
        if self._strip_in_slot.get(slot) != index:
            self._strip_in_slot.pop(slot, None)
            self._write(offset, self._decode(index))
            self._strip_in_slot[slot] = index
        return read_raw_window(self._file, offset, self._strip.width, self._pixel, rows, columns)

    def _decode(self, index: int) -> np.ndarray:
        width, height = self._plane.get_tile_window(index)[1]
        strip = self._plane.decode(index)[:height, :width]
        if strip.shape != (height, width, self._plane.channels):
            raise ValueError("a strip has another shape than the file states")
        return strip

    def _write(self, offset: int, strip: np.ndarray) -> None:
        try:
            if offset + strip.nbytes > _MAX_BYTES_IN_MEMORY:
                self._file.rollover()  # beforehand, or the write itself would fill the memory
            self._file.seek(offset)
            self._file.write(np.ascontiguousarray(strip, self._pixel.base).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"strips need space in {tempfile.gettempdir()} ({error.strerror}); set "
                "TMPDIR to a larger disk, or convert it to a tiled TIFF"
            ) from error
