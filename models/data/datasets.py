"""Load labeled images from class directories, a CSV table or the Burnasyan layout.

Every image is decoded once, so that invalid data is reported before training starts.
"""

import functools
import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from models.bundle.class_labels import BinaryLabel, infer_binary_label, normalize_class_name
from models.bundle.preprocessing import iter_image_files, read_image
from models.errors import ModelError, format_list
from models.tables import SLIDE_COLUMNS, TABLE_SUFFIXES, Row, read_table

log = logging.getLogger(__name__)

Split = Literal["train", "valid", "test"]
SplitUnit = Literal["patient", "slide", "image"]
UNITS: tuple[SplitUnit, ...] = ("patient", "slide", "image")
SPLITS: tuple[Split, ...] = ("train", "valid", "test")
_SPLIT_NAMES: dict[str, Split] = {
    "train": "train", "training": "train",
    "valid": "valid", "val": "valid", "validation": "valid",
    "test": "test", "testing": "test",
}  # fmt: skip
LABELS_FILE = "labels.csv"
_COLUMNS = {
    "path": ["file|filename|image", "(file|image|img|tile|patch|relative)(file)?(path|name)?"],
    "label": ["class", "(class|label)(name|label)|category", "diagnosis"],
    **SLIDE_COLUMNS,
    "slide": ["slide", "(slide|wsi)(id|no|nr|number|name|file|path)?"],
    "slide_fingerprint": [],
    "digest": [],
    "counts_as": [],
    "split": ["split", "(data)?(split|set|subset|partition)"],
}
# Informational columns that `dataset` writes.
_IGNORED_HEADINGS = "x|y|width|height"
_BURNASYAN_COLUMNS: dict[str, list[str]] = {"IDX": [], "Num": [], "Dia2": []}
_BURNASYAN_IGNORED = r"age|dia|biopsy|grade|tnm|obj\d+"
_BURNASYAN_10X_MPP = 0.92


@dataclass(frozen=True)
class LabeledImage:
    path: Path
    label: str
    site: str = ""
    patient: str | None = None
    slide: str | None = None
    split: Split | None = None
    mpp: float | None = None
    size_px: tuple[int, int] = (0, 0)
    digest: str = ""
    counts_as: BinaryLabel | None = None  # the binary label that its table declares
    slide_fingerprint: str | None = None  # identifies the slide by content

    @property
    def unit(self) -> SplitUnit:
        """The grouping level that splits and bootstrap samples keep together."""
        if self.patient is not None:
            return "patient"
        return "image" if self.slide is None else "slide"

    @property
    def group(self) -> str:
        """The key of this image's patient, or else of its slide, or else of its path."""
        if self.patient is not None:
            return f"patient {normalize_patient_id(self.patient)}"
        if self.slide is not None:
            return f"slide {self.slide_fingerprint or self.slide}"
        return f"image {self.path}"


