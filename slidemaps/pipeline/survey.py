"""Prepare a slide for scoring: detect tissue, select tiles, and read them as model input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from explain.runtime.base import Tiles
from explain.runtime.tensors import Canvas, compute_margin_px
from models.bundle.card import ModelCard
from models.bundle.limitations import get_model_warnings
from models.bundle.loader import Bundle, require_same_field_of_view
from models.bundle.stain_colors import compute_hues_deg, compute_ood_hue_fraction, is_he_model
from models.errors import ModelError
from slidemaps.pipeline.inputs import SlideInput, describe_spacing_conflict
from tiling.grid import TileGrid, TileStatus
from tiling.selection import select_tiles
from tiling.stains import sample_colors
from tiling.tile_reader import TileSource, read_context
from tiling.tissue import TissueMask, find_tissue
from wsi.annotations import Area
from wsi.errors import SlideError
from wsi.geometry import Mask, SizePx, SpacingUm
from wsi.slide import Slide

_WARNING_UPSAMPLING = 1.3
_MAX_UPSAMPLING = 2.5
_MAX_OOD_FRACTION = 0.3
_STAIN_WARNING = (
    "By its colours, this slide is not H&E, which the model was trained on. Its map means nothing, "
    "so it is called neither malignant nor benign."
)


def read_canvas(
    source: TileSource, slide: Slide, rows: np.ndarray, columns: np.ndarray
) -> tuple[Canvas, Mask]:
    """Read tiles with the source's margin, and return a mask of the readable ones."""
    pixels, corners, readable = read_context(source, slide, rows, columns)
    return Canvas(pixels, source.tile_px, corners), readable


def read_for_scoring(
    source: TileSource, slide: Slide, rows: np.ndarray, columns: np.ndarray
) -> tuple[Tiles, NDArray[np.uint8]]:
    """Return the tiles that pass quality control, and a `TileStatus` for every tile."""
    if not (source.margin_px and len(rows)):
        tiles, status = source.read(slide, rows, columns)
        is_ok = status == TileStatus.OK
        return tiles if is_ok.all() else tiles[is_ok], status
    canvas, readable = read_canvas(source, slide, rows, columns)
    status = source.classify_tiles(canvas.iter_windows(), readable)
    return Canvas(canvas.pixels, canvas.tile_px, canvas.corners[status == TileStatus.OK]), status


@dataclass(frozen=True)
class Survey:
    source: TileSource
    tissue: TissueMask
    planned: NDArray[np.uint8]  # a TileStatus for each grid position
    warnings: list[str]
    roi: list[Area]
    has_ood_stain: bool  # the slide is not H&E, and a model is for H&E


def require_slide_models(bundles: Sequence[Bundle]) -> None:
    for card in (bundle.card for bundle in bundles):
        if card.field_um is None:
            raise ModelError(
                f"{card.name} was trained with no pixel size, so it cannot tile a slide; "
                "train it with --mpp, or use it with `predict`"
            )
        if not card.malignant_classes:
            raise ModelError(
                f"none of {card.name}'s classes ({', '.join(card.class_names)}) is malignant; "
                "train or import it with --malignant"
            )
    require_same_field_of_view(bundles)


def select_finest_card(cards: Sequence[ModelCard]) -> ModelCard:
    """Select the model for which tiles are read. They are resampled for the others."""
    return max(cards, key=lambda card: _get_read_px(card, cards))


def _get_read_px(card: ModelCard, cards: Sequence[ModelCard]) -> int:
    """Return the tile size to read. A canvas uses `tile_px`, so that models stay independent."""
    return card.tile_px if any(other.uses_context for other in cards) else card.input_px


def build_tile_source(
    path: Path,
    mpp: float | None,
    size: SizePx,
    spacing: SpacingUm,
    cards: Sequence[ModelCard],
    overlap: float = 0,
) -> TileSource:
    """Build the tiling for these models. Without a pixel size, a tile is 1 µm wide."""
    finest, cells = select_finest_card(cards), max(card.heatmap.cells for card in cards)
    steps_per_tile, tile_px = None, _get_read_px(finest, cards)
    # Tiles start on the dense models' cells, so that one pass serves all that overlap. The map
    # takes those cells too, since resampling a heatmap tile by tile would print the grid on it.
    if dense_cells := [card.heatmap.cells for card in cards if card.dense]:
        steps_per_tile, common = math.gcd(*dense_cells), math.lcm(*dense_cells)
        cells = common * max(1, cells // common)
    grid = TileGrid.create(size, spacing, cards[0].field_um or 1, cells, overlap, steps_per_tile)
    margin = max(compute_margin_px(card, tile_px) for card in cards)
    return TileSource(
        path, mpp, grid, tile_px, finest.resampling, mirrors_edges=True, margin_px=margin
    )


def survey_slide(
    slide_input: SlideInput, slide: Slide, cards: Sequence[ModelCard], overlap: float
) -> Survey:
    field_um = cards[0].field_um
    assert field_um is not None
    finest_px = max(min(card.tile_px, card.tile_input_px) for card in cards)
    warnings = check_resolution(slide, field_um / finest_px)
    annotations = slide_input.load_annotations(slide)
    tissue = find_tissue(slide)
    source = build_tile_source(
        slide.path, slide_input.mpp, slide.size, slide.spacing, cards, overlap
    )
    planned = select_tiles(
        source.grid, tissue, [a.geometry for a in annotations.areas] if annotations else None
    )

    warnings += get_slide_notes(slide)
    warnings += [warning for card in cards for warning in get_model_warnings(card)]
    if annotations:
        warnings += annotations.notes
    if not planned.any():
        warnings.append(
            f"No tissue was found{' in the region of interest' if annotations else ''}."
        )
    has_ood_stain = tissue.has_other_stain and any(map(is_he_model, cards))
    warnings += [_STAIN_WARNING] if has_ood_stain else _check_colors(tissue, cards)
    source = replace(source, has_black_fill=tissue.has_black_fill)
    roi = annotations.areas if annotations else []
    return Survey(source, tissue, planned, warnings, roi, has_ood_stain)


def get_slide_notes(slide: Slide) -> list[str]:
    """Return the notes on how the slide was read, to be shown with its results."""
    conflict = describe_spacing_conflict(slide)
    return [*slide.reader.notes, *([f"The slide {conflict}."] if conflict else [])]


def check_resolution(slide: Slide, required_um_px: float) -> list[str]:
    """Reject a slide far coarser than `required_um_px`; return a warning if somewhat coarser."""
    upsampling = max(slide.spacing) / required_um_px
    gap = f"has {max(slide.spacing):.3g} µm pixels, where {required_um_px:.3g} µm are needed"
    if upsampling > _MAX_UPSAMPLING:
        raise SlideError(f"{slide.path} {gap}; use a finer scan, or check --mpp")
    return [f"The slide {gap}, so tiles are enlarged."] if upsampling > _WARNING_UPSAMPLING else []


def _check_colors(tissue_mask: TissueMask, cards: Sequence[ModelCard]) -> list[str]:
    colors = sample_colors(tissue_mask.thumbnail.pixels, tissue_mask.tissue & ~tissue_mask.ink)
    hues = compute_hues_deg(colors)
    fractions = {card.name: compute_ood_hue_fraction(hues, card.colours) for card in cards}
    if not (
        ood_models := [name for name, fraction in fractions.items() if fraction > _MAX_OOD_FRACTION]
    ):
        return []
    return [
        f"{max(fractions.values()):.0%} of the stained tissue has colours unlike the training data "
        f"of {' and '.join(ood_models)}. If this slide is not H&E, its map means nothing."
    ]
