"""Train a model on local data: load and split the images, build the card, and save the bundle.

Federated training and linear probing share the steps before and after the training loop.
"""

import contextlib
import logging
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from explain.heatmap_scale import add_heatmap_spec
from explain.precision.selection import CHECKED_TILES, add_int8_check
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.card import ModelCard
from models.bundle.class_labels import ClassLabelMapping, describe_classes
from models.bundle.limitations import get_chance_warnings
from models.bundle.loader import Bundle, ModelSource, derive_model_name, find_bundles
from models.bundle.reference_embeddings import MAX_REFERENCES, ReferenceEmbeddings
from models.bundle.stain_colors import compute_hue_range
from models.data.datasets import (
    LabeledImage,
    SplitUnit,
    find_labeled_images,
    get_split_unit,
    validate_images,
)
from models.data.splits import assign_splits, require_every_class
from models.devices import resolve_device
from models.errors import ModelError, format_validation_error
from models.importing.foundation_models import LoadedEncoder
from models.networks.classifier import Classifier, resolve_architecture
from models.training.config import CentralConfig, TrainingConfig
from models.training.model_spec import (
    DatasetSummary,
    create_card,
    create_probe_card,
    create_warm_start_card,
    summarize_dataset,
)
from models.training.runner import discard_checkpoint, fit_classifier
from models.training.sampling import ImageSet
from slidemaps.console import ProgressBar
from slidemaps.errors import UsageError
from slidemaps.modeling.bundle_writer import BundleWriter, amend_card
from slidemaps.modeling.finalization import MIN_WINDOWS, add_palette, add_references
from slidemaps.modeling.provenance import (
    TrainingRecord,
    find_previous_splits,
    read_training_records,
)
from slidemaps.output_directory import PathLike

log = logging.getLogger(__name__)

_SHARED_SLIDES = (
    "Too few slides to hold any out: validation and test tiles come from training slides, "
    "so their figures are flattered."
)
_LIMITS_BY_UNIT: dict[SplitUnit, list[str]] = {
    "patient": [],
    "slide": [
        "Split by slide: if a patient has several, validation and test figures are flattered."
    ],
    "image": [
        "Split by image: if images share a patient, validation and test figures are flattered."
    ],
}

_DEFAULT_ARCHITECTURE = "resnet18"
_ABOUT_FIELDS = {"tissue", "training_data", "limits", "licence"}

_REFERENCE_PIXELS = 512 * 224**2


@dataclass(frozen=True)
class SplitData:
    images: list[LabeledImage]
    unit: SplitUnit  # the grouping level that no two splits have in common
    limits: list[str]  # limitations for the card

    @classmethod
    def from_images(cls, images: list[LabeledImage]) -> "SplitData":
        unit = get_split_unit(images)
        return cls(images, unit, _LIMITS_BY_UNIT[unit])

    @property
    def description(self) -> str:
        """Counts for the card. It omits the directory name, which may identify a patient."""
        patients = len({image.group for image in self.images if image.patient})
        return f"{len(self.images):,} images" + (f" from {patients} patients" if patients else "")

    def group_by_unit(self) -> list[LabeledImage]:
        if self.limits != [_SHARED_SLIDES]:
            return self.images
        return [replace(image, slide=None) for image in self.images]


def split_for_training(
    images: list[LabeledImage], config: TrainingConfig, previous: Sequence[TrainingRecord] = ()
) -> SplitData:
    """Split the images, keeping the training data of `previous` out of the test set if possible."""

    def split_images(images: list[LabeledImage]) -> list[LabeledImage]:
        assigned = assign_splits(images, config.split_shares, config.seed)
        require_every_class(assigned)
        return assigned

    if any(previous_splits := find_previous_splits(images, previous)):
        with contextlib.suppress(ModelError):
            pairs = zip(images, previous_splits, strict=True)
            return SplitData.from_images(
                split_images(
                    [replace(i, split=i.split or previous_split) for i, previous_split in pairs]
                )
            )
    try:
        return SplitData.from_images(split_images(images))
    except ModelError:
        if any(image.patient for image in images) or not any(image.slide for image in images):
            raise
    by_image = zip(
        images, split_images([replace(image, slide=None) for image in images]), strict=True
    )
    return SplitData([replace(a, split=b.split) for a, b in by_image], "image", [_SHARED_SLIDES])


