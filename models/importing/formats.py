"""Read the metadata of WSInfer, timm and TIAToolbox models: architecture, classes, normalization.

TIAToolbox files contain only tensors, so those models are identified by their file names.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from models.bundle.card import ModelCard
from models.errors import ModelError
from models.importing.matching import Checkpoint, KeyConverter
from models.networks.adapters import WSINFER_NETWORKS
from models.networks.classifier import expand_short_name, get_normalization
from models.networks.state_dict import Weights, convert_torchvision_vit, rename_keys

log = logging.getLogger(__name__)

NO_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}

RESNETS = [
    "resnet18", "resnet34", "resnet50", "resnet101", "resnet152",
    "resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2",
]  # fmt: skip
INCEPTION_V4_WITHOUT_NORM = "inception_v4nobn"
_INCEPTION_V4_NORM_EPS = 0.001
_PREACT_NAMES = {
    r"^conv1": "stem.conv",
    r"^layer(\d)\.": lambda match: f"stages.{int(match[1]) - 1}.blocks.",
    r"\.bn(\d)": r".norm\1",
    r"shortcut\.0": "downsample.conv",
    r"^linear": "head.fc",
}
# fastai saves `nn.Sequential(body, head)`. A timm body keeps its names under `model`.
_FASTAI_NAMES = {
    r"^0\.model\.conv1": "0.0",
    r"^0\.model\.bn1": "0.1",
    r"^0\.model\.layer(\d)": lambda match: f"0.{int(match[1]) + 3}",
    r"^0\.": "feat_extract.",
    r"^1\.": "classifier.",
}
_FASTAI_LAST_KEY = "1.8.weight"

BACKBONES = [
    *RESNETS, "densenet121", "densenet161", "densenet169", "densenet201", "alexnet", "googlenet",
    "inception_v3", "mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small",
]  # fmt: skip
_IDARS = {"mean": (0.5, 0.5, 0.5), "std": (0.1, 0.1, 0.1), "tissue": "colorectal H&E (IDaRS)"}
# A published file is named BACKBONE-TASK.pth.
_TASKS: dict[str, dict[str, Any]] = {
    "kather100k": NO_NORMALIZATION | {
        "class_names": ["BACK", "NORM", "DEB", "TUM", "ADI", "MUC", "MUS", "STR", "LYM"],
        "tile_px": 224,
        "spacing_um_px": 0.5,
        "tissue": "colorectal H&E (Kather 100K)",
        "licence": "CC-BY-4.0",
    },
    "pcam": NO_NORMALIZATION | {
        "class_names": ["normal", "tumour"],  # PatchCamelyon's labels 0 and 1
        "tile_px": 96,
        "spacing_um_px": 1.0,
        "tissue": "lymph node H&E (PatchCamelyon)",
        "licence": "CC0-1.0",
    },
    "idars-tumour": _IDARS | {
        "class_names": ["non-tumour", "tumour"], "tile_px": 512, "spacing_um_px": 0.5,
    },
    **{
        f"idars-{marker}": _IDARS | {"tile_px": 224, "spacing_um_px": 1.0}
        for marker in ("msi", "braf", "cimp", "cin", "tp53", "hm")
    },
}  # fmt: skip

_WSINFER_ZOO = [*RESNETS, *WSINFER_NETWORKS, "inception_v4", INCEPTION_V4_WITHOUT_NORM]
PILLOW_RESAMPLING = {0: "nearest", 2: "bilinear", 3: "bicubic"}
# These arguments are checked by the tensors' shapes, or matter only in training.
TIMM_TRAINING_ARGUMENTS = {
    "num_classes", "in_chans", "dynamic_img_size", "zero_init_last", "drop_rate", "drop_path_rate",
    "drop_block_rate", "attn_drop_rate", "proj_drop_rate", "pos_drop_rate", "patch_drop_rate",
}  # fmt: skip
_USABLE_TIMM_ARGUMENTS = TIMM_TRAINING_ARGUMENTS | {"img_size", "global_pool"}

# torchvision builds these with `transform_input` exactly when it loads its own weights into them.
_MAY_TRANSFORM_INPUT = ("googlenet", "inception_v3")
_TRANSFORM_INPUT_SUFFIXES = {"-transform-input": True, "-plain-input": False}


@dataclass(frozen=True)
class ExternalModel:
    checkpoint: Checkpoint
    architecture: str | None = None  # as the model's own files name it
    # Networks to try if that one does not fit, or none is named.
    fallback_architectures: list[str] = field(default_factory=list)
    card_fields: dict[str, Any] = field(default_factory=dict)
    # The center-crop fraction that the original tool applies.
    crop_fraction: float = 1.0
    # Whether it was built by timm, whose Inception never rescales its input.
    is_from_timm: bool = False


def is_in_torchvision(name: str | None) -> bool:
    return name in torchvision.models.list_models(torchvision.models)


def iter_architectures(name: str, checkpoint: Checkpoint) -> Iterator[tuple[str, KeyConverter]]:
    """Yield each architecture that `name` may denote, with the conversion to its key layout."""
    if checkpoint.is_from_tiatoolbox:
        if is_in_torchvision(name):
            yield f"tiatoolbox.{name}", dict
    elif name == INCEPTION_V4_WITHOUT_NORM:
        yield "inception_v4", _convert_biases_to_batch_norms
    elif name in WSINFER_NETWORKS:
        is_preact = name == "preactresnet34"
        yield f"wsinfer.{name}", _to_preact_keys if is_preact else _to_torchvision_keys
    else:
        if name in RESNETS and any(key.endswith(_FASTAI_LAST_KEY) for key in checkpoint.tensors):
            yield f"fastai.{name}", _to_fastai_keys
        # One name can stand for a timm and for a torchvision network, with other tensor names.
        full_name = expand_short_name(name)
        if re.fullmatch(r"[\w.\-]+", full_name) and timm.is_model(full_name):
            yield full_name, convert_torchvision_vit
        if is_in_torchvision(name):
            yield f"torchvision.{name}", _to_torchvision_keys


def _to_torchvision_keys(weights: Weights) -> Weights:
    return rename_keys(weights, {r"^(?!features\.)": "rest."})


def _to_preact_keys(weights: Weights) -> Weights:
    return rename_keys(weights, _PREACT_NAMES)


def _to_fastai_keys(weights: Weights) -> Weights:
    return rename_keys(weights, _FASTAI_NAMES)


def _convert_biases_to_batch_norms(weights: Weights) -> Weights:
    """Replace each convolution's bias with an equivalent batch norm that only adds it."""
    converted = {}
    for name, tensor in weights.items():
        if not name.endswith(".conv.bias"):
            converted[name] = tensor
            continue
        norm, ones = name.removesuffix("conv.bias") + "bn", torch.ones(tensor.shape)
        converted |= {
            f"{norm}.bias": tensor,
            f"{norm}.weight": ones,
            f"{norm}.running_mean": 0 * ones,
            f"{norm}.running_var": ones - _INCEPTION_V4_NORM_EPS,
        }
    return converted


