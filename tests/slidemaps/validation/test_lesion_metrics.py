"""The lesions of `validate`, and their FROC."""

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy import ndimage
from shapely import box

import slidemaps
from slidemaps.validation.segmentation_metrics import (
    FrocCurve,
    SlideDetections,
    measure_major_axis,
    merge_lesions,
    suppress_non_maxima,
)
from tests.support import slides
from tests.support.slides import make_background, make_feature, paint_box, write_geojson


def test_froc_matches_manual_calculation(run, tmp_path):
    """Detections by descending score: TP, FP, TP, isolated cells, repeat, FP, FP, TP.

    Of four lesions on two slides, 1 is detected at 0 false positives per slide, 2 at 0.5 and
    3 at 1.5. So the sensitivities at 1/4, 1/2, 1, 2, 4 and 8 are 1, 2, 2, 3, 3 and 3 in 4.
    """
    pixels = {name: paint_box(make_background(1728, 768), (96, 96, 1632, 672)) for name in "ab"}
    spots = [("a", 192, 192), ("b", 192, 192), ("a", 576, 192), ("a", 1440, 192), ("a", 192, 384)]
    spots += [("a", 1440, 480), ("b", 960, 480), ("a", 1056, 192)]
    for rank, (name, x, y) in enumerate(spots):
        paint_box(
            pixels[name], (x, y, x + 96, y + 96), (105, 52 + 3 * rank, 145), noise_amplitude=6
        )
    for name, slide_pixels in pixels.items():
        slides.write_tiff(tmp_path / f"{name}.tiff", slide_pixels)
    lesions = [
        box(150, 150, 330, 520),
        box(560, 150, 700, 300), box(560, 360, 700, 450),  # one lesion, being under 75 µm apart
        box(960, 130, 1250, 360) - box(1020, 160, 1190, 330),  # a hit in its hole counts
        box(800, 480, 1100, 600),  # missed
        box(1440, 192, 1536, 288),  # isolated cells
    ]  # fmt: skip
    write_geojson(tmp_path / "a.geojson", *(make_feature(shape, "Tumor") for shape in lesions))
    manifest = pd.DataFrame(
        {"slide": sorted(tmp_path.glob("*.tiff")), "label": ["tumor", "normal"]}
    )
    metrics = slidemaps.validate(
        run(manifest, tmp_path / "out"), tmp_path / "v", annotations="beside"
    )
    assert list(metrics["outlines"]["lesion_sensitivity_at"].values()) == [
        1 / 4, 2 / 4, 2 / 4, 3 / 4, 3 / 4, 3 / 4,
    ]  # fmt: skip
    assert metrics["froc"] == pytest.approx(14 / 24)
    kinds = pd.read_csv(tmp_path / "v/lesions.csv").kind.value_counts().to_dict()
    assert kinds == {"found": 3, "false_positive": 3, "missed": 1, "isolated_cells": 1}


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_lesions_joined_in_one_region_are_all_detected(run, tmp_path, overlap):
    pixels = paint_box(make_background(2112, 480), (96, 96, 2016, 384), (150, 103, 165))
    lesions = [(x, 96, x + 288, 384) for x in (96, 672, 1248, 1728)]
    for lesion in lesions:
        paint_box(pixels, lesion, slides.PURPLE)
    results = run(slides.write_tiff(tmp_path / "a.tiff", pixels), tmp_path / "out", overlap=overlap)
    write_geojson(tmp_path / "a.geojson", *(make_feature(box(*b), "Tumor") for b in lesions))
    metrics = slidemaps.validate(results, tmp_path / "v", annotations="beside")
    assert len(results[0].malignant_regions) == 1
    assert metrics["outlines"]["lesions_found"] == 4 and metrics["froc"] == 1


def test_suppression_retains_highest_point_per_window():
    points_um = np.array([(0, 0), (150, 150), (300, 0), (340, 0), (0, 400)])
    assert suppress_non_maxima(points_um, np.array([0.9, 0.8, 0.6, 0.7, 0.9])).tolist() == [0, 4, 3]
    assert not len(suppress_non_maxima(np.empty((0, 2)), np.empty(0)))


def test_froc_weights_equal_repeated_slides():
    rng = np.random.default_rng(0)
    detections = [
        SlideDetections(5, rng.random(3).round(1), rng.random(n).round(1)) for n in (0, 4, 9)
    ]
    weighted = FrocCurve(detections).compute_sensitivities(np.array([2, 0, 1]))
    assert weighted == pytest.approx(
        FrocCurve([detections[0], detections[0], detections[2]]).compute_sensitivities(np.ones(3))
    )


@pytest.mark.parametrize("seed", range(3))
def test_lesions_match_distance_transform(seed):
    rng, pixel_um = np.random.default_rng(seed), 2
    centers = shapely.points(rng.uniform(200, 1200, (9, 2)))
    tumor = shapely.union_all(shapely.buffer(centers, rng.uniform(20, 130, 9)))
    y, x = (np.indices((700, 700)) + 0.5) * pixel_um
    distance_um = ndimage.distance_transform_edt(~shapely.contains_xy(tumor, x, y)) * pixel_um
    components, count = ndimage.label(
        ndimage.binary_fill_holes(distance_um < 37.5), np.ones((3, 3))
    )
    covariances = (np.cov(x[components == n], y[components == n]) for n in range(1, count + 1))
    expected_um = sorted(
        4 * np.linalg.eigvalsh(covariance).max() ** 0.5 for covariance in covariances
    )
    assert sorted(map(measure_major_axis, merge_lesions(tumor))) == pytest.approx(
        expected_um, abs=4
    )
