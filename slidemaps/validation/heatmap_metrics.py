"""Evaluate a run's attribution and heatmaps: against annotations, and by deletion."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from explain import faithfulness
from explain.faithfulness import MapKey
from explain.runtime.base import Runtime
from models.bundle.loader import Bundle
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats
from models.devices import count_cpus
from models.errors import ModelError
from slidemaps.errors import describe_error
from slidemaps.results import layout
from slidemaps.results.source_slide import open_source_slide
from slidemaps.results.tile_store import TileStore, open_tile_store
from slidemaps.validation.ground_truth import Case, GroundTruth
from slidemaps.validation.segmentation_metrics import StoredMap, contains_points
from wsi.errors import SlideError

log = logging.getLogger(__name__)

_MAX_BOUNDARY_TILES = 200  # per slide
_SAMPLES_PER_TILE_SIDE = 24


class SlideHeatmapMetrics(NamedTuple):
    # By map name: the pixel AUC of each mixed tile, with that of a random map as a second column.
    pixel_aucs: dict[str, Floats]
    tumor_tiles: np.ndarray  # shuffled grid (row, column) of the tiles centered in tumour


def evaluate_slide_heatmaps(
    stored_map: StoredMap, ground_truth: GroundTruth
) -> SlideHeatmapMetrics:
    store, rng = stored_map.tile_store, np.random.default_rng(0)
    tiles = rng.permutation(np.column_stack(store.get_scored_indices()))
    corners_px, sizes_px = np.split(store.grid.get_boxes(*tiles.T), 2, axis=1)
    is_tumor = contains_points(ground_truth.malignant, corners_px + sizes_px / 2)
    boxes = shapely.box(*corners_px.T, *(corners_px + sizes_px).T)
    is_on_boundary = shapely.intersects(ground_truth.malignant, boxes)
    is_on_boundary[is_on_boundary] = ~shapely.covers(ground_truth.malignant, boxes[is_on_boundary])
    candidates = np.flatnonzero(is_on_boundary)[:_MAX_BOUNDARY_TILES]

    steps = (np.arange(_SAMPLES_PER_TILE_SIDE) + 0.5) / _SAMPLES_PER_TILE_SIDE
    offsets = np.stack(np.meshgrid(steps, steps), axis=-1)
    points_px = corners_px[candidates, None, None] + offsets * sizes_px[candidates, None, None]
    inside, outside = (
        contains_points(area, points_px.reshape(-1, 2)).reshape(points_px.shape[:3]).astype(float)
        for area in (ground_truth.malignant, ground_truth.benign)
    )
    is_mixed, pixel_aucs = faithfulness.is_mixed(inside, outside), {}
    for name, key in _list_maps(store).items():
        maps = _gather_maps(store, key, tiles[candidates[is_mixed]])
        areas = [
            faithfulness.resample_regions(a[is_mixed], maps.shape[-1]) for a in (inside, outside)
        ]
        pixel_aucs[name] = np.column_stack(
            [
                faithfulness.compute_pixel_aucs(maps, *areas),
                faithfulness.compute_random_pixel_aucs(*areas),
            ]
        )
    return SlideHeatmapMetrics(pixel_aucs, tiles[is_tumor][:_MAX_BOUNDARY_TILES])


def _list_maps(store: TileStore) -> dict[str, MapKey]:
    """List the stored maps by name. A single model's attribution is the ensemble's."""
    names = [model.name for model in store.record.models]
    return {
        key.format_name(names): key
        for key in faithfulness.list_map_keys(store.ensemble)
        if key.method != "attribution"
        or (store.has_attribution and (key.model is None or len(names) > 1))
    }


def _gather_maps(store: TileStore, key: MapKey, tiles: np.ndarray) -> Floats:
    rows, columns = tiles.T
    if key.model is None or key.method == "attribution":
        return store.gather_attribution(rows, columns, model=key.model)
    raw = store.gather_heatmaps(key.model, rows, columns)
    return store.ensemble.get_label_maps(key.model, raw, is_positive=True)


def summarize_heatmaps(
    slides: Sequence[tuple[Case, SlideHeatmapMetrics]], deletion_tile_count: int
) -> dict[str, dict[str, Any]]:
    """Return the metrics of each map by its name. Every tile counts equally."""
    by_name: dict[str, list[Floats]] = defaultdict(list)
    for _, slide_metrics in slides:
        for name, aucs in slide_metrics.pixel_aucs.items():
            by_name[name].append(aucs)
    curves = _run_deletion(slides, deletion_tile_count) if by_name else {}
    metrics = {}
    for name, parts in by_name.items():
        observed, at_random = np.concatenate(parts).T
        by_tile = curves.get(name, [])
        metrics[name] = {
            "pixel_auc": faithfulness.compute_mean(observed),
            "pixel_auc_random": faithfulness.compute_mean(at_random),
            "mixed_tiles": len(observed),
            **{
                kind: faithfulness.compute_mean(
                    np.array([faithfulness.compute_curve_area(tile[kind]) for tile in by_tile])
                )
                for kind in ("deletion", "deletion_random")
            },
            "deletion_tiles": len(by_tile),
        }
    return metrics


def _run_deletion(
    slides: Sequence[tuple[Case, SlideHeatmapMetrics]], tile_count: int
) -> dict[str, list[faithfulness.Curves]]:
    """Erase tumour tiles, taken from the slides in turn, where the slide and its models exist."""
    from explain.runtime_factory import open_runtime

    counts = [len(slide_metrics.tumor_tiles) for _, slide_metrics in slides]
    turns = sorted((rank, slide) for slide, count in enumerate(counts) for rank in range(count))
    quotas = np.bincount([slide for _, slide in turns[:tile_count]], minlength=len(slides))
    runtimes: dict[str, Runtime] = {}
    curves: dict[str, list[faithfulness.Curves]] = defaultdict(list)
    for index, (case, slide_metrics) in enumerate(slides):
        if not (quota := quotas[index]):
            continue
        try:
            store = open_tile_store(case.result.directory / layout.TILE_STORE)
            bundles = _find_bundles(case, store)
            tiles = _read_tiles(case, store, slide_metrics.tumor_tiles[:quota])
            for bundle in bundles:
                if bundle.identity not in runtimes:
                    runtimes[bundle.identity] = open_runtime(bundle, "cpu", count_cpus())
        except (SlideError, ModelError) as error:
            log.info("%s is not evaluated by deletion: %s", case.slide.name, describe_error(error))
            continue
        models = [runtimes[bundle.identity] for bundle in bundles]
        for seed, tile in enumerate(tiles, int(quotas[:index].sum())):
            by_key = faithfulness.compute_erasure_curves(store.ensemble, models, tile, None, seed)
            for name, key in _list_maps(store).items():
                curves[name].append(by_key[key])
    return curves


def _find_bundles(case: Case, store: TileStore) -> list[Bundle]:
    bundles = []
    for record in store.record.models:
        if (bundle := layout.find_model(case.result.directory.parent, record)) is None:
            raise SlideError(f"its model {record.name} has moved or changed")
        bundles.append(bundle)
    return bundles


def _read_tiles(case: Case, store: TileStore, tiles: np.ndarray) -> list[Pixels]:
    with open_source_slide(store, case.slide.name) as slide:
        reads = [store.record.source.read_pixels(slide, *tile[:, None]) for tile in tiles]
    return [pixels[0] for pixels, is_readable in reads if is_readable[0]]
