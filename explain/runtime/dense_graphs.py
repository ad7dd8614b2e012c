"""Build optimized variants of a dense graph. Each is used only if its output is unchanged."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from explain.runtime.onnx_runtime import open_session
from explain.runtime.periodic import set_wrap_padding
from explain.runtime.tensors import has_same_outputs
from explain.runtime.trimming import trim_halo
from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels

_PERIOD_CELLS = (2, 3)  # rows and columns


class DenseGraphs:
    def __init__(self, unoptimized: Path, card: ModelCard) -> None:
        self._unoptimized, self._halo_cells = unoptimized.read_bytes(), card.halo_px // card.cell_px
        shape = (*np.multiply(_PERIOD_CELLS, card.cell_px), 3)
        self._period = np.random.default_rng(0).integers(80, 256, shape, np.uint8)
        self._with_halo = np.pad(self._period, [(card.halo_px,) * 2] * 2 + [(0, 0)], mode="wrap")
        self._expected = _compute_cells(self._unoptimized, self._with_halo, self._halo_cells)

    def build_trimmed(self) -> bytes | None:
        transform = functools.partial(trim_halo, halo_cells=self._halo_cells)
        return self._transform_graph(transform, self._with_halo, self._halo_cells)

    def build_periodic(self) -> bytes | None:
        return self._transform_graph(set_wrap_padding, self._period, 0)

    def _transform_graph(
        self, transform: Callable[[onnx.GraphProto], None], image: Pixels, halo_cells: int
    ) -> bytes | None:
        model = onnx.load_from_string(self._unoptimized)
        try:
            transform(model.graph)
            actual = _compute_cells(graph := model.SerializeToString(), image, halo_cells)
            return graph if has_same_outputs(actual, self._expected) else None
        except Exception:  # ONNX Runtime errors have no base class; use the original graph
            return None


def _compute_cells(graph: bytes, image: Pixels, halo_cells: int) -> list[np.ndarray]:
    """Run the graph, and return the cells inside the halo."""
    outputs = open_session(graph, threads=1, is_dense=True).run(None, {"tiles": image[None]})
    inside = slice(halo_cells, -halo_cells or None)
    return [output[0, inside, inside] for output in outputs]
