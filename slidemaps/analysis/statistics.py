"""Compute the prediction, areas, tile counts and sIoU of a slide, and the rows of parts.csv.

parts.csv has one row for each tissue fragment and each annotated region.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from explain.methods.heatmaps import compute_excess_interval, compute_shuffled_siou, compute_siou
from models.bundle.pooling import Window, compute_window_side, find_top_window
from models.bundle.probabilities import Floats
from slidemaps.analysis.tile_table import TileTable
from slidemaps.results.label_map import Region
from slidemaps.results.roi import read_roi
from slidemaps.results.summary import ClassMetrics, RegionMetrics, SiouStatistics, SiouSummary
from slidemaps.results.tile_store import TileStore
from tiling.grid import TISSUE_STATUSES, TileStatus
from tiling.measurements import (
    DEBRIS,
    TissueAreas,
    TissueFragments,
    TissueLengths,
    extract_polygons,
)
from wsi.annotations import Area
from wsi.geometry import Mask, SizePx

_MIN_PROBABILITY = 1e-6  # ranks tissue above background even at a probability of 0

# Smaller areas are rounding errors, as where a polygon covers only background.
_AREA_EPSILON_MM2 = 1e-9

_CHANCE_SAMPLE_TILES, _MIN_MALIGNANT_SAMPLE_TILES = 4000, 100


def compute_slide_prediction(table: TileTable, unscored_fraction: float) -> dict[str, Any]:
    """Return `slide_score` and `statistics`. `table` must have at least one scored tile."""
    _, score = _find_top_tile_window(table, table.p_malignant)
    _, in_distribution_score = _find_top_tile_window(table, table.p_malignant * ~table.is_ood)
    ood_fraction = float(table.is_ood[table.is_scored].mean()) * (1 - unscored_fraction)
    has_unreadable_tiles = (
        table.status == TileStatus.UNREADABLE
    ).any()  # they may hide undetected tissue
    unreliable_fraction = 1 if has_unreadable_tiles else unscored_fraction + ood_fraction
    return {
        "slide_score": score,
        "slide_call": table.record.ensemble.classify_slide(
            score, in_distribution_score, unreliable_fraction, table.threshold
        ),
    }


def locate_top_window_box(table: TileTable) -> list[int]:
    """Return the level-0 x, y, width and height of the tiles that determine the slide's score."""
    (rows, columns), _ = _find_top_tile_window(table, table.p_malignant + _MIN_PROBABILITY)
    table_rows = table.to_grid(np.arange(len(table.status)), -1)[rows, columns]
    boxes = table.boxes[table_rows[table_rows >= 0]]
    low, high = boxes[:, :2].min(axis=0), (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    return np.concatenate([low, high - low]).tolist()


def _find_top_tile_window(table: TileTable, p_malignant: Floats) -> tuple[Window, float]:
    grid = table.record.source.grid
    side = compute_window_side(grid.tile.width * grid.spacing.x, grid.overlap)
    weights = table.to_grid(table.is_scored * table.boxes[:, 2:].prod(axis=1) / np.prod(grid.tile))
    return find_top_window(table.to_grid(p_malignant), weights, side)


class Part(NamedTuple):
    kind: Literal["piece", "region"]
    name: str
    annotation_class: str | None
    tissue_mm2: float
    scored_mm2: float
    unscored_mm2: float
    outside_roi_mm2: float | None
    malignant_mm2: float
    malignant_fraction: float | None
    malignant_regions: int
    largest_malignant_mm2: float
    largest_malignant_mm: float
    length_mm: float | None
    malignant_length_mm: float | None
    malignant_span_mm: float | None
    x: int
    y: int
    width: int
    height: int


def measure_parts(
    tile_store: TileStore,
    areas: TissueAreas,
    fragments: TissueFragments | None,
    regions: Sequence[Region],
    excluded: np.ndarray,
) -> tuple[list[Part], dict[str, Any]]:
    """Return the rows of parts.csv and their summary fields. `excluded` covers unscored tiles."""
    if fragments is None:
        return [], {}
    measurer, has_roi = _PartMeasurer(areas, regions, excluded), tile_store.record.has_roi
    parts = measurer.measure_fragments(fragments, has_roi)
    numbered_fragments = [part for part in parts if part.name != str(DEBRIS)]
    metrics = {
        "pieces": len(numbered_fragments),
        "malignant_pieces": sum(fragment.malignant_mm2 > 0 for fragment in numbered_fragments),
        "outside_roi_mm2": sum(part.outside_roi_mm2 or 0 for part in parts) if has_roi else None,
    }
    return parts + measurer.measure_annotations(
        read_roi(tile_store.directory), tile_store.grid.slide
    ), metrics


class _PartMeasurer:
    def __init__(self, areas: TissueAreas, regions: Sequence[Region], excluded: np.ndarray) -> None:
        self._areas, self._lengths = areas, TissueLengths(areas)
        self._excluded = shapely.STRtree(excluded)
        self._benign, self._malignant = (
            shapely.STRtree([region.polygon for region in regions if region.label == label])
            for label in ("benign", "malignant")
        )

    def measure_fragments(self, fragments: TissueFragments, has_roi: bool) -> list[Part]:
        """Measure each fragment's tissue inside tiles only, so that the rows sum to the slide's."""
        parts = []
        for number, boundary in fragments.polygons.items():
            excluded_mm2 = self._areas.measure_total_mm2(_clip_polygons(self._excluded, boundary))
            part = self._measure_part("piece", str(number), boundary, has_length=number != DEBRIS)
            part = part._replace(
                tissue_mm2=part.scored_mm2 + excluded_mm2,
                unscored_mm2=excluded_mm2,
                outside_roi_mm2=_snap_to_zero(part.unscored_mm2 - excluded_mm2)
                if has_roi
                else None,
            )
            parts.append(part)
        return parts

    def measure_annotations(self, roi: Sequence[Area], slide: SizePx) -> list[Part]:
        """Measure the annotations in file order, skipping those that lie outside the slide."""
        parts = []
        for number, area in enumerate(roi, 1):
            on_slide = extract_polygons(area.geometry.intersection(shapely.box(0, 0, *slide)))
            if len(on_slide):
                name = area.title or area.class_name or f"region {number}"
                part = self._measure_part("region", name, shapely.multipolygons(on_slide), True)
                parts.append(part._replace(annotation_class=area.class_name))
        return parts

    def _measure_part(
        self, kind: Literal["piece", "region"], name: str, boundary: BaseGeometry, has_length: bool
    ) -> Part:
        """Measure all tissue inside `boundary`, whether or not a tile covers it."""
        foci = _clip_polygons(self._malignant, boundary)
        foci_mm2 = self._areas.measure_mm2(foci)
        foci, foci_mm2 = foci[foci_mm2 > _AREA_EPSILON_MM2], foci_mm2[foci_mm2 > _AREA_EPSILON_MM2]
        malignant_mm2 = float(foci_mm2.sum())
        scored_mm2 = malignant_mm2 + _snap_to_zero(
            self._areas.measure_total_mm2(_clip_polygons(self._benign, boundary))
        )
        unscored_mm2 = _snap_to_zero(self._areas.measure_total_mm2(boundary) - scored_mm2)
        length_mm, covered_mm, spanned_mm = (
            self._lengths.measure_axial(boundary, foci) if has_length else (None, None, None)
        )
        left, top, right, bottom = (round(edge_px) for edge_px in boundary.bounds)
        return Part(
            kind=kind,
            name=name,
            annotation_class=None,
            tissue_mm2=scored_mm2 + unscored_mm2,
            scored_mm2=scored_mm2,
            unscored_mm2=unscored_mm2,
            outside_roi_mm2=None,
            malignant_mm2=malignant_mm2,
            malignant_fraction=malignant_mm2 / scored_mm2 if scored_mm2 else None,
            malignant_regions=len(foci),
            largest_malignant_mm2=float(foci_mm2.max(initial=0)),
            largest_malignant_mm=self._lengths.measure_longest_mm(foci),
            length_mm=length_mm,
            malignant_length_mm=covered_mm,
            malignant_span_mm=spanned_mm,
            x=left,
            y=top,
            width=right - left,
            height=bottom - top,
        )


def _clip_polygons(polygons: shapely.STRtree, boundary: BaseGeometry) -> np.ndarray:
    """Clip `polygons` to `boundary`. Intersection is slow, so contained polygons skip it."""
    shapely.prepare(boundary)
    intersecting = polygons.geometries[np.sort(polygons.query(boundary, "intersects"))]
    is_inside = shapely.contains_properly(boundary, intersecting)
    return extract_polygons(
        [*intersecting[is_inside], *shapely.intersection(intersecting[~is_inside], boundary)]
    )


def _snap_to_zero(area_mm2: float) -> float:
    return area_mm2 if area_mm2 > _AREA_EPSILON_MM2 else 0.0


def compute_area_metrics(
    regions: list[Region], exported_regions: list[Region], unscored_mm2: float
) -> dict[str, Any]:
    """Return the summary's area fields. Region counts refer to those in regions.geojson."""
    benign, malignant = (
        [r.area_mm2 for r in regions if r.label == label] for label in ("benign", "malignant")
    )
    scored_mm2 = float(sum(benign) + sum(malignant))
    return {
        "tissue_mm2": scored_mm2 + unscored_mm2,
        "scored_mm2": scored_mm2,
        "unscored_mm2": unscored_mm2,
        "malignant_mm2": float(sum(malignant)),
        "malignant_fraction": sum(malignant) / scored_mm2 if scored_mm2 else None,
        "regions": RegionMetrics(
            benign=sum(region.label == "benign" for region in exported_regions),
            malignant=len(malignant),
            largest_malignant_mm2=max(malignant, default=0.0),
        ),
    }


def compute_class_metrics(table: TileTable, regions: list[Region]) -> dict[str, ClassMetrics]:
    metrics = {}
    for class_index, (name, label) in enumerate(table.label_by_class.items()):
        areas = [region.area_mm2 for region in regions if region.class_name == name]
        tiles = int((table.is_scored & (table.class_indices == class_index)).sum())
        metrics[name] = ClassMetrics(
            label=label, area_mm2=sum(areas), regions=len(areas), tiles=tiles
        )
    return metrics


def count_tiles_by_status(table: TileTable) -> dict[str, int]:
    return {status.label: int((table.status == status).sum()) for status in TISSUE_STATUSES}


def compute_model_disagreement(table: TileTable, mask: Mask) -> float | None:
    """Return the fraction of the tiles in `mask` that the individual models label differently."""
    if not mask.any() or len(table.record.models) < 2:
        return None
    return float(table.has_disagreement[mask].mean())


def compute_siou_metrics(store: TileStore, table: TileTable) -> dict[str, Any]:
    """Return the summary's sIoU fields."""
    if len(model_indices := store.ensemble.heatmap_indices[:2]) < 2:
        return {"siou": None}
    scored, rng = np.flatnonzero(table.is_scored), np.random.default_rng(0)
    sample = np.sort(rng.choice(scored, min(len(scored), _CHANCE_SAMPLE_TILES), replace=False))
    # On a large slide, the uniform sample may miss most of a small tumour.
    malignant_sample = rng.permutation(np.flatnonzero(table.is_malignant))[
        :_MIN_MALIGNANT_SAMPLE_TILES
    ]
    loaded_rows = (
        np.union1d(sample, malignant_sample)
        if table.is_malignant[sample].sum() < len(malignant_sample)
        else sample
    )
    grid_indices, labels = (
        (table.rows[loaded_rows], table.columns[loaded_rows]),
        table.is_above_threshold[loaded_rows],
    )
    first, second = (
        store.ensemble.get_label_maps(m, store.gather_heatmaps(m, *grid_indices), labels)
        for m in model_indices
    )

    def get_siou_values(mask: Mask, sampled: np.ndarray) -> tuple[Floats, Floats]:
        """Return the sIoU of the tiles in `mask`, and the chance level from shuffling them."""
        compared = mask[loaded_rows] & np.isin(loaded_rows, sampled)
        return table.siou[mask].astype(float), compute_shuffled_siou(
            first[compared], second[compared]
        )

    overall = _summarize_siou(*get_siou_values(table.is_scored, sample))
    observed, shuffled = get_siou_values(table.is_malignant, loaded_rows)
    siou = SiouSummary(
        **dict(overall),
        siou_as_printed=None if overall.mean is None else overall.mean / 2,
        compares=[store.record.models[model].channel for model in model_indices],
        benign=_summarize_siou(*get_siou_values(table.is_scored & ~table.is_malignant, sample)),
        malignant=_summarize_siou(observed, shuffled),
    )
    excess = compute_excess_interval(observed[np.isfinite(observed)], shuffled, store.grid.overlap)
    metrics = {"siou": siou, "siou_excess_95": excess}
    return metrics | (_compute_attribution_siou(store, table) if store.has_attribution else {})


def _compute_attribution_siou(store: TileStore, table: TileTable) -> dict[str, Any]:
    """Compare the first two attributions on a sample of the tiles called malignant."""
    malignant_rows = np.random.default_rng(0).permutation(np.flatnonzero(table.is_malignant))
    sample = np.sort(malignant_rows[:_CHANCE_SAMPLE_TILES])
    first, second = (
        store.gather_attribution(table.rows[sample], table.columns[sample], model=model).clip(0)
        for model in store.ensemble.heatmap_indices[:2]
    )
    observed, shuffled = compute_siou(first, second), compute_shuffled_siou(first, second)
    excess = compute_excess_interval(observed[np.isfinite(observed)], shuffled, store.grid.overlap)
    return {
        "attribution_siou": _summarize_siou(observed, shuffled),
        "attribution_siou_excess_95": excess,
    }


def _summarize_siou(observed: Floats, shuffled: Floats) -> SiouStatistics:
    defined = observed[np.isfinite(observed)]
    q1, median, q3 = np.percentile(defined, [25, 50, 75]) if len(defined) else [None] * 3
    return SiouStatistics(
        mean=float(defined.mean()) if len(defined) else None,
        median=median,
        q1=q1,
        q3=q3,
        chance=float(shuffled.mean()) if len(shuffled) else None,
        tiles=len(defined),
        undefined_tiles=len(observed) - len(defined),
    )
