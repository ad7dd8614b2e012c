"""Tiles per second from file to store, on a GPU or on a simulated one of fixed latency.

It needs no data and no network; given the public data, its slide shows real tissue.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.harness import get_directories, print_table
from benchmarks.mosaics import write_mosaic
from models.devices import count_cpus, count_gpus
from slidemaps.results.tile_store import open_unverified_tile_store
from slidemaps.synthetic_slide import draw_slide
from tests.support import bundles, gpus, slides
from tiling.grid import TileStatus, count_tiles_by_block
from wsi.geometry import PointPx, SizePx
from wsi.slide import Slide

_MPP = 1.0112  # as in a 40× scan's second level: near the models' 1 µm, but resampled
_FRAGMENT_PX, _PITCH_PX = 7168, 8192
_FRAGMENTS_PER_READER = 10  # about five seconds of reading
_MEASURED_S = 12
_POLL_S = 0.2
_ROLES = ("readers", "GPU server", "scheduler")


class Sample(NamedTuple):
    time_s: float
    blocks: list[str]
    cpu_s: Counter[str]  # by role


def write_large_slide(readers: int) -> Path:
    data, work = get_directories()
    fragment_count = _FRAGMENTS_PER_READER * min(max(2, readers), 16)
    real_slide = data / "slides/breast-40x-crop.svs"
    path = work / f"feeding-{fragment_count}-{'real' if real_slide.exists() else 'synthetic'}.svs"
    if path.exists():
        return path
    if real_slide.exists():
        with Slide(real_slide) as slide:
            tissue = slide.reader.read(1, PointPx(1536, 256), SizePx(1024, 1024))
    else:
        tissue = draw_slide(2048, 2048).pixels[512:1536, 512:1536]
    fragment = np.pad(tissue, [(0, _FRAGMENT_PX - 1024)] * 2 + [(0, 0)], mode="symmetric")
    side_px = _PITCH_PX * (1 + int(np.ceil(np.sqrt(fragment_count))))
    source = slides.write_jpeg_tiff(work / "piece.tif", fragment, _MPP)
    return write_mosaic(path, source, SizePx(side_px, side_px), fragment_count)


def write_untrained_model(architecture: str, input_px: int) -> list[object]:
    """Return the `--model` option. The bias moves the scores away from the threshold."""
    directory = get_directories()[1] / f"untrained-{architecture}"
    if not (directory / "card.json").exists():
        card = bundles.make_card(architecture, input_px, spacing_um_px=256 / input_px)
        classifier = bundles.Classifier(card).eval().requires_grad_(False)
        classifier.network.get_classifier().bias[:] = -4
        bundles.save_test_bundle(directory, classifier, card)
    return ["--model", directory]


def _get_cpu_seconds(run: psutil.Process) -> Counter[str]:
    seconds = Counter({"scheduler": sum(run.cpu_times()[:2])})
    for child in run.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            role = "GPU server" if "explain.gpu.server" in child.cmdline() else "readers"
            seconds[role] += sum(child.cpu_times()[:2])
    return seconds


def _sample_progress(run: psutil.Popen, output: Path) -> tuple[list[Sample], dict[str, int]]:
    """Return samples between 10% and 90% of the blocks, and each block's tile count."""
    samples: list[Sample] = []
    while not (records := list(output.glob(".slidemaps/work/*/result/tiles.zarr/record.json"))):
        if run.poll() is not None:
            raise SystemExit("the run ended before it had scored anything")
        time.sleep(_POLL_S)
    store = open_unverified_tile_store(records[0].parent)
    planned = count_tiles_by_block(store.get_array("planned")[:] == TileStatus.OK, store.block_side)
    tiles = {f"{block.row}.{block.column}": count for block, count in planned.items()}
    while not samples or samples[-1].time_s < samples[0].time_s + _MEASURED_S:
        if run.poll() is not None:
            raise SystemExit("the run ended while it was being measured")
        done = [path.name for path in (store.directory / "status").iterdir() if path.name in tiles]
        if len(done) > 0.9 * len(tiles):
            break
        if len(done) >= 0.1 * len(tiles):
            samples.append(Sample(time.monotonic(), done, _get_cpu_seconds(run)))
        time.sleep(_POLL_S)
    return samples, tiles


def measure_throughput(
    options: list[object], readers: int | None, is_simulated: bool
) -> list[object]:
    """Return a table row. The real command runs, and is stopped once it has been measured."""
    output = get_directories()[1] / "out-feeding"
    shutil.rmtree(output, ignore_errors=True)
    arguments = [
        "run",
        write_large_slide(readers or count_cpus()),
        "-o",
        output,
        "--device",
        "cuda",
    ]
    arguments += options
    arguments += ["--workers", readers] if readers else []
    with psutil.Popen(
        [sys.executable, "-m", "slidemaps", *map(str, arguments)],
        env=os.environ | (gpus.make_environment(gpus.FixedLatencyDevice) if is_simulated else {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            (first, *_, last), tiles = _sample_progress(run, output)
        finally:
            if run.poll() is None:
                run.terminate()
            for line in run.communicate()[1].splitlines():
                if "Stopped." not in line:
                    print(line, file=sys.stderr)
    count = sum(tiles[name] for name in {*last.blocks} - {*first.blocks})
    cpu_s = last.cpu_s - first.cpu_s
    return [
        readers or "default",
        f"{count / (last.time_s - first.time_s):,.0f}",
        f"{count / cpu_s['readers']:,.0f}",
        *(f"{1e6 * cpu_s[role] / count:.0f}" for role in _ROLES),
    ]


def main() -> None:
    resnet, pair = write_untrained_model("resnet18", 256), []
    counts = sorted({min(count, count_cpus()) for count in (1, 2, 16)})
    cases = [("simulated", "ResNet18, 256 px", resnet, count) for count in counts]
    cases.append(("simulated", "the same, with no resampling", [*resnet, "--mpp", 1], counts[-1]))
    cases.append(("simulated", "the bundled pair, 96 px", pair, None))
    if count_gpus():
        vit = write_untrained_model("vit_base_patch16_224", 224)
        cases = [
            ("GPU", "ResNet18, 256 px", resnet, None),
            ("GPU", "the same in float32", [*resnet, "--precision", "fp32"], None),
            ("GPU", "the bundled pair, 96 px", pair, None),
            ("GPU", "ViT-B/16", vit, None),
        ]
    print_table(
        ["device", "model", "readers", "tiles/s", "tiles per reader's CPU s"]
        + [f"{role}, CPU µs a tile" for role in _ROLES],
        (
            [device, model, *measure_throughput(options, readers, is_simulated=device != "GPU")]
            for device, model, options, readers in cases
        ),
    )


if __name__ == "__main__":
    main()
