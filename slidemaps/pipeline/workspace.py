"""Assign each slide a result directory, build its results privately, and publish them atomically.

A slide keeps its directory across runs, even if the slide file moves.
"""

import contextlib
import logging
import os
import shutil
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath

from filelock import Timeout

from models.filesystem import create_lock, is_temporary_file
from slidemaps.output_directory import WORK_DIRECTORY, OutputDirectory, move_to_backup
from slidemaps.pipeline.inputs import SlideInput
from slidemaps.results import layout
from slidemaps.results.fingerprint_cache import FingerprintCache
from slidemaps.results.integrity import StoreChecksums
from slidemaps.results.layout import hash_text, read_cohort_outcomes
from slidemaps.results.summary import Outcome, Summary, read_outcome
from wsi.errors import SlideError
from wsi.files import get_size_bytes, parse_size_bytes

log = logging.getLogger(__name__)

_READER_THREAD_COUNT = 4


def assign_unique_names(
    slides: list[SlideInput], output_directory: Path | None = None
) -> list[SlideInput]:
    """Reuse the names of results in `output_directory`, and add a suffix to names that collide."""
    outcomes = (
        read_cohort_outcomes(output_directory)
        if output_directory and output_directory.is_dir()
        else {}
    )
    # Ignore results that the user has renamed.
    previous = {
        name: outcome
        for name, outcome in outcomes.items()
        if outcome.provenance and outcome.slide == name
    }
    names = _match_by_path(slides, previous)
    claimed = set(names.values())
    unclaimed = {name: outcome for name, outcome in previous.items() if name not in claimed}
    if output_directory and unclaimed:
        names |= _match_by_content(
            [s for s in slides if s.path not in names], unclaimed, output_directory
        )

    # Compare case-folded names, because many file systems ignore case.
    name_counts = Counter(slide.name.casefold() for slide in slides)
    used_names = {name.casefold() for name in names.values()}
    used_names |= {
        name.casefold() for name, outcome in unclaimed.items() if not _is_stale_failure(outcome)
    }
    used_names |= {
        str(directory)
        for name in (*name_counts, *used_names)
        for directory in PurePosixPath(name).parents
    }
    for slide in slides:
        is_unique = (
            name_counts[slide.name.casefold()] == 1 and slide.name.casefold() not in used_names
        )
        suffix = "" if is_unique else f"-{hash_text(str(slide.path))}"
        names.setdefault(slide.path, slide.name + suffix)
    return [replace(slide, name=names[slide.path]) for slide in slides]


def _get_recorded_path(outcome: Outcome) -> Path:
    assert outcome.provenance is not None
    return Path(outcome.provenance.slide.path)


def _is_stale_failure(outcome: Outcome) -> bool:
    """Return whether this is the failure of a nonexistent path, whose name can be reused."""
    return outcome.status == "failed" and not _get_recorded_path(outcome).exists()


def _match_by_path(slides: list[SlideInput], previous: dict[str, Outcome]) -> dict[Path, str]:
    results = defaultdict(list)
    for name, outcome in previous.items():
        results[_get_recorded_path(outcome)].append(name)
    return {
        slide.path: slide.name if slide.name in results[slide.path] else results[slide.path][0]
        for slide in slides
        if results[slide.path]
    }


def _match_by_content(
    slides: list[SlideInput], previous: dict[str, Outcome], output_directory: Path
) -> dict[Path, str]:
    """Find the results of slides that were moved, renamed, or copied under the same file name."""
    by_size = defaultdict(list)
    summaries = {name: s for name, s in previous.items() if isinstance(s, Summary)}
    for name, summary in summaries.items():
        by_size[parse_size_bytes(summary.provenance.slide.fingerprint)].append(name)

    def list_candidates(slide: SlideInput) -> list[str]:
        """List the results that may be of `slide`, without reading its content."""
        same_size: list[str] = []
        with contextlib.suppress(OSError, SlideError):  # reported later, when it is processed
            same_size = by_size.get(get_size_bytes(slide.path), [])
        return [
            name
            for name in (*same_size, *by_size.get(None, []))
            if (recorded_path := _get_recorded_path(previous[name])).name == slide.path.name
            or (name in same_size and not recorded_path.exists())
        ]

    def verify_candidates(slide: SlideInput) -> list[str]:
        with contextlib.suppress(OSError, SlideError):
            fingerprint = FingerprintCache(slide.path).get_fingerprint()
            return [
                name
                for name in sorted(candidates[slide], key=lambda name: name != slide.name)
                if is_same_slide(summaries[name], output_directory / name, slide.path, fingerprint)
            ]
        return []

    candidates = {slide: names for slide in slides if (names := list_candidates(slide))}
    if candidates:
        log.info("Comparing %d slides with results made from other paths", len(candidates))
    paths_by_name: dict[str, Path] = {}
    with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        for slide, names in zip(candidates, pool.map(verify_candidates, candidates), strict=True):
            if available_name := next((name for name in names if name not in paths_by_name), None):
                paths_by_name[available_name] = slide.path
    return {path: name for name, path in paths_by_name.items()}


