"""Decode JPEG tiles, and detect whether samples are RGB or YCbCr, as headers are often wrong."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

import cv2
import numpy as np
import simplejpeg

from wsi.geometry import PointPx, SizePx
from wsi.readers.planes import DECODE_ERRORS, Plane

ColorSpace = Literal["RGB", "YCbCr"]
_OUT_OF_GAMUT_LEVEL = 255 + 35  # further than lossy compression overshoots

_START = b"\xff\xd8"
_FILL, _JFIF, _ADOBE, _START_OF_SCAN = 0xFF, 0xE0, 0xEE, 0xDA
_FRAME_HEADERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
# The only segment that can specify either color space to a decoder.
_ADOBE_SEGMENTS = {
    "RGB": b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00",
    "YCbCr": b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01",
}


def subsample_pixels(tile: np.ndarray) -> np.ndarray:
    """Sample about 1,000 pixels of a tile, as an array of shape (count, 3)."""
    return tile[:: len(tile) // 32 + 1, :: tile.shape[1] // 32 + 1].reshape(-1, 3).astype(float)


def infer_color_space(samples: list[np.ndarray]) -> ColorSpace | None:
    """Infer the color space of unconverted brightfield samples; None if it is ambiguous."""
    if not samples:
        return None
    luma, blue, red = (np.concatenate(samples) - (0, 128, 128)).T
    # RGB background and eosin, interpreted as YCbCr, are out of gamut.
    out_of_gamut = (
        np.maximum(luma + 1.402 * red, luma + 1.772 * blue) > _OUT_OF_GAMUT_LEVEL
    ).mean()
    if out_of_gamut > 0.02:
        return "RGB"
    # YCbCr background, interpreted as RGB, is a salmon color that does not occur on slides.
    background = ((luma > 200) & (np.abs(blue) <= 10) & (np.abs(red) <= 10)).mean()
    return "YCbCr" if background > 0.05 and out_of_gamut < 0.002 else None


def format_color_space_note(declared: ColorSpace, actual: ColorSpace) -> str:
    return f"The file says that its colours are {declared}, but they are {actual}, and are read so."


def convert_to_rgb(plane: Plane, declared: ColorSpace) -> Plane:
    """Wrap a plane whose codec does no color conversion, so that it returns RGB."""
    if plane.channels != 3 or plane.dtype != np.uint8:
        plane.unsupported_color_space = "YCbCr" if declared == "YCbCr" else None
        return plane
    samples = []
    for origin, size in map(plane.get_tile_window, plane.sample_tile_indices()):
        with suppress(*DECODE_ERRORS):
            samples.append(subsample_pixels(plane.read(origin, size)))
    actual = infer_color_space(samples) or declared
    converted = plane if actual == "RGB" else _ConvertedPlane(plane)
    if actual != declared:
        converted.notes.append(format_color_space_note(declared, actual))
    return converted


class _ConvertedPlane(Plane):
    def __init__(self, stored: Plane) -> None:
        super().__init__(stored.size, stored.tile, stored.channels, stored.dtype)
        self._stored, self.tile_bytes, self.is_tiled = stored, stored.tile_bytes, stored.is_tiled

    def read(self, origin: PointPx, size: SizePx) -> np.ndarray:
        samples = self._stored.read(origin, size)
        pixels = cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        pixels[(samples == 255).all(axis=2)] = 255  # gaps
        return pixels


class _Header(NamedTuple):
    raw: bytes  # the bytes before the compressed samples
    color_space: ColorSpace | None  # None if unspecified, as in Aperio files
    stripped: bytes  # with the level's tables; without SOI and color space segments


class JpegTileDecoder:
    """Decodes one level. Color space precedence: pixel values, JPEG header, then the file's tag."""

    def __init__(self, declared: ColorSpace, tables: bytes | None, channels: int) -> None:
        self._tables, self._channels, self._declared = (tables or b"")[2:-2], channels, declared
        self._header: _Header | None = None
        self._actual_spaces: dict[ColorSpace | None, ColorSpace] = {
            "RGB": "RGB",
            "YCbCr": "YCbCr",
            None: declared,
        }

    def detect_color_space(self, sampled_tiles: Iterable[bytes]) -> list[str]:
        """Detect the color space from pixels, as tag and header can both be wrong. Return notes."""
        samples: dict[ColorSpace | None, list[np.ndarray]] = {}
        for encoded in sampled_tiles:
            with suppress(*DECODE_ERRORS):
                header = self._get_header(encoded)
                unconverted = subsample_pixels(self._decode(encoded, header, "RGB"))
                samples.setdefault(header.color_space, []).append(unconverted)
        for header_space, tiles in samples.items():
            self._actual_spaces[header_space] = (
                infer_color_space(tiles) or header_space or self._declared
            )
        actual = {self._actual_spaces[header_space] for header_space in samples} - {self._declared}
        return [format_color_space_note(self._declared, space) for space in actual]

    def decode(self, encoded: bytes) -> np.ndarray:
        header = self._get_header(encoded)
        return self._decode(encoded, header, self._actual_spaces[header.color_space])

    def _get_header(self, encoded: bytes) -> _Header:
        if self._header is None or not encoded.startswith(self._header.raw):  # they seldom differ
            self._header = _parse_header(encoded, self._tables)
        return self._header

    def _decode(self, encoded: bytes, header: _Header, space: ColorSpace) -> np.ndarray:
        adobe_segment, output_space = (
            (b"", "GRAY") if self._channels == 1 else (_ADOBE_SEGMENTS[space], "RGB")
        )
        stream = b"".join((_START, adobe_segment, header.stripped, encoded[len(header.raw) :]))
        # Without strict mode, the decoder would conceal corrupt data.
        return simplejpeg.decode_jpeg(stream, output_space, strict=True)


def _parse_header(encoded: bytes, tables: bytes) -> _Header:
    if not encoded.startswith(_START):
        raise ValueError("a tile is no JPEG stream")
    content, position = tables + encoded[len(_START) :], 0
    segments: list[bytes] = []
    by_segment: ColorSpace | None = None
    by_components: ColorSpace | None = None
    while position + 4 < len(content) and content[position] == 0xFF:
        marker = content[position + 1]
        if marker == _FILL:
            position += 1
            continue
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4], "big")
        segment, position = content[position:end], end
        if marker == _ADOBE and segment[4:9] == b"Adobe":
            by_segment = "RGB" if segment[15:16] == b"\0" else "YCbCr"
        elif marker == _JFIF:
            by_segment = by_segment or "YCbCr"
        else:
            segments.append(segment)
        if marker in _FRAME_HEADERS:
            by_components = _infer_component_space(segment[10:])
        elif marker == _START_OF_SCAN:
            length = len(_START) + position - len(tables)
            return _Header(encoded[:length], by_components or by_segment, b"".join(segments))
    raise ValueError("a tile's JPEG header is damaged")


def _infer_component_space(components: bytes) -> ColorSpace | None:
    """Infer the color space from the components' (id, sampling, table) byte triples."""
    if components[::3] == b"RGB":
        return "RGB"
    return "YCbCr" if len(set(components[1::3])) > 1 else None  # only chroma is subsampled
