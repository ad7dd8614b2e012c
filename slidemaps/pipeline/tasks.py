"""The tasks that workers run for a slide: plan, score, stitch and export.

Tasks are idempotent and return little data. Between tasks, a worker caches its models, its
stores, and one open slide per thread.
"""

import datetime
import functools
import os
import shutil
import threading
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np

from explain.gpu.client import get_client
from explain.runtime.graph_cache import HAS_OPENVINO
from explain.scorer import Scorer
from models.bundle.card import Precision
from models.bundle.loader import make_unique_names
from models.filesystem import is_temporary_file
from slidemaps.cluster.preload import THREADS_VARIABLE
from slidemaps.exports.settings import ExportSettings
from slidemaps.exports.slide_export import write_exports
from slidemaps.output_directory import OutputDirectory
from slidemaps.pipeline.job import RunSettings, SlideJob, SlidePlan
from slidemaps.pipeline.survey import Survey, read_for_scoring, survey_slide
from slidemaps.results import layout
from slidemaps.results.integrity import DamagedStoreError
from slidemaps.results.map_store import MapStore, find_tissue_chunks, stitch_chunk
from slidemaps.results.run_record import RunRecord
from slidemaps.results.summary import ModelRecord, Summary
from slidemaps.results.tile_store import TileStore, open_unverified_tile_store
from tiling.grid import GPU_BLOCK_SIDE_PX, Block, TileStatus, count_tiles_by_block
from wsi.errors import SlideError
from wsi.geometry import Pixels
from wsi.slide import Resampler, Slide, read_thumbnail, resample_crops

_scorer_lock = threading.Lock()
_scorers: dict[object, Scorer] = {}
_thread_state = threading.local()

_SCORING_PACKAGES = (
    "slidemaps",
    "torch",
    "timm",
    "onnxruntime",
    *(["openvino"] if HAS_OPENVINO else []),
    "openslide-python",
    "tifffile",
    "pydicom",
    "pillow",
)
_PREVIEW_SIDE_PX = 900
_PREVIEW_MARGIN = 0.04


def get_scorer(settings: RunSettings, precision: Precision) -> Scorer:
    device = settings.get_local_device()
    key = (tuple(bundle.identity for bundle in settings.bundles), device, precision)
    with _scorer_lock:
        if key not in _scorers:
            _scorers.clear()  # a long-lived cluster must not accumulate models
            thread_count = int(os.environ.get(THREADS_VARIABLE, 1))
            _scorers[key] = Scorer(settings.bundles, device, precision, thread_count)
        return _scorers[key]


def get_resampler(settings: RunSettings) -> Resampler:
    device = settings.get_local_device()
    return resample_crops if device == "cpu" else get_client(device).resample_crops


def open_slide(job: SlideJob, resampler: Resampler = resample_crops) -> Slide:
    key = (job.slide, job.fingerprint, job.stat_hash)
    if getattr(_thread_state, "key", None) != key:
        cv2.setNumThreads(1)  # the other cores belong to the other workers
        if hasattr(_thread_state, "key"):
            _thread_state.slide.close()
            del _thread_state.key, _thread_state.slide
        _thread_state.slide = job.slide.open()
        _thread_state.key = key
    _thread_state.slide.resampler = resampler
    return _thread_state.slide


def get_tile_store(job: SlideJob) -> TileStore:
    """Return the job's cached store. Opening its arrays takes as long as writing a block."""
    directory = job.directory / layout.TILE_STORE
    return _open_cached_store(directory, TileStore.read_record_bytes(directory))


@functools.lru_cache(maxsize=2)
def _open_cached_store(directory: Path, record: bytes) -> TileStore:
    """Open a store. `record` is part of the cache key, and changes when a slide is restarted."""
    return open_unverified_tile_store(directory)


