"""Read masks, and annotations from QuPath, ASAP, ImageScope, HALO, NDP.view and Slideflow."""

import csv
import struct
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import shapely
from defusedxml import DefusedXmlException
from shapely.geometry.base import BaseGeometry
from tifffile import TiffFileError

from wsi.annotations.loader import (
    ANNOTATION_SUFFIXES,
    AnnotationNotFoundError,
    find_annotation_file,
    is_mask_name,
    parse_file,
)
from wsi.annotations.provenance import Provenance
from wsi.annotations.shapes import AnnotationFormatError, Area, Role, resolve_overlaps
from wsi.errors import SlideError
from wsi.geometry import SizePx, SlideExtent
from wsi.slide import Slide

__all__ = [
    "ANNOTATION_SUFFIXES",
    "AnnotationNotFoundError",
    "Annotations",
    "Area",
    "Provenance",
    "find_annotation_file",
    "is_mask_name",
    "read_annotations",
]


@dataclass(frozen=True)
class Annotations:
    path: Path
    areas: list[Area]  # with negative regions and `ignored` cut out
    ignored: list[BaseGeometry] = field(default_factory=list)  # never to be given a label
    skipped: Counter[str] = field(default_factory=Counter)  # counts by shape type
    notes: list[str] = field(default_factory=list)

    def describe_predictions(self) -> str | None:
        """Return a warning if the file holds regions that slidemaps predicted."""
        count = sum(area.provenance is not Provenance.USER for area in self.areas)
        if not count:
            return None
        return (
            f"{count} of the {len(self.areas)} outlines in {self.path.name} are regions that "
            "slidemaps predicted. They are used as ground truth, which is valid only if someone "
            "has reviewed each of them."
        )

    def require_on_slide(self, size: SizePx) -> None:
        slide_extent = f"the slide spans (0, 0) to ({size.width}, {size.height})"
        if not self.areas and self.ignored:
            raise SlideError(
                f"{self.path} has no area outside its classes that end in *, which mark what to "
                "ignore; draw the regions to use as well"
            )
        if not self.areas:
            raise SlideError(
                f"{self.path} has no area (its extent is 0 × 0 px, and {slide_extent}); it is "
                "blank, or holds only points, lines and negative regions; draw polygons"
            )
        geometries = [area.geometry for area in self.areas]
        if not shapely.intersects(geometries, shapely.box(0.5, 0.5, *size).buffer(-0.25)).any():
            left, top, right, bottom = shapely.total_bounds(geometries)
            raise SlideError(
                f"{self.path} spans ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f}) px, but "
                f"{slide_extent}; check that it was drawn on this slide at full resolution"
            )


def read_annotations(path: Path, slide: Slide | SlideExtent | None = None) -> Annotations:
    """Read annotated areas in level-0 pixels. Masks and NDPA files require `slide`."""
    try:
        return _parse_annotations(path, slide)
    except AnnotationFormatError as error:
        raise SlideError(f"{path} {error}") from error
    except FileNotFoundError as error:
        raise SlideError(f"{path} does not exist; check the path") from error
    except DefusedXmlException as error:
        raise SlideError(
            f"{path} declares XML entities, which are never expanded; remove them"
        ) from error
    except RecursionError as error:
        raise SlideError(f"{path} nests deeper than any annotation file does") from error
    except KeyError as error:
        raise SlideError(f"{path} is not a valid annotation file: {error} is missing") from error
    except (
        OSError, EOFError, zlib.error, struct.error, ValueError, TypeError, AttributeError,
        LookupError, ArithmeticError, shapely.errors.GEOSException, TiffFileError, csv.Error,
        SyntaxError,  # from the XML and PNG parsers
        RuntimeError,  # from TIFF's codecs
    ) as error:  # fmt: skip
        raise SlideError(f"{path} is not a valid annotation file: {error}") from error


def _parse_annotations(path: Path, slide: Slide | SlideExtent | None) -> Annotations:
    shapes, notes = parse_file(path, slide)
    detections: Counter[str] = Counter()
    without_area: Counter[str] = Counter()
    annotated = []
    for shape in shapes:
        if shape.role is Role.DETECTION:
            detections[shape.kind] += 1
        elif shape.area is None or shape.area.is_empty:
            without_area[shape.kind] += 1
        else:
            annotated.append(shape)
    if detections and not annotated:
        raise AnnotationFormatError(
            "holds no annotated area, only objects that a program made "
            f"({_format_counts(detections)}); in QuPath, draw annotations and export those"
        )
    for reason, skipped in (("being no annotation", detections), ("having no area", without_area)):
        if skipped:
            notes.append(f"Skipped in {path.name}, for {reason}: {_format_counts(skipped)}.")
    areas, ignored = resolve_overlaps(annotated)
    return Annotations(path, areas, ignored, detections + without_area, notes)


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} × {kind}" for kind, count in sorted(counts.items()))
