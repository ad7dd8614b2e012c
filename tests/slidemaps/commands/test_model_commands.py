"""`dataset`, `predict` and `evaluate`."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import shapely

import slidemaps
from explain.randomization import run_randomization_check
from slidemaps.synthetic_slide import draw_slide
from tests.support import bundles, slides
from tests.support.images import make_image, save_image, write_labeled_dataset
from tests.support.outputs import read_shapes, run_cli
from tests.support.slides import (
    PINK,
    PURPLE,
    make_background,
    make_feature,
    paint_box,
    write_geojson,
)


@pytest.mark.slow
def test_dataset_train_run_recovers_annotation(run, tmp_path):
    synthetic_slides = [draw_slide(1728, 1344, seed) for seed in range(3)]
    for name, slide in zip(("in/a", "in/b", "unseen"), synthetic_slides, strict=True):
        slides.write_svs_slide(tmp_path / f"{name}.svs", slide.pixels)
        areas = (
            make_feature(slide.tumour, "Invasive"),
            make_feature(slide.tissue - slide.tumour, "Stroma"),
        )
        write_geojson(tmp_path / f"{name}.geojson", *areas)
    slidemaps.dataset(tmp_path / "in", tmp_path / "data", tile_px=48, max_tiles=100)
    bundle = slidemaps.train(
        tmp_path / "data", tmp_path / "model", arch="test_resnet", from_scratch=True, epochs=10,
        batch_size=16, learning_rate=3e-3,
    )  # fmt: skip
    result = run(tmp_path / "unseen.svs", tmp_path / "out", model=bundle.directory)[0]
    actual = shapely.union_all(read_shapes(result.directory / "regions.geojson", "Malignant"))
    assert (actual & synthetic_slides[2].tumour).area / (
        actual | synthetic_slides[2].tumour
    ).area > 0.7


def test_dataset_maps_classes_and_skips_holes(tmp_path):
    slides.write_svs_slide(tmp_path / "a.svs")
    ring = shapely.box(96, 96, 384, 384) - shapely.box(192, 192, 288, 288)
    write_geojson(
        tmp_path / "a.geojson",
        make_feature(ring, "InSitu"),
        make_feature(shapely.box(480, 96, 576, 192), "Nécrose"),
        make_feature(shapely.box(672, 96, 768, 192), "Nerve"),
    )
    (tmp_path / "m.csv").write_text("slide,patient,site\na.svs,P1,Zürich\n", encoding="utf-8")
    c_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    process = run_cli(
        "dataset", "m.csv", "-o", "data", "--benign", "Nécrose", cwd=tmp_path, env=c_locale
    )
    assert process.returncode == 0 and "Left unlabelled: Nerve" in process.stderr, process.stderr
    table = pd.read_csv(tmp_path / "data/labels.csv")
    assert table.label.value_counts().to_dict() == {"malignant": 8, "benign": 1}
    assert table.query("x == 192 and y == 192").empty
    assert {*table.patient, *table.site} == {"P1", "Zürich"}
    with pytest.raises(slidemaps.SlideError, match="--overwrite"):
        slidemaps.dataset(tmp_path / "a.svs", tmp_path / "data")


def test_dataset_accepts_exported_regions(run, tmp_path):
    result = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")[0]
    slidemaps.dataset(
        tmp_path / "a.svs", tmp_path / "data", annotations=result.directory / "regions.geojson"
    )
    tile_labels = pd.read_csv(tmp_path / "data/labels.csv").set_index(["x", "y"]).label
    assert tile_labels.to_dict() == result.tiles.set_index(["x", "y"]).label.to_dict()


def test_predict_scales_pads_and_tiles(model_pair, tmp_path):
    large = paint_box(
        paint_box(make_background(768, 384), (0, 0, 768, 384)), (0, 0, 384, 384), PURPLE
    )
    for name, pixels in {
        "large.png": large,
        "plain.png": large[:, 384:],
        "sub/small.png": large[:60, :80],
    }.items():
        save_image(tmp_path / "in" / name, pixels)
    (tmp_path / "in/broken.jpg").write_text("x")
    table = slidemaps.predict(tmp_path / "in", tmp_path / "out", model=model_pair, mpp=0.5)
    assert table.label.fillna("").tolist() == ["", "malignant", "benign", "malignant"]
    assert "broken.jpg cannot be read" in table.error[0] and 0 < table.siou[1] <= 1
    assert table.picture.isna().tolist() == [True, False, False, False]
    assert all((tmp_path / "out" / name).is_file() for name in table.picture[1:])
    written = pd.read_csv(tmp_path / "out/predictions.csv")
    assert list(written)[:4] == ["path", "p_malignant", "label", "siou"]

    unscaled = slidemaps.predict(tmp_path / "in/large.png", tmp_path / "out", model=model_pair)
    assert "--mpp" in unscaled.error[0]


@pytest.mark.parametrize(
    ("width", "height", "mpp"),
    [(96, 96, 1), (96, 96, 0.98), (288, 192, 1), (331, 250, 1), (500, 413, 0.47), (70, 60, 1)],
)
def test_predict_matches_run_on_same_pixels(run, model_pair, tmp_path, width, height, mpp):
    pixels = paint_box(
        paint_box(make_background(width, height), (0, 0, width, height), noise_amplitude=30),
        (9, 20, 50, 55),
        PURPLE,
        30,
    )
    path = save_image(tmp_path / "a.png", paint_box(pixels, (width - 30, 0, width, 40), PURPLE, 30))
    expected = run(path, tmp_path / "out", mpp=mpp)[0].tiles
    [image] = slidemaps.predict(path, tmp_path / "p", model=model_pair, mpp=mpp).itertuples()
    actual = pd.read_csv(tmp_path / "p/tile-predictions.csv").drop(columns="path")
    assert (expected.status == "ok").all()
    pd.testing.assert_frame_equal(actual, expected[list(actual)], atol=1e-6)
    if len(actual) == 1:
        assert (image.p_malignant, image.siou) == pytest.approx(
            (expected.p_malignant[0], expected.siou[0]), abs=1e-5, nan_ok=True
        )


@pytest.fixture
def half_dark_dataset(tmp_path):
    """Images and ground truth regions. Malignant images are dark on the left."""
    for seed in range(8):
        pixels, mask = make_image(0, seed, 96), np.zeros((96, 96), np.uint8)
        save_image(tmp_path / f"data/benign/b{seed}.png", pixels)
        pixels[:, :64], mask[:, :64] = pixels[:, :64] - np.subtract(PINK, PURPLE), 255
        save_image(tmp_path / f"data/malignant/m{seed}.png", pixels)
        if seed % 2:
            save_image(tmp_path / f"regions/m{seed}.png", mask)
        else:
            (tmp_path / "regions").mkdir(exist_ok=True)
            write_geojson(
                tmp_path / f"regions/m{seed}.geojson", make_feature(shapely.box(0, 0, 64, 96))
            )
    return tmp_path / "data", tmp_path / "regions"


def test_evaluate_distinguishes_faithful_from_random_heatmap(
    model_pair, half_dark_dataset, tmp_path
):
    metrics = slidemaps.evaluate(
        model_pair, half_dark_dataset[0], tmp_path / "out", regions=half_dark_dataset[1]
    )
    assert metrics == json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["accuracy"] == metrics["roc_auc"] == 1
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == {
        "roc", "confusion", "calibration", "faithfulness",
    }  # fmt: skip
    assert metrics["explanations"]["tiles"] == 8
    faithful, arbitrary = metrics["explanations"]["models"].values()
    regions, mosaics = faithful["localisation"].values()
    assert regions["chance"] == pytest.approx(2 / 3) and regions["heat_inside"] > 0.9
    assert mosaics["chance"] == pytest.approx(0.25) and mosaics["heat_inside"] > 0.6
    assert arbitrary["localisation"]["regions"]["heat_inside"] < 0.8
    attribution = metrics["explanations"]["attribution"]
    regions = attribution["localisation"]["regions"]
    assert regions["pixel_auc"] > 0.95 and regions["mixed_tiles"] == 8
    assert regions["pixel_auc_random"] == pytest.approx(0.5, abs=0.15)
    assert arbitrary["attribution"]["localisation"]["mosaics"]["pixel_auc"] > 0.75
    assert arbitrary["localisation"]["regions"]["pixel_auc"] < regions["pixel_auc"]
    # Rollout never reads the last layer.
    assert arbitrary["correlation_after_shuffling"]["last_layer"] == pytest.approx(1)
    # Shuffling disconnects this sparse CNN, and a constant heatmap has no rank correlation.
    assert faithful["correlation_after_shuffling"]["all_layers"] is None


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shuffling_all_layers_decorrelates_gradcam(tmp_path, monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr("explain.randomization.ensure_graphs", lambda _: [None])
    card = bundles.make_card("test_resnet")
    bundle = bundles.save_test_bundle(
        tmp_path / "model", bundles.make_random_classifier(card), card
    )
    tiles = np.array([make_image(1, seed, 96) for seed in range(16)])
    assert abs(run_randomization_check(bundle, tiles, "cpu")["all_layers"]) < 0.5


def test_multi_value_mask_requires_region_value(model_pair, half_dark_dataset, tmp_path):
    save_image(half_dark_dataset[1] / "m1.png", np.tile(np.uint8([1, 2, 3]), (96, 32)))
    with pytest.raises(slidemaps.ModelError, match=r"1, 2, 3.*--region-value"):
        slidemaps.evaluate(
            model_pair, half_dark_dataset[0], tmp_path / "out", regions=half_dark_dataset[1]
        )


def test_evaluate_excludes_training_images(tmp_path):
    data = write_labeled_dataset(tmp_path / "data")
    bundle = slidemaps.train(
        data, tmp_path / "model", arch="test_resnet", from_scratch=True, epochs=1
    )
    (data / "labels.csv").unlink()  # leaves one directory per class, with no patients
    metrics = slidemaps.evaluate(
        bundle.directory, data, tmp_path / "out", record_as="ours", explain_tiles=0
    )
    held_out = pd.read_csv(tmp_path / "model-private/splits.csv").query("split == 'test'").path
    assert set(pd.read_csv(tmp_path / "out/scores.csv").path) == {
        str((tmp_path / "model-private" / path).resolve()) for path in held_out
    }
    assert (
        slidemaps.list_models([bundle.directory])[0].card.metrics["ours"]["images"]
        == metrics["images"]
    )