def plan_slide(job: SlideJob, damaged_store: Path | None = None) -> SlidePlan:
    """Resume the staged scores, or else the intact blocks of `damaged_store`, or start anew."""
    directory = job.directory / layout.TILE_STORE
    tile_store = _open_resumable_store(job, directory)
    if not tile_store and damaged_store and (source := _open_resumable_store(job, damaged_store)):
        _delete_staged_files(job)
        tile_store = source.copy_to(directory)
    blocks = tile_store.discard_damaged_files() if tile_store else {}
    if tile_store is None or has_recovered_tiles(job, directory):
        tile_store = _initialize_tile_store(job)
        blocks = tile_store.count_planned_tiles()
    elif tile_store.record.source.path != job.slide.path:
        tile_store.write_record(tile_store.record.replace_source(job.slide.path, job.fingerprint))
    MapStore.create(job.directory / layout.MAPS, tile_store.record)
    return SlidePlan(blocks, find_tissue_chunks(tile_store))


def _open_resumable_store(job: SlideJob, directory: Path) -> TileStore | None:
    try:
        store = open_unverified_tile_store(directory)
    except DamagedStoreError:
        return None
    _, precision = job.settings.resolve_device_and_precision()
    expected = job.key, precision, _get_package_versions()
    is_same_job = (store.record.key, store.record.precision, store.record.versions) == expected
    return store if is_same_job and store.has_intact_plan() else None


def _delete_staged_files(job: SlideJob) -> None:
    # Delete the record first, so that a partly deleted store does not look resumable.
    TileStore.invalidate(job.directory / layout.TILE_STORE)
    shutil.rmtree(job.directory, ignore_errors=True)


def has_recovered_tiles(job: SlideJob, store_directory: Path) -> bool:
    """Return whether a previously unreadable tile can now be read, as after a network error.

    The error may also have corrupted the tissue mask, so such a slide is processed from the start.
    """
    tile_store = open_unverified_tile_store(store_directory)
    unreadable = tile_store.read_status() == TileStatus.UNREADABLE
    for block in count_tiles_by_block(unreadable, tile_store.block_side):
        positions = block.get_positions(unreadable[block.window])
        _, status = read_for_scoring(tile_store.record.source, open_slide(job), *positions)
        if (status != TileStatus.UNREADABLE).any():
            return True
    return False


def _get_sparse_origin_notes(slide: Slide) -> list[str]:
    if not (origin := slide.reader.sparse_origin):
        return []
    return [
        f"QuPath 0.8 crops this sparse TIFF at {tuple(origin)}, and earlier versions do not. With "
        f"0.8 or later, open the GeoJSON files in {layout.QUPATH_08}/."
    ]


@functools.cache
def _get_package_versions() -> dict[str, str]:
    return {package: version(package) for package in _SCORING_PACKAGES}


def _initialize_tile_store(job: SlideJob) -> TileStore:
    bundles, slide = job.settings.bundles, open_slide(job)
    slide_survey = survey_slide(
        job.slide, slide, [bundle.card for bundle in bundles], job.settings.overlap
    )
    preview, preview_box_px = _render_preview(slide, slide_survey)
    device, precision = job.settings.resolve_device_and_precision()
    record = RunRecord(
        key=job.key,
        source=slide_survey.source
        if device == "cpu"
        else replace(slide_survey.source, block_px=GPU_BLOCK_SIDE_PX),
        fingerprint=job.fingerprint,
        reader=slide.reader.name,
        qupath_origin=slide.reader.qupath_origin,
        sparse_origin=slide.reader.sparse_origin,
        scenes=slide.reader.scenes,
        preview_box_px=preview_box_px,
        tissue_step_px=slide_survey.tissue.thumbnail.step,
        models=[
            ModelRecord.from_bundle(bundle, name)
            for bundle, name in zip(bundles, make_unique_names(bundles), strict=True)
        ],
        precision=precision,
        options=job.options,
        versions=_get_package_versions(),
        warnings=slide_survey.warnings + _get_sparse_origin_notes(slide),
        has_ood_stain=slide_survey.has_ood_stain,
        mapped_on=datetime.date.today(),
    )
    if job.read_options() != job.options:
        raise SlideError("its annotation file changed while it was being read; run it again")
    _delete_staged_files(job)
    embedding_sizes = get_scorer(job.settings, precision).embedding_sizes
    directory = job.directory / layout.TILE_STORE
    return TileStore.create(
        directory,
        record,
        slide_survey.planned,
        slide_survey.tissue.tissue,
        preview,
        embedding_sizes,
        slide_survey.roi,
    )


