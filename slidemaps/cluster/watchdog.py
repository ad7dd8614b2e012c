"""Exit a worker whose task hangs, so that it is replaced. C code cannot be interrupted.

A Python thread could not run while the hung thread holds the GIL, so this uses the C thread of
`faulthandler`. That has one timer per process, which is set to the earliest deadline of any task.
"""

import contextlib
import faulthandler
import functools
import os
import threading
import time
from collections.abc import Iterator

_MIN_DELAY_S = 0.001
_MAX_DELAY_S = 30 * 24 * 3600  # faulthandler rejects over 49 days on Windows

_deadlines: list[float] = []
_lock = threading.Lock()


@contextlib.contextmanager
def enforce_timeout(timeout_s: float) -> Iterator[None]:
    """Exit the process with status 1 if the block runs for longer than `timeout_s`."""
    with _lock:
        _deadlines.append(deadline := time.monotonic() + timeout_s)
        _reset_timer()
    try:
        yield
    finally:
        with _lock:
            _deadlines.remove(deadline)
            _reset_timer()


def _reset_timer() -> None:
    if _deadlines:
        delay_s = min(max(min(_deadlines) - time.monotonic(), _MIN_DELAY_S), _MAX_DELAY_S)
        faulthandler.dump_traceback_later(delay_s, file=_open_null_device(), exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _open_null_device() -> int:
    """Discard the stack dump: a local worker's stderr is the user's terminal."""
    return os.open(os.devnull, os.O_WRONLY)
