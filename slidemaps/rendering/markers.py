"""Number the largest malignant regions on a map, and ring those that are too small to notice."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from slidemaps.rendering.panels import draw_tags
from slidemaps.results.label_map import Region
from wsi.geometry import Pixels

NUMBERED_REGION_COUNT = 10  # as many as the report's table lists
RING_RADIUS_PX = 9
_NUMBER_SIZE_PX = 18
_MIN_INSIDE_WIDTH_PX = 60  # a number would hide too much of a narrower region
_DIRECTIONS = np.array(
    [(1, -1), (-1, -1), (1, 1), (-1, 1), (1.4, 0), (-1.4, 0), (0, -1.4), (0, 1.4)]
)


class RegionMarker(NamedTuple):
    """Coordinates are (x, y), in pixels of the image."""

    number: int
    number_center: np.ndarray
    anchor: np.ndarray  # a point of the region
    has_ring: bool

    @property
    def leader_line(self) -> np.ndarray:
        """The two ends of the line from the region, or its ring, to the number."""
        offset = self.number_center - self.anchor
        direction = offset / (np.hypot(*offset) or 1)
        start = self.anchor + RING_RADIUS_PX * self.has_ring * direction
        return np.array([start, self.number_center - _NUMBER_SIZE_PX / 2 * direction])


def locate_region_markers(
    regions: Sequence[Region], box_px: Sequence[float], size: Sequence[float]
) -> list[RegionMarker]:
    """Return markers for an image of `size` that shows `box_px`. `regions` are largest first."""
    corner_px, extent_px = np.reshape(box_px, (2, 2))
    malignant = [region.polygon for region in regions if region.label == "malignant"]
    polygons = shapely.transform(
        np.array(malignant[:NUMBERED_REGION_COUNT], object),
        lambda points_px: (points_px - corner_px) / extent_px * size,
    )
    polygons = shapely.intersection(polygons, shapely.box(0, 0, size[0], size[1]))
    visible = {number: polygon for number, polygon in enumerate(polygons, 1) if polygon.area}
    ring_centers = {
        number: np.array(polygon.centroid.coords[0])
        for number, polygon in visible.items()
        if shapely.minimum_bounding_radius(polygon) < RING_RADIUS_PX
    }
    markers: list[RegionMarker] = []
    for number, polygon in visible.items():
        if polygon.area >= _MIN_INSIDE_WIDTH_PX**2:
            center = np.array(polygon.point_on_surface().coords[0])
            markers.append(RegionMarker(number, center, center, has_ring=False))
            continue
        # The outermost point in each direction, so that the number does not cover the region.
        points = np.atleast_2d(ring_centers.get(number, shapely.get_coordinates(polygon)))
        anchors = points[(points @ _DIRECTIONS.T).argmax(axis=0)]
        centers = anchors + _NUMBER_SIZE_PX * _DIRECTIONS
        occupied = [marker.number_center for marker in markers]
        occupied += [center for other, center in ring_centers.items() if other != number]
        index = _select_clear_direction(anchors, centers, occupied, size)
        markers.append(RegionMarker(number, centers[index], anchors[index], number in ring_centers))
    return markers


def _select_clear_direction(
    anchors: np.ndarray, centers: np.ndarray, occupied: Sequence[np.ndarray], size: Sequence[float]
) -> int:
    """Return the index of the first number and line that avoid the edges and `occupied` points."""
    clearances = 2 * np.minimum(centers, np.subtract(size, centers)).min(axis=1)
    for point in occupied:
        for points in (centers, (anchors + centers) / 2):
            clearances = np.minimum(clearances, np.abs(points - point).max(axis=1))
    return int(np.minimum(clearances, _NUMBER_SIZE_PX).argmax())


def draw_region_markers(pixels: Pixels, markers: Sequence[RegionMarker]) -> Pixels:
    """Return a copy of `pixels` with `markers`."""
    image = pixels.copy()
    for gray, thickness in ((255, 3), (20, 1)):
        for marker in markers:
            start, end = np.round(marker.leader_line).astype(int).tolist()
            cv2.line(image, start, end, (gray,) * 3, thickness, cv2.LINE_AA)
            if marker.has_ring:
                center = np.round(marker.anchor).astype(int).tolist()
                cv2.circle(image, center, RING_RADIUS_PX, (gray,) * 3, thickness, cv2.LINE_AA)
    tags = {str(marker.number): marker.number_center for marker in markers}
    return draw_tags(image, tags, _NUMBER_SIZE_PX)
