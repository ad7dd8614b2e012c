"""The 8-bit form of an exported encoder, for OpenVINO.

Only the products within convolutions and linear layers are in 8 bits. Sums and shortcuts stay in
floating point. Four things keep the error low enough for a head fitted to frozen features:

- Each input channel has its own step, which is folded into the weights.
- A kernel's weights are rounded so that their sum stays right.
- What rounding adds to a layer's mean output is taken off again (bias correction).
- A transformer's class and register tokens stay in floating point, since no pooling averages
  their errors away.
"""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from explain.runtime.openvino_runtime import compile_graph, ops, ov, read_graph, run_inference
from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels, pad_symmetric
from models.bundle.probabilities import Floats

_MAX_LEVEL = 255
_HEADROOM = 1.1  # over the range that was measured
_MIN_CHANNEL_RANGE = 0.02  # relative to the widest; an inactive channel may fire on other tissue


class ActivationStats(NamedTuple):
    """Per-channel statistics of a layer's input during calibration."""

    low: Floats
    high: Floats
    mean: Floats
    variance: Floats


class Layer:
    """A convolution or a linear layer in a graph."""

    def __init__(self, node: ov.Node, card: ModelCard) -> None:
        self.node, self._card = node, card
        self.is_convolution = node.get_type_name() == "Convolution"
        self._shape = node.input_value(0).get_partial_shape()
        self._channel_shape = (1, -1, 1, 1) if self.is_convolution else (-1,)
        self.reads_pixels = self.is_convolution and self._shape[1] == 3
        self._prefix_tokens = 0
        if card.heatmap.method == "rollout" and len(self._shape) == 3:
            patches = (card.heatmap.cells * card.window_px // card.tile_px) ** 2
            self._prefix_tokens = self._shape[1].get_length() - patches

    @property
    def has_many_positions(self) -> bool:
        """Otherwise it reads pooled features or the class token alone, and costs nothing."""
        sides = list(self._shape)[2:] if self.is_convolution else list(self._shape)[1:-1]
        return self._prefix_tokens >= 0 and any(side != 1 for side in sides)

    @property
    def weights(self) -> Floats:
        """The weights, with shape (output channel, input channel, kernel position)."""
        stored = self.node.input_value(1).get_node().get_data()
        return stored.reshape(*stored.shape[:2], -1) if self.is_convolution else stored.T[..., None]

    def flatten_by_channel(self, inputs: Floats) -> Floats:
        """Reshape the quantized part of one window's input to (position, channel)."""
        if self.is_convolution:
            return inputs.reshape(len(inputs), -1).T
        return inputs[self._prefix_tokens :].reshape(-1, inputs.shape[-1])

    def compute_levels(self, stats: ActivationStats) -> tuple[Floats, Floats]:
        """Return each input channel's value at level 0, and its step between levels."""
        if self.reads_pixels:  # these are 8 bits already, and lose nothing
            mean, std = np.array([self._card.mean, self._card.std], np.float32)
            return -mean / std, 1 / (_MAX_LEVEL * std)
        low, high = np.minimum(stats.low, 0), np.maximum(stats.high, 0)
        span = np.maximum(high - low, 1e-9)
        # A finer step for a channel means coarser weights for it. The square root splits the loss.
        fraction = np.sqrt(np.maximum(span / span.max(), _MIN_CHANNEL_RANGE))
        step = _HEADROOM * fraction * span.max() / _MAX_LEVEL
        return np.round(_MAX_LEVEL * low / span) * step, step  # so 0 is exactly a level

    def estimate_relative_error(self, stats: ActivationStats) -> float:
        """Estimate the variance that rounding adds to the output, relative to its variance."""
        _, step = self.compute_levels(stats)
        scaled, variance_in_levels = self.weights * step[:, None], stats.variance / step**2
        from_inputs = (scaled**2).sum()
        from_weights = (_compute_weight_steps(scaled) ** 2).sum() * variance_in_levels.sum()
        signal = (scaled**2).sum(axis=(0, 2)) @ variance_in_levels
        return float((from_inputs + scaled.shape[2] * from_weights) / 12 / max(signal, 1e-30))

    def quantize(self, stats: ActivationStats) -> None:
        """Quantize the layer, modifying the graph in place."""
        node, consumers = self.node, self.node.output(0).get_target_inputs()
        inputs, float_weights = node.input_value(0), node.input_value(1)
        (low, step), weights = self.compute_levels(stats), self.weights
        scaled = weights * step[:, None]
        weight_steps = _compute_weight_steps(scaled)
        integers = _round_weights(scaled / weight_steps[:, None, None])
        mean_output = weight_steps * (integers.sum(axis=2) @ ((stats.mean - low) / step))
        bias = weights.sum(axis=2) @ stats.mean - mean_output

        if self._prefix_tokens:
            prefix, inputs = ops.variadic_split(inputs, 1, [self._prefix_tokens, -1]).outputs()
        token_shape = [side.get_max_length() for side in list(inputs.get_partial_shape())[1:-1]]
        if not self.is_convolution:  # OpenVINO has steps by channel on the second axis only
            inputs = ops.reshape(inputs, [-1, len(step)], False).output(0)
        elif low.any():
            inputs = self._pad_explicitly(inputs)
        quantized = _quantize_activations(
            inputs, *map(self._make_channel_constant, (low, low + _MAX_LEVEL * step))
        )
        node.set_arguments(
            [quantized.output(0), self._make_weight_node(integers, weight_steps).output(0)]
        )
        node.validate_and_infer_types()
        output = ops.add(node, self._make_channel_constant(bias))
        if not self.is_convolution:
            output = ops.reshape(output, [-1, *token_shape, len(bias)], False)
        if self._prefix_tokens:
            output = ops.concat([ops.matmul(prefix, float_weights, False, False), output], 1)
        for consumer in consumers:
            consumer.replace_source_output(output.output(0))

    def _pad_explicitly(self, inputs: ov.Output) -> ov.Output:
        """Pad before quantizing: the convolution would pad with level 0, which is not 0 here."""
        node = self.node
        before, after = ([0, 0, *pads] for pads in (node.get_pads_begin(), node.get_pads_end()))
        node.set_pads_begin([0, 0])
        node.set_pads_end([0, 0])
        return (
            ops.pad(inputs, before, after, "constant").output(0) if any(before + after) else inputs
        )

    def _make_channel_constant(self, values: Floats) -> ov.Node:
        return ops.constant(values.astype(np.float32).reshape(self._channel_shape))

    def _make_weight_node(self, integers: Floats, steps: Floats) -> ov.Node:
        if self.is_convolution:
            integers, steps = (
                integers.reshape(self.node.get_input_shape(1)),
                steps.reshape(-1, 1, 1, 1),
            )
        else:
            integers, steps = integers[..., 0].T, steps[None]
        stored = ops.constant(np.ascontiguousarray(integers, np.int8))
        return ops.multiply(ops.convert(stored, "f32"), ops.constant(steps.astype(np.float32)))


class Quantizer:
    """Calibrates a graph's layers on `windows`, once for all of its int8 variants."""

    def __init__(self, graph: Path, card: ModelCard, windows: Pixels) -> None:
        self._graph, self._card = graph, card
        network = read_graph(graph)
        self._layers = _list_quantizable_layers(network, card)
        taps = ov.Model(
            [item.node.input_value(0) for item in self._layers], network.get_parameters()
        )
        probe, by_window = compile_graph(taps), []
        for window in windows:
            inputs_by_layer = run_inference(probe, pad_symmetric(window, card.halo_px)[None])
            pairs = zip(self._layers, inputs_by_layer, strict=True)
            by_window.append(
                [_compute_stats(layer.flatten_by_channel(inputs[0])) for layer, inputs in pairs]
            )
        self._stats = [_merge_stats(item) for item in zip(*by_window, strict=True)]

    def find_sensitive_layers(self, fraction: float) -> set[int]:
        """Return the indices of the layers with the largest quantization error."""
        pairs = zip(self._layers, self._stats, strict=True)
        errors = [layer.estimate_relative_error(stats) for layer, stats in pairs]
        return set(np.argsort(errors)[::-1][: round(fraction * len(errors))].tolist())

    def quantize(self, excluded: Collection[int] = ()) -> ov.Model:
        network = read_graph(self._graph)
        for index, layer in enumerate(_list_quantizable_layers(network, self._card)):
            if index not in excluded:
                layer.quantize(self._stats[index])
        network.validate_nodes_and_infer_types()
        return network


def _list_quantizable_layers(network: ov.Model, card: ModelCard) -> list[Layer]:
    nodes = [node for node in network.get_ordered_ops() if _has_constant_weights(node)]
    return [layer for layer in (Layer(node, card) for node in nodes) if layer.has_many_positions]


def _has_constant_weights(node: ov.Node) -> bool:
    if (kind := node.get_type_name()) not in ("Convolution", "MatMul"):
        return False
    weights = node.input_value(1)
    if weights.get_node().get_type_name() != "Constant":
        return False
    if kind == "Convolution":
        return len(weights.get_shape()) == 4
    is_transposed = any(node.get_attributes().values())
    has_one_size = all(side.is_static for side in list(node.get_input_partial_shape(0))[1:])
    return len(weights.get_shape()) == 2 and has_one_size and not is_transposed


def _compute_stats(values: Floats) -> ActivationStats:
    return ActivationStats(
        values.min(axis=0), values.max(axis=0), values.mean(axis=0), values.var(axis=0)
    )


def _merge_stats(windows: tuple[ActivationStats, ...]) -> ActivationStats:
    low, high, mean, variance = map(np.array, zip(*windows, strict=True))
    return ActivationStats(low.min(0), high.max(0), mean.mean(0), variance.mean(0) + mean.var(0))


def _quantize_activations(
    inputs: ov.Output, low: ov.Node | np.float32, high: ov.Node | np.float32
) -> ov.Node:
    return ops.fake_quantize(
        inputs, low, high, np.float32(0), np.float32(_MAX_LEVEL), _MAX_LEVEL + 1
    )


def _compute_weight_steps(weights: Floats) -> Floats:
    """Return the quantization step of each output channel."""
    return np.maximum(np.abs(weights).max(axis=(1, 2)), 1e-20) / _get_max_weight()


def _round_weights(weights: Floats) -> Floats:
    """Round with error diffusion: each weight passes its error to the next in its kernel."""
    integers = np.diff(weights.cumsum(axis=2).round(), axis=2, prepend=np.float32(0))
    return integers.clip(-_get_max_weight(), _get_max_weight())


@functools.cache
def _get_max_weight() -> int:
    """Return 127, or 63 on a processor without VNNI, where two products must fit in 16 bits."""
    inputs = ops.parameter([1, 64, 8, 8], np.float32)
    quantized = _quantize_activations(inputs, np.float32(0), np.float32(_MAX_LEVEL))
    stored = ops.constant(np.full((64, 64, 1, 1), 127, np.int8))
    weights = ops.multiply(ops.convert(stored, "f32"), np.float32(0.5))
    summed = ops.convolution(quantized, weights, [1, 1], [0, 0], [0, 0], [1, 1])
    probe = compile_graph(ov.Model(summed, [inputs]))
    [actual] = run_inference(probe, np.full((1, 64, 8, 8), _MAX_LEVEL, np.float32))
    return 127 if np.allclose(actual, 64 * _MAX_LEVEL * 127 * 0.5) else 63
