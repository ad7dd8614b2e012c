import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from explain.precision import selection, variants
from explain.precision.error_bounds import measure_agreement
from explain.precision.rescoring import score_with_rescoring
from explain.precision.selection import select_variant
from explain.precision.variants import (
    PRECISION_VARIANTS,
    Benchmarker,
    PrecisionBenchmark,
    make_synthetic_windows,
)
from explain.runtime.graph_cache import HAS_OPENVINO, ensure_graphs
from explain.runtime.tensors import Scores
from explain.scorer import choose_precision, open_runtime_pair
from models.bundle.card import Int8Validation
from models.bundle.loader import Bundle, find_bundles, open_bundle
from models.bundle.preprocessing import cut_tiles
from slidemaps.synthetic_slide import draw_slide
from tests.support.bundles import make_card, make_random_classifier, save_test_bundle

pytestmark = pytest.mark.skipif(not HAS_OPENVINO, reason="requires OpenVINO on x86")
TILES = cut_tiles(draw_slide(768, 768).pixels, 96)
PASSED = {
    "same_label_share": 1, "mean_probability_gap": 0.001, "heatmap_siou": 0.99,
    "rescored_share": 0.1, "tiles": 512,
}  # fmt: skip


def add_int8_record(bundle, **fields):
    """Add an int8 record, without which such a small model skips precision selection."""
    int8 = Int8Validation(**{"margin": 0.05} | fields)
    return Bundle(bundle.directory, bundle.card.model_copy(update={"int8": int8}))


@pytest.fixture(scope="module")
def small_bundles(tmp_path_factory):
    directory, cards = tmp_path_factory.mktemp("small"), map(make_card, ("test_resnet", "test_vit"))
    bundles = [
        save_test_bundle(directory / card.name, make_random_classifier(card), card)
        for card in cards
    ]
    ensure_graphs(bundles)
    return [add_int8_record(bundle) for bundle in bundles]


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1], ids=["gradcam", "rollout"])
def test_variants_are_accurate_and_thread_independent(small_bundles, index):
    from explain.runtime.openvino_runtime import has_bfloat16

    bundle = small_bundles[index]
    exact, errors = open_runtime_pair(bundle, "cpu", 1, "fp32").exact(TILES), [0]
    for variant in PRECISION_VARIANTS if has_bfloat16() else PRECISION_VARIANTS[:2]:
        Benchmarker(bundle, ensure_graphs([bundle])[0]).get_result(variant)
        one, two = variant.open(bundle, 1)(TILES), variant.open(bundle, 2)(TILES[3:40])
        assert all((a[3:40] == b).all() for a, b in zip(one, two, strict=True))
        error = np.abs(one.embeddings - exact.embeddings).max() / np.abs(exact.embeddings).max()
        assert error < 0.05 and error not in errors
        errors.append(error)


@pytest.mark.slow
def test_rebuilding_cache_preserves_scores(small_bundles, tmp_path, monkeypatch):
    first = open_runtime_pair(small_bundles[0], "cpu", 1, "int8")
    [graph] = ensure_graphs(small_bundles[:1])
    shutil.copytree(graph.parent, tmp_path / "graphs" / graph.parent.name)
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path))
    monkeypatch.setattr(variants, "count_cpus", lambda: 1)
    second = open_runtime_pair(small_bundles[0], "cpu", 1, "int8")
    assert second.margin == first.margin
    assert (second.reduced(TILES).logits == first.reduced(TILES).logits).all()


ACCURATE, INACCURATE = (
    PrecisionBenchmark(margin=0.1, mean_error=0.02),
    PrecisionBenchmark(margin=4, mean_error=1),
)


@pytest.mark.parametrize(
    ("benchmarks", "int8", "name", "margin"),
    [
        ([ACCURATE], {}, "int8", 0.1),
        ([INACCURATE, ACCURATE], {}, "mostly-int8", 0.1),
        ([None, INACCURATE, ACCURATE], {}, "bfloat16", 0.1),
        ([INACCURATE, INACCURATE, None], {}, None, None),
        ([ACCURATE], {"margin": 0.3, "check": PASSED}, "int8", 0.3),
        ([INACCURATE, INACCURATE, ACCURATE], {"check": PASSED}, "int8", 4),
        ([ACCURATE] * 3, {"check": PASSED | {"rescored_share": 0.45}}, "bfloat16", 0.1),
        ([ACCURATE], {"margin": 0.3, "ranges": {"Conv 0": (0, 1)}}, "int8", 0.1),
        ([ACCURATE] * 3, {"margin": 9, "check": PASSED | {"heatmap_siou": 0.9}}, "bfloat16", 0.1),
        ([ACCURATE] * 3, {"check": PASSED | {"rescored_share": 0.6}}, "bfloat16", 0.1),
    ],
)
def test_select_variant_picks_fastest_passing(
    model_pair, monkeypatch, benchmarks, int8, name, margin
):
    monkeypatch.setattr(
        Benchmarker, "get_result", lambda _, variant: benchmarks[PRECISION_VARIANTS.index(variant)]
    )
    choice = select_variant(add_int8_record(open_bundle(model_pair[0]), **int8))
    assert (choice and (choice.variant.name, choice.margin)) == (name and (name, margin))


