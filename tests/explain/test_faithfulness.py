import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from explain import faithfulness
from explain.ensemble import Ensemble
from explain.faithfulness import MapKey
from explain.runtime_factory import open_runtime
from models.bundle.loader import find_bundles
from tests.support.slides import PURPLE, make_background, paint_box


def test_erasure_curves_separate_true_and_false_heatmaps(model_pair, monkeypatch):
    runtime = open_runtime(find_bundles(model_pair[0])[0], "cpu", threads=1)
    tiles = np.stack([make_background(96, 96, (255, 255, 255))] * 6)
    for index, tile in enumerate(tiles):
        for y in range(0, 96, 8):  # stripes, which a blur takes away
            paint_box(tile, (8 * index, y, 8 * index + 48, y + 4), (PURPLE[0], 8, PURPLE[2]))

    def compute_areas(key):
        by_tile = [
            faithfulness.compute_erasure_curves(Ensemble([runtime.card]), [runtime], t, None, seed)
            for seed, t in enumerate(tiles)
        ]
        curves = faithfulness.average_curves([by_key[key] for by_key in by_tile])
        return {kind: faithfulness.compute_curve_area(curve) for kind, curve in curves.items()}

    keys, compute_maps = (
        (MapKey("gradcam", 0), MapKey("attribution", None)),
        faithfulness.compute_target_maps,
    )
    true, attribution = map(compute_areas, keys)
    monkeypatch.setattr(faithfulness, "compute_target_maps", lambda *a: -compute_maps(*a))
    false, negated = map(compute_areas, keys)
    assert true["deletion"] < true["deletion_random"] < false["deletion"]
    assert true["insertion"] > true["insertion_random"] > false["insertion"]
    assert attribution["deletion"] < attribution["deletion_random"] < negated["deletion"]


def test_localization_matches_manual_value():
    regions = np.zeros((2, 4, 4))
    regions[:, :2, :3] = 1
    result = faithfulness.measure_localization(
        np.array([[[2.0, 1], [0, 1]], [[0, 0], [0, 0]]]), faithfulness.resample_regions(regions, 2)
    )
    expected = {"heat_inside": 2.5 / 4, "chance": 6 / 16, "tiles": 1, "undefined_tiles": 1}
    assert result.items() >= (expected | {"mixed_tiles": 2}).items()
    assert result["pixel_auc"] == pytest.approx((54 / 60 + 0.5) / 2)


def test_pixel_auc_matches_scikit_learn():
    rng = np.random.default_rng(0)
    maps, regions = rng.integers(-2, 3, (5, 4, 4)).astype(float), rng.random((5, 12, 12)) < 0.4
    covered = faithfulness.resample_regions(regions, 4)
    pixels = maps.repeat(3, axis=1).repeat(3, axis=2).reshape(5, -1)
    expected = list(map(roc_auc_score, regions.reshape(5, -1), pixels))
    assert faithfulness.compute_pixel_aucs(maps, covered, 1 - covered) == pytest.approx(expected)


def test_seam_ratio_matches_manual_value():
    ramp = np.cumsum([0, 1, 1, 4, 1, 1.0])
    stitched = np.add.outer(ramp, ramp)
    stitched[0, 0] = np.nan
    assert faithfulness.compute_seam_ratio(stitched, 3) == pytest.approx(4)
