"""Complete a new bundle: OOD references for a trained model, card fields for an imported one."""

import hashlib
import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from explain.heatmap_scale import add_heatmap_spec
from explain.precision.selection import add_int8_check
from explain.runtime.base import Runtime
from models.bundle.card import ModelCard, OodConfig, Palette
from models.bundle.class_labels import describe_classes
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels, iter_image_files, read_image, resize_image
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import MAX_REFERENCES, ReferenceEmbeddings
from models.bundle.stain_colors import (
    compute_color_descriptors,
    compute_color_distances,
    compute_hue_range,
    crop_context,
    sample_farthest_points,
)
from models.errors import ModelError
from models.networks.classifier import Classifier
from models.training.sampling import Folds, ImageViews
from slidemaps.modeling.bundle_writer import BundleWriter, amend_card

log = logging.getLogger(__name__)

# With fewer, most tissue would be OOD and the threshold would be noisy.
MIN_WINDOWS = 16
_THRESHOLD_PERCENTILE = 99
# Validation tissue is from the same labs as training, and another lab's lies further off.
_TOLERANCE_FACTOR = 1.25
_MIN_COLOR_THRESHOLD = 5  # in CIELAB; a lab whose few slides are alike still stains others

_MAX_SAMPLES = 640
_MAX_MEASURED_SAMPLES = 128


def add_references(
    runtime: Runtime, card: ModelCard, train_windows: Pixels, held_out: Pixels
) -> tuple[ModelCard, ReferenceEmbeddings | None]:
    if min(len(train_windows), len(held_out)) < MIN_WINDOWS:
        return card, None
    references = ReferenceEmbeddings(runtime(train_windows).embeddings)
    return _set_references(
        card, references, references.compute_distances(runtime(held_out).embeddings)
    )


def _set_references(
    card: ModelCard, references: ReferenceEmbeddings, held_out_distances: Floats
) -> tuple[ModelCard, ReferenceEmbeddings | None]:
    if not (threshold := _compute_threshold(held_out_distances)) > 0:
        return card, None
    digest = hashlib.sha256(references.to_bytes()).hexdigest()
    ood_config = OodConfig(max_distance=threshold, anchors_sha256=digest)
    return card.model_copy(update={"familiarity": ood_config}), references


def add_palette(card: ModelCard, train_windows: Pixels, held_out: Pixels) -> ModelCard:
    """Add a palette to the card. The windows must not be color-augmented."""
    if min(len(train_windows), len(held_out)) < MIN_WINDOWS:
        return card
    descriptors, others = (
        compute_color_descriptors(crop_context(card, windows))
        for windows in (train_windows, held_out)
    )
    descriptors = sample_farthest_points(descriptors)
    return _set_palette(card, descriptors, compute_color_distances(others, descriptors))


def _set_palette(card: ModelCard, descriptors: Pixels, held_out_distances: Floats) -> ModelCard:
    threshold = max(_MIN_COLOR_THRESHOLD, _compute_threshold(held_out_distances))
    palette = Palette(
        max_distance=threshold, tiles=[descriptor.tobytes().hex() for descriptor in descriptors]
    )
    return card.model_copy(update={"palette": palette})


def fit_ood_from_views(
    card: ModelCard, views: Sequence[ImageViews], folds: Folds
) -> tuple[ModelCard, ReferenceEmbeddings | None]:
    """Fit both detectors, with thresholds from each fold's distance to the other folds."""

    def sample_rows(field: str, mask: np.ndarray) -> np.ndarray:
        rows = np.concatenate(
            [getattr(image_views, field) for image_views in compress(views, mask)]
        )
        return rows[np.random.default_rng(0).permutation(len(rows))[:MAX_REFERENCES]]

    if len(sample_rows("original", np.any(folds.held_out, axis=0))) < MIN_WINDOWS:
        return card, None
    by_embedding, by_color = [], []
    for fold in folds.held_out:
        others = ReferenceEmbeddings(sample_rows("embeddings", ~fold))
        by_embedding.append(others.compute_distances(sample_rows("original", fold)))
        by_color.append(
            compute_color_distances(
                sample_rows("colors", fold), sample_farthest_points(sample_rows("colors", ~fold))
            )
        )
    descriptors = sample_farthest_points(sample_rows("colors", folds.is_fitted))
    card = _set_palette(card, descriptors, np.concatenate(by_color))
    references = ReferenceEmbeddings(sample_rows("embeddings", folds.is_fitted))
    return _set_references(card, references, np.concatenate(by_embedding))


def _compute_threshold(held_out_distances: Floats) -> float:
    return _TOLERANCE_FACTOR * float(np.percentile(held_out_distances, _THRESHOLD_PERCENTILE))


def save_imported(
    writer: BundleWriter, classifier: Classifier, card: ModelCard, samples: Path | None
) -> Bundle:
    tiles = held_out = None
    if samples is not None:
        tiles = _sample_tiles(card, samples)
        tiles, held_out = np.split(tiles, [min(_MAX_MEASURED_SAMPLES, -(-len(tiles) // 2))])
        card = card.model_copy(update={"colours": compute_hue_range(tiles)})
    card = add_heatmap_spec(classifier, card, tiles)
    if not card.heatmap.cells:
        log.warning(
            "Neither Grad-CAM nor Attention Rollout fits %s: it will classify without a heatmap.",
            card.architecture,
        )
    log.info("Classes: %s.", describe_classes(card))
    if not card.malignant_classes:
        log.warning("No class is named malignant (--malignant), so `run` will refuse this model.")
    if card.spacing_um_px is None:
        log.warning("No pixel size is known (--mpp), so `run` will refuse this model.")
    bundle = writer.save(classifier, card)
    if tiles is None or held_out is None:
        return bundle
    return amend_card(bundle, add_int8_check(bundle, tiles, held_out))


def _sample_tiles(card: ModelCard, directory: Path) -> Pixels:
    if not (files := list(iter_image_files(directory))):
        raise ModelError(f"{directory} holds no images; --samples takes a directory of tiles")
    side = (card.input_px, card.input_px)
    indices = np.random.default_rng(0).permutation(len(files))[:_MAX_SAMPLES]
    return np.stack([resize_image(card, read_image(files[index]), side) for index in indices])
