import gc

import numpy as np
import psutil
import pytest

from explain.precision.error_bounds import measure_agreement
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.tensors import Scores
from explain.runtime.torch_runtime import TorchRuntime
from explain.runtime_factory import open_runtime
from models.bundle.loader import find_bundles
from models.bundle.preprocessing import cut_tiles
from models.networks.weights import load_classifier
from slidemaps.synthetic_slide import draw_slide
from tests.support.bundles import make_card, make_random_classifier

TILES = cut_tiles(draw_slide(768, 768).pixels, 256)  # windows, which each model resizes


@pytest.fixture(scope="module", params=[0, 1], ids=["gradcam", "rollout"])
def bundle(request):
    bundles = find_bundles(None)
    ensure_graphs(bundles)
    return bundles[request.param]


def assert_close(actual, expected, tolerance):
    for output, reference in zip(actual, expected, strict=True):
        assert np.abs(output - reference).max() < tolerance * np.abs(reference).max()


def test_onnx_runtime_matches_eager_torch(bundle):
    fast = open_runtime(bundle, "cpu", threads=1)
    assert isinstance(fast, OnnxRuntime)
    assert_close(fast(TILES), TorchRuntime(load_classifier(bundle), bundle.card)(TILES), 1e-4)


def test_scores_are_independent_of_threads_and_batch(bundle):
    one, two = (open_runtime(bundle, "cpu", threads) for threads in (1, 2))
    for full, part in zip(one(TILES), two(TILES[3:8]), strict=True):
        assert (full[3:8] == part).all()


def test_half_precision_leaves_float32_runtime_unchanged(bundle):
    exact = TorchRuntime(load_classifier(bundle), bundle.card)
    before, half = exact(TILES[:2]), exact.to_half_precision()(TILES[:2])
    assert_close(half, before, 0.2)
    assert (half.embeddings != before.embeddings).any()
    assert all((a == b).all() for a, b in zip(before, exact(TILES[:2]), strict=True))


def test_agreement_fails_on_any_criterion(model_pair):
    card, rng = find_bundles(model_pair[0])[0].card, np.random.default_rng(0)
    logits, maps = rng.choice([-2.0, 2.0], (1000, 1)), rng.normal(size=(1000, 3, 3))
    logits[:3] = 0.01

    def is_passing(other_logits, other_maps):
        return measure_agreement(
            card, Scores(logits, maps, maps, maps), Scores(other_logits, other_maps, maps, maps)
        ).passes

    assert is_passing(logits + 0.001, maps * 1.001)
    assert not is_passing(logits - 0.02, maps)  # three labels in a thousand
    assert not is_passing(logits * 1.1, maps)
    assert not is_passing(logits, maps + rng.normal(0, 0.3, maps.shape))
    assert not is_passing(logits * np.nan, maps)


@pytest.mark.slow
def test_repeated_explainers_do_not_leak_memory():
    card, sizes = make_card("test_resnet"), []
    classifier = make_random_classifier(card)
    for _ in range(200):
        TorchRuntime(classifier, card)(TILES[:2])
        sizes.append(psutil.Process().memory_info().rss)
    gc.collect()
    assert sizes[-1] - sizes[20] < 20e6
