"""The pyramid levels of an image, with downsample factors verified against the pixel data.

Dimensions alone do not determine the factor, since levels may be padded to full tiles, and declared
factors may be wrong. In ambiguous cases, a few windows are compared with the next finer level. A
level whose factor cannot be determined is skipped, which only makes reading slower.
"""

import bisect
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from wsi.geometry import PointPx, SizePx
from wsi.readers.base import Downsample
from wsi.readers.planes import DECODE_ERRORS, Plane

MIN_SIMILARITY = 0.5
_POINT_COUNT = 5
_PATCH_SIDE_PX = 128
_LATTICE_SIDE = 8
_MIN_CONTRAST = 0.015  # a patch's standard deviation over its mean; background has less
_COMPARED_SIDE_PX = 48
_MAX_FINE_SIDE_PX = 1024

_COMMON_STEPS = (2, 3, 4, 8, 16)
_MIN_STEP = 1.1
_MAX_PADDING_PX = 1024


def find_textured_points(plane: Plane) -> list[np.ndarray]:
    """Find a few (x, y) points whose neighborhoods have enough contrast to compare."""
    side = np.minimum(_PATCH_SIDE_PX, plane.size)
    points = []
    for center in _iter_candidate_points(plane):
        with suppress(*DECODE_ERRORS):
            patch = _read_patch(plane, np.clip(center - side / 2, 0, plane.size - side), side, 16)
            if patch.std() > _MIN_CONTRAST * patch.mean():
                points.append(center)
        if len(points) == _POINT_COUNT:
            break
    return points


def _iter_candidate_points(plane: Plane) -> Iterator[np.ndarray]:
    if plane.is_tiled and plane.tile_bytes is not None and plane.tile_bytes.size > _LATTICE_SIDE**2:
        # Tissue compresses worst, so this finds even a small biopsy.
        for index in np.argsort(plane.tile_bytes, axis=None)[-2 * _POINT_COUNT :].tolist():
            origin, size = plane.get_tile_window(index)
            yield np.add(origin, np.divide(size, 2))
    # Start at the far corner, where a wrong scale shows most; the stride scatters the points.
    for step in range(_LATTICE_SIDE**2):
        cell = divmod(step * 27 % _LATTICE_SIDE**2, _LATTICE_SIDE)
        yield np.multiply(plane.size, 1 - np.add(cell, 0.5) / _LATTICE_SIDE)


