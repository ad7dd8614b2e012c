"""Build, verify and cache the Winograd float32 graph of a CNN."""

import functools
from pathlib import Path

import numpy as np

from explain.runtime.graph_cache import (
    HAS_OPENVINO,
    OPENVINO_GRAPH_FILE,
    ensure_derived_entry,
    is_tiny,
)
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.tensors import has_same_outputs
from models.bundle.card import ModelCard
from models.bundle.loader import Bundle
from models.cache.entries import record_failure
from models.errors import summarize_error


def ensure_winograd_graph(bundle: Bundle, exported: Path) -> Path | None:
    """Build the graph if missing. Return None unless it applies and gives the same scores."""
    card = bundle.card
    if not HAS_OPENVINO or card.dense or card.heatmap.method != "gradcam" or is_tiny(exported):
        return None
    build = functools.partial(_write_winograd_graph, exported, card)
    return ensure_derived_entry(bundle, exported, "winograd", build).get_path(OPENVINO_GRAPH_FILE)


def _write_winograd_graph(exported: Path, card: ModelCard, directory: Path) -> None:
    from explain.runtime.openvino_runtime import (
        compile_graph,
        read_graph,
        run_inference,
        write_graph,
    )
    from explain.runtime.winograd import apply_winograd

    noise = np.random.default_rng(0).integers(
        80, 256, (3, card.input_px, card.input_px, 3), np.uint8
    )
    try:
        if graph := apply_winograd(read_graph(exported)):
            actual = run_inference(compile_graph(graph), noise)
            expected = OnnxRuntime(exported, card, None, threads=1).run_encoder(noise)
            if has_same_outputs(actual, expected):
                write_graph(graph, directory / OPENVINO_GRAPH_FILE)
    except RuntimeError as error:  # such as an operator that OpenVINO lacks
        record_failure(
            directory, f"{card.name} cannot use Winograd convolutions: {summarize_error(error)}"
        )
