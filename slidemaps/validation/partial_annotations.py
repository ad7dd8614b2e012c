"""Detect annotations that sample a slide, so that the tissue outside them need not be benign."""

import shapely

from slidemaps.validation.ground_truth import GroundTruth, intersect_areas
from slidemaps.validation.segmentation_metrics import OverlapAreas, StoredMap
from tiling.measurements import extract_polygons

# Annotations that leave less of the evaluated tissue unannotated are exhaustive.
_MIN_UNANNOTATED_FRACTION = 0.25
# The predicted tumour outside the annotations, as a multiple of the annotated tumour.
_MIN_EXCESS_RATIO = 3


def measure_annotated_areas(
    stored_map: StoredMap, ground_truth: GroundTruth, areas: OverlapAreas
) -> OverlapAreas:
    """Return `areas` without the tissue that is benign only because it is unannotated."""
    false_positive_mm2, true_negative_mm2 = (
        stored_map.areas.measure_total_mm2(intersect_areas(area, ground_truth.annotated_benign))
        for area in (stored_map.malignant, stored_map.benign)
    )
    return areas._replace(
        false_positive_mm2=false_positive_mm2, true_negative_mm2=true_negative_mm2
    )


def find_partial_cause(
    ground_truth: GroundTruth, areas: OverlapAreas, annotated_areas: OverlapAreas
) -> str | None:
    """Return the evidence that a slide's annotations are partial, or None if there is none."""
    true_positive_mm2, _, false_negative_mm2, *_ = areas
    excess_mm2 = areas.false_positive_mm2 - annotated_areas.false_positive_mm2
    unannotated_mm2 = excess_mm2 + areas.true_negative_mm2 - annotated_areas.true_negative_mm2
    if ground_truth.has_frame or unannotated_mm2 <= _MIN_UNANNOTATED_FRACTION * sum(areas[:4]):
        return None
    if _has_benign_samples(ground_truth):
        return "they mark benign tissue too, and leave other tissue unmarked"
    tumor_mm2 = true_positive_mm2 + false_negative_mm2
    if true_positive_mm2 > false_negative_mm2 and excess_mm2 > _MIN_EXCESS_RATIO * tumor_mm2:
        return f"the map finds over {_MIN_EXCESS_RATIO} times their tumour area outside them"
    return None


def _has_benign_samples(ground_truth: GroundTruth) -> bool:
    """Return whether a benign annotation lies apart from the tumour, instead of correcting it."""
    hulls = shapely.STRtree(shapely.convex_hull(extract_polygons(ground_truth.malignant)))
    points = shapely.point_on_surface(extract_polygons(ground_truth.annotated_benign))
    return len(set(hulls.query(points, "intersects")[0].tolist())) < len(points)
