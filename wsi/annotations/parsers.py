"""Parsers for polygon annotations.

* GeoJSON, as written by every version of QuPath.
* ASAP XML, with the conventions of the CAMELYON challenges.
* Aperio ImageScope XML, and HALO's dialect of it.
* Hamamatsu NDPA, whose coordinates are in nanometers from the center of the glass slide.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import shapely
import tifffile

from wsi.annotations.provenance import infer_provenance
from wsi.annotations.shapes import (
    AnnotationFormatError,
    Point,
    Role,
    Shape,
    deduplicate_names,
    make_ellipse,
    make_polygon,
    make_rectangle,
    parse_number,
    parse_points,
)
from wsi.slide import Slide, is_plausible

MAX_NESTING = 20
_DETECTION_TYPES = ("detection", "tile", "cell")
_MAX_CLASS_LENGTH = 1000

# CAMELYON16 draws tumour in groups _0 and _1, and the normal tissue inside it in _2.
_CLASS_OF_GROUP = {"_0": "Tumor", "_1": "Tumor"}
_NEGATIVE_GROUPS = {"_2", "exclusion", "exclusions", "exclude", "excluded"}
# CAMELYON17 outlines metastases loosely, and corrects them with `normal` drawn on top.
_METASTASIS_GROUPS = {"metastases", "metastasis"}
_OTHER_LAYER, _METASTASIS_LAYER = _LAYERS = (0, 1)
_DEFAULT_NAME = re.compile(r"Annotation \d+")

# HALO writes these words where ImageScope writes the numbers.
_KINDS = {"0": "polygon", "1": "rectangle", "2": "ellipse", "3": "arrow", "4": "ruler", "5": "plot"}

_OFFSET_TAGS = (65422, 65423)  # NDPI's XOffsetFromSlideCentre and YOffsetFromSlideCentre


def is_geojson(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, list) or (isinstance(first, dict) and "type" in first)


def parse_geojson(node: Any, depth: int = 0) -> Iterator[Shape]:
    """Yield the shapes of a collection, list, feature or geometry."""
    if depth > MAX_NESTING:
        raise ValueError(f"its collections nest deeper than the limit of {MAX_NESTING}")
    if isinstance(node, list):
        node = {"type": "FeatureCollection", "features": node}
    if not isinstance(node, dict):
        raise ValueError(f"expected a GeoJSON object, found {str(node)[:40]!r}")
    kind = node["type"]
    if kind in ("FeatureCollection", "GeometryCollection"):
        for member in node["features" if kind == "FeatureCollection" else "geometries"]:
            yield from parse_geojson(member, depth + 1)
    elif kind == "Feature":
        yield from _parse_feature(node, depth)
    elif kind == "Polygon":
        yield Shape(kind, make_polygon(node["coordinates"]))
    elif kind == "MultiPolygon":
        yield Shape(kind, shapely.union_all([make_polygon(p) for p in node["coordinates"]]))
    elif kind in ("Point", "MultiPoint", "LineString", "MultiLineString"):
        yield Shape(kind)
    else:
        raise ValueError(f"{str(kind)[:40]!r} is no GeoJSON type")


def _parse_feature(feature: dict[str, Any], depth: int) -> Iterator[Shape]:
    properties = feature.get("properties") or {}
    object_type = _get_object_type(feature, properties)
    if object_type in _DETECTION_TYPES:
        yield Shape(object_type, role=Role.DETECTION)
    elif object_type == "root":
        pass  # it only holds the others
    elif feature.get("geometry") is None:
        yield Shape("feature without geometry")
    elif object_type == "tmacore" and properties.get("isMissing"):
        yield Shape("missing TMA core")
    else:
        # An object's name is free text, so its class takes precedence.
        title = _to_text(properties.get("name"))
        name = _get_class_name(properties.get("classification")) or title
        role = Role.FRAME if object_type == "tmacore" else Role.AREA
        for shape in parse_geojson(feature["geometry"], depth + 1):
            provenance = infer_provenance(properties, name, shape.area)
            yield replace(
                shape,
                names=deduplicate_names([name]),
                role=role,
                title=title,
                provenance=provenance,
            )
    for child in properties.get("childObjects") or feature.get("childObjects") or []:
        yield from parse_geojson(child, depth + 1)


def _get_object_type(feature: dict[str, Any], properties: dict[str, Any]) -> str:
    """Normalize the object type: `tmaCore`, `tma_core` and `TMACoreObject` become `tmacore`."""
    if feature.get("nucleusGeometry"):
        return "cell"
    declared = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return str(declared).lower().replace("_", "").removeprefix("path").removesuffix("object")


def _get_class_name(classification: Any) -> str | None:
    if isinstance(classification, str) and classification.lstrip().startswith("{"):
        classification = _parse_class_literal(classification.strip())
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names")
    if isinstance(classification, list):
        return ": ".join(classification)
    return _to_text(classification)


def _to_text(value: Any) -> str | None:
    # A table library writes a missing class as NaN, which is a float.
    return str(value).strip() if isinstance(value, str | int) else None


def _parse_class_literal(text: str) -> dict[str, Any]:
    """Parse a classification that GeoPandas serialized as a Python dict or JSON, without `eval`.

    Only the names are parsed, since the color may be written as `array([200, 0, 0])`.
    """
    try:
        expression = ast.parse(text[:_MAX_CLASS_LENGTH], mode="eval").body
    except (SyntaxError, MemoryError):  # the parser reports deep nesting as a lack of memory
        expression = None
    if not isinstance(expression, ast.Dict):
        raise ValueError(f"the class {text[:40]!r} cannot be read")
    return {
        key.value: ast.literal_eval(value)
        for key, value in zip(expression.keys, expression.values, strict=True)
        if isinstance(key, ast.Constant) and key.value in ("name", "names")
    }


def parse_asap(root: Element) -> Iterator[Shape]:
    parents = {
        group.get("Name", ""): group.get("PartOfGroup", "")
        for group in root.iterfind("AnnotationGroups/Group")
    }
    for annotation in root.iterfind("Annotations/Annotation"):
        kind = annotation.get("Type", "Polygon")
        if kind.lower() not in ("polygon", "rectangle", "spline"):
            yield Shape(kind)
            continue
        points = parse_points(annotation.iterfind("Coordinates/Coordinate"))
        area = make_rectangle(points) if kind.lower() == "rectangle" else make_polygon([points])
        names, title = _get_class_names(annotation, parents), _get_title(annotation)
        lowered = {name.lower() for name in names}
        if lowered & _NEGATIVE_GROUPS:
            yield from (Shape(kind, area, names, Role.NEGATIVE, layer) for layer in _LAYERS)
        elif "normal" in lowered:
            yield Shape(kind, area, names, Role.AREA, _OTHER_LAYER, title)
            yield Shape(kind, area, names, Role.NEGATIVE, _METASTASIS_LAYER)
        else:
            layer = _METASTASIS_LAYER if lowered & _METASTASIS_GROUPS else _OTHER_LAYER
            yield Shape(kind, area, names, Role.AREA, layer, title)


def _get_title(annotation: Element) -> str | None:
    """Return the annotation's name, or None if it is ASAP's default name."""
    name = annotation.get("Name", "").strip()
    return None if _DEFAULT_NAME.fullmatch(name) else name or None


def _get_class_names(annotation: Element, parents: dict[str, str]) -> tuple[str, ...]:
    """Return the names of the group and its ancestors, or the title if there is no group."""
    names: list[str] = []
    group = annotation.get("PartOfGroup", "")
    while group not in ("", "None", *names):
        names.append(group)
        group = parents.get(group, "")
    if not names and (title := _get_title(annotation)):
        names.append(title)
    return deduplicate_names(_CLASS_OF_GROUP.get(name, name) for name in names)


def is_halo(root: Element) -> bool:
    """Return whether ImageScope-style XML is HALO's, which names its vertices `V`."""
    return root.find("Annotation/Regions/Region/Vertices/V") is not None


