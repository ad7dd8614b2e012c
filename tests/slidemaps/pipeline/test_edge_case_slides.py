"""Edge-case slides, through the complete pipeline."""

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from pydicom import uid
from yaozarrs import validate_zarr_store

import slidemaps
from slidemaps.results import layout
from tests.support import dicom, formats, slides
from tests.support.bundles import make_card, make_random_classifier, save_test_bundle
from tests.support.outputs import read_features, read_shapes, select_tiles_inside
from tests.support.slides import make_background, make_feature, paint_box, write_geojson
from wsi.slide import Slide


@pytest.mark.parametrize(
    ("pixels", "tiles"),
    [
        (make_background(960, 768), 0),
        (paint_box(make_background(960, 768), (500, 500, 512, 512)), 0),
        (paint_box(make_background(70, 60), (0, 0, 70, 60)), 1),
    ],
    ids=["blank", "speck", "smaller than a tile"],
)
def test_nearly_empty_slide_succeeds(run, tmp_path, pixels, tiles):
    result = run(slides.write_svs_slide(tmp_path / "a.svs", pixels), tmp_path / "out")[0]
    assert result.status == "done" and len(result.tiles) == len(result.regions) == tiles
    assert {path.name for path in result.directory.iterdir()} == {
        *layout.RESULT_FILES,
        ".slidemaps",
    }
    assert ("No tissue was found." in result.summary["warnings"]) == (not tiles)
    assert result.summary["tissue_mm2"] == pytest.approx(tiles * 70 * 60 / 1e6)
    validate_zarr_store(str(result.directory / "maps.zarr"))


def test_polygons_preserve_hole_and_island(run, tmp_path):
    pixels = paint_box(make_background(1440, 1440), (96, 96, 1344, 1344))
    pixels[288:1152, 288:1152] = slides.BACKGROUND
    paint_box(pixels, (624, 624, 816, 816))
    ring, island = run(slides.write_svs_slide(tmp_path / "a.svs", pixels, 2), tmp_path / "out")[
        0
    ].regions
    assert island.polygon.within(shapely.Polygon(ring.polygon.interiors[0]))


def test_corrupt_tile_is_unreadable_and_never_benign(run, tmp_path):
    path = slides.corrupt_tile(slides.write_svs_slide(tmp_path / "a.svs"), 6)
    result, corrupt_box = run(path, tmp_path / "out")[0], shapely.box(480, 192, 768, 576)
    unreadable_tiles = result.tiles.query("status != 'ok'")
    assert result.status == "partial" and set(unreadable_tiles.status) == {"unreadable"}
    assert (
        unreadable_tiles.equals(select_tiles_inside(result.tiles, corrupt_box))
        and len(unreadable_tiles) == 12
    )
    assert unreadable_tiles[["p_malignant", "label", "siou", "p_cnn"]].isna().all(axis=None)
    maps = {name: cells[12:36, 30:48].compute() for name, cells in result.maps().items()}
    assert np.isnan(maps["probability"]).all() and not maps["prediction"].any()
    assert maps["excluded"].all() and result.summary["unscored_mm2"] == pytest.approx(12 * 0.096**2)
    assert not any(region.polygon.overlaps(corrupt_box) for region in result.regions)


