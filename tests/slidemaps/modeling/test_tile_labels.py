"""Tile labels from QuPath exports. The tumor has 4 × 4 tiles, and the stroma 2 × 4."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely

import slidemaps
from models.bundle.class_labels import ClassLabelMapping
from slidemaps.modeling.tile_labels import TileLabeler
from tests.support import slides
from tests.support.outputs import read_features
from tests.support.slides import make_feature, write_geojson
from wsi.annotations import read_annotations
from wsi.geometry import SizePx, SlideExtent

TUMOR, STROMA = shapely.box(0, 0, 40, 40), shapely.box(60, 0, 80, 40)
INSIDE, SLIDE_BOX = shapely.box(10, 10, 30, 30), shapely.box(0, 0, 100, 50)
BOXES = np.array([(x, y, 10, 10) for y in range(0, 50, 10) for x in range(0, 100, 10)])


def count_labels(path, rest_benign=False):
    labels = TileLabeler(ClassLabelMapping(), 0.75, rest_benign).label(
        BOXES, read_annotations(path)
    )
    return tuple(int(np.sum(labels.get((name, name), 0))) for name in ("malignant", "benign"))


@pytest.mark.parametrize(
    ("shape", "name", "expected", "expected_with_rest"),
    [
        (INSIDE, "Ignore*", (12, 8), (12, 34)),
        (INSIDE, "Artefact*", (12, 8), (12, 34)),
        (INSIDE, "Necrosis", (12, 8), (12, 34)),
        (INSIDE, "Tumor: Necrosis", (12, 8), (12, 34)),
        (INSIDE, "Stroma", (12, 8), (12, 34)),
        (TUMOR, "Benign", (0, 8), (0, 34)),
        (shapely.box(30, 0, 50, 40), "Normal", (12, 12), (12, 34)),
        (shapely.box(60, 0, 70, 10), "Suspicious", (16, 7), (16, 33)),
        (SLIDE_BOX, "Region*", (16, 8), (16, 34)),
        (shapely.box(0, 0, 50, 50), "Region*", (16, 8), (16, 17)),
        (SLIDE_BOX, "Tissue", (16, 8), (16, 8)),
        (SLIDE_BOX, None, (16, 8), (16, 8)),
    ],
)
def test_overlapping_annotation_changes_tile_labels(
    tmp_path, shape, name, expected, expected_with_rest
):
    areas = make_feature(TUMOR, "Tumor"), make_feature(STROMA, "Stroma"), make_feature(shape, name)
    path = write_geojson(tmp_path / "a.json", *areas)
    assert (count_labels(path), count_labels(path, rest_benign=True)) == (
        expected,
        expected_with_rest,
    )


@pytest.mark.parametrize(
    ("text", "expected"), [("12", (16, 0)), ("Fat", (0, 16)), ("Fold", (0, 0))]
)
def test_region_name_overrides_layer_name(tmp_path, text, expected):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in TUMOR.exterior.coords)
    (tmp_path / "a.xml").write_text(
        f'<Annotations><Annotation Name="Tumor"><Regions><Region Type="0" Text="{text}">'
        f"<Vertices>{vertices}</Vertices></Region></Regions></Annotation></Annotations>"
    )
    assert count_labels(tmp_path / "a.xml") == expected


def test_relabeled_region_overrides_tile_objects(run, tmp_path, caplog):
    [result] = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")
    regions = json.dumps(read_features(result.directory / "regions.geojson")).replace(
        "Malignant", "Benign"
    )
    write_geojson(
        tmp_path / "a.json",
        *json.loads(regions),
        *read_features(result.directory / "tiles.geojson"),
    )
    slidemaps.dataset(tmp_path / "a.svs", tmp_path / "data")
    assert pd.read_csv(tmp_path / "data/labels.csv").label.tolist() == ["benign"] * len(
        result.tiles
    )
    assert "× tile" in caplog.text


@pytest.mark.parametrize("channel", [None, 0, 2])
@pytest.mark.parametrize(
    ("values", "expected"), [((1, 2), (25, 25)), ((1, 1), (0, 50)), ((2, 2), (50, 0))]
)
def test_mask_values_are_assigned_by_option(tmp_path, channel, values, expected):
    """As in PANDA, whose masks have the class in the red channel, and 1 for benign."""
    mask = np.tile(np.repeat(np.uint8(values), 50), (50, 1))
    if channel is not None:
        mask = np.dstack([mask * (index == channel) for index in range(3)])
    path = slides.write_tiff(tmp_path / "a_mask.tiff", mask, level_widths=[50], compression="lzw")
    labels = TileLabeler(ClassLabelMapping(malignant=["2"], benign=["1"]), 0.75).label(
        BOXES, read_annotations(path, SlideExtent(SizePx(100, 50)))
    )
    assert tuple(np.sum(labels.get((n, n), 0)) for n in ("malignant", "benign")) == expected
