"""Bound the size of the cache by deleting its least recently used entries."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from models.cache.locks import BUILD_LOCKS, USE_LOCK, rename_unpinned_entry
from models.cache.manifest import MANIFEST_FILE, read_manifest
from models.errors import ModelError
from models.filesystem import get_temporary_path, is_temporary_file

_LIMIT_VARIABLE = "SLIDEMAPS_CACHE_GB"
_DEFAULT_LIMIT_GB = 5
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\..+)?")


def get_limit_bytes() -> float:
    value = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if float(value) >= 0:
            return float(value) * 1e9
    raise ModelError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, but it is {value!r}")


def evict_entries(parent: Path, limit_bytes: float) -> None:
    """Delete entries of `parent` until it is within `limit_bytes`, except pinned ones."""
    entries = []
    for directory in parent.iterdir():
        with contextlib.suppress(OSError):  # another process may be evicting it
            if is_temporary_file(directory):  # an eviction was interrupted
                shutil.rmtree(directory)
            elif _is_evictable(directory):
                size_bytes = sum(path.lstat().st_size for path in directory.rglob("*"))
                entries.append(((directory / USE_LOCK).stat().st_mtime_ns, size_bytes, directory))
    total_bytes = sum(size_bytes for _, size_bytes, _ in entries)
    for _, size_bytes, directory in sorted(entries):
        if total_bytes <= limit_bytes:
            return
        with contextlib.suppress(OSError):
            rename_unpinned_entry(directory, temporary_path := get_temporary_path(directory))
            total_bytes -= size_bytes
            shutil.rmtree(temporary_path)


def _is_evictable(directory: Path) -> bool:
    """Return whether `directory` is an entry that contains only files that the cache wrote."""
    if directory.is_symlink() or not _ENTRY_NAME.fullmatch(directory.name):
        return False
    manifest = read_manifest(directory)
    names = {MANIFEST_FILE, USE_LOCK, *BUILD_LOCKS, *(manifest.checksums if manifest else ())}
    return all(path.name in names or is_temporary_file(path) for path in directory.iterdir())
