"""Write every export of one slide from its tile store and map store.

The map channels are also written as a pyramidal OME-TIFF, which QuPath opens with Bio-Formats.
"""

import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from slidemaps.analysis import statistics
from slidemaps.analysis.regions import find_format_2_hot_spots, find_hot_spots
from slidemaps.analysis.slide_map import SlideMap
from slidemaps.analysis.statistics import Part, locate_top_window_box, measure_parts
from slidemaps.analysis.tile_table import TileTable
from slidemaps.exports import geojson
from slidemaps.exports.report import read_report_images, write_report
from slidemaps.exports.settings import ExportSettings
from slidemaps.output_directory import write_csv
from slidemaps.rendering.overview import CloseUp, build_overview_panels, draw_overview
from slidemaps.rendering.styles import encode_image
from slidemaps.results import layout
from slidemaps.results.label_map import UNSCORED_CATEGORIES, LabelMap
from slidemaps.results.map_store import (
    CHUNK_CELLS,
    CLASS,
    PREDICTION,
    MapStore,
    write_map_checksums,
)
from slidemaps.results.run_record import RunRecord
from slidemaps.results.source_slide import read_preview
from slidemaps.results.summary import Provenance, SlideMetadata, Summary
from slidemaps.results.tile_store import TileStore, open_unverified_tile_store
from tiling.grid import Block
from tiling.measurements import TissueFragments

_TILE_SHAPE = (CHUNK_CELLS, CHUNK_CELLS)
_MAX_CLASSIC_TIFF_BYTES = 2**31


def write_ome_tiff(path: Path, record: RunRecord, maps: MapStore) -> None:
    grid = record.source.grid
    x_um, y_um = (grid.cell_px * grid.spacing).tolist()
    metadata = {
        "axes": "CYX",
        "Channel": {"Name": maps.channels},
        "PhysicalSizeX": x_um,
        "PhysicalSizeY": y_um,
        "UUID": f"urn:uuid:{uuid.UUID(record.key[:32])}",  # equal runs give equal files
    }
    is_large = maps.get_level(0).nbytes > _MAX_CLASSIC_TIFF_BYTES
    with tifffile.TiffWriter(path, ome=True, bigtiff=is_large) as file:
        for level in range(maps.level_count):
            channels = maps.get_level(level)
            file.write(
                _iter_tiff_tiles(channels),
                shape=channels.shape,
                dtype=channels.dtype,
                tile=_TILE_SHAPE,
                photometric="minisblack",
                compression="zlib",
                compressionargs={"level": 1},
                subifds=None if level else maps.level_count - 1,
                subfiletype=1 if level else 0,
                metadata=None if level else metadata,
                maxworkers=1,
            )


def _iter_tiff_tiles(channels: Any) -> Iterator[np.ndarray]:
    channel_count, height, width = channels.shape
    for channel in range(channel_count):
        for top in range(0, height, CHUNK_CELLS):
            band = channels[channel, top : top + CHUNK_CELLS]
            yield from np.split(band, range(CHUNK_CELLS, width, CHUNK_CELLS), axis=1)


def write_exports(
    directory: Path, chunks: list[Block], settings: ExportSettings, seconds: dict[str, float]
) -> Summary:
    """Write the slide's files and return its summary. `chunks` are the stitched level-0 chunks."""
    started = time.perf_counter()
    tile_store = open_unverified_tile_store(directory / layout.TILE_STORE)
    record, maps = tile_store.record, MapStore(directory / layout.MAPS, is_finished=False)
    slide_map = SlideMap.from_store(tile_store, settings.threshold, settings.min_region_mm2)
    table, areas = slide_map.table, slide_map.areas
    if settings.min_region_mm2:
        _write_labels(maps, chunks, slide_map.label_map)
    maps.build_pyramid(chunks)
    fragments = (
        None if areas.tissue is None else TissueFragments(areas, tile_store.grid.slide)
    )  # not in format 1
    unscored = slide_map.polygonize_categories(UNSCORED_CATEGORIES)
    parts, part_metrics = measure_parts(tile_store, areas, fragments, slide_map.regions, unscored)
    summary = _assemble_summary(tile_store, table, settings, slide_map.metrics | part_metrics)
    regions = slide_map.exported_regions + slide_map.class_regions

    _write_tables(directory, table, fragments, parts)
    hot_spots = find_hot_spots(record, maps, chunks, areas, settings.hot_spot_level)
    for scene_directory, frame in _get_qupath_frames(record, directory).items():
        scene_directory.mkdir(parents=True, exist_ok=True)
        geojson.write_regions(
            scene_directory / layout.REGIONS,
            regions,
            frame,
            record.class_colors,
            # Format 1 has no file manifest, so its files must be reproducible byte for byte.
            with_checksums=record.format_version > 1,
        )
        geojson.write_tiles(scene_directory / layout.TILE_OBJECTS, table, frame)
        geojson.write_hot_spots(scene_directory / layout.HOT_SPOTS, hot_spots, frame)
    write_ome_tiff(directory / layout.OME_TIFF, record, maps)
    report_images = read_report_images(tile_store, table, summary.slide)
    fragment_positions_px = fragments.get_label_points_px() if fragments else {}
    panels = build_overview_panels(
        summary,
        slide_map.label_map,
        slide_map.regions,
        maps,
        areas,
        read_preview(tile_store),
        report_images.close_up and CloseUp(report_images.close_up, locate_top_window_box(table)),
        fragment_positions_px,
    )
    overview = draw_overview(summary, list(panels.values()))
    (directory / layout.OVERVIEW).write_bytes(encode_image(overview, ".png"))
    write_report(
        directory / layout.REPORT, tile_store, slide_map, summary, parts, panels, report_images
    )
    write_map_checksums(directory / layout.MAPS, summary)
    seconds = seconds | {"export": time.perf_counter() - started}
    summary.seconds = {stage: round(value, 3) for stage, value in seconds.items()}
    summary.write(directory / layout.SUMMARY)
    return summary


