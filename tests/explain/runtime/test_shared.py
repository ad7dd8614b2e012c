"""Models that differ only in their heads share a graph, its variants and its pass."""

import numpy as np
import pytest

from explain.precision.variants import PRECISION_VARIANTS, Benchmarker, make_synthetic_windows
from explain.runtime import graph_cache
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.torch_runtime import TorchRuntime
from explain.scorer import Scorer
from models.bundle.linear_head import split_weights
from models.bundle.loader import open_bundle
from models.networks.weights import load_classifier, save_bundle
from tests.support.finetuning import save_with_random_head


@pytest.fixture(params=[0, 1], ids=["cnn", "vit"])
def base(request, model_pair):
    return open_bundle(model_pair[request.param])


@pytest.fixture
def finetuned(base, tmp_path):
    return save_with_random_head(base, tmp_path / "finetuned")


def test_new_head_reuses_graph_and_pass(base, finetuned, monkeypatch):
    monkeypatch.setattr(graph_cache, "_export_missing", lambda _: pytest.fail("it was compiled"))
    scorer, tiles = (
        Scorer([base, finetuned], "cpu", "fp32", 1),
        make_synthetic_windows(base.card, 3, 0),
    )
    batch_sizes, run_encoder = [], OnnxRuntime.run_encoder
    monkeypatch.setattr(
        OnnxRuntime,
        "run_encoder",
        lambda self, batch: batch_sizes.append(len(batch)) or run_encoder(self, batch),
    )
    for block in (tiles, tiles[::-1]):
        for bundle, actual in zip([base, finetuned], scorer(block, 0.5).by_model, strict=True):
            expected = TorchRuntime(load_classifier(bundle), bundle.card)(block)
            for output, reference in zip(actual, expected, strict=True):
                np.testing.assert_allclose(output, reference, atol=1e-4 * np.abs(reference).max())
    assert batch_sizes == [3, 3]


def test_changed_encoder_has_another_hash(base, finetuned, tmp_path):
    classifier = load_classifier(base).requires_grad_(False)
    next(classifier.parameters()).add_(1e-3)
    changed = save_bundle(tmp_path / "changed", classifier, base.card)
    first, second, third = (split_weights(b).encoder_sha256 for b in (base, finetuned, changed))
    assert first == second != third


@pytest.mark.slow
@pytest.mark.skipif(not graph_cache.HAS_OPENVINO, reason="requires OpenVINO on x86")
@pytest.mark.parametrize("base", [0], indirect=True)
def test_new_head_is_benchmarked_without_running_encoder(base, finetuned, monkeypatch):
    [graph], variant = graph_cache.ensure_graphs([base]), PRECISION_VARIANTS[0]
    Benchmarker(base, graph).get_result(variant)
    monkeypatch.setattr(Benchmarker, "_build_variant", lambda *_: pytest.fail("it was rebuilt"))
    windows = make_synthetic_windows(base.card, 48, seed=1)
    exact = OnnxRuntime(graph, finetuned.card, split_weights(finetuned).head, 1)(windows).logits
    errors = variant.open(finetuned, 1)(windows).logits - exact
    monkeypatch.setattr("explain.precision.error_bounds.Agreement.passes", True)
    benchmark = Benchmarker(finetuned, graph).get_result(variant)
    assert 0 < benchmark.mean_error <= 2 * np.abs(errors).max()
