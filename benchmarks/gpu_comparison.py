"""Whole processes on a GPU: slidemaps and WSInfer, with one ResNet18 and a cohort of 40x slides.

Usage: python -m benchmarks.gpu_comparison DATA WORK [SLIDE_COUNT]. It writes 0.4 GB for each slide.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import torch

from benchmarks import wsinfer_models
from benchmarks.harness import get_directories, print_table, time_process
from benchmarks.mosaics import write_mosaic
from benchmarks.wsinfer_models import BASELINES_DIRECTORY, ensure_wsinfer_python
from models.bundle.loader import find_bundles
from models.devices import count_cpus
from models.networks.weights import load_classifier
from tests.support import bundles
from wsi.geometry import SizePx

_CORES_PER_SLIDE = 30
_DEFAULT_SLIDE_COUNT = 16


def write_cohort(slide_count: int) -> Path:
    """Write full-size mosaics of a real breast core. Their heights differ, so no two are equal."""
    data, work = get_directories()
    directory = work / f"cohort-{slide_count}"
    directory.mkdir(exist_ok=True)
    with ProcessPoolExecutor(count_cpus()) as pool:
        futures = [
            pool.submit(
                write_mosaic,
                directory / f"{index:02}.svs",
                data / "slides/breast-40x-crop.svs",
                SizePx(117_528, 55_248 + 32 * index),
                _CORES_PER_SLIDE,
            )
            for index in range(slide_count)
        ]
    for future in futures:
        future.result()
    return directory


def write_model() -> Path:
    """Write a ResNet18 in WSInfer's layout, with the bundled CNN's weights where they fit."""
    directory = get_directories()[1] / "race-resnet18"
    if not (directory / "config.json").exists():
        card = bundles.make_card("resnet18", 256, logit_count=2)
        network = bundles.Classifier(card).network.eval()
        [bundled] = find_bundles("breast-resnet18")
        weights = load_classifier(bundled).network.state_dict()
        for name, target in network.state_dict().items():
            if name.startswith("fc."):
                target.copy_(torch.cat([-weights[name], weights[name]]) / 2)
            elif target.shape == weights[name].shape:
                target.copy_(weights[name])
            else:  # the bundled network's last stage has kernels of 1 × 1
                target.copy_(torch.nn.functional.pad(weights[name], (1, 1, 1, 1)))
        wsinfer_models.write_wsinfer_model(directory, network, 256, 256)
    return directory


def main() -> None:
    cohort = write_cohort(int(sys.argv[3]) if sys.argv[3:] else _DEFAULT_SLIDE_COUNT)
    model, output = write_model(), get_directories()[1] / "out-gpu-race"
    bundle, slidemaps = model.with_name("race-bundle"), [sys.executable, "-m", "slidemaps"]
    time_process([*slidemaps, "models", "import", model, "-o", bundle], bundle)
    wsinfer = [
        ensure_wsinfer_python(),
        BASELINES_DIRECTORY / "wsinfer_offline.py",
        "run",
        "-i",
        cohort,
        "-o",
        output,
    ]
    wsinfer += ["-c", model / "config.json", "-p", wsinfer_models.trace_model(model)]
    runs = {
        "slidemaps": (
            [*slidemaps, "run", cohort, "-o", output, "--model", bundle],
            "*.svs/tiles.csv",
        ),
        "WSInfer, labels only": (wsinfer, "model-outputs-csv/*.csv"),
    }

    def measure_run(title: str) -> list[str]:
        arguments, table_pattern = runs[title]
        seconds = time_process(arguments, output).seconds
        tiles = pd.concat(map(pd.read_csv, output.glob(table_pattern)))
        tile_count = (tiles["status"] == "ok").sum() if "status" in tiles else len(tiles)
        return [title, f"{tile_count:,}", f"{seconds:.1f}", f"{tile_count / seconds:,.0f}"]

    print_table(["tool", "tiles", "seconds", "tiles/s"], map(measure_run, runs))


if __name__ == "__main__":
    main()
