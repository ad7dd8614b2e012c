"""The viewer's cache of open results, which is refreshed when a run or an export changes them."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models.bundle.class_labels import ClassLabelMapping
from models.bundle.loader import Bundle
from models.errors import ModelError
from slidemaps.analysis.slide_map import SlideMap
from slidemaps.api import Results, SlideResult, open_results
from slidemaps.corrections.session import (
    FinetuneSession,
    RescoredTiles,
    SessionState,
    compute_version,
    has_embeddings,
)
from slidemaps.errors import NotFoundError, StaleVersionError, describe_error
from slidemaps.output_directory import PathLike
from slidemaps.pipeline.workspace import Workspace
from slidemaps.results import layout
from slidemaps.results.integrity import DamagedStoreError
from slidemaps.results.layout import find_model
from slidemaps.results.map_store import MapStore
from slidemaps.results.tile_store import open_tile_store
from slidemaps.validation.ground_truth import Case, find_cases
from slidemaps.viewer.annotations import CorrectionsFile, TileIndex
from slidemaps.viewer.deep_zoom import DeepZoomImage, MapView
from wsi.errors import SlideError

BASE_VERSION = ""  # the fine-tuning version of a map scored by the base model
_MAX_CACHED_MAPS = 4

_MAX_OPEN_SLIDES = 4


def compute_result_version(directory: Path) -> str:
    stores = (directory / layout.MAPS, directory / layout.TILE_STORE)
    return compute_version([directory / layout.SUMMARY, *stores])


def get_run_directory(result: SlideResult) -> Path:
    """Return the run's output directory. A slide name may contain subdirectories."""
    parts = Path(result.outcome.slide).parts
    matches_name = result.directory.parts[-len(parts) :] == parts
    return result.directory.parents[len(parts) - 1 if matches_name else 0]


class SlideView:
    """One version of one slide's results, opened for the viewer."""

    def __init__(
        self,
        result: SlideResult,
        version: str,
        slide_directory: Path | None,
        get_session: Callable[[SlideResult], FinetuneSession],
    ) -> None:
        self.result, self.summary, self.version = result, result.finished_summary, version
        if not (result.directory / layout.TILE_STORE).is_dir():
            raise SlideError(f"{result.directory} has no {layout.TILE_STORE}; run the slide again")
        self.tile_store = open_tile_store(result.directory / layout.TILE_STORE)
        self.image = DeepZoomImage(self.tile_store, self.summary.slide, slide_directory)
        self.notices = list(self.image.notices)
        self.run_directory = get_run_directory(result)
        workspace = Workspace(
            self.run_directory, result.directory.relative_to(self.run_directory).as_posix()
        )
        self.corrections = CorrectionsFile(
            result.directory, workspace, self.tile_store.record.extent
        )
        self.map_store = self._open_map_store()
        self.session: FinetuneSession | None = None
        self.session_error: str | None = None
        try:
            self.session = get_session(result)
        except (SlideError, ModelError) as error:
            self.session_error = describe_error(error)
        self._map_lock = threading.Lock()
        self._rescored: dict[str, RescoredTiles] = {}  # by version
        self._get_cached_map_view = functools.lru_cache(_MAX_CACHED_MAPS)(self._build_map_view)

    def _open_map_store(self) -> MapStore | None:
        try:
            return MapStore(self.result.directory / layout.MAPS)
        except (OSError, DamagedStoreError):
            self.notices.append(
                f"{layout.MAPS} is gone or damaged, so there are no heatmaps; `slidemaps export` "
                "makes it again."
            )
            return None

    def require_version(self, version: str) -> None:
        """Raise if `version` is stale: stores are read by path, and may now hold a newer result."""
        if not version == self.version == compute_result_version(self.result.directory):
            raise StaleVersionError

    @functools.cached_property
    def _stored_map(self) -> SlideMap:
        stored = SlideMap.from_store(
            self.tile_store, self.summary.threshold, self.summary.min_region_mm2
        )
        # zarr reads a missing chunk as fill values, which would render as unlabeled tissue.
        if np.isfinite(stored.table.p_malignant).sum() != self.summary.tiles["ok"]:
            raise SlideError(
                f"{self.tile_store.directory} is damaged; run the slide again with --overwrite"
            )
        return stored

    @functools.cached_property
    def tile_index(self) -> TileIndex:
        return TileIndex(self._stored_map.table)

    def rescore_tiles(self, session_state: SessionState) -> str:
        """Score the slide with the fine-tuned heads, and return the version that names that map."""
        if self.session is None or session_state.fit is None or not self.summary.tiles["ok"]:
            return BASE_VERSION
        with self._map_lock:
            if session_state.version not in self._rescored:
                rescored = self.session.rescore_slide(self.result, session_state.fit)
                self._rescored = dict(
                    [*self._rescored.items(), (session_state.version, rescored)][-_MAX_CACHED_MAPS:]
                )
        return session_state.version

    def has_scores(self, finetune_version: str) -> bool:
        return finetune_version == BASE_VERSION or finetune_version in self._rescored

    def get_map_view(self, threshold: float, finetune_version: str) -> MapView:
        with self._map_lock:
            return self._get_cached_map_view(threshold, finetune_version)

    def _build_map_view(self, threshold: float, finetune_version: str) -> MapView:
        stored = self._stored_map
        if finetune_version == BASE_VERSION and threshold == self.summary.threshold:
            return MapView(stored, self.summary, self.map_store)
        if not self.has_scores(finetune_version):
            raise StaleVersionError
        table, warnings = self._rescored.get(finetune_version, (stored.table, []))
        slide_map = SlideMap(table.copy_with(threshold), stored.areas, stored.min_region_mm2)
        return MapView(slide_map, slide_map.build_summary(self.summary), self.map_store, warnings)


