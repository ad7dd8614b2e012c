"""The class maps of a convolutional network, from the same forward pass as the logits.

The class map of a logit is its signed Grad-CAM times the number of cells. These explainers return
an empty heatmap: `compute_grad_cam` combines the class maps after a dense network's are pooled.
"""

import torch
from torch import Tensor, nn

from models.networks.classifier import Classifier

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]  # the fields of `Scores`


def _to_channels_last(classifier: Classifier, features: Tensor) -> Tensor:
    is_channels_last = getattr(classifier.network, "output_fmt", "NCHW") == "NHWC"
    return features if is_channels_last else features.permute(0, 2, 3, 1)


class LinearHeadGradCam(nn.Module):
    """After average pooling and one linear layer, the gradients are that layer's weights."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def encode(self, tiles: Tensor) -> tuple[Tensor]:
        """Return the features of each cell, as (tile, y, x, feature)."""
        return (_to_channels_last(self.classifier, self.classifier.encode(tiles)),)

    def _score_cells(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each cell's logits, features and class maps."""
        head, [features] = self.classifier.network.get_classifier(), self.encode(tiles)
        class_maps = nn.functional.linear(features, head.weight.flatten(1))
        return class_maps + (0 if head.bias is None else head.bias), features, class_maps

    def forward(self, tiles: Tensor) -> Outputs:
        logits, features, class_maps = self._score_cells(tiles)
        return logits.mean((1, 2)), class_maps[:, :0, :0, 0], features.mean((1, 2)), class_maps


class DenseGradCam(LinearHeadGradCam):
    """`LinearHeadGradCam` without pooling, for images of any size.

    Every output has the axes (image, y, x, value). `DenseWindows` pools them by window.
    """

    def __init__(self, classifier: Classifier, cell_px: int) -> None:
        super().__init__(classifier)
        self._cell_px = cell_px

    def _normalize_images(self, images: Tensor) -> Tensor:
        """Normalize in rows one cell wide: per pixel, it took a tenth of an int8 pass."""
        mean, std = (
            values.flatten().repeat(self._cell_px)
            for values in (self.classifier.mean, self.classifier.std)
        )
        rows = images.reshape(-1, len(mean)).to(mean.dtype)
        return ((rows - mean) / std).reshape(images.shape).permute(0, 3, 1, 2)

    def encode(self, tiles: Tensor) -> tuple[Tensor]:
        features = self.classifier.network.forward_features(self._normalize_images(tiles))
        return (features.permute(0, 2, 3, 1),)

    def forward(self, tiles: Tensor) -> Outputs:
        logits, features, class_maps = self._score_cells(tiles)
        return logits, class_maps[..., :0], features, class_maps


class AutogradGradCam(nn.Module):
    """For any other head, which is linearized at the tile. Gradients flow through it alone."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, tiles: Tensor) -> Outputs:
        classifier = self.classifier
        features = classifier.encode(tiles).detach().requires_grad_()
        with torch.enable_grad():
            logits = classifier.head(features)
            gradients = (
                torch.autograd.grad(total, features, retain_graph=True)[0]
                for total in logits.sum(0)
            )
            weights = [_to_channels_last(classifier, g).sum((1, 2)) for g in gradients]
        cells = _to_channels_last(classifier, features.detach())
        class_maps = cells @ torch.stack(weights, -1)[:, None]
        embeddings = classifier.embed(features.detach())
        return logits.detach(), class_maps[:, :0, :0, 0], embeddings, class_maps
