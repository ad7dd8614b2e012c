"""`predict`: resolve image files, directories and arrays, and write their tables and overlays."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from explain.ensemble import CONFIDENCE_LEVELS, Ensemble, Probabilities
from explain.methods.attribution import describe_attribution_limits, to_display_attribution
from explain.methods.heatmaps import METHOD_TITLES, resample_maps
from models.bundle.class_labels import LABELS, normalize_class_name
from models.bundle.loader import make_unique_names
from models.bundle.preprocessing import iter_image_files
from models.bundle.probabilities import Floats
from models.errors import ModelError
from slidemaps.console import ProgressBar
from slidemaps.errors import UsageError, describe_value
from slidemaps.images.scoring import ImageScorer, ScoredImage
from slidemaps.output_directory import OutputDirectory, write_csv
from slidemaps.pipeline.inputs import is_dataframe
from slidemaps.rendering import styles
from slidemaps.rendering.layers import (
    ATTRIBUTION_LIMIT_LABELS,
    HEATMAP_LIMIT_LABELS,
    CellViewport,
    describe_attribution,
    describe_heatmap,
    get_attribution_title,
    select_label_styles,
)
from slidemaps.rendering.panels import Panel, compose_panels
from slidemaps.rendering.styles import encode_image
from slidemaps.results.label_map import categorize_predictions
from slidemaps.results.layout import hash_text
from tiling.grid import blend_tiles
from wsi.geometry import Pixels

log = logging.getLogger(__name__)

EXPLANATION_SUFFIX = ".explained.jpg"

_SIDE_PX = 384

_TABLE_FILE, _TILE_TABLE_FILE = "predictions.csv", "tile-predictions.csv"
_BOX_COLUMNS = ["x", "y", "width", "height"]

Columns = dict[str, Any]


class InputImage(NamedTuple):
    path: Path  # for an in-memory image, a name derived from its index
    name: str  # a unique relative name
    in_memory: Image.Image | None = None


def find_images(sources: object) -> list[InputImage]:
    """List each file once, and every in-memory image, in input order."""
    unique_images: dict[object, InputImage] = {}
    for index, source in enumerate(_flatten_sources(sources)):
        if isinstance(source, Path):
            unique_images |= {image.path.absolute(): image for image in _find_image_files(source)}
        else:
            unique_images[index] = InputImage(Path(f"image-{index}"), f"image-{index}", source)
    if not unique_images:
        raise UsageError("no images were given")
    name_counts = Counter(image.name.casefold() for image in unique_images.values())
    return [
        image._replace(name=f"{image.name}-{hash_text(str(image.path))}")
        if name_counts[image.name.casefold()] > 1
        else image
        for image in unique_images.values()
    ]


def _flatten_sources(sources: object) -> Iterator[Path | Image.Image]:
    if isinstance(sources, str | os.PathLike):
        yield Path(sources)
    elif isinstance(sources, Image.Image):
        yield sources
    elif getattr(sources, "ndim", 0) > 1 and not is_dataframe(sources):
        yield from _split_array(np.asarray(sources))
    elif isinstance(sources, Iterable) and not (
        isinstance(sources, bytes) or is_dataframe(sources)
    ):
        for source in sources:
            yield from _flatten_sources(source)
    else:
        raise UsageError(
            f"an image is a path, an array or a PIL image, not {describe_value(sources)}"
        )


def _split_array(pixels: np.ndarray) -> Iterator[Image.Image]:
    # Floats are rejected, because their range (0 to 1, or 0 to 255) is ambiguous.
    if pixels.dtype != np.uint8:
        raise UsageError(f"an image's array must be uint8, from 0 to 255, not {pixels.dtype}")
    is_color = pixels.ndim in (3, 4) and pixels.shape[-1] in (3, 4)
    if not (pixels.size and (is_color or pixels.ndim == 2)):
        raise UsageError(
            "an image's array must have the shape (height, width, 3), or (images, height, width, "
            f"3), not {pixels.shape}"
        )
    yield from map(Image.fromarray, pixels if pixels.ndim == 4 else [pixels])


def _find_image_files(source: Path) -> list[InputImage]:
    if not source.exists():
        raise ModelError(f"{source} does not exist; check the path")
    if not source.is_dir():
        return [InputImage(source, source.name)]
    files = [
        path for path in iter_image_files(source) if not path.name.endswith(EXPLANATION_SUFFIX)
    ]
    if not files:
        raise ModelError(f"{source} holds no images (PNG, JPEG, TIFF, BMP or WebP)")
    return [InputImage(path, path.relative_to(source).as_posix()) for path in files]


def render_explanation(
    scorer: ImageScorer,
    scored: ScoredImage,
    label: str,
    caption: str,
    attribution_class: int | None = None,
) -> bytes:
    """Draw an image and its heatmaps. `attribution_class` indexes the ensemble's class names."""
    ensemble, grid = scorer.ensemble, scored.image.source.grid
    zoom = _SIDE_PX / max(grid.slide)
    size = np.array([max(1, round(side * zoom)) for side in grid.slide])
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    image = np.asarray(
        cv2.resize(scored.image.pixels, size.tolist(), interpolation=interpolation), "u1"
    )
    um_per_px = grid.spacing.x / zoom if scorer.finest_card.field_um else None
    panels = [_build_label_panel(scorer, scored, image, um_per_px)]
    # The last tiles, and so their cells, may extend beyond the image.
    viewport = CellViewport(np.zeros(2), np.divide(grid.slide, size) / grid.cell_px, size)

    def stitch_cells(maps: Floats) -> Floats:
        return blend_tiles(grid, maps.reshape(*grid.shape, *maps.shape[1:]).astype(np.float32))

    class_index = int(scorer.predict_class_indices(scored.image_probabilities))
    if ensemble.has_attribution:
        if attribution_class is None and not ensemble.has_malignant_class:
            attribution_class = class_index
        cells = viewport.pool_mean(
            stitch_cells(scorer.compute_attribution(scored, attribution_class))
        )
        log_odds = viewport.resample(cells, cv2.INTER_LINEAR)
        panels.append(_build_attribution_panel(scorer, image, log_odds, attribution_class))

    tile_classes = scorer.predict_class_indices(scored.tile_probabilities)
    has_image_label = tile_classes == class_index
    if ensemble.has_malignant_class:
        is_malignant_class = np.array(ensemble.is_malignant_class)
        has_image_label = is_malignant_class[tile_classes] == is_malignant_class[class_index]
    colormap = styles.BENIGN_HEATMAP_COLORMAP if label == "benign" else styles.HEATMAP_COLORMAP
    for model in ensemble.heatmap_indices:
        card, raw = scorer.cards[model], resample_maps(scored.scores[model].maps, grid.tile_cells)
        is_positive = ensemble.is_positive_class(model, class_index)
        cells = stitch_cells(
            ensemble.to_display_heatmap(model, raw, has_image_label[:, None, None], is_positive)
        )
        if len(raw) > 1 and not card.dense:
            cells = styles.blur_tile_seams(cells, grid.tile_cells)
        overlay = styles.blend_heatmap(image, viewport.resample(cells, cv2.INTER_LINEAR), colormap)
        title = f"{METHOD_TITLES[card.heatmap.method]}, {card.name}"
        description = describe_heatmap(card.heatmap.method, label)
        panels.append(
            Panel(title, overlay, description, colormap=colormap, limit_labels=HEATMAP_LIMIT_LABELS)
        )
    heading, columns = [scored.image.source.path.name, caption], 2 if len(panels) == 4 else 3
    return encode_image(compose_panels(heading, panels, columns, _SIDE_PX), ".jpg")


