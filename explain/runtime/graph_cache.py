"""The per-user cache of exported graphs, and of what is derived from them."""

import functools
import hashlib
import logging
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from models.bundle.linear_head import split_weights
from models.bundle.loader import Bundle
from models.cache.entries import CacheEntry, ensure_entries, ensure_entry
from models.devices import count_cpus
from models.errors import ModelError

log = logging.getLogger(__name__)

GRAPH_FILE = "graph.onnx"
OPENVINO_GRAPH_FILE = "graph.xml"


def _list_sources(*subpackages: str) -> list[Path]:
    """List every module of `subpackages`, so that a cache key also covers new or moved code."""
    directories = [Path(__file__).parents[2] / subpackage for subpackage in subpackages]
    return sorted(
        path for parent in directories for path in parent.iterdir() if path.suffix == ".py"
    )


_GRAPH_SOURCES = _list_sources("explain/methods", "explain/runtime", "models/networks")
# A graph ends before the head, so nothing else in a card changes it.
_GRAPH_FIELDS = {
    "architecture", "architecture_options", "input_px", "mean", "std", "dense", "halo_px",
    "encoder", "patch_head",
}  # fmt: skip
_DERIVED_SOURCES = _list_sources("explain/precision", "models/bundle", "models/data")
_WINDOW_FIELDS = {"tile_px", "context_px", "spacing_um_px"}
# pyproject.toml asks for it on x86 alone, where it has its 8-bit and bfloat16 kernels.
HAS_OPENVINO = platform.machine() in ("x86_64", "AMD64") and bool(find_spec("openvino"))


def ensure_graphs(bundles: Sequence[Bundle]) -> list[Path | None]:
    """Return the ONNX graph of each bundle's encoder, exported if missing; None to run in torch."""
    keys = [_compute_key(bundle) for bundle in bundles]
    by_key = dict(zip(keys, bundles, strict=True))
    entries = ensure_entries(
        {key: f"the graph of {bundle.card.name}" for key, bundle in by_key.items()},
        lambda staging: _export_missing(
            {directory / GRAPH_FILE: by_key[key] for key, directory in staging.items()}
        ),
    )
    return [entries[key].get_path(GRAPH_FILE) for key in keys]


def is_tiny(graph_or_weights: Path) -> bool:
    """Return whether scoring a tile is faster than reading it, so that optimizing gains nothing."""
    return graph_or_weights.stat().st_size < 4_000_000


def ensure_derived_entry(
    bundle: Bundle, graph: Path | None, name: str, build: Callable[[Path], object]
) -> CacheEntry:
    """Return the processor-specific entry `name`, which `build` derives from the bundle's graph.

    `graph` is None if the bundle runs in torch, with its head. That can change when a failed export
    is retried.
    """
    head_sha256 = "" if graph else f"torch {bundle.card.weights_sha256}"
    fields = bundle.card.model_dump_json(include=_WINDOW_FIELDS) + head_sha256
    digest = hashlib.sha256(fields.encode() + _describe_derived_toolchain()).hexdigest()[:16]
    key = f"{_compute_key(bundle)}.{digest}.{name}"
    return ensure_entry(key, f"the {name} variant of {bundle.card.name}", build)


@functools.cache
def _describe_toolchain() -> bytes:
    versions = [version(package) for package in ("torch", "timm", "onnxruntime")]
    return repr(versions).encode() + b"".join(source.read_bytes() for source in _GRAPH_SOURCES)


@functools.cache
def _describe_derived_toolchain() -> bytes:
    """Include the processor, since different ones may share a cache, as on a cluster."""
    from explain.runtime.openvino_runtime import describe_processor

    sources = b"".join(source.read_bytes() for source in _DERIVED_SOURCES)
    return describe_processor().encode() + sources


def _compute_key(bundle: Bundle) -> str:
    network = bundle.card.model_dump_json(include=_GRAPH_FIELDS)
    network += split_weights(bundle).encoder_sha256
    return hashlib.sha256(network.encode() + _describe_toolchain()).hexdigest()[:32]


def _export_missing(missing: dict[Path, Bundle]) -> None:
    log.info("Compiling %s for the CPU. This happens once.", _format_names(missing))
    # torch's exporter uses one core, so the cores share the models. A tiny one takes less time
    # than another exporter needs to start.
    large = sum(not is_tiny(bundle.weights_path) for bundle in missing.values())
    jobs, processes = list(missing.items()), max(1, min(large, count_cpus()))
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(_export_in_subprocess, [dict(jobs[i::processes]) for i in range(processes)]))


def _export_in_subprocess(missing: dict[Path, Bundle]) -> None:
    arguments = [path for graph, bundle in missing.items() for path in (bundle.directory, graph)]
    # -P keeps a user's own models.py in the working directory from being imported.
    result = subprocess.run(
        [sys.executable, "-P", "-m", "explain.runtime.onnx_export", *arguments],
        capture_output=True,
        check=False,
    )
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else "the process was killed"
        raise ModelError(f"cannot compile {_format_names(missing)}: {cause}")


def _format_names(missing: dict[Path, Bundle]) -> str:
    return " and ".join(bundle.card.name for bundle in missing.values())
