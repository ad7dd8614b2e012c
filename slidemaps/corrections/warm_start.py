"""`train --start-from`, with the protection against forgetting that `teach` has.

Reference embeddings are valid only while the encoder is unchanged. A model that has them is
therefore trained on its head only, unless `--all-layers` is given.
"""

import logging

from models.bundle.class_labels import ClassLabelMapping
from models.bundle.loader import Bundle
from models.training.config import CentralConfig
from slidemaps.corrections.finetuning import FinetuneSettings
from slidemaps.corrections.sources import Sources
from slidemaps.corrections.training_set import merge_model_labels
from slidemaps.corrections.workflow import finetune_models
from slidemaps.modeling.training import SplitData, TrainingJob

log = logging.getLogger(__name__)


def should_freeze_encoder(start: Bundle, all_layers: bool) -> bool:
    """Return whether to fit only the head, and warn if nothing then prevents forgetting."""
    card = start.card
    if not card.malignant_classes:  # it has no tumour to forget
        return False
    if card.familiarity and not all_layers:
        return True
    cause = "--all-layers changes the encoder" if card.familiarity else "it has no anchors"
    log.warning(
        "Nothing keeps %s from forgetting tumour that these images lack, since %s. Compare the two "
        "models on other slides, with `validate --against`.", card.name, cause,
    )  # fmt: skip
    return False


def warm_start_head(
    job: TrainingJob[CentralConfig], start: Bundle, data: SplitData, device: str, progress: bool
) -> Bundle:
    """Fine-tune the head without the test split; cross-validation replaces the validation split."""
    job.create_card(data)  # validates the classes, and logs the splits' limitations
    log.info(
        "Only the head of %s is fitted, held by its anchors, so the recipe's epochs and rates do "
        "not apply. --all-layers trains the whole network.", start.card.name,
    )  # fmt: skip
    used = [image for image in data.group_by_unit() if image.split != "test"]
    settings = FinetuneSettings(
        merge_model_labels(ClassLabelMapping(), [start]),
        device=device,
        overwrite=job.overwrite,
        progress=progress,
        about=job.about | {"limits": [*job.about.get("limits", []), *data.limits]},
        held_out=[image for image in data.images if image.split == "test"],
    )
    [bundle] = finetune_models([start], Sources(images=used), job.writer.path, settings).bundles
    job.writer.write_splits(data.images)
    return bundle
