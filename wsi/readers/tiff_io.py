"""Open TIFF files and read their pages as planes.

A file with unreachable pages is rejected, because tifffile only logs them. tifffile decodes
all tiles except JPEG tiles.
"""

import math
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from wsi.errors import SlideError
from wsi.files import open_for_random_access
from wsi.geometry import SizePx
from wsi.readers.base import find_io_error, read_exactly
from wsi.readers.jpeg import ColorSpace, JpegTileDecoder, convert_to_rgb
from wsi.readers.planes import (
    Alpha,
    Plane,
    StackedPlanes,
    StripCache,
    TiledPlane,
    get_grid_shape,
    read_raw_window,
)
from wsi.readers.raster_reader import make_stack_error

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_CORRUPT_MESSAGE = "is a truncated or damaged TIFF; copy or export it again"

_SUPPORTED_PHOTOMETRICS = (
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.YCBCR,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.MINISWHITE,
)
_ALPHAS: dict[int, Alpha] = {
    EXTRASAMPLE.ASSOCALPHA: "premultiplied",
    EXTRASAMPLE.UNASSALPHA: "straight",
}
_JPEG_2000 = (33003, 33004, 33005, 34712)
# tifffile has these codecs convert YCbCr themselves.
_CONVERTING_CODECS = (COMPRESSION.OJPEG, COMPRESSION.JPEG, 33007, 34892)
_IMAGE_CODECS = (*_CONVERTING_CODECS, *_JPEG_2000)


class _ErrorTrackingFile:
    """Records an I/O error, which tifffile would treat as a missing tag or page."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.io_error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, length: int = -1) -> bytes:
        try:
            return self._file.read(length)
        except OSError as error:
            self.io_error = find_io_error(error)
            raise


class TiffOpener:
    """Opens a slide's TIFF files, and raises any recorded I/O error on context exit."""

    def __init__(self, open_files: ExitStack) -> None:
        self.open_files = open_files
        self._files: list[_ErrorTrackingFile] = []

    def open(self, path: Path) -> TiffFile:
        self._files.append(
            _ErrorTrackingFile(self.open_files.enter_context(open_for_random_access(path)))
        )
        return _parse_tiff(self._files[-1], self.open_files)

    def __enter__(self) -> "TiffOpener":
        return self

    def __exit__(self, *exception: object) -> None:
        for file in self._files:
            if file.io_error:
                raise file.io_error


def _parse_tiff(file: Any, open_files: ExitStack) -> TiffFile:
    try:
        tiff = open_files.enter_context(TiffFile(file))
        tiff.pages.cache = True
        # An NDPI's offsets are not those of a TIFF.
        is_complete = tiff.is_ndpi or _has_every_page(tiff)
    except (ValueError, IndexError, struct.error) as error:
        raise SlideError(_CORRUPT_MESSAGE) from error
    if not is_complete:
        raise SlideError(_CORRUPT_MESSAGE)
    return tiff


