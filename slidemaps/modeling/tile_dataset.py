"""Extract labeled tiles from annotated slides, and write them as a dataset for `train`."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, PngImagePlugin

from models.bundle.class_labels import (
    LABELS,
    BinaryLabel,
    ClassLabelMapping,
    describe_labels,
    normalize_class_name,
)
from models.bundle.preprocessing import CONTEXT_KEY
from models.data.datasets import LABELS_FILE
from slidemaps.cluster.process_pool import map_in_subprocesses
from slidemaps.console import ProgressBar
from slidemaps.errors import describe_error
from slidemaps.modeling.tile_labels import TileLabeler
from slidemaps.output_directory import OutputDirectory, write_csv
from slidemaps.pipeline.inputs import SlideInput
from slidemaps.pipeline.survey import check_resolution, get_slide_notes, read_canvas
from slidemaps.results.fingerprint_cache import FingerprintCache
from tiling.grid import TileGrid, TileStatus, count_tiles_by_block
from tiling.selection import select_tiles
from tiling.tile_reader import TileSource
from tiling.tissue import find_tissue
from wsi.errors import SlideError
from wsi.geometry import Pixels
from wsi.slide import Slide

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExtractionConfig:
    tile_px: int
    tile_mpp: float
    max_tiles: int
    labeler: TileLabeler
    context_px: int = 0


class TileRecord(NamedTuple):
    """A row of labels.csv."""

    path: str
    label: str
    patient: str | None
    site: str | None
    slide: str
    mpp: float
    x: int
    y: int
    width: int
    height: int
    slide_fingerprint: str
    counts_as: BinaryLabel


@dataclass
class ExtractionResult:
    tiles: list[TileRecord] = field(default_factory=list)
    classes: dict[str, BinaryLabel | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None


def extract_tiles(
    slide_input: SlideInput, settings: ExtractionConfig, directory: Path
) -> ExtractionResult:
    try:
        with slide_input.open() as slide:
            return _extract_from_slide(slide_input, slide, settings, directory)
    except Exception as error:  # any error fails only this slide
        return ExtractionResult(error=describe_error(error))


def _extract_from_slide(
    slide_input: SlideInput, slide: Slide, settings: ExtractionConfig, directory: Path
) -> ExtractionResult:
    annotations = slide_input.load_annotations(slide)
    assert annotations is not None
    result = ExtractionResult(
        classes=dict(settings.labeler.get_class(a) for a in annotations.areas if not a.is_frame),
        notes=check_resolution(slide, settings.tile_mpp)
        + get_slide_notes(slide)
        + annotations.notes,
    )
    if warning := annotations.describe_predictions():
        result.notes.append(warning)
    tissue = find_tissue(slide)
    grid = TileGrid.create(slide.size, slide.spacing, settings.tile_px * settings.tile_mpp)
    source = TileSource(
        slide.path,
        slide_input.mpp,
        grid,
        settings.tile_px,
        has_black_fill=tissue.has_black_fill,
        mirrors_edges=True,
        margin_px=settings.context_px,
    )
    positions = np.argwhere(select_tiles(grid, tissue) == TileStatus.OK)
    labels = settings.labeler.label(grid.get_boxes(*positions.T), annotations)
    details = (slide_input.patient, slide_input.site, slide_input.name, settings.tile_mpp)
    fingerprint, unreadable_count = FingerprintCache(slide.path).get_fingerprint(), 0
    for (label, binary_label), has_label in labels.items():
        # A class name is user text, so sanitize it for use as a directory name.
        slug = re.sub(r"\W+", "-", label)[:60].strip("-")
        subdirectory = binary_label if label == binary_label else f"{binary_label}/{slug}"
        sampled = np.random.default_rng(0).permutation(positions[has_label])[: settings.max_tiles]
        for pixels, status, (x, y, width, height) in _read_tiles(source, slide, sampled):
            unreadable_count += status == TileStatus.UNREADABLE
            if status == TileStatus.OK:
                path = f"{subdirectory}/{slide_input.name}/{x}_{y}.png"
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                _save_tile(pixels, settings.context_px, directory / path)
                result.tiles.append(
                    TileRecord(
                        path, label, *details, x, y, width, height, fingerprint, binary_label
                    )
                )
    if unreadable_count:
        result.notes.append(f"Left out {unreadable_count} tiles that cannot be decoded.")
    if not result.tiles:
        result.error = (
            f"{annotations.path} labels no tile; map its classes with --malignant and --benign, "
            "or lower --min-share"
        )
    return result


def _save_tile(pixels: Pixels, context_px: int, path: Path) -> None:
    """Save a PNG that records `context_px`, so that readers do not label the context."""
    metadata = PngImagePlugin.PngInfo()
    if context_px:
        metadata.add_text(CONTEXT_KEY, str(context_px))
    Image.fromarray(pixels).save(path, compress_level=1, pnginfo=metadata)


def _read_tiles(
    source: TileSource, slide: Slide, positions: np.ndarray
) -> Iterator[tuple[Pixels, int, list[int]]]:
    """Yield the window, status and box of the tile at each (row, column), block by block."""
    selected = np.zeros(source.grid.shape, bool)
    selected[*positions.T] = True
    for block in count_tiles_by_block(selected, source.block_side):
        grid_indices = block.get_positions(selected[block.window])
        windows: Iterable[Pixels]
        if source.margin_px:
            canvas, readable = read_canvas(source, slide, *grid_indices)
            windows = canvas.iter_windows(margin_px=source.margin_px)
            status = source.classify_tiles(canvas.iter_windows(), readable)
        else:
            windows, status = source.read(slide, *grid_indices)
        boxes = source.grid.get_boxes(*grid_indices)
        yield from zip(windows, status.tolist(), boxes.tolist(), strict=True)


_HEADER_START = ",".join(TileRecord._fields[:10])


def write_dataset(
    slides: list[SlideInput],
    out: Path,
    settings: ExtractionConfig,
    inputs: list[Path],
    overwrite: bool,
    progress: bool,
) -> pd.DataFrame:
    directory, labeler = OutputDirectory(out), settings.labeler
    _require_free(directory, inputs, overwrite)
    with directory.create_staging("dataset") as staging:
        results = _extract_all(slides, settings, staging, progress)
        _log_classes(results, labeler.label_mapping, labeler.rest_benign)
        # An earlier data set is never replaced by an empty one.
        if tiles := [tile for result in results for tile in result.tiles]:
            _publish_tiles(tiles, staging, directory)
    classes = sorted({tile.label for tile in tiles}) if labeler.preserve_classes else []
    rows = []
    for slide, result in zip(slides, results, strict=True):
        row: dict[str, object] = {"slide": slide.name}
        row |= {label: sum(tile.counts_as == label for tile in result.tiles) for label in LABELS}
        counts = Counter(tile.label for tile in result.tiles)
        rows.append(
            row | {"error": result.error} | {f"class_{name}": counts[name] for name in classes}
        )
    return pd.DataFrame(rows)


def _require_free(directory: OutputDirectory, inputs: list[Path], overwrite: bool) -> None:
    directory.require_free([LABELS_FILE], inputs, signatures={LABELS_FILE: _HEADER_START})
    if (directory.path / LABELS_FILE).exists():
        if not overwrite:
            raise SlideError(
                f"{directory.path} already holds a data set; change --out or add --overwrite"
            )
    elif any((directory.path / label).exists() for label in LABELS) and not _list_tile_names(
        directory
    ):
        raise SlideError(
            f"{directory.path} holds images that slidemaps did not cut; choose another directory"
        )


def _list_tile_names(directory: OutputDirectory) -> set[str]:
    return {name for name in directory.names if name.partition("/")[0] in LABELS}


def _extract_all(
    slides: list[SlideInput], settings: ExtractionConfig, directory: Path, progress: bool
) -> list[ExtractionResult]:
    results: list[ExtractionResult] = []

    def add_result(slide: SlideInput, result: ExtractionResult | None) -> None:
        results.append(result := result or ExtractionResult(error=slide.crash_message))
        for note in result.notes:
            log.warning("%s: %s", slide.name, note)
        if result.error:
            log.error("%s", result.error)
        bar.update(len(results), len(slides))

    with ProgressBar("slides", progress) as bar:
        map_in_subprocesses(extract_tiles, slides, settings, directory, on_result=add_result)
    return results


def _log_classes(
    results: list[ExtractionResult], label_mapping: ClassLabelMapping, rest_benign: bool
) -> None:
    classes: dict[str, BinaryLabel | None] = dict(
        sorted(
            {
                name: binary_label
                for result in results
                for name, binary_label in result.classes.items()
            }.items()
        )
    )
    if known := {name: binary_label for name, binary_label in classes.items() if binary_label}:
        rest = " Unannotated tissue is benign too." if rest_benign else ""
        log.info("Classes: %s.%s", describe_labels(known), rest)
    if unknown := [name for name in classes if name not in known]:
        log.warning(
            "Left unlabelled: %s. Map them with --malignant or --benign.", ", ".join(unknown)
        )
    present = {
        normalize_class_name(part) for name in classes for part in (name, name.partition(":")[0])
    }
    if missing := [
        n
        for n in (*label_mapping.malignant, *label_mapping.benign)
        if normalize_class_name(n) not in present
    ]:
        log.warning("No annotation has the class %s.", ", ".join(missing))


def _publish_tiles(tiles: list[TileRecord], staging: Path, directory: OutputDirectory) -> None:
    # Remove the table first and write it last, so that it never lists a mix of old and new tiles.
    directory.remove_or_back_up(LABELS_FILE)
    directory.discard(_list_tile_names(directory) - {tile.path for tile in tiles})
    for tile in tiles:
        directory.move_in(staging / tile.path, tile.path)
    with directory.write(LABELS_FILE) as path:
        write_csv(path, TileRecord._fields, tiles)
