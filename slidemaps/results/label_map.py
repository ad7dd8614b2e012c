"""The predicted labels of a slide, as an in-memory raster and as regions read from GeoJSON."""

import functools
import json
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import affinity

from explain.ensemble import CONFIDENT, OOD
from models.bundle.probabilities import Floats
from slidemaps.results.run_record import RunRecord
from tiling.grid import TileGrid
from wsi.annotations.provenance import AREA_KEY, MEAN_PROBABILITY_KEY
from wsi.geometry import Mask, PointPx

CellArray = NDArray[np.uint8]


@dataclass(frozen=True)
class Region:
    """A connected area of tissue with one label or class.

    Attributes:
        label: `"benign"` or `"malignant"`.
        polygon: The boundary, in level-0 pixels from the slide's origin.
        area_mm2: The area of the tissue inside `polygon`, without background.
        mean_p_malignant: The mean probability of malignancy of the tiles whose centres lie inside
            `polygon`, or None if there are none.
        class_name: The class, for a region of `SlideResult.class_regions`; otherwise None.
    """

    label: str
    polygon: shapely.Polygon
    area_mm2: float
    mean_p_malignant: float | None
    class_name: str | None = None

    def _repr_svg_(self) -> str:
        """Draw the polygon in a notebook, flipped because Shapely's y axis points up."""
        return affinity.scale(self.polygon, yfact=-1)._repr_svg_()


def read_regions(path: Path, origin: PointPx) -> list[Region]:
    regions = []
    for feature in json.loads(path.read_bytes())["features"]:
        properties = feature["properties"]
        metadata, measurements = properties.get("metadata", {}), properties["measurements"]
        label = metadata.get("label") or properties["classification"]["name"].lower()
        polygon = affinity.translate(shapely.geometry.shape(feature["geometry"]), *origin)
        values = measurements[AREA_KEY], measurements.get(MEAN_PROBABILITY_KEY)
        regions.append(Region(label, polygon, *values, metadata.get("class")))
    return regions


class CellCategory(IntEnum):
    """A cell's label and confidence, or the reason why it was not scored.

    Where several cells fall in one pixel, the highest value is drawn, so that tumour stays visible.
    """

    BACKGROUND = 0
    OUTSIDE_ROI = 1
    CONFIDENT_BENIGN = 2
    UNCERTAIN_BENIGN = 3
    BLURRED = 4
    INK = 5
    UNREADABLE = 6
    OOD_BENIGN = 7
    OOD_MALIGNANT = 8
    UNCERTAIN_MALIGNANT = 9
    CONFIDENT_MALIGNANT = 10


MALIGNANT_CATEGORIES = (
    CellCategory.OOD_MALIGNANT,
    CellCategory.UNCERTAIN_MALIGNANT,
    CellCategory.CONFIDENT_MALIGNANT,
)
OOD_CATEGORIES = (CellCategory.OOD_BENIGN, CellCategory.OOD_MALIGNANT)
UNSCORED_CATEGORIES = (CellCategory.BLURRED, CellCategory.INK, CellCategory.UNREADABLE)


def categorize_predictions(is_malignant: Mask, confidence: np.ndarray) -> CellArray:
    """Return the `CellCategory` of scored cells, from their label and confidence index."""
    lookup_table = np.full(
        (3, 2), (CellCategory.UNCERTAIN_BENIGN, CellCategory.UNCERTAIN_MALIGNANT), np.uint8
    )
    lookup_table[CONFIDENT] = CellCategory.CONFIDENT_BENIGN, CellCategory.CONFIDENT_MALIGNANT
    lookup_table[OOD] = OOD_CATEGORIES
    return lookup_table[confidence, is_malignant.astype(np.uint8)]


def mask_values(cells: CellArray, values: tuple[int, ...]) -> Mask:
    return np.isin(np.arange(256), values)[cells]


@dataclass(frozen=True)
class LabelMap:
    """Arrays over the cells of `grid`. A cell is a whole tile unless tiles overlap."""

    record: RunRecord
    grid: TileGrid
    categories: CellArray
    prediction: CellArray  # as in the map store
    probability: CellArray  # of malignancy, scaled to 0-255; for rendering only
    classes: CellArray | None  # as in the map store
    # After fine-tuning, the change in log-odds to add to the stored attribution.
    attribution_shift: Floats | None = None

    @functools.cached_property
    def present_categories(self) -> set[CellCategory]:
        return {
            CellCategory(value)
            for value in np.unique(self.categories[self.categories > 0]).tolist()
        }