class TrainingJob[Kind: TrainingConfig]:
    """The options of a training run, validated on construction, before any work is done."""

    def __init__(
        self,
        out: PathLike,
        overwrite: bool,
        config: Kind,
        architecture: str | None,
        label_mapping: ClassLabelMapping,
        tissue: str | None,
        about: PathLike | None,
        inputs: Sequence[Path] = (),
        start_from: ModelSource | None = None,
    ) -> None:
        self.writer, self.overwrite, self.config = (
            BundleWriter(out, overwrite, inputs),
            overwrite,
            config,
        )
        self._architecture, self._label_mapping = (
            resolve_architecture(architecture or _DEFAULT_ARCHITECTURE),
            label_mapping,
        )
        self.about = _read_about(about) | ({"tissue": tissue} if tissue else {})
        has_model_options = bool(architecture or label_mapping.malignant or label_mapping.benign)
        self.start = (
            None
            if start_from is None
            else _load_start_bundle(start_from, has_model_options, config)
        )
        self.previous_trainings = read_training_records(self.start) if self.start else []

    def load_data(self, data: Path, mpp: float | None) -> SplitData:
        images = validate_images(find_labeled_images(data, mpp))
        self._label_mapping = self._label_mapping.merge_declared(
            {image.label: image.counts_as for image in images}
        )
        return split_for_training(images, self.config, self.previous_trainings)

    def create_base_card(
        self, summary: DatasetSummary, encoder: LoadedEncoder | None = None
    ) -> ModelCard:
        name = derive_model_name(self.writer.path)
        if self.start:
            return create_warm_start_card(name, self.start.card, summary)
        if encoder:
            return create_probe_card(name, encoder, summary, self.config, self._label_mapping)
        card = create_card(name, self._architecture, summary, self.config, self._label_mapping)
        if card.context_px:  # fail early if the context does not fit the heatmap's cells
            add_heatmap_spec(Classifier(card), card, None)
        return card

    def create_card(self, data: SplitData, encoder: LoadedEncoder | None = None) -> ModelCard:
        sources = [data.description, *(self.start.card.training_data if self.start else [])]
        card = self.create_base_card(summarize_dataset(data.images, self.config), encoder)
        return self.annotate_card(card.model_copy(update={"training_data": sources}), data.limits)

    def annotate_card(self, card: ModelCard, limits: Sequence[str] = ()) -> ModelCard:
        """Add the `--about` fields and `limits` to the card, and log the model's restrictions."""
        log.info("Classes: %s.", describe_classes(card))
        if not card.malignant_classes:
            log.warning(
                "No class is known to be malignant, so `run` will refuse this model. To map slides "
                "with it, stop now and name the malignant classes with --malignant."
            )
        if card.spacing_um_px is None:
            log.warning(
                "No pixel size is known (--mpp), so this model will serve `predict` and "
                "`evaluate`, not `run`."
            )
        for limit in limits:
            log.warning("%s", limit)
        try:
            card = ModelCard.model_validate(card.model_dump() | self.about)
        except ValidationError as error:
            raise ModelError(f"--about is not valid: {format_validation_error(error)}") from error
        return card.model_copy(update={"limits": [*card.limits, *limits]})


def save_trained(
    writer: BundleWriter,
    classifier: Classifier,
    card: ModelCard,
    config: TrainingConfig,
    data: SplitData | None,
    previous: Sequence[TrainingRecord] = (),
    image_sets: tuple[ImageSet, ImageSet] | None = None,
    references: ReferenceEmbeddings | None = None,
) -> Bundle:
    """Save the bundle, with int8 if it passes validation. A coordinator has no `data` for that."""
    for warning in get_chance_warnings(card):
        log.warning("%s Check the labels, or train on more images or for longer.", warning)
    if data is None:
        return writer.save(classifier, card, config.half_weights)
    card = card.model_copy(update={"training": card.training | {"split_unit": data.unit}})
    trainings = [TrainingRecord.from_images(data.images, data.unit), *previous]
    bundle = writer.save(classifier, card, config.half_weights, trainings, references)
    writer.write_splits(data.images)
    if card.encoder:  # the check would take longer than all of the training
        return bundle
    train, valid = image_sets or ImageSet.from_splits(data.images, card, config.whole_images)
    if not (len(train) and len(valid)):
        return bundle
    return amend_card(
        bundle, add_int8_check(bundle, train.sample_tiles(), valid.sample_tiles(CHECKED_TILES))
    )


def _read_about(path: PathLike | None) -> dict[str, Any]:
    try:
        fields = tomllib.loads(Path(path).read_text("utf-8-sig")) if path else {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid TOML: {error}") from error
    if unknown := fields.keys() - _ABOUT_FIELDS:
        raise ModelError(
            f"{path} has {min(unknown)!r}; it may give {', '.join(sorted(_ABOUT_FIELDS))}"
        )
    return fields


def _load_start_bundle(
    source: ModelSource, has_model_options: bool, config: TrainingConfig
) -> Bundle:
    start, *others = find_bundles(source)
    if others:
        raise UsageError(f"--start-from takes one model, such as {start.card.name}")
    is_same_size = config.tile_px in (None, start.card.tile_px)
    is_same_scale = config.tile_mpp in (None, start.card.spacing_um_px)
    is_same_context = config.context_px in (None, start.card.context_px)
    is_same_view = is_same_size and is_same_scale and is_same_context
    if has_model_options or config.from_scratch or not is_same_view:
        raise UsageError(
            "--start-from keeps that model's architecture, classes and tiles; leave out --arch, "
            "--malignant, --benign, --tile-px, --tile-mpp, --context-px and --from-scratch"
        )
    return start


def train_centrally(
    job: TrainingJob[CentralConfig], data: SplitData, device: str, progress: bool
) -> Bundle:
    config, device = job.config, resolve_device(device)
    image_sets = ImageSet.from_splits(
        data.group_by_unit(), job.create_card(data), config.whole_images
    )
    with job.writer.lock_work_directory() as work_directory:
        with ProgressBar("batches", progress) as bar:
            classifier, card = fit_classifier(
                *image_sets, config, work_directory, device, job.start, job.overwrite, bar.update
            )
        card = card.model_copy(update={"colours": compute_hue_range(image_sets[0].sample_tiles())})
        card = add_heatmap_spec(classifier, card, image_sets[1].sample_tiles())
        reference_count = min(
            MAX_REFERENCES, max(MIN_WINDOWS, _REFERENCE_PIXELS // card.input_px**2)
        )
        samples = [image_set.sample_tiles(reference_count) for image_set in image_sets]
        card, references = add_references(TorchRuntime(classifier, card), card, *samples)
        card = add_palette(card, *samples)
        bundle = save_trained(
            job.writer,
            classifier,
            card,
            config,
            data,
            job.previous_trainings,
            image_sets,
            references,
        )
        discard_checkpoint(work_directory)
    return bundle
