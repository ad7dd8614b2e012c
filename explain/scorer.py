"""Compute every model's logits, heatmaps and embeddings for tiles, and select the precision."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from explain.gpu.runtime import GpuRuntime
from explain.precision.rescoring import RuntimePair, TileScores, score_with_rescoring
from explain.precision.selection import select_variant
from explain.runtime.base import Tiles
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.shared import create_shared_runtimes
from explain.runtime.tensors import Canvas
from explain.runtime.winograd_cache import ensure_winograd_graph
from explain.runtime_factory import open_runtime
from models.bundle.card import Precision
from models.bundle.linear_head import split_weights
from models.bundle.loader import Bundle
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import create_ood_scorer
from models.bundle.stain_colors import (
    compute_color_descriptors,
    compute_color_ood_scores,
    crop_context,
)
from models.errors import ModelError

# In the log-odds. An estimate, not yet measured on a GPU; rescoring widens it as needed.
_HALF_PRECISION_MARGIN = 0.05
_INPUT_FIELDS = {"tile_px", "context_px", "spacing_um_px", "resampling"}


def choose_precision(bundles: Sequence[Bundle], device: str, may_reduce: bool) -> Precision:
    """Return the lowest first-pass precision of any model. On a CPU, this compiles the graphs."""
    if device != "cpu":
        return "fp16" if may_reduce else "fp32"
    for bundle, graph in zip(bundles, ensure_graphs(bundles), strict=True):
        if graph:
            ensure_winograd_graph(bundle, graph)
    choices = [select_variant(bundle) for bundle in bundles if may_reduce]
    variants = [choice.variant for choice in choices if choice]
    return min(variants, key=lambda variant: variant.cost).precision if variants else "fp32"


class Scorer:
    def __init__(
        self, bundles: Sequence[Bundle], device: str, precision: Precision, threads: int
    ) -> None:
        local_precision = choose_precision(bundles, device, may_reduce=precision != "fp32")
        if (local_precision == "fp16") != (precision == "fp16"):
            raise ModelError("some workers have a GPU and some have none; add --precision fp32")
        self.models = _open_runtime_pairs(bundles, device, threads, precision)
        self._ood_scorers = [create_ood_scorer(bundle) for bundle in bundles]

    @functools.cached_property
    def embedding_sizes(self) -> list[int]:
        return [model.exact.embedding_size for model in self.models]

    def __call__(self, tiles: Tiles, threshold: float) -> TileScores:
        """Score tiles. The labels at `threshold` match float32 at any precision."""
        scores = score_with_rescoring(self.models, tiles, threshold)
        for model, model_scores in zip(self.models, scores.by_model, strict=True):
            if not model_scores.is_finite():
                raise ModelError(
                    f"{model.exact.card.name} gave scores that are not numbers; it may be damaged"
                )
        return scores._replace(ood_scores=self._compute_ood_scores(tiles, scores))

    def _compute_ood_scores(self, tiles: Tiles, scores: TileScores) -> Floats:
        """Return the greater of the embedding and color OOD scores, with shape (tile, model)."""
        pairs = zip(self._ood_scorers, scores.by_model, strict=True)
        ood_scores = np.column_stack(
            [score(model_scores.embeddings) for score, model_scores in pairs]
        )
        palettes = [model.exact.card.palette for model in self.models]
        if not any(palettes):
            return ood_scores
        colors = compute_color_descriptors(
            tiles.iter_windows()
            if isinstance(tiles, Canvas)
            else crop_context(self.models[0].exact.card, tiles)
        )
        return np.fmax(
            ood_scores, np.column_stack([compute_color_ood_scores(p, colors) for p in palettes])
        )


def _open_runtime_pairs(
    bundles: Sequence[Bundle], device: str, threads: int, precision: Precision
) -> list[RuntimePair]:
    """Open each model's runtimes. Those with the same graph, input and variant share a pass."""
    if device != "cpu":
        return [open_runtime_pair(bundle, device, threads, precision) for bundle in bundles]
    choices = [None if precision == "fp32" else select_variant(bundle) for bundle in bundles]
    groups: dict[object, list[int]] = defaultdict(list)
    for index, (graph, choice) in enumerate(zip(ensure_graphs(bundles), choices, strict=True)):
        inputs = bundles[index].card.model_dump_json(include=_INPUT_FIELDS)
        groups[graph or index, inputs, choice and choice.variant].append(index)
    pairs: dict[int, RuntimePair] = {}
    for indices in groups.values():
        pair = pairs[indices[0]] = open_runtime_pair(
            bundles[indices[0]], device, threads, precision
        )
        if len(indices) > 1:
            cards = [bundles[index].card for index in indices]
            heads = [head for index in indices if (head := split_weights(bundles[index]).head)]
            exact = create_shared_runtimes(pair.exact, cards, heads)
            reduced = pair.reduced and create_shared_runtimes(pair.reduced, cards, heads)
            for position, index in enumerate(indices):
                margin = choice.margin if (choice := choices[index]) else 0
                pairs[index] = RuntimePair(
                    exact[position], reduced[position] if reduced else None, margin
                )
    return [pairs[index] for index in range(len(bundles))]


def open_runtime_pair(
    bundle: Bundle, device: str, threads: int, precision: Precision
) -> RuntimePair:
    """On a CPU, any `precision` other than fp32 selects the model's fastest variant."""
    exact = open_runtime(bundle, device, threads)
    if precision == "fp16":
        half = GpuRuntime(bundle, device, half_precision=True)
        return RuntimePair(exact, half, _HALF_PRECISION_MARGIN)
    if precision != "fp32" and (choice := select_variant(bundle)):
        return RuntimePair(exact, choice.variant.open(bundle, threads), choice.margin)
    return RuntimePair(exact)
