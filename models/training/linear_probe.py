"""Fit a linear head on a frozen encoder's embeddings, and calibrate it on held-out patients."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold

from models.bundle.card import ModelCard
from models.bundle.linear_head import LinearHead
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import compute_standardization
from models.training.calibration import calibrate_and_evaluate
from models.training.config import LINEAR_PROBE_FIELDS, TrainingConfig
from models.training.sampling import Crop, Folds, ImageSet, ImageViews, Mask, Sampler

# The prior variance that the features together give a logit. A tenth of it, or ten times as much,
# moved the ROC AUC on other patients by about 0.01, so a few images cannot choose a better one.
PRIOR_LOGIT_VARIANCE = 16
_FOLD_COUNT = 5
_MIN_VALIDATION_IMAGES = 100


def choose_folds(data: ImageSet, seed: int) -> Folds:
    """Use the validation split if it is large enough to calibrate on; else cross-validate."""
    is_valid = np.array([image.split == "valid" for image in data.images])
    if is_valid.sum() >= _MIN_VALIDATION_IMAGES:
        return Folds([is_valid], ~is_valid)
    groups = [image.group for image in data.images]
    count = min(_FOLD_COUNT, len(set(groups)), np.bincount(data.labels).min())
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
    masks = [
        np.isin(np.arange(len(data)), indices)
        for _, indices in splitter.split(groups, data.labels, groups)
    ]
    has_all_classes = all(set(data.labels[~fold]) == set(data.labels) for fold in masks)
    held_out = [fold for fold in masks if fold.any()] if has_all_classes else [is_valid]
    return Folds(held_out, np.ones(len(data), bool))


def fit_head(
    data: ImageSet, views: Sequence[ImageViews], folds: Folds, config: TrainingConfig
) -> tuple[LinearHead, ModelCard]:
    """Return the head, and the card with its calibration and held-out metrics."""
    logits: dict[int, Floats] = {}
    for fold in folds.held_out:
        head = _fit_regression(data, views, ~fold, config)
        logits |= {
            index: head.compute_logits(views[index].original)
            for index in np.flatnonzero(fold).tolist()
        }
    record = {
        "recipe": config.model_dump(mode="json", include=LINEAR_PROBE_FIELDS),
        "folds": len(folds.held_out),
        "images": {"train": int(folds.is_fitted.sum()), "valid": len(logits)},
    }
    card = calibrate_and_evaluate(
        data.card.model_copy(update={"training": record}),
        list(logits.values()),
        data.labels[list(logits)],
        config.calibrate,
    )
    return _fit_regression(data, views, folds.is_fitted, config), card


def _fit_regression(
    data: ImageSet, views: Sequence[ImageViews], is_used: Mask, config: TrainingConfig
) -> LinearHead:
    """Fit an L2-regularized logistic regression. An image's weight is divided among its views."""
    used = np.flatnonzero(is_used).tolist()
    by_image = [views[index].embeddings for index in used]
    counts = np.array([len(image_embeddings) for image_embeddings in by_image])
    weights: Floats = np.ones(len(used))
    if config.balance:
        crops = [Crop(index, data.labels[index]) for index in used]
        weights = Sampler(data, config).balance_weights(crops, weights)
    embeddings = np.concatenate(by_image)
    center, scale = compute_standardization(embeddings)
    weights = weights / weights.mean()
    regression = LogisticRegression(alpha=len(center) / PRIOR_LOGIT_VARIANCE, max_iter=1000).fit(
        (embeddings - center) / scale,
        data.labels[used].repeat(counts),
        (weights / counts).repeat(counts),
    )
    rows = regression.coef_ / scale
    return LinearHead(rows, regression.intercept_ - rows @ center)
