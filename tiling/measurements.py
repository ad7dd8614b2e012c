"""Split a tissue mask into fragments, and measure tissue areas and lengths within polygons.

Measurements use the mask, so they are independent of the tile size and accurate to about one
mask pixel. Lengths follow the centerline, because needle cores bend.
"""

from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely.geometry.base import BaseGeometry

from wsi.geometry import BoxesPx, Mask, SizePx, SpacingUm

_MIN_STRAIGHT_FILL = 0.85  # fraction of the minimum bounding rectangle
_MIN_LENGTH_IN_WIDTHS = 3
_RASTER_SIDE_PX = 160
_MIN_SECTION_PX = 4

DEBRIS = 0  # the fragment number shared by all debris
# Debris is below both the area and the fraction of the largest fragment. The smallest microarray
# spots have 0.28 mm².
_MAX_DEBRIS_MM2, _MAX_DEBRIS_FRACTION = 0.1, 0.1
_MARGIN_BLOCKS = 2  # padding, so that a contour can extend beyond the slide's edge


def extract_polygons(geometries: ArrayLike) -> np.ndarray:
    """Split geometries into polygons, dropping the lines and points that an overlay leaves."""
    parts = shapely.get_parts(shapely.get_parts(geometries))  # collections hold multipolygons
    return parts[shapely.area(parts) > 0]


class TissueAreas:
    """Measures tissue area. Polygons are in level-0 pixels and must lie inside the slide."""

    def __init__(self, spacing: SpacingUm, tissue: Mask | None, step: SizePx) -> None:
        """A pixel of `tissue` spans `step` level-0 pixels. With no mask, all counts as tissue."""
        self.spacing, self.tissue, self.step = spacing, tissue, step
        self.mm2_per_px = spacing.x * spacing.y / 1e6
        # Integral image: at each pixel corner, the number of set pixels above and to the left.
        self._integral = None if tissue is None else cv2.integral(tissue.view(np.uint8))

    def measure_mm2(self, polygons: np.ndarray) -> NDArray[np.float64]:
        areas_px = shapely.area(polygons) if self._integral is None else self._measure_px(polygons)
        return areas_px * self.spacing.x * self.spacing.y / 1e6

    def measure_total_mm2(self, geometries: ArrayLike) -> float:
        """Measure the tissue inside non-overlapping geometries of any type."""
        return float(self.measure_mm2(extract_polygons(geometries)).sum())

    def measure_boxes_mm2(self, low_px: np.ndarray, high_px: np.ndarray) -> NDArray[np.float64]:
        """Measure the tissue inside boxes, given their top-left and bottom-right (x, y)."""
        if self._integral is None:
            return (high_px - low_px).prod(axis=1) * self.mm2_per_px
        (left, top), (right, bottom) = (low_px / self.step).T, (high_px / self.step).T
        inside = self._sum_above(left, right, bottom) - self._sum_above(left, right, top)
        return inside * np.prod(self.step) * self.mm2_per_px

    def _measure_px(self, polygons: np.ndarray) -> NDArray[np.float64]:
        """Sum the tissue above each polygon edge, signed by the edge's direction."""
        oriented = shapely.orient_polygons(polygons)  # holes get the opposite orientation
        rings, polygon_of_ring = shapely.get_rings(oriented, return_index=True)
        points_px, ring_of_point = shapely.get_coordinates(rings, return_index=True)
        points = points_px / self.step
        edges = np.flatnonzero((np.diff(ring_of_point) == 0) & (np.diff(points[:, 0]) != 0))
        edge_of_step, *steps = _split_into_steps(points[edges], points[edges + 1])
        polygon_indices = polygon_of_ring[ring_of_point[edges[edge_of_step]]]
        return np.abs(
            np.bincount(polygon_indices, self._sum_above(*steps), len(polygons))
        ) * np.prod(self.step)

    def _sum_above(
        self, from_x: np.ndarray, to_x: np.ndarray, y: np.ndarray
    ) -> NDArray[np.float64]:
        return self._interpolate_integral(to_x, y) - self._interpolate_integral(from_x, y)

    def _interpolate_integral(self, x: np.ndarray, y: np.ndarray) -> NDArray[np.float64]:
        """Interpolate the integral image. It is bilinear between corners, so this is exact."""
        assert self._integral is not None
        top = np.minimum(y.astype(int), self._integral.shape[0] - 2)
        left = np.minimum(x.astype(int), self._integral.shape[1] - 2)
        dx, dy = x - left, y - top
        upper, lower = (
            self._integral[row, left] * (1 - dx) + self._integral[row, left + 1] * dx
            for row in (top, top + 1)
        )
        return upper * (1 - dy) + lower * dy


