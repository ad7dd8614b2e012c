"""Confidence and slide-level predictions, with a model that scores dark tissue as malignant."""

import numpy as np
import pytest

import slidemaps
from explain.heatmap_scale import add_heatmap_spec
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.card import ConfidentRanges
from models.bundle.loader import REFERENCES_FILE, open_bundle
from models.errors import ModelError
from models.networks.weights import save_bundle
from slidemaps.modeling.finalization import add_palette, add_references
from tests.support import bundles, slides
from tests.support.images import save_image
from tests.support.outputs import read_features

TILE_MM2 = 0.096**2
OOD_COLOR = (70, 5, 110)


def make_tiles(colors):
    return np.stack(
        [slides.paint_box(slides.make_background(96, 96), (0, 0, 96, 96), c) for c in colors]
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    confident_ranges = ConfidentRanges(benign_up_to=0.2, malignant_from=0.8)
    card = bundles.make_card("test_resnet", name="cnn", sure=confident_ranges)
    classifier = bundles.make_darkness_cnn(card)
    card = add_heatmap_spec(classifier, card, None)
    training_tiles, held_out = (
        make_tiles(np.linspace(slides.PINK, slides.PURPLE, n)) for n in (20, 33)
    )
    card, reference_embeddings = add_references(
        TorchRuntime(classifier, card), card, training_tiles, held_out
    )
    card = add_palette(card, training_tiles, held_out)
    return save_bundle(
        tmp_path_factory.mktemp("sure"), classifier, card, references=reference_embeddings
    ).directory


def make_tissue(*squares):
    """Return 16 × 12 tiles of tissue. Each square is (column, row, side in tiles, color)."""
    pixels = slides.paint_box(slides.make_background(1728, 1344), (96, 96, 1632, 1248))
    for column, row, side, color in squares:
        slides.paint_box(pixels, 96 * np.array([column, row, column + side, row + side]), color)
    return pixels


CASES = {
    "clear": make_tissue(),
    "specks": make_tissue(
        *((x, y, 1, slides.PURPLE) for x in range(2, 16, 3) for y in (2, 5, 8, 11))
    ),
    "focus": make_tissue((5, 5, 3, slides.PURPLE)),
    "strange": make_tissue((5, 5, 3, OOD_COLOR)),
}


@pytest.fixture(scope="module")
def results(run, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("calls")
    paths = [
        slides.write_tiff(directory / f"{name}.tiff", pixels) for name, pixels in CASES.items()
    ]
    return run(paths, directory / "out", model=model)


def test_slide_prediction_needs_contiguous_tumor(results):
    table = results.table.set_index("slide").loc[[f"{name}.tiff" for name in CASES]]
    assert table.slide_call.tolist() == ["benign", "benign", "malignant", "unsure"]
    assert table.sure_malignant_mm2.tolist() == pytest.approx(np.array([0, 20, 9, 0]) * TILE_MM2)
    assert table.unfamiliar_mm2.tolist() == pytest.approx(np.array([0, 0, 0, 9]) * TILE_MM2)


def test_certainty_is_in_csv_and_geojson(results):
    result = results["strange.tiff"]
    assert result.tiles.query("label == 'malignant'").certainty.tolist() == ["unfamiliar"] * 9
    assert set(result.tiles.query("label == 'benign'").certainty) == {"sure"}
    tile_features = read_features(result.directory / "tiles.geojson")
    assert [o["properties"]["metadata"]["certainty"] for o in tile_features] == list(
        result.tiles.certainty
    )


def test_predict_score_matches_slide_score(results, model, tmp_path):
    names = ("clear", "focus", "strange")  # "specks" borders background, which only `run` skips
    paths = [save_image(tmp_path / f"{name}.png", CASES[name]) for name in names]
    predictions = slidemaps.predict(paths, tmp_path / "out", model=model, mpp=1, pictures=False)
    scores = [results[f"{name}.tiff"].summary["slide_score"] for name in names]
    assert predictions.p_malignant.tolist() == pytest.approx(scores, abs=1e-4)
    assert predictions.certainty.tolist() == ["sure", "sure", "unfamiliar"]


def test_ood_detects_colors_that_network_ignores(model, tmp_path):
    """The network reads only the green channel, so this gray has the embedding of pink."""
    colors = [slides.PINK, (slides.PINK[1],) * 3]
    paths = [save_image(tmp_path / f"{i}.png", tile) for i, tile in enumerate(make_tiles(colors))]
    predictions = slidemaps.predict(paths, tmp_path / "out", model=model, pictures=False)
    assert predictions.certainty.tolist() == ["sure", "unfamiliar"]
    assert predictions.p_malignant[0] == pytest.approx(predictions.p_malignant[1])


def test_unevaluated_model_is_never_confident(run, tmp_path):
    [result] = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")
    assert set(result.tiles.certainty) == {"unsure"} and result.summary["sure_malignant_mm2"] == 0


def test_partial_slide_is_never_benign(run, model, tmp_path):
    path = slides.corrupt_tile(slides.write_svs_slide(tmp_path / "a.svs", CASES["clear"]), 17)
    [result] = run(path, tmp_path / "out", model=model)
    assert result.status == "partial" and result.summary["slide_call"] == "unsure"


def test_bundle_rejects_modified_reference_embeddings(model, tmp_path):
    for path in model.iterdir():
        (tmp_path / path.name).write_bytes(
            path.read_bytes() + b" " * (path.name == REFERENCES_FILE)
        )
    with pytest.raises(ModelError, match=f"{REFERENCES_FILE} does not match"):
        open_bundle(tmp_path)
