"""Fine-tune heads on a training set, and evaluate them before and after. No files are written."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from explain.ensemble import DEFAULT_THRESHOLD, Ensemble
from models.bundle.card import ModelCard
from models.bundle.class_labels import (
    LABELS,
    BinaryLabel,
    ClassLabelMapping,
    describe_labels,
    normalize_class_name,
)
from models.bundle.loader import Bundle, require_same_field_of_view
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import ReferenceEmbeddings
from models.data.datasets import LabeledImage
from models.errors import ModelError, format_list
from models.finetuning.card_update import (
    MIN_OPPOSING_SAMPLES,
    create_finetuned_card,
    describe_samples,
    extend_references,
)
from models.finetuning.finetuner import FinetuneResult, finetune_heads
from models.finetuning.head import Head
from models.finetuning.samples import LabeledSample, concatenate_embeddings, get_tile_slices
from models.finetuning.solver import find_contradictions
from models.metrics import Predictions
from models.threads import limit_blas_threads
from slidemaps.corrections.annotations import MIN_COVERAGE
from slidemaps.corrections.training_set import TrainingSet, predict_with_heads
from slidemaps.modeling.tile_labels import TileLabeler
from slidemaps.results import layout
from wsi.errors import SlideError

log = logging.getLogger(__name__)

_MAX_CONTRADICTION_CANDIDATES = 500  # each is compared with every other sample


class SampleScores(NamedTuple):
    """A bag's mean top-tile probability, or else the fraction of tiles predicted malignant."""

    place: str
    kind: str
    label: str
    tiles: int
    before: float
    held_out: float  # NaN if never held out
    after: float

    def get_accuracy(self, stage: str) -> float:
        score = getattr(self, stage)
        if self.kind in ("slide", "image") and np.isfinite(score):
            score = float(score >= DEFAULT_THRESHOLD)
        return score if self.label == "malignant" else 1 - score


def score_samples(
    samples: Sequence[LabeledSample], results: Sequence[FinetuneResult]
) -> list[SampleScores]:
    embeddings = [concatenate_embeddings(samples, model) for model in range(len(results))]
    finetuned = Ensemble([result.head.card for result in results])
    p_by_stage = (
        predict_with_heads([result.base for result in results], embeddings).malignant,
        finetuned.compute_probabilities([result.held_out_logits for result in results]).malignant,
        predict_with_heads([result.head for result in results], embeddings).malignant,
    )
    return [
        SampleScores(
            m.location, m.kind, m.label, len(m), *(_score_sample(m, p[tiles]) for p in p_by_stage)
        )
        for m, tiles in zip(samples, get_tile_slices(samples), strict=True)
    ]


def _score_sample(sample: LabeledSample, p_malignant: Floats) -> float:
    if np.isnan(p_malignant).any():
        return np.nan
    if sample.kind in ("slide", "image"):
        return round(float(np.sort(p_malignant)[-sample.top_tile_count :].mean()), 6)
    return round(float(Ensemble.is_malignant(p_malignant, DEFAULT_THRESHOLD).mean()), 6)


def compute_sample_metrics(
    samples: Sequence[LabeledSample], scores: Sequence[SampleScores], result: FinetuneResult
) -> dict[str, Any]:
    """Return aggregate metrics. They contain no names, so a card can store them."""
    accuracy = {}
    for label in LABELS:
        if label_scores := [
            row for row in scores if row.label == label and row.kind != "unchanged"
        ]:
            accuracy[label] = {"marks": len(label_scores)} | {
                stage: _round_finite(np.mean([row.get_accuracy(stage) for row in label_scores]))
                for stage in ("before", "held_out", "after")
            }
    bags = [row for row in scores if row.kind in ("slide", "image")]
    return {
        "cross_validated_by": _get_fold_unit(samples, result),
        "right": accuracy,
        "roc_auc": {stage: _compute_roc_auc(bags, stage) for stage in ("before", "held_out")},
    }


def _get_fold_unit(samples: Sequence[LabeledSample], result: FinetuneResult) -> str | None:
    if not result.folds.is_grouped:
        return "mark" if result.folds.count else None
    units = {sample.group.partition(" ")[0] for sample in samples}
    return next(unit for unit in ("image", "slide", "patient") if unit in units)


