"""Tissue detection relative to the slide's background."""

import cv2
import numpy as np
import pytest

from slidemaps.synthetic_slide import draw_slide
from tests.support import slides
from tests.support.slides import PINK, PURPLE, make_background, paint_box
from tiling.tissue import find_tissue
from wsi.slide import Slide

PALE, WHITE = (238, 228, 235), (255, 255, 255)
TINTS = {
    "blue": (230, 236, 246),
    "pink": (244, 234, 242),
    "green": (228, 242, 230),
    "yellow": (246, 240, 212),
}
CASTS = TINTS | {"dim lilac": (188, 180, 194)}
SECTION = (320, 240, 1120, 720)


@pytest.fixture
def detect(tmp_path):
    def detect_tissue(pixels, mpp=2.0):
        with Slide(slides.write_svs_slide(tmp_path / "a.svs", pixels, mpp)) as slide:
            return find_tissue(slide)

    return detect_tissue


def draw_section(color, tissue=PINK, grain=8):
    return paint_box(make_background(1440, 960, color), SECTION, tissue, grain)


def apply_illumination(pixels, illumination):
    """Simulate a scan in which white background has the color `illumination`."""
    return (pixels * (np.float32(illumination) / 245)).round().clip(0, 255).astype(np.uint8)


def assert_same_tissue(actual, clean):
    assert clean.tissue.any() and not actual.ink.any()
    assert actual.tissue.sum() == pytest.approx(clean.tissue.sum(), rel=0.05)
    assert actual.tissue[clean.tissue].mean() > 0.95


@pytest.mark.parametrize("tint", CASTS)
def test_color_cast_preserves_section_with_fat(detect, tint):
    pixels = draw_slide(1920, 1344).pixels
    assert_same_tissue(detect(apply_illumination(pixels, CASTS[tint]), 1.0), detect(pixels, 1.0))


@pytest.mark.parametrize("tint", TINTS)
@pytest.mark.parametrize("tissue", [PINK, PALE])
def test_tinted_background_or_light_preserves_section(detect, tint, tissue):
    clean = draw_section(slides.BACKGROUND, tissue, 2)
    assert_same_tissue(detect(draw_section(TINTS[tint], tissue, 2)), detect(clean))
    assert_same_tissue(detect(apply_illumination(clean, TINTS[tint])), detect(clean))


def test_noisy_pink_background_is_not_tissue(detect):
    noisy = paint_box(
        make_background(1440, 960), (0, 0, 1440, 960), TINTS["pink"], noise_amplitude=3
    )
    assert_same_tissue(detect(paint_box(noisy, SECTION)), detect(draw_section(slides.BACKGROUND)))


@pytest.mark.parametrize("tint", TINTS)
def test_blank_tinted_slide_has_no_tissue_or_ink(detect, tint):
    blank = detect(make_background(960, 960, TINTS[tint]))
    assert not blank.tissue.any() and not blank.ink.any()


def test_uneven_illumination_preserves_section(detect):
    clean = draw_section(slides.BACKGROUND, PALE, 2)
    x, y = np.meshgrid(np.linspace(-1, 1, 1440), np.linspace(-1, 1, 960))
    ramp = 232 + x[..., None] * (10, 0, -10)
    vignette = 245 - (x * x + y * y)[..., None] * (14, 20, 12)
    for illumination in (ramp, vignette):
        assert_same_tissue(detect(apply_illumination(clean, illumination)), detect(clean))


@pytest.mark.parametrize("tint", ["blue", "pink", "green"])
@pytest.mark.parametrize("padding", [WHITE, slides.BACKGROUND])
def test_padding_next_to_tinted_background_is_not_tissue(detect, tint, padding):
    def draw_padded(color):
        return np.hstack([draw_section(color), make_background(1440, 960, padding)])

    assert_same_tissue(detect(draw_padded(TINTS[tint])), detect(draw_padded(slides.BACKGROUND)))


