"""OME-Zarr 0.4 and 0.5: one image, or the several that bioformats2raw writes."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsi.errors import SlideError
from wsi.geometry import PointPx, SizePx
from wsi.readers.base import Downsample, Reader, parse_spacing
from wsi.readers.planes import Plane
from wsi.readers.pyramid import Pyramid
from wsi.readers.raster_reader import StoredImage, get_channel_order, make_stack_error
from wsi.readers.scenes import open_scans
from wsi.readers.spacing import to_micrometers

_METADATA_FILES = (".zarray", ".zattrs", "zarr.json")
_INCOMPLETE = "lacks {}, which its metadata lists; copy or convert it again"


def open_zarr_slide(path: Path) -> Reader:
    root: Any = zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r")
    images: list[StoredImage] = []
    for group in _list_image_groups(root):
        if not (multiscales := _get_ome_attributes(group).get("multiscales")):
            raise SlideError("is a zarr store without OME `multiscales`; convert it to OME-Zarr")
        # Entries that start from one array are other pyramids of the same image.
        by_finest = {entry["datasets"][0]["path"]: entry for entry in reversed(multiscales)}
        for entry in reversed(by_finest.values()):
            name = entry.get("name") or f"image {len(images) + 1}"
            images.append(_build_image(name, group, entry, path / group.path))
    reader = open_scans(images)
    reader.name = "ome-zarr"
    return reader


def _get_ome_attributes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _list_image_groups(root: Any) -> list[Any]:
    if "plate" in _get_ome_attributes(root):
        raise SlideError("is a plate of wells; give the directory of one image in it")
    if "bioformats2raw.layout" not in _get_ome_attributes(root):
        return [root]
    listed = _get_ome_attributes(root["OME"]).get("series") if "OME" in root else None
    if not listed:
        last = max((int(key) for key in root.group_keys() if key.isdigit()), default=0)
        listed = [str(number) for number in range(last + 1)]
    if missing := [key for key in listed if key not in root]:
        raise SlideError(_INCOMPLETE.format(f"the image {missing[0]!r}"))
    return [root[key] for key in listed]


def _build_image(name: str, group: Any, entry: Any, directory: Path) -> StoredImage:
    axes = "".join(
        "c" if axis.get("type") == "channel" else axis["name"][0].lower() for axis in entry["axes"]
    )
    if missing := [level["path"] for level in entry["datasets"] if level["path"] not in group]:
        raise SlideError(_INCOMPLETE.format(f"the level {missing[0]!r}"))
    levels = [
        (_ZarrPlane(group[level["path"]], axes, directory / level["path"]), _get_scale(level, axes))
        for level in entry["datasets"]
    ]
    (base, base_scale), *coarser = sorted(levels, key=lambda level: -math.prod(level[0].size))
    if not base.has_chunks() and any(plane.has_chunks() for plane, _ in coarser):
        raise SlideError(_INCOMPLETE.format("the pixels of its finest level"))
    pyramid = Pyramid(base)
    for plane, scale in coarser:
        if plane.has_chunks():
            pyramid.add_declared(plane, Downsample(*(scale / base_scale).tolist()))
        else:
            pyramid.skip_level(plane.size, "was never written")

    units = [entry["axes"][axes.index(axis)].get("unit") for axis in "xy"]
    spacing = parse_spacing(*map(to_micrometers, base_scale * _get_scale(entry, axes), units))
    channels = _get_ome_attributes(group).get("omero", {}).get("channels", [])
    order = get_channel_order(*([c.get(key) or "" for c in channels] for key in ("label", "color")))
    return StoredImage(name, pyramid, spacing, channel_order=order)


def _get_scale(metadata: Any, axes: str) -> np.ndarray:
    """Return the (x, y) scale of the coordinate transformations."""
    scale = np.ones(len(axes))
    for step in metadata.get("coordinateTransformations", []):
        if step["type"] == "scale":
            scale *= step["scale"]
    return scale[[axes.index("x"), axes.index("y")]]


class _ZarrPlane(Plane):
    def __init__(self, array: Any, axes: str, directory: Path) -> None:
        lengths = dict(zip(axes, array.shape, strict=True))
        for axis, length in lengths.items():
            if axis not in "cyx" and length > 1:
                raise make_stack_error(axis.upper())
        chunk = SizePx(*(array.chunks[axes.index(axis)] for axis in "xy"))
        size = SizePx(lengths["x"], lengths["y"])
        super().__init__(size, chunk, lengths.get("c", 1), np.dtype(array.dtype))
        self._array, self._axes, self._directory = array, axes, directory
        if (self.channels, axes[-1], self.dtype.itemsize) == (4, "c", 1):
            self.alpha = "straight"

    def has_chunks(self) -> bool:
        return any(entry.name not in _METADATA_FILES for entry in self._directory.iterdir())

    def read(self, origin: PointPx, size: SizePx) -> np.ndarray:
        window = {
            "y": slice(origin.y, origin.y + size.height),
            "x": slice(origin.x, origin.x + size.width),
            "c": slice(None),
        }
        pixels = np.asarray(self._array[tuple(window.get(axis, 0) for axis in self._axes)])
        self._directory.stat()  # zarr would read the chunks of a missing store as empty
        window_axes = [axis for axis in self._axes if axis in window]
        return np.atleast_3d(
            pixels.transpose([window_axes.index(a) for a in "yxc" if a in window_axes])
        )
