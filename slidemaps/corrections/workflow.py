"""The fine-tuning workflow: collect samples, fit the heads, save the models and report."""

from collections.abc import Sequence

from models.bundle.loader import Bundle
from models.errors import format_list
from slidemaps.corrections.finetuning import FinetuneSettings, fit_heads
from slidemaps.corrections.model_writer import FinetuneWriter
from slidemaps.corrections.report import Taught
from slidemaps.corrections.sources import Sources, collect_slides
from slidemaps.corrections.training_set import TrainingSet
from slidemaps.output_directory import PathLike
from slidemaps.validation.ground_truth import count_unknown_labels
from wsi.errors import SlideError


def finetune_models(
    bases: Sequence[Bundle], sources: Sources, out: PathLike, settings: FinetuneSettings
) -> Taught:
    if settings.keep_classes and (unknown := count_unknown_labels(sources.cases)):
        raise SlideError(
            f"is the slide label {format_list(list(map(repr, unknown)), 5)} malignant or benign? "
            "--keep-classes adds each class within one of the two, so give it with --malignant "
            "or --benign, or add --no-slide-labels"
        )
    writer = FinetuneWriter(out, bases, sources, settings)
    training_set, labeling = TrainingSet(bases), settings.create_labeling(bases)
    if sources.cases:
        collect_slides(
            training_set, sources.cases, labeling, settings.keep_classes, settings.progress
        )
    if sources.images:
        from slidemaps.corrections.image_sources import (
            collect_image_samples,  # it loads the runtimes
        )

        collect_image_samples(
            training_set, sources.images, settings.label_mapping, labeling.preserve_classes,
            settings.device,
            settings.progress,
        )  # fmt: skip
    return writer.save(fit_heads(training_set, settings))
