"""The file layout of an output directory, and lookup of the results and model paths stored in it.

The model paths let the viewer fine-tune a run's models without a `--model` option.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from models.bundle.loader import BUNDLED_DIRECTORY, BUNDLED_NAMES, Bundle, open_bundle
from models.errors import ModelError
from slidemaps.errors import describe_error
from slidemaps.output_directory import WORK_DIRECTORY, OutputDirectory, write_json
from slidemaps.results.summary import ModelRecord, Outcome, read_outcome
from wsi.errors import SlideError

COHORT_TABLE = "slides.csv"
PATIENT_TABLE = "patients.csv"
COHORT_PAGE = "index.html"
BATCHES = f"{WORK_DIRECTORY}/batches"

SUMMARY = "summary.json"
MAPS = "maps.zarr"
TILE_STORE = "tiles.zarr"
TILE_TABLE = "tiles.csv"
PARTS = "parts.csv"  # not in results of format 1
REGIONS = "regions.geojson"
TILE_OBJECTS = "tiles.geojson"
OVERVIEW = "overview.png"
REPORT = "report.html"
HOT_SPOTS = "hotspots.geojson"
OME_TIFF = "maps.ome.tiff"
EMBEDDINGS = "embeddings-{model}.h5"  # only from `export --embeddings`
FEATURE_DIRECTORY = "features_{model}"  # in the output directory, with copies of those files
CORRECTIONS = "corrections.geojson"  # written by the user, read by `teach`
RESULT_FILES = {
    SUMMARY, MAPS, TILE_STORE, TILE_TABLE, REGIONS, TILE_OBJECTS, OVERVIEW, REPORT, HOT_SPOTS,
    OME_TIFF, PARTS,
}  # fmt: skip
SCANS = "scans"  # only for a file with several scenes
QUPATH_08 = "qupath-0.8"  # only for a sparse TIFF
RESERVED_NAMES = {*RESULT_FILES, SCANS, QUPATH_08}
# A copy of the summary, from which `run` restores a deleted one with its export settings.
BACKUP_SUMMARY = f"{WORK_DIRECTORY}/{SUMMARY}"


def hash_text(text: str, length: int = 8) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


def is_slide_result(directory: Path) -> bool:
    """Return whether `directory` holds a slide's outcome, not just an unrelated summary.json."""
    if not (directory / SUMMARY).is_file():  # a result that has lost it must not go unnoticed
        return (directory / TILE_STORE).is_dir()
    if (directory / TILE_STORE).is_dir() or OutputDirectory(directory).has_written(SUMMARY):
        return True
    with (directory / SUMMARY).open("rb") as file:
        return b'"format_version"' in file.read(100)


def is_file_manifest_missing(result_directory: Path) -> bool:
    """Return True for format 1, and for results that were copied without their hidden files."""
    return not OutputDirectory(result_directory).has_written(TILE_STORE)


def read_result_outcome(directory: Path) -> Outcome | None:
    return read_outcome(directory / SUMMARY) or read_outcome(directory / BACKUP_SUMMARY)


def read_slide_outcome(output_directory: Path, name: str) -> Outcome:
    """Read a slide's outcome. An unreadable summary is reported as a failure, never as absent."""
    try:
        return read_result_outcome(output_directory / name) or Outcome(
            slide=name, error=f"it is being replaced, or has lost its {SUMMARY}"
        )
    except SlideError as error:
        return Outcome(slide=name, error=describe_error(error))


def read_cohort_outcomes(output_directory: Path) -> dict[str, Outcome]:
    """Read each slide's outcome, keyed by relative directory. Copies of a result are skipped."""
    names = (
        directory.relative_to(output_directory).as_posix()
        for directory in _iter_result_directories(output_directory)
    )
    outcomes = {name: read_slide_outcome(output_directory, name) for name in names}
    directory_by_slide: dict[str, str] = {}
    for name in sorted(outcomes, key=lambda name: name != outcomes[name].slide):
        directory_by_slide.setdefault(outcomes[name].slide, name)
    return {
        name: outcome
        for name, outcome in outcomes.items()
        if directory_by_slide[outcome.slide] == name
    }


def _iter_result_directories(output_directory: Path) -> Iterator[Path]:
    for child in sorted(output_directory.iterdir()):
        if child.name == WORK_DIRECTORY or child.is_symlink() or not child.is_dir():
            continue
        if not os.access(child, os.R_OK | os.X_OK):  # such as a volume's lost+found
            continue
        if is_slide_result(child):
            yield child
        elif not (child / BATCHES).is_dir() and child.suffix != ".zarr":  # skip nested runs
            yield from _iter_result_directories(child)


def _get_record_path(output_directory: Path, identity: str) -> Path:
    return output_directory / WORK_DIRECTORY / "model-places-1" / f"{identity}.json"


def save_model_paths(output_directory: Path, bundles: Iterable[Bundle]) -> None:
    for bundle in bundles:
        record_path = _get_record_path(output_directory, bundle.identity)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        write_json(record_path, str(bundle.directory))


def find_model(output_directory: Path, record: ModelRecord) -> Bundle | None:
    """Open the model that `record` describes, if it is bundled or still at its recorded path."""
    directories = [BUNDLED_DIRECTORY / name for name in BUNDLED_NAMES]
    with contextlib.suppress(OSError, ValueError, TypeError):  # older results have no record
        directories.insert(
            0, Path(json.loads(_get_record_path(output_directory, record.identity).read_bytes()))
        )
    for directory in directories:
        with contextlib.suppress(OSError, ModelError):
            if (bundle := open_bundle(directory)).identity == record.identity:
                return bundle
    return None
