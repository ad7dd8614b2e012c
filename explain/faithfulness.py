"""Evaluate heatmaps without an expert: faithfulness to the model, and localization.

`class_index` is the explained class of the ensemble, or None for malignancy.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from explain.ensemble import Ensemble, Mask
from explain.methods.heatmaps import resample_maps, select_class_maps
from explain.runtime.base import Runtime
from explain.runtime.tensors import Canvas, Scores, compute_margin_px
from models.bundle.card import OutputSpec
from models.bundle.preprocessing import Pixels, pad_symmetric
from models.bundle.probabilities import Floats, to_probabilities

CURVE_FRACTIONS = np.linspace(0, 1, 5)
MIN_MIXED_FRACTION = 0.1  # of a mixed tile, both inside and outside the region
_ERASING_BLUR_IN_TILES = 1 / 8

Curves = dict[str, Floats]  # the target's probability at each of `CURVE_FRACTIONS`


class MapKey(NamedTuple):
    method: str  # attribution, gradcam or rollout
    model: int | None  # None for the ensemble's attribution

    def format_name(self, model_names: Sequence[str]) -> str:
        return self.method if self.model is None else f"{self.method} {model_names[self.model]}"


def list_map_keys(ensemble: Ensemble) -> list[MapKey]:
    """List the ensemble's attribution, then each model's attribution and heatmap."""
    return [MapKey("attribution", None)] * ensemble.has_attribution + [
        MapKey(method, model)
        for model in ensemble.heatmap_indices
        for method in ("attribution", ensemble.models[model].heatmap.method)
    ]


def compute_target_maps(
    ensemble: Ensemble, scores: Sequence[Scores], key: MapKey, class_index: int | None
) -> Floats:
    """Return one method's maps for the class. Attribution is signed; the others are not."""
    if key.model is None:
        outputs = {model: (s.logits, s.class_maps) for model, s in enumerate(scores)}
        cells = max(model_scores.maps.shape[-1] for model_scores in scores)
        return ensemble.compute_attribution(outputs, cells, class_index)
    logits, maps, _, class_maps = scores[key.model]
    if key.method == "attribution":
        outputs = {key.model: (logits, class_maps)}
        return ensemble.compute_attribution(outputs, maps.shape[-1], class_index)
    is_target = ensemble.get_target_classes(key.model, class_index)
    return _select_target_heatmaps(ensemble.models[key.model], logits, maps, is_target)


def _select_target_heatmaps(
    model: OutputSpec, logits: Floats, maps: Floats, is_target: Mask
) -> Floats:
    """Return non-negative maps. A map that explains a class other than the target is all zero."""
    if model.malignant_classes or model.logit_count == 1:
        positive = model.is_malignant if model.malignant_classes else [False, True]
        return select_class_maps(model.heatmap.method, maps, (is_target & positive).any())
    return np.maximum(maps, 0) * is_target[logits.argmax(axis=1), None, None]


def compute_erasure_curves(
    ensemble: Ensemble,
    runtimes: Sequence[Runtime],
    tile: Pixels,
    class_index: int | None,
    seed: int,
) -> dict[MapKey, Curves]:
    """Compute the target's probability as a tile's cells are progressively blurred or restored.

    For a faithful map, deletion falls faster than in random order, and insertion rises faster.
    The tile is scored in isolation, with its reflection as context, so no intact copy of an erased
    cell's tissue remains in view. Attribution is evaluated by deletion only.
    """
    scores = [_score_isolated_tile(runtime, tile) for runtime in runtimes]
    cells = max(model_scores.maps.shape[-1] for model_scores in scores)
    eraser = TileEraser(ensemble, runtimes, tile, class_index)
    for model, model_scores in enumerate(scores):
        eraser.record_probability(model, np.zeros((cells, cells), bool), model_scores)
    noise = np.random.default_rng(seed).random(cells**2)  # also breaks ties

    def rank_cells(values: Floats) -> np.ndarray:
        return np.lexsort([noise, -values.ravel()]).argsort().reshape(cells, cells)

    curves = {}
    for key in list_map_keys(ensemble):
        [values] = resample_maps(compute_target_maps(ensemble, scores, key, class_index), cells)
        models = range(len(runtimes)) if key.model is None else [key.model]
        at_random, ranks = eraser.delete_cells(models, rank_cells(noise)), rank_cells(values)
        curves[key] = {"deletion": eraser.delete_cells(models, ranks), "deletion_random": at_random}
        if key.method != "attribution":
            # Inserting the top cells first equals deleting them last, reversed.
            insertion = eraser.delete_cells(models, cells**2 - 1 - ranks)[::-1]
            curves[key] |= {"insertion": insertion, "insertion_random": at_random[::-1]}
    return curves


