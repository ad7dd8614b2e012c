"""Small value types, with their units in their names."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
BoxesPx = NDArray[np.int64]
"""A row per box: x, y, width and height in level-0 pixels."""


class SizePx(NamedTuple):
    width: int
    height: int


class PointPx(NamedTuple):
    x: int
    y: int


class SpacingUm(NamedTuple):
    """The size of one pixel along each axis."""

    x: float
    y: float


class SlideExtent(NamedTuple):
    """A slide's size, and the origins from which other programs measure, in level-0 pixels."""

    size: SizePx
    qupath_origin: PointPx = PointPx(0, 0)
    bounds_origin: PointPx = PointPx(0, 0)  # QuPath 0.8's, which differs on a sparse TIFF


class Scene(NamedTuple):
    """One scan of a multi-scan file, and its position on the slide in level-0 pixels."""

    name: str
    origin: PointPx
    size: SizePx
