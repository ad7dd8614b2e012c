"""Run an exported encoder in OpenVINO, whose x86 kernels include bfloat16 and 8 bits."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from explain.runtime.compiled import CompiledRuntime
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead
from models.bundle.preprocessing import Pixels

# OpenVINO's model converter sends telemetry on import. The runtime does not need it.
if _hides_converter := "openvino" not in sys.modules:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
try:
    import openvino as ov
    import openvino.opset13 as ops  # noqa: F401 (others take it from here)
finally:
    if _hides_converter:
        del sys.modules["openvino.tools.ovc"]

# OpenVINO builds its table of NumPy dtypes on first use, and releases the GIL while it holds the
# C++ static initialization guard. Two threads in their first inference would deadlock on the two
# locks, so the table is built here, under the import lock.
_ = ov.Tensor(np.zeros(1, np.uint8)).data

_BATCH_PIXELS = 4 * 256**2
_FIXED_BATCH_PIXELS = 2 * 256**2  # smaller, since the last batch is padded


@functools.cache
def get_core() -> ov.Core:
    return ov.Core()


def read_graph(path: Path) -> ov.Model:
    return get_core().read_model(path)


def write_graph(graph: ov.Model, path: Path) -> None:
    """Write the layers to `path`, and the weights to a .bin file beside it."""
    ov.serialize(graph, path, path.with_suffix(".bin"))


def compile_graph(
    graph: ov.Model, use_bfloat16: bool = False, threads: int = 1
) -> ov.CompiledModel:
    """Compile with one thread per call, so that results are independent of the thread count."""
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": threads,
        "ENABLE_CPU_PINNING": False,  # every worker would take the same core
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    return get_core().compile_model(graph, "CPU", settings)


def run_inference(network: ov.CompiledModel, batch: np.ndarray) -> tuple[np.ndarray, ...]:
    return network.create_infer_request().infer([batch]).to_tuple()


def has_bfloat16() -> bool:
    """Whether the processor multiplies in bfloat16, and oneDNN is allowed to use that."""
    capabilities = get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # WINOGRAD stands for AVX-512. Without it, BF16 means only that values can be converted.
    is_native = {"BF16", "WINOGRAD"} <= set(capabilities)
    return is_native and bool(re.search("ALL|DEFAULT|16|AMX|AVX10", _get_max_isa()))


def _get_max_isa() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()


def describe_processor() -> str:
    """Describe the properties that determine which kernels run on this machine."""
    properties = [
        get_core().get_property("CPU", n) for n in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    return repr([*properties, _get_max_isa(), ov.get_version()])


class OpenVinoRuntime(CompiledRuntime):
    def __init__(
        self,
        graph: Path,
        card: ModelCard,
        head: LinearHead | None,
        threads: int,
        use_bfloat16: bool = False,
        scores_few_tiles: bool = False,
    ) -> None:
        # Fixed-size batches run a tenth to a third faster, unless they are mostly padding.
        self._has_fixed_batch = not (card.dense or scores_few_tiles)
        super().__init__(
            card, head, _FIXED_BATCH_PIXELS if self._has_fixed_batch else _BATCH_PIXELS
        )
        self._graph, self._use_bfloat16, self._threads = graph, use_bfloat16, threads

    @functools.cached_property
    def _network(self) -> ov.CompiledModel:
        """Compiled on first use, which a slide of a few tiles may never make."""
        graph, side_px = read_graph(self._graph), self.card.input_px
        if self._has_fixed_batch:
            graph.reshape([self._batch_size, side_px, side_px, 3])
        return compile_graph(graph, self._use_bfloat16, self._threads)

    def run_graph(self, batches: list[Pixels]) -> Scores:
        return Scores.concatenate(
            self._map(functools.partial(self._score_batch, self._network), batches)
        )

    def _score_batch(self, network: ov.CompiledModel, batch: Pixels) -> Scores:
        count = len(batch)
        if self._has_fixed_batch:
            batch = np.resize(batch, (self._batch_size, *batch.shape[1:]))
        return self._to_scores(run_inference(network, batch)).select(slice(count))

    def _map(self, function: Callable[[Any], Any], items: list[Any]) -> Iterable[Any]:
        if min(self._threads, len(items)) == 1:
            return map(function, items)
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(function, items))
