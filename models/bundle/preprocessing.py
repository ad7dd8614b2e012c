"""Read an image, resample it to a model's scale and cut it into tiles."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from models.bundle.card import ModelCard
from models.errors import ModelError

Pixels = NDArray[np.uint8]

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"}
CONTEXT_KEY = "slidemaps:context_px"  # a text entry of the PNGs that `dataset` cuts with context
MAX_FIELD_PIXELS = 64_000_000
# Resampling by less than this would only blur: models are trained over a wider range of scales.
SCALE_TOLERANCE = 0.03


def iter_image_files(directory: Path) -> Iterator[Path]:
    """Yield image paths recursively in sorted order, skipping hidden files such as `._*`."""
    for path in sorted(directory.rglob("*")):
        hidden = any(
            part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts
        )
        if path.suffix.lower() in IMAGE_SUFFIXES and not hidden and path.is_file():
            yield path


def read_image(path: Path) -> Image.Image:
    """Read an image as 8-bit RGB, without any context that it was cut with."""
    return crop_margin(*read_with_context(path))


def crop_margin(image: Image.Image, margin_px: int) -> Image.Image:
    return ImageOps.crop(image, margin_px) if margin_px else image


def read_with_context(path: Path, in_memory: Image.Image | None = None) -> tuple[Image.Image, int]:
    """Return the uncropped image and the width in pixels of its unlabeled context margin.

    If `in_memory` is given, it is used instead of reading `path`.
    """
    image = _decode_image(path, in_memory)
    declared = str(image.info.get(CONTEXT_KEY, 0))
    if not declared.isdecimal() or 2 * int(declared) >= min(image.size):
        raise ModelError(f"{path} states {declared} px of context, which does not fit its size")
    return _to_rgb(image, path), int(declared)


def _decode_image(path: Path, in_memory: Image.Image | None) -> Image.Image:
    try:
        with Image.open(path) if in_memory is None else contextlib.nullcontext(in_memory) as stored:
            if stored.width * stored.height > MAX_FIELD_PIXELS:
                raise ModelError(
                    f"{path} has over {MAX_FIELD_PIXELS:,} pixels; use `slidemaps run` for slides"
                )
            return ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ModelError(f"{path} cannot be read as an image ({error})") from error


def _to_rgb(image: Image.Image, path: Path) -> Image.Image:
    """Convert to 8-bit RGB, compositing transparent pixels onto white."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        raise ModelError(f"{path} is a 16- or 32-bit grey image; save it with 8 bits per channel")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resize_image(
    card: ModelCard,
    image: Image.Image,
    size: tuple[int, int],
    box: tuple[float, float, float, float] | None = None,
) -> Pixels:
    return np.asarray(image.resize(size, Image.Resampling[card.resampling.upper()], box))


def pad_symmetric(pixels: Pixels, margin_px: int) -> Pixels:
    """Pad every side by reflection."""
    return np.pad(pixels, [(margin_px, margin_px)] * 2 + [(0, 0)], mode="symmetric")


def is_single_tile(card: ModelCard, path: Path, size: tuple[int, int], mpp: float | None) -> bool:
    """Return whether the image is scored as one tile. Raise if it cannot be brought to scale."""
    if card.field_um is None:
        return True
    if mpp is None:
        if size not in ((card.tile_input_px,) * 2, (card.tile_px,) * 2):
            raise ModelError(
                f"{path} is {size[0]}×{size[1]} px, not one {card.tile_px} px tile of "
                f"{card.name}; give its pixel size in µm with --mpp"
            )
        return True
    tiles_per_side = np.multiply(size, mpp / card.field_um)
    if tiles_per_side.prod() * card.tile_input_px**2 > MAX_FIELD_PIXELS:
        raise ModelError(f"{path} at {mpp:g} µm/px is too large for one field of view; check --mpp")
    return bool((np.abs(tiles_per_side - 1) <= SCALE_TOLERANCE).all())


def resize_with_margin(
    card: ModelCard, full_image: Image.Image, context_px: int, tile_px: int, margin_px: int
) -> Pixels:
    """Resize a single-tile image to `tile_px`, with a margin of context and then reflection."""
    if not (context_px and margin_px):
        tile = resize_image(card, crop_margin(full_image, context_px), (tile_px, tile_px))
        return pad_symmetric(tile, margin_px)
    px_per_resized_px = (np.array(full_image.size) - 2 * context_px) / tile_px
    retained_px = min(margin_px, int(context_px / px_per_resized_px.max() + 1e-6))
    inset = np.maximum(0, context_px - retained_px * px_per_resized_px)
    size, box = (tile_px + 2 * retained_px,) * 2, (*inset, *(full_image.size - inset))
    return pad_symmetric(resize_image(card, full_image, size, box), margin_px - retained_px)


def to_window(card: ModelCard, full_image: Image.Image, context_px: int = 0) -> Pixels:
    """Convert a single-tile image to the network's input window."""
    return resize_with_margin(
        card, full_image, context_px, card.tile_input_px, card.context_input_px
    )


def read_at_model_scale(card: ModelCard, path: Path, mpp: float | None) -> Pixels:
    """Read a training image at the model's input resolution; it may be smaller than a window."""
    full_image, context_px = read_with_context(path)
    image = crop_margin(full_image, context_px)
    if is_single_tile(card, path, image.size, mpp) or not (mpp and card.field_um):
        return to_window(card, full_image, context_px)
    zoom = mpp * card.tile_input_px / card.field_um
    if abs(zoom - 1) <= SCALE_TOLERANCE:
        return np.asarray(image)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    return resize_image(card, image, (width, height))


def compute_tile_origins(length_px: int, tile_px: int) -> list[int]:
    """Return evenly spaced origins that cover `length_px`; negative if one tile is longer."""
    if length_px <= tile_px:
        return [-((tile_px - length_px) // 2)]
    return (
        np.linspace(0, length_px - tile_px, math.ceil(length_px / tile_px))
        .round()
        .astype(int)
        .tolist()
    )


def cut_tiles(pixels: Pixels, tile_px: int) -> Pixels:
    """Cover a training image with whole tiles, row by row, padding a small one by reflection."""
    tops, lefts = (compute_tile_origins(side, tile_px) for side in pixels.shape[:2])
    padding = [
        (-origins[0], max(0, tile_px - side + origins[0]))
        for origins, side in zip((tops, lefts), pixels.shape, strict=False)
    ]
    padded = np.pad(pixels, [*padding, (0, 0)], mode="symmetric")
    return np.stack(
        [
            padded[max(top, 0) :, max(left, 0) :][:tile_px, :tile_px]
            for top in tops
            for left in lefts
        ]
    )
