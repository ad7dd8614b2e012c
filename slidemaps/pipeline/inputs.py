"""Resolve the inputs of a command (slides, directories, manifests, DataFrames) to a slide list."""

import functools
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from models.errors import format_list
from models.tables import Row
from slidemaps.errors import UsageError, require_between
from slidemaps.output_directory import KnownOutputs, PathLike, to_path
from slidemaps.pipeline.manifest import (
    MANIFEST_SUFFIXES,
    SlideIndex,
    count_common_suffix,
    read_manifest_rows,
)
from slidemaps.results.cohort import merge_manifest_rows
from slidemaps.results.layout import TILE_STORE
from wsi.annotations import Annotations, find_annotation_file, read_annotations
from wsi.discovery import DiscoveryResult, find_slides, get_unsupported_reason
from wsi.errors import SlideError
from wsi.files import group_dicom_series, is_zarr
from wsi.slide import PLAUSIBLE_MPP, Slide, is_plausible

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

type Source = Path | pd.DataFrame
type Sources = PathLike | pd.DataFrame | Iterable[PathLike | pd.DataFrame]

SIDECAR_KEYWORD = "beside"
_MPP_TOLERANCE = 0.03
_MAX_LISTED_MATCHES = 10


def is_dataframe(value: Any) -> TypeGuard["pd.DataFrame"]:
    # A DataFrame implies that pandas is loaded; importing it just for this check is too slow.
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def to_sources(inputs: Sources) -> list[Source]:
    is_single = is_dataframe(inputs) or isinstance(inputs, str | bytes | os.PathLike)
    listed = list(inputs) if isinstance(inputs, Iterable) and not is_single else [inputs]
    return [to_source(item) for item in listed]


def to_source(value: object) -> Source:
    return value if is_dataframe(value) else to_path(value)


def filter_paths(sources: Iterable[Source]) -> list[Path]:
    return [source for source in sources if isinstance(source, Path)]


@dataclass(frozen=True)
class SlideInput:
    path: Path
    name: str  # its directory under OUT, with forward slashes
    patient: str | None = None
    site: str | None = None
    mpp: float | None = None
    # True if `mpp` is one --mpp for several slides, which may not override a declared pixel size.
    mpp_is_shared: bool = False
    annotation: Path | None = None  # a file, or a directory to search
    manifest: Mapping[str, str] = field(default_factory=dict, compare=False)  # extra columns
    # If True, `patient`, `site` and `manifest` replace a previous result's, even where empty.
    is_in_manifest: bool = field(default=False, compare=False)
    lookup_error: str | None = None  # why a manifest's identifier gave no single slide

    @property
    def crash_message(self) -> str:
        return f"{self.path} crashed or hung its reader; copy or export it again"

    def require_readable(self) -> None:
        if self.lookup_error:
            raise SlideError(self.lookup_error)
        if cause := get_unsupported_reason(self.path):
            raise SlideError(f"{self.path} {cause}")

    def open(self) -> Slide:
        self.require_readable()
        slide = Slide(self.path, self.mpp)
        if self.mpp_is_shared and (conflict := describe_spacing_conflict(slide)):
            slide.close()
            raise SlideError(
                f"{self.path} {conflict}; leave --mpp out, run this slide alone, or give each "
                "slide's pixel size in a manifest"
            )
        return slide

    def resolve_annotation_file(self) -> Path | None:
        if self.annotation is not None and self.annotation.is_dir():
            return find_annotation_file(self.path, self.annotation)
        return self.annotation

    def require_one_scan(self, scan_count: int, annotation: Path) -> None:
        if scan_count > 1:
            raise SlideError(
                f"{self.path} holds {scan_count} scans, and {annotation.name} does not say "
                "which it was drawn on; export that scan as a file of its own"
            )

    def load_annotations(self, slide: Slide) -> Annotations | None:
        if (path := self.resolve_annotation_file()) is None:
            return None
        self.require_one_scan(len(slide.reader.scenes), path)
        annotations = read_annotations(path, slide)
        annotations.require_on_slide(slide.size)
        return annotations


def describe_spacing_conflict(slide: Slide) -> str | None:
    """Describe the conflict if the requested pixel size overrode a plausible declared one."""
    declared = slide.reader.declared_spacing
    if (
        declared
        and is_plausible(declared)
        and not np.allclose(declared, slide.spacing, rtol=_MPP_TOLERANCE)
    ):
        return f"states {declared.x:.4g} µm/px, but was given {slide.spacing.x:.4g}"
    return None


