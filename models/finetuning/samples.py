"""Labeled samples for fine-tuning: tiles, bags of tiles, and their cross-validation folds.

A bag is a slide or an image with one label, which its most malignant tiles determine.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from models.bundle.card import OutputSpec
from models.bundle.class_labels import BinaryLabel, normalize_class_name
from models.bundle.probabilities import Floats

SampleKind = Literal["outline", "edit", "unchanged", "slide", "image"]

_MAX_WEIGHT = 8
_UNCHANGED_WEIGHT = 0.5
_IMAGE_TOP_FRACTION = 0.25
_SLIDE_TOP_TILES = 4

_ROUNDS = 2
_BENIGN_PERCENTILE = 99
_THRESHOLD_FRACTION = 1 / 3

_MAX_FOLDS = 5
NEVER_HELD_OUT = -1


@dataclass(frozen=True, eq=False)
class LabeledSample:
    """The tiles of an annotation, a map edit, a map's unedited part, a slide or an image."""

    embeddings: Sequence[Floats]  # by model: tile, feature
    label: BinaryLabel
    kind: SampleKind = "outline"
    class_name: str | None = None  # None: any class of that label
    group: str = ""  # its patient or slide, which cross-validation keeps together
    location: str = ""  # for messages; it never reaches a bundle

    def __len__(self) -> int:
        return len(self.embeddings[0])

    @property
    def is_malignant(self) -> bool:
        return self.label == "malignant"

    @property
    def weight(self) -> float:
        """Sublinear in the tile count, since neighboring tiles are highly correlated."""
        if self.kind == "unchanged":  # the user may not have reviewed it
            return _UNCHANGED_WEIGHT
        return min(math.sqrt(len(self)), _MAX_WEIGHT)

    @property
    def is_bag(self) -> bool:
        """As in multiple-instance learning, a bag is malignant if any of its tiles is."""
        return self.kind in ("slide", "image") and len(self) > 1

    @property
    def top_tile_count(self) -> int:
        """The number of top-scoring tiles whose mean scores a slide or an image."""
        count = math.ceil(_IMAGE_TOP_FRACTION * len(self))
        return min(count, _SLIDE_TOP_TILES) if self.kind == "slide" else count

    def get_class_mask(self, card: OutputSpec) -> NDArray[np.bool_]:
        has_label = np.equal(card.is_malignant, self.is_malignant)
        is_named = np.equal(
            list(map(normalize_class_name, card.class_names)),
            normalize_class_name(self.class_name or ""),
        )
        return is_named if (is_named & has_label).any() else has_label


def get_tile_slices(samples: Sequence[LabeledSample]) -> list[slice]:
    """Return each sample's slice into the concatenated tiles of all samples."""
    ends = np.cumsum([len(sample) for sample in samples]).tolist()
    return [slice(end - len(sample), end) for sample, end in zip(samples, ends, strict=True)]


def repeat_per_tile(
    samples: Sequence[LabeledSample], values: Sequence[object] | np.ndarray
) -> np.ndarray:
    """Repeat each sample's value once for each of its tiles."""
    return np.repeat(np.asarray(values), [len(sample) for sample in samples], axis=0)


def concatenate_embeddings(samples: Sequence[LabeledSample], model_index: int) -> Floats:
    return np.concatenate([sample.embeddings[model_index] for sample in samples], dtype=np.float32)


def resolve_bag_weights(
    samples: Sequence[LabeledSample],
    tile_weights: Floats,
    fit_and_score: Callable[[Floats], Floats],
) -> Floats:
    """Return `tile_weights` with each bag's weight moved to the tiles that determine its score.

    `fit_and_score` fits with the given weights and returns every tile's log-odds. The first fit
    labels all tiles of a malignant bag malignant: tissue that also occurs in benign bags stays
    ambiguous, and tumor scores high. The other tiles then get zero weight, since they may be tumor
    with another morphology. In a benign bag, half of the weight goes to the hard negatives.
    """
    pairs = zip(samples, get_tile_slices(samples), strict=True)
    bags = [
        (sample, tiles) for sample, tiles in pairs if sample.is_bag and tile_weights[tiles].any()
    ]
    if not bags:
        return tile_weights
    is_benign = repeat_per_tile(samples, [not sample.is_malignant for sample in samples]) & (
        tile_weights > 0
    )
    resolved, is_hard_negative = tile_weights.copy(), np.zeros(len(tile_weights), bool)
    if not is_benign.any():  # without negatives, the base model's ranking selects the positives
        resolved[repeat_per_tile(samples, [sample.is_bag for sample in samples])] = 0
    for _ in range(_ROUNDS):
        log_odds = fit_and_score(resolved)
        benign = log_odds[is_benign]
        benign_limit = np.percentile(benign, _BENIGN_PERCENTILE) if len(benign) else np.inf
        for sample, tiles in bags:
            bag_log_odds, uniform = log_odds[tiles], tile_weights[tiles]
            if sample.is_malignant:
                positives = _select_positives(
                    bag_log_odds, sample.top_tile_count, float(benign_limit)
                )
                resolved[tiles] = uniform.sum() * positives / positives.sum()
            else:
                is_hard_negative[tiles] |= bag_log_odds >= min(
                    0, np.sort(bag_log_odds)[-sample.top_tile_count]
                )
                resolved[tiles] = (
                    uniform
                    + uniform.sum() * is_hard_negative[tiles] / is_hard_negative[tiles].sum()
                ) / 2
    return resolved


def _select_positives(log_odds: Floats, top_count: int, benign_limit: float) -> NDArray[np.bool_]:
    """Select the top tiles, and all above a threshold between their mean and `benign_limit`."""
    top = np.sort(log_odds)[-top_count:]
    return log_odds >= min(
        top[0], _THRESHOLD_FRACTION * top.mean() + (1 - _THRESHOLD_FRACTION) * benign_limit
    )


@dataclass(frozen=True)
class SampleFolds:
    indices: NDArray[np.intp]
    count: int  # 0 if there are too few samples to hold any out
    is_grouped: bool


def assign_folds(samples: Sequence[LabeledSample]) -> SampleFolds:
    """Assign stratified folds by group if there are several groups, and otherwise by sample."""
    is_grouped = len({sample.group for sample in samples if sample.kind != "unchanged"}) > 1
    units = [sample.group if is_grouped else str(index) for index, sample in enumerate(samples)]
    has_tumor: dict[str, bool] = {}
    for unit, sample in zip(units, samples, strict=True):
        if sample.kind != "unchanged":
            has_tumor[unit] = has_tumor.get(unit, False) or sample.is_malignant
    count = min(_MAX_FOLDS, len(has_tumor)) if len(has_tumor) > 1 else 0
    in_order = sorted(has_tumor, key=has_tumor.__getitem__) if count else []
    fold_by_unit = {unit: rank % count for rank, unit in enumerate(in_order)}
    indices = np.array([fold_by_unit.get(unit, NEVER_HELD_OUT) for unit in units])
    return SampleFolds(indices, count, is_grouped)
