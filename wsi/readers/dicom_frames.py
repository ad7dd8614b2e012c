"""Decode one level of a DICOM slide. pydicom parses its header; frames are read by byte offset."""

import os
import struct
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import parse_basic_offsets, parse_fragments

from wsi.errors import SlideError
from wsi.files import open_for_random_access
from wsi.geometry import SizePx
from wsi.readers.base import (
    format_focal_plane_note,
    read_exactly,
)
from wsi.readers.dicom_header import count_frames, fill_defaults, get_size
from wsi.readers.jpeg import ColorSpace, JpegTileDecoder, convert_to_rgb
from wsi.readers.planes import Plane, StripCache, TiledPlane, get_grid_shape

_RAW_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_JPEG_XL_SYNTAXES = [f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)]
_DECODER_NAMES: dict[str, str] = {
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),  # with JP2 boxes or without
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(_JPEG_XL_SYNTAXES, "jpegxl_decode"),
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
}
_PIXEL_DATA_TAG, _ITEM_TAG = b"\xe0\x7f\x10\x00", b"\xfe\xff\x00\xe0"
_ITEM_HEADER_BYTES = 8
_MAX_TILE_WIDTH_PX = 1024


class _Frame(NamedTuple):
    file: BinaryIO
    offset: int
    length: int


def open_dicom_plane(paths: list[Path], open_files: ExitStack) -> Plane:
    """Open one instance, or the ordered parts of a concatenation."""
    files = [open_files.enter_context(open_for_random_access(path)) for path in paths]
    headers: list[Dataset] = [
        fill_defaults(pydicom.dcmread(file, stop_before_pixels=True)) for file in files
    ]
    frames = [
        frame
        for path, file, header in zip(paths, files, headers, strict=True)
        for frame in _locate_frames(path.name, file, header)
    ]
    photometric, syntax = (
        headers[0].PhotometricInterpretation,
        headers[0].file_meta.TransferSyntaxUID,
    )
    declared: ColorSpace = "YCbCr" if photometric.startswith("YBR") else "RGB"
    plane = _FramePlane(headers, frames, declared, open_files)
    if syntax in uid.JPEG2000TransferSyntaxes:  # its decoder converts what the stream declares
        return convert_to_rgb(plane, "RGB")
    if declared == "YCbCr" and syntax not in _JPEG_SYNTAXES:
        return convert_to_rgb(plane, declared)
    return plane


def _locate_frames(name: str, file: BinaryIO, header: Dataset) -> list[_Frame]:
    """Return each frame's byte range. `file` must be positioned at the pixel data element."""
    syntax, count = header.file_meta.TransferSyntaxUID, count_frames(header)
    if syntax not in (*_RAW_SYNTAXES, *_JPEG_SYNTAXES, uid.RLELossless, *_DECODER_NAMES):
        raise SlideError(f"is DICOM compressed as {syntax.name}; export it with JPEG or JPEG 2000")
    truncation_error = SlideError(
        f"lacks frames in {name}, which is truncated or damaged; copy it again"
    )
    file_size = os.fstat(file.fileno()).st_size
    element = file.read(8 if syntax == uid.ImplicitVRLittleEndian else 12)
    if not element.startswith(_PIXEL_DATA_TAG):
        raise truncation_error
    if syntax in _RAW_SYNTAXES:
        length = header.Rows * header.Columns * header.SamplesPerPixel * header.BitsAllocated // 8
        edges = file.tell() + length * np.arange(count + 1)
        if length * count > int.from_bytes(element[-4:], "little"):
            raise truncation_error
    else:
        try:
            edges = _read_frame_offsets(file, header, count)
        except (ValueError, struct.error) as error:
            raise truncation_error from error
    if len(edges) != count + 1 or edges[-1] > file_size or (np.diff(edges) < 0).any():
        raise truncation_error
    starts, lengths = edges[:-1].tolist(), np.diff(edges).tolist()
    return [_Frame(file, start, length) for start, length in zip(starts, lengths, strict=True)]


def _read_frame_offsets(file: BinaryIO, header: Dataset, count: int) -> np.ndarray:
    """Return the start offset of each frame, followed by the end offset of the last."""
    offsets = parse_basic_offsets(file)
    if header.get("ExtendedOffsetTable"):
        offsets = np.frombuffer(header.ExtendedOffsetTable, "<u8").tolist()
    # The basic offset table overflows 32 bits in large files, and is then not increasing.
    has_table = len(offsets) == count and bool((np.diff(offsets) > 0).all())
    starts = [file.tell() + offset for offset in offsets]
    if has_table:
        file.seek(starts[-1])
    _, fragments = parse_fragments(file)
    if not fragments:
        raise ValueError("no frame is there")
    end = fragments[-1] + _ITEM_HEADER_BYTES
    end += int.from_bytes(read_exactly(file, fragments[-1] + 4, 4), "little")
    if not has_table:
        starts = fragments[:1] if count == 1 else fragments
    return np.array([*starts, end])


