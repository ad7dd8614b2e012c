"""The viewer's API endpoints. Requests identify slides by name, and never contain a file path.

The only writes are the annotations of a slide and new models in OUT/models.

A response includes the versions of its inputs, and images are requested by those versions, so an
image always matches the legend and the numbers next to it.
"""

import itertools
import os
import shlex
import uuid
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import shapely
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, validate_call

from models.bundle.class_labels import BinaryLabel, ClassLabelMapping
from slidemaps.corrections.annotations import MIN_COVERAGE
from slidemaps.corrections.session import SessionState, compute_version
from slidemaps.corrections.sources import find_case_annotations
from slidemaps.errors import NotFoundError, describe_error
from slidemaps.modeling.provenance import get_private_directory
from slidemaps.modeling.tile_labels import TileLabeler
from slidemaps.rendering.styles import ANNOTATION_COLORS, encode_image
from slidemaps.results import messages
from slidemaps.results.cohort import describe_mixed_settings
from slidemaps.results.roi import read_roi
from slidemaps.results.summary import Outcome, Summary
from slidemaps.validation.ground_truth import Case
from slidemaps.viewer.annotations import AnnotationChange
from slidemaps.viewer.deep_zoom import OVERZOOM_LEVELS, Box, MapView
from slidemaps.viewer.state import BASE_VERSION, CohortState, SlideView, compute_result_version
from tiling.measurements import extract_polygons
from wsi.annotations import (
    AnnotationNotFoundError,
    Area,
    Provenance,
    find_annotation_file,
    read_annotations,
)
from wsi.errors import SlideError
from wsi.slide import MAX_SIDE_PX

_SIMPLIFY_TOLERANCE_PX = 1

MAX_STROKE_POINTS = 20_000
_MODELS_DIRECTORY = "models"
_MAX_UNDO_HISTORY = 1000

Coordinate = Annotated[FiniteFloat, Field(ge=-MAX_SIDE_PX, le=2 * MAX_SIDE_PX)]
Stroke = Annotated[
    list[tuple[Coordinate, Coordinate]], Field(min_length=1, max_length=MAX_STROKE_POINTS)
]
ModelName = Annotated[str, Field(pattern=r"^\w[\w.\-]{0,59}$")]

JsonObject = dict[str, Any]
Threshold = Annotated[float, Field(ge=0, le=1)]


def _serialize_corrections(view: SlideView) -> dict[str, Any]:
    path = view.corrections.path
    try:
        areas = _read_areas(view, path) if path.exists() else []
    except SlideError as error:
        return {"shapes": [], "problem": f"Marks cannot be shown: {describe_error(error)}."}
    marks = (area for area in areas if area.provenance is not Provenance.PREDICTION)
    return {"shapes": _serialize_areas(view, marks), "problem": None}


def _serialize_annotations(view: SlideView, case: Case) -> dict[str, Any]:
    """Serialize the ROI and the slide's annotation file, by default the one next to the slide."""
    response = {
        "region": _serialize_areas(view, read_roi(view.tile_store.directory)),
        "shapes": [],
        "problem": None,
    }
    try:
        if (
            path := find_case_annotations(case)
            if case.slide.annotation
            else _find_sidecar_annotations(view)
        ):
            case.slide.require_one_scan(len(view.tile_store.record.scenes), path)
            return response | {
                "shapes": _serialize_areas(view, _read_areas(view, path)),
                "file": path.name,
            }
    except (SlideError, OSError) as error:
        return response | {"problem": f"Outlines cannot be shown: {describe_error(error)}."}
    return response


def _find_sidecar_annotations(view: SlideView) -> Path | None:
    if (slide := view.image.slide) is None:
        return None
    try:
        return find_annotation_file(slide.path, slide.path.parent)
    except AnnotationNotFoundError:
        return None


def _read_areas(view: SlideView, path: Path) -> list[Area]:
    extent = view.tile_store.record.extent
    annotations = read_annotations(path, view.image.slide or extent)
    if annotations.areas:
        annotations.require_on_slide(extent.size)
    return annotations.areas


def _serialize_areas(view: SlideView, areas: Iterable[Area]) -> list[dict[str, Any]]:
    """Serialize each polygon as rings of [x, y] points in level-0 pixels."""
    label_mapping = view.session.settings.label_mapping if view.session else ClassLabelMapping()
    shapes = []
    for area in areas:
        name, label = TileLabeler(label_mapping, MIN_COVERAGE).get_class(area)
        for polygon in extract_polygons([shapely.simplify(area.geometry, _SIMPLIFY_TOLERANCE_PX)]):
            rings = [
                shapely.get_coordinates(ring).round(1).tolist()
                for ring in shapely.get_rings(polygon)
            ]
            shapes.append({"name": name, "label": label, "rings": rings})
    return shapes


