"""Draw the synthetic slide, and write it as a pyramid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image, ImageDraw

from models.data.synthetic import SyntheticTissue
from slidemaps.output_directory import write_atomically
from wsi.geometry import Mask, Pixels

_DEMO_SIZE_PX = (3600, 2400)


@dataclass(frozen=True)
class SyntheticSlide:
    """Pixels at 1 µm/px, and the polygon of each tissue type."""

    pixels: Pixels
    tissue: shapely.Polygon
    tumour: shapely.Polygon
    fat: shapely.Polygon


def draw_slide(width: int, height: int, seed: int = 0) -> SyntheticSlide:
    rng = np.random.default_rng(seed)

    def make_blob(x: float, y: float, half_width: float, half_height: float) -> shapely.Polygon:
        angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
        radii = 1 + sum(
            0.16 / lobes * np.sin(lobes * angles + rng.uniform(0, 7)) for lobes in (2, 3, 5, 8)
        )
        vertices = np.column_stack(
            [
                x + half_width * radii * np.cos(angles),
                y + half_height * radii * np.sin(angles),
            ]
        )
        return shapely.Polygon(vertices * [width, height])

    def to_mask(shape: shapely.Polygon) -> Mask:
        image = Image.new("1", (width, height))
        ImageDraw.Draw(image).polygon(list(shape.exterior.coords), fill=1)
        return np.array(image)

    tissue = make_blob(0.5, 0.5, 0.41, 0.38)
    tumour, fat = make_blob(0.36, 0.47, 0.15, 0.21), make_blob(0.73, 0.56, 0.11, 0.17)
    section = SyntheticTissue(height, width, rng)
    section.draw_stroma(to_mask(tissue))
    section.draw_lymphocytes(to_mask(make_blob(0.6, 0.29, 0.035, 0.05)))
    section.draw_tumor(to_mask(tumour))
    section.draw_fat(to_mask(fat) & to_mask(tissue))
    return SyntheticSlide(section.render(), tissue, tumour, fat)


def write_svs(path: Path, pixels: Pixels, mpp: float | None) -> Path:
    """Write a tiled JPEG pyramid in Aperio's layout."""
    description = "Aperio Image Library (written by slidemaps)\nsynthetic" + (
        f"|MPP = {mpp}" if mpp else ""
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary, tifffile.TiffWriter(temporary) as tiff:
        level = Image.fromarray(pixels)
        while True:
            tiff.write(
                np.asarray(level),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 90},
                description=description,
                metadata=None,
            )
            if max(level.size) <= 1024:
                return path
            level = level.reduce(4)


def write_demo_slide(path: Path) -> None:
    write_svs(path, draw_slide(*_DEMO_SIZE_PX).pixels, mpp=1.0)