def test_unusual_formats_match_svs_areas(run, tmp_path):
    cohort, pixels = tmp_path / "in", slides.make_section()
    slides.write_svs_slide(cohort / "plain.svs")
    levels = [
        (formats.pad_to_tiles(formats.downsample_by_factor(pixels, k)), {"subfiletype": 1})
        for k in (2, 4, 8)
    ]
    formats.write_tiff_pages(cohort / "padded.tif", (pixels, {}), *levels)
    jpeg = {"syntax": uid.JPEGBaseline8Bit, "encode": slides.encode_jpeg}
    dicom.write_instance(cohort / "dicom/a.dcm", pixels, **jpeg)
    dicom.write_instance(
        cohort / "dicom/b.dcm",
        formats.downsample_by_factor(pixels, 2),
        kind="VOLUME/RESAMPLED",
        **jpeg,
    )
    images = [("1", formats.make_label_image(), 1, []), ("2", pixels, 1, [4])]
    formats.write_multi_image_ome_tiff(cohort / "label.ome.tif", images)
    # The second scan starts at 3072 px, on the same grid of tiles as the first.
    wide = np.hstack([pixels, make_background(900, 768)])
    formats.write_multi_image_ome_zarr(
        cohort / "two.zarr", [("a", wide, 1, [4]), ("b", pixels, 1, [4])]
    )
    results = run(cohort, tmp_path / "out")
    assert results.all_done and len(results) == 5
    for result in results:
        for area in ("tissue_mm2", "malignant_mm2"):
            expected = results["plain.svs"].summary[area] * (2 if "two" in result.name else 1)
            assert result.summary[area] == pytest.approx(expected, rel=0.02), result.name


def test_ink_and_blur_are_counted_and_rendered(run, tmp_path):
    pixels = paint_box(make_background(1920, 1152), (96, 96, 1824, 1056))
    for x in range(192, 576, 24):
        paint_box(pixels, (x, 288, x + 12, 672), slides.PURPLE)
    pixels[288:672, 192:576] = cv2.GaussianBlur(pixels, (0, 0), 5)[288:672, 192:576]
    pixels[:, 1152:1344] = (40, 140, 90)
    result = run(slides.write_svs_slide(tmp_path / "a.svs", pixels), tmp_path / "out")[0]
    counts = result.summary["tiles"]
    assert result.status == "done" and counts["blurred"] == 16 and counts["ink"] >= 20
    assert result.tiles.query("status != 'ok'").label.isna().all()
    assert set(np.unique(result.maps()["excluded"].compute())) == {0, 3, 4}
    report = (result.directory / "report.html").read_text("utf-8")
    assert "Not scored: out of focus" in report and "Not scored: under ink" in report


def test_broken_slides_do_not_affect_others(run, tmp_path):
    cohort = tmp_path / "cohort"
    valid_slide = slides.write_svs_slide(cohort / "sound.svs")
    (cohort / "cut.svs").write_bytes(valid_slide.read_bytes()[:50_000])
    (cohort / "empty.svs").touch()
    (cohort / "text.svs").write_text("notes")
    slides.write_tiff(cohort / "print.tiff", slides.make_section(), 352.78)
    slides.write_tiff(cohort / "grey.tiff", slides.make_section()[..., 0])
    slides.write_tiff(cohort / "coarse.tiff", slides.make_section(), 8)
    assert not run(cohort, tmp_path / "out").all_done
    table = pd.read_csv(tmp_path / "out/slides.csv", index_col="slide")
    causes = {
        "cut.svs": "truncated", "empty.svs": "is empty", "text.svs": "not a slide",
        "print.tiff": "352.78", "grey.tiff": "greyscale", "coarse.tiff": "finer scan",
    }  # fmt: skip
    assert table.status.to_dict() == dict.fromkeys(causes, "failed") | {"sound.svs": "done"}
    info_table = slidemaps.info(cohort, tmp_path / "info", model=run.keywords["model"])
    for errors in (table.error, info_table.set_index("slide").error):
        assert all(name in errors[name] and cause in errors[name] for name, cause in causes.items())
    assert info_table.tiles.sum() == table.tiles_ok.sum()
    assert (tmp_path / "info/contact-sheet-1.png").is_file()


def test_batch_mpp_never_overrides_declared_mpp(run, tmp_path):
    slides.write_tiff(tmp_path / "in/none.tiff", slides.make_section(), None)
    slides.write_tiff(tmp_path / "in/own.tiff", slides.make_section(), 0.5)
    results = run(tmp_path / "in", tmp_path / "out", mpp=1)
    assert results["none.tiff"].status == "done" and "states 0.5" in results["own.tiff"].error


