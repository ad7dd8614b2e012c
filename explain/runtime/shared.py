"""Run one pass of an encoder for several models that differ only in their heads."""

import threading
from collections.abc import Sequence

import numpy as np

from explain.runtime.base import Runtime, Tiles
from explain.runtime.compiled import CompiledRuntime
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead
from models.bundle.preprocessing import Pixels


class _PendingScores(threading.local):
    """The last pass of this thread, for each model that has not requested it yet."""

    def __init__(self) -> None:
        self.by_first_logit: dict[int, tuple[Tiles, np.ndarray, Scores]] = {}


class SharedRuntime(Runtime):
    """One model's view of a runtime whose head has the logits of several models."""

    def __init__(
        self,
        card: ModelCard,
        runtime: CompiledRuntime,
        first_logit: int,
        first_logits: Sequence[int],
        pending: _PendingScores,
    ) -> None:
        super().__init__(card, batch_pixels=0)
        self._runtime, self._pending = runtime, pending
        self._first_logit, self._first_logits = first_logit, first_logits

    @property
    def embedding_size(self) -> int:
        return self._runtime.embedding_size

    def run_tiles(self, tiles: Tiles, selected: slice | np.ndarray) -> Scores:
        pending, indices = self._pending.by_first_logit, np.arange(len(tiles))[selected]
        last = pending.get(self._first_logit)
        if not (last and last[0] is tiles and np.array_equal(last[1], indices)):
            result = tiles, indices, self._runtime.run_tiles(tiles, selected)
            pending |= dict.fromkeys(self._first_logits, result)
        return self._select_logits(pending.pop(self._first_logit)[2])

    def run_graph(self, batches: list[Pixels]) -> Scores:
        return self._select_logits(self._runtime.run_graph(batches))

    def _select_logits(self, scores: Scores) -> Scores:
        columns = np.s_[..., self._first_logit : self._first_logit + self.card.logit_count]
        return scores._replace(logits=scores.logits[columns], class_maps=scores.class_maps[columns])


def create_shared_runtimes(
    runtime: Runtime, cards: Sequence[ModelCard], heads: Sequence[LinearHead]
) -> list[Runtime]:
    """Return a runtime for each model. They take ownership of the compiled `runtime`."""
    assert isinstance(runtime, CompiledRuntime)
    runtime.head, pending = LinearHead.concatenate(heads), _PendingScores()
    first_logits = np.cumsum([0, *(card.logit_count for card in cards[:-1])]).tolist()
    return [
        SharedRuntime(card, runtime, first_logit, first_logits, pending)
        for card, first_logit in zip(cards, first_logits, strict=True)
    ]
