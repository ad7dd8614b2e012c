"""Cache labeled images at a model's scale, and sample training data from them.

End-to-end training draws batches of crops for each epoch. A frozen encoder embeds fixed views:
each image unchanged and augmented.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from models.bundle.card import ModelCard
from models.bundle.class_labels import normalize_class_name
from models.bundle.preprocessing import (
    Pixels,
    cut_tiles,
    read_at_model_scale,
    read_with_context,
    to_window,
)
from models.bundle.probabilities import Floats
from models.bundle.stain_colors import compute_color_descriptors, crop_context
from models.data.datasets import LabeledImage
from models.threads import prefetch_map
from models.training import augmentation
from models.training.config import TrainingConfig

_CACHE_BYTES = 2_000_000_000
_SAMPLE_PIXELS = 64 * 256**2

# An image of this many tiles or more may hold tissue that its label does not describe.
_LARGE_IMAGE_TILES = 2
_MAX_CROPS_PER_IMAGE = 20
_CASE_POSITIVE_FRACTION = 0.04
_MAX_NEGATIVE_PROBABILITY = 0.2

ScoreTiles = Callable[[Iterable[Pixels]], Floats]
"""The current model's probability of malignancy for each tile."""

Mask = NDArray[np.bool_]

# Total pixels over all views, so a small dataset gets more. About a minute for ViT-S on a CPU.
_PIXEL_BUDGET = 600 * 224**2
_MAX_VIEWS = 16
_MIN_ORIGINAL_VIEWS = 4  # if the image has that many: the size of a top-scoring window
_IMAGES_PER_BATCH = 8


