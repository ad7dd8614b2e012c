"""Reference embeddings of training tiles. A tile far from all of them is out of distribution."""

from collections.abc import Callable

import numpy as np
import safetensors.numpy

from models.bundle.loader import REFERENCES_FILE, Bundle
from models.bundle.probabilities import Floats
from models.threads import limit_blas_threads

MAX_REFERENCES = 1024
_CHUNK_SIZE = 4096


def compute_standardization(embeddings: Floats) -> tuple[Floats, Floats]:
    """Return the center and scale of each feature."""
    std = embeddings.std(axis=0)
    # The floor keeps a feature with near-zero variance from dominating the distance.
    return embeddings.mean(axis=0), std + 0.1 * std.mean() + np.finfo(np.float16).tiny


class ReferenceEmbeddings:
    def __init__(self, embeddings: Floats) -> None:
        self._stored = embeddings.astype(np.float16)
        embeddings = self._stored.astype(np.float32)
        self._center, self._scale = compute_standardization(embeddings)
        self._points = self._standardize_features(embeddings)
        self._squared_norms = np.square(self._points).sum(axis=1)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"embeddings": self._stored})

    def compute_scale_ratio(self, other: "ReferenceEmbeddings") -> float:
        """Return the RMS ratio of distances on this scale to distances on that of `other`."""
        return float(np.sqrt(np.square(other._scale / self._scale).mean()))

    def _standardize_features(self, embeddings: Floats) -> Floats:
        return (embeddings.astype(np.float32) - self._center) / self._scale

    @limit_blas_threads()
    def compute_distances(self, embeddings: Floats) -> Floats:
        """Return each distance to the nearest reference, in standard deviations per feature."""
        nearest = []
        for start in range(0, len(embeddings), _CHUNK_SIZE):
            points = self._standardize_features(embeddings[start : start + _CHUNK_SIZE])
            squared = (self._squared_norms - 2 * points @ self._points.T).min(axis=1)
            nearest.append(squared + np.square(points).sum(axis=1))
        return np.sqrt(np.concatenate(nearest).clip(0) / len(self._center))


def load_reference_embeddings(bundle: Bundle) -> Floats | None:
    if bundle.card.familiarity is None:
        return None
    return safetensors.numpy.load_file(bundle.directory / REFERENCES_FILE)["embeddings"]


def create_ood_scorer(bundle: Bundle) -> Callable[[Floats], Floats]:
    """Return a function from embeddings to OOD scores: above 1 is OOD, NaN without references."""
    ood_config, stored = bundle.card.familiarity, load_reference_embeddings(bundle)
    if ood_config is None or stored is None:
        return lambda embeddings: np.full(len(embeddings), np.nan)
    references = ReferenceEmbeddings(stored)
    return lambda embeddings: references.compute_distances(embeddings) / ood_config.max_distance
