"""Record the training data of a model, without naming any file or patient in its bundle.

`run` copies the record into its output directory, where `validate` checks it for leakage.

Images and slides are recorded as content hashes, which reveal nothing without the data. Names are
short enough to be guessed, so they are recorded as HMACs under the user's secret key.
"""

import contextlib
import functools
import hmac
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import BaseModel, ValidationError

from models.bundle.loader import BUNDLED_DIRECTORY, Bundle
from models.data.datasets import (
    SPLITS,
    LabeledImage,
    Split,
    SplitUnit,
    get_split_unit,
    normalize_patient_id,
    read_image_table,
)
from models.errors import ModelError, format_validation_error
from slidemaps.api import SlideResult
from slidemaps.output_directory import WORK_DIRECTORY, write_text_atomically
from wsi.files import parse_size_bytes

log = logging.getLogger(__name__)

PROVENANCE_FILE = "training/seen.json"
SPLITS_FILE = "splits.csv"
# Where the first bundles of format 1 hold that table.
SPLITS_IN_BUNDLE = f"training/{SPLITS_FILE}"
_HASH_DIGITS = 16
_NO_KEY = ""  # of a training that records no names


def get_private_directory(bundle_directory: Path) -> Path:
    """Return the sibling directory for files that must not be shared with the bundle."""
    directory = bundle_directory.resolve()
    return directory.with_name(f"{directory.name}-private")


class TrainingRecord(BaseModel):
    """The data of one training run. `marks` maps image, slide and patient hashes to splits."""

    unit: SplitUnit
    key_id: str
    marks: dict[str, Split]

    @classmethod
    def from_images(cls, images: Iterable[LabeledImage], unit: SplitUnit) -> "TrainingRecord":
        hashes: dict[str, Split] = {}
        for image in sorted(images, key=lambda image: -SPLITS.index(image.split or "train")):
            digests = [image.digest[:_HASH_DIGITS], *_iter_source_hashes(image, is_recorded=True)]
            hashes |= dict.fromkeys(digests, image.split or "train")
        return cls(unit=unit, key_id=_hash_name("key"), marks=dict(sorted(hashes.items())))

    @classmethod
    def from_slides(cls, splits_by_fingerprint: Mapping[str, Split]) -> "TrainingRecord":
        """Record slides by fingerprint only, which can be checked without the secret key."""
        hashes = {
            fingerprint[-_HASH_DIGITS:]: split
            for fingerprint, split in splits_by_fingerprint.items()
        }
        return cls(unit="slide", key_id=_NO_KEY, marks=dict(sorted(hashes.items())))

    def get_split(self, image: LabeledImage) -> Split | None:
        """Return the split of the image or else, as for a new crop, of its patient or slide."""
        return self.marks.get(image.digest[:_HASH_DIGITS]) or select_dominant_split(
            self.marks.get(digest) for digest in _iter_source_hashes(image, is_recorded=False)
        )


class TrainingProvenance(BaseModel):
    format_version: Literal[1] = 1
    trainings: list[TrainingRecord]  # the model's own, and those of the models that it started from


def select_dominant_split(splits: Iterable[Split | None]) -> Split | None:
    """Return the first of train, valid and test that occurs in `splits`."""
    return min(filter(None, splits), key=SPLITS.index, default=None)


def read_training_records(bundle: Bundle) -> list[TrainingRecord]:
    """Return the bundle's records; empty if it has none, as for an imported model."""
    path, trainings = bundle.directory / PROVENANCE_FILE, []
    if path.is_file():
        try:
            trainings = TrainingProvenance.model_validate_json(path.read_bytes()).trainings
        except ValidationError as error:
            raise ModelError(
                f"{path} is damaged or from a later slidemaps ({format_validation_error(error)})"
            ) from error
    if trainings and all(training.key_id in (_NO_KEY, _hash_name("key")) for training in trainings):
        return trainings
    # Without the key, as for a colleague, the table of names can still tell.
    for table in (
        bundle.directory / SPLITS_IN_BUNDLE,
        get_private_directory(bundle.directory) / SPLITS_FILE,
    ):
        if table.is_file() and (trainings or table.is_relative_to(bundle.directory)):
            images = read_image_table(table)
            unit = trainings[0].unit if trainings else get_split_unit(images)
            return [*trainings, TrainingRecord.from_images(images, unit)]
    if trainings:
        log.warning(
            "%s was trained under another account, so its patients cannot be told by name here; "
            "only its images and slides can.", bundle.card.name,
        )  # fmt: skip
    elif bundle.card.training and bundle.directory.parent != BUNDLED_DIRECTORY.resolve():
        log.warning("%s has no record of its training images to check against.", bundle.card.name)
    return trainings


