"""An imported model matches the output of its source tool, or the import raises."""

import json

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from timm.layers import ConvNormAct
from torch import nn
from torchvision.transforms.functional import normalize

from models.bundle.card import ModelCard
from models.bundle.class_labels import ClassLabelMapping
from models.errors import ModelError
from models.importing.conversion import convert_model
from models.networks.classifier import Classifier
from models.networks.weights import load_classifier, save_bundle

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
STAINED = {"mean": (0.72, 0.57, 0.68), "std": (0.11, 0.15, 0.11)}
UNSCALED = {"mean": (0, 0, 0), "std": (1, 1, 1)}
TWO_CLASSES = {"class_names": ["normal", "tumour"], "tile_px": 96}
NOISE = torch.randint(0, 256, (3, 96, 96, 3), generator=torch.Generator().manual_seed(0))
TILES = (NOISE // torch.tensor([1, 2, 4]).view(3, 1, 1, 1)).to(torch.uint8)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def import_model(source, architecture=None, **overrides):
    return convert_model(source, architecture, ClassLabelMapping(), {"name": "model"} | overrides)


def normalize_tiles(scaling):
    return normalize(TILES.permute(0, 3, 1, 2) / 255, **scaling)


def assert_same_logits(classifier, network, scaling):
    expected = network(normalize_tiles(scaling))
    spread = (expected - expected[0]).abs().max()
    assert (classifier(TILES) - expected).abs().max() < spread / 100


def init_kaiming(network):
    """Reinitialize, since deep networks with default weights give constant logits."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return network.eval()


class TiaToolbox(nn.Module):
    def __init__(self, layers, channels):
        super().__init__()
        self.feat_extract, self.classifier = nn.Sequential(*layers), nn.Linear(channels, 2)

    def forward(self, pixels):
        return self.classifier(self.feat_extract(pixels).mean((2, 3)))


@pytest.fixture(scope="module")
def tia_resnet():
    return TiaToolbox(list(torchvision.models.resnet18().children())[:-2], 512).eval()


@pytest.fixture(scope="module")
def small_cnn():
    return timm.create_model("test_resnet", num_classes=2).eval()


def save_weights(path, network):
    torch.save(network.state_dict(), path)
    return path


def write_model_directory(directory, network, config):
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
    return directory


def write_wsinfer_model(directory, network, architecture, **changes):
    config = {
        "architecture": architecture, "class_names": ["normal", "tumour"],
        "patch_size_pixels": 96, "spacing_um_px": 0.5,
        "transform": [{"name": "ToTensor"}, {"name": "Normalize", "arguments": STAINED}],
    }  # fmt: skip
    return write_model_directory(directory, network, config | changes)


def write_timm_model(directory, network, settings=None, **changes):
    config = {
        "architecture": "test_resnet",
        "label_names": ["normal", "tumour"],
        "pretrained_cfg": {"input_size": [3, 96, 96]} | STAINED | (settings or {}),
    }
    return write_model_directory(directory, network, config | changes)


def test_idars_normalization(tmp_path, tia_resnet):
    path = save_weights(tmp_path / "resnet18-idars-tumour.pth", tia_resnet)
    classifier, _ = import_model(path, **TWO_CLASSES)
    assert_same_logits(classifier, tia_resnet, {"mean": [0.5] * 3, "std": [0.1] * 3})
    _, card = import_model(path)
    assert (card.malignant_classes, card.field_um) == (["tumour"], 256)


@pytest.mark.parametrize("name", ["weights.pth", "resnet18-mine.pth", "tuned-pcam.pth"])
def test_unknown_tiatoolbox_file_requires_normalization(tmp_path, tia_resnet, name):
    path = save_weights(tmp_path / name, tia_resnet)
    with pytest.raises(ModelError, match="give --mean and --std"):
        import_model(path, **TWO_CLASSES)
    assert_same_logits(import_model(path, **TWO_CLASSES, **STAINED)[0], tia_resnet, STAINED)


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_transform_input_is_required_and_applied(tmp_path, name):
    network = init_kaiming(torchvision.models.get_model(name, num_classes=2, init_weights=False))
    path = save_weights(tmp_path / "w.pt", network)
    with pytest.raises(ModelError, match=f"--arch {name}-transform-input"):
        import_model(path, name, **TWO_CLASSES)
    for suffix, scaling in (("transform-input", STAINED), ("plain-input", IMAGENET)):
        network.transform_input = suffix == "transform-input"
        classifier, _ = import_model(path, f"{name}-{suffix}", **TWO_CLASSES, **scaling)
        assert_same_logits(classifier, network, scaling)


@pytest.mark.parametrize(("name", "channels"), [("googlenet", 1024), ("inception_v3", 2048)])
def test_tiatoolbox_inception_skips_transform_input(tmp_path, name, channels):
    model = torchvision.models.get_model(
        name, transform_input=True, aux_logits=False, init_weights=False
    )
    network = init_kaiming(TiaToolbox(list(model.children())[:-3], channels))
    classifier, _ = import_model(save_weights(tmp_path / f"{name}-pcam.pth", network))
    assert_same_logits(classifier, network, UNSCALED)


def test_inception_keeps_aux_head_without_transform():
    card = ModelCard(
        name="a", architecture="torchvision.inception_v3", logit_count=2, spacing_um_px=1,
        input_px=96, **TWO_CLASSES, **IMAGENET,
    )  # fmt: skip
    with torch.device("meta"):
        network = Classifier(card).network
    assert "rest.AuxLogits.fc.weight" in network.state_dict() and not network.rest.transform_input


class PreActivationBlock(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.bn1, self.bn2 = nn.BatchNorm2d(before), nn.BatchNorm2d(after)
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.shortcut = stride > 1 and nn.Sequential(nn.Conv2d(before, after, 1, 2, bias=False))

    def forward(self, features):
        active = self.bn1(features).relu()
        residual = self.conv2(self.bn2(self.conv1(active)).relu())
        return residual + (self.shortcut(active) if self.shortcut else features)


def build_preactresnet34():
    network = nn.Sequential()
    network.conv1, network.pool = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.MaxPool2d(3, 2, 1)
    for stage, depth in enumerate([3, 4, 6, 3]):
        widths = [max(64, 32 << stage)] + [64 << stage] * depth
        blocks = map(PreActivationBlock, widths, widths[1:])
        network.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
    network.mean = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.linear = nn.Linear(512, 1)
    return network


def build_vgg16mod():
    with torch.device("meta"):
        network = torchvision.models.vgg16(init_weights=False)
    network.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    network.classifier = nn.Sequential(
        nn.Linear(25088, 1024), nn.ReLU(), nn.Identity(), nn.Linear(1024, 2)
    )
    return network


def build_inception_v4nobn():
    network = timm.create_model("inception_v4", num_classes=2)
    for unit in [layer for layer in network.modules() if isinstance(layer, ConvNormAct)]:
        unit.conv.bias = nn.Parameter(torch.randn(unit.conv.out_channels) / 10)
        unit.bn = nn.ReLU()
    return network


@pytest.mark.parametrize("build", [build_preactresnet34, build_vgg16mod, build_inception_v4nobn])
def test_wsinfer_custom_architectures(tmp_path, build):
    network = init_kaiming(build())
    names = ["tumour"] if build is build_preactresnet34 else ["normal", "tumour"]
    architecture = build.__name__.removeprefix("build_")
    classifier, card = import_model(
        write_wsinfer_model(tmp_path, network, architecture, class_names=names)
    )
    bundle = save_bundle(tmp_path / "bundle", classifier, card)
    assert_same_logits(load_classifier(bundle), network, STAINED)


def test_tiatoolbox_weights_in_wsinfer_layout(tmp_path, tia_resnet):
    classifier, _ = import_model(write_wsinfer_model(tmp_path, tia_resnet, "resnet18"))
    assert_same_logits(classifier, tia_resnet, STAINED)


def test_unsupported_architecture_error(tmp_path, small_cnn):
    with pytest.raises(ModelError, match="'homemade' is not supported"):
        import_model(write_timm_model(tmp_path, small_cnn, architecture="homemade"))


def test_inferred_architecture_warns(tmp_path, caplog):
    path = save_weights(tmp_path / "w.pt", torchvision.models.resnet18(num_classes=1))
    _, card = import_model(path, **TWO_CLASSES)
    assert "standard resnet18" in caplog.text and "second class, tumour" in caplog.text
    assert "normalisation was not stated" in card.limits[-1]


@pytest.mark.parametrize(
    "declared", [{"global_pool": "max"}, {"model_args": {"global_pool": "max", "drop_rate": 0.1}}]
)
def test_timm_config_pooling(tmp_path, declared):
    network = init_kaiming(timm.create_model("test_resnet", num_classes=2, global_pool="max"))
    assert_same_logits(
        import_model(write_timm_model(tmp_path, network, **declared))[0], network, STAINED
    )


def test_timm_config_resize_and_crop_warning(tmp_path, small_cnn, caplog):
    directory = write_timm_model(
        tmp_path, small_cnn, {"interpolation": "bilinear", "crop_pct": 0.875}
    )
    _, card = import_model(directory, tile_px=200, spacing_um_px=0.5)
    assert (card.field_um, card.input_px, card.resampling) == (100, 96, "bilinear")
    assert "central 87.5%" in caplog.text


def test_vit_weights_override_config_size(tmp_path):
    network = timm.create_model("test_vit", num_classes=2, img_size=64)
    _, card = import_model(write_timm_model(tmp_path, network, architecture="test_vit"), tile_px=64)
    assert card.input_px == 64


def test_timm_labels_sorted_by_index(tmp_path, small_cnn):
    directory = write_timm_model(tmp_path, small_cnn, label_names={"1": "normal", "0": "tumour"})
    assert import_model(directory)[1].class_names == ["tumour", "normal"]


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        ({"model_args": {"act_layer": "silu"}}, {}, "act_layer, which is not supported"),
        ({"model_args": {"output_stride": 16}}, {}, "output_stride, which is not supported"),
        ({"model_args": {"img_size": [96, 128]}}, {}, "not square"),
        ({"architecture": "test_resnet.nonsense"}, {}, "unknown architecture"),
        ({}, {"class_names": ["Tumour", "normal"]}, "keep the order"),
        ({}, {"mean": (0.5, 0.5, 0.5)}, "both --mean and --std"),
        ({}, {"mean": (124, 116, 104), "std": (58, 57, 57)}, "divide both by 255"),
    ],
)
def test_unsupported_options_raise(tmp_path, small_cnn, config, overrides, cause):
    with pytest.raises(ModelError, match=cause):
        import_model(write_timm_model(tmp_path, small_cnn, **config), **overrides)


NO_ANTIALIASING = [
    {"name": "ToTensor"},
    {"name": "Resize", "arguments": {"size": 64, "antialias": 0}},
]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"class_names": ["tumour"]}, "fc.bias should be"),
        ({"transform": NO_ANTIALIASING}, "without antialiasing"),
        ({"model_type": "swin"}, "Transformers"),
    ],
)
def test_unsupported_wsinfer_config_raises(tmp_path, small_cnn, config, cause):
    with pytest.raises(ModelError, match=cause):
        import_model(
            write_wsinfer_model(tmp_path, small_cnn, "test_resnet", **config), "test_resnet"
        )


def test_nan_weights_raise(tmp_path):
    network = timm.create_model("test_resnet", num_classes=2)
    network.fc.bias[0] = torch.nan
    with pytest.raises(ModelError, match=r"NaN in fc\.bias"):
        import_model(save_weights(tmp_path / "w.pt", network), "test_resnet", **TWO_CLASSES)
