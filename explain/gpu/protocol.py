"""The messages between a reader and a GPU server. A reply is a `Failure`, or None with arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class ScoreRequest(NamedTuple):
    """Sent with images (image, y, x, RGB). The reply's arrays are the fields of `Scores`."""

    identity: str
    pickled_bundle: bytes  # unpickled only if the model is not loaded yet
    half_precision: bool


class ResampleRequest(NamedTuple):
    """Sent with a region (y, x, RGB). The reply's array holds a square for each crop."""

    crops: NDArray[np.int64]  # left, top, right and bottom in the region
    boxes: NDArray[np.float64]  # the part of each crop that its square covers
    side_px: int
    resampling: str


class Failure(NamedTuple):
    cause: str
    is_fatal: bool  # the server exits, and a new one may succeed