def is_same_slide(summary: Summary, result_directory: Path, path: Path, fingerprint: str) -> bool:
    """Return whether the slide at `path`, with `fingerprint`, is the one that `summary` is of."""
    recorded = summary.provenance.slide.fingerprint
    if recorded == fingerprint or parse_size_bytes(recorded) is not None:
        return recorded == fingerprint
    from slidemaps.results.source_slide import is_source_slide
    from slidemaps.results.tile_store import open_unverified_tile_store  # zarr is slow to import

    # Format 1 has no hash of the content. A corrupt preview raises RuntimeError.
    with contextlib.suppress(OSError, RuntimeError, SlideError):
        store = open_unverified_tile_store(result_directory / layout.TILE_STORE)
        return is_source_slide(store, path)
    return False


def finish_interrupted_publications(output_directory: Path) -> None:
    """Restore the result directories that a killed process was replacing."""
    for replaced in (output_directory / WORK_DIRECTORY / "work").glob("*/replaced"):
        # A slide that is locked, or whose summary is damaged, is dealt with in its turn.
        with contextlib.suppress(Timeout, SlideError):
            if outcome := layout.read_result_outcome(replaced):
                workspace = Workspace(output_directory, outcome.slide)
                with workspace.lock.acquire(blocking=False):
                    workspace.recover()


