"""Convert a third-party model: find its files, match an architecture, and build its model card."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from models.bundle.card import ModelCard
from models.bundle.class_labels import ClassLabelMapping, normalize_class_name
from models.bundle.hub import download_snapshot, is_hub_id
from models.bundle.loader import ModelSource
from models.errors import ModelError, format_validation_error
from models.importing.formats import (
    NO_NORMALIZATION,
    RESNETS,
    ExternalModel,
    apply_default_normalization,
    check_normalization,
    fold_input_transform,
    iter_architectures,
    parse_config,
    parse_tiatoolbox_model,
    split_transform_input,
)
from models.importing.matching import (
    KeyConverter,
    Match,
    find_matches,
    read_checkpoint,
    select_match,
)
from models.importing.transformers_format import parse_transformers_model
from models.networks.classifier import Classifier, get_size_options
from models.networks.state_dict import Weights

log = logging.getLogger(__name__)

_CONFIG_FILE, _PREPROCESSING_FILE = "config.json", "preprocessor_config.json"
_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]

_REQUIRED_FIELDS = {"class_names": "--classes, in the order of its outputs", "tile_px": "--tile-px"}


def read_external_model(source: ModelSource, weights_key: str | None) -> ExternalModel:
    path = Path(source)
    if not path.exists():
        if not is_hub_id(source):
            raise ModelError(
                f"{source} does not exist; give a directory, a weights file or a Hugging Face id"
            )
        path = download_snapshot(str(source), [_CONFIG_FILE, _PREPROCESSING_FILE, _WEIGHT_FILES[0]])
        if not any((path / name).exists() for name in _WEIGHT_FILES):
            path = download_snapshot(str(source), _WEIGHT_FILES[1:])
    weights_file = _find_weights_file(path) if path.is_dir() else path
    checkpoint, config_file = read_checkpoint(weights_file, weights_key), path / _CONFIG_FILE
    if not config_file.is_file():
        if checkpoint.is_from_tiatoolbox:
            return parse_tiatoolbox_model(checkpoint, weights_file.stem)
        return ExternalModel(checkpoint, fallback_architectures=RESNETS)
    try:
        config = json.loads(config_file.read_bytes())
        if "model_type" not in config or "pretrained_cfg" in config:
            return parse_config(config, checkpoint)
        preprocessing = path / _PREPROCESSING_FILE
        settings = json.loads(preprocessing.read_bytes()) if preprocessing.is_file() else {}
        return parse_transformers_model(config, settings, checkpoint.tensors)
    except KeyError as error:
        raise ModelError(
            f"{config_file} is no WSInfer, timm or Transformers config: {error} is missing"
        ) from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"{config_file} cannot be used: {error}") from error


def _find_weights_file(directory: Path) -> Path:
    for name in _WEIGHT_FILES:
        if (directory / name).is_file():
            return directory / name
    raise ModelError(
        f"{directory} has neither {' nor '.join(_WEIGHT_FILES)}; give the path of a checkpoint "
        "(TorchScript is not loaded, since it can run code)"
    )


def match_architecture(card: ModelCard, external: ExternalModel) -> tuple[ModelCard, Weights]:
    """Return the first candidate card whose network is in the checkpoint, and its weights."""
    declared = [external.architecture] if external.architecture else []
    nearest: tuple[int, str] | None = None
    for name in dict.fromkeys(declared + external.fallback_architectures):
        for candidate, convert in _iter_candidates(card, name, external):
            with torch.device("meta" if "regnet" not in candidate.architecture else "cpu"):
                network = Classifier(candidate).network
            matches = find_matches(external.checkpoint, network, convert)
            if mismatches := min((match.mismatches for match in matches), key=len):
                closest = (len(mismatches), f"the nearest is {name}, where {mismatches[0]}")
                nearest = min(nearest or closest, closest)
                continue
            if name != external.architecture:
                log.warning(
                    "Taking the network to be the standard %s, whose tensors it has. They do not "
                    "show another activation, stride or pooling: name any variant with --arch.",
                    name,
                )
            matches = [match for match in matches if not match.mismatches]
            selected = select_match(external.checkpoint, matches)
            return _record_selection(candidate, selected, matches), selected.weights
    if nearest is None or (
        declared and not any(iter_architectures(declared[0], external.checkpoint))
    ):
        raise ModelError(
            f"the architecture {external.architecture!r} is not supported: it is no network of "
            "timm, torchvision, TIAToolbox or WSInfer that slidemaps can build"
        )
    raise ModelError(
        f"the weights fit no known architecture with {len(card.class_names)} classes at "
        f"{card.input_px} px ({nearest[1]}); they need other options, or their network was "
        "altered, which is not supported"
    )


def _record_selection(card: ModelCard, selected: Match, matches: Sequence[Match]) -> ModelCard:
    """Log what was assumed about the checkpoint, and add it to the card's limits."""
    limits = []
    if other_keys := sorted({match.root_key for match in matches} - {selected.root_key}):
        limits.append(
            f"Its checkpoint has several sets of weights: `{selected.root_key}` was imported, not "
            f"`{'`, `'.join(other_keys)}`."
        )
        log.warning("%s Use --weights-key to choose another.", limits[-1])
    elif selected.root_key:
        log.info("Importing the weights under `%s`.", selected.root_key)
    if selected.has_separate_head:
        limits.append(
            "Its checkpoint has a separate backbone and head, and the pooling between them is "
            f"assumed to be that of {card.architecture}."
        )
        log.warning("%s", limits[-1])
    return card.model_copy(update={"limits": [*card.limits, *limits]})


