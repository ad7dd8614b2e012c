import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from explain.heatmap_scale import add_heatmap_spec
from explain.methods.gradcam import LinearHeadGradCam
from explain.precision.error_bounds import measure_agreement
from explain.precision.rescoring import RuntimePair, score_with_rescoring
from explain.runtime.dense import find_cover, sum_costs
from explain.runtime.tensors import Canvas
from explain.runtime.torch_runtime import TorchRuntime, to_scores
from models.bundle.card import ModelCard
from models.bundle.loader import Bundle, serialize_card
from models.bundle.probabilities import to_p_malignant
from models.errors import ModelError
from models.networks.classifier import Classifier, _make_pointwise, measure_receptive_field
from tests.support.bundles import make_card, make_dense_card, make_random_classifier

PIXELS = np.random.default_rng(0).integers(0, 256, (7 * 96, 8 * 96, 3), np.uint8)
BLOCK = Canvas(np.zeros((2400, 2400, 3), np.uint8), 96, 2.0 + np.argwhere(np.ones((21, 21))))
CORNERS = np.array([[2, 2], [2, 2.5], [2, 3], [3 + 1 / 6, 4], [4, 5]])


def build_runtime(card):
    classifier = make_random_classifier(card)
    return classifier, TorchRuntime(classifier, add_heatmap_spec(classifier, card, None))


@pytest.mark.parametrize("max_pixels", [10**7, 352**2], ids=["whole", "in pieces"])
@pytest.mark.parametrize(
    "classes", [("benign", "malignant"), ("fat", "stroma", "invasive"), ("a", "b", "c")]
)
def test_dense_scores_match_single_pass(classes, max_pixels, monkeypatch):
    classifier, runtime = build_runtime(make_dense_card(classes=classes))
    runtime._dense_pixels = max_pixels
    actual = runtime.score_tiles(Canvas(PIXELS, 96, CORNERS))

    features = classifier.encode(torch.from_numpy(PIXELS[None]))
    cells = np.round(CORNERS * 6).astype(int) - 2
    windows = torch.cat([features[..., y : y + 10, x : x + 10] for y, x in cells])
    monkeypatch.setattr(classifier, "encode", lambda _: windows)
    logits, maps, embeddings, class_maps = to_scores(
        LinearHeadGradCam(classifier)(None)
    ).add_grad_cam(runtime.card)
    assert np.allclose(logits, classifier.head(windows), atol=1e-4)
    expected = logits, maps[:, 2:8, 2:8], embeddings, class_maps[:, 2:8, 2:8]
    for output, reference in zip(actual, expected, strict=True):
        assert np.abs(output - reference).max() < 1e-5 * np.abs(reference).max()


def test_halo_is_receptive_field_in_cells():
    options = {"final_stride": 16, "final_kernel": 1}
    classifier = Classifier(make_card("resnet18", architecture_options=options)).eval()
    assert measure_receptive_field(classifier, 96) == (16, 112)  # 211 px
    as_trained = classifier.to(memory_format=torch.channels_last)
    assert measure_receptive_field(as_trained, 96) == (16, 112)


@pytest.mark.parametrize("architecture", ["test_vit", "test_efficientnet"])
def test_dense_rejects_global_receptive_field(architecture):
    card = make_card(architecture, dense=True)
    with pytest.raises(ModelError, match="cannot run densely"):
        add_heatmap_spec(Classifier(card), card, None)


def test_dense_rejects_mismatched_card():
    classifier, runtime = build_runtime(make_dense_card())
    with pytest.raises(ModelError, match="needs a halo of"):
        TorchRuntime(classifier, runtime.card.model_copy(update={"halo_px": 16}))
    with pytest.raises(ModelError, match="not a whole number"):
        add_heatmap_spec(classifier, make_dense_card(context_px=24, input_px=144), None)
    with pytest.raises(ValidationError, match="whole number of heatmap cells"):
        ModelCard(**runtime.card.model_dump() | {"context_px": 24, "input_px": 144})
    with pytest.raises(ValidationError, match="whole number of pixels"):
        make_dense_card(input_px=128)


def test_pointwise_conversion_sums_kernel():
    stage, uniform = torch.nn.Conv2d(2, 3, 3, padding=1), torch.rand(1, 2, 1, 1).expand(1, 2, 3, 3)
    expected = stage(uniform)[..., 1:2, 1:2]
    _make_pointwise(stage)
    assert stage.weight.shape[2:] == (1, 1) and torch.allclose(stage(uniform), expected, atol=1e-6)


