"""Typical external models: a logistic regression on pretrained features.

Such a head amplifies rounding errors far more than a fine-tuned one, so these are the worst
cases for reduced precision.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import ensure_bundle, get_directories
from benchmarks.wsinfer_models import write_wsinfer_model
from models.bundle.preprocessing import cut_tiles, read_image
from models.networks.classifier import get_normalization

_TILES_PER_LABEL = 64
_TRANSFORMERS = {  # (timm architecture, tile_px)
    "vit-b-16": ("vit_base_patch16_224.augreg2_in21k_ft_in1k", 256),
    "dinov2-s": ("vit_small_patch14_dinov2.lvd142m", 224),
}


def build_wsinfer_resnet() -> Path:
    directory = get_directories()[1] / "fitted-resnet18"
    if (directory / "config.json").exists():
        return directory
    return write_wsinfer_model(directory, fit_logistic_head("resnet18.tv_in1k", 256), 256, 256)


def build_transformer_bundle(name: str) -> Path:
    architecture, tile_px = _TRANSFORMERS[name]
    weights = get_directories()[1] / f"fitted-{name}" / "model.safetensors"
    if not weights.exists():
        weights.parent.mkdir(exist_ok=True)
        network = fit_logistic_head(architecture, tile_px, img_size=tile_px)
        safetensors.torch.save_file(network.state_dict(), weights)
    statistics = get_normalization(architecture)
    return ensure_bundle(
        weights.parent.with_name(f"fitted-{name}-bundle"),
        *("models", "import", weights, "--arch", architecture, "--tile-px", tile_px, "--mpp", 1),
        *(
            "--classes",
            "benign",
            "malignant",
            "--mean",
            *statistics["mean"],
            "--std",
            *statistics["std"],
        ),
    )


def fit_logistic_head(name: str, tile_px: int, **options: int) -> torch.nn.Module:
    """Return a timm network with a benign/malignant head that is fitted to BreakHis."""
    network = timm.create_model(name, pretrained=True, num_classes=2, **options).eval()
    data = get_directories()[1] / "data"
    table = pd.read_csv(data / "breakhis.csv").query("split == 'train'")
    table = table.groupby("label").sample(_TILES_PER_LABEL, random_state=0)
    mean, std = (np.array(network.pretrained_cfg[key], np.float32) for key in ("mean", "std"))
    features = []
    for path in table["path"]:
        tile = cut_tiles(np.asarray(read_image(data / path)), tile_px)[:1]
        normalized = torch.from_numpy((tile / np.float32(255) - mean) / std).permute(0, 3, 1, 2)
        with torch.no_grad():
            features.append(network.forward_head(network.forward_features(normalized), True)[0])
    scaler = StandardScaler().fit(features)
    regression = LogisticRegression().fit(scaler.transform(features), table["label"] == "malignant")
    weight = regression.coef_[0] / scaler.scale_
    bias = regression.intercept_[0] - weight @ scaler.mean_
    head = {"weight": np.stack([-weight, weight]) / 2, "bias": np.array([-bias, bias]) / 2}
    network.get_classifier().load_state_dict({k: torch.tensor(v) for k, v in head.items()})
    return network
