"""A connection between a reader and a GPU server: messages by socket, arrays by shared memory.

Each end writes its arrays to an anonymous memory file, whose descriptor it passes to the other end.
Such a file is not limited by the size of `/dev/shm`, and is freed even if both ends are killed.
"""

import ctypes
import math
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

_LENGTH = struct.Struct("Q")
_CREDENTIALS = struct.Struct("iII")  # process, user and group
_ALIGNMENT_BYTES = 64
_MFD_CLOEXEC = 1
_MIN_BUFFER_BYTES = 64 * 2**20  # pages take memory only once they are written

Layout = tuple[tuple[int, ...], str]  # an array's shape and dtype


def is_same_user(connection: socket.socket) -> bool:
    """Check the peer, since any user can connect and messages hold pickles and slide pixels."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


class Channel:
    """One end of a connection, for one thread at a time. The two ends take turns to send.

    Methods raise `ConnectionError` once the other end has closed.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._outgoing = self._incoming = np.empty(0, np.uint8)

    def send(self, message: object, arrays: Sequence[np.ndarray | list[np.ndarray]] = ()) -> None:
        """Send `message` with `arrays`. A list of arrays of one shape arrives stacked."""
        layouts = [((len(rows), *rows[0].shape), rows[0].dtype.str) for rows in arrays]
        header = pickle.dumps((message, layouts))
        descriptors = self._reserve_buffer(_compute_offsets(layouts)[-1])
        try:
            for target, rows in zip(_get_views(self._outgoing, layouts), arrays, strict=True):
                if isinstance(rows, list):
                    np.stack(rows, out=target)
                else:
                    target[:] = rows
            length = _LENGTH.pack(len(header))
            self._connection.sendmsg(
                [length],
                [
                    (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
                    for descriptor in descriptors
                ],
                socket.MSG_NOSIGNAL,
            )
            self._connection.sendall(header, socket.MSG_NOSIGNAL)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self) -> tuple[Any, list[np.ndarray]]:
        """Return a message and its arrays, which are valid until this end sends again."""
        length, descriptors, _, _ = socket.recv_fds(self._connection, _LENGTH.size, maxfds=1)
        for descriptor in descriptors:
            self._incoming = _map_file(descriptor)
            os.close(descriptor)
        length += self._receive_bytes(_LENGTH.size - len(length))
        message, layouts = pickle.loads(self._receive_bytes(*_LENGTH.unpack(length)))
        return message, _get_views(self._incoming, layouts)

    def _reserve_buffer(self, size_bytes: int) -> list[int]:
        """Replace the outgoing buffer if it is too small, and then return its descriptor."""
        if size_bytes <= len(self._outgoing):
            return []
        descriptor = _create_memory_file()
        os.ftruncate(descriptor, max(2 * size_bytes, _MIN_BUFFER_BYTES))
        self._outgoing = _map_file(descriptor)
        return [descriptor]

    def _receive_bytes(self, size_bytes: int) -> bytes:
        content = b""
        while len(content) < size_bytes:
            if not (chunk := self._connection.recv(size_bytes - len(content), socket.MSG_WAITALL)):
                raise ConnectionResetError("the other end closed the connection")
            content += chunk
        return content

    def __del__(self) -> None:
        self._connection.close()


def _create_memory_file() -> int:
    """Call `memfd_create` in libc, since `os` lacks it in the Python builds of uv."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"slidemaps", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map_file(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def _compute_offsets(layouts: Sequence[Layout]) -> list[int]:
    """Return the offset of each array in a buffer, and last the total size."""
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts]
    return np.cumsum([0, *(size + -size % _ALIGNMENT_BYTES for size in sizes)]).tolist()


def _get_views(buffer: np.ndarray, layouts: Sequence[Layout]) -> list[np.ndarray]:
    pairs = zip(layouts, _compute_offsets(layouts), strict=False)
    return [np.ndarray(shape, dtype, buffer, offset) for (shape, dtype), offset in pairs]
