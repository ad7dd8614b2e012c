"""Resolve `--encoder` to a frozen encoder's weights and the timm arguments that build it."""

import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import timm

from models.bundle.card import Encoder, EncoderFile, EncoderOption, OptionValue
from models.bundle.hub import download_snapshot, is_hub_id, select_cached_id
from models.bundle.loader import hash_file_cached
from models.bundle.registry import (
    HALF_MEAN_STD,
    IMAGENET,
    NAMED_ENCODERS,
    NamedEncoder,
    RgbValues,
    get_named_encoder,
    identify_local_encoder,
)
from models.errors import ModelError
from models.importing.formats import TIMM_TRAINING_ARGUMENTS, get_square_side
from models.networks.classifier import get_size_options, is_class_token_vit
from models.networks.frozen_encoder import read_encoder_weights
from models.networks.state_dict import TRANSFORMERS_PREFIX, Weights

log = logging.getLogger(__name__)

Options = dict[EncoderOption, OptionValue]
Config = dict[str, Any]

# Default normalization and LayerNorm epsilon per transformers model type.
_TRANSFORMERS_DEFAULTS = {
    "vit": (HALF_MEAN_STD, 1e-12),
    "dinov2": (IMAGENET, 1e-6),
    "dinov2_with_registers": (IMAGENET, 1e-6),
}
_TIMM_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}

_CONFIG_FILE, _PREPROCESSING_FILE = "config.json", "preprocessor_config.json"
_WEIGHT_FILES: tuple[EncoderFile, ...] = get_args(EncoderFile)
# DINOv2 and its descendants state the 518 px of their last epochs, and are used at 224 px.
_MAX_DEFAULT_SIDE_PX, _DEFAULT_SIDE_PX = 448, 224
_CNN_STRIDE_PX = 32
_VIT_TENSORS = {"pos_embed", "patch_embed.proj.weight", "blocks.0.attn.qkv.weight"}


class NetworkSpec(NamedTuple):
    architecture: str
    options: Options
    side_px: int
    mean_and_std: tuple[RgbValues, RgbValues]
    has_normalization: bool = True
    licence: str | None = None


def parse_network_spec(config: Config, preprocessing: Config) -> NetworkSpec:
    """Parse config.json and preprocessor_config.json. Invalid input raises a built-in error."""
    if "auto_map" in config:
        raise ValueError("its network is defined by its own code, which slidemaps never runs")
    if "architecture" in config:
        network = _parse_timm_config(config)
    elif "model_type" in config:
        network = _parse_transformers_config(config, preprocessing)
    else:
        raise ValueError("it is the config of neither a timm nor a transformers model")
    for name, value in network.options.items():
        if name not in get_args(EncoderOption) or not isinstance(value, OptionValue):
            raise ValueError(f"its config sets {name} to {value!r:.40}, which is not supported")
    return network


def _parse_timm_config(config: Config) -> NetworkSpec:
    architecture, settings = config["architecture"], config.get("pretrained_cfg", config)
    if not timm.is_model(architecture):
        raise ValueError(f"timm {timm.__version__} has no network {architecture!r}")
    arguments = dict(config.get("model_args") or {})
    side_px = get_square_side(arguments.pop("img_size", None) or settings["input_size"][-2:])
    options = {name: v for name, v in arguments.items() if name not in TIMM_TRAINING_ARGUMENTS}
    if options.get("global_pool") == "":  # it gives all its tokens, as Virchow does
        options["global_pool"] = "token_avg"
    options = {name: value for name, value in options.items() if value is not None}
    mean_and_std = settings["mean"], settings["std"]
    return NetworkSpec(
        architecture, options, side_px, mean_and_std, licence=settings.get("license")
    )


