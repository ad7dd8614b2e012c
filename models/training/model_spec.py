"""Derive a new model's classes, tile size and scale from its data and training configuration."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import nn

from models.bundle.card import MAX_SIDE_PX, ModelCard, Positive
from models.bundle.class_labels import ClassLabelMapping, normalize_class_name
from models.data.datasets import LabeledImage
from models.errors import ModelError, format_validation_error
from models.importing.foundation_models import LoadedEncoder
from models.networks.classifier import (
    Classifier,
    get_normalization,
    get_training_options,
    measure_receptive_field,
    resolve_architecture,
)
from models.training.config import TrainingConfig

log = logging.getLogger(__name__)

_MAX_NATIVE_TILE_PX = 320
_DEFAULT_TILE_PX = 224
_MIN_TILE_PX = 32
_UNKNOWN_ENCODER_MPP = 1.0
_NETWORK_FIELDS = {
    "architecture", "architecture_options", "class_names", "malignant_classes", "logit_count",
    "tile_px", "spacing_um_px", "input_px", "resampling", "mean", "std", "context_px", "dense",
    "halo_px",
}  # fmt: skip


class DatasetSummary(BaseModel):
    """The statistics of a dataset that determine a new model's card."""

    classes: list[str] = Field(min_length=1, max_length=1000)
    side_px: int = Field(ge=1)  # the mode of the images' shorter sides
    mpp: Positive | None
    width_um: Positive | None


def summarize_dataset(images: Sequence[LabeledImage], config: TrainingConfig) -> DatasetSummary:
    scaled = [(image.mpp, image.size_px[0]) for image in images if image.mpp]
    if len(scaled) < len(images) and (scaled or config.tile_mpp):
        unscaled = next(image.path for image in images if not image.mpp)
        raise ModelError(f"{unscaled} has no pixel size; give --mpp, or fill the mpp column")
    return DatasetSummary(
        classes=sorted({image.label for image in images}),
        side_px=statistics.mode(min(image.size_px) for image in images),
        mpp=statistics.mode(mpp for mpp, _ in scaled) if scaled else None,
        width_um=statistics.median(mpp * width for mpp, width in scaled) if scaled else None,
    )


def create_card(
    name: str,
    architecture: str,
    data: DatasetSummary,
    config: TrainingConfig,
    label_mapping: ClassLabelMapping,
) -> ModelCard:
    tile_px = config.tile_px or _choose_tile_px(data.side_px)
    spacing_um_px = config.tile_mpp or data.mpp
    if config.whole_images and data.width_um:
        spacing_um_px = data.width_um / tile_px
    architecture, context_px = resolve_architecture(architecture), config.context_px or 0
    if (window_px := tile_px + 2 * context_px) > MAX_SIDE_PX:
        raise ModelError(f"a tile with its context is over {MAX_SIDE_PX} px; lower --context-px")
    options = get_training_options(architecture, tile_px, context_px)
    if not config.pool_patches:
        options.pop("global_pool", None)
    card = ModelCard(
        name=name,
        architecture=architecture,
        architecture_options=options,  # type: ignore[arg-type]
        tile_px=tile_px,
        context_px=context_px,
        input_px=window_px,
        spacing_um_px=spacing_um_px,
        **get_normalization(architecture),
        **_make_class_fields(data, label_mapping),
    )
    if context_px and (
        receptive_field := measure_receptive_field(Classifier(card).eval(), window_px)
    ):
        return card.model_copy(update={"dense": True, "halo_px": receptive_field.halo_px})
    return card


