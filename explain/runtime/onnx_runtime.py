"""Run an exported encoder on a CPU, without importing torch."""

import functools
import os
from pathlib import Path

import numpy as np

from explain.runtime.compiled import CompiledRuntime
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead
from models.bundle.preprocessing import Pixels

# It must be set before the import, which would otherwise start sending telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

# Small, so that a batch's feature maps stay in the processor's cache.
_BATCH_PIXELS = 2 * 256**2


def open_session(graph: Path | bytes, threads: int, is_dense: bool) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Two models take turns, and one's idle threads must not spin on the other's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory patterns are cached per input size, and dense rectangles rarely repeat a size.
    options.enable_mem_pattern = not is_dense
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def get_periodic_path(graph: Path) -> Path:
    """Return the path of a dense graph's periodic variant, which may not exist."""
    return graph.with_suffix(".wrapping.onnx")


class OnnxRuntime(CompiledRuntime):
    def __init__(self, graph: Path, card: ModelCard, head: LinearHead | None, threads: int) -> None:
        super().__init__(card, head, _BATCH_PIXELS)
        self._graph, self._threads = graph, threads
        self._session = open_session(graph, threads, card.dense)

    def run_graph(self, batches: list[Pixels]) -> Scores:
        return Scores.concatenate(self._to_scores(self.run_encoder(batch)) for batch in batches)

    def run_encoder(self, batch: Pixels) -> list[np.ndarray]:
        return self._session.run(None, {"tiles": batch})

    def _score_single_tile_cells(self, image: Pixels) -> Scores:
        period_px = 2 * self.card.tile_input_px  # a tile and its reflection
        if not (_is_periodic(image, period_px) and (session := self._periodic_session)):
            return self._score_cells(image)
        period = np.ascontiguousarray(image[None, :period_px, :period_px])
        cells = self._to_scores(session.run(None, {"tiles": period})).select(0)
        rows, columns = (
            np.arange(side_px // self.card.cell_px) % len(cells.logits)
            for side_px in image.shape[:2]
        )
        return Scores(*(part[np.ix_(rows, columns)] for part in cells))

    @functools.cached_property
    def _periodic_session(self) -> onnxruntime.InferenceSession | None:
        path = get_periodic_path(self._graph)
        return open_session(path, self._threads, is_dense=True) if path.exists() else None


def _is_periodic(image: Pixels, period_px: int) -> bool:
    return (
        min(image.shape[:2]) > period_px
        and np.array_equal(image[period_px:], image[:-period_px])
        and np.array_equal(image[:, period_px:], image[:, :-period_px])
    )
