"""Attention Rollout and class maps of timm's VisionTransformer, from the pass of the logits.

Where the head pools the patches or was trained on them, a class map is the head applied to each
patch. Otherwise it is direct logit attribution: the head applied to what attention added to the
class token from each patch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from explain.methods.gradcam import Outputs
from models.networks.classifier import Classifier

# For each pooling mode, the weight of the class token in the first row of the rollout. The rest is
# on the patch mean.
CLASS_TOKEN_WEIGHTS = {"token": 1.0, "avg": 0.0, "token_avg": 0.5}


class _BlockOutput(NamedTuple):
    tokens: Tensor  # batch, query, feature
    attention: Tensor  # batch, head, query, key
    values: Tensor  # batch, head, key, feature


class Rollout(nn.Module):
    """Runs the blocks itself, since fused attention does not expose its matrices to hooks."""

    def __init__(self, classifier: Classifier, has_patch_head: bool) -> None:
        super().__init__()
        self.classifier, self._has_patch_head = classifier, has_patch_head

    def encode(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the patch features (tile, y, x, feature), the embeddings and the rollout.

        The patch features correspond to the last features of the embedding.
        """
        vit = self.classifier.network
        tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(self.classifier.normalize(tiles))))
        pooling, prefix_count = vit.global_pool, vit.num_prefix_tokens
        attentions, class_token_terms = [], []
        for block in vit.blocks:
            # A head that reads the class token needs no other output of the last block.
            queries = 1 if pooling == "token" and block is vit.blocks[-1] else tokens.shape[1]
            block_input, output = tokens, _run_block(block, tokens, queries)
            tokens = output.tokens
            attentions.append(output.attention.mean(1))
            if pooling == "token" and not self._has_patch_head:
                class_token_terms.append(_compute_class_token_terms(block, output, prefix_count))

        features = vit.norm(tokens)
        if pooling != "token":
            patches = features[:, prefix_count:]
            patches = _apply_linearized_norm(vit.fc_norm, patches, patches.mean(1, keepdim=True))
        elif self._has_patch_head:
            patches = vit.norm(block_input[:, prefix_count:])
        else:
            terms = sum(class_token_terms[1:], class_token_terms[0])
            patches = _apply_linearized_norm(vit.norm, terms.shape[1] * terms, tokens)
            patches = _apply_linearized_norm(vit.fc_norm, patches, features)
        grid_size = vit.patch_embed.grid_size
        maps = _compute_rollout(attentions, CLASS_TOKEN_WEIGHTS[pooling], prefix_count)
        embeddings = self.classifier.embed(features)
        return patches.unflatten(1, grid_size), embeddings, maps.unflatten(1, grid_size)

    def forward(self, tiles: Tensor) -> Outputs:
        head, (patches, embeddings, maps) = self.classifier.network.head, self.encode(tiles)
        class_maps = nn.functional.linear(patches, head.weight[:, -patches.shape[-1] :])
        return head(embeddings), maps, embeddings, class_maps


def _run_block(block: Any, tokens: Tensor, queries: int) -> _BlockOutput:
    """Run a block for the first `queries` tokens."""
    layer = block.attn
    qkv = layer.qkv(block.norm1(tokens)).unflatten(2, (3, layer.num_heads, -1))
    query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind(0)
    query = layer.q_norm(query[:, :, :queries]) * layer.scale
    attention = (query @ layer.k_norm(key).transpose(2, 3)).softmax(-1)
    mixed = (attention @ value).transpose(1, 2).flatten(2)
    if hasattr(layer, "norm"):
        mixed = layer.norm(mixed)
    tokens = tokens[:, :queries] + block.ls1(layer.proj(mixed))
    return _BlockOutput(tokens + block.ls2(block.mlp(block.norm2(tokens))), attention, value)


def _compute_rollout(attentions: list[Tensor], class_weight: float, prefix_count: int) -> Tensor:
    """Return one row of the product of (A + I) / 2, as vector-matrix products, last layer first."""
    token_count = attentions[0].shape[2]
    position = torch.arange(token_count, device=attentions[0].device)
    is_class, is_patch = position == 0, position >= prefix_count
    row = class_weight * is_class + (1 - class_weight) / (token_count - prefix_count) * is_patch
    row = row.to(attentions[0].dtype)[None, None]
    for attention in reversed(attentions):
        row = (row[..., : attention.shape[1]] @ attention + row) / 2
    return row[:, 0, prefix_count:]


def _compute_class_token_terms(block: Any, output: _BlockOutput, prefix_count: int) -> Tensor:
    """Return what a block's attention adds to the class token from each patch."""
    terms = (output.attention[:, :, 0, :, None] * output.values).transpose(1, 2).flatten(2)
    norm = getattr(block.attn, "norm", nn.Identity())
    terms = _apply_linearized_norm(norm, terms[:, prefix_count:], terms.sum(1, keepdim=True))
    return block.ls1(nn.functional.linear(terms, block.attn.proj.weight))


def _apply_linearized_norm(norm: Any, terms: Tensor, total: Tensor) -> Tensor:
    """Apply a LayerNorm or RMSNorm to `terms`, without its bias and with the scale of `total`."""
    if isinstance(norm, nn.Identity):
        return terms
    terms, total = terms.float(), total.float()
    if isinstance(norm, nn.LayerNorm):
        terms, total = (values - values.mean(-1, keepdim=True) for values in (terms, total))
    return terms * (norm.weight / (total.square().mean(-1, keepdim=True) + norm.eps).sqrt())
