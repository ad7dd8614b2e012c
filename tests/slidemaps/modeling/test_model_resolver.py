"""`--model` with a Hugging Face ID. A local directory replaces the hub."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import timm

import slidemaps
from models.bundle.registry import PUBLISHED_MODELS
from tests.support.corruption import write_zeros

LUNG_MODEL_ID = "kaczmarj/lung-tumor-resnet34.tcga-luad"
LUNG_CLASSES = ["Lepidic", "Benign", "Acinar", "Micropapillary", "Mucinous", "Solid"]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    (directory := tmp_path / "commit").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(directory))
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path / "cache"))
    config = {
        "spec_version": "1.0", "architecture": "test_resnet", "num_classes": 6,
        "class_names": LUNG_CLASSES, "patch_size_pixels": 96, "spacing_um_px": 0.5,
        "transform": [{"name": "ToTensor"}],
    }  # fmt: skip
    (directory / "config.json").write_text(json.dumps(config))
    weights = timm.create_model("test_resnet", num_classes=6).state_dict()
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    return directory


def test_published_model_is_imported_once_with_classes(snapshot):
    [bundle] = slidemaps.list_models(LUNG_MODEL_ID)
    assert bundle.card.malignant_classes == [name for name in LUNG_CLASSES if name != "Benign"]
    assert (bundle.card.name, bundle.card.field_um) == (LUNG_MODEL_ID.partition("/")[2], 48)
    (snapshot / "model.safetensors").unlink()
    assert slidemaps.list_models(LUNG_MODEL_ID) == [bundle]


@pytest.mark.parametrize("name", ["card.json", "weights.safetensors"])
def test_corrupt_imported_model_is_imported_again(snapshot, name):
    [bundle] = slidemaps.list_models(LUNG_MODEL_ID)
    write_zeros(bundle.directory / name)
    assert slidemaps.list_models(LUNG_MODEL_ID) == [bundle]


def test_unknown_hub_model_is_rejected(snapshot):
    with pytest.raises(slidemaps.ModelError, match="models import"):
        (snapshot / "config.json").write_text('{"architecture": "resnet18"}')
        slidemaps.list_models("someone/else")


@pytest.mark.parametrize(
    ("organ", "classes", "malignant"),
    [("breast", ["Other", "Tumor"], ["Tumor"]),
     ("lymphnodes", ["Other", "Metastasis"], ["Metastasis"]),
     ("pancreas", ["not tumor-positive", "tumor-positive"], ["tumor-positive"]),
     ("prostate", ["grade3", "grade4or5", "benign"], ["grade3", "grade4or5"]),
     ("colorectal", ["NORM", "TUM", "cancer-associated stroma"], ["TUM"])],
)  # fmt: skip
def test_published_models_declare_malignant_classes(organ, classes, malignant):
    [model] = [model for hub_id, model in PUBLISHED_MODELS.items() if f"/{organ}-" in hub_id]
    assert model.get_label_mapping(classes).select_malignant(classes) == malignant


def test_models_list_prints_published_models(capsys):
    slidemaps.list_models.print_result([], {})
    assert set(PUBLISHED_MODELS) <= set(capsys.readouterr().out.splitlines())
