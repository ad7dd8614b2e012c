"""Score single images with the same grid, tile reader, scorer and pooling as slides."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from explain.ensemble import DEFAULT_THRESHOLD, Ensemble, Mask, Probabilities
from explain.precision.rescoring import TileScores
from explain.runtime.base import Tiles
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.tensors import Canvas, Scores
from explain.scorer import Scorer
from models.bundle.card import ModelCard
from models.bundle.limitations import log_model_classes
from models.bundle.loader import Bundle, require_same_field_of_view
from models.bundle.pooling import compute_window_side, find_top_window
from models.bundle.preprocessing import (
    Pixels,
    crop_margin,
    is_single_tile,
    read_with_context,
    resize_with_margin,
)
from models.bundle.probabilities import Floats, to_p_malignant
from models.devices import count_cpus, resolve_device
from models.errors import ModelError
from models.threads import prefetch_map
from slidemaps.pipeline.survey import build_tile_source, read_canvas, select_finest_card
from tiling.grid import TileGrid
from tiling.tile_reader import TileSource
from wsi.geometry import BoxesPx, SizePx, SpacingUm
from wsi.slide import InMemorySlide

_BATCH_PIXELS = 32 * 256**2
_MAX_CONCURRENT_BATCHES = 8  # this bounds the memory that large images take


def pool_tile_scores(
    ensemble: Ensemble,
    cards: Sequence[ModelCard],
    grid: TileGrid,
    logits: list[Floats],
    tile_probabilities: Probabilities,
    is_ood: Mask,
    threshold: float = DEFAULT_THRESHOLD,
) -> tuple[Probabilities, bool]:
    """Return the image's probabilities, and whether it is out of distribution (OOD).

    It is OOD if most of its area is, or most of its top-scoring window if it is malignant.
    """
    if len(is_ood) == 1:
        return Probabilities(*(p[0] for p in tile_probabilities)), bool(is_ood[0])
    rows, columns = np.indices(grid.shape).reshape(2, -1)
    boxes = grid.get_boxes(rows, columns, clipped=True)
    weights = areas = boxes[:, 2:].prod(axis=1) / np.prod(grid.tile)
    if all(card.pooling_top_share is not None for card in cards):
        pairs = zip(cards, logits, strict=True)
        probabilities = ensemble.compute_probabilities(
            [_pool_top_fraction(card, model_logits, areas) for card, model_logits in pairs]
        )
        return probabilities, False
    if ensemble.has_malignant_class:
        side, in_window = (
            compute_window_side(grid.tile.width * grid.spacing.x),
            np.zeros(grid.shape),
        )
        top_window, _ = find_top_window(
            tile_probabilities.malignant.reshape(grid.shape), areas.reshape(grid.shape), side
        )
        in_window[top_window] = 1
        weights = areas * in_window.ravel()
    probabilities = Probabilities(
        *(np.average(p, axis=0, weights=weights) for p in tile_probabilities)
    )
    # The top-scoring window of a benign image is arbitrary, and may be background.
    weightings = (
        (areas, weights) if ensemble.is_malignant(probabilities.malignant, threshold) else (areas,)
    )
    ood_fractions = [np.average(is_ood, weights=weighting) for weighting in weightings]
    return probabilities, bool(max(ood_fractions) > 0.5)


def _pool_top_fraction(card: ModelCard, logits: Floats, areas: Floats) -> Floats:
    """Average the logits of the most malignant tiles, as format 1 bundles were calibrated."""
    if card.malignant_classes:
        order = np.argsort(-to_p_malignant(card, logits))
        count = 1 + np.cumsum(areas[order]).searchsorted(
            (card.pooling_top_share or 0) * areas.sum()
        )
        logits, areas = logits[order[:count]], areas[order[:count]]
    return np.average(logits, axis=0, weights=areas)


@dataclass(frozen=True)
class TiledImage:
    pixels: Pixels
    source: TileSource

    @functools.cached_property
    def grid_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The grid row and column of every tile. The whole image counts as tissue."""
        return np.divmod(np.arange(np.prod(self.source.grid.shape)), self.source.grid.shape[1])

    @functools.cached_property
    def boxes(self) -> BoxesPx:
        return self.source.grid.get_boxes(*self.grid_indices, clipped=True)

    def extract_tiles(self, pixels: Pixels) -> Tiles:
        """Tile `pixels`, which is this image or a mask of its size, as the models' input."""
        source_image = InMemorySlide(self.source.path, pixels)
        if self.source.margin_px:
            return read_canvas(self.source, source_image, *self.grid_indices)[0]
        return self.source.read_pixels(source_image, *self.grid_indices)[0]


