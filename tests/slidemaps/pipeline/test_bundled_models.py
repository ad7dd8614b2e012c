"""The default models on a real slide. Its boxes are model-labelled: a check, not ground truth."""

import numpy as np
import pandas as pd
import pytest
import shapely

from tests.support.outputs import select_tiles_inside
from wsi.annotations import read_annotations

pytestmark = pytest.mark.slow

CROP_ORIGIN_PX, CROP_ZOOM = (6144, 3328), 4


@pytest.fixture(scope="module")
def results(run, real_data, tmp_path_factory):
    names = ("breast-10x.svs", "breast-40x-crop.svs")
    output_directory = tmp_path_factory.mktemp("real")
    return run([real_data / "slides" / name for name in names], output_directory, model=None)


def test_bundled_pair_classifies_tumor_and_stroma_boxes(results, real_data):
    areas = read_annotations(real_data / "slides/breast-10x.geojson").areas
    tumor, stroma = (
        pd.concat(
            select_tiles_inside(results[0].tiles, a.geometry) for a in areas if a.class_name == name
        )
        for name in ("Tumor", "Stroma")
    )
    assert len(tumor) > 15 and (tumor.label == "malignant").mean() >= 0.8
    assert results[0].summary["slide_call"] == "malignant"
    assert len(stroma) > 15 and (stroma.label == "benign").mean() >= 0.95


def test_40x_labels_match_10x_labels(results):
    tiles_40x = results[1].tiles.query("status == 'ok'")
    x, y = (
        tiles_40x[["x", "y"]].to_numpy() + tiles_40x[["width", "height"]].to_numpy() / 2
    ).T / CROP_ZOOM
    tumor = shapely.union_all([r.polygon for r in results[0].regions if r.label == "malignant"])
    in_tumor = shapely.contains_xy(tumor, x + CROP_ORIGIN_PX[0], y + CROP_ORIGIN_PX[1])
    # The two grids are offset by a third of a tile, so they differ along the tumour's edge.
    assert np.mean(in_tumor == (tiles_40x.label == "malignant")) > 0.85
    assert in_tumor.mean() == pytest.approx((tiles_40x.label == "malignant").mean(), abs=0.05)
