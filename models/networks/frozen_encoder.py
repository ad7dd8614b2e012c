"""Build a frozen encoder from its own weights, and put a linear head on it."""

import functools
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from models.bundle.card import ModelCard
from models.errors import ModelError, format_list
from models.networks.classifier import Classifier, get_size_options
from models.networks.state_dict import (
    TRANSFORMERS_PREFIX,
    Weights,
    read_weights,
    resample_position_embeddings,
    to_timm_layout,
)
from models.networks.token_pooling import set_token_average_pooling


def read_encoder_weights(path: Path, architecture: str) -> Weights:
    """Read weights with timm's keys. float32 tensors stay memory-mapped, shared by processes."""
    weights = {n: t.float() if t.is_floating_point() else t for n, t in read_weights(path).items()}
    try:
        return to_timm_layout(weights) if architecture.startswith(TRANSFORMERS_PREFIX) else weights
    except (KeyError, RuntimeError) as error:
        raise ModelError(f"{path} is not a whole {architecture} checkpoint ({error})") from error


def create_frozen_classifier(card: ModelCard, weights: Weights) -> Classifier:
    """Build a classifier from the encoder's weights, with a zero-initialized head."""
    assert card.encoder is not None
    try:
        with torch.device("meta"):  # skips random initialization, which can take 30 s
            network = _create_network(card)
        if dict(network.named_buffers()).keys() - network.state_dict().keys():
            network = _create_network(card)  # it has non-persistent buffers
        state_dict = _adapt_weights(network, weights, card)
    except (RuntimeError, TypeError, ValueError, KeyError, AssertionError) as error:
        raise ModelError(
            f"the weights of {card.encoder.source} do not fit its config "
            f"({str(error) or 'in size'}); a directory with a copy of an encoder from "
            "`models list` needs that one's short name"
        ) from error
    network.load_state_dict(state_dict, assign=True)
    return Classifier(card, network=network).eval().requires_grad_(False)


def _create_network(card: ModelCard) -> Any:
    assert card.encoder is not None
    options: dict[str, Any] = {str(name): value for name, value in card.encoder.options.items()}
    if options.pop("swiglu", False):
        options |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    if norm_eps := options.pop("norm_eps", None):
        options["norm_layer"] = functools.partial(nn.LayerNorm, eps=norm_eps)
    if pools_both := options.get("global_pool") == "token_avg":
        options["global_pool"] = "token"
    if card.architecture.startswith(TRANSFORMERS_PREFIX):
        network: Any = VisionTransformer(card.input_px, num_classes=card.logit_count, **options)
    else:
        options |= get_size_options(card.architecture, card.input_px)
        network = timm.create_model(card.architecture, num_classes=card.logit_count, **options)
    if pools_both:
        set_token_average_pooling(network)
    return network


def _adapt_weights(network: Any, weights: Weights, card: ModelCard) -> Weights:
    """Return a complete state dict for `network`, replacing any pretrained head with zeros."""
    head = network.get_classifier()
    if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None:
        raise ModelError(f"{card.architecture} has no linear head to fit; train it with --arch")
    head_name = next(name for name, layer in network.named_modules() if layer is head)
    weights = weights | {
        f"{head_name}.{name}": torch.zeros(tensor.shape) for name, tensor in head.named_parameters()
    }
    if "pos_embed" in weights and hasattr(network, "no_embed_class"):
        prefix_count = 0 if network.no_embed_class else network.num_prefix_tokens
        weights["pos_embed"] = resample_position_embeddings(
            weights["pos_embed"], network.patch_embed.grid_size, prefix_count, card.architecture
        )
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    mismatches = [name for name in weights if weights[name].shape != shapes.get(name)]
    if mismatches := mismatches + [name for name in shapes if name not in weights]:
        raise ValueError(f"they differ in {format_list(mismatches)}")
    return weights
