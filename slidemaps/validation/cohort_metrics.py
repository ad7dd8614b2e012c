"""Aggregate per-slide results into metrics.json: area, lesion, slide and patient metrics.

Confidence intervals come from a bootstrap over patients.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np

from explain.ensemble import SlideLabel
from models.bundle.class_labels import LABELS, BinaryLabel
from models.metrics import (
    Predictions,
    RocCurve,
    bootstrap_intervals,
    count_rarest_class_groups,
    to_finite_or_none,
)
from slidemaps.api import SlideResult
from slidemaps.results.cohort import aggregate_slide_labels
from slidemaps.results.summary import Summary
from slidemaps.validation.ground_truth import Case
from slidemaps.validation.segmentation_metrics import (
    FALSE_POSITIVE_RATES,
    FrocCurve,
    OverlapAreas,
    compute_overlap_metrics,
    find_best_threshold,
)
from slidemaps.validation.slide_metrics import AgreementAreas, AnnotationMetrics, SlideMetrics

SLIDE_LABELS = get_args(SlideLabel)

Interval = list[float] | None

Json = dict[str, Any]


class CasePrediction(NamedTuple):
    """The prediction for a slide or a patient. `truth`, `score` and `call` are CSV columns."""

    name: str
    group: str
    truth: BinaryLabel | None
    score: float | None
    call: SlideLabel | None


def has_slide_scores(summaries: Sequence[Summary]) -> bool:
    return all(summary.slide_score is not None for summary in summaries if summary.scored_mm2)


def get_score_and_label(
    summary: Summary, use_slide_scores: bool
) -> tuple[float | None, SlideLabel | None]:
    """Return the slide's score and label, or its largest region's if not `use_slide_scores`."""
    if not summary.scored_mm2:
        return None, None
    if use_slide_scores:
        return summary.slide_score, summary.slide_call
    largest_mm2 = summary.regions.largest_malignant_mm2
    return largest_mm2, "malignant" if largest_mm2 else "benign"


def aggregate_patient_prediction(name: str, slides: Sequence[CasePrediction]) -> CasePrediction:
    """Combine a patient's slides: malignant if any slide is, and benign only if all are."""
    diagnoses = {slide.truth for slide in slides}
    truth: BinaryLabel | None = "benign" if diagnoses == {"benign"} else None
    return CasePrediction(
        name,
        slides[0].group,
        "malignant" if "malignant" in diagnoses else truth,
        max((slide.score for slide in slides if slide.score is not None), default=None),
        aggregate_slide_labels([slide.call for slide in slides]),
    )


class DiagnosisEvaluator:
    """Evaluates the predictions that have a ground truth and a score. Unsure counts as wrong."""

    def __init__(self, predictions: Sequence[CasePrediction]) -> None:
        self.predictions = [
            prediction
            for prediction in predictions
            if prediction.truth and prediction.score is not None
        ]
        self.ground_truth = np.array(
            [prediction.truth == "malignant" for prediction in self.predictions], np.int64
        )
        self.scores = np.array([prediction.score for prediction in self.predictions], float)
        self._label_indices = np.array(
            [SLIDE_LABELS.index(prediction.call or "unsure") for prediction in self.predictions],
            int,
        )
        self._ranking = Predictions(self.ground_truth, np.column_stack([-self.scores, self.scores]))

    def _compute_weighted_confusion(self, weights: np.ndarray) -> dict[str, dict[str, float]]:
        cells = np.bincount(
            self.ground_truth * len(SLIDE_LABELS) + self._label_indices,
            weights,
            2 * len(SLIDE_LABELS),
        )
        rows = zip(LABELS, cells.reshape(2, -1).tolist(), strict=True)
        return {label: dict(zip(SLIDE_LABELS, row, strict=True)) for label, row in rows}

    def compute_confusion(self) -> dict[str, dict[str, int]]:
        """Count the predicted labels for each diagnosis."""
        counts = self._compute_weighted_confusion(np.ones(len(self.ground_truth)))
        return {
            label: {predicted_label: int(n) for predicted_label, n in row.items()}
            for label, row in counts.items()
        }

    def compute_metrics(self, weights: np.ndarray) -> dict[str, float]:
        recall = {
            label: row[label] / total if (total := sum(row.values())) else np.nan
            for label, row in self._compute_weighted_confusion(weights).items()
        }
        return {
            "roc_auc": self._ranking.compute_roc_auc(weights),
            "sensitivity": recall["malignant"],
            "specificity": recall["benign"],
        }

    def compute_roc_curve(self) -> RocCurve | None:
        return self._ranking.compute_roc_curve(label=1)

    def find_best_cutoff(self) -> dict[str, float] | None:
        """Find the score that maximizes sensitivity plus specificity (Youden's index)."""
        if (curve := self.compute_roc_curve()) is None:
            return None
        false_positive_rates, true_positive_rates, scores = curve
        best = int((true_positive_rates - false_positive_rates).argmax())
        if not best:  # no cut-off does better than chance
            return None
        return {
            "score": float(scores[best : best + 2].mean()),  # halfway to the next slide's
            "sensitivity": float(true_positive_rates[best]),
            "specificity": float(1 - false_positive_rates[best]),
        }


