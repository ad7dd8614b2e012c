"""Select the precision of a model's first pass on this processor, and qualify new int8 models.

Qualification compares int8 with float32 on real tiles, and the model card stores the result.

Variants are benchmarked from the fastest down, and the one with the lowest expected cost, including
rescoring, is selected. Every block is still verified on its own tiles by `score_with_rescoring`.
"""

import dataclasses
import logging
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from explain.ensemble import DEFAULT_THRESHOLD
from explain.precision.error_bounds import (
    SAFETY_FACTOR,
    compute_log_odds,
    has_failed_int8_check,
    measure_agreement,
    to_probability,
)
from explain.precision.rescoring import SPOT_CHECK_INTERVAL, RuntimePair, score_with_rescoring
from explain.precision.variants import PRECISION_VARIANTS, Benchmarker, PrecisionVariant
from explain.runtime.graph_cache import HAS_OPENVINO, ensure_graphs, is_tiny
from explain.runtime.tensors import Scores
from explain.runtime_factory import open_runtime
from models.bundle.card import Int8Validation, ModelCard, Precision
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.devices import count_cpus

log = logging.getLogger(__name__)

_MIN_RESCORED_FRACTION = 0.08  # spot checks, and tiles very near the threshold
_MAX_COST = 0.9  # relative to float32
# The tile probabilities of a slide on which the model is mostly, but not always, confident.
_TYPICAL_PROBABILITIES = to_probability(
    np.array([NormalDist(0, 4).inv_cdf((tile + 0.5) / 200) for tile in range(200)])
)

CHECKED_TILES = 512  # the fewest in which 99.8% allows for one changed label
MIN_DISTINCT_TILES = 32
_TILES_PER_BLOCK = 64


class PrecisionChoice(NamedTuple):
    variant: PrecisionVariant
    margin: float
    rescored_fraction: float

    @property
    def cost(self) -> float:
        """The expected time, relative to float32."""
        return self.variant.cost + self.rescored_fraction


def select_variant(bundle: Bundle) -> PrecisionChoice | None:
    """Return None for float32. The first call on a machine builds and benchmarks the variants."""
    [graph], card = ensure_graphs([bundle]), bundle.card
    if not HAS_OPENVINO or (graph and is_tiny(graph) and card.int8 is None):
        return None
    benchmarker = Benchmarker(bundle, graph)
    best = None if has_failed_int8_check(card) else _find_fastest(benchmarker, "int8")
    if best is None or (best := _apply_card_check(best, card)).cost >= _MAX_COST:
        return _find_fastest(benchmarker, "bf16", max_cost=_MAX_COST)
    return _find_fastest(benchmarker, "bf16", max_cost=best.cost) or best


def select_int8_variant(bundle: Bundle) -> PrecisionChoice | None:
    """Select the int8 variant to check on real tiles, however costly on synthetic ones."""
    return (
        _find_fastest(Benchmarker(bundle, ensure_graphs([bundle])[0]), "int8")
        if HAS_OPENVINO
        else None
    )


def _find_fastest(
    benchmarker: Benchmarker, precision: Precision, max_cost: float = math.inf
) -> PrecisionChoice | None:
    best = None
    for variant in PRECISION_VARIANTS:
        could_win = variant.cost + _MIN_RESCORED_FRACTION < max_cost
        if (
            variant.precision == precision
            and could_win
            and (benchmark := benchmarker.get_result(variant))
        ):
            uncertain_fraction = float(
                benchmark.select_for_rescoring(_TYPICAL_PROBABILITIES).mean()
            )
            choice = PrecisionChoice(
                variant, benchmark.margin, 1 / SPOT_CHECK_INTERVAL + uncertain_fraction
            )
            if choice.cost < max_cost:
                best, max_cost = choice, choice.cost
    return best


def _apply_card_check(choice: PrecisionChoice, card: ModelCard) -> PrecisionChoice:
    """Prefer the card's check on real tiles. A card with `ranges` used another int8 scheme."""
    if card.int8 is None or card.int8.ranges:
        return choice
    rescored_fraction = card.int8.check.get("rescored_share", choice.rescored_fraction)
    return PrecisionChoice(choice.variant, max(choice.margin, card.int8.margin), rescored_fraction)


def add_int8_check(bundle: Bundle, margin_windows: Pixels, check_windows: Pixels) -> ModelCard:
    """Return the bundle's card with the margin and metrics of its int8 variant, if it has one.

    The margin is measured on `margin_windows` and checked on `check_windows`, both at the network's
    input size. A model that fails the check never runs in int8.
    """
    card = bundle.card.model_copy(update={"int8": None})
    if card.field_um is None or not card.malignant_classes:  # it will never see a slide
        return card
    if min(len(margin_windows), len(check_windows)) < MIN_DISTINCT_TILES:
        return card
    unchecked = Bundle(bundle.directory, card)
    if (choice := select_int8_variant(unchecked)) is None:
        return card
    log.info("Checking %s in int8 precision", card.name)
    exact = open_runtime(unchecked, "cpu", count_cpus())
    reduced = choice.variant.open(unchecked, count_cpus())
    errors = np.subtract(
        *(compute_log_odds(card, runtime(margin_windows).logits) for runtime in (exact, reduced))
    )
    margin = max(choice.margin, SAFETY_FACTOR * float(np.percentile(np.abs(errors), 99)))
    model, tiles = RuntimePair(exact, reduced, margin), _augment_tiles(check_windows)
    blocks = [
        score_with_rescoring([model], block, DEFAULT_THRESHOLD)
        for block in np.split(tiles, len(tiles) // _TILES_PER_BLOCK)
    ]
    scores = Scores.concatenate(block.by_model[0] for block in blocks)
    metrics = dataclasses.asdict(measure_agreement(card, exact.score_tiles(tiles), scores))
    rescored_fraction = float(np.mean([block.is_float32 for block in blocks]))
    metrics |= {"tiles": len(tiles), "rescored_share": rescored_fraction}
    card = card.model_copy(update={"int8": Int8Validation(margin=margin, check=metrics)})
    if has_failed_int8_check(card):
        log.info("%s failed the int8 agreement check, so it will not run in int8.", card.name)
    return card


def _augment_tiles(tiles: Pixels) -> Pixels:
    """Extend `tiles` to `CHECKED_TILES` by rotating, flipping and shifting them."""
    views = []
    for index in range(CHECKED_TILES):
        view_index, tile = index // len(tiles), tiles[index % len(tiles)]
        views.append(
            np.roll(
                np.rot90(tile[::-1] if view_index & 4 else tile, view_index),
                view_index // 8,
                axis=0,
            )
        )
    return np.stack(views)
