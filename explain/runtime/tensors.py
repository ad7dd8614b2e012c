"""The input and output of a runtime.

The input is a canvas: one image, and the positions of the tiles in it. The output is the
logits, heatmap, embedding and class maps of each tile.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from explain.methods.attribution import compute_grad_cam
from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels, resize_image
from models.bundle.probabilities import Floats

Origins = NDArray[np.intp]  # tile, (y, x)
ALL = slice(None)

# Two pixels for the bicubic kernel, and one for coordinate rounding.
_RESAMPLING_RADIUS_PX = 3


class Scores(NamedTuple):
    logits: Floats  # tile, logit; uncalibrated
    maps: Floats  # tile, y, x; raw
    embeddings: Floats  # tile, feature
    class_maps: Floats  # tile, y, x, logit; see `explain.methods.attribution`

    @classmethod
    def concatenate(cls, parts: Iterable[Iterable[Floats]]) -> "Scores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, tiles: int | slice | tuple[slice, ...] | np.ndarray) -> "Scores":
        return Scores(*(part[tiles] for part in self))

    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self)

    def add_grad_cam(self, card: ModelCard) -> "Scores":
        """Fill in the heatmaps of a convolutional network. The class maps must cover the window."""
        if self.maps.size or not self.class_maps.size:
            return self
        return self._replace(maps=compute_grad_cam(card, self.logits, self.class_maps))

    def crop_to_tile(self, card: ModelCard) -> "Scores":
        """Crop each window's maps to its tile."""
        class_maps = np.moveaxis(crop_to_tile(card, np.moveaxis(self.class_maps, -1, 0)), 0, -1)
        return self._replace(maps=crop_to_tile(card, self.maps), class_maps=class_maps)


def has_same_outputs(actual: Sequence[Floats], expected: Sequence[Floats]) -> bool:
    """Compare the outputs of two graphs, within float32 rounding error."""
    pairs = zip(actual, expected, strict=True)
    return all(
        np.abs(first - second).max() <= 1e-4 * np.abs(second).max() for first, second in pairs
    )


def crop_to_tile(card: ModelCard, window_maps: Floats) -> Floats:
    """Crop each window's map to its tile."""
    cells = window_maps.shape[-1]
    context = cells * card.context_px // card.window_px
    return window_maps[..., context : cells - context, context : cells - context]


def compute_margin_px(card: ModelCard, tile_px: int) -> int:
    """Return the context that a model needs around a tile, on a canvas with `tile_px` tiles."""
    if not card.uses_context:
        return 0
    zoom = tile_px / card.tile_input_px
    radius_px = 0 if zoom == 1 else _RESAMPLING_RADIUS_PX * max(1, zoom)
    return math.ceil((card.context_input_px + card.halo_px) * zoom + radius_px)


class Canvas:
    """`pixels` spans an integer number of tiles, and `corners` (y, x) are in tile units.

    Resampling therefore gives a slide location the same pixels on every canvas.
    """

    def __init__(self, pixels: Pixels, tile_px: int, corners: NDArray[np.floating]) -> None:
        self.pixels, self.tile_px, self.corners = pixels, tile_px, corners
        self._resampled: dict[tuple[int, str], Canvas] = {}

    def __len__(self) -> int:
        return len(self.corners)

    def resample_for(self, card: ModelCard) -> "Canvas":
        """Resample to the network's scale. A model without context resamples each tile later."""
        if card.tile_input_px == self.tile_px or not card.uses_context:
            return self
        if (key := (card.tile_input_px, card.resampling)) not in self._resampled:
            height, width = (
                side // self.tile_px * card.tile_input_px for side in self.pixels.shape[:2]
            )
            pixels = resize_image(card, Image.fromarray(self.pixels), (width, height))
            self._resampled[key] = Canvas(pixels, card.tile_input_px, self.corners)
        return self._resampled[key]

    def get_origins(self, selected: slice | np.ndarray, margin_px: int) -> Origins:
        """Return the origins of the `selected` tiles, expanded by `margin_px`."""
        origins = np.floor(self.corners[selected] * self.tile_px + 1e-6).astype(np.intp) - margin_px
        ends = origins + self.tile_px + 2 * margin_px
        if (origins < 0).any() or (ends > self.pixels.shape[:2]).any():
            raise ValueError(f"the canvas lacks a margin of {margin_px} px around its tiles")
        return origins

    def iter_windows(
        self, selected: slice | np.ndarray = ALL, margin_px: int = 0
    ) -> Iterator[Pixels]:
        """Yield views of the `selected` tiles, expanded by `margin_px`."""
        side_px = self.tile_px + 2 * margin_px
        for top, left in self.get_origins(selected, margin_px).tolist():
            yield self.pixels[top : top + side_px, left : left + side_px]
