"""Combine the inputs of all sites: agree on classes and scale, and validate and average weights."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict

from models.bundle.card import ModelCard
from models.bundle.class_labels import normalize_class_name
from models.errors import ModelError
from models.federation import flower
from models.training.config import TrainingConfig
from models.training.model_spec import DatasetSummary

# Scanners of one magnification differ by this much, and sites resample to the model's scale.
_SCALE_TOLERANCE = 0.1


def find_incompatibility(
    data: DatasetSummary, card: ModelCard, config: TrainingConfig
) -> str | None:
    """Return why `data` is incompatible with `card`, or None. A site may lack a class."""
    known = set(map(normalize_class_name, card.class_names))
    if unknown := [name for name in data.classes if normalize_class_name(name) not in known]:
        return f"its class {unknown[0]!r} is none of the model's ({', '.join(card.class_names)})"
    if card.spacing_um_px is None:
        return None if data.mpp is None else "it states a pixel size, and the other sites do not"
    if data.mpp is None or data.width_um is None:
        return "its images have no pixel size; give it --mpp"
    site_mpp = data.width_um / card.tile_px if config.whole_images else data.mpp
    is_resampled = config.tile_mpp and not config.whole_images  # the operator asked for it
    if not is_resampled and abs(site_mpp / card.spacing_um_px - 1) > _SCALE_TOLERANCE:
        return f"its tiles have {site_mpp:.3g} µm/px, and the model's {card.spacing_um_px:.3g}"
    field_um = card.tile_px * card.spacing_um_px
    if not config.whole_images and data.side_px * data.mpp < (1 - _SCALE_TOLERANCE) * field_um:
        return f"its tiles span {data.side_px * data.mpp:.0f} µm, and the model's {field_um:.0f}"
    return None


def negotiate_card(
    summaries: Mapping[str, DatasetSummary],
    classes: Sequence[str],
    config: TrainingConfig,
    design: Callable[[DatasetSummary], ModelCard],
) -> ModelCard:
    """Return the site's proposal that is compatible with the most sites."""
    proposals = [
        data.model_copy(update={"classes": list(classes or data.classes)})
        for _, data in sorted(summaries.items())
    ]
    cards = [design(data) for data in proposals if len(data.classes) > 1]
    if not cards:
        raise ModelError("no site has two classes; name the model's classes with --classes")
    compatible = [
        frozenset(
            name for name, data in summaries.items() if not find_incompatibility(data, card, config)
        )
        for card in cards
    ]
    majority = max(compatible, key=len)
    card = cards[compatible.index(majority)]
    if any(len(others) == len(majority) and others != majority for others in compatible):
        outlier = min(summaries.keys() - majority)
        reason = find_incompatibility(summaries[outlier], card, config)
        raise ModelError(
            f"the sites disagree, with no majority. At {outlier}, {reason}. Fix the data, or "
            "decide with --classes, --tile-px and --tile-mpp"
        )
    return card


def validate_weights(weights: ArrayRecord | None, expected: ArrayRecord) -> ArrayRecord:
    if weights is None or weights.keys() != expected.keys():
        raise ModelError("its weights are not those of this architecture")
    for name, array in weights.items():
        try:
            values = array.numpy()
        except (ValueError, TypeError, EOFError, MemoryError) as error:
            raise ModelError(f"its {name} cannot be read") from error
        if (values.shape, values.dtype) != (tuple(expected[name].shape), expected[name].dtype):
            raise ModelError(f"its {name} has the wrong shape or type")
        if not np.isfinite(values).all():
            raise ModelError(f"its {name} holds NaN or infinity")
        if name.endswith("running_var") and (values < 0).any():
            raise ModelError(f"its {name} is negative")
    return weights


def average_weights(updates: Sequence[tuple[ArrayRecord, int]]) -> ArrayRecord:
    """Average weights by sample count. Round integer buffers, which Flower returns as floats."""
    records = [
        RecordDict({"weights": weights, "metrics": MetricRecord({"samples": samples})})
        for weights, samples in updates
    ]
    mean = flower.aggregate_arrayrecords(records, "samples")
    for name, array in updates[0][0].items():
        if np.dtype(array.dtype).kind != "f":
            mean[name] = Array(np.asarray(np.rint(mean[name].numpy()), array.dtype))
    return mean
