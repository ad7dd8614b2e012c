"""The tables, plots and warnings that `validate` reports."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from models.bundle.class_labels import BinaryLabel
from models.errors import format_list
from slidemaps.results.cohort import describe_mixed_settings, find_duplicate_slides
from slidemaps.results.summary import Summary
from slidemaps.validation.cohort_metrics import Json, Study
from slidemaps.validation.ground_truth import count_unknown_labels
from slidemaps.validation.segmentation_metrics import (
    FALSE_POSITIVE_RATES,
    LesionRecord,
    OverlapAreas,
    compute_overlap_metrics,
)
from slidemaps.validation.slide_metrics import AgreementAreas, ValidationSettings

if TYPE_CHECKING:
    import pandas as pd

_MAX_LISTED_CLASSES = 10

Table = tuple[list[str], list[list[Any]]]

METRIC_TITLES = {
    "dice": "Dice",
    "iou": "IoU",
    "sensitivity": "Sensitivity by area",
    "specificity": "Specificity by area",
    "precision": "Precision by area",
    "sensitivity_with_unscored": "Sensitivity with unscored tumour",
    "froc": "Lesion FROC",
    **{
        f"{unit}_{name}": f"{title} by {unit}"
        for unit in ("slide", "patient")
        for name, title in (
            ("roc_auc", "ROC AUC"),
            ("sensitivity", "Sensitivity"),
            ("specificity", "Specificity"),
        )
    },
}
_COMPARISON_COLUMNS = [
    "paired_value",
    "paired_other",
    "difference",
    "difference_low_95",
    "difference_high_95",
]
_DECIMALS = 4

Curves = Mapping[str, tuple[np.ndarray, ...]]


def collect_annotation_classes(study: Study) -> dict[str, BinaryLabel | None]:
    return {
        name: m
        for slide_metrics in study.slide_metrics
        for name, m in slide_metrics.classes.items()
    }


def iter_study_warnings(
    study: Study,
    metrics: Json,
    settings: ValidationSettings,
    leaked_slides: Mapping[str, Sequence[str]],
) -> Iterator[str]:
    """Yield the warnings. `leaked_slides` maps a run's description to its training slides."""
    if metrics["partial_outlines"]:
        yield describe_partial_annotations(metrics)
    for run, names in leaked_slides.items():
        if names:
            yield (
                f"A model of {run} was trained or tuned on {len(names)} of these slides, or on "
                f"their patients, so its figures are flattered: {format_list(names)}."
            )
    outcomes = {case.slide.name: case.result.outcome for case in study.cases}
    yield from describe_mixed_settings(outcomes.values())
    if duplicates := find_duplicate_slides(outcomes):
        pairs = [f"{name} of {first}" for name, first in duplicates.items()]
        yield f"Some slides are exact copies, and each counts: {format_list(pairs)}."
    if settings.has_annotations:
        yield from _iter_annotation_warnings(study, metrics["outlines"], settings)
    yield from _iter_diagnosis_warnings(study, metrics["diagnoses"])
    if comparison := metrics["against"]:
        yield from _iter_comparison_warnings(study, comparison)
    if metrics["outlines"] or metrics["diagnoses"]:
        unit = metrics["interval_unit"]
        if not any(metrics["intervals_95"].values()):
            yield f"Too few {unit}s for intervals: these figures may not hold for others."
        elif unit != "patient":
            yield "A slide of no known patient counts as a patient, so intervals may be too narrow."


def describe_partial_annotations(metrics: Json) -> str:
    causes, annotated = (metrics["partial_outlines"][key] for key in ("slides", "only_annotated"))
    name = "dice" if None not in (metrics["dice"], annotated["dice"]) else "specificity"
    default_value, annotated_value = (
        "undefined" if values[name] is None else f"{values[name]:.3f}"
        for values in (metrics, annotated)
    )
    return (
        f"The outlines appear to be partial on {format_list(list(causes))}: "
        f"{'; '.join(dict.fromkeys(causes.values()))}. {METRIC_TITLES[name]} is {default_value} "
        f"with all other tissue taken as benign, and {annotated_value} within the outlines. Unless "
        "every tumour is outlined, add --only-annotated, and ignore the suggested threshold."
    )


