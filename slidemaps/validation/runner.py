"""Evaluate every slide of a run, and write the metrics, tables and plots."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from models.bundle.class_labels import ClassLabelMapping, describe_labels
from models.data.datasets import Split
from slidemaps.api import Results, SlideResult
from slidemaps.cluster.process_pool import map_in_subprocesses
from slidemaps.console import ProgressBar
from slidemaps.modeling.provenance import ProvenanceIndex
from slidemaps.output_directory import OutputDirectory, PathLike, write_csv, write_json
from slidemaps.pipeline.inputs import Source
from slidemaps.validation import error_maps, report
from slidemaps.validation.cohort_metrics import Study
from slidemaps.validation.ground_truth import (
    Case,
    attach_comparison_results,
    count_unknown_labels,
    find_cases,
)
from slidemaps.validation.heatmap_metrics import summarize_heatmaps
from slidemaps.validation.report import (
    ValidationResult,
    collect_annotation_classes,
    iter_study_warnings,
    plot_froc,
    plot_slide_roc,
)
from slidemaps.validation.segmentation_metrics import FrocCurve
from slidemaps.validation.slide_metrics import (
    DIFFERENCE_MAP_DIRECTORY,
    ERROR_MAP_DIRECTORY,
    SlideMetrics,
    ValidationSettings,
    evaluate_slide,
)
from wsi.errors import SlideError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_METRICS_FILE, _TABLE_FILE, _LESIONS_FILE = "metrics.json", "table.csv", "lesions.csv"
_SLIDE_TABLE_FILE, _PATIENT_TABLE_FILE, _ROC_FILE, _FROC_FILE = (
    "by-slide.csv",
    "by-patient.csv",
    "roc.png",
    "froc.png",
)
_OUTPUT_FILES = (
    _TABLE_FILE,
    _SLIDE_TABLE_FILE,
    _PATIENT_TABLE_FILE,
    _LESIONS_FILE,
    _ROC_FILE,
    _FROC_FILE,
    _METRICS_FILE,
)
# Up to this count, starting processes would take longer than the evaluation.
_MAX_IN_PROCESS_SLIDES = 12


def validate_results(
    results: Results,
    output_directory: Path,
    annotations: PathLike | None,
    manifest: "Source | None",
    comparison_results: Results | None,
    class_labels: ClassLabelMapping,
    only_annotated: bool,
    explain_tiles: int,
    progress: bool,
) -> ValidationResult:
    cases = find_cases(results, annotations, manifest, class_labels)
    if comparison_results is not None:
        cases = attach_comparison_results(cases, comparison_results)
        if not any(case.comparison for case in cases):
            raise SlideError("the two runs have no finished slide in common; check --against")
    settings = ValidationSettings(
        class_labels, only_annotated, any(case.slide.annotation for case in cases)
    )
    _require_reference(cases, settings)
    directory = OutputDirectory(output_directory)
    _reserve_outputs(directory, cases, manifest)
    with directory.create_staging("validation") as staging_directory:
        study = Study(cases, _evaluate_slides(cases, settings, staging_directory, progress))
        metrics, training_splits = _build_report(study, settings, explain_tiles)
        written = [
            name + suffix
            for f in study.slide_metrics
            for name in f.map_names
            for suffix in error_maps.MAP_SUFFIXES
        ]
        written += _write_outputs(staging_directory, study, metrics, training_splits)
        for name in written:
            directory.move_in(staging_directory / name, name)
    directory.discard({name for name in directory.names if _is_output(name)} - set(written))
    return metrics


def _require_reference(cases: Sequence[Case], settings: ValidationSettings) -> None:
    if settings.has_annotations or any(case.ground_truth or case.comparison for case in cases):
        return
    if unknown := count_unknown_labels(cases):
        raise SlideError(
            f"is the label {next(iter(unknown))!r} malignant or benign? Give each label with "
            "--malignant or --benign"
        )
    raise SlideError(
        "there is nothing to compare these maps with; give --annotations, a --manifest with a "
        "label column, or another run with --against"
    )


def _is_output(name: str) -> bool:
    is_map = name.startswith(
        (f"{ERROR_MAP_DIRECTORY}/", f"{DIFFERENCE_MAP_DIRECTORY}/")
    ) and name.endswith(error_maps.MAP_SUFFIXES)
    return is_map or name in _OUTPUT_FILES


def _reserve_outputs(
    directory: OutputDirectory, cases: Sequence[Case], manifest: "Source | None"
) -> None:
    maps = [
        f"{kind}/{case.slide.name}{suffix}"
        for case in cases
        for kind in (ERROR_MAP_DIRECTORY, DIFFERENCE_MAP_DIRECTORY)
        for suffix in error_maps.MAP_SUFFIXES
    ]
    input_paths = [
        path for path in (manifest, *(c.slide.annotation for c in cases)) if isinstance(path, Path)
    ]
    signatures = {_SLIDE_TABLE_FILE: "slide,patient,label,truth,score,call"}
    directory.require_free([*_OUTPUT_FILES, *maps], input_paths, signatures)


def _evaluate_slides(
    cases: Sequence[Case], settings: ValidationSettings, staging_directory: Path, progress: bool
) -> list[SlideMetrics]:
    metrics_by_slide = {
        case.slide.name: SlideMetrics(error=f"its run failed: {case.result.error}")
        if case.result.status == "failed"
        else SlideMetrics()
        for case in cases
    }
    pending = [
        c
        for c in cases
        if c.result.status != "failed" and (settings.has_annotations or c.comparison)
    ]
    completed: list[str] = []

    def collect_result(case: Case, slide_metrics: SlideMetrics | None) -> None:
        metrics_by_slide[case.slide.name] = slide_metrics or SlideMetrics(
            error="checking it crashed, or hung"
        )
        completed.append(case.slide.name)
        bar.update(len(completed), len(pending))

    with ProgressBar("slides", progress) as bar:
        if len(pending) > _MAX_IN_PROCESS_SLIDES:
            map_in_subprocesses(
                evaluate_slide, pending, settings, staging_directory, on_result=collect_result
            )
        else:
            for case in pending:
                collect_result(case, evaluate_slide(case, settings, staging_directory))
    if settings.has_annotations and not any(
        slide_metrics.annotation_metrics for slide_metrics in metrics_by_slide.values()
    ):
        errors = (metrics_by_slide[case.slide.name].error for case in pending)
        raise SlideError(
            next(filter(None, errors), None)
            or f"no finished slide has outlines; name each file after its slide, as in "
            f"{cases[0].slide.path.stem}.geojson"
        )
    return list(metrics_by_slide.values())


def _build_report(
    study: Study, settings: ValidationSettings, explain_tiles: int
) -> tuple[ValidationResult, dict[str, Split | None]]:
    """Return the metrics and each slide's training split, and log the warnings."""
    study_metrics = study.compute_metrics()
    training_splits, unknown_models = _find_training_splits(
        [(case, case.result) for case in study.cases]
    )
    comparison_splits, _ = _find_training_splits(
        [(case, case.comparison) for case in study.cases if case.comparison]
    )
    leaked_slides = {
        run: [name for name, split in splits.items() if split in ("train", "valid")]
        for run, splits in (("this run", training_splits), ("the other run", comparison_splits))
    }
    pairs = list(zip(study.cases, study.slide_metrics, strict=True))
    metrics = ValidationResult(
        format_version=FORMAT_VERSION,
        **study_metrics,
        heatmaps=summarize_heatmaps(
            [(case, m.heatmap_metrics) for case, m in pairs if m.heatmap_metrics], explain_tiles
        ),
        only_annotated=settings.only_annotated,
        classes=collect_annotation_classes(study),
        slides_seen_in_training=leaked_slides["this run"],
        models_of_unknown_training=unknown_models,
        errors={
            case.slide.name: slide_metrics.error
            for case, slide_metrics in pairs
            if slide_metrics.error
        },
        warnings=list(iter_study_warnings(study, study_metrics, settings, leaked_slides)),
    )
    for warning in metrics["warnings"]:
        log.warning("%s", warning)
    if metrics["classes"]:
        log.info("Classes of the outlines: %s.", describe_labels(metrics["classes"]))
    if unknown_models:
        log.info(
            "These results hold no record of the training slides of %s, so that is not checked.",
            ", ".join(unknown_models),
        )  # fmt: skip
    for case, slide_metrics in pairs:
        for slide_warning in slide_metrics.warnings:
            log.warning("%s: %s", case.slide.name, slide_warning)
        if slide_metrics.error:
            log.error("%s could not be checked in full: %s", case.slide.name, slide_metrics.error)
    return metrics, training_splits