@dataclass(frozen=True)
class MetricSet:
    """Metrics as a function of one bootstrap weight per slide or patient."""

    compute: Callable[[np.ndarray], dict[str, float]]
    groups: Sequence[str]
    rarest_class_size: int  # in groups
    proportion_sizes: Mapping[str, int]  # the group count behind each metric in [0, 1]

    def compute_values(self) -> dict[str, float | None]:
        metrics = self.compute(np.ones(len(self.groups)))
        return {name: to_finite_or_none(value) for name, value in metrics.items()}

    def compute_intervals(self) -> dict[str, Interval]:
        return bootstrap_intervals(
            self.compute, self.groups, self.rarest_class_size, self.proportion_sizes
        )

    def subtract(self, other: "MetricSet") -> "MetricSet":
        """Return the paired differences: each bootstrap sample uses the same patients for both."""
        assert self.groups == other.groups

        def compute_differences(weights: np.ndarray) -> dict[str, float]:
            other_metrics = other.compute(weights)
            return {
                name: value - other_metrics[name] for name, value in self.compute(weights).items()
            }

        return MetricSet(
            compute_differences, self.groups, self.rarest_class_size, proportion_sizes={}
        )


def build_annotation_metrics(
    slides: Sequence[AnnotationMetrics], groups: Sequence[str]
) -> MetricSet:
    """Build the area and FROC metrics. Areas are pooled first, so each mm² counts equally."""
    areas_mm2 = np.array([slide.areas for slide in slides]).reshape(-1, len(OverlapAreas._fields))
    froc = FrocCurve([slide.detections for slide in slides]) if slides else None

    def compute_metrics(weights: np.ndarray) -> dict[str, float]:
        score = float(froc.compute_sensitivities(weights).mean()) if froc else np.nan
        return compute_overlap_metrics(weights @ areas_mm2) | {"froc": score}

    tumor_groups = {
        group
        for group, slide in zip(groups, slides, strict=True)
        if slide.areas.true_positive_mm2 or slide.areas.false_negative_mm2
    }
    proportion_sizes = dict.fromkeys(compute_metrics(np.ones(len(slides))), len(tumor_groups))
    return MetricSet(
        compute_metrics,
        groups,
        len(tumor_groups),
        proportion_sizes | {"specificity": len(set(groups))},
    )


def build_diagnosis_metrics(diagnoses: DiagnosisEvaluator, unit: str) -> MetricSet:
    def compute_metrics(weights: np.ndarray) -> dict[str, float]:
        return {
            f"{unit}_{name}": value for name, value in diagnoses.compute_metrics(weights).items()
        }

    groups = [prediction.group for prediction in diagnoses.predictions]
    rarest_class_size = count_rarest_class_groups(diagnoses.ground_truth, groups)
    benign, malignant = (
        len({prediction.group for prediction in diagnoses.predictions if prediction.truth == label})
        for label in LABELS
    )
    counts = {"roc_auc": rarest_class_size, "sensitivity": malignant, "specificity": benign}
    proportion_sizes = {f"{unit}_{name}": count for name, count in counts.items()}
    return MetricSet(compute_metrics, groups, rarest_class_size, proportion_sizes)


