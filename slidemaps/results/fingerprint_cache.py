"""Cache what is derived from the files of a slide or store, until those files change."""

import contextlib
import hashlib
import re
import time
from pathlib import Path

from models.cache.entries import get_cache_directory
from slidemaps.output_directory import write_text_atomically
from wsi.files import MTIME_RESOLUTION_S, compute_fingerprint, compute_stat_hash

_MAX_ENTRIES = 100_000
_EVICTION_SUFFIX = "00"  # one new entry in 256 triggers a scan of the directory


class FileStateCache:
    """The cache entry for the current state of the files of one slide or zarr store."""

    def __init__(self, path: Path, namespace: str) -> None:
        self.path = path
        self.stat_hash, changed_at = compute_stat_hash(path)
        self._is_stable = time.time() - changed_at > MTIME_RESOLUTION_S
        self._cache_path = get_cache_directory() / namespace / self.stat_hash

    def load(self) -> str | None:
        """Return the cached value, or None if it is missing or corrupt."""
        with contextlib.suppress(OSError, ValueError):
            value, checksum = self._cache_path.read_text().split()
            if checksum == self._compute_checksum(value):
                return value
        return None

    def store(self, value: str) -> str:
        if self._is_stable and not self.is_modified():
            with contextlib.suppress(OSError):  # without a cache, it is only slower
                self._cache_path.parent.mkdir(parents=True, exist_ok=True)
                with write_text_atomically(self._cache_path) as file:
                    file.write(f"{value} {self._compute_checksum(value)}")
                if self.stat_hash.endswith(_EVICTION_SUFFIX):
                    _evict_oldest_entries(self._cache_path.parent)
        return value

    def is_modified(self) -> bool:
        return compute_stat_hash(self.path)[0] != self.stat_hash

    def _compute_checksum(self, value: str) -> str:
        return hashlib.sha256(f"{self.stat_hash} {value}".encode()).hexdigest()[:16]


class FingerprintCache(FileStateCache):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "fingerprints")

    def get_fingerprint(self) -> str:
        return self.load() or self.store(compute_fingerprint(self.path))


def _evict_oldest_entries(directory: Path) -> None:
    paths = [path for path in directory.iterdir() if re.fullmatch(r"[0-9a-f]{64}", path.name)]
    if len(paths) > _MAX_ENTRIES:
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)[:-_MAX_ENTRIES]:
            path.unlink()
