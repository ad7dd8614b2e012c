"""Detect lost and corrupt files in the zarr stores of a result.

zarr reads a missing chunk as fill values, so an incomplete copy of a store would otherwise look
like a slide without tumour. Each writer therefore records the checksums of its files as one
section of the store, together with a key that identifies their inputs.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import zarr

from slidemaps.output_directory import OutputDirectory, write_json
from slidemaps.results import layout
from slidemaps.results.summary import Summary, read_outcome
from wsi.errors import SlideError
from wsi.files import list_files_recursively

CHECKSUM_DIRECTORY = "checksums-1"
RECORD_FILE = "record.json"

_METADATA_FILES = (".zgroup", ".zattrs", ".zarray")
_CHUNK_FILE = re.compile(r"[\d.]+")
_BLOSC_SIZE_FIELD = slice(12, 16)  # the compressed size, in the header of a chunk
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")


class DamagedStoreError(SlideError):
    """A store lacks files, or has files that differ from those written."""

    def __init__(self, store: Path) -> None:
        super().__init__(store)
        self.store = store

    def __str__(self) -> str:
        problem = "is damaged or incomplete" if self.store.exists() else "is missing"
        remedy = "export" if self.store.name == layout.MAPS else "run"
        return f"{self.store} {problem}; copy it again, or repair it with `slidemaps {remedy}`"


class StoreChecksums:
    """The CRC-32 of a store's files. Each section is one file, so that tasks never share one."""

    def __init__(self, store: Path) -> None:
        self._store, self._directory = store, store / CHECKSUM_DIRECTORY

    def exists(self) -> bool:
        return self._directory.is_dir()

    def write_section(self, section: str, key: str, files: Iterable[Path]) -> None:
        checksums = {self._get_name(path): _compute_crc(path) for path in sorted(files)}
        self._directory.mkdir(exist_ok=True)
        write_json(self._directory / f"{section}.json", {"key": key, "crc32": checksums})

    def is_intact(self, section: str, key: str | None) -> bool:
        """Return whether `section` has all its files unchanged, and has `key` unless it is None."""
        stored_key, checksums = self._read_section(self._directory / f"{section}.json")
        if stored_key is None or key not in (None, stored_key):
            return False
        try:
            return all(_compute_crc(self._store / name) == crc for name, crc in checksums.items())
        except FileNotFoundError:
            return False

    def has_only_unchanged_files(self) -> bool:
        """Return whether no file was added or modified. Files may be missing."""
        checksums: dict[str, int] = {}
        for section in self._directory.glob("*.json"):
            checksums |= self._read_section(section)[1]
        return has_only_store_files(self._store) and all(
            checksums.get(self._get_name(path)) == _compute_crc(path)
            for path in list_zarr_files(self._store)
        )

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self._store).as_posix()

    @staticmethod
    def _read_section(path: Path) -> tuple[str | None, dict[str, int]]:
        try:
            section = json.loads(path.read_bytes())
            return section["key"], section["crc32"]
        except (FileNotFoundError, ValueError, KeyError):
            return None, {}


def _compute_crc(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _is_zarr_file(path: Path) -> bool:
    return path.name in _METADATA_FILES or bool(_CHUNK_FILE.fullmatch(path.name))


def list_zarr_files(directory: Path) -> list[Path]:
    return list(filter(_is_zarr_file, list_files_recursively(directory)))


def has_only_store_files(store: Path) -> bool:
    return all(
        _is_zarr_file(path)
        or path == store / RECORD_FILE
        or (path.parent == store / CHECKSUM_DIRECTORY and path.suffix == ".json")
        for path in list_files_recursively(store)
    )


def read_result_summary(store: Path) -> Summary | None:
    """Read the summary beside `store`, if there is a readable one."""
    with contextlib.suppress(SlideError):
        if isinstance(outcome := read_outcome(store.parent / layout.SUMMARY), Summary):
            return outcome
    return None


def matches_file_manifest(store: Path) -> bool | None:
    """Compare a store without checksums with the hash of all its files in the file manifest.

    Returns:
        None if the hash cannot decide, because it is not recorded or the user has added files.
    """
    store = store.resolve()
    directory = OutputDirectory(store.parent)
    if directory.is_unchanged(store.name):
        return True
    return False if directory.has_written(store.name) and has_only_store_files(store) else None


def has_well_formed_files(store: Path) -> bool:
    """Return whether every zarr file decodes, or has the length that its Blosc header declares."""
    for path in list_zarr_files(store):
        content = path.read_bytes()
        if path.name in _METADATA_FILES:
            try:
                json.loads(content)
            except ValueError:
                return False
        elif content.startswith(_ZSTD_MAGIC):  # the close-up, whose header has no length
            try:
                zarr.open_array(zarr.storage.LocalStore(path.parent), mode="r", zarr_format=2)[...]
            except (RuntimeError, ValueError):
                return False
        elif not 0 < len(content) == int.from_bytes(content[_BLOSC_SIZE_FIELD], "little"):
            return False
    return True
