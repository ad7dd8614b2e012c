"""Run a batch of slides through their stages.

The stages of each slide are a generator that yields tasks and receives their results.

The task modules are slow to import, so this module refers to them by name or imports them lazily.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from filelock import Timeout

from models.bundle.limitations import log_model_classes
from models.bundle.loader import WEIGHTS_FILE, Bundle, resolve_encoder_weights
from slidemaps.api import Results
from slidemaps.cluster.dispatcher import Dispatcher, Task, TaskGenerator, TaskResult
from slidemaps.cluster.workers import ClusterOptions, DaskWorkers, WorkerRequirements
from slidemaps.console import ProgressBar
from slidemaps.errors import describe_error
from slidemaps.exports.cohort_index import finalize_cohort_table, reserve_cohort_table
from slidemaps.exports.settings import ExportSettings
from slidemaps.output_directory import WORK_DIRECTORY, OutputDirectory
from slidemaps.pipeline.inputs import SlideInput
from slidemaps.pipeline.job import RunSettings, SlideJob
from slidemaps.pipeline.progress import BatchProgress, record_batch
from slidemaps.pipeline.survey import require_slide_models
from slidemaps.pipeline.workspace import Workspace
from slidemaps.results import layout
from slidemaps.results.fingerprint_cache import FileStateCache, FingerprintCache
from slidemaps.results.integrity import DamagedStoreError
from slidemaps.results.summary import MinimalProvenance, Outcome, SlideLocation, Summary
from wsi.errors import SlideError
from wsi.files import compute_fingerprint, get_size_bytes, is_zarr

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Stage = Generator[list[Task], list[TaskResult], Result]
# Hashing a larger slide in this process would leave the workers waiting for tasks.
_MAX_INLINE_HASH_BYTES = 50_000_000
_MAX_SCORING_ATTEMPTS = 2
_TASKS_MODULE = "slidemaps.pipeline.tasks"
_REEXPORT_MODULE = "slidemaps.pipeline.reexport"


def iter_slide_steps(
    slide: SlideInput, settings: RunSettings, output_directory: Path, progress: BatchProgress
) -> TaskGenerator:
    workspace = Workspace(output_directory, slide.name)
    yield from _wait_for_lock(workspace, slide, progress)
    try:
        try:
            summary, is_new = yield from _update_results(slide, settings, workspace, progress)
        except Exception as error:  # any error fails only this slide
            failure = _build_failure(slide, describe_error(error))
            progress.report_outcome(failure, is_new=True)
            workspace.record_failure(failure, slide.is_in_manifest)
        else:
            progress.report_outcome(summary, is_new)
    finally:
        workspace.lock.release()


def _build_failure(slide: SlideInput, cause: str) -> Outcome:
    return Outcome(
        slide=slide.name,
        patient=slide.patient,
        site=slide.site,
        manifest=dict(slide.manifest),
        error=cause if slide.path.name in cause else f"{slide.path}: {cause}",
        provenance=MinimalProvenance(slide=SlideLocation(path=str(slide.path))),
    )


def _wait_for_lock(
    workspace: Workspace, slide: SlideInput, progress: BatchProgress
) -> TaskGenerator:
    while True:
        try:
            workspace.lock.acquire(blocking=False)
        except Timeout:
            progress.log_lock_wait(slide.name)
            yield None
        else:
            return


def _create_job(slide: SlideInput, settings: RunSettings, workspace: Workspace) -> Stage[SlideJob]:
    """Describe the slide's job from the current state of its files."""
    slide.require_readable()
    for path in (slide.path, slide.annotation):
        if path is not None and not path.exists():
            raise SlideError(f"{path} does not exist; check the path")
    cache_entry = FingerprintCache(slide.path)
    if cache_entry.load() or get_size_bytes(slide.path) <= _MAX_INLINE_HASH_BYTES:
        fingerprint = cache_entry.get_fingerprint()
    else:
        [(computed, _)] = yield [Task(compute_fingerprint, (slide.path,))]
        fingerprint = cache_entry.store(computed)
    return SlideJob(
        slide, settings, workspace.staging_directory, fingerprint, cache_entry.stat_hash
    )