def _build_attribution_panel(
    scorer: ImageScorer, image: Pixels, log_odds: Floats, class_index: int | None
) -> Panel:
    class_name = None if class_index is None else scorer.ensemble.class_names[class_index]
    return Panel(
        get_attribution_title(class_name),
        styles.blend_heatmap(image, to_display_attribution(log_odds), styles.ATTRIBUTION_COLORMAP),
        " ".join([describe_attribution(class_name), *describe_attribution_limits(scorer.cards)]),
        colormap=styles.ATTRIBUTION_COLORMAP,
        limit_labels=ATTRIBUTION_LIMIT_LABELS,
    )


def find_class_index(ensemble: Ensemble, class_name: str) -> int:
    """Return the index of `--attribution-class` among the ensemble's class names."""
    names = [normalize_class_name(name) for name in ensemble.class_names]
    if (normalized := normalize_class_name(class_name)) not in names:
        raise UsageError(
            f"--attribution-class must be one of {', '.join(ensemble.class_names)}, "
            f"not {class_name!r}"
        )
    return names.index(normalized)


def _build_label_panel(
    scorer: ImageScorer, scored: ScoredImage, image: Pixels, um_per_px: float | None
) -> Panel:
    """Overlay the tile labels, unless there is only one tile, whose label the heading states."""
    ensemble, grid, p_malignant = (
        scorer.ensemble,
        scored.image.source.grid,
        scored.tile_probabilities.malignant,
    )
    if len(p_malignant) == 1 or not ensemble.has_malignant_class:
        return Panel("Image", image, um_per_px=um_per_px)
    is_malignant = ensemble.is_malignant(p_malignant, scorer.threshold)
    confidence = ensemble.classify_confidence(p_malignant, is_malignant, scored.is_tile_ood)
    categories, size = (
        categorize_predictions(is_malignant, confidence).reshape(grid.shape),
        np.array(image.shape[1::-1]),
    )
    viewport = CellViewport(np.zeros(2), np.divide(grid.slide, size) / grid.tile, size)
    tile_px = grid.tile.width * size[0] / grid.slide.width
    padded = np.pad(viewport.resample(categories, cv2.INTER_NEAREST), 1)  # to outline the edge too
    label_styles, _ = select_label_styles(ensemble)
    overlay = np.ascontiguousarray(styles.paint_styles(padded, label_styles, tile_px)[1:-1, 1:-1])
    legend_styles = [
        style for style in label_styles[::-1] if np.isin(categories, style.filled).any()
    ]
    title = "Image, with its tiles' calls" if legend_styles else "Image"
    return Panel(
        title,
        styles.blend_overlay(image, overlay),
        legend_styles=legend_styles,
        um_per_px=um_per_px,
    )