def _iter_candidates(
    card: ModelCard, name: str, external: ExternalModel
) -> Iterator[tuple[ModelCard, KeyConverter]]:
    # One logit can stand for two classes.
    logit_counts = [2, 1] if card.logit_count == 2 else [card.logit_count]
    pools_patches = any(key.endswith("fc_norm.weight") for key in external.checkpoint.tensors)
    # A timm config may keep the size of pretraining, which a ViT's tensors then contradict.
    sides_px = dict.fromkeys(
        [card.input_px, card.tile_px if external.is_from_timm else card.input_px]
    )
    for (architecture, convert), input_px in product(
        iter_architectures(name, external.checkpoint), sides_px
    ):
        options = get_size_options(architecture, input_px)
        if pools_patches:
            options["global_pool"] = "avg"
        for logit_count in logit_counts:
            changes = {
                "architecture": architecture,
                "architecture_options": options | card.architecture_options,
                "logit_count": logit_count,
                "input_px": input_px,
            }
            yield card.model_copy(update=changes), convert


def convert_model(
    source: ModelSource,
    architecture: str | None,
    label_mapping: ClassLabelMapping,
    overrides: dict[str, Any],
    weights_key: str | None = None,
) -> tuple[Classifier, ModelCard]:
    """Return the classifier and its card. Card fields in `overrides` replace the model's own."""
    overrides = {name: value for name, value in overrides.items() if value}
    check_normalization(overrides)
    external, transforms_input = read_external_model(source, weights_key), None
    if architecture:
        name, transforms_input = split_transform_input(architecture)
        external = replace(external, architecture=name, fallback_architectures=[])
    _require_same_order(
        external.card_fields.get("class_names", []), overrides.get("class_names", [])
    )

    fields = external.card_fields | overrides
    card, weights = match_architecture(_create_draft_card(source, fields, label_mapping), external)
    if "mean" not in fields:
        card = apply_default_normalization(card, external)
    card = fold_input_transform(card, external, transforms_input)
    if weights_key:
        limit = f"Only `{weights_key}` of its checkpoint was imported."
        card = card.model_copy(update={"limits": [*card.limits, limit]})
    _warn_assumptions(card, external)
    classifier = Classifier(card)
    classifier.network.load_state_dict(weights, strict=False)  # batch counters may be missing
    return classifier.eval(), card


def _require_same_order(model_classes: Sequence[str], requested: Sequence[str]) -> None:
    """Allow --classes to rename the outputs, but not to reorder them, which would swap them."""
    model_keys = [normalize_class_name(str(name)) for name in model_classes]
    for index, name in enumerate(requested):
        if (
            normalize_class_name(name) in model_keys
            and model_keys.index(normalize_class_name(name)) != index
        ):
            raise ModelError(
                f"--classes moves {name!r}: the model's outputs are "
                f"{', '.join(map(str, model_classes))}, in that order; keep the order, or leave "
                "--classes out"
            )


def _create_draft_card(
    source: ModelSource, fields: dict[str, Any], label_mapping: ClassLabelMapping
) -> ModelCard:
    """Build the card without its architecture, which is determined from the weights."""
    for field, option in _REQUIRED_FIELDS.items():
        if field not in fields:
            raise ModelError(
                f"{source} does not state its {field.replace('_', ' ')}; give {option}"
            )
    defaults = {
        "input_px": fields["tile_px"],
        "spacing_um_px": None,
        "logit_count": len(fields["class_names"]),
    }
    fixed_fields = {
        "architecture": "unknown",
        "malignant_classes": label_mapping.select_malignant(map(str, fields["class_names"])),
        "limits": ["Imported: slidemaps has not calibrated its probabilities."],
    }
    try:
        return ModelCard.model_validate({**NO_NORMALIZATION, **defaults, **fields, **fixed_fields})
    except ValidationError as error:
        raise ModelError(f"cannot import {source}: {format_validation_error(error)}") from error


def _warn_assumptions(card: ModelCard, external: ExternalModel) -> None:
    if card.logit_count == 1 and "logit_count" not in external.card_fields:
        log.warning(
            "It has one output, taken as the logit of the second class, %s.", card.class_names[1]
        )
    if external.is_from_timm and card.tile_px != card.input_px:
        log.warning(
            "Its config resizes tiles to %d px. If it was trained at %d, import its weights file "
            "alone.",
            card.input_px,
            card.tile_px,
        )
    if external.crop_fraction != 1:
        # Most configs inherit the crop from ImageNet, whatever the fine-tuning did.
        log.warning(
            "Its config keeps the central %g%% of an image, but tiles are scored whole. If it was "
            "validated with that crop, give that fraction of its images' side as --tile-px.",
            100 * external.crop_fraction,
        )