@dataclass(frozen=True)
class SlideListing:
    version: str
    results: Results
    cases: dict[str, Case]  # keyed by the slide name in the URL


class CohortState:
    def __init__(
        self,
        run_directory: Path,
        slide_directory: Path | None,
        annotations: PathLike | None,
        base_bundles: Sequence[Bundle],
    ) -> None:
        """`base_bundles` are fine-tuned instead of a run's models, if their embeddings match."""
        self._run_directory, self._slide_directory, self._annotations = (
            run_directory.absolute(),
            slide_directory,
            annotations,
        )
        self._base_bundles, self._watched_paths = base_bundles, list[Path]()
        self._listing_lock = threading.Lock()
        # One lock per slide, so that a slide that opens slowly does not block the others.
        self._opening_locks = defaultdict[str, threading.Lock](threading.Lock)
        self._open_cached_view = functools.lru_cache(_MAX_OPEN_SLIDES)(self._open_view)
        self._sessions: dict[tuple[str, ...], FinetuneSession] = {}
        self._listing = self._read_listing()
        if base_bundles and not any(
            has_embeddings(result, base_bundles) for result in self._listing.results
        ):
            names = " and ".join(base.card.name for base in base_bundles)
            raise SlideError(
                f"no slide of {run_directory} has the embeddings of {names}; omit --model"
            )

    def refresh_listing(self, force: bool = False) -> SlideListing:
        with self._listing_lock:
            if force or compute_version(self._watched_paths) != self._listing.version:
                self._listing = self._read_listing()
            return self._listing

    def _read_listing(self) -> SlideListing:
        version = compute_version(self._watched_paths)  # first, to detect concurrent changes
        results = open_results(self._run_directory)
        self._watched_paths = [
            self._run_directory / layout.COHORT_TABLE,
            *sorted({self._run_directory, *(result.directory.parent for result in results)}),
            *(result.directory / layout.SUMMARY for result in results),
        ]
        cases = find_cases(results, self._annotations, None, ClassLabelMapping())
        # Escape file names that are not valid Unicode: they cannot round-trip through a URL.
        names = (result.name.encode(errors="backslashreplace").decode() for result in results)
        return SlideListing(version, results, dict(zip(names, cases, strict=True)))

    def get_case(self, name: str) -> Case:
        """Return a slide's case from the cached listing."""
        if name not in self._listing.cases:
            raise NotFoundError(f"there is no slide {name} in {self._run_directory}")
        return self._listing.cases[name]

    def get_view(self, name: str) -> SlideView:
        directory = self.get_case(name).result.directory
        with self._opening_locks[name]:
            return self._open_cached_view(name, compute_result_version(directory))

    def try_get_view(self, name: str) -> SlideView | None:
        try:
            return self.get_view(name)
        except (SlideError, OSError):
            return None

    def _open_view(self, name: str, version: str) -> SlideView:
        listed_result = self.get_case(name).result
        outcome = layout.read_slide_outcome(
            listed_result.directory.parent, listed_result.directory.name
        )
        result = SlideResult(listed_result.directory, outcome, listed_result.name)
        return SlideView(result, version, self._slide_directory, self._get_session)

    def _get_session(self, result: SlideResult) -> FinetuneSession:
        """Return the session that all slides of a model share, so one annotation updates all."""
        if result.finished_summary.areas_of == "tiles":
            raise SlideError("results of format 1 keep no embeddings; `run --overwrite` adds them")
        base_bundles = (
            self._base_bundles
            if has_embeddings(result, self._base_bundles)
            else _find_result_bundles(result)
        )
        key = tuple(base.identity for base in base_bundles)
        return self._sessions.setdefault(key, FinetuneSession(base_bundles))


def _find_result_bundles(result: SlideResult) -> list[Bundle]:
    bundles = []
    for record in result.finished_summary.provenance.models:
        if (bundle := find_model(get_run_directory(result), record)) is None:
            raise ModelError(
                f"{record.name}, which mapped this slide, has moved or changed; pass it to "
                "`slidemaps view` with --model"
            )
        bundles.append(bundle)
    return bundles
