"""Report the effect of fine-tuning on whole slides, and suggest tiles to annotate next.

The report names slides, so it is written next to the model bundle and never into it.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely

from explain.ensemble import CONFIDENT, Ensemble
from models.bundle.loader import Bundle
from models.bundle.probabilities import Floats
from models.errors import format_list
from models.finetuning.samples import LabeledSample
from models.finetuning.solver import concatenate_standardized, select_diverse
from slidemaps.analysis.statistics import compute_slide_prediction
from slidemaps.analysis.tile_table import TileTable
from slidemaps.console import ProgressBar
from slidemaps.corrections.finetuning import EnsembleFit, SampleScores
from slidemaps.corrections.training_set import StoredSlide, TileIndices
from slidemaps.errors import describe_error
from slidemaps.exports import geojson
from slidemaps.modeling.provenance import get_private_directory
from slidemaps.output_directory import OutputDirectory, write_csv, write_json
from wsi.errors import SlideError
from wsi.geometry import PointPx

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

REASONS = ("unsure", "disputed", "unfamiliar")
_UNCERTAINTY_MARGIN = 0.3  # of the threshold
_MIN_TISSUE_FRACTION = 0.5
_TOTAL_CANDIDATES, _MIN_CANDIDATES, _MAX_CANDIDATES = 1000, 2, 200  # for each reason

OodScorer = Callable[[Floats], Floats]

_MIN_CONFIDENT_TILES, _MIN_RETAINED_FRACTION = 4, 0.5

_METRICS_FILE, _SAMPLES_FILE, _AREAS_FILE, _SUGGESTIONS_DIRECTORY = (
    "teaching.json",
    "marks.csv",
    "areas.csv",
    "suggestions",
)
_SUGGESTIONS_FILE = f"{_SUGGESTIONS_DIRECTORY}.csv"
_OUTPUTS = (_METRICS_FILE, _SAMPLES_FILE, _AREAS_FILE, _SUGGESTIONS_FILE)


class Suggestion(NamedTuple):
    """A tile, in level-0 pixels from the slide's own origin."""

    slide: str
    x: int
    y: int
    width: int
    height: int
    reason: str
    p_malignant: float


@dataclass(frozen=True)
class Candidates:
    suggestions: list[Suggestion]  # with an empty `reason`
    embeddings: list[Floats]
    priorities: Floats  # by tile and reason


