"""Incremental fine-tuning for the viewer, which rereads only slides whose annotations changed.

The heads equal those of `slidemaps teach OUT --no-slide-labels`.
"""

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.bundle.class_labels import ClassLabelMapping
from models.bundle.loader import Bundle
from models.bundle.reference_embeddings import create_ood_scorer
from models.errors import ModelError
from models.finetuning.head import Head
from models.threads import limit_blas_threads
from slidemaps.analysis.tile_table import TileTable
from slidemaps.api import Results, SlideResult
from slidemaps.corrections.finetuning import (
    EnsembleFit,
    FinetuneSettings,
    fit_heads,
    require_finetunable,
)
from slidemaps.corrections.model_writer import FinetuneWriter
from slidemaps.corrections.report import (
    Suggestion,
    Taught,
    choose_suggestions,
    find_candidates,
    format_tumor_loss_warning,
    has_tumor_loss,
)
from slidemaps.corrections.sources import Sources, TileBudget, collect_slide, has_label_sources
from slidemaps.corrections.training_set import (
    StoredSlide,
    TileIndices,
    TrainingSet,
    get_encoder_hash,
    merge_model_labels,
)
from slidemaps.errors import describe_error
from slidemaps.results import layout
from slidemaps.results.layout import hash_text
from slidemaps.results.summary import Summary
from slidemaps.validation.ground_truth import Case, find_cases
from wsi.errors import SlideError

_SUGGESTION_COUNT = 12
_NO_TILES = np.empty(0, np.intp)
_CACHED_SLIDES = 2  # whose embeddings stay in memory
_WATCHED_FILES = (layout.SUMMARY, layout.CORRECTIONS, layout.REGIONS)


def compute_version(paths: Iterable[Path]) -> str:
    """Return a hash that changes when any of `paths` is written, replaced or removed."""
    return hash_text(repr(list(map(_get_file_signature, paths))), 16)


def _get_file_signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class SessionState:
    """The outcome of fine-tuning on one version of the annotations."""

    version: str
    fit: EnsembleFit | None  # None without samples, or after an error
    warnings: Sequence[str] = ()
    problem: str | None = None


class RescoredTiles(NamedTuple):
    table: TileTable
    warnings: Sequence[str]


def has_embeddings(result: SlideResult, bases: Sequence[Bundle]) -> bool:
    if not isinstance(summary := result.outcome, Summary) or summary.areas_of == "tiles":
        return False  # it failed, or is of format 1
    encoder_hashes = list(map(get_encoder_hash, summary.provenance.models))
    return encoder_hashes == [get_encoder_hash(base.card) for base in bases]


