"""A dense graph for periodic images, such as a mirrored single-tile image.

If every layer uses circular padding, one period gives the cells of the infinite image. That needs
no halo: for a ResNet18 and a 96 px tile, it is a sixth of the pixels.
"""

import numpy as np
import onnx


def set_wrap_padding(graph: onnx.GraphProto) -> None:
    """Replace the padding of convolutions and poolings with circular padding, in place."""
    nodes = []
    for node in graph.node:
        pads = next((attribute for attribute in node.attribute if attribute.name == "pads"), None)
        if pads is not None and any(pads.ints):
            (top, left, bottom, right), name = pads.ints, f"{node.output[0]} wrapped"
            widths = np.array([0, 0, top, left, 0, 0, bottom, right])
            graph.initializer.append(onnx.numpy_helper.from_array(widths, f"{name} by"))
            inputs = [node.input[0], f"{name} by"]
            nodes.append(onnx.helper.make_node("Pad", inputs, [name], mode="wrap"))
            node.input[0], pads.ints[:] = name, [0] * 4
        nodes.append(node)
    parts = graph.name, graph.input, graph.output, graph.initializer
    graph.CopyFrom(onnx.helper.make_graph(nodes, *parts))
