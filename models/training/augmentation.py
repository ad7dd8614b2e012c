"""Augmentation: what differs between labs, scanners and sections without changing the diagnosis."""

import cv2
import numpy as np
from numpy.random import Generator

from models.bundle.preprocessing import Pixels

# Optical density of haematoxylin, eosin and a residual, in RGB (Ruifrok and Johnston 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_UNMIX = np.linalg.inv(_STAINS)
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_LUMA = np.array([0.299, 0.587, 0.114])


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def crop_tile(
    pixels: Pixels,
    center_xy: tuple[float, float],
    tile_px: int,
    rng: Generator | None,
    max_downscale: float = 1.25,
) -> Pixels:
    """Cut a tile around a point; with `rng`, shifted, flipped, rotated and rescaled at random."""
    center, linear = np.array(center_xy), np.eye(2)
    half_px = (tile_px - 1) / 2
    if rng is not None:
        center = center + rng.uniform(-0.06, 0.06, 2) * tile_px
        # Half the tiles keep their pixels as they are, since interpolation always softens.
        exact = rng.random() < 0.5
        angle = rng.integers(4) * np.pi / 2 if exact else rng.uniform(0, 2 * np.pi)
        zoom = 1.0 if exact else _sample_log_uniform(rng, 0.8, max_downscale)
        cos, sin = np.cos(angle), np.sin(angle)
        linear = zoom * np.array([[cos, -sin], [sin, cos]]) * [rng.choice([-1, 1]), 1]
    offset = np.round(center - linear @ [half_px, half_px])
    tile = cv2.warpAffine(
        pixels,
        np.column_stack([linear, offset]),
        (tile_px, tile_px),
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )
    return np.asarray(tile, np.uint8)


def paste_center(tile: Pixels, background: Pixels, rng: Generator) -> Pixels:
    """Paste the tile's center at a random position on a benign tile, which takes its label.

    The model learns that a small lesion counts at any position. Benign centers are pasted too, so
    that the seam carries no information.
    """
    tile_px = len(tile)
    side = int(tile_px * rng.uniform(0.36, 0.66))
    start = (tile_px - side) // 2
    ramp = np.minimum(np.minimum(np.arange(side), np.arange(side)[::-1]) + 1, 3) / 3
    alpha = np.outer(ramp, ramp)[..., None]
    # Sample beyond the bounds and clip, so that edges and corners are not underrepresented.
    top, left = np.clip(rng.integers(-side // 4, tile_px - side + side // 4, 2), 0, tile_px - side)
    mixed = background.copy()
    target = mixed[top : top + side, left : left + side]
    target[:] = alpha * tile[start : start + side, start : start + side] + (1 - alpha) * target
    return mixed


def paste_islands(tile: Pixels, background: Pixels, rng: Generator) -> Pixels:
    """Blend islands of `tile`, a few cells wide, into a benign tile to mimic infiltration."""
    noise = rng.normal(size=(rng.integers(6, 12),) * 2).astype(np.float32)
    field = cv2.resize(noise, tile.shape[:2], interpolation=cv2.INTER_CUBIC)
    alpha = np.clip(4 * (field - np.quantile(field, rng.uniform(0.5, 0.75))) + 0.5, 0, 1)[..., None]
    return (alpha * tile + (1 - alpha) * background).astype(np.uint8)


def paste_cells(tile: Pixels, background: Pixels, radius_px: float, rng: Generator) -> Pixels:
    """Blend single cells of `tile` into a benign tile, like lobular carcinoma or lymphocytes."""
    darkness = -cv2.GaussianBlur(tile[..., :2].sum(axis=2, dtype=np.float32), (0, 0), 2)
    is_nucleus = (darkness == cv2.dilate(darkness, np.ones((9, 9)))) & (darkness > darkness.mean())
    is_selected = is_nucleus & (rng.random(is_nucleus.shape) < rng.uniform(0.5, 1))
    distance_px = cv2.distanceTransform((~is_selected).view(np.uint8), cv2.DIST_L2, 3)[..., None]
    # Such cells often shrink away from the stroma, and leave a clear rim.
    rim = np.clip(radius_px + rng.uniform(0, 3) - distance_px, 0, 1) * rng.uniform(0, 1)
    cell = np.clip(radius_px - distance_px, 0, 1)
    return (cell * tile + (1 - cell) * (rim * 245 + (1 - rim) * background)).astype(np.uint8)


def augment_stain(tile: Pixels, rng: Generator) -> Pixels:
    """Change the stains' strength and hue, then the camera's colour balance."""
    overall = _sample_log_uniform(rng, 0.6, 1.4) * _sample_log_uniform(rng, 0.7, 1.45)
    strength = overall * np.exp(rng.uniform(-1, 1, 3) * [0.25, 0.45, 0.4])
    stains = _STAINS * np.exp(rng.normal(0, 0.15, (3, 3))) + rng.normal(0, 0.03, (3, 3))
    remix = _UNMIX @ (strength[:, None] * stains)
    light = cv2.exp(cv2.transform(cv2.LUT(tile, _DENSITY), -remix.T))

    saturation = 0.0 if rng.random() < 0.04 else _sample_log_uniform(rng, 0.55, 1.45)
    color = saturation * np.eye(3) + (1 - saturation) * _LUMA
    gain = 256 * rng.uniform(0.88, 1.08) * np.exp(rng.normal(0, 0.035, 3))
    contrast = rng.uniform(0.75, 1.2)
    offset = np.full(3, (1 - contrast) * 190)
    camera = np.column_stack([contrast * gain[:, None] * color, offset])
    return np.clip(cv2.transform(light, camera), 0, 255).astype(np.uint8)


def augment_scanner(tile: Pixels, rng: Generator) -> Pixels:
    """Blur or sharpen, and sometimes compress, as another scanner would."""
    optics = rng.random()
    image: cv2.typing.MatLike = tile
    if optics < 0.3:
        image = cv2.GaussianBlur(tile, (0, 0), rng.uniform(0.3, 1.4))
    elif optics < 0.55:
        amount = rng.uniform(0.3, 1.5)
        image = cv2.addWeighted(tile, 1 + amount, cv2.GaussianBlur(tile, (0, 0), 1.0), -amount, 0)
    tile = np.asarray(image, np.uint8)
    return _compress_jpeg(tile, int(rng.integers(28, 95))) if rng.random() < 0.3 else tile


def apply_artifact(tile: Pixels, rng: Generator) -> Pixels:
    """Apply one strong artifact: stain intensity, color cast, blur or JPEG compression."""
    match rng.choice(4, p=[0.15, 0.15, 0.4, 0.3]):
        case 0:
            strength = _sample_log_uniform(rng, 1.3, 2.3) ** rng.choice([-1, 1])
            return np.asarray(cv2.LUT(tile, (255 * np.exp(-strength * _DENSITY)).astype(np.uint8)))
        case 1:
            gains = rng.permutation([1, rng.uniform(0.9, 1), rng.uniform(0.82, 0.92)])
            return np.asarray(cv2.transform(tile, np.diag(gains)))
        case 2:
            return np.asarray(cv2.GaussianBlur(tile, (0, 0), rng.uniform(0.7, 1.6)))
        case _:
            return _compress_jpeg(tile, int(rng.integers(22, 55)))


def _compress_jpeg(tile: Pixels, quality: int) -> Pixels:
    _, jpeg = cv2.imencode(".jpg", tile[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.uint8)
