"""Everything that the first release stored, in format 1, opens completely."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import slidemaps
from models.data.datasets import find_labeled_images, validate_images
from slidemaps.synthetic_slide import draw_slide
from tests.support import slides
from tests.support.images import write_labeled_dataset
from tests.support.outputs import hash_outputs, read_features
from tests.support.stored_formats import extract_format_1
from tests.support.viewer import ViewerClient


@pytest.fixture
def stored(tmp_path):
    return extract_format_1(tmp_path)


def get_models(stored):
    return [stored / "models/cnn", stored / "models/vit"]


def test_results_are_up_to_date_for_copied_slide(run, stored):
    tiles = (stored / "out/synthetic.svs/tiles.csv").read_bytes()
    options = {"model": get_models(stored), "scheduler": "no such scheduler"}
    assert run(stored / "slides/synthetic.svs", stored / "out", **options).all_done
    assert len(pd.read_csv(stored / "out/slides.csv")) == 2
    assert (stored / "out/synthetic.svs/tiles.csv").read_bytes() == tiles
    # Format 1 has no file hashes, so its index cannot be verified as unmodified.
    assert [path.name for path in stored.rglob("*.kept*")] == ["index.kept.html"]


def test_slide_with_different_tissue_is_rejected(stored):
    pixels = slides.paint_box(
        draw_slide(1536, 384, 0).pixels, (700, 150, 800, 250), slides.BACKGROUND
    )
    slides.write_svs_slide(stored / "other/synthetic.svs", pixels)
    result = stored / "out/synthetic.svs"
    record = json.loads((result / "tiles.zarr/record.json").read_text())
    record["source"]["path"] = str(stored / "gone.svs")
    (result / "tiles.zarr/record.json").write_text(json.dumps(record))
    with pytest.raises(slidemaps.SlideError, match="not the slide that was mapped"):
        slidemaps.review_export(stored / "out", stored / "wrong", slides=stored / "other")
    slidemaps.review_export(stored / "out", stored / "review", count=3, slides=stored / "slides")
    key, expected = (pd.read_csv(stored / f"{name}/key.csv") for name in ("review", "expected"))
    pd.testing.assert_frame_equal(key.drop(columns="item"), expected.drop(columns="item"))


def test_export_reproduces_output_and_backs_up_edit(stored):
    result = stored / "out/synthetic.svs"
    (result / "tiles.csv").write_text("edited")
    slidemaps.export(stored / "out", threshold=0.3)
    expected = pd.read_csv(stored / "expected/tiles-at-0.3.csv")
    pd.testing.assert_frame_equal(pd.read_csv(result / "tiles.csv")[list(expected)], expected)
    assert read_features(result / "regions.geojson") == read_features(
        stored / "expected/regions-at-0.3.geojson"
    )
    assert (result / "tiles.kept.csv").read_text() == "edited"
    assert not [*result.glob("*.kept.*json"), *result.glob("tiles.kept.zarr")]


def test_validate_uses_tiles_and_reports_missing_data(stored, caplog):
    before, (_, result) = hash_outputs(stored / "out"), slidemaps.open_results(stored / "out")
    annotations = [
        slides.make_feature(region.polygon, "Tumor") for region in result.malignant_regions
    ]
    slides.write_geojson(stored / "synthetic.geojson", *annotations)
    manifest = pd.DataFrame({"slide": ["synthetic.svs"], "label": ["malignant"]})
    metrics = slidemaps.validate(
        stored / "out", stored / "v", annotations=stored, manifest=manifest, against=stored / "out"
    )
    assert (
        metrics["dice"]
        == metrics["slide_sensitivity"]
        == metrics["against"]["dice_between_maps"]
        == 1
    )
    assert metrics["outlines"]["true_positive_mm2"] == pytest.approx(
        result.summary["malignant_mm2"]
    )
    assert "ranked by its largest malignant region" in caplog.text
    assert "pixel size" in next(iter(metrics["errors"].values()))
    assert hash_outputs(stored / "out") == before

    _, exported = slidemaps.export(stored / "out")
    assert "has no parts.csv" in caplog.text and exported.summary["largest_malignant_mm"] > 0
    with pytest.raises(slidemaps.SlideError, match="format 1"):
        _ = exported.parts


def test_tables_have_the_current_columns(stored, cohort_output):
    actual, expected = (slidemaps.open_results(d).table for d in (stored / "out", cohort_output))
    assert "slide_call" in actual and list(actual) == list(expected)[: len(actual.columns)]


def test_bundles_reproduce_predictions(stored):
    expected = pd.read_csv(stored / "predicted/predictions.csv")
    actual = slidemaps.predict(
        stored / "fields", stored / "predicted", model=get_models(stored), mpp=1
    )
    assert list(actual)[: len(expected.columns) - 1] == list(expected)[:-1]
    for column in ("p_malignant", "p_cnn", "p_vit", "siou"):
        assert actual[column][0] == pytest.approx(expected[column][0], abs=1e-4, nan_ok=True)
    # The other two images are not a multiple of the tile size, so they use the slide grid.
    assert actual.label.tolist() == expected.label.tolist()


def test_results_open_and_view_without_modification(stored):
    before = hash_outputs(stored / "out")
    failed, result = slidemaps.open_results(stored / "out")
    assert "does not state its pixel size" in failed.error
    summary = json.loads((result.directory / "summary.json").read_text())
    assert all(result.summary[key] == summary[key] for key in summary.keys() - {"provenance"})
    assert len(result.tiles) == summary["tiles"]["ok"] and result.regions[0].label == "benign"
    assert np.isfinite(result.maps()["probability"].compute()).any()
    with slidemaps.view(stored / "out", slides=stored / "slides") as viewer:
        tile = result.tiles.query("label == 'malignant'").iloc[0]
        map_response = (client := ViewerClient(viewer)).map(result.name)
        cells = client.get("tile", x=tile.x + 9, y=tile.y + 9, **map_response["key"])["cells"]
        assert (cells["label"], cells["p_malignant"]) == ("malignant", tile.p_malignant)
        assert not client.get("slide", slide=result.name)["notices"]
        assert "format 1" in map_response["teaching"]["problem"]
        heatmap_png = client.get("layer.png", z=0, x=0, y=0, layer="rollout", **map_response["key"])
        assert heatmap_png.startswith(b"\x89PNG") and client.map(result.name, 0.9)["areas"]
    assert hash_outputs(stored / "out") == before


def test_area_definition_warns_until_overwrite(run, stored, caplog):
    slides.write_svs_slide(stored / "slides/new.svs")
    names, options = ["synthetic.svs", "new.svs"], {"model": get_models(stored)}
    paths = [stored / "slides" / name for name in names]
    assert run(paths, stored / "out", **options)[0].summary["areas_of"] == "tiles"
    assert "different kinds of area" in caplog.text
    assert run(paths, stored / "out", overwrite=True, **options)[0].summary["areas_of"] == "tissue"


@pytest.mark.slow
def test_splits_table_applies_and_moves_on_overwrite(stored):
    model, data = (
        stored / "models/cnn",
        write_labeled_dataset(stored / "data", images_per_patient=2, side_px=96),
    )
    images = validate_images(find_labeled_images(data))
    splits = ["test" if image.patient in ("P0", "P1") else "train" for image in images]
    rows = [(i.path, i.label, i.patient, s, i.digest) for i, s in zip(images, splits, strict=True)]
    (model / "training").mkdir()
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "split", "digest"])
    table.to_csv(model / "training/splits.csv", index=False)
    assert slidemaps.evaluate(model, data, stored / "scores", explain_tiles=0)["images"] == 4

    shutil.rmtree(stored / "scores")
    slidemaps.train(data, model, start_from=model, epochs=1, mpp=1, overwrite=True)
    assert slidemaps.evaluate(model, data, stored / "scores", explain_tiles=0)["images"] == 4
    assert not list(model.rglob("splits*")) and not list(model.glob("weights.kept*"))
    assert (stored / "models/cnn-private/splits.kept.csv").exists()