def predict_images(
    images: list[InputImage],
    output_directory: Path | None,
    scorer: ImageScorer,
    mpp: float | None,
    write_explanations: bool,
    progress: bool,
    attribution_class: int | None = None,
) -> pd.DataFrame:
    """Return the table of predictions, and write the files unless `output_directory` is None."""
    directory, names = (
        OutputDirectory(output_directory) if output_directory else None,
        make_unique_names(scorer.bundles),
    )
    explanation_names = [f"pictures/{image.name}{EXPLANATION_SUFFIX}" for image in images]
    if directory:
        outputs = [
            _TABLE_FILE,
            _TILE_TABLE_FILE,
            *(explanation_names if write_explanations else []),
        ]
        input_paths = (image.path for image in images)
        directory.require_free(
            outputs, input_paths, signatures={_TABLE_FILE: "path,p_malignant,label"}
        )
    rows, tile_rows = [], []
    scores = scorer.score((image.path, mpp, image.in_memory) for image in images)
    with ProgressBar("images", progress) as bar:
        for image, explanation_name, scored in zip(images, explanation_names, scores, strict=True):
            row = {"path": str(image.path), "p_malignant": np.nan, "label": None, "siou": np.nan}
            if isinstance(scored, ModelError):
                row["error"] = str(scored)
            else:
                row |= _build_prediction_columns(
                    scorer, names, scored.image_probabilities, scored.is_ood
                )
                row["siou"] = _compute_mean_siou(scorer, scored)
                tile_rows += _build_tile_rows(scorer, names, scored) if directory else []
                if directory and write_explanations:
                    row["picture"] = explanation_name
                    explanation = render_explanation(
                        scorer, scored, str(row["label"]), _format_caption(row), attribution_class
                    )
                    directory.write_bytes(explanation_name, explanation)
            rows.append(row)
            bar.update(len(rows), len(images))
    table = pd.DataFrame(rows)
    table = table.reindex(columns=[*table.columns.drop("error", errors="ignore"), "error"])
    if directory:
        tiles = pd.DataFrame(tile_rows, columns=None if tile_rows else ["path", *_BOX_COLUMNS])
        for name, content in ((_TILE_TABLE_FILE, tiles), (_TABLE_FILE, table)):
            with directory.write(name) as path:
                write_csv(path, list(content.columns), content.round(6).itertuples(index=False))
    if len(errors := table["error"].dropna()):
        location = _TABLE_FILE if directory else "the table's errors"
        suffix = f" ({len(errors)} images failed; see {location})" if len(errors) > 1 else ""
        log.error("%s%s", errors.iloc[0], suffix)
    return table


