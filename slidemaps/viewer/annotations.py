"""Find the tiles under a click or a brush stroke, and edit annotations in corrections.geojson.

All other content of that file is preserved.
"""

import functools
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely import affinity
from shapely.geometry.base import BaseGeometry

from models.bundle.class_labels import BinaryLabel
from models.filesystem import write_atomically
from slidemaps.analysis.tile_table import TileTable
from slidemaps.corrections.training_set import build_box_index
from slidemaps.exports import geojson
from slidemaps.pipeline.workspace import Workspace
from slidemaps.results import layout
from tiling.measurements import extract_polygons
from wsi.annotations.loader import MAX_ANNOTATION_BYTES
from wsi.annotations.origins import resolve_geojson_origin
from wsi.annotations.provenance import ORIGIN_KEY
from wsi.errors import SlideError
from wsi.geometry import SlideExtent

Feature = dict[str, Any]
# Metadata key of the checksum of a feature's geometry and class. A feature with a missing or
# mismatched checksum was created or edited by the user, and the viewer never modifies it.
_CHECKSUM_KEY = "slidemaps-mark-1"
_MAX_ATTEMPTS, _RETRY_DELAY_S = 20, 0.1


class TileIndex:
    """Spatial index of a tile table's rows. Coordinates are in level-0 pixels."""

    def __init__(self, table: TileTable) -> None:
        self._is_scored, self._boxes = table.is_scored, table.boxes
        self._centers = table.boxes[:, :2] + table.boxes[:, 2:] / 2

    @functools.cached_property
    def _tree(self) -> shapely.STRtree:
        return build_box_index(self._boxes)

    def find_tile_at(self, x: float, y: float) -> int | None:
        """Return the row of the tile that contains (x, y) and has the nearest center, if any."""
        offsets = (x, y) - self._boxes[:, :2]
        rows = np.flatnonzero(((offsets >= 0) & (offsets < self._boxes[:, 2:])).all(axis=1))
        distances = np.square(self._centers[rows] - (x, y)).sum(axis=1)
        return int(rows[distances.argmin()]) if len(rows) else None

    def snap_stroke(
        self, path: Sequence[tuple[float, float]], radius_px: float
    ) -> BaseGeometry | None:
        """Return the union of scored tiles that `path` crosses or with centers within `radius_px`.

        Annotations consist of complete tiles, because the model is fine-tuned on tiles.
        """
        if len(set(path)) > 1:
            line: BaseGeometry = shapely.LineString(path)
            crossed = self._tree.query(line, "intersects")
        else:
            line, row = shapely.Point(path[0]), self.find_tile_at(*path[0])
            crossed = np.array([] if row is None else [row], np.intp)
        near = self._tree.query(line, "dwithin", distance=radius_px)
        covered = near[shapely.dwithin(line, shapely.points(self._centers[near]), radius_px)]
        rows = np.union1d(crossed, covered)
        rows = rows[self._is_scored[rows]]
        return shapely.union_all(self._tree.geometries[rows]) if len(rows) else None


class AnnotationChange(NamedTuple):
    removed: list[Feature]
    added: list[Feature]


class _ConcurrentWriteError(Exception):
    """Another program changed the file, or a run moved it, while it was being edited."""


