"""Dense inference: run a network once over many overlapping windows, which share their cells.

The requested cells are covered with a few rectangles, each costing its area including the halo.
The result for a window is the mean of its cells.

A cell is computed with its whole receptive field around it, so it is the same in any rectangle.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explain.runtime.tensors import Origins, Scores
from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats
from models.errors import ModelError

CellScorer = Callable[[list[Pixels]], Iterable[Scores]]
"""Returns the logits, class activations and features of each cell (y, x) of each image."""


class Rectangle(NamedTuple):
    """In cells."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def compute_cost(self, halo: int) -> int:
        return (self.bottom - self.top + 2 * halo) * (self.right - self.left + 2 * halo)


def find_cover(required: NDArray[np.bool_], halo: int, max_cost: int) -> list[Rectangle]:
    """Return disjoint rectangles. None costs more than `max_cost`, unless it is a single cell."""
    rectangles = _find_cheapest_cover(required, Rectangle(0, 0, *required.shape), halo)
    return [part for rectangle in rectangles for part in _split_to_fit(rectangle, halo, max_cost)]


def sum_costs(rectangles: list[Rectangle], halo: int) -> int:
    return sum(rectangle.compute_cost(halo) for rectangle in rectangles)


def _find_cheapest_cover(
    required: NDArray[np.bool_], area: Rectangle, halo: int
) -> list[Rectangle]:
    """Return the bounding box or, if cheaper, the covers of both sides of the best cut."""
    rows, columns = (np.flatnonzero(required[area.window].any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return []
    top, left = area.top + int(rows[0]), area.left + int(columns[0])
    box = Rectangle(top, left, area.top + int(rows[-1]) + 1, area.left + int(columns[-1]) + 1)
    inside = required[box.window]
    # A second rectangle adds a halo, so it cannot pay unless it leaves out more than that.
    if inside.size - np.count_nonzero(inside) <= (2 * halo) ** 2:
        return [box]
    (row_cost, row), (column_cost, column) = (
        _find_best_cut(inside, halo),
        _find_best_cut(inside.T, halo),
    )
    sides = (
        (box._replace(bottom=top + row), box._replace(top=top + row))
        if row_cost <= column_cost
        else (box._replace(right=left + column), box._replace(left=left + column))
    )
    # A cut that gains nothing by itself may lead to others that do, as in a ring.
    parts = [part for side in sides for part in _find_cheapest_cover(required, side, halo)]
    return parts if sum_costs(parts, halo) < box.compute_cost(halo) else [box]


def _find_best_cut(required: NDArray[np.bool_], halo: int) -> tuple[float, int]:
    """Return the lowest total cost of the bounding boxes above and below a row, and that row."""
    # Only a change of shape is worth a cut.
    rows = 1 + np.flatnonzero((required[1:] != required[:-1]).any(axis=1))
    if not len(rows):
        return np.inf, 0
    above, below = (
        _compute_prefix_costs(required, halo),
        _compute_prefix_costs(required[::-1], halo)[::-1],
    )
    costs = above[rows - 1] + below[rows]
    best = np.lexsort([np.abs(2 * rows - len(required)), costs])[0]  # of equals, the most central
    return float(costs[best]), int(rows[best])


def _compute_prefix_costs(required: NDArray[np.bool_], halo: int) -> NDArray[np.intp]:
    """Return, for each row, the cost of the bounding box of that row and all above it."""
    heights = np.maximum.accumulate(required.any(axis=1) * np.arange(1, len(required) + 1))
    occupied = np.logical_or.accumulate(required, axis=0)
    widths = required.shape[1] - occupied.argmax(axis=1) - occupied[:, ::-1].argmax(axis=1)
    return (heights + 2 * halo) * (widths + 2 * halo)


def _split_to_fit(rectangle: Rectangle, halo: int, max_cost: int) -> list[Rectangle]:
    """Split into near-equal, near-square parts, which minimizes their halos."""
    top, left, bottom, right = rectangle
    height, width, row_count, column_count = bottom - top, right - left, 1, 1
    while True:
        largest = Rectangle(0, 0, -(-height // row_count), -(-width // column_count))
        if largest.compute_cost(halo) <= max_cost or largest.compute_cost(0) == 1:
            break
        if largest.bottom >= largest.right:
            row_count += 1
        else:
            column_count += 1
    ys = [top + height * step // row_count for step in range(row_count + 1)]
    xs = [left + width * step // column_count for step in range(column_count + 1)]
    return [
        Rectangle(ys[i], xs[j], ys[i + 1], xs[j + 1])
        for i, j in np.ndindex(row_count, column_count)
    ]


class DenseWindows:
    """Windows of one image, given by their origins in the network's input pixels."""

    def __init__(self, card: ModelCard, origins: Origins, max_pixels: int) -> None:
        self._card, self._cell_px = card, card.cell_px
        self._side, self._halo = card.input_px // self._cell_px, card.halo_px // self._cell_px
        self._origins, off_cell = np.divmod(origins, self._cell_px)
        if off_cell.any():
            raise ValueError(f"these tiles do not start on the cells of {card.name}")
        required = np.zeros(self._origins.max(axis=0) + self._side, bool)
        for top, left in self._origins.tolist():
            required[top : top + self._side, left : left + self._side] = True
        self._shape = required.shape
        self._rectangles = find_cover(required, self._halo, max_pixels // self._cell_px**2)

    @property
    def cost(self) -> int:
        """The number of cells that scoring computes."""
        return sum_costs(self._rectangles, self._halo)

    def score(self, pixels: Pixels, score_cells: CellScorer) -> Scores:
        """Score the windows. Their maps cover the full window."""
        count, logit_count = len(self._origins), self._card.logit_count
        logits, embeddings = np.zeros((count, logit_count), np.float32), None
        class_maps = np.zeros((*self._shape, logit_count), np.float32)
        images = [self._crop_with_halo(rectangle, pixels) for rectangle in self._rectangles]
        for rectangle, with_halo in zip(self._rectangles, score_cells(images), strict=True):
            cells = self._remove_halo(rectangle, with_halo)
            if embeddings is None:
                embeddings = np.zeros((count, cells.embeddings.shape[-1]), np.float32)
            class_maps[rectangle.window] = cells.maps
            self._accumulate_means(logits, cells.logits, rectangle)
            self._accumulate_means(embeddings, cells.embeddings, rectangle)
        assert embeddings is not None
        windows = np.lib.stride_tricks.sliding_window_view(class_maps, (self._side,) * 2, (0, 1))
        weights = _compute_margin_gradient(self._card, logits) / self._side**2
        return Scores(
            logits, np.einsum("tlyx,tl->tyx", windows[*self._origins.T], weights), embeddings
        )

    def _crop_with_halo(self, rectangle: Rectangle, pixels: Pixels) -> Pixels:
        top, left, bottom, right = rectangle
        rows, columns = (
            slice((start - self._halo) * self._cell_px, (stop + self._halo) * self._cell_px)
            for start, stop in ((top, bottom), (left, right))
        )
        return pixels[rows, columns]

    def _remove_halo(self, rectangle: Rectangle, cells: Scores) -> Scores:
        top, left, bottom, right = rectangle
        halo, height, width = self._halo, bottom - top, right - left
        if len(cells.logits) != height + 2 * halo:
            raise ModelError(
                f"the heatmap cells in the card of {self._card.name} are not its network's"
            )
        return cells.select(np.s_[halo : halo + height, halo : halo + width])

    def _accumulate_means(self, means: Floats, cells: Floats, rectangle: Rectangle) -> None:
        """Add the contribution of the cells in `rectangle` to each window's mean."""
        starts = self._origins - rectangle[:2]
        touching = np.flatnonzero(((starts > -self._side) & (starts < cells.shape[:2])).all(axis=1))
        for top in np.unique(starts[touching, 0]).tolist():
            by_column = cells[max(0, top) : top + self._side].sum(axis=0) / self._side**2
            for window in touching[starts[touching, 0] == top].tolist():
                left = starts[window, 1]
                means[window] += by_column[max(0, left) : left + self._side].sum(axis=0)


def _compute_margin_gradient(card: ModelCard, logits: Floats) -> Floats:
    """Compute Grad-CAM's margin gradient in NumPy, for logits pooled after the graph has run."""
    if card.logit_count == 1:
        return np.full_like(logits, -1 if card.is_malignant[0] else 1)
    is_likeliest = logits == logits.max(axis=1, keepdims=True)
    explained = np.array(card.is_malignant) if card.malignant_classes else is_likeliest

    def compute_softmax(classes: np.ndarray) -> Floats:
        masked = np.where(classes, logits, np.finfo(np.float32).min)
        odds = np.exp(masked - masked.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    with np.errstate(invalid="ignore", over="ignore"):  # an overflow is dealt with by rescoring
        return compute_softmax(explained) - compute_softmax(~explained)
