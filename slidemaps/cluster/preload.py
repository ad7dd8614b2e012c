"""Set the environment and signal handlers while workers start, and preload their imports.

The preloading runs in a fork server, on another core, while the CLI imports its own modules.

Workers then fork from that process, which is fast and shares its memory. This is only for the CLI:
such workers re-run the main script, which a user's script may not support.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator

THREADS_VARIABLE = "SLIDEMAPS_THREADS"  # how many threads a worker's models may use
DEVICE_VARIABLE = "SLIDEMAPS_WORKER_DEVICE"  # the device assigned to a local worker
THREADS_PER_READER = 2  # of a worker that feeds a GPU: one reads while the other awaits its scores

_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # ignore a user's models.py in the working directory
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}
# Unlike "spawn", loky does not run the user's script again, so that needs no main guard.
start_method = "loky"


@contextlib.contextmanager
def restore_environment(names: Iterable[str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def defer_interrupt() -> Iterator[None]:
    """Defer SIGINT and SIGTERM to the end of the block. A second signal interrupts immediately."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main and signal.getsignal(number) is signal.default_int_handler
    ]
    is_interrupted = False

    def record_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        if is_interrupted:
            raise KeyboardInterrupt
        is_interrupted = True

    for number in signals:
        signal.signal(number, record_interrupt)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.default_int_handler)
    if is_interrupted:
        raise KeyboardInterrupt


def preload_workers() -> None:
    global start_method
    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        return
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(["slidemaps.cluster.forkserver_preload"])
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited by the workers
    try:
        with restore_environment(_ENVIRONMENT):
            os.environ.update(_ENVIRONMENT)
            forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    start_method = "forkserver"
