"""Read the state dicts of encoders, and convert third-party keys to timm's layout.

ViT and DINOv2 checkpoints from transformers are converted for timm's VisionTransformer.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from models.errors import ModelError
from models.networks.checkpoint import load_checkpoint

Weights = dict[str, Tensor]

# GoogLeNet's and Inception's auxiliary classifiers, which play no part in a score.
_TRAINING_HEADS = ("aux1.", "aux2.", "AuxLogits.")
# From torchvision's ViT to timm's, which Attention Rollout is written for.
_VIT_NAMES = {
    r"^class_token": "cls_token",
    r"^conv_proj": "patch_embed.proj",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"\.ln_(\d)": r".norm\1",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"mlp\.(0|linear_1)": "mlp.fc1",
    r"mlp\.(3|linear_2)": "mlp.fc2",
    r"^encoder\.ln": "norm",
    r"^heads\.head": "head",
}

TRANSFORMERS_PREFIX = "transformers."  # in a card's architecture, before the model's type

_NAMES = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"attention\.(attention\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out|mlp\.down_proj": "mlp.fc2",
}
_UNUSED = ("pooler.", "classifier.", "embeddings.mask_token")
# timm packs into one layer what transformers may keep as several.
_PACKED = {"attn.qkv": ("attn.q", "attn.k", "attn.v"), "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj")}


def read_weights(path: Path) -> Weights:
    """Read a file that holds one state dict, such as an encoder's, or raise `ModelError`."""
    stored = load_checkpoint(path)
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, dict) and isinstance(stored.get(key), dict):
            stored = stored[key]
    if not (
        stored and isinstance(stored, dict) and all(isinstance(v, Tensor) for v in stored.values())
    ):
        raise ModelError(f"{path} holds no state dict; save the model's state_dict()")
    if nan_keys := [name for name, tensor in stored.items() if tensor.isnan().any()]:
        raise ModelError(f"{path} holds NaN in {nan_keys[0]}; use an earlier checkpoint")
    return _strip_wrappers(stored)


def _strip_wrappers(weights: Weights) -> Weights:
    while all(re.match(r"(module|model|_orig_mod)\.", name) for name in weights):
        weights = {name.split(".", 1)[1]: tensor for name, tensor in weights.items()}
    weights = {name: t for name, t in weights.items() if not name.startswith(_TRAINING_HEADS)}
    return convert_torchvision_vit(weights)


def convert_torchvision_vit(weights: Weights) -> Weights:
    """Rename the keys of torchvision's ViT to timm's, and leave other networks unchanged."""
    return rename_keys(weights, _VIT_NAMES) if "class_token" in weights else weights


def rename_keys(weights: Weights, replacements: Mapping[str, Any]) -> Weights:
    """Apply `re.sub` to every name, for each pattern in turn."""
    for pattern, replacement in replacements.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights


def to_timm_layout(weights: Weights) -> Weights:
    weights = {n: t for n, t in rename_keys(weights, _NAMES).items() if not n.startswith(_UNUSED)}
    for packed, parts in _PACKED.items():
        for first in [name for name in weights if f".{parts[0]}." in name]:
            tensors = [weights.pop(first.replace(f".{parts[0]}.", f".{part}.")) for part in parts]
            weights[first.replace(f".{parts[0]}.", f".{packed}.")] = torch.cat(tensors)
    if "reg_token" in weights:  # registers have no position, so timm gives the class token none
        positions = weights["pos_embed"]
        weights["cls_token"] = weights["cls_token"] + positions[:, :1]
        weights["pos_embed"] = positions[:, 1:]
    return weights


def resample_position_embeddings(
    positions: Tensor, grid: tuple[int, int], prefix_count: int, architecture: str
) -> Tensor:
    """Resample position embeddings to `grid` in the way that the model's own library does."""
    side = math.isqrt(positions.shape[1] - prefix_count)
    if side**2 + prefix_count != positions.shape[1]:  # they are another network's
        return positions
    skips_antialiasing = architecture in (
        f"{TRANSFORMERS_PREFIX}vit",
        f"{TRANSFORMERS_PREFIX}dinov2",
    )
    return resample_abs_pos_embed(
        positions, list(grid), [side, side], prefix_count, antialias=not skips_antialiasing
    )
