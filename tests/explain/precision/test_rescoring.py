import numpy as np
import pytest

import slidemaps
from explain.precision.error_bounds import can_change_label, measure_agreement
from explain.precision.rescoring import RuntimePair, score_with_rescoring
from explain.runtime.base import Runtime
from explain.runtime.tensors import Canvas, Scores
from explain.scorer import open_runtime_pair
from models.bundle.card import Heatmap
from models.bundle.loader import find_bundles
from models.bundle.probabilities import to_p_malignant
from slidemaps.synthetic_slide import draw_slide
from tests.support import slides
from tests.support.bundles import make_card
from tests.support.images import write_labeled_dataset

CARD = make_card("test_resnet", 16, heatmap=Heatmap(method="gradcam", cells=4, display_max=1))
COUNT = 2000
TILES = np.zeros((COUNT, 16, 16, 3), np.uint8)
TILES[:, 0, 0, 0], TILES[:, 0, 0, 1] = np.divmod(np.arange(COUNT), 256)


class LookupRuntime(Runtime):
    """Looks up each tile's scores by the index encoded in its first pixel."""

    def __init__(self, logit_error=0.0, map_error=0.0, seed=0):
        super().__init__(CARD, 10**9)
        signal, noise = np.random.default_rng(seed), np.random.default_rng(100 + seed)
        logits, maps = signal.normal(0, 3, (COUNT, 1)), signal.normal(size=(COUNT, 4, 4))
        self.scores = Scores(
            logits + logit_error * noise.normal(size=logits.shape),
            maps + map_error * noise.normal(size=maps.shape),
            logits + logit_error,
            maps[..., None],
        )

    def run_graph(self, batches):
        indices = batches[0][:, 0, 0, :2].astype(int) @ [256, 1]
        return Scores(*(part[indices] for part in self.scores))


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.97])
@pytest.mark.parametrize(
    ("logit_error", "map_error", "max_rescored"),
    [(0.03, 0.01, 0.12), (0.3, 0.01, 0.8), (5, 0.01, 1), (0.03, 0.5, 1), (np.nan, 0, 1)],
)
def test_rescoring_passes_agreement_at_any_error(threshold, logit_error, map_error, max_rescored):
    model = RuntimePair(LookupRuntime(), LookupRuntime(logit_error, map_error), margin=0.1)
    result = score_with_rescoring([model], TILES, threshold)
    [scores], is_exact = result.by_model, result.is_float32
    assert measure_agreement(CARD, model.exact.scores, scores, threshold).passes
    assert 0.03 <= is_exact.mean() <= max_rescored
    assert (scores.logits[is_exact] == model.exact.scores.logits[is_exact]).all()


def test_small_block_uses_only_float32():
    model = RuntimePair(LookupRuntime(), LookupRuntime(0.03), margin=0.1)
    assert score_with_rescoring([model], TILES[:16], 0.5).is_float32.all()
    assert not score_with_rescoring([model], TILES[:17], 0.5).is_float32.all()


def test_ensemble_labels_match_float32():
    models = [
        RuntimePair(LookupRuntime(), LookupRuntime(0.05), 0.2),
        RuntimePair(LookupRuntime(seed=1)),
    ]
    result = score_with_rescoring(models, TILES, 0.5)
    scores, is_exact = result.by_model, result.is_float32
    actual, expected = (
        np.mean([to_p_malignant(CARD, output.logits) for output in pair], axis=0) >= 0.5
        for pair in (scores, [model.exact.scores for model in models])
    )
    assert (actual == expected).all() and is_exact.mean() < 0.3


@pytest.mark.parametrize("new_threshold", [0.05, 0.3, 0.5, 0.8])
def test_margins_bound_label_changes_at_any_threshold(new_threshold):
    model = RuntimePair(LookupRuntime(), LookupRuntime(0.05), margin=0.2)
    result = score_with_rescoring([model], TILES, 0.5)
    p, exact = (to_p_malignant(CARD, s.logits) for s in (*result.by_model, model.exact.scores))
    can_change = can_change_label(p[:, None].astype(np.float32), result.margins, new_threshold)
    assert not (((p >= new_threshold) != (exact >= new_threshold)) & ~can_change).any()
    assert can_change.mean() < 0.1 and can_change.any() == (new_threshold != 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1], ids=["gradcam", "rollout"])
def test_bundled_models_pass_int8_agreement(index):
    corners = np.indices((16, 21), float).reshape(2, -1).T + 2  # two tiles of margin
    bundle, tiles = find_bundles(None)[index], Canvas(draw_slide(2400, 1920).pixels, 96, corners)
    model = open_runtime_pair(bundle, "cpu", 2, "int8")
    result = score_with_rescoring([model], tiles, 0.5)
    [scores], is_exact = result.by_model, result.is_float32
    assert measure_agreement(bundle.card, model.exact.score_tiles(tiles), scores).passes
    assert is_exact.mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "passes"),
    [("train", {"epochs": 4}), ("federate_simulate", {"rounds": 4, "local_epochs": 3})],
)
def test_trained_model_defaults_to_int8(run, tmp_path, command, passes):
    data = write_labeled_dataset(tmp_path / "data", patients=20, images_per_patient=16)
    settings = {"arch": "test_resnet", "from_scratch": True, "augment": False} | passes
    bundle = getattr(slidemaps, command)(
        data, tmp_path / "model", mpp=1, learning_rate=3e-3, **settings
    )
    assert bundle.card.int8.check["same_label_share"] >= 0.998
    slide = slides.write_svs_slide(tmp_path / "slide.svs")
    [auto], [exact] = (
        run(slide, tmp_path / precision, model=bundle.directory, precision=precision)
        for precision in ("auto", "fp32")
    )
    assert [r.summary["provenance"]["precision"] for r in (auto, exact)] == ["int8", "fp32"]
    assert 0 < auto.summary["provenance"]["tiles_in_float32"] < auto.summary["tiles"]["ok"]
    assert auto.tiles.label.equals(exact.tiles.label)
    assert 0 < (auto.tiles.p_malignant - exact.tiles.p_malignant).abs().mean() <= 0.01
