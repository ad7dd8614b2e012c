"""Colours written to GeoJSON and OME-Zarr files. Rendered images have their own styles."""

import itertools
from collections.abc import Iterator, Sequence

Color = tuple[int, int, int]

COLORS = {
    "benign": (0, 160, 90),
    "malignant": (215, 25, 28),
    "unreadable": (40, 40, 40),
    "ink": (40, 110, 220),
    "blurred": (240, 180, 0),
}
HOT_SPOT_COLORS = {"attribution": (250, 110, 0), "gradcam": (255, 200, 0), "rollout": (0, 200, 255)}
# Malignant classes get warm colours and benign classes cool ones, so the label stays recognizable.
# Adjacent colours differ in lightness, so that colour-blind readers can distinguish them.
_MALIGNANT_CLASS_COLORS = [
    (200, 10, 20),
    (250, 160, 0),
    (90, 25, 0),
    (255, 240, 90),
    (255, 120, 130),
]
_BENIGN_CLASS_COLORS = [
    (0, 90, 230), (90, 200, 255), (20, 30, 110), (0, 160, 150), (190, 240, 230), (0, 80, 90),
    (170, 160, 255), (120, 120, 120),
]  # fmt: skip


def assign_class_colors(names: Sequence[str], is_malignant: Sequence[bool]) -> dict[str, Color]:
    palettes = [itertools.cycle(_BENIGN_CLASS_COLORS), itertools.cycle(_MALIGNANT_CLASS_COLORS)]
    return {
        name: next(palettes[is_warm]) for name, is_warm in zip(names, is_malignant, strict=False)
    }


def iter_channel_colors() -> Iterator[str]:
    return itertools.cycle(["FF0000", "FFC800", "00C8FF", "FFFFFF", "C800FF"])