class CorrectionsFile:
    def __init__(self, directory: Path, workspace: Workspace, extent: SlideExtent) -> None:
        self.path = directory / layout.CORRECTIONS
        self._workspace, self._extent = workspace, extent

    @property
    def is_writable(self) -> bool:
        paths = [self.path.resolve().parent, *([self.path] if self.path.exists() else [])]
        return all(os.access(path, os.W_OK) for path in paths)

    def paint_polygon(self, polygon: BaseGeometry, label: BinaryLabel | None) -> AnnotationChange:
        """Subtract `polygon` from the viewer's annotations, then add it if `label` is not None."""

        def compute_change(collection: dict[str, Any]) -> AnnotationChange:
            origin = resolve_geojson_origin(collection, self._extent).point
            stroke = affinity.translate(polygon, -origin.x, -origin.y)
            removed, added = [], []
            for feature in filter(_is_viewer_feature, collection["features"]):
                if (geometry := _get_geometry(feature)).intersection(stroke).area:
                    removed.append(feature)
                    if len(remainder := extract_polygons([geometry.difference(stroke)])):
                        added.append(
                            _make_viewer_feature(
                                feature["properties"], shapely.union_all(remainder)
                            )
                        )
            if label:
                added.append(
                    _make_viewer_feature(
                        {"objectType": "annotation", **geojson.make_classification(label)}, stroke
                    )
                )
            return AnnotationChange(removed, added)

        return self._edit_with_retries(compute_change)

    def undo(self, previous: AnnotationChange) -> AnnotationChange:
        def compute_change(collection: dict[str, Any]) -> AnnotationChange:
            features = collection["features"]
            if not all(feature in features for feature in previous.added):
                raise SlideError("that mark has been changed since, in another tab or program")
            return AnnotationChange(
                previous.added, [item for item in previous.removed if item not in features]
            )

        return self._edit_with_retries(compute_change)

    def _edit_with_retries(
        self, compute_change: Callable[[dict[str, Any]], AnnotationChange]
    ) -> AnnotationChange:
        if not self.is_writable and not self._workspace.is_publishing:
            raise SlideError(f"{self.path} cannot be written; view a copy of these results")
        with self._workspace.corrections_lock:
            for _ in range(_MAX_ATTEMPTS):
                try:
                    return self._try_edit(compute_change)
                except (_ConcurrentWriteError, FileNotFoundError):
                    time.sleep(_RETRY_DELAY_S)
        raise SlideError(
            f"{self.path.parent} is being replaced; if a run was stopped there, run it again"
        )

    def _try_edit(
        self, compute_change: Callable[[dict[str, Any]], AnnotationChange]
    ) -> AnnotationChange:
        collection = self._parse_collection(original := self._read_content())
        applied = compute_change(collection)
        if not (applied.removed or applied.added):
            return applied
        features = [item for item in collection["features"] if item not in applied.removed]
        with write_atomically(self.path.resolve()) as temporary_path:  # preserves a symlink
            with temporary_path.open("wb") as file:
                file.write(_serialize_collection(collection, features + applied.added))
                file.flush()
                os.fsync(file.fileno())
            if self._workspace.is_publishing or self._read_content() != original:
                raise _ConcurrentWriteError
            if original is not None:
                shutil.copymode(self.path, temporary_path)
        return applied

    def _read_content(self) -> bytes | None:
        if not self.path.exists():
            return None
        if self.path.stat().st_size > MAX_ANNOTATION_BYTES:
            raise SlideError(f"{self.path} is over the limit of {MAX_ANNOTATION_BYTES:,} bytes")
        return self.path.read_bytes()

    def _parse_collection(self, content: bytes | None) -> dict[str, Any]:
        """Parse GeoJSON as a FeatureCollection. QuPath also writes a list or a single feature."""
        message = f"{self.path} is not valid GeoJSON and was not modified; fix or move it"
        try:
            document = [] if content is None else json.loads(content)
        except (ValueError, RecursionError) as error:
            raise SlideError(f"{message} ({error})") from error
        match document:
            case {"type": "FeatureCollection", "features": list()}:
                return dict(document)
            case list():
                features = document
            case {"type": "Feature"}:
                features = [document]
            case {"coordinates": _} | {"geometries": _}:
                features = [{"type": "Feature", "geometry": document, "properties": {}}]
            case _:
                raise SlideError(message)
        collection: dict[str, Any] = {"type": "FeatureCollection", "features": features}
        if not features and self._extent.bounds_origin != self._extent.qupath_origin:
            collection[ORIGIN_KEY] = self._extent.qupath_origin
        return collection


def _serialize_collection(collection: dict[str, Any], features: list[Any]) -> bytes:
    """Serialize a FeatureCollection with one feature per line."""
    encode = json.JSONEncoder(ensure_ascii=False).encode
    members = "".join(
        f"{encode(k)}: {encode(v)}, " for k, v in collection.items() if k != "features"
    )
    lines = ",\n".join(map(encode, features))
    return f'{{{members}"features": [\n{lines}\n]}}\n'.encode(errors="backslashreplace")


def _get_geometry(feature: Feature) -> BaseGeometry:
    return shapely.geometry.shape(feature["geometry"])


def _compute_checksum(feature: Feature) -> str:
    """Hash the class and the normalized geometry, since QuPath may reorder a ring's vertices."""
    class_name = feature["properties"]["classification"]["name"]
    return hashlib.sha256(_get_geometry(feature).normalize().wkb + class_name.encode()).hexdigest()[
        :16
    ]


def _is_viewer_feature(feature: Any) -> bool:
    try:
        return feature["properties"]["metadata"][_CHECKSUM_KEY] == _compute_checksum(feature)
    except (LookupError, TypeError, ValueError, AttributeError, shapely.errors.ShapelyError):
        return False


def _make_viewer_feature(properties: dict[str, Any], polygon: BaseGeometry) -> Feature:
    geometry = shapely.geometry.mapping(shapely.simplify(polygon, 0))
    feature = {"type": "Feature", "id": str(uuid.uuid4()), "geometry": geometry}
    metadata = properties.get("metadata", {}) | {
        _CHECKSUM_KEY: _compute_checksum(feature | {"properties": properties})
    }
    # Round-trip through JSON (tuples become lists), so that `undo` can match it in the file.
    return json.loads(json.dumps(feature | {"properties": properties | {"metadata": metadata}}))
