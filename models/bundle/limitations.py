"""Derive warnings from a model card: chance-level results, error rates and missing classes."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import BaseModel

from models.bundle.card import ModelCard
from models.bundle.class_labels import (
    LABELS,
    describe_classes,
    get_class_labels,
    infer_binary_label,
)

log = logging.getLogger(__name__)

# One-sided at 0.5%: strict, since the best of several epochs is tested.
_SIGNIFICANT_Z = 2.58
_MIN_USEFUL_AUC = 0.55
_PROMISING_AUC = 0.9
_CHANCE_WARNING = "This model has learnt nothing"

ErrorType = Literal["wrong", "wrong when sure", "missed", "false alarm"]
# The success rates that `evaluate --record-as` stores.
_RECORDED_METRICS: dict[str, ErrorType] = {
    "accuracy": "wrong", "malignant_sensitivity": "missed", "malignant_specificity": "false alarm",
}  # fmt: skip
# The bundled models' metrics are for their ensemble, with keys `TEST SET: metric`.
_PAIR, _TEST_SETS = "the pair", "test sets"
_PAIR_METRICS: dict[str, ErrorType] = {"accuracy": "wrong", "right when sure": "wrong when sure"}


def add_chance_test(
    card: ModelCard, roc_auc: float | None, class_sizes: list[int], is_constant: bool = False
) -> ModelCard:
    """Add the validation ROC AUC to the card, and a limitation if it is at chance level."""
    if roc_auc is None or not math.isfinite(roc_auc):
        return card
    rarest, total = min(class_sizes), sum(class_sizes)
    # The spread of the AUC of random scores (Mann and Whitney).
    null_std = math.sqrt((total + 1) / (12 * rarest * (total - rarest)))
    auc_text = f"its ROC AUC on {total} validation images is {roc_auc:.2f}"
    limits = []
    if is_constant:
        limits = [f"{_CHANCE_WARNING}: it gives all {total} validation images the same class."]
    elif roc_auc < max(_MIN_USEFUL_AUC, 0.5 + _SIGNIFICANT_Z * null_std):
        limits = [
            f"This model may have learnt nothing: {auc_text}, but so few cannot rule out chance."
            if roc_auc >= _PROMISING_AUC
            else f"{_CHANCE_WARNING} that can be shown: {auc_text}, which chance could give."
        ]
    training = card.training | {"validation_roc_auc": roc_auc}
    return card.model_copy(update={"training": training, "limits": [*limits, *card.limits]})


def get_chance_warnings(card: ModelCard) -> list[str]:
    return [limit for limit in card.limits if "learnt nothing" in limit]


class ErrorRate(BaseModel):
    mistake: ErrorType
    kind: str | None = None  # the class that was missed, or that raised the false alarms
    share: float
    interval_95: tuple[float, float] | None = None


class EvaluationRecord(BaseModel):
    """The error rates on one set of test images."""

    tested_on: str
    models: int = 1  # ensemble size
    threshold: float = 0.5
    rates: list[ErrorRate]


def parse_evaluations(card: ModelCard) -> list[EvaluationRecord]:
    """Parse `card.metrics`, which has no schema; entries in an unknown format are skipped."""
    records: list[EvaluationRecord] = []
    for name, metrics in card.metrics.items():
        try:
            if name == _PAIR:
                records += _parse_pair_evaluations(metrics, card.metrics.get(_TEST_SETS, {}))
            else:
                records.append(_parse_recorded_evaluation(name, metrics))
        except (AttributeError, LookupError, TypeError, ValueError):
            continue
    return [record for record in records if record.rates]


def _parse_recorded_evaluation(name: str, metrics: dict[str, Any]) -> EvaluationRecord:
    counts = [f"{metrics[unit]:,} {unit}" for unit in ("images", "patients") if metrics.get(unit)]
    if leaked_count := metrics.get("images_seen_in_training"):
        counts.append(f"{leaked_count:,} of the images were trained on, which flatters")
    intervals = metrics.get("intervals_95", {})
    return EvaluationRecord(
        tested_on=f"{name} ({', '.join(counts)})" if counts else name,
        threshold=metrics.get("threshold", 0.5),
        rates=[
            _to_error_rate(error_type, metrics[metric_name], intervals.get(metric_name))
            for metric_name, error_type in _RECORDED_METRICS.items()
            if metrics.get(metric_name) is not None
        ],
    )


def _parse_pair_evaluations(
    metrics: dict[str, Any], descriptions: dict[str, str]
) -> Iterator[EvaluationRecord]:
    by_set: dict[str, list[ErrorRate]] = {}
    for name, metric in metrics.items():
        test_set, _, metric_name = name.rpartition(": ")
        fraction, interval = metric["value"], metric["interval_95"]
        rates, match = (
            by_set.setdefault(test_set, []),
            re.fullmatch(r"(.+) called malignant", metric_name),
        )
        if metric_name in _PAIR_METRICS:
            rates.append(_to_error_rate(_PAIR_METRICS[metric_name], fraction, interval))
        elif match and infer_binary_label(kind := match[1]) == "malignant":
            rates.append(_to_error_rate("missed", fraction, interval, kind))
        elif match and infer_binary_label(kind) == "benign":
            rates.append(
                ErrorRate(mistake="false alarm", kind=kind, share=fraction, interval_95=interval)
            )
    for name, rates in by_set.items():
        tested_on = f"{descriptions[name]} ({name})" if name in descriptions else name
        yield EvaluationRecord(tested_on=tested_on, models=2, rates=rates)


def _to_error_rate(
    error_type: ErrorType,
    success_rate: float,
    interval: list[float] | None,
    kind: str | None = None,
) -> ErrorRate:
    flipped = (round(1 - interval[1], 4), round(1 - interval[0], 4)) if interval else None
    return ErrorRate(
        mistake=error_type, kind=kind, share=round(1 - success_rate, 4), interval_95=flipped
    )


def get_model_warnings(card: ModelCard) -> list[str]:
    warnings = [f"{card.name}: {warning}" for warning in get_chance_warnings(card)]
    cancers = [
        name
        for name, binary_label in get_class_labels(card).items()
        if binary_label == "benign" and infer_binary_label(name) == "malignant"
    ]
    if cancers:
        warnings.append(
            f"{card.name} counts {', '.join(cancers)} as benign, though that usually means cancer; "
            "if that is wrong, add it to malignant_classes in the model's card.json."
        )
    return warnings


def log_model_classes(cards: Iterable[ModelCard]) -> None:
    """Log each model's warnings, and its binary labels unless its classes are those labels."""
    for card in cards:
        if get_class_labels(card) != dict(zip(LABELS, LABELS, strict=True)):
            log.info("Classes of %s: %s.", card.name, describe_classes(card))
        for warning in get_model_warnings(card):
            log.warning("%s", warning)
