import cv2
import numpy as np
import pytest
import shapely

from slidemaps.synthetic_slide import draw_slide
from tests.support import slides
from tests.support.slides import make_background, paint_box
from tiling.grid import TileGrid, TileStatus
from tiling.selection import select_tiles
from tiling.tile_reader import TileSource
from tiling.tissue import find_tissue
from wsi.errors import SlideError
from wsi.slide import Slide

PALE = (238, 228, 235)
PENS = {"blue": (40, 70, 180), "green": (40, 140, 90), "black": (30, 30, 35), "red": (200, 35, 45)}


@pytest.fixture
def plan_tiles(tmp_path):
    """Return a function that gives the status of each 96 µm tile (48 px at 2 µm/px)."""

    def plan_slide(pixels, mpp=2.0, roi=None):
        with Slide(slides.write_svs_slide(tmp_path / "a.svs", pixels, mpp)) as slide:
            return select_tiles(
                TileGrid.create(slide.size, slide.spacing, 96), find_tissue(slide), roi
            )

    return plan_slide


def make_status_grid(shape, *windows):
    expected = np.zeros(shape, np.uint8)
    for window in windows:
        expected[window] = TileStatus.OK
    return expected


def assert_tiled(status, *windows):
    """Assert that the windows are selected, with at most one extra tile around them."""
    expected = make_status_grid(status.shape, *windows)
    assert (status[expected > 0] == TileStatus.OK).all()
    assert not status[cv2.dilate(expected, np.ones((3, 3))) == 0].any()


def test_black_and_white_backgrounds_are_not_tissue(plan_tiles):
    pixels = make_background(1440, 960, (255, 255, 255))
    pixels[:, :720] = 0
    assert_tiled(plan_tiles(paint_box(pixels, (480, 240, 960, 720))), np.s_[5:15, 10:20])


def test_dust_and_scratches_are_not_tissue(plan_tiles):
    pixels = paint_box(
        make_background(1440, 960), (0, 0, 1440, 960), slides.BACKGROUND, noise_amplitude=2
    )
    cv2.line(pixels, (50, 100), (1300, 700), (120, 120, 120), 3)
    cv2.circle(pixels, (400, 700), 9, (70, 70, 70), -1)
    assert not plan_tiles(paint_box(pixels, (900, 200, 906, 206))).any()


def test_pale_tissue_is_detected_next_to_dark_tissue(plan_tiles):
    pixels = paint_box(make_background(1440, 960), (96, 96, 576, 816), PALE, noise_amplitude=2)
    paint_box(pixels, (816, 96, 1296, 816), slides.PURPLE)
    assert_tiled(plan_tiles(pixels), np.s_[2:17, 2:12], np.s_[2:17, 17:27])


@pytest.mark.parametrize("color", [PALE, slides.PINK, slides.PURPLE])
def test_slide_without_background_is_all_tissue(plan_tiles, color):
    assert (
        plan_tiles(paint_box(make_background(960, 960), (0, 0, 960, 960), color, 2))
        == TileStatus.OK
    ).all()


def test_fat_is_tissue(plan_tiles):
    synthetic = draw_slide(1920, 1344)
    status = plan_tiles(synthetic.pixels, mpp=1.0)
    y, x = np.indices(status.shape) * 96 + 48
    assert (
        status[shapely.contains_xy(synthetic.fat & synthetic.tissue, x, y)] == TileStatus.OK
    ).all()
    assert not status[~shapely.contains_xy(synthetic.tissue.buffer(100), x, y)].any()


def test_ring_and_island_exclude_hole(plan_tiles):
    pixels = paint_box(make_background(1440, 1440), (96, 96, 1344, 1344))
    pixels[288:1152, 288:1152] = slides.BACKGROUND
    status = plan_tiles(paint_box(pixels, (624, 624, 816, 816)))
    assert status[2:6, 2:28].all() and status[13:17, 13:17].all()
    assert not status[7:12, 7:23].any()


