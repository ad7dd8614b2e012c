import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tiling import artifacts
from wsi import slide

NOISE = np.random.default_rng(0).integers(60, 200, (300, 300, 3), np.uint8)
INSETS = st.just(0.0) | st.floats(0, 0.999)


@given(
    st.sampled_from(["nearest", "box", "bilinear", "bicubic"]),
    # Pillow changes the order of its passes for a taller image; tiles are square.
    st.tuples(st.integers(2, 280), st.integers(2, 280)).map(lambda size: sorted(size)[::-1]),
    st.integers(1, 260),
    st.tuples(INSETS, INSETS, INSETS, INSETS),
)
def test_resample_to_square_matches_pillow(method, size, side_px, insets):
    pixels = NOISE[7 : 7 + size[1], 5 : 5 + size[0]]
    box = (insets[0], insets[1], size[0] - insets[2], size[1] - insets[3])
    expected = Image.fromarray(pixels).resize((side_px,) * 2, Image.Resampling[method.upper()], box)
    actual = slide.resample_to_square(pixels, box, side_px, method)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("shift_px", [0.25, 0.5])
def test_same_size_box_applies_subpixel_shift(shift_px):
    ramp = np.broadcast_to(20 * np.arange(9, dtype=np.uint8)[:, None], (8, 9, 3))
    square = slide.resample_to_square(ramp, (shift_px, 0, 8 + shift_px, 8), 8, "bicubic")
    assert square[4, 4, 0] == 80 + 20 * shift_px


def test_sharpness_shortcut_preserves_result(monkeypatch):
    tiles = [
        cv2.GaussianBlur(NOISE[start : start + side, start : start + side], (0, 0), sigma_px)
        for side in (16, 32, 96, 256)
        for sigma_px in np.linspace(0.5, 5, 19)
        for start in (0, 20, 40)
    ]
    with_shortcut = [artifacts.is_blurred(tile, 1) for tile in tiles]
    monkeypatch.setattr(artifacts, "_CLEAR_SHARPNESS", np.inf)
    assert with_shortcut == [artifacts.is_blurred(tile, 1) for tile in tiles]
    assert 20 < sum(with_shortcut) < len(with_shortcut) - 20
