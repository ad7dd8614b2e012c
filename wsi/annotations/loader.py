"""Find the annotation file of a slide, detect its format from its content, and parse it."""

import gzip
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import shapely
from defusedxml import ElementTree
from shapely import affinity

from wsi.annotations.masks import MASK_SIGNATURES, parse_mask
from wsi.annotations.origins import (
    Origin,
    compute_halo_origin,
    make_assumed_origin,
    resolve_geojson_origin,
)
from wsi.annotations.parsers import (
    is_geojson,
    is_halo,
    parse_asap,
    parse_geojson,
    parse_imagescope,
    parse_ndpa,
    read_scan_center_nm,
)
from wsi.annotations.roi_table import has_roi_header, is_roi_table, parse_roi_table
from wsi.annotations.shapes import AnnotationFormatError, Shape
from wsi.errors import SlideError
from wsi.geometry import PointPx, SizePx, SlideExtent
from wsi.slide import Slide

ANNOTATION_SUFFIXES = (
    ".geojson", ".geojson.gz", ".json", ".json.gz", ".xml", ".xml.gz", ".annotations", ".ndpa",
)  # fmt: skip
_IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".ome.tif", ".ome.tiff")
_MASK_SUFFIXES = tuple(f"{sep}mask{suffix}" for sep in "-_. " for suffix in _IMAGE_SUFFIXES)

MAX_ANNOTATION_BYTES = 256_000_000
_SUPPORTED_FORMATS_HINT = (
    "give GeoJSON, XML from ASAP, ImageScope or HALO, NDPA, a PNG or TIFF mask, or a CSV file "
    "with the columns roi_name, x_base and y_base"
)
_UNSUPPORTED_FORMATS = {
    b"\xac\xed": "is QuPath's own data file; in QuPath, export its objects as GeoJSON",
    b"PK\x03\x04": f"is a ZIP archive; unpack it, and {_SUPPORTED_FORMATS_HINT}",
    b"Iout": "is an ImageJ ROI; import it into QuPath, and export it as GeoJSON",
    b"\xff\xd8\xff": "is a JPEG, which blurs a mask's values; save the mask as PNG or TIFF",
    b"SQLite": f"is a database; {_SUPPORTED_FORMATS_HINT}",
}
_LEADING_BYTES = b" \t\r\n\0\xef\xbb\xbf\xff\xfe"  # white space and byte-order marks


class AnnotationNotFoundError(SlideError):
    """The directory has no annotation file that is named after the slide."""


def is_mask_name(path: Path) -> bool:
    """Return whether `path` is named like a slide's mask, such as `a_mask.tif`."""
    return path.name.casefold().endswith(_MASK_SUFFIXES)


def find_annotation_file(slide: Path, directory: Path) -> Path:
    """Find the annotation file in `directory` that is named after `slide`."""
    files = {name.casefold(): name for name in os.listdir(directory)}  # noqa: PTH208 (paths are slow)
    is_same_directory = directory.resolve() == slide.parent.resolve()
    for names in _list_candidate_names(slide, is_same_directory):
        matches = sorted(
            {directory / files[key] for key in map(str.casefold, names) if key in files}
        )
        if is_same_directory:  # a table next to a slide may hold anything
            matches = [
                path for path in matches if path.suffix.lower() != ".csv" or is_roi_table(path)
            ]
        if len(matches) > 1:
            raise SlideError(
                f"both {matches[0]} and {matches[1].name} could annotate {slide.name}; "
                "remove one, or choose in a manifest"
            )
        if matches:
            return matches[0]
    stem = slide.stem.removesuffix(".ome")
    raise AnnotationNotFoundError(
        f"{directory} has no {stem}.geojson, {stem}.xml, {stem}.annotations, {slide.name}.ndpa, "
        f"{stem}.csv or {stem}_mask.png for {slide.name}"
    )


