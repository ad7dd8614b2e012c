"""Tiny models with known outputs."""

import torch
from torch import nn

from explain.heatmap_scale import add_heatmap_spec
from models.bundle.card import ModelCard
from models.networks.classifier import Classifier, get_size_options
from models.networks.weights import save_bundle

TILE_PX = 96


def make_card(architecture, tile_px=TILE_PX, classes=("benign", "malignant"), **overrides):
    fields = {
        "name": architecture.replace("_", "-"),
        "architecture": architecture,
        "architecture_options": get_size_options(architecture, tile_px),
        "class_names": list(classes),
        "malignant_classes": [name for name in classes if name in ("malignant", "invasive")],
        "logit_count": 1 if len(classes) == 2 else len(classes),
        "tile_px": tile_px,
        "input_px": tile_px,
        "spacing_um_px": 1.0,
        "mean": (0.5, 0.5, 0.5),
        "std": (0.25, 0.25, 0.25),
        "tissue": "test patterns",
    }
    return ModelCard(**fields | overrides)


def make_random_classifier(card):
    """Randomize every weight: timm initializes some to zero, which would hide errors."""
    torch.manual_seed(0)
    classifier = Classifier(card).eval().requires_grad_(False)
    for weights in classifier.parameters():
        weights += torch.randn_like(weights) * (
            0.3 if weights.ndim == 1 else weights[0].numel() ** -0.5 / 2
        )
    return classifier


def save_test_bundle(directory, classifier, card):
    return save_bundle(directory, classifier, add_heatmap_spec(classifier, card, None))


def make_darkness_cnn(card):
    """Build a CNN whose only connected channel, 0, is the mean darkness of each cell."""
    classifier = Classifier(card).eval().requires_grad_(False)
    network = classifier.network
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.zero_()
        if isinstance(layer, nn.Conv2d) and ("downsample" in name or name.startswith("conv1")):
            center = layer.kernel_size[0] // 2
            layer.weight[0, 0, center, center] = 1
    stem_weights = network.conv1[0].weight
    stem_weights.zero_()
    stem_weights[0, 1, 1:, 1:] = -1 / 4  # negated mean green value of 2 × 2 pixels
    network.fc.weight[0, 0], network.fc.bias[0] = 12, -4
    return classifier


def make_darkness_vit(card):
    """Build a ViT that scores mean patch darkness. Its random attention has no effect."""
    classifier = make_random_classifier(card)
    network = classifier.network
    for name, weights in network.named_parameters():
        if "qkv" not in name and "norm" not in name:
            weights.zero_()
    network.patch_embed.proj.weight[0, 1] = -1 / 16**2
    network.patch_embed.proj.bias[1:3] = torch.tensor([8, -8])
    network.fc_norm.reset_parameters()
    network.head.weight[0, 0] = 8
    return classifier


def save_darkness_pair(directory):
    cnn = make_card("test_resnet", name="cnn")
    options = {"img_size": TILE_PX, "global_pool": "avg"}
    vit = make_card("test_vit", name="vit", architecture_options=options)
    return [
        save_test_bundle(directory / "cnn", make_darkness_cnn(cnn), cnn),
        save_test_bundle(directory / "vit", make_darkness_vit(vit), vit),
    ]


def make_dense_card(**overrides):
    """Return a card for a 96 px tile in a 160 px window, with 16 px cells."""
    options = {"final_stride": 16, "final_kernel": 1}
    fields = {"architecture_options": options, "context_px": 32, "input_px": 160, "dense": True}
    return make_card("test_resnet", **fields | overrides)