def _has_every_page(tiff: TiffFile) -> bool:
    offsets = [page.offset for page in list_pages(tiff)]
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    (next_page,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    return bool(offsets) and next_page in (0, *offsets)


def require_all_pixels(tiff: TiffFile) -> None:
    for page in [] if tiff.is_ndpi else list_pages(tiff):
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        if max(ends, default=0) > tiff.filehandle.size:
            raise SlideError("is truncated: it ends before its pixels do; copy it again")


def list_pages(tiff: TiffFile) -> list[TiffPage]:
    return [page.aspage() for page in tiff.pages]


def list_sub_pages(page: TiffPage) -> list[TiffPage]:
    """List a page's SubIFDs, largest first."""
    pages = []
    for number, offset in enumerate(page.subifds or ()):
        try:
            page.parent.filehandle.seek(offset)
            pages.append(TiffPage(page.parent, (page.index, number)))
        except (ValueError, struct.error) as error:
            raise SlideError(_CORRUPT_MESSAGE) from error
    return sorted(pages, key=get_page_area, reverse=True)


def get_page_area(page: TiffPage) -> int:
    return math.prod((page.imagewidth, page.imagelength))


def open_page_plane(page: TiffPage, open_files: ExitStack) -> Plane:
    if page.imagedepth > 1:
        raise make_stack_error("Z")
    declared: ColorSpace = "YCbCr" if page.photometric == PHOTOMETRIC.YCBCR else "RGB"
    # Writers that say YCbCr of whole planes omit this tag, and tifffile would not decode them.
    page.subsampling = page.subsampling or (1, 1)
    parts = [_PagePlane(page, part, declared, open_files) for part in range(page.shaped[0])]
    plane: Plane = parts[0] if len(parts) == 1 else StackedPlanes(parts)
    is_converted = len(parts) == 1 and page.compression in _CONVERTING_CODECS
    if page.compression in _JPEG_2000:  # its decoder converts only what the stream declares
        plane = convert_to_rgb(plane, "RGB")
    elif declared == "YCbCr" and not is_converted:
        plane = convert_to_rgb(plane, declared)
    is_color = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    if page.photometric not in _SUPPORTED_PHOTOMETRICS:
        plane.unsupported_color_space = getattr(page.photometric, "name", "unknown")
    elif declared == "YCbCr" and page.is_subsampled and page.compression not in _IMAGE_CODECS:
        plane.unsupported_color_space = "subsampled YCbCr"
    elif plane.channels == (4 if is_color else 2):
        alpha = _ALPHAS.get(page.extrasamples[0]) if page.extrasamples else None
        plane.alpha = alpha or ("unused" if is_color else None)
    if page.tags.valueof("Orientation", 1) not in (0, 1):
        plane.notes.append("The file's orientation tag is not applied: pixels are read as stored.")
    return plane


class _PagePlane(TiledPlane):
    """All samples of a page, or sample number `part` if they are stored as separate planes."""

    def __init__(
        self, page: TiffPage, part: int, declared: ColorSpace, open_files: ExitStack
    ) -> None:
        size, channels = SizePx(page.imagewidth, page.imagelength), page.shaped[-1]
        tile = SizePx(page.tilewidth, page.tilelength)
        if not page.is_tiled:
            tile = SizePx(size.width, min(page.rowsperstrip or size.height, size.height))
        super().__init__(size, tile, channels, np.dtype(page.dtype or np.void))
        self._page, self.is_tiled = page, page.is_tiled
        self._file: Any = page.parent.filehandle
        self._locate_tiles(part)

        self._jpeg = None
        if page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and channels in (1, 3):
            self._jpeg = JpegTileDecoder(declared, page.jpegtables, channels)
            if channels == 3:
                self.notes += self._jpeg.detect_color_space(
                    map(self._read_encoded, self.sample_tile_indices())
                )

        self._pixel = np.dtype((self.dtype.newbyteorder(page.parent.byteorder), (channels,)))
        is_raw = (page.compression, page.predictor, page.fillorder) == (
            COMPRESSION.NONE,
            1,
            1,
        ) and page.bitspersample == 8 * self.dtype.itemsize
        has_coded_strips = not page.is_tiled and not is_raw
        self._strips = StripCache(self, open_files) if has_coded_strips else None

    def _locate_tiles(self, part: int) -> None:
        rows, columns = get_grid_shape(self.size, self.tile)
        self._first_index = part * rows * columns
        tile_range = slice(self._first_index, self._first_index + rows * columns)
        self._offsets = np.array(self._page.dataoffsets[tile_range], np.int64)
        lengths = np.array(self._page.databytecounts[tile_range], np.int64)
        if not len(self._offsets) == len(lengths) == rows * columns:
            raise SlideError("is a damaged TIFF: it lists too few tiles; copy or export it again")
        if (self._offsets + lengths).max() > self._file.size:
            raise SlideError("is truncated: it ends before its pixels do; copy it again")
        self.tile_bytes = np.where(self._offsets, lengths, 0).reshape(rows, columns)

    def _read_encoded(self, index: int) -> bytes:
        return read_exactly(self._file, int(self._offsets[index]), int(self.tile_bytes.flat[index]))

    def decode(self, index: int) -> np.ndarray:
        if self._jpeg:
            return self._jpeg.decode(self._read_encoded(index))
        page = self._page
        tile, _, _ = page.decode(
            self._read_encoded(index),
            self._first_index + index,
            jpegtables=page.jpegtables,
            jpegheader=page.jpegheader,
        )
        assert tile is not None
        return tile[0]

    def read_part(self, index: int, rows: slice, columns: slice) -> np.ndarray:
        if self._strips:
            return self._strips.read(index, rows, columns)
        if self.is_tiled:
            return super().read_part(index, rows, columns)
        if rows.stop * self.size.width * self._pixel.itemsize > self.tile_bytes.flat[index]:
            raise ValueError("a strip is shorter than its rows")
        offset = int(self._offsets[index])
        return read_raw_window(self._file, offset, self.size.width, self._pixel, rows, columns)
