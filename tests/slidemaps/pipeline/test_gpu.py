"""Readers and the GPU server: on CUDA if available, and on the CPU through the same code."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest

from explain.gpu import client
from explain.gpu.runtime import GpuRuntime
from explain.precision.error_bounds import measure_agreement
from explain.runtime.tensors import Canvas
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.loader import find_bundles
from models.bundle.preprocessing import cut_tiles
from models.devices import count_gpus
from models.errors import ModelError
from models.networks.weights import load_classifier
from slidemaps.synthetic_slide import draw_slide
from tests.support import bundles, fault_injection, gpus, slides
from tests.support.outputs import build_model_options, hash_outputs

PIXELS = draw_slide(1152, 960).pixels
CANVAS = Canvas(PIXELS, 96, 3.0 + np.argwhere(np.tri(4, 6, 2)))
needs_cuda = pytest.mark.skipif(not count_gpus(), reason="needs CUDA")


def create_eager_runtime(bundle):
    return TorchRuntime(load_classifier(bundle), bundle.card)


def assert_close(actual, expected, tolerance):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert (
            np.abs(actual_values - expected_values).max()
            <= tolerance * np.abs(expected_values).max()
        )


def find_gpu_servers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "explain.gpu.server" in child.cmdline()]


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    """A dense CNN and a windowed ViT with random weights."""
    directory, dense = tmp_path_factory.mktemp("small"), bundles.make_dense_card()
    cards = [dense, bundles.make_card("test_vit")]
    return [
        bundles.save_test_bundle(directory / c.name, bundles.make_random_classifier(c), c)
        for c in cards
    ]


@pytest.fixture(scope="class")
def device_directory(tmp_path_factory):
    """The fake device's directory. The class shares one GPU server, which is slow to start."""
    directory = tmp_path_factory.mktemp("stand-in")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in gpus.make_environment(gpus.create_cpu_device, directory).items():
            patch.setenv(name, value)
        held_client = client.get_client("cuda")
        yield directory
        del held_client


class TestCpuDevice:
    def test_concurrent_batches_match_eager_torch(self, device_directory, small_models):
        masks = [np.arange(len(CANVAS)) % step == 0 for step in (1, 2, 3, 7, 99)]
        for bundle in small_models:
            runtime, eager = GpuRuntime(bundle, "cuda"), create_eager_runtime(bundle)
            sequential = [runtime.score_tiles(CANVAS, mask) for mask in masks]
            with ThreadPoolExecutor(5) as pool:
                concurrent = pool.map(runtime.score_tiles, [CANVAS] * 5, masks)
            for mask, first, second in zip(masks, sequential, concurrent, strict=True):
                assert_close(first, eager.score_tiles(CANVAS, mask), 1e-4)
                assert_close(second, first, 0)
        batches = set(gpus.read_batch_log(device_directory))
        assert len({process for process, *_ in batches}) == 1
        assert {size for _, size, height, _ in batches if height == 96} == {64}
        assert all(height % 256 == width % 256 == 0 for *_, height, width in batches if height > 96)

    def test_out_of_memory_halves_batch(self, device_directory, small_models):
        bundle, limit_file = small_models[1], device_directory / "largest-batch"
        runtime = GpuRuntime(bundle, "cuda")
        limit_file.write_text("20")
        assert_close(
            runtime.score_tiles(CANVAS), create_eager_runtime(bundle).score_tiles(CANVAS), 1e-4
        )
        assert gpus.read_batch_log(device_directory)[-1][1] == 16
        limit_file.write_text("0")
        with pytest.raises(ModelError, match="too little free memory for test-vit"):
            runtime.score_tiles(CANVAS)
        limit_file.unlink()

    @pytest.mark.slow
    def test_broken_context_restarts_server(self, device_directory, small_models, monkeypatch):
        runtime = GpuRuntime(small_models[0], "cuda")
        before = runtime.score_tiles(CANVAS)
        [first] = find_gpu_servers()
        (device_directory / "break-once").touch()
        assert_close(runtime.score_tiles(CANVAS), before, 0)
        assert first not in find_gpu_servers()

        (device_directory / "break-always").touch()
        monkeypatch.setattr(client, "_RETRY_DELAYS_S", (0,))
        with pytest.raises(ModelError, match=r"illegal memory access was encountered\. Check"):
            runtime.score_tiles(CANVAS)


def start_run(cohort, output_directory, *options, fake_device=None):
    arguments = ["run", cohort, "-o", output_directory, *map(str, options)]
    variables = gpus.make_environment(fake_device, output_directory.parent) if fake_device else {}
    return subprocess.Popen(
        [sys.executable, "-m", "slidemaps", *arguments], env=os.environ | variables,
        stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True,
    )  # fmt: skip


