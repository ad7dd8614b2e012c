"""Convert a label raster to polygons, in time linear in its size and in the number of corners."""

import cv2
import numpy as np
import shapely


def polygonize_labels(
    labels: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return valid polygons, with holes, of a raster's non-zero values, and the value of each.

    Cells that touch only at a corner are not connected. `x_edges` and `y_edges` are the
    coordinates of the cell boundaries.

    The order of polygons and vertices is part of the result format: files without a manifest are
    recognized as unedited by exporting them again and comparing the bytes.
    """
    for _ in range(2):  # drop empty and duplicate rows, then columns: a tile spans many cells
        labels, y_edges = labels[np.diff(y_edges) > 0], np.unique(y_edges)
        differs = np.append(True, (labels[1:] != labels[:-1]).any(axis=1))
        labels, y_edges = labels[differs], y_edges[np.append(differs, True)]
        labels, x_edges, y_edges = labels.T, y_edges, x_edges

    values = np.unique(labels[labels > 0])
    by_value = [_polygonize_mask(np.pad(labels == value, 1), x_edges, y_edges) for value in values]
    polygons = np.concatenate([np.empty(0, object), *by_value])
    # By top left corner, which has the y of the first vertex and the x of the last distinct one.
    exteriors = shapely.get_exterior_ring(polygons)
    first, last = (shapely.get_point(exteriors, index) for index in (0, -2))
    order = np.lexsort([shapely.get_x(last), shapely.get_y(first)])
    return polygons[order], values.repeat([len(group) for group in by_value])[order]


def _polygonize_mask(mask: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray) -> np.ndarray:
    """Return a polygon for each 4-connected component of `mask`, which has a border of False.

    Each corner of an outline joins a horizontal and a vertical side. So in row order, corners
    `2k` and `2k + 1` are the ends of horizontal side `k`; in column order, likewise of a vertical.
    """
    _, components = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    is_side = mask[:-1] != mask[1:]
    is_corner = is_side[:, :-1] != is_side[:, 1:]
    # Where two cells touch only diagonally, a vertex holds two corners.
    is_saddle = is_side[:, :-1] & is_side[:, 1:] & (mask[1:, :-1] != mask[1:, 1:])
    rows, columns = np.nonzero(is_corner | is_saddle)
    counts = 1 + is_saddle[rows, columns]
    rows, columns = rows.repeat(counts), columns.repeat(counts)
    top_left, top_right, bottom_left, bottom_right = (
        components[rows + dy, columns + dx] for dy, dx in np.ndindex(2, 2)
    )

    # At a saddle the corners wrap the two cells, or the two gaps if the cells are of one
    # component, so that no ring touches itself.
    is_joined = np.maximum(top_left, top_right) == np.maximum(bottom_left, bottom_right)
    ends_side = np.arange(len(rows)) % 2 == 1
    points_up = ends_side == ((top_left > 0) != is_joined)
    by_column = np.lexsort([~points_up, rows, columns])
    vertical_partners = np.empty_like(by_column)
    vertical_partners[by_column] = by_column.reshape(-1, 2)[:, ::-1].ravel()

    # A side runs rightwards if its component lies below it.
    starts = np.arange(0, len(rows), 2) + (bottom_right[::2] == 0)
    sides, side_counts = _trace_cycles(vertical_partners[starts ^ 1] // 2)
    corners = np.column_stack([starts[sides], starts[sides] ^ 1]).ravel()
    lengths = 2 * side_counts
    offsets, ring_indices = lengths.cumsum() - lengths, np.arange(len(lengths)).repeat(lengths)
    first_corners = corners[offsets]
    # Rings start at their top left corner, but exteriors with a first side of one cell at its end.
    shifts = columns[first_corners ^ 1] - columns[first_corners] <= 1
    positions = np.arange(len(corners)) + (shifts - offsets)[ring_indices]
    corners = corners[offsets[ring_indices] + positions % lengths[ring_indices]]
    points = np.column_stack([x_edges[columns[corners]], y_edges[rows[corners]]])
    rings = shapely.linearrings(points, indices=ring_indices)
    # A component's topmost side is on its exterior ring, which therefore comes before its holes.
    owners = np.maximum(top_right, bottom_right)[first_corners & ~1] - 1
    order = np.argsort(owners, kind="stable")
    return shapely.polygons(rings[order], indices=owners[order])


def _trace_cycles(successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a permutation's cycles, concatenated and each from its lowest index, and lengths."""
    remaining, order, ends = successors.tolist(), [], [0]
    for index in range(len(remaining)):
        while (successor := remaining[index]) >= 0:
            order.append(index)
            remaining[index], index = -1, successor
        if len(order) > ends[-1]:
            ends.append(len(order))
    return np.array(order), np.diff(ends)
