"""The configuration and training stages of the two bundled networks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from models.bundle.card import ModelCard
from models.networks.classifier import Classifier
from scripts.bundled.losses import Batch, compute_resnet_loss, compute_vit_loss


class Stage(NamedTuple):
    steps: int
    peak_learning_rate: float
    is_paired: bool = False  # each window also has a corrupted copy that must score the same
    scattered_share: float = 0.18  # of the windows that are no mosaic


class Stages(NamedTuple):
    """See `train`."""

    no_biopsies: Stage
    half_of_biopsies: Stage
    all_biopsies: Stage
    steadying: Stage
    steadying_a_trial: Stage


@dataclass(frozen=True)
class BundledNetwork:
    card: ModelCard
    loss: Callable[[Classifier, Batch], Tensor]
    window_px: int  # in training; a dense network accepts any size, so a smaller one is faster
    frozen_layers: tuple[str, ...]
    stages: Stages

    def load_start_weights(self, weights_file: Path) -> Classifier:
        """Adapt the weights of a network that was trained on 96 px tiles without context."""
        classifier = Classifier(self.card)
        weights = {n: w.float() for n, w in safetensors.torch.load_file(weights_file).items()}
        for name, expected in classifier.network.state_dict().items():
            if name == "pos_embed":
                grid_size = classifier.network.patch_embed.grid_size
                weights[name] = resample_abs_pos_embed(weights[name], grid_size)
            elif weights[name].shape != expected.shape:  # sum a 3×3 kernel to 1×1
                weights[name] = weights[name].sum((2, 3), keepdim=True)
        classifier.network.load_state_dict(weights)
        return classifier

    def read_stage(self, path: Path) -> Classifier:
        classifier = Classifier(self.card)
        classifier.load_state_dict(safetensors.torch.load_file(path))
        return classifier.eval()


_SHARED: dict[str, Any] = {
    "class_names": ["benign", "malignant"],
    "malignant_classes": ["malignant"],
    "logit_count": 1,
    "tile_px": 96,
    "spacing_um_px": 1.0,
}
_RESNET = ModelCard(
    name="breast-resnet18",
    architecture="resnet18.tv_in1k",
    architecture_options={"final_stride": 16, "final_kernel": 1},
    context_px=80,
    input_px=256,
    dense=True,
    mean=IMAGENET_DEFAULT_MEAN,
    std=IMAGENET_DEFAULT_STD,
    **_SHARED,
)
_VIT = ModelCard(
    name="breast-vit-tiny",
    architecture="vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    architecture_options={"img_size": 160},
    patch_head=True,
    context_px=32,
    input_px=160,
    mean=(0.5, 0.5, 0.5),
    std=(0.5, 0.5, 0.5),
    **_SHARED,
)
NETWORKS = {
    _RESNET.name: BundledNetwork(
        _RESNET,
        compute_resnet_loss,
        192,
        ("conv1", "bn1", "layer1"),
        Stages(
            Stage(1500, 4e-4),
            Stage(550, 2.5e-4),
            Stage(700, 2e-4),
            Stage(2000, 1.3e-4, is_paired=True, scattered_share=0.3),
            Stage(350, 1e-4, is_paired=True, scattered_share=0.3),
        ),
    ),
    _VIT.name: BundledNetwork(
        _VIT,
        compute_vit_loss,
        160,
        (),
        Stages(
            Stage(1000, 2e-4),
            Stage(350, 1.3e-4),
            Stage(600, 1e-4),
            Stage(1300, 8e-5, is_paired=True, scattered_share=0.3),
            Stage(250, 6e-5, is_paired=True, scattered_share=0.3),
        ),
    ),
}
