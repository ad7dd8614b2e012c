"""The images that an OME-TIFF's XML lists.

tifffile's own series skip images that it cannot place, and give black for files that are missing.
"""

from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree
from tifffile import TiffFile, TiffPage

from wsi.errors import SlideError
from wsi.readers.base import parse_spacing
from wsi.readers.planes import Plane, StackedPlanes
from wsi.readers.pyramid import Pyramid
from wsi.readers.raster_reader import StoredImage, get_channel_order, make_stack_error
from wsi.readers.spacing import set_spacing, to_micrometers
from wsi.readers.tiff_io import (
    TiffOpener,
    get_page_area,
    list_pages,
    list_sub_pages,
    open_page_plane,
)


def read_ome_images(path: Path, tiff: TiffFile, opener: TiffOpener) -> list[StoredImage]:
    files, open_files = _FileSet(path, tiff, opener), opener.open_files
    elements = files.root.findall("{*}Image")
    # Each file of a set may list the images of them all, and is a slide of its own.
    local_elements = [
        (n, image) for n, image in enumerate(elements, 1) if files.contains_part_of(image)
    ]
    if not local_elements:
        raise SlideError("has OME-XML that describes none of its pixels; export it again")
    images = [
        _build_image(element, number, files, open_files) for number, element in local_elements
    ]
    if external_count := len(elements) - len(local_elements):
        for image in images:
            image.notes.append(
                f"{external_count} of the images that the file lists are in other files."
            )
    if len(images) == 1:  # some writers append levels as pages that the XML does not list
        for page in sorted(files.get_unlisted_pages(), key=get_page_area, reverse=True):
            if page.samplesperpixel == images[0].pyramid.base.channels:
                images[0].pyramid.add_if_copy(open_page_plane(page, open_files))
    return images


class _FileSet:
    """An OME-TIFF and the sibling files that its XML references."""

    def __init__(self, path: Path, tiff: TiffFile, opener: TiffOpener) -> None:
        self._path, self._opener = path, opener
        self._pages = {path.name: list_pages(tiff)}
        self._listed: list[TiffPage] = []
        self.root = ElementTree.fromstring(tiff.ome_metadata)
        self._uuid = self.root.get("UUID")
        if (pointer := self.root.find("{*}BinaryOnly")) is not None:
            companion = self._find_sibling(pointer.attrib["MetadataFile"])
            is_xml = companion.suffix.lower() in (".ome", ".xml")
            xml = companion.read_bytes() if is_xml else opener.open(companion).ome_metadata
            self.root = ElementTree.fromstring(xml)
        self._named_files = {uuid.get("FileName") for uuid in self.root.iterfind(".//{*}UUID")}

    def _find_sibling(self, name: str) -> Path:
        path = self._path.with_name(PureWindowsPath(name).name)  # which splits at either slash
        if not path.is_file():
            raise SlideError(f"needs {path.name!r} beside it; copy that too")
        return path

    def _get_file_name(self, block: Element) -> str:
        """Return the name of the block's file. Match by UUID, since the file may be renamed."""
        uuid = block.find("{*}UUID")
        if uuid is None or uuid.text == self._uuid or len(self._named_files) == 1:
            return self._path.name
        return uuid.get("FileName", self._path.name)

    def contains_part_of(self, image: Element) -> bool:
        blocks = image.findall("{*}Pixels/{*}TiffData")
        return not blocks or self._path.name in map(self._get_file_name, blocks)

    def get_unlisted_pages(self) -> list[TiffPage]:
        return [page for page in self._pages[self._path.name] if page not in self._listed]

    def get_channel_pages(self, pixels: Element) -> list[TiffPage]:
        """Return the pages of a single-plane image in channel order."""
        by_channel: dict[int, TiffPage] = {}
        for block in pixels.iterfind("{*}TiffData"):
            name, first = self._get_file_name(block), int(block.get("FirstC", 0))
            if first == 0 and name != self._path.name:
                raise SlideError(f"holds only some channels of the slide {name!r}; give that file")
            if name not in self._pages:
                self._pages[name] = list_pages(self._opener.open(self._find_sibling(name)))
            pages = self._pages[name][int(block.get("IFD", 0)) :]
            count = block.get("PlaneCount", block.get("NumPlanes", int("IFD" in block.attrib)))
            by_channel |= enumerate(pages[: int(count) or None], first)
        if pixels.find("{*}TiffData") is None:
            by_channel = dict(enumerate(self.get_unlisted_pages()))

        selected: list[TiffPage] = []
        while sum(page.samplesperpixel for page in selected) < int(pixels.attrib["SizeC"]):
            page = by_channel.get(len(selected))
            if page is None or (selected and page.shape != selected[0].shape):
                raise SlideError("lacks pages that its OME-XML lists; copy or export it again")
            selected.append(page)
        self._listed += selected
        return selected


def _build_image(
    element: Element, number: int, files: _FileSet, open_files: ExitStack
) -> StoredImage:
    pixels = element.findall("{*}Pixels")[0]
    for axis in "ZT":
        if int(pixels.get(f"Size{axis}", 1)) > 1:
            raise make_stack_error(axis)
    pages = files.get_channel_pages(pixels)

    def build_plane(channels: tuple[TiffPage, ...]) -> Plane:
        planes = [open_page_plane(page, open_files) for page in channels]
        return planes[0] if len(planes) == 1 else StackedPlanes(planes)

    image = StoredImage(
        element.get("Name") or f"image {number}", Pyramid(build_plane(tuple(pages)))
    )
    for level in zip(*map(list_sub_pages, pages), strict=False):
        image.pyramid.add_declared(build_plane(level))

    channels = pixels.findall("{*}Channel")
    image.channel_order = get_channel_order(
        [channel.get("Name", "") for channel in channels],
        [f"{int(channel.get('Color', -1)) % 2**32:08x}"[:6] for channel in channels],  # RGBA
    )
    lengths_um = (
        to_micrometers(pixels.get(key), pixels.get(f"{key}Unit", "µm"))
        for key in ("PhysicalSizeX", "PhysicalSizeY")
    )
    set_spacing(image, pages[0], parse_spacing(*lengths_um))
    width, height = (int(pixels.attrib[f"Size{axis}"]) for axis in "XY")
    base = image.pyramid.base
    padding = np.subtract(base.size, (width, height))
    if (padding < 0).any() or (padding >= (base.tile if base.is_tiled else 1)).any():
        image.spacing_warning = (
            f"is {base.size.width}×{base.size.height} px, but states its pixel size for an image "
            f"of {width}×{height} px"
        )
    return image