def _update_results(
    slide: SlideInput, run_settings: RunSettings, workspace: Workspace, progress: BatchProgress
) -> Stage[tuple[Summary, bool]]:
    """Bring the results up to date. Return the summary, and whether tiles were scored."""
    job = yield from _create_job(slide, run_settings, workspace)
    previous, directory = workspace.read_previous_outcome(), workspace.result_directory
    if not isinstance(previous, Summary):
        workspace.claim_failure_summary()
        settings = job.merge_export_settings(ExportSettings(slide.name))
        return (yield from _compute_results(job, workspace, settings, progress)), True

    changed = job.list_changed_inputs(previous, directory)
    if changed and not run_settings.overwrite:
        raise SlideError(
            f"{directory} holds finished results for another {' and '.join(changed)}; "
            "add --overwrite to replace them, or choose another output directory"
        )
    settings = ExportSettings.from_summary(previous)
    if "slide" in changed:  # a different slide may belong to a different patient
        settings = replace(settings, patient=None, site=None, manifest={})
    settings = job.merge_export_settings(settings)
    if not _is_store_intact(store := directory / layout.TILE_STORE, previous):
        log.warning("%s is damaged or missing; scoring its tiles again.", store)
        return (yield from _compute_results(job, workspace, settings, progress, store)), True
    if changed or (yield from _should_rescore(job, directory, previous, settings)):
        if layout.is_file_manifest_missing(directory):
            arguments = directory, workspace.scratch_directory, previous
            yield [Task(f"{_REEXPORT_MODULE}:restore_file_manifest", arguments)]
        return (yield from _compute_results(job, workspace, settings, progress)), True
    return (yield from _update_exports(job, workspace, previous, settings)), False


def _is_store_intact(store: Path, summary: Summary) -> bool:
    """Verify a store, unless its files are unchanged since it was verified against `summary`."""
    if not is_zarr(store):
        return False
    cache_entry = FileStateCache(store, "stores")
    verified_state = f"{summary.provenance.key}:{summary.threshold}:{summary.min_region_mm2}"
    if cache_entry.load() == verified_state:
        return True
    from slidemaps.results.map_store import MapStore
    from slidemaps.results.tile_store import open_tile_store

    try:
        MapStore(store) if store.name == layout.MAPS else open_tile_store(store)
    except DamagedStoreError:
        return False
    cache_entry.store(verified_state)
    return True


def _should_rescore(
    job: SlideJob, result_directory: Path, previous: Summary, settings: ExportSettings
) -> Stage[bool]:
    """Return whether rescoring with unchanged inputs would improve the results."""
    is_reduced_precision = previous.provenance.precision != "fp32"
    has_labels_within_margin = previous.labels_in_doubt or (
        is_reduced_precision and settings.threshold != previous.threshold
    )
    has_older_scores = any(model.attribution is None for model in previous.provenance.models)
    if job.settings.overwrite and (has_labels_within_margin or has_older_scores):
        return True
    if previous.status != "partial":
        return False
    [(has_recovered, _)] = yield [
        Task(f"{_TASKS_MODULE}:has_recovered_tiles", (job, result_directory / layout.TILE_STORE))
    ]
    return has_recovered


def _update_exports(
    job: SlideJob, workspace: Workspace, previous: Summary, settings: ExportSettings
) -> Stage[Summary]:
    """Export again from the stored scores if a file is missing, or would differ."""
    directory = workspace.result_directory
    is_same_patient = (settings.patient, settings.site) == (previous.patient, previous.site)
    has_current_report = is_same_patient and workspace.has_matching_backup(previous)
    previous = _amend_summary(job, directory, previous, settings)
    expected = layout.RESULT_FILES - ({layout.PARTS} if previous.areas_of == "tiles" else set())
    expected |= layout.RESERVED_NAMES.intersection(OutputDirectory(directory).names)
    has_current_maps = (
        settings.threshold == previous.threshold
        and all((directory / name).exists() for name in expected)
        and _is_store_intact(directory / layout.MAPS, previous)
    )
    if has_current_maps and has_current_report:
        return previous

    from slidemaps.pipeline.reexport import build_staged_exports

    if has_current_maps:  # an edited manifest alone starts no workers or batch jobs
        summary = build_staged_exports(
            workspace.output_directory, workspace.name, previous, settings
        )
    else:
        arguments = workspace.output_directory, workspace.name, previous, settings
        [(summary, _)] = yield [Task(build_staged_exports, arguments)]
    workspace.publish()
    return summary


