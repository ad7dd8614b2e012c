"""Separate a bundle's weights into its linear head and its encoder, without building a network."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from models.bundle.loader import Bundle
from models.bundle.probabilities import Floats


class LinearHead(NamedTuple):
    weights: Floats  # logit, feature
    bias: Floats

    def compute_logits(self, embeddings: Floats) -> Floats:
        return embeddings @ self.weights.T + self.bias

    @classmethod
    def concatenate(cls, heads: Sequence["LinearHead"]) -> "LinearHead":
        """Return one head that has the logits of all `heads`, in order."""
        return cls(*map(np.concatenate, zip(*heads, strict=True)))


class SplitWeights(NamedTuple):
    head: LinearHead | None  # None if no layer, or more than one, can be the head
    encoder_sha256: str  # of every other tensor in the weights file


def split_weights(bundle: Bundle) -> SplitWeights:
    """Find the outermost layer with one output per logit. Exporting verifies it as the head."""
    card = bundle.card
    return _split_weights_file(bundle.weights_path, card.weights_sha256, card.logit_count)


@functools.lru_cache(maxsize=64)
def _split_weights_file(path: Path, sha256: str, logit_count: int) -> SplitWeights:
    try:
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
            if (layer := _find_head_layer(shapes, logit_count)) is None:
                return SplitWeights(None, sha256)
            weights_name, bias_name = f"{layer}.weight", f"{layer}.bias"
            weights = file.get_tensor(weights_name).reshape(logit_count, -1).astype(np.float32)
            bias = file.get_tensor(bias_name) if bias_name in shapes else np.zeros(logit_count)
            digest = hashlib.sha256(f"{layer} {weights.shape[1]}".encode())
            for name, shape in shapes.items():
                if name not in (weights_name, bias_name):
                    tensor = file.get_tensor(name)
                    digest.update(f"{name} {tensor.dtype} {shape}".encode() + tensor.tobytes())
    except (SafetensorError, TypeError):  # torch reads bfloat16, and reports a damaged file
        return SplitWeights(None, sha256)
    return SplitWeights(LinearHead(weights, bias.astype(np.float32)), digest.hexdigest())


def _find_head_layer(shapes: dict[str, list[int]], logit_count: int) -> str | None:
    layers = [
        name.removesuffix(".weight")
        for name, shape in shapes.items()
        if name.endswith(".weight")
        and len(shape) > 1
        and shape[0] == logit_count
        and shape[2:] in ([], [1, 1])
    ]
    min_depth = min((layer.count(".") for layer in layers), default=0)
    outermost = [layer for layer in layers if layer.count(".") == min_depth]
    return outermost[0] if len(outermost) == 1 else None
