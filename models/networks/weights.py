"""Load a bundle's network, and save a network as a bundle. Neither ever pickles."""

from pathlib import Path

import safetensors.torch
from torch import nn

from models.bundle.card import ModelCard
from models.bundle.loader import WEIGHTS_FILE, Bundle, resolve_encoder_weights
from models.bundle.reference_embeddings import ReferenceEmbeddings
from models.bundle.writer import write_bundle
from models.errors import ModelError
from models.networks.classifier import Classifier
from models.networks.frozen_encoder import create_frozen_classifier, read_encoder_weights


def load_classifier(bundle: Bundle) -> Classifier:
    card = bundle.card
    if card.encoder:
        weights = read_encoder_weights(resolve_encoder_weights(bundle), card.architecture)
        classifier = create_frozen_classifier(card, weights)
    else:
        classifier = Classifier(card)
    try:
        _get_stored_module(classifier, card).load_state_dict(
            safetensors.torch.load_file(bundle.directory / WEIGHTS_FILE)
        )
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise ModelError(
            f"the bundle {bundle.directory} is damaged: its weights do not fit "
            f"{bundle.card.architecture}"
        ) from error
    return classifier.eval()


def _get_stored_module(classifier: Classifier, card: ModelCard) -> nn.Module:
    """Return the module that a bundle stores: only the head if the encoder is frozen."""
    network = classifier.network
    return nn.ModuleDict({"head": network.get_classifier()}) if card.encoder else network


def save_bundle(
    directory: Path,
    classifier: Classifier,
    card: ModelCard,
    half: bool = False,
    references: ReferenceEmbeddings | None = None,
) -> Bundle:
    """Save the classifier as a bundle in an empty directory."""
    tensors = {
        name: (tensor.half() if half and tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in _get_stored_module(classifier, card).state_dict().items()
    }
    return write_bundle(directory, safetensors.torch.save(tensors), card, references)