class ImageSet:
    def __init__(self, images: Sequence[LabeledImage], card: ModelCard, full_images: bool) -> None:
        self.images = images
        self.card = card
        classes = [normalize_class_name(name) for name in card.class_names]
        self.labels = np.array(
            [classes.index(normalize_class_name(i.label)) for i in images], np.int64
        )
        self.is_malignant = np.array(card.is_malignant)[self.labels]
        self._full_images = full_images
        self._cache: dict[int, Pixels] = {}
        self._cached_bytes = 0

    @classmethod
    def from_splits(
        cls, images: Sequence[LabeledImage], card: ModelCard, full_images: bool
    ) -> tuple["ImageSet", "ImageSet"]:
        """Return the training set and the validation set."""
        train, valid = ([i for i in images if i.split == split] for split in ("train", "valid"))
        return cls(train, card, full_images), cls(valid, card, full_images)

    def __len__(self) -> int:
        return len(self.images)

    def count_windows(self, index: int) -> float:
        image = self.images[index]
        if self._full_images or image.mpp is None or self.card.field_um is None:
            return 1.0
        window_um = self.card.field_um * self.card.window_px / self.card.tile_px
        return image.size_px[0] * image.size_px[1] * (image.mpp / window_um) ** 2

    def sample_tiles(self, count: int = 0) -> Pixels:
        """Return one window from each of up to `count` images, with a fixed seed."""
        rng, side_px = np.random.default_rng(0), self.card.input_px
        indices = rng.permutation(len(self))[: count or max(32, _SAMPLE_PIXELS // side_px**2)]
        return np.stack(
            [rng.choice(cut_tiles(self.get_pixels(index), side_px)) for index in indices]
        )

    def fill_cache(self, threads: int) -> None:
        """Read ahead, so that processes forked later share one copy of each image."""
        unread = (index for index in range(len(self)) if index not in self._cache)
        cacheable = itertools.takewhile(lambda _: self._has_capacity(), unread)
        for _ in prefetch_map(self.get_pixels, cacheable, threads):
            pass

    def _has_capacity(self) -> bool:
        return self._cached_bytes < _CACHE_BYTES

    def get_pixels(self, index: int) -> Pixels:
        if index in self._cache:
            return self._cache[index]
        image = self.images[index]
        if self._full_images:
            pixels = to_window(self.card, *read_with_context(image.path))
        else:
            pixels = read_at_model_scale(self.card, image.path, image.mpp)
        # Every epoch reads everything, so evicting old images would gain nothing.
        if self._has_capacity():
            self._cache[index] = pixels
            self._cached_bytes += pixels.nbytes
        return pixels


class Crop(NamedTuple):
    image: int
    label: int
    x: float = 0.5  # relative position in the image, from 0 to 1
    y: float = 0.5


class Sampler:
    """Samples crops so that neither the site nor a large patient predicts the class.

    If `steps` is set, an epoch has that many batches regardless of the dataset's size.
    """

    def __init__(self, data: ImageSet, config: TrainingConfig, steps: int | None = None) -> None:
        self.data, self._config = data, config
        areas = np.array([data.count_windows(index) for index in range(len(data))])
        self._is_large = areas >= _LARGE_IMAGE_TILES
        self._crop_counts = np.where(
            self._is_large, np.minimum(areas, _MAX_CROPS_PER_IMAGE), 1
        ).astype(int)
        self.crop_count = int(self._crop_counts.sum())
        self._crops_per_epoch = steps * config.batch_size if steps else self.crop_count
        self._benign_by_site = defaultdict(list)
        for index in np.flatnonzero(~data.is_malignant).tolist():
            self._benign_by_site[data.images[index].site].append(index)

    def plan_epoch(self, rng: Generator, score: ScoreTiles | None) -> list[Crop]:
        """Return one epoch's crops. `score` is None until the model can rank crops."""
        labels = self.data.labels.tolist()
        sources = np.repeat(np.arange(len(labels)), self._crop_counts)
        if len(sources) != self._crops_per_epoch:
            sources = np.resize(rng.permutation(sources), self._crops_per_epoch)
        crops = [
            Crop(index, labels[index], *(rng.random(2) if self._is_large[index] else ()))
            for index in sources.tolist()
        ]
        weights: Floats = np.ones(len(crops))
        from_large = np.flatnonzero([self._is_large[crop.image] for crop in crops])
        if len(from_large) and self.data.card.malignant_classes:
            if score is not None:
                mined, weights[from_large] = self._mine_crops([crops[i] for i in from_large], score)
                for crop_index, crop in zip(from_large, mined, strict=True):
                    crops[crop_index] = crop
            elif len(from_large) < len(crops) / 2:
                weights[from_large] = 0  # learn from the exactly labelled tiles first
        if self._config.balance:
            weights = self.balance_weights(crops, weights)
        # Systematic resampling: with equal weights, every crop comes exactly once.
        order = rng.permutation(len(crops))
        quantiles = (np.arange(len(crops)) + rng.uniform(0.01, 0.99)) * weights.sum() / len(crops)
        selected = order[np.searchsorted(np.cumsum(weights[order]), quantiles)]
        return [crops[index] for index in rng.permutation(selected)]

    def _mine_crops(self, crops: list[Crop], score: ScoreTiles) -> tuple[list[Crop], Floats]:
        """Relabel and weight the crops of large images (multiple-instance learning).

        Only the top-scoring crops of a malignant case are positives. Some cases show little tumor,
        so crops are ranked across their site. The lowest-scoring ones become negatives, which keeps
        a case's stain from predicting the label. The rest get zero weight.
        """
        p_malignant = score(self._crop_tile(crop, None) for crop in crops)
        images = [self.data.images[crop.image] for crop in crops]
        in_malignant_image = self.data.is_malignant[[crop.image for crop in crops]]

        def select_top(fraction: float, groups: list[str]) -> NDArray[np.bool_]:
            members = defaultdict(list)
            for crop_index in np.flatnonzero(in_malignant_image):
                members[groups[crop_index]].append(crop_index)
            selected = np.zeros(len(crops), bool)
            for group in members.values():
                selected[group] = p_malignant[group] >= np.quantile(
                    p_malignant[group], 1 - fraction
                )
            return selected

        sites, cases = [image.site for image in images], [image.group for image in images]
        positive = select_top(self._config.positive_share, sites) | select_top(
            _CASE_POSITIVE_FRACTION, cases
        )
        benign_labels = np.flatnonzero(~np.array(self.data.card.is_malignant))
        negative = in_malignant_image & ~positive & ~select_top(1 - self._config.plain_share, sites)
        negative &= (p_malignant < _MAX_NEGATIVE_PROBABILITY) & (len(benign_labels) == 1)
        relabeled = [
            crop._replace(label=int(benign_labels[0])) if is_negative else crop
            for crop, is_negative in zip(crops, negative, strict=True)
        ]
        return relabeled, np.where(
            in_malignant_image,
            positive | negative,
            1 + self._config.hard_negative_weight * p_malignant,
        )

    def balance_weights(self, crops: list[Crop], weights: Floats) -> Floats:
        """Equalize the classes within each site, and down-weight patients with many crops."""
        images = [self.data.images[crop.image] for crop in crops]
        per_patient = Counter((image.group, image.label) for image in images)
        weights = weights / np.sqrt([per_patient[image.group, image.label] for image in images])
        sites = np.array([image.site for image in images])
        labels = np.array([crop.label for crop in crops])
        for site in np.unique(sites):
            classes = np.unique(labels[(sites == site) & (weights > 0)])
            for label in classes:
                part = (sites == site) & (labels == label)
                weights[part] *= (sites == site).sum() / len(classes) / weights[part].sum()
        # A site with one class only leaves the whole unbalanced.
        totals = np.bincount(labels, weights)
        return weights / np.maximum(totals[labels], 1e-9)

    def iter_batches(self, crops: Sequence[Crop]) -> Iterator[Sequence[Crop]]:
        """Yield near-equal batches, since a batch of one crop would break batch norm."""
        for part in np.array_split(np.arange(len(crops)), self.batches_per_epoch):
            yield crops[part[0] : part[-1] + 1]

    @property
    def batches_per_epoch(self) -> int:
        return max(1, round(self._crops_per_epoch / self._config.batch_size))

    def load(self, crops: Sequence[Crop], rng: Generator) -> tuple[Pixels, NDArray[np.int64]]:
        tiles = [
            self._augment_crop(c, rng) if self._config.augment else self._crop_tile(c, None)
            for c in crops
        ]
        return np.stack(tiles), np.array([crop.label for crop in crops], np.int64)

    def _crop_tile(self, crop: Crop, rng: Generator | None) -> Pixels:
        pixels, tile_px = self.data.get_pixels(crop.image), self.data.card.input_px
        height, width = pixels.shape[:2]
        x = (width - 1) / 2 + (crop.x - 0.5) * max(0, width - tile_px)
        y = (height - 1) / 2 + (crop.y - 0.5) * max(0, height - tile_px)
        return augmentation.crop_tile(pixels, (x, y), tile_px, rng, self._config.most_shrinking)

    def _augment_crop(self, crop: Crop, rng: Generator) -> Pixels:
        tile = self._crop_tile(crop, rng)
        backgrounds = self._benign_by_site[self.data.images[crop.image].site]
        config, draw = self._config, rng.random()
        pastes_center = draw < config.focus_share and not self._is_large[crop.image]
        if backgrounds and (pastes_center or draw > 1 - config.scatter_share):
            background = self._crop_tile(
                Crop(backgrounds[rng.integers(len(backgrounds))], 0, *rng.random(2)), rng
            )
            tile = (augmentation.paste_center if pastes_center else augmentation.paste_islands)(
                tile, background, rng
            )
        if rng.random() < 0.9:
            tile = augmentation.augment_stain(tile, rng)
        return augmentation.augment_scanner(tile, rng)


class ImageViews(NamedTuple):
    original: Floats  # embeddings of the unaugmented windows
    augmented: Floats
    colors: Pixels  # color descriptors of those windows, for the palette

    @property
    def embeddings(self) -> Floats:
        return np.concatenate([self.original, self.augmented])


class Folds(NamedTuple):
    """Masks over the images."""

    held_out: list[Mask]  # each is scored by a head that was fitted on all other images
    is_fitted: Mask  # used to fit the final head


def embed_views(
    data: ImageSet,
    config: TrainingConfig,
    embed: Callable[[Pixels], Floats],
    on_progress: Callable[[int, int], None],
) -> list[ImageViews]:
    card = data.card
    view_count = min(_MAX_VIEWS, _PIXEL_BUDGET // card.input_px**2 // len(data))
    max_original = max(_MIN_ORIGINAL_VIEWS, view_count * 2 // 3)

    def sample_windows(index: int) -> tuple[Pixels, Pixels]:
        rng = np.random.default_rng([config.seed, index])
        windows = rng.permutation(cut_tiles(data.get_pixels(index), card.input_px))
        original = windows[:max_original]
        if not config.augment:
            return original, original[:0]
        # Windows that are not among the original views come first.
        others = islice(cycle(windows[::-1]), max(1, view_count - len(original)))
        return original, np.stack([_augment_window(window, rng) for window in others])

    views: list[ImageViews] = []
    pending: list[tuple[Pixels, Pixels]] = []
    for windows in prefetch_map(sample_windows, range(len(data)), threads=2):
        pending.append(windows)
        if len(pending) in (_IMAGES_PER_BATCH, len(data) - len(views)):
            parts = [part for both in pending for part in both]
            ends = np.cumsum([len(part) for part in parts])[:-1]
            embedded = np.split(embed(np.concatenate(parts)), ends)
            colors = [
                compute_color_descriptors(crop_context(card, original)) for original, _ in pending
            ]
            views += map(ImageViews, embedded[::2], embedded[1::2], colors)
            pending = []
            on_progress(len(views), len(data))
    return views


def _augment_window(window: Pixels, rng: np.random.Generator) -> Pixels:
    """Rotate by right angles only: rescaled views generalized worse to other patients."""
    rotated = np.rot90(window[::-1] if rng.random() < 0.5 else window, int(rng.integers(4)))
    return augmentation.augment_scanner(
        augmentation.augment_stain(np.ascontiguousarray(rotated), rng), rng
    )
