"""Separate the scans in a file from its associated images, and arrange the scans as one slide.

Associated images are the label, macro, overview and thumbnail. Scans of equal pixel size are
placed side by side.
"""

import math
import re
from collections import Counter
from collections.abc import Callable

import numpy as np
from PIL import Image

from wsi.errors import SlideError
from wsi.geometry import Pixels, PointPx, Scene, SizePx, SpacingUm
from wsi.readers.base import Downsample, Reader, describe_spacing_problem, is_plausible
from wsi.readers.planes import DECODE_ERRORS
from wsi.readers.raster_reader import ImageReader, StoredImage

GAP_UM = 1000  # so that no tile or tissue fragment spans two scans
_MAX_ROW_UM = 100_000
# Scans start on multiples of this, so that the usual levels need no resampling.
_ALIGNMENT_PX = 256
_MAX_SOURCE_SIDE_PX = 4096
_MAX_SCENES_IN_NOTE = 8

_PHOTOGRAPH = r"(?:label|macro|overview|thumb(?:nail)?|preview|barcode)"
_PHOTOGRAPH_NAME = re.compile(rf"(?:slide)?[ _]?{_PHOTOGRAPH}[ _]?(?:image)?[ _#\d]*", re.I)
_PHOTOGRAPH_WORD = re.compile(rf"(?<![a-z]){_PHOTOGRAPH}(?![a-z])", re.I)
_MAX_PHOTOGRAPH_PIXELS = 4096 * 4096
_MIN_SCAN_AREA_RATIO = 16
_MIN_OVERVIEW_MPP = 1.5  # coarser than a 10× objective
_MAX_SCAN_MPP = 4
_MIN_OVERVIEW_RATIO = 1.5
_SLIDE_ASPECT_RATIO_RANGE = (2, 3.6)  # length over width, without the label and with it
_SAME_SPACING_TOLERANCE = 0.02
_MIN_STAIN_LEVELS = 4  # by which green lies under red and blue in the palest eosin
_MIN_STAINED_FRACTION = 0.001


