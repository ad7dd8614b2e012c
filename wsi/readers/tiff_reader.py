"""Read TIFF slides: Aperio, Philips, ImageJ, OME and generic TIFF.

Files whose tiles form a regular grid are read with tifffile, and all others with OpenSlide.
"""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openslide
from defusedxml import ElementTree
from tifffile import COMPRESSION, TiffFile, TiffPage

from wsi.errors import SlideError
from wsi.geometry import PointPx
from wsi.readers.base import Reader, format_focal_plane_note
from wsi.readers.ome_tiff import read_ome_images
from wsi.readers.openslide_reader import CONVERSION_HINT, OpenSlideReader
from wsi.readers.planes import Plane, StackedPlanes
from wsi.readers.pyramid import Pyramid, is_same_image
from wsi.readers.raster_reader import StoredImage, make_stack_error
from wsi.readers.scenes import open_scans
from wsi.readers.spacing import set_spacing
from wsi.readers.tiff_io import (
    TiffOpener,
    get_page_area,
    list_pages,
    list_sub_pages,
    open_page_plane,
    require_all_pixels,
)

# Aperio and Philips start a line of the description with the word; QPTIFF has it in XML.
_PHOTOGRAPH_DESCRIPTION = re.compile(
    r"(?:^|<ImageType>)(label|macro|overview|thumbnail)(?:[ _]image)?(?: \d+x\d+| -|<|\s*$)",
    re.I | re.M,
)

_TIFFFILE_VENDORS = (None, "generic-tiff", "aperio", "philips")
# The pages of these are not the slide until they are stitched or placed.
_STITCHED_FORMATS = {"bif": "Ventana BIF", "scn": "Leica SCN", "ndpi": "Hamamatsu NDPI"}
_APERIO_JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB)
_NDPI_MAGNIFICATION, _NDPI_FOCAL_PLANE = 65421, 65424


def read_page_images(tiff: TiffFile, open_files: ExitStack) -> list[StoredImage]:
    pages = [page for page in list_pages(tiff) if not page.is_mask]
    first = pages[0]
    if first.is_tiled and (first.is_svs or first.is_philips):
        return _read_scanner_images(pages, open_files)
    if first.samplesperpixel == 1 and sum(page.shape == first.shape for page in pages) > 1:
        return [_build_channel_image(tiff, open_files)]
    imagej = tiff.imagej_metadata or {}
    if imagej.get("images", 1) > imagej.get("channels", 1):
        raise make_stack_error("Z or T")

    largest = max(pages, key=get_page_area)
    bases = [page for page in pages if page is largest or not page.is_reduced]
    images = [_build_image(base, [], open_files) for base in bases]
    for page in sorted(
        (page for page in pages if page not in bases), key=get_page_area, reverse=True
    ):
        pyramids = [
            image.pyramid
            for image, base in zip(images, bases, strict=True)
            if _is_possible_level(page, base)
        ]
        if len(pyramids) == 1:
            pyramids[0].add_declared(open_page_plane(page, open_files))
        elif pyramids:  # the order of pages need not tell whose level it is
            plane = open_page_plane(page, open_files)
            if not any(pyramid.add_if_copy(plane) for pyramid in pyramids):
                pyramids[0].skip_level(plane.size, "shows none of the scans")
    _reject_focal_planes(images)
    return images


def _is_possible_level(page: TiffPage, base: TiffPage) -> bool:
    is_photograph = _get_photograph_name(page) or _get_photograph_name(base)
    return (
        not is_photograph
        and page.is_tiled == base.is_tiled
        and get_page_area(page) < get_page_area(base)
    )


def _get_photograph_name(page: TiffPage) -> str | None:
    match = _PHOTOGRAPH_DESCRIPTION.search(page.description)
    return match[1] if match else None


def _build_image(base: TiffPage, levels: list[TiffPage], open_files: ExitStack) -> StoredImage:
    pyramid = Pyramid(open_page_plane(base, open_files))
    for page in sorted(levels + list_sub_pages(base), key=get_page_area, reverse=True):
        pyramid.add_declared(open_page_plane(page, open_files))
    name = _get_photograph_name(base) or base.tags.valueof("PageName") or f"page {base.index + 1}"
    image = StoredImage(str(name), pyramid)
    set_spacing(image, base)
    return image