class _FramePlane(TiledPlane):
    def __init__(
        self,
        headers: list[Dataset],
        frames: list[_Frame],
        declared: ColorSpace,
        open_files: ExitStack,
    ) -> None:
        header = headers[0]
        size = get_size(header)
        kind = "i" if header.get("PixelRepresentation") else "u"
        dtype = np.dtype(f"<{kind}{header.BitsAllocated // 8}")
        super().__init__(size, SizePx(header.Columns, header.Rows), header.SamplesPerPixel, dtype)
        self._is_planar = bool(header.get("PlanarConfiguration"))

        stacks = _map_tiles_to_frames(headers, len(frames), self.size, self.tile)
        self._frames = {tile: frames[stack[len(stack) // 2]] for tile, stack in stacks.items()}
        if (planes := max(map(len, stacks.values()), default=1)) > 1:
            self.notes.append(format_middle_plane_note(planes))
        if (paths := header.NumberOfOpticalPaths) > 1 and self.channels == 3:
            raise SlideError(f"holds {paths} optical paths in one file; export the H&E one alone")
        self.tile_bytes = np.zeros(get_grid_shape(self.size, self.tile), np.int64)
        self.tile_bytes.flat[list(self._frames)] = [f.length for f in self._frames.values()]

        # Bio-Formats stores a level as one frame unless it is told to tile it.
        has_strips = self.tile.width >= self.size.width > _MAX_TILE_WIDTH_PX
        self._strips = StripCache(self, open_files) if has_strips else None

        syntax = header.file_meta.TransferSyntaxUID
        self._is_encapsulated = syntax not in _RAW_SYNTAXES
        self._decode: Callable[[bytes], np.ndarray] = self._decode_raw
        if syntax in _JPEG_SYNTAXES:
            jpeg = JpegTileDecoder(declared, None, self.channels)
            self._decode = jpeg.decode
            if self.channels == 3:
                self.notes += jpeg.detect_color_space(
                    map(self._read_encoded, self.sample_tile_indices())
                )
        elif syntax == uid.RLELossless:
            self._decode, self._is_planar = self._decode_rle, True
        elif self._is_encapsulated:
            self._decode = getattr(imagecodecs, _DECODER_NAMES[syntax])

    def decode(self, index: int) -> np.ndarray:
        return np.atleast_3d(self._decode(self._read_encoded(index)))

    def read_part(self, index: int, rows: slice, columns: slice) -> np.ndarray:
        return (self._strips.read if self._strips else super().read_part)(index, rows, columns)

    def _read_encoded(self, index: int) -> bytes:
        content = read_exactly(*self._frames[index])
        if not self._is_encapsulated:
            return content
        fragments, position = [], 0
        while content.startswith(_ITEM_TAG, position):
            start = position + _ITEM_HEADER_BYTES
            position = start + int.from_bytes(content[start - 4 : start], "little")
            fragments.append(content[start:position])
        return b"".join(fragments)

    def _decode_rle(self, encoded: bytes) -> np.ndarray:
        return self._decode_raw(bytes(imagecodecs.dicomrle_decode(encoded, self.dtype)))

    def _decode_raw(self, encoded: bytes) -> np.ndarray:
        samples, (width, height) = np.frombuffer(encoded, self.dtype), self.tile
        if self._is_planar:
            return samples.reshape(-1, height, width).transpose(1, 2, 0)
        return samples.reshape(height, width, -1)


def format_middle_plane_note(count: int) -> str:
    return format_focal_plane_note(count, f"the middle one (number {count // 2 + 1})")


def _map_tiles_to_frames(
    headers: list[Dataset], frame_count: int, size: SizePx, tile: SizePx
) -> dict[int, list[int]]:
    """Map each stored tile's index to its frame number in each focal plane."""
    rows, columns = get_grid_shape(size, tile)
    positions = []
    if headers[0].get("DimensionOrganizationType") != "TILED_FULL":
        positions = [
            groups.PlanePositionSlideSequence[0]
            for header in headers
            for groups in header.get("PerFrameFunctionalGroupsSequence", [])
            if "PlanePositionSlideSequence" in groups
        ]
    if not positions:
        tiles, paths = rows * columns, headers[0].NumberOfOpticalPaths
        planes = headers[0].get("TotalPixelMatrixFocalPlanes") or max(
            1, frame_count // (tiles * paths)
        )
        if frame_count != tiles * planes * paths:
            raise SlideError(
                f"has {frame_count} frames in a level that needs {tiles * planes * paths}; copy "
                "every file of the series, or export it again"
            )
        return {index: list(range(index, tiles * planes, tiles)) for index in range(tiles)}
    if len(positions) != frame_count:
        raise SlideError("does not say where each of its frames lies; export it again")

    stacks = defaultdict(list)
    for number, position in enumerate(positions):
        row, dy = divmod(position.RowPositionInTotalImagePixelMatrix - 1, tile.height)
        column, dx = divmod(position.ColumnPositionInTotalImagePixelMatrix - 1, tile.width)
        if dy or dx:
            raise SlideError("has frames that overlap or lie off a grid; export it as TILED_FULL")
        if 0 <= row < rows and 0 <= column < columns:
            stacks[row * columns + column].append(number)
    for stack in stacks.values():
        if len(stack) > 1:
            stack.sort(key=lambda n: positions[n].get("ZOffsetInSlideCoordinateSystem") or 0)
    return stacks