def write_format_2_hot_spots(directory: Path, chunks: list[Block], level: float) -> None:
    """Rewrite a slide's hot spots as formats 1 and 2 did, to recognize an unedited file."""
    tile_store = open_unverified_tile_store(directory / layout.TILE_STORE)
    maps, areas = MapStore(directory / layout.MAPS), tile_store.read_tissue_areas()
    hot_spots = find_format_2_hot_spots(tile_store.record, maps, chunks, areas, level)
    for scene_directory, frame in _get_qupath_frames(tile_store.record, directory).items():
        geojson.write_hot_spots(scene_directory / layout.HOT_SPOTS, hot_spots, frame)


def _write_labels(maps: MapStore, chunks: list[Block], label_map: LabelMap) -> None:
    """Overwrite the stitched labels with `label_map`, from which small regions were removed."""
    grid = label_map.record.source.grid
    scale = grid.tile_cells // label_map.grid.tile_cells
    images = {PREDICTION: label_map.prediction, CLASS: label_map.classes}
    for chunk in chunks:
        pairs = zip(grid.cell_shape, chunk.window, strict=True)
        cells = np.ix_(*(np.arange(total)[axis_window] // scale for total, axis_window in pairs))
        maps.write_chunk(chunk, {k: v[cells] for k, v in images.items() if v is not None})


def _write_tables(
    directory: Path, table: TileTable, fragments: TissueFragments | None, parts: list[Part]
) -> None:
    if fragments is None:
        write_csv(directory / layout.TILE_TABLE, table.header, table)
        return
    rows = zip(table, fragments.assign_tiles(table.boxes).tolist(), strict=True)
    write_csv(directory / layout.TILE_TABLE, [*table.header, "piece"], ([*r, n] for r, n in rows))
    write_csv(directory / layout.PARTS, Part._fields, parts)


def _get_qupath_frames(record: RunRecord, directory: Path) -> dict[Path, geojson.QuPathFrame]:
    """Return a frame per export directory. QuPath opens each scene as a separate image."""
    if record.sparse_origin:
        return {
            directory: geojson.QuPathFrame(record.qupath_origin, is_ambiguous=True),
            directory / layout.QUPATH_08: geojson.QuPathFrame(
                record.sparse_origin, is_ambiguous=True
            ),
        }
    return {directory: geojson.QuPathFrame(record.qupath_origin)} | {
        directory / layout.SCANS / str(number): geojson.QuPathFrame(scene.origin, scene.size)
        for number, scene in enumerate(record.scenes, 1)
    }


def _assemble_summary(
    tile_store: TileStore,
    table: TileTable,
    settings: ExportSettings,
    metrics: dict[str, Any],
) -> Summary:
    counts, within_margin_count = (
        statistics.count_tiles_by_status(table),
        table.count_within_error_margin(),
    )
    error_message = f"{counts['unreadable']} tiles of {settings.slide} cannot be decoded"
    precision_warning = (
        f"At this threshold, up to {within_margin_count} labels may differ from float32's; "
        f"`run --threshold {settings.threshold:g} --overwrite` settles them."
    )
    return Summary(
        **settings.to_summary_fields(),
        status="partial" if counts["unreadable"] else "done",
        error=f"{error_message}; copy or scan it again" if counts["unreadable"] else None,
        warnings=tile_store.record.warnings + ([precision_warning] if within_margin_count else []),
        areas_of="tiles" if tile_store.record.format_version == 1 else "tissue",
        **metrics,
        tiles=counts,
        labels_in_doubt=within_margin_count,
        **statistics.compute_siou_metrics(tile_store, table),
        provenance=_build_provenance(tile_store),
    )


def _build_provenance(tile_store: TileStore) -> Provenance:
    record, grid = tile_store.record, tile_store.grid
    slide = SlideMetadata(
        path=str(record.source.path),
        fingerprint=record.fingerprint,
        reader=record.reader,
        width_px=grid.slide.width,
        height_px=grid.slide.height,
        mpp_x=grid.spacing.x,
        mpp_y=grid.spacing.y,
        qupath_origin_px=list(record.qupath_origin),
    )
    return Provenance(
        key=record.key,
        slide=slide,
        models=record.models,
        precision=record.precision,
        tiles_in_float32=tile_store.count_float32_tiles(),
        options=record.options,
        versions=record.versions,
        mapped_on=record.mapped_on.isoformat() if record.mapped_on else None,
    )
