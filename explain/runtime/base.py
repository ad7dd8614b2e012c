"""The base class of explainer runtimes."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from explain.runtime.dense import DenseWindows
from explain.runtime.tensors import ALL, Canvas, Scores
from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels, pad_symmetric, resize_image

Tiles = Canvas | Pixels
"""Tiles on one canvas, or each in a window of its own: uint8 (tile, y, x, RGB)."""

# The maximum input of one dense pass. A ResNet's float32 feature maps then stay near 200 MB.
_DENSE_PIXELS = 1344**2
_BATCHES_PER_CALL = 8


class Runtime(ABC):
    def __init__(self, card: ModelCard, batch_pixels: int) -> None:
        self.card = card
        self._batch_size = max(1, batch_pixels // card.input_px**2)
        self._dense_pixels = max(_DENSE_PIXELS, batch_pixels)

    def __call__(self, windows: Iterable[Pixels]) -> Scores:
        """Score and explain one or more uint8 windows (y, x, RGB). Maps cover the full window.

        For a dense network, the halo around each window is filled by reflection.
        """
        return self.run_windows(windows).add_grad_cam(self.card)

    def run_windows(self, windows: Iterable[Pixels]) -> Scores:
        """Score windows as `__call__` does, but without Grad-CAM, so for any number of logits."""
        inputs = map(self._resize_to_input, windows)
        if self.card.dense:
            halo_px = self.card.halo_px
            single = DenseWindows(self.card, np.full((1, 2), halo_px), self._dense_pixels)
            score_images = functools.partial(self._map, self._score_cells)
            return Scores.concatenate(
                single.score(pad_symmetric(w, halo_px), score_images) for w in inputs
            )
        batches = map(np.stack, _iter_groups(inputs, self._batch_size))
        return Scores.concatenate(map(self.run_graph, _iter_groups(batches, _BATCHES_PER_CALL)))

    def score_tiles(self, tiles: Tiles, selected: slice | np.ndarray = ALL) -> Scores:
        """Score the windows of the `selected` tiles, and crop the maps to the tiles."""
        return self.run_tiles(tiles, selected).add_grad_cam(self.card).crop_to_tile(self.card)

    def run_tiles(self, tiles: Tiles, selected: slice | np.ndarray) -> Scores:
        """Return what `run_windows` does, for the windows of the `selected` tiles."""
        card = self.card
        if not isinstance(tiles, Canvas):
            return self.run_windows(tiles[selected])
        canvas = tiles.resample_for(card)
        if not card.dense:
            return self.run_windows(canvas.iter_windows(selected, card.context_input_px))
        score_cells = self._score_single_tile_cells if len(tiles) == 1 else self._score_cells
        score_images = functools.partial(self._map, score_cells)
        return self._plan_windows(tiles, selected).score(canvas.pixels, score_images)

    @property
    def embedding_size(self) -> int:
        side_px = 2 * self.card.cell_px if self.card.dense else self.card.input_px
        return self.run_graph([np.zeros((1, side_px, side_px, 3), np.uint8)]).embeddings.shape[-1]

    def compute_dense_cost(self, canvas: Canvas, selected: slice | np.ndarray = ALL) -> int:
        """Count the cells that a dense model computes for the `selected` tiles."""
        return self._plan_windows(canvas, selected).cost

    def _plan_windows(self, canvas: Canvas, selected: slice | np.ndarray) -> DenseWindows:
        card = self.card
        with_halo = canvas.resample_for(card).get_origins(
            selected, card.context_input_px + card.halo_px
        )
        return DenseWindows(card, with_halo + card.halo_px, self._dense_pixels)

    def _score_cells(self, image: Pixels) -> Scores:
        return self.run_graph([np.ascontiguousarray(image[None])]).select(0)

    def _score_single_tile_cells(self, image: Pixels) -> Scores:
        """Score a possibly mirrored single-tile image, for which a subclass may be faster."""
        return self._score_cells(image)

    def _map(self, function: Callable[[Any], Any], items: list[Any]) -> Iterable[Any]:
        """Map in order. A runtime whose calls are single-threaded runs several concurrently."""
        return map(function, items)

    def _resize_to_input(self, window: Pixels) -> Pixels:
        size = (self.card.input_px,) * 2
        return (
            window
            if window.shape[:2] == size
            else resize_image(self.card, Image.fromarray(window), size)
        )

    @abstractmethod
    def run_graph(self, batches: list[Pixels]) -> Scores:
        """Return the explainer's raw outputs for batches at the network's input size."""


def _iter_groups(pixels: Iterable[Pixels], size: int) -> Iterable[list[Pixels]]:
    remaining = iter(pixels)
    while group := list(itertools.islice(remaining, size)):
        yield group