def test_card_format_2_requires_new_fields(tmp_path):
    basic = make_card("test_vit", pooling_top_share=0.25)
    assert basic.format_version == 1 and "context_px" not in serialize_card(basic)
    # As it was before cards had a context: results that were made with it stay up to date.
    assert Bundle(tmp_path, basic).identity.startswith("196a3e8f0c4659d4")
    truncated = make_card("test_vit", architecture_options={"img_size": 96, "depth": 2})
    assert len(Classifier(truncated).network.blocks) == 2
    for card in (truncated, make_dense_card(), basic.model_copy(update={"context_px": 48})):
        assert (
            card.format_version == 2 and ModelCard.model_validate_json(serialize_card(card)) == card
        )


@settings(max_examples=40)
@given(st.integers(0, 1000), st.floats(0, 0.3), st.integers(0, 4), st.integers(50, 3000))
def test_cover_is_disjoint_complete_and_bounded(seed, fraction, halo, max_cost):
    required = np.kron(np.random.default_rng(seed).random((8, 9)) < fraction, np.ones((4, 4))) > 0
    cover_counts = np.zeros(required.shape, int)
    for rectangle in find_cover(required, halo, max_cost):
        cover_counts[rectangle.window] += 1
        assert rectangle.compute_cost(halo) <= max_cost or rectangle.compute_cost(0) == 1
    assert cover_counts.max() <= 1 and cover_counts[required].all()


def test_cover_skips_background():
    isolated, ring = np.zeros((136, 136), bool), np.ones((136, 136), bool)
    isolated[:16, :16] = isolated[-16:, -16:] = True
    ring[16:-16, 16:-16] = False
    assert sum_costs(find_cover(isolated, 7, 10**6), 7) == 2 * 30**2
    assert sum_costs(find_cover(ring, 7, 10**6), 7) < 0.75 * 150**2
    assert len(find_cover(np.ones((136, 136), bool), 7, 10**6)) == 1


class FakeRuntime:
    """A runtime with precomputed random scores, which counts the tiles that it scores."""

    def __init__(self, runtime, count, error=0.0, seed=0):
        self.card, self.compute_dense_cost, self.scored_count = (
            runtime.card,
            runtime.compute_dense_cost,
            0,
        )
        template = runtime(PIXELS[None, :160, :160])
        signal, noise = np.random.default_rng(seed), np.random.default_rng(100 + seed)
        logits = signal.normal(0, 2, (count, 1)) + error * noise.uniform(-1, 1, (count, 1))
        maps = signal.normal(size=(count, 6, 6))
        self.scores = template._make([logits, maps, logits, maps[..., None]])

    def score_tiles(self, tiles, selected=slice(None)):
        self.scored_count += len(tiles.corners[selected])
        return self.scores.select(selected)


@pytest.mark.parametrize("dense_error", [0.02, 0.2, 3])
def test_rescoring_minimizes_dense_work_and_preserves_labels(dense_error):
    (_, dense), (_, windowed) = map(
        build_runtime, (make_dense_card(), make_dense_card(dense=False))
    )
    models = [
        RuntimePair(FakeRuntime(dense, 441), FakeRuntime(dense, 441, dense_error), margin=0.03),
        RuntimePair(
            FakeRuntime(windowed, 441, seed=1), FakeRuntime(windowed, 441, 0.3, seed=1), margin=0.45
        ),
    ]
    result = score_with_rescoring(models, BLOCK, 0.5)
    actual, expected = (
        np.mean([to_p_malignant(dense.card, output.logits) for output in pair], axis=0)
        for pair in (result.by_model, [model.exact.scores for model in models])
    )
    assert ((actual >= 0.5) == (expected >= 0.5)).all() and np.abs(actual - expected).mean() <= 0.01
    for model, scores, margins in zip(models, result.by_model, result.margins.T, strict=True):
        assert (
            measure_agreement(dense.card, model.exact.scores, scores).mean_probability_gap <= 0.01
        )
        assert model.exact.scored_count == (margins == 0).sum() >= 441 // 32
    if dense_error < 0.03:
        assert models[0].exact.scored_count < models[1].exact.scored_count / 2
        assert (result.margins[:, 0].reshape(21, 21)[9:12, 9:12] == 0).all()  # the spot checks


def test_rescoring_detects_error_despite_saturated_spot_checks():
    _, dense = build_runtime(make_dense_card())
    exact, reduced = FakeRuntime(dense, 441), FakeRuntime(dense, 441)
    exact.scores.logits[:], reduced.scores.logits[:] = -20, -19
    exact.scores.logits[:21], reduced.scores.logits[:21] = 0.3, -0.7
    [scores] = score_with_rescoring([RuntimePair(exact, reduced, margin=0.05)], BLOCK, 0.5).by_model
    assert (scores.logits[:21] == 0.3).all() and exact.scored_count < 50
