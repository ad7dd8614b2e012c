"""Run a complete training: epochs, checkpoints, curves, best-epoch selection and calibration.

Checkpoints are written atomically, and only the training run that wrote one can resume it.
"""

import copy
import hashlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensorboardX import SummaryWriter

from models.bundle.card import ModelCard
from models.bundle.loader import Bundle
from models.errors import ModelError
from models.filesystem import is_temporary_file, write_atomically
from models.networks.classifier import Classifier
from models.networks.weights import load_classifier
from models.training.calibration import calibrate_and_evaluate, calibrate_card, compute_mean_loss
from models.training.config import CentralConfig
from models.training.model_spec import initialize_classifier
from models.training.sampling import ImageSet
from models.training.trainer import Trainer

log = logging.getLogger(__name__)

CHECKPOINT_FILE = "checkpoint.pt"


class Checkpoint:
    def __init__(self, work_directory: Path, *settings: object) -> None:
        self._path = work_directory / CHECKPOINT_FILE
        self._key = hashlib.sha256(repr(settings).encode()).hexdigest()

    def read(self, overwrite: bool) -> dict[str, Any]:
        """Return the saved state, or an empty dict if there is none to resume."""
        if not self._path.exists():
            return {}
        state = _load_state(self._path)
        if state is None:
            raise ModelError(
                f"{self._path} is no checkpoint of slidemaps, and would be replaced; move it, or "
                "choose another directory"
            )
        if state.pop("key") == self._key:
            return state
        if overwrite:
            return {}
        raise ModelError(
            f"{self._path} is from a training with other data or settings; repeat those to resume "
            "it, or start again with --overwrite"
        )

    def write(self, state: dict[str, Any]) -> None:
        with write_atomically(self._path) as temporary_path:
            torch.save(state | {"key": self._key}, temporary_path)


def discard_checkpoint(work_directory: Path) -> None:
    """Delete the checkpoint and temporary files after the model has been saved."""
    for path in [
        work_directory / CHECKPOINT_FILE,
        *filter(is_temporary_file, work_directory.iterdir()),
    ]:
        path.unlink(missing_ok=True)


def _load_state(path: Path) -> dict[str, Any] | None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch has no one error for a file of another kind
        return None
    return state if isinstance(state, dict) and "key" in state else None


def fit_classifier(
    train: ImageSet,
    valid: ImageSet,
    config: CentralConfig,
    work_directory: Path,
    device: str,
    start: Bundle | None = None,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda batches_done, batches: None,
) -> tuple[Classifier, ModelCard]:
    """Train on `train` and select the best epoch on `valid`, resuming from any checkpoint."""
    card, images = train.card, [*train.images, *valid.images]
    design = (card.architecture, card.class_names, card.malignant_classes, config.model_dump())
    data_key = [(i.digest, i.label, i.split, i.mpp, i.site, i.patient) for i in images]
    checkpoint = Checkpoint(work_directory, design, data_key, start and start.card.weights_sha256)
    state = checkpoint.read(overwrite)
    classifier = (
        load_classifier(start) if start else initialize_classifier(card, config, bool(state))
    )
    trainer = Trainer(classifier.requires_grad_(), train, config, device, is_trained=bool(start))
    if state:
        trainer.load_state_dict(state["trainer"])
        log.info("Resuming after epoch %d", trainer.epochs_done)
    best = state.get("best")
    batches_per_epoch = trainer.sampler.batches_per_epoch
    batches_done = trainer.epochs_done * batches_per_epoch

    def report_batch() -> None:
        nonlocal batches_done
        batches_done += 1
        on_progress(batches_done, config.epochs * batches_per_epoch)

    with SummaryWriter(
        str(work_directory / "tensorboard"),
        purge_step=trainer.epochs_done + 1,
        filename_suffix=f".{time.time_ns()}",  # or it would replace a file of the same second
    ) as writer:
        while trainer.epochs_done < config.epochs:
            train_loss = trainer.train_epoch(report_batch)
            epoch, logits = trainer.epochs_done, trainer.predict_images(valid)
            # Evaluate after calibration, which corrects overconfidence in deployment too.
            calibrated_card = (
                calibrate_card(card, logits, valid.labels) if config.calibrate else card
            )
            valid_loss = compute_mean_loss(calibrated_card, logits, valid.labels)
            if best is None or valid_loss < best["loss"]:
                weights = copy.deepcopy(trainer.final_model.state_dict())
                best = {"loss": valid_loss, "epoch": epoch, "weights": weights}
            writer.add_scalar("loss/train", train_loss, epoch)
            writer.add_scalar("loss/valid", valid_loss, epoch)
            writer.flush()
            checkpoint.write({"trainer": trainer.state_dict(), "best": best})
            log.info(
                "Epoch %d of %d: training loss %.4f, validation loss %.4f",
                epoch, config.epochs, train_loss, valid_loss,
            )  # fmt: skip

    assert best is not None
    trainer.final_model.load_state_dict(best["weights"])
    if config.half_weights:  # calibrate the weights as they will be stored
        trainer.final_model.network.half().float()
    logits = trainer.predict_images(valid, exact=True)
    record = {
        "recipe": config.model_dump(mode="json"),
        "started_from": start
        and start.card.model_dump(include={"name", "weights_sha256", "training"}),
        "best_epoch": best["epoch"],
        "validation_loss": best["loss"],
        "images": {"train": len(train), "valid": len(valid)},
    }
    card = card.model_copy(update={"training": record})
    card = calibrate_and_evaluate(card, logits, valid.labels, config.calibrate)
    return trainer.final_model.cpu().eval(), card
