"""Other stains are told from H&E, and their tissue is not mistaken for ink."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from tiling.tissue import find_tissue
from wsi.geometry import SpacingUm
from wsi.slide import InMemorySlide, Slide

# Absorbance per RGB channel.
HEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.15, 0.9, 0.4])
DAB, BLUE = np.array([0.27, 0.57, 0.78]), np.array([0.83, 0.51, 0.20])
RED, BLOOD = np.array([0.10, 0.74, 0.67]), np.array([0.15, 1.3, 0.95])
BLUE_PEN = (40, 70, 180)
SECTION = np.s_[50:150, 40:200]


def draw_section(nuclear_dye, stromal_dye):
    """Return a thumbnail at 8 µm/px: textured tissue with cellular and stromal patches."""
    noise = np.random.default_rng(0).uniform(0.4, 1.2, (2, 100, 160, 1))
    cellularity = cv2.resize(np.random.default_rng(1).choice([0.1, 0.85], (10, 16)), (160, 100))
    cellularity = cellularity[..., None]
    absorbance = np.zeros((200, 240, 3))
    absorbance[SECTION] = noise[0] * cellularity * nuclear_dye
    absorbance[SECTION] += noise[1] * (1 - cellularity) * stromal_dye
    return (243 * np.exp(-absorbance)).round().astype(np.uint8)


def detect_tissue(pixels):
    slide = InMemorySlide(Path("a"), pixels)
    slide.spacing = SpacingUm(8, 8)
    return find_tissue(slide)


@pytest.mark.parametrize(
    "dyes",
    [
        (2 * BLUE, 2 * BLUE),
        (2 * BLUE, 0.6 * EOSIN + 0.3 * BLUE),
        (HEMATOXYLIN, 0.3 * HEMATOXYLIN),
        (HEMATOXYLIN, DAB),
        (DAB, 0.3 * HEMATOXYLIN),
        (RED, np.array([0.8, 0.59, 0.11])),
        (RED, np.array([0.85, 0.35, 0.4])),
        (np.array([0.1, 0.3, 0.95]), EOSIN),
    ],
    ids=[
        "dense Giemsa", "Giemsa with eosin", "negative IHC", "cytoplasmic IHC", "nuclear IHC",
        "blue trichrome", "green trichrome", "van Gieson",
    ],
)  # fmt: skip
def test_other_stain_is_detected_and_is_tissue(dyes):
    mask = detect_tissue(draw_section(*dyes))
    assert mask.has_other_stain and not mask.ink.any()
    assert mask.tissue[SECTION].mean() > 0.98 and mask.tissue.sum() < 1.05 * 100 * 160


@pytest.mark.parametrize(
    "dyes",
    [
        (HEMATOXYLIN, EOSIN),
        (0.3 * HEMATOXYLIN, 0.3 * EOSIN),
        (2 * HEMATOXYLIN, 2 * EOSIN),
        (HEMATOXYLIN, 0.25 * EOSIN),
        (0.2 * HEMATOXYLIN, EOSIN),
        (HEMATOXYLIN, BLOOD),
    ],
    ids=["normal", "faded", "dense", "weak eosin", "weak hematoxylin", "hemorrhagic"],
)
def test_he_is_not_other_stain(dyes):
    assert not detect_tissue(draw_section(*dyes)).has_other_stain


def test_streaky_pen_larger_than_he_section_is_ink():
    pixels = np.pad(draw_section(HEMATOXYLIN, EOSIN), [(60, 60), (60, 60), (0, 0)], mode="edge")
    is_pen = cv2.rectangle(np.zeros(pixels.shape[:2]), (40, 40), (320, 280), 1, 40) > 0
    pixels[is_pen] = BLUE_PEN + np.random.default_rng(0).integers(-20, 20, (is_pen.sum(), 1))
    mask = detect_tissue(pixels)
    assert not mask.has_other_stain and mask.ink[is_pen].mean() > 0.98


def test_pen_on_giemsa_slide_is_ink():
    pixels = draw_section(2 * BLUE, 2 * BLUE)
    pixels[175:195] = BLUE_PEN
    mask = detect_tissue(pixels)
    assert mask.has_other_stain and mask.ink[178:192].all() and not mask.ink[SECTION].any()


def test_real_biopsy_is_not_other_stain(real_data):
    with Slide(real_data / "biopsies" / "crohn.svs") as slide:  # the one with the least eosin
        assert not find_tissue(slide).has_other_stain
