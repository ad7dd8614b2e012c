"""Read the pixels behind a result: from the verified source slide, or from stored previews.

The tile store caches the report's close-up, so that exports work without the slide.
"""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from slidemaps.results.fingerprint_cache import FingerprintCache
from slidemaps.results.tile_store import CLOSE_UP_ARRAY, TileStore
from wsi.errors import SlideError
from wsi.files import compute_mtime_fingerprint, get_size_bytes, parse_size_bytes
from wsi.geometry import Pixels
from wsi.slide import Slide, read_thumbnail

_COMPARED_SIDE_PX = 128
_READ_SIDE_PX = 8 * _COMPARED_SIDE_PX
# Two downsamplings of the same pixels differ by less than this, in 8-bit levels.
_MAX_MEAN_DIFFERENCE, _MAX_DIFFERENCE = 2, 30
_PATCH_SOURCE_PX = 512  # small, to bound memory and the area lost to a decoding error


class SlideImage(NamedTuple):
    pixels: Pixels
    box_px: tuple[int, ...]  # x, y, width and height, in level-0 pixels


def read_preview(tile_store: TileStore) -> SlideImage:
    return SlideImage(tile_store.get_array("preview")[:], tile_store.record.preview_box_px)


def read_slide_image(
    slide: Slide, corner_px: np.ndarray, extent_px: np.ndarray, step: np.ndarray
) -> SlideImage:
    """Read a box at `step` (x, y) level-0 pixels per pixel, rounding its size up."""
    width, height = (-(-extent_px // step)).tolist()
    level = slide.get_best_level(step.min())
    source_px_per_px = step.max() / slide.reader.level_downsamples[level].x
    side_px = min(max(1, round(_PATCH_SOURCE_PX / source_px_per_px)), max(width, height))
    rows = []
    for top in range(0, height, side_px):
        corners = np.array([(left, top) for left in range(0, width, side_px)]) * step + corner_px
        boxes = np.hstack([corners, np.broadcast_to(side_px * step, corners.shape)])
        rows.append(np.hstack(list(slide.read_boxes(boxes, side_px, "box", level)[0])))
    box_px = np.concatenate([corner_px, step * (width, height)])
    pixels = np.ascontiguousarray(np.vstack(rows)[:height, :width])
    return SlideImage(pixels, tuple(box_px.tolist()))


def open_source_slide(
    tile_store: TileStore, name: str, slide_directory: Path | None = None
) -> Slide:
    """Open a result's slide, searching `slide_directory` first and then the recorded path."""
    source = tile_store.record.source
    candidates = (
        [slide_directory / name, slide_directory / source.path.name] if slide_directory else []
    )
    existing = [path for path in dict.fromkeys([*candidates, source.path]) if path.exists()]
    for path in existing:
        if is_source_slide(tile_store, path):
            return Slide(path, source.mpp)
    problem = (
        f"{existing[0]} is not the slide that was mapped"
        if existing
        else f"{source.path} does not exist"
    )
    raise SlideError(f"{problem}; if the slide has moved, pass its directory with --slides")


def is_source_slide(tile_store: TileStore, path: Path) -> bool:
    recorded = tile_store.record.fingerprint
    if (size := parse_size_bytes(recorded)) is not None:
        return size == get_size_bytes(path) and recorded == FingerprintCache(path).get_fingerprint()
    return recorded == compute_mtime_fingerprint(path) or _matches_preview(tile_store, path)


def _matches_preview(tile_store: TileStore, path: Path) -> bool:
    """Compare a slide with the stored preview, for results that have no content hash."""
    grid, box_px = tile_store.grid, np.array(tile_store.record.preview_box_px)
    try:
        with Slide(path, tile_store.record.source.mpp) as slide:
            if (slide.size, slide.spacing) != (grid.slide, grid.spacing):
                return False
            thumbnail = read_thumbnail(slide, (box_px[2:] * grid.spacing).max() / _READ_SIDE_PX)
    except SlideError:
        return False
    left, top, width, height = np.round(box_px / np.tile(thumbnail.step, 2)).astype(int)
    # The box may exceed the slide by a fraction of a thumbnail pixel.
    padded = np.pad(thumbnail.pixels, [(0, 16), (0, 16), (0, 0)], constant_values=255)
    side_px = min(_COMPARED_SIDE_PX, max(1, min(width, height) // 8))
    actual, expected = (
        cv2.resize(image, (side_px, side_px), interpolation=cv2.INTER_AREA)
        for image in (
            padded[top : top + height, left : left + width],
            tile_store.get_array("preview")[:],
        )
    )
    difference = cv2.absdiff(actual, expected)
    return bool(difference.mean() <= _MAX_MEAN_DIFFERENCE and difference.max() <= _MAX_DIFFERENCE)


def write_close_up(tile_store: TileStore, image: SlideImage) -> None:
    tile_store.save_image_array(CLOSE_UP_ARRAY, image.pixels, box_px=image.box_px)


def read_close_up(tile_store: TileStore) -> SlideImage | None:
    if not (tile_store.directory / CLOSE_UP_ARRAY).is_dir():
        return None
    array = tile_store.get_array(CLOSE_UP_ARRAY)
    return SlideImage(array[:], tuple(array.attrs["box_px"]))