def parse_imagescope(root: Element) -> Iterator[Shape]:
    for index, layer in enumerate(root.iterfind("Annotation")):
        for region in layer.iterfind("Regions/Region"):
            yield _parse_region(region, _get_layer_names(layer), index)


def _parse_region(region: Element, layer_names: list[str | None], layer: int) -> Shape:
    declared_kind = region.get("Type", "0")
    kind = _KINDS.get(declared_kind, declared_kind.lower())
    if kind not in ("polygon", "rectangle", "ellipse"):
        return Shape("marker" if kind.isdigit() else kind)
    points = parse_points(region.iterfind("Vertices/*"))
    if kind == "polygon":
        if _has_flag(region, "HasEndcaps") and points[:1] != points[-1:]:
            return Shape("line")
        area = make_polygon([points])
    else:
        area = make_rectangle(points) if kind == "rectangle" else make_ellipse(points)
    values = [attribute.get("Value") for attribute in region.iterfind("Attributes/Attribute")]
    names = deduplicate_names([*values, region.get("Text"), *layer_names])
    role = Role.NEGATIVE if _has_flag(region, "NegativeROA") else Role.AREA
    return Shape(kind, area, names, role, layer, region.get("Text", "").strip() or None)


def _get_layer_names(layer: Element) -> list[str | None]:
    names = [layer.get("Name")]
    for attribute in layer.iterfind("Attributes/Attribute"):
        # Some data sets rename a layer's empty `Description` attribute after its class.
        heading = attribute.get("Name")
        names.append(attribute.get("Value") or (None if heading == "Description" else heading))
    return names


