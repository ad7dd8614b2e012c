"""Write the self-contained HTML report of a slide, with its close-up and notable tiles."""

import logging
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from explain.methods.attribution import to_display_attribution
from explain.methods.heatmaps import METHOD_TITLES
from slidemaps.analysis.slide_map import SlideMap
from slidemaps.analysis.statistics import Part, locate_top_window_box
from slidemaps.analysis.tile_table import TileTable
from slidemaps.exports import report_tables
from slidemaps.exports.templating import write_page
from slidemaps.rendering.layers import ATTRIBUTION_LIMIT_LABELS, serialize_legend
from slidemaps.rendering.panels import Panel, choose_scale_bar
from slidemaps.rendering.styles import (
    ATTRIBUTION_COLORMAP,
    HEATMAP_COLORMAP,
    blend_heatmap,
    encode_data_url,
)
from slidemaps.results import messages
from slidemaps.results.layout import COHORT_PAGE, REPORT
from slidemaps.results.map_store import ATTRIBUTION
from slidemaps.results.source_slide import (
    SlideImage,
    open_source_slide,
    read_close_up,
    read_slide_image,
    write_close_up,
)
from slidemaps.results.summary import Summary
from slidemaps.results.tile_store import TileStore
from wsi.errors import SlideError
from wsi.geometry import Pixels
from wsi.slide import Slide

log = logging.getLogger(__name__)

_TILES_PER_GALLERY = 6
_CLOSE_UP_WIDTH_PX, _CLOSE_UP_HEIGHTS_PX = 720, (400, 720)
_CLOSE_UP_UM_PER_PX, _CLOSE_UP_MIN_TILES_ACROSS = 1.0, 4

_HISTOGRAM_BINS = 20
_STRIP_GAP_PX = 2
_FIRST_PANELS = ("labels", "locator", "labels close-up", ATTRIBUTION, f"{ATTRIBUTION} close-up")


class ReportImages(NamedTuple):
    close_up: SlideImage | None
    galleries: dict[str, np.ndarray]  # tile table rows, by gallery title
    tiles: dict[int, Pixels]  # by tile table row


def read_report_images(tile_store: TileStore, table: TileTable, name: str) -> ReportImages:
    """Read the images from the slide or, if it is missing, from the tile store's cache."""
    if not table.is_scored.any():
        return ReportImages(None, {}, {})
    galleries, close_up = (
        table.select_gallery_tiles(_TILES_PER_GALLERY),
        read_close_up(tile_store),
    )
    required_rows = np.unique(np.concatenate([np.empty(0, int), *galleries.values()]))
    try:
        with open_source_slide(tile_store, name) as slide:
            tile_pixels, _ = tile_store.record.source.read(
                slide, table.rows[required_rows], table.columns[required_rows]
            )
            # No export setting moves the top-scoring window, so it is read only once.
            if close_up is None and (close_up := _read_close_up(slide, table)):
                write_close_up(tile_store, close_up)
        if len(required_rows):
            tile_store.save_tile_images(required_rows, tile_pixels)
        images = dict(zip(required_rows.tolist(), tile_pixels, strict=True))
    except (SlideError, OSError):
        if not set(required_rows.tolist()) <= (images := tile_store.load_tile_images()).keys():
            log.warning(
                "%s: its report lacks some tiles, since %s has moved or changed. `run` it from "
                "its new path, and export again.", name, tile_store.record.source.path,
            )  # fmt: skip
    complete_galleries = {
        title: rows for title, rows in galleries.items() if set(rows.tolist()) <= set(images)
    }
    return ReportImages(close_up, complete_galleries, images)


