"""Read the rows of a manifest, and resolve their identifiers to slides.

An identifier is a path, a file name, or a file name without its extension.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from models.tables import SLIDE_COLUMNS, TABLE_SUFFIXES, Row, read_dataframe, read_table
from wsi.discovery import IMAGE_SUFFIXES, has_slide_suffix

if TYPE_CHECKING:
    import pandas as pd

MANIFEST_SUFFIXES = (*TABLE_SUFFIXES, ".txt")  # the last is GDC's, and Excel's for tabs
# The first of these columns in the manifest holds a slide's diagnosis.
LABEL_COLUMNS = ("label", "slidelabel", "wsilabel", "truth", "groundtruth", "class", "diagnosis")

_COLUMNS = {
    "slide": [
        "path|file|filename|slidepath",
        "(slide|wsi|image|scan|file|svs)(file|path|filepath|filename)|wsi",
        "(slide|wsi|image)name|image",
        "(slide|wsi)(submitter)?(id|identifier|barcode|no|nr|number)",
        "(image|img|scan)id",
    ],
    **SLIDE_COLUMNS,
    "annotation": [
        "annotations|roi",
        "(annotations?|annot|rois?|geojson|xml)(file|path|filepath|filename)?",
    ],
}
_OTHER_SUFFIXES = {*IMAGE_SUFFIXES, ".dcm", ".dicom", ".zarr"}
# GDC names a slide BARCODE.UUID.svs, and clinical tables give the barcode alone.
_UUID_SUFFIX = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)


def read_manifest_rows(manifest: "Path | pd.DataFrame", include_extra: bool) -> list[Row]:
    """Read the rows. With `include_extra`, they also carry unrecognized columns."""
    ignored_pattern = "" if include_extra else "|".join(LABEL_COLUMNS)
    if isinstance(manifest, Path):
        return read_table(manifest, _COLUMNS, ["slide"], ignored_pattern, include_extra)
    return read_dataframe(manifest, _COLUMNS, ["slide"], ignored_pattern, include_extra)


class SlideIndex:
    """Slide paths, by every name under which a manifest may list them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, list[Path]] = defaultdict(list)
        for path in dict.fromkeys(paths):
            for name in set(map(_normalize_name, _list_names(path))):
                self._paths[name].append(path)

    def resolve_identifier(self, identifier: Path) -> list[Path]:
        """Return the slides that match `identifier` best. More than one means it is ambiguous.

        Matches are ranked by letter case, then by the number of common parent directories, and
        then by having the complete file name.
        """
        ranks = {
            path: (
                identifier.name in _list_names(path),
                count_common_suffix(path.parent, identifier.parent),
                identifier.name == path.name,
            )
            for path in self._paths.get(_normalize_name(identifier.name), [])
        }
        best_rank = max(ranks.values(), default=None)
        return [path for path, rank in ranks.items() if rank == best_rank]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS stores accents decomposed


def _list_names(path: Path) -> set[str]:
    # A DICOM directory has no extension, although its name may contain dots.
    if not (has_slide_suffix(path) or path.suffix.lower() in _OTHER_SUFFIXES):
        return {path.name}
    stem = re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)
    return {path.name, path.stem, stem, _UUID_SUFFIX.sub("", stem)}


def count_common_suffix(first: Path, second: Path) -> int:
    """Count the trailing components that two paths have in common."""
    pairs = list(zip(reversed(first.parts), reversed(second.parts), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))
