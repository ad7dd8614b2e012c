"""Build the card, confidence bounds and reference embeddings of a fine-tuned model.

None of them identifies a patient, a slide or a file.

The base model's ranges were measured for its own head, so they can only narrow. They carry over as
far as the new head is confident on the same reference embeddings. Samples of a label also raise its
probability on tissue unlike any reference, so that label stays confident only if held-out samples
of the other label have tested it.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from models.bundle.card import ConfidentRanges, Int8Validation, ModelCard, OodConfig
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import MAX_REFERENCES, ReferenceEmbeddings
from models.finetuning.finetuner import FinetuneResult, get_held_out_p_malignant
from models.finetuning.head import Head
from models.finetuning.samples import (
    LabeledSample,
    SampleKind,
    concatenate_embeddings,
    repeat_per_tile,
)
from models.training.calibration import CONFIDENCE_THRESHOLDS, CONFIDENT_ACCURACY

MIN_OPPOSING_SAMPLES = 5

MAX_NEW_REFERENCES = 256
_MAX_ADDED_REFERENCES = MAX_REFERENCES  # over all fine-tuning runs of a model
_TITLES: dict[SampleKind, str] = {
    "outline": "outline", "edit": "edited region", "slide": "slide label", "image": "image",
}  # fmt: skip
_LIMITATION = (
    "Its head was taught after training, so figures for the model that it started from do not hold "
    "for it. Validate it on patients that it was not taught from."
)


def narrow_confident_ranges(
    result: FinetuneResult, samples: Sequence[LabeledSample]
) -> ConfidentRanges | None:
    if (base := result.base.card.sure) is None:
        return None
    benign_from = None if base.benign_up_to is None else round(1 - base.benign_up_to, 6)
    benign = _find_threshold(result, samples, False, benign_from)
    return ConfidentRanges(
        benign_up_to=benign and round(1 - benign, 6),
        malignant_from=_find_threshold(result, samples, True, base.malignant_from),
        models=base.models,
    )


def _find_threshold(
    result: FinetuneResult,
    samples: Sequence[LabeledSample],
    is_malignant: bool,
    base_bound: float | None,
) -> float | None:
    """Return the lowest probability at which the label is confident, or None."""
    if base_bound is None:
        return None

    def to_p_label(p_malignant: Floats) -> Floats:
        return p_malignant if is_malignant else 1 - p_malignant

    p_samples = to_p_label(get_held_out_p_malignant(result))
    has_label = repeat_per_tile(
        samples, [sample.is_malignant == is_malignant for sample in samples]
    )
    is_explicit = repeat_per_tile(samples, [sample.kind != "unchanged" for sample in samples])
    weights = result.tile_weights * (is_explicit & np.isfinite(p_samples))
    opposing = np.unique(
        repeat_per_tile(samples, np.arange(len(samples)))[(weights > 0) & ~has_label]
    )
    if has_label.any() and len(opposing) < MIN_OPPOSING_SAMPLES:
        return None
    # Balance the labels, or the majority one would be confident through its frequency alone.
    totals = np.bincount(has_label, weights, 2)
    weights = weights / np.where(totals > 0, totals, 1)[has_label.astype(int)]
    was_confident = to_p_label(result.references.before) >= base_bound
    for bound in (
        base_bound,
        *(candidate for candidate in CONFIDENCE_THRESHOLDS if candidate > base_bound),
    ):
        reference_hits = was_confident[to_p_label(result.references.after) >= bound]
        confident_weights = weights * (p_samples >= bound)
        # If only the other label has samples, the error is the fraction of them given this label.
        allowed_error = (1 - CONFIDENT_ACCURACY) * (
            confident_weights.sum() if has_label.any() else 1
        )
        samples_agree = confident_weights[~has_label].sum() <= allowed_error
        if len(reference_hits) and reference_hits.mean() >= CONFIDENT_ACCURACY and samples_agree:
            return bound
    return None


def describe_samples(samples: Sequence[LabeledSample]) -> str:
    """Format counts as in `10 benign outlines, 1 malignant slide label`."""
    counts = Counter(f"{m.label} {_TITLES[m.kind]}" for m in samples if m.kind in _TITLES)
    return ", ".join(f"{n:,} {title}{'s' * (n != 1)}" for title, n in sorted(counts.items()))


def get_original_name(card: ModelCard) -> str:
    """Return the model's name from before its first fine-tuning."""
    return card.training.get("teaching", {}).get("first_name", card.name)


def create_finetuned_card(
    name: str,
    result: FinetuneResult,
    samples: Sequence[LabeledSample],
    metrics: dict[str, Any],
    about: dict[str, Any],
) -> ModelCard:
    """Return the new card. `about` has descriptive fields, whose lists extend the base card's."""
    base, description = result.base.card, describe_samples(samples)
    training = {
        "started_from": base.model_dump(include={"name", "weights_sha256", "training"}),
        "teaching": {"first_name": get_original_name(base), "marks": description, **metrics},
    }
    if base.training.get("recipe", {}).get("whole_images"):  # it says how images are read
        training["recipe"] = {"whole_images": True}
    changes = {
        "name": name,
        "encoder_sha256": base.encoder_sha256 or base.weights_sha256,
        "sure": narrow_confident_ranges(result, samples),
        "int8": base.int8 and _scale_int8_margin(base.int8, result.base, result.head),
        "training": training,
        "training_data": [
            *about.get("training_data", [f"Taught from {description}"]),
            *base.training_data,
        ],
        "metrics": {},
        "limits": list(dict.fromkeys([_LIMITATION, *about.get("limits", []), *base.limits])),
    }
    return result.head.card.model_copy(update=about | changes)


def _scale_int8_margin(int8: Int8Validation, base: Head, finetuned: Head) -> Int8Validation:
    """Scale the error margin, since quantization errors grow with the head's weights."""

    def compute_gain(head: Head) -> float:
        rows, is_malignant = head.class_rows[:, :-1], np.array(head.card.is_malignant)
        return float(np.linalg.norm(rows[is_malignant, None] - rows[~is_malignant], axis=-1).max())

    return Int8Validation(
        ranges=int8.ranges,
        margin=int8.margin * max(1, compute_gain(finetuned) / (compute_gain(base) or 1)),
    )


def extend_references(
    card: ModelCard,
    references: Floats,
    result: FinetuneResult,
    samples: Sequence[LabeledSample],
    model_index: int,
) -> tuple[ModelCard, ReferenceEmbeddings | None]:
    """Add sample tiles to the references, so they are in distribution and later fits keep them."""
    if card.familiarity is None:
        return card, None
    rng, weights = np.random.default_rng(0), result.tile_weights
    count = min(MAX_NEW_REFERENCES, int(np.count_nonzero(weights)))
    indices = rng.choice(len(weights), count, replace=False, p=weights / weights.sum())
    previous = rng.permutation(references[MAX_REFERENCES:])[: _MAX_ADDED_REFERENCES - count]
    new = concatenate_embeddings(samples, model_index)[indices]
    extended = ReferenceEmbeddings(np.concatenate([references[:MAX_REFERENCES], previous, new]))
    ood_config = OodConfig(
        max_distance=card.familiarity.max_distance
        * extended.compute_scale_ratio(ReferenceEmbeddings(references)),
        anchors_sha256=hashlib.sha256(extended.to_bytes()).hexdigest(),
    )
    return card.model_copy(update={"familiarity": ood_config}), extended