def compute_image_similarity(
    fine: Plane, coarse: Plane, ratio: np.ndarray, points: list[np.ndarray]
) -> float:
    """Return the similarity (0 to 1) at `points`. `ratio` is fine pixels per coarse pixel."""
    common_size = np.minimum(coarse.size, fine.size / ratio)
    side = np.minimum(common_size, np.clip(_MAX_FINE_SIDE_PX / ratio.max(), 8, _COMPARED_SIDE_PX))
    # Downsampling both by 2 hides the effect of the filter that produced the coarse plane.
    patch_px = max(2, int(side.min()) // 2)
    scores = []
    for point in points:
        start = np.clip(point / ratio - side / 2, 0, common_size - side)
        with suppress(*DECODE_ERRORS):
            expected = _read_patch(fine, start * ratio, side * ratio, patch_px)
            actual = _read_patch(coarse, start, side, patch_px)
            variance = expected.var() + actual.var() + 1e-6
            scores.append(max(0, 1 - np.square(expected - actual).mean() / variance))
    return float(np.mean(scores)) if scores else 0


def is_same_image(first: Plane, second: Plane) -> bool:
    """Compare planes of equal size, such as two focal planes. Blank planes never match."""
    return (
        compute_image_similarity(first, second, np.ones(2), find_textured_points(first))
        > MIN_SIMILARITY
    )


def _read_patch(plane: Plane, start: np.ndarray, side: np.ndarray, patch_px: int) -> np.ndarray:
    """Read a window's green channel (the most contrast in H&E), downsampled to a square."""
    low = np.floor(start).astype(int)
    extent = np.minimum(np.ceil(start + side), plane.size).astype(int) - low
    samples = plane.read(PointPx(*low.tolist()), SizePx(*extent.tolist()))
    green = Image.fromarray(samples[..., min(1, plane.channels - 1)].astype(np.float32))
    box = (*(start - low), *np.minimum(start + side - low, extent))
    return np.asarray(green.resize((patch_px, patch_px), Image.Resampling.BOX, box=box))


def find_integer_factor(base: SizePx, size: SizePx) -> int | None:
    """Return the integer factor that gives `size` from `base` after rounding, if any."""
    factor = round(math.sqrt(math.prod(base) / math.prod(size))) or 1
    return factor if (np.abs(np.divide(base, factor) - size) < 1).all() else None


def infer_downsample(base: SizePx, size: SizePx) -> Downsample:
    """Infer the downsample factor of an unpadded level from its size."""
    factor = find_integer_factor(base, size)
    return Downsample(factor, factor) if factor else Downsample(*np.divide(base, size).tolist())


@dataclass
class Level:
    plane: Plane
    downsample: Downsample
    size: SizePx  # without padding

    @cached_property
    def textured_points(self) -> list[np.ndarray]:
        return find_textured_points(self.plane)


class Pyramid:
    def __init__(self, base: Plane) -> None:
        self.base = base
        self.levels = [Level(base, Downsample(1, 1), base.size)]
        self.notes: list[str] = []

    def add_declared(self, plane: Plane, declared: Downsample | None = None) -> None:
        """Add a plane that the file declares as a level. Finer levels must be added first."""
        if (finer := self._find_finer_level(plane)) is None:
            return
        candidates = self._list_candidates(plane, finer, declared, _MAX_PADDING_PX)
        is_unambiguous = len(candidates) == 1 and find_integer_factor(self.base.size, plane.size)
        if is_unambiguous or (len(candidates) == 1 and not finer.textured_points):
            self.insert(plane, candidates[0])
        elif not finer.textured_points:
            if declared in candidates:
                self.insert(plane, declared)
        elif downsample := _select_best_downsample(finer, plane, candidates):
            self.insert(plane, downsample)
        else:
            self.skip_level(plane.size, "does not show the same picture as the finer ones")

    def find_copy_downsample(self, plane: Plane) -> Downsample | None:
        """Return the factor of an undeclared plane if it is a downsampled copy of this image."""
        if (finer := self._find_finer_level(plane)) is None:
            return None
        candidates = self._list_candidates(
            plane, finer, None, max(plane.tile) if plane.is_tiled else 1
        )
        if not candidates:
            return None
        if finer.textured_points:
            return _select_best_downsample(finer, plane, candidates)
        is_blank_too = find_integer_factor(self.base.size, plane.size) and not find_textured_points(
            plane
        )
        return candidates[0] if is_blank_too else None

    def add_if_copy(self, plane: Plane) -> bool:
        if downsample := self.find_copy_downsample(plane):
            self.insert(plane, downsample)
        return downsample is not None

    def insert(self, plane: Plane, downsample: Downsample) -> None:
        steps = (downsample.x / level.downsample.x for level in self.levels)
        if any(1 / _MIN_STEP < step < _MIN_STEP for step in steps):
            return
        if (plane.channels, plane.dtype) != (self.base.channels, self.base.dtype):
            self.skip_level(plane.size, "has another kind of pixels than the finest")
        elif _has_gaps_over(self.base, plane, downsample):
            self.skip_level(plane.size, "lacks tiles that the finest has")
        else:
            covered = np.ceil(np.divide(self.base.size, downsample).round(6)).astype(int)
            level = Level(plane, downsample, SizePx(*np.minimum(plane.size, covered).tolist()))
            bisect.insort(self.levels, level, key=lambda entry: entry.downsample.x)

    def skip_level(self, size: SizePx, reason: str) -> None:
        self.notes.append(f"The level of {size.width}×{size.height} px {reason}, and is not used.")

    def _find_finer_level(self, plane: Plane) -> Level | None:
        larger = [lv for lv in self.levels if math.prod(lv.plane.size) > math.prod(plane.size)]
        return larger[-1] if larger else None

    def _list_candidates(
        self, plane: Plane, finer: Level, declared: Downsample | None, max_padding_px: int
    ) -> list[Downsample]:
        """List the downsample factors that are consistent with the plane's size."""
        base, size = np.array(self.base.size), np.array(plane.size)
        ratios = base / size
        factors = {round(finer.downsample.x * step) for step in _COMMON_STEPS}
        factors |= {round(ratios.max()), math.ceil(ratios.max())}
        if exact := find_integer_factor(self.base.size, plane.size):
            # The size is ambiguous only if it is a tile multiple: 768 / 4, padded to 256, is 768 /
            # 3.
            slack = np.array(plane.tile) if not (size % plane.tile).any() else np.zeros(2)
            integer_factors = [
                exact,
                *(f for f in factors if f > exact and (size - base / f < slack).all()),
            ]
        else:
            integer_factors = [
                f for f in factors if (np.abs(size - base / f) < max_padding_px).all()
            ]
        candidates = [Downsample(factor, factor) for factor in sorted(integer_factors)]
        if not exact and np.abs(base / ratios[::-1] - size).min() < 2:  # the shape is kept
            candidates.append(Downsample(*ratios.tolist()))
        if declared and all(
            np.abs(base / declared - base / candidate).max() > 1 for candidate in candidates
        ):
            candidates.append(declared)
        return [
            candidate for candidate in candidates if candidate.x > finer.downsample.x * _MIN_STEP
        ]


def _select_best_downsample(
    finer: Level, plane: Plane, candidates: list[Downsample]
) -> Downsample | None:
    scores = [
        compute_image_similarity(
            finer.plane, plane, np.divide(candidate, finer.downsample), finer.textured_points
        )
        for candidate in candidates
    ]
    return candidates[np.argmax(scores)] if max(scores, default=0) > MIN_SIMILARITY else None


def _has_gaps_over(base: Plane, plane: Plane, downsample: Downsample) -> bool:
    """Return whether `plane` lacks tiles that `base` has, which tissue detection would miss."""
    if base.tile_bytes is None or plane.tile_bytes is None or plane.tile_bytes.all():
        return False
    centers = (np.argwhere(base.tile_bytes)[:, ::-1] + 0.5) * base.tile / downsample
    columns, rows = (centers[(centers < plane.size).all(axis=1)] // plane.tile).astype(int).T
    return not plane.tile_bytes[rows, columns].all()
