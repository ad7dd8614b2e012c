"""Everything that commit 2552527 stored, in format 2, opens completely."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr

import slidemaps
from models.federation.keys import Keys, serialize_public_key
from slidemaps.output_directory import OutputDirectory
from slidemaps.results.integrity import has_well_formed_files
from tests.support import encoders
from tests.support.outputs import hash_outputs, read_features
from tests.support.stored_formats import extract_format_2
from tests.support.viewer import ViewerClient

SQUARE_MM2 = 0.192**2


@pytest.fixture
def stored(tmp_path, monkeypatch):
    encoders.use_offline_hub(monkeypatch, tmp_path / "hub")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))
    return extract_format_2(tmp_path)


def get_base_models(stored):
    return [stored / "models/cnn", stored / "models/vit"]


def assert_has_columns(actual, expected_path, columns=None, atol=1e-4):
    """Compare with the stored table's columns. `actual` may have more."""
    expected = pd.read_csv(expected_path, usecols=columns)
    assert len(expected) > 0
    pd.testing.assert_frame_equal(actual[list(expected)], expected, atol=atol, check_dtype=False)


def test_results_open_without_modification(stored):
    digests_before, results = hash_outputs(stored / "out"), slidemaps.open_results(stored / "out")
    assert results.table.status.tolist() == ["done", "done", "failed"]
    columns = ["slide", "patient", "site", "slide_call", "slide_score", "malignant_mm2"]
    assert_has_columns(results.table, stored / "out/slides.csv", columns)
    columns = ["patient", "patient_call", "slides", "slides_failed", "malignant_mm2"]
    assert_has_columns(results.patients, stored / "out/patients.csv", columns)
    assert results.parts.patient.tolist() == ["P2", "P1"] and results["unreadable.svs"].error

    slide = results["tumor.svs"]
    summary = json.loads((slide.directory / "summary.json").read_text("utf-8"))
    assert all(slide.summary[key] == summary[key] for key in summary.keys() - {"provenance"})
    assert len(slide.tiles) == len(slide.embeddings("cnn")) == len(slide.embeddings("vit")) == 48
    assert [region.polygon.area for region in slide.malignant_regions] == [192**2] * 2
    for layer in ("probability", "gradcam", "rollout", "siou"):
        assert np.nanmax(slide.maps()[layer].compute()) > 0
    assert slide.plot(slides=stored / "slides").axes
    assert hash_outputs(stored / "out") == digests_before


def test_results_are_up_to_date(run, stored):
    tiles = (stored / "out/tumor.svs/tiles.csv").read_bytes()
    options = {"model": get_base_models(stored), "scheduler": "no such scheduler"}
    [slide] = run(stored / "slides/tumor.svs", stored / "out", **options)
    assert slide.tile_images().compute().shape == (48, 96, 96, 3)
    assert (stored / "out/tumor.svs/tiles.csv").read_bytes() == tiles
    assert not list(stored.rglob("*.kept*"))


def test_overwrite_adds_attribution_once(run, stored):
    arguments = stored / "slides/tumor.svs", stored / "out"
    options = {"model": get_base_models(stored), "overwrite": True}
    [slide] = run(*arguments, **options)
    assert np.nanmax(slide.maps()["attribution"].compute()) > 0
    [again] = run(*arguments, **options, scheduler="no such scheduler")
    assert again.summary == slide.summary


def test_export_reproduces_the_stored_export_and_retains_corrections(stored):
    corrections = (stored / "out/benign.svs/corrections.geojson").read_bytes()
    directory = slidemaps.export(stored / "out", threshold=0.9)["tumor.svs"].directory
    for name in ("tiles", "parts"):
        expected_path = stored / f"expected/{name}-at-0.9.csv"
        assert_has_columns(pd.read_csv(directory / f"{name}.csv"), expected_path)
    actual, expected = (
        [
            (feature["geometry"], feature["properties"]["classification"])
            for feature in read_features(p)
        ]
        for p in (directory / "regions.geojson", stored / "expected/regions-at-0.9.geojson")
    )
    assert actual == expected
    assert (stored / "out/benign.svs/corrections.geojson").read_bytes() == corrections
    assert not list(stored.rglob("*.kept*"))