def find_candidates(
    slide: StoredSlide, table: TileTable, labeled: TileIndices, slide_count: int
) -> Candidates:
    """Return the highest-priority unlabeled tiles of one of `slide_count` slides."""
    count = max(_MIN_CANDIDATES, min(_MAX_CANDIDATES, _TOTAL_CANDIDATES // slide_count))
    is_eligible = slide.tissue_fractions >= _MIN_TISSUE_FRACTION
    is_eligible[labeled] = False
    tiles = np.flatnonzero(is_eligible)
    threshold, p_by_model = table.threshold, table.p_by_model[table.is_scored][tiles]
    p_malignant, is_malignant = (
        Ensemble.average_models(p_by_model),
        Ensemble.is_malignant(p_by_model, threshold),
    )
    priorities = np.column_stack(
        [
            1 - np.abs(p_malignant - threshold) / _UNCERTAINTY_MARGIN,
            np.ptp(p_by_model, axis=1) * (is_malignant.any(axis=1) & ~is_malignant.all(axis=1)),
            _compute_ood_priority(slide.read_ood_scores()[tiles]),
        ]
    ).clip(0)
    best = np.unique(np.argsort(-priorities, axis=0, kind="stable")[:count])
    best = best[priorities[best].any(axis=1)]
    suggestions = [
        Suggestion(slide.name, *box, "", round(p, 4))  # type: ignore[call-arg]
        for box, p in zip(
            slide.boxes[tiles[best]].tolist(), p_malignant[best].tolist(), strict=True
        )
    ]
    return Candidates(suggestions, slide.read_embeddings(tiles[best]), priorities[best])


def _compute_ood_priority(ood_scores: Floats) -> Floats:
    """Cap the priority, or the most extreme artifacts would fill every suggestion."""
    return np.nansum(ood_scores - 1, axis=-1).clip(0, 1)


def choose_suggestions(
    candidates: Sequence[Candidates], ood_scorers: Sequence[OodScorer], count: int
) -> list[Suggestion]:
    """Select up to `count` diverse candidates. `ood_scorers` are the fine-tuned models'."""
    if not (
        suggestions := [suggestion for batch in candidates for suggestion in batch.suggestions]
    ):
        return []
    by_model = zip(*(batch.embeddings for batch in candidates), strict=True)
    embeddings = [np.concatenate(values, dtype=np.float32) for values in by_model]
    priorities = np.concatenate([batch.priorities for batch in candidates])
    # The stored OOD scores predate this fine-tuning, which added references.
    ood_scores = [scorer(values) for scorer, values in zip(ood_scorers, embeddings, strict=True)]
    priorities[:, REASONS.index("unfamiliar")] = _compute_ood_priority(np.column_stack(ood_scores))
    selected = select_diverse(
        concatenate_standardized(embeddings, embeddings), list(priorities.T), count
    )
    return [suggestions[index]._replace(reason=REASONS[reason]) for index, reason in selected]


class SlideChange(NamedTuple):
    slide: str
    label: str | None
    scored_mm2: float
    malignant_mm2_before: float
    malignant_mm2_after: float


@dataclass(frozen=True)
class MapComparison:
    slides: list[SlideChange]
    suggestions: list[Suggestion]
    qupath_origins: dict[str, PointPx]


def compare_maps(
    fit: EnsembleFit, labels: dict[str, str | None], suggestion_count: int, progress: bool
) -> MapComparison:
    """Rescore one slide at a time, in bounded memory. Warnings go to `fit.training_set`."""
    training_set, changes, candidates, origins, cleared = fit.training_set, [], [], {}, []
    bases, finetuned = [m.result.base for m in fit.models], [m.head for m in fit.models]
    benign = {
        sample.location
        for sample in training_set.samples
        if sample.kind == "slide" and not sample.is_malignant
    }
    with ProgressBar("slides", progress) as bar:
        for result, labeled in training_set.slides:
            slide = StoredSlide(result, training_set.bundles)
            before, after = slide.rescore(bases, finetuned)
            fractions = slide.tissue_fractions
            areas = (
                fractions.sum(),
                *(fractions @ t.is_malignant[t.is_scored] for t in (before, after)),
            )
            areas_mm2 = (round(float(area) * slide.step_mm2, 4) for area in areas)
            changes.append(SlideChange(slide.name, labels[slide.name], *areas_mm2))
            candidates.append(find_candidates(slide, after, labeled, len(training_set.slides)))
            origins[slide.name] = slide.store.record.qupath_origin
            if slide.name not in benign and has_tumor_loss(slide.table, after, labeled):
                cleared.append(slide.name)
            bar.update(len(changes), len(training_set.slides), "Comparing maps")
    if cleared:
        training_set.warn(format_tumor_loss_warning(cleared))
    for warning in _iter_label_warnings(changes, training_set.samples):
        training_set.warn(warning)
    ood_scorers = [model.compute_ood_scores for model in fit.models]
    return MapComparison(
        changes, choose_suggestions(candidates, ood_scorers, suggestion_count), origins
    )


def has_tumor_loss(before: TileTable, after: TileTable, labeled: TileIndices) -> bool:
    """Return whether a slide turns benign, or loses most of its confident, unlabeled tumor.

    The references cannot detect this, since a slide's tumor may resemble none of them.
    """
    was_confident = (before.is_malignant & (before.confidence == CONFIDENT))[before.is_scored]
    was_confident[labeled] = False
    is_retained = after.is_malignant[after.is_scored][was_confident]
    if len(is_retained) >= _MIN_CONFIDENT_TILES and is_retained.mean() < _MIN_RETAINED_FRACTION:
        return True
    was_malignant, is_malignant = (
        compute_slide_prediction(t, 0)["slide_call"] == "malignant" for t in (before, after)
    )
    return was_malignant and not is_malignant


def format_tumor_loss_warning(slides: Sequence[str]) -> str:
    return (
        f"These marks clear a malignant call, or most of the surely malignant tissue, in "
        f"{format_list(slides)}. If any of that is tumour, mark some of it malignant, and check "
        "that no tumour is marked benign."
    )


def _iter_label_warnings(
    changes: Sequence[SlideChange], samples: Sequence[LabeledSample]
) -> Iterator[str]:
    bags = {sample.location for sample in samples if sample.kind == "slide" and sample.is_malignant}
    if cleared := [
        change.slide
        for change in changes
        if change.slide in bags and change.malignant_mm2_before and not change.malignant_mm2_after
    ]:
        yield f"No tumour is left in the maps of {format_list(cleared)}, whose label is malignant."


@dataclass(frozen=True)
class Taught(os.PathLike[str]):
    """The result of `teach`. It is path-like, so it can be passed wherever a model is.

    Attributes:
        directory: The directory of the fine-tuned model or ensemble.
        bundles: The fine-tuned models.
        figures: The metrics and warnings that `teaching.json` holds.
        marks: A DataFrame of each labeled sample's scores before, held out and after.
        areas: A DataFrame of each slide's malignant area before and after, in mm².
        suggestions: A DataFrame of the tiles to annotate next.
    """

    directory: Path
    bundles: list[Bundle]
    figures: dict[str, Any]
    mark_scores: Sequence[SampleScores]
    remapped: MapComparison

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return f"<Taught {str(self.directory)!r}: {self.figures['marks']}>"

    @property
    def marks(self) -> "pd.DataFrame":
        return _to_dataframe(SampleScores._fields, self.mark_scores)

    @property
    def areas(self) -> "pd.DataFrame":
        return _to_dataframe(SlideChange._fields, self.remapped.slides)

    @property
    def suggestions(self) -> "pd.DataFrame":
        return _to_dataframe(Suggestion._fields, self.remapped.suggestions)


def _to_dataframe(columns: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows, columns=list(columns))


class ReportWriter:
    def __init__(
        self, model_directory: Path, slides: Sequence[str], inputs: Sequence[Path]
    ) -> None:
        self._files = OutputDirectory(get_private_directory(model_directory))
        names = [*_OUTPUTS, *map(_get_suggestions_path, slides)]
        self._files.require_free(names, inputs, {_METRICS_FILE: '"cross_validated_by"'})

    def write(self, result: Taught) -> None:
        try:
            self._write(result)
        except (OSError, SlideError) as error:  # the model is still usable
            log.warning("The report cannot be written: %s", describe_error(error))

    def _write(self, result: Taught) -> None:
        comparison = result.remapped
        for name, columns, rows in (
            (_SAMPLES_FILE, SampleScores._fields, result.mark_scores),
            (_AREAS_FILE, SlideChange._fields, comparison.slides),
            (_SUGGESTIONS_FILE, Suggestion._fields, comparison.suggestions),
        ):
            with self._files.write(name) as path:
                write_csv(path, columns, rows)
        slides = {row.slide for row in comparison.suggestions}
        for slide in slides:
            boxes = [
                (
                    row.reason,
                    shapely.box(row.x, row.y, row.x + row.width, row.y + row.height),
                )
                for row in comparison.suggestions
                if row.slide == slide
            ]
            with self._files.write(_get_suggestions_path(slide)) as path:
                geojson.write_suggestions(
                    path, boxes, geojson.QuPathFrame(comparison.qupath_origins[slide])
                )
        with self._files.write(_METRICS_FILE) as path:
            write_json(path, result.figures)
        previous = {
            name for name in self._files.names if name.startswith(f"{_SUGGESTIONS_DIRECTORY}/")
        }
        self._files.discard(previous - set(map(_get_suggestions_path, slides)))


def _get_suggestions_path(slide: str) -> str:
    return f"{_SUGGESTIONS_DIRECTORY}/{slide}.geojson"
