"""The base class of runtimes whose compiled graph is the encoder alone, and whose head is data."""

from collections.abc import Sequence

import numpy as np

from explain.runtime.base import Runtime
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead
from models.bundle.probabilities import Floats

# A convolutional encoder has the first output only, since its embedding is the mean of its cells.
GRAPH_OUTPUTS = ("features", "embeddings", "maps")


class CompiledRuntime(Runtime):
    """Without a `head`, the logits are the embeddings and the class maps are the cell features."""

    def __init__(self, card: ModelCard, head: LinearHead | None, batch_pixels: int) -> None:
        super().__init__(card, batch_pixels)
        self.head = head

    @property
    def embedding_size(self) -> int:
        """Read from the head, so that planning a slide waits for no compiler."""
        return self.head.weights.shape[1] if self.head else super().embedding_size

    def _to_scores(self, outputs: Sequence[Floats]) -> Scores:
        features = outputs[0]
        if len(outputs) == len(GRAPH_OUTPUTS):
            _, embeddings, maps = outputs
        elif self.card.dense:
            embeddings, maps = features, features[..., :0]
        else:
            embeddings, maps = features.mean(axis=(1, 2)), features[:, :0, :0, 0]
        scores = Scores(embeddings, maps, embeddings, features)
        return apply_head(self.head, scores) if self.head else scores


def apply_head(head: LinearHead, headless: Scores) -> Scores:
    """Compute the logits and class maps from the scores of a runtime without a head."""
    features, embeddings = headless.class_maps, headless.embeddings
    class_maps = _apply_weights(features, head.weights[:, -features.shape[-1] :])
    products = class_maps if embeddings is features else _apply_weights(embeddings, head.weights)
    return Scores(products + head.bias, headless.maps, embeddings, class_maps)


def _apply_weights(features: Floats, weights: Floats) -> Floats:
    """Multiply without BLAS, whose rounding depends on the batch size and thread count."""
    return np.einsum("...f,lf->...l", features, weights)
