"""Models that score a tile with its context, tested through the commands."""

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import slidemaps
from explain.faithfulness import compute_seam_ratio
from explain.precision.error_bounds import measure_agreement
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.torch_runtime import TorchRuntime
from explain.scorer import Scorer, open_runtime_pair
from models.bundle.card import Int8Validation
from models.bundle.loader import Bundle, open_bundle
from models.bundle.preprocessing import cut_tiles, read_at_model_scale, read_image
from models.networks.weights import load_classifier
from slidemaps.images.scoring import ImageScorer
from slidemaps.pipeline.survey import build_tile_source, read_canvas
from slidemaps.results.tile_store import open_tile_store
from tests.support import slides
from tests.support.bundles import make_dense_card, make_random_classifier, save_test_bundle
from tests.support.images import make_image, save_image, write_labeled_dataset
from wsi.geometry import SpacingUm
from wsi.slide import InMemorySlide


def make_tissue(width, height):
    """Return multi-scale noise, which passes the blur check and varies with position."""
    rng = np.random.default_rng(0)
    noises = [rng.normal(size=(height // step, width // step)) for step in (1, 4, 24)]
    darkness = sum(cv2.resize(noise, (width, height)) for noise in noises)[..., None] / 6 + 0.4
    pixels = np.add(slides.PINK, darkness.clip(0, 1) * np.subtract(slides.PURPLE, slides.PINK))
    return pixels.astype(np.uint8)


PIXELS = make_tissue(620, 500)


@pytest.fixture(scope="module")
def models(model_pair, tmp_path_factory):
    """A dense CNN, a ViT on downsampled windows, and a format 1 CNN."""
    directory, (format_1_model, vit) = (
        tmp_path_factory.mktemp("context"),
        map(open_bundle, model_pair),
    )
    card = make_dense_card(name="dense")
    classifier = make_random_classifier(card)
    classifier.network.fc.weight /= 10  # so that its probabilities are not all 0 or 1
    dense = save_test_bundle(directory / "dense", classifier, card)
    card = vit.card.model_copy(update={"context_px": 24})
    windowed = save_test_bundle(directory / "windowed", load_classifier(vit), card)
    assert all(ensure_graphs([dense, windowed]))
    return [dense, windowed, format_1_model]


@pytest.fixture(scope="module")
def scorer(models):
    return Scorer(models, "cpu", "fp32", threads=1)


def make_canvas(models, pixels, positions=None, overlap=0):
    image, cards = InMemorySlide(None, pixels), [model.card for model in models]
    source = build_tile_source(None, None, image.size, SpacingUm(1, 1), cards, overlap)
    positions = np.argwhere(np.ones(source.grid.shape)) if positions is None else positions
    return read_canvas(source, image, *np.transpose(positions))[0]


def assert_close(actual, expected, tolerance=1e-4):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert (
            np.abs(actual_values - expected_values).max()
            <= tolerance * np.abs(expected_values).max()
        )


def test_tile_score_is_independent_of_neighbors_and_overlap(models, scorer):
    full_grid_scores = scorer(make_canvas(models, PIXELS), 0.5).by_model  # 6 × 7 tiles
    assert [model_scores.maps.shape[1:] for model_scores in full_grid_scores] == [
        (6, 6),
        (4, 4),
        (3, 3),
    ]
    for positions, overlap in [
        ([(0, 0)], 0),
        ([(5, 6)], 0),
        ([(1, 2), (4, 5)], 0),
        ([(2, 4)], 0.5),
    ]:
        indices = (np.array(positions) * (1 - overlap)).astype(int) @ [7, 1]
        isolated_scores = scorer(make_canvas(models, PIXELS, positions, overlap), 0.5).by_model
        for actual_values, expected in zip(isolated_scores, full_grid_scores, strict=True):
            assert_close(actual_values, expected.select(indices))


def test_context_free_model_is_unaffected_by_ensemble(models, scorer):
    pixels = PIXELS[:192, :288]
    ensemble_scores = scorer(make_canvas(models, pixels), 0.5).by_model[2]
    assert_close(ensemble_scores, scorer.models[2].exact(cut_tiles(pixels, 96)), tolerance=0)


def test_compiled_dense_graph_matches_torch(models, scorer):
    canvas, dense = make_canvas(models, PIXELS[:200, :300]), scorer.models[0].exact
    assert isinstance(dense, OnnxRuntime)
    eager = TorchRuntime(load_classifier(models[0]), models[0].card)
    assert_close(dense.score_tiles(canvas), eager.score_tiles(canvas))
    [cells] = dense.run_graph([PIXELS[None, :480, :480]]).embeddings
    assert cells.any() and not cells[0].any()  # the halo is trimmed


def test_compiled_graph_rejects_wrong_cell_count(models):
    heatmap = models[0].card.heatmap.model_copy(update={"cells": 12})
    card = models[0].card.model_copy(update={"heatmap": heatmap})
    with pytest.raises(slidemaps.ModelError, match="not its network's"):
        OnnxRuntime(ensure_graphs(models[:1])[0], card, None, threads=1)(PIXELS[None, :160, :160])


def test_dense_model_runs_in_half_precision(models, scorer):
    canvas = make_canvas(models, PIXELS[:96, :192])
    half = TorchRuntime(load_classifier(models[0]), models[0].card).to_half_precision()
    # On a CPU that is bfloat16, which rounds eight times as coarsely as float16.
    assert_close(
        half.score_tiles(canvas), scorer.models[0].exact.score_tiles(canvas), tolerance=0.16
    )


def test_dense_model_runs_in_int8(models):
    dense, canvas = models[0], make_canvas(models, make_tissue(960, 960))
    card = dense.card.model_copy(update={"int8": Int8Validation(margin=0.05)})
    model = open_runtime_pair(Bundle(dense.directory, card), "cpu", 1, "int8")
    exact, quantized = model.exact.score_tiles(canvas), model.reduced.score_tiles(canvas)
    assert 0 < np.abs(quantized.logits - exact.logits).max() < 0.1 * np.abs(exact.logits).max()
    assert_close(
        model.reduced.score_tiles(canvas, np.array([34])), quantized.select(np.array([34]))
    )
    [scores] = Scorer([Bundle(dense.directory, card)], "cpu", "int8", 1)(canvas, 0.5).by_model
    assert measure_agreement(card, exact, scores).passes


def test_dense_heatmaps_are_seamless_and_shift_equivariant(models, scorer):
    def stitch_heatmaps(pixels):
        maps = scorer.models[0].exact.score_tiles(make_canvas(models, pixels)).maps
        return maps.reshape(8, 8, 6, 6).swapaxes(1, 2).reshape(48, 48)

    pixels = make_tissue(832, 832)
    cells, shifted = stitch_heatmaps(pixels[:768, :768]), stitch_heatmaps(pixels[64:, 64:])
    assert compute_seam_ratio(cells, 6) < 1.1
    assert_close([shifted[8:-12, 8:-12]], [cells[12:-8, 12:-8]])


def test_roi_does_not_change_scores(run, models, scorer, tmp_path):
    slide, directories = (
        slides.write_tiff(tmp_path / "a.tiff", PIXELS),
        [model.directory for model in models],
    )
    roi = slides.write_geojson(
        tmp_path / "roi.geojson", slides.make_feature(shapely.box(192, 96, 288, 192))
    )
    [result] = run(slide, tmp_path / "out", model=directories, roi=roi, precision="fp32")
    store = open_tile_store(result.directory / "tiles.zarr")
    assert np.argwhere(store.read_status()).tolist() == [[1, 2]]
    for model, model_scores in enumerate(scorer(make_canvas(models, PIXELS), 0.5).by_model):
        assert_close(
            [store.read_logits()[model][1, 2], store.read_heatmaps(model)[1, 2]],
            model_scores.select(9)[:2],
        )


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_predict_matches_run_across_blocks(run, models, tmp_path, overlap):
    pixels, directories = make_tissue(2200, 250), [model.directory for model in models]
    slide = slides.write_tiff(tmp_path / "a.tiff", pixels)
    [result] = run(slide, tmp_path / "out", model=directories, precision="fp32", overlap=overlap)
    store, step = open_tile_store(result.directory / "tiles.zarr"), 2 if overlap else 1
    assert store.block_side == 21 * step < store.grid.shape[1] and (store.read_status() == 1).all()
    [scored] = ImageScorer(models, "cpu", 0.5).score([(save_image(tmp_path / "a.png", pixels), 1)])
    for model, model_scores in enumerate(scored.scores):
        mapped = [
            a[::step, ::step] for a in (store.read_logits()[model], store.read_heatmaps(model))
        ]
        rows, columns = mapped[0].shape[:2]
        predicted = [a.reshape(3, 23, *a.shape[1:])[:rows, :columns] for a in model_scores[:2]]
        assert_close(mapped, predicted)


def test_single_tile_image_is_mirror_padded(models, tmp_path):
    tile = PIXELS[:96, :96]
    surrounded = np.pad(tile, [(192, 192), (192, 192), (0, 0)], mode="symmetric")
    images = [
        (save_image(tmp_path / "tile.png", tile), None),
        (save_image(tmp_path / "all.png", surrounded), 1),
    ]
    scorer = ImageScorer(models, "cpu", 0.5)
    isolated_scores, surrounded_scores = scorer.score(images)
    assert vars(scorer.scorer.models[0].exact)["_periodic_session"]  # periodic graph
    for actual_values, expected in zip(
        isolated_scores.scores, surrounded_scores.scores, strict=True
    ):
        assert_close(actual_values, expected.select(np.array([12])))


def test_evaluate_uses_windows_and_predict_renders_tiles(models, tmp_path):
    data, directories = (
        write_labeled_dataset(tmp_path / "data", 4, 1, 96),
        [m.directory for m in models[:2]],
    )
    metrics = slidemaps.evaluate(directories, data, tmp_path / "scores", mpp=1, explain_tiles=2)
    model_metrics = metrics["explanations"]["models"]
    assert model_metrics["vit"]["localisation"]["mosaics"]["chance"] == pytest.approx(0.25)
    assert set(model_metrics) == {"dense", "vit"} and metrics["explanations"]["tiles"] == 2
    image = save_image(tmp_path / "a.png", make_image(True, 0, 150))
    table = slidemaps.predict(image, tmp_path / "out", model=directories, mpp=1)
    assert table.error.isna().all() and (tmp_path / "out" / table.picture[0]).is_file()


def test_dataset_stores_context_outside_labeled_tile(models, scorer, tmp_path):
    slides.write_tiff(tmp_path / "a.tiff", PIXELS)
    slides.write_geojson(
        tmp_path / "a.geojson", slides.make_feature(shapely.box(192, 192, 288, 288), "Tumor")
    )
    slidemaps.dataset(tmp_path / "a.tiff", tmp_path / "data", context_px=160)
    [row] = pd.read_csv(tmp_path / "data/labels.csv").itertuples()
    path = tmp_path / "data" / row.path
    assert (row.x, row.width) == (192, 96)
    with Image.open(path) as stored:
        assert (np.asarray(stored) == PIXELS[32:448, 32:448]).all()
    assert (np.asarray(read_image(path)) == PIXELS[192:288, 192:288]).all()
    assert (read_at_model_scale(models[0].card, path, 1) == PIXELS[160:320, 160:320]).all()
    [scored] = ImageScorer(models, "cpu", 0.5).score([(path, 1)])
    on_slide = scorer(make_canvas(models, PIXELS, [(2, 2)]), 0.5).by_model
    for actual_values, expected in zip(scored.scores, on_slide, strict=True):
        assert_close(actual_values, expected)


FAST_SETTINGS = {"mpp": 1, "batch_size": 8, "augment": False, "progress": False}
NEW_MODEL_SETTINGS = FAST_SETTINGS | {"from_scratch": True, "tile_px": 32, "context_px": 16}


@pytest.mark.parametrize(("arch", "is_dense"), [("test_resnet", True), ("test_vit", False)])
def test_train_builds_dense_model_if_supported(tmp_path, arch, is_dense):
    data = write_labeled_dataset(tmp_path / "data", patients=8, images_per_patient=2)
    with pytest.raises(slidemaps.ModelError, match="not a whole number"):
        slidemaps.train(
            data,
            tmp_path / "odd",
            arch=arch,
            **NEW_MODEL_SETTINGS | {"context_px": 8, "tile_px": 48},
        )
    settings = NEW_MODEL_SETTINGS | {"context_px": 32, "epochs": 1}
    card = slidemaps.train(data, tmp_path / "model", arch=arch, **settings).card
    assert (card.tile_px, card.context_px, card.input_px, card.dense) == (32, 32, 96, is_dense)
    assert open_bundle(tmp_path / "model").card == card
    assert card.format_version == (2 if is_dense else 3)  # a new ViT pools its patches


@pytest.mark.parametrize("side_px", [96, 250])
def test_train_continues_from_context_model(models, tmp_path, side_px):
    data, base_model = write_labeled_dataset(tmp_path / "data", 8, 1, side_px), models[0]
    card = slidemaps.train(
        data, tmp_path / "model", start_from=base_model.directory, epochs=1, **FAST_SETTINGS
    ).card
    assert card.dense and (card.context_px, card.halo_px) == (32, base_model.card.halo_px)
    assert card.heatmap.cells == 6


def test_federation_trains_context_model(tmp_path):
    data, settings = (
        write_labeled_dataset(tmp_path / "data", 12, 2),
        NEW_MODEL_SETTINGS | {"context_px": 32, "rounds": 1},
    )
    del settings["progress"]
    card = slidemaps.federate_simulate(
        data, tmp_path / "model", arch="test_resnet", **settings
    ).card
    assert card.dense and card.halo_px and card.heatmap.cells == 1
