import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explain.gpu.protocol import ResampleRequest
from explain.gpu.resampling import resample_crops
from wsi import slide

# Black and white noise makes the filters overshoot, which tests the clipping too.
NOISE = np.random.default_rng(0).choice(
    np.array([0, 1, 77, 128, 254, 255], np.uint8), (600, 600, 3)
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@settings(max_examples=60)
@given(
    method=st.sampled_from(["nearest", "box", "bilinear", "bicubic"]),
    size=st.tuples(st.floats(8, 530), st.floats(8, 530)),
    side_px=st.sampled_from([16, 96, 224, 256]),
    seed=st.integers(0, 99),
    is_aligned=st.booleans(),
)
def test_resample_crops_equals_pillow(device, method, size, side_px, seed, is_aligned):
    starts = np.random.default_rng(seed).uniform(0, 60, (3, 2))
    if is_aligned:
        starts, size = np.floor(starts), np.floor(size)
    lows, highs = np.floor(starts).astype(int), np.ceil(starts + size).astype(int)
    crops, boxes = np.hstack([lows, highs]), np.hstack([starts - lows, starts + size - lows])
    region = NOISE[: highs[:, 1].max(), : highs[:, 0].max()]
    expected = np.empty((len(crops), side_px, side_px, 3), np.uint8)
    slide.resample_crops(region, crops, boxes, method, list(expected))

    request = ResampleRequest(crops, boxes, side_px, method)
    actual = resample_crops(torch.from_numpy(region).to(device), request)
    assert np.array_equal(actual.cpu().numpy(), expected)