class WriteRoutes:
    def __init__(self, cohort: CohortState) -> None:
        self._cohort = cohort
        self._changes = OrderedDict[tuple[str, str], AnnotationChange]()  # by slide and token

    @validate_call
    def apply_stroke(
        self,
        slide: str,
        label: BinaryLabel | None,
        path: Stroke,
        radius_px: Annotated[Coordinate, Field(ge=0)],
    ) -> dict[str, Any]:
        """Annotate the tiles under `path`, or erase if `label` is None. Return an undo token."""
        view = self._cohort.get_view(slide)
        if (polygon := view.tile_index.snap_stroke(path, radius_px)) is None:
            return {"change": None}
        return self._record_change(slide, view.corrections.paint_polygon(polygon, label))

    @validate_call
    def undo_change(self, slide: str, change: str) -> dict[str, Any]:
        """Revert the change with the token `change`. Undoing the returned token redoes it."""
        if (previous := self._changes.get((slide, change))) is None:
            raise SlideError("that mark is too old to undo; erase it instead")
        return self._record_change(slide, self._cohort.get_view(slide).corrections.undo(previous))

    def _record_change(self, slide: str, change: AnnotationChange) -> dict[str, Any]:
        if not (change.removed or change.added):
            return {"change": None}
        self._changes[slide, token := uuid.uuid4().hex] = change
        if len(self._changes) > _MAX_UNDO_HISTORY:
            self._changes.popitem(last=False)
        return {"change": token}

    @validate_call
    def save_model(self, slide: str, taught: str, name: ModelName) -> dict[str, Any]:
        view = self._cohort.get_view(slide)
        if view.session is None:
            raise SlideError(str(view.session_error))
        if not _is_unused(directory := view.run_directory / _MODELS_DIRECTORY / name):
            raise SlideError(f"{directory} exists; choose another name")
        saved = view.session.save(self._cohort.refresh_listing().results, taught, directory)
        return {
            "option": shlex.join(["--model", str(saved.directory)]),
            "report": str(get_private_directory(saved.directory)),
            "figures": saved.figures,
            "areas": [slide_areas._asdict() for slide_areas in saved.remapped.slides],
        }


def find_unused_model_name(view: SlideView) -> str:
    names = (f"taught-{number}" for number in itertools.count(1))
    return next(name for name in names if _is_unused(view.run_directory / _MODELS_DIRECTORY / name))


def _is_unused(directory: Path) -> bool:
    return not any(map(os.path.lexists, (directory, get_private_directory(directory))))


class MapKey(BaseModel):
    slide: str
    result: str  # version of the result
    threshold: Threshold
    taught: str  # version of the fine-tuned heads, or `BASE_VERSION`


