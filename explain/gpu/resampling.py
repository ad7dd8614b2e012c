"""Pillow's resampling as matrix products in torch, with exactly Pillow's result.

Pillow filters rows and then columns with integer weights of 22 fractional bits, and rounds to 8
bits after each pass. Here a weight is split in two halves, whose sums are exact in float32. So a
pixel does not depend on the device, the batch or the order of summation.
"""

import functools

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from explain.gpu.protocol import ResampleRequest

_WEIGHT_BITS = 22
_HALF_BITS = _WEIGHT_BITS // 2
_CHUNK_PIXELS = 128 * 264**2  # bounds the temporary tensors to about 500 MB
_CACHED_MATRICES = 256


def resample_crops(region: Tensor, request: ResampleRequest) -> Tensor:
    """Return uint8 squares (crop, y, x, RGB) from a uint8 `region` (y, x, RGB), on its device."""
    crops, boxes, side_px, resampling = request
    sizes = crops[:, 2:] - crops[:, :2]
    width, height = sizes.max(axis=0).tolist()
    # All windows have the largest crop's size. Pixels beyond a smaller crop have zero weight.
    padded = torch.nn.functional.pad(
        region, (0, 0, 0, int(np.ptp(sizes[:, 0])), 0, int(np.ptp(sizes[:, 1])))
    )
    windows = padded.unfold(0, height, 1).unfold(1, width, 1)  # top, left, RGB, y, x
    matrices, indices = [], [crops[:, 1], crops[:, 0]]
    for axis, window_px in enumerate((width, height)):
        spans = np.column_stack([sizes[:, axis], boxes[:, axis::2]])
        unique_spans, span_indices = np.unique(spans, axis=0, return_inverse=True)
        indices.append(span_indices)
        matrices.append(
            torch.stack(
                [
                    _get_weights(*span, window_px, side_px, resampling, region.device)
                    for span in unique_spans.tolist()
                ]
            )
        )
    squares = region.new_empty((len(crops), side_px, side_px, 3))
    chunk_size = max(1, _CHUNK_PIXELS // (max(width, side_px) * max(height, side_px)))
    on_device = torch.from_numpy(np.stack(indices)).to(region.device, non_blocking=True)
    for target, (tops, lefts, *span_indices) in zip(
        squares.split(chunk_size), on_device.split(chunk_size, dim=1), strict=True
    ):
        pixels = windows[tops, lefts]
        for weights, selected in zip(matrices, span_indices, strict=True):
            pixels = _filter_last_axis(pixels, weights[selected]).transpose(2, 3)
        target.copy_(pixels.permute(0, 2, 3, 1))
    return squares


def _filter_last_axis(pixels: Tensor, weights: Tensor) -> Tensor:
    """Apply `weights` (crop, half, input, output) to `pixels` (crop, RGB, row, input)."""
    rows = pixels.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)
    carry = torch.bmm(rows, weights[:, 1]).floor_()
    sums = carry.baddbmm_(rows, weights[:, 0], beta=2**-_HALF_BITS)
    return sums.add_(0.5).floor_().clamp_(0, 255).unflatten(1, (3, -1))


@functools.lru_cache(_CACHED_MATRICES)
def _get_weights(
    length_px: float,
    start: float,
    stop: float,
    window_px: int,
    side_px: int,
    resampling: str,
    device: torch.device,
) -> Tensor:
    """Return the high and the low half of Pillow's weights, as (half, input, output).

    They are Pillow's own response to an identity matrix, so no filter is implemented here.
    """
    impulses = np.eye(window_px, int(length_px), dtype=np.int32) << _WEIGHT_BITS
    responses = Image.fromarray(impulses).resize(
        (side_px, window_px), Image.Resampling[resampling.upper()], (start, 0, stop, window_px)
    )
    halves = np.stack(np.divmod(np.asarray(responses), 2**_HALF_BITS), dtype=np.float32)
    return torch.from_numpy(halves / 2**_HALF_BITS).to(device, non_blocking=True)
