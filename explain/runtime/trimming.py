"""A dense graph in which no layer computes more of the halo than later layers still read.

The halo's own cells are thrown away, so each layer can lose its padding and shrink. For the bundled
ResNet and one window, that saves two fifths of the time.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike

_SLIDING = {"Conv", "MaxPool", "AveragePool"}
_POINTWISE = {
    "Add", "BatchNormalization", "Clip", "Concat", "HardSwish", "LeakyRelu", "Mul", "Relu",
    "Sigmoid",
}  # fmt: skip
_TO_CHANNELS_LAST = [0, 2, 3, 1]

Border = np.ndarray  # the top, left, bottom and right of a feature map, in its own pixels


class _Consumer(NamedTuple):
    """A layer's use of a feature map."""

    layer: onnx.NodeProto
    position: int  # among its inputs
    unread: Border


def trim_halo(graph: onnx.GraphProto, halo_cells: int) -> None:
    """Trim in place; halo cells become zeros. Layers before an unsupported one are unchanged."""
    constants = {item.name for item in graph.initializer}
    outputs = {item.name for item in graph.output}
    consumers: dict[str, list[_Consumer]] = defaultdict(list)
    reversed_nodes = []
    for node in reversed(graph.node):
        trimmed = unread = np.zeros(4, int)  # of its output, and of its inputs
        is_trimmable = node.op_type in _SLIDING | _POINTWISE
        if node.output[0] in outputs and _get_attribute_ints(node, "perm") == _TO_CHANNELS_LAST:
            unread = np.full(4, halo_cells)
            reversed_nodes.append(_make_halo_pad_node(graph, node, halo_cells))
        elif node_consumers := consumers[node.output[0]]:
            if is_trimmable:
                trimmed = unread = np.min([item.unread for item in node_consumers], axis=0)
            if node.op_type in _SLIDING and trimmed.any():
                unread = _drop_padding(node, trimmed)
            reversed_nodes += [
                _make_crop_node(graph, item, item.unread - trimmed)
                for item in node_consumers
                if (item.unread > trimmed).any()
            ]
        reversed_nodes.append(node)
        for position, name in enumerate(node.input):
            if name not in constants:
                consumers[name].append(_Consumer(node, position, unread))
    parts = graph.name, graph.input, graph.output, graph.initializer
    graph.CopyFrom(onnx.helper.make_graph(reversed_nodes[::-1], *parts))


def _drop_padding(layer: onnx.NodeProto, trimmed: Border) -> Border:
    """Remove the layer's padding, and return the input border that it then leaves unread."""
    padding = np.array((_get_attribute_ints(layer, "pads") or [0, 0])[:2])
    strides = np.array(_get_attribute_ints(layer, "strides") or [1, 1])
    dilations = np.array(_get_attribute_ints(layer, "dilations") or [1, 1])
    span = dilations * (np.array(_get_attribute_ints(layer, "kernel_shape")) - 1)
    for attribute in layer.attribute:
        if attribute.name == "pads":
            attribute.ints[:] = [0] * 4
    before = strides * trimmed[:2] - padding
    after = strides * (trimmed[2:] + 1) - 1 + padding - span
    return np.concatenate([before, after])


def _make_crop_node(graph: onnx.GraphProto, consumer: _Consumer, border: Border) -> onnx.NodeProto:
    layer, position, _ = consumer
    source, layer.input[position] = layer.input[position], f"{layer.output[0]} input {position}"
    ends = np.where(border[2:] > 0, -border[2:], np.iinfo(np.int32).max)
    limits = (_add_constant(graph, values) for values in (border[:2], ends, [2, 3]))
    return onnx.helper.make_node("Slice", [source, *limits], [layer.input[position]])


def _make_halo_pad_node(graph: onnx.GraphProto, last: onnx.NodeProto, cells: int) -> onnx.NodeProto:
    name, last.output[0] = last.output[0], f"{last.output[0]} inside"
    widths = _add_constant(graph, [0, cells, cells, 0] * 2)
    return onnx.helper.make_node("Pad", [last.output[0], widths], [name])


def _get_attribute_ints(node: onnx.NodeProto, attribute: str) -> list[int]:
    return next((list(item.ints) for item in node.attribute if item.name == attribute), [])


def _add_constant(graph: onnx.GraphProto, values: ArrayLike) -> str:
    name = f"trimming {len(graph.initializer)}"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.int64), name))
    return name
