"""Build classifier networks by name through timm, and measure their receptive field."""

import functools
import math
import re
from typing import Any, NamedTuple

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from models.bundle.card import ModelCard
from models.errors import ModelError
from models.networks.adapters import NETWORK_ADAPTERS
from models.networks.cbam import BACKBONE, create_cbam_resnet, parse_cbam_variant
from models.networks.token_pooling import set_token_average_pooling

# Short names, each with the ImageNet weights that it starts from.
SHORT_NAMES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet34": "resnet34.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "vit-ti-16": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "vit-s-16": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit-b-16": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "vit-l-16": "vit_large_patch16_224.augreg_in21k_ft_in1k",
    "vit-b-32": "vit_base_patch32_224.augreg_in21k_ft_in1k",
    "vit-l-32": "vit_large_patch32_384.orig_in21k_ft_in1k",
}
# On a coarser grid than this, two heatmaps overlap mostly by chance.
MIN_HEATMAP_CELLS = 6

_MAX_HALO_PX = 512


class Classifier(nn.Module):
    """An encoder and a head: uint8 tiles (N, H, W, 3) in, raw logits out."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, card: ModelCard, pretrained: bool = False, network: nn.Module | None = None
    ) -> None:
        """The card's architecture is built, unless a `network` is given."""
        super().__init__()
        self.network: Any = _create_network(card, pretrained) if network is None else network
        for name, values in (("mean", card.mean), ("std", card.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def normalize(self, tiles: Tensor) -> Tensor:
        return (tiles.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std

    def encode(self, tiles: Tensor) -> Tensor:
        """Return the encoder's feature map or tokens."""
        return self.network.forward_features(self.normalize(tiles))

    def head(self, features: Tensor) -> Tensor:
        return self.network.forward_head(features)

    def embed(self, features: Tensor) -> Tensor:
        """Pool `features` to one vector per tile, as the head does."""
        pooled = self.network.forward_head(features, pre_logits=True)
        return pooled.mean((2, 3)) if pooled.ndim == 4 else pooled.flatten(1)

    def forward(self, tiles: Tensor) -> Tensor:
        return self.network(self.normalize(tiles))


def expand_short_name(architecture: str) -> str:
    """Expand a short name, ignoring case and separators: `ViT-B/16` equals `vit_b_16`."""
    by_letters = {re.sub(r"[\W_]", "", short): full for short, full in SHORT_NAMES.items()}
    return by_letters.get(re.sub(r"[\W_]", "", architecture).lower(), architecture)


def resolve_architecture(architecture: str) -> str:
    """Return the full architecture name that a card records."""
    name = expand_short_name(architecture)
    if not (timm.is_model(name) or parse_cbam_variant(name)):
        raise ModelError(
            f"unknown architecture {architecture!r}; use {', '.join(SHORT_NAMES)}, "
            "cbam-dipc-resnet18 or a timm name"
        )
    return name


def _get_backbone(name: str) -> str:
    return BACKBONE if parse_cbam_variant(name) else name


def _get_timm_config(name: str) -> timm.models.PretrainedCfg:
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise ModelError(f"unknown architecture {name!r}: {error}") from error


def get_normalization(name: str) -> dict[str, Any]:
    """Return the mean and standard deviation that a timm architecture's weights expect."""
    config = _get_timm_config(_get_backbone(name))
    return {"mean": config.mean, "std": config.std}


def get_size_options(name: str, input_px: int) -> dict[str, Any]:
    """Return the options that a fixed-size architecture needs for inputs of `input_px`."""
    is_fixed = timm.is_model(name) and _get_timm_config(name).fixed_input_size
    return {"img_size": input_px} if is_fixed else {}


def get_training_options(name: str, tile_px: int, context_px: int = 0) -> dict[str, Any]:
    """Return the size and pooling options of a new network.

    A ResNet gets a final stride of 16 where 32 would give too coarse a heatmap. With context, a
    pointwise last stage keeps the halo of a dense pass small.
    """
    if (
        re.match(r"(wide_)?resne(t\d+|xt\d+_32x\d+d|t\d+_2)(\.|$)", _get_backbone(name))
        and tile_px < 32 * MIN_HEATMAP_CELLS
    ):
        return {"final_stride": 16} | ({"final_kernel": 1} if context_px else {})
    options = get_size_options(name, tile_px + 2 * context_px)
    return options | ({"global_pool": "token_avg"} if is_class_token_vit(name) else {})


def is_class_token_vit(name: str) -> bool:
    """Return whether `name` is timm's VisionTransformer with a head on its class token alone."""
    if not (timm.is_model(name) and timm.models.is_model_in_modules(name, ["vision_transformer"])):
        return False
    with torch.device("meta"):
        network = timm.create_model(name)
    return (
        type(network) is VisionTransformer
        and network.global_pool == "token"
        and isinstance(network.fc_norm, nn.Identity)
    )


def _create_network(card: ModelCard, pretrained: bool) -> nn.Module:
    options: dict[str, Any] = {
        str(name): value for name, value in card.architecture_options.items()
    }
    library, _, name = card.architecture.partition(".")
    if library in NETWORK_ADAPTERS:
        return NETWORK_ADAPTERS[library](name, card.logit_count)
    final_stride, final_kernel = options.pop("final_stride", 32), options.pop("final_kernel", 3)
    if final_kernel not in (1, 3):
        raise ModelError(f"cannot build {card.architecture}: final_kernel must be 1 or 3")
    if norm_eps := options.pop("norm_eps", None):
        options["norm_layer"] = functools.partial(nn.LayerNorm, eps=norm_eps)
    # Pretrained weights need the full depth, so truncate the transformer after loading them.
    depth = options.pop("depth", None) if pretrained else None
    if pools_both := options.get("global_pool") == "token_avg":
        options["global_pool"] = "token"
    try:
        if variant := parse_cbam_variant(card.architecture):
            network = create_cbam_resnet(variant, pretrained, card.logit_count)
        else:
            network = timm.create_model(
                resolve_architecture(card.architecture),
                pretrained,
                num_classes=card.logit_count,
                **options,
            )
        if final_stride == 16:
            # Not timm's `output_stride`: its dilated kernels cause grid artifacts in the heatmap.
            for layer in network.get_submodule("layer4").modules():
                if isinstance(layer, nn.Conv2d):
                    layer.stride = (1, 1)
                elif isinstance(layer, nn.AvgPool2d):  # the shortcut of a ResNet-D
                    layer.kernel_size = layer.stride = 1
        if final_kernel == 1:
            _make_pointwise(network.get_submodule("layer4"))
        if depth is not None:
            network.blocks = network.get_submodule("blocks")[:depth]  # type: ignore[index]
        if pools_both:
            set_token_average_pooling(network)
        return network
    except (OSError, RuntimeError, TypeError, AttributeError, AssertionError, ValueError) as error:
        remedy = "; check the connection, or train with --from-scratch" if pretrained else ""
        raise ModelError(f"cannot build {card.architecture}: {error}{remedy}") from error


def _make_pointwise(stage: nn.Module) -> None:
    """Replace 3×3 convolutions with 1×1 ones that are equivalent on a constant input."""
    for layer in stage.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            layer.weight = nn.Parameter(layer.weight.detach().sum((2, 3), keepdim=True))
            layer.kernel_size, layer.padding = (1, 1), (0, 0)


class ReceptiveField(NamedTuple):
    """In input pixels."""

    cell_px: int
    halo_px: int  # a multiple of cell_px; pixels further from a cell do not affect it


@torch.no_grad()
def measure_receptive_field(classifier: Classifier, input_px: int) -> ReceptiveField | None:
    """None unless the network is convolutions, then average pooling, then one linear layer.

    The classifier must be in evaluation mode.
    """
    try:
        features = classifier.network.forward_features(_generate_noise(input_px, input_px))
        if features.ndim != 4 or not _has_linear_head(classifier, features):
            return None
        cell_px = 2 ** round(math.log2(input_px / features.shape[2]))
        vertical, horizontal = (_measure_halo_cells(classifier, cell_px, axis) for axis in (2, 3))
    except (RuntimeError, AssertionError):  # it does not take every size
        return None
    if vertical is None or horizontal is None:
        return None
    return ReceptiveField(cell_px, cell_px * max(vertical, horizontal))


def _has_linear_head(classifier: Classifier, features: Tensor) -> bool:
    head, pooled = classifier.network.get_classifier(), features.mean((2, 3))
    if not isinstance(head, nn.Linear | nn.Conv2d) or head.weight[0].numel() != pooled.shape[1]:
        return False
    logits = nn.functional.linear(pooled, head.weight.flatten(1), head.bias)
    return _is_close(logits, classifier.head(features)) and _is_close(
        pooled, classifier.embed(features)
    )


def _measure_halo_cells(classifier: Classifier, cell_px: int, axis: int) -> int | None:
    """Put NaN at both ends of a strip, and see how far it spreads.

    Unlike a gradient, NaN passes through zero weights, ReLUs and max pooling, so the answer holds
    for any weights and any image. Global pooling, as in channel attention, spreads it everywhere.
    """
    max_cells = _MAX_HALO_PX // cell_px
    length_cells = 2 * max_cells + 4

    def encode_strip(strip: Tensor) -> Tensor:
        return classifier.network.forward_features(strip.transpose(axis, 3)).transpose(axis, 3)

    strip = _generate_noise(2 * cell_px, length_cells * cell_px)
    shifted = encode_strip(strip[..., cell_px:])
    strip[..., :cell_px] = strip[..., -cell_px:] = torch.nan
    cells = encode_strip(strip)
    finite = torch.nonzero(cells.isfinite().flatten(0, 2).all(0)).flatten()
    if cells.shape[3] != length_cells or not len(finite):
        return None
    # Require translation equivariance, which a position embedding would break.
    if not _is_close(cells[..., finite], shifted[..., finite - 1]):
        return None
    return max(int(finite[0]) - 1, length_cells - 2 - int(finite[-1]))


def _generate_noise(height_px: int, width_px: int) -> Tensor:
    return torch.randn(1, 3, height_px, width_px, generator=torch.Generator().manual_seed(0))


def _is_close(first: Tensor, second: Tensor) -> bool:
    tolerance = 1e-3 * float(second.abs().max())
    return first.shape == second.shape and torch.allclose(first, second, atol=tolerance)
