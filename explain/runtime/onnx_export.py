"""Export encoders to ONNX. It runs as a subprocess, so that torch's memory is freed on exit.

Usage: python -m explain.runtime.onnx_export BUNDLE GRAPH [BUNDLE GRAPH ...]
"""

import sys
from pathlib import Path

import numpy as np
import torch

from explain.methods.explainers import build_explainer, make_probe_tiles
from explain.methods.gradcam import LinearHeadGradCam
from explain.methods.rollout import Rollout
from explain.runtime.compiled import GRAPH_OUTPUTS
from explain.runtime.dense_graphs import DenseGraphs
from explain.runtime.onnx_runtime import OnnxRuntime, get_periodic_path
from explain.runtime.tensors import Scores
from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead, split_weights
from models.bundle.loader import open_bundle
from models.cache.entries import record_failure
from models.errors import ModelError, summarize_error
from models.networks.weights import load_classifier

_MAX_GRAPH_BYTES = 1.9e9  # ONNX holds 2 GB at most


class _Encoder(torch.nn.Module):
    """An explainer without its head."""

    def __init__(self, explainer: LinearHeadGradCam | Rollout) -> None:
        super().__init__()
        self.explainer = explainer

    def forward(self, tiles: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.explainer.encode(tiles)


def export_bundle(bundle_directory: Path, graph: Path) -> None:
    """Write `graph` in a cache entry's staging directory, unless the explainer needs torch."""
    bundle = open_bundle(bundle_directory)
    explainer, card = build_explainer(load_classifier(bundle), bundle.card), bundle.card
    size_bytes = sum(weights.nbytes for weights in explainer.parameters())
    if not isinstance(explainer, LinearHeadGradCam | Rollout) or size_bytes > _MAX_GRAPH_BYTES:
        return
    try:
        _export_and_verify(explainer, card, split_weights(bundle).head, graph)
    except Exception as error:  # the exporter and ONNX Runtime share no exception class
        # The exporter's own message is generic advice.
        cause = summarize_error(error.__cause__ or error)
        record_failure(
            graph.parent, f"{card.name} runs slowly, since its ONNX export failed: {cause}"
        )
        return
    if card.dense:
        optimizer = DenseGraphs(graph, card)
        if periodic := optimizer.build_periodic():
            get_periodic_path(graph).write_bytes(periodic)
        if trimmed := optimizer.build_trimmed():
            graph.write_bytes(trimmed)


def _export_and_verify(
    explainer: LinearHeadGradCam | Rollout, card: ModelCard, head: LinearHead | None, graph: Path
) -> None:
    """Export the encoder, and raise unless it reproduces the explainer under `head`."""
    head_weights = explainer.classifier.network.get_classifier().weight.flatten(1).numpy()
    if head is None or not np.array_equal(head.weights, head_weights, equal_nan=True):
        raise ModelError("its head cannot be identified in its weights file")
    dynamic_axes = {0: torch.export.Dim("batch")}
    if card.dense:
        dynamic_axes |= {axis: card.cell_px * torch.export.Dim(f"cells{axis}") for axis in (1, 2)}
    torch.onnx.export(
        _Encoder(explainer).eval(),
        (make_probe_tiles(card),),
        graph,
        input_names=["tiles"],
        output_names=GRAPH_OUTPUTS if isinstance(explainer, Rollout) else GRAPH_OUTPUTS[:1],
        dynamic_shapes=(dynamic_axes,),
        external_data=False,
        verbose=False,
    )
    tiles = make_probe_tiles(card, count=3)
    if card.dense:  # a size that the exporter has not seen
        tiles = torch.cat(list(tiles), dim=1)[None, :, card.cell_px :]
    exported = OnnxRuntime(graph, card, head, threads=1).run_graph([tiles.numpy()])
    for name, actual, expected in zip(Scores._fields, exported, explainer(tiles), strict=True):
        tolerance = 1e-3 * np.abs(expected.numpy()).max(initial=0)
        if not np.allclose(actual, expected, rtol=1e-3, atol=tolerance):
            raise ModelError(f"the graph's {name} differ from those of torch")


if __name__ == "__main__":
    try:
        for directory, target in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            export_bundle(Path(directory), Path(target))
    except (ModelError, OSError) as error:
        sys.exit(str(error))
