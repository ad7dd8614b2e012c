"""Convert mask images to polygons. Zero is background, and every other value is a class."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import PngImagePlugin

from wsi.annotations.polygonization import polygonize_labels
from wsi.annotations.shapes import AnnotationFormatError, Shape
from wsi.geometry import SizePx

PNG_SIGNATURE = b"\x89PNG"
MASK_SIGNATURES = (PNG_SIGNATURE, b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_DECODED_PIXELS = 400_000_000  # per decode: a complete PNG, or one TIFF strip or tile
MAX_TRACED_PIXELS = 64_000_000  # a larger mask is subsampled
MAX_CLASSES = 32
MAX_BORDER_PX = 2_000_000
_BINARY_VALUES = (1, 255, 65535)


def parse_mask(path: Path, signature: bytes, slide_size: SizePx) -> Iterator[Shape]:
    read = _read_png if signature == PNG_SIGNATURE else _read_tiff
    pixels, size, stride = read(path)
    scale_x, scale_y = stride * _compute_mask_scale(size, slide_size)
    values = _to_single_channel(pixels)
    classes = _find_classes(values)
    is_binary = len(classes) == 1 and classes[0] in _BINARY_VALUES
    x_edges = np.minimum(np.arange(values.shape[1] + 1) * scale_x, slide_size.width)
    y_edges = np.minimum(np.arange(values.shape[0] + 1) * scale_y, slide_size.height)
    for geometry, value in zip(*polygonize_labels(values, x_edges, y_edges), strict=True):
        names = () if is_binary else (str(int(value)),)
        yield Shape("mask", geometry, names, mask_value=int(value))


def _read_png(path: Path) -> tuple[np.ndarray, SizePx, int]:
    """Return the subsampled pixels, the full image size and the sampling stride."""
    # The plug-in, since `Image.open` has a lower limit that can only be changed globally.
    with PngImagePlugin.PngImageFile(path) as image:
        size = SizePx(*image.size)
        _require_decodable(size.width * size.height)
        pixels = np.asarray(image)
        # A palette's indices are the classes, but an optimiser may have put white first.
        if image.mode == "P" and image.getpalette() == [255, 255, 255, 0, 0, 0]:
            raise AnnotationFormatError(
                "stores white as 0 and black as 1, so either could be outside; save the mask in "
                "greyscale, with 0 for outside"
            )
    stride = _compute_stride(size)
    return np.atleast_3d(pixels[::stride, ::stride]), size, stride


def _read_tiff(path: Path) -> tuple[np.ndarray, SizePx, int]:
    """Like `_read_png`, tile by tile. Only level 0 is read: other levels may blend the classes."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if file.series[0].size != page.size or page.imagedepth > 1:
            raise AnnotationFormatError("is a stack of images; save the mask as a single image")
        size = SizePx(page.imagewidth, page.imagelength)
        _require_decodable(math.prod(page.chunks))
        stride = _compute_stride(size)
        shape = (
            math.ceil(size.height / stride),
            math.ceil(size.width / stride),
            page.samplesperpixel,
        )
        pixels = np.zeros(shape, page.dtype)
        for segment, (channel, _, top, left, _), _ in page.segments(maxworkers=1):
            if segment is None:  # an empty tile, omitted from the file
                continue
            inside = segment[0, : size.height - top, : size.width - left]
            sampled = inside[-top % stride :: stride, -left % stride :: stride]
            start = (math.ceil(top / stride), math.ceil(left / stride), channel)
            pixels[*map(slice, start, np.add(start, sampled.shape))] = sampled
    return pixels, size, stride


def _require_decodable(pixel_count: int) -> None:
    if pixel_count > MAX_DECODED_PIXELS:
        raise AnnotationFormatError(
            f"holds over {MAX_DECODED_PIXELS:,} pixels in one piece; shrink the mask, or save it "
            "as a tiled TIFF"
        )


def _compute_stride(size: SizePx) -> int:
    return math.ceil(math.sqrt(size.width * size.height / MAX_TRACED_PIXELS))


def _compute_mask_scale(mask_size: SizePx, slide_size: SizePx) -> np.ndarray:
    """Return slide pixels per mask pixel (x, y). Mask dimensions may be rounded up or down."""
    mask, slide = np.array(mask_size), np.array(slide_size)
    min_scale, max_scale = (slide / (mask + 1)).max(), (slide / np.maximum(mask - 1, 1e-9)).min()
    if min_scale >= max_scale or max_scale <= 1:
        raise AnnotationFormatError(
            f"is {mask_size.width} × {mask_size.height} px, but the slide is {slide_size.width} × "
            f"{slide_size.height}; a mask must cover the whole slide, at full size or shrunk evenly"
        )
    integer_factor = round(math.sqrt((slide / mask).prod()))
    return np.full(2, integer_factor) if min_scale < integer_factor < max_scale else slide / mask


def _to_single_channel(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] in (2, 4):
        pixels, is_opaque = pixels[..., :-1], pixels[..., -1:] > 0
        is_drawn_in_black = not is_opaque.all() and not (pixels * is_opaque).any()
        pixels = is_opaque * np.uint8(255) if is_drawn_in_black else pixels * is_opaque
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    # PANDA stores its classes in the red channel, which becomes blue in OpenCV's BGR order.
    for channels in (pixels, pixels[..., ::-1]):
        if not channels[..., 1:].any() and channels[..., 0].max() <= MAX_CLASSES:
            return channels[..., 0]
    is_inside = np.asarray(pixels.any(axis=2))
    colors = pixels[is_inside]
    if (colors != colors[0]).any():
        raise AnnotationFormatError(
            "has several colours, so it is a picture or its background is unknown; save the mask "
            "in greyscale or with a palette, with 0 for outside and a value for each class"
        )
    return is_inside * np.uint8(255)


def _find_classes(values: np.ndarray) -> np.ndarray:
    # Every value follows a border in some row, and there are far fewer borders than pixels.
    after_borders = values[:, 1:][values[:, 1:] != values[:, :-1]]
    present = np.union1d(values[:, 0], after_borders).astype(float)
    present = present[present != 0]
    if len(present) > MAX_CLASSES or not all(v > 0 and v.is_integer() for v in present):
        raise AnnotationFormatError(
            f"has {len(present):,} shades, so it is a picture, a heatmap or a smoothed mask; a "
            f"mask has up to {MAX_CLASSES} positive whole values, and is resized without smoothing"
        )
    if len(after_borders) + np.count_nonzero(values[1:] != values[:-1]) > MAX_BORDER_PX:
        raise AnnotationFormatError("is too speckled to outline; smooth or shrink the mask")
    return present