def _amend_summary(
    job: SlideJob, result_directory: Path, previous: Summary, settings: ExportSettings
) -> Summary:
    """Update the slide's path and additional manifest columns, which no other export shows."""
    summary = previous.model_copy(update={"manifest": settings.manifest}, deep=True)
    if (slide_metadata := summary.provenance.slide).path != str(job.slide.path):
        from slidemaps.pipeline.reexport import record_slide_move

        record_slide_move(result_directory, job.slide.path, job.fingerprint)
        slide_metadata.path, slide_metadata.fingerprint = str(job.slide.path), job.fingerprint
    if repr(summary) != repr(previous):  # unlike `!=`, this sees the order of the columns
        # The backup comes first, so that a kill leaves a summary that is amended again.
        if (result_directory / layout.BACKUP_SUMMARY).exists():
            summary.write(result_directory / layout.BACKUP_SUMMARY)
        if (result_directory / layout.SUMMARY).exists():
            with OutputDirectory(result_directory).amend(layout.SUMMARY) as path:
                summary.write(path)
    return summary


def _compute_results(
    job: SlideJob,
    workspace: Workspace,
    settings: ExportSettings,
    progress: BatchProgress,
    damaged_store: Path | None = None,
) -> Stage[Summary]:
    """Score the slide and publish its results, unless its files changed in the meantime."""
    for _ in range(_MAX_SCORING_ATTEMPTS):
        workspace.start_scoring(job.stat_hash)
        summary = yield from _build_staged_results(job, settings, progress, damaged_store)
        current = yield from _create_job(job.slide, job.settings, workspace)
        if (current.fingerprint, current.stat_hash) == (job.fingerprint, job.stat_hash):
            workspace.publish()
            return summary
        workspace.discard()
        if current.key != job.key:
            break
        job = current  # a touch cannot be distinguished from a write that was undone
    raise SlideError(f"{job.slide.path} changed while it was being read; run it again")


def _build_staged_results(
    job: SlideJob, settings: ExportSettings, progress: BatchProgress, damaged_store: Path | None
) -> Stage[Summary]:
    started, threshold = time.perf_counter(), settings.threshold
    # A worker that would be idle during tissue detection loads its models instead.
    planning = yield [
        Task(f"{_TASKS_MODULE}:plan_slide", (job, damaged_store)),
        Task(f"{_TASKS_MODULE}:load_models", (job.settings,)),
    ]
    [(plan, plan_seconds)] = [task for task in planning if task.value is not None]
    progress.add_planned_tiles(sum(plan.blocks.values()))
    scoring = yield [
        Task(f"{_TASKS_MODULE}:score_block", (job, block, threshold), tile_count)
        for block, tile_count in plan.blocks.items()
    ]
    stitching = yield [
        Task(f"{_TASKS_MODULE}:write_map_chunk", (job.directory, chunk, threshold))
        for chunk in plan.chunks
    ]
    seconds = {
        "tissue": plan_seconds,
        "score": sum(task.seconds for task in scoring),
        "stitch": sum(task.seconds for task in stitching),
        "elapsed_before_export": time.perf_counter() - started,
    }
    [(summary, _)] = yield [
        Task(f"{_TASKS_MODULE}:finish_slide", (job.directory, plan.chunks, settings, seconds))
    ]
    return summary


def prepare_batch(
    slides: list[SlideInput], output_directory: Path, settings: RunSettings, inputs: list[Path]
) -> None:
    """Check that the batch can start, and record its slides."""
    require_slide_models(settings.bundles)
    log_model_classes(bundle.card for bundle in settings.bundles)
    reserve_cohort_table(
        output_directory, inputs, has_patients=any(slide.patient for slide in slides)
    )
    record_batch(output_directory, slides)


def run_batch(
    slides: list[SlideInput],
    output_directory: Path,
    settings: RunSettings,
    cluster_options: ClusterOptions,
    progress: bool,
) -> Results:
    workers = DaskWorkers(
        cluster_options,
        WorkerRequirements(
            functools.partial(_prepare_local_device, settings),
            sum(map(_get_weights_size, settings.bundles)),
        ),
        output_directory / WORK_DIRECTORY,
    )
    with ProgressBar("tiles", progress) as bar:
        tracker = BatchProgress(output_directory, len(slides), bar)
        try:
            with contextlib.closing(workers):
                steps = (
                    iter_slide_steps(slide, settings, output_directory, tracker) for slide in slides
                )
                Dispatcher(workers, settings.task_timeout_s, tracker.add_scored_tiles).run(steps)
        finally:
            finalize_cohort_table(output_directory)
    return Results([tracker.results[slide.name] for slide in slides])


def _get_weights_size(bundle: Bundle) -> int:
    path = (
        resolve_encoder_weights(bundle) if bundle.card.encoder else bundle.directory / WEIGHTS_FILE
    )
    return path.stat().st_size


def _prepare_local_device(settings: RunSettings) -> str:
    """Compile the models before this machine's workers start."""
    device, _ = settings.resolve_device_and_precision()
    return device