def parse_tiatoolbox_model(checkpoint: Checkpoint, file_stem: str) -> ExternalModel:
    backbone, _, task = file_stem.lower().partition("-")
    is_published = backbone in BACKBONES and task in _TASKS
    fields = {"resampling": "bilinear"} | (_TASKS[task] if is_published else {})
    return ExternalModel(checkpoint, backbone if is_published else None, BACKBONES, fields)


def parse_config(config: dict[str, Any], checkpoint: Checkpoint) -> ExternalModel:
    if "pretrained_cfg" in config:
        return _parse_timm_config(config, checkpoint)
    # WSInfer never uses the architecture that it states, so that is only the first guess.
    fallbacks = BACKBONES if checkpoint.is_from_tiatoolbox else _WSINFER_ZOO
    fields = _parse_wsinfer_fields(config)
    return ExternalModel(checkpoint, str(config.get("architecture") or ""), fallbacks, fields)


def _parse_timm_config(config: dict[str, Any], checkpoint: Checkpoint) -> ExternalModel:
    settings, arguments = config["pretrained_cfg"], config.get("model_args") or {}
    # Another activation or stride leaves every tensor's shape as it was.
    if unusable := sorted(arguments.keys() - _USABLE_TIMM_ARGUMENTS):
        raise ValueError(f"its model_args set {', '.join(unusable)}, which is not supported")
    side_px = get_square_side(arguments.get("img_size") or settings["input_size"][-2:])
    fields = {
        "tile_px": side_px,
        "input_px": side_px,
        "resampling": settings.get("interpolation", "bicubic"),
        "mean": settings["mean"],
        "std": settings["std"],
    }
    if pooling := arguments.get("global_pool") or config.get("global_pool"):
        fields["architecture_options"] = {"global_pool": pooling}
    names = config.get("label_names") or settings.get("label_names")
    if isinstance(names, dict):  # by the number of each output, in any order
        names = [names[str(index)] for index in range(len(names))]
    if names:
        fields |= make_class_fields(names)
    crop_fraction = float(settings.get("crop_pct") or 1)
    name = str(config["architecture"])
    return ExternalModel(checkpoint, name, [], fields, crop_fraction, is_from_timm=True)


