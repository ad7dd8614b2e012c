"""The tile table, with one row per tissue tile."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from explain.ensemble import CONFIDENCE_LEVELS, CONFIDENT, Probabilities
from explain.precision.error_bounds import can_change_label
from models.bundle.class_labels import LABELS
from models.bundle.probabilities import Floats
from slidemaps.results.messages import UNSCORED_CAUSES, format_probability
from slidemaps.results.summary import ModelRecord
from slidemaps.results.tile_store import TileStore
from tiling.grid import TileStatus
from wsi.geometry import Mask

_DECIMALS = 6
_ROW_BATCH_SIZE = 50_000


class TileTable:
    def __init__(self, store: TileStore, threshold: float) -> None:
        self._store, self.record, self.threshold = store, store.record, threshold
        self.has_confidence, status = store.has_confidence, store.read_status()
        self.rows, self.columns = grid_indices = np.nonzero(status)
        self.boxes = store.grid.get_boxes(self.rows, self.columns, clipped=True)
        self.status = status[grid_indices]
        self.is_scored = self.status == TileStatus.OK
        # Reading an empty chunk takes time too, so read only the bounding box of the tissue.
        top, left = (
            int(axis_indices.min()) if len(axis_indices) else 0 for axis_indices in grid_indices
        )
        window = np.s_[top : self.rows.max(initial=0) + 1, left : self.columns.max(initial=0) + 1]
        window_indices, ensemble = (self.rows - top, self.columns - left), store.ensemble
        self.probabilities = ensemble.compute_probabilities(
            [logits[window_indices] for logits in store.read_logits(window)]
        )
        self._stored_probabilities = self.probabilities
        self._siou_by_label = store.read_siou(window)[window_indices]
        is_ood = ensemble.is_ood(store.read_ood_scores(window)[window_indices])
        self.is_ood = is_ood | self.record.has_ood_stain
        self._assign_labels(self.is_scored)

    def copy_with(
        self,
        threshold: float | None = None,
        models: Sequence[ModelRecord] | None = None,
        probabilities: Probabilities | None = None,
        is_ood: Mask | None = None,
    ) -> Self:
        """Return a relabelled copy without reading the store. Omitted values are kept."""
        table = copy.copy(self)
        table.threshold = self.threshold if threshold is None else threshold
        table.record = self.record if models is None else self.record.replace_models(models)
        table.probabilities = probabilities or self.probabilities
        table.is_ood = self.is_ood if is_ood is None else is_ood | self.record.has_ood_stain
        table._assign_labels(self.is_scored)
        return table

    def mask_malignant_labels(self, may_be_malignant: Mask) -> Self:
        """Return a copy in which rows outside the mask are benign, with unchanged probabilities."""
        table = copy.copy(self)
        table._assign_labels(may_be_malignant)
        return table

    def _assign_labels(self, may_be_malignant: Mask) -> None:
        ensemble, probabilities, classes = (
            self.record.ensemble,
            self.probabilities,
            self.record.mapped_classes,
        )
        self.p_by_model, self.p_malignant = probabilities.by_model, probabilities.malignant
        self.p_by_class = probabilities.by_class[:, : len(classes)]
        self.is_above_threshold = ensemble.is_malignant(self.p_malignant, self.threshold)
        if_benign, if_malignant = self._siou_by_label.T
        self.siou = np.where(self.is_above_threshold, if_malignant, if_benign)
        self.is_malignant = self.is_above_threshold & may_be_malignant
        self.confidence = ensemble.classify_confidence(
            self.p_malignant, self.is_malignant, self.is_ood
        )
        self.class_indices = ensemble.predict_classes(probabilities.by_class, self.is_malignant)
        pairs = zip(classes, ensemble.is_malignant_class, strict=False)
        self.label_by_class = {name: LABELS[is_malignant] for name, is_malignant in pairs}
        self.header = [
            "x", "y", "width", "height", "status", "p_malignant", "label", "siou",
            *(f"p_{model.name}" for model in self.record.models),
            *(["class", *(f"p_class_{name}" for name in classes)] if classes else []),
            *(["certainty"] if self.has_confidence else []),
        ]  # fmt: skip

    @property
    def log_odds_shift(self) -> Floats | None:
        """Per row, the change in mean log-odds from the stored scores; None if those are in use."""
        if self.probabilities is self._stored_probabilities:
            return None
        current, stored = (
            self.record.ensemble.compute_mean_log_odds(probabilities.by_model)
            for probabilities in (self.probabilities, self._stored_probabilities)
        )
        return current - stored

    def to_grid(self, row_values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        values = np.full(self._store.grid.shape, fill_value, row_values.dtype)
        values[self.rows, self.columns] = row_values
        return values

    @property
    def has_disagreement(self) -> Mask:
        """Whether the individual models would give different labels, per tile."""
        votes = self.record.ensemble.is_malignant(self.p_by_model, self.threshold)
        return (votes != votes[:, :1]).sum(axis=1) > 0

    def __iter__(self) -> Iterator[list[Any]]:
        for start in range(0, len(self.status), _ROW_BATCH_SIZE):
            yield from self.iter_rows(slice(start, start + _ROW_BATCH_SIZE))

    def iter_rows(self, row_slice: slice) -> Iterator[list[Any]]:
        """Yield rows of built-in Python values, in the order of `header`."""
        status_names, classes = [status.label for status in TileStatus], list(self.label_by_class)
        numbers = np.column_stack(
            [self.p_malignant[row_slice], self.siou[row_slice], self.p_by_model[row_slice]]
        )
        for box, status, is_malignant, (
            p_malignant,
            *other_values,
        ), class_index, p_by_class, confidence_index in zip(
            self.boxes[row_slice].tolist(),
            self.status[row_slice].tolist(),
            self.is_malignant[row_slice].tolist(),
            numbers.astype(float).round(_DECIMALS).tolist(),
            self.class_indices[row_slice].tolist(),
            self.p_by_class[row_slice].astype(float).round(_DECIMALS).tolist(),
            self.confidence[row_slice].tolist(),
            strict=True,
        ):
            is_scored = status == TileStatus.OK
            row = [
                *box,
                status_names[status],
                p_malignant,
                LABELS[is_malignant] if is_scored else None,
            ]
            class_columns = (
                [classes[class_index] if is_scored else None, *p_by_class] if classes else []
            )
            confidence_values = [
                CONFIDENCE_LEVELS[confidence_index] if is_scored else None
            ] * self.has_confidence
            yield row + other_values + class_columns + confidence_values

    def count_within_error_margin(self) -> int:
        """Count the labels that might differ if computed in float32."""
        margins = self._store.read_margins(self.threshold)[self.rows, self.columns][self.is_scored]
        return int(can_change_label(self.p_by_model[self.is_scored], margins, self.threshold).sum())

    def describe_tile(self, row: int) -> list[tuple[str, str]]:
        """Return (heading, text) pairs that describe one tile."""
        if not self.is_scored[row]:
            return [("Not scored", UNSCORED_CAUSES[TileStatus(self.status[row]).label])]
        label_text: str = LABELS[bool(self.is_malignant[row])]
        if self.has_confidence:
            label_text += f", {CONFIDENCE_LEVELS[self.confidence[row]]}"
        if self.is_above_threshold[row] and not self.is_malignant[row]:
            label_text += ", since its region is too small to count"
        p_malignant = format_probability(self.p_malignant[row], self.threshold)
        lines = [("Called", label_text), ("Probability of malignancy", p_malignant)]
        if classes := list(self.label_by_class):
            lines.append(("Class", classes[self.class_indices[row]]))
        if len(self.record.models) > 1:
            pairs = zip(self.record.models, self.p_by_model[row], strict=True)
            lines += [(f"By {model.name} alone", f"{p:.2f}") for model, p in pairs]
        if self.is_malignant[row] and np.isfinite(self.siou[row]):
            lines.append(("Overlap of its heatmaps (sIoU)", f"{self.siou[row]:.2f}"))
        return lines

    def select_gallery_tiles(self, count: int) -> dict[str, np.ndarray]:
        """Return up to `count` row indices per gallery title, omitting empty galleries."""
        rankings = {
            "Most malignant": (self.is_malignant, -self.p_malignant),
            "Most uncertain": (
                self.is_scored & (self.confidence != CONFIDENT),
                np.abs(self.p_malignant - self.threshold),
            ),
            "Most disputed": (self.has_disagreement, -np.ptp(self.p_by_model, axis=1)),
        }
        return {
            title: np.flatnonzero(is_eligible)[
                np.argsort(sort_key[is_eligible], kind="stable")[:count]
            ]
            for title, (is_eligible, sort_key) in rankings.items()
            if is_eligible.any()
        }
