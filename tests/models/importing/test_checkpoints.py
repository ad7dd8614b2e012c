"""A checkpoint in any training framework's layout gives the logits of its network, or an error."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import pathlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

from explain.methods.explainers import build_explainer, get_method
from models.bundle.class_labels import ClassLabelMapping
from models.errors import ModelError
from models.importing.conversion import convert_model
from models.networks.checkpoint import load_checkpoint
from models.networks.weights import load_classifier, save_bundle
from tests.support.encoders import randomize_weights

FIELDS = {"class_names": ["normal", "tumor"], "tile_px": 32, "mean": (0, 0, 0), "std": (1, 1, 1)}
TILES = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0))
PIXELS = TILES.permute(0, 3, 1, 2) / 255


class AttributeDict(dict):
    """Like Lightning's hyperparameters and MMEngine's ConfigDict."""


class Split(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass(slots=True)
class Config:
    output_directory: pathlib.Path
    split: Split

    @staticmethod
    def compute_mean():
        """MMEngine's HistoryBuffer pickles its methods."""


class Call:
    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


def create_marker(path):
    path.touch()


@pytest.fixture(scope="module")
def networks():
    """Two networks with different weights."""
    torch.manual_seed(0)
    return [randomize_weights(timm.create_model("test_resnet", num_classes=2)) for _ in range(2)]


def add_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def replace_keys(weights, old, new):
    return {key.replace(old, new): tensor for key, tensor in weights.items()}


def split_head(weights, backbone_prefix, head_prefix):
    return {
        head_prefix + key[3:] if key.startswith("fc.") else backbone_prefix + key: tensor
        for key, tensor in weights.items()
    }


def import_checkpoint(path, content, weights_key=None, architecture="test_resnet"):
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    fields = FIELDS | {"name": "model"}
    return convert_model(path, architecture, ClassLabelMapping(), fields, weights_key)


def assert_same_logits(classifier, expected):
    with torch.no_grad():
        assert torch.allclose(classifier(TILES), expected, rtol=1e-4, atol=1e-5)


def test_metadata_objects_are_skipped(tmp_path, networks):
    weights = networks[0].state_dict()
    metadata = {
        "args": argparse.Namespace(lr=0.1, device=torch.device("cpu")),
        "metrics": {np.int64(1): np.float64(0.9), Split.TRAIN: np.eye(2)},
        "hyper_parameters": AttributeDict(config=Config(tmp_path, Split.TRAIN), loss=nn.L1Loss()),
        "history": collections.defaultdict(list, loss=collections.deque([1.0, 0.5])),
        "callbacks": [Config.compute_mean, functools.partial(torch.optim.SGD, lr=1)],
        "saved_at": datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC),
        "hook": Call(create_marker, tmp_path / "marker"),
    }
    classifier, _ = import_checkpoint(tmp_path / "w.ckpt", {"state_dict": weights} | metadata)
    assert_same_logits(classifier, networks[0](PIXELS))
    assert not (tmp_path / "marker").exists()


def test_state_dict_in_dict_subclass_is_read(tmp_path):
    torch.save(AttributeDict(weight=torch.ones(1)), tmp_path / "w.pt")
    assert load_checkpoint(tmp_path / "w.pt") == {"weight": torch.ones(1)}


def test_standard_library_call_is_rejected_by_name(tmp_path, networks):
    content = {"model": networks[0].state_dict(), "log": Call(open, str(tmp_path / "marker"), "w")}
    with pytest.raises(ModelError, match=r"would run _?io\.open"):
        import_checkpoint(tmp_path / "w.pt", content)
    assert not (tmp_path / "marker").exists()


def test_truncated_checkpoint_raises(tmp_path, networks):
    torch.save(networks[0].state_dict(), path := tmp_path / "w.pt")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ModelError, match="is damaged"):
        load_checkpoint(path)


LAYOUTS = {
    "lightning": lambda w: {
        "state_dict": add_prefix("net.", w) | {"criterion.weight": torch.ones(2)},
        "optimizer_states": [{"state": {0: {"exp_avg": w["conv1.0.weight"]}}}],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.9)}},
    },
    "mmpretrain": lambda w: {"meta": {}, "state_dict": split_head(w, "backbone.", "head.fc.")},
    "ignite": lambda w: {"trainer": {"epoch_length": 9}, "my_network": w},
    "compiled-ddp": lambda w: add_prefix("_orig_mod.module.", w),
    "compiled-block": lambda w: replace_keys(w, "layer2.", "layer2._orig_mod."),
    "averaged-model": lambda w: add_prefix("module.", w) | {"n_averaged": torch.tensor(3)},
    "dropout-head": lambda w: replace_keys(w, "fc.", "fc.1."),
    "sequential": lambda w: split_head(w, "0.", "2."),
    "unused-imagenet-head": lambda w: (
        split_head(w, "encoder.", "classifier.")
        | {"encoder.fc.weight": torch.ones(1000, 96), "encoder.fc.bias": torch.ones(1000)}
    ),
    "aliased-modules": lambda w: add_prefix("a.", w) | add_prefix("b.", w),
    "tuple": lambda w: (7, w),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_matched_by_structure(tmp_path, networks, layout):
    classifier, _ = import_checkpoint(tmp_path / "w.pt", LAYOUTS[layout](networks[0].state_dict()))
    assert_same_logits(classifier, networks[0](PIXELS))