def _parse_transformers_config(config: Config, preprocessing: Config) -> NetworkSpec:
    if (model_type := config["model_type"]) not in _TRANSFORMERS_DEFAULTS:
        raise ValueError(
            f"it is a {model_type} model, and of transformers' models only ViT and DINOv2 are "
            "supported"
        )
    mean_and_std, norm_eps = _TRANSFORMERS_DEFAULTS[model_type]
    activation = str(config.get("hidden_act", "gelu"))
    options: Options = {
        "patch_size": get_square_side(config["patch_size"]),
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _TIMM_ACTIVATIONS.get(activation, activation),
        "norm_eps": config.get("layer_norm_eps", norm_eps),
    }
    if model_type == "dinov2_with_registers":
        options |= {"reg_tokens": config["num_register_tokens"], "no_embed_class": True}
    if preprocessing.get("do_normalize") is False:
        mean_and_std = ((0, 0, 0), (1, 1, 1))
    elif "image_mean" in preprocessing:
        mean_and_std = preprocessing["image_mean"], preprocessing["image_std"]
    side_px = get_square_side(config["image_size"])
    return NetworkSpec(
        TRANSFORMERS_PREFIX + model_type, options, side_px, mean_and_std, bool(preprocessing)
    )


def infer_options(weights: Weights, architecture: str) -> Options:
    """Infer from the tensors the options that the configs of UNI, Virchow and others omit.

    The number of heads cannot be inferred, so the tensors never determine the network's size.
    """
    fc1, fc2, layer_scale = (
        weights.get(f"blocks.0.{name}")
        for name in ("mlp.fc1.weight", "mlp.fc2.weight", "ls1.gamma")
    )
    options: Options = {}
    if fc1 is None or fc2 is None:
        return options
    if layer_scale is not None:
        options["init_values"] = 1e-5
    if len(fc1) == 2 * fc2.shape[1]:
        options["swiglu"] = True
    if architecture.startswith(TRANSFORMERS_PREFIX):
        # timm rounds the product down, so half a unit more keeps it from losing one.
        options["mlp_ratio"] = (len(fc1) + 0.5) / len(fc2)
    return options


@dataclass(frozen=True)
class LoadedEncoder:
    record: Encoder
    network: NetworkSpec
    weights: Weights
    tile_mpp: float | None  # None if the encoder is not in the registry

    @property
    def cell_px(self) -> int | None:
        """The side of a heatmap's cell; None if the network takes one size of input only."""
        if self.weights.keys() >= _VIT_TENSORS:
            return self.weights["patch_embed.proj.weight"].shape[-1]
        is_fixed = get_size_options(self.network.architecture, self.network.side_px)
        return None if is_fixed else _CNN_STRIDE_PX


def open_encoder(name_or_path: str | os.PathLike[str]) -> LoadedEncoder:
    """Load an encoder from a directory, short name, timm name or Hugging Face `id[@revision]`."""
    hub_id = revision = None
    if (Path(name_or_path) / _CONFIG_FILE).is_file():
        directory = Path(os.path.abspath(name_or_path))  # noqa: PTH100 (a link keeps its own name)
        if named := identify_local_encoder(directory):
            log.info("Taking %s to be a copy of %s, with its settings.", name_or_path, named.hub_id)
    else:
        hub_id, named, revision = _resolve_hub_id(os.fspath(name_or_path))
        files = [_CONFIG_FILE, _PREPROCESSING_FILE]
        directory = download_snapshot(hub_id, files, revision, _WEIGHT_FILES)
        revision = directory.name  # a snapshot is named after its commit
    source = hub_id or str(directory)
    network = _read_network_spec(source, directory, named)  # before gigabytes are downloaded
    file = _find_weights_file(source, directory, hub_id, revision)
    weights = read_encoder_weights(directory / file, network.architecture)
    options = infer_options(weights, network.architecture) | network.options
    record = Encoder(
        source=source,
        revision=revision,
        file=file,
        sha256=hash_file_cached(directory / file),
        options=options | _choose_pooling(network.architecture, options),
        licence=network.licence or "not stated",
    )
    return LoadedEncoder(record, network, weights, named.tile_mpp if named else None)