class CohortPredictions:
    """One run's predictions for a study's slides and patients."""

    def __init__(
        self, cases: Sequence[Case], results: Sequence[SlideResult | None], use_slide_scores: bool
    ) -> None:
        """A case whose result is None has no score, but still counts as a slide of its patient."""
        self.score_name = "slide_score" if use_slide_scores else "largest_malignant_mm2"
        self.slide_predictions, by_patient = [], defaultdict(list)
        for case, result in zip(cases, results, strict=True):
            score, predicted_label = None, None
            if result and isinstance(result.outcome, Summary):
                score, predicted_label = get_score_and_label(result.outcome, use_slide_scores)
            self.slide_predictions.append(
                CasePrediction(
                    case.slide.name, case.group, case.ground_truth, score, predicted_label
                )
            )
            if case.slide.patient:
                by_patient[case.slide.patient].append(self.slide_predictions[-1])
        self.patient_predictions = [
            aggregate_patient_prediction(*item) for item in sorted(by_patient.items())
        ]
        self.by_unit = {
            "slide": DiagnosisEvaluator(self.slide_predictions),
            "patient": DiagnosisEvaluator(self.patient_predictions),
        }

    def build_metric_sets(self) -> list[MetricSet]:
        return [
            build_diagnosis_metrics(evaluator, unit) for unit, evaluator in self.by_unit.items()
        ]


