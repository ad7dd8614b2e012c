from types import SimpleNamespace

import numpy as np
import pytest

from models.bundle.stain_colors import compute_hue_range, is_he_model

PINK, PURPLE, BROWN, BLUE = (230, 150, 200), (110, 70, 160), (165, 115, 70), (70, 130, 200)


@pytest.mark.parametrize(
    ("colors", "expected"),
    [([PINK, PURPLE], True), ([PURPLE, BROWN], False), ([PINK, BLUE], False), ([(9, 9, 9)], True)],
    ids=["H&E", "IHC", "trichrome", "no hue range"],
)
def test_he_model_is_identified_by_training_hues(colors, expected):
    tiles = np.stack([np.full((16, 16, 3), color, np.uint8) for color in colors])
    assert is_he_model(SimpleNamespace(colours=compute_hue_range(tiles))) == expected