def _find_training_splits(
    pairs: Sequence[tuple[Case, SlideResult]],
) -> tuple[dict[str, Split | None], list[str]]:
    """Return each finished slide's training split, and the models without training provenance."""
    provenance = ProvenanceIndex()
    splits = {
        case.slide.name: provenance.get_split(result, case.slide.patient)
        for case, result in pairs
        if result.status != "failed"
    }
    return splits, sorted(provenance.unknown_models)


def _write_outputs(
    staging_directory: Path,
    study: Study,
    metrics: ValidationResult,
    training_splits: dict[str, Split | None],
) -> list[str]:
    """Write the tables, plots and metrics. Return their names, with metrics.json last."""
    contents = {
        _TABLE_FILE: report.build_metrics_table(metrics),
        _SLIDE_TABLE_FILE: report.build_slide_table(study, training_splits),
    }
    if study.predictions.patient_predictions:
        contents[_PATIENT_TABLE_FILE] = report.build_patient_table(study)
    for name, (columns, rows) in contents.items():
        write_csv(staging_directory / name, columns, rows)
    if study.annotation_metrics:
        write_csv(
            staging_directory / _LESIONS_FILE, report.LESION_COLUMNS, report.iter_lesion_rows(study)
        )
    for name, figure in _iter_plots(study):
        figure.savefig(staging_directory / name)
    write_json(staging_directory / _METRICS_FILE, metrics)
    return [name for name in _OUTPUT_FILES if (staging_directory / name).exists()]


def _iter_plots(study: Study) -> Iterator[tuple[str, Figure]]:
    """Yield each plot with its file name. Two runs are compared on their common slides."""
    runs = ["this run", "the other run"] if study.paired_predictions else [""]
    roc_curves = {
        ", ".join(filter(None, [f"by {unit}", run])): curve
        for unit in study.predictions.by_unit
        for run, predictions in zip(
            runs, study.paired_predictions or [study.predictions], strict=True
        )
        if (curve := predictions.by_unit[unit].compute_roc_curve())
    }
    if roc_curves:
        yield _ROC_FILE, plot_slide_roc(roc_curves)
    metrics_by_run = (
        study.split_paired_metrics() if study.paired_predictions else [study.annotation_metrics]
    )
    froc_curves = {
        run or "lesions": FrocCurve([slide.detections for slide in run_metrics]).compute_curve(
            np.ones(len(run_metrics))
        )
        for run, run_metrics in zip(runs, metrics_by_run, strict=True)
        if any(slide.detections.lesion_count for slide in run_metrics)
    }
    if froc_curves:
        yield _FROC_FILE, plot_froc(froc_curves)
