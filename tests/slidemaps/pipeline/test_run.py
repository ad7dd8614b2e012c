"""The contents and coordinates of one slide's results."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import zarr
from yaozarrs import validate_zarr_store

import slidemaps
from slidemaps.results import layout
from tests.support import formats, slides
from tests.support.outputs import hash_outputs, read_features, read_shapes
from tests.support.slides import PURPLE, make_background, make_feature, paint_box, write_geojson

MARKER = shapely.box(288, 192, 480, 384)
TILE_MM2 = 0.096**2


@pytest.fixture(scope="module")
def result(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return run(slides.write_svs_slide(directory / "a.svs"), directory / "out")[0]


def get_mask_bounds(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def read_zarr_marker_um(result):
    group = zarr.open_group(result.directory / "maps.zarr/labels/prediction", mode="r")
    scale = group.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"]
    return get_mask_bounds(group["0"][:] == 2) * np.tile(scale[::-1], 2)


def read_csv_marker(result):
    tiles = result.tiles.query("label == 'malignant'")
    return shapely.union_all(
        shapely.box(tiles.x, tiles.y, tiles.x + tiles.width, tiles.y + tiles.height)
    )


def test_run_writes_all_files(result):
    assert result.status == "done"
    assert {path.name for path in result.directory.iterdir()} == {
        *layout.RESULT_FILES,
        ".slidemaps",
    }
    assert pd.read_csv(result.directory.parent / "slides.csv").slide.tolist() == ["a.svs"]


def test_marker_position_matches_in_zarr_csv_and_geojson(result):
    assert tuple(read_zarr_marker_um(result)) == MARKER.bounds
    assert read_csv_marker(result).equals(MARKER)
    for name in ("regions.geojson", "tiles.geojson"):
        assert shapely.union_all(read_shapes(result.directory / name, "Malignant")).equals(MARKER)
    [benign] = read_shapes(result.directory / "regions.geojson", "Benign")
    assert shapely.Polygon(benign.interiors[0]).equals(MARKER)


def test_heatmap_localizes_marker_within_tile(run, tmp_path):
    pixels = paint_box(slides.make_section(), (672, 544, 704, 576), PURPLE)
    heatmap = run(slides.write_tiff(tmp_path / "a.tiff", pixels), tmp_path / "out")[0].maps()[
        "gradcam cnn"
    ]
    tile = heatmap[30:36, 42:48].compute()  # cells of 16 px
    assert tuple(get_mask_bounds(tile > 0.6 * tile.max())) == (0, 4, 2, 6)


@pytest.mark.parametrize("write", [slides.write_tiff, slides.write_ome_tiff])
def test_marker_position_is_exact_in_odd_sized_pyramid(run, tmp_path, write):
    pixels = paint_box(make_background(4109, 4109), (2660, 2660, 4109, 4109), noise_amplitude=30)
    marker = (3420, 3420, 3800, 3800)
    path = write(tmp_path / "a.tiff", paint_box(pixels, marker, PURPLE, 30), 0.2527, [1027, 256])
    result = run(path, tmp_path / "out")[0]
    assert read_csv_marker(result).bounds == marker
    assert read_shapes(result.directory / "regions.geojson", "Malignant")[0].bounds == marker
    assert read_zarr_marker_um(result) / 0.2527 == pytest.approx(marker, abs=1)


def test_non_square_pixels_give_correct_coordinates(run, tmp_path):
    pixels = np.repeat(slides.make_section(), 5, axis=1)[:, ::4]
    result = run(slides.write_tiff(tmp_path / "a.tiff", pixels, (0.8, 1)), tmp_path / "out")[0]
    assert read_csv_marker(result).bounds == (360, 192, 600, 384)
    assert read_zarr_marker_um(result) == pytest.approx(MARKER.bounds)
    assert result.summary["malignant_mm2"] == pytest.approx(4 * TILE_MM2)


def test_sparse_tiff_uses_qupath_frame(run, tmp_path):
    pixels = paint_box(
        paint_box(make_background(1024, 1024), (288, 288, 960, 960)), (480, 576, 672, 768), PURPLE
    )
    path = slides.write_sparse_tiff(tmp_path / "a.tiff", pixels)
    result = run(path, tmp_path / "out")[0]
    [exported] = read_shapes(result.directory / "regions.geojson", "Malignant")
    assert exported.bounds == read_csv_marker(result).bounds == (480, 576, 672, 768)
    roi_result = run(
        path, tmp_path / "roi", roi=write_geojson(tmp_path / "a.json", make_feature(exported))
    )[0]
    assert roi_result.tiles.label.tolist() == ["malignant"] * 4


def test_scan_bounds_offset_round_trips_through_geojson(run, tmp_path):
    pixels = paint_box(
        paint_box(make_background(1024, 1024), (288, 288, 960, 960)), (480, 576, 672, 768), PURPLE
    )
    path = formats.write_leica_scn(tmp_path / "a.scn", [(pixels[256:, 256:], (256, 256), 1)])
    result = run(path, tmp_path / "out")[0]
    [exported] = read_shapes(result.directory / "regions.geojson", "Malignant")
    assert exported.bounds == (224, 320, 416, 512)
    assert (
        read_csv_marker(result).bounds == result.regions[1].polygon.bounds == (480, 576, 672, 768)
    )
    roi_result = run(
        path, tmp_path / "roi", roi=write_geojson(tmp_path / "a.json", make_feature(exported))
    )[0]
    assert roi_result.tiles.label.tolist() == ["malignant"] * 4


def test_scans_are_scored_in_separate_frames(run, result, tmp_path):
    declared = {"PhysicalSizeX": 1, "PhysicalSizeY": 1, "axes": "YXS"}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as file:
        for name, pixels in (
            ("first", slides.make_section()),
            ("second", slides.make_section()[:, ::-1]),
        ):
            file.write(pixels, tile=(256, 256), metadata=declared | {"Name": name})
    [both] = run(tmp_path / "a.ome.tif", tmp_path / "out")
    assert both.summary["tissue_mm2"] == pytest.approx(2 * result.summary["tissue_mm2"], rel=0.03)
    assert "holds 2 scans" in both.summary["warnings"][0]
    for number, marker in ((1, MARKER), (2, shapely.box(480, 192, 672, 384))):
        [actual] = read_shapes(both.directory / f"scans/{number}/regions.geojson", "Malignant")
        assert actual.contains(marker) and actual.hausdorff_distance(marker) < 96  # one tile
    roi = write_geojson(tmp_path / "a.json", make_feature(MARKER))
    assert (
        "which it was drawn on" in run(tmp_path / "a.ome.tif", tmp_path / "roi", roi=roi)[0].error
    )


def test_zarr_is_valid_and_matches_ome_tiff_pyramid(run, result, tmp_path):
    pixels = paint_box(
        paint_box(make_background(4800, 240), (0, 0, 4800, 240)), (4416, 48, 4464, 96), PURPLE
    )
    wide = run(slides.write_svs_slide(tmp_path / "a.svs", pixels, 2), tmp_path / "out")[0]
    for slide_result in (result, wide):
        validate_zarr_store(str(slide_result.directory / "maps.zarr"))
    for level in (0, 1):
        actual = get_mask_bounds(wide.maps(level)["prediction"].compute() == 2)
        assert tuple(actual * 2**level) == (552, 6, 558, 12)
    with tifffile.TiffFile(wide.directory / "maps.ome.tiff") as tiff:
        assert tiff.pages.first.is_tiled and tiff.pages.first.subifds
        assert tiff.ome_metadata.index("attribution") < tiff.ome_metadata.index("gradcam")
        assert 'PhysicalSizeX="16.0"' in tiff.ome_metadata and "gradcam cnn" in tiff.ome_metadata
        for level in (0, 1):
            channels = list(wide.maps(level).values())[:5]
            assert np.array_equal(tiff.series[0].levels[level].asarray(), channels, equal_nan=True)


def test_tile_table_matches_summary(result):
    tiles, summary = result.tiles, result.summary
    assert list(tiles)[:8] == [
        "x",
        "y",
        "width",
        "height",
        "status",
        "p_malignant",
        "label",
        "siou",
    ]
    assert np.allclose(tiles.p_malignant, (tiles.p_cnn + tiles.p_vit) / 2, atol=2e-6)
    assert summary["tiles"]["ok"] == len(tiles) >= 48
    assert summary["tissue_mm2"] == pytest.approx(48 * TILE_MM2, rel=0.01)
    assert summary["malignant_fraction"] == pytest.approx(4 * TILE_MM2 / summary["tissue_mm2"])
    assert summary["model_disagreement"] == ((tiles.p_cnn >= 0.5) != (tiles.p_vit >= 0.5)).mean()
    siou = summary["siou"]
    assert siou["mean"] == pytest.approx(tiles.siou.mean(), abs=1e-5)
    assert [siou[q] for q in ("q1", "median", "q3")] == pytest.approx(
        tiles.siou.quantile([0.25, 0.5, 0.75]).tolist(), abs=1e-5
    )
    assert siou["siou_as_printed"] == siou["mean"] / 2 and 0 < siou["chance"] <= 1
    assert siou["undefined_tiles"] == tiles.siou.isna().sum() > 0
    assert siou["malignant"]["tiles"] == 4


def test_result_exposes_lazy_arrays_tiles_and_regions(result):
    maps = result.maps()
    assert list(maps)[:5] == ["probability", "attribution", "gradcam cnn", "rollout vit", "siou"]
    assert np.isnan(maps["probability"][-1, -1].compute())
    assert [region.label for region in result.regions] == ["benign", "malignant"]
    dark = result.tile_images()[..., 1].mean(axis=(1, 2)).compute() < 100
    assert (dark == (result.tiles.label == "malignant")).all()
    assert slidemaps.open_results(result.directory.parent)["a.svs"].summary == result.summary


@pytest.mark.parametrize("name", ["regions.geojson", "tiles.geojson", "hotspots.geojson"])
def test_geojson_meets_qupath_requirements(run, tmp_path, name):
    path = slides.corrupt_tile(slides.write_svs_slide(tmp_path / "a.svs"), 6)
    exported = run(path, tmp_path / "out")[0].directory / name
    assert "null" not in exported.read_text()
    object_type = {"regions": "annotation", "tiles": "tile", "hotspots": "detection"}[exported.stem]
    assert read_features(exported)
    for exported_feature in read_features(exported):
        properties, geometry = exported_feature["properties"], exported_feature["geometry"]
        assert properties["objectType"] == object_type
        assert geometry["type"] == "Polygon" and shapely.geometry.shape(geometry).is_valid
        for ring in geometry["coordinates"]:
            assert ring[0] == ring[-1] and (np.round(ring, 2) == ring).all()
        assert all(type(value) is float for value in properties["measurements"].values())
        assert all(type(value) is str for value in properties.get("metadata", {}).values())
        if "classification" in properties:
            assert properties["classification"].keys() == {"name", "color"}
        else:
            assert properties["name"] == "unreadable" and not properties["measurements"]


def test_hotspots_match_marker(result):
    [spot] = read_shapes(result.directory / "hotspots.geojson", "Grad-CAM, cnn")
    assert spot.equals(MARKER)


def test_overlap_blends_without_double_counting(run, result, tmp_path):
    blended = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out", overlap=0.5)[0]
    assert len(blended.tiles) > 3 * len(result.tiles)
    assert blended.summary["tissue_mm2"] == pytest.approx(48 * TILE_MM2, rel=0.03)
    [tumor] = read_shapes(blended.directory / "regions.geojson", "Malignant")
    assert MARKER.buffer(-32).within(tumor) and tumor.within(MARKER.buffer(48))
    steps = [
        np.nanmax(np.abs(np.diff(r.maps()["probability"].compute()))) for r in (result, blended)
    ]
    assert steps[1] < steps[0] / 2


def test_export_matches_run_at_same_threshold(run, tmp_path):
    path = slides.write_svs_slide(tmp_path / "a.svs")
    run(path, tmp_path / "direct", threshold=0.001)
    run(path, tmp_path / "again")
    (tmp_path / "again/a.svs/notes.txt").write_text("mine")
    [exported] = slidemaps.export(tmp_path / "again", threshold=0.001)
    assert exported.summary["malignant_fraction"] == 1
    (tmp_path / "again/a.svs/notes.txt").unlink()
    assert hash_outputs(tmp_path / "again") == hash_outputs(tmp_path / "direct")


def test_export_drops_small_regions_without_slide(run, tmp_path):
    run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")
    (tmp_path / "a.svs").unlink()
    [exported] = slidemaps.export(tmp_path / "out", min_region_mm2=0.05)
    assert [region.label for region in exported.regions] == ["benign"]
    assert exported.summary["malignant_mm2"] == 0


def test_newer_result_format_is_rejected(tmp_path):
    (tmp_path / "a.svs").mkdir()
    (tmp_path / "a.svs/summary.json").write_text(json.dumps({"format_version": 99}))
    assert "upgrade slidemaps" in slidemaps.open_results(tmp_path)[0].error
