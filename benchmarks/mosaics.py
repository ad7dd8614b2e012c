"""Full-size synthetic slides: copies of real tissue on a uniform background."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from tests.support.slides import encode_jpeg, write_tiles
from wsi.geometry import PointPx, SizePx
from wsi.slide import Slide

_TILE_PX = 256
_BACKGROUND_RGB = (244, 243, 244)


def write_mosaic(
    path: Path, source: Path, size: SizePx, copies: int, factors: tuple[int, ...] = (1, 4, 16, 32)
) -> Path:
    """Write an Aperio pyramid with `copies` of `source`, whose sides are multiples of 2048 px."""
    if path.exists():
        return path
    with Slide(source) as slide:
        source_image, mpp = (
            Image.fromarray(slide.reader.read(0, PointPx(0, 0), slide.size)),
            slide.spacing.x,
        )
    pitch_x, pitch_y = (math.ceil(side / 8192) * 8192 for side in source_image.size)
    column_count = min(size.width // pitch_x - 1, math.ceil(math.sqrt(copies)))
    positions = {(1 + index % column_count, 1 + index // column_count) for index in range(copies)}
    assert max(row for _, row in positions) * pitch_y + source_image.height <= size.height
    temporary_path = path.with_suffix(".part")
    with tifffile.TiffWriter(temporary_path, bigtiff=True) as file:
        for factor in factors:
            cell = Image.new("RGB", (pitch_x // factor, pitch_y // factor), _BACKGROUND_RGB)
            cell.paste(source_image.reduce(factor))
            get_tile = _make_tile_source(np.asarray(cell), positions)
            description = f"Aperio Image Library (a mosaic)\nmosaic|MPP = {mpp}"
            sides = (side // factor for side in size)
            write_tiles(file, get_tile, *sides, mpp=mpp * factor, description=description)
    return temporary_path.replace(path)


def _make_tile_source(
    cell: np.ndarray, positions: set[tuple[int, int]]
) -> Callable[[int, int], bytes]:
    background_tile = encode_jpeg(np.full((_TILE_PX, _TILE_PX, 3), _BACKGROUND_RGB, np.uint8))

    @functools.cache
    def encode_tile(left: int, top: int) -> bytes:
        return encode_jpeg(cell[top : top + _TILE_PX, left : left + _TILE_PX])

    def get_tile(x: int, y: int) -> bytes:
        (column, left), (row, top) = divmod(x, cell.shape[1]), divmod(y, cell.shape[0])
        return encode_tile(left, top) if (column, row) in positions else background_tile

    return get_tile
