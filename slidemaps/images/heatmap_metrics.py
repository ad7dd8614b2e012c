"""Evaluate attribution and heatmaps on labeled images.

Ground-truth regions come from masks, from annotations or from the construction of a mosaic.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from PIL import Image

from explain import faithfulness
from explain.faithfulness import MapKey, compute_target_maps
from explain.methods.heatmaps import compute_chance_siou, compute_siou
from explain.randomization import run_randomization_check
from explain.runtime.base import Tiles
from explain.runtime.tensors import Canvas
from models.bundle.card import ModelCard
from models.bundle.loader import make_unique_names
from models.bundle.preprocessing import Pixels
from models.bundle.probabilities import Floats
from models.data.datasets import LabeledImage
from models.errors import ModelError, format_list
from slidemaps.images.scoring import ImageScorer, ScoredImage
from wsi.annotations import ANNOTATION_SUFFIXES, read_annotations
from wsi.geometry import Mask, SizePx

log = logging.getLogger(__name__)

_RANDOMIZATION_WINDOWS = 6


class GroundTruthMasks:
    """A directory of PNG masks or annotation files, each named after its image."""

    def __init__(self, directory: Path, inside_value: int | None) -> None:
        if not directory.is_dir():
            raise ModelError(
                f"--regions must be a directory of masks or annotations, not {directory}"
            )
        self.directory, self._inside_value = directory, inside_value

    def find_file(self, image: LabeledImage) -> Path | None:
        paths = (
            self.directory / (image.path.stem + suffix) for suffix in (".png", *ANNOTATION_SUFFIXES)
        )
        return next((p for p in paths if p.is_file() and not p.samefile(image.path)), None)

    def read_mask(self, image: LabeledImage) -> Mask:
        path = self.find_file(image)
        assert path is not None
        if path.suffix == ".png":
            return self._read_png_mask(path, image)
        annotations = read_annotations(path)
        annotations.require_on_slide(SizePx(*image.size_px))
        y, x = np.indices(image.size_px[::-1]) + 0.5
        polygons = [area.geometry for area in annotations.areas if not area.is_frame]
        return shapely.contains_xy(shapely.union_all(polygons), x, y)

    def _read_png_mask(self, path: Path, image: LabeledImage) -> Mask:
        with Image.open(path) as mask_image:
            if mask_image.size != image.size_px:
                raise ModelError(f"{path} is not the size of {image.path}; resize it")
            values = np.asarray(
                mask_image.convert("L") if len(mask_image.getbands()) > 1 else mask_image
            )
        if self._inside_value is not None:
            return values == self._inside_value
        if len(present := np.unique(values[values > 0])) > 1:
            raise ModelError(
                f"{path} has the values {format_list(present.tolist())}; "
                "give the one that means inside with --region-value"
            )
        return values > 0


def build_mosaic(
    target: Pixels, others: Pixels, corner: int, keeps_scale: bool
) -> tuple[Pixels, Mask]:
    """Combine `target` and three `others` into one tile. Return it and the mask of `target`."""
    side_px = len(target)
    half_px, start = side_px - side_px // 2, side_px // 4

    def make_quadrant(tile: Pixels) -> np.ndarray:
        if keeps_scale:
            return tile[start : start + half_px, start : start + half_px]
        return cv2.resize(tile, (half_px, half_px), interpolation=cv2.INTER_AREA)

    def join_quadrants(parts: np.ndarray) -> np.ndarray:
        return np.vstack([np.hstack(list(parts[:2])), np.hstack(list(parts[2:]))])[
            :side_px, :side_px
        ]

    quadrants = np.stack([make_quadrant(tile) for tile in (target, *others)])
    is_target = np.broadcast_to(np.arange(4)[:, None, None] == 0, quadrants.shape[:3])
    return join_quadrants(np.roll(quadrants, corner, axis=0)), join_quadrants(
        np.roll(is_target, corner, axis=0)
    )


class _Sample(NamedTuple):
    """An image's most malignant (or central) tile."""

    tile: Pixels
    windows: list[Pixels]  # by model
    maps: dict[MapKey, Floats]  # each with the shape (1, y, x)


