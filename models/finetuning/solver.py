"""Fit a linear correction to one head's logits, and compare samples by embedding similarity.

The loss is logistic on the labeled samples, and regularized by the reference embeddings.

Each row, a labeled tile or a reference, has a set of classes and a target for their summed
probability. A tile's set is its label or class. Its loss stops at the target, since pushing further
loses tumor and removes few more false positives. A reference's set is the malignant classes, and
its target is the base model's output. References also penalize any shift in their logits, since
tumor from another lab lies closer to the decision boundary than they do.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import compute_standardization
from models.finetuning.head import Head
from models.finetuning.samples import LabeledSample, concatenate_embeddings, repeat_per_tile

# In standard deviations per feature. Two tiles drawn at random are 1.4 apart.
_MAX_SIMILAR_DISTANCE = 0.35

# Loss weights are relative to one reference in a set of `_REFERENCES_WEIGHT` references.
_REFERENCES_WEIGHT = 1024
_SAMPLE_WEIGHT = 32
_UNOPPOSED_TARGET, _OPPOSED_TARGET = 0.85, 0.98
_RIDGE = 0.02  # on standardized embeddings of about unit norm
_TUMOR_PENALTY, _BENIGN_PENALTY, _BORDERLINE_TUMOR_PENALTY = 0.1, 0.01, 6
_NEW_CLASS_PENALTY = 0.005
_TYPICAL_CURVATURE = 0.05  # of the logistic loss; it affects only the speed of convergence
_SOLVER_OPTIONS = {"maxiter": 200, "ftol": 1e-5}


def compute_unit_scaling(embeddings: Floats) -> tuple[Floats, Floats]:
    """Return the center and scale per feature that give `embeddings` about unit norm."""
    center, std = compute_standardization(embeddings.astype(np.float32, copy=False))
    active_features = np.square(embeddings.std(axis=0, dtype=np.float32) / std).sum()
    return center, std * np.sqrt(max(1, active_features), dtype=np.float32)


def concatenate_standardized(embeddings: Sequence[Floats], references: Sequence[Floats]) -> Floats:
    """Concatenate the models' embeddings, each standardized by its `references`.

    The models have equal weight, and distances are in standard deviations per feature.
    """
    parts = []
    for values, reference in zip(embeddings, references, strict=True):
        center, scale = compute_unit_scaling(reference)
        parts.append((values - center) / scale / np.float32(np.sqrt(len(references))))
    return np.hstack(parts)


def find_contradictions(
    samples: Sequence[LabeledSample], candidates: Sequence[int], references: Sequence[Floats]
) -> list[tuple[int, int]]:
    """Return index pairs of a candidate and a near-identical sample with the other label."""
    models = range(len(references))
    points = concatenate_standardized(
        [
            np.stack([m.embeddings[i].mean(axis=0, dtype=np.float32) for m in samples])
            for i in models
        ],
        [np.concatenate([references[i], concatenate_embeddings(samples, i)]) for i in models],
    )
    is_malignant = np.array([sample.is_malignant for sample in samples])
    # A slide or an image holds many kinds of tissue, so its mean is like none of them.
    is_homogeneous = np.array([m.kind in ("outline", "edit") or len(m) == 1 for m in samples])
    squared_norms, pairs = np.square(points).sum(axis=1), set()
    for index in (index for index in candidates if is_homogeneous[index]):
        squared = squared_norms + squared_norms[index] - 2 * points @ points[index]
        squared[~is_homogeneous | (is_malignant == is_malignant[index])] = np.inf
        if squared[nearest := int(squared.argmin())] < _MAX_SIMILAR_DISTANCE**2:
            pairs.add((min(index, nearest), max(index, nearest)))
    return sorted(pairs)


def select_diverse(
    points: Floats, priorities: Sequence[Floats], count: int
) -> list[tuple[int, int]]:
    """Return up to `count` pairs of a point index and the index of the criterion that chose it.

    The criteria in `priorities` alternate. Each selects the point with the largest product of
    priority and distance to the selected points, and never one with zero priority.
    """
    selected: list[tuple[int, int]] = []
    distances = np.full(len(points), np.inf)
    while len(selected) < count:
        previous_count = len(selected)
        for criterion, values in enumerate(priorities):
            scores = values * distances if selected else values
            if len(selected) < count and scores.max(initial=0) > 0:
                selected.append((best := int(scores.argmax()), criterion))
                distances = np.minimum(distances, np.linalg.norm(points - points[best], axis=1))
        if len(selected) == previous_count:
            break
    return selected


class HeadSolver:
    """Precomputes the problem once, to solve it for several weightings of the same rows."""

    def __init__(
        self,
        base: Head,
        head: Head,
        references: Floats,
        samples: Sequence[LabeledSample],
        model_index: int,
    ) -> None:
        """`head` is `base` with any new classes."""
        p_references, self._base_class_count = (
            base.compute_p_malignant(references),
            len(base.card.class_names),
        )
        self._head, self._reference_count = head, len(references)
        embeddings = np.concatenate(
            [references, concatenate_embeddings(samples, model_index)], dtype=np.float32
        )
        self._center, self._scale = compute_unit_scaling(embeddings)
        self._features = np.ones((len(embeddings), len(self._scale) + 1), np.float32)
        self._features[:, :-1] = (embeddings - self._center) / self._scale
        self._base_logits = (embeddings @ head.class_rows[:, :-1].T + head.class_rows[:, -1]).T

        sample_sets = repeat_per_tile(
            samples, np.stack([sample.get_class_mask(head.card) for sample in samples])
        )
        reference_sets = np.tile(head.card.is_malignant, (len(references), 1))
        self._in_set = np.ascontiguousarray(np.concatenate([reference_sets, sample_sets]).T)
        targets = _compute_targets(samples)
        self._targets = np.concatenate([p_references, targets])
        self._log_odds_cap = np.concatenate([np.full(len(references), np.inf), logit(targets)])
        penalties = _compute_penalties(p_references, samples)
        self._penalties = np.concatenate([penalties, np.zeros(len(sample_sets))])

        self.uniform_weights = repeat_per_tile(
            samples, [sample.weight / len(sample) for sample in samples]
        )
        # The references' total weight is never below that of the samples.
        total = max(_REFERENCES_WEIGHT, _SAMPLE_WEIGHT * self.uniform_weights.sum())
        self._reference_weight = total / max(1, len(references))
        self._whitening = self._compute_preconditioner()

    def _stack_weights(self, tile_weights: Floats, reference_weights: Floats) -> Floats:
        return np.concatenate(
            [self._reference_weight * reference_weights, _SAMPLE_WEIGHT * tile_weights]
        )

    def _compute_preconditioner(self) -> Floats:
        weights = self._stack_weights(self.uniform_weights, np.ones(self._reference_count))
        curvatures = weights * (_TYPICAL_CURVATURE + self._penalties)
        weighted = self._features * np.sqrt(curvatures, dtype=np.float32)[:, None]
        hessian = weighted.T @ weighted + _RIDGE * np.eye(weighted.shape[1])
        return np.linalg.inv(np.linalg.cholesky(hessian)).astype(np.float32)

    def solve(self, tile_weights: Floats, reference_weights: Floats) -> Head:
        """Return the fitted head. A weight of 0 excludes a row; a reference's default is 1."""
        weights = self._stack_weights(tile_weights, reference_weights)
        # Adding the same to every class changes nothing, so corrections are kept to sum to 0.
        class_count = len(self._base_logits)
        contrasts = np.linalg.svd(np.ones((1, class_count)))[2][1:].astype(np.float32)

        def to_coefficients(parameters: Floats) -> Floats:
            return parameters.reshape(class_count - 1, -1).astype(np.float32) @ self._whitening

        def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
            correction = to_coefficients(parameters)
            shifts = contrasts.T @ (correction @ self._features.T)
            losses, gradients = self._compute_losses(shifts.astype(np.float64))
            gradient = (contrasts @ (weights * gradients)).astype(np.float32) @ self._features
            loss = weights @ losses + _RIDGE / 2 * np.square(correction, dtype=np.float64).sum()
            whitened = (gradient + _RIDGE * correction) @ self._whitening.T
            return float(loss), whitened.ravel().astype(np.float64)

        start = np.zeros((class_count - 1) * len(self._whitening))
        solution = minimize(
            compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options=_SOLVER_OPTIONS
        )
        rows = contrasts.T @ to_coefficients(solution.x)
        rows[:, :-1] /= self._scale
        rows[:, -1] -= rows[:, :-1] @ self._center
        return self._head.replace_class_rows(self._head.class_rows + rows)

    def _compute_losses(self, shifts: Floats) -> tuple[Floats, Floats]:
        """Return each row's loss, and its gradient with shape (class, row)."""
        logits = self._base_logits + shifts
        inside, p_inside = _compute_softmax(np.where(self._in_set, logits, -np.inf))
        outside, p_outside = _compute_softmax(np.where(self._in_set, -np.inf, logits))
        log_odds = np.minimum(inside - outside, self._log_odds_cap)
        losses = np.logaddexp(0, log_odds) - self._targets * log_odds
        gradients = (expit(log_odds) - self._targets) * (p_inside - p_outside)
        old = self._base_class_count
        deviations = shifts - shifts[:old].mean(axis=0)
        penalty_gradients = self._penalties * deviations
        # A weak penalty keeps a new class from taking references from the base classes.
        penalty_gradients[old:] = _NEW_CLASS_PENALTY * (self._penalties > 0) * deviations[old:]
        gradients += penalty_gradients
        gradients[:old] -= penalty_gradients.sum(axis=0) / old
        return losses + (penalty_gradients * deviations).sum(axis=0) / 2, gradients


