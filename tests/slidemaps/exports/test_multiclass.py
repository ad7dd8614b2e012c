"""More than two classes, from annotations to every output."""

import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from yaozarrs import validate_zarr_store

import slidemaps
from tests.support import slides
from tests.support.outputs import read_features, read_shapes
from tests.support.slides import (
    PINK,
    PURPLE,
    make_background,
    make_feature,
    paint_box,
    write_geojson,
)
from tests.support.viewer import ViewerClient

pytestmark = pytest.mark.slow

SPECIAL_CLASS_NAME = "Lésion <b>/=1"  # malignant only through the `malignant` option
CLASS_COLORS = {"Stroma": PINK, "DCIS": PURPLE, SPECIAL_CLASS_NAME: (190, 60, 110)}


def write_annotated_slide(directory, name, shift_px):
    pixels = paint_box(make_background(1056, 768), (0, 0, 1056, 768))
    boxes = {"DCIS": (96, 96, 384, 480), SPECIAL_CLASS_NAME: (528, 240, 816, 624)}
    polygons = {
        class_name: shapely.box(*np.add(box, [shift_px, 0] * 2))
        for class_name, box in boxes.items()
    }
    for class_name, area in polygons.items():
        paint_box(pixels, [int(edge) for edge in area.bounds], CLASS_COLORS[class_name])
    polygons["Stroma"] = shapely.box(0, 0, 1056, 768) - shapely.union_all(list(polygons.values()))
    slides.write_svs_slide(directory / f"{name}.svs", pixels)
    write_geojson(
        directory / f"{name}.geojson",
        *(make_feature(area, class_name) for class_name, area in polygons.items()),
    )
    return polygons


@pytest.fixture(scope="module")
def multiclass_run(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    for index in range(3):
        write_annotated_slide(directory / "in", index, 48 * index)
    table = slidemaps.dataset(
        directory / "in",
        directory / "data",
        keep_classes=True,
        malignant=[SPECIAL_CLASS_NAME],
        tile_px=48,
        max_tiles=40,
    )
    assert (table[[f"class_{name}" for name in CLASS_COLORS]] == 40).all(axis=None)
    bundle = slidemaps.train(
        directory / "data", directory / "model", arch="test_resnet", from_scratch=True, epochs=10,
        batch_size=16, learning_rate=3e-3, augment=False,
    )  # fmt: skip
    assert bundle.card.malignant_classes == ["DCIS", SPECIAL_CLASS_NAME]
    polygons = write_annotated_slide(directory, "unseen", 144)
    return (
        run(directory / "unseen.svs", directory / "out", model=bundle.directory)[0],
        polygons,
        bundle,
    )


def test_geojson_recovers_all_classes(multiclass_run):
    result, polygons, _ = multiclass_run
    polygons = polygons | {"Malignant": polygons["DCIS"] | polygons[SPECIAL_CLASS_NAME]}
    for name, area in polygons.items():
        actual = shapely.union_all(read_shapes(result.directory / "regions.geojson", name))
        assert (actual & area).area / (actual | area).area > 0.9


def test_outputs_agree_on_classes(multiclass_run):
    result, polygons, _ = multiclass_run
    tiles, classes, maps = result.tiles, result.summary["classes"], result.maps()
    assert tiles["class"].value_counts().to_dict() == {n: c["tiles"] for n, c in classes.items()}
    assert (tiles.label == tiles["class"].map({n: c["label"] for n, c in classes.items()})).all()
    assert np.allclose(
        tiles.p_malignant, tiles.p_class_DCIS + tiles[f"p_class_{SPECIAL_CLASS_NAME}"], atol=2e-6
    )
    row = pd.read_csv(result.directory.parent / "slides.csv").iloc[0]
    for name, area in polygons.items():
        region_area_mm2 = sum(r.area_mm2 for r in result.class_regions if r.class_name == name)
        assert row[f"class_{name}_mm2"] == pytest.approx(region_area_mm2)
        assert region_area_mm2 == pytest.approx(area.area / 1e6, rel=0.05)
    assert sum(c["area_mm2"] for c in classes.values()) == pytest.approx(row.scored_mm2)
    validate_zarr_store(str(result.directory / "maps.zarr"))
    assert ((maps["class"] > 1) == (maps["prediction"] == 2)).all().compute()
    assert np.nanmax(maps["p_class_DCIS"].compute()) == pytest.approx(tiles.p_class_DCIS.max())
    with tifffile.TiffFile(result.directory / "maps.ome.tiff") as tiff:
        channels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["Channel"]
    assert channels[-1]["Name"] == f"p_class_{SPECIAL_CLASS_NAME}"
    tile_features = read_features(result.directory / "tiles.geojson")
    assert [
        tile_feature["properties"]["metadata"]["class"] for tile_feature in tile_features
    ] == tiles["class"].tolist()
    report = (result.directory / "report.html").read_text("utf-8")
    assert "Lésion &lt;b&gt;" in report and "<b>/" not in report


def test_viewer_serves_class_layer(multiclass_run):
    with slidemaps.view(multiclass_run[0].directory.parent) as viewer:
        map_response = (client := ViewerClient(viewer)).map(multiclass_run[0].name)
        [classes] = [layer for layer in map_response["layers"] if layer["id"] == "classes"]
        assert {key["name"] for key in classes["keys"]} == CLASS_COLORS.keys()
        assert client.get("tile", x=300, y=200, **map_response["key"])["cells"]["class"] == "DCIS"
        layer_images = (
            client.get("layer.png", z=0, x=0, y=0, layer=layer, **map_response["key"])
            for layer in ("labels", "classes")
        )
        assert len(set(layer_images)) == 2
        titles = {layer["id"]: layer["title"] for layer in map_response["layers"]}
        assert titles["attribution_class_DCIS"] == "Attribution: DCIS"


def test_plot_draws_attribution_per_class(multiclass_run):
    result, polygons, _ = multiclass_run
    names = ["DCIS", SPECIAL_CLASS_NAME]
    figure = result.plot([f"attribution_class_{name}" for name in names], dpi=50)
    for axes, name in zip(figure.axes, names, strict=False):
        [image] = axes.images
        left, right, _, top = image.get_extent()
        pixels = image.get_array().astype(int)
        for other_name in names:
            center = polygons[other_name].centroid.coords[0]
            x, y = (np.subtract(center, (left, top)) * pixels.shape[1] / (right - left)).astype(int)
            blue_change = (
                pixels[y - 5 : y + 5, x - 5 : x + 5, 2].mean() - CLASS_COLORS[other_name][2]
            )
            assert (blue_change < 0) == (other_name == name)


def test_removed_small_region_gets_benign_class(multiclass_run, tmp_path):
    output_directory = shutil.copytree(multiclass_run[0].directory.parent, tmp_path / "out")
    [result] = slidemaps.export(output_directory, min_region_mm2=0.2)
    assert set(result.tiles["class"]) == {r.class_name for r in result.class_regions} == {"Stroma"}