def find_previous_splits(
    images: Sequence[LabeledImage], trainings: Sequence[TrainingRecord]
) -> list[Split | None]:
    """Return, per image, the dominant split of the image, its slide or its patient in any run."""
    splits = [
        select_dominant_split(training.get_split(image) for training in trainings)
        for image in images
    ]
    # The data may name patients that the training did not know of.
    by_patient: dict[str, Split | None] = {}
    for image, split in zip(images, splits, strict=True):
        if image.unit == "patient":
            by_patient[image.group] = select_dominant_split([split, by_patient.get(image.group)])
    return [by_patient.get(image.group, split) for image, split in zip(images, splits, strict=True)]


def _iter_source_hashes(image: LabeledImage, is_recorded: bool) -> Iterator[str]:
    """Yield patient and slide hashes. Names can collide, so they match only without content."""
    if image.patient is not None:
        yield _hash_name(f"patient {normalize_patient_id(image.patient)}")
    if image.slide_fingerprint:
        yield image.slide_fingerprint[-_HASH_DIGITS:]
    if image.slide is not None:
        name, has_content = image.slide.casefold(), bool(image.slide_fingerprint)
        if is_recorded or not has_content:
            yield _hash_name(f"slide {name}")
        if is_recorded != has_content:
            yield _hash_name(f"slide of unknown content {name}")


def _hash_name(text: str) -> str:
    key = _load_secret_key(platformdirs.user_data_path("slidemaps") / "names.key")
    return hmac.digest(key, os.fsencode(text), "sha256").hex()[:_HASH_DIGITS]


@functools.cache
def _load_secret_key(path: Path) -> bytes:
    key = secrets.token_bytes(32)
    with contextlib.suppress(OSError):  # it exists, or is unwritable and the key is ephemeral
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key)
    with contextlib.suppress(OSError):
        return path.read_bytes() or key
    return key


def _get_record_path(output_directory: Path, identity: str) -> Path:
    return output_directory / WORK_DIRECTORY / "trainings" / f"{identity}.json"


def save_provenance(output_directory: Path, bundles: Iterable[Bundle]) -> None:
    """Copy each bundle's provenance, which contains only hashes."""
    for bundle in bundles:
        if not any(
            (bundle.directory / name).is_file() for name in (PROVENANCE_FILE, SPLITS_IN_BUNDLE)
        ):
            continue
        try:
            provenance = TrainingProvenance(trainings=read_training_records(bundle))
        except ModelError as error:
            log.warning("`validate` will not know this model's training slides: %s", error)
            continue
        path = _get_record_path(output_directory, bundle.identity)
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_text_atomically(path) as file:
            file.write(provenance.model_dump_json())


class ProvenanceIndex:
    def __init__(self) -> None:
        self._trainings: dict[str, list[TrainingRecord]] = {}
        self.unknown_models: set[str] = set()  # models without recorded provenance

    def get_split(self, result: SlideResult, patient: str | None) -> Split | None:
        """Return the dominant split of the slide or its patient across the slide's models."""
        summary = result.finished_summary
        metadata = summary.provenance.slide
        has_content = parse_size_bytes(metadata.fingerprint) is not None
        image = LabeledImage(
            Path(metadata.path),
            label="",
            patient=patient,
            slide=summary.slide,
            slide_fingerprint=metadata.fingerprint if has_content else None,
        )
        splits = []
        for model in summary.provenance.models:
            if not (trainings := self._load_records(model.identity, result.directory)):
                self.unknown_models.add(model.name)
            splits += [training.get_split(image) for training in trainings]
        return select_dominant_split(splits)

    def _load_records(self, identity: str, result_directory: Path) -> list[TrainingRecord]:
        if identity not in self._trainings:
            self._trainings[identity] = []
            paths = (
                _get_record_path(output_directory, identity)
                for output_directory in result_directory.parents
            )
            if path := next(filter(os.path.isfile, paths), None):
                with contextlib.suppress(OSError, ValidationError):  # `unknown_models` then says so
                    provenance = TrainingProvenance.model_validate_json(path.read_bytes())
                    self._trainings[identity] = provenance.trainings
        return self._trainings[identity]