def find_inputs(
    inputs: Sources,
    mpp: float | None = None,
    annotations: PathLike | None = None,
    include_extra: bool = False,
    slide_directory: PathLike | None = None,
) -> list[SlideInput]:
    """List each slide once. A manifest's values override `mpp` and `annotations`.

    A manifest's slides are looked up under `slide_directory`, or else under its own directory.
    """
    require_between("--mpp", mpp, *PLAUSIBLE_MPP)
    sources = to_sources(inputs)
    root = None if slide_directory is None else to_path(slide_directory)
    if root is not None and not any(map(_is_manifest, sources)):
        raise UsageError(f"--slides {root} locates the slides of a manifest, but none was given")
    if root is not None and not root.is_dir():
        raise UsageError(f"--slides must be a directory, but {root} is not one")
    by_path: dict[Path, SlideInput] = {}
    for source in sources:
        listed = list(_iter_slides(source, include_extra, root))
        if not listed:
            name = source if isinstance(source, Path) else "the DataFrame"
            raise SlideError(f"{name} holds no slides; give slide files, a directory or a manifest")
        for slide in listed:
            first = by_path.setdefault(location := slide.path.resolve(), slide)
            if replace(slide, path=first.path, name=first.name) != first:
                raise SlideError(f"{slide.path} is listed twice with different details; keep one")
            by_path[location] = replace(
                first,
                manifest=merge_manifest_rows([first.manifest, slide.manifest]),
                is_in_manifest=first.is_in_manifest or slide.is_in_manifest,
            )
    slides = [
        replace(slide, mpp=mpp, mpp_is_shared=len(by_path) > 1) if mpp and not slide.mpp else slide
        for slide in by_path.values()
    ]
    if extra_columns := dict.fromkeys(name for slide in slides for name in slide.manifest):
        log.info("`run` copies these columns into its tables: %s.", ", ".join(extra_columns))
    return attach_annotations(slides, annotations)


def attach_annotations(inputs: list[SlideInput], annotations: PathLike | None) -> list[SlideInput]:
    """Assign `annotations` (a file, a directory or `beside`) to the slides that have none."""
    if annotations not in (None, SIDECAR_KEYWORD):
        path = Path(str(annotations))
        if not path.exists():
            raise SlideError(
                f"{path} does not exist; give an annotation file, a directory or "
                f"'{SIDECAR_KEYWORD}'"
            )
        if len(inputs) > 1 and not path.is_dir():
            raise UsageError(
                f"{path} can annotate one slide, not {len(inputs)}; give a directory, "
                f"'{SIDECAR_KEYWORD}' or a manifest"
            )
    slides = []
    for slide in inputs:
        if slide.annotation is None and annotations is not None:
            location = (
                slide.path.parent
                if annotations == SIDECAR_KEYWORD
                else Path(annotations).absolute()
            )
            slide = replace(slide, annotation=location)
        if slide.annotation is not None:  # the annotation tree may mirror the slide tree
            mirrored = slide.annotation / Path(slide.name).parent
            slide = replace(slide, annotation=mirrored) if mirrored.is_dir() else slide
        slides.append(slide)
    _require_unique_annotations(slides)
    return slides


def _require_unique_annotations(slides: list[SlideInput]) -> None:
    """Raise `SlideError` if an annotation file found by name matches several slides."""
    by_stem = defaultdict(list)
    for slide in slides:
        if slide.annotation is not None and slide.annotation.is_dir():
            stem = slide.path.stem.casefold().removesuffix(".ome")
            by_stem[slide.annotation, stem].append(slide)
    for group in (group for group in by_stem.values() if len(group) > 1):
        owners: dict[Path | None, SlideInput] = {}
        for slide in group:
            try:
                file = slide.resolve_annotation_file()
            except SlideError:  # reported when that slide is processed
                continue
            if (owner := owners.setdefault(file, slide)) is not slide:
                raise SlideError(
                    f"{file} could annotate either {owner.path} or {slide.path}; give each slide's "
                    "file in a manifest, or mirror the slides' directories and full names"
                )


