"""Gather the slides' embedding files in one directory per model, as CLAM and TRIDENT read them.

The directories are derived from the slides' own files, and an entry is deleted with its source.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from models.errors import format_list
from slidemaps.output_directory import OutputDirectory
from slidemaps.results import layout
from wsi.discovery import IMAGE_SUFFIXES, SLIDE_SUFFIXES

log = logging.getLogger(__name__)

# Any other suffix is part of the name, as in a DICOM directory that is named after its UID.
_FILE_SUFFIXES = {*SLIDE_SUFFIXES, *IMAGE_SUFFIXES, ".dcm", ".zarr"}


def write_feature_directories(output_directory: Path) -> None:
    """Write an HDF5 file and a tensor file for each embedding file of each slide."""
    import h5py  # both are slow to import, and `run` needs neither
    import torch

    directory = OutputDirectory(output_directory)
    slide_names = layout.read_cohort_outcomes(output_directory).keys()
    sources = _find_sources(output_directory, slide_names)
    directory.require_free(sources)
    for name, source in sources.items():
        with directory.write(name) as path:
            if name.endswith(".h5"):
                shutil.copyfile(source, path)
                continue
            # Given a path, torch would store the temporary file's name in the archive.
            with h5py.File(source) as file, path.open("wb") as target:
                torch.save(torch.from_numpy(file["features"][:]), target)
    slide_ids = _assign_slide_ids(slide_names)
    if renamed := [f"{n} is {i}" for n, i in slide_ids.items() if i != get_slide_stem(n)]:
        log.warning(
            "Slides with the same stem get a suffix in features_*: %s.", format_list(renamed)
        )


def discard_stale_features(directory: OutputDirectory, slide_names: Collection[str]) -> None:
    """Delete the entries of slides that were removed, or scored again."""
    pattern = layout.FEATURE_DIRECTORY.format(model="*") + "/*_files/*"
    if names := [name for name in directory.names if PurePosixPath(name).match(pattern)]:
        directory.discard(set(names) - _find_sources(directory.path, slide_names).keys())


def _find_sources(output_directory: Path, slide_names: Collection[str]) -> dict[str, Path]:
    """Map the name of each entry to the slide's embedding file that it is derived from."""
    prefix, _, suffix = layout.EMBEDDINGS.partition("{model}")
    sources = {}
    for slide_name, slide_id in _assign_slide_ids(slide_names).items():
        result_directory = OutputDirectory(output_directory / slide_name)
        for name in result_directory.names:
            if name.startswith(prefix) and (source := result_directory.path / name).is_file():
                model = name.removeprefix(prefix).removesuffix(suffix)
                parent = layout.FEATURE_DIRECTORY.format(model=model)
                sources[f"{parent}/h5_files/{slide_id}.h5"] = source
                sources[f"{parent}/pt_files/{slide_id}.pt"] = source
    return sources


def _assign_slide_ids(slide_names: Collection[str]) -> dict[str, str]:
    """Return each slide's stem, with a suffix if several slides have the same one."""
    stems = {name: get_slide_stem(name) for name in slide_names}
    counts = Counter(stem.casefold() for stem in stems.values())
    return {
        name: stem if counts[stem.casefold()] == 1 else f"{stem}-{layout.hash_text(name)}"
        for name, stem in stems.items()
    }


def get_slide_stem(slide_name: str) -> str:
    """Return the file name without its extension, by which CLAM and TRIDENT identify a slide."""
    path = PurePosixPath(slide_name)
    return path.stem if path.suffix.lower() in _FILE_SUFFIXES else path.name
