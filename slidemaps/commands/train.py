"""`slidemaps train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from models.errors import require_extra
from slidemaps.commands import options
from slidemaps.commands.options import command, make_option
from slidemaps.commands.printing import format_metric, print_message, print_trained_bundle
from slidemaps.errors import UsageError

if TYPE_CHECKING:
    from models.bundle.loader import Bundle


class _CentralOverrides(options.RecipeOverrides, total=False):
    """Overrides of the recipe's settings. Those below are also CLI options."""

    epochs: Annotated[int, make_option("passes over the data (default: 10)")]


def _print_bundle(bundle: "Bundle", arguments: dict[str, Any]) -> bool:
    from models.bundle.limitations import get_chance_warnings

    training = bundle.card.training
    if "folds" not in training:
        return print_trained_bundle(bundle, arguments)
    roc_auc = format_metric(training.get("validation_roc_auc"))
    method = "cross-validated" if training["folds"] > 1 else "validation"
    print_message(f"Saved a head in {bundle.directory} ({method} ROC AUC {roc_auc})")
    for warning in get_chance_warnings(bundle.card):
        print_message(warning)
    return True


@command(_print_bundle)
def train(
    data: options.LabelledImages,
    out: options.OutputDirectory,
    *,
    arch: options.Architecture = None,
    encoder: Annotated[
        options.PathArgument | None,
        make_option(
            "fit a head on this frozen encoder: a name from `models list`, a Hugging Face id or a "
            "directory"
        ),
    ] = None,
    start_from: Annotated[
        options.PathArgument | None,
        make_option("start from this model's weights, instead of ImageNet's"),
    ] = None,
    all_layers: Annotated[
        bool,
        make_option("with --start-from, train the encoder too, which its anchors cannot protect"),
    ] = False,
    mpp: options.Mpp = None,
    recipe: options.RecipeName = "default",
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    tissue: options.Tissue = None,
    about: options.About = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    progress: options.Progress = True,
    **settings: Unpack[_CentralOverrides],
) -> "Bundle":
    """Train a model bundle on labelled images. Running it again resumes.

    Returns:
        The trained model bundle.

    Raises:
        SlideError: If an argument has the wrong type, is out of range, or conflicts with another.
        ModelError: If the data, the recipe, the encoder or the output directory is invalid.
    """
    from models.importing.foundation_models import open_encoder
    from models.training.config import CentralConfig, TrainingConfig, load_preset
    from slidemaps.corrections.warm_start import should_freeze_encoder, warm_start_head
    from slidemaps.modeling.training import TrainingJob, train_centrally

    if all_layers and start_from is None:
        raise UsageError("--all-layers requires --start-from; a new model trains all its layers")
    class_labels, data = options.parse_class_labels(malignant, benign), Path(data)
    if encoder is not None:
        require_extra("encoders", "sklearn", "--encoder")
        from slidemaps.modeling.linear_probe import train_head

        recipe_name = None if recipe == "default" else recipe
        _reject_non_head_options(arch=arch, start_from=start_from, recipe=recipe_name, **settings)
        head_config = load_preset(TrainingConfig, recipe, **settings)
        head = TrainingJob(out, overwrite, head_config, None, class_labels, tissue, about, [data])
        images = head.load_data(data, mpp)  # validate the data before downloading the encoder
        return train_head(head, open_encoder(encoder), images, device, progress)
    config = load_preset(CentralConfig, recipe, **settings)
    model = TrainingJob(
        out, overwrite, config, arch, class_labels, tissue, about, [data], start_from
    )
    images = model.load_data(data, mpp)
    if model.start and model.start.card.encoder and (all_layers or not _can_finetune(model.start)):
        raise UsageError(
            f"the encoder of {model.start.card.name} is frozen, so its layers cannot be trained; "
            "train again with --encoder, on all of the images"
        )
    if model.start and should_freeze_encoder(model.start, all_layers):
        return warm_start_head(model, model.start, images, device, progress)
    return train_centrally(model, images, device, progress)


def _reject_non_head_options(**arguments: Any) -> None:
    from models.training.config import LINEAR_PROBE_FIELDS

    for name, value in arguments.items():
        if value is not None and name not in LINEAR_PROBE_FIELDS:
            raise UsageError(
                "--encoder fits one linear layer on a frozen network, so "
                f"--{name.replace('_', '-')} does not apply; leave it out"
            )


def _can_finetune(bundle: "Bundle") -> bool:
    return bool(bundle.card.familiarity and bundle.card.malignant_classes)
