"""The training losses of the two bundled networks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from explain.methods.rollout import Rollout
from models.networks.classifier import Classifier

_LABEL_SMOOTHING = 0.04
_CONSISTENCY_WEIGHT = 0.6
_CELLS_PER_TILE = 6


class Batch(NamedTuple):
    """Windows, stacked."""

    pixels: Tensor
    quarters: Tensor
    is_mosaic: Tensor
    is_paired: bool  # whether the second half is a corrupted copy of the first


def compute_resnet_loss(classifier: Classifier, batch: Batch) -> Tensor:
    with _create_autocast():
        cells = classifier.encode(batch.pixels).permute(0, 2, 3, 1)
    cell_logits = classifier.network.get_classifier()(cells.float())[..., 0]
    tile_logits = functional.avg_pool2d(cell_logits, _CELLS_PER_TILE, stride=2)
    return _compute_cell_loss(cell_logits, batch) + batch.is_paired * _compute_consistency_loss(
        tile_logits
    )


def compute_vit_loss(classifier: Classifier, batch: Batch) -> Tensor:
    """Supervise the class token with the window's label and each patch with its own, via one head.

    Rollout is class-agnostic, so mosaics also train the attention to focus on malignant tissue. In
    the last stage it must also match the patch logits, which by then localize that tissue.
    """
    head = classifier.network.head
    with _create_autocast():
        patches, embeddings, rollout = Rollout(classifier, has_patch_head=True).encode(batch.pixels)
    logits, cell_logits = (head(features.float())[..., 0] for features in (embeddings, patches))
    rollout = rollout.float()

    malignant_fraction = batch.quarters.mean((1, 2))
    attribution = functional.adaptive_avg_pool2d(rollout, 2)
    inside_fraction = (attribution * batch.quarters).sum((1, 2)) / attribution.sum((1, 2))
    localization_loss = -(inside_fraction + (malignant_fraction == 0)).log().mean()
    # Half a window of tumour is plainly malignant, and a quarter only just.
    window_loss = _compute_bce(logits, (2.4 * malignant_fraction).clamp(max=1)).mean()
    loss = window_loss + 0.7 * _compute_cell_loss(cell_logits, batch) + 1.5 * localization_loss
    if not batch.is_paired:
        return loss
    attention_loss = _compute_kl_divergence(rollout, functional.softplus(cell_logits.detach()))
    return (
        loss
        + _compute_consistency_loss(logits)
        + (attention_loss * (malignant_fraction > 0)).mean()
    )


def _compute_cell_loss(cell_logits: Tensor, batch: Batch) -> Tensor:
    """Require the mean of the cell logits (window, y, x) under a label to predict that label."""
    quarters = batch.quarters
    by_quarter = _compute_bce(functional.adaptive_avg_pool2d(cell_logits, 2), quarters).mean((1, 2))
    window_loss = _compute_bce(cell_logits.mean((1, 2)), quarters[:, 0, 0])
    # Every cell of benign tissue is benign, so none should have positive attribution.
    cell_losses = _compute_bce(cell_logits, torch.zeros_like(cell_logits))
    benign_loss = (functional.adaptive_avg_pool2d(cell_losses, 2) * (1 - quarters)).mean()
    return torch.where(batch.is_mosaic, 1.5 * by_quarter, window_loss).mean() + 0.15 * benign_loss


def _compute_consistency_loss(logits: Tensor) -> Tensor:
    """Penalize the difference of both views; a fixed teacher would only inflate the logits.

    It is on logits, since a borderline tile shifts as much as the confident majority does.
    """
    return _CONSISTENCY_WEIGHT * functional.smooth_l1_loss(*logits.chunk(2), beta=0.5)


def _compute_kl_divergence(attribution: Tensor, target: Tensor) -> Tensor:
    """Return the KL divergence per window between two maps, each normalized to sum to 1."""
    distribution, target_distribution = (
        maps / maps.sum((1, 2), keepdim=True) for maps in (attribution, target)
    )
    return functional.kl_div(distribution.log(), target_distribution, reduction="none").sum((1, 2))


def _compute_bce(logits: Tensor, labels: Tensor) -> Tensor:
    targets = labels * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / 2
    return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")


def _create_autocast() -> torch.autocast:
    has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast("cpu", torch.bfloat16, has_bfloat16)
