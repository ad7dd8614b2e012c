"""Read CSV tables and Excel workbooks, tolerating title rows and alternative column headings."""

import contextlib
import csv
import io
import logging
import math
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import python_calamine

from models.errors import ModelError
from models.urls import describe_url_error

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *_WORKBOOK_SUFFIXES)
MAX_TABLE_BYTES = 500_000_000
_MAX_TITLE_ROWS = 20
_DATAFRAME_PATH = Path("the DataFrame")  # paths resolve against the working directory
_EMPTY_CELLS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "—", "–"}
# The quote that slidemaps prepends so that spreadsheets do not evaluate a cell as a formula.
ESCAPED_FORMULA = re.compile(r"^'(?=[=+\-@])")

Columns = Mapping[str, Sequence[str]]
"""Each column that the caller knows, with patterns for the other headings that it goes by.

Patterns see a heading in lower case, without spaces or signs. Where two headings fit one column,
the earlier pattern wins; the column's own name ranks with the first.
"""
Records = Iterator[tuple[int, list[str]]]

_ID_SUFFIX = "(id|no|nr|num|number|code|identifier|barcode)?"
_MICROMETERS = "([uμ]m|microns?|micromet(er|re)s?)"
_PER_PIXEL = "(per)?(px|pix|pixel)"
_UNIT = f"(in)?{_MICROMETERS}({_PER_PIXEL})?"
# A cell that holds no data: a unit below its heading, or a Markdown fence around the table.
_DECORATION = re.compile(rf"[(\[]?({_MICROMETERS}\W*({_PER_PIXEL})?|mpp)[)\]]?|```\w*")
_SUMMARY_TITLE = re.compile(r"(grand |sub)?totals?:?|(sum|mean|average|count):?")
# Columns common to manifests and label tables.
SLIDE_COLUMNS: Columns = {
    "patient": [
        "patientid",
        f"(patient|pat|pt|subject|participant|donor){_ID_SUFFIX}|pid|mrn",
        f"case(submitter)?{_ID_SUFFIX}",
        "patientname",
    ],
    "site": ["site", f"(site|hospital|cent(er|re)|institution|lab)(name|{_ID_SUFFIX})"],
    "mpp": [
        "mpp",
        f"(mpp|pixelsize)({_UNIT})?|(resolution|(pixel)?spacing){_UNIT}|{_MICROMETERS}{_PER_PIXEL}",
    ],
}


def is_empty_cell(cell: str) -> bool:
    return cell.casefold() in _EMPTY_CELLS


@dataclass(frozen=True)
class Row:
    table: Path
    line: int
    cells: dict[str, str]
    extra_cells: dict[str, str] = field(default_factory=dict)  # by heading, of the unknown columns

    def make_error(self, problem: str) -> ModelError:
        location = f"row {self.line}" if self.table is _DATAFRAME_PATH else f"line {self.line}"
        return ModelError(f"{self.table}{f', {location}' if self.line >= 0 else ''}: {problem}")

    def get_text(self, column: str) -> str | None:
        cell = self.cells.get(column, "")
        return None if is_empty_cell(cell) else cell

    def get_required(self, column: str) -> str:
        if not (cell := self.cells.get(column)):
            raise self.make_error(f"the {column} is empty")
        return cell

    def get_path(self, column: str) -> Path:
        """Return the cell as a path relative to the table, accepting either separator."""
        return self.table.parent / self.get_relative_path(column)

    def get_relative_path(self, column: str) -> Path:
        """Like `get_path`, without the table's directory."""
        cell = self.get_required(column)
        if problem := describe_url_error(cell):
            raise self.make_error(f"the {column} {problem}")
        return Path(cell.replace("\\", "/"))

    def get_positive_number(self, column: str) -> float | None:
        if (cell := self.get_text(column)) is None:
            return None
        try:
            number = float(unicodedata.normalize("NFKC", cell).replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise self.make_error(f"the {column} {cell!r} is not a positive number")
        return number


def read_table(
    path: Path,
    columns: Columns,
    required: Collection[str],
    ignored_pattern: str = "",
    include_extra: bool = False,
) -> list[Row]:
    """Return the rows below the first line that has the `required` headings.

    Unknown columns go to `Row.extra_cells` if `include_extra` is set. Otherwise a warning lists
    those that do not match `ignored_pattern`.
    """
    is_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES
    try:
        _check_file_size(path, is_workbook)
        candidates = _read_sheets(path) if is_workbook else _parse_per_delimiter(path)
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror or error}") from error
    tables = (
        (name, *header, records)
        for name, records in candidates.items()
        if (header := _find_header(records, columns, required))
    )
    if not (table := next(tables, None)):
        raise ModelError(f"{path} needs a header row with the columns: {', '.join(required)}")
    sheet, line, headings, records = table
    if is_workbook and (other := next(tables, None)):
        raise ModelError(
            f"{path} has such a table in both the sheets {sheet!r} and {other[0]!r}; save the one "
            "that you mean by itself"
        )
    return _parse_rows(
        Row(path, line, {}), headings, records, columns, ignored_pattern, include_extra
    )


