"""Collect samples from labeled images, which are scored once as `predict` scores them."""

from collections.abc import Sequence

from explain.ensemble import DEFAULT_THRESHOLD
from models.bundle.class_labels import BinaryLabel, ClassLabelMapping, normalize_class_name
from models.data.datasets import LabeledImage
from models.errors import ModelError, format_list
from models.finetuning.samples import LabeledSample
from slidemaps.console import ProgressBar
from slidemaps.corrections.training_set import (
    TrainingSet,
    compute_tile_budget,
    sample_top_and_random,
)
from slidemaps.images.scoring import ImageScorer


def collect_image_samples(
    training_set: TrainingSet,
    images: Sequence[LabeledImage],
    label_mapping: ClassLabelMapping,
    keeps_names: bool,
    device: str,
    progress: bool,
) -> None:
    labels = _resolve_labels(images, label_mapping)
    scorer = ImageScorer(training_set.bundles, device, DEFAULT_THRESHOLD, len(images))
    scores = scorer.score((image.path, image.mpp) for image in images)
    tile_budget = compute_tile_budget(len(images))
    with ProgressBar("images", progress) as bar:
        for done, (image, scored) in enumerate(zip(images, scores, strict=True), 1):
            if isinstance(scored, ModelError):
                raise scored
            for model, model_scores in enumerate(scored.scores):
                training_set.check_head(model, model_scores.embeddings, model_scores.logits)
            tiles = sample_top_and_random(scored.tile_probabilities.malignant, tile_budget)
            embeddings = [model_scores.embeddings[tiles] for model_scores in scored.scores]
            class_name = image.label if keeps_names else None
            label = labels[normalize_class_name(image.label)]
            training_set.samples.append(
                LabeledSample(embeddings, label, "image", class_name, image.group, str(image.path))
            )
            bar.update(done, len(images), "Scoring")
    training_set.source_images += images


def _resolve_labels(
    images: Sequence[LabeledImage], label_mapping: ClassLabelMapping
) -> dict[str, BinaryLabel]:
    labels = {
        i.label: label_mapping.get_explicit_label(i.label)
        or i.counts_as
        or label_mapping.get_label(i.label)
        for i in images
    }
    if unknown := [repr(name) for name, label in labels.items() if label is None]:
        raise ModelError(
            f"is {format_list(unknown, 5)} malignant or benign? Give each with --malignant or "
            "--benign"
        )
    return {normalize_class_name(name): label for name, label in labels.items() if label}