@dataclass(frozen=True)
class ScoredImage:
    image: TiledImage
    tiles: Tiles
    scores: list[Scores]  # by model
    tile_probabilities: Probabilities
    image_probabilities: Probabilities
    is_tile_ood: Mask
    is_ood: bool


class ImageScorer:
    """Scores images with an ensemble. `image_count`, if known, limits the concurrent batches."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        device: str,
        threshold: float,
        image_count: int | None = None,
    ) -> None:
        self._image_count = _MAX_CONCURRENT_BATCHES if image_count is None else image_count
        require_same_field_of_view(bundles)
        self.bundles, self.cards = bundles, [bundle.card for bundle in bundles]
        self.ensemble, self.finest_card = Ensemble(self.cards), select_finest_card(self.cards)
        self.device, self.threshold = resolve_device(device), threshold
        if threshold != DEFAULT_THRESHOLD and not self.ensemble.has_malignant_class:
            raise ModelError(
                f"--threshold is on malignancy, but none of {', '.join(self.ensemble.class_names)} "
                "is malignant; leave it out, or train or import the model with --malignant"
            )
        configs = (card.training.get("recipe", {}) for card in self.cards)
        self._takes_whole_images, *others = {bool(r.get("whole_images")) for r in configs}
        if others:
            raise ModelError("only some of these models take --whole-images; run them separately")
        log_model_classes(self.cards)

    @functools.cached_property
    def scorer(self) -> Scorer:
        # Use float32: rescoring protects tile labels, but an image's label pools many tiles.
        return Scorer(self.bundles, self.device, "fp32", count_cpus() // self._concurrent_batches)

    def map_concurrently[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Map in order, on as many threads as the runtimes of `scorer` are sized for."""
        if self._concurrent_batches == 1:  # stay on this thread, so Ctrl-C is immediate
            return map(function, items)
        return prefetch_map(function, items, self._concurrent_batches)

    @functools.cached_property
    def _concurrent_batches(self) -> int:
        """One batch per core is faster than one on all cores, but torch runs one at a time."""
        is_exported = self.device == "cpu" and all(ensure_graphs(self.bundles))
        return (
            max(1, min(self._image_count, count_cpus(), _MAX_CONCURRENT_BATCHES))
            if is_exported
            else 1
        )

    def predict_class_indices(self, probabilities: Probabilities) -> np.ndarray:
        is_malignant = self.ensemble.is_malignant(probabilities.malignant, self.threshold)
        return self.ensemble.predict_classes(probabilities.by_class, is_malignant)

    def compute_attribution(
        self, scored: ScoredImage, class_index: int | None = None, model: int | None = None
    ) -> Floats:
        """Return each tile's attribution; by default the ensemble's, of malignancy."""
        outputs = {
            index: (scores.logits, scores.class_maps)
            for index, scores in enumerate(scored.scores)
            if model in (None, index)
        }
        cells = scored.image.source.grid.tile_cells
        return self.ensemble.compute_attribution(outputs, cells, class_index)

    def score(
        self,
        images: Iterable[tuple[Path, float | None] | tuple[Path, float | None, Image.Image | None]],
    ) -> Iterator[ScoredImage | ModelError]:
        """Yield the scores or the error of each (path, mpp), in order.

        An optional third element is an in-memory image, whose path is then only a name.
        """
        loaded = prefetch_map(lambda image: self._read_image(*image), images, threads=2)
        score_batch = functools.partial(self._score_batch, self.scorer)
        return itertools.chain.from_iterable(
            self.map_concurrently(score_batch, _iter_batches(loaded))
        )

    def _score_batch(
        self, scorer: Scorer, batch: list[tuple[TiledImage, Tiles] | ModelError]
    ) -> list[ScoredImage | ModelError]:
        tiles = [item[1] for item in batch if not isinstance(item, ModelError)]
        scores = self._iter_image_scores(scorer, tiles)
        return [
            item if isinstance(item, ModelError) else self._pool_scores(*item, next(scores))
            for item in batch
        ]

    def _iter_image_scores(self, scorer: Scorer, tiles: list[Tiles]) -> Iterator[TileScores]:
        """Score the tile arrays of all images in one batch, and each canvas separately."""
        tile_arrays = [image_tiles for image_tiles in tiles if not isinstance(image_tiles, Canvas)]
        batch_scores = scorer(np.concatenate(tile_arrays), self.threshold) if tile_arrays else None
        start = 0
        for image_tiles in tiles:
            if isinstance(image_tiles, Canvas):
                yield scorer(image_tiles, self.threshold)
            elif batch_scores:
                yield batch_scores.select(slice(start, start := start + len(image_tiles)))

    def _read_image(
        self, path: Path, mpp: float | None, in_memory: Image.Image | None = None
    ) -> tuple[TiledImage, Tiles] | ModelError:
        try:
            full_image, context_px = read_with_context(path, in_memory)
            pixels = np.asarray(crop_margin(full_image, context_px))
            size = SizePx(*pixels.shape[1::-1])
            if (
                self._takes_whole_images
                or is_single_tile(self.finest_card, path, size, mpp)
                or not mpp
            ):
                spacing = SpacingUm(*np.divide(self.cards[0].field_um or 1, size).tolist())
            else:
                spacing = SpacingUm(mpp, mpp)
        except ModelError as error:
            return error
        image = TiledImage(pixels, build_tile_source(path, mpp, size, spacing, self.cards))
        if context_px and image.source.margin_px and image.source.grid.tile == size:
            return image, _build_context_canvas(
                self.finest_card, image.source, full_image, context_px
            )
        return image, image.extract_tiles(pixels)

    def _pool_scores(self, image: TiledImage, tiles: Tiles, scores: TileScores) -> ScoredImage:
        logits = [model_scores.logits for model_scores in scores.by_model]
        tile_probabilities = self.ensemble.compute_probabilities(logits)
        is_tile_ood = self.ensemble.is_ood(scores.ood_scores)
        image_probabilities, is_ood = pool_tile_scores(
            self.ensemble,
            self.cards,
            image.source.grid,
            logits,
            tile_probabilities,
            is_tile_ood,
            self.threshold,
        )
        return ScoredImage(
            image,
            tiles,
            scores.by_model,
            tile_probabilities,
            image_probabilities,
            is_tile_ood,
            is_ood,
        )


def _build_context_canvas(
    card: ModelCard, source: TileSource, full_image: Image.Image, context_px: int
) -> Canvas:
    """Build the canvas of a single tile whose image file includes its context."""
    margin_tiles = -(-source.margin_px // source.tile_px)
    pixels = resize_with_margin(
        card, full_image, context_px, source.tile_px, margin_tiles * source.tile_px
    )
    return Canvas(pixels, source.tile_px, np.full((1, 2), float(margin_tiles)))


def _iter_batches(
    images: Iterable[tuple[TiledImage, Tiles] | ModelError],
) -> Iterator[list[tuple[TiledImage, Tiles] | ModelError]]:
    batch, pixel_count = [], 0
    for item in images:
        batch.append(item)
        if not isinstance(item, ModelError):
            image, tiles = item
            pixels = tiles.pixels if isinstance(tiles, Canvas) else tiles
            pixel_count += max(pixels.size, image.pixels.size) // 3
        if pixel_count >= _BATCH_PIXELS:
            yield batch
            batch, pixel_count = [], 0
    yield batch
