"""Wide 3×3 convolutions with a quarter of the multiplications, still in float32.

This is Winograd's F(4×4, 3×3), as three matrix products: each 6×6 patch is transformed, multiplied
by the transformed weights, and transformed back into a 4×4 patch of the output.
"""

import numpy as np

from explain.runtime.openvino_runtime import ops, ov

_MIN_CHANNELS = 128  # with fewer, the transforms cost more than they save
_MIN_SIDE = 7  # likewise, for the patches that overhang a small map
_OUTPUT_SIDE, _INPUT_SIDE = 4, 6
# Where the polynomials are evaluated, besides infinity. These round less than 0, ±1, ±2.
_POINTS = (0, 1, -1, 0.5, -2)


def apply_winograd(network: ov.Model) -> ov.Model | None:
    """Transform the graph in place and return it, or None if no layer would benefit."""
    layers = [node for node in network.get_ordered_ops() if _should_transform(node)]
    for node in layers:
        output = _build_convolution(node.input_value(0), node.input_value(1).get_node().get_data())
        for consumer in node.output(0).get_target_inputs():
            consumer.replace_source_output(output.output(0))
    return network if layers else None


def _should_transform(node: ov.Node) -> bool:
    if node.get_type_name() != "Convolution":
        return False
    weights, (_, _, *sides) = node.input_value(1), node.get_input_partial_shape(0)
    if weights.get_node().get_type_name() != "Constant":
        return False
    outputs, inputs, *kernel = weights.get_shape()
    spacings = node.get_strides(), node.get_dilations(), node.get_pads_begin(), node.get_pads_end()
    return (
        kernel == [3, 3]
        and all(list(item) == [1, 1] for item in spacings)
        and min(outputs, inputs) >= _MIN_CHANNELS
        and all(side.is_static and side.get_length() >= _MIN_SIDE for side in sides)
    )


def _build_convolution(source: ov.Output, weights: np.ndarray) -> ov.Node:
    outputs, inputs = weights.shape[:2]
    height, width = (side.get_length() for side in list(source.get_partial_shape())[2:])
    patch_pixels, output_pixels = _compute_gather_indices(height, width)
    terms, patches = patch_pixels.shape
    to_weights, to_outputs = _build_evaluation_matrix(3), _build_evaluation_matrix(_OUTPUT_SIDE).T
    to_inputs = np.linalg.inv(_build_evaluation_matrix(_INPUT_SIDE)).T
    transformed = _to_2d(to_weights) @ weights.transpose(2, 3, 1, 0).reshape(9, -1)

    # A row for each pixel, which holds its channels in every tile of the batch.
    rows = ops.reshape(ops.transpose(source, [2, 3, 0, 1]), [height * width, -1], False)
    rows = ops.gather(rows, patch_pixels.ravel(), 0)
    rows = _make_matmul(_to_2d(to_inputs), ops.reshape(rows, [terms, -1], False))
    rows = ops.reshape(rows, [terms, -1, inputs], False)
    rows = _make_matmul(rows, transformed.reshape(terms, inputs, outputs))
    rows = _make_matmul(_to_2d(to_outputs), ops.reshape(rows, [terms, -1], False))
    rows = ops.gather(ops.reshape(rows, [_OUTPUT_SIDE**2 * patches, -1], False), output_pixels, 0)
    return ops.transpose(ops.reshape(rows, [height, width, -1, outputs], False), [2, 3, 0, 1])


def _compute_gather_indices(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the gather indices from input pixels to patches, and from patches to the output.

    Padding has an index past the last pixel, for which Gather returns zeros.
    """
    row_count, column_count = -(-height // _OUTPUT_SIDE), -(-width // _OUTPUT_SIDE)
    padded = np.full(
        (_OUTPUT_SIDE * row_count + 2, _OUTPUT_SIDE * column_count + 2), height * width, np.int32
    )
    padded[1 : height + 1, 1 : width + 1] = np.arange(height * width).reshape(height, width)
    patches = np.lib.stride_tricks.sliding_window_view(padded, (_INPUT_SIDE,) * 2)
    patches = patches[::_OUTPUT_SIDE, ::_OUTPUT_SIDE].reshape(row_count * column_count, -1)
    indices = np.arange(_OUTPUT_SIDE**2 * row_count * column_count, dtype=np.int32)
    by_pixel = indices.reshape(_OUTPUT_SIDE, _OUTPUT_SIDE, row_count, column_count).transpose(
        2, 0, 3, 1
    )
    return patches.T, by_pixel.reshape(_OUTPUT_SIDE * row_count, -1)[:height, :width].ravel()


def _build_evaluation_matrix(coefficients: int) -> np.ndarray:
    """Build the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _to_2d(transform: np.ndarray) -> np.ndarray:
    return np.kron(transform, transform).astype(np.float32)


def _make_matmul(left: ov.Node | np.ndarray, right: ov.Node | np.ndarray) -> ov.Node:
    return ops.matmul(left, right, False, False)