class Workspace:
    def __init__(self, output_directory: Path, name: str) -> None:
        stem = layout.hash_text(name, 24)
        self.output_directory, self.name = output_directory, name
        self.result_directory = output_directory / name
        self.root = output_directory / WORK_DIRECTORY / "work" / stem
        self.staging_directory = self.root / "result"
        self.scratch_directory = self.root / "scratch"
        self._replaced_directory = self.root / "replaced"
        self._slide_state_file = self.root / "slide-state"
        self.lock = create_lock(output_directory / WORK_DIRECTORY / "locks" / stem)
        self.corrections_lock = create_lock(
            output_directory / WORK_DIRECTORY / "locks" / f"{stem}.corrections"
        )

    @property
    def is_publishing(self) -> bool:
        """Whether the user's files are being moved from the old result to the new one."""
        return self._replaced_directory.exists()

    def recover(self) -> None:
        """Clean up after an interrupted command. The caller must hold `lock`.

        Only staged scores are retained. Other files are fast to regenerate, and may name a patient
        whom the manifest no longer names.
        """
        if self.is_publishing:
            self._finish_publishing()
        retained = (self._slide_state_file, self.staging_directory / layout.TILE_STORE)
        for path in [*self.root.glob("*"), *self.staging_directory.glob("*")]:
            if path not in (*retained, self.staging_directory):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for directory in (self.result_directory, self.result_directory / WORK_DIRECTORY):
            for path in filter(is_temporary_file, directory.glob(".*.json")):
                path.unlink()

    def start_scoring(self, slide_state: str) -> None:
        """Discard the staged scores, unless they were started in the same `slide_state`."""
        path, content = self._slide_state_file, slide_state.encode()
        if not (path.is_file() and path.read_bytes() == content):
            self.discard()
            self.root.mkdir(parents=True)
            path.write_bytes(content)

    def discard(self) -> None:
        self._slide_state_file.unlink(missing_ok=True)
        if self.root.exists():
            shutil.rmtree(self.root)

    def read_previous_outcome(self) -> Outcome | None:
        """Read the outcome in the slide's result directory. The caller must hold `lock`."""
        self.recover()
        outcome = layout.read_result_outcome(self.result_directory)
        if (
            outcome is None
            and self.result_directory.exists()
            and not _contains_only_results(self.result_directory)
        ):
            raise SlideError(
                f"{self.result_directory} exists and is not a slidemaps result; "
                "choose another output directory"
            )
        return outcome

    def has_matching_backup(self, summary: Summary) -> bool:
        """Return whether the backup summary, written with the report, has the same manifest row."""
        try:
            backup = read_outcome(self.result_directory / layout.BACKUP_SUMMARY)
        except SlideError:
            return False
        return backup is None or _get_manifest_cells(backup) == _get_manifest_cells(summary)

    def publish(self) -> None:
        self.result_directory.parent.mkdir(parents=True, exist_ok=True)
        if self.result_directory.exists():
            self.result_directory.rename(self._replaced_directory)
        self._finish_publishing()

    def _finish_publishing(self) -> None:
        if self.staging_directory.exists():
            self.staging_directory.rename(self.result_directory)
        if self._replaced_directory.exists():
            self._move_user_files()
            # Rename before deleting, because a partly deleted store would look modified by the
            # user.
            self._replaced_directory.rename(self.root / "spent")
        shutil.rmtree(self.root)

    def _move_user_files(self) -> None:
        from slidemaps.results.tile_store import TileStore  # zarr is slow to import

        previous = OutputDirectory(self._replaced_directory)
        OutputDirectory(self.result_directory).merge_manifest(
            previous, exclude=layout.RESERVED_NAMES
        )
        is_rescored = not TileStore.is_same_run(
            self._replaced_directory / layout.TILE_STORE, self.result_directory / layout.TILE_STORE
        )
        self._set_aside_foreign_corrections()
        # Move the user's files first, so that they keep their names.
        for path in sorted(
            self._replaced_directory.iterdir(), key=lambda p: p.name in layout.RESERVED_NAMES
        ):
            is_stale = is_rescored and path.match(layout.EMBEDDINGS.format(model="*"))
            is_replaced = is_stale or path.name in layout.RESERVED_NAMES
            is_disposable = is_replaced and (
                previous.is_unchanged(path.name) or _is_incomplete_store(path)
            )
            if is_disposable or path.name == WORK_DIRECTORY or is_temporary_file(path):
                continue
            if os.path.lexists(self.result_directory / path.name):
                move_to_backup(path, self.result_directory / path.name)
            else:
                path.rename(self.result_directory / path.name)

    def _set_aside_foreign_corrections(self) -> None:
        """Rename corrections that were drawn on another slide, so that `teach` ignores them."""
        corrections = self._replaced_directory / layout.CORRECTIONS
        if not corrections.exists():
            return
        previous, current = map(
            layout.read_result_outcome, (self._replaced_directory, self.result_directory)
        )
        if not (isinstance(previous, Summary) and isinstance(current, Summary)):
            return
        slide = current.provenance.slide
        if is_same_slide(previous, self._replaced_directory, Path(slide.path), slide.fingerprint):
            return
        target = self.result_directory / layout.CORRECTIONS
        log.warning("%s was drawn on the slide that this one replaces, so it is not used.", target)
        move_to_backup(corrections, target)

    def record_failure(self, failure: Outcome, is_in_manifest: bool) -> None:
        """Write `failure`, unless the slide's directory holds a result or unrelated files."""
        try:
            previous = self.read_previous_outcome()
        except SlideError:
            return
        if not isinstance(previous, Summary):
            with self.claim_failure_summary().write(layout.SUMMARY) as path:
                failure.write(path)
        elif is_in_manifest and _get_manifest_cells(previous) != _get_manifest_cells(failure):
            log.warning(
                "%s keeps its previous results, with the previous manifest's values.", self.name
            )

    def claim_failure_summary(self) -> OutputDirectory:
        """Return the slide's directory, adding a failure summary to its file manifest if absent."""
        directory = OutputDirectory(self.result_directory)
        if (
            not directory.has_written(layout.SUMMARY)
            and (self.result_directory / layout.SUMMARY).is_file()
        ):
            directory.record(layout.SUMMARY)
        return directory


def _get_manifest_cells(outcome: Outcome) -> tuple[object, ...]:
    return outcome.patient, outcome.site, outcome.manifest


def _is_incomplete_store(path: Path) -> bool:
    """Return whether `path` is a store that differs from what was written only by lost files."""
    checksums = StoreChecksums(path)
    return not path.is_symlink() and checksums.exists() and checksums.has_only_unchanged_files()


def _contains_only_results(directory: Path) -> bool:
    """Return whether `directory` is empty, or holds only a result whose summary was deleted."""
    names = layout.RESERVED_NAMES
    return directory.is_dir() and all(
        p.name in names or p.name.startswith(".") for p in directory.iterdir()
    )
