"""A model's linear head, read from its weights and written back without building its network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from models.bundle.card import ModelCard
from models.bundle.class_labels import BinaryLabel, normalize_class_name
from models.bundle.loader import WEIGHTS_FILE, Bundle
from models.bundle.probabilities import Floats, to_p_malignant
from models.errors import ModelError

# Stored embeddings are float16, and may be from a pass in 8 bits.
_LOGIT_TOLERANCE, _LOGIT_RELATIVE_TOLERANCE = 0.05, 0.05
_NEW_CLASS_ODDS = 0.05  # against the classes of its label, before anything is fitted


@dataclass(frozen=True)
class Head:
    card: ModelCard
    layer: str  # its name among the network's weights
    weights: Floats  # logit, feature
    bias: Floats

    def compute_logits(self, embeddings: Floats) -> Floats:
        """Return the uncalibrated logits."""
        return embeddings.astype(np.float32, copy=False) @ self.weights.T + self.bias

    def compute_p_malignant(self, embeddings: Floats) -> Floats:
        return to_p_malignant(self.card, self.compute_logits(embeddings))

    @property
    def class_rows(self) -> Floats:
        """For each class, the weights and then the bias of its calibrated logit."""
        rows = np.column_stack([self.weights, self.bias]) * self.card.calibration.scale
        rows[:, -1] += self.card.calibration.bias
        return np.vstack([np.zeros_like(rows), rows]) if self.card.logit_count == 1 else rows

    def replace_class_rows(self, rows: Floats) -> "Head":
        rows = rows[1:] - rows[:1] if self.card.logit_count == 1 else rows.copy()
        rows[:, -1] -= self.card.calibration.bias
        raw = (rows / self.card.calibration.scale).astype(np.float32)
        return replace(self, weights=raw[:, :-1], bias=raw[:, -1])

    def add_classes(self, labels: Mapping[str, BinaryLabel]) -> "Head":
        """Add the missing classes, each initialized as a rare subclass of its binary label."""
        card, known = self.card, set(map(normalize_class_name, self.card.class_names))
        new = {
            n: label == "malignant"
            for n, label in labels.items()
            if normalize_class_name(n) not in known
        }
        if not new:
            return self
        rows = self.class_rows
        added = np.stack(
            [
                rows[np.equal(card.is_malignant, is_malignant)].mean(0)
                for is_malignant in new.values()
            ]
        )
        added[:, -1] += np.log(_NEW_CLASS_ODDS)
        changes = {
            "class_names": [*card.class_names, *new],
            "malignant_classes": [*card.malignant_classes, *(n for n in new if new[n])],
            "logit_count": len(rows) + len(new),
        }
        extended = replace(self, card=card.model_copy(update=changes))
        return extended.replace_class_rows(np.vstack([rows, added]))


def read_head(bundle: Bundle, embeddings: Floats, logits: Floats | None = None) -> Head:
    """Find the layer that maps `embeddings` to logits, verified against `logits` if given."""
    card, heads = bundle.card, []
    shape = [card.logit_count, embeddings.shape[1]]
    with safe_open(bundle.directory / WEIGHTS_FILE, "numpy") as file:
        names = set(file.keys())
        for layer in sorted(n.removesuffix(".weight") for n in names if n.endswith(".weight")):
            stored_shape = file.get_slice(f"{layer}.weight").get_shape()
            if stored_shape in (shape, [*shape, 1, 1]) and f"{layer}.bias" in names:
                weights = file.get_tensor(f"{layer}.weight").reshape(shape).astype(np.float32)
                bias = file.get_tensor(f"{layer}.bias").astype(np.float32)
                heads.append(Head(card, layer, weights, bias))
    if logits is not None:
        tolerance = _LOGIT_TOLERANCE + _LOGIT_RELATIVE_TOLERANCE * np.abs(logits).mean()
        heads = [
            h for h in heads if np.abs(h.compute_logits(embeddings) - logits).mean() <= tolerance
        ]
    if len(heads) != 1:
        raise ModelError(
            f"{card.name} cannot be taught, since its head is not one linear layer on its "
            "embeddings; `train --start-from` with --all-layers can go on from it"
        )
    return heads[0]


def serialize_with_head(bundle: Bundle, head: Head) -> bytes:
    """Return the bundle's weights file with its head replaced by `head`."""
    tensors = safetensors.numpy.load_file(bundle.directory / WEIGHTS_FILE)
    shape = (len(head.weights), *tensors[f"{head.layer}.weight"].shape[1:])
    tensors[f"{head.layer}.weight"] = np.ascontiguousarray(head.weights).reshape(shape)
    tensors[f"{head.layer}.bias"] = np.ascontiguousarray(head.bias)
    return safetensors.numpy.save(tensors)