def test_store_with_zstd_close_up_is_exported_unless_truncated(stored):
    """Format 2 compressed the close-up with zstd, and every other array with Blosc."""
    store = stored / "out/tumor.svs/tiles.zarr"
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    options = {"attributes": {"box_px": [0, 0, 64, 64]}, "compressors": {"id": "zstd", "level": 0}}
    zarr.create_array(store / "close_up", data=pixels, zarr_format=2, overwrite=True, **options)
    OutputDirectory(store.parent).record(store.name)
    assert slidemaps.export(stored / "out")["tumor.svs"].status == "done"
    (chunk := store / "close_up/0.0.0").write_bytes(chunk.read_bytes()[:-100])
    assert not has_well_formed_files(store)


def test_viewer_serves_results(stored):
    with slidemaps.view(stored / "out", slides=stored / "slides") as viewer:
        client = ViewerClient(viewer)
        key = client.map("tumor.svs")["key"]
        assert client.get("tile", x=300, y=200, **key)["cells"]["label"] == "malignant"
        assert client.get("layer.png", z=0, x=0, y=0, layer="gradcam", **key).startswith(b"\x89PNG")


def test_corrections_finetune_the_stored_models(stored):
    areas = slidemaps.teach(
        stored / "out", stored / "finetuned", model=get_base_models(stored), slide_labels=False
    ).areas
    assert (areas.malignant_mm2_before / SQUARE_MM2).round(1).tolist() == [1, 2]
    assert (areas.malignant_mm2_after / SQUARE_MM2).round(1).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side_px"), [("taught", 96), ("trained", 32), ("encoder-head", 32)]
)
def test_bundle_reproduces_its_predictions(stored, name, side_px):
    directory = stored / "predicted" / name
    expected_path = shutil.copy(directory / "predictions.csv", stored / "expected")
    actual = slidemaps.predict(
        stored / f"fields/{side_px}", directory, model=stored / "models" / name, mpp=1
    )
    # The fine-tuned ViT's bias is 1,057, so its stored probability is 6e-4 from that of float64.
    atol = 5e-4 if name == "taught" else 1e-4  # the ensemble halves that error
    assert_has_columns(actual, expected_path, ["p_malignant", "label", "certainty"], atol)
    assert not list(stored.rglob("*.kept*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trained", "encoder-head"])
def test_bundle_retains_its_test_split(stored, name):
    model, output_directory = stored / "models" / name, stored / "scores"
    slidemaps.evaluate(model, stored / "images", output_directory, mpp=1, explain_tiles=0)
    actual = pd.read_csv(output_directory / "scores.csv")
    assert_has_columns(actual, stored / f"expected/{name}-scores.csv", ["patient", "p_malignant"])


def test_review_reproduces_its_scores(stored):
    expected = json.loads((stored / "review/scores.json").read_text("utf-8"))
    actual = slidemaps.review_score(stored / "review", stored / "answers.json")
    assert expected["agreement"] and json.loads(json.dumps(actual)) == expected
    assert not list(stored.rglob("*.kept*"))


def test_federation_keys_load_and_accept_a_new_site(stored):
    previous_files = {path: path.read_bytes() for path in stored.glob("keys/**/*.*")}
    slidemaps.federate_keys(stored / "keys", address="127.0.0.1:8443", sites=["north", "east"])
    coordinator = Keys.read(stored / "keys/coordinator", is_coordinator=True)
    sites = [
        Keys.read(stored / "keys/sites" / name, is_coordinator=False)
        for name in ("east", "north", "south")
    ]
    public_keys = {
        site.directory.name: serialize_public_key(site.load_private_key().public_key())
        for site in sites
    }
    assert coordinator.load_site_keys() == public_keys
    assert {site.address for site in sites} == {coordinator.address}
    assert {path: path.read_bytes() for path in previous_files} == previous_files
