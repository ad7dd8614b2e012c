"""Read regions and thumbnails of a slide, or of an in-memory image, in physical units.

Thumbnails are read in chunks, so memory use does not depend on the slide's pyramid.
"""

import errno
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsi.errors import RegionDecodeError, SlideError, StorageError
from wsi.geometry import BoxesPx, Mask, Pixels, PointPx, SizePx, SpacingUm
from wsi.readers import open_reader, open_reader_once
from wsi.readers.base import (
    PLAUSIBLE_MPP,
    Downsample,
    Reader,
    find_io_error,
    is_plausible,
    retry_on_io_error,
)

Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels
Resampler = Callable[[Pixels, NDArray[np.int64], NDArray[np.float64], str, list[Pixels]], None]
"""`resample_crops`, or an equivalent with the same result."""

MAX_SIDE_PX = 2_000_000
MAX_SIDE_MM = 250
# A level this much coarser than requested is accepted: it is far cheaper than the next finer one.
LEVEL_TOLERANCE = 0.03
_MAX_READ_PIXELS = 4096 * 2048
_MAX_READ_OVERHEAD = 1.5

_MAX_PIXELS = 24_000_000
_CHUNK_SOURCE_PX = 1024
_RETRY_DIVISIONS = 4
_MAX_CORRUPT_CHUNKS = 500


def resample_crops(
    region: Pixels,
    crops: NDArray[np.int64],
    boxes: NDArray[np.float64],
    resampling: str,
    squares: list[Pixels],
) -> None:
    """Resample parts of a region to squares.

    Args:
        region: The source pixels.
        crops: A row per square: the left, top, right and bottom of the pixels that it may read.
        boxes: A row per square: the part of its crop that it covers, in fractional pixels.
        resampling: The name of a Pillow filter.
        squares: The arrays to fill.
    """
    for (left, top, right, bottom), box, square in zip(crops, boxes.tolist(), squares, strict=True):
        crop = region[top:bottom, left:right]
        square[:] = resample_to_square(crop, tuple(box), len(square), resampling)


def resample_to_square(pixels: Pixels, box: Box, side_px: int, resampling: str) -> Pixels:
    """Resample with Pillow, as in training: another library's rounding can move a score by 0.02."""
    if pixels.shape[:2] == (side_px, side_px) and box == (0, 0, side_px, side_px):
        return pixels
    method = Image.Resampling[resampling.upper()]
    # Rows first, as Pillow does for a square image. For a taller one it would start with columns,
    # and a tile's rounding would then depend on whether its crop has one more row.
    (left, top, right, bottom), height = box, len(pixels)
    rows = Image.fromarray(pixels).resize((side_px, height), method, (left, 0, right, height))
    return np.asarray(rows.resize((side_px, side_px), method, (0, top, side_px, bottom)))


