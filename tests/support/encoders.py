"""Small versions of published encoders, built by their own libraries, and a fake hub cache.

Apart from the size, each config has exactly the keys of the published one.
"""

import json

import huggingface_hub
import safetensors.torch
import timm
import torch
from timm.layers import SwiGLUPacked
from torch import nn

from models.bundle.class_labels import ClassLabelMapping
from models.importing.foundation_models import open_encoder
from models.networks.frozen_encoder import create_frozen_classifier
from models.training.config import TrainingConfig
from models.training.model_spec import DatasetSummary, create_probe_card

COMMIT = "0123456789abcdef0123456789abcdef01234567"
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SMALL_VIT_ARGUMENTS = {"embed_dim": 48, "depth": 2, "num_heads": 3}
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}


def randomize_weights(network):
    """Randomize every weight: LayerScale and biases start near zero, which hides errors."""
    generator = torch.Generator().manual_seed(0)
    for weights in network.requires_grad_(False).parameters():
        std = 0.3 if weights.ndim in (1, 3) else weights[0].numel() ** -0.5
        weights += std * torch.randn(weights.shape, generator=generator)
    return network.eval()


def save_timm(
    directory,
    architecture,
    config_arguments,
    extra_arguments=None,
    side_px=224,
    file="model.safetensors",
):
    """Save a timm model. `extra_arguments` are used to build it but omitted from its config."""
    network = randomize_weights(
        timm.create_model(architecture, num_classes=0, **config_arguments, **extra_arguments or {})
    )
    settings = {"input_size": [3, side_px, side_px], "mean": IMAGENET[0], "std": IMAGENET[1]}
    config = {
        "architecture": architecture,
        "model_args": config_arguments,
        "pretrained_cfg": settings,
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save = torch.save if file.endswith(".bin") else safetensors.torch.save_file
    save(network.state_dict(), directory / file)
    return network


def save_transformers(directory, model_type, **settings):
    import transformers

    small_config = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.AutoConfig.for_model(model_type, **small_config | settings)
    network = randomize_weights(transformers.AutoModel.from_config(config))
    network.save_pretrained(directory)
    return network


def save_tiny_encoder(directory):
    """Save Virchow2's architecture for 28 px tiles."""
    config_arguments = SMALL_VIT_ARGUMENTS | {
        "img_size": 28,
        "reg_tokens": 4,
        "mlp_ratio": 5.3375,
        "global_pool": "",
    }
    return save_timm(
        directory, "vit_huge_patch14_224", config_arguments, SWIGLU | {"init_values": 1e-5}
    )


def use_offline_hub(monkeypatch, cache):
    for name, value in {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))


def create_hub_snapshot(cache, hub_id):
    repository = cache / f"models--{hub_id.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def make_head_card(encoder, side_px=224, mpp=0.5, **settings):
    data = DatasetSummary(
        classes=["benign", "malignant"], side_px=side_px, mpp=mpp, width_um=mpp and mpp * side_px
    )
    return create_probe_card("head", encoder, data, TrainingConfig(**settings), ClassLabelMapping())


def load_test_encoder(source, side_px=224):
    """Return the encoder's classifier, with a random head, and its card."""
    encoder = open_encoder(source)
    card = make_head_card(encoder, side_px)
    classifier = create_frozen_classifier(card, encoder.weights)
    randomize_weights(classifier.network.get_classifier())
    return classifier, card
