"""Bound the error of reduced precision against float32, and its effect on labels.

A margin is an upper bound on the error in the log-odds of malignancy.
"""

from dataclasses import dataclass

import numpy as np

from explain.ensemble import DEFAULT_THRESHOLD, Ensemble, Mask
from explain.methods.heatmaps import compute_siou
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.probabilities import Floats, to_p_malignant

MIN_SAME_LABEL_FRACTION = 0.998
MAX_MEAN_PROBABILITY_GAP = 0.01
MIN_HEATMAP_SIOU = 0.95
_MAX_RESCORED_FRACTION = 0.5  # past this, scoring twice saves no time

SAFETY_FACTOR = 1.5  # margin = factor × observed error
MIN_MARGIN = 0.05
SATURATED = 1e-3  # this near to 0 or 1, a probability no longer shows errors
_MAX_EXPECTED_GAP = 0.8 * MAX_MEAN_PROBABILITY_GAP


@dataclass(frozen=True)
class Agreement:
    same_label_share: float
    mean_probability_gap: float
    heatmap_siou: float

    @property
    def passes(self) -> bool:
        """NaN, as from an overflow, fails every comparison."""
        return (
            self.same_label_share >= MIN_SAME_LABEL_FRACTION
            and self.mean_probability_gap <= MAX_MEAN_PROBABILITY_GAP
            and self.heatmap_siou >= MIN_HEATMAP_SIOU
        )


def measure_agreement(
    card: ModelCard, exact: Scores, reduced: Scores, threshold: float = DEFAULT_THRESHOLD
) -> Agreement:
    ensemble = Ensemble([card])
    p_exact, p_reduced = (
        ensemble.compute_probabilities([s.logits]).malignant for s in (exact, reduced)
    )
    is_malignant = ensemble.is_malignant(p_exact, threshold)
    overlap = 1.0
    if card.heatmap.cells:
        a, b = (ensemble.get_label_maps(0, s.maps, is_malignant) for s in (exact, reduced))
        both_empty = ~a.any(axis=(1, 2)) & ~b.any(axis=(1, 2))
        overlap = float(np.where(both_empty, 1, np.nan_to_num(compute_siou(a, b))).mean())
    return Agreement(
        same_label_share=float(
            (is_malignant == ensemble.is_malignant(p_reduced, threshold)).mean()
        ),
        mean_probability_gap=float(np.abs(p_exact - p_reduced).mean()),
        heatmap_siou=overlap,
    )


def has_failed_int8_check(card: ModelCard) -> bool:
    """Return whether the card records a failed int8 check on real tiles."""
    metrics = card.int8.check if card.int8 else {}
    if not metrics.keys() >= {*(names := Agreement.__annotations__), "rescored_share"}:
        return False
    recorded = Agreement(*(metrics[name] for name in names))
    return not recorded.passes or metrics["rescored_share"] > _MAX_RESCORED_FRACTION


def compute_log_odds(card: ModelCard, logits: Floats) -> Floats:
    """Return the malignant log-odds, clipped at saturation."""
    return _to_log_odds(to_p_malignant(card, logits))


def can_change_label(p_by_model: Floats, margins: Floats, threshold: float) -> Mask:
    """Return which tiles could cross `threshold` under errors within `margins`."""
    odds = _to_log_odds(p_by_model)
    lowest = Ensemble.average_models(to_probability(odds - margins)) - SATURATED
    highest = Ensemble.average_models(to_probability(odds + margins)) + SATURATED
    straddles = Ensemble.is_malignant(highest, threshold) & ~Ensemble.is_malignant(
        lowest, threshold
    )
    return straddles & margins.any(axis=-1)


def select_over_mean_gap(p_malignant: Floats, mean_errors: Floats) -> Mask:
    """Select the fewest tiles to rescore so that the expected mean |Δp| is within its limit.

    `mean_errors` is each tile's expected error in the log-odds, or 0 if it is already exact.
    """
    p = p_malignant.astype(np.float64).clip(SATURATED, 1 - SATURATED)
    expected_gaps = mean_errors * p * (1 - p)  # the slope of the logistic function
    smallest_first = np.argsort(expected_gaps, kind="stable")
    is_over = np.zeros(len(p), bool)
    is_over[smallest_first] = np.cumsum(expected_gaps[smallest_first]) > _MAX_EXPECTED_GAP * len(p)
    return is_over


def to_probability(log_odds: Floats) -> Floats:
    return (1 + np.tanh(log_odds / 2)) / 2


def _to_log_odds(probability: Floats) -> Floats:
    p = np.clip(probability.astype(np.float64), SATURATED, 1 - SATURATED)
    return np.log(p / (1 - p))
