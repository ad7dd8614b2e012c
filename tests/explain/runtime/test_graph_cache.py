import shutil
import time

import pytest
import torch

from explain.precision.variants import PRECISION_VARIANTS, Benchmarker, make_synthetic_windows
from explain.runtime.graph_cache import HAS_OPENVINO, ensure_derived_entry, ensure_graphs
from models.bundle.loader import open_bundle
from models.cache import entries
from tests.support.corruption import truncate_file, write_zeros


@pytest.fixture
def bundle(model_pair, tmp_path, monkeypatch):
    """A model whose graph is in a private cache."""
    bundle = open_bundle(model_pair[0])
    [graph] = ensure_graphs([bundle])
    shutil.copytree(graph.parent, tmp_path / "graphs" / graph.parent.name)
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path))
    return bundle


@pytest.mark.slow
def test_failed_export_is_reported_and_retried(bundle, monkeypatch, caplog):
    def raise_exporter_error(*_, **__):
        raise torch.onnx.OnnxExporterError("see the docs") from MemoryError("out of memory")

    truncate_file(ensure_graphs([bundle])[0])
    with monkeypatch.context() as patch:
        patch.setattr(torch.onnx, "export", raise_exporter_error)
        assert ensure_graphs([bundle]) == [None]
    assert "ONNX export failed: out of memory" in caplog.text
    monkeypatch.setattr(entries, "_PROCESS_START", time.time())
    assert all(ensure_graphs([bundle]))


@pytest.mark.skipif(not HAS_OPENVINO, reason="requires OpenVINO on x86")
def test_variants_of_failed_export_are_not_reused(bundle):
    without_graph, with_graph = (
        ensure_derived_entry(bundle, graph, "int8", lambda _: None)
        for graph in (None, *ensure_graphs([bundle]))
    )
    assert without_graph.directory != with_graph.directory


@pytest.mark.slow
@pytest.mark.skipif(not HAS_OPENVINO, reason="requires OpenVINO on x86")
def test_corrupt_int8_weights_are_rebuilt(bundle):
    variant, windows = PRECISION_VARIANTS[0], make_synthetic_windows(bundle.card, 2, seed=2)
    expected = variant.open(bundle, 1)(windows).logits
    entry = Benchmarker(bundle, *ensure_graphs([bundle])).ensure_variant(variant)
    write_zeros(entry.get_path("graph.bin"))
    assert (variant.open(bundle, 1)(windows).logits == expected).all()
    assert all(
        entries.compute_checksum(entry.directory / name) == checksum
        for name, checksum in entry.manifest.checksums.items()
    )
