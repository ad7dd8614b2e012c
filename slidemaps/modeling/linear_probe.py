"""`train --encoder`: embed the images once, and fit a head on the embeddings."""

import logging
from dataclasses import replace

import numpy as np
import torch

from explain.heatmap_scale import add_heatmap_spec
from explain.methods.explainers import make_probe_tiles
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats
from models.bundle.stain_colors import compute_hue_range
from models.devices import resolve_device
from models.errors import ModelError
from models.importing.foundation_models import LoadedEncoder
from models.networks.classifier import Classifier
from models.networks.frozen_encoder import create_frozen_classifier
from models.training.config import TrainingConfig
from models.training.linear_probe import choose_folds, fit_head
from models.training.sampling import ImageSet, embed_views
from models.training.trainer import get_autocast_dtype
from slidemaps.console import ProgressBar
from slidemaps.modeling.finalization import fit_ood_from_views
from slidemaps.modeling.training import SplitData, TrainingJob, save_trained

log = logging.getLogger(__name__)

_PIXELS_FOR_HEATMAP_SCALE = 24 * 224**2


def train_head(
    job: TrainingJob[TrainingConfig],
    encoder: LoadedEncoder,
    data: SplitData,
    device: str,
    progress: bool,
) -> Bundle:
    config, device = job.config, resolve_device(device)
    card = job.create_card(data, encoder)
    _log_field_of_view(card)
    used = [image for image in data.group_by_unit() if image.split != "test"]
    images = ImageSet(used, card, config.whole_images)
    folds = choose_folds(images, config.seed)
    classifier = create_frozen_classifier(card, encoder.weights)
    _require_linear_head(classifier, card)
    with job.writer.lock_work_directory():
        runtime = TorchRuntime(classifier, card, device)
        if device == "cpu" and get_autocast_dtype(torch.device(device)):
            runtime = (
                runtime.to_half_precision()
            )  # twice as fast, with errors far below the views' spread

        def embed_windows(windows: Pixels) -> Floats:
            if not np.isfinite(embeddings := runtime(windows).embeddings).all():
                raise ModelError(
                    f"{encoder.record.source} gave embeddings that are not numbers; is it damaged?"
                )
            return embeddings

        with ProgressBar("images", progress) as bar:
            views = embed_views(images, config, embed_windows, bar.update)
        head, card = fit_head(images, views, folds, config)
        _set_head(classifier.cpu(), head)
        samples = images.sample_tiles()
        card = card.model_copy(update={"colours": compute_hue_range(samples)})
        sample_count = max(1, _PIXELS_FOR_HEATMAP_SCALE // card.input_px**2)
        card = add_heatmap_spec(classifier, card, samples[:sample_count])
        card, references = fit_ood_from_views(card, views, folds)
        if folds.is_fitted.all():  # so that `evaluate` never takes them for held out
            merged = [replace(i, split="train") if i.split == "valid" else i for i in data.images]
            data = replace(data, images=merged)
        return save_trained(job.writer, classifier, card, config, data, references=references)


def _log_field_of_view(card: ModelCard) -> None:
    assert card.encoder is not None
    view = f"tiles of {card.field_um:.4g} µm" if card.field_um else "whole images"
    log.info(
        "Fitting a head on %s (licence: %s), which sees %s at %d px.",
        card.encoder.source, card.encoder.licence, view, card.tile_input_px,
    )  # fmt: skip


def _require_linear_head(classifier: Classifier, card: ModelCard) -> None:
    """Check that the network applies one linear layer to the embeddings that are fitted on."""
    feature_count = classifier.network.get_classifier().weight[0].numel()
    probe_weights = np.random.default_rng(0).normal(size=(card.logit_count, feature_count))
    _set_head(classifier, LinearHead(probe_weights, probe_weights[:, 0]))
    features = classifier.encode(make_probe_tiles(card, 1))
    embeddings, logits = classifier.embed(features).numpy(), classifier.head(features).numpy()
    if embeddings.shape[1] != feature_count or not np.allclose(
        embeddings @ probe_weights.T + probe_weights[:, 0], logits, rtol=1e-2, atol=1e-2
    ):
        raise ModelError(
            f"{card.architecture} cannot be an encoder, since its head is not one linear layer on "
            "its pooled features; train it with --arch"
        )


def _set_head(classifier: Classifier, head: LinearHead) -> None:
    layer = classifier.network.get_classifier()
    layer.weight.copy_(torch.from_numpy(head.weights).view_as(layer.weight))
    layer.bias.copy_(torch.from_numpy(head.bias))