def _list_candidate_names(slide: Path, is_same_directory: bool) -> list[list[str]]:
    """List file names in priority groups. Masks, often derived from polygons, follow them."""
    stems = [slide.name, slide.stem, slide.stem.removesuffix(".ome")]
    vector_names = [[stem + suffix for suffix in ANNOTATION_SUFFIXES] for stem in stems]
    # NDP.view always uses the slide's full file name, so that name has no extra priority.
    vector_names[0].remove(f"{slide.name}.ndpa")
    vector_names[1].append(f"{slide.name}.ndpa")
    # In the slide's directory, an image with the same stem is a preview or the slide itself.
    suffixes = _MASK_SUFFIXES if is_same_directory else _MASK_SUFFIXES + _IMAGE_SUFFIXES
    mask_names = [[stem + suffix for suffix in suffixes] for stem in stems]
    return vector_names + mask_names + [[f"{stem}.csv"] for stem in stems]


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def parse_file(path: Path, slide: Slide | SlideExtent | None) -> tuple[Iterable[Shape], list[str]]:
    """Return the shapes in level-0 pixels from the slide origin, and notes on any assumptions."""
    if (signature := _read_signature(path)) in MASK_SIGNATURES:
        return parse_mask(path, signature, _require_slide(slide, "a mask image").size), []
    shapes, origin = _parse_content(_read_content(path), slide)
    notes = [f"{path.name} {origin.note}"] if origin.note else []
    return (_translate_shape(shape, origin.point) for shape in shapes), notes


def _get_extent(slide: Slide | SlideExtent | None) -> SlideExtent:
    if not isinstance(slide, Slide):
        return slide or SlideExtent(SizePx(0, 0))
    origin = slide.reader.qupath_origin
    return SlideExtent(slide.size, origin, slide.reader.sparse_origin or origin)


def _parse_content(
    content: bytes, slide: Slide | SlideExtent | None
) -> tuple[Iterable[Shape], Origin]:
    first_character = content.lstrip(_LEADING_BYTES)[:1]
    if first_character == b"<":
        return _parse_xml(ElementTree.fromstring(content), slide)
    if first_character in (b"{", b"["):
        document = json.loads(content)
        if not is_geojson(document):
            raise AnnotationFormatError(f"is JSON, but not GeoJSON; {_SUPPORTED_FORMATS_HINT}")
        return parse_geojson(document), resolve_geojson_origin(document, _get_extent(slide))
    if has_roi_header(content):
        origin = make_assumed_origin(_get_extent(slide), "Slideflow's script for QuPath")
        return parse_roi_table(content), origin
    if not first_character:
        raise AnnotationFormatError("is empty; export the annotations again")
    reasons = (
        reason for start, reason in _UNSUPPORTED_FORMATS.items() if content.startswith(start)
    )
    raise AnnotationFormatError(
        next(reasons, f"is in a format that is not read; {_SUPPORTED_FORMATS_HINT}")
    )


def _read_content(path: Path) -> bytes:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        content = file.read(MAX_ANNOTATION_BYTES + 1)
    if len(content) > MAX_ANNOTATION_BYTES:
        raise AnnotationFormatError(
            f"is over the limit of {MAX_ANNOTATION_BYTES:,} bytes; export its annotations "
            "without the detections"
        )
    return content


def _parse_xml(root: Element, slide: Slide | SlideExtent | None) -> tuple[Iterable[Shape], Origin]:
    def is_list_element(tag: str, child_path: str) -> bool:
        return root.tag == tag and (len(root) == 0 or root.find(child_path) is not None)

    if root.tag == "ASAP_Annotations":
        return parse_asap(root), Origin()
    if is_list_element("Annotations", child_path="Annotation/Regions"):
        extent = _get_extent(slide)
        origin = (
            compute_halo_origin(extent)
            if is_halo(root)
            else make_assumed_origin(extent, "ImageScope")
        )
        return parse_imagescope(root), origin
    if is_list_element("annotations", child_path="ndpviewstate"):
        slide = _require_slide(slide if isinstance(slide, Slide) else None, "NDPA, in nanometres")
        if (center_nm := read_scan_center_nm(slide.path)) is not None:
            return parse_ndpa(root, slide, center_nm), Origin()
        return parse_ndpa(root, slide, (0, 0)), Origin(
            note=f"is placed as if at the centre of the glass, since {slide.path.name} does not "
            "say where it was scanned. Check the outlines, or use the original NDPI."
        )
    raise AnnotationFormatError(
        f"is XML of another kind (<{root.tag[:40]}>); {_SUPPORTED_FORMATS_HINT}"
    )


def _require_slide[SlideT](slide: SlideT | None, format_name: str) -> SlideT:
    if slide is None:
        raise AnnotationFormatError(
            f"is {format_name}, which can only be placed on a slide; give GeoJSON here"
        )
    return slide


def _translate_shape(shape: Shape, origin: PointPx) -> Shape:
    if shape.area is None or not any(origin):
        return shape
    # Rounding in the shift can make an edge touch its neighbour.
    translated = affinity.translate(shape.area, *origin)
    return replace(
        shape, area=shapely.make_valid(translated, method="structure", keep_collapsed=False)
    )