class HeatmapEvaluation:
    """Collects tiles while the images are scored, then evaluates every method on them."""

    def __init__(
        self,
        scorer: ImageScorer,
        images: Sequence[LabeledImage],
        classes: np.ndarray,
        count: int,
        ground_truth_masks: GroundTruthMasks | None,
    ) -> None:
        """Select `count` images for erasure and mosaics. Every mask is used for localization.

        `classes` is 1 for malignant and 0 for benign or, for a model without malignant classes, the
        class index.
        """
        self._scorer, self._images, self._classes = scorer, images, classes
        self._ensemble, self._masks = scorer.ensemble, ground_truth_masks
        self._keys = faithfulness.list_map_keys(scorer.ensemble)
        order = np.random.default_rng(0).permutation(len(images))
        # Erasing benign tissue leaves it benign, so only malignant images can test a heatmap.
        is_binary = scorer.ensemble.has_malignant_class
        candidates = (order[classes[order] == 1] if is_binary else order).tolist()
        if ground_truth_masks:
            candidates = [i for i in candidates if ground_truth_masks.find_file(images[i])]
            if not candidates:
                raise ModelError(
                    f"{ground_truth_masks.directory} has no mask or annotations named after these "
                    "images"
                )
        self._candidates, self._selected = set(candidates), candidates[:count]
        self._distractors = [
            int(index)
            for label in ([0] if is_binary else np.unique(classes))
            for index in order[classes[order] == label][:count]
        ]
        self._samples: dict[int, _Sample] = {}
        self._region_maps: dict[MapKey, list[tuple[Floats, Floats]]] = defaultdict(list)

    def _get_class_index(self, image_index: int) -> int | None:
        return None if self._ensemble.has_malignant_class else int(self._classes[image_index])

    def add_image(self, index: int, scored: ScoredImage) -> None:
        has_mask = self._masks is not None and index in self._candidates
        is_sampled = index in self._selected or index in self._distractors
        if not (self._keys and (has_mask or is_sampled)):
            return
        areas = scored.image.boxes[:, 2:].prod(axis=1)
        complete = np.flatnonzero(areas == areas.max())  # not clipped by the image's edge
        best = complete[len(complete) // 2]
        if self._ensemble.has_malignant_class:
            best = complete[scored.tile_probabilities.malignant[complete].argmax()]
        class_index = self._get_class_index(index)
        maps = {
            key: compute_target_maps(self._ensemble, scored.scores, key, class_index)
            for key in self._keys
        }
        if is_sampled:
            self._samples[index] = _Sample(
                _extract_tile(scored.tiles, best),
                [_extract_window(card, scored.tiles, best) for card in self._scorer.cards],
                {key: values[[best]] for key, values in maps.items()},
            )
        if self._masks and has_mask:
            mask = self._masks.read_mask(self._images[index])[..., None] * np.uint8(255)
            mask_tiles = scored.image.extract_tiles(np.repeat(mask, 3, axis=2))
            regions = np.stack(
                [_extract_tile(mask_tiles, i)[..., 0] / 255 for i in complete.tolist()]
            )
            is_used = faithfulness.is_mixed(regions, 1 - regions) | (complete == best)
            for key, values in maps.items():
                covered = faithfulness.resample_regions(regions[is_used], values.shape[-1])
                self._region_maps[key].append((values[complete[is_used]], covered))

    def compute_metrics(self) -> dict[str, Any] | None:
        """Return the faithfulness, localization and sIoU; None without images or heatmaps."""
        if not (self._keys and self._selected):
            return None
        log.info("Evaluating the heatmaps; --explain-tiles 0 skips that.")
        scorer, by_key = self._scorer, self._evaluate_methods()
        by_model, names = {}, make_unique_names(scorer.bundles)
        for model in self._ensemble.heatmap_indices:
            bundle, method = scorer.bundles[model], scorer.cards[model].heatmap.method
            indices = self._selected[:_RANDOMIZATION_WINDOWS]
            windows = np.stack([self._samples[index].windows[model] for index in indices])
            by_model[names[model]] = {
                "method": method,
                **by_key[MapKey(method, model)],
                "correlation_after_shuffling": run_randomization_check(
                    bundle, windows, scorer.device
                ),
                "attribution": by_key[MapKey("attribution", model)],
            }
        model_keys = [key for key in self._keys if key.model is not None]
        return {
            "tiles": len(self._selected),
            "attribution": by_key[MapKey("attribution", None)],
            "models": by_model,
            "siou": self._compute_siou([k for k in model_keys if k.method != "attribution"]),
            "attribution_siou": self._compute_siou(
                [key for key in model_keys if key.method == "attribution"]
            ),
        }

    def _evaluate_methods(self) -> dict[MapKey, dict[str, Any]]:
        scorer = self._scorer
        runtimes = [model.exact for model in scorer.scorer.models]

        def erase_tile(index: int) -> dict[MapKey, faithfulness.Curves]:
            tile, class_index = self._samples[index].tile, self._get_class_index(index)
            return faithfulness.compute_erasure_curves(
                self._ensemble, runtimes, tile, class_index, seed=index
            )

        by_tile = list(scorer.map_concurrently(erase_tile, self._selected))
        mosaics = list(scorer.map_concurrently(self._score_mosaic, range(len(self._selected))))
        metrics = {}
        for key in self._keys:
            curves = faithfulness.average_curves([tile_curves[key] for tile_curves in by_tile])
            pairs_by_kind = {
                "regions": self._region_maps[key],
                "mosaics": [mosaic[key] for mosaic in mosaics if key in mosaic],
            }
            metrics[key] = {
                "areas": {kind: faithfulness.compute_curve_area(c) for kind, c in curves.items()},
                "curves": {kind: curve.tolist() for kind, curve in curves.items()},
                "localisation": {
                    kind: faithfulness.measure_localization(
                        *map(np.concatenate, zip(*pairs, strict=True))
                    )
                    for kind, pairs in pairs_by_kind.items()
                    if pairs
                },
            }
        return metrics

    def _score_mosaic(self, position: int) -> dict[MapKey, tuple[Floats, Floats]]:
        """Return each model's maps of a mosaic that fills its window, and the target's coverage."""
        index, scorer = self._selected[position], self._scorer
        others = [i for i in self._distractors if self._classes[i] != self._classes[index]]
        if not others:
            return {}
        others = np.random.default_rng(index).choice(others, 3).tolist()
        scores, regions = [], []
        for model, runtimes in enumerate(scorer.scorer.models):
            target, *rest = (self._samples[i].windows[model] for i in (index, *others))
            keeps_scale = bool(scorer.finest_card.field_um)
            mosaic, region = build_mosaic(target, np.stack(rest), position % 4, keeps_scale)
            scores.append(runtimes.exact(mosaic[None]))
            regions.append(region[None])
        pairs = {}
        for key in self._keys:
            if key.model is not None:  # windows differ between models, so they are not averaged
                maps = compute_target_maps(
                    self._ensemble, scores, key, self._get_class_index(index)
                )
                pairs[key] = maps, faithfulness.resample_regions(regions[key.model], maps.shape[-1])
        return pairs

    def _compute_siou(self, keys: list[MapKey]) -> dict[str, float | None] | None:
        """Compare the positive parts of the first two of `keys`."""
        maps = [
            np.concatenate([self._samples[index].maps[key] for index in self._selected]).clip(0)
            for key in keys[:2]
        ]
        if len(maps) < 2 or not np.isfinite(values := compute_siou(*maps)).any():
            return None
        return {"mean": float(np.nanmean(values)), "chance": compute_chance_siou(*maps)}


def _extract_tile(tiles: Tiles, index: int) -> Pixels:
    """Return a copy, since a view would keep the whole image in memory."""
    [tile] = tiles.iter_windows(np.array([index])) if isinstance(tiles, Canvas) else tiles[[index]]
    return tile.copy()


def _extract_window(card: ModelCard, tiles: Tiles, index: int) -> Pixels:
    if not isinstance(tiles, Canvas):
        return _extract_tile(tiles, index)
    [window] = tiles.resample_for(card).iter_windows(np.array([index]), card.context_input_px)
    return window.copy()
