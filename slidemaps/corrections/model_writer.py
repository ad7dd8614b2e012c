"""Save fine-tuned models with their report: one model as a bundle, several as an ensemble."""

import functools
from collections.abc import Sequence
from pathlib import Path

from models.bundle.card import ModelCard
from models.bundle.loader import (
    ENSEMBLE_FILE,
    Bundle,
    derive_model_name,
    make_unique_names,
    serialize_ensemble,
)
from models.bundle.reference_embeddings import ReferenceEmbeddings
from models.bundle.writer import write_bundle
from models.data.datasets import get_split_unit
from models.finetuning.card_update import get_original_name
from models.finetuning.head import serialize_with_head
from slidemaps.corrections.finetuning import EnsembleFit, FinetuneSettings
from slidemaps.corrections.report import ReportWriter, Taught, compare_maps
from slidemaps.corrections.sources import Sources
from slidemaps.modeling.bundle_writer import BundleWriter, check_model_directory
from slidemaps.modeling.provenance import TrainingRecord, read_training_records
from slidemaps.output_directory import OutputDirectory, PathLike

_MAX_NAME_LENGTH = 100


class EnsembleWriter:
    """Raises on construction if writing would replace a model or a user's file."""

    def __init__(
        self, out: PathLike, bases: Sequence[Bundle], overwrite: bool, inputs: Sequence[Path]
    ) -> None:
        self.path, name = Path(out), derive_model_name(Path(out))
        if len(bases) == 1:
            self.names, self._members = [name], [BundleWriter(out, overwrite, inputs)]
            return
        check_model_directory(out, overwrite, is_ensemble=True)
        OutputDirectory(self.path).require_free(
            [ENSEMBLE_FILE], inputs, {ENSEMBLE_FILE: '"models"'}
        )
        originals = [
            Bundle(
                base.directory, base.card.model_copy(update={"name": get_original_name(base.card)})
            )
            for base in bases
        ]
        member_names = make_unique_names(originals)
        self.names = [
            f"{name}-{member_name}"[-_MAX_NAME_LENGTH:].lstrip("-.") for member_name in member_names
        ]
        self._members = [
            BundleWriter(self.path / member_name, overwrite, inputs) for member_name in member_names
        ]

    def save(
        self,
        models: Sequence[
            tuple[bytes, ModelCard, ReferenceEmbeddings | None, Sequence[TrainingRecord]]
        ],
    ) -> list[Bundle]:
        """Save each model from its weights, card, references and training records."""
        files, is_ensemble = OutputDirectory(self.path), len(self._members) > 1
        if is_ensemble:  # so that an interrupted save never leaves old and new models as a pair
            files.remove_or_back_up(ENSEMBLE_FILE)
        bundles = [
            member.save_with(
                functools.partial(write_bundle, weights=weights, card=card, references=references),
                trainings,
            )
            for member, (weights, card, references, trainings) in zip(
                self._members, models, strict=True
            )
        ]
        if is_ensemble:
            text = serialize_ensemble([member.path.name for member in self._members])
            files.write_bytes(ENSEMBLE_FILE, text.encode())
        return bundles


class FinetuneWriter:
    """Created before the fit, so that an occupied output directory fails early."""

    def __init__(
        self, out: PathLike, bases: Sequence[Bundle], sources: Sources, settings: FinetuneSettings
    ) -> None:
        self._labels = {case.result.name: case.label for case in sources.cases}
        self._model_writer = EnsembleWriter(out, bases, settings.overwrite, sources.files)
        self._report = ReportWriter(self._model_writer.path, list(self._labels), sources.files)
        self._settings = settings

    def save(self, fit: EnsembleFit) -> Taught:
        # The slides come first, so that a damaged one leaves no model without its report.
        comparison = compare_maps(
            fit, self._labels, self._settings.suggestion_count, self._settings.progress
        )
        bundles = self._save_models(fit)
        metrics = fit.metrics | {
            "anchors": {b.card.name: b.card.training["teaching"]["anchors"] for b in bundles},
            "warnings": fit.training_set.warnings,
        }
        result = Taught(
            self._model_writer.path.resolve(), bundles, metrics, fit.sample_scores, comparison
        )
        self._report.write(result)
        return result

    def _save_models(self, fit: EnsembleFit) -> list[Bundle]:
        """Read everything before writing, since the output may replace the base model."""
        images = [*fit.training_set.source_images, *self._settings.held_out]
        training, models = TrainingRecord.from_images(images, get_split_unit(images)), []
        for base, model, name in zip(
            fit.training_set.bundles, fit.models, self._model_writer.names, strict=True
        ):
            weights = serialize_with_head(base, model.result.head)
            card = model.card.model_copy(update={"name": name})
            models.append(
                (weights, card, model.references, [training, *read_training_records(base)])
            )
        return self._model_writer.save(models)