def _compute_roc_auc(scores: Sequence[SampleScores], stage: str) -> float | None:
    p_malignant = np.array([getattr(row, stage) for row in scores])
    ground_truth = np.array([row.label == "malignant" for row in scores], np.int64)
    if len(set(ground_truth)) < 2 or np.isnan(p_malignant).any():
        return None
    predictions = Predictions(ground_truth, np.column_stack([1 - p_malignant, p_malignant]))
    return _round_finite(predictions.compute_roc_auc(np.ones(len(ground_truth))))


def compute_reference_metrics(result: FinetuneResult) -> dict[str, Any]:
    predictions = result.references
    metrics: dict[str, Any] = {}
    for label in LABELS:
        count = int(predictions.select_confident(label).sum())
        metrics[label] = {
            "anchors": count,
            "kept": _round_finite(1 - predictions.compute_flip_rate(label)) if count else None,
        }
    return metrics


def _round_finite(value: float | np.floating) -> float | None:
    return round(float(value), 4) if np.isfinite(value) else None


def iter_sample_warnings(
    samples: Sequence[LabeledSample], scores: Sequence[SampleScores], references: Sequence[Floats]
) -> Iterator[str]:
    explicit = [(i, row) for i, row in enumerate(scores) if row.kind != "unchanged"]
    train_errors = [i for i, row in explicit if row.get_accuracy("after") < 0.5]
    held_out_errors = [i for i, row in explicit if row.get_accuracy("held_out") < 0.5]
    candidates = list(dict.fromkeys(train_errors + held_out_errors))[:_MAX_CONTRADICTION_CANDIDATES]
    if pairs := find_contradictions(samples, candidates, references):
        named = [
            " and ".join(f"{samples[i].location} ({samples[i].label})" for i in p) for p in pairs
        ]
        yield (
            f"Some marks contradict each other, since they give tissue that looks the same both "
            f"labels: {format_list(named)}. Check them."
        )
    if train_errors:
        yield (
            f"The taught model still disagrees with {len(train_errors)} of {len(explicit)} marks: "
            f"{format_list([samples[i].location for i in train_errors])}. They go against other "
            "marks or its anchors; check them, and if they are right, mark more like them."
        )


def iter_forgetting_warnings(result: FinetuneResult) -> Iterator[str]:
    name, predictions = result.base.card.name, result.references
    if result.base.card.familiarity is None:
        fallback = (
            f"{len(predictions.before):,} tiles of your unmarked slides stood in for them"
            if len(predictions.before)
            else "only your marks hold it"
        )
        yield f"{name} has no anchors, so what it forgets elsewhere cannot be measured; {fallback}."
    if predictions.is_forgetting("malignant"):
        yield (
            f"These marks cost known tumour: {name} now misses "
            f"{predictions.compute_flip_rate('malignant'):.0%} of its tumour anchors. Check that "
            "no tumour is marked benign."
        )
    elif "malignant" in result.constrained_labels:
        yield (
            f"Following these marks in full would cost known tumour, so {name} was held back. "
            "Check that no tumour is marked benign."
        )
    if predictions.is_forgetting("benign"):
        yield (
            f"{name} now calls {predictions.compute_flip_rate('benign'):.0%} of its benign anchors "
            "malignant. Check that the malignant marks hold only tumour."
        )


def iter_confidence_notes(
    results: Sequence[FinetuneResult], finetuned: Sequence[ModelCard]
) -> Iterator[str]:
    """Yield a note per label that is no longer confident in every model of the ensemble."""
    bounds = ("benign_up_to", "malignant_from")
    for label, other, bound in zip(LABELS, LABELS[::-1], bounds, strict=True):
        was_confident, is_confident = (
            all(card.sure and getattr(card.sure, bound) is not None for card in cards)
            for cards in ([result.base.card for result in results], finetuned)
        )
        if was_confident and not is_confident:
            yield (
                f"No {label} call will be sure. That needs at least {MIN_OPPOSING_SAMPLES} {other} "
                "marks that the model gets right when they are held out, and anchors that agree."
            )


