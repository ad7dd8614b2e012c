"""Run an explainer in a GPU server. The calling process does not import torch."""

import itertools
import math
import pickle
from collections.abc import Iterable

import numpy as np

from explain.gpu.client import get_client
from explain.gpu.protocol import ScoreRequest
from explain.runtime.base import Runtime
from explain.runtime.tensors import Scores
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels

_REQUEST_PIXELS = 256 * 256**2  # each connection holds this much shared memory
_DENSE_PIXELS = 1536**2
# cuDNN plans each shape anew, so a dense network's images are padded to multiples of this.
_SIZE_STEP_PX = 256


class GpuRuntime(Runtime):
    def __init__(self, bundle: Bundle, device: str, half_precision: bool = False) -> None:
        super().__init__(bundle.card, _DENSE_PIXELS)
        self._client = get_client(device)
        self._request = ScoreRequest(bundle.identity, pickle.dumps(bundle), half_precision)

    def run_windows(self, windows: Iterable[Pixels]) -> Scores:
        if self.card.dense:
            return super().run_windows(windows)
        # The server packs the batches, so windows are only split into requests here.
        request_size = 1 + _REQUEST_PIXELS // self.card.input_px**2
        groups = itertools.batched(map(self._resize_to_input, windows), request_size)
        return Scores.concatenate(self._client.score_images(self._request, [*g]) for g in groups)

    def run_graph(self, batches: list[Pixels]) -> Scores:
        images = [image for batch in batches for image in batch]
        if not self.card.dense:
            return Scores(*self._client.score_images(self._request, images))
        # The padding lies beyond the halo, so it affects no retained cell.
        cell_px, sides_px = self.card.cell_px, images[0].shape[:2]
        step_px = cell_px * math.ceil(_SIZE_STEP_PX / cell_px)
        padding = [*((0, -side_px % step_px) for side_px in sides_px), (0, 0)]
        cells = self._client.score_images(self._request, [np.pad(i, padding) for i in images])
        rows, columns = (side_px // cell_px for side_px in sides_px)
        return Scores(*(output[:, :rows, :columns] for output in cells))
