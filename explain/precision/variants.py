"""Build a model's reduced-precision CPU variants, and measure their error against float32.

A variant and its outputs on windows of synthetic tissue are cached per encoder, so a new head is
benchmarked without running the network.

The windows depend only on the card, so one slide's scores never depend on other slides or their
order.
"""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from pydantic import BaseModel

from explain.ensemble import DEFAULT_THRESHOLD, Mask
from explain.precision.error_bounds import (
    MIN_MARGIN,
    SAFETY_FACTOR,
    can_change_label,
    measure_agreement,
    select_over_mean_gap,
)
from explain.runtime.base import Runtime
from explain.runtime.compiled import apply_head
from explain.runtime.graph_cache import OPENVINO_GRAPH_FILE, ensure_derived_entry, ensure_graphs
from explain.runtime.onnx_runtime import OnnxRuntime
from explain.runtime.tensors import Scores
from explain.runtime_factory import open_torch_runtime
from models.bundle.card import ModelCard, Precision
from models.bundle.linear_head import LinearHead, split_weights
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats, to_malignant_log_odds, to_p_malignant
from models.cache.entries import CacheEntry, record_failure
from models.data.synthetic import BACKGROUND_LEVEL, SyntheticTissue
from models.devices import count_cpus
from models.errors import summarize_error

if TYPE_CHECKING:
    from explain.precision.quantization import Quantizer

log = logging.getLogger(__name__)

_SIDE_LIMITS_UM = (48, 384)

_CALIBRATION_WINDOWS = 16
_BENCHMARK_WINDOWS = 48
_OUTPUTS_FILE, _BENCHMARK_FILE = "outputs.npz", "benchmark.json"


class PrecisionVariant(NamedTuple):
    name: str
    precision: Precision
    cost: float  # time per pass, relative to float32
    sensitive_fraction: float = 0  # fraction of an int8 variant's layers left in floating point

    def open(self, bundle: Bundle, threads: int) -> Runtime:
        """Open the variant's runtime. `Benchmarker.get_result` tells whether it is supported."""
        benchmarker = Benchmarker(bundle, ensure_graphs([bundle])[0])
        directory = benchmarker.ensure_variant(self).directory
        return benchmarker.open_variant(self, directory, split_weights(bundle).head, threads)


PRECISION_VARIANTS = (
    PrecisionVariant("int8", "int8", cost=0.3),
    PrecisionVariant("mostly-int8", "int8", cost=0.43, sensitive_fraction=0.25),
    PrecisionVariant("bfloat16", "bf16", cost=0.52),
)


def make_synthetic_windows(card: ModelCard, count: int, seed: int) -> Pixels:
    """Vary tissue, scale, stain, noise and compression more widely than one slide does."""
    rng, window_um = np.random.default_rng(seed), card.window_px * (card.spacing_um_px or 1)
    windows = []
    for _ in range(count):
        side_um = int(np.clip(window_um * 2 ** rng.uniform(-1, 0.5), *_SIDE_LIMITS_UM))
        tissue = np.rot90(_draw_tissue(side_um, rng), int(rng.integers(4))).copy()
        size = (card.input_px, card.input_px)
        windows.append(_simulate_scan(cv2.resize(tissue, size, interpolation=cv2.INTER_CUBIC), rng))
    return np.stack(windows)


def _draw_tissue(side_um: int, rng: Generator) -> Pixels:
    section = SyntheticTissue(side_um, side_um, rng)
    # Each tissue type covers the area where a smooth random field exceeds its level.
    kinds = (
        (section.draw_stroma, -1),
        (section.draw_tumor, 0.3),
        (section.draw_lymphocytes, 1),
        (section.draw_fat, 1),
    )
    for paint, level in kinds:
        field = rng.normal(size=(3, 3)) / 2 + rng.normal()
        paint(cv2.resize(field, (side_um, side_um), interpolation=cv2.INTER_CUBIC) > level)
    return section.render()


def _simulate_scan(pixels: np.ndarray, rng: Generator) -> np.ndarray:
    stain = 2 ** rng.uniform(-1, 1) * rng.uniform(0.8, 1.25, 3)
    light = rng.uniform(230, 255) * (pixels / BACKGROUND_LEVEL) ** stain
    noisy = light + rng.normal(0, rng.uniform(0, 5), (*pixels.shape[:2], 1))
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 95))]
    _, encoded = cv2.imencode(".jpg", noisy.clip(0, 255).astype(np.uint8), quality)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))


class PrecisionBenchmark(BaseModel):
    """A first pass's errors in the log-odds of malignancy."""

    margin: float
    mean_error: float

    def select_for_rescoring(self, p_malignant: Floats) -> Mask:
        """Select the tiles that would be rescored, in addition to the spot checks."""
        margins = np.array([self.margin])
        label_can_change = can_change_label(p_malignant[:, None], margins, DEFAULT_THRESHOLD)
        return label_can_change | select_over_mean_gap(p_malignant, np.array(self.mean_error))


