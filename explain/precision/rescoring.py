"""Score a block in reduced precision, then rescore in float32 the tiles where the error matters.

Spot-check tiles are always rescored, to measure the actual error.

Each call verifies itself on its own tiles, so its result depends only on those tiles, and a machine
or slide on which reduced precision is inaccurate falls back to float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explain.ensemble import Mask
from explain.precision.error_bounds import (
    MIN_HEATMAP_SIOU,
    SAFETY_FACTOR,
    SATURATED,
    can_change_label,
    compute_log_odds,
    measure_agreement,
    select_over_mean_gap,
)
from explain.runtime.base import Runtime, Tiles
from explain.runtime.tensors import Canvas, Scores
from models.bundle.probabilities import Floats, to_p_malignant

SPOT_CHECK_INTERVAL = 32
_MIN_COUNT = 2
_GROWTH_FACTOR = 4

_FEW_TILES, _FEW_PIXELS = 16, 6 * 256**2
_MAX_SPOT_CHECK_COST = 0.5  # of a dense pass over all tiles; past this, two passes save no time


class SpotChecks:
    """Evenly spaced tiles, or one cluster if the tiles' `corners` are given."""

    def __init__(self, tile_count: int, corners: np.ndarray | None = None) -> None:
        self._corners = corners
        self._count = max(_MIN_COUNT, tile_count // SPOT_CHECK_INTERVAL)
        self.selected: Mask = np.zeros(tile_count, bool)
        self._select()

    def expand(self) -> None:
        self._count = min(len(self.selected), _GROWTH_FACTOR * self._count)
        self._select()

    def _select(self) -> None:
        if self._corners is None:
            self.selected[_select_evenly(self._count, len(self.selected))] = True
        else:
            self.selected[_select_cluster(self._count, self._corners)] = True


def _select_evenly(count: int, total: int) -> np.ndarray:
    """Return the middle index of each of `count` equal parts."""
    return (2 * np.arange(count) + 1) * total // (2 * count)


def _select_cluster(count: int, corners: np.ndarray) -> np.ndarray:
    """Return the indices of `count` tiles that fill a square around the most central tile."""
    distances_from_middle = np.abs(corners - np.median(corners, axis=0)).sum(axis=1)
    # A little off that tile, so that the square grows by a row and a column at a time.
    center = corners[distances_from_middle.argmin()] + 0.01
    return np.argsort(np.abs(corners - center).max(axis=1), kind="stable")[:count]


@dataclass(frozen=True)
class RuntimePair:
    """One model's runtimes. `margin` bounds the reduced one's error in the log-odds."""

    exact: Runtime
    reduced: Runtime | None = None
    margin: float = 0


class TileScores(NamedTuple):
    by_model: list[Scores]
    margins: Floats  # tile, model: a bound on the error in the log-odds, and 0 for float32
    ood_scores: Floats = np.empty((0, 0))  # tile, model; the scorer fills it in

    def select(self, tiles: slice) -> "TileScores":
        by_model = [scores.select(tiles) for scores in self.by_model]
        return TileScores(by_model, self.margins[tiles], self.ood_scores[tiles])

    @property
    def is_float32(self) -> Mask:
        return np.logical_not(self.margins.any(axis=1))


def score_with_rescoring(
    models: Sequence[RuntimePair], tiles: Tiles, threshold: float
) -> TileScores:
    scored = [_run_first_pass(model, tiles) for model in models]
    # An isolated tile costs a dense model its full halo, so dense models go last and rescore only
    # the tiles that are still within the error margin.
    windowed = [member for member in scored if not isinstance(member, _DenseScores)]
    groups = [windowed] if windowed else []
    groups += [[member] for member in scored if member not in windowed]
    while any(_rescore_once(group, scored, threshold) for group in groups):
        pass
    return TileScores([member.best for member in scored], _stack_margins(scored))


def _run_first_pass(model: RuntimePair, tiles: Tiles) -> "_ModelScores":
    runs_densely = model.exact.card.dense and isinstance(tiles, Canvas)
    return _DenseScores(model, tiles) if runs_densely else _ModelScores(model, tiles)


def _rescore_once(
    group: Sequence["_ModelScores"], all_models: Sequence["_ModelScores"], threshold: float
) -> bool:
    """Rescore in float32 the tiles that `group` needs. Return False if nothing changed."""
    is_reduced = _combine_masks([member.is_reduced for member in group])
    if not is_reduced.any():
        return False
    is_spot_check = _combine_masks([member.spot_checks.selected for member in group])
    selected = is_reduced & (is_spot_check | _select_for_rescoring(group, all_models, threshold))
    for member in group:
        member.rescore(selected)
    # Tiles near the threshold have faint heatmaps, so only the spot checks are representative.
    if all(member.has_matching_heatmaps(is_spot_check) for member in group):
        return bool(selected.any())
    for member in group:
        member.spot_checks.expand()
    return True


def _select_for_rescoring(
    group: Sequence["_ModelScores"], all_models: Sequence["_ModelScores"], threshold: float
) -> Mask:
    """Select the tiles on which `group` needs float32, given the errors observed so far."""
    p_by_model = np.column_stack([member.get_p_malignant() for member in all_models])
    if not all(member.first_pass.is_finite() for member in all_models):  # an overflow
        return np.ones(len(p_by_model), bool)
    label_can_change = can_change_label(p_by_model, _stack_margins(all_models), threshold)
    return label_can_change | _combine_masks(
        [member.select_by_probability_error() for member in group]
    )


def _stack_margins(models: Sequence["_ModelScores"]) -> Floats:
    return np.column_stack([member.get_margins() for member in models])


def _combine_masks(masks: list[Mask]) -> Mask:
    return np.logical_or.reduce(masks)


class _ModelScores:
    """One model's scores for a block: those of its first pass, and the best so far."""

    def __init__(self, model: RuntimePair, tiles: Tiles) -> None:
        self._model, self._card, self._tiles = model, model.exact.card, tiles
        self.spot_checks = self._create_spot_checks()
        reduced = model.reduced if model.reduced and self._should_use_two_passes() else None
        self.first_pass = self.best = (reduced or model.exact).score_tiles(tiles)
        if reduced:
            self.best = Scores(*(part.copy() for part in self.first_pass))
        self.is_reduced = np.full(len(tiles), reduced is not None)  # by tile, in `best`

    def rescore(self, selected: Mask) -> None:
        if (selected := selected & self.is_reduced).any():
            exact = self._model.exact.score_tiles(self._tiles, selected)
            for part, exact_part in zip(self.best, exact, strict=True):
                part[selected] = exact_part
            self.is_reduced &= ~selected

    def get_p_malignant(self) -> Floats:
        return to_p_malignant(self._card, self.best.logits).astype(np.float32)

    def get_margins(self) -> Floats:
        """Return the model's margin per tile, widened if these tiles showed a larger error."""
        margin = max(
            self._model.margin, SAFETY_FACTOR * float(self._get_observed_errors().max(initial=0))
        )
        return np.where(self.is_reduced, margin, 0).astype(np.float32)

    def select_by_probability_error(self) -> Mask:
        """Select the tiles that would raise the block's mean |Δp| over its limit."""
        errors = self._get_observed_errors()
        mean_error = self._average_errors(errors) if len(errors) else 0
        return select_over_mean_gap(self.get_p_malignant(), mean_error * self.is_reduced)

    def has_matching_heatmaps(self, selected: Mask) -> bool:
        result = measure_agreement(
            self._card, self.best.select(selected), self.first_pass.select(selected)
        )
        return result.heatmap_siou >= MIN_HEATMAP_SIOU

    def _get_observed_errors(self) -> Floats:
        """Return the log-odds errors of the rescored tiles."""
        first, best = (
            compute_log_odds(self._card, member.logits) for member in (self.first_pass, self.best)
        )
        return np.abs(first - best)[~self.is_reduced]

    def _create_spot_checks(self) -> SpotChecks:
        return SpotChecks(len(self._tiles))

    def _should_use_two_passes(self) -> bool:
        """With few tiles, spot checks cancel the gain, and one pass avoids loading a variant."""
        count = len(self._tiles)
        return count > _FEW_TILES or count * self._card.input_px**2 > _FEW_PIXELS

    def _average_errors(self, errors: Floats) -> float:
        return float(errors.mean())


class _DenseScores(_ModelScores):
    """The scores of a dense model, for which adjacent tiles are cheaper than isolated ones."""

    _tiles: Canvas

    def _create_spot_checks(self) -> SpotChecks:
        return SpotChecks(len(self._tiles), self._tiles.corners)

    def _should_use_two_passes(self) -> bool:
        cost = self._model.exact.compute_dense_cost
        return cost(self._tiles, self.spot_checks.selected) <= _MAX_SPOT_CHECK_COST * cost(
            self._tiles
        )

    def _average_errors(self, errors: Floats) -> float:
        """Most of its tiles keep their first score. Near 0 or 1, a probability moves by sinh(e)."""
        return float(np.sinh(errors).mean())

    def select_by_probability_error(self) -> Mask:
        """Also select the least confident tile if all checked tiles were saturated."""
        selected, confidence = (
            super().select_by_probability_error(),
            np.abs(self.get_p_malignant() - 0.5),
        )
        can_show_errors, is_checked = confidence < 0.5 - SATURATED, ~self.is_reduced
        if is_checked.any() and can_show_errors.any() and not can_show_errors[is_checked].any():
            selected[confidence.argmin()] = True
        return selected