def _read_scanner_images(pages: list[TiffPage], open_files: ExitStack) -> list[StoredImage]:
    """Read an Aperio or Philips scan: all tiled pages are its levels, even if unmarked."""
    base, *others = [
        p for p in pages if p is pages[0] or (p.is_tiled and not _get_photograph_name(p))
    ]
    image = _build_image(base, others, open_files)
    if planes := sum(page.shape == base.shape for page in others):
        image.notes.append(format_focal_plane_note(planes + 1, "the first"))
    return [image]


def _build_channel_image(tiff: TiffFile, open_files: ExitStack) -> StoredImage:
    """Stack grayscale pages of equal size, if the file declares them as channels."""
    series = tiff.series[0]
    if series.axes != "CYX":
        raise SlideError("is a stack of greyscale images; slidemaps needs a colour (RGB) H&E scan")
    planes: list[Plane] = [
        StackedPlanes([open_page_plane(page.aspage(), open_files) for page in level.pages if page])
        for level in series.levels
    ]
    image = StoredImage("page 1", Pyramid(planes[0]))
    for plane in planes[1:]:
        image.pyramid.add_declared(plane)
    set_spacing(image, series.keyframe)
    return image


def _reject_focal_planes(images: list[StoredImage]) -> None:
    """Reject pages of equal size and content, which would count the same tissue repeatedly."""
    latest_of_size: dict[tuple[int, int], StoredImage] = {}
    for image in images:
        previous = latest_of_size.get(image.size)
        if previous and is_same_image(previous.pyramid.base, image.pyramid.base):
            raise make_stack_error("Z or T")
        latest_of_size[image.size] = image


def open_tiff_slide(path: Path, open_files: ExitStack) -> Reader:
    with TiffOpener(open_files) as opener:
        return _open_by_vendor(path, opener)


def _open_by_vendor(path: Path, opener: TiffOpener) -> Reader:
    tiff = opener.open(path)
    if tiff.is_ome:
        reader = open_scans(read_ome_images(path, tiff, opener))
        reader.name = "tifffile (ome)"
        return reader
    vendor = openslide.OpenSlide.detect_format(path)
    is_aperio_jpeg_2000 = vendor == "aperio" and tiff.pages.first.compression in _APERIO_JPEG_2000
    if vendor not in _TIFFFILE_VENDORS or is_aperio_jpeg_2000:
        require_all_pixels(tiff)
        reader = OpenSlideReader(path)
        reader.notes += _get_focal_plane_notes(tiff)
        return reader
    for flag, name in _STITCHED_FORMATS.items():
        if getattr(tiff, f"is_{flag}"):
            raise SlideError(f"is a {name} file that OpenSlide does not know; {CONVERSION_HINT}")
    reader = open_scans(read_page_images(tiff, opener.open_files))
    reader.name = f"tifffile ({vendor or 'generic-tiff'})"
    if vendor == "generic-tiff" and not reader.scenes:
        reader.sparse_origin = _find_sparse_origin(tiff.pages.first)
    return reader


def _find_sparse_origin(page: TiffPage) -> PointPx | None:
    """Return the bounds offset that OpenSlide 4.0.1 derives from the stored tiles, unless zero."""
    shape = (-(-page.imagelength // page.tilelength), -(-page.imagewidth // page.tilewidth))
    is_stored = np.resize(page.databytecounts, shape) > 0
    column, row = (int(is_stored.any(axis).argmax()) for axis in (0, 1))
    return PointPx(column * page.tilewidth, row * page.tilelength) if column or row else None


def _get_focal_plane_notes(tiff: TiffFile) -> list[str]:
    """Describe the focal planes of an NDPI or SCN file, which OpenSlide silently skips."""
    depths = {
        page.tags.valueof(_NDPI_FOCAL_PLANE, 0)
        for page in list_pages(tiff)
        if page.tags.valueof(_NDPI_MAGNIFICATION, 0) > 0  # the macro image's is negative
    }
    if tiff.is_scn:
        dimensions = ElementTree.fromstring(tiff.scn_metadata).iterfind(".//{*}dimension")
        depths = {dimension.get("z", "0") for dimension in dimensions}
    return [format_focal_plane_note(len(depths), "the one at z = 0")] if len(depths) > 1 else []
