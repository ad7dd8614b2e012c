"""List the files of a slide, and fingerprint their content regardless of path and timestamps."""

import functools
import hashlib
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

from wsi.errors import SlideError

# The coarsest file system timestamp resolution: a newer file can change without a new mtime.
MTIME_RESOLUTION_S = 2
# Python 3.14's default of 128 KiB would be read after each seek, even for a header or a short row.
RANDOM_ACCESS_BUFFER_BYTES = 4096
_DICOM_SUFFIXES = (".dcm", ".dicom")
_HAMAMATSU_PART_SUFFIXES = (".jpg", ".opt", ".ngr")
_OS_METADATA_PREFIXES = (".DS_Store", "._", "Thumbs.db", "desktop.ini")
_SERIES_TAG = 0x0020000E

_FORMAT_1_HASHED_BYTES = 65_536


def open_for_random_access(path: Path) -> BinaryIO:
    """Open `path` for small binary reads at scattered offsets."""
    return path.open("rb", buffering=RANDOM_ACCESS_BUFFER_BYTES)


def is_zarr(path: Path) -> bool:
    return (path / ".zgroup").is_file() or (path / "zarr.json").is_file()


def is_dicom(path: Path) -> bool:
    with open_for_random_access(path) as file:
        return file.read(132)[128:] == b"DICM"


def list_visible_entries(directory: Path) -> list[Path]:
    return sorted(
        path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX"))
    )


def list_files_recursively(directory: Path) -> list[Path]:
    """List files recursively, excluding operating system metadata such as `.DS_Store`."""
    paths = (
        path for path in directory.rglob("*") if not path.name.startswith(_OS_METADATA_PREFIXES)
    )
    return sorted(path for path in paths if not path.is_dir())


def list_slide_files(slide: Path) -> list[Path]:
    if is_zarr(slide):
        return list_files_recursively(slide)
    if slide.is_dir():
        return [path for members in group_dicom_series(slide).values() for path in members]
    if slide.suffix.lower() == ".mrxs":
        return [slide, *list_files_recursively(slide.with_suffix(""))]
    if slide.suffix.lower() in (".vms", ".vmu"):
        same_stem = (p for p in list_visible_entries(slide.parent) if p.name.startswith(slide.stem))
        return [slide, *(p for p in same_stem if p.suffix.lower() in _HAMAMATSU_PART_SUFFIXES)]
    return list_series_files(slide) if is_dicom(slide) else [slide]


def list_series_files(path: Path) -> list[Path]:
    """List the files of the DICOM series that contains `path`, or of a directory's only series."""
    if path.is_file():
        return list(group_dicom_series(path.parent).get(_get_series_uid(path) or "", [path]))
    series = list(group_dicom_series(path).values())
    if len(series) != 1:
        raise SlideError("is a directory, but neither one DICOM series nor OME-Zarr; name a slide")
    return list(series[0])


def group_dicom_series(directory: Path) -> dict[str, list[Path]]:
    """Group a directory's DICOM files by series UID. The listing is cached."""
    mtime_ns = directory.stat().st_mtime_ns
    is_stable = time.time() - mtime_ns / 1e9 > MTIME_RESOLUTION_S
    return _scan_series(directory.absolute(), directory, mtime_ns if is_stable else time.time_ns())


@functools.lru_cache(maxsize=16)
def _scan_series(_absolute: Path, directory: Path, _changed_ns: int) -> dict[str, list[Path]]:
    series = defaultdict(list)
    for path in list_visible_entries(directory):
        if identifier := _get_series_uid(path):
            series[identifier].append(path)
    return dict(series)


def _get_series_uid(path: Path) -> str | None:
    # Archives often name DICOM files by their identifier alone, dots included.
    suffix = path.suffix.lower()
    may_be_dicom = suffix in (*_DICOM_SUFFIXES, "") or suffix[1:].isdigit()
    if not may_be_dicom or path.name == "DICOMDIR" or not path.is_file():
        return None
    stat = path.stat()
    return _read_series_uid(path.absolute(), stat.st_size, stat.st_ctime_ns)


@functools.lru_cache(maxsize=200_000)
def _read_series_uid(path: Path, _size_bytes: int, _changed_ns: int) -> str | None:
    """Read the series UID. A corrupt file is its own series, so that opening it reports why."""
    if not is_dicom(path):
        return str(path) if path.suffix.lower() in _DICOM_SUFFIXES else None
    from pydicom.filereader import read_partial

    with open_for_random_access(path) as file:
        try:  # the pixels, and a table of their frames, come later in the file
            return str(
                read_partial(file, lambda tag, *_: tag > _SERIES_TAG).SeriesInstanceUID or path
            )
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # an I/O error, not a corrupt file
                raise
            return str(path)


def compute_fingerprint(slide: Path) -> str:
    """Return `SIZE:HASH`: the slide's size in bytes and a hash of all its content."""
    # In a zarr store, a chunk's name encodes its coordinates. Other files may be renamed.
    is_store = is_zarr(slide)
    parts = []
    for path in list_slide_files(slide):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        parts.append(f"{path.relative_to(slide).as_posix()} {digest}" if is_store else digest)
    return f"{get_size_bytes(slide)}:{_hash_lines(sorted(parts))}"


def get_size_bytes(slide: Path) -> int:
    return sum(path.stat().st_size for path in list_slide_files(slide))


def parse_size_bytes(fingerprint: str) -> int | None:
    """Return the size in `fingerprint`, or None if it is from `compute_mtime_fingerprint`."""
    size, colon, _ = fingerprint.partition(":")
    return int(size) if colon else None


def compute_stat_hash(slide: Path) -> tuple[str, float]:
    """Return a hash of the paths, sizes and timestamps of a slide's files, and the latest ctime."""
    stats = {path: path.stat() for path in list_slide_files(slide)}
    lines = [
        f"{p.absolute()} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for p, s in stats.items()
    ]
    return _hash_lines(lines), max((stat.st_ctime for stat in stats.values()), default=0)


def compute_mtime_fingerprint(slide: Path) -> str:
    """Hash file sizes, mtimes and leading bytes, as early format 1 results do."""
    if slide.is_dir():
        files = sorted(file for file in slide.rglob("*") if file.is_file())
    elif slide.suffix.lower() == ".mrxs":
        files = [slide, *sorted(slide.with_suffix("").glob("*"))]
    else:
        files = list_series_files(slide) if is_dicom(slide) else [slide]
    digest = hashlib.sha256()
    for stat in map(Path.stat, files):
        digest.update(f"{stat.st_size} {stat.st_mtime_ns} ".encode())
    for file in files[:1]:
        with file.open("rb") as content:
            digest.update(content.read(_FORMAT_1_HASHED_BYTES))
    return digest.hexdigest()


def _hash_lines(lines: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()
