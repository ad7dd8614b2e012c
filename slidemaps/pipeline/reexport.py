"""Regenerate the maps and exports of finished slides from their stored scores, without a model."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

from models.errors import require_extra
from slidemaps.api import Results, SlideResult, open_results
from slidemaps.errors import describe_error
from slidemaps.exports.cohort_index import finalize_cohort_table, reserve_cohort_table
from slidemaps.exports.feature_directories import write_feature_directories
from slidemaps.exports.settings import ExportSettings
from slidemaps.exports.slide_export import write_format_2_hot_spots
from slidemaps.output_directory import OutputDirectory, hash_content
from slidemaps.pipeline.progress import log_outcome
from slidemaps.pipeline.tasks import finish_slide, write_map_chunk
from slidemaps.pipeline.workspace import Workspace, finish_interrupted_publications
from slidemaps.results import layout
from slidemaps.results.integrity import CHECKSUM_DIRECTORY, StoreChecksums, has_only_store_files
from slidemaps.results.map_store import MapStore, find_tissue_chunks
from slidemaps.results.summary import Outcome, Summary
from slidemaps.results.tile_store import open_tile_store
from wsi.errors import SlideError

log = logging.getLogger(__name__)


def rebuild_exports(
    result_directory: Path, staging_directory: Path, previous: Summary, settings: ExportSettings
) -> Summary:
    """Build a slide's files in `staging_directory` from the scores in `result_directory`."""
    source = open_tile_store(result_directory / layout.TILE_STORE)
    shutil.rmtree(staging_directory, ignore_errors=True)
    tile_store = source.copy_to(staging_directory / layout.TILE_STORE)
    MapStore.create(staging_directory / layout.MAPS, tile_store.record)
    chunks = find_tissue_chunks(tile_store)
    for chunk in chunks:
        write_map_chunk(staging_directory, chunk, settings.threshold)
    return finish_slide(staging_directory, chunks, settings, previous.seconds)


def build_staged_exports(
    output_directory: Path, name: str, previous: Summary, settings: ExportSettings
) -> Summary:
    """Build the files that `Workspace.publish` will replace a slide's results with."""
    workspace = Workspace(output_directory, name)
    directory = workspace.result_directory
    if layout.is_file_manifest_missing(directory):
        restore_file_manifest(directory, workspace.scratch_directory, previous)
    return rebuild_exports(directory, workspace.staging_directory, previous, settings)


def restore_file_manifest(
    result_directory: Path, scratch_directory: Path, previous: Summary
) -> None:
    """Rebuild a missing file manifest by exporting again and recording the files that match."""
    settings = ExportSettings.from_summary(previous)
    rebuilt = rebuild_exports(result_directory, scratch_directory, previous, settings)
    if not StoreChecksums(result_directory / layout.MAPS).exists():  # exported in format 1 or 2
        chunks = find_tissue_chunks(open_tile_store(scratch_directory / layout.TILE_STORE))
        write_format_2_hot_spots(scratch_directory, chunks, settings.hot_spot_level)
        shutil.rmtree(scratch_directory / layout.MAPS / CHECKSUM_DIRECTORY)
    directory = OutputDirectory(result_directory)
    for name in layout.RESERVED_NAMES - {layout.TILE_STORE}:
        old, new = result_directory / name, scratch_directory / name
        if old.exists() and new.exists() and hash_content(old) == hash_content(new):
            directory.record(name)
    partial = previous.model_dump(exclude_unset=True, exclude={"format_version", "seconds"})
    if (result_directory / layout.SUMMARY).is_file() and _is_subset(partial, rebuilt.to_dict()):
        directory.record(layout.SUMMARY)
    if has_only_store_files(result_directory / layout.TILE_STORE):
        directory.record(layout.TILE_STORE)
    shutil.rmtree(scratch_directory)


def _is_subset(partial: Any, complete: Any) -> bool:
    """Return whether `complete`, which may be in a newer format, has every value of `partial`."""
    if isinstance(partial, dict) and isinstance(complete, dict):
        return all(
            key in complete and _is_subset(value, complete[key]) for key, value in partial.items()
        )
    if isinstance(partial, list) and isinstance(complete, list):
        return len(partial) == len(complete) and all(map(_is_subset, partial, complete))
    return partial == complete


def record_slide_move(result_directory: Path, path: Path, fingerprint: str) -> None:
    """Record the slide's new path in its tile store, for the viewer, the report and reviews."""
    directory, tile_store = (
        OutputDirectory(result_directory),
        open_tile_store(result_directory / layout.TILE_STORE),
    )
    was_unchanged = directory.is_unchanged(layout.TILE_STORE)
    tile_store.write_record(tile_store.record.replace_source(path, fingerprint))
    if was_unchanged:
        directory.record(layout.TILE_STORE)


def export_batch(output_directory: Path, embeddings: bool, **overrides: float | None) -> Results:
    root, changes = (
        output_directory.resolve(),
        {name: v for name, v in overrides.items() if v is not None},
    )
    if layout.is_slide_result(root):
        raise SlideError(
            f"{output_directory} is one slide's directory; pass the output directory above it"
        )
    if embeddings:
        require_extra("encoders", "h5py", "--embeddings")
    finish_interrupted_publications(root)
    previous = open_results(root)
    reserve_cohort_table(root)
    results: list[SlideResult] = []
    try:
        for result in previous:
            results.append(_export_slide(root, result, changes, embeddings))
    except KeyboardInterrupt:
        log.warning(
            "Only %d of %d slides have the new settings; run the same command again.",
            len(results), len(previous),
        )  # fmt: skip
        raise
    finally:
        finalize_cohort_table(root)
    if embeddings:
        write_feature_directories(root)
    return Results(results)


def _export_slide(
    output_directory: Path, result: SlideResult, changes: dict[str, Any], embeddings: bool
) -> SlideResult:
    if result.status == "failed":
        log.error("%s has nothing to export, since its run failed: %s", result.name, result.error)
        return result
    if result.outcome.slide != result.name:
        log.warning("%s is left as it is, since it was renamed or copied.", result.name)
        return result
    workspace = Workspace(output_directory, result.name)
    try:
        with workspace.lock:
            current = workspace.read_previous_outcome()  # a run may have replaced it meanwhile
            previous = current if isinstance(current, Summary) else result.finished_summary
            if embeddings:
                from slidemaps.exports.embeddings import write_embeddings  # HDF5 is slow to load

                write_embeddings(workspace.result_directory, result.name)
            settings = dataclasses.replace(ExportSettings.from_summary(previous), **changes)
            outcome: Outcome = build_staged_exports(
                output_directory, result.name, previous, settings
            )
            workspace.publish()
    except Exception as error:  # any error fails only this slide
        cause = (
            f"{result.name} could not be exported, and keeps its settings: {describe_error(error)}"
        )
        outcome = Outcome(slide=result.name, error=cause)
    log_outcome(outcome)
    if isinstance(outcome, Summary) and outcome.pieces is None:
        log.warning(
            "%s has no %s, since results of format 1 keep no tissue mask; `run --overwrite` maps "
            "it again.", result.name, layout.PARTS,
        )  # fmt: skip
    return SlideResult(result.directory, outcome)
