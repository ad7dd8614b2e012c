"""Evaluate one slide. The result holds no map, so a study's memory use stays small."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.bundle.class_labels import BinaryLabel, ClassLabelMapping
from slidemaps.errors import describe_error
from slidemaps.results.palette import COLORS
from slidemaps.results.source_slide import open_source_slide
from slidemaps.validation.error_maps import PolygonLayer, write_comparison_map
from slidemaps.validation.ground_truth import (
    Case,
    GroundTruth,
    build_ground_truth,
    intersect_areas,
    make_benign_ground_truth,
    subtract_areas,
)
from slidemaps.validation.heatmap_metrics import SlideHeatmapMetrics, evaluate_slide_heatmaps
from slidemaps.validation.partial_annotations import find_partial_cause, measure_annotated_areas
from slidemaps.validation.segmentation_metrics import (
    LesionRecord,
    OverlapAreas,
    OverlapGeometry,
    SlideDetections,
    StoredMap,
    compute_overlap_metrics,
    compute_probability_histogram,
    match_lesions,
)
from wsi.annotations import AnnotationNotFoundError, Annotations, read_annotations
from wsi.errors import SlideError

ERROR_MAP_DIRECTORY, DIFFERENCE_MAP_DIRECTORY = "errors", "differences"
_AMBER, _BLUE, _DARK, _PALE = (245, 170, 0), (0, 100, 225), (40, 40, 40), (170, 215, 220)


@dataclass(frozen=True)
class ValidationSettings:
    class_labels: ClassLabelMapping
    only_annotated: bool
    has_annotations: bool  # whether any slide of the study has annotations


class AnnotationMetrics(NamedTuple):
    """The evaluation of one map against the annotations."""

    areas: OverlapAreas
    detections: SlideDetections


class AgreementAreas(NamedTuple):
    """The areas in which this run's map and the comparison run's agree or differ."""

    both_malignant_mm2: float
    only_here_malignant_mm2: float
    only_there_malignant_mm2: float
    both_benign_mm2: float
    scored_by_one_mm2: float


@dataclass
class SlideMetrics:
    annotation_metrics: AnnotationMetrics | None = None
    annotated_areas: OverlapAreas | None = None  # as --only-annotated measures them
    partial_cause: str | None = None  # why the annotations appear to be incomplete
    lesion_records: list[LesionRecord] = field(default_factory=list)
    probability_histogram: np.ndarray | None = None
    heatmap_metrics: SlideHeatmapMetrics | None = None
    classes: dict[str, BinaryLabel | None] = field(default_factory=dict)
    agreement: AgreementAreas | None = None
    paired: tuple[AnnotationMetrics, AnnotationMetrics] | None = None  # per run, on shared tissue
    map_names: list[str] = field(default_factory=list)  # written maps, without suffixes
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def evaluate_slide(case: Case, settings: ValidationSettings, directory: Path) -> SlideMetrics:
    """Evaluate one slide, and write its error and difference maps into `directory`."""
    slide_metrics = SlideMetrics()
    try:
        stored_map, ground_truth = StoredMap(case.result.directory), None
        try:
            ground_truth = (
                _load_ground_truth(case, stored_map, settings, slide_metrics)
                if settings.has_annotations
                else None
            )
        except SlideError as error:  # two runs can still be compared
            slide_metrics.error = describe_error(error)
        if ground_truth:
            _evaluate_annotations(case, stored_map, ground_truth, directory, slide_metrics)
        if case.comparison:
            _compare_runs(
                case,
                stored_map,
                StoredMap(case.comparison.directory),
                ground_truth,
                directory,
                slide_metrics,
            )
    except Exception as error:  # any error fails only this slide
        return SlideMetrics(error=describe_error(error))
    return slide_metrics


def _load_ground_truth(
    case: Case, stored_map: StoredMap, settings: ValidationSettings, slide_metrics: SlideMetrics
) -> GroundTruth | None:
    try:
        path = case.slide.resolve_annotation_file()
    except AnnotationNotFoundError:
        path = None
    if path is None:  # as for CAMELYON's normal slides
        is_benign = case.ground_truth == "benign" and not settings.only_annotated
        return make_benign_ground_truth(stored_map.slide_box) if is_benign else None

    annotations = _read_case_annotations(case, stored_map, path)
    if annotations.areas or annotations.skipped:  # an empty file means no tumour
        annotations.require_on_slide(stored_map.grid.slide)
    ground_truth = build_ground_truth(
        annotations, stored_map.slide_box, settings.class_labels, settings.only_annotated
    )
    slide_metrics.classes, slide_metrics.warnings = ground_truth.classes, list(annotations.notes)
    if warning := annotations.describe_predictions():
        slide_metrics.warnings.append(warning)
    if ground_truth.classes and not any(ground_truth.classes.values()):
        raise SlideError(
            f"{path} has no class of known meaning, only "
            f"{', '.join(map(repr, ground_truth.classes))}; "
            "give each with --malignant or --benign"
        )
    if (
        case.ground_truth == "malignant"
        and ground_truth.malignant.is_empty
        and not settings.only_annotated
    ):
        raise SlideError(
            f"{path} outlines no tumour, but the slide's label is {case.label!r}; outline it, or "
            "add --only-annotated"
        )
    if case.ground_truth == "benign" and not ground_truth.malignant.is_empty:
        slide_metrics.warnings.append(
            f"Its label is {case.label!r}, but {path.name} outlines tumour."
        )
    return ground_truth


def _read_case_annotations(case: Case, stored_map: StoredMap, path: Path) -> Annotations:
    record = stored_map.tile_store.record
    case.slide.require_one_scan(len(record.scenes), path)
    if path.suffix.lower() != ".ndpa":
        return read_annotations(path, record.extent)
    try:
        slide = open_source_slide(stored_map.tile_store, case.slide.name)
    except SlideError as error:
        raise SlideError(
            f"{path} can only be placed by its slide, which is no longer at {record.source.path}; "
            "`run` the slide from its new path, which does not rescore it"
        ) from error
    with slide:
        return read_annotations(path, slide)


def _evaluate_annotations(
    case: Case,
    stored_map: StoredMap,
    ground_truth: GroundTruth,
    directory: Path,
    slide_metrics: SlideMetrics,
) -> None:
    overlap, slide_metrics.lesion_records = (
        OverlapGeometry(stored_map, ground_truth),
        match_lesions(stored_map, ground_truth),
    )
    areas = overlap.measure_areas(stored_map.areas)
    slide_metrics.annotation_metrics = AnnotationMetrics(
        areas, SlideDetections.from_records(slide_metrics.lesion_records)
    )
    annotated_areas = measure_annotated_areas(stored_map, ground_truth, areas)
    slide_metrics.annotated_areas = annotated_areas
    slide_metrics.partial_cause = find_partial_cause(ground_truth, areas, annotated_areas)
    slide_metrics.probability_histogram = compute_probability_histogram(stored_map, ground_truth)
    slide_metrics.heatmap_metrics = evaluate_slide_heatmaps(stored_map, ground_truth)
    layers = [
        PolygonLayer("True positive", COLORS["malignant"], overlap.true_positive),
        PolygonLayer("False positive", _AMBER, overlap.false_positive),
        PolygonLayer("False negative", _BLUE, overlap.false_negative),
        PolygonLayer("Unscored tumour", _DARK, overlap.unscored_tumor),
    ]
    if areas.unjudged_mm2:
        unevaluated = subtract_areas(
            subtract_areas(stored_map.scored, ground_truth.benign), ground_truth.malignant
        )
        layers.append(PolygonLayer("Not judged", _PALE, unevaluated))
    metrics = compute_overlap_metrics(np.array(areas))
    captions = [
        f"{title} {metrics[title.lower()]:.3f}"
        for title in ("Dice", "sensitivity", "specificity")
        if np.isfinite(metrics[title.lower()])
    ]
    captions.append(f"threshold {case.result.finished_summary.threshold:g}")
    name = f"{ERROR_MAP_DIRECTORY}/{case.slide.name}"
    write_comparison_map(
        directory / name,
        stored_map,
        [case.slide.name, ", ".join(captions)],
        layers,
        ground_truth.malignant,
    )
    slide_metrics.map_names.append(name)


def _compare_runs(
    case: Case,
    this_map: StoredMap,
    other_map: StoredMap,
    ground_truth: GroundTruth | None,
    directory: Path,
    slide_metrics: SlideMetrics,
) -> None:
    assert case.comparison is not None
    # Use one tissue mask for both runs, so that areas are comparable.
    reference_map = other_map if this_map.areas.tissue is None else this_map
    scored_by_both = intersect_areas(this_map.scored, other_map.scored)
    names = [_format_model_names(stored_map) for stored_map in (this_map, other_map)]
    layers = [
        PolygonLayer(
            "Malignant in both",
            COLORS["malignant"],
            intersect_areas(this_map.malignant, other_map.malignant),
        ),
        PolygonLayer(
            "Only in this run", _AMBER, intersect_areas(this_map.malignant, other_map.benign)
        ),
        PolygonLayer(
            "Only in the other", _BLUE, intersect_areas(this_map.benign, other_map.malignant)
        ),
        PolygonLayer(
            "Scored by one", _DARK, this_map.scored.symmetric_difference(other_map.scored)
        ),
    ]
    *malignant_mm2, by_one_mm2 = (
        reference_map.areas.measure_total_mm2(layer.area) for layer in layers
    )
    benign_mm2 = reference_map.areas.measure_total_mm2(scored_by_both) - sum(malignant_mm2)
    areas_mm2 = (abs(round(mm2, 9)) for mm2 in (*malignant_mm2, benign_mm2, by_one_mm2))
    slide_metrics.agreement = AgreementAreas(*areas_mm2)
    if ground_truth:
        shared_ground_truth = ground_truth.clip_to(scored_by_both)
        # Lesions are not clipped: one that a run did not score counts as missed.
        this_metrics, other_metrics = (
            AnnotationMetrics(
                OverlapGeometry(stored_map, shared_ground_truth).measure_areas(reference_map.areas),
                SlideDetections.from_records(
                    slide_metrics.lesion_records
                    if stored_map is this_map
                    else match_lesions(stored_map, ground_truth)
                ),
            )
            for stored_map in (this_map, other_map)
        )
        slide_metrics.paired = this_metrics, other_metrics
    heading = [case.slide.name, "This run: {}. The other: {}.".format(*names)]
    name = f"{DIFFERENCE_MAP_DIRECTORY}/{case.slide.name}"
    write_comparison_map(
        directory / name,
        reference_map,
        heading,
        layers,
        ground_truth.malignant if ground_truth else None,
    )
    slide_metrics.map_names.append(name)


def _format_model_names(stored_map: StoredMap) -> str:
    return " with ".join(model.name for model in stored_map.tile_store.record.models)
