"""The origin of each format's coordinates, on a slide whose scanned area starts at an offset.

ASAP reads OpenSlide's complete level 0, so its coordinates need no translation.
"""

from typing import Any, NamedTuple

from wsi.annotations.provenance import ORIGIN_KEY, find_declared_origins
from wsi.geometry import PointPx, SlideExtent

# dlup rounds the bounds down to this multiple when it imports HALO annotations.
_HALO_ALIGNMENT_PX = 256


class Origin(NamedTuple):
    point: PointPx = PointPx(0, 0)  # in level-0 pixels
    note: str | None = None  # set if `point` is an assumption


def resolve_geojson_origin(document: Any, extent: SlideExtent) -> Origin:
    """Return the declared origin if it is valid for the slide, and otherwise QuPath's."""
    default, declared = extent.qupath_origin, find_declared_origins(document)
    if len(declared) == 1 and declared <= {PointPx(0, 0), default, extent.bounds_origin}:
        return Origin(declared.pop())
    if declared:
        return Origin(
            default,
            f"declares the {ORIGIN_KEY} {' and '.join(str(list(o)) for o in sorted(declared))}, "
            f"but is read from this slide's {list(default)}. Check on which slide it was drawn.",
        )
    if extent.bounds_origin != default:
        return Origin(
            default,
            "is read in the coordinates of QuPath 0.7 and earlier. QuPath 0.8 crops this sparse "
            f'slide, so if it was drawn there, add "{ORIGIN_KEY}": {list(extent.bounds_origin)} '
            f'after its first brace. Add "{ORIGIN_KEY}": {list(default)} to confirm the default.',
        )
    return Origin(default)


def compute_halo_origin(extent: SlideExtent) -> Origin:
    return Origin(PointPx(*(px - px % _HALO_ALIGNMENT_PX for px in extent.qupath_origin)))


def make_assumed_origin(extent: SlideExtent, cropping_program: str) -> Origin:
    """Return (0, 0), for a format that is written both with and without the bounds offset."""
    if not any(extent.qupath_origin):
        return Origin()
    return Origin(
        note=f"is read from the slide's origin, but {cropping_program} may measure from the "
        f"scanned area at {tuple(extent.qupath_origin)}. Check the outlines in `slidemaps view`."
    )