def _iter_annotation_warnings(
    study: Study, annotation_metrics: Json | None, settings: ValidationSettings
) -> Iterator[str]:
    pairs = list(zip(study.cases, study.slide_metrics, strict=True))
    if unannotated := [
        case.slide.name
        for case, slide_metrics in pairs
        if not (slide_metrics.annotation_metrics or slide_metrics.error)
    ]:
        names = format_list(unannotated)
        yield f"{len(unannotated)} slides have no outlines, and are in no area or FROC: {names}."
    if unknown := [
        repr(name) for name, label in collect_annotation_classes(study).items() if not label
    ]:
        yield (
            "Outlines of these classes are not judged: "
            f"{format_list(unknown, _MAX_LISTED_CLASSES)}. "
            "Give each with --malignant or --benign."
        )
    if not annotation_metrics:
        return
    if unscored_mm2 := annotation_metrics["unscored_tumour_mm2"]:
        yield (
            f"{unscored_mm2:.3g} mm² of outlined tumour was never scored. Dice and sensitivity "
            "leave it out; sensitivity_with_unscored and FROC count it as missed."
        )
    on_tissue_mm2 = (
        annotation_metrics["true_positive_mm2"]
        + annotation_metrics["false_negative_mm2"]
        + unscored_mm2
    )
    if annotation_metrics["outlined_glass_mm2"] > on_tissue_mm2:
        yield (
            "Most of the outlined tumour lies where no tissue was found. Check in the error maps "
            "that the outlines were drawn on these slides."
        )
    if settings.only_annotated and annotation_metrics["lesions"]:
        yield "Only outlined tissue can hold a false positive, so FROC is flattered."


def _iter_diagnosis_warnings(study: Study, diagnoses: Json | None) -> Iterator[str]:
    if unknown := count_unknown_labels(study.cases):
        yield (
            f"{unknown.total()} slides have labels of unknown meaning, and are in no ROC: "
            f"{format_list(list(map(repr, unknown)), _MAX_LISTED_CLASSES)}. "
            "Give each with --malignant or --benign."
        )
    if unscored := [
        prediction.name
        for prediction in study.predictions.slide_predictions
        if prediction.truth and not prediction.call
    ]:
        names = format_list(unscored)
        yield f"{len(unscored)} slides have no score, and are in no ROC: {names}."
    if not diagnoses:
        return
    if unlabelled := [case.slide.name for case in study.cases if not case.label]:
        names = format_list(unlabelled)
        yield f"{len(unlabelled)} slides have no label, and are in no ROC: {names}."
    if diagnoses["score"] != "slide_score":
        yield (
            "Results of format 1 have no slide score, so every slide is ranked by its largest "
            "malignant region, and called malignant if it has any; `run --overwrite` scores them."
        )


def _iter_comparison_warnings(study: Study, comparison: Json) -> Iterator[str]:
    finished = [case for case in study.cases if isinstance(case.result.outcome, Summary)]
    if unpaired := [case.slide.name for case in finished if not case.comparison]:
        names = format_list(unpaired)
        yield f"The other run lacks {len(unpaired)} slides, which are not compared: {names}."
    if comparison["score"] != "slide_score" and study.predictions.by_unit["slide"].predictions:
        yield "One run is of format 1, so both are compared by their largest malignant regions."


class ValidationResult(dict[str, Any]):
    """The result of `slidemaps.validate`: a dict with the content of metrics.json.

    Metrics such as `"dice"` and `"slide_roc_auc"` are None where the ground truth does not define
    them. `"intervals_95"` holds their intervals, `"warnings"` the caveats, and `"errors"` the cause
    for each slide that could not be evaluated.
    """

    @property
    def table(self) -> "pd.DataFrame":
        """One row per metric, with its interval and sample size, as in table.csv."""
        import pandas as pd

        columns, rows = build_metrics_table(self)
        return pd.DataFrame(rows, columns=columns)

    def _repr_html_(self) -> str:
        from slidemaps.api import format_table

        return format_table(self.table, self["warnings"])


def build_metrics_table(metrics: Json) -> Table:
    """Build table.csv: each defined metric, with its interval and sample size."""
    comparison, partial, rows = metrics["against"], metrics["partial_outlines"], []
    for name, title in METRIC_TITLES.items():
        if metrics[name] is None:
            continue
        values = [metrics[name], *(metrics["intervals_95"][name] or [None] * 2)]
        compared: list[float | None] = [None] * len(_COMPARISON_COLUMNS) if comparison else []
        if pair := comparison and comparison["figures"].get(name):
            compared = [pair["this"], pair["other"], pair["difference"]]
            compared += pair["interval_95"] or [None] * 2
        rows.append(
            [
                title,
                *_round_values(values),
                *_get_sample_size(metrics, name),
                *_round_values(compared),
                *_round_values([partial["only_annotated"].get(name)] if partial else []),
            ]
        )
    return [
        "figure",
        "value",
        "low_95",
        "high_95",
        "n",
        "of",
        *(_COMPARISON_COLUMNS if comparison else []),
        *(["value_only_annotated"] if partial else []),
    ], rows


