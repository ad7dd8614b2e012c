"""Calibrate a trained model for tiles and images, and evaluate it on the validation split."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from models.bundle.card import Calibration, ConfidentRanges, ModelCard
from models.bundle.limitations import add_chance_test
from models.bundle.pooling import compute_window_side
from models.bundle.probabilities import (
    Floats,
    to_log_probabilities,
    to_p_malignant,
    to_probabilities,
)
from models.metrics import Labels, Predictions

Mask = NDArray[np.bool_]

CONFIDENT_ACCURACY = 0.95
# Below the first threshold, a calibrated prediction is wrong too often to be confident.
CONFIDENCE_THRESHOLDS = (0.8, 0.85, 0.9, 0.95, 0.98, 0.99)


class LabeledTiles(NamedTuple):
    logits: Floats
    labels: Labels
    weights: Floats  # an image's add up to 1


def label_tiles(card: ModelCard, tile_logits: list[Floats], labels: Labels) -> LabeledTiles:
    """Propagate image labels to tiles, with weights.

    A malignant image also contains benign tissue, so only its top-scoring tiles get weight. In any
    other image all tiles do, with half of the weight on the top-scoring ones, which score the
    image.
    """
    weights = []
    for logits, label in zip(tile_logits, labels, strict=True):
        top = _compute_top_weights(card, logits)
        weights.append(top if card.is_malignant[label] else (top + 1 / len(logits)) / 2)
    counts = [len(logits) for logits in tile_logits]
    return LabeledTiles(np.concatenate(tile_logits), labels.repeat(counts), np.concatenate(weights))


def _compute_top_weights(card: ModelCard, logits: Floats) -> Floats:
    """Weight the k most malignant tiles equally, where k is the top-scoring window's size."""
    if len(logits) == 1 or not (card.malignant_classes and card.field_um):
        return np.full(len(logits), 1 / len(logits))
    top = np.argsort(-to_p_malignant(card, logits))[: compute_window_side(card.field_um) ** 2]
    return np.bincount(top, minlength=len(logits)) / len(top)


def pool_probabilities(card: ModelCard, tile_logits: list[Floats]) -> Floats:
    return np.stack(
        [_compute_top_weights(card, t) @ to_probabilities(card, t) for t in tile_logits]
    )


def compute_mean_loss(card: ModelCard, tile_logits: list[Floats], labels: Labels) -> float:
    """Return the weighted cross-entropy of the labeled tiles."""
    tiles = label_tiles(card, tile_logits, labels)
    return _compute_loss(card, tiles, np.eye(len(card.class_names))[tiles.labels])


def calibrate_card(card: ModelCard, tile_logits: list[Floats], labels: Labels) -> ModelCard:
    return calibrate_on_tiles(card, label_tiles(card, tile_logits, labels))


def calibrate_on_tiles(card: ModelCard, tiles: LabeledTiles) -> ModelCard:
    """Fit Platt scaling for one logit, or temperature scaling for several."""
    targets = _compute_soft_targets(card, tiles)

    def make_card(parameters: Floats) -> ModelCard:
        calibration = Calibration(scale=np.exp(parameters[0]), bias=parameters[1])
        return card.model_copy(update={"calibration": calibration})

    def compute_objective(parameters: Floats) -> float:
        return _compute_loss(make_card(parameters), tiles, targets)

    bias_limit = 10 if card.logit_count == 1 else 0
    return make_card(
        minimize(compute_objective, np.zeros(2), bounds=[(-3, 3), (-bias_limit, bias_limit)]).x
    )


def reweight_labels(weights: Floats, is_malignant: Mask, prevalence: float) -> Floats:
    """Lower one label's weights to match `prevalence`. Raising any would inflate the sample."""
    factors = [1 - prevalence, prevalence] / np.bincount(is_malignant, weights)
    return weights * (factors / factors.max())[is_malignant.astype(int)]


def add_confident_ranges(card: ModelCard, tiles: LabeledTiles) -> ModelCard:
    is_malignant = np.array(card.is_malignant)[tiles.labels]
    if is_malignant.all() or not is_malignant.any():
        return card
    ranges = fit_confident_ranges(to_p_malignant(card, tiles.logits), is_malignant, tiles.weights)
    return card.model_copy(update={"sure": ranges})


def fit_confident_ranges(
    p_malignant: Floats, is_malignant: Mask, weights: Floats, prevalence: float = 0.5
) -> ConfidentRanges:
    """Return the widest ranges in which held-out accuracy reaches `CONFIDENT_ACCURACY`.

    `prevalence` is fixed, or the majority label would be confident through its frequency alone.
    """
    adjusted_weights = reweight_labels(weights, is_malignant, prevalence)

    def find_threshold(p_label: Floats, is_correct: Mask) -> float | None:
        for threshold in CONFIDENCE_THRESHOLDS:
            if not (total := weights[selected := p_label >= threshold].sum()):
                break
            correct = total * np.average(is_correct[selected], weights=adjusted_weights[selected])
            # Laplace smoothing, so that a few correct predictions are not enough.
            if (correct + 1) / (total + 2) >= CONFIDENT_ACCURACY:
                return threshold
        return None

    benign = find_threshold(1 - p_malignant, ~is_malignant)
    return ConfidentRanges(
        benign_up_to=benign and round(1 - benign, 2),
        malignant_from=find_threshold(p_malignant, is_malignant),
    )


def list_calibration_candidates(card: ModelCard, calibrate: bool) -> list[ModelCard]:
    """Return a grid of calibrations, for sites that can send losses but not logits."""
    if not calibrate:
        return [card]
    biases = np.linspace(-3, 3, 21) if card.logit_count == 1 else [0.0]
    return [
        card.model_copy(update={"calibration": Calibration(scale=scale, bias=bias)})
        for scale in np.geomspace(1 / 4, 4, 13)
        for bias in biases
    ]


def compute_candidate_losses(
    cards: list[ModelCard], tile_logits: list[Floats], labels: Labels
) -> list[float]:
    tiles = label_tiles(cards[0], tile_logits, labels)
    targets = _compute_soft_targets(cards[0], tiles)
    return [_compute_loss(card, tiles, targets) for card in cards]


def _compute_soft_targets(card: ModelCard, tiles: LabeledTiles) -> Floats:
    """Return Platt's smoothed targets, which prevent overconfidence on a small separable set."""
    smoothing = 1 / (np.bincount(tiles.labels, tiles.weights)[tiles.labels] + 2)
    targets = np.tile((smoothing / (len(card.class_names) - 1))[:, None], len(card.class_names))
    targets[np.arange(len(smoothing)), tiles.labels] = 1 - smoothing
    return targets


def _compute_loss(card: ModelCard, tiles: LabeledTiles, targets: Floats) -> float:
    by_tile = -(targets * to_log_probabilities(card, tiles.logits)).sum(axis=1)
    return float(np.average(by_tile, weights=tiles.weights))


def calibrate_and_evaluate(
    card: ModelCard, tile_logits: list[Floats], labels: Labels, calibrate: bool
) -> ModelCard:
    """Add the calibration, confident ranges and ROC AUC on held-out images to the card."""
    if calibrate:
        card = calibrate_card(card, tile_logits, labels)
    card = add_confident_ranges(card, label_tiles(card, tile_logits, labels))
    predictions = Predictions(labels, pool_probabilities(card, tile_logits))
    roc_auc = predictions.compute_roc_auc(np.ones(len(labels)))
    return add_chance_test(
        card, roc_auc, np.bincount(labels).tolist(), len(set(predictions.predicted)) == 1
    )
