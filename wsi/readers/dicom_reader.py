"""Read a DICOM whole-slide series: its scans, pyramid levels and focal planes.

Only the series' own files are opened. OpenSlide would look into every file of the directory.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
from pydicom import Dataset

from wsi.errors import SlideError
from wsi.readers.base import Downsample, Reader
from wsi.readers.dicom_frames import format_middle_plane_note, open_dicom_plane
from wsi.readers.dicom_header import (
    count_frames,
    count_tiles,
    get_origin,
    get_size,
    is_scan,
    parse_dicom_spacing,
    read_header,
)
from wsi.readers.planes import Plane
from wsi.readers.pyramid import Pyramid, is_same_image
from wsi.readers.raster_reader import StoredImage
from wsi.readers.scenes import open_scans

_SAME_ORIGIN_TOLERANCE_MM = 0.25
_SAME_EXTENT_TOLERANCE = 0.1


class _Instance:
    """One level of one scan, in one file or in the several of a concatenation."""

    def __init__(self, parts: dict[Path, Dataset], open_files: ExitStack) -> None:
        self._open_files = open_files
        self.paths = sorted(parts, key=lambda path: parts[path].get("InConcatenationNumber") or 0)
        header = self.header = parts[self.paths[0]]
        numbers = [
            parts[path].get("InConcatenationNumber") or number
            for number, path in enumerate(self.paths, 1)
        ]
        declared_part_count = header.get("InConcatenationTotalNumber")
        if numbers != list(range(1, (declared_part_count or len(parts)) + 1)):
            raise SlideError("lacks a part of one of its levels; copy every file of the series")
        self.may_lack_parts = (
            bool(len(parts) > 1 or header.get("ConcatenationUID"))
            and not declared_part_count
            and sum(map(count_frames, parts.values())) < count_tiles(header)
        )
        self.size = get_size(header)
        self.is_resampled = "RESAMPLED" in (header.get("ImageType") or [])
        self.spacing, self.spacing_warning = parse_dicom_spacing(header)
        x_mm, y_mm, self.depth_um = get_origin(header)
        self.origin_mm = (x_mm, y_mm)

    @cached_property
    def plane(self) -> Plane:
        return open_dicom_plane(self.paths, self._open_files)

    def is_focal_plane_of(self, other: "_Instance") -> bool:
        if self.size != other.size or not self.has_same_origin(other):
            return False
        # Converters may state one origin for different scans, and one depth for different planes.
        return self.depth_um != other.depth_um or is_same_image(other.plane, self.plane)

    def has_same_origin(self, other: "_Instance") -> bool:
        return math.dist(self.origin_mm, other.origin_mm) < _SAME_ORIGIN_TOLERANCE_MM

    def is_level_of(self, base: "_Instance") -> bool:
        if math.prod(self.size) >= math.prod(base.size):
            return False
        if self.header.get("PyramidUID") and base.header.get("PyramidUID"):
            return self.header.PyramidUID == base.header.PyramidUID
        extent_um, base_extent_um = (
            np.multiply(item.size, item.spacing or np.nan) for item in (self, base)
        )
        has_same_extent = np.allclose(extent_um, base_extent_um, rtol=_SAME_EXTENT_TOLERANCE)
        return self.is_resampled or (has_same_extent and self.has_same_origin(base))


def open_dicom_slide(files: list[Path], open_files: ExitStack) -> Reader:
    stacks = _group_focal_planes(_read_volume_instances(files, open_files))
    pyramids: dict[_Instance, list[_Instance]] = {}
    for instance in sorted(stacks, key=lambda item: math.prod(item.size), reverse=True):
        bases = [base for base in pyramids if instance.is_level_of(base)]
        if len(bases) == 1:
            pyramids[bases[0]].append(instance)
        else:  # a scan, or a level whose pixels must show which scan it is of
            pyramids[instance] = []
    images = []
    for number, (base, levels) in enumerate(pyramids.items(), 1):
        images.append(_build_image(f"scan {number}", base, levels))
        if stacks[base] > 1:
            images[-1].notes.append(format_middle_plane_note(stacks[base]))
    reader = open_scans(images)
    reader.name = "pydicom"
    return reader


def _read_volume_instances(files: list[Path], open_files: ExitStack) -> list[_Instance]:
    """Read the instances of scans (no label, overview or thumbnail), dropping duplicates."""
    headers = {}
    for path in files:
        header = read_header(path)
        if header.get("TotalPixelMatrixColumns"):
            # With the size, since a converter may give one UID to every level.
            headers[header.get("SOPInstanceUID") or path, get_size(header)] = path, header
    if not headers:
        raise SlideError("is DICOM, but truncated or no whole-slide image; give the slide's series")
    parts: dict[Hashable, dict[Path, Dataset]] = defaultdict(dict)
    for path, header in headers.values():
        if is_scan(header):
            parts[_get_level_key(path, header)][path] = header
    if not parts:
        raise SlideError(
            "holds only a label or overview image, going by its ImageType; copy every file of the "
            "series, or convert the scan to OME-TIFF (bfconvert marks a scan with no pyramid so)"
        )
    return [_Instance(item, open_files) for item in parts.values()]


def _get_level_key(path: Path, header: Dataset) -> Hashable:
    """Return a key that the files of one level share, with or without a `ConcatenationUID`."""
    if concatenation := header.get("ConcatenationUID"):
        return concatenation
    is_partial = count_frames(header) < count_tiles(header)
    if is_partial and header.get("DimensionOrganizationType") != "TILED_FULL":
        return get_size(header), get_origin(header), header.get("PyramidUID")
    return path


def _group_focal_planes(instances: list[_Instance]) -> dict[_Instance, int]:
    """Group focal planes stored in separate files; map each group's middle plane to its size."""
    stacks: list[list[_Instance]] = []
    for instance in sorted(instances, key=lambda item: item.depth_um):
        for stack in stacks:
            if instance.is_focal_plane_of(stack[0]):
                stack.append(instance)
                break
        else:
            stacks.append([instance])
    return {stack[len(stack) // 2]: len(stack) for stack in stacks}


def _build_image(name: str, base: _Instance, levels: list[_Instance]) -> StoredImage:
    image = StoredImage(name, Pyramid(base.plane), base.spacing, base.spacing_warning)
    for level in levels:
        declared = None
        if level.spacing and base.spacing:
            declared = Downsample(*np.divide(level.spacing, base.spacing).tolist())
        image.pyramid.add_declared(level.plane, declared)
    if base.may_lack_parts:
        image.notes.append(
            "The series' finest level has gaps, and does not declare its number of files: one may "
            "be missing."
        )
    if base.is_resampled and base.spacing:
        image.notes.append(
            "The series' finest level is marked as resampled: a file may be missing."
        )
        # Bio-Formats declares the finest level's pixel size in every level, so a value that no
        # other level confirms may be wrong.
        if all(level.spacing == base.spacing for level in levels):
            image.spacing_warning = (
                "lacks its finest level (copy every file of the series), so its pixel size of "
                f"{base.spacing.x:.4g} µm may be that level's"
            )
    return image
