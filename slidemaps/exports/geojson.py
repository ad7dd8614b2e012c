"""GeoJSON for QuPath 0.4 and later, in QuPath's coordinate frame."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely import affinity

from models.bundle.class_labels import LABELS
from slidemaps.analysis.regions import HotSpot
from slidemaps.analysis.tile_table import TileTable
from slidemaps.output_directory import write_text_atomically
from slidemaps.results.label_map import Region
from slidemaps.results.palette import COLORS, HOT_SPOT_COLORS, Color
from wsi.annotations.provenance import (
    AREA_KEY,
    MEAN_PROBABILITY_KEY,
    ORIGIN_KEY,
    compute_checksums,
    make_region_metadata,
)
from wsi.geometry import PointPx, SizePx

Feature = dict[str, Any]
Geometry = dict[str, Any]
_FIRST_MEASUREMENT = "p_malignant"
_TEXT_COLUMNS = ("class", "certainty")


class QuPathFrame(NamedTuple):
    """The part of the slide that QuPath shows as one image."""

    origin: PointPx
    size: SizePx | None = None  # None for the whole slide
    is_ambiguous: bool = False  # QuPath's versions differ in `origin`, so each file declares it

    def intersects_box(self, left: float, top: float, right: float, bottom: float) -> bool:
        if self.size is None:
            return True
        (x, y), (width, height) = self.origin, self.size
        return left < x + width and x < right and top < y + height and y < bottom


class Detection(NamedTuple):
    class_name: str
    color: Color
    polygon: shapely.Polygon
    area_mm2: float


def write_regions(
    path: Path,
    regions: Sequence[Region],
    frame: QuPathFrame,
    class_colors: Mapping[str, Color],
    with_checksums: bool = True,
) -> None:
    """Write label regions as editable annotations, and class regions as read-only detections."""
    polygons = np.array([region.polygon for region in regions], object)
    checksums = dict(zip(map(id, regions), compute_checksums(polygons, frame.origin), strict=True))

    def make_feature(region: Region, geometry: Geometry) -> Feature:
        measurements = {AREA_KEY: region.area_mm2, MEAN_PROBABILITY_KEY: region.mean_p_malignant}
        if (name := region.class_name) is None:
            properties = make_classification(region.label)
            if with_checksums:
                checksum = checksums[id(region)]
                properties["metadata"] = make_region_metadata(region.label, checksum, frame.origin)
            return _build_feature(geometry, "annotation", measurements, **properties)
        # QuPath has a single list of classes, in which the labels' names are already used.
        title = f"{name} (class)" if name.casefold() in LABELS else name
        classification = {"name": title, "color": class_colors[name]}
        metadata = {"class": name, "label": region.label}
        return _build_feature(
            geometry, "detection", measurements, classification=classification, metadata=metadata
        )

    _write_collection(path, starmap(make_feature, _iter_geometries(regions, frame)), frame)


def write_hot_spots(path: Path, hot_spots: Iterable[HotSpot], frame: QuPathFrame) -> None:
    detections = (
        Detection(title, HOT_SPOT_COLORS[method], polygon, area_mm2)
        for title, method, polygon, area_mm2 in hot_spots
    )
    write_detections(path, detections, frame)


def write_detections(path: Path, detections: Iterable[Detection], frame: QuPathFrame) -> None:
    """Write detections, of which QuPath handles millions; as many annotations would slow it."""

    def make_feature(detection: Detection, geometry: Geometry) -> Feature:
        classification = {"name": detection.class_name, "color": detection.color}
        return _build_feature(
            geometry, "detection", {AREA_KEY: detection.area_mm2}, classification=classification
        )

    _write_collection(path, starmap(make_feature, _iter_geometries(detections, frame)), frame)


def write_suggestions(
    path: Path, suggestions: Iterable[tuple[str, shapely.Polygon]], frame: QuPathFrame
) -> None:
    """Write unclassified annotations, each named after its reason, for the user to classify."""

    def make_feature(reason: str, square: shapely.Polygon) -> Feature:
        translated = affinity.translate(square, -frame.origin.x, -frame.origin.y)
        return _build_feature(shapely.geometry.mapping(translated), "annotation", {}, name=reason)

    _write_collection(path, starmap(make_feature, suggestions), frame)


def write_tiles(path: Path, table: TileTable, frame: QuPathFrame) -> None:
    _write_collection(path, _iter_tile_features(table, frame), frame)


def _iter_tile_features(table: TileTable, frame: QuPathFrame) -> Iterator[Feature]:
    names = table.header[table.header.index(_FIRST_MEASUREMENT) :]
    for x, y, width, height, status, *values in table:
        if not frame.intersects_box(x, y, x + width, y + height):
            continue
        left, top = x - frame.origin.x, y - frame.origin.y
        right, bottom = left + width, top + height
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        measurements = dict(zip(names, values, strict=True))
        label = measurements.pop("label")
        metadata = {name: measurements.pop(name) for name in _TEXT_COLUMNS if name in measurements}
        if label is None:
            extra_properties = {
                "name": status,
                "color": COLORS[status],
                "metadata": {"status": status},
            }
        else:
            extra_properties = make_classification(label) | (
                {"metadata": metadata} if metadata else {}
            )
        yield _build_feature(
            {"type": "Polygon", "coordinates": [ring]}, "tile", measurements, **extra_properties
        )


def _iter_geometries[Item: (Region, Detection)](
    objects: Iterable[Item], frame: QuPathFrame
) -> Iterator[tuple[Item, Geometry]]:
    """Yield the objects in `frame` with their GeoJSON geometry, from a single Shapely call."""
    if not (items := list(objects)):
        return
    polygons = [item.polygon for item in items]
    _, points, (ring_starts, first_rings) = shapely.to_ragged_array(polygons)
    points -= frame.origin
    spans = pairwise(first_rings.tolist())
    for item, bounds, (first, end) in zip(items, shapely.bounds(polygons), spans, strict=True):
        if frame.size is None or frame.intersects_box(*bounds):
            rings = [points[a:b].tolist() for a, b in pairwise(ring_starts[first : end + 1])]
            yield item, {"type": "Polygon", "coordinates": rings}


def make_classification(label: str) -> dict[str, Any]:
    """Return a label's `classification` property. QuPath fails on a class without a colour."""
    return {"classification": {"name": label.capitalize(), "color": COLORS[label]}}


def _build_feature(
    geometry: Geometry,
    object_type: str,
    measurements: Mapping[str, float | None],
    **extra_properties: Any,
) -> Feature:
    # QuPath fails on null and on NaN.
    finite = {name: v for name, v in measurements.items() if v is not None and math.isfinite(v)}
    properties = {"objectType": object_type, "measurements": finite, **extra_properties}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _write_collection(path: Path, features: Iterable[Feature], frame: QuPathFrame) -> None:
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
    with write_text_atomically(path) as file:
        origin = f'"{ORIGIN_KEY}":{encode(frame.origin)},' if frame.is_ambiguous else ""
        file.write(f'{{"type":"FeatureCollection",{origin}"features":[')
        for index, feature in enumerate(features):
            file.write((",\n" if index else "\n") + encode(feature))
        file.write("\n]}\n")
