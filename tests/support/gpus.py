"""Fake GPU devices. `make_environment` selects one for the GPU server."""

import functools
import os
import threading
import time
from pathlib import Path

import cv2
import numpy as np

from explain.runtime.tensors import Scores
from models.bundle.reference_embeddings import load_reference_embeddings
from models.devices import STAND_IN_VARIABLE

ROOT = Path(__file__).parents[2]
DIRECTORY_VARIABLE = "STAND_IN_FOLDER"
# Estimated ResNet18 cost on an H100, keyed by half_precision.
SECONDS_PER_PIXEL = {True: 1 / (30_000 * 256**2), False: 1 / (8_000 * 256**2)}


def make_environment(fake_device, directory=""):
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {
        STAND_IN_VARIABLE: f"{__name__}:{fake_device.__name__}",
        DIRECTORY_VARIABLE: str(directory),
        "PYTHONPATH": os.pathsep.join(paths),
    }


def create_cpu_device():
    """Return `TorchDevice` on the CPU. It logs batches; files in its directory inject faults."""
    import torch

    from explain.gpu.torch_device import TorchDevice
    from explain.runtime.torch_runtime import TorchRuntime

    directory, launch = Path(os.environ[DIRECTORY_VARIABLE]), TorchRuntime.launch
    is_broken = False

    def launch_with_faults(runtime, batch):
        nonlocal is_broken
        with (directory / "batches").open("a") as log:
            log.write(f"{os.getpid()} {' '.join(map(str, batch.shape[:3]))}\n")
        if (limit_file := directory / "largest-batch").exists() and len(batch) > int(
            limit_file.read_text()
        ):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if (
            is_broken
            or (directory / "break-once").exists()
            or (directory / "break-always").exists()
        ):
            is_broken = True
            (directory / "break-once").unlink(missing_ok=True)
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice.")
        return launch(runtime, batch)

    TorchRuntime.launch = launch_with_faults
    torch.set_num_threads(1)
    return TorchDevice("cpu")


def read_batch_log(directory):
    """Return (process ID, batch size, height, width) for each batch."""
    return [
        tuple(map(int, line.split())) for line in (directory / "batches").read_text().splitlines()
    ]


class FixedLatencyDevice:
    """A device that runs no network and sleeps for each batch, one batch at a time."""

    def __init__(self):
        self._device_lock, self._thread_state = threading.Lock(), threading.local()

    def allocate_batch(self, shape):
        if getattr(self._thread_state, "memory", np.empty(0)).size < np.prod(shape):
            self._thread_state.memory = np.zeros(np.prod(shape), np.uint8)
        return self._thread_state.memory[: np.prod(shape)].reshape(shape)

    def resample_crops(self, region, request):
        size = (request.side_px,) * 2
        crops = np.empty((len(request.crops), *size, 3), np.uint8)
        for crop, (left, top, right, bottom) in zip(crops, request.crops, strict=True):
            cv2.resize(region[top:bottom, left:right], size, crop, 0, 0, cv2.INTER_NEAREST)
        return crops

    def load_network(self, bundle, half_precision):
        reference_embeddings = load_reference_embeddings(bundle)
        width = 512 if reference_embeddings is None else reference_embeddings.shape[1]
        features = np.random.default_rng(0).random((8192, width), np.float32)
        return functools.partial(
            self._run, bundle.card, features, SECONDS_PER_PIXEL[half_precision]
        )

    def _run(self, card, features, seconds_per_pixel, batch):
        with self._device_lock:
            time.sleep(seconds_per_pixel * batch.size / 3)
        # Logits depend on the pixels, so that some tiles near the threshold are rescored.
        cells = card.heatmap.cells * card.window_px // card.tile_px
        step_px = card.cell_px if card.dense else card.input_px // cells
        maps = (150 - batch[:, ::step_px, ::step_px, 1].astype(np.float32)) / 10
        logits = (maps if card.dense else maps[:, 0, 0])[..., None].repeat(card.logit_count, -1)
        # Embeddings depend on the batch index, as rounding does on a real device.
        embeddings = np.resize(
            features[: logits[..., 0].size], (*logits.shape[:-1], len(features.T))
        )
        class_maps = maps[..., None].repeat(card.logit_count, -1)
        return Scores(
            logits, logits[..., :0] if card.dense else np.abs(maps), embeddings, class_maps
        )
