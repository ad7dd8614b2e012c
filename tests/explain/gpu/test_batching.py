"""The batcher, the channel and the checks on a GPU, none of which needs one."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explain.gpu import batching
from explain.gpu.batching import Batcher, Network
from explain.gpu.channel import Channel, is_same_user
from explain.runtime.tensors import Scores
from models import devices
from models.errors import ModelError


@pytest.fixture(scope="module")
def batcher():
    return Batcher(lambda shape: np.full(shape, 7, np.uint8))


def create_images(count, side_px=4, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, side_px, side_px, 3), np.uint8)


def echo_batch(batch):
    return Scores(
        batch[:, 0, 0].copy(), batch[..., 1].copy(), batch[:, -1, -1].copy(), batch[..., :1].copy()
    )


def assert_echoed(scores, inputs):
    assert all(map(np.array_equal, scores, echo_batch(inputs)))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 50), st.sampled_from([4, 5, 30])), min_size=1, max_size=12),
    st.sampled_from([1, 3, 99]),
)
def test_batcher_returns_scores_per_image_from_fixed_shapes(batcher, jobs, largest):
    shapes = set()

    def run(batch):
        if len(batch) > largest:
            raise MemoryError
        shapes.add(batch.shape[:2])
        return echo_batch(batch)

    network = Network("echo_batch", run, batch_pixels=16 * 4**2)
    inputs = [create_images(*job, seed) for seed, job in enumerate(jobs)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda images: batcher.submit(network, images).result(60), inputs)
    for scores, images in zip(results, inputs, strict=True):
        assert_echoed(scores, images)
    if largest == 99:
        assert shapes <= {(16, 4), (8, 5), (1, 30)}


def test_batcher_packs_queued_jobs_and_runs_batches_concurrently(batcher):
    started, released, filled = threading.Semaphore(0), threading.Event(), []

    def run(batch):
        filled.append(int((batch != 7).any(axis=(1, 2, 3)).sum()))
        started.release()
        assert released.wait(60)
        return echo_batch(batch)

    network, futures = Network("echo_batch", run, batch_pixels=8 * 4**2), []
    for _ in range(batching._STREAM_COUNT):
        futures.append(batcher.submit(network, create_images(1)))
        assert started.acquire(timeout=60)
    futures += [batcher.submit(network, create_images(5, seed=seed)) for seed in range(30)]
    released.set()
    assert sum(len(future.result(60).logits) for future in futures) == sum(filled) == 153
    assert np.mean(filled[3:]) > 6


def test_batcher_row_is_independent_of_other_jobs(batcher):
    network = Network("rows", lambda batch: Scores(*[np.arange(len(batch))] * 4), 16 * 4**2)
    jobs = [create_images(count, seed=count) for count in range(1, 40)]
    alone = [batcher.submit(network, images).result(60).logits for images in jobs]
    together = [batcher.submit(network, images) for images in jobs]
    assert all(map(np.array_equal, alone, (future.result(60).logits for future in together)))


def test_batcher_halves_batch_size_until_it_fits(batcher, caplog):
    def run(batch):
        if len(batch) > limit:
            raise MemoryError
        return echo_batch(batch)

    network, limit = Network("echo_batch", run, batch_pixels=64 * 4**2), 20
    assert_echoed(batcher.submit(network, create_images(300)).result(60), create_images(300))
    assert network.get_batch_size((4, 4)) == 16 and "in batches of 16" in caplog.text
    limit = 0
    with pytest.raises(MemoryError):
        batcher.submit(network, create_images(3)).result(60)


def test_channel_transfers_arrays_and_detects_close():
    sender, receiver = map(Channel, socket.socketpair())
    large = create_images(5, 400)
    arrays = [
        list(large[:, 3:, ::2]),
        np.ones((2, 0, 0), np.float32),
        np.arange(6.0).reshape(2, 3).T,
    ]
    sender.send("note", arrays)
    message, received = receiver.receive()
    assert message == "note" and all(map(np.array_equal, received, arrays))
    sender.send("larger", [oversized := np.arange(10_000_000)[None]])
    assert np.array_equal(receiver.receive()[1][0], oversized)
    del sender
    with pytest.raises(ConnectionError):
        receiver.receive()


def test_is_same_user_rejects_other_user(monkeypatch):
    sender, receiver = socket.socketpair()
    with sender, receiver:
        assert is_same_user(sender)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not is_same_user(sender)


CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
V100, L40, H100, NEXT = ("V100", 7, 0), ("L40", 8, 9), ("H100", 9, 0), ("X1", 14, 0)


@pytest.fixture
def machine(monkeypatch):
    def configure_machine(*gpus, cuda="13.0", starts=True, built=CUDA_13):
        cards = [SimpleNamespace(name=n, major=major, minor=minor) for n, major, minor in gpus]
        monkeypatch.setattr(devices, "_count_driver_gpus", lambda: len(gpus))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        devices._check_gpus.cache_clear()

    yield configure_machine
    devices._check_gpus.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "setting", "expected_message"),
    [
        (V100, {}, r"no kernels for the V100 \(compute capability 7.0\).*pip install.*/cu126"),
        (("B200", 10, 0), {"built": ["sm_70", "sm_90"]}, "no kernels for the B200.*/cu132"),
        (H100, {"cuda": None}, "has a GPU, but torch .* is built without CUDA.*/cu132"),
        (H100, {"starts": False}, "driver may be too old; update the driver"),
    ],
)
def test_resolve_device_reports_unusable_gpu_with_remedy(
    machine, caplog, gpu, setting, expected_message
):
    machine(gpu, **setting)
    with pytest.raises(ModelError, match=expected_message) as refusal:
        devices.resolve_device("cuda")
    assert devices.resolve_device("auto") == devices.resolve_device("auto") == "cpu"
    [warning] = caplog.messages
    assert str(refusal.value).removesuffix("; or use --device cpu") in warning


def test_resolve_device_skips_gpus_without_kernels(machine, caplog):
    machine(V100, L40, H100)
    assert devices.list_usable_gpus() == [1, 2] and devices.resolve_device("auto") == "cuda:1"
    with pytest.raises(ModelError, match="there is no cuda:3"):
        devices.resolve_device("cuda:3")
    machine(NEXT, built=[*CUDA_13, "compute_120"])
    assert devices.resolve_device("auto") == "cuda"
    machine()
    assert devices.resolve_device("auto") == "cpu" and not caplog.messages
