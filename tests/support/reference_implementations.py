"""Unoptimized reference implementations."""

import copy

import numpy as np
import torch


def compute_relative_error(actual, expected):
    return (
        np.abs(np.asarray(actual) - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max()
    )


def compute_reference_rollout(classifier, tiles):
    """Compute rollout by its definition, in float64: multiply all attention matrices."""
    classifier, attentions = copy.deepcopy(classifier).double(), []
    vit = classifier.network
    for block in vit.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, output: attentions.append(output))
    classifier(tiles)
    product = identity = torch.eye(attentions[0].shape[-1], dtype=torch.float64)
    for attention in attentions:
        with_residual = attention.mean(1) + identity
        product = with_residual / with_residual.sum(-1, keepdim=True) @ product
    prefix_count = vit.num_prefix_tokens
    token, patches = product[:, 0], product[:, prefix_count:].mean(1)
    row = {"token": token, "avg": patches, "token_avg": (token + patches) / 2}[vit.global_pool]
    return row[:, prefix_count:].unflatten(1, vit.patch_embed.grid_size)
