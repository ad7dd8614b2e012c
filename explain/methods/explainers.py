"""Select the explainer for a network. Each returns the fields of `Scores`."""

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from explain.methods.gradcam import AutogradGradCam, DenseGradCam, LinearHeadGradCam, Outputs
from explain.methods.rollout import CLASS_TOKEN_WEIGHTS, Rollout
from models.bundle.card import Explanation, ModelCard
from models.errors import ModelError
from models.networks.classifier import Classifier, ReceptiveField, measure_receptive_field


class NullExplainer(nn.Module):
    """For networks that support neither method: returns scores and an empty map."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, tiles: Tensor) -> Outputs:
        logits = self.classifier.head(features := self.classifier.encode(tiles))
        class_maps = logits[:, None, None][:, :0, :0]
        return logits, class_maps[..., 0], self.classifier.embed(features), class_maps


def build_explainer(classifier: Classifier, card: ModelCard) -> nn.Module:
    """Build the fastest explainer that reproduces the network's logits on probe tiles."""
    classifier.eval().requires_grad_(False)
    network, tiles = classifier.network, make_probe_tiles(card)
    try:
        expected = classifier(tiles)
    except (RuntimeError, AssertionError) as error:
        raise ModelError(
            f"{card.architecture} cannot take {card.input_px} px tiles: {error}"
        ) from error

    if card.dense:
        cell_px, halo_px = require_footprint(classifier, card)
        is_on_cells = card.heatmap.cells * cell_px == card.tile_input_px
        if not is_on_cells or card.halo_px < halo_px or card.halo_px % cell_px:
            raise ModelError(
                f"the card of {card.name} does not fit its network, which has cells of {cell_px} "
                f"px and needs a halo of {halo_px} px"
            )
        return DenseGradCam(classifier, cell_px)

    def matches_logits(explainer: nn.Module) -> bool:
        return torch.allclose(explainer(tiles)[0], expected, rtol=1e-3, atol=1e-4)

    if isinstance(network, VisionTransformer):
        has_standard_blocks = all(type(block) is Block for block in network.blocks)
        rollout = Rollout(classifier, card.patch_head)
        if (
            has_standard_blocks
            and network.global_pool in CLASS_TOKEN_WEIGHTS
            and matches_logits(rollout)
        ):
            return rollout
    elif (features := classifier.encode(tiles)).ndim == 4:
        head, linear = network.get_classifier(), LinearHeadGradCam(classifier)
        channels = features.shape[3 if getattr(network, "output_fmt", "") == "NHWC" else 1]
        is_linear = isinstance(head, nn.Linear | nn.Conv2d) and head.weight[0].numel() == channels
        return linear if is_linear and matches_logits(linear) else AutogradGradCam(classifier)
    return NullExplainer(classifier)


def require_footprint(classifier: Classifier, card: ModelCard) -> ReceptiveField:
    if (footprint := measure_receptive_field(classifier.eval(), card.input_px)) is None:
        raise ModelError(
            f"{card.name} cannot run densely: that needs convolutions of a limited reach, average "
            "pooling and one linear layer"
        )
    return footprint


def get_method(explainer: nn.Module) -> Explanation:
    if isinstance(explainer, NullExplainer):
        return "none"
    return "rollout" if isinstance(explainer, Rollout) else "gradcam"


def make_probe_tiles(card: ModelCard, count: int = 2) -> Tensor:
    """Generate fixed noise tiles, for checking that two ways of running a model agree."""
    shape = (count, card.input_px, card.input_px, 3)
    return torch.randint(
        80, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
