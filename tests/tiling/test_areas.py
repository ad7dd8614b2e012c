import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tiling.measurements import TissueAreas
from wsi.annotations.polygonization import polygonize_labels
from wsi.geometry import SizePx, SpacingUm


@given(arrays(bool, (6, 7)), arrays(np.uint8, (5, 5), elements=st.integers(0, 2)))
def test_area_matches_pixel_count(tissue, labels):
    polygons, _ = polygonize_labels(labels, np.arange(6) * 4, np.arange(6) * 6)
    upsampled = tissue.repeat(5, axis=0).repeat(3, axis=1)
    y, x = np.indices(upsampled.shape) + 0.5
    counts = [upsampled[shapely.contains_xy(polygon, x, y)].sum() for polygon in polygons]
    areas = TissueAreas(SpacingUm(500, 2000), tissue, SizePx(3, 5))
    assert areas.measure_mm2(polygons).tolist() == pytest.approx(counts)


@given(st.integers(0, 10**6))
def test_area_of_slanted_polygon_matches_overlay(seed):
    rng = np.random.default_rng(seed)
    tissue = rng.random((5, 5)).repeat(12, axis=0).repeat(12, axis=1) < 0.6
    blocks, _ = polygonize_labels(tissue.view(np.uint8), np.arange(61) * 3, np.arange(61) * 5)
    polygon = shapely.make_valid(shapely.Polygon(rng.random((7, 2)) * (180, 300)))
    region = polygon.difference(shapely.Point(90, 150).buffer(30))
    expected = shapely.area(shapely.intersection(blocks, region)).sum()
    areas = TissueAreas(SpacingUm(500, 2000), tissue, SizePx(3, 5))
    assert areas.measure_total_mm2(region) == pytest.approx(expected, abs=15)  # a pixel of the mask
