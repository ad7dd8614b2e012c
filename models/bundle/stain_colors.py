"""Compare the colors of tiles and slides with those of a model's training data.

A tile whose color is far from every palette entry is out of distribution (OOD).

Reference embeddings alone are not enough: a network trained to be stain-invariant embeds a
photograph among its training tiles.
"""

from collections.abc import Iterable

import cv2
import numpy as np

from models.bundle.card import HueRange, ModelCard, Palette
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats

_MAX_TILES = 200
_SIDE_PX = 24
_PERCENTILES = (10, 50, 90)
_TO_CIELAB = np.tile(np.array([100 / 255, 1, 1], np.float32), len(_PERCENTILES))
_CHUNK_SIZE = 1024

# For models that come without their training images: from bluish haematoxylin to orange eosin.
DEFAULT_HUE_RANGE = HueRange(hue_from_deg=245, hue_to_deg=370)
# A model whose training hues exceed this range has seen other stains, such as DAB or aniline blue.
_WIDEST_HE_RANGE_DEG = (215, 385)
_GREEN_DEG = 120  # no stain's hue, so the circle is cut here
_MIN_CHROMA_LEVELS = 20
_MARGIN_DEG = 10


def crop_context(card: ModelCard, windows: Pixels) -> Pixels:
    margin_px = windows.shape[1] * card.context_px // card.window_px
    return windows[:, margin_px : -margin_px or None, margin_px : -margin_px or None]


def compute_color_descriptors(tiles: Iterable[Pixels]) -> Pixels:
    """Return three percentiles of L, a and b per tile, in OpenCV's 8-bit encoding."""
    thumbnails = [cv2.resize(tile, (_SIDE_PX,) * 2, interpolation=cv2.INTER_AREA) for tile in tiles]
    lab = cv2.cvtColor(np.reshape(thumbnails, (len(thumbnails), -1, 3)), cv2.COLOR_RGB2LAB)
    ranks = [_SIDE_PX**2 * percentile // 100 for percentile in _PERCENTILES]
    return (
        np.sort(lab, axis=1, kind="stable")[:, ranks].reshape(len(thumbnails), -1).astype(np.uint8)
    )


def compute_color_distances(colors: Pixels, references: Pixels) -> Floats:
    """Return the RMS difference in CIELAB from each descriptor to the nearest reference."""
    nearest = []
    for start in range(0, len(colors), _CHUNK_SIZE):
        differences = (
            colors[start : start + _CHUNK_SIZE, None] - references.astype(np.float32)
        ) * _TO_CIELAB
        nearest.append(np.square(differences).mean(axis=2).min(axis=1))
    return np.sqrt(np.concatenate(nearest))


def sample_farthest_points(colors: Pixels) -> Pixels:
    """Select up to `_MAX_TILES` descriptors by farthest-point sampling."""
    selected, min_distances = [0], compute_color_distances(colors, colors[:1])
    while len(selected) < _MAX_TILES and min_distances.any():
        selected.append(int(min_distances.argmax()))
        min_distances = np.minimum(
            min_distances, compute_color_distances(colors, colors[selected[-1:]])
        )
    return colors[selected]


def compute_color_ood_scores(palette: Palette | None, colors: Pixels) -> Floats:
    """Return an OOD score per tile: above 1 is OOD, NaN without a palette."""
    if palette is None:
        return np.full(len(colors), np.nan)
    references = np.frombuffer(bytes.fromhex("".join(palette.tiles)), np.uint8)
    return (
        compute_color_distances(colors, references.reshape(len(palette.tiles), -1))
        / palette.max_distance
    )


def compute_hues_deg(pixels: Pixels) -> np.ndarray:
    """Return the hues of the saturated pixels, in degrees from 120 to 480."""
    colors = pixels.reshape(-1, 1, 3)
    saturated = colors[np.ptp(colors, axis=2)[:, 0] >= _MIN_CHROMA_LEVELS]
    if not len(saturated):
        return np.empty(0)
    hues = cv2.cvtColor(saturated.astype(np.float32) / 255, cv2.COLOR_RGB2HSV)[:, 0, 0]
    return (hues - _GREEN_DEG) % 360 + _GREEN_DEG


def compute_hue_range(tiles: Pixels) -> HueRange | None:
    # Averaged over 8 px, as a slide's thumbnail is.
    hues = compute_hues_deg(np.stack([cv2.blur(tile, (8, 8))[4::8, 4::8] for tile in tiles]))
    if not len(hues):
        return None
    low, high = np.percentile(hues, [2, 98])
    return HueRange(hue_from_deg=round(low) - _MARGIN_DEG, hue_to_deg=round(high) + _MARGIN_DEG)


def is_he_model(card: ModelCard) -> bool:
    """Return whether the model was trained on H&E alone. One without a hue range counts as such."""
    hue_range, (low_deg, high_deg) = card.colours or DEFAULT_HUE_RANGE, _WIDEST_HE_RANGE_DEG
    return low_deg <= hue_range.hue_from_deg and hue_range.hue_to_deg <= high_deg


def compute_ood_hue_fraction(hues_deg: np.ndarray, hue_range: HueRange | None) -> float:
    hue_range = hue_range or DEFAULT_HUE_RANGE
    outside = (hues_deg < hue_range.hue_from_deg) | (hues_deg > hue_range.hue_to_deg)
    return float(outside.mean()) if len(outside) else 0.0
