"""Tiny models with reference embeddings."""

import hashlib

import numpy as np

from explain.runtime_factory import open_runtime
from models.bundle.card import ConfidentRanges, OodConfig
from models.bundle.linear_head import split_weights
from models.bundle.loader import WEIGHTS_FILE, open_bundle
from models.bundle.reference_embeddings import ReferenceEmbeddings
from models.bundle.writer import write_bundle
from models.finetuning.head import Head, read_head, serialize_with_head
from tests.support import slides

CONFIDENT_RANGES = ConfidentRanges(benign_up_to=0.1, malignant_from=0.9)


def copy_with_references(bundle_directory, output_directory, colors):
    """Copy a bundle, adding embeddings of tiles of `colors`. The compiled graph is reused."""
    bundle, rng = open_bundle(bundle_directory), np.random.default_rng(0)
    shades = np.repeat(colors, 48, axis=0) + rng.normal(0, 6, (48 * len(colors), 3))
    tiles = [
        slides.paint_box(slides.make_background(96, 96), (0, 0, 96, 96), shade) for shade in shades
    ]
    reference_embeddings = ReferenceEmbeddings(open_runtime(bundle, "cpu", 1)(tiles).embeddings)
    digest = hashlib.sha256(reference_embeddings.to_bytes()).hexdigest()
    overrides = {
        "familiarity": OodConfig(max_distance=0.05, anchors_sha256=digest),
        "sure": CONFIDENT_RANGES,
    }
    weights = (bundle.directory / WEIGHTS_FILE).read_bytes()
    return write_bundle(
        output_directory, weights, bundle.card.model_copy(update=overrides), reference_embeddings
    ).directory


def save_with_random_head(bundle, directory):
    """Save the bundle's encoder under a random head with three classes."""
    classes = {"class_names": ["fat", "stroma", "invasive"], "malignant_classes": ["invasive"]}
    card = bundle.card.model_copy(update=classes | {"name": "new-head", "logit_count": 3})
    base = read_head(bundle, np.empty((0, split_weights(bundle).head.weights.shape[1])))
    rows = np.random.default_rng(0).standard_normal((3, base.weights.shape[1] + 1), np.float32)
    head = Head(card, base.layer, rows[:, 1:], rows[:, 0])
    return write_bundle(directory, serialize_with_head(bundle, head), card, None)