def read_dataframe(
    frame: "pd.DataFrame",
    columns: Columns,
    required: Collection[str],
    ignored_pattern: str,
    include_extra: bool,
) -> list[Row]:
    """Like `read_table`, with rows numbered from 0. A named index counts as a column."""
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    headings = [str(heading).strip() for heading in frame.columns]
    if not all(_match_headings(headings, name, columns[name]) for name in required):
        raise ModelError(
            f"{_DATAFRAME_PATH} needs the columns: {', '.join(required)}; it has "
            f"{', '.join(headings)}"
        )
    values = frame.astype(object).where(frame.notna(), "").itertuples(index=False)
    records = _clean_records(enumerate([_to_text(cell) for cell in row] for row in values))
    return _parse_rows(
        Row(_DATAFRAME_PATH, -1, {}), headings, records, columns, ignored_pattern, include_extra
    )


def _parse_rows(
    header: Row,
    headings: list[str],
    records: Records,
    columns: Columns,
    ignored_pattern: str,
    include_extra: bool,
) -> list[Row]:
    path, names = header.table, _map_headings(header, headings, columns)
    extra_columns: dict[str, int] = {}
    for index, (heading, name) in enumerate(zip(headings, names, strict=True)):
        if (
            heading
            and not name
            and not (ignored_pattern and re.fullmatch(ignored_pattern, _normalize_heading(heading)))
        ):
            extra_columns[
                f"{heading} (column {index + 1})" if heading in extra_columns else heading
            ] = index
    if extra_columns and not include_extra:
        log.warning(
            "%s: these columns are not used: %s. Known columns: %s.",
            path.name, ", ".join(extra_columns), ", ".join(columns),
        )  # fmt: skip
    retained = extra_columns if include_extra else {}
    data = [(line, cells) for line, cells in records if not all(map(_is_decoration, cells))]
    if data and _SUMMARY_TITLE.fullmatch(title := next(filter(None, data[-1][1])).casefold()):
        log.warning("%s: the last row is a summary (%r), and is skipped.", path.name, title)
        del data[-1]
    return [_parse_row(path, line, names, cells, retained) for line, cells in data]


def _is_decoration(cell: str) -> bool:
    return is_empty_cell(cell) or bool(_DECORATION.fullmatch(cell.casefold()))


def _to_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _check_file_size(path: Path, is_workbook: bool) -> None:
    size_bytes = path.stat().st_size
    if is_workbook:  # most are zip files, and the limit is on what they unpack to
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
    if size_bytes > MAX_TABLE_BYTES:
        raise ModelError(f"{path} is over the limit of {MAX_TABLE_BYTES:,} bytes for a table")


