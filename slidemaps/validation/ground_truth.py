"""The ground truth of a slide: its diagnosis, and its malignant, benign and unannotated areas."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import shapely
from shapely.geometry.base import BaseGeometry

from models.bundle.class_labels import BinaryLabel, ClassLabelMapping, normalize_class_name
from models.data.datasets import normalize_patient_id
from models.errors import format_list
from models.tables import TABLE_SUFFIXES, is_empty_cell
from slidemaps.api import Results, SlideResult
from slidemaps.errors import UsageError
from slidemaps.modeling.tile_labels import UNCLASSIFIED, TileLabeler, find_conflicts
from slidemaps.output_directory import PathLike
from slidemaps.pipeline.inputs import SlideInput, Source, attach_annotations, parse_manifest_row
from slidemaps.pipeline.manifest import LABEL_COLUMNS, SlideIndex, read_manifest_rows
from slidemaps.results.summary import SlideMetadata, Summary
from tiling.measurements import extract_polygons
from wsi.annotations import Annotations, Area
from wsi.annotations.roi_table import is_roi_table
from wsi.errors import SlideError
from wsi.files import parse_size_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroundTruth:
    """Disjoint areas in level-0 pixels. Tissue in neither is not evaluated."""

    malignant: BaseGeometry
    benign: BaseGeometry
    classes: dict[str, BinaryLabel | None] = field(default_factory=dict)
    # The part of `benign` that is annotated, and not merely outside the annotations.
    annotated_benign: BaseGeometry = field(default_factory=shapely.MultiPolygon)
    has_frame: bool = False  # whether the file declares the area that is completely annotated

    def clip_to(self, area: BaseGeometry) -> "GroundTruth":
        return replace(
            self,
            malignant=intersect_areas(self.malignant, area),
            benign=intersect_areas(self.benign, area),
            annotated_benign=intersect_areas(self.annotated_benign, area),
        )


def intersect_areas(first: BaseGeometry, second: BaseGeometry) -> BaseGeometry:
    return _extract_polygons(first.intersection(second))


def subtract_areas(first: BaseGeometry, second: BaseGeometry) -> BaseGeometry:
    return _extract_polygons(first.difference(second))


def _extract_polygons(geometry: BaseGeometry) -> BaseGeometry:
    return shapely.MultiPolygon(extract_polygons(geometry).tolist())


def make_benign_ground_truth(slide: BaseGeometry) -> GroundTruth:
    return GroundTruth(shapely.MultiPolygon(), slide)


def build_ground_truth(
    annotations: Annotations,
    slide: BaseGeometry,
    class_labels: ClassLabelMapping,
    only_annotated: bool,
) -> GroundTruth:
    """Build the ground truth. In an overlap the inner annotation wins, or else it is excluded."""
    classes: dict[str, BinaryLabel | None] = {}
    polygons_by_kind: dict[str | None, list[BaseGeometry]] = {
        kind: [] for kind in ("malignant", "benign", "frame", UNCLASSIFIED, None)
    }
    for area in annotations.areas:
        name, label = _classify_area(area, class_labels)
        is_frame = area.is_frame and not label
        kind = "frame" if is_frame else label or (name if name == UNCLASSIFIED else None)
        polygons_by_kind[kind] += extract_polygons(area.geometry).tolist()
        classes |= {} if is_frame else {name: label}
    tumor, healthy, unknown = (
        polygons_by_kind["malignant"],
        polygons_by_kind["benign"],
        polygons_by_kind[None],
    )

    # An unclassified annotation may contain tumour, but does not contradict a classified one.
    malignant = _resolve_overlaps(tumor, healthy, unknown)
    benign = annotated_benign = subtract_areas(
        _resolve_overlaps(healthy, tumor + unknown, []), malignant
    )
    if not only_annotated:
        reviewed = (
            shapely.union_all(polygons_by_kind["frame"]) if polygons_by_kind["frame"] else slide
        )
        annotated = shapely.union_all(tumor + healthy + unknown + polygons_by_kind[UNCLASSIFIED])
        benign = benign.union(subtract_areas(reviewed, annotated))
    evaluated = subtract_areas(slide, shapely.union_all(annotations.ignored))
    has_frame = bool(polygons_by_kind["frame"])
    return GroundTruth(malignant, benign, classes, annotated_benign, has_frame).clip_to(evaluated)


def _resolve_overlaps(
    polygons: list[BaseGeometry],
    conflicting: list[BaseGeometry],
    weakly_conflicting: list[BaseGeometry],
) -> BaseGeometry:
    """Merge `polygons`, subtracting from each the conflicting ones that do not enclose it.

    A weakly conflicting polygon is not subtracted from an identical one.
    """
    retained: Sequence[BaseGeometry] = polygons
    for others, include_ties in ((conflicting, True), (weakly_conflicting, False)):
        if others:
            nearby = shapely.STRtree(others)
            conflicts = (
                find_conflicts([area], nearby.geometries[nearby.query(area)].tolist(), include_ties)
                for area in polygons
            )
            retained = [
                subtract_areas(k, shapely.union_all(d))
                for k, d in zip(retained, conflicts, strict=True)
            ]
    return _extract_polygons(shapely.union_all(retained))


def _classify_area(area: Area, class_labels: ClassLabelMapping) -> tuple[str, BinaryLabel | None]:
    """Return an area's class and label. A binary mask is tumour unless its values are assigned."""
    name, label = TileLabeler(class_labels, min_fraction=1).get_class(area)
    if label or name != UNCLASSIFIED or area.mask_value is None:
        return name, label
    return "a mask's one class", "malignant"