class FinetuneSession:
    """A thread-safe session. `results` is always every slide that may have annotations."""

    def __init__(self, bases: Sequence[Bundle]) -> None:
        require_finetunable(bases)
        self.bases = bases
        label_mapping = merge_model_labels(ClassLabelMapping(), bases)
        self.settings = FinetuneSettings(
            label_mapping, suggestion_count=_SUGGESTION_COUNT, progress=False
        )
        self._lock = threading.Lock()  # never taken inside `limit_blas_threads`' lock
        self._slide_cache: dict[tuple[Path, str], StoredSlide] = {}
        # Both are keyed by directory, and store the version that they were computed from.
        self._has_labels: dict[Path, tuple[str, bool]] = {}
        self._sample_cache: dict[Path, tuple[tuple[str, TileBudget], TrainingSet]] = {}
        self._heads: dict[int, Head] = {}  # read from the weights once
        self._state = SessionState("", None)
        self._get_cases = functools.lru_cache(1)(self._find_cases)

    def _find_cases(self, results: Results) -> list[Case]:
        usable = Results(
            [slide_result for slide_result in results if has_embeddings(slide_result, self.bases)]
        )
        cases = find_cases(usable, None, None, self.settings.label_mapping)
        return [replace(case, label=None, ground_truth=None) for case in cases]

    def get_version(self, results: Results) -> str:
        return _combine_versions(*self._list_inputs(results))

    def _list_inputs(self, results: Results) -> tuple[list[tuple[Case, str]], TileBudget]:
        """Return the slides that affect the fit, each with the version of its files."""
        cases, needs_fallback = (
            self._get_cases(results),
            TrainingSet(self.bases).needs_fallback_references,
        )
        used, labeled_count = [], 0
        for case in cases:
            directory = case.result.directory
            version = compute_version(directory / name for name in _WATCHED_FILES)
            if self._has_labels.get(directory, [None])[0] != version:
                self._has_labels[directory] = version, has_label_sources(case)
            labeled_count += (has_labels := self._has_labels[directory][1])
            if has_labels or needs_fallback:
                used.append((case, version))
        budget = TileBudget.from_counts(len(cases), labeled_count)
        budget = budget if needs_fallback else budget._replace(fallback_references=0)
        return used if labeled_count else [], budget

    def get_state(self, results: Results) -> SessionState:
        with self._lock:
            used, budget = self._list_inputs(results)
            if (version := _combine_versions(used, budget)) != self._state.version:
                training_set = TrainingSet(self.bases, logs_warnings=False)
                try:
                    for case, file_version in used:
                        training_set.extend(self._get_training_set(case, file_version, budget))
                    fit = (
                        fit_heads(training_set, self.settings) if training_set.has_samples else None
                    )
                    self._state = SessionState(version, fit, training_set.warnings)
                except (SlideError, ModelError, OSError) as error:
                    self._state = SessionState(
                        version, None, training_set.warnings, describe_error(error)
                    )
            return self._state

    def _get_training_set(self, case: Case, version: str, budget: TileBudget) -> TrainingSet:
        directory = case.result.directory
        if self._sample_cache.get(directory, [None])[0] != (version, budget):
            slide = self._slide_cache.get(_get_cache_key(case.result)) or StoredSlide(
                case.result, self.bases
            )
            training_set = TrainingSet(self.bases, logs_warnings=False, checked_heads=self._heads)
            collect_slide(
                training_set, slide, case, self.settings.create_labeling(self.bases), budget
            )
            self._sample_cache[directory] = (version, budget), training_set
        return self._sample_cache[directory][1]

    def _cache_slide(self, result: SlideResult) -> StoredSlide:
        """Cache the embeddings of a displayed slide, which is rescored after every edit."""
        with self._lock:
            slide = self._slide_cache.pop(key := _get_cache_key(result), None) or StoredSlide(
                result, self.bases
            )
            slide.cache_embeddings()
            self._slide_cache = dict([*self._slide_cache.items(), (key, slide)][-_CACHED_SLIDES:])
            return slide

    def rescore_slide(self, result: SlideResult, fit: EnsembleFit) -> RescoredTiles:
        slide = self._cache_slide(result)
        with limit_blas_threads():
            [table] = slide.rescore([model.head for model in fit.models])
        should_warn = has_tumor_loss(slide.table, table, _get_labeled_tiles(result, fit))
        return RescoredTiles(
            table, [format_tumor_loss_warning([slide.name])] if should_warn else []
        )

    def get_suggestions(
        self, result: SlideResult, fit: EnsembleFit | None, table: TileTable
    ) -> list[Suggestion]:
        ood_scorers = (
            [model.compute_ood_scores for model in fit.models]
            if fit
            else map(create_ood_scorer, self.bases)
        )
        candidates = find_candidates(
            self._cache_slide(result), table, _get_labeled_tiles(result, fit), slide_count=1
        )
        with limit_blas_threads():
            return choose_suggestions([candidates], list(ood_scorers), _SUGGESTION_COUNT)

    def save(self, results: Results, version: str, out: Path) -> Taught:
        """Save exactly the heads of `version`, with a report on every slide."""
        if (state := self.get_state(results)).version != version:
            raise SlideError(
                "the marks have changed since this map was drawn; look, and save again"
            )
        if state.fit is None:
            raise SlideError(state.problem or "there is no mark to learn from")
        cases, training_set = self._get_cases(results), TrainingSet(self.bases, logs_warnings=False)
        training_set.extend(state.fit.training_set)
        collected = {result.directory for result, _ in training_set.slides}
        training_set.slides += [
            (case.result, _NO_TILES)
            for case in cases
            if case.result.directory not in collected and case.result.finished_summary.tiles["ok"]
        ]
        destination = FinetuneWriter(out, self.bases, Sources(cases), self.settings)
        return destination.save(replace(state.fit, training_set=training_set))


def _get_labeled_tiles(result: SlideResult, fit: EnsembleFit | None) -> TileIndices:
    slides = fit.training_set.slides if fit else []
    return next(
        (tiles for slide_result, tiles in slides if slide_result.directory == result.directory),
        _NO_TILES,
    )


def _get_cache_key(result: SlideResult) -> tuple[Path, str]:
    return result.directory, compute_version([result.directory / layout.SUMMARY])


def _combine_versions(used: Sequence[tuple[Case, str]], budget: TileBudget) -> str:
    return layout.hash_text(repr(([version for _, version in used], budget)), 16)
