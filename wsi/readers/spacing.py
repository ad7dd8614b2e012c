"""Parse pixel sizes from TIFF tags and descriptions, and the length units of OME and ImageJ."""

import re

import numpy as np
from defusedxml import ElementTree
from tifffile import RESUNIT, TiffPage

from wsi.geometry import SpacingUm
from wsi.readers.base import is_plausible, parse_spacing
from wsi.readers.raster_reader import StoredImage

_UM_PER_UNIT = {
    "nm": 1e-3, "nanometer": 1e-3,
    "µm": 1.0, "μm": 1.0, "um": 1.0, "micrometer": 1.0, "micron": 1.0, "microns": 1.0,
    "mm": 1e3, "millimeter": 1e3,
    "cm": 1e4, "centimeter": 1e4,
    "m": 1e6, "meter": 1e6,
    "in": 25_400.0, "inch": 25_400.0,
}  # fmt: skip

_UNIT_NAMES: dict[int, str] = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "um",
}
_NUMBER = r"(\d*[.,]?\d+(?:e[-+]?\d+)?)"
_MPP_FIELD = re.compile(rf"(?:^|[|\n])\s*MPP\s*=\s*{_NUMBER}", re.I)  # Aperio, Motic and others
_RESOLUTION_FIELD = re.compile(rf"^\s*Resolution\s*=\s*{_NUMBER}\s*[uµ]m", re.I | re.M)  # Huron
_SPACING_TOLERANCE = 0.05


def to_micrometers(length: float | str | None, unit: str | None) -> float | None:
    """Convert to µm. Return None if `length` is missing or `unit` is not a length unit."""
    if length is None or unit not in _UM_PER_UNIT:
        return None
    return float(length) * _UM_PER_UNIT[unit]


def set_spacing(
    image: StoredImage, page: TiffPage, format_spacing: SpacingUm | None = None
) -> None:
    """Set `image.spacing`. `format_spacing`, from format metadata, overrides the TIFF tags."""
    if page.is_philips:
        format_spacing = _parse_philips_spacing(page.description)
    described = format_spacing or _parse_description_spacing(page)
    unit = _UNIT_NAMES.get(page.resolutionunit)
    tagged = _parse_tag_spacing(page, unit, unit)
    image.spacing = described or tagged
    if not (described and tagged and is_plausible(tagged)):
        return
    if not np.allclose(described, tagged, rtol=_SPACING_TOLERANCE):
        both = f"{described.x:.4g} µm/px in its description and {tagged.x:.4g} in its tags"
        if format_spacing:
            image.notes.append(f"The file states {both}; the description's is its pixel size.")
        else:
            image.spacing_warning = f"states two pixel sizes, {both}"


def _parse_description_spacing(page: TiffPage) -> SpacingUm | None:
    text = page.description
    if page.is_imagej:  # its unit is in the description, and its numbers in the tags
        fields = dict(re.findall(r"^(\w+)=(.*)$", text.replace("\\u00B5", "µ"), re.M))
        return _parse_tag_spacing(page, fields.get("unit"), fields.get("yunit", fields.get("unit")))
    match = _MPP_FIELD.search(text) or _RESOLUTION_FIELD.search(text)
    return parse_spacing(float(match[1].replace(",", ".")), None) if match else None


def _parse_tag_spacing(page: TiffPage, x_unit: str | None, y_unit: str | None) -> SpacingUm | None:
    lengths_um = []
    for tag, unit in (("XResolution", x_unit), ("YResolution", y_unit)):
        pixels, units = page.tags.valueof(tag, (0, 0))[:2]
        lengths_um.append(to_micrometers(units / pixels, unit) if pixels else None)
    return parse_spacing(*lengths_um)


def _parse_philips_spacing(xml: str) -> SpacingUm | None:
    for image in ElementTree.fromstring(xml).iterfind(".//*[@ObjectType='DPScannedImage']"):
        if image.findtext("*[@Name='PIM_DP_IMAGE_TYPE']") == "WSI":
            declared = image.findtext(".//*[@Name='DICOM_PIXEL_SPACING']", "")
            if numbers := declared.replace('"', " ").split():
                between_rows_mm, between_columns_mm = map(float, numbers)
                return parse_spacing(1000 * between_columns_mm, 1000 * between_rows_mm)
    return None