@pytest.mark.parametrize("background", [WHITE, slides.BACKGROUND, PALE])
def test_pale_tissue_around_tumor_is_not_background(detect, background):
    pixels = paint_box(
        make_background(1440, 960), (0, 0, 1440, 960), background, 2 * (background == PALE)
    )
    paint_box(
        paint_box(pixels, (96, 96, 1344, 864), PALE, noise_amplitude=2),
        (600, 400, 800, 600),
        PURPLE,
    )
    assert detect(pixels).tissue[24:216, 24:336].all()


def test_faint_section_is_detected(detect):
    assert detect(draw_section(slides.BACKGROUND, (240, 233, 240), 2)).tissue[62:178, 82:278].all()


@pytest.mark.parametrize(
    ("color", "width_px", "rise_px"),
    [((170, 160, 185), 40, 0), ((200, 192, 210), 200, 0), ((130, 115, 145), 12, 60)],
)
def test_coverslip_edge_is_not_tissue(detect, color, width_px, rise_px):
    pixels = draw_section(slides.BACKGROUND)
    corners = np.array([(0, 930), (1400, 930 - rise_px), (1400, 0)])
    cv2.polylines(pixels, [corners], False, color, width_px, cv2.LINE_AA)
    assert_same_tissue(detect(pixels), detect(draw_section(slides.BACKGROUND)))


def test_tissue_under_coverslip_edge_is_retained(detect):
    pixels = draw_section(slides.BACKGROUND)
    pixels[:, 700:760] = (170, 160, 185)
    assert detect(pixels).tissue[70:170, 80:280].all()


def test_grayish_core_is_not_coverslip_edge(detect):
    pixels = paint_box(make_background(1440, 960), (96, 400, 1344, 560), (185, 172, 195))
    for x, y in np.random.default_rng(0).integers((96, 400), (1344, 560), (2000, 2)).tolist():
        cv2.circle(pixels, (x, y), 2, (130, 115, 150), -1)
    assert detect(pixels).tissue[100:140, 24:336].all()


@pytest.mark.parametrize("tissue", [PALE, PINK, PURPLE])
def test_straight_tissue_border_is_not_coverslip_edge(detect, tissue):
    assert detect(draw_section(slides.BACKGROUND, tissue)).tissue[60:180, 80:280].mean() > 0.99


def test_section_brighter_than_background_is_detected(detect):
    assert detect(draw_section((185, 185, 185), (235, 205, 225))).tissue[60:180, 80:280].all()


def test_glare_is_not_tissue(detect):
    is_section = paint_box(make_background(1440, 960, 0), SECTION, (1, 1, 1), 0).astype(np.float32)
    glare = cv2.blur(is_section, (401, 401)) * (14, 28, 14)
    pixels = paint_box((slides.BACKGROUND - glare).round().astype(np.uint8), SECTION, PURPLE)
    tissue = detect(pixels).tissue
    assert tissue[60:180, 80:280].all()
    tissue[50:190, 70:290] = False  # the section, and 80 µm around it
    assert not tissue.any()


@pytest.fixture(scope="module")
def real_core(real_data):
    with Slide(real_data / "slides" / "breast-10x.svs") as slide:
        return slide.read_boxes(np.array([[1000, 6000, 3072, 3072]]), 1536, "box")[0][0]


@pytest.mark.parametrize("tint", TINTS)
def test_tint_preserves_real_core_with_fat(detect, real_core, tint):
    is_background = (real_core.min(axis=2) > 232) & (np.ptp(real_core, axis=2) < 8)
    cast, clean = apply_illumination(real_core, TINTS[tint]), detect(real_core)
    assert_same_tissue(detect(cast), clean)
    if tint != "yellow":  # untinted dust on yellow glass is as blue as haematoxylin
        assert_same_tissue(detect(np.where(is_background[..., None], cast, real_core)), clean)
