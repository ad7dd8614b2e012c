"""The manifest of a cache entry: the checksums of its files, or the cause of a failed build."""

import functools
from pathlib import Path

import google_crc32c
from pydantic import BaseModel

MANIFEST_FILE = "manifest.json"

_READ_BYTES = 256 * 1024


class BuildFailure(BaseModel):
    message: str
    attempt_count: int
    timestamp: float


class Manifest(BaseModel):
    checksums: dict[str, str]  # by file name
    failure: BuildFailure | None = None


def read_manifest(directory: Path) -> Manifest | None:
    """Return None if the manifest is missing or corrupt."""
    try:
        return Manifest.model_validate_json((directory / MANIFEST_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def verify_checksums(directory: Path, manifest: Manifest) -> bool:
    try:
        return all(
            compute_checksum(directory / name) == checksum
            for name, checksum in manifest.checksums.items()
        )
    except OSError:
        return False


def compute_checksum(path: Path) -> str:
    """Return the file's size and CRC-32C. A process reads each version of a file only once."""
    stat = path.stat()
    return _compute_version_checksum(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@functools.lru_cache(maxsize=1024)
def _compute_version_checksum(path: Path, size_bytes: int, *_timestamps: int) -> str:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            crc = google_crc32c.extend(crc, chunk)
    return f"{size_bytes}:{crc:08x}"
