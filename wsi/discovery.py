"""Find the slides in a directory. Every candidate file is either listed or reported as skipped."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wsi.files import group_dicom_series, is_zarr, list_visible_entries

SLIDE_SUFFIXES = {
    ".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs",
    ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif", ".ptiff",
}  # fmt: skip
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg"}

_BIO_FORMATS = "Bio-Formats' bfconvert"
_VENDOR_SOFTWARE = "its maker's software"
# Each format that no reader here opens, and what converts it.
_UNSUPPORTED_FORMATS = {
    suffix: (name, converter)
    for suffixes, name, converter in (
        (".vsi", "Olympus VSI", _BIO_FORMATS),
        (".jp2 .j2k .jpx .jpf", "JPEG 2000", _BIO_FORMATS),
        (".nd2", "Nikon ND2", _BIO_FORMATS),
        (".lif", "Leica LIF", _BIO_FORMATS),
        (".zvi", "Zeiss ZVI", _BIO_FORMATS),
        (".oir .oib", "Olympus FluoView", _BIO_FORMATS),
        (".isyntax .i2syntax", "Philips iSyntax", _VENDOR_SOFTWARE),
        (".mds .mdsx", "Motic", _VENDOR_SOFTWARE),
        (".tmap", "UNIC TMAP", _VENDOR_SOFTWARE),
        (".kfb .kfbf", "KFBIO", _VENDOR_SOFTWARE),
        (".sdpc .dyqx", "Sqray", _VENDOR_SOFTWARE),
        (".rts .vmic .zif .ibl .svsx", "a scanner's own", _VENDOR_SOFTWARE),
        (".dzi .szi", "Deep Zoom", "libvips"),
    )
    for suffix in suffixes.split()
}
_PARTIAL_SUFFIXES = {
    ".partial", ".part", ".crdownload", ".download", ".filepart", ".opdownload", ".tmp", ".temp",
    ".gstmp", ".incomplete",
}  # fmt: skip
_ARCHIVE_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar", ".tar"}
_MIRAX_INDEX = "Slidedat.ini"

# A file of unknown type above this size is probably a slide.
_LARGE_FILE_BYTES = 20_000_000
_PREVIEW = r"thumb|thumbnail|preview|overview|macro|label|snapshot|screenshot|mask|heatmap"
_PREVIEW_SUFFIX_PATTERN = re.compile(rf"(?:(.*?)[\W_]+)?(?:{_PREVIEW})s?(?:[\W_]*(?:image|\d+))?")


def has_slide_suffix(path: Path) -> bool:
    return path.suffix.lower() in SLIDE_SUFFIXES or get_unsupported_reason(path) is not None


def is_mirax_data(directory: Path) -> bool:
    return (directory / _MIRAX_INDEX).is_file()


def get_unsupported_reason(path: Path) -> str | None:
    """Return an error message, to be prefixed with the path, so that the slide fails visibly."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    if suffix in _UNSUPPORTED_FORMATS:
        name, converter = _UNSUPPORTED_FORMATS[suffix]
        return (
            f"is in {name} format ({suffix}), which slidemaps cannot read; convert it to OME-TIFF "
            f"or SVS with {converter}"
        )
    if inner in SLIDE_SUFFIXES or inner in _UNSUPPORTED_FORMATS or inner in (".dcm", ".zarr"):
        if suffix in _PARTIAL_SUFFIXES:
            return "is an unfinished download or copy; finish it, or delete it"
        if suffix in _ARCHIVE_SUFFIXES:
            return "is a packed slide; unpack it"
    if is_mirax_data(path):
        return f"is a MIRAX data directory; it needs {path.name}.mrxs beside it, which is the slide"
    return None


@dataclass
class DiscoveryResult:
    slides: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)  # skipped: previews and similar
    large_files: list[Path] = field(default_factory=list)  # skipped: unknown type


def find_slides(directory: Path, skip: Callable[[Path], bool]) -> DiscoveryResult:
    """Find slides recursively. PNG and JPEG files count only in directories with no other slide."""
    result = DiscoveryResult()
    _scan_directory(directory, skip, result, set())
    scans = [path for path in result.slides if path.suffix.lower() not in IMAGE_SUFFIXES]
    names = {name for path in scans for name in _get_name_variants(path)}
    previews = {path for path in result.slides if _is_preview(path.relative_to(directory), names)}
    if len(previews) < len(result.slides):
        result.slides = [path for path in result.slides if path not in previews]
        result.images += sorted(previews)
    return result


def _scan_directory(
    directory: Path, skip: Callable[[Path], bool], result: DiscoveryResult, visited: set[Path]
) -> None:
    if directory.resolve() in visited:  # a symlink cycle
        return
    visited.add(directory.resolve())
    if is_zarr(directory) or directory.suffix == ".zarr" or is_mirax_data(directory):
        result.slides.append(directory)
        return
    entries = [path for path in list_visible_entries(directory) if not skip(path)]
    files = [path for path in entries if not path.is_dir()]
    sidecars = {directory / name for path in files for name in _list_sidecar_directories(path)}
    subdirectories = [path for path in entries if path.is_dir() and path not in sidecars]
    slides = [path for path in files if has_slide_suffix(path) and not _is_leftover(path)]
    series = list(group_dicom_series(directory).values())
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if len(series) == 1 and not slides and not subdirectories:
        result.slides.append(directory)
    else:
        result.slides += slides + [members[0] for members in series]
    (result.images if slides or series else result.slides).extend(images)
    known = {*slides, *images, *(path for members in series for path in members)}
    result.large_files += [
        path
        for path in files
        if path not in known and path.is_file() and path.stat().st_size > _LARGE_FILE_BYTES
    ]
    for subdirectory in subdirectories:
        _scan_directory(subdirectory, skip, result, visited)


def _list_sidecar_directories(path: Path) -> list[str]:
    """List the sibling directories that belong to the file and contain no separate slides."""
    return {
        ".mrxs": [path.stem],
        ".vsi": [f"_{path.stem}_"],
        ".dzi": [f"{path.stem}_files"],
        ".qpproj": ["data", "classifiers"],  # a QuPath project keeps thumbnails there
    }.get(path.suffix.lower(), [])


def _is_leftover(path: Path) -> bool:
    """Return whether `path` is an archive or partial download whose slide exists next to it."""
    slide = path.with_suffix("")
    return bool(get_unsupported_reason(path)) and has_slide_suffix(slide) and slide.exists()


def _get_name_variants(path: Path) -> set[str]:
    return {name.casefold() for name in (path.name, path.stem, path.stem.removesuffix(".ome"))}


def _is_preview(relative: Path, scan_names: set[str]) -> bool:
    """Match names such as `thumbnail.jpg`, `previews/x.png`, `a.svs.png` or `a_label.tif`."""
    stem, suffix = relative.stem.casefold().removesuffix(".ome"), relative.suffix.lower()
    match = _PREVIEW_SUFFIX_PATTERN.fullmatch(stem)
    in_previews = _PREVIEW_SUFFIX_PATTERN.fullmatch(relative.parent.name.casefold())
    if suffix in IMAGE_SUFFIXES:
        return bool(match or (in_previews and scan_names)) or stem in scan_names
    # A TIFF counts as a slide, unless it is named as the preview of one.
    return suffix in (".tif", ".tiff") and match is not None and match[1] in scan_names
