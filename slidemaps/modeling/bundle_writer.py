"""Write a new bundle to its directory, which contains only files that are safe to share."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import Timeout

from models.bundle.card import ModelCard
from models.bundle.loader import (
    CARD_FILE,
    ENSEMBLE_FILE,
    REFERENCES_FILE,
    WEIGHTS_FILE,
    Bundle,
    open_bundle,
    serialize_card,
)
from models.bundle.reference_embeddings import ReferenceEmbeddings
from models.data.datasets import LabeledImage
from models.errors import ModelError
from models.filesystem import create_lock
from slidemaps.errors import describe_error
from slidemaps.modeling import provenance
from slidemaps.modeling.provenance import (
    PROVENANCE_FILE,
    SPLITS_FILE,
    TrainingProvenance,
    TrainingRecord,
)
from slidemaps.output_directory import OutputDirectory, PathLike, move_to_backup, write_csv
from wsi.errors import SlideError

if TYPE_CHECKING:
    from models.networks.classifier import Classifier

log = logging.getLogger(__name__)

ROUNDS_FILE = "training/rounds.csv"
_SPLITS_COLUMNS = [
    "path", "label", "patient", "split", "digest", "site", "slide", "slide_fingerprint", "mpp",
    "counts_as",
]  # fmt: skip


def check_model_directory(out: PathLike, overwrite: bool, is_ensemble: bool = False) -> None:
    """Raise unless `out` is free. `overwrite` never swaps a bundle and an ensemble."""
    directory = Path(out)
    if directory.is_file():
        raise ModelError(f"--out must be a directory, but {out} is a file")
    if is_ensemble and (directory / CARD_FILE).exists():
        raise ModelError(f"{out} holds one model, and these are several; choose another directory")
    if not is_ensemble and (directory / ENSEMBLE_FILE).exists():
        raise ModelError(f"{out} holds several models, and this is one; choose another directory")
    if (directory / (ENSEMBLE_FILE if is_ensemble else CARD_FILE)).exists() and not overwrite:
        raise ModelError(
            f"{out} already holds a model; choose another directory or add --overwrite"
        )


class BundleWriter:
    """Writes a bundle. Raises on construction if that would replace a model or a user's file."""

    def __init__(self, out: PathLike, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        self.path, inputs = Path(out), list(inputs)
        check_model_directory(out, overwrite)
        self.files = OutputDirectory(self.path)
        self._private = OutputDirectory(provenance.get_private_directory(self.path))
        signatures = {CARD_FILE: '"architecture_options"', ROUNDS_FILE: "round,site,left_out"}
        self.files.require_free(
            [CARD_FILE, WEIGHTS_FILE, REFERENCES_FILE, PROVENANCE_FILE, ROUNDS_FILE],
            inputs,
            signatures,
        )
        self._private.require_free([SPLITS_FILE], inputs, {SPLITS_FILE: "split,digest"})

    @contextlib.contextmanager
    def lock_work_directory(self) -> Iterator[Path]:
        """Yield the directory for checkpoints and curves, locked against other training runs."""
        work_directory = self.path / "training"
        work_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = create_lock(work_directory / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise ModelError(
                f"another training is writing to {self.path}; choose another directory"
            ) from error
        with lock:
            yield work_directory

    def save(
        self,
        classifier: "Classifier",
        card: ModelCard,
        half_weights: bool = False,
        trainings: Sequence[TrainingRecord] = (),
        references: ReferenceEmbeddings | None = None,
    ) -> Bundle:
        from models.networks.weights import save_bundle  # torch, which `evaluate` may not need

        return self.save_with(
            lambda staging: save_bundle(staging, classifier, card, half_weights, references),
            trainings,
        )

    def save_with(
        self, write: Callable[[Path], Bundle], trainings: Sequence[TrainingRecord]
    ) -> Bundle:
        """Call `write` on an empty staging directory, then move the files into the bundle."""
        self._remove_previous_model()
        with self.files.create_staging("bundle") as staging:
            card = write(staging).card
            if trainings:
                record = TrainingProvenance(trainings=list(trainings)).model_dump_json()
                self.files.write_bytes(PROVENANCE_FILE, record.encode())
            for name in (*([REFERENCES_FILE] if card.familiarity else []), WEIGHTS_FILE, CARD_FILE):
                self.files.move_in(staging / name, name)
        return Bundle(self.path.resolve(), card)

    def _remove_previous_model(self) -> None:
        if not self.files.has_written(WEIGHTS_FILE):
            with contextlib.suppress(ModelError):  # its card's checksum shows it to be unchanged
                if open_bundle(self.path).card.familiarity:
                    self.files.record(REFERENCES_FILE)
                self.files.record(WEIGHTS_FILE)
        for name in (PROVENANCE_FILE, REFERENCES_FILE):
            self.files.remove_or_back_up(name)
        if (table := self.path / provenance.SPLITS_IN_BUNDLE).exists():
            self._private.path.mkdir(exist_ok=True)
            move_to_backup(table, self._private.path / SPLITS_FILE)

    def write_splits(self, images: Sequence[LabeledImage]) -> None:
        """Write the table outside the bundle, since it names files and patients."""
        rows = (
            [Path(os.path.relpath(image.path.resolve(), self._private.path)).as_posix()]
            + [getattr(image, column) for column in _SPLITS_COLUMNS[1:]]
            for image in images
        )
        try:
            with self._private.write(SPLITS_FILE) as path:
                write_csv(path, _SPLITS_COLUMNS, rows)
        except (OSError, SlideError) as error:  # the model is still usable
            log.warning("The table of splits cannot be written: %s", describe_error(error))
        else:
            log.info("Which image is in which split: %s", self._private.path / SPLITS_FILE)


def amend_card(bundle: Bundle, card: ModelCard) -> Bundle:
    """Replace a saved bundle's card with one that adds to it."""
    if card != bundle.card:
        with OutputDirectory(bundle.directory).amend(CARD_FILE) as path:
            path.write_text(serialize_card(card), encoding="utf-8")
    return Bundle(bundle.directory, card)