def _discover_slides(directory: Path, skip_unreadable: bool = False) -> DiscoveryResult:
    outputs = KnownOutputs()

    def is_skipped(path: Path) -> bool:
        if skip_unreadable and not os.access(path, os.R_OK):
            return True
        return path in outputs or (path / TILE_STORE).is_dir()

    return find_slides(directory, skip=is_skipped)


def _search_directory(directory: Path) -> list[Path]:
    result = _discover_slides(directory)
    for paths, description in (
        (result.images, "pictures that lie beside slides or are named as previews"),
        (result.large_files, "large files of no known slide format"),
    ):
        if paths:
            names = [path.relative_to(directory) for path in paths]
            log.warning("Left out %s: %s. Name one to use it.", description, format_list(names))
    return result.slides


def _is_manifest(source: Source) -> bool:
    if not isinstance(source, Path):
        return True
    return source.suffix.lower() in MANIFEST_SUFFIXES and not source.is_dir()


def _iter_slides(
    source: Source, include_extra: bool, slide_directory: Path | None
) -> Iterator[SlideInput]:
    source = _to_absolute(source) if isinstance(source, Path) else source
    if not isinstance(source, Path) or _is_manifest(source):
        locator = _SlideLocator(
            source.parent if isinstance(source, Path) else Path(), slide_directory
        )
        for row in read_manifest_rows(source, include_extra):
            yield locator.locate_row(row)
    elif source.is_dir():
        for slide in _search_directory(source):
            yield SlideInput(
                slide, slide.name if slide == source else slide.relative_to(source).as_posix()
            )
    else:
        yield SlideInput(source, source.name)


def parse_manifest_row(row: Row, path: Path | None = None) -> SlideInput:
    """Convert `row`. Without `path`, its identifier is taken as a path relative to the manifest."""
    slide = _to_absolute(path or row.get_path("slide"))
    return SlideInput(
        slide,
        slide.name,
        patient=row.get_text("patient"),
        site=row.get_text("site"),
        mpp=row.get_positive_number("mpp"),
        annotation=row.get_path("annotation").absolute() if row.get_text("annotation") else None,
        manifest=row.extra_cells,
        is_in_manifest=True,
    )


class _SlideLocator:
    """Locates a manifest's slides on disk. The directory is searched once, and only if needed."""

    def __init__(self, manifest_directory: Path, slide_directory: Path | None) -> None:
        self._root = (slide_directory or manifest_directory).resolve()
        self._is_relocated = slide_directory is not None

    @functools.cached_property
    def _index(self) -> SlideIndex:
        slides = _discover_slides(self._root, skip_unreadable=True).slides
        by_target = {
            path.resolve(): path for path in reversed(slides)
        }  # symlinks are no duplicates
        return SlideIndex(path.relative_to(self._root) for path in sorted(by_target.values()))

    def locate_row(self, row: Row) -> SlideInput:
        identifier = row.get_relative_path("slide")
        path = self._root / identifier
        if _is_slide(path) or (identifier.is_absolute() and not self._is_relocated):
            return parse_manifest_row(row, path)
        matches = [
            match
            for match in self._index.resolve_identifier(identifier)
            if self._has_matching_directories(match, identifier)
        ]
        if len(matches) == 1:
            return parse_manifest_row(row, self._root / matches[0])
        if matches:
            error = (
                f"{identifier} matches {len(matches)} slides under {self._root}: "
                f"{format_list(matches, _MAX_LISTED_MATCHES)}; give its path, or narrow --slides"
            )
        elif path.exists():  # opening it reports why it is not a slide
            error = None
        else:
            error = (
                f"{path} does not exist, and no slide under {self._root} has that name; check the "
                "path, or give the slides' directory with --slides"
            )
        return replace(parse_manifest_row(row, path), lookup_error=error)

    def _has_matching_directories(self, match: Path, identifier: Path) -> bool:
        """Reject P2/HE.svs for P1/HE.svs. --slides may replace the leading directories."""
        required_count = len(identifier.parent.parts)
        if self._is_relocated:
            required_count = min(required_count, len(match.parent.parts))
        return count_common_suffix(match.parent, identifier.parent) >= required_count


def _is_slide(path: Path) -> bool:
    if path.is_dir():
        return is_zarr(path) or bool(group_dicom_series(path))
    return os.path.lexists(path)


def _to_absolute(path: Path) -> Path:
    """Resolve the parent only, so that a symlink keeps the name that the user knows."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
