"""Compare a stored map with the ground truth: overlap by tissue area, lesion detection and FROC.

Lesion detection follows the rules of the CAMELYON16 evaluation script.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
import shapely
from scipy.spatial import KDTree
from shapely.geometry.base import BaseGeometry

from slidemaps.analysis.regions import polygonize_cells
from slidemaps.results import layout
from slidemaps.results.map_store import BENIGN, MALIGNANT, PREDICTION, MapStore
from slidemaps.results.tile_store import TileStore, open_tile_store
from slidemaps.validation.ground_truth import GroundTruth, intersect_areas, subtract_areas
from tiling.measurements import TissueAreas, extract_polygons
from wsi.errors import SlideError

PROBABILITY_BINS = 100
_MAX_SAMPLED_CELLS = 50_000

# Annotations under 75 µm apart, the size of five tumour cells, are one lesion.
_DILATION_UM = 75 / 2
# Isolated tumour cells span under 200 µm, which is 275 µm after dilation.
_MIN_LESION_AXIS_UM = 275
# The half-width of the suppression window in Baidu's NCRF: 12 cells of 64 px at 0.243 µm/px.
_SUPPRESSION_RADIUS_UM = 187

FALSE_POSITIVE_RATES = (0.25, 0.5, 1, 2, 4, 8)


class CellSample(NamedTuple):
    centers_px: np.ndarray  # x and y
    tissue_mm2: np.ndarray
    p_malignant: np.ndarray


class StoredMap:
    """A slide's predictions. Geometries are in level-0 pixels from the slide's origin."""

    def __init__(self, directory: Path) -> None:
        if not (
            TileStore.exists(directory / layout.TILE_STORE) and (directory / layout.MAPS).is_dir()
        ):
            raise SlideError(
                f"{directory} has lost its {layout.TILE_STORE} or {layout.MAPS}; "
                "run the slide again"
            )
        self.tile_store, self._maps = (
            open_tile_store(directory / layout.TILE_STORE),
            MapStore(directory / layout.MAPS),
        )
        self.grid, self.areas = self.tile_store.grid, self.tile_store.read_tissue_areas()
        self.slide_box = shapely.box(0, 0, *self.grid.slide)
        self.prediction: np.ndarray = self._maps.get_level(0, PREDICTION)[:]
        polygons, labels = polygonize_cells(self.grid, self.prediction)
        self.benign: BaseGeometry = shapely.MultiPolygon(polygons[labels == BENIGN].tolist())
        self.malignant: BaseGeometry = shapely.MultiPolygon(polygons[labels == MALIGNANT].tolist())

    @functools.cached_property
    def scored(self) -> BaseGeometry:
        polygons, _ = polygonize_cells(self.grid, self.prediction.clip(0, 1))
        return shapely.MultiPolygon(polygons.tolist())

    @functools.cached_property
    def _probability(self) -> np.ndarray:
        return self._maps.get_level(0)[self._maps.channels.index("probability")]

    def sample_cells(self, rows: np.ndarray, columns: np.ndarray) -> CellSample:
        low, high = (
            np.column_stack(
                [
                    self.grid.get_cell_edges_px(0, columns + end),
                    self.grid.get_cell_edges_px(1, rows + end),
                ]
            )
            for end in (0, 1)
        )
        tissue_mm2 = self.areas.measure_boxes_mm2(low, high)
        return CellSample((low + high) / 2, tissue_mm2, self._probability[rows, columns])


class OverlapAreas(NamedTuple):
    true_positive_mm2: float
    false_positive_mm2: float
    false_negative_mm2: float
    true_negative_mm2: float
    unscored_tumour_mm2: float  # annotated tumour that was not scored
    outlined_glass_mm2: float  # background inside the malignant annotations
    unjudged_mm2: float  # scored tissue without ground truth


class OverlapGeometry:
    def __init__(self, stored_map: StoredMap, ground_truth: GroundTruth) -> None:
        self.true_positive = intersect_areas(stored_map.malignant, ground_truth.malignant)
        self.false_positive = intersect_areas(stored_map.malignant, ground_truth.benign)
        self.false_negative = intersect_areas(stored_map.benign, ground_truth.malignant)
        self.true_negative = intersect_areas(stored_map.benign, ground_truth.benign)
        self.unscored_tumor = subtract_areas(ground_truth.malignant, stored_map.scored)
        self._stored_map, self._ground_truth = stored_map, ground_truth

    def measure_areas(self, areas: TissueAreas) -> OverlapAreas:
        evaluated = (
            self.true_positive,
            self.false_positive,
            self.false_negative,
            self.true_negative,
        )
        evaluated_mm2 = [areas.measure_total_mm2(shape) for shape in evaluated]
        annotated_mm2 = self._ground_truth.malignant.area * areas.mm2_per_px
        others_mm2 = (
            areas.measure_total_mm2(self.unscored_tumor),
            annotated_mm2 - areas.measure_total_mm2(self._ground_truth.malignant),
            areas.measure_total_mm2(self._stored_map.scored) - sum(evaluated_mm2),
        )
        # Round, so that the floating-point error of a subtraction does not count as an area.
        return OverlapAreas(*(abs(round(mm2, 9)) for mm2 in (*evaluated_mm2, *others_mm2)))


def compute_overlap_metrics(areas_mm2: np.ndarray) -> dict[str, float]:
    """Compute the metrics from the values of `OverlapAreas`. An undefined metric is NaN."""
    tp, fp, fn, tn, unscored = np.asarray(areas_mm2)[:5]
    with np.errstate(invalid="ignore"):
        return {
            "dice": 2 * tp / (2 * tp + fp + fn),
            "iou": tp / (tp + fp + fn),
            "sensitivity": tp / (tp + fn),
            "specificity": tn / (tn + fp),
            "precision": tp / (tp + fp),
            "sensitivity_with_unscored": tp / (tp + fn + unscored),
        }


def compute_probability_histogram(stored_map: StoredMap, ground_truth: GroundTruth) -> np.ndarray:
    """Return the mm² of benign (row 0) and malignant (row 1) tissue per probability bin.

    Each cell takes the ground truth at its centre. A large map is estimated from a sample of cells.
    """
    scored = np.flatnonzero(stored_map.prediction)
    count = min(len(scored), _MAX_SAMPLED_CELLS)
    sample = np.sort(np.random.default_rng(0).choice(scored, count, replace=False))
    cells = stored_map.sample_cells(*np.divmod(sample, stored_map.prediction.shape[1]))
    bins = np.minimum(cells.p_malignant * PROBABILITY_BINS, PROBABILITY_BINS - 1).astype(int)
    weights_mm2 = cells.tissue_mm2 * len(scored) / max(1, count)
    return np.array(
        [
            np.bincount(
                bins, weights_mm2 * contains_points(geometry, cells.centers_px), PROBABILITY_BINS
            )
            for geometry in (ground_truth.benign, ground_truth.malignant)
        ]
    )


def contains_points(area: BaseGeometry, points_px: np.ndarray) -> np.ndarray:
    shapely.prepare(area)
    return shapely.intersects_xy(area, *points_px.T)


def find_best_threshold(histogram_mm2: np.ndarray) -> tuple[float, float] | None:
    """Return the threshold with the best Dice, and that Dice, from the summed histograms."""
    false_positives, true_positives = histogram_mm2[:, ::-1].cumsum(axis=1)[:, ::-1]
    if not (true_positives[0] and false_positives[0]):
        return None
    dice = 2 * true_positives / (true_positives + false_positives + true_positives[0])
    tied = np.flatnonzero(dice >= dice.max() - 1e-9)
    return float(tied[len(tied) // 2] / PROBABILITY_BINS), float(dice.max())


class LesionRecord(NamedTuple):
    """A row of lesions.csv. Coordinates are in level-0 pixels."""

    kind: Literal["found", "missed", "false_positive", "isolated_cells"]
    x: int
    y: int
    p_malignant: float | None  # of the best detection in it
    major_axis_mm: float | None


def match_lesions(stored_map: StoredMap, ground_truth: GroundTruth) -> list[LesionRecord]:
    """Return a record for each lesion, and one for each detection outside all lesions."""
    um_per_px = np.array(stored_map.grid.spacing)
    lesions = merge_lesions(shapely.transform(ground_truth.malignant, lambda px: px * um_per_px))
    points_px, probabilities = _find_detections(stored_map, ground_truth)
    detection_indices, lesion_indices = shapely.STRtree(lesions).query(
        shapely.points(points_px * um_per_px), "intersects"
    )
    best_probabilities = np.full(len(lesions), -1.0)
    np.maximum.at(best_probabilities, lesion_indices, probabilities[detection_indices])

    records = []
    for lesion, probability in zip(lesions, best_probabilities.tolist(), strict=True):
        axis_um, is_detected = measure_major_axis(lesion), probability >= 0
        x, y = np.round(lesion.point_on_surface().coords[0] / um_per_px).astype(int).tolist()
        record = LesionRecord("found", x, y, probability if is_detected else None, axis_um / 1000)
        if axis_um < _MIN_LESION_AXIS_UM:
            record = record._replace(kind="isolated_cells")
        elif not is_detected:
            record = record._replace(kind="missed")
        records.append(record)
    for unmatched in np.delete(np.arange(len(points_px)), detection_indices):
        x, y = points_px[unmatched].astype(int).tolist()
        records.append(LesionRecord("false_positive", x, y, float(probabilities[unmatched]), None))
    return records


def merge_lesions(tumor_um: BaseGeometry) -> np.ndarray:
    """Dilate the tumour annotations, merge those that touch, and fill their holes."""
    # Freehand annotations have a vertex at every pixel, which makes dilation slow.
    dilated = extract_polygons(tumor_um.simplify(1).buffer(_DILATION_UM))
    return extract_polygons(shapely.union_all(shapely.polygons(shapely.get_exterior_ring(dilated))))


def measure_major_axis(polygon: shapely.Polygon) -> float:
    """Return the major axis of the ellipse with the same second moments, as CAMELYON16 does."""
    ring = shapely.get_coordinates(polygon.exterior)
    moments = cv2.moments((ring - ring.mean(axis=0)).astype(np.float32))
    covariance = [[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]
    return 4 * float(np.sqrt(np.linalg.eigvalsh(covariance).max() / moments["m00"]))


def _find_detections(
    stored_map: StoredMap, ground_truth: GroundTruth
) -> tuple[np.ndarray, np.ndarray]:
    """Return the locations and probabilities of the map's maxima in evaluated, malignant tissue."""
    rows, columns = np.nonzero(stored_map.prediction == MALIGNANT)
    centers_px, tissue_mm2, probabilities = stored_map.sample_cells(rows, columns)
    is_evaluated = contains_points(ground_truth.benign, centers_px)
    is_evaluated[~is_evaluated] = contains_points(ground_truth.malignant, centers_px[~is_evaluated])
    valid = np.flatnonzero(is_evaluated & (tissue_mm2 > 0))

    # The map has one probability per stride, so each stride's candidate is its most central cell.
    stride = stored_map.grid.stride_cells
    steps, offsets = np.divmod([rows[valid], columns[valid]], stride)
    step_indices = steps[0] * stored_map.prediction.shape[1] + steps[1]
    order = np.lexsort([np.hypot(*(offsets - (stride - 1) / 2)), step_indices])
    candidates = valid[order[np.unique(step_indices[order], return_index=True)[1]]]
    points_um = centers_px[candidates] * stored_map.grid.spacing
    maxima = candidates[suppress_non_maxima(points_um, probabilities[candidates])]
    return centers_px[maxima], probabilities[maxima]