class Study:
    def __init__(self, cases: Sequence[Case], slide_metrics: Sequence[SlideMetrics]) -> None:
        self.cases, self.slide_metrics = cases, slide_metrics
        pairs = list(zip(cases, slide_metrics, strict=True))
        self.annotation_metrics = [
            metrics.annotation_metrics for metrics in slide_metrics if metrics.annotation_metrics
        ]
        self._annotated_groups = [
            case.group for case, metrics in pairs if metrics.annotation_metrics
        ]
        self.paired = [metrics.paired for metrics in slide_metrics if metrics.paired]
        self._paired_groups = [case.group for case, metrics in pairs if metrics.paired]
        results = [case.result for case in cases]
        self.predictions = CohortPredictions(cases, results, _has_slide_scores(results))
        self.paired_predictions = (
            self._build_paired_predictions() if any(case.comparison for case in cases) else []
        )

    def _build_paired_predictions(self) -> list[CohortPredictions]:
        """Return both runs' predictions, on the slides in which both scored tissue."""
        pairs = [
            (case.result, case.comparison)
            if case.comparison
            and case.comparison.finished_summary.scored_mm2
            and case.result.finished_summary.scored_mm2
            else (None, None)
            for case in self.cases
        ]
        use_slide_scores = _has_slide_scores([result for pair in pairs for result in pair])
        return [
            CohortPredictions(self.cases, side, use_slide_scores)
            for side in zip(*pairs, strict=True)
        ]

    def compute_metrics(self) -> Json:
        metric_sets = [
            build_annotation_metrics(self.annotation_metrics, self._annotated_groups),
            *self.predictions.build_metric_sets(),
        ]
        has_patients = all(case.slide.patient for case in self.cases)
        return {
            **{
                name: value
                for metric_set in metric_sets
                for name, value in metric_set.compute_values().items()
            },
            "intervals_95": {
                n: interval
                for metric_set in metric_sets
                for n, interval in metric_set.compute_intervals().items()
            },
            "interval_unit": "patient" if has_patients else "slide",
            "slides": len(self.cases),
            "patients": len(self.predictions.patient_predictions),
            "outlines": self._summarize_annotations() if self.annotation_metrics else None,
            "partial_outlines": self._summarize_partial_annotations(),
            "diagnoses": self._summarize_diagnoses()
            if self.predictions.by_unit["slide"].predictions
            else None,
            "suggested_threshold": self._suggest_threshold(),
            "against": self._summarize_comparison() if self.paired_predictions else None,
        }

    def _summarize_annotations(self) -> Json:
        areas_mm2 = np.array([slide.areas for slide in self.annotation_metrics])
        tumor_dice = [
            compute_overlap_metrics(np.array(areas))["dice"]
            for areas in (slide.areas for slide in self.annotation_metrics)
            if areas.true_positive_mm2 or areas.false_negative_mm2
        ]
        detections = [slide.detections for slide in self.annotation_metrics]
        sensitivities = (
            FrocCurve(detections).compute_sensitivities(np.ones(len(detections))).tolist()
        )
        return {
            "slides": len(self.annotation_metrics),
            **dict(zip(OverlapAreas._fields, areas_mm2.sum(axis=0).tolist(), strict=True)),
            "slides_with_tumour": len(tumor_dice),
            "mean_dice_of_slides_with_tumour": float(np.mean(tumor_dice)) if tumor_dice else None,
            "lesions": sum(slide_detections.lesion_count for slide_detections in detections),
            "lesions_found": sum(
                len(slide_detections.true_positives) for slide_detections in detections
            ),
            "false_positives": sum(
                len(slide_detections.false_positives) for slide_detections in detections
            ),
            "lesion_sensitivity_at": {
                f"{rate:g}": to_finite_or_none(sensitivity)
                for rate, sensitivity in zip(FALSE_POSITIVE_RATES, sensitivities, strict=True)
            },
        }

    def _summarize_partial_annotations(self) -> Json | None:
        pairs = zip(self.cases, self.slide_metrics, strict=True)
        causes = {case.slide.name: m.partial_cause for case, m in pairs if m.partial_cause}
        if not causes:
            return None
        areas_mm2 = np.sum([m.annotated_areas for m in self.slide_metrics if m.annotated_areas], 0)
        metrics = compute_overlap_metrics(areas_mm2)
        return {
            "slides": causes,
            "only_annotated": {name: to_finite_or_none(value) for name, value in metrics.items()},
        }

    def _summarize_diagnoses(self) -> Json:
        by_unit = {
            f"by_{unit}": {
                "count": len(evaluator.predictions),
                "confusion": evaluator.compute_confusion(),
                "best_cut_off": evaluator.find_best_cutoff(),
            }
            for unit, evaluator in self.predictions.by_unit.items()
        }
        return {"score": self.predictions.score_name, **by_unit}

    def _suggest_threshold(self) -> Json | None:
        histograms = [
            f.probability_histogram
            for f in self.slide_metrics
            if f.probability_histogram is not None
        ]
        best = find_best_threshold(np.sum(histograms, axis=0)) if histograms else None
        return dict(zip(("threshold", "dice"), best, strict=True)) if best else None

    def split_paired_metrics(self) -> list[list[AnnotationMetrics]]:
        """Return this run's paired metrics, then the comparison run's."""
        return [[pair[side] for pair in self.paired] for side in (0, 1)]

    def _summarize_comparison(self) -> Json:
        this_run, other_run = (
            [
                build_annotation_metrics(annotation_metrics, self._paired_groups),
                *predictions.build_metric_sets(),
            ]
            for annotation_metrics, predictions in zip(
                self.split_paired_metrics(), self.paired_predictions, strict=True
            )
        )
        comparisons = {}
        for this_set, other_set in zip(this_run, other_run, strict=True):
            difference = this_set.subtract(other_set)
            columns = (
                this_set.compute_values(),
                other_set.compute_values(),
                difference.compute_values(),
                difference.compute_intervals(),
            )
            for name in columns[0]:
                cells = (column[name] for column in columns)
                comparisons[name] = dict(
                    zip(("this", "other", "difference", "interval_95"), cells, strict=True)
                )
        # Tissue that only one run scored is excluded, so this would equal the sensitivity.
        del comparisons["sensitivity_with_unscored"]
        agreements = [metrics.agreement for metrics in self.slide_metrics if metrics.agreement]
        total_mm2 = np.reshape(agreements, (-1, len(AgreementAreas._fields))).sum(axis=0)
        return {
            "slides": len(agreements),
            "score": self.paired_predictions[0].score_name,
            "figures": comparisons,
            "dice_between_maps": to_finite_or_none(compute_overlap_metrics(total_mm2)["dice"]),
            **dict(zip(AgreementAreas._fields, total_mm2.tolist(), strict=True)),
        }


def _has_slide_scores(results: Sequence[SlideResult | None]) -> bool:
    outcomes = (result.outcome for result in results if result)
    return has_slide_scores([outcome for outcome in outcomes if isinstance(outcome, Summary)])