def create_probe_card(
    name: str,
    encoder: LoadedEncoder,
    data: DatasetSummary,
    config: TrainingConfig,
    label_mapping: ClassLabelMapping,
) -> ModelCard:
    """Return the card of a linear probe, with a field of view suited to encoder and data."""
    network, context_px = encoder.network, config.context_px or 0
    is_full_image = config.whole_images or data.mpp is None
    is_tile = data.side_px <= _MAX_NATIVE_TILE_PX
    # Downscaling a full image to the encoder's input size would blur its nuclei.
    max_px = network.side_px * (2 if is_full_image else 1)
    native_px = data.side_px if is_tile else min(data.side_px, max_px)
    tile_px = config.tile_px or max(_MIN_TILE_PX, native_px)
    spacing_um_px = config.tile_mpp or data.mpp
    if config.whole_images and data.width_um:
        spacing_um_px = data.width_um / tile_px
    elif data.mpp and not (config.tile_mpp or is_tile):
        default_mpp = encoder.tile_mpp or _UNKNOWN_ENCODER_MPP
        spacing_um_px = max(data.mpp, min(default_mpp, data.mpp * data.side_px / tile_px))
        if encoder.tile_mpp is None:
            log.warning(
                "The tile scale of %s is unknown, so tiles are cut at %.3g µm/px. Give --tile-mpp "
                "with the scale that its authors publish; for pathology that is usually 0.5.",
                encoder.record.source, spacing_um_px,
            )  # fmt: skip
    try:
        return ModelCard(
            name=name,
            architecture=network.architecture,
            encoder=encoder.record,
            tile_px=tile_px,
            context_px=context_px,
            input_px=_choose_input_px(encoder, tile_px, context_px, max_px),
            spacing_um_px=spacing_um_px,
            mean=network.mean_and_std[0],
            std=network.mean_and_std[1],
            **_make_class_fields(data, label_mapping),
        )
    except ValidationError as error:
        raise ModelError(
            f"{encoder.record.source} cannot be used so: {format_validation_error(error)}"
        ) from error


def _choose_input_px(encoder: LoadedEncoder, tile_px: int, context_px: int, max_px: int) -> int:
    """Return the size nearest the window's in which window and context are integer cells.

    A small tile is not upscaled: slides would then be read sharper than the training images.
    """
    if encoder.cell_px is None:
        return encoder.network.side_px
    window_px = tile_px + 2 * context_px
    step_px = encoder.cell_px * window_px // math.gcd(window_px, context_px)
    if step_px > 2 * max_px:
        raise ModelError(
            f"a {tile_px} px tile with {context_px} px of context is not a whole number of the "
            f"encoder's cells; make both multiples of {encoder.cell_px} px"
        )
    return step_px * max(1, round(min(window_px, max_px) / step_px))


def _make_class_fields(data: DatasetSummary, label_mapping: ClassLabelMapping) -> dict[str, Any]:
    labels = sorted(data.classes)
    malignant_classes = label_mapping.select_malignant(labels)
    if len(malignant_classes) == len(labels):
        raise ModelError(f"every class ({', '.join(labels)}) is malignant; add benign images")
    return {
        "class_names": sorted(labels, key=lambda label: label in malignant_classes),
        "malignant_classes": malignant_classes,
        "logit_count": 1 if len(labels) == 2 else len(labels),
    }


def create_warm_start_card(name: str, start: ModelCard, data: DatasetSummary) -> ModelCard:
    """Return a card that inherits the network, classes and field of view of `start`."""
    if set(map(normalize_class_name, data.classes)) != set(
        map(normalize_class_name, start.class_names)
    ):
        raise ModelError(
            f"{start.name} has the classes {', '.join(start.class_names)}, but the data has "
            f"{', '.join(data.classes)}; rename them, or leave out --start-from"
        )
    if start.field_um and data.mpp is None:
        raise ModelError(f"{start.name} has a scale, so the data needs one too; give --mpp")
    return ModelCard(name=name, **start.model_dump(include=_NETWORK_FIELDS))


def _choose_tile_px(side_px: int) -> int:
    """Return the image size rounded down to 16 px if the images are tiles, else the default."""
    return (
        max(_MIN_TILE_PX, side_px // 16 * 16)
        if side_px <= _MAX_NATIVE_TILE_PX
        else _DEFAULT_TILE_PX
    )


def initialize_classifier(card: ModelCard, config: TrainingConfig, resuming: bool) -> Classifier:
    torch.manual_seed(config.seed)
    classifier = Classifier(card, pretrained=not (config.from_scratch or resuming))
    if config.from_scratch:
        for layer in classifier.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
    return classifier
