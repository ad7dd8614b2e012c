"""Convert the image classifiers that transformers and its Trainer save: ViT and ResNet."""

from typing import Any

from models.importing.formats import (
    NO_NORMALIZATION,
    PILLOW_RESAMPLING,
    RESNETS,
    ExternalModel,
    get_square_side,
    make_class_fields,
)
from models.importing.matching import Checkpoint
from models.networks.state_dict import Weights, rename_keys, to_timm_layout

_RESNET_NAMES = {
    r"^resnet\.embedder\.embedder\.convolution": "conv1",
    r"^resnet\.embedder\.embedder\.normalization": "bn1",
    r"^resnet\.encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
# Per model type, the settings that change the logits but no tensor, with the supported value.
_REQUIRED_SETTINGS: dict[str, dict[str, Any]] = {
    "vit": {"hidden_act": "gelu"},
    "resnet": {
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    },
}


def parse_transformers_model(
    config: dict[str, Any], preprocessing: dict[str, Any], weights: Weights
) -> ExternalModel:
    """Parse config.json and preprocessor_config.json. Invalid input raises a built-in error."""
    _require_supported(config)
    fields = _parse_preprocessing(preprocessing)
    labels = config.get("id2label") or {}
    names = [labels[str(index)] for index in range(len(labels))]
    if names and names[0] != "LABEL_0":  # the placeholder of a config without class names
        fields |= make_class_fields(names)
    if config["model_type"] == "resnet":
        checkpoint = Checkpoint.from_weights(rename_keys(weights, _RESNET_NAMES))
        return ExternalModel(checkpoint, None, RESNETS, fields, preprocessing.get("crop_pct") or 1)
    side_px = get_square_side(config["image_size"])
    options = {
        "patch_size": get_square_side(config["patch_size"]),
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        # timm rounds the product down, so half a unit more keeps it from losing one.
        "mlp_ratio": (config["intermediate_size"] + 0.5) / config["hidden_size"],
        "norm_eps": config.get("layer_norm_eps", 1e-12),
    }
    fields |= {"tile_px": side_px, "input_px": side_px, "architecture_options": options}
    weights = to_timm_layout(rename_keys(weights, {r"^classifier\.": "head."}))
    return ExternalModel(Checkpoint.from_weights(weights), "vit_base_patch16_224", [], fields)


def _require_supported(config: dict[str, Any]) -> None:
    if (model_type := config["model_type"]) not in _REQUIRED_SETTINGS or "auto_map" in config:
        raise ValueError(
            f"it describes a {model_type} model, and of Transformers' classifiers only the "
            "standard ViT and ResNet are supported; `train --encoder` fits a head on a DINOv2"
        )
    if config.get("problem_type") not in (None, "single_label_classification"):
        raise ValueError(f"its problem_type is {config['problem_type']}, which is not supported")
    for name, expected in _REQUIRED_SETTINGS[model_type].items():
        if config.get(name, expected) != expected:
            raise ValueError(f"it sets {name} to {config[name]!r}, which is not supported")


def _parse_preprocessing(preprocessing: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if preprocessing.get("do_rescale") is False:
        raise ValueError("its preprocessor sets do_rescale to false, which is not supported")
    if preprocessing.get("do_normalize") is False:
        fields |= NO_NORMALIZATION
    elif "image_mean" in preprocessing:
        fields |= {"mean": preprocessing["image_mean"], "std": preprocessing["image_std"]}
    if size := preprocessing.get("size"):
        side_px = get_square_side(list(size.values()) if isinstance(size, dict) else size)
        fields |= {"tile_px": side_px, "input_px": side_px}
    if "resample" in preprocessing:
        fields["resampling"] = PILLOW_RESAMPLING[preprocessing["resample"]]
    return fields
