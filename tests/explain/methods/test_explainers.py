import copy

import pytest
import timm
from pytorch_grad_cam import GradCAM

from explain.methods.explainers import build_explainer, get_method, make_probe_tiles
from explain.methods.gradcam import AutogradGradCam, LinearHeadGradCam
from explain.runtime.torch_runtime import TorchRuntime
from models.networks.classifier import get_training_options
from tests.support.bundles import make_card, make_random_classifier
from tests.support.reference_implementations import (
    compute_reference_rollout,
    compute_relative_error,
)


class UnscaledGradCam(GradCAM):
    """pytorch-grad-cam, before it scales each map to its own maximum."""

    def compute_cam_per_layer(self, input_tensor, targets, eigen_smooth):
        [activations] = self.activations_and_grads.activations
        [gradients] = self.activations_and_grads.gradients
        return self.get_cam_image(
            input_tensor, self.target_layers[0], targets, activations.numpy(), gradients.numpy()
        )

    def aggregate_multi_layers(self, cam):
        return cam


def compute_margin(logits):
    return logits[0] if len(logits) == 1 else logits[1:].logsumexp(0) - logits[0]


@pytest.mark.parametrize(
    ("architecture", "layer", "classes", "kind"),
    [
        ("resnet18", "layer4", ("benign", "malignant"), LinearHeadGradCam),
        ("test_resnet", "layer4", ("benign", "malignant", "invasive"), LinearHeadGradCam),
        ("test_convnext", "stages", ("benign", "malignant"), AutogradGradCam),
        ("mobilenetv3_small_050", "blocks", ("benign", "malignant", "invasive"), AutogradGradCam),
    ],
)
def test_gradcam_matches_pytorch_grad_cam(architecture, layer, classes, kind):
    options = get_training_options(architecture, 96)
    card = make_card(architecture, classes=classes, architecture_options=options)
    classifier, tiles = make_random_classifier(card), make_probe_tiles(card)
    network = copy.deepcopy(classifier.network).requires_grad_(True)
    with UnscaledGradCam(network, [network.get_submodule(layer)]) as reference:
        expected = reference(classifier.normalize(tiles), [compute_margin] * len(tiles))

    explainer = build_explainer(classifier, card)
    logits, maps, *_ = TorchRuntime(classifier, card)(tiles.numpy())
    assert isinstance(explainer, kind)
    assert compute_relative_error(maps, expected) < 1e-4
    assert compute_relative_error(logits, classifier(tiles)) < 1e-4


def test_small_resnet_heatmap_is_6x6():
    card = make_card("resnet18", architecture_options=get_training_options("resnet18", 96))
    runtime = TorchRuntime(make_random_classifier(card), card)
    assert runtime(make_probe_tiles(card).numpy()).maps.shape == (2, 6, 6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patch_size": 14},
        {"reg_tokens": 4, "init_values": 0.5, "no_embed_class": True},
        {"global_pool": "avg"},
        {"global_pool": "avg", "class_token": False, "reg_tokens": 1},
        {"qk_norm": True, "pre_norm": True},
    ],
    ids=str,
)
def test_rollout_matches_reference(monkeypatch, options):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **kwargs: create(*a, **kwargs | options))
    card = make_card("test_vit", tile_px=112)
    classifier, tiles = make_random_classifier(card), make_probe_tiles(card)
    assert classifier.network.blocks[0].attn.fused_attn
    logits, maps, *_ = build_explainer(classifier, card)(tiles)
    assert maps.shape[1:] == (112 // options.get("patch_size", 16),) * 2
    assert compute_relative_error(maps, compute_reference_rollout(classifier, tiles)) < 1e-4
    assert compute_relative_error(logits, classifier(tiles)) < 1e-4


@pytest.mark.slow
def test_rollout_supports_vit_b_16_at_256_px():
    card = make_card("vit_base_patch16_224", tile_px=256)
    classifier, tiles = make_random_classifier(card), make_probe_tiles(card, 1)
    _, maps, *_ = build_explainer(classifier, card)(tiles)
    assert maps.shape == (1, 16, 16)
    assert compute_relative_error(maps, compute_reference_rollout(classifier, tiles)) < 1e-4


def test_unsupported_network_returns_logits_without_maps():
    card = make_card("mixer_s32_224")
    explainer = build_explainer(make_random_classifier(card), card)
    logits, maps, *_ = explainer(make_probe_tiles(card))
    assert get_method(explainer) == "none" and logits.shape == (2, 1) and maps.numel() == 0


@pytest.mark.parametrize(
    ("architecture", "has_linear_head"),
    [("test_resnet", True), ("test_vit", True), ("test_convnext", True), ("mixer_s32_224", True),
     ("tiatoolbox.mobilenet_v3_small", True), ("torchvision.shufflenet_v2_x0_5", True),
     ("torchvision.googlenet", True), ("torchvision.mobilenet_v3_small", False)],
)  # fmt: skip
def test_classifier_splits_into_encoder_and_head(architecture, has_linear_head):
    card = make_card(architecture)
    classifier, tiles = make_random_classifier(card), make_probe_tiles(card)
    assert (
        compute_relative_error(classifier.head(classifier.encode(tiles)), classifier(tiles)) < 1e-5
    )
    logits, _, embeddings, _ = build_explainer(classifier, card)(tiles)
    assert embeddings.ndim == 2 and 32 <= embeddings.shape[1] <= 1024
    if has_linear_head:
        assert (
            compute_relative_error(classifier.network.get_classifier()(embeddings), logits) < 1e-4
        )
