"""Atomic file writes and inter-process file locks.

The operating system releases a lock when its holder exits, so locks never become stale.
"""

import errno
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, BaseFileLock, FileLock

from models.errors import ModelError

# Returned by Lustre without flock, NFS without its lock service, and FUSE or SMB mounts.
_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}


@contextmanager
def write_atomically(
    path: Path, move: Callable[[Path, Path], object] = Path.replace
) -> Iterator[Path]:
    """Yield a temporary path that is moved to `path` if the block succeeds."""
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        move(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the directory of `path`, with the same suffix."""
    return path.with_name(f".{uuid.uuid4().hex}.part{path.suffix}")


def is_temporary_file(path: Path) -> bool:
    """Return whether `path` is from `get_temporary_path`."""
    return bool(re.match(r"\.[0-9a-f]{32}\.part", path.name))


class _SystemLock(FileLock):
    def acquire(self, *arguments: Any, **options: Any) -> AcquireReturnProxy:
        try:
            return super().acquire(*arguments, **options)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            raise ModelError(
                f"the file system of {Path(self.lock_file).parent} has no file locks (flock: "
                f"{error.strerror}), which keep two runs from corrupting each other's files; "
                "choose a directory on another file system (-o, or SLIDEMAPS_CACHE for the model "
                "cache), or have this one mounted with flock"
            ) from error


def create_lock(path: Path) -> BaseFileLock:
    """Return an unacquired lock. Acquiring it raises `ModelError` if flock is unsupported."""
    # filelock would fall back on a marker file. That outlives a kill, and no other machine can
    # tell whether its owner is dead.
    return _SystemLock(path, fallback_to_soft=False)