@dataclass(frozen=True)
class Case:
    slide: SlideInput
    result: SlideResult
    label: str | None  # as written in the manifest
    ground_truth: BinaryLabel | None  # `label` as benign or malignant
    comparison: SlideResult | None = None  # the same slide in the comparison run

    @property
    def group(self) -> str:
        """The bootstrap resampling unit: the patient, or else the slide and its duplicates."""
        if self.slide.patient:
            return f"patient {normalize_patient_id(self.slide.patient)}"
        if isinstance(self.result.outcome, Summary):
            return f"slide {_get_slide_metadata(self.result).fingerprint}"
        return f"slide {self.slide.name}"


def find_cases(
    results: Results,
    annotations: PathLike | None,
    manifest: "Source | None",
    class_labels: ClassLabelMapping,
) -> list[Case]:
    path = Path(annotations or "")
    if path.suffix.lower() in TABLE_SUFFIXES and path.is_file() and not is_roi_table(path):
        raise UsageError(f"{annotations} is a table; give it with --manifest")
    slides = [_to_slide_input(result) for result in results]
    if manifest is not None:
        rows = list(map(parse_manifest_row, read_manifest_rows(manifest, include_extra=True)))
        slides, extra_columns = _apply_manifest(slides, rows), rows[0].manifest
        if unused := [name for name in extra_columns if name != _find_label_column(extra_columns)]:
            log.info("These columns of the manifest are not used here: %s.", ", ".join(unused))
    labels = [_get_label(slide.manifest) for slide in slides]
    return [
        Case(slide, result, label, class_labels.get_label(label) if label else None)
        for slide, result, label in zip(
            attach_annotations(slides, annotations), results, labels, strict=True
        )
    ]


def _to_slide_input(result: SlideResult) -> SlideInput:
    outcome = result.outcome
    path = Path(outcome.provenance.slide.path if outcome.provenance else result.name)
    return SlideInput(path, result.name, outcome.patient, outcome.site, manifest=outcome.manifest)


def _apply_manifest(slides: list[SlideInput], rows: list[SlideInput]) -> list[SlideInput]:
    """Merge each manifest row into the slide that its identifier resolves to."""
    indices_by_path = defaultdict(list)
    for index, slide in enumerate(slides):
        indices_by_path[slide.path].append(index)
    slide_index, unmapped = SlideIndex(indices_by_path), []
    updated: dict[int, SlideInput] = {}
    for row in rows:
        best = [
            p for path in slide_index.resolve_identifier(row.path) for p in indices_by_path[path]
        ]
        if not best:
            unmapped.append(row.path.name)
        if len(best) > 1:
            names = " or ".join(slides[p].name for p in best)
            raise SlideError(f"the manifest's {row.path} could be {names}; give its full path")
        for index in best:
            slide = slides[index]
            changed = replace(
                slide,
                patient=row.patient or slide.patient,
                annotation=row.annotation,
                manifest=row.manifest if _find_label_column(row.manifest) else slide.manifest,
                is_in_manifest=True,
            )
            first = updated.setdefault(index, changed)
            if first != changed or _get_label(first.manifest) != _get_label(changed.manifest):
                raise SlideError(f"the manifest has rows that differ for {slide.name}; keep one")
    if not updated:
        raise SlideError(
            f"the manifest names none of the mapped slides, such as {slides[0].path.name}"
        )
    if unmapped:
        log.warning("These slides of the manifest have no results: %s.", format_list(unmapped))
    return [updated.get(index, slide) for index, slide in enumerate(slides)]


def _find_label_column(manifest_row: Mapping[str, str]) -> str | None:
    columns = {normalize_class_name(column): column for column in reversed(list(manifest_row))}
    return next((columns[key] for key in LABEL_COLUMNS if key in columns), None)


def _get_label(manifest_row: Mapping[str, str]) -> str | None:
    column = _find_label_column(manifest_row)
    return None if column is None or is_empty_cell(manifest_row[column]) else manifest_row[column]


def attach_comparison_results(cases: Sequence[Case], comparison_results: Results) -> list[Case]:
    """Pair each slide with its results in another run, by content hash where both have one."""
    finished = {
        comparison.name: comparison
        for comparison in comparison_results
        if comparison.status != "failed"
    }
    by_fingerprint = {
        _get_slide_metadata(comparison).fingerprint: comparison for comparison in finished.values()
    }
    paired = []
    for case in cases:
        comparison = None
        if case.result.status != "failed":
            metadata = _get_slide_metadata(case.result)
            candidates = (finished.get(case.result.name), by_fingerprint.get(metadata.fingerprint))
            comparison = next(
                (r for r in candidates if r and _is_same_slide(metadata, _get_slide_metadata(r))),
                None,
            )
        paired.append(replace(case, comparison=comparison))
    return paired


def _get_slide_metadata(result: SlideResult) -> SlideMetadata:
    return result.finished_summary.provenance.slide


def _is_same_slide(first: SlideMetadata, second: SlideMetadata) -> bool:
    # Format 1 has no hash of the slide's content.
    if all(parse_size_bytes(metadata.fingerprint) is not None for metadata in (first, second)):
        return first.fingerprint == second.fingerprint
    return (first.width_px, first.height_px) == (second.width_px, second.height_px)


def count_unknown_labels(cases: Sequence[Case]) -> Counter[str]:
    return Counter(case.label for case in cases if case.label and not case.ground_truth)
