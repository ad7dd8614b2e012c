"""Slides with known content, in each format."""

import io
import json
from unittest import mock

import cv2
import numpy as np
import shapely
import tifffile
import zarr
from PIL import Image

from slidemaps.synthetic_slide import write_svs

BACKGROUND, PINK, PURPLE = (245, 245, 245), (230, 165, 205), (105, 55, 145)


def make_background(width, height, color=BACKGROUND):
    return np.full((height, width, 3), color, np.uint8)


def paint_box(pixels, box, color=PINK, noise_amplitude=8):
    """Fill (left, top, right, bottom) with `color`, plus noise that passes the blur check."""
    left, top, right, bottom = box
    area = pixels[top:bottom, left:right]
    noise = np.random.default_rng(left + top).integers(
        -noise_amplitude, noise_amplitude + 1, (*area.shape[:2], 1)
    )
    area[:] = np.clip(noise + color, 0, 255)
    return pixels


def make_section(width=960, height=768):
    """Return 8 × 6 tiles of pink tissue at 1 µm/px, containing a dark 2 × 2 square."""
    return paint_box(
        paint_box(make_background(width, height), (96, 96, 864, 672)), (288, 192, 480, 384), PURPLE
    )


def write_svs_slide(path, pixels=None, mpp=1.0):
    return write_svs(path, make_section() if pixels is None else pixels, mpp)


def make_resolution_options(mpp):
    x_um, y_um = np.broadcast_to(mpp, 2)
    return {"resolution": (1e4 / x_um, 1e4 / y_um), "resolutionunit": "CENTIMETER"}


def write_tiff(path, pixels, mpp=1.0, level_widths=(), **options):
    """Write a generic tiled TIFF. `level_widths` are those of the downsampled levels."""
    options = (
        {"tile": (256, 256), "metadata": None}
        | (make_resolution_options(mpp) if mpp else {})
        | options
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, **options)
        for width in level_widths:
            file.write(resize_to_width(pixels, width), subfiletype=1, **options)
    return path


def resize_to_width(pixels, width):
    size = (width, round(len(pixels) * width / pixels.shape[1]))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def write_ome_tiff(path, pixels, mpp=1.0, level_widths=()):
    """Write an OME-TIFF with the pixel size only in its XML, and the pyramid in SubIFDs."""
    x_um, y_um = np.broadcast_to(mpp, 2).tolist()
    declared = {"PhysicalSizeX": x_um, "PhysicalSizeY": y_um, "axes": "YXS"}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(pixels, tile=(256, 256), subifds=len(level_widths), metadata=declared)
        for width in level_widths:
            file.write(resize_to_width(pixels, width), tile=(256, 256), subfiletype=1)
    return path


def write_ome_zarr(path, pixels, mpp=1.0, version="0.4"):
    group = zarr.open_group(path, mode="w", zarr_format=2 if version == "0.4" else 3)
    group.create_array("0", data=pixels.transpose(2, 0, 1), chunks=(3, 256, 256))
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    scale = [{"type": "scale", "scale": [1, mpp, mpp]}]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": scale}]}
    attributes = {"multiscales": [image], "version": version}
    group.attrs.update(attributes if version == "0.4" else {"ome": attributes})
    return path


def encode_jpeg(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=92)
    return encoded.getvalue()


# The tiles are encoded already, but tifffile would still ask imagecodecs for an encoder.
@mock.patch.object(tifffile.TIFF, "COMPRESSORS", {tifffile.COMPRESSION.JPEG: bytes})
def write_tiles(file, get_tile, width, height, mpp=1.0, **options):
    """Write a level of 256 px JPEG tiles. `get_tile(x, y)` returns b"" for a missing tile."""
    tiles = (get_tile(x, y) for y in range(0, height, 256) for x in range(0, width, 256))
    file.write(
        tiles, shape=(height, width, 3), dtype=np.uint8, tile=(256, 256), compression="jpeg",
        photometric="ycbcr", **{"metadata": None} | make_resolution_options(mpp) | options,
    )  # fmt: skip


def write_jpeg_tiff(path, pixels, mpp=1.0):
    """Encode with Pillow, so that `make gpu-check` does not need the large imagecodecs wheel."""
    padded_pixels = np.pad(pixels, [(0, 256), (0, 256), (0, 0)], mode="edge")
    with tifffile.TiffWriter(path) as file:
        size = pixels.shape[1::-1]
        write_tiles(
            file, lambda x, y: encode_jpeg(padded_pixels[y : y + 256, x : x + 256]), *size, mpp
        )
    return path


def write_sparse_tiff(path, pixels):
    """Write a TIFF whose first row and column of tiles are missing."""
    with tifffile.TiffWriter(path) as file:
        write_tiles(
            file,
            lambda x, y: encode_jpeg(pixels[y : y + 256, x : x + 256]) if x and y else b"",
            *pixels.shape[1::-1],
        )
    return path


def corrupt_tile(path, index):
    with tifffile.TiffFile(path) as file:
        offset, count = file.pages[0].dataoffsets[index], file.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(count))
    return path


def make_feature(geometry, name=None):
    properties = {"classification": {"name": name, "color": [0, 0, 0]}} if name else {}
    geometry = shapely.geometry.mapping(geometry)
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(path, *features):
    content = {"type": "FeatureCollection", "features": features}
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path