class Benchmarker:
    """Benchmarks a bundle's variants. `graph` is its exported graph; None if it runs in torch."""

    def __init__(self, bundle: Bundle, graph: Path | None) -> None:
        self._bundle, self._card, self._graph = bundle, bundle.card, graph

    def get_result(self, variant: PrecisionVariant) -> PrecisionBenchmark | None:
        """Return None if the model or processor does not support `variant`, or it is inaccurate."""
        if (outputs_path := self.ensure_variant(variant).get_path(_OUTPUTS_FILE)) is None:
            return None
        name = f"{variant.name}-{self._bundle.identity[:16]}"
        build = functools.partial(self._write_benchmark, outputs_path)
        entry = ensure_derived_entry(self._bundle, self._graph, name, build)
        path = entry.get_path(_BENCHMARK_FILE)
        return PrecisionBenchmark.model_validate_json(path.read_bytes()) if path else None

    def ensure_variant(self, variant: PrecisionVariant) -> CacheEntry:
        build = functools.partial(self._build_variant, variant)
        return ensure_derived_entry(self._bundle, self._graph, variant.name, build)

    def open_variant(
        self, variant: PrecisionVariant, directory: Path, head: LinearHead | None, threads: int
    ) -> Runtime:
        """Open `variant` from its files in `directory`. In torch, it has the bundle's own head."""
        from explain.runtime.openvino_runtime import OpenVinoRuntime, has_bfloat16

        if self._graph is None:
            return open_torch_runtime(self._bundle, "cpu", threads).to_half_precision()
        if variant.precision == "bf16":
            return OpenVinoRuntime(self._graph, self._card, head, threads, use_bfloat16=True)
        # A CNN's remaining float32 work is negligible, unlike attention and sensitive layers.
        has_float_work = self._card.heatmap.method == "rollout" or variant.sensitive_fraction > 0
        graph, in_bfloat16 = directory / OPENVINO_GRAPH_FILE, has_float_work and has_bfloat16()
        return OpenVinoRuntime(graph, self._card, head, threads, in_bfloat16)

    def _build_variant(self, variant: PrecisionVariant, directory: Path) -> None:
        """Write an int8 variant's graph, and the encoder's outputs in float32 and in `variant`."""
        from explain.runtime.openvino_runtime import has_bfloat16, write_graph

        if not (has_bfloat16() if variant.precision == "bf16" else self._graph):
            return
        log.info("Trying %s in %s. This happens once.", self._card.name, variant.name)
        try:
            if variant.precision == "int8":
                sensitive = self._quantizer.find_sensitive_layers(variant.sensitive_fraction)
                write_graph(self._quantizer.quantize(sensitive), directory / OPENVINO_GRAPH_FILE)
            runtime = self.open_variant(variant, directory, None, count_cpus())
            reduced = runtime.run_windows(self._windows)
        except RuntimeError as error:  # such as an operator that OpenVINO lacks
            cause = summarize_error(error)
            record_failure(directory, f"{self._card.name} cannot run in {variant.name}: {cause}")
            return
        outputs = Scores(*map(np.stack, zip(self._exact, reduced, strict=True)))
        with np.errstate(over="ignore"):  # an overflow fails the benchmark
            outputs = outputs._replace(class_maps=outputs.class_maps.astype(np.float16))
        np.savez(directory / _OUTPUTS_FILE, **outputs._asdict())

    def _write_benchmark(self, outputs_path: Path, directory: Path) -> None:
        """Apply the head to the encoder's outputs, and write the benchmark if it is accurate."""
        with np.load(outputs_path) as arrays:
            outputs = Scores(*(arrays[name].astype(np.float32) for name in Scores._fields))
        if not outputs.is_finite():
            return
        if self._graph and (head := split_weights(self._bundle).head):
            outputs = apply_head(head, outputs)
        exact, reduced = (outputs.select(index).add_grad_cam(self._card) for index in range(2))
        if benchmark := _evaluate_variant(self._card, exact, reduced):
            (directory / _BENCHMARK_FILE).write_text(benchmark.model_dump_json())

    @functools.cached_property
    def _quantizer(self) -> "Quantizer":
        from explain.precision.quantization import Quantizer

        assert self._graph is not None
        windows = make_synthetic_windows(self._card, _CALIBRATION_WINDOWS, seed=0)
        return Quantizer(self._graph, self._card, windows)

    @functools.cached_property
    def _windows(self) -> Pixels:
        return make_synthetic_windows(self._card, _BENCHMARK_WINDOWS, seed=1)

    @functools.cached_property
    def _exact(self) -> Scores:
        if self._graph is None:
            return open_torch_runtime(self._bundle, "cpu", count_cpus()).run_windows(self._windows)
        return OnnxRuntime(self._graph, self._card, None, count_cpus()).run_windows(self._windows)


def _evaluate_variant(card: ModelCard, exact: Scores, reduced: Scores) -> PrecisionBenchmark | None:
    """Return None if the agreement check fails. Heatmaps must pass it without rescoring."""
    errors = np.abs(
        to_malignant_log_odds(card, reduced.logits) - to_malignant_log_odds(card, exact.logits)
    )
    benchmark = PrecisionBenchmark(
        margin=max(MIN_MARGIN, SAFETY_FACTOR * errors.max()), mean_error=errors.mean()
    )
    selected = benchmark.select_for_rescoring(to_p_malignant(card, reduced.logits))
    rescored = reduced._replace(logits=np.where(selected[:, None], exact.logits, reduced.logits))
    return benchmark if measure_agreement(card, exact, rescored).passes else None
