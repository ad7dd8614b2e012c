"""Detect stained pixels in a thumbnail, and build the tissue mask from them.

Tissue is detected by its color relative to the slide's background, not by its darkness: pale
sections and fat are barely darker than background, while dust and scratches are dark but gray.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from tiling import morphology
from tiling.artifacts import find_coverslip_edge, find_ink, find_textured_ink
from tiling.background import CorrectedThumbnail, correct_illumination
from tiling.stains import has_other_stain
from wsi.errors import SlideError
from wsi.geometry import Mask, Pixels
from wsi.slide import Slide, Thumbnail, read_thumbnail

CLEAR_STAIN_LEVELS = 9
_MIN_STAIN_LEVELS = 5
_MIN_GREEN_DYE_LEVELS = 20
_GLARE_RADIUS_UM = 500
_GLARE_FRACTION = 0.5
_MAX_GLARE_LEVELS = 3
_MIN_TEXTURE_LEVELS = 6
_RIM_UM = 20
_MIN_PALE_RADIUS_UM = 56

# Fine enough to show the walls of fat cells.
_THUMBNAIL_SPACING_UM = 8
_FAT_CELL_RADIUS_UM = 56
_MIN_WALL_LEVELS = 7
_MIN_WALL_UM2 = 400
_MIN_UNSTAINED_FAT_UM2 = 250_000
_MIN_HOLE_UM2 = 50_000
_MIN_STAIN_UM2 = 250
_MIN_FRAGMENT_UM2 = 2_500
_FRINGE_UM = 32
_HALO_UM = 120
_WIDEST_PEN_RADIUS_UM = 1_000


def compute_stain_levels(pixels: Pixels) -> np.ndarray:
    """Return max(red, blue) - green for each pixel. Both stains absorb green most."""
    red, green, blue = cv2.split(pixels)
    return cv2.subtract(np.maximum(red, blue), green)


def find_stain(original: Pixels, corrected: CorrectedThumbnail, spacing_um: float) -> Mask:
    green, stain = cv2.extractChannel(corrected.pixels, 1), compute_stain_levels(corrected.pixels)
    has_texture = (
        cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((5, 5))) >= _MIN_TEXTURE_LEVELS
    )
    # Lenses fringe dark dust with colour, so the darker a pixel, the more colour it needs.
    fringe = cv2.subtract(np.full_like(green, 235), green) // 24
    # They also scatter some of a strong stain's color evenly over the nearby background.
    nearby = cv2.blur(stain, (2 * round(_GLARE_RADIUS_UM / spacing_um) + 1,) * 2)
    excess = cv2.subtract(nearby, stain)
    glare = np.minimum(cv2.convertScaleAbs(excess, alpha=_GLARE_FRACTION), _MAX_GLARE_LEVELS)
    stained = stain >= _MIN_STAIN_LEVELS + np.maximum(fringe, glare * ~has_texture)
    if corrected.darker_than_background is None:
        return stained
    # Pale tissue may have the hue of a pink background and only be darker. Dust and glare are
    # darker too, but are neither a section's rim nor a wide area far from strong stain.
    pale = corrected.darker_than_background & (compute_stain_levels(original) >= CLEAR_STAIN_LEVELS)
    rim = has_texture & morphology.dilate_mask(stained, _RIM_UM, spacing_um)
    wide = morphology.open_mask(
        pale & ~stained & (glare < _MAX_GLARE_LEVELS), _MIN_PALE_RADIUS_UM, spacing_um
    )
    return stained | (pale & (rim | morphology.dilate_mask(wide, _GLARE_RADIUS_UM, spacing_um)))


@dataclass(frozen=True)
class TissueMask:
    thumbnail: Thumbnail
    tissue: Mask  # includes tissue under ink, and what could not be read
    ink: Mask
    has_black_fill: bool
    has_other_stain: bool = False  # its colors rule out H&E


def find_tissue(slide: Slide) -> TissueMask:
    thumbnail = read_thumbnail(slide, _THUMBNAIL_SPACING_UM)
    spacing_um = math.sqrt(thumbnail.spacing.x * thumbnail.spacing.y)
    _require_brightfield(slide, thumbnail.pixels)
    black_fill = _find_black_fill(thumbnail.pixels, spacing_um)
    corrected = correct_illumination(slide, thumbnail)
    pixels = corrected.pixels
    pixels[black_fill] = corrected.background_level

    stained = find_stain(thumbnail.pixels, corrected, spacing_um)
    background = (compute_stain_levels(pixels) < CLEAR_STAIN_LEVELS) & (pixels[..., 1] > 180)
    ink = find_ink(pixels, background, spacing_um)
    edge = find_coverslip_edge(pixels, stained & ~ink, corrected.background_level, spacing_um)
    lines = _find_fine_lines(thumbnail.pixels, corrected.gain) & ~black_fill
    tissue = _build_tissue_mask(stained, lines, ink | edge, spacing_um)

    clear_of_ink = tissue & ~morphology.dilate_mask(ink, _FRINGE_UM, spacing_um)
    textured_ink = find_textured_ink(pixels, ink)
    is_other_stain = has_other_stain(pixels, corrected.background_level, clear_of_ink, textured_ink)
    if is_other_stain:  # pen colors are absent only from H&E, so texture must identify ink
        ink = ink & ~textured_ink
        is_green = cv2.subtract(pixels[..., 1], pixels[..., 0]) >= _MIN_GREEN_DYE_LEVELS
        tissue = _build_tissue_mask(
            stained | textured_ink | is_green, lines, ink | edge, spacing_um
        )
    return TissueMask(
        thumbnail, tissue | thumbnail.unreadable, ink, bool(black_fill.any()), is_other_stain
    )


def _build_tissue_mask(stained: Mask, lines: Mask, artifacts: Mask, spacing_um: float) -> Mask:
    """Join the `stained` pixels, the fat that `lines` form, and the tissue under `artifacts`."""
    artifact_area = morphology.dilate_mask(artifacts, _FRINGE_UM, spacing_um)
    stained = morphology.remove_small_regions(stained & ~artifact_area, _MIN_STAIN_UM2, spacing_um)
    halo = morphology.dilate_mask(artifacts, _HALO_UM, spacing_um)
    if artifacts.any():  # JPEG bleeds an artifact's color; real tissue extends past that halo
        outside_halo = morphology.open_mask(stained & ~halo, 2 * spacing_um, spacing_um)
        stained &= ~halo | morphology.dilate_mask(outside_halo, _HALO_UM, spacing_um)
    fat = _find_fat(lines & ~halo, stained, spacing_um)
    tissue = morphology.close_mask(stained | fat, _FAT_CELL_RADIUS_UM, spacing_um)
    tissue = ~morphology.remove_small_regions(
        ~tissue, min(_MIN_HOLE_UM2, tissue.sum() * spacing_um**2), spacing_um
    )
    tissue = morphology.remove_small_regions(tissue, _MIN_FRAGMENT_UM2, spacing_um)
    if artifacts.any():  # an artifact with tissue on both sides hides tissue
        tissue |= artifact_area & morphology.close_mask(tissue, _WIDEST_PEN_RADIUS_UM, spacing_um)
    return tissue


def _find_fine_lines(pixels: Pixels, gain: float) -> Mask:
    depth = cv2.morphologyEx(cv2.extractChannel(pixels, 1), cv2.MORPH_BLACKHAT, np.ones((3, 3)))
    return depth >= round(_MIN_WALL_LEVELS / gain)


def _find_fat(lines: Mask, stained: Mask, spacing_um: float) -> Mask:
    """Detect fat as a mesh of fine lines, since JPEG removes the color of its thin cell walls.

    Scratches and dust are isolated lines and dots, which fill no area after morphological closing.
    """
    lines = morphology.remove_small_regions(lines, _MIN_WALL_UM2, spacing_um)
    mesh = morphology.close_mask(lines | stained, _FAT_CELL_RADIUS_UM, spacing_um)
    mesh = morphology.open_mask(mesh, _FAT_CELL_RADIUS_UM, spacing_um)
    large = morphology.remove_small_regions(mesh, _MIN_UNSTAINED_FAT_UM2, spacing_um)
    return morphology.select_seeded_regions(mesh, stained | large)


def _sample_pixels(pixels: Pixels) -> np.ndarray:
    step = max(1, round(math.sqrt(pixels.size / 3 / 250_000)))
    return pixels[::step, ::step].reshape(-1, 3).astype(np.int16)


def _require_brightfield(slide: Slide, pixels: Pixels) -> None:
    sample = _sample_pixels(pixels)
    brightest, dimmest = sample.max(axis=1), sample.min(axis=1)
    lit = (brightest > 40) & (dimmest < 255)  # pure white is padding
    # Light that came through a section is strong in all three colours; emitted light is not.
    if np.median(brightest) <= 100 and (not lit.any() or (dimmest[lit] > 90).mean() < 0.2):
        is_half_white = (dimmest > 200).mean() > 0.2
        if not is_half_white and (brightest <= 40).mean() > 0.3:
            raise SlideError(
                f"{slide.path} has a dark background, as fluorescence does; slidemaps needs "
                "brightfield H&E"
            )
    if (brightest - dimmest).max() <= 2:
        shaded = (brightest > 40) & (brightest < np.percentile(brightest, 99) - 20)
        if shaded.mean() > 0.02:
            raise SlideError(f"{slide.path} is greyscale; slidemaps needs a colour H&E scan")


def _find_black_fill(pixels: Pixels, spacing_um: float) -> Mask:
    """Find black that a converter wrote in unscanned areas. Unlike pen, it follows the border."""
    black = cv2.inRange(pixels, np.zeros(3), np.full(3, 12.0)) > 0
    if not black.any():
        return black
    labels, statistics = morphology.label_components(black)
    edge = morphology.get_border(labels)
    is_fill = np.bincount(edge, minlength=len(statistics)) > 0.08 * len(edge)
    return morphology.dilate_mask(black & is_fill[labels], 2 * spacing_um, spacing_um)
