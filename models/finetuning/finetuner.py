"""Fine-tune heads on labeled samples, using reference embeddings to limit forgetting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from models.bundle.class_labels import BinaryLabel
from models.bundle.probabilities import Floats, to_malignant_log_odds, to_p_malignant
from models.errors import ModelError
from models.finetuning.head import Head
from models.finetuning.samples import (
    LabeledSample,
    SampleFolds,
    assign_folds,
    concatenate_embeddings,
    repeat_per_tile,
    resolve_bag_weights,
)
from models.finetuning.solver import HeadSolver

# A reference is confident in a label from the first probability. An underconfident model seldom
# reaches it, so the upper half of its predictions counts too, down to the second.
_CONFIDENT_PROBABILITY, _MIN_CONFIDENT_PROBABILITY = 0.75, 0.6
MAX_FLIP_RATE: dict[BinaryLabel, float] = {"malignant": 0.02, "benign": 0.05}
_REFERENCE_FOLDS = 3
_MAX_REWEIGHTINGS, _REWEIGHTING_FACTOR = 3, 4


def _select_confident(p_label: Floats) -> np.ndarray:
    predicted = p_label[p_label >= 0.5]
    median = np.median(predicted) if len(predicted) else _CONFIDENT_PROBABILITY
    return p_label >= np.clip(median, _MIN_CONFIDENT_PROBABILITY, _CONFIDENT_PROBABILITY)


@dataclass(frozen=True)
class ReferencePredictions:
    """The references' `p_malignant`. Each value of `after` is from a fit that excluded it."""

    before: Floats
    after: Floats

    def select_confident(self, label: BinaryLabel) -> np.ndarray:
        return _select_confident(self.before if label == "malignant" else 1 - self.before)

    def compute_flip_rate(self, label: BinaryLabel) -> float:
        """Return the fraction of the references confident in `label` whose label changed."""
        is_flipped = (self.after[self.select_confident(label)] >= 0.5) != (label == "malignant")
        return float(is_flipped.mean()) if len(is_flipped) else 0.0

    def is_forgetting(self, label: BinaryLabel) -> bool:
        return self.compute_flip_rate(label) > MAX_FLIP_RATE[label]


@dataclass(frozen=True)
class FinetuneResult:
    """The outcome of fine-tuning one model."""

    base: Head
    head: Head
    references: ReferencePredictions
    constrained_labels: list[BinaryLabel]  # labels whose references had to be upweighted
    tile_weights: Floats  # per sample tile; 0 for the unlabeled tiles of a bag
    folds: SampleFolds
    held_out_logits: Floats  # out-of-fold, per sample tile; NaN if never held out


def finetune_heads(
    heads: Sequence[Head],
    references: Sequence[Floats],
    samples: Sequence[LabeledSample],
    new_classes: Mapping[str, BinaryLabel] | None = None,
) -> list[FinetuneResult]:
    """Fine-tune each head. `references` has each model's embeddings whose output must persist."""
    if not samples:
        raise ModelError("there is no mark to learn from")
    folds = assign_folds(samples)
    return [
        _finetune_head(
            head, head.add_classes(new_classes or {}), model_references, samples, model_index, folds
        )
        for model_index, (head, model_references) in enumerate(zip(heads, references, strict=True))
    ]


def _finetune_head(
    base: Head,
    start: Head,
    references: Floats,
    samples: Sequence[LabeledSample],
    model_index: int,
    folds: SampleFolds,
) -> FinetuneResult:
    p_before, embeddings = (
        base.compute_p_malignant(references),
        concatenate_embeddings(samples, model_index),
    )
    if not (_select_confident(p_before).any() or any(sample.is_malignant for sample in samples)):
        raise ModelError(
            f"{base.card.name} has no anchors of tumour, so benign marks alone could make it call "
            "everything benign; mark some tumour too, or add results of slides with tumour that it "
            "maps well"
        )
    solver = HeadSolver(base, start, references, samples, model_index)
    reference_weights = np.ones(len(references))

    def fit_and_score(tile_weights: Floats) -> Floats:
        head = solver.solve(tile_weights, reference_weights)
        return to_malignant_log_odds(head.card, head.compute_logits(embeddings))

    def resolve_bags(tile_weights: Floats) -> Floats:
        return resolve_bag_weights(samples, tile_weights, fit_and_score)

    tile_weights = resolve_bags(solver.uniform_weights)
    constrained_labels: list[BinaryLabel] = []
    for attempt in range(_MAX_REWEIGHTINGS + 1):
        p_after = _cross_validate_references(solver, references, tile_weights, reference_weights)
        predictions = ReferencePredictions(p_before, p_after)
        forgotten = [label for label in MAX_FLIP_RATE if predictions.is_forgetting(label)]
        if not forgotten or attempt == _MAX_REWEIGHTINGS:
            break
        for label in forgotten:
            reference_weights[predictions.select_confident(label)] *= _REWEIGHTING_FACTOR
        constrained_labels = sorted({*constrained_labels, *forgotten})

    held_out = np.full((len(embeddings), start.card.logit_count), np.nan, np.float32)
    for fold in range(folds.count):
        is_held_out = repeat_per_tile(samples, folds.indices == fold)
        fold_head = solver.solve(
            resolve_bags(solver.uniform_weights * ~is_held_out), reference_weights
        )
        held_out[is_held_out] = fold_head.compute_logits(embeddings[is_held_out])
    head = solver.solve(tile_weights, reference_weights)
    return FinetuneResult(
        base, head, predictions, constrained_labels, tile_weights, folds, held_out
    )


def _cross_validate_references(
    solver: HeadSolver, references: Floats, tile_weights: Floats, reference_weights: Floats
) -> Floats:
    """Predict out of fold, since a head has enough parameters to overfit the references."""
    p_malignant = np.empty(len(references))
    for fold in range(min(_REFERENCE_FOLDS, len(references))):
        is_held_out = np.arange(len(references)) % _REFERENCE_FOLDS == fold
        fold_weights = reference_weights * ~is_held_out * _REFERENCE_FOLDS / (_REFERENCE_FOLDS - 1)
        p_malignant[is_held_out] = solver.solve(tile_weights, fold_weights).compute_p_malignant(
            references[is_held_out]
        )
    return p_malignant


def get_held_out_p_malignant(result: FinetuneResult) -> Floats:
    with np.errstate(invalid="ignore"):
        return to_p_malignant(result.head.card, result.held_out_logits)
