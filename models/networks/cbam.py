"""ResNet18 with convolutional block attention: CBAM, CBAM-DIPC (Wu et al. 2024) and between."""

import re
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn

BACKBONE = "resnet18.tv_in1k"
_DIPC = "cbam-dipc-resnet18"
_VARIANT = re.compile(
    r"cbam-resnet18(?P<blocks>-blocks)?(?P<leaky>-leaky)?(?:-x(?P<width>[1-9]|1[0-6]))?"
    r"(?P<parallel>-parallel(?P<linear>-linear)?)?"
)


@dataclass(frozen=True)
class CbamVariant:
    in_blocks: bool  # inside each residual block; otherwise after the stem and the last stage
    is_leaky: bool
    width: float  # of the channel attention's hidden layer, over its input's
    is_parallel: bool
    is_linear: bool  # (Mc + Ms)·F, where the paper prints (Mc·F + Ms·F)·F

    @property
    def activation(self) -> type[nn.Module]:
        return nn.LeakyReLU if self.is_leaky else nn.ReLU


def parse_cbam_variant(name: str) -> CbamVariant | None:
    """Parse `cbam-resnet18[-blocks][-leaky][-xN][-parallel[-linear]]` or `cbam-dipc-resnet18`."""
    parts = _VARIANT.fullmatch(name.replace(_DIPC, "cbam-resnet18-leaky-x3-parallel"))
    if not parts:
        return None
    return CbamVariant(
        in_blocks=bool(parts["blocks"]),
        is_leaky=bool(parts["leaky"]),
        width=int(parts["width"]) if parts["width"] else 1 / 16,
        is_parallel=bool(parts["parallel"]),
        is_linear=bool(parts["linear"]),
    )


class BlockAttention(nn.Module):
    def __init__(self, channels: int, variant: CbamVariant) -> None:
        super().__init__()
        hidden = round(channels * variant.width)
        self.variant = variant
        self.mlp = nn.Sequential(
            nn.Linear(channels, hidden, bias=False),
            variant.activation(),
            nn.Linear(hidden, channels, bias=False),
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def _compute_channel_gate(self, features: Tensor) -> Tensor:
        pooled = self.mlp(features.mean((2, 3))) + self.mlp(features.amax((2, 3)))
        return pooled.sigmoid()[..., None, None]

    def _compute_spatial_gate(self, features: Tensor) -> Tensor:
        return self.spatial(torch.stack([features.mean(1), features.amax(1)], 1)).sigmoid()

    def forward(self, features: Tensor) -> Tensor:
        if not self.variant.is_parallel:
            features = features * self._compute_channel_gate(features)
            return features * self._compute_spatial_gate(features)
        gated = features * (
            self._compute_channel_gate(features) + self._compute_spatial_gate(features)
        )
        return gated if self.variant.is_linear else gated * features


def create_cbam_resnet(variant: CbamVariant, pretrained: bool, logit_count: int) -> nn.Module:
    network: Any = timm.create_model(
        BACKBONE, pretrained, num_classes=logit_count, act_layer=variant.activation
    )
    if variant.in_blocks:
        for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
            for block in stage:
                block.se = BlockAttention(block.conv2.out_channels, variant)
    else:
        stem_attention = BlockAttention(network.conv1.out_channels, variant)
        network.maxpool = nn.Sequential(network.maxpool, stem_attention)
        network.layer4.append(BlockAttention(network.num_features, variant))
    return network