def _read_close_up(slide: Slide, table: TileTable) -> SlideImage | None:
    """Read the close-up, or return None if the overview has nearly the same magnification."""
    grid, preview_extent_px = table.record.source.grid, np.array(table.record.preview_box_px[2:])
    tile_um, preview_extent_um = grid.tile.width * grid.spacing.x, preview_extent_px * grid.spacing
    um_per_px = max(_CLOSE_UP_UM_PER_PX, _CLOSE_UP_MIN_TILES_ACROSS * tile_um / _CLOSE_UP_WIDTH_PX)
    step = np.maximum(1, np.round(um_per_px / np.array(grid.spacing))).astype(int)
    height = np.clip(
        _CLOSE_UP_WIDTH_PX * preview_extent_um[1] / preview_extent_um[0], *_CLOSE_UP_HEIGHTS_PX
    )
    extent_px = np.minimum([_CLOSE_UP_WIDTH_PX, round(height)], grid.slide // step) * step
    if not extent_px.all() or (2 * extent_px >= preview_extent_px).all():
        return None
    window_corner_px, window_extent_px = np.reshape(locate_top_window_box(table), (2, 2))
    corner_px = window_corner_px + window_extent_px // 2 - extent_px // 2
    corner_px = np.clip(corner_px, 0, grid.slide - extent_px)
    return read_slide_image(slide, corner_px, extent_px, step)


def write_report(
    path: Path,
    tile_store: TileStore,
    slide_map: SlideMap,
    summary: Summary,
    parts: list[Part],
    panels: Mapping[str, Panel],
    report_images: ReportImages,
) -> None:
    table = slide_map.table
    siou_values = table.siou[table.is_malignant & np.isfinite(table.siou)]
    counts, _ = np.histogram(siou_values, _HISTOGRAM_BINS, (0, 1))
    order = dict.fromkeys([*(name for name in _FIRST_PANELS if name in panels), *panels])
    write_page(
        path,
        REPORT,
        summary=summary,
        index_link="../" * len(PurePosixPath(summary.slide).parts) + COHORT_PAGE,
        name_in_css="".join(f"\\{ord(character):x}" for character in summary.slide),  # CSS escapes
        identity=report_tables.list_identity_fields(summary),
        key_metrics=report_tables.list_key_metrics(summary, parts),
        panels=[_serialize_panel(panels[name]) for name in order],
        tables=report_tables.build_tables(summary, slide_map.regions, parts),
        tissue_metrics=report_tables.list_tissue_metrics(summary),
        attribution_agreement=report_tables.describe_attribution_agreement(summary),
        agreement=report_tables.describe_heatmap_agreement(summary),
        compared_methods=" and ".join(_list_method_titles(tile_store)[:2]),
        histogram=(counts / max(1, int(counts.max()))).tolist(),
        gallery_note=_format_gallery_note(tile_store),
        galleries=_build_galleries(tile_store, table, report_images),
        provenance=report_tables.list_provenance_fields(summary),
    )


def _serialize_panel(panel: Panel) -> dict[str, Any]:
    height, width = panel.pixels.shape[:2]
    return serialize_legend(panel.legend_styles, panel.colormap, panel.limit_labels) | {
        "title": panel.title,
        "caption": panel.caption,
        "image": encode_data_url(panel.pixels, ".jpg"),
        "aspect": round(width / height, 3),
        "scale_bar": panel.um_per_px and choose_scale_bar(width * panel.um_per_px),
    }


def _build_galleries(
    tile_store: TileStore, table: TileTable, report_images: ReportImages
) -> list[tuple[str, str, list[dict[str, Any]]]]:
    """Return the title, description and items of each gallery."""
    ensemble, table_rows = tile_store.ensemble, np.array(list(report_images.tiles), int)
    is_malignant = table.is_malignant[table_rows, None, None]
    grid_indices = table.rows[table_rows], table.columns[table_rows]
    heatmaps = []
    if tile_store.has_attribution and len(table_rows):
        attribution = to_display_attribution(tile_store.gather_attribution(*grid_indices))
        heatmaps.append((attribution, ATTRIBUTION_COLORMAP))
    for model in ensemble.heatmap_indices:
        raw = tile_store.gather_heatmaps(model, *grid_indices)
        heatmaps.append((ensemble.to_display_heatmap(model, raw, is_malignant), HEATMAP_COLORMAP))
    items = {}
    for index, (row, tile) in enumerate(report_images.tiles.items()):
        gap = np.full((len(tile), _STRIP_GAP_PX, 3), 255, np.uint8)
        overlays = (
            part
            for heatmap, colormap in heatmaps
            for part in (gap, blend_heatmap(tile, heatmap[index], colormap))
        )
        items[row] = {"strip": encode_data_url(np.hstack([tile, *overlays]), ".jpg")}
        items[row] |= _format_tile_caption(table, row)
    return [
        (title, messages.GALLERY_DESCRIPTIONS[title], [items[row] for row in rows])
        for title, rows in report_images.galleries.items()
    ]


def _list_method_titles(tile_store: TileStore) -> list[str]:
    models, indices = tile_store.record.models, tile_store.ensemble.heatmap_indices
    return [METHOD_TITLES[models[index].heatmap.method] for index in indices]


def _format_gallery_note(tile_store: TileStore) -> str:
    models = tile_store.record.models
    methods = _list_method_titles(tile_store)
    if tile_store.has_attribution:
        methods.insert(0, f"its attribution ({' to '.join(ATTRIBUTION_LIMIT_LABELS)})")
    note = f"Each strip shows {', then '.join(['the tile', *methods])}."
    if METHOD_TITLES["rollout"] in methods:
        note += " Rollout is drawn only if the tile is called malignant."
    if len(models) > 1:
        names = " and ".join(model.name for model in models)
        note += f" Its probability of malignancy is the mean of those from {names}."
    return note


def _format_tile_caption(table: TileTable, row: int) -> dict[str, Any]:
    description, (x, y) = dict(table.describe_tile(row)), table.boxes[row, :2]
    probability = f"Probability {description['Probability of malignancy']}"
    if len(by_model := table.p_by_model[row]) > 1:
        probability += f", the mean of {' and '.join(f'{p:.2f}' for p in by_model)}"
    return {
        "label": f"Called {description['Called']}",
        "details": [probability, f"At x {x}, y {y}"],
    }