class Slide:
    """An open slide. It cannot be pickled or shared between threads: open one in each."""

    def __init__(self, path: Path, mpp: float | None = None) -> None:
        self.path = path
        self.resampler: Resampler = resample_crops
        self.reader = open_reader(path)
        self.size = self.reader.level_sizes[0]
        try:
            self.spacing = self._resolve_spacing(mpp)
        except SlideError:
            self.close()
            raise

    def _resolve_spacing(self, mpp: float | None) -> SpacingUm:
        spacing = self.reader.declared_spacing if mpp is None else SpacingUm(mpp, mpp)
        if spacing is None:
            if warning := self.reader.spacing_warning:
                raise SlideError(f"{self.path} {warning}; give the true one in µm with --mpp")
            raise SlideError(f"{self.path} does not state its pixel size; give it in µm with --mpp")
        if not is_plausible(spacing):
            worst = next(um for um in spacing if not is_plausible(SpacingUm(um, um)))
            raise SlideError(
                f"{self.path} has a pixel size of {worst:.5g} µm, outside the plausible "
                f"{PLAUSIBLE_MPP[0]:g} to {PLAUSIBLE_MPP[1]:g}; give the true one with --mpp"
            )
        width_mm, height_mm = np.multiply(self.size, spacing) / 1000
        if max(self.size) > MAX_SIDE_PX or max(width_mm, height_mm) > MAX_SIDE_MM:
            raise SlideError(
                f"{self.path} is {self.size.width}×{self.size.height} px ({width_mm:.0f}×"
                f"{height_mm:.0f} mm), over the limit of {MAX_SIDE_PX:,} px or {MAX_SIDE_MM} mm "
                "a side; check --mpp, or crop it"
            )
        return spacing

    def get_best_level(self, downsample: float) -> int:
        """Return the coarsest level whose resolution suffices for `downsample`."""
        levels = range(len(self.reader.level_sizes))
        limit = downsample * (1 + LEVEL_TOLERANCE)
        fine_enough = [level for level in levels if 1 / self._get_level_scale(level).max() <= limit]
        return max(fine_enough, default=0)

    def read_boxes(
        self, boxes: BoxesPx, side_px: int, resampling: str = "bicubic", level: int | None = None
    ) -> tuple[Pixels, Mask]:
        """Resample equally sized boxes to squares; return them and a mask of the readable ones.

        Pixels that are outside the slide or unreadable are white.
        """
        squares = np.empty((len(boxes), side_px, side_px, 3), np.uint8)
        readable = np.ones(len(boxes), bool)
        if not len(boxes):
            return squares, readable
        if level is None:
            level = self.get_best_level(boxes[0, 2:].min() / side_px)
        starts = boxes[:, :2] * self._get_level_scale(level)
        ends = (boxes[:, :2] + boxes[:, 2:]) * self._get_level_scale(level)
        lows, highs = np.floor(starts).astype(int), np.ceil(ends).astype(int)
        exact_boxes = np.hstack([starts - lows, ends - lows])
        is_copy = (exact_boxes == (0, 0, side_px, side_px)).all()
        resample = resample_crops if is_copy else self.resampler

        # Read many boxes at once, and halve a group that is too large, too sparse or damaged.
        groups = [np.arange(len(boxes))]
        while groups:
            group = groups.pop()
            low, extent = (
                lows[group].min(axis=0),
                highs[group].max(axis=0) - lows[group].min(axis=0),
            )
            requested_px = (highs[group] - lows[group]).prod(axis=1).sum()
            region = None
            if len(group) == 1 or extent.prod() <= min(
                _MAX_READ_PIXELS, _MAX_READ_OVERHEAD * requested_px
            ):
                try:
                    region = self._read_padded(
                        level, PointPx(*low.tolist()), SizePx(*extent.tolist())
                    )
                except RegionDecodeError:
                    readable[group] = len(group) > 1
            if region is not None:
                crops = np.hstack([lows[group] - low, highs[group] - low])
                resample(region, crops, exact_boxes[group], resampling, [squares[i] for i in group])
            elif len(group) > 1:
                coordinates = lows[group, extent.argmax()]
                first_half = coordinates <= (coordinates.min() + coordinates.max()) / 2
                groups += (
                    np.array_split(group, 2)
                    if first_half.all()
                    else [group[~first_half], group[first_half]]
                )
        squares[~readable] = 255
        return squares, readable

    def _get_level_scale(self, level: int) -> np.ndarray:
        """Return level pixels per level-0 pixel, as (x, y)."""
        return 1 / np.array(self.reader.level_downsamples[level])

    def _read_padded(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        start = np.maximum(origin, 0)
        inside = np.minimum(np.add(origin, size), self.reader.level_sizes[level]) - start
        if (inside <= 0).any():
            return np.full((size.height, size.width, 3), 255, np.uint8)
        window = PointPx(*start.tolist()), SizePx(*inside.tolist())
        pixels = retry_on_io_error(self.path, lambda: self._decode(level, *window), self._reopen)
        if tuple(inside) == size:
            return pixels
        (left, top), (right, bottom) = start - origin, np.add(origin, size) - start - inside
        return np.pad(pixels, [(top, bottom), (left, right), (0, 0)], constant_values=255)

    def _decode(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        try:
            return self.reader.read(level, origin, size)
        except (MemoryError, StorageError):
            raise
        except Exception as error:  # every codec has its own errors
            if find_io_error(error):
                raise
            raise RegionDecodeError(
                f"{self.path} cannot be decoded near {origin}: {error}"
            ) from error

    def _reopen(self) -> None:
        """Replace a stale reader. The old one is closed only after the new one has opened."""
        try:
            new_reader = open_reader_once(self.path)
        except Exception as error:  # it opened before, so treat any error as an I/O error
            raise find_io_error(error) or OSError(errno.EIO, str(error)) from None
        if new_reader.level_sizes != self.reader.level_sizes:
            new_reader.close()
            raise StorageError(f"{self.path} changed while it was being read; run it again")
        with suppress(OSError):
            self.reader.close()
        self.reader = new_reader

    def close(self) -> None:
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _PixelReader(Reader):
    name = "memory"

    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self._pixels = pixels
        self.level_sizes, self.level_downsamples = (
            [SizePx(*pixels.shape[1::-1])],
            [Downsample(1, 1)],
        )

    def read(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        return self._pixels[origin.y : origin.y + size.height, origin.x : origin.x + size.width]


class InMemorySlide(Slide):
    """A slide backed by an array. It has no `spacing`, since its pixel size may be unknown."""

    def __init__(self, path: Path, pixels: Pixels) -> None:
        self.path, self.reader = path, _PixelReader(pixels)
        self.size = self.reader.level_sizes[0]
        self.resampler = resample_crops


@dataclass(frozen=True)
class Thumbnail:
    pixels: Pixels
    unreadable: Mask
    step: SizePx  # level-0 pixels per thumbnail pixel
    spacing: SpacingUm


def read_thumbnail(slide: Slide, spacing_um: float) -> Thumbnail:
    """Read the slide at about `spacing_um`, or coarser if that exceeds the pixel limit."""
    area_um2 = np.multiply(slide.size, slide.spacing).prod()
    spacing_um = max(spacing_um, math.sqrt(area_um2 / _MAX_PIXELS))
    step = np.maximum(1, np.round(spacing_um / np.array(slide.spacing))).astype(int)
    width, height = -(-np.array(slide.size) // step)
    level = slide.get_best_level(step.min())
    source_px_per_px = step.max() / slide.reader.level_downsamples[level].x
    chunk_px = _RETRY_DIVISIONS * max(
        1, round(_CHUNK_SOURCE_PX / source_px_per_px / _RETRY_DIVISIONS)
    )

    pixels = np.full((height + chunk_px, width + chunk_px, 3), 255, np.uint8)
    unreadable = np.zeros(pixels.shape[:2], bool)

    def read_chunks(corners: np.ndarray, side_px: int, level: int) -> np.ndarray:
        boxes = np.hstack([corners * step, np.broadcast_to(side_px * step, corners.shape)])
        chunks, readable = slide.read_boxes(boxes, side_px, "box", level)
        for (x, y), chunk, is_readable in zip(corners, chunks, readable, strict=True):
            pixels[y : y + side_px, x : x + side_px] = chunk
            unreadable[y : y + side_px, x : x + side_px] = not is_readable
        return corners[~readable]

    # Row by row, so that a striped file's strips are each decoded once.
    rows = np.split(_make_grid_points(width, height, chunk_px), math.ceil(height / chunk_px))
    corrupt = np.concatenate([read_chunks(corners, chunk_px, level) for corners in rows])
    if len(corrupt) > _MAX_CORRUPT_CHUNKS:
        raise SlideError(f"{slide.path} is damaged in {len(corrupt)} places; copy or scan it again")
    # Subdivide the corrupt chunks, and retry them at finer levels.
    small_px = chunk_px // _RETRY_DIVISIONS
    corrupt = (corrupt[:, None] + _make_grid_points(chunk_px, chunk_px, small_px)).reshape(-1, 2)
    for finer in range(level, -1, -1):
        corrupt = read_chunks(corrupt, small_px, finer)
    if unreadable[:height, :width].all():
        raise SlideError(f"{slide.path} has no pixels that can be decoded; copy or export it again")
    return Thumbnail(
        np.ascontiguousarray(pixels[:height, :width]),
        unreadable[:height, :width],
        SizePx(*step.tolist()),
        SpacingUm(*(step * slide.spacing).tolist()),
    )


def _make_grid_points(width: int, height: int, pitch: int) -> np.ndarray:
    return np.array([(x, y) for y in range(0, height, pitch) for x in range(0, width, pitch)])
