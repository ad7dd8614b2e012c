"""The attribution channels of maps.zarr."""

import numpy as np
import pytest
import shapely

import slidemaps
from models.bundle.loader import open_bundle
from slidemaps.results.tile_store import open_tile_store
from tests.support import slides
from tests.support.finetuning import save_with_random_head
from tests.support.stored_formats import extract_format_2
from tests.support.validation import run_validation

TUMOR_BOX = (240, 144, 528, 432)  # its edges run through the middle of tiles


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    pixels = slides.paint_box(slides.make_section(), TUMOR_BOX, slides.PURPLE)
    return slides.write_tiff(tmp_path_factory.mktemp("attribution") / "a.tiff", pixels)


@pytest.fixture(scope="module")
def results(run, slide_path):
    return run(slide_path, slide_path.parent / "out")


def compute_tile_means(result, channel):
    cells, tiles = result.maps()[channel].compute(), result.tiles.query("status == 'ok'")
    corners = tiles[["y", "x"]].to_numpy() // 16
    return np.array([cells[y : y + 6, x : x + 6].mean() for y, x in corners])


def to_log_odds(probabilities):
    return np.log(probabilities / (1 - probabilities))


def test_tile_mean_is_mean_log_odds_of_models(results):
    [result] = results
    store = open_tile_store(result.directory / "tiles.zarr")
    indices = store.get_scored_indices()
    log_odds = [store.gather_logits(model, *indices)[:, 0] for model in range(2)]
    expected = np.mean(log_odds, axis=0)
    assert compute_tile_means(result, "attribution") == pytest.approx(expected, abs=1e-4)
    for model, model_log_odds in enumerate(log_odds):
        means = store.gather_attribution(*indices, model=model).mean(axis=(1, 2))
        assert means == pytest.approx(model_log_odds, abs=1e-4)


def test_attribution_siou_exceeds_chance_for_models_that_agree(results):
    row, statistics = results.table.iloc[0], results[0].finished_summary.attribution_siou
    assert (row.attribution_siou, row.attribution_siou_chance) == (
        statistics.mean,
        statistics.chance,
    )
    assert statistics.mean > statistics.chance + 0.1
    assert row.siou_malignant == results[0].finished_summary.siou.malignant.mean


def test_class_attribution_follows_the_new_head(run, model_pair, slide_path, tmp_path):
    model = save_with_random_head(open_bundle(model_pair[0]), tmp_path / "model")
    [result] = run(slide_path, tmp_path / "out", model=model.directory)
    tiles = result.tiles.query("status == 'ok'")
    columns = {f"attribution_class_{name}": f"p_class_{name}" for name in model.card.class_names}
    for channel, column in (columns | {"attribution": "p_malignant"}).items():
        cells = result.maps()[channel].compute()
        means = [cells[y : y + 3, x : x + 3].mean() for y, x in tiles[["y", "x"]].to_numpy() // 32]
        assert means == pytest.approx(to_log_odds(tiles[column].to_numpy()), abs=0.01)


def test_validate_compares_maps_with_random_baseline(results, tmp_path):
    metrics = run_validation(results, tmp_path, (shapely.box(*TUMOR_BOX), "Tumor"))["heatmaps"]
    cnn, vit = (model.name for model in results[0].finished_summary.provenance.models)
    attributions = ["attribution", f"attribution {cnn}", f"attribution {vit}"]
    assert set(metrics) == {*attributions, f"gradcam {cnn}", f"rollout {vit}"}
    for scores in metrics.values():
        assert (scores["mixed_tiles"], scores["deletion_tiles"]) == (12, 12)
        assert scores["pixel_auc_random"] == pytest.approx(0.5, abs=0.2)
        assert 0 < scores["deletion_random"] <= 1
    assert min(metrics[name]["pixel_auc"] for name in attributions) > 0.8
    assert metrics["attribution"]["deletion"] < metrics["attribution"]["deletion_random"]


def test_format_2_exports_and_validates_without_attribution(tmp_path):
    directory = extract_format_2(tmp_path) / "out"
    result = slidemaps.export(directory)["tumor.svs"]
    assert "attribution" not in result.maps() and result.finished_summary.attribution_siou is None
    (tmp_path / "truth").mkdir()
    slides.write_geojson(
        tmp_path / "truth/tumor.geojson", slides.make_feature(shapely.box(*TUMOR_BOX), "Tumor")
    )
    metrics = slidemaps.validate(directory, tmp_path / "v", annotations=tmp_path / "truth")
    assert set(metrics["heatmaps"]) == {"gradcam cnn", "rollout vit"}
    assert metrics["heatmaps"]["gradcam cnn"]["mixed_tiles"] == 12
