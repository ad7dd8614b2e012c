import json
import shutil
from types import SimpleNamespace

import pytest

from models.bundle.loader import (
    BUNDLED_DIRECTORY,
    find_bundles,
    make_unique_names,
    require_same_field_of_view,
)
from models.errors import ModelError
from slidemaps.pipeline.survey import require_slide_models


def edit_card(directory, **changes):
    card = json.loads((directory / "card.json").read_text())
    (directory / "card.json").write_text(json.dumps(card | changes))


@pytest.fixture
def bundle_copy(model_pair, tmp_path):
    return shutil.copytree(model_pair[0], tmp_path / "copy")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "weights.safetensors").write_bytes(b"cut"), "checksum"),
        (lambda f: (f / "weights.safetensors").unlink(), "is missing"),
        (lambda f: (f / "card.json").write_text("{"), "not valid"),
        (lambda f: (f / "card.json").unlink(), "not a model bundle"),
        (lambda f: edit_card(f, tile_px=-1), "tile_px"),
        (lambda f: edit_card(f, architecture="hf-hub:some/one"), "architecture"),
        (lambda f: edit_card(f, format_version=4), "upgrade slidemaps"),
    ],
)
def test_corrupt_bundle_error_names_cause(bundle_copy, damage, cause):
    damage(bundle_copy)
    with pytest.raises(ModelError, match=rf"copy.*{cause}"):
        find_bundles(bundle_copy)


def test_identity_ignores_descriptive_fields(model_pair, bundle_copy):
    original = find_bundles(model_pair[0])[0].identity
    edit_card(bundle_copy, tissue="another description")
    assert find_bundles(bundle_copy)[0].identity == original
    edit_card(bundle_copy, calibration={"scale": 2})
    assert find_bundles(bundle_copy)[0].identity != original


def test_models_require_same_field_of_view_and_mpp(model_pair, bundle_copy):
    edit_card(bundle_copy, spacing_um_px=0.5)
    with pytest.raises(ModelError, match=r"different fields of view.*96 µm.*48 µm"):
        require_same_field_of_view(find_bundles([model_pair[1], bundle_copy]))
    edit_card(bundle_copy, spacing_um_px=None)
    with pytest.raises(ModelError, match="no pixel size"):
        require_slide_models(find_bundles(bundle_copy))


def test_bundled_models_size_and_cards():
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.rglob("*")) < 35e6
    cards = [bundle.card for bundle in find_bundles(None)]
    assert [card.heatmap.method for card in cards] == ["gradcam", "rollout"]
    for card in cards:
        assert card.heatmap.cells >= 6 and card.training_data and card.limits and card.metrics


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "b", "a"], ["a-1", "b", "a-3"]),
        (["a", "a", "a-1"], ["a-2", "a-3", "a-1"]),
        (["A-2", "a", "A"], ["A-2", "a-3", "A-4"]),
        (["malignant", "malignant-1"], ["malignant-2", "malignant-1"]),
        (["class_tumor"], ["class_tumor-1"]),
    ],
)
def test_make_unique_names(names, expected):
    cards = [SimpleNamespace(name=name, class_names=["normal", "tumor"]) for name in names]
    assert make_unique_names([SimpleNamespace(card=card) for card in cards]) == expected
