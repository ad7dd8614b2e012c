"""Parse Slideflow's ROI table: a CSV file with one row per vertex, in level-0 pixels."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from wsi.annotations.shapes import (
    AnnotationFormatError,
    Point,
    Shape,
    deduplicate_names,
    make_polygon,
    parse_number,
)

_COLUMNS = ("roiname", "xbase", "ybase")
_MAX_HEADER_BYTES, _MAX_TITLE_ROWS = 16_384, 20
_DEFAULT_NAME = re.compile(r"(?i)(roi|object)?[ _]?\d+")
_MISSING_LABELS = {"", "none", "nan", "null", "na", "n/a"}
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


class _Roi(NamedTuple):
    name: str
    label: str
    line: int  # of its first vertex
    vertices: list[Point]


def is_roi_table(path: Path) -> bool:
    with path.open("rb") as file:
        return has_roi_header(file.read(_MAX_HEADER_BYTES))


def has_roi_header(content: bytes) -> bool:
    return _find_header(content) is not None


def _find_header(content: bytes) -> _Header | None:
    lines = content[:_MAX_HEADER_BYTES].splitlines()[:_MAX_TITLE_ROWS]
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            headings = line.lower().split(delimiter.encode())
            columns = [re.sub(rb"[^a-z0-9]", b"", heading).decode() for heading in headings]
            if set(_COLUMNS) <= set(columns):
                return _Header(number, delimiter, columns)
    return None


def parse_roi_table(content: bytes) -> Iterator[Shape]:
    """Yield a shape per ROI. As in Slideflow, an ROI inside another of its label is a hole."""
    rois_by_label = defaultdict(list)
    for roi in _read_rois(content):
        if len(roi.vertices) < 3:
            raise ValueError(
                f"the ROI {roi.name[:40]!r} on line {roi.line} has under 3 vertices; correct its "
                "roi_name, or delete its rows"
            )
        rois_by_label[roi.label].append(roi)
    for label, rois in rois_by_label.items():
        polygons = [make_polygon([roi.vertices]) for roi in rois]
        tree = shapely.STRtree(polygons)
        outer, inner = tree.query(polygons, "contains")
        is_nested = ~shapely.equals(tree.geometries[outer], tree.geometries[inner])
        outer, inner = outer[is_nested], inner[is_nested]
        depths = np.bincount(inner, minlength=len(rois))
        for index in np.flatnonzero(depths % 2 == 0).tolist():
            holes = tree.geometries[inner[(outer == index) & (depths[inner] == depths[index] + 1)]]
            area = polygons[index].difference(shapely.union_all(holes))
            title = None if _DEFAULT_NAME.fullmatch(rois[index].name) else rois[index].name
            yield Shape("ROI", area, deduplicate_names([label or title]), title=title)


def _read_rois(content: bytes) -> list[_Roi]:
    header = _find_header(content)
    assert header is not None
    try:
        lines = io.StringIO(content.decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError as error:
        raise AnnotationFormatError("is not UTF-8 text; save it as 'CSV UTF-8'") from error
    reader = csv.reader(
        islice(lines, header.line, None), delimiter=header.delimiter, skipinitialspace=True
    )
    rois: dict[str, _Roi] = {}
    for cells in ([cell.strip() for cell in record] for record in reader):
        if not any(cells):
            continue
        line, row = header.line + reader.line_num, dict(zip(header.columns, cells, strict=False))
        if not (name := row.get("roiname")) or any(cells[len(header.columns) :]):
            raise ValueError(f"line {line} must have a roi_name, and one cell per heading")
        label = "" if row.get("label", "").casefold() in _MISSING_LABELS else row["label"]
        roi = rois.setdefault(_normalize_text(name), _Roi(name, label, line, []))
        if label and _normalize_text(label) != _normalize_text(roi.label):
            raise ValueError(
                f"the ROI {name[:40]!r} has different labels on lines {roi.line} and {line}"
            )
        x, y = (_parse_coordinate(row.get(f"{axis}base", ""), axis, line) for axis in "xy")
        roi.vertices.append((x, y))
    return list(rois.values())


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _parse_coordinate(cell: str, axis: str, line: int) -> float:
    if _GROUPED_DIGITS.fullmatch(cell):
        raise ValueError(
            f"{axis}_base on line {line} is {cell!r}, whose comma may group thousands or mark "
            "decimals; write it without a comma"
        )
    try:
        return parse_number(cell)
    except ValueError:
        raise ValueError(f"{axis}_base on line {line} is {cell[:40]!r}, not a number") from None
