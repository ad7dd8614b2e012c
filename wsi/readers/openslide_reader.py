"""Scanner formats whose tiles must be stitched or placed, through OpenSlide."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from wsi.errors import SlideError
from wsi.geometry import Pixels, PointPx, SizePx
from wsi.readers.base import Reader, format_focal_plane_note, parse_spacing
from wsi.readers.pyramid import infer_downsample

CONVERSION_HINT = (
    "convert it to OME-Zarr with bioformats2raw, or to OME-TIFF with QuPath or `bfconvert -noflat`"
)
_FORMAT_NAMES = {"zeiss": "Zeiss CZI", "ventana": "Ventana BIF", "leica": "Leica SCN"}
# OpenSlide errors have a message but no errno.
_IO_ERROR_MESSAGES = (
    "I/O error",
    *map(os.strerror, (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE)),
)


class OpenSlideReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            self._raise_if_storage_failed(error)
            vendor = openslide.OpenSlide.detect_format(path) or "slide"
            raise SlideError(
                f"is a {_FORMAT_NAMES.get(vendor, vendor)} file that OpenSlide refuses ({error}); "
                f"if it was copied whole, {CONVERSION_HINT}"
            ) from error
        self.open_files.callback(lambda: self._slide.close())
        properties = self._slide.properties
        vendor = properties["openslide.vendor"]
        self.name = f"openslide ({vendor})"
        # Aperio's focal planes come as further levels of the same sizes.
        sizes = [SizePx(*size) for size in self._slide.level_dimensions]
        self.level_sizes = list(dict.fromkeys(sizes))
        self._level_numbers = [sizes.index(size) for size in self.level_sizes]
        self.level_downsamples = [infer_downsample(sizes[0], size) for size in self.level_sizes]
        self.set_declared_spacing(
            parse_spacing(*(properties.get(f"openslide.mpp-{a}") for a in "xy"))
        )
        self.qupath_origin = PointPx(
            *(int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        )
        if (planes := sizes.count(sizes[0])) > 1:
            self.notes.append(format_focal_plane_note(planes, "the first"))
        self.notes += _get_vendor_notes(properties)
        self._openslide_downsamples = self._slide.level_downsamples
        self._background = "#" + properties.get("openslide.background-color", "ffffff")

    def read(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        try:
            region = self._read_region(self._level_numbers[level], origin, size)
        except openslide.OpenSlideError:
            # Its codecs report an I/O error as corruption. Only corruption fails again on retry.
            region = self._read_region(self._level_numbers[level], origin, size)
        opaque = Image.new("RGB", size, self._background)
        opaque.paste(region, mask=region)
        return np.asarray(opaque)

    def _read_region(self, number: int, origin: PointPx, size: SizePx) -> Image.Image:
        x, y = (round(value * self._openslide_downsamples[number]) for value in origin)
        try:
            return self._slide.read_region((x, y), number, size)
        except openslide.OpenSlideError as error:
            self._raise_if_storage_failed(error)
            self._reopen()  # after one corrupt tile, a handle fails every call
            raise

    def _reopen(self) -> None:
        try:
            new = openslide.OpenSlide(self._path)
        except openslide.OpenSlideError as error:  # it opened before, so this is an I/O error
            raise OSError(errno.EIO, str(error)) from error
        self._slide.close()
        self._slide = new

    def _raise_if_storage_failed(self, error: openslide.OpenSlideError) -> None:
        if any(message in str(error) for message in _IO_ERROR_MESSAGES):
            raise OSError(errno.EIO, str(error)) from error


def _get_vendor_notes(properties: Mapping[str, str]) -> list[str]:
    """Describe the scans and focal planes that OpenSlide silently merges or omits."""
    notes = []
    vendor = properties["openslide.vendor"]
    regions = sum(bool(re.fullmatch(r"openslide\.region\[\d+\]\.x", key)) for key in properties)
    if vendor in ("leica", "zeiss") and regions > 1:
        notes.append(f"The file holds {regions} scans, each read in its place on the glass.")
    if (layers := int(properties.get("hamamatsu.NoLayers", 1))) > 1:
        notes.append(format_focal_plane_note(layers, "the one at z = 0"))
    if (layers := int(properties.get("ventana.Z-layers", 1))) > 1:
        notes.append(format_focal_plane_note(layers, "the first"))
    return notes
