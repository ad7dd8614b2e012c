"""Run an explainer in torch: on a GPU, in bfloat16 on a CPU, or where it cannot be exported."""

import copy
import threading
from collections.abc import Sequence
from typing import Self

import torch

from explain.methods.explainers import build_explainer, get_method
from explain.runtime.base import Runtime
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels
from models.networks.classifier import Classifier

_BATCH_PIXELS = 8 * 256**2
_HALF_DTYPES = {"cpu": torch.bfloat16, "cuda": torch.float16}


class TorchRuntime(Runtime):
    """Takes ownership of `classifier` and moves it to `device`. Its weights stay float32."""

    def __init__(self, classifier: Classifier, card: ModelCard, device: str = "cpu") -> None:
        self._device, self._autocasts = torch.device(device), False
        super().__init__(card, _BATCH_PIXELS)
        explainer = build_explainer(classifier, card)
        self.method = get_method(explainer)
        self._explainer = explainer.to(  # type: ignore[call-overload]
            self._device, memory_format=torch.channels_last
        )
        # Concurrent launches would contend for the GIL at every layer.
        self._lock = threading.Lock()

    def to_half_precision(self) -> Self:
        """Share the weights with a runtime that autocasts: bfloat16 on a CPU, float16 on a GPU."""
        runtime = copy.copy(self)
        runtime._autocasts = True
        return runtime

    def run_graph(self, batches: list[Pixels]) -> Scores:
        return Scores.concatenate(to_scores(self.launch(batch)) for batch in batches)

    def launch(self, batch: Pixels) -> Sequence[torch.Tensor]:
        """Return the explainer's outputs on the device. A GPU may still be computing them."""
        tiles = torch.from_numpy(batch if batch.flags.writeable else batch.copy())
        tiles, device_type = tiles.to(self._device, non_blocking=True), self._device.type
        autocast = torch.autocast(device_type, _HALF_DTYPES[device_type], enabled=self._autocasts)
        with self._lock, autocast, torch.no_grad():
            return [output.float() for output in self._explainer(tiles)]


def to_scores(outputs: Sequence[torch.Tensor]) -> Scores:
    return Scores(*(output.contiguous().cpu().numpy() for output in outputs))