class SceneReader(Reader):
    def __init__(self, scans: list[StoredImage]) -> None:
        super().__init__()
        self._readers = [ImageReader(scan) for scan in scans]
        largest = max(self._readers, key=lambda reader: math.prod(reader.level_sizes[0]))
        assert largest.declared_spacing is not None
        self.declared_spacing = largest.declared_spacing
        self.scenes = _arrange_scenes(scans, self.declared_spacing)
        extent = np.max([np.add(scene.origin, scene.size) for scene in self.scenes], axis=0)
        self.level_downsamples = largest.level_downsamples
        self.level_sizes = [
            SizePx(*np.ceil(extent / downsample).astype(int).tolist())
            for downsample in self.level_downsamples
        ]
        self.notes = [
            _format_layout_note(self.scenes),
            *(n for r in self._readers for n in r.notes),
        ]

    def read(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        downsample = self.level_downsamples[level]
        pixels = np.full((size.height, size.width, 3), 255, np.uint8)
        for scene, reader in zip(self.scenes, self._readers, strict=True):
            corner = np.divide(scene.origin, downsample)
            low = np.maximum(np.ceil(corner), origin).astype(int)
            high = np.minimum(corner + np.divide(scene.size, downsample), np.add(origin, size))
            (left, top), (right, bottom) = low - origin, high.astype(int) - origin
            if left < right and top < bottom:
                _render_scan(pixels[top:bottom, left:right], reader, low - corner, downsample)
        return pixels


def _render_scan(target: Pixels, reader: Reader, start: np.ndarray, downsample: Downsample) -> None:
    """Render a scan into `target` at any downsample. `start` is in pixels at that downsample."""
    level = max(
        i for i, factor in enumerate(reader.level_downsamples) if factor.x < 1.01 * downsample.x
    )
    ratio = np.divide(downsample, reader.level_downsamples[level])
    level_size = np.array(reader.level_sizes[level])
    chunk_px = max(1, int(_MAX_SOURCE_SIDE_PX / ratio.max()))
    for top in range(0, target.shape[0], chunk_px):
        for left in range(0, target.shape[1], chunk_px):
            chunk = target[top : top + chunk_px, left : left + chunk_px]
            size = (chunk.shape[1], chunk.shape[0])
            first = np.add(start, (left, top)) * ratio
            last = np.minimum(first + size * ratio, level_size)
            if (last > first).all():
                low, high = np.floor(first).astype(int), np.ceil(last).astype(int)
                source = reader.read(level, PointPx(*low.tolist()), SizePx(*(high - low).tolist()))
                box = (*(first - low), *(last - low))
                if box != (0, 0, *size):
                    source = np.asarray(
                        Image.fromarray(source).resize(size, Image.Resampling.BOX, box=box)
                    )
                chunk[:] = source


def _arrange_scenes(scans: list[StoredImage], spacing: SpacingUm) -> list[Scene]:
    """Arrange the scans left to right in file order, wrapping into rows."""

    def add_gap(edge_px: int, spacing_um: float) -> int:
        return math.ceil((edge_px + GAP_UM / spacing_um) / _ALIGNMENT_PX) * _ALIGNMENT_PX

    name_counts = Counter(scan.name for scan in scans)
    scenes, x, y, bottom = [], 0, 0, 0
    for number, scan in enumerate(scans, 1):
        if x and (x + scan.size.width) * spacing.x > _MAX_ROW_UM:
            x, y = 0, add_gap(bottom, spacing.y)
        name = scan.name if name_counts[scan.name] == 1 else f"{scan.name} ({number})"
        scenes.append(Scene(name, PointPx(x, y), scan.size))
        x, bottom = add_gap(x + scan.size.width, spacing.x), max(bottom, y + scan.size.height)
    return scenes


def _format_layout_note(scenes: list[Scene]) -> str:
    positions = [
        f"{s.name!r} at ({s.origin.x}, {s.origin.y})" for s in scenes[:_MAX_SCENES_IN_NOTE]
    ]
    if more := len(scenes) - len(positions):
        positions.append(f"and {more} more")
    return (
        f"The file holds {len(scenes)} scans, which are laid side by side as one slide, with their "
        f"top left corners, in pixels, as follows: {', '.join(positions)}."
    )


def open_scans(images: list[StoredImage]) -> Reader:
    """Open the only scan among `images`, or several scans arranged side by side."""
    scans, notes = _drop_downsampled_copies(_drop_named_photographs(images)), []
    for is_photograph, reason in _PHOTOGRAPH_RULES:
        if len(scans) == 1:
            break
        excluded = [image for image in scans if is_photograph(image, scans)]
        if len(excluded) < len(scans):
            scans = [image for image in scans if image not in excluded]
            notes += [
                f"The image {_describe_image(item)} is not read: {reason}." for item in excluded
            ]
    if len(scans) > 1 and any(
        _is_possible_macro(scan, scans) or not _has_same_spacing(scans[0], scan) for scan in scans
    ):
        raise SlideError(
            "holds several images that are not clearly scans of one pixel size: "
            f"{', '.join(map(_describe_image, scans[:5]))}; export each scan to a file of its own, "
            "as `bfconvert -series N` does"
        )
    reader = ImageReader(scans[0]) if len(scans) == 1 else SceneReader(scans)
    reader.notes += notes
    return reader


def _drop_named_photographs(images: list[StoredImage]) -> list[StoredImage]:
    rest = [image for image in images if not _PHOTOGRAPH_NAME.fullmatch(image.name)]
    if not rest:
        raise SlideError("holds only a label, macro or overview image; export the scan itself")
    # Converters put the file's name into every image's, and it may hold such a word.
    largest = max(rest, key=_get_area_px)
    in_all_names = set(_PHOTOGRAPH_WORD.findall(largest.name))
    return [image for image in rest if set(_PHOTOGRAPH_WORD.findall(image.name)) <= in_all_names]


def _drop_downsampled_copies(images: list[StoredImage]) -> list[StoredImage]:
    """Drop thumbnails and undeclared levels, adding the latter to their image's pyramid."""
    originals: list[StoredImage] = []
    single_level = [image for image in images if len(image.pyramid.levels) == 1]
    for image in sorted(images, key=_get_area_px, reverse=True):
        plane = image.pyramid.base
        for original in originals:
            if downsample := original.pyramid.find_copy_downsample(plane):
                if original in single_level and plane.is_tiled == original.pyramid.base.is_tiled:
                    original.pyramid.insert(plane, downsample)
                break
        else:
            originals.append(image)
    return [image for image in images if image in originals]


def _is_unstained(image: StoredImage, images: list[StoredImage]) -> bool:
    if _get_area_px(image) > _MAX_PHOTOGRAPH_PIXELS:
        return False
    try:
        reader = ImageReader(image)
    except SlideError:  # not RGB; if it is the scan, it is refused when it is opened as one
        return image is not max(images, key=_get_area_px)
    try:
        pixels = reader.read(-1, PointPx(0, 0), reader.level_sizes[-1])
    except DECODE_ERRORS:
        return False
    red, green, blue = np.asarray(Image.fromarray(pixels).reduce(4), int).transpose(2, 0, 1)
    return (np.minimum(red, blue) - green > _MIN_STAIN_LEVELS).mean() < _MIN_STAINED_FRACTION


def _is_smaller_and_unstained(image: StoredImage, images: list[StoredImage]) -> bool:
    return image is not max(images, key=_get_area_px) and _is_unstained(image, images)


def _is_overview(image: StoredImage, images: list[StoredImage]) -> bool:
    finest = min(images, key=lambda item: _get_mpp(item) or math.inf)
    finest_um = _get_mpp(finest)
    if not image.spacing or not finest_um:
        return False
    # The largest image is the scan, with a false pixel size, unless it could well be a photograph.
    is_largest = image is max(images, key=_get_area_px)
    if is_largest and (not _get_mpp(image) or _get_area_px(image) > _MAX_PHOTOGRAPH_PIXELS):
        return False
    coarseness = image.spacing.x / finest_um
    is_coarse = image.spacing.x >= _MIN_OVERVIEW_MPP and coarseness >= _MIN_OVERVIEW_RATIO
    has_larger_field = _get_area_px(image) * coarseness**2 >= _MIN_OVERVIEW_RATIO * _get_area_px(
        finest
    )
    return is_coarse and (has_larger_field or image.spacing.x >= _MAX_SCAN_MPP)


def _is_unstained_scene(image: StoredImage, images: list[StoredImage]) -> bool:
    return all(_has_same_spacing(image, item) for item in images) and _is_unstained(image, images)


def _has_slide_aspect_ratio(image: StoredImage) -> bool:
    return (
        _SLIDE_ASPECT_RATIO_RANGE[0]
        < max(image.size) / min(image.size)
        < _SLIDE_ASPECT_RATIO_RANGE[1]
    )


def _is_possible_macro(image: StoredImage, images: list[StoredImage]) -> bool:
    """Detect a macro photograph to which a converter assigned the scan's pixel size."""
    lacks_levels = (
        len(image.pyramid.levels) == 1 < len(max(images, key=_get_area_px).pyramid.levels)
    )
    return (
        _has_slide_aspect_ratio(image)
        and lacks_levels
        and _get_area_px(image) <= _MAX_PHOTOGRAPH_PIXELS
    )


def _is_snapshot(image: StoredImage, images: list[StoredImage]) -> bool:
    largest = max(images, key=_get_area_px)
    if image is largest or _get_area_px(image) > _MAX_PHOTOGRAPH_PIXELS:
        return False
    if largest.pyramid.base.is_tiled and not image.pyramid.base.is_tiled:
        return True
    has_scan_spacing = (_get_mpp(image) or math.inf) < _MIN_OVERVIEW_MPP
    is_much_smaller = _get_area_px(image) * _MIN_SCAN_AREA_RATIO < _get_area_px(largest)
    looks_different = is_much_smaller or (
        _has_slide_aspect_ratio(image) and _get_mpp(largest) is not None
    )
    return looks_different and not has_scan_spacing and not _has_same_spacing(image, largest)


# Order matters: a label's wrong pixel size must not make the scan look coarse, and a blank scan
# must not be dropped in favor of its macro photograph.
_PHOTOGRAPH_RULES: list[tuple[Callable[[StoredImage, list[StoredImage]], bool], str]] = [
    (_is_smaller_and_unstained, "it shows no H&E stain"),
    (_is_snapshot, "it is small and stored unlike the scan, as a label or macro image is"),
    (_is_overview, "it is far coarser than the scan, as an overview is"),
    (_is_unstained_scene, "it shows no H&E stain"),
]


def _get_mpp(image: StoredImage) -> float | None:
    problem = image.spacing_warning or describe_spacing_problem(image.spacing, image.size)
    is_usable = image.spacing and is_plausible(image.spacing) and not problem
    return image.spacing.x if image.spacing and is_usable else None


def _has_same_spacing(first: StoredImage, second: StoredImage) -> bool:
    if not (first.spacing and second.spacing and _get_mpp(first) and _get_mpp(second)):
        return False
    return np.allclose(first.spacing, second.spacing, rtol=_SAME_SPACING_TOLERANCE)


def _get_area_px(image: StoredImage) -> int:
    return math.prod(image.size)


def _describe_image(image: StoredImage) -> str:
    spacing = f" at {image.spacing.x:.4g} µm/px" if image.spacing else ""
    return f"{image.name!r} ({image.size.width}×{image.size.height} px{spacing})"