def _build_prediction_columns(
    scorer: ImageScorer, model_names: list[str], probabilities: Probabilities, is_ood: bool
) -> Columns:
    """Return the prediction columns of one image or one tile."""
    ensemble, class_index = scorer.ensemble, int(scorer.predict_class_indices(probabilities))
    columns: Columns = {"label": ensemble.class_names[class_index]}
    if ensemble.has_malignant_class:
        label = LABELS[ensemble.is_malignant_class[class_index]]
        columns = {"p_malignant": float(probabilities.malignant), "label": label}
        columns |= {
            f"p_{n}": p for n, p in zip(model_names, probabilities.by_model.tolist(), strict=True)
        }
    if ensemble.has_finer_classes:
        pairs = zip(ensemble.class_names, probabilities.by_class.tolist(), strict=True)
        columns |= {"class": ensemble.class_names[class_index]} | {
            f"p_class_{n}": p for n, p in pairs
        }
    is_malignant = ensemble.is_malignant(probabilities.malignant, scorer.threshold)
    confidence = ensemble.classify_confidence(
        probabilities.malignant, is_malignant, np.asarray(is_ood)
    )
    return columns | {"certainty": CONFIDENCE_LEVELS[confidence]}


def _build_tile_rows(
    scorer: ImageScorer, model_names: list[str], scored: ScoredImage
) -> list[Columns]:
    return [
        {"path": str(scored.image.source.path), **dict(zip(_BOX_COLUMNS, box, strict=True))}
        | _build_prediction_columns(scorer, model_names, Probabilities(*probabilities), is_ood)
        for box, is_ood, *probabilities in zip(
            scored.image.boxes.tolist(), scored.is_tile_ood, *scored.tile_probabilities, strict=True
        )
    ]


def _compute_mean_siou(scorer: ImageScorer, scored: ScoredImage) -> float:
    """Return the mean sIoU over the tiles, with the image's label as the Grad-CAM target."""
    ensemble = scorer.ensemble
    is_positive = ensemble.is_positive_class(
        0, int(scorer.predict_class_indices(scored.image_probabilities))
    )
    siou_values = ensemble.compute_siou(
        [model_scores.maps for model_scores in scored.scores], is_positive
    )
    return float(np.nanmean(siou_values)) if np.isfinite(siou_values).any() else np.nan


def _format_caption(row: Columns) -> str:
    names = dict.fromkeys(str(row[column]) for column in ("label", "class") if column in row)
    caption = f"Called {' and '.join(names)}, {row['certainty']}."
    if np.isfinite(row["p_malignant"]):
        caption += f" Probability of malignancy: {row['p_malignant']:.2f}."
    return caption
