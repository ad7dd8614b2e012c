"""The tile store's contents, and the settings that `export` changes without rescoring."""

import numpy as np
import pytest
import shapely
import torch
import zarr

import slidemaps
from models.bundle.card import ModelCard
from models.bundle.loader import find_bundles, serialize_card
from models.networks.weights import load_classifier
from slidemaps.synthetic_slide import draw_slide
from tests.support import slides
from tests.support.outputs import hash_outputs, read_features, read_shapes
from tests.support.slides import PURPLE, paint_box


def test_store_has_logits_heatmaps_and_embeddings_per_model(run, model_pair, tmp_path):
    [result] = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")
    store = zarr.open_group(result.directory / "tiles.zarr", mode="r")
    is_scored, tiles = store["status"][:] == 1, torch.from_numpy(result.tile_images().compute())
    for bundle in find_bundles(model_pair):
        group, classifier = store[f"models/{bundle.card.name}"], load_classifier(bundle)
        with torch.no_grad():
            logits, embeddings = classifier(tiles), classifier.embed(classifier.encode(tiles))
        assert (
            group["embeddings"].dtype == np.float16
            and group["heatmaps"].shape[2:] == (bundle.card.heatmap.cells,) * 2
        )
        assert np.allclose(group["logits"][:][is_scored], logits, atol=1e-3)
        assert np.allclose(group["embeddings"][:][is_scored], embeddings, rtol=2e-3, atol=2e-3)
        assert np.isnan(group["embeddings"][:][~is_scored]).all()


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_small_region_removal_is_consistent_and_reversible(run, tmp_path, overlap):
    pixels = paint_box(slides.make_section(), (672, 480, 768, 576), PURPLE)
    run(slides.write_svs_slide(tmp_path / "a.svs", pixels), tmp_path / "out", overlap=overlap)
    [before], hashes = slidemaps.open_results(tmp_path / "out"), hash_outputs(tmp_path / "out")
    large, small_region = (region for region in before.regions if region.label == "malignant")
    [after] = slidemaps.export(tmp_path / "out", min_region_mm2=1.01 * small_region.area_mm2)

    summary, tiles = after.summary, after.tiles.query("label == 'malignant'")
    assert summary["malignant_mm2"] == large.area_mm2 and summary["regions"]["malignant"] == 1
    assert summary["scored_mm2"] == pytest.approx(before.summary["scored_mm2"])
    assert read_shapes(after.directory / "regions.geojson", "Malignant") == [large.polygon]
    assert (after.maps()["prediction"] == 2).sum().compute() * 16**2 == large.polygon.area
    assert shapely.intersects_xy(large.polygon, tiles.x + 48, tiles.y + 48).all()
    assert len(read_shapes(after.directory / "tiles.geojson", "Malignant")) == len(tiles) >= 4
    slidemaps.export(tmp_path / "out", min_region_mm2=0.0)
    assert hash_outputs(tmp_path / "out") == hashes


def copy_with_tile_size(directory, source, tile_px):
    """Copy the bundle `source` with a different `tile_px`."""
    card = ModelCard.model_validate(source.card.model_dump() | {"tile_px": tile_px})
    directory.mkdir()
    (directory / "card.json").write_text(serialize_card(card))
    (directory / "weights.safetensors").symlink_to(source.directory / "weights.safetensors")
    return directory


def test_areas_are_independent_of_tile_size(run, model_pair, tmp_path):
    path = slides.write_svs_slide(tmp_path / "a.svs", draw_slide(2400, 1800).pixels)
    wide = copy_with_tile_size(tmp_path / "wide", find_bundles(model_pair[0])[0], 256)
    areas = []
    for model in (model_pair[0], wide):
        [result] = run(path, tmp_path / f"out-{model.name}", model=model)
        areas.append(result.summary["tissue_mm2"])
        regions = read_features(result.directory / "regions.geojson")
        region_area_mm2 = sum(
            region["properties"]["measurements"]["area_mm2"] for region in regions
        )
        assert region_area_mm2 == pytest.approx(result.summary["scored_mm2"])
        assert slidemaps.info(path, model=model).tissue_mm2[0] == pytest.approx(areas[-1])
    assert areas[1] == pytest.approx(areas[0], rel=0.03)


@pytest.mark.slow
def test_int8_labels_match_float32_or_are_flagged(run, tmp_path):
    path = slides.write_svs_slide(tmp_path / "a.svs", draw_slide(2400, 1800).pixels)
    [exact] = run(path, tmp_path / "exact", model=None, precision="fp32")
    [quantized] = run(path, tmp_path / "rough", model=None)
    assert (
        quantized.summary["provenance"]["precision"] == "int8"
        and not quantized.summary["labels_in_doubt"]
    )
    assert quantized.tiles.label.equals(exact.tiles.label)
    assert 0 < (quantized.tiles.p_malignant - exact.tiles.p_malignant).abs().mean() <= 0.01

    # Halfway between a tile's two scores, so that one label at least is wrong.
    worst = (quantized.tiles.p_malignant - exact.tiles.p_malignant).abs().idxmax()
    threshold = (quantized.tiles.p_malignant[worst] + exact.tiles.p_malignant[worst]) / 2
    [exact], [quantized] = (
        slidemaps.export(r.directory.parent, threshold=threshold) for r in (exact, quantized)
    )
    differing = (quantized.tiles.label.dropna() != exact.tiles.label.dropna()).sum()
    assert (
        0 < differing <= quantized.summary["labels_in_doubt"]
        and not exact.summary["labels_in_doubt"]
    )
    assert "may differ from float32" in quantized.summary["warnings"][-1]
    [rescored] = run(path, tmp_path / "rough", model=None, threshold=threshold, overwrite=True)
    assert (
        rescored.tiles.label.equals(exact.tiles.label) and not rescored.summary["labels_in_doubt"]
    )
