import numpy as np
import shapely
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from slidemaps.exports.geojson import QuPathFrame, write_regions
from slidemaps.results.label_map import Region, read_regions
from wsi.annotations import Provenance, read_annotations
from wsi.annotations.polygonization import polygonize_labels
from wsi.geometry import PointPx, SizePx, SlideExtent

rasters = arrays(
    np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 2)
)


def polygonize_grid(labels):
    return polygonize_labels(labels, *(np.arange(n + 1) * 10 for n in labels.shape[::-1]))


@given(rasters)
@example(np.uint8(np.indices((5, 5)).sum(0) % 2))
@example(np.uint8([[1, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 0]]))
@example(np.zeros((2, 2), np.uint8))
def test_polygons_are_valid_and_reproduce_raster(labels):
    polygons, values = polygonize_grid(labels)
    assert shapely.is_valid(polygons).all()
    assert shapely.area(polygons).sum() == 100 * (labels > 0).sum()
    y, x = np.indices(labels.shape) * 10 + 5
    rasterized = sum(
        v * shapely.contains_xy(p, x, y) for p, v in zip(polygons, values, strict=True)
    )
    assert (rasterized == labels).all()


@given(rasters, st.builds(PointPx, st.integers(0, 10**6), st.integers(0, 10**6)))
def test_regions_round_trip_through_qupath_frame(tmp_path, labels, origin):
    regions = [Region("malignant", polygon, 1.0, None) for polygon in polygonize_grid(labels)[0]]
    write_regions(tmp_path / "r.geojson", regions, QuPathFrame(origin), {})
    assert read_regions(tmp_path / "r.geojson", origin) == regions
    slide = SlideExtent(SizePx(0, 0), origin, origin)
    areas = read_annotations(tmp_path / "r.geojson", slide).areas
    assert all(area.provenance is Provenance.PREDICTION for area in areas)
    for area, region in zip(areas, regions, strict=True):
        assert area.geometry.equals(region.polygon) and area.class_name == "Malignant"
