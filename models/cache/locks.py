"""The locks of a cache entry: an exclusive one for its builder, and a shared one for its users."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, Timeout

from models.errors import ModelError
from models.filesystem import create_lock

if sys.platform != "win32":
    import fcntl

log = logging.getLogger(__name__)

USE_LOCK = "use.lock"  # its modification time is the entry's last use
BUILD_LOCKS = ("build-1.lock", "build-2.lock", "build-3.lock")

_HEARTBEAT_INTERVAL_S = 1.0
_HEARTBEAT_TIMEOUT_S = 60.0
_BUILD_TIMEOUT_S = 900.0  # half the default of --task-timeout
_MAX_PINNED_ENTRIES = 64  # each needs a file descriptor

_pinned_entries: dict[Path, BinaryIO] = {}
_pin_lock = threading.Lock()


@contextlib.contextmanager
def lock_for_building(directory: Path, description: str) -> Iterator[None]:
    """Keep other processes from repeating the work of building `description` in `directory`.

    If the holder hangs, the waiting processes queue on the next lock. The holder may still resume,
    so the caller must write its files atomically.
    """
    try:
        for name in BUILD_LOCKS:
            if _wait_for_lock(lock := create_lock(directory / name), description):
                break
        else:
            raise ModelError(
                f"{len(BUILD_LOCKS)} other processes hang while building {description} in "
                f"{directory}; end them, or set SLIDEMAPS_CACHE to another directory"
            )
        try:
            with _send_heartbeats(directory / name):
                yield
        finally:
            lock.release()
    except OSError as error:
        raise ModelError(
            f"cannot write the model cache {directory} ({error.strerror}); "
            "set SLIDEMAPS_CACHE to a writable directory"
        ) from error


def _wait_for_lock(lock: BaseFileLock, description: str) -> bool:
    """Acquire `lock`. Return False if its holder sends no heartbeats, or takes too long."""
    started_s = heartbeat_s = time.monotonic()
    previous_mtime_ns = None
    while True:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=_HEARTBEAT_INTERVAL_S)
            return True
        if previous_mtime_ns is None:
            log.info(
                "Waiting for another process that is building %s (%s)", description, lock.lock_file
            )
        # Only changes are compared, since the holder's machine has its own clock.
        now_s, mtime_ns = time.monotonic(), Path(lock.lock_file).stat().st_mtime_ns
        if mtime_ns != previous_mtime_ns:
            heartbeat_s, previous_mtime_ns = now_s, mtime_ns
        if now_s - heartbeat_s > _HEARTBEAT_TIMEOUT_S or now_s - started_s > _BUILD_TIMEOUT_S:
            log.warning(
                "The process that holds %s has not finished after %.0f s; continuing without it",
                lock.lock_file,
                now_s - started_s,
            )
            return False


@contextlib.contextmanager
def _send_heartbeats(lock_path: Path) -> Iterator[None]:
    stop = threading.Event()

    def touch_until_stopped() -> None:
        while not stop.wait(_HEARTBEAT_INTERVAL_S):
            with contextlib.suppress(OSError):
                os.utime(lock_path)

    threading.Thread(target=touch_until_stopped, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def pin_entry(directory: Path) -> None:
    """Record a use of the entry, and protect it from eviction until this process exits."""
    path = directory / USE_LOCK
    # Nothing is evicted from a cache that is read-only or has no locks.
    with _pin_lock, contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
        directory.mkdir(parents=True, exist_ok=True)
        file = on_error.enter_context(path.open("a+b"))
        if sys.platform != "win32":  # there, an open file prevents renaming its directory
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.utime(path)
        on_error.pop_all()
        if previous_file := _pinned_entries.pop(directory, None):
            previous_file.close()
        _pinned_entries[directory] = file
        if len(_pinned_entries) > _MAX_PINNED_ENTRIES:
            _pinned_entries.pop(next(iter(_pinned_entries))).close()


def rename_unpinned_entry(directory: Path, target: Path) -> None:
    """Rename `directory`, or raise `OSError` if any process has pinned it."""
    with (directory / USE_LOCK).open("ab") as file:
        if sys.platform == "win32":
            file.close()
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        directory.rename(target)
