import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.bundle.pooling import compute_window_side, find_top_window
from models.bundle.probabilities import to_p_malignant
from models.bundle.reference_embeddings import ReferenceEmbeddings
from models.training.calibration import add_confident_ranges, calibrate_card, label_tiles
from tests.support.bundles import make_card

CARD = make_card("test_resnet")


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 4), st.integers(0, 99))
def test_top_window_has_highest_mean(rows, columns, side, seed):
    p = np.random.default_rng(seed).random((rows, columns))
    squares = np.lib.stride_tricks.sliding_window_view(p, np.minimum(side, p.shape))
    window, score = find_top_window(p, np.ones_like(p), side)
    assert score == pytest.approx(squares.mean((2, 3)).max()) == pytest.approx(p[window].mean())


def test_top_window_ignores_isolated_tiles():
    p = np.zeros((300, 300))
    p[::3, ::3] = 1
    assert find_top_window(p, np.ones_like(p), 3)[1] == pytest.approx(1 / 9)
    assert find_top_window(np.where(p, p, np.nan), p, 3)[1] < 0.25


def test_top_window_fits_narrow_core():
    weights = np.zeros((9, 9))
    weights[4:6] = 1
    assert find_top_window(np.where(weights, 0.95, np.nan), weights, 3)[1] == pytest.approx(0.95)


def test_window_side_scales_with_overlap():
    assert [compute_window_side(96, overlap) for overlap in (0, 0.5, 0.75)] == [3, 5, 9]
    assert compute_window_side(512) == 2


def test_calibration_is_per_tile():
    """A tile's true log-odds are half of its logit, though an image's mean is all but certain."""
    labels = np.arange(400) % 2
    logits = np.random.default_rng(0).normal(4 * labels[:, None] - 2, 8**0.5, (400, 9))[..., None]
    calibration = calibrate_card(CARD, list(logits), labels).calibration
    assert (calibration.scale, calibration.bias) == pytest.approx((0.5, 0), abs=0.06)


def test_calibration_ignores_benign_tiles_of_malignant_images():
    labels, rng = np.arange(200) % 2, np.random.default_rng(0)
    is_tumor = (np.arange(100) < 9) & (labels[:, None] == 1)
    logits = rng.normal(np.where(is_tumor, 3, -3), 1)[..., None]
    p = to_p_malignant(calibrate_card(CARD, list(logits), labels), logits)
    assert p[is_tumor].mean() > 0.9 and p[~is_tumor].mean() < 0.05


@pytest.mark.parametrize(
    ("images", "error_rate", "has_ranges"), [(400, 0.02, True), (400, 0.15, False), (12, 0, False)]
)
def test_confident_ranges_need_accuracy_and_sample_size(images, error_rate, has_ranges):
    labels = np.arange(images) % 2
    is_wrong = np.arange(images) < error_rate * images
    logits = list(np.where(labels ^ is_wrong, 6.0, -6.0)[:, None, None])
    ranges = add_confident_ranges(CARD, label_tiles(CARD, logits, labels)).sure
    assert (ranges.benign_up_to, ranges.malignant_from) == (
        (0.2, 0.8) if has_ranges else (None, None)
    )


def test_reference_distances_are_scale_invariant():
    rng = np.random.default_rng(0)
    clusters = np.concatenate([rng.normal(center, 0.1, (200, 8)) for center in (-1, 1)])
    points = np.array([clusters[3], np.zeros(8), np.full(8, 5)])
    near, between, far = ReferenceEmbeddings(clusters).compute_distances(points)
    assert near < 0.01 and 0.5 < between < 1 < far
    assert ReferenceEmbeddings(100 * clusters).compute_distances(100 * points)[2] == pytest.approx(
        far, rel=0.01
    )