def test_tiny_model_uses_float32(model_pair):
    assert choose_precision(find_bundles(model_pair), "cpu", may_reduce=True) == "fp32"


def test_benchmark_measures_errors_of_saturated_model(model_pair):
    card, maps = open_bundle(model_pair[0]).card, np.random.default_rng(0).random((48, 3, 3))
    exact = Scores(np.full((48, 1), 30.0), maps, maps, maps[..., None])
    assert (
        variants._evaluate_variant(card, exact, exact._replace(logits=exact.logits + 2)).margin > 2
    )
    assert variants._evaluate_variant(card, exact, exact._replace(maps=maps[::-1])) is None


def test_synthetic_windows_depend_only_on_seed():
    first, second, other = (
        make_synthetic_windows(make_card("test_resnet"), 4, seed) for seed in (0, 0, 1)
    )
    assert (first == second).all() and (first != other).any() and first.shape == (4, 96, 96, 3)


@pytest.mark.slow
def test_torch_only_model_uses_bfloat16(tmp_path, monkeypatch):
    from explain.runtime.openvino_runtime import has_bfloat16

    card = make_card("test_vit")
    bundle = save_test_bundle(tmp_path / "model", make_random_classifier(card), card)
    for module in ("explain.precision.variants", "explain.runtime_factory", selection.__name__):
        monkeypatch.setattr(f"{module}.ensure_graphs", lambda _: [None])
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path / "cache"))
    model = open_runtime_pair(bundle, "cpu", 1, "bf16")
    assert (model.reduced is not None) == has_bfloat16()
    [scores] = score_with_rescoring([model], TILES, 0.5).by_model
    assert measure_agreement(bundle.card, model.exact(TILES), scores).passes


@pytest.mark.parametrize(("height", "width"), [(8, 8), (7, 13)])
def test_winograd_matches_direct_convolution(height, width):
    from explain.runtime.openvino_runtime import compile_graph, ops, ov, run_inference
    from explain.runtime.winograd import apply_winograd

    rng = np.random.default_rng(0)
    weights = rng.standard_normal((136, 128, 3, 3), np.float32)
    inputs = ops.parameter([-1, 128, height, width], np.float32)
    layer = ops.convolution(inputs, weights, [1, 1], [1, 1], [1, 1], [1, 1])
    network = compile_graph(apply_winograd(ov.Model(layer, [inputs])))
    batch = rng.standard_normal((3, 128, height, width), np.float32)
    expected = torch.conv2d(torch.tensor(batch), torch.tensor(weights), padding=1).numpy()
    assert np.abs(run_inference(network, batch)[0] - expected).max() < 2e-5 * np.abs(expected).max()


INT8_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from explain.precision.variants import make_synthetic_windows
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.openvino_runtime import compile_graph, has_bfloat16, run_inference
from explain.precision.quantization import Quantizer
from models.bundle.loader import open_bundle

card, graph = open_bundle(Path(sys.argv[1])).card, Path(sys.argv[2])
windows = make_synthetic_windows(card, 8, 0)
features = run_inference(compile_graph(Quantizer(graph, card, windows).quantize()), windows)[0]
actual = features.mean(axis=(1, 2))
exact = OnnxRuntime(graph, card, None, 1).run_windows(windows).embeddings
assert not has_bfloat16() and 0 < np.abs(actual - exact).max() < 0.05 * exact.max()
assert not [name for name in sys.modules if "telemetry" in name or "ovc" in name]
"""


@pytest.mark.slow
def test_int8_runs_without_vnni_or_telemetry(small_bundles, tmp_path):
    """Both runtimes' telemetry would store an ID in the home directory, and is off under CI."""
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(tmp_path), "ONEDNN_MAX_CPU_ISA": "AVX2"}
    arguments = [small_bundles[0].directory, *ensure_graphs(small_bundles[:1])]
    subprocess.run([sys.executable, "-c", INT8_SCRIPT, *arguments], env=environment, check=True)
    assert not list(tmp_path.iterdir())
