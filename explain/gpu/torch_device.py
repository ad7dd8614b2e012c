"""A GPU driven by torch. The tests run this on the CPU, which skips only the CUDA calls."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from explain.gpu.batching import Shape
from explain.gpu.protocol import ResampleRequest
from explain.gpu.resampling import resample_crops
from explain.runtime.tensors import Scores
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.networks.weights import load_classifier


class TorchDevice:
    def __init__(self, device: str = "cuda") -> None:
        self._device, self._is_cuda = device, device == "cuda"
        self._thread_state = threading.local()
        self._runtimes = weakref.WeakValueDictionary[str, TorchRuntime]()
        # Resampling shares one stream, so that its cached weights and temporaries exist once.
        self._resampling_stream = torch.cuda.Stream() if self._is_cuda else None
        self._resampling_lock = threading.Lock()
        # These apply to the whole process, which does nothing else. cuDNN would otherwise use
        # TF32, which is not float32, and might vary its algorithm from run to run.
        cudnn = torch.backends.cudnn
        cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic = False, False, True

    def load_network(self, bundle: Bundle, half_precision: bool) -> Callable[[Pixels], Scores]:
        """Load a model. Both precisions share one copy of the weights."""
        if (runtime := self._runtimes.get(bundle.identity)) is None:
            with _translate_memory_errors():
                runtime = TorchRuntime(load_classifier(bundle), bundle.card, self._device)
            if self._is_cuda:  # other streams do not wait for the one that copied the weights
                torch.cuda.synchronize()
            self._runtimes[bundle.identity] = runtime
        return functools.partial(self._run_batch, runtime, half_precision)

    def allocate_batch(self, shape: Shape) -> Pixels:
        """Allocate pinned memory, which torch reuses and a GPU copies without the CPU."""
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._is_cuda).numpy()

    def resample_crops(self, region: Pixels, request: ResampleRequest) -> Pixels:
        pinned = torch.empty(region.shape, dtype=torch.uint8, pin_memory=self._is_cuda)
        pinned.numpy()[:] = region
        self._select_thread_stream()
        with _translate_memory_errors():
            pixels = pinned.to(self._device, non_blocking=True)
            with self._resampling_lock, self._use_resampling_stream():
                squares = resample_crops(pixels, request)
            return self._download_tensors([squares])[0]

    def _run_batch(self, runtime: TorchRuntime, half_precision: bool, batch: Pixels) -> Scores:
        self._select_thread_stream()
        with _translate_memory_errors():
            outputs = (runtime.to_half_precision() if half_precision else runtime).launch(batch)
            return Scores(*self._download_tensors(outputs))

    def _select_thread_stream(self) -> None:
        """Give each thread a stream, so that its copies overlap the other threads' kernels."""
        if self._is_cuda and not hasattr(self._thread_state, "stream"):
            self._thread_state.stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._thread_state.stream)

    @contextlib.contextmanager
    def _use_resampling_stream(self) -> Iterator[None]:
        """Order the block's kernels after this thread's earlier work and before its later work."""
        if self._resampling_stream is None:
            yield
            return
        self._resampling_stream.wait_stream(self._thread_state.stream)
        with torch.cuda.stream(self._resampling_stream):
            yield
        self._thread_state.stream.wait_stream(self._resampling_stream)

    def _download_tensors(self, tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
        copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
        if self._is_cuda:  # a blocking event sleeps, where a synchronous copy would spin on a core
            self._thread_state.stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return [copy.numpy() for copy in copies]


@contextlib.contextmanager
def _translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError from None
