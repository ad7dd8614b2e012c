"""Open a bundle on the fastest runtime for a device."""

from typing import TYPE_CHECKING

from explain.gpu.runtime import GpuRuntime
from explain.runtime.base import Runtime
from explain.runtime.graph_cache import ensure_graphs
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.winograd_cache import ensure_winograd_graph
from models.bundle.linear_head import split_weights
from models.bundle.loader import Bundle

if TYPE_CHECKING:
    from explain.runtime.torch_runtime import TorchRuntime


def open_runtime(bundle: Bundle, device: str, threads: int) -> Runtime:
    """Open the bundle's float32 runtime."""
    if device != "cpu":
        return GpuRuntime(bundle, device)
    if (graph := ensure_graphs([bundle])[0]) is None:
        return open_torch_runtime(bundle, device, threads)
    card, head = bundle.card, split_weights(bundle).head
    if winograd_graph := ensure_winograd_graph(bundle, graph):
        from explain.runtime.openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime(winograd_graph, card, head, threads, scores_few_tiles=True)
    return OnnxRuntime(graph, card, head, threads)


def open_torch_runtime(bundle: Bundle, device: str, threads: int) -> "TorchRuntime":
    import torch

    from explain.runtime.torch_runtime import TorchRuntime
    from models.networks.weights import load_classifier

    torch.set_num_threads(threads)
    return TorchRuntime(load_classifier(bundle), bundle.card, device)
