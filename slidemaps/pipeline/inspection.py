"""Inspect slides without running a model."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import shapely

from models.bundle.card import ModelCard
from slidemaps.cluster.process_pool import map_in_subprocesses
from slidemaps.console import ProgressBar
from slidemaps.errors import describe_error
from slidemaps.output_directory import OutputDirectory, write_csv
from slidemaps.pipeline.inputs import SlideInput
from slidemaps.pipeline.survey import Survey, survey_slide
from slidemaps.rendering.panels import Panel, compose_panels
from slidemaps.rendering.styles import INK, blend_overlay, encode_image, paint_styles
from slidemaps.results.label_map import CellCategory
from tiling.grid import TileStatus
from tiling.measurements import TissueAreas
from wsi.geometry import Pixels

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = [
    "slide", "reader", "width_px", "height_px", "levels", "mpp", "tissue_mm2", "tiles", "tiles_ink",
    "error", "warnings",
]  # fmt: skip
_TABLE_FILE, _SHEET_PREFIX = "info.csv", "contact-sheet-"
_THUMBNAIL_SIDE_PX = 420
_SHEET_COLUMNS = 4
_SLIDES_PER_SHEET = 24
_MAX_CAPTION_LENGTH = 500


def inspect_slides(
    slides: list[SlideInput],
    cards: list[ModelCard],
    output_directory: Path | None,
    inputs: list[Path],
    progress: bool,
) -> "pd.DataFrame":
    directory = None if output_directory is None else OutputDirectory(output_directory)
    sheets = [
        f"{_SHEET_PREFIX}{n + 1}.png" for n in range(math.ceil(len(slides) / _SLIDES_PER_SHEET))
    ]
    if directory:
        input_paths = [*inputs, *(slide.path for slide in slides)]
        directory.require_free(
            [_TABLE_FILE, *sheets], input_paths, signatures={_TABLE_FILE: ",".join(_COLUMNS)}
        )
    rows: list[dict[str, Any]] = []
    panels = []

    def collect_result(
        slide: SlideInput, result: tuple[dict[str, Any], Pixels | None] | None
    ) -> None:
        row, image = result or ({"error": slide.crash_message}, None)
        rows.append({"slide": slide.name} | row)
        panels.append(_build_slide_panel(rows[-1], image))
        bar.update(len(rows), len(slides))
        if len(panels) == _SLIDES_PER_SHEET or len(rows) == len(slides):
            if directory:
                directory.write_bytes(
                    sheets[(len(rows) - 1) // _SLIDES_PER_SHEET], _encode_contact_sheet(panels)
                )
            panels.clear()

    with ProgressBar("slides", progress) as bar:
        map_in_subprocesses(_inspect_slide, slides, cards, on_result=collect_result)
    if directory:
        directory.discard(
            {name for name in directory.names if name.startswith(_SHEET_PREFIX)} - set(sheets)
        )
        with directory.write(_TABLE_FILE) as path:
            write_csv(path, _COLUMNS, ([row.get(name) for name in _COLUMNS] for row in rows))
    import pandas as pd  # imported here, so that workers do not load it

    integer_columns = ("width_px", "height_px", "levels", "tiles", "tiles_ink")
    return pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(integer_columns, "Int64"))


def _inspect_slide(
    slide_input: SlideInput, cards: list[ModelCard]
) -> tuple[dict[str, Any], Pixels | None]:
    row: dict[str, Any] = {}
    try:
        with slide_input.open() as slide:
            row = {
                "reader": slide.reader.name,
                "width_px": slide.size.width,
                "height_px": slide.size.height,
                "levels": len(slide.reader.level_sizes),
                "mpp": slide.spacing.x,
            }
            slide_survey = survey_slide(slide_input, slide, cards, overlap=0)
    except Exception as error:  # any error is reported in this slide's row
        return row | {"error": describe_error(error)}, None
    rows, columns = np.nonzero(slide_survey.planned)
    x, y, width, height = slide_survey.source.grid.get_boxes(rows, columns, clipped=True).T
    areas = TissueAreas(
        slide.spacing, slide_survey.tissue.tissue, slide_survey.tissue.thumbnail.step
    )
    decode_warnings = (
        ["Part of the slide cannot be decoded."]
        if slide_survey.tissue.thumbnail.unreadable.any()
        else []
    )
    return row | {
        "tissue_mm2": float(areas.measure_mm2(shapely.box(x, y, x + width, y + height)).sum()),
        "tiles": len(rows),
        "tiles_ink": int((slide_survey.planned == TileStatus.INK).sum()),
        "warnings": " ".join(slide_survey.warnings + decode_warnings) or None,
    }, _render_thumbnail(slide_survey)


def _render_thumbnail(slide_survey: Survey) -> Pixels:
    """Draw the slide with the tiles to score outlined, and the tiles under ink filled."""
    grid, thumbnail = slide_survey.source.grid, slide_survey.tissue.thumbnail.pixels
    extent_um = np.multiply(grid.slide, grid.spacing)
    width, height = np.maximum(
        1, np.round(extent_um * _THUMBNAIL_SIDE_PX / extent_um.max())
    ).astype(int)
    image = np.asarray(
        cv2.resize(thumbnail, (width, height), interpolation=cv2.INTER_AREA), np.uint8
    )
    rows = ((np.arange(height) + 0.5) * grid.slide.height / height / grid.tile.height).astype(int)
    columns = ((np.arange(width) + 0.5) * grid.slide.width / width / grid.tile.width).astype(int)
    planned = slide_survey.planned[np.ix_(rows, columns)]
    image = blend_overlay(
        image, paint_styles((planned == TileStatus.INK) * np.uint8(CellCategory.INK), [INK])
    )
    contours, _ = cv2.findContours(
        (planned > 0).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    cv2.drawContours(image, contours, -1, (0, 0, 0), 1)
    return image


def _build_slide_panel(row: dict[str, Any], image: Pixels | None) -> Panel:
    name = row["slide"][-30:]
    if image is None:
        blank = np.full((_THUMBNAIL_SIDE_PX // 8, _THUMBNAIL_SIDE_PX, 3), 235, np.uint8)
        return Panel(f"{name}: failed", blank, _truncate_caption(row["error"]))
    title, legend_styles = f"{name}: {row['tissue_mm2']:.1f} mm²", [INK] * bool(row["tiles_ink"])
    return Panel(title, image, _truncate_caption(row["warnings"] or ""), legend_styles)


def _truncate_caption(message: str) -> str:
    """Keep the end of a long message, which is most informative. info.csv has all of it."""
    return "…" + message[-_MAX_CAPTION_LENGTH:] if len(message) > _MAX_CAPTION_LENGTH else message


def _encode_contact_sheet(panels: list[Panel]) -> bytes:
    heading = ["Tissue found", "The outline holds the tiles that a run would score."]
    return encode_image(compose_panels(heading, panels, _SHEET_COLUMNS), ".png")