def test_sequential_backbone_in_sorted_safetensors(tmp_path, networks):
    *layers, head = networks[0].children()
    model = nn.ModuleDict({"features": nn.Sequential(*layers), "classifier": head})
    classifier, card = import_checkpoint(tmp_path / "model.safetensors", model.state_dict())
    assert_same_logits(classifier, networks[0](PIXELS))
    assert "separate backbone and head" in card.limits[-1]


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"neck.weight": torch.ones(96, 96)}, r"neck\.weight.*not supported"),
        ({"pool.p": torch.ones(1)}, r"pool\.p.*not supported"),
        ({"second_head.weight": torch.ones(2, 96)}, "second_head"),
        ({"backbone.fc.weight": torch.ones(96, 96)}, "fit no known architecture"),
        ({"backbone.layer1.0.se.weight": torch.ones(4)}, "should be absent"),
        ({"head.bias": torch.full((2,), torch.nan)}, "NaN"),
    ],
)
def test_added_layers_are_rejected(tmp_path, networks, added, message):
    weights = split_head(networks[0].state_dict(), "backbone.", "head.") | added
    with pytest.raises(ModelError, match=message):
        import_checkpoint(tmp_path / "w.pt", weights)


def test_wrapper_tensors_require_weights_key(tmp_path, networks):
    content = {"state_dict": add_prefix("net.", networks[0].state_dict()) | {"std": torch.ones(3)}}
    with pytest.raises(ModelError, match=r"state_dict\.std.*--weights-key state_dict\.net"):
        import_checkpoint(tmp_path / "w.pt", content)
    classifier, _ = import_checkpoint(tmp_path / "w.pt", content, "state_dict.net")
    assert_same_logits(classifier, networks[0](PIXELS))


@pytest.mark.parametrize(
    ("raw_key", "averaged_key", "extra"),
    [
        ("state_dict", "state_dict_ema", {}),  # timm
        ("model", "model_ema.module", {}),  # torchvision's references
        ("state_dict.net", "state_dict.ema.module", {}),
        ("ema_state_dict.module", "state_dict", {"ema_state_dict.steps": torch.tensor(9)}),  # MM
        ("current_model_state", "state_dict", {}),  # Lightning's WeightAveraging
    ],
)
def test_averaged_weights_are_default(tmp_path, networks, caplog, raw_key, averaged_key, extra):
    raw, averaged = networks
    content = {raw_key: raw.state_dict(), averaged_key: averaged.state_dict()} | extra
    classifier, card = import_checkpoint(tmp_path / "w.pt", content)
    assert_same_logits(classifier, averaged(PIXELS))
    assert f"`{averaged_key}` was imported" in card.limits[-1] and card.limits[-1] in caplog.text
    classifier, card = import_checkpoint(tmp_path / "w.pt", content, raw_key)
    assert_same_logits(classifier, raw(PIXELS))
    assert raw_key in card.limits[-1]


def test_ambiguous_weights_require_weights_key(tmp_path, networks):
    content = {"student": networks[0].state_dict(), "teacher": networks[1].state_dict()}
    with pytest.raises(ModelError, match="--weights-key: student, teacher"):
        import_checkpoint(tmp_path / "w.pt", content)
    with pytest.raises(ModelError, match=r"ema is not in.*student, teacher"):
        import_checkpoint(tmp_path / "w.pt", content, "ema")


def test_partial_ema_weights_warn(tmp_path, networks, caplog):
    shadow = {"shadow_params": [parameter.data for parameter in networks[1].parameters()]}
    import_checkpoint(tmp_path / "w.pt", {"model": networks[0].state_dict(), "ema": shadow})
    assert "ema.shadow_params.0" in caplog.text


def test_fastai_head(tmp_path):
    body = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
    head = nn.Sequential(
        nn.Identity(), nn.Flatten(), nn.BatchNorm1d(1024), nn.Dropout(),
        nn.Linear(1024, 512, bias=False), nn.ReLU(), nn.BatchNorm1d(512), nn.Dropout(),
        nn.Linear(512, 2, bias=False),
    )  # fmt: skip
    content = {"model": nn.Sequential(body, head).eval().state_dict(), "opt": {}}
    classifier, card = import_checkpoint(tmp_path / "w.pth", content, architecture="resnet18")
    tiles = torch.randint(256, (2, 64, 64, 3))
    features = body(tiles.permute(0, 3, 1, 2) / 255)
    expected = head(torch.cat([features.amax((2, 3)), features.mean((2, 3))], dim=1))
    classifier = load_classifier(save_bundle(tmp_path / "bundle", classifier, card))
    assert torch.allclose(classifier(tiles), expected, atol=1e-4)
    assert get_method(build_explainer(classifier, card)) == "gradcam"


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("vit", {"image_size": 32, "hidden_size": 48, "num_hidden_layers": 2,
                 "num_attention_heads": 3, "intermediate_size": 100}),
        ("resnet", {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}),
    ],
)  # fmt: skip
def test_transformers_classifier(tmp_path, model_type, settings):
    import transformers

    labels = {"id2label": {1: "normal", 0: "tumor"}}
    config = transformers.AutoConfig.for_model(model_type, **settings | labels)
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.2, 0.2, 0.2], "size": {"height": 32}}'
    )
    classifier, card = convert_model(tmp_path, None, ClassLabelMapping(), {"name": "model"})
    assert (card.class_names, card.tile_px) == (["tumor", "normal"], 32)
    classifier = load_classifier(save_bundle(tmp_path / "bundle", classifier, card))
    assert_same_logits(classifier, model((PIXELS - 0.5) / 0.2).logits)
