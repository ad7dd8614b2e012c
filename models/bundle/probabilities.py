"""Convert a network's logits to calibrated probabilities."""

import numpy as np
from numpy.typing import NDArray

from models.bundle.card import OutputSpec

Floats = NDArray[np.floating]


def to_log_probabilities(card: OutputSpec, logits: Floats) -> Floats:
    """Return calibrated log-probabilities, with one column per class."""
    scores = np.asarray(logits, np.float64) * card.calibration.scale + card.calibration.bias
    if card.logit_count == 1:
        scores = np.concatenate([np.zeros_like(scores), scores], axis=-1)
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)


def to_probabilities(card: OutputSpec, logits: Floats) -> Floats:
    return np.exp(to_log_probabilities(card, logits))


def to_p_malignant(card: OutputSpec, logits: Floats) -> Floats:
    return to_probabilities(card, logits)[..., card.is_malignant].sum(axis=-1)


def to_malignant_log_odds(card: OutputSpec, logits: Floats) -> Floats:
    """Compute the log-odds in log space, so that tiles with saturated probabilities differ."""
    by_class, is_malignant = to_log_probabilities(card, logits), np.array(card.is_malignant)
    malignant, benign = (
        np.logaddexp.reduce(by_class[:, classes], axis=1)
        for classes in (is_malignant, ~is_malignant)
    )
    return malignant - benign