def _round_values(values: list[float | None]) -> list[float | None]:
    return [None if value is None else round(value, _DECIMALS) for value in values]


def _get_sample_size(metrics: Json, name: str) -> tuple[int, str]:
    unit, _, metric = name.partition("_")
    if name == "froc":
        return metrics["outlines"]["lesions"], "lesions"
    if unit not in ("slide", "patient"):
        return metrics["outlines"]["slides"], "slides"
    diagnoses = metrics["diagnoses"][f"by_{unit}"]
    if label := {"sensitivity": "malignant", "specificity": "benign"}.get(metric):
        return sum(diagnoses["confusion"][label].values()), f"{label} {unit}s"
    return diagnoses["count"], f"{unit}s"


def build_slide_table(study: Study, training_splits: Mapping[str, str | None]) -> Table:
    """Build by-slide.csv. `training_splits` has the split of each slide or its patient."""
    ratios = list(compute_overlap_metrics(np.zeros(5)))
    columns = ["slide", "patient", "label", "truth", "score", "call", "threshold", *ratios]
    columns += [*OverlapAreas._fields, "lesions", "lesions_found", "false_positives"]
    if study.paired_predictions:
        columns += ["paired_dice", "paired_other_dice", "other_score", "other_call"]
        columns += AgreementAreas._fields
    columns += ["seen_in_training", "error", "notes"]
    rows = []
    for index, (case, slide_metrics) in enumerate(
        zip(study.cases, study.slide_metrics, strict=True)
    ):
        outcome = case.result.outcome
        row = study.predictions.slide_predictions[index]._asdict() | {
            "slide": case.slide.name,
            "patient": case.slide.patient,
            "label": case.label,
            "threshold": outcome.threshold if isinstance(outcome, Summary) else None,
            "seen_in_training": training_splits.get(case.slide.name),
            "error": slide_metrics.error,
            "notes": " ".join(slide_metrics.warnings),
        }
        if slide_metrics.annotation_metrics:
            areas, detections = slide_metrics.annotation_metrics
            row |= compute_overlap_metrics(np.array(areas)) | areas._asdict()
            row["lesions"], row["lesions_found"] = (
                detections.lesion_count,
                len(detections.true_positives),
            )
            row["false_positives"] = len(detections.false_positives)
        if slide_metrics.agreement:
            other = study.paired_predictions[1].slide_predictions[index]
            row |= slide_metrics.agreement._asdict() | {
                "other_score": other.score,
                "other_call": other.call,
            }
        if slide_metrics.paired:
            row["paired_dice"], row["paired_other_dice"] = (
                compute_overlap_metrics(np.array(side.areas))["dice"]
                for side in slide_metrics.paired
            )
        rows.append([row.get(column) for column in columns])
    return columns, rows


def build_patient_table(study: Study) -> Table:
    rows = [
        [prediction.name, prediction.truth, prediction.score, prediction.call]
        for prediction in study.predictions.patient_predictions
    ]
    return ["patient", "truth", "score", "call"], rows


LESION_COLUMNS = ["slide", *LesionRecord._fields]


def iter_lesion_rows(study: Study) -> Iterator[list[Any]]:
    for case, slide_metrics in zip(study.cases, study.slide_metrics, strict=True):
        yield from ([case.slide.name, *record] for record in slide_metrics.lesion_records)


def plot_slide_roc(curves: Curves) -> Figure:
    figure = _plot_curves(curves, "ROC curve", "False positive rate", "True positive rate")
    figure.axes[0].plot([0, 1], [0, 1], ":", color="grey")
    return figure


def plot_froc(curves: Curves) -> Figure:
    # Extend each curve horizontally after its last detection, as the FROC score does.
    max_rate = max(FALSE_POSITIVE_RATES)
    extended = {
        name: (
            np.append(rates, max(max_rate, rates[-1])),
            np.append(sensitivities, sensitivities[-1]),
        )
        for name, (rates, sensitivities) in curves.items()
    }
    figure = _plot_curves(
        extended, "FROC curve", "False positives per slide", "Share of lesions found"
    )
    figure.axes[0].set_xlim(-0.1, max_rate)
    return figure


def _plot_curves(curves: Curves, title: str, x_title: str, y_title: str) -> Figure:
    figure = Figure(figsize=(5, 4.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for index, (name, (x, y, *_)) in enumerate(curves.items()):
        axes.plot(x, y, "--" if index % 2 else "-", label=name)  # so that none hides another
    axes.set(title=title, xlabel=x_title, ylabel=y_title, ylim=(-0.02, 1.02))
    axes.legend(loc="lower right")
    return figure
