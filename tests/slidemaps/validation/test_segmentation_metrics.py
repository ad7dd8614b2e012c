"""`validate` against tumor annotations."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from shapely import affinity, box

import slidemaps
from slidemaps.cli import main
from tests.support import formats, slides
from tests.support.outputs import read_shapes
from tests.support.slides import PURPLE, make_background, make_feature, paint_box, write_geojson
from tests.support.validation import (
    TISSUE,
    compute_confusion_areas,
    get_confusion_areas,
    run_validation,
)
from wsi.annotations import read_annotations

DARK_BOX = box(288, 192, 480, 384)
TUMOR_POLYGON = shapely.Polygon([(330, 150), (620, 240), (560, 470), (300, 400)])


@pytest.fixture(scope="module")
def section_results(run, tmp_path_factory):
    """Results whose source slide has been deleted."""
    directory = tmp_path_factory.mktemp("section")
    results = run(slides.write_tiff(directory / "a.tiff", slides.make_section()), directory / "out")
    (directory / "a.tiff").unlink()
    return results


def test_areas_match_polygon_intersection(section_results, tmp_path):
    metrics = run_validation(section_results, tmp_path, (TUMOR_POLYGON, "Tumor"))
    true_positive, false_positive, false_negative, true_negative = compute_confusion_areas(
        DARK_BOX, TUMOR_POLYGON, TISSUE.difference(TUMOR_POLYGON)
    )
    assert get_confusion_areas(metrics) == pytest.approx(
        [true_positive, false_positive, false_negative, true_negative]
    )
    assert metrics["dice"] == pytest.approx(
        2 * true_positive * 1e6 / (DARK_BOX.area + TUMOR_POLYGON.area)
    )
    assert metrics["iou"] == pytest.approx(true_positive * 1e6 / DARK_BOX.union(TUMOR_POLYGON).area)
    assert metrics["sensitivity"] == pytest.approx(true_positive * 1e6 / TUMOR_POLYGON.area)
    assert metrics["specificity"] == pytest.approx(true_negative / (true_negative + false_positive))
    assert metrics["slide_roc_auc"] is None and metrics["intervals_95"]["dice"] is None
    assert json.loads((tmp_path / "v/metrics.json").read_text()) == metrics
    assert pd.read_csv(tmp_path / "v/by-slide.csv").dice[0] == pytest.approx(metrics["dice"])
    assert metrics.table.value[0] == round(metrics["dice"], 4) and "Dice" in metrics._repr_html_()

    missed_shapes = read_shapes(tmp_path / "v/errors/a.tiff.geojson", "False negative")
    assert (
        shapely.union_all(missed_shapes)
        .symmetric_difference(TUMOR_POLYGON.difference(DARK_BOX))
        .area
        < 9
    )
    red, green, blue = np.moveaxis(np.asarray(Image.open(tmp_path / "v/errors/a.tiff.png")), 2, 0)
    image_ratio = ((red < 100) & (blue > 200)).sum() / ((red > 170) & (green < 110)).sum()
    assert image_ratio == pytest.approx(false_negative / true_positive, rel=0.05)


def test_validate_handles_overlap_scan_bounds_and_roi(run, tmp_path):
    pixels = paint_box(
        paint_box(make_background(1280, 1024), (288, 288, 1248, 960)), (480, 576, 672, 768), PURPLE
    )
    path = formats.write_leica_scn(tmp_path / "a.scn", [(pixels[256:, 256:], (256, 256), 1)])
    tumor = shapely.Polygon([(500, 550), (1200, 600), (1150, 800), (450, 740)])
    roi = write_geojson(tmp_path / "roi.json", make_feature(box(100, 100, 600, 640)))
    [result] = results = run(path, tmp_path / "out", overlap=0.5, roi=roi)
    metrics = run_validation(results, tmp_path, (affinity.translate(tumor, -256, -256), "Tumor"))
    scored = shapely.union_all([region.polygon for region in result.regions])
    [predicted] = [region.polygon for region in result.malignant_regions]
    expected = compute_confusion_areas(predicted, tumor, scored.difference(tumor), scored)
    assert get_confusion_areas(metrics) == pytest.approx(expected)
    unscored_mm2 = tumor.difference(scored).area / 1e6
    assert metrics["outlines"]["unscored_tumour_mm2"] == pytest.approx(unscored_mm2)
    assert metrics["sensitivity_with_unscored"] == pytest.approx(expected[0] * 1e6 / tumor.area)
    assert any("never scored" in warning for warning in metrics["warnings"])
    [unscored_polygon] = read_shapes(tmp_path / "v/errors/a.scn.geojson", "Unscored tumour")
    assert unscored_polygon.bounds[2] == 1200 - 256


LEFT, CORNER, INNER = box(96, 96, 400, 672), box(250, 150, 350, 260), box(400, 250, 440, 300)
REST = TISSUE.difference(TUMOR_POLYGON)


@pytest.mark.parametrize(
    ("others", "options", "malignant", "benign"),
    [
        ([(CORNER, "Ignore*")], {}, TUMOR_POLYGON - CORNER, REST - CORNER),
        ([(CORNER, "Atypia")], {}, TUMOR_POLYGON - CORNER, REST - CORNER),
        ([(CORNER, "Atypia")], {"malignant": "Atypia"}, TUMOR_POLYGON | CORNER, REST - CORNER),
        ([(CORNER, None)], {}, TUMOR_POLYGON, REST - CORNER),
        ([(LEFT, "Region*")], {}, TUMOR_POLYGON, LEFT - TUMOR_POLYGON),
        ([(INNER, "Stroma")], {}, TUMOR_POLYGON - INNER, REST | INNER),
        ([(TISSUE, "Stroma")], {"only_annotated": True}, TUMOR_POLYGON, REST),
        (
            [(CORNER, "Stroma")],
            {"only_annotated": True},
            TUMOR_POLYGON - CORNER,
            CORNER - TUMOR_POLYGON,
        ),
        ([(TUMOR_POLYGON, "Tumor"), (INNER, "DCIS")], {}, TUMOR_POLYGON, REST),
    ],
)
def test_ambiguous_areas_are_excluded(
    section_results, tmp_path, others, options, malignant, benign
):
    metrics = run_validation(
        section_results, tmp_path, (TUMOR_POLYGON, "Tumor"), *others, **options
    )
    expected = compute_confusion_areas(DARK_BOX, malignant, benign)
    assert get_confusion_areas(metrics) == pytest.approx(expected, abs=1e-8)
    excluded_mm2 = TISSUE.area / 1e6 - sum(expected)
    assert metrics["outlines"]["unjudged_mm2"] == pytest.approx(excluded_mm2, abs=1e-8)


SLIVER = box(300, 200, 320, 380)


@pytest.mark.parametrize(
    ("outlines", "cause"),
    [
        ([(SLIVER, "Tumor")], "over 3 times"),
        ([(DARK_BOX, "Tumor"), (box(600, 500, 700, 600), "Stroma")], "benign tissue too"),
        ([(SLIVER, "Tumor"), (box(100, 200, 280, 380), "Fat")], "benign tissue too"),
    ],
)
def test_partial_outlines_report_both_metrics(section_results, tmp_path, outlines, cause):
    metrics = run_validation(section_results, tmp_path, *outlines)
    expected = run_validation(section_results, tmp_path, *outlines, only_annotated=True)
    annotated = metrics["partial_outlines"]["only_annotated"]
    assert annotated == pytest.approx({name: expected[name] for name in annotated})
    for text in ("partial on a.tiff", cause, f"Dice is {metrics['dice']:.3f}", "1.000 within"):
        assert text in metrics["warnings"][0]
    assert metrics.table.value_only_annotated[0] == 1 and expected["partial_outlines"] is None


@pytest.mark.parametrize(
    "outlines",
    [
        [(TUMOR_POLYGON, "Tumor"), (INNER, "Stroma")],
        [(SLIVER, "Tumor"), (LEFT, "Region*")],
        [(SLIVER, "Tumor"), (TISSUE, "Stroma")],
        [(box(600, 500, 620, 520), "Tumor")],
    ],
)
def test_exhaustive_outlines_are_not_reported_as_partial(section_results, tmp_path, outlines):
    assert run_validation(section_results, tmp_path, *outlines)["partial_outlines"] is None


def test_cli_prints_partial_outlines_first(section_results, tmp_path, capsys):
    path = write_geojson(tmp_path / "a.geojson", make_feature(SLIVER, "Tumor"))
    arguments = [section_results[0].directory.parent, "-o", tmp_path / "v", "--annotations", path]
    assert main(["validate", *map(str, arguments)]) == 0
    first_line, _, dice_line, *_ = capsys.readouterr().out.splitlines()
    assert "partial" in first_line and "0.178; 1.000 with --only-annotated" in dice_line


def test_predictions_as_ground_truth_warn(section_results, tmp_path, caplog):
    path = section_results[0].directory / "regions.geojson"
    assert slidemaps.validate(section_results, tmp_path / "v", annotations=path)["dice"] == 1
    assert "2 of the 2 outlines in regions.geojson are regions that slidemaps" in caplog.text


def test_binary_and_blank_masks_define_tumor(section_results, tmp_path):
    mask = np.zeros((768 // 4, 960 // 4), np.uint8)
    Image.fromarray(mask).save(tmp_path / "blank.png")
    mask[48:96, 96:120] = 255  # the right half of the dark square
    Image.fromarray(mask).save(tmp_path / "a.png")
    half, blank = (
        slidemaps.validate(section_results, tmp_path / "v", annotations=tmp_path / name)
        for name in ("a.png", "blank.png")
    )
    assert (half["dice"], half["sensitivity"]) == pytest.approx((2 / 3, 1))
    assert (blank["dice"], blank["sensitivity"], blank["froc"]) == (0, None, None)
    assert not (tmp_path / "v/froc.png").exists()
    with pytest.raises(slidemaps.SlideError, match="no class of known meaning"):
        slidemaps.validate(
            section_results, tmp_path / "v", annotations=tmp_path / "a.png", malignant=["2"]
        )


@pytest.mark.parametrize(
    ("outlines", "options", "cause"),
    [
        ([(TUMOR_POLYGON, None)], {}, "only 'unclassified'; give each with --malignant"),
        ([(box(5000, 0, 6000, 99), "Tumor")], {}, "drawn on this slide at full resolution"),
        ([(LEFT, "Stroma")], {"manifest": {"label": "cancer"}}, "outlines no tumour, but"),
        (None, {}, "nothing to compare"),
        (None, {"manifest": {"label": "1"}}, "is the label '1' malignant or benign"),
        (None, {"manifest": {"slide": "b.svs"}}, "names none of the mapped slides"),
        (None, {"annotations": "."}, "no finished slide has outlines"),
        (None, {"only_annotated": True}, "needs --annotations"),
    ],
)
def test_invalid_input_error_names_cause(section_results, tmp_path, outlines, options, cause):
    if "manifest" in options:
        options = {"manifest": pd.DataFrame([{"slide": "a.tiff"} | options["manifest"]])}
    with pytest.raises(slidemaps.SlideError, match=cause):
        if outlines:
            run_validation(section_results, tmp_path, *outlines, **options)
        else:
            slidemaps.validate(section_results, tmp_path / "v", **options)
    assert not (tmp_path / "v/metrics.json").exists()


def test_camelyon_file_is_scored_without_slide(section_results, real_data, tmp_path):
    """The stored grid is scaled up so that the slide covers the file's annotations."""
    source = real_data / "annotations/asap-camelyon16.xml"
    tumor = shapely.union_all([area.geometry for area in read_annotations(source).areas])
    zoom = int(max(tumor.bounds[2] / 960, tumor.bounds[3] / 768)) + 1
    directory = shutil.copytree(section_results[0].directory, tmp_path / "out/a.tiff")
    record = json.loads((directory / "tiles.zarr/record.json").read_text())
    grid = record["source"]["grid"]
    for owner, key in (
        (grid, "slide"),
        (grid, "tile"),
        (record, "tissue_step_px"),
        (record, "preview_box_px"),
    ):
        owner[key] = [zoom * px for px in owner[key]]
    grid["spacing"] = [0.243, 0.243]
    (directory / "tiles.zarr/record.json").write_text(json.dumps(record))
    metrics = slidemaps.validate(tmp_path / "out", tmp_path / "v", annotations=source)["outlines"]
    annotated_keys = ("true_positive", "false_negative", "unscored_tumour", "outlined_glass")
    assert sum(metrics[f"{name}_mm2"] for name in annotated_keys) == pytest.approx(
        tumor.area * 0.243**2 / 1e6
    )
    assert metrics["lesions"] > 0