class TileEraser:
    """Scores a tile with some cells blurred. Each model scores each set of cells once."""

    def __init__(
        self, ensemble: Ensemble, runtimes: Sequence[Runtime], tile: Pixels, class_index: int | None
    ) -> None:
        self._ensemble, self._runtimes, self._class_index = ensemble, runtimes, class_index
        self._tile = tile
        self._blurred = cv2.GaussianBlur(tile, (0, 0), _ERASING_BLUR_IN_TILES * len(tile))
        self._probabilities: dict[tuple[int, bytes], float] = {}

    def record_probability(self, model: int, is_erased: Mask, scores: Scores) -> None:
        [by_class] = to_probabilities(self._ensemble.models[model], scores.logits)
        is_target = self._ensemble.get_target_classes(model, self._class_index)
        self._probabilities[model, is_erased.tobytes()] = float(by_class[is_target].sum())

    def delete_cells(self, models: Sequence[int], ranks: np.ndarray) -> Floats:
        """Return the mean probability of `models` as cells are erased, lowest rank first."""
        masks = [ranks < fraction * ranks.size for fraction in CURVE_FRACTIONS]
        return np.mean([[self._score_erased(m, mask) for mask in masks] for m in models], axis=0)

    def _score_erased(self, model: int, is_erased: Mask) -> float:
        if (model, is_erased.tobytes()) not in self._probabilities:
            cell_of_px = np.arange(len(self._tile)) * len(is_erased) // len(self._tile)
            by_pixel = is_erased[cell_of_px][:, cell_of_px, None]
            pixels = np.where(by_pixel, self._blurred, self._tile)
            scores = _score_isolated_tile(self._runtimes[model], pixels)
            self.record_probability(model, is_erased, scores)
        return self._probabilities[model, is_erased.tobytes()]


def _score_isolated_tile(runtime: Runtime, tile: Pixels) -> Scores:
    if not runtime.card.uses_context:
        return runtime.score_tiles(tile[None])
    side_px = len(tile)
    margin_tiles = math.ceil(compute_margin_px(runtime.card, side_px) / side_px)
    pixels = pad_symmetric(tile, margin_tiles * side_px)
    return runtime.score_tiles(Canvas(pixels, side_px, np.full((1, 2), float(margin_tiles))))


def average_curves(by_tile: Sequence[Curves]) -> Curves:
    return {kind: np.mean([curves[kind] for curves in by_tile], axis=0) for kind in by_tile[0]}


def compute_curve_area(curve: Floats) -> float:
    return float(np.trapezoid(curve, CURVE_FRACTIONS))


def resample_regions(regions: Floats | Mask, cells: int) -> Floats:
    """Return the fraction of each of `cells` × `cells` cells that each tile's region covers."""
    covered = [
        cv2.resize(region.astype(np.float32), (cells, cells), interpolation=cv2.INTER_AREA)
        for region in regions
    ]
    return np.reshape(covered, (len(regions), cells, cells))


def is_mixed(inside: Floats, outside: Floats) -> Mask:
    """Return which tiles have enough area both inside and outside a region."""
    return np.minimum(inside.mean(axis=(1, 2)), outside.mean(axis=(1, 2))) >= MIN_MIXED_FRACTION


def compute_pixel_aucs(maps: Floats, inside: Floats, outside: Floats) -> Floats:
    """Return for each tile the probability that a pixel inside outranks one outside.

    `inside` and `outside` are each cell's area fractions. A pixel has the value of its cell.
    """
    aucs = np.empty(len(maps))
    for tile, (values, *areas) in enumerate(zip(maps, inside, outside, strict=True)):
        levels = np.unique(values, return_inverse=True)[1].ravel()
        positives, negatives = (np.bincount(levels, area.ravel()) / area.sum() for area in areas)
        aucs[tile] = positives @ (negatives.cumsum() - negatives / 2)
    return aucs


def compute_random_pixel_aucs(inside: Floats, outside: Floats) -> Floats:
    return compute_pixel_aucs(np.random.default_rng(0).random(inside.shape), inside, outside)


def measure_localization(maps: Floats, covered: Floats) -> dict[str, float | int | None]:
    """Compare maps with `covered`, the fraction of each cell that is inside a region.

    `heat_inside` is the fraction of a map's positive values inside, whose chance level is the
    region's area fraction. `pixel_auc` is the mean over the mixed tiles.
    """
    positive, mixed = np.maximum(maps, 0), is_mixed(covered, 1 - covered)
    totals, areas = positive.sum(axis=(1, 2)), (covered[mixed], 1 - covered[mixed])
    defined = totals > 0
    return {
        "heat_inside": compute_mean(
            (positive * covered).sum(axis=(1, 2))[defined] / totals[defined]
        ),
        "chance": compute_mean(covered[defined]),
        "tiles": int(defined.sum()),
        "undefined_tiles": int((~defined).sum()),
        "pixel_auc": compute_mean(compute_pixel_aucs(maps[mixed], *areas)),
        "pixel_auc_random": compute_mean(compute_random_pixel_aucs(*areas)),
        "mixed_tiles": int(mixed.sum()),
    }


def compute_mean(values: Floats) -> float | None:
    return float(values.mean()) if values.size else None


def compute_seam_ratio(stitched: Floats, stride_cells: int) -> float:
    """Divide the mean difference of adjacent cells across tile borders by that within tiles."""
    at_borders, within_tiles = [], []
    for cells in (stitched, stitched.T):
        steps = np.abs(np.diff(cells, axis=0))
        is_border = np.arange(1, len(cells)) % stride_cells == 0
        at_borders.append(steps[is_border].ravel())
        within_tiles.append(steps[~is_border].ravel())
    return float(np.nanmean(np.concatenate(at_borders)) / np.nanmean(np.concatenate(within_tiles)))