def _read_sheets(path: Path) -> dict[str, Records]:
    try:
        with python_calamine.load_workbook(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=True)
                for name in workbook.sheet_names
            ]
    except python_calamine.CalamineError as error:
        raise ModelError(f"{path} is no workbook that can be read ({error})") from error
    return {sheet.name: _clean_records(enumerate(_read_cells(sheet), 1)) for sheet in sheets}


def _read_cells(sheet: python_calamine.CalamineSheet) -> list[list[str]]:
    rows = [[_to_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A patient's cell is often merged across the rows of that patient's slides.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _parse_per_delimiter(path: Path) -> dict[str, Records]:
    """Parse lazily with each delimiter; the correct one yields a header of known headings."""
    text = path.read_text(encoding="utf-8-sig")
    return {
        delimiter: _clean_records(_iter_csv_records(path, text, delimiter)) for delimiter in ",;\t|"
    }


def _iter_csv_records(path: Path, text: str, delimiter: str) -> Records:
    # Sentinel: an unclosed quote consumes the rest of the text, including this line.
    last_line = "end of the table"
    lines = io.StringIO(f"{text}\n{last_line}")
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    unclosed = "a quote is opened and never closed, so the rows below it would be lost"
    try:
        for cells in reader:
            if cells == [last_line]:
                return
            if cells and cells[-1].endswith(f"\n{last_line}"):
                raise Row(path, line, {}).make_error(unclosed)
            if _has_embedded_rows(cells, delimiter):
                raise Row(path, line, {}).make_error(
                    "a quote is closed only on a later line, so the rows between would be lost"
                )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Row(path, line, {}).make_error(f"{error}; is a quote left open?") from error


def _has_embedded_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether a multiline cell contains a complete row, which indicates a stray quote."""
    later_lines = (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:])
    return any(
        line.count(delimiter) >= len(cells) - 1 and re.search(r"\w\.[A-Za-z]\w{1,6}\b", line)
        for line in later_lines
    )


def _clean_records(records: Records) -> Records:
    for line, record in records:
        cells = [ESCAPED_FORMULA.sub("", cell.strip()) for cell in record]
        if any(cells):
            yield line, cells


def _find_header(
    records: Records, columns: Columns, required: Collection[str]
) -> tuple[int, list[str]] | None:
    for _, (line, cells) in zip(range(_MAX_TITLE_ROWS), records, strict=False):
        if all(_match_headings(cells, name, columns[name]) for name in required):
            return line, cells
    return None


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()


def _match_headings(headings: list[str], name: str, patterns: Sequence[str]) -> list[int]:
    """Return the indices of the headings that best match column `name`."""
    keys = [_normalize_heading(heading) for heading in headings]
    for pattern in ["|".join([_normalize_heading(name), *patterns[:1]]), *patterns[1:]]:
        if matches := [index for index, key in enumerate(keys) if re.fullmatch(pattern, key)]:
            return matches
    return []


def _map_headings(header: Row, headings: list[str], columns: Columns) -> list[str | None]:
    """Return the column name for each heading, or None for an unknown one."""
    names: list[str | None] = [None] * len(headings)
    for name, patterns in columns.items():
        matches = _match_headings(headings, name, patterns)
        if len(matches) > 1:
            duplicates = " and ".join(repr(headings[index]) for index in matches[:2])
            raise header.make_error(f"two columns give the {name} ({duplicates}); keep one")
        for index in matches:
            names[index] = name
    return names


def _parse_row(
    path: Path,
    line: int,
    names: list[str | None],
    cells: list[str],
    extra_columns: Mapping[str, int],
) -> Row:
    known = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    extra_cells = {
        heading: cells[index] if index < len(cells) else ""
        for heading, index in extra_columns.items()
    }
    row = Row(path, line, known, extra_cells)
    if any(cells[len(names) :]):
        raise row.make_error("more cells than headings; put quotes around a cell with a comma")
    if any("\0" in cell for cell in cells):
        raise row.make_error("a cell holds a NUL character")
    if any("\n" in cell for cell in row.cells.values()):
        raise row.make_error("a cell runs over several lines; is a quote left open?")
    return row
