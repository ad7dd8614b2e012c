"""The weight-randomization check (Adebayo et al. 2018).

A heatmap that is unchanged by shuffling the weights reflects the image, not the model.
"""

import tempfile
from pathlib import Path

import numpy as np

from explain.runtime.compiled import apply_head
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.onnx_runtime import OnnxRuntime
from models.bundle.linear_head import LinearHead, split_weights
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats
from models.devices import count_cpus


def run_randomization_check(bundle: Bundle, tiles: Pixels, device: str) -> dict[str, float | None]:
    """Return the maps' rank correlation after shuffling the last layer, and all layers."""
    graph, head = (
        ensure_graphs([bundle])[0] if device == "cpu" else None,
        split_weights(bundle).head,
    )
    # All maps come from one kind of runtime: another's rounding would reorder nearly equal cells.
    original, last_layer, all_layers = (
        _compute_compiled_maps(bundle, graph, head, tiles)
        if graph and head
        else _compute_torch_maps(bundle, tiles, device)
    )
    return {
        "last_layer": _compute_rank_correlation(original, last_layer),
        "all_layers": _compute_rank_correlation(original, all_layers),
    }


def _shuffle_weights(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(weights.ravel()).reshape(weights.shape)


def _compute_compiled_maps(
    bundle: Bundle, graph: Path, head: LinearHead, tiles: Pixels
) -> list[Floats]:
    """Shuffle the exported graph, which saves the seconds that importing torch takes."""
    import onnx

    card, rng, model = bundle.card, np.random.default_rng(0), onnx.load(graph)
    shuffled_head = head._replace(weights=_shuffle_weights(head.weights, rng))
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and sum(n > 1 for n in tensor.dims) > 1:
            weights = _shuffle_weights(onnx.numpy_helper.to_array(tensor), rng)
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, shuffled_graph := Path(directory, graph.name))
        intact, shuffled = (
            OnnxRuntime(path, card, None, count_cpus()).run_windows(tiles)
            for path in (graph, shuffled_graph)
        )
    pairs = (head, intact), (shuffled_head, intact), (shuffled_head, shuffled)
    return [apply_head(*pair).add_grad_cam(card).maps for pair in pairs]


def _compute_torch_maps(bundle: Bundle, tiles: Pixels, device: str) -> list[Floats]:
    import torch

    from explain.runtime.torch_runtime import TorchRuntime
    from models.networks.weights import load_classifier

    maps = [TorchRuntime(load_classifier(bundle), bundle.card, device)(tiles).maps]
    for is_head_only in (True, False):
        classifier = load_classifier(bundle).requires_grad_(False)
        layers = classifier.network.get_classifier() if is_head_only else classifier
        generator = torch.Generator().manual_seed(0)
        for weights in (weights for weights in layers.parameters() if weights.ndim > 1):
            order = torch.randperm(weights.numel(), generator=generator)
            weights.copy_(weights.flatten()[order].view_as(weights))
        maps.append(TorchRuntime(classifier, bundle.card, device)(tiles).maps)
    return maps


def _rank_values(values: Floats) -> Floats:
    """Return the flattened ranks. Equal values share their mean rank."""
    _, levels, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[levels]


def _compute_rank_correlation(first: Floats, second: Floats) -> float | None:
    a, b = (np.array([_rank_values(cells) for cells in maps]) for maps in (first, second))
    a, b = (ranks - ranks.mean(axis=1, keepdims=True) for ranks in (a, b))
    spread = np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1))
    defined = spread > 0
    return float(((a * b).sum(axis=1)[defined] / spread[defined]).mean()) if defined.any() else None