class ReadRoutes:
    def __init__(self, cohort: CohortState) -> None:
        self._cohort = cohort

    @validate_call
    def list_slides(self) -> JsonObject:
        listing = self._cohort.refresh_listing(force=True)
        return {
            "version": listing.version,
            "slides": [
                _serialize_list_entry(name, case.result.outcome)
                for name, case in listing.cases.items()
            ],
            "caveat": messages.RESEARCH_USE_NOTICE,
            "notices": describe_mixed_settings(result.outcome for result in listing.results),
        }

    @validate_call
    def get_versions(self, slide: str) -> JsonObject:
        """Return the versions that the page polls to detect runs, exports and external edits."""
        listing = self._cohort.refresh_listing()
        if (case := listing.cases.get(slide)) is None:
            return {"cohort": listing.version, "result": None}
        versions = {
            "cohort": listing.version,
            "result": compute_result_version(case.result.directory),
        }
        if view := self._cohort.try_get_view(slide):
            versions["marks"] = compute_version([view.corrections.path])
            versions["teaching"] = view.session.get_version(listing.results) if view.session else ""
        return versions

    @validate_call
    def get_slide(self, slide: str) -> JsonObject:
        self._cohort.refresh_listing()
        view = self._cohort.get_view(slide)
        grid = view.tile_store.grid
        return {
            "name": slide,
            "version": view.version,
            "patient": view.summary.patient,
            "site": view.summary.site,
            "notices": view.notices,
            "size": grid.slide,
            "umPerPx": grid.spacing.x,
            "tileStepPx": (grid.cell_px * grid.stride_cells).tolist(),
            "tissueBox": view.tile_store.record.preview_box_px,
            "maxZoom": view.image.max_zoom,
            "extraZoom": OVERZOOM_LEVELS,
            "threshold": view.summary.threshold,
            "malignantMm2": view.summary.malignant_mm2,
            "isWritable": view.corrections.is_writable,
            "colours": ANNOTATION_COLORS,
        }

    @validate_call
    def get_annotations(self, slide: str) -> JsonObject:
        return _serialize_annotations(self._cohort.get_view(slide), self._cohort.get_case(slide))

    @validate_call
    def get_corrections(self, slide: str) -> JsonObject:
        view = self._cohort.get_view(slide)
        return {"version": compute_version([view.corrections.path])} | _serialize_corrections(view)

    @validate_call
    def get_map(
        self, slide: str, result: str, threshold: Threshold, wants_taught: bool
    ) -> JsonObject:
        view = self._get_current_view(slide, result)
        session_state = self._update_session_state(view)
        finetune_version = view.rescore_tiles(session_state) if wants_taught else BASE_VERSION
        key = MapKey(slide=slide, result=result, threshold=threshold, taught=finetune_version)
        map_view = view.get_map_view(threshold, finetune_version)
        finetuning = {
            "version": session_state.version,
            "marks": session_state.fit and session_state.fit.metrics["marks"],
            "warnings": [*map_view.warnings, *session_state.warnings],
            "problem": session_state.problem,
            "freeName": find_unused_model_name(view),
        }
        description = map_view.to_json()
        view.require_version(result)
        return description | {"key": key.model_dump(), "teaching": finetuning}

    @validate_call
    def get_tile(self, x: FiniteFloat, y: FiniteFloat, **key: str) -> JsonObject | None:
        view, map_view = self._resolve_map_key(key)
        return (
            None
            if (row := view.tile_index.find_tile_at(x, y)) is None
            else map_view.describe_tile(row)
        )

    @validate_call
    def list_suggestions(self, **key: str) -> list[JsonObject]:
        view, map_view = self._resolve_map_key(key)
        if view.session is None or not map_view.table.is_scored.any():
            return []
        suggestions = view.session.get_suggestions(
            view.result, self._update_session_state(view).fit, map_view.table
        )
        return [
            {"box": [item.x, item.y, item.width, item.height], "reason": item.reason}
            for item in suggestions
        ]

    @validate_call
    def render_slide_tile(
        self, z: NonNegativeInt, x: NonNegativeInt, y: NonNegativeInt, slide: str, result: str
    ) -> bytes:
        view = self._get_current_view(slide, result)
        return encode_image(view.image.read_tile(_require_tile_box(view, z, x, y)), ".jpg")

    @validate_call
    def render_layer_tile(
        self, z: NonNegativeInt, x: NonNegativeInt, y: NonNegativeInt, layer: str, **key: str
    ) -> bytes:
        view, map_view = self._resolve_map_key(key)
        pixels = map_view.render_tile(layer, _require_tile_box(view, z, x, y))
        view.require_version(view.version)
        return encode_image(pixels, ".png")

    def _get_current_view(self, slide: str, result: str) -> SlideView:
        (view := self._cohort.get_view(slide)).require_version(result)
        return view

    def _resolve_map_key(self, fields: dict[str, str]) -> tuple[SlideView, MapView]:
        key = MapKey.model_validate(fields)
        view = self._get_current_view(key.slide, key.result)
        if not view.has_scores(key.taught):  # the view may have been evicted
            view.rescore_tiles(self._update_session_state(view))
        return view, view.get_map_view(key.threshold, key.taught)

    def _update_session_state(self, view: SlideView) -> SessionState:
        if view.session is None:
            return SessionState("", None, problem=view.session_error)
        return view.session.get_state(self._cohort.refresh_listing().results)


def _serialize_list_entry(name: str, outcome: Outcome) -> JsonObject:
    entry = {"name": name, "status": outcome.status}
    if not isinstance(outcome, Summary):
        return entry | {"call": None, "brief": "failed"}
    return entry | {"call": outcome.slide_call, "brief": messages.format_short_summary(outcome)}


def _require_tile_box(view: SlideView, zoom: int, column: int, row: int) -> Box:
    if (box := view.image.get_tile_box(zoom, column, row)) is None:
        raise NotFoundError(f"tile z={zoom}, x={column}, y={row} is outside the slide")
    return box
