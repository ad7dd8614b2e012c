"""Run `validate` against synthetic annotations, and compute the expected areas."""

from shapely import box

import slidemaps
from tests.support.slides import make_feature, write_geojson

TISSUE = box(96, 96, 864, 672)
CONFUSION_KEYS = [
    "true_positive_mm2",
    "false_positive_mm2",
    "false_negative_mm2",
    "true_negative_mm2",
]


def run_validation(results, directory, *annotations, **options):
    path = write_geojson(
        directory / "truth.geojson", *(make_feature(*annotation) for annotation in annotations)
    )
    return slidemaps.validate(results, directory / "v", annotations=path, **options)


def get_confusion_areas(metrics):
    return [metrics["outlines"][name] for name in CONFUSION_KEYS]


def compute_confusion_areas(predicted, malignant, benign, tissue=TISSUE):
    """Return the areas of `CONFUSION_KEYS` in mm², computed from the polygons."""
    predicted_areas = (tissue.intersection(predicted), tissue.difference(predicted))
    return [
        area.intersection(ground_truth).area / 1e6
        for area in predicted_areas
        for ground_truth in (malignant, benign)
    ]
