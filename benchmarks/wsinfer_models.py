"""The same weights in WSInfer's layout and as an imported bundle."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

import slidemaps
from benchmarks.harness import ensure_bundle, get_directories
from models.bundle.loader import find_bundles
from models.networks.classifier import Classifier, get_normalization
from wsi.slide import Slide

BASELINES_DIRECTORY = Path(__file__).with_name("baselines")
_STANDARD_RESNET_WEIGHTS = "8bbade0:models/bundled/breast-resnet18/weights.safetensors"
_REQUIREMENTS = [
    "torch==2.14.*",
    "torchvision",
    "safetensors",
    "wsinfer==0.6.1",
    "tiffslide<3",
    "zarr<3",
    "tifffile<2025.5",
]


def ensure_wsinfer_python() -> Path:
    """Install WSInfer in a separate environment, since it needs zarr 2 and TorchScript."""
    environment = Path(os.environ.get("WSINFER_VENV") or get_directories()[1] / "wsinfer")
    if not (environment / "bin/wsinfer").exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--allow-existing", environment], check=True)
        subprocess.run([*uv, "pip", "install", "--python", environment, *_REQUIREMENTS], check=True)
    return environment / "bin/python"


def trace_model(model_directory: Path) -> Path:
    """Write the TorchScript file that WSInfer runs, in WSInfer's environment."""
    if not (path := model_directory / "model.pt").exists():
        subprocess.run(
            [ensure_wsinfer_python(), BASELINES_DIRECTORY / "wsinfer_trace.py", model_directory],
            check=True,
        )
    return path


def build_standard_resnet(name: str, tile_px: int, input_px: int, final_stride: int) -> Path:
    """Write a standard ResNet18 trained on histology, with two outputs as WSInfer expects."""
    directory = get_directories()[1] / name
    if (directory / "config.json").exists():
        return directory
    stored = subprocess.run(
        ["git", "show", _STANDARD_RESNET_WEIGHTS], capture_output=True, check=True
    ).stdout
    weights = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in safetensors.torch.load(stored).items()
    }
    [bundle] = find_bundles("breast-resnet18")
    for head in ("fc.weight", "fc.bias"):
        weights[head] = torch.cat([-weights[head], weights[head]]) / 2
    changes = {"logit_count": 2, "architecture_options": {"final_stride": final_stride}}
    network = Classifier(bundle.card.model_copy(update=changes)).network.eval()
    network.load_state_dict(weights)
    return write_wsinfer_model(directory, network, tile_px, input_px)


def write_wsinfer_model(
    directory: Path, network: torch.nn.Module, tile_px: int, input_px: int
) -> Path:
    """Write a two-output ResNet18 with ImageNet normalization in WSInfer's layout."""
    directory.mkdir(exist_ok=True)
    metadata = {"layer4_stride": str(network.get_submodule("layer4.0.conv1").stride[0])}
    safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors", metadata)
    config = {
        "spec_version": "1.0",
        "architecture": "resnet18",
        "num_classes": 2,
        "class_names": ["Other", "Tumor"],
        "patch_size_pixels": tile_px,
        "spacing_um_px": 1.0,
        "transform": [
            {"name": "Resize", "arguments": {"size": input_px}},
            {"name": "ToTensor"},
            {"name": "Normalize", "arguments": get_normalization("resnet18")},
        ],
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def sample_tiles(tile_px: int, count: int) -> Path:
    """Write `count` tissue tiles from the 10× slide, and return their directory."""
    data, work = get_directories()
    directory = work / f"samples-{tile_px}"
    if not directory.exists():
        directory.mkdir()
        with Slide(data / "slides/breast-10x.svs") as slide:
            corners = np.random.default_rng(0).integers(0, min(slide.size) - tile_px, (3000, 2))
            boxes = np.hstack([corners, np.full_like(corners, tile_px)])
            tiles, _ = slide.read_boxes(boxes, tile_px)
        for index, tile in enumerate(tiles[tiles[..., 1].mean((1, 2)) < 225][:count]):
            Image.fromarray(tile).save(directory / f"{index:04}.png")
    return directory


def import_bundle(source: Path, *options: object) -> Path:
    return ensure_bundle(
        source.with_name(f"{source.name}-bundle"), "models", "import", source, *options
    )


def measure_max_wsinfer_difference() -> float:
    """Return the largest probability difference, on tiles that the model's transform resizes."""
    source, images = build_standard_resnet("resizing", 350, 224, 32), sample_tiles(350, 64)
    trace_model(source)
    wsinfer_scores_path = source / "scores.npy"
    subprocess.run(
        [
            ensure_wsinfer_python(),
            BASELINES_DIRECTORY / "wsinfer_scores.py",
            source,
            images,
            wsinfer_scores_path,
        ],
        check=True,
    )
    predictions = slidemaps.predict(
        images, source / "predicted", model=import_bundle(source), pictures=False
    )
    return float(np.abs(predictions["p_malignant"] - np.load(wsinfer_scores_path)[:, 1]).max())
