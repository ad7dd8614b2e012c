"""Interpret the header of a DICOM instance, which may lack required attributes."""

import math
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.filereader import read_partial

from wsi.files import open_for_random_access
from wsi.geometry import SizePx, SpacingUm
from wsi.readers.base import is_plausible, parse_spacing
from wsi.readers.planes import get_grid_shape

_PER_FRAME_GROUPS_TAG = 0x5200_9230  # what follows grows with the number of frames
_DEFAULTS = {"SamplesPerPixel": 3, "BitsAllocated": 8, "PhotometricInterpretation": "RGB"}
_PHOTOGRAPH_TYPES = ("LABEL", "OVERVIEW", "LOCALIZER", "THUMBNAIL")

# The side in mm of the square imaged volume that a converter writes when it knows none, and the
# pixel size in µm that may come with it. The first is Orthanc's and WSI2DICOM's, the second wsic's.
_PLACEHOLDER_MPP_BY_SIDE_MM = {15: 0.25, 1: 1.6}
_EXACT_TOLERANCE = 1e-4
_SQUARE_TOLERANCE = 0.02
_CONFLICT_TOLERANCE = 0.2


def read_header(path: Path) -> Dataset:
    """Read the attributes that precede the per-frame groups."""
    with open_for_random_access(path) as file:
        return fill_defaults(read_partial(file, lambda tag, *_: tag >= _PER_FRAME_GROUPS_TAG))


def fill_defaults(header: Dataset) -> Dataset:
    """Set, in place, each absent or empty attribute whose value follows from the others."""
    defaults = _DEFAULTS | {
        "NumberOfOpticalPaths": len(header.get("OpticalPathSequence") or [None])
    }
    is_whole_slide = header.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage
    if is_whole_slide and header.get("NumberOfFrames") == 1:
        defaults["TotalPixelMatrixColumns"] = header.get("Columns")
        defaults["TotalPixelMatrixRows"] = header.get("Rows")
    for keyword, value in defaults.items():
        if not header.get(keyword):
            setattr(header, keyword, value)
    return header


def is_scan(header: Dataset) -> bool:
    """Return whether the instance is not declared to be a label, overview or thumbnail."""
    frame_type = _get_shared_group(header, "WholeSlideMicroscopyImageFrameTypeSequence")
    for image_type in (header.get("ImageType") or [], frame_type.get("FrameType") or []):
        if "VOLUME" in image_type:
            return True
        if any(name in image_type for name in _PHOTOGRAPH_TYPES):
            return False
    return header.get("SpecimenLabelInImage") != "YES"


def get_size(header: Dataset) -> SizePx:
    return SizePx(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows)


def get_origin(header: Dataset) -> tuple[float, ...]:
    """Return the slide coordinates of the first pixel: x and y in mm, and z in µm."""
    origin = _get_first_item(header, "TotalPixelMatrixOriginSequence")
    return tuple(float(origin.get(f"{axis}OffsetInSlideCoordinateSystem") or 0) for axis in "XYZ")


def count_tiles(header: Dataset) -> int:
    return math.prod(get_grid_shape(get_size(header), SizePx(header.Columns, header.Rows)))


def count_frames(header: Dataset) -> int:
    """Return `NumberOfFrames`, or one frame per tile if it is absent."""
    return int(header.get("NumberOfFrames") or count_tiles(header))


def parse_dicom_spacing(header: Dataset) -> tuple[SpacingUm | None, str | None]:
    """Return the pixel size, and the reason not to trust it, if any.

    `PixelSpacing` is checked against the imaged volume, which replaces it if it is absent.
    """
    declared = _parse_pixel_spacing(header)
    volume_mm = [header.get(f"ImagedVolume{side}") or 0 for side in ("Width", "Height")]
    derived = SpacingUm(*(1000 * np.divide(volume_mm, get_size(header))).tolist())
    # Orthanc 1.1 divides each side by the other's pixel count, which preserves a pixel's area.
    has_same_area = declared is not None and math.isclose(
        math.prod(declared), math.prod(derived), rel_tol=_EXACT_TOLERANCE
    )
    if volume_mm[0] == volume_mm[1] and (mpp := _PLACEHOLDER_MPP_BY_SIDE_MM.get(volume_mm[0])):
        if declared and (has_same_area or np.allclose(declared, mpp, rtol=_EXACT_TOLERANCE)):
            return declared, (
                f"has a converter's placeholder for its pixel size ({declared.x:.4g} µm, in an "
                f"imaged volume of {volume_mm[0]:g}×{volume_mm[1]:g} mm)"
            )
        return declared, None
    if not (is_plausible(derived) and math.isclose(*derived, rel_tol=_SQUARE_TOLERANCE)):
        return declared, None
    if declared is None or (
        has_same_area and not math.isclose(*declared, rel_tol=_EXACT_TOLERANCE)
    ):
        return derived, None
    if is_plausible(declared) and not np.allclose(declared, derived, rtol=_CONFLICT_TOLERANCE):
        return declared, (
            f"states two pixel sizes, {declared.x:.4g} µm/px as its PixelSpacing and "
            f"{derived.x:.4g} by its imaged volume"
        )
    return declared, None


def _parse_pixel_spacing(header: Dataset) -> SpacingUm | None:
    measures = _get_shared_group(header, "PixelMeasuresSequence")
    declared_mm = measures.get("PixelSpacing") or header.get("PixelSpacing") or 0
    between_rows_um, between_columns_um = 1000 * np.broadcast_to(np.array(declared_mm, float), 2)
    return parse_spacing(between_columns_um, between_rows_um)


def _get_shared_group(header: Dataset, sequence: str) -> Dataset:
    return _get_first_item(_get_first_item(header, "SharedFunctionalGroupsSequence"), sequence)


def _get_first_item(dataset: Dataset, sequence: str) -> Dataset:
    return (dataset.get(sequence) or [Dataset()])[0]