def _has_flag(region: Element, flag: str) -> bool:
    return region.get(flag, "").lower() in ("1", "true")


def read_scan_center_nm(slide_path: Path) -> Point | None:
    """Read the offset of the scan's center from the glass slide's center, if declared."""
    if not slide_path.is_file():
        return None
    try:
        with tifffile.TiffFile(slide_path) as file:
            x_nm, y_nm = (file.pages.first.tags.valueof(tag) for tag in _OFFSET_TAGS)
    except tifffile.TiffFileError:
        return None
    return None if x_nm is None or y_nm is None else (x_nm, y_nm)


def parse_ndpa(root: Element, slide: Slide, center_nm: Point) -> Iterator[Shape]:
    # NDP.view used the declared pixel size, even if the user overrides it with --mpp.
    declared = slide.reader.declared_spacing
    nm_per_px = np.multiply(
        declared if declared and is_plausible(declared) else slide.spacing, 1000
    )

    def to_pixels(points_nm: list[Point]) -> list[Point]:
        from_center_px = (np.reshape(points_nm, (-1, 2)) - center_nm) / nm_per_px
        return (from_center_px + np.divide(slide.size, 2)).tolist()

    for view in root.iterfind("ndpviewstate"):
        if (unit := view.findtext("coordformat", "nanometers").strip()) != "nanometers":
            raise AnnotationFormatError(
                f"has coordinates in {unit[:40]!r}, not nanometers; save it again in NDP.view"
            )
        names = deduplicate_names([view.findtext("title")])
        for annotation in view.iterfind("annotation"):
            kind = annotation.get("type", "freehand")
            if kind == "circle":
                (x, y), radius = _parse_point(annotation), _parse_coordinate(annotation, "radius")
                corners = [(x - radius, y - radius), (x + radius, y + radius)]
                yield Shape(kind, make_ellipse(to_pixels(corners)), names)
            elif kind != "freehand":  # rectangles are written as freehand too
                yield Shape(kind)
            elif annotation.findtext("closed", "1").strip() == "0":
                yield Shape("line")
            else:
                vertices = [_parse_point(point) for point in annotation.iterfind("pointlist/point")]
                yield Shape(kind, make_polygon([to_pixels(vertices)]), names)


def _parse_point(element: Element) -> Point:
    return _parse_coordinate(element, "x"), _parse_coordinate(element, "y")


def _parse_coordinate(element: Element, tag: str) -> float:
    if (text := element.findtext(tag)) is None:
        raise KeyError(tag)
    return parse_number(text)
