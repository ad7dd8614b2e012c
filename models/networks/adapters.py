"""Adapters that give torchvision, TIAToolbox, fastai and WSInfer networks timm's interface."""

import copy
from collections.abc import Callable

import timm
import torch
import torchvision
from torch import Tensor, nn

from models.errors import ModelError

# Their last block joins branches, so no one layer gives its number of channels.
_INCEPTION_CHANNELS = {"googlenet": 1024, "inception_v3": 2048}


def _create_torchvision_model(name: str, **options: int) -> nn.Module:
    if name not in torchvision.models.list_models(torchvision.models):
        raise ModelError(f"torchvision has no classifier {name!r}")
    if name in (*_INCEPTION_CHANNELS, "vgg16"):
        options["init_weights"] = False  # it is slow, and stored weights replace it
    if name == "googlenet":
        options["aux_logits"] = False
    return torchvision.models.get_model(name, **options)


class TorchvisionNetwork(nn.Module):
    """Split after its `features`, where Grad-CAM can look, or else before its last layer."""

    def __init__(self, name: str, logit_count: int) -> None:
        super().__init__()
        self.rest = _create_torchvision_model(name, num_classes=logit_count)
        self.features = getattr(self.rest, "features", None)
        if self.features is not None:
            self.rest.features = nn.Identity()
        self.output_fmt = "NHWC" if name.startswith("swin") else "NCHW"
        *_, self._last_name = dict(self.rest.named_children())

    def forward_features(self, images: Tensor) -> Tensor:
        if self.features is not None:
            return self.features(images)
        # A view without the last layer, since stored weights hold that under its own name.
        trunk = copy.copy(self.rest)
        trunk._modules = {**trunk._modules, self._last_name: nn.Identity()}
        return trunk(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits:
            return features.mean((1, 2)) if self.output_fmt == "NHWC" else features
        if self.features is None:
            return self.rest.get_submodule(self._last_name)(features)
        return self.rest(features.clone())  # DenseNet's head works in place

    def get_classifier(self) -> nn.Module:
        return [layer for layer in self.rest.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][
            -1
        ]

    def forward(self, images: Tensor) -> Tensor:
        return self.rest(images if self.features is None else self.features(images))


class TiaToolboxNetwork(nn.Module):
    """A torchvision backbone, average pooling and one linear layer, under TIAToolbox's names."""

    def __init__(self, name: str, logit_count: int) -> None:
        super().__init__()
        model = _create_torchvision_model(
            name, **({"aux_logits": False} if name in _INCEPTION_CHANNELS else {})
        )
        layers = list(model.children())
        self.feat_extract = getattr(model, "features", None) or nn.Sequential(
            *layers[: -3 if name in _INCEPTION_CHANNELS else -2]
        )
        last = [
            m for m in self.feat_extract.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)
        ][-1]
        self.classifier = nn.Linear(_INCEPTION_CHANNELS.get(name, len(last.weight)), logit_count)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.feat_extract(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = features.mean((2, 3))
        return pooled if pre_logits else self.classifier(pooled)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


class FastaiNetwork(nn.Module):
    """A torchvision ResNet with the default head of fastai's `vision_learner`."""

    def __init__(self, name: str, logit_count: int) -> None:
        super().__init__()
        *layers, _, head = _create_torchvision_model(name).children()
        assert isinstance(head, nn.Linear)
        self.feat_extract, feature_count = nn.Sequential(*layers), 2 * head.in_features
        # Identities stand for pooling, flattening and dropout, so that the indices are fastai's.
        self.classifier = nn.Sequential(
            nn.Identity(), nn.Identity(), nn.BatchNorm1d(feature_count), nn.Identity(),
            nn.Linear(feature_count, 512, bias=False), nn.ReLU(), nn.BatchNorm1d(512),
            nn.Identity(), nn.Linear(512, logit_count),
        )  # fmt: skip

    def forward_features(self, images: Tensor) -> Tensor:
        return self.feat_extract(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = torch.cat([features.amax((2, 3)), features.mean((2, 3))], dim=1)
        return (self.classifier[:-1] if pre_logits else self.classifier)(pooled)

    def get_classifier(self) -> nn.Module:
        return self.classifier[-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def _create_preactresnet34(logit_count: int) -> nn.Module:
    """timm's pre-activation ResNet, without its last normalisation and activation."""
    network = timm.create_model("resnetv2_34", num_classes=logit_count)
    network.norm = nn.Identity()
    return network


def _create_vgg16mod(logit_count: int) -> nn.Module:
    """torchvision's VGG16, with one hidden layer of 1,024 units in its head."""
    network = TorchvisionNetwork("vgg16", logit_count)
    network.rest.classifier = nn.Sequential(
        nn.Linear(512 * 7 * 7, 1024), nn.ReLU(), nn.Dropout(), nn.Linear(1024, logit_count)
    )
    return network


WSINFER_NETWORKS = {"preactresnet34": _create_preactresnet34, "vgg16mod": _create_vgg16mod}


def _create_wsinfer_network(name: str, logit_count: int) -> nn.Module:
    if name not in WSINFER_NETWORKS:
        raise ModelError(f"WSInfer has no network {name!r}")
    return WSINFER_NETWORKS[name](logit_count)


NETWORK_ADAPTERS: dict[str, Callable[[str, int], nn.Module]] = {
    "torchvision": TorchvisionNetwork,
    "tiatoolbox": TiaToolboxNetwork,
    "fastai": FastaiNetwork,
    "wsinfer": _create_wsinfer_network,
}