def test_immunostain_gets_warning_and_no_call(run, tmp_path, caplog):
    brown = paint_box(make_background(960, 768), (96, 96, 864, 672), (165, 115, 70))
    slides.write_svs_slide(tmp_path / "in/ihc.svs", brown)
    slides.write_svs_slide(tmp_path / "in/he.svs")
    results = run(tmp_path / "in", tmp_path / "out")
    assert "not H&E" in results["ihc.svs"].summary["warnings"][0] in caplog.text
    assert not results["he.svs"].summary["warnings"]
    assert results["ihc.svs"].summary["slide_call"] == "unsure"
    assert set(results["ihc.svs"].tiles.certainty) == {"unfamiliar"}
    assert "unfamiliar" not in set(results["he.svs"].tiles.certainty)


def test_roi_loads_from_sidecar_directory_and_manifest(run, tmp_path):
    cohort, roi_directory = tmp_path / "in", tmp_path / "drawn"
    roi_directory.mkdir()
    for name, box in (("a", (288, 192, 480, 384)), ("b", (5000, 0, 5100, 90))):
        slides.write_svs_slide(cohort / f"{name}.svs")
        for directory in (cohort, roi_directory):
            write_geojson(
                directory / f"{name}.geojson",
                make_feature(shapely.box(*box)),
                make_feature(shapely.Point(1, 1)),
            )
    manifest = tmp_path / "m.csv"
    manifest.write_text("slide,roi\nin/a.svs,drawn/a.geojson\nin/b.svs,drawn/b.geojson\n")
    for index, (inputs, roi) in enumerate(
        [(cohort, "beside"), (cohort, roi_directory), (manifest, None)]
    ):
        a, b = run(inputs, tmp_path / f"out{index}", roi=roi)
        assert len(read_shapes(a.directory / "tiles.geojson", "Malignant")) == 4
        assert (
            len(read_features(a.directory / "tiles.geojson")) == 4
            and "Point" in a.summary["warnings"][0]
        )
        assert b.status == "failed" and "(5000, 0)" in b.error and "(960, 768)" in b.error


@pytest.mark.slow
def test_five_formats_give_same_labels(run, real_data, tmp_path):
    with Slide(real_data / "slides/breast-10x.svs") as slide:
        pixels = slide.read_boxes(np.array([[6144, 3072, 1920, 1920]]), 1920)[0][0]
    cohort = tmp_path / "in"
    paths = [
        slides.write_svs_slide(cohort / "a.svs", pixels),
        slides.write_tiff(cohort / "a.tiff", pixels, level_widths=[480]),
        slides.write_ome_tiff(cohort / "a.ome.tiff", pixels, level_widths=[960, 480]),
        slides.write_ome_zarr(cohort / "a.zarr", pixels),
        cohort / "a.png",
    ]
    Image.fromarray(pixels).save(paths[-1], compress_level=1)
    results = run(paths, tmp_path / "out", mpp=1, model=None)
    labels = pd.concat([r.tiles.set_index(["x", "y"]).label for r in results], axis=1).dropna()
    assert len(labels) > 0.95 * max(len(result.tiles) for result in results) > 150
    assert all((labels.iloc[:, i] == labels.iloc[:, 1]).mean() >= 0.99 for i in range(5))


def test_upsampling_model_is_checked_by_declared_spacing(tmp_path):
    card = make_card("test_resnet", 100, input_px=299, spacing_um_px=0.5)
    model = save_test_bundle(tmp_path / "model", make_random_classifier(card), card).directory
    [row] = slidemaps.info(
        slides.write_svs_slide(tmp_path / "a.svs", mpp=0.5), model=model
    ).itertuples()
    assert row.tiles > 0 and "enlarged" not in str(row.warnings)