@functools.lru_cache(maxsize=100_000)
def normalize_patient_id(patient: str) -> str:
    """Make `P-007`, `p7` and what a spreadsheet leaves of them compare equal."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"^(\d+)\.0$", r"\1", patient).casefold())
    return " ".join(word.lstrip("0") or "0" for word in words) or patient


def get_split_unit(images: Iterable[LabeledImage]) -> SplitUnit:
    """Return the coarsest grouping level that is known for every image."""
    return max((image.unit for image in images), key=UNITS.index)


def find_labeled_images(data: Path, mpp: float | None = None) -> list[LabeledImage]:
    """List the images of a dataset. `mpp` is the default for images without a pixel size."""
    if not data.exists():
        raise ModelError(f"{data} does not exist; give a directory of labelled images or a CSV")
    if data.is_file():
        images = _read_burnasyan(data) if _is_burnasyan(data) else read_image_table(data)
    elif (data / LABELS_FILE).is_file():
        listed = find_labeled_images(data / LABELS_FILE, mpp)
        _warn_unlisted(data, listed)
        return listed
    elif table := next(filter(_is_burnasyan, sorted(data.glob("*.csv"))), None):
        images = _read_burnasyan(table)
    else:
        images = _read_class_directories(data)
        if tables := [p.name for p in sorted(data.iterdir()) if p.suffix.lower() in TABLE_SUFFIXES]:
            log.warning(
                "Labels come from directory names, and no patient is known. To use %s, give it "
                "as the data.", format_list(tables),
            )  # fmt: skip
    if not images:
        raise ModelError(f"{data} holds no labelled images; use a directory per class or a CSV")
    spelling: dict[str, str] = {}  # "Benign" and "benign" are one class
    return [
        replace(
            image,
            label=spelling.setdefault(normalize_class_name(image.label), image.label),
            mpp=image.mpp or mpp,
        )
        for image in images
    ]


def _warn_unlisted(directory: Path, listed: list[LabeledImage]) -> None:
    paths = {image.path for image in listed}
    subdirectories = {
        path.relative_to(directory).parts[0] for path in paths if path.is_relative_to(directory)
    }
    unlisted = [
        path.relative_to(directory)
        for path in iter_image_files(directory)
        if path not in paths and path.relative_to(directory).parts[0] in subdirectories
    ]
    if unlisted:
        log.warning(
            "Left out %d images that %s does not list: %s",
            len(unlisted), directory / LABELS_FILE, format_list(unlisted),
        )  # fmt: skip


def _read_class_directories(root: Path) -> list[LabeledImage]:
    images = []
    for path in iter_image_files(root):
        directories = path.relative_to(root).parts[:-1]
        split = _SPLIT_NAMES.get(directories[0].casefold()) if directories else None
        if not (class_directories := directories[1:] if split else directories):
            raise ModelError(f"{path} is in no class directory; move it, or use a CSV")
        images.append(LabeledImage(path, class_directories[0], split=split))
    return images


def read_image_table(table: Path) -> list[LabeledImage]:
    return [
        LabeledImage(
            path=row.get_path("path"),
            label=row.get_required("label"),
            site=row.get_text("site") or "",
            patient=row.get_text("patient"),
            slide=row.get_text("slide"),
            split=_parse_split(row),
            mpp=row.get_positive_number("mpp"),
            slide_fingerprint=row.get_text("slide_fingerprint"),
            digest=row.get_text("digest") or "",
            counts_as=infer_binary_label(row.get_text("counts_as") or ""),
        )
        for row in read_table(table, _COLUMNS, ["path", "label"], _IGNORED_HEADINGS)
    ]


def _parse_split(row: Row) -> Split | None:
    if (name := row.get_text("split")) is None:
        return None
    if name.casefold() not in _SPLIT_NAMES:
        raise row.make_error(f"the split {name!r} is not train, valid or test")
    return _SPLIT_NAMES[name.casefold()]


def _is_burnasyan(table: Path) -> bool:
    with table.open("rb") as file:
        return b"dia2" in file.read(4096).lower()


def _read_burnasyan(table: Path) -> list[LabeledImage]:
    images = []
    for row in read_table(table, _BURNASYAN_COLUMNS, list(_BURNASYAN_COLUMNS), _BURNASYAN_IGNORED):
        if (label := infer_binary_label(row.get_required("Dia2"))) is None:
            raise row.make_error(f"Dia2 is {row.cells['Dia2']!r}, not Benign, InSitu or Invasive")
        # The ×10 directories start with Cyrillic letters, which unzip tools often corrupt.
        for directory in sorted(row.get_path("IDX").glob("*10_*[35]00")):
            images += [
                LabeledImage(path, label, patient=row.get_required("Num"), mpp=_BURNASYAN_10X_MPP)
                for path in iter_image_files(directory)
            ]
    return images


def validate_images(images: list[LabeledImage]) -> list[LabeledImage]:
    """Return the images with `size_px` and `digest` set and duplicates removed."""
    _require_one_split_per_patient(images)
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(_inspect_image, images))
    if problems := [outcome for outcome in outcomes if isinstance(outcome, ModelError)]:
        raise ModelError(
            f"{len(problems)} of {len(images)} images are unusable; fix or remove them: "
            + format_list(problems)
        )
    return _deduplicate_images([image for image in outcomes if isinstance(image, LabeledImage)])


def _inspect_image(image: LabeledImage) -> LabeledImage | ModelError:
    try:
        decoded = read_image(image.path)
    except ModelError as error:
        return error
    return replace(
        image, size_px=decoded.size, digest=hashlib.sha256(decoded.tobytes()).hexdigest()
    )


def _require_one_split_per_patient(images: list[LabeledImage]) -> None:
    splits = defaultdict(set)
    for image in images:
        if image.patient is not None and image.split is not None:
            splits[image.group].add(image.split)
    names = {image.group: image.patient for image in images}
    conflicts = [
        f"{names[g]} ({' and '.join(sorted(group_splits))})"
        for g, group_splits in splits.items()
        if len(group_splits) > 1
    ]
    if conflicts:
        raise ModelError(
            "a patient in two splits would inflate every metric; keep each in one: "
            f"{format_list(conflicts)}"
        )


def _deduplicate_images(images: list[LabeledImage]) -> list[LabeledImage]:
    copies = defaultdict(list)
    for image in images:
        copies[image.digest].append(image)
    retained, conflicts = [], []
    for duplicates in copies.values():
        if len({image.label for image in duplicates}) > 1:
            conflicts.append(duplicates[0].path)
        else:  # keep the held-out copy, so that a predefined test set is unchanged
            retained.append(max(duplicates, key=lambda image: SPLITS.index(image.split or "train")))
    if conflicts:
        log.warning("Left out, for having two labels: %s", format_list(conflicts))
    if len(copies) < len(images):
        log.warning("Left out %d duplicate images", len(images) - len(copies))
    return retained
