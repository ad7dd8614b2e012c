"""The server process of one GPU. The first reader starts it, and it exits with the last."""

import contextlib
import functools
import os
import pickle
import pkgutil
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from explain.gpu.batching import Batcher, Network, Shape
from explain.gpu.channel import Channel, is_same_user
from explain.gpu.protocol import Failure, ResampleRequest, ScoreRequest
from explain.runtime.tensors import Scores
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.devices import STAND_IN_VARIABLE
from models.errors import ModelError

_BATCH_PIXELS = 128 * 256**2
# Float32 mostly rescores a few tiles, and a dense network's images have many sizes. In large
# batches, either would be nearly all padding.
_SMALL_BATCH_PIXELS = 16 * 256**2
_RESAMPLING_THREADS = 4
_TIMEOUT_S = 600

NetworkKey = tuple[str, bool]  # a bundle's identity, and whether it runs in half precision


class Device(Protocol):
    """What a server needs of a GPU. Methods raise `MemoryError` if it has too little memory."""

    def load_network(self, bundle: Bundle, half_precision: bool) -> Callable[[Pixels], Scores]: ...

    def allocate_batch(self, shape: Shape) -> Pixels: ...

    def resample_crops(self, region: Pixels, request: ResampleRequest) -> Pixels: ...


class Server:
    def __init__(self, create_device: Callable[[], Device]) -> None:
        self._create_device = functools.cache(create_device)
        self._batcher = Batcher(lambda shape: self._get_device().allocate_batch(shape))
        self._resampling_pool = ThreadPoolExecutor(_RESAMPLING_THREADS)
        # A model stays on the GPU while a reader that has used it is connected.
        self._networks = weakref.WeakValueDictionary[NetworkKey, Network]()
        self._device_lock, self._network_lock = threading.Lock(), threading.Lock()
        self._channels: set[Channel] = set()

    def serve(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            if is_same_user(connection):
                self._channels.add(channel := Channel(connection))
                threading.Thread(target=self._serve_reader, args=[channel], daemon=True).start()
            else:
                connection.close()

    def _get_device(self) -> Device:
        """Create the device on first use, so that a failure is reported to a reader."""
        with self._device_lock:
            return self._create_device()

    def _serve_reader(self, channel: Channel) -> None:
        used_networks: dict[NetworkKey, Network] = {}
        try:
            while True:
                self._handle_request(channel, used_networks)
        except ConnectionError:
            self._channels.remove(channel)
            if not self._channels:
                os._exit(0)
        except Exception as error:
            # After a CUDA error every later call fails too, until the process is replaced.
            first_line = str(error).strip().partition("\n")[0] or type(error).__name__
            with contextlib.suppress(ConnectionError):
                channel.send(Failure(first_line, is_fatal=True))
            os._exit(1)

    def _handle_request(self, channel: Channel, used_networks: dict[NetworkKey, Network]) -> None:
        request, [pixels] = channel.receive()
        outputs: Sequence[np.ndarray]
        try:
            if isinstance(request, ResampleRequest):
                resample = self._get_device().resample_crops
                outputs = [
                    self._resampling_pool.submit(resample, pixels, request).result(_TIMEOUT_S)
                ]
            else:
                key = (request.identity, request.half_precision)
                if key not in used_networks:
                    used_networks[key] = self._load_network(key, request.pickled_bundle)
                outputs = self._batcher.submit(used_networks[key], pixels).result(_TIMEOUT_S)
        except TimeoutError:
            raise RuntimeError(f"it did not respond within {_TIMEOUT_S} s") from None
        except MemoryError:
            is_scoring = isinstance(request, ScoreRequest)
            task = pickle.loads(request.pickled_bundle).card.name if is_scoring else "resampling"
            cause = f"the GPU has too little free memory for {task}; free some, or use --device cpu"
            channel.send(Failure(cause, is_fatal=False))
        except ModelError as error:
            channel.send(Failure(str(error), is_fatal=False))
        else:
            channel.send(None, outputs)

    def _load_network(self, key: NetworkKey, pickled_bundle: bytes) -> Network:
        with self._network_lock:
            if (network := self._networks.get(key)) is None:
                bundle, (_, half_precision) = pickle.loads(pickled_bundle), key
                uses_large_batches = half_precision and not bundle.card.dense
                network = self._networks[key] = Network(
                    bundle.card.name,
                    self._get_device().load_network(bundle, half_precision),
                    _BATCH_PIXELS if uses_large_batches else _SMALL_BATCH_PIXELS,
                )
            return network


def _create_device() -> Device:
    name = os.environ.get(STAND_IN_VARIABLE) or "explain.gpu.torch_device:TorchDevice"
    return pkgutil.resolve_name(name)()


if __name__ == "__main__":
    Server(_create_device).serve(socket.socket(fileno=int(sys.argv[1])))
