import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

import slidemaps
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.probabilities import to_p_malignant, to_probabilities
from models.errors import ModelError
from models.networks.weights import load_classifier
from tests.support.images import make_image, save_image

MEAN, STD = [0.72, 0.57, 0.68], [0.11, 0.15, 0.11]


def make_tiles(side_px):
    return np.stack([make_image(seed % 2, seed, side_px) for seed in range(4)])


def fit_batch_norm(network, images):
    """Set the batch norm statistics from `images`, so that the scores are not saturated."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        network.train()(images)
    return network.eval().requires_grad_(False)


def predict_probabilities(bundle, pixels):
    logits = TorchRuntime(load_classifier(bundle), bundle.card)(pixels).logits
    return to_probabilities(bundle.card, logits)


@pytest.mark.slow
def test_import_wsinfer_matches_reference(tmp_path):
    steps = [
        {"name": "Resize", "arguments": {"size": 64}},
        {"name": "ToTensor"},
        {"name": "Normalize", "arguments": {"mean": MEAN, "std": STD}},
    ]
    prepare = transforms.Compose(
        [getattr(transforms, s["name"])(**s.get("arguments", {})) for s in steps]
    )
    images = torch.stack([prepare(Image.fromarray(tile)) for tile in make_tiles(100)])
    network = fit_batch_norm(torchvision.models.resnet18(num_classes=2), images)
    config = {
        "spec_version": "1.0", "architecture": "preactresnet34", "num_classes": 2,
        "class_names": ["Tumor", "Other"], "patch_size_pixels": 100, "spacing_um_px": 0.5,
        "transform": steps,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    paths = [
        save_image(tmp_path / f"tiles/{i}.png", tile) for i, tile in enumerate(make_tiles(100))
    ]

    bundle = slidemaps.import_model(tmp_path, tmp_path / "bundle", samples=tmp_path / "tiles")
    assert (bundle.card.field_um, bundle.card.heatmap.method) == (50, "gradcam")
    actual = slidemaps.predict(paths, tmp_path / "out", model=bundle.directory).p_malignant
    expected = network(images).softmax(1)[:, 0].numpy()
    assert np.abs(actual - expected).max() < 1e-4 < np.ptp(expected) / 100


def test_import_tiatoolbox_sets_classes_and_mpp(tmp_path):
    images = torch.tensor(make_tiles(224)).permute(0, 3, 1, 2) / 255
    backbone = fit_batch_norm(
        nn.Sequential(*list(torchvision.models.resnet18().children())[:-2]), images
    )
    network = nn.ModuleDict({"feat_extract": backbone, "classifier": nn.Linear(512, 9)})
    torch.save(network.state_dict(), tmp_path / "resnet18-kather100k.pth")
    bundle = slidemaps.import_model(tmp_path / "resnet18-kather100k.pth", tmp_path / "bundle")
    assert (bundle.card.malignant_classes, bundle.card.field_um) == (["TUM"], 112)
    expected = network.classifier(backbone(images).mean((2, 3))).softmax(1).detach()
    assert np.allclose(predict_probabilities(bundle, make_tiles(224)), expected, atol=1e-4)


def create_torchvision_vit():
    network = torchvision.models.vit_b_32(num_classes=3, image_size=64)
    nn.init.normal_(network.heads.head.weight, std=0.05)
    return network


@pytest.mark.parametrize(
    ("architecture", "build", "method"),
    [
        ("vit_b_32", create_torchvision_vit, "rollout"),
        ("test_vit", lambda: timm.create_model("test_vit", num_classes=3, img_size=64), "rollout"),
        (
            "mobilenet_v3_small",
            lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
            "gradcam",
        ),
        (
            "shufflenet_v2_x0_5",
            lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3),
            "none",
        ),
    ],
)
@pytest.mark.slow
def test_import_state_dict(tmp_path, caplog, architecture, build, method):
    images = transforms.Normalize(MEAN, STD)(torch.tensor(make_tiles(64)).permute(0, 3, 1, 2) / 255)
    network = fit_batch_norm(build(), images)
    wrapped = {f"module.{name}": values for name, values in network.state_dict().items()}
    torch.save({"state_dict": wrapped}, tmp_path / "w.pt")
    bundle = slidemaps.import_model(
        tmp_path / "w.pt", tmp_path / "bundle", arch=architecture, tile_px=64, mpp=1,
        classes=["Benign", "InSitu", "Invasive"], mean=MEAN, std=STD,
    )  # fmt: skip
    expected = network(images).softmax(1).numpy()
    assert np.allclose(predict_probabilities(bundle, make_tiles(64)), expected, atol=1e-4)
    assert np.allclose(to_p_malignant(bundle.card, np.log(expected)), 1 - expected[:, 0])
    assert bundle.card.heatmap.method == method
    assert ("without a heatmap" in caplog.text) == (method == "none")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (nn.Linear(1, 1), {}, "more than tensors"),
        ({"fc.weight": torch.ones(1)}, {}, "give --classes"),
        (
            {"fc.weight": torch.ones(1)},
            {"classes": ["a", "b"], "tile_px": 64, "arch": "resnet18"},
            "nearest is",
        ),
    ],
)
def test_import_error_names_cause(tmp_path, content, options, cause):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(ModelError, match=cause):
        slidemaps.import_model(tmp_path / "w.pt", tmp_path / "bundle", **options)
    assert not (tmp_path / "bundle").exists()