def _parse_wsinfer_fields(config: dict[str, Any]) -> dict[str, Any]:
    fields = NO_NORMALIZATION | make_class_fields(config["class_names"])
    fields |= {
        "tile_px": config["patch_size_pixels"],
        "spacing_um_px": config["spacing_um_px"],
        "resampling": "bilinear",
    }
    steps = [step["name"] for step in config["transform"]]
    if len(set(steps)) < len(steps):
        raise ValueError("a transform is listed twice")
    for index, step in enumerate(config["transform"]):
        arguments = step.get("arguments") or {}
        if step["name"] == "Resize":
            # torchvision heeds `antialias` only for tensors; images are always smoothed.
            if "ToTensor" in steps[:index] and not arguments.get("antialias", True):
                raise ValueError("it resizes tiles without antialiasing, which is not supported")
            method = arguments.get("interpolation", "bilinear")
            resampling = PILLOW_RESAMPLING.get(method, method)
            fields |= {"input_px": get_square_side(arguments["size"]), "resampling": resampling}
        elif step["name"] == "Normalize":
            fields |= {"mean": arguments["mean"], "std": arguments["std"]}
        elif step["name"] != "ToTensor":
            raise ValueError(f"the transform {step['name']!r} is not Resize, ToTensor or Normalize")
    return fields


def make_class_fields(names: list[str]) -> dict[str, Any]:
    if not isinstance(names, list):
        raise ValueError("its class names are not a list")
    if len(names) == 1:  # one logit, through a sigmoid
        return {"class_names": [f"not {names[0]}", *names], "logit_count": 1}
    return {"class_names": names}


def get_square_side(size: int | list[int]) -> int:
    sides = set(size) if isinstance(size, list | tuple) else {size}
    if len(sides) != 1:
        raise ValueError("it resizes tiles to a shape that is not square")
    return sides.pop()


def split_transform_input(architecture: str) -> tuple[str, bool | None]:
    """Split `googlenet-transform-input` into `googlenet` and True; None without a suffix."""
    for name in _MAY_TRANSFORM_INPUT:
        for suffix, transforms_input in _TRANSFORM_INPUT_SUFFIXES.items():
            if architecture == name + suffix:
                return name, transforms_input
    return architecture, None


def check_normalization(overrides: dict[str, Any]) -> None:
    if ("mean" in overrides) != ("std" in overrides):
        raise ModelError("give both --mean and --std, or neither")
    if max(overrides.get("mean", [0])) > 1:
        raise ModelError("--mean and --std are for pixels from 0 to 1; divide both by 255")


def apply_default_normalization(card: ModelCard, external: ExternalModel) -> ModelCard:
    """Use the normalization of the ImageNet weights that the network is usually trained from."""
    if external.checkpoint.is_from_tiatoolbox:
        raise ModelError(
            "these TIAToolbox weights are not under a published file's name, so their "
            "normalisation is unknown; restore the name, or give --mean and --std (TIAToolbox "
            "uses 0 and 1, but 0.5 and 0.1 for IDaRS)"
        )
    if external.architecture in (*WSINFER_NETWORKS, INCEPTION_V4_WITHOUT_NORM):
        raise ModelError(
            "WSInfer's models each have their own normalisation; import the directory with "
            "config.json, or give --mean and --std"
        )
    if is_in_torchvision(external.architecture) or not timm.is_model(card.architecture):
        default = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    else:
        default = get_normalization(card.architecture)
    message = f"Taking mean {default['mean']} and std {default['std']}"
    log.warning("%s; if it was trained otherwise, give --mean and --std.", message)
    limitation = (
        "Its normalisation was not stated, and is assumed to be that of its ImageNet weights."
    )
    return card.model_copy(update=default | {"limits": [*card.limits, limitation]})


def fold_input_transform(
    card: ModelCard, external: ExternalModel, transforms_input: bool | None
) -> ModelCard:
    """Fold torchvision's `transform_input`, a second scaling of each channel, into the first."""
    name = external.architecture
    # TIAToolbox takes the layers out of the network, which leaves that step behind.
    if name not in _MAY_TRANSFORM_INPUT or external.checkpoint.is_from_tiatoolbox:
        return card
    if transforms_input is None and not external.is_from_timm:
        raise ModelError(
            f"{name} may have been trained with torchvision's transform_input, which changes its "
            f"scores but not its weights; give --arch {name}-transform-input if it started from "
            f"torchvision's pretrained weights, and otherwise --arch {name}-plain-input"
        )
    if not transforms_input:
        return card
    # It undoes ImageNet's normalisation, and then scales by a mean and a std of 0.5.
    std_ratio = np.divide(card.std, IMAGENET_DEFAULT_STD)
    mean = card.mean + std_ratio * np.subtract(0.5, IMAGENET_DEFAULT_MEAN)
    return card.model_copy(
        update={"mean": tuple(mean.tolist()), "std": tuple((0.5 * std_ratio).tolist())}
    )
