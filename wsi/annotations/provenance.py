"""Recognize the regions that slidemaps exported, also after QuPath has saved them again.

QuPath preserves an object's metadata, but may reorder its vertices and assign it an id.
"""

import zlib
from enum import Enum, auto
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from wsi.geometry import PointPx

AREA_KEY, MEAN_PROBABILITY_KEY = "area_mm2", "mean_p_malignant"
_CHECKSUM_KEY = "slidemaps-region-1"
# A member of a FeatureCollection, and a metadata key, which survives an export from QuPath.
ORIGIN_KEY = "origin_px"


class Provenance(Enum):
    USER = auto()  # drawn or reclassified by the user
    PREDICTION = auto()  # exported by slidemaps, and unmodified
    DERIVED = auto()  # exported by slidemaps, and reshaped or without a checksum


def compute_checksums(polygons: ArrayLike, origin: tuple[int, int] = (0, 0)) -> list[str]:
    """Hash each polygon's area, perimeter and bounds from `origin`, which ignore vertex order."""
    bounds = shapely.bounds(polygons) - np.tile(origin, 2)
    invariants = np.column_stack([shapely.area(polygons), shapely.length(polygons), bounds])
    return [f"{zlib.crc32(row):08x}" for row in invariants.round().astype("<i8", order="C")]


def make_region_metadata(label: str, checksum: str, origin: PointPx) -> dict[str, str]:
    return {_CHECKSUM_KEY: f"{label} {checksum}", ORIGIN_KEY: f"{origin.x} {origin.y}"}


def infer_provenance(
    properties: dict[str, Any], class_name: str | None, polygon: BaseGeometry | None
) -> Provenance:
    """Classify a GeoJSON feature. `polygon` is in the coordinates of its file."""
    if polygon is None or polygon.is_empty:
        return Provenance.USER
    if not (recorded := _get_metadata(properties).get(_CHECKSUM_KEY)):
        # Measurements are a mapping, or a list of names and values before QuPath 0.4.
        is_exported = MEAN_PROBABILITY_KEY in str(properties.get("measurements"))
        return Provenance.DERIVED if is_exported else Provenance.USER
    label, _, checksum = str(recorded).partition(" ")
    if label != (class_name or "").casefold():
        return Provenance.USER
    is_unmodified = [checksum] == compute_checksums([polygon])
    return Provenance.PREDICTION if is_unmodified else Provenance.DERIVED


def find_declared_origins(document: Any) -> set[PointPx]:
    """Return the origin that a GeoJSON document declares, or else those of its features."""
    if isinstance(document, dict) and ORIGIN_KEY in document:
        return {_parse_origin(document[ORIGIN_KEY])}
    features = document.get("features", [document]) if isinstance(document, dict) else document
    metadata = (_get_metadata(f.get("properties")) for f in features if isinstance(f, dict))
    return {_parse_origin(str(m[ORIGIN_KEY]).split()) for m in metadata if ORIGIN_KEY in m}


def _parse_origin(coordinates: Any) -> PointPx:
    try:
        return PointPx(*map(int, coordinates))
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{ORIGIN_KEY} must be [x, y], not {str(coordinates)[:40]}") from error


def _get_metadata(properties: Any) -> dict[str, Any]:
    metadata = properties.get("metadata") if isinstance(properties, dict) else None
    return metadata if isinstance(metadata, dict) else {}
