"""Write output files atomically, without overwriting a file that the user created or modified.

Each output directory has a manifest of the files that slidemaps wrote, with their hashes. Only a
file that still matches is replaced or deleted. A modified file is renamed to NAME.kept.EXT, and an
unknown file at an output path stops the command before it starts.
"""

import contextlib
import csv
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from models.bundle.loader import hash_file
from models.filesystem import create_lock, write_atomically
from slidemaps.errors import UsageError, describe_value, reject_url
from wsi.errors import SlideError
from wsi.files import list_files_recursively

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")

WORK_DIRECTORY = ".slidemaps"
# One [name, hash] line per written file. It is append-only, so that a kill cannot corrupt it.
FILE_MANIFEST = f"{WORK_DIRECTORY}/written-1.jsonl"
_SIGNATURE_SEARCH_BYTES = 1000


def to_paths(paths: object) -> list[Path]:
    """Convert one path or an iterable of paths to a list."""
    if isinstance(paths, Iterable) and not isinstance(paths, str | bytes):
        return [to_path(path) for path in paths]
    return [to_path(paths)]


def to_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path, but was given {describe_value(path)}")
    reject_url(path)
    return Path(path)


@contextmanager
def write_text_atomically(path: Path) -> Iterator[TextIO]:
    # Escape file names that are not valid Unicode, instead of failing the entire table.
    with (
        write_atomically(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def write_json(path: Path, content: Any) -> None:
    with write_text_atomically(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file. None and NaN become empty cells, and spreadsheet formulas are escaped."""
    with write_text_atomically(path) as file:
        writer = csv.writer(file)
        writer.writerow(_format_row(header))
        writer.writerows(map(_format_row, rows))


def _format_row(row: Iterable[Any]) -> list[Any]:
    return [_escape_formula(v) if isinstance(v, str) else None if v != v else v for v in row]


def _escape_formula(value: str) -> str:
    is_formula = value.startswith(_FORMULA_PREFIXES) and not _NEGATIVE_NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


class OutputDirectory:
    """Names are relative to the directory, with forward slashes. A zarr store is one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._hashes: dict[str, set[str]] = defaultdict(set)
        for name, digest in _read_manifest(self.path / FILE_MANIFEST):
            self._hashes[name].add(digest)

    @property
    def names(self) -> list[str]:
        """The names of all files that slidemaps ever wrote here."""
        return list(self._hashes)

    def has_written(self, name: str) -> bool:
        return name in self._hashes

    def is_unchanged(self, name: str) -> bool:
        path = self.path / name
        if not self.has_written(name) or path.is_symlink() or not path.exists():
            return False
        return hash_content(path) in self._hashes[name]

    def require_free(
        self,
        names: Iterable[str],
        inputs: Iterable[Path] = (),
        signatures: Mapping[str, str] | None = None,
    ) -> None:
        """Raise `SlideError` if an input or an unknown file exists at one of `names`.

        `signatures` maps output names to text near their start. If the manifest is missing, a match
        shows that this command wrote here, and the existing files are backed up instead.
        """
        existing = [name for name in names if os.path.lexists(self.path / name)]
        input_paths = {path.resolve() for path in inputs} if existing else set()
        is_known = any(self._has_signature(*signature) for signature in (signatures or {}).items())
        for name in existing:
            if (self.path / name).resolve() in input_paths:
                reason = "is an input"
            elif not (is_known or self.has_written(name)):
                reason = "is not from slidemaps"
            else:
                continue
            raise SlideError(
                f"{self.path / name} {reason}, and would be replaced; move it, or choose another "
                "output directory"
            )

    def _has_signature(self, name: str, signature: str) -> bool:
        with contextlib.suppress(OSError), (self.path / name).open("rb") as file:
            return signature.encode() in file.read(_SIGNATURE_SEARCH_BYTES)
        return False

    def write(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Yield a temporary path, which becomes the file `name` if the block succeeds."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_atomically(
            self.path / name, move=lambda finished, _: self.move_in(finished, name)
        )

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.write(name) as path:
            path.write_bytes(content)

    def amend(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Like `write`, for new content that includes all of the file's current content.

        A file that is not in the manifest then needs no backup, and is not added to it.
        """
        return self.write(name) if self.has_written(name) else write_atomically(self.path / name)

    def move_in(self, source: Path, name: str) -> None:
        target = self.path / name
        self.record(name, source)  # first, so that the manifest has both versions after a kill
        if os.path.lexists(target) and not self.is_unchanged(name):
            move_to_backup(target, target)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)

    def remove_or_back_up(self, name: str) -> None:
        """Delete an unmodified output file, or back it up if it may have been modified."""
        if self.is_unchanged(name):
            (self.path / name).unlink()
        elif os.path.lexists(self.path / name):
            move_to_backup(self.path / name, self.path / name)

    @contextlib.contextmanager
    def create_staging(self, purpose: str) -> Iterator[Path]:
        """Yield an empty, hidden directory in which to create files for `move_in`."""
        directory = self.path / WORK_DIRECTORY / purpose
        with create_lock(directory.with_suffix(".lock")):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)

    def record(self, name: str, content: Path | None = None) -> None:
        """Add `name` to the manifest, with its hash or that of `content`."""
        self._append_entries([(name, hash_content(content or self.path / name))])

    def merge_manifest(self, previous: "OutputDirectory", exclude: Iterable[str]) -> None:
        """Copy the manifest entries of `previous`, a directory that this one replaces."""
        names = set(previous.names) - set(exclude)
        self._append_entries(
            [(name, digest) for name in names for digest in previous._hashes[name]]
        )

    def _append_entries(self, entries: list[tuple[str, str]]) -> None:
        if new := [(name, digest) for name, digest in entries if digest not in self._hashes[name]]:
            (self.path / WORK_DIRECTORY).mkdir(parents=True, exist_ok=True)
            with (self.path / FILE_MANIFEST).open("a", encoding="ascii") as manifest:
                # The line break comes first, in case a kill cut the last line short.
                manifest.writelines(f"\n{json.dumps(entry)}" for entry in new)
        for name, digest in new:
            self._hashes[name].add(digest)

    def discard(self, names: Iterable[str]) -> None:
        """Delete the unmodified output files among `names`, and any directories left empty."""
        for name in filter(self.is_unchanged, list(names)):
            (self.path / name).unlink()
            for parent in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # it holds something else
                    (self.path / parent).rmdir()


def _read_manifest(manifest: Path) -> Iterator[tuple[str, str]]:
    if not manifest.is_file():
        return
    for line in manifest.read_bytes().splitlines():
        with contextlib.suppress(ValueError, TypeError):  # without its line, a file is kept
            name, digest = map(str, json.loads(line))
            if not Path(name).is_absolute() and ".." not in Path(name).parts:
                yield name, digest


def hash_content(path: Path) -> str:
    if not path.is_dir():
        return hash_file(path)
    digest = hashlib.sha256()
    for file in list_files_recursively(path):
        content = file.readlink() if file.is_symlink() else hash_file(file)
        digest.update(os.fsencode(f"{file.relative_to(path).as_posix()} {content}\n"))
    return digest.hexdigest()


def move_to_backup(path: Path, original: Path) -> None:
    """Move `path` to an unused backup name next to `original`."""
    # Preserve compound suffixes such as `.ome.tiff`, which identify the file type.
    [stem, *_] = re.split(r"(?:\.ome|\.explained)?\.\w+$", original.name)
    for number in itertools.count(1):
        infix = ".kept" if number == 1 else f".kept-{number}"
        backup = original.with_name(stem + infix + original.name.removeprefix(stem))
        if not os.path.lexists(backup):
            break
    shutil.move(path, backup)
    log.warning("%s may hold changes of yours, so it is kept as %s.", original, backup.name)


class KnownOutputs:
    """The set of paths that are in the manifest of any ancestor directory."""

    def __init__(self) -> None:
        self._directories: dict[Path, list[OutputDirectory]] = {}

    def __contains__(self, path: Path) -> bool:
        return any(
            directory.has_written(path.relative_to(directory.path).as_posix())
            for directory in self._find_output_directories(path.parent)
        )

    def _find_output_directories(self, directory: Path) -> list[OutputDirectory]:
        if directory not in self._directories:
            ancestors = (
                []
                if directory.parent == directory
                else self._find_output_directories(directory.parent)
            )
            current = (
                [OutputDirectory(directory)]
                if os.access(directory / FILE_MANIFEST, os.R_OK)
                else []
            )
            self._directories[directory] = ancestors + current
        return self._directories[directory]