def _compute_opposition(samples: Sequence[LabeledSample], is_malignant: bool) -> float:
    """Return the other label's total weight relative to this label's, capped at 1."""
    label_weight = sum(sample.weight for sample in samples if sample.is_malignant == is_malignant)
    other_weight = sum(sample.weight for sample in samples if sample.is_malignant != is_malignant)
    return other_weight / max(label_weight, other_weight)


def _compute_targets(samples: Sequence[LabeledSample]) -> Floats:
    """Return a target per tile. A wide margin is safe only as far as the other label opposes it."""
    oppositions = [_compute_opposition(samples, is_malignant) for is_malignant in (False, True)]
    by_label = np.interp(oppositions, [0, 1], [_UNOPPOSED_TARGET, _OPPOSED_TARGET])
    return repeat_per_tile(samples, by_label[[int(sample.is_malignant) for sample in samples]])


def _compute_penalties(p_references: Floats, samples: Sequence[LabeledSample]) -> Floats:
    """Return each reference's regularization weight.

    Without malignant samples, only the references oppose benign ones. The extra weight goes to
    borderline tumor, which is misclassified first.
    """
    base = p_references * _TUMOR_PENALTY + (1 - p_references) * _BENIGN_PENALTY
    borderline = _BORDERLINE_TUMOR_PENALTY * p_references**2 * (1 - p_references)
    return base + borderline * (1 - _compute_opposition(samples, is_malignant=False))


def _compute_softmax(logits: Floats) -> tuple[Floats, Floats]:
    """Return the log-sum-exp and the softmax over axis 0."""
    largest = logits.max(axis=0)
    odds = np.exp(logits - largest)
    total = odds.sum(axis=0)
    return largest + np.log(total), odds / total