def _choose_pooling(architecture: str, options: Options) -> Options:
    """Pool the patches beside the class token, so that a new head has a term for each patch."""
    has_class_token = architecture.startswith(TRANSFORMERS_PREFIX) or is_class_token_vit(
        architecture
    )
    if (
        has_class_token
        and options.get("global_pool", "token") == "token"
        and not options.get("fc_norm")
    ):
        return {"global_pool": "token_avg"}
    return {}


def _resolve_hub_id(name_or_path: str) -> tuple[str, NamedEncoder | None, str | None]:
    """Return the Hub ID, the registry entry if there is one, and the requested revision."""
    name, _, revision = re.sub(r"^hf[-_]hub:", "", name_or_path).partition("@")
    if named := get_named_encoder(name):
        return select_cached_id([named.hub_id, *named.other_hub_ids]), named, revision or None
    if is_hub_id(name):
        return select_cached_id([name]), None, revision or None
    if Path(name_or_path).exists():
        raise ModelError(
            f"{name_or_path} is not an encoder directory: it must contain {_CONFIG_FILE}, and "
            + " or ".join(_WEIGHT_FILES)
        )
    if hub_id := _get_timm_hub_id(name):
        return hub_id, None, revision or None
    raise ModelError(
        f"there is no encoder {name_or_path!r}; give a path, a Hugging Face id, a timm name, or "
        "one of " + ", ".join(NAMED_ENCODERS)
    )


def _get_timm_hub_id(name: str) -> str | None:
    config = _get_timm_config(name)
    return config["pretrained_cfg"].get("hf_hub_id") if config else None


def _get_timm_config(name: str) -> Config | None:
    """Return the equivalent of config.json for pretrained weights that timm knows by name."""
    try:
        settings = timm.get_pretrained_cfg(name)
    except RuntimeError:  # known architecture, unknown pretrained tag
        return None
    if settings is None:
        return None
    return {"architecture": name.partition(".")[0], "pretrained_cfg": settings.to_dict()}


def _read_config(source: str, directory: Path) -> Config:
    if (directory / _CONFIG_FILE).is_file():
        return json.loads((directory / _CONFIG_FILE).read_bytes())
    # timm caches only the weights of its own models.
    if source.startswith("timm/") and (config := _get_timm_config(source.removeprefix("timm/"))):
        return config
    raise ModelError(f"{source} has no {_CONFIG_FILE}, so it is no timm or transformers model")


def _read_network_spec(source: str, directory: Path, named: NamedEncoder | None) -> NetworkSpec:
    preprocessing = directory / _PREPROCESSING_FILE
    try:
        network = parse_network_spec(
            _read_config(source, directory),
            json.loads(preprocessing.read_bytes()) if preprocessing.is_file() else {},
        )
        if network.side_px > _MAX_DEFAULT_SIDE_PX:
            network = network._replace(side_px=_DEFAULT_SIDE_PX)
    except KeyError as error:
        raise ModelError(f"the config of {source} lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"{source} cannot be used as an encoder: {error}") from error
    if named:
        pooling: Options = {"global_pool": named.global_pool} if named.global_pool else {}
        return network._replace(
            options=named.options | network.options | pooling,
            mean_and_std=named.mean_and_std,
            licence=named.licence,
        )
    if not network.has_normalization:
        log.warning(
            "%s has no %s, so its mean and std are taken to be the usual %s and %s.",
            source, _PREPROCESSING_FILE, *network.mean_and_std,
        )  # fmt: skip
    return network


def _find_weights_file(
    source: str, directory: Path, hub_id: str | None, revision: str | None
) -> EncoderFile:
    for file in _WEIGHT_FILES:
        if hub_id and not (directory / file).is_file():
            download_snapshot(hub_id, [file], revision, _WEIGHT_FILES)
        if (directory / file).is_file():
            return file
    raise ModelError(f"{source} has neither {' nor '.join(_WEIGHT_FILES)}")