@dataclass(frozen=True)
class FinetuneSettings:
    label_mapping: ClassLabelMapping
    keep_classes: bool = False
    suggestion_count: int = 0
    device: str = "auto"
    overwrite: bool = False
    progress: bool = True
    about: dict[str, Any] = field(default_factory=dict)  # for the cards
    held_out: Sequence[LabeledImage] = ()  # also recorded in the provenance

    def create_labeling(self, bases: Sequence[Bundle]) -> TileLabeler:
        keeps_names = self.keep_classes or Ensemble([b.card for b in bases]).has_finer_classes
        return TileLabeler(self.label_mapping, MIN_COVERAGE, preserve_classes=keeps_names)


@dataclass(frozen=True)
class FinetunedModel:
    """A fine-tuned model. Its card has the base model's name until it is saved."""

    result: FinetuneResult
    card: ModelCard
    references: ReferenceEmbeddings | None

    @property
    def head(self) -> Head:
        """The head with the updated card, which has the new confident ranges."""
        return replace(self.result.head, card=self.card)

    def compute_ood_scores(self, embeddings: Floats) -> Floats:
        if self.references is None or self.card.familiarity is None:
            return np.full(len(embeddings), np.nan)
        return self.references.compute_distances(embeddings) / self.card.familiarity.max_distance


@dataclass(frozen=True)
class EnsembleFit:
    training_set: TrainingSet
    models: list[FinetunedModel]
    sample_scores: list[SampleScores]
    metrics: dict[str, Any]  # sample metrics and notes; they name no slide


def require_finetunable(bundles: Sequence[Bundle]) -> None:
    require_same_field_of_view(bundles)
    for card in (bundle.card for bundle in bundles):
        if not card.malignant_classes:
            raise ModelError(
                f"{card.name} has no malignant class, and teaching is about malignancy; train or "
                "import it with --malignant"
            )


@limit_blas_threads()
def fit_heads(training_set: TrainingSet, settings: FinetuneSettings) -> EnsembleFit:
    """Fine-tune and evaluate the heads, adding any warnings to `training_set`."""
    if not training_set.has_samples:
        raise SlideError(
            f"there is nothing to learn from; save outlines classed Benign or Malignant as "
            f"SLIDE/{layout.CORRECTIONS}, edit {layout.REGIONS}, or give --annotations, a "
            "--manifest with a label column, or labelled images"
        )
    samples, references = training_set.samples, training_set.get_references()
    new_classes = _collect_classes(samples) if settings.keep_classes else {}
    if settings.keep_classes and not new_classes:
        training_set.warn("--keep-classes adds no class, since every mark is Benign or Malignant.")
    results = finetune_heads(training_set.get_heads(), references, samples, new_classes)
    scores = score_samples(samples, results)
    sample_metrics, models = compute_sample_metrics(samples, scores, results[0]), []
    for model, result in enumerate(results):
        metrics = sample_metrics | {"anchors": compute_reference_metrics(result)}
        card = create_finetuned_card(
            result.base.card.name, result, samples, metrics, settings.about
        )
        card, extended = extend_references(card, references[model], result, samples, model)
        models.append(FinetunedModel(result, card, extended))
    for warning in (
        *iter_sample_warnings(samples, scores, references),
        *(warning for result in results for warning in iter_forgetting_warnings(result)),
    ):
        training_set.warn(warning)
    notes = list(iter_confidence_notes(results, [model.card for model in models]))
    metrics = {"marks": describe_samples(samples), **sample_metrics, "notes": notes}
    return EnsembleFit(training_set, models, scores, metrics)


def _collect_classes(samples: Sequence[LabeledSample]) -> dict[str, BinaryLabel]:
    """Return each named class once. `Benign` and `Malignant` are labels, not new classes."""
    named = {normalize_class_name(m.class_name): m for m in reversed(samples) if m.class_name}
    classes = {str(m.class_name): m.label for key, m in sorted(named.items()) if key not in LABELS}
    if classes:
        log.info("Classes of the marks: %s.", describe_labels(classes))
    return classes