@pytest.mark.parametrize("pen", PENS)
def test_pen_is_flagged_only_over_tissue(plan_tiles, pen):
    pixels = paint_box(make_background(1920, 1440), (480, 384, 1440, 1056), PALE, noise_amplitude=2)
    cv2.rectangle(pixels, (200, 150), (1700, 1290), PENS[pen], 80)
    pixels[150:1290, 912:1008] = PENS[pen]
    status = plan_tiles(pixels)
    assert (status[9:21, 19:21] == TileStatus.INK).all()
    assert (status[8:22, 10:17] == TileStatus.OK).all()
    assert (status[8:22, 23:30] == TileStatus.OK).all()
    assert not status[:6].any() and not status[24:].any() and not status[:, :8].any()


def test_blood_is_not_ink(plan_tiles):
    pixels = paint_box(make_background(1440, 960), (96, 96, 1344, 864))
    rng = np.random.default_rng(0)
    for x, y in rng.integers((500, 300), (900, 650), (9000, 2)).tolist():
        cv2.circle(pixels, (x, y), 2, (200 + int(rng.integers(-25, 25)), 40, 60), -1)
    assert (plan_tiles(pixels)[2:18, 2:28] == TileStatus.OK).all()


def test_fluorescence_and_grayscale_are_rejected(plan_tiles):
    with pytest.raises(SlideError, match="fluorescence"):
        plan_tiles(
            paint_box(make_background(960, 960, (3, 3, 3)), (200, 200, 700, 700), (10, 170, 60))
        )
    with pytest.raises(SlideError, match="greyscale"):
        plan_tiles(paint_box(make_background(960, 960), (200, 200, 700, 700), (140, 140, 140)))


def test_roi_selects_by_center_and_tiny_roi_gets_tile(plan_tiles):
    roi = [shapely.box(100, 100, 300, 200), shapely.box(580, 580, 590, 590)]
    status = plan_tiles(slides.make_section(), mpp=1.0, roi=roi)
    assert (status == make_status_grid(status.shape, np.s_[1:2, 1:3], np.s_[6, 6])).all()


def test_blur_status_and_dask_array_row_order(tmp_path):
    pixels = draw_slide(1440, 1152).pixels
    pixels[384:576, 384:576] = cv2.GaussianBlur(pixels, (0, 0), 4)[384:576, 384:576]
    with Slide(slides.write_tiff(tmp_path / "a.tiff", pixels)) as slide:
        source = TileSource(slide.path, None, TileGrid.create(slide.size, slide.spacing, 96), 96)
        selected = make_status_grid(source.grid.shape, np.s_[3:9, 3:12]) > 0
        tiles, status = source.read(slide, *np.nonzero(selected))
    is_blurred = status.reshape(6, 9) == TileStatus.BLURRED
    assert is_blurred[1:3, 1:3].all() and is_blurred.sum() == 4
    assert (source.to_dask_array(selected).compute() == tiles).all()
    assert (tiles[1] == pixels[288:384, 384:480]).all()


def test_real_slide_mask_includes_fat_and_excludes_background(real_data):
    with Slide(real_data / "slides" / "breast-10x.svs") as slide:
        mask = find_tissue(slide)
    step = mask.thumbnail.step.width
    assert not mask.ink.any() and 0.08 < mask.tissue.mean() < 0.16
    assert not mask.tissue[: 2000 // step].any() and not mask.has_other_stain


@pytest.mark.parametrize(
    ("name", "estimated_fraction"),
    {
        "faint-1": 0.4,
        "faint-2": 0.1,
        "plain-1": 0.6,
        "pen-1": 0.45,
        "pen-2": 1,
        "pen-3": 0.65,
    }.items(),
)
def test_real_thumbnails_match_expected_tissue_and_ink(real_data, name, estimated_fraction):
    mask = find_tissue(Slide(real_data / "thumbnails" / f"{name}.jpg", 10))
    assert mask.tissue.mean() == pytest.approx(estimated_fraction, rel=0.15)
    assert (mask.ink.mean() > 0.003) == name.startswith("pen")
    assert not mask.has_other_stain
