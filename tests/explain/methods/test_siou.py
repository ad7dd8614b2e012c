import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from explain.methods.heatmaps import compute_chance_siou, compute_siou, select_class_maps

maps = (
    st.integers(1, 8)
    .flatmap(lambda side: arrays(float, (side, side), elements=st.just(0) | st.floats(1e-3, 1e3)))
    .filter(np.any)
)


@given(maps, maps)
def test_siou_is_symmetric_and_in_unit_range(a, b):
    assert 0 <= compute_siou(a, b) <= 1
    assert compute_siou(a, b) == pytest.approx(compute_siou(b, a))


@given(maps, maps, st.floats(1e-3, 1e3))
def test_siou_is_scale_invariant(a, b, factor):
    assert compute_siou(a, a * factor) == pytest.approx(1)
    assert compute_siou(a * factor, b) == pytest.approx(compute_siou(a, b))


@given(maps)
def test_siou_of_zero_map_is_nan(a):
    assert np.isnan(compute_siou(a, np.zeros((3, 3))))


def test_siou_matches_manual_value():
    a, b = np.array([[2.0, 1], [0, 0]]), np.array([[0.0, 4], [4, 0]])
    assert compute_siou(a, b) == pytest.approx(2 * 0.5 / 3.5)
    assert compute_siou(a, a[::-1]) == 0


def test_chance_siou_pairs_different_tiles():
    spots = np.eye(16).reshape(16, 4, 4)
    assert (compute_siou(spots, spots) == 1).all() and compute_chance_siou(spots, spots) == 0


def test_signed_gradcam_gives_map_of_either_class():
    signed = np.array([[[3.0, -2.0]]] * 2)
    assert select_class_maps("gradcam", signed, [True, False]).tolist() == [[[3, 0]], [[0, 2]]]