def _render_preview(slide: Slide, slide_survey: Survey) -> tuple[Pixels, tuple[int, int, int, int]]:
    """Return an image of the tiled part of the slide, and its box in level-0 pixels."""
    low, high = np.array([0, 0]), np.array(slide.size)
    if slide_survey.planned.any():
        rows, columns = np.nonzero(slide_survey.planned)
        boxes = slide_survey.source.grid.get_boxes(rows, columns)
        low, high = boxes[:, :2].min(axis=0), (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    margin = _PREVIEW_MARGIN * (high - low).max()
    thumbnail = slide_survey.tissue.thumbnail
    finest_um = np.multiply(slide.size, slide.spacing).max() / _PREVIEW_SIDE_PX
    if finest_um < thumbnail.spacing.x / 2:  # reading a small slide at higher resolution is cheap
        thumbnail = read_thumbnail(slide, finest_um)
    left, top = np.maximum(0, (low - margin) // thumbnail.step).astype(int)
    right, bottom = np.ceil((high + margin) / thumbnail.step).astype(int)
    crop = thumbnail.pixels[top:bottom, left:right]
    extent_um = np.multiply(crop.shape[1::-1], thumbnail.spacing)
    width, height = np.maximum(1, np.round(extent_um * _PREVIEW_SIDE_PX / extent_um.max())).astype(
        int
    )
    interpolation = cv2.INTER_AREA if width < crop.shape[1] else cv2.INTER_CUBIC
    box = np.array([left, top, *crop.shape[1::-1]]) * np.tile(thumbnail.step, 2)
    return np.asarray(
        cv2.resize(crop, (width, height), interpolation=interpolation), np.uint8
    ), tuple(box.tolist())


def load_models(settings: RunSettings) -> None:
    _, precision = settings.resolve_device_and_precision()
    get_scorer(settings, precision)


def score_block(job: SlideJob, block: Block, threshold: float) -> None:
    store = get_tile_store(job)
    status = store.get_array("planned")[block.window]
    is_planned = status == TileStatus.OK
    slide = open_slide(job, get_resampler(job.settings))
    tiles, status[is_planned] = read_for_scoring(
        store.record.source, slide, *block.get_positions(is_planned)
    )
    scorer = get_scorer(job.settings, store.record.precision)
    store.write_block(block, status, scorer(tiles, threshold) if len(tiles) else None)


def write_map_chunk(directory: Path, chunk: Block, threshold: float) -> None:
    images = stitch_chunk(
        open_unverified_tile_store(directory / layout.TILE_STORE), chunk, threshold
    )
    MapStore(directory / layout.MAPS, is_finished=False).write_chunk(chunk, images)


def finish_slide(
    directory: Path, chunks: list[Block], settings: ExportSettings, seconds: dict[str, float]
) -> Summary:
    if not open_unverified_tile_store(directory / layout.TILE_STORE).is_intact():
        raise SlideError(
            f"scores of {settings.slide} are missing; all workers must share the output directory"
        )
    # Remove temporary files, including zarr's, that a killed worker left behind.
    for path in list(directory.rglob("*.part*")):
        if is_temporary_file(path) or path.suffix == ".partial":
            path.unlink()
    summary, file_manifest = (
        write_exports(directory, chunks, settings, seconds),
        OutputDirectory(directory),
    )
    for name in sorted(layout.RESERVED_NAMES):
        if (directory / name).exists():
            file_manifest.record(name)
    summary.write(directory / layout.BACKUP_SUMMARY)
    return summary