def suppress_non_maxima(points_um: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the indices of the maxima: the highest point, then the highest outside its window."""
    tree, is_suppressed, maxima = KDTree(points_um), np.zeros(len(points_um), bool), []
    for index in np.argsort(-probabilities, kind="stable").tolist():
        if not is_suppressed[index]:
            maxima.append(index)
            neighbors = tree.query_ball_point(points_um[index], _SUPPRESSION_RADIUS_UM, p=np.inf)
            is_suppressed[neighbors] = True
    return np.array(maxima, np.intp)


class SlideDetections(NamedTuple):
    """One slide's input to the FROC curve."""

    lesion_count: int  # excluding isolated tumour cells, which are ignored
    true_positives: np.ndarray  # the probability of each detected lesion
    false_positives: np.ndarray

    @classmethod
    def from_records(cls, records: Sequence[LesionRecord]) -> "SlideDetections":
        true_positives, false_positives = (
            np.array([record.p_malignant for record in records if record.kind == kind], np.float32)
            for kind in ("found", "false_positive")
        )
        return cls(
            len(true_positives) + sum(m.kind == "missed" for m in records),
            true_positives,
            false_positives,
        )


class FrocCurve:
    """Sorts the detections once and takes per-slide weights, so that bootstrapping is fast."""

    def __init__(self, slides: Sequence[SlideDetections]) -> None:
        self._lesion_counts = np.array([slide.lesion_count for slide in slides])
        groups = [
            group for slide in slides for group in (slide.false_positives, slide.true_positives)
        ]
        group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        probabilities = np.concatenate(groups)
        order = np.argsort(-probabilities, kind="stable")
        self._slide_indices, self._is_hit = np.divmod(group_indices[order], 2)
        # Detections with equal probability cross a threshold together.
        self._threshold_indices = np.flatnonzero(np.diff(probabilities[order], append=-1))

    def compute_curve(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the false positives per slide and the sensitivity, by descending threshold."""
        detection_weights = weights[self._slide_indices]
        hits = np.append(0, (detection_weights * self._is_hit).cumsum()[self._threshold_indices])
        false_positives = np.append(0, detection_weights.cumsum()[self._threshold_indices]) - hits
        with np.errstate(invalid="ignore"):
            return false_positives / weights.sum(), hits / (weights @ self._lesion_counts)

    def compute_sensitivities(self, weights: np.ndarray) -> np.ndarray:
        """Return the sensitivity at `FALSE_POSITIVE_RATES`. The mean is the CAMELYON16 score."""
        return np.interp(FALSE_POSITIVE_RATES, *self.compute_curve(weights))
