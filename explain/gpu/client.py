"""A reader's client of a GPU server, which it starts or replaces when necessary."""

import contextlib
import errno
import hashlib
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from explain.gpu.channel import Channel, is_same_user
from explain.gpu.protocol import ResampleRequest, ScoreRequest
from models.bundle.preprocessing import Pixels
from models.errors import ModelError

# Before each attempt. A server that is exiting still holds its address for a moment.
_RETRY_DELAYS_S = (0, 0.2, 1, 3)

_clients = weakref.WeakValueDictionary[str, "GpuClient"]()


def get_client(device: str) -> "GpuClient":
    """Return the client of `cuda` or `cuda:N`. It disconnects with its last reference."""
    index, visible = int(device.partition(":")[2] or 0), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = visible.split(",")[index].strip() if visible else str(index)
    return _clients.setdefault(gpu, GpuClient(gpu))


class GpuClient:
    """A pool of connections to one GPU's server, for any number of threads."""

    def __init__(self, gpu: str) -> None:
        self._gpu = gpu
        self._idle_channels: list[Channel] = []
        self._lock = threading.Lock()
        # The workers of one run or batch job have one parent, so they derive the same address.
        namespace = Path("/proc/self/ns/pid").readlink()
        run = (os.geteuid(), namespace, os.getppid(), sys.executable, gpu)
        # An abstract address is not a file, so a killed server leaves nothing behind.
        self._address = f"\0slidemaps-{hashlib.sha256(repr(run).encode()).hexdigest()[:32]}"

    def score_images(self, request: ScoreRequest, images: list[Pixels]) -> list[np.ndarray]:
        """Return the explainer's outputs for one or more images of one shape."""
        with self._send_request(request, images) as outputs:
            return [output.copy() for output in outputs]

    def resample_crops(
        self,
        region: Pixels,
        crops: NDArray[np.int64],
        boxes: NDArray[np.float64],
        resampling: str,
        squares: list[Pixels],
    ) -> None:
        """Fill `squares` on the GPU, with the result of `wsi.slide.resample_crops`."""
        request = ResampleRequest(crops, boxes, len(squares[0]), resampling)
        with self._send_request(request, region) as [resampled]:
            for square, pixels in zip(squares, resampled, strict=True):
                square[:] = pixels

    @contextlib.contextmanager
    def _send_request(
        self, request: ScoreRequest | ResampleRequest, pixels: Pixels | list[Pixels]
    ) -> Iterator[list[np.ndarray]]:
        """Yield the reply's arrays, which are valid only within the `with` block."""
        cause = "its server was killed, perhaps for lack of memory"
        for delay_s in _RETRY_DELAYS_S:
            if delay_s:
                with self._lock:
                    self._idle_channels.clear()
                time.sleep(delay_s)
            try:
                channel = self._acquire_channel()
                channel.send(request, [pixels])
                failure, arrays = channel.receive()
            except ConnectionError:
                continue
            if failure is None:
                yield arrays
                with self._lock:
                    self._idle_channels.append(channel)
                return
            if not failure.is_fatal:
                raise ModelError(failure.cause)
            cause = failure.cause
        raise ModelError(
            f"GPU {self._gpu} failed in {len(_RETRY_DELAYS_S)} attempts: {cause}. Check it with "
            "nvidia-smi, or use --device cpu"
        )

    def _acquire_channel(self) -> Channel:
        with self._lock:
            if self._idle_channels:
                return self._idle_channels.pop()
        return self._connect()

    def _connect(self) -> Channel:
        """Connect to the server. The one reader that can bind the address starts it."""
        connection = socket.socket(socket.AF_UNIX)
        channel = Channel(connection)
        connection.settimeout(None)  # overrides any default that a user's script has set
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                connection.connect(self._address)
            else:
                listener.listen(socket.SOMAXCONN)
                # Connect first, since the server exits only when its last reader disconnects.
                connection.connect(self._address)
                self._start_server(listener)
        if not is_same_user(connection):
            raise ModelError("another user's process holds the GPU server's address; run again")
        return channel

    def _start_server(self, listener: socket.socket) -> None:
        listener.setblocking(True)
        process = subprocess.Popen(
            # -P prevents importing a user's models.py from the working directory.
            [sys.executable, "-P", "-m", "explain.gpu.server", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": self._gpu},
            process_group=0,  # Ctrl-C goes to the readers only
        )
        threading.Thread(target=process.wait, daemon=True).start()
