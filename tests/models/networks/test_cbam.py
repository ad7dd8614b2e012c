import numpy as np
import pytest
import torch
from scipy.signal import correlate
from scipy.special import expit

from explain.methods.explainers import make_probe_tiles
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.torch_runtime import TorchRuntime
from explain.runtime_factory import open_runtime
from models.errors import ModelError
from models.networks.cbam import BlockAttention, parse_cbam_variant
from models.networks.classifier import Classifier, get_training_options, resolve_architecture
from tests.support.bundles import make_card, save_test_bundle


def compute_reference_output(block, features, slope, joining):
    narrow, wide = (block.mlp[index].weight.detach().numpy() for index in (0, 2))
    kernel = block.spatial.weight.detach().numpy()[0]

    def apply_mlp(vector):
        hidden = narrow @ vector
        return wide @ np.maximum(hidden, slope * hidden)

    def compute_mc(f):
        return expit(apply_mlp(f.mean((1, 2))) + apply_mlp(f.max((1, 2))))[:, None, None]

    def compute_ms(f):
        padded = np.pad([f.mean(0), f.max(0)], [(0, 0), (3, 3), (3, 3)])
        return expit(correlate(padded, kernel, "valid"))

    f = features
    return {
        "series": compute_ms(compute_mc(f) * f) * compute_mc(f) * f,
        "printed": (compute_mc(f) * f + compute_ms(f) * f) * f,
        "linear": (compute_mc(f) + compute_ms(f)) * f,
    }[joining]


@pytest.mark.parametrize(
    ("name", "hidden", "slope", "joining"),
    [
        ("cbam-resnet18", 2, 0, "series"),
        ("cbam-resnet18-x10", 320, 0, "series"),
        ("cbam-resnet18-leaky-parallel", 2, 0.01, "printed"),
        ("cbam-dipc-resnet18", 96, 0.01, "printed"),
        ("cbam-dipc-resnet18-linear", 96, 0.01, "linear"),
    ],
)
def test_cbam_matches_paper_formulas(name, hidden, slope, joining):
    torch.manual_seed(0)
    block = BlockAttention(32, parse_cbam_variant(name)).double()
    features = torch.randn(2, 32, 9, 11, dtype=torch.float64)
    expected = [
        compute_reference_output(block, sample.numpy(), slope, joining) for sample in features
    ]
    assert block.mlp[0].out_features == hidden
    np.testing.assert_allclose(block(features).detach(), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "channels", "absent"),
    [
        ("cbam-dipc-resnet18", [64, 512], torch.nn.ReLU),
        ("cbam-resnet18-blocks", [64, 64, 128, 128, 256, 256, 512, 512], torch.nn.LeakyReLU),
    ],
)
def test_cbam_position_and_activation(name, channels, absent):
    layers = list(Classifier(make_card(name)).modules())
    assert [m.mlp[0].in_features for m in layers if isinstance(m, BlockAttention)] == channels
    assert not any(isinstance(layer, absent) for layer in layers)


def test_unknown_variant_raises():
    with pytest.raises(ModelError, match="unknown architecture"):
        resolve_architecture("cbam-resnet18-x999")


@pytest.mark.slow
def test_cbam_gradcam_matches_across_runtimes(tmp_path):
    name = "cbam-dipc-resnet18"
    card = make_card(name, architecture_options=get_training_options(name, 96))
    torch.manual_seed(0)
    classifier = Classifier(card).eval()
    bundle, tiles = save_test_bundle(tmp_path, classifier, card), make_probe_tiles(card, 5).numpy()
    assert (bundle.card.heatmap.method, bundle.card.heatmap.cells) == ("gradcam", 6)
    assert ensure_graphs([bundle]) != [None]
    fast, eager = open_runtime(bundle, "cpu", 1)(tiles), TorchRuntime(classifier, card)(tiles)
    np.testing.assert_allclose(fast.maps, eager.maps, atol=1e-4 * np.abs(eager.maps).max())