def _split_into_steps(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Approximate edges by horizontal steps: one if horizontal, else each under a pixel long.

    Returns:
        For each step, its edge index, start x, end x and y.
    """
    spans = ends - starts
    counts = np.where(spans[:, 1] == 0, 1, np.ceil(np.abs(spans).max(axis=1))).astype(int)
    edges = np.repeat(np.arange(len(counts)), counts)
    step_indices = np.arange(len(edges)) - (counts.cumsum() - counts)[edges]
    (x, y), (dx, dy) = starts[edges].T, (spans / counts[:, None])[edges].T
    return edges, x + step_indices * dx, x + (step_indices + 1) * dx, y + (step_indices + 0.5) * dy


def compute_centerline(polygon: BaseGeometry, tissue_points: np.ndarray) -> shapely.LineString:
    """Return a centerline that extends past both ends. The arguments share one isotropic unit."""
    rectangle = shapely.oriented_envelope(shapely.linestrings(tissue_points))
    if not isinstance(rectangle, shapely.Polygon):  # the points lie on one line
        rectangle = shapely.oriented_envelope(polygon)
    is_straight = polygon.area >= _MIN_STRAIGHT_FILL * rectangle.area
    is_connected = shapely.get_num_geometries(polygon) == 1
    if (
        is_connected
        and not is_straight
        and (curved := _trace_curved_centerline(polygon)) is not None
    ):
        return curved
    corners = shapely.get_coordinates(rectangle)[:4]
    long_side = max(np.diff(corners[:3], axis=0), key=np.linalg.norm)
    return shapely.LineString(corners.mean(axis=0) + np.outer([-1, 1], long_side))


def _trace_curved_centerline(polygon: BaseGeometry) -> shapely.LineString | None:
    """Join the centers of the cross-sections. Return None if `polygon` is not elongated enough."""
    low, high = np.reshape(polygon.bounds, (2, 2))
    pixel_size = (high - low).max() / _RASTER_SIDE_PX
    width, height = np.ceil((high - low) / pixel_size).astype(int) + 3
    ring = shapely.get_coordinates(shapely.get_geometry(polygon, 0).exterior)
    inside = np.zeros((height, width), np.uint8)
    cv2.fillPoly(inside, [np.round((ring - low) / pixel_size).astype(np.int32) + 1], (1,))
    depth_px = cv2.distanceTransform(inside, cv2.DIST_L2, cv2.DIST_MASK_5)
    # Across a band of even width, the mean distance to an edge is a quarter of that width.
    width_px = 4 * float(depth_px[inside > 0].mean())

    endpoint = int(_compute_geodesic_distance(int(inside.argmax()), inside).argmax())
    forwards = _compute_geodesic_distance(endpoint, inside)
    if forwards.max() < _MIN_LENGTH_IN_WIDTHS * width_px:
        return None
    backwards = _compute_geodesic_distance(int(forwards.argmax()), inside)
    # Distances start at a corner, so their contours are perpendicular only in the far half.
    first_half, second_half = (_find_section_centers(s, width_px) for s in (backwards, forwards))
    centers = (np.vstack([first_half[::-1], second_half]) - 1) * pixel_size + low
    # Smoothed, so that ragged edges add no length.
    centers[1:-1] = (centers[:-2] + 2 * centers[1:-1] + centers[2:]) / 4
    extension = 3 * width_px * pixel_size
    before, after = (
        _extrapolate_point(centers[::-1], extension),
        _extrapolate_point(centers, extension),
    )
    return shapely.LineString([before, *centers, after])


def _extrapolate_point(centers: np.ndarray, extension: float) -> np.ndarray:
    """Extrapolate a point past the last center, continuing the curvature."""
    last_step, previous_step = centers[-1] - centers[-2], (centers[-2] - centers[-4]) / 2
    step = last_step + (last_step - previous_step) / 2
    return centers[-1] + step * extension / max(float(np.linalg.norm(step)), 1e-9)


def _find_section_centers(distances: np.ndarray, width_px: float) -> np.ndarray:
    """Return the (x, y) centers of the far half's sections, except the last, often a corner."""
    first = distances.max() // 2
    rows, columns = np.nonzero(distances > first)
    count = max(3, round((distances.max() - first) / max(width_px / 2, _MIN_SECTION_PX)))
    sections = (distances[rows, columns] - first - 1) * count // (distances.max() - first)
    sums = np.column_stack([np.bincount(sections, coordinates) for coordinates in (columns, rows)])
    return (sums / np.bincount(sections)[:, None])[:-1]


def _compute_geodesic_distance(start: int, inside: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from `start` within `inside`, counting from 1; 0 outside."""
    # Alternating these kernels grows an octagon, which approximates a circle.
    kernels = [cv2.getStructuringElement(k, (3, 3)) for k in (cv2.MORPH_CROSS, cv2.MORPH_RECT)]
    reached, reached_counts = np.zeros_like(inside), np.zeros(inside.shape, np.int32)
    reached.flat[start] = 1
    iteration = count = 0
    while count < (count := cv2.countNonZero(reached)):
        reached_counts += reached
        iteration += 1
        # The square kernel passes diagonal connections, so use it when the cross is stuck.
        dilated = cv2.dilate(reached, kernels[iteration % 2]) & inside
        is_stuck = cv2.countNonZero(dilated) == count
        reached = cv2.dilate(reached, kernels[1]) & inside if is_stuck else dilated
    return np.where(reached_counts > 0, iteration + 1 - reached_counts, 0)


class AxialLengths(NamedTuple):
    """Lengths along the centerline of a tissue fragment."""

    total_mm: float
    covered_mm: float  # covered by any focus
    spanned_mm: float  # from the first focus to the last, including gaps


class TissueLengths:
    """Measures tissue length. Polygons are in level-0 pixels."""

    def __init__(self, areas: TissueAreas) -> None:
        self._tissue, self._step = areas.tissue, areas.step
        self._mm_per_px = np.divide(areas.spacing, 1000)
        border = np.empty((0, 2))
        if areas.tissue is not None:
            mask = areas.tissue.view(np.uint8)
            contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
            border = np.concatenate([border, *(contour[:, 0] for contour in contours)])
        self._border_px = (border[np.argsort(border[:, 1], kind="stable")] + 0.5) * areas.step
        self._border_y_px = self._border_px[:, 1].copy()

    def measure_longest_mm(self, polygons: np.ndarray) -> float:
        """Return the maximum diameter of the tissue in any one polygon."""
        low, high = shapely.bounds(polygons).reshape(-1, 2, 2).transpose(1, 0, 2)
        diagonals_mm, longest_mm = np.hypot(*((high - low) * self._mm_per_px).T), 0.0
        for index in np.argsort(-diagonals_mm):
            if diagonals_mm[index] <= longest_mm:
                break
            if len(points := self._find_boundary_points_mm(polygons[index])) > 1:
                hull = shapely.get_coordinates(shapely.linestrings(points).convex_hull)
                distances = np.linalg.norm(hull[:, None] - hull, axis=2)
                longest_mm = max(longest_mm, float(distances.max()))
        return longest_mm

    def measure_axial(self, polygon: BaseGeometry, foci: np.ndarray) -> AxialLengths:
        """Measure along the centerline of `polygon`. `foci` are polygons inside it."""
        points = self._find_boundary_points_mm(polygon)
        if len(points) < 2:
            return AxialLengths(0, 0, 0)
        line = compute_centerline(
            shapely.transform(polygon, lambda xy: xy * self._mm_per_px), points
        )
        first_mm, last_mm = _project_onto_line(points, line)
        points_by_focus = (self._find_boundary_points_mm(focus) for focus in foci)
        intervals = sorted(
            _project_onto_line(focus_points, line)
            for focus_points in points_by_focus
            if len(focus_points)
        )
        if not intervals:
            return AxialLengths(last_mm - first_mm, 0, 0)
        starts, ends = np.clip(intervals, first_mm, last_mm).T
        reached = np.maximum.accumulate(ends)
        spanned_mm = float(reached[-1] - starts[0])
        gaps_mm = float(np.maximum(0, starts[1:] - reached[:-1]).sum())
        return AxialLengths(last_mm - first_mm, spanned_mm - gaps_mm, spanned_mm)

    def _find_boundary_points_mm(self, polygon: BaseGeometry) -> np.ndarray:
        """Return the polygon's vertices on tissue, and the tissue border points inside it."""
        corners = shapely.get_coordinates(polygon)
        if self._tissue is None or not len(corners):
            return corners * self._mm_per_px
        last_pixel = np.subtract(self._tissue.shape[::-1], 1)
        columns, rows = np.minimum(corners // self._step, last_pixel).astype(int).T
        (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0)
        near = self._border_px[slice(*self._border_y_px.searchsorted([top, bottom]))]
        near = near[(left <= near[:, 0]) & (near[:, 0] <= right)]
        if len(near):
            near = near[shapely.contains_xy(polygon, *near.T)]
        return np.concatenate([corners[self._tissue[rows, columns]], near]) * self._mm_per_px


def _project_onto_line(points: np.ndarray, line: shapely.LineString) -> tuple[float, float]:
    """Project the points onto `line`, and return the minimum and maximum distance along it."""
    distances = shapely.line_locate_point(line, shapely.points(points))
    return float(distances.min()), float(distances.max())


class TissueFragments:
    """Fragments, numbered from 1 in reading order. They depend on the tissue mask, not on tiles."""

    def __init__(self, areas: TissueAreas, slide: SizePx) -> None:
        assert areas.tissue is not None
        self._block_px = 2 * np.array(areas.step)
        blocks = _pool_2x2(areas.tissue)
        # Dilate, so that each contour runs over background and encloses its entire fragment.
        dilated = cv2.dilate(blocks, np.ones((3, 3), np.uint8))
        contours, _ = cv2.findContours(dilated, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        polygons = [self._to_polygon(contour, slide) for contour in contours]
        sizes_mm2 = np.array([areas.measure_total_mm2(polygon) for polygon in polygons])
        smallest_mm2 = min(_MAX_DEBRIS_MM2, _MAX_DEBRIS_FRACTION * sizes_mm2.max(initial=0))
        large = np.flatnonzero(sizes_mm2 >= smallest_mm2)
        ordered = large[sort_in_reading_order([polygons[index].bounds for index in large])]

        self.polygons: dict[int, BaseGeometry] = {}
        numbers = np.full(blocks.shape, DEBRIS, np.int32)
        for number, index in enumerate(ordered, 1):
            self.polygons[number] = polygons[index]
            cv2.fillPoly(numbers, [contours[index]], (number,))
        if debris := [polygons[index] for index in np.flatnonzero(sizes_mm2 < smallest_mm2)]:
            self.polygons[DEBRIS] = shapely.multipolygons(extract_polygons(debris))
        self._numbers, self._is_tissue = numbers, blocks > 0

    def _to_polygon(self, contour: np.ndarray, slide: SizePx) -> BaseGeometry:
        points_px = (contour[:, 0] + 0.5 - _MARGIN_BLOCKS) * self._block_px
        valid = shapely.make_valid(shapely.Polygon(points_px), method="structure")
        return shapely.multipolygons(
            extract_polygons(valid.intersection(shapely.box(0, 0, *slide)))
        )

    def get_label_points_px(self) -> dict[int, tuple[float, float]]:
        """Return a point inside each fragment, at which to draw its number."""
        fragments = {number: shape for number, shape in self.polygons.items() if number != DEBRIS}
        return {number: shape.point_on_surface().coords[0] for number, shape in fragments.items()}

    def assign_tiles(self, tiles: BoxesPx) -> NDArray[np.int32]:
        """Return the fragment at each tile's center, or else the one with most tissue in it."""
        low, high = tiles[:, :2], tiles[:, :2] + tiles[:, 2:] - 1
        starts, centers, ends = (
            points // self._block_px + _MARGIN_BLOCKS for points in (low, (low + high) // 2, high)
        )
        numbers = self._numbers[centers[:, 1], centers[:, 0]]
        for tile in np.flatnonzero(~self._is_tissue[centers[:, 1], centers[:, 0]]):
            (left, top), (right, bottom) = starts[tile], ends[tile] + 1
            window = np.s_[top:bottom, left:right]
            counts = np.bincount(self._numbers[window][self._is_tissue[window]], minlength=1)
            numbers[tile] = counts.argmax()
        return numbers


def _pool_2x2(tissue: Mask) -> NDArray[np.uint8]:
    """Pad the mask and max-pool it over 2 × 2 blocks."""
    margin_px = 2 * _MARGIN_BLOCKS
    padded = np.pad(tissue, [(margin_px, margin_px + side % 2) for side in tissue.shape])
    rows = padded[::2] | padded[1::2]
    return (rows[:, ::2] | rows[:, 1::2]).view(np.uint8)


def sort_in_reading_order(bounds: list[tuple[float, float, float, float]]) -> list[int]:
    """Return indices in rows from the top, each from the left. A row may slope."""
    low, high = np.reshape(bounds, (-1, 2, 2)).transpose(1, 0, 2)
    (x, y), heights = ((low + high) / 2).T, (high - low)[:, 1]
    rows: list[list[int]] = []
    for index in np.lexsort([y, x]).tolist():
        ends = np.array([row[-1] for row in rows], int)
        offsets = np.abs(y[index] - y[ends])
        is_aligned = offsets < np.maximum(heights[index], heights[ends]) / 2
        is_adjacent = is_aligned & (offsets < x[index] - x[ends])
        if is_adjacent.any():
            rows[np.where(is_adjacent, offsets, np.inf).argmin()].append(index)
        else:
            rows.append([index])
    return [index for row in sorted(rows, key=lambda row: y[row].mean()) for index in row]