def run_to_completion(*arguments, **options):
    status, stderr = fault_injection.wait_for_exit(start_run(*arguments, **options))
    assert status == 0, stderr


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A slide of nine blocks with a little tissue in each, and a small one."""
    directory, pixels = tmp_path_factory.mktemp("cohort"), slides.make_background(4000, 4000)
    for left, top in np.ndindex(3, 3):
        corner = (100 + 1700 * left, 100 + 1700 * top)
        color = slides.PURPLE if left == top else slides.PINK
        slides.paint_box(pixels, (*corner, *np.add(corner, 300)), color)
    slides.write_jpeg_tiff(directory / "a.tif", pixels, mpp=2.4)
    slides.write_jpeg_tiff(directory / "b.tif", slides.make_section())
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "fake_device",
    [gpus.FixedLatencyDevice, pytest.param(None, marks=needs_cuda)],
    ids=["stand-in", "cuda"],
)
def test_results_are_independent_of_readers_and_kills(cohort, tmp_path, fake_device):
    reference_output, interrupted_output = tmp_path / "calm", tmp_path / "struck"
    run_to_completion(
        cohort, reference_output, "--device", "cuda", "--workers", 1, fake_device=fake_device
    )

    run = start_run(
        cohort, interrupted_output, "--device", "cuda", "--workers", 2, fake_device=fake_device
    )
    fault_injection.wait_for_blocks(run, interrupted_output, 1)
    [server] = find_gpu_servers(run.pid)
    os.killpg(run.pid, signal.SIGKILL)
    fault_injection.wait_for_exit(
        run
    )  # waits for every process with its stderr, including the GPU server
    assert not psutil.wait_procs([server], 5)[1] or server.status() == psutil.STATUS_ZOMBIE

    run = start_run(
        cohort, interrupted_output, "--device", "cuda", "--workers", 2, fake_device=fake_device
    )
    while not (servers := find_gpu_servers(run.pid)):
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(0.05)
    servers[0].kill()
    assert fault_injection.wait_for_exit(run)[0] == 0
    assert hash_outputs(interrupted_output) == hash_outputs(reference_output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fake_device",
    [gpus.create_cpu_device, pytest.param(None, marks=needs_cuda)],
    ids=["cpu", "cuda"],
)
def test_half_precision_labels_match_cpu(cohort, tmp_path, fake_device, request):
    slide = cohort / "b.tif"
    models = build_model_options(request.getfixturevalue("model_pair")) if fake_device else []
    run_to_completion(slide, tmp_path / "gpu", "--device", "cuda", *models, fake_device=fake_device)
    fp32_arguments = (slide, tmp_path / "cpu", "--precision", "fp32", *models)
    if fake_device:
        run_to_completion(*fp32_arguments, "--device", "cpu")
    else:  # through torch, since a GPU machine may lack the runtimes for a CPU
        run_to_completion(*fp32_arguments, "--device", "cuda", fake_device=gpus.create_cpu_device)
    gpu_tiles, cpu_tiles = (
        pd.read_csv(tmp_path / name / "b.tif/tiles.csv") for name in ("gpu", "cpu")
    )
    assert len(gpu_tiles) == 48 and gpu_tiles.label.equals(cpu_tiles.label)
    assert (gpu_tiles.p_malignant - cpu_tiles.p_malignant).abs().mean() <= 0.01


@needs_cuda
@pytest.mark.parametrize("bundle", find_bundles(None), ids=lambda bundle: bundle.card.name)
class TestOnCuda:
    @pytest.fixture(scope="class", autouse=True)
    def shared_server(self):
        yield client.get_client("cuda")

    def test_float32_matches_cpu(self, bundle):
        on_cuda = GpuRuntime(bundle, "cuda").score_tiles(CANVAS)
        assert_close(on_cuda, create_eager_runtime(bundle).score_tiles(CANVAS), 1e-3)

    def test_half_precision_passes_agreement_check(self, bundle):
        exact, half = (GpuRuntime(bundle, "cuda", h).score_tiles(CANVAS) for h in (False, True))
        assert measure_agreement(bundle.card, exact, half).passes
        assert not np.array_equal(exact.logits, half.logits)

    @pytest.mark.parametrize("half_precision", [False, True])
    def test_score_is_independent_of_batch_index_and_thread(self, bundle, half_precision):
        runtime, windows = GpuRuntime(bundle, "cuda", half_precision), cut_tiles(PIXELS, 256)
        expected, rng = runtime(windows), np.random.default_rng(0)
        orders = [rng.integers(len(windows), size=rng.integers(1, 300)) for _ in range(16)]
        with ThreadPoolExecutor(8) as pool:
            for order, actual in zip(
                orders, pool.map(runtime, (windows[o] for o in orders)), strict=True
            ):
                assert_close(actual, expected.select(order), 0)
