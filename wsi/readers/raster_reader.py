"""Read one image as 8-bit RGB.

The TIFF, DICOM and OME-Zarr readers build on this. PNG and JPEG files are decoded in full.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from wsi.errors import SlideError
from wsi.geometry import Pixels, PointPx, SizePx, SpacingUm
from wsi.readers.base import Reader
from wsi.readers.planes import DECODE_ERRORS, Plane
from wsi.readers.pyramid import Pyramid

RGB_ORDER = (0, 1, 2)
_BY_NAME = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_BY_COLOR = {"ff0000": 0, "00ff00": 1, "0000ff": 2}

_SAMPLE_SIDE_PX = 256

# Each comes to 600 MB in every worker. Pillow holds 4 bytes a pixel, and the decoder of a
# progressive JPEG up to 6 more.
MAX_IMAGE_PIXELS = 150_000_000
MAX_PROGRESSIVE_PIXELS = 60_000_000
# The plug-ins, since `Image.open` has a lower limit that can only be changed globally.
IMAGE_SIGNATURES = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
}


def get_channel_order(names: Sequence[str], hex_colors: Sequence[str]) -> tuple[int, ...]:
    """Return the indices of the stored red, green and blue channels."""
    named = _to_permutation([_BY_NAME.get(name.strip().lower()) for name in names])
    colored = _to_permutation([_BY_COLOR.get(color.lstrip("#").lower()) for color in hex_colors])
    # Writers assign red, green and blue by default, so that order never overrides the names.
    if named and colored not in (None, named, RGB_ORDER):
        raise SlideError("has channels whose names and colours disagree; export it again as RGB")
    return named or colored or RGB_ORDER


def _to_permutation(primaries: list[int | None]) -> tuple[int, ...] | None:
    if len(primaries) != 3 or set(primaries) != set(RGB_ORDER):
        return None
    return tuple(primaries.index(primary) for primary in RGB_ORDER)


@dataclass(eq=False)
class StoredImage:
    """A scan, label or other image in a file."""

    name: str
    pyramid: Pyramid
    spacing: SpacingUm | None = None
    spacing_warning: str | None = None
    channel_order: tuple[int, ...] = RGB_ORDER
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> SizePx:
        return self.pyramid.base.size


def make_stack_error(axis: str) -> SlideError:
    return SlideError(f"is a stack along its {axis} axis; export one plane of it")


class ImageReader(Reader):
    def __init__(self, image: StoredImage) -> None:
        super().__init__()
        base, levels = image.pyramid.base, image.pyramid.levels
        _require_rgb(base)
        self._planes = [level.plane for level in levels]
        self.level_sizes = [level.size for level in levels]
        self.level_downsamples = [level.downsample for level in levels]
        self.set_declared_spacing(image.spacing, image.spacing_warning)
        self.notes += image.notes + image.pyramid.notes
        self.notes += [note for plane in self._planes for note in plane.notes]

        self._order, self._alpha = image.channel_order, base.alpha
        self._shift_bits = self._detect_bit_depth() - 8 if base.dtype.itemsize == 2 else 0
        if self._order != RGB_ORDER:
            self.notes.append("The channels are put in RGB order, going by the file's metadata.")
        if self._alpha in ("straight", "premultiplied") and self._is_fully_transparent():
            self._alpha = "unused"
            self.notes.append("The alpha channel would hide the whole picture, and is ignored.")

    def read(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        pixels = self._planes[level].read(origin, size)
        if pixels.dtype != np.uint8:
            pixels = np.minimum(pixels >> self._shift_bits, 255).astype(np.uint8)
        if self._alpha == "unused":
            pixels = pixels[..., :3]
        elif self._alpha:  # composite onto white
            opacity = pixels[..., 3:] / np.float32(255)
            colors = pixels[..., :3] * (opacity if self._alpha == "straight" else 1)
            pixels = np.minimum(colors + 255 * (1 - opacity), 255).round().astype(np.uint8)
        return pixels if self._order == RGB_ORDER else pixels[..., self._order]

    def _sample_pixels(self) -> np.ndarray:
        """Sample pixels across the coarsest level, as an array of shape (count, channels)."""
        (width, height), plane = self.level_sizes[-1], self._planes[-1]
        size = SizePx(min(width, _SAMPLE_SIDE_PX), min(height, _SAMPLE_SIDE_PX))
        samples = [np.empty((0, plane.channels), plane.dtype)]
        for y in np.linspace(0, height - size.height, 5, dtype=int).tolist():
            for x in np.linspace(0, width - size.width, 5, dtype=int).tolist():
                with suppress(*DECODE_ERRORS):
                    samples.append(plane.read(PointPx(x, y), size).reshape(-1, plane.channels))
        return np.concatenate(samples)

    def _detect_bit_depth(self) -> int:
        """Infer the bit depth from the brightest value: cameras store 10 to 14 bits in 16."""
        values = self._sample_pixels()[:, :3]
        values = values[values < 2**16 - 1]  # gaps are filled with the largest value
        brightest = values.max() if values.size else 2**16 - 1
        return next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)

    def _is_fully_transparent(self) -> bool:
        """Detect RGB that a writer padded to four bytes with a zero declared as alpha."""
        samples = self._sample_pixels()
        return len(samples) > 0 and not samples[:, 3].any() and np.ptp(samples[:, 1]) > 0


def _require_rgb(plane: Plane) -> None:
    if plane.unsupported_color_space:
        raise SlideError(f"holds {plane.unsupported_color_space} colours; save it as RGB")
    color_channels = plane.channels - bool(plane.alpha)
    if color_channels == 1:
        raise SlideError("is a greyscale image; slidemaps needs a colour (RGB) H&E scan")
    if color_channels != 3:
        raise SlideError(
            f"has {plane.channels} channels, as fluorescence does; slidemaps needs RGB H&E"
        )
    if plane.dtype.kind != "u" or plane.dtype.itemsize > 2:
        raise SlideError(f"holds {plane.dtype} pixels; save it as 8- or 16-bit RGB")


def open_raster_image(path: Path, signature: bytes, open_files: ExitStack) -> Reader:
    """Open a PNG or JPEG. Its dpi describes a print, not the tissue, so it is ignored."""
    image = open_files.enter_context(closing(IMAGE_SIGNATURES[signature](path)))
    kind, limit = "PNG or JPEG", MAX_IMAGE_PIXELS
    if image.info.get("progressive"):
        kind, limit = "progressive JPEG", MAX_PROGRESSIVE_PIXELS
    if image.width * image.height > limit:
        raise SlideError(
            f"is over the limit of {limit:,} pixels for a {kind}; convert it to a tiled TIFF, as "
            "`vips tiffsave IN OUT.tif --tile --pyramid` does"
        )
    if getattr(image, "n_frames", 1) > 1:
        raise make_stack_error("T")
    image.load()
    reader = ImageReader(StoredImage(path.name, Pyramid(_PillowPlane(image))))
    reader.name = "pillow"
    if image.getexif().get(ExifTags.Base.Orientation, 1) not in (0, 1):
        reader.notes.append(
            "The file's EXIF orientation is not applied: pixels are read as stored."
        )
    return reader


class _PillowPlane(Plane):
    """Converts one window at a time, since converting the full image would double memory use."""

    def __init__(self, image: Image.Image) -> None:
        self._image, self._mode = image, "RGB"
        if Image.getmodebase(image.mode) == "L":
            self._mode = "L"
        elif image.has_transparency_data:
            self._mode, self.alpha = "RGBA", "straight"
        size = SizePx(*image.size)
        super().__init__(size, size, len(self._mode), np.dtype(np.uint8))

    def read(self, origin: PointPx, size: SizePx) -> np.ndarray:
        window = self._image.crop((*origin, origin.x + size.width, origin.y + size.height))
        return np.atleast_3d(np.asarray(window.convert(self._mode)))
