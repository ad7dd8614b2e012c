"""Look up cache entries, and build those that are missing, corrupt or failed.

An entry is a directory of files with a manifest. A builder writes the files to a staging directory,
or calls `record_failure`.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

from models.cache.eviction import evict_entries, get_limit_bytes
from models.cache.locks import lock_for_building, pin_entry
from models.cache.manifest import (
    MANIFEST_FILE,
    BuildFailure,
    Manifest,
    compute_checksum,
    read_manifest,
    verify_checksums,
)
from models.filesystem import get_temporary_path, write_atomically

log = logging.getLogger(__name__)

_FAILURE_FILE = "failure.txt"
_MAX_IMMEDIATE_ATTEMPTS = 3
_RETRY_INTERVAL_S = 24 * 3600
_PROCESS_START = time.time()


class CacheEntry(NamedTuple):
    directory: Path
    manifest: Manifest

    def get_path(self, name: str) -> Path | None:
        """Return the path of a verified file, or None if the builder did not write it."""
        return self.directory / name if name in self.manifest.checksums else None


def get_cache_directory() -> Path:
    directory = os.environ.get("SLIDEMAPS_CACHE") or platformdirs.user_cache_dir("slidemaps")
    return Path(directory).expanduser().absolute()


def create_cache_directory() -> None:
    with contextlib.suppress(OSError):  # the first write reports the error
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)


def ensure_entry(key: str, description: str, build: Callable[[Path], object]) -> CacheEntry:
    """Return the entry for `key`, calling `build(staging_directory)` if necessary."""
    return ensure_entries({key: description}, lambda staging: build(staging[key]))[key]


def ensure_entries(
    descriptions: Mapping[str, str], build: Callable[[dict[str, Path]], object]
) -> dict[str, CacheEntry]:
    """Return verified entries by key, and protect them from eviction while this process runs.

    Args:
        descriptions: A noun phrase for messages, by key. A key starts with 32 hexadecimal digits.
        build: Called at most once, with a staging directory for each key that must be built.
    """
    create_cache_directory()
    parent = get_cache_directory() / "graphs"
    entries = {key: _load_entry(parent / key) for key in descriptions}
    if missing_keys := sorted(key for key, entry in entries.items() if entry is None):
        limit_bytes = get_limit_bytes()
        with contextlib.ExitStack() as stack:
            staging = {}
            for key in missing_keys:  # in sorted order, so that processes cannot deadlock
                stack.enter_context(lock_for_building(parent / key, descriptions[key]))
                entries[key] = _load_entry(parent / key)  # the previous holder may have built it
                if entries[key] is None:
                    _warn_if_corrupt(parent / key, descriptions[key])
                    staging[key] = stack.enter_context(create_staging_directory(parent / key))
            if staging:
                build(staging)
            entries |= {key: _publish_entry(path) for key, path in staging.items()}
            evict_entries(parent, limit_bytes)
    for entry in entries.values():
        if entry and entry.manifest.failure:
            _warn_of_failure(entry.directory, entry.manifest.failure.message)
    return {key: entry for key, entry in entries.items() if entry}


def record_failure(staging_directory: Path, message: str) -> None:
    """Make the entry empty. Its users log `message`, and later commands build it again."""
    (staging_directory / _FAILURE_FILE).write_text(message, "utf-8", errors="replace")


@contextlib.contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary subdirectory of `directory`."""
    (staging_directory := get_temporary_path(directory / "staging")).mkdir()
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _load_entry(directory: Path) -> CacheEntry | None:
    pin_entry(directory)
    manifest = read_manifest(directory)
    if manifest is None or not verify_checksums(directory, manifest):
        return None
    if manifest.failure and _is_retry_due(manifest.failure) and os.access(directory, os.W_OK):
        return None
    return CacheEntry(directory, manifest)


def _is_retry_due(failure: BuildFailure) -> bool:
    """The next commands retry at once, but not each of their workers. Then retries are daily."""
    is_next_command = not multiprocessing.parent_process() and failure.timestamp < _PROCESS_START
    if is_next_command and failure.attempt_count < _MAX_IMMEDIATE_ATTEMPTS:
        return True
    return time.time() - failure.timestamp > _RETRY_INTERVAL_S


def _publish_entry(staging_directory: Path) -> CacheEntry:
    directory = staging_directory.parent
    # A process that timed out waiting for this one may have published its own files.
    if (entry := _load_entry(directory)) and not entry.manifest.failure:
        return entry
    previous = read_manifest(directory) or Manifest(checksums={})
    if (staging_directory / _FAILURE_FILE).exists():
        failure = BuildFailure(
            message=(staging_directory / _FAILURE_FILE).read_text("utf-8"),
            attempt_count=previous.failure.attempt_count + 1 if previous.failure else 1,
            timestamp=time.time(),
        )
        manifest = Manifest(checksums={}, failure=failure)
    else:
        checksums = {path.name: compute_checksum(path) for path in staging_directory.iterdir()}
        manifest = Manifest(checksums=checksums)
    for path in directory.iterdir():
        if path.name in previous.checksums.keys() - manifest.checksums.keys():
            path.unlink()
    # The manifest comes first, so that a kill leaves no file that eviction takes for a user's.
    with write_atomically(directory / MANIFEST_FILE) as temporary_path:
        temporary_path.write_text(manifest.model_dump_json(), "utf-8")
    for name in manifest.checksums:
        (staging_directory / name).replace(directory / name)
    return CacheEntry(directory, manifest)


def _warn_if_corrupt(directory: Path, description: str) -> None:
    manifest = read_manifest(directory)
    if (directory / MANIFEST_FILE).exists() and not (manifest and manifest.failure):
        log.warning("The cached copy of %s is corrupt; rebuilding %s", description, directory)


@functools.cache
def _warn_of_failure(directory: Path, message: str) -> None:
    log.warning("%s. A later run will try again; to force that, delete %s", message, directory)
