"""`slidemaps models`: list the bundled models, and import third-party models."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import command, make_list_option, make_option
from slidemaps.commands.printing import print_message

if TYPE_CHECKING:
    from models.bundle.loader import Bundle

_PerChannel = Annotated[
    Sequence[float], make_option("its normalisation: R G B, from 0 to 1", consume_multiple=(3, 3))
]


def _print_bundles(bundles: "list[Bundle]") -> bool:
    from models.bundle.class_labels import describe_classes

    for bundle in bundles:
        card = bundle.card
        scale = f"{card.spacing_um_px:g} µm/px" if card.spacing_um_px else "no scale"
        print_message(card.name)
        size = f"{card.tile_px} px" + (
            f" in a {card.window_px} px window" if card.context_px else ""
        )
        print_message(f"  {card.architecture}, {size} at {scale}, heatmap: {card.heatmap.method}")
        if encoder := card.encoder:
            revision = f" at {encoder.revision[:12]}" if encoder.revision else ""
            print_message(
                f"  a head on {encoder.source}{revision}, whose licence is {encoder.licence}"
            )
        print_message(f"  {describe_classes(card)}\n  trained on {card.tissue}")
        print_message(f"  card: {bundle.directory / 'card.json'}")
    return True


def _print_model_list(bundles: "list[Bundle]", arguments: dict[str, Any]) -> bool:
    from models.bundle.registry import NAMED_ENCODERS, PUBLISHED_MODELS

    _print_bundles(bundles)
    if not arguments.get("models"):
        print_message(
            "\nPublished tumour models from WSInfer's zoo. --model takes an id, and downloads it."
        )
        for hub_id, model in PUBLISHED_MODELS.items():
            print_message(f"{hub_id}\n  {model.target}; licence: {model.licence}")
        print_message(
            "\nEncoders for `train --encoder`, which also takes a Hugging Face id or a path."
        )
        for name, encoder in NAMED_ENCODERS.items():
            access = "; gated" if encoder.is_gated else ""
            print_message(
                f"{name}\n  {encoder.hub_id}, {encoder.network}; licence: {encoder.licence}{access}"
            )
    return True


@command(_print_model_list)
def list_models(
    models: Annotated[
        options.ModelNames, make_list_option("models to describe, not the bundled ones")
    ] = (),
) -> "list[Bundle]":
    """Describe models, and list the published models and encoders.

    Returns:
        The bundles of `models`, or the bundled models if `models` is empty.

    Raises:
        ModelError: If a model is not found, or its card is invalid.
    """
    from slidemaps.modeling.model_resolver import find_models

    return find_models(models, with_encoders=False)


@command(lambda bundle, _: _print_bundles([bundle]))
def import_model(
    source: Annotated[
        options.PathArgument,
        make_option("a checkpoint, or a WSInfer, timm or Transformers directory or hub id"),
    ],
    out: options.OutputDirectory,
    *,
    arch: Annotated[str | None, make_option("its architecture: a timm or torchvision name")] = None,
    weights_key: Annotated[
        str | None, make_option("the checkpoint's key to import, such as state_dict or model_ema")
    ] = None,
    classes: Annotated[
        Sequence[str], make_list_option("its classes, in the order of its outputs")
    ] = (),
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    tile_px: Annotated[int | None, make_option("a tile's side in pixels")] = None,
    mpp: options.Mpp = None,
    mean: _PerChannel = (),
    std: _PerChannel = (),
    tissue: options.Tissue = None,
    licence: Annotated[str | None, make_option("its licence, for its card")] = None,
    samples: Annotated[
        options.PathArgument | None,
        make_option("a directory of its tiles, to check 8-bit precision and scale its heatmap"),
    ] = None,
    overwrite: options.Overwrite = False,
) -> "Bundle":
    """Convert a third-party classifier or a training checkpoint to a bundle.

    Returns:
        The imported model bundle.

    Raises:
        SlideError: If an argument has the wrong type or is out of range.
        ModelError: If `source` cannot be loaded, its weights do not match the architecture, or a
            required setting is neither in its configuration nor among the arguments.
    """
    from models.bundle.loader import derive_model_name
    from models.importing.conversion import convert_model
    from slidemaps.modeling.bundle_writer import BundleWriter
    from slidemaps.modeling.finalization import save_imported

    directory = BundleWriter(out, overwrite, [Path(source)])
    card_fields = {
        "name": derive_model_name(directory.path),
        "class_names": list(classes),
        "tile_px": tile_px,
        "spacing_um_px": mpp,
        "mean": mean,
        "std": std,
        "tissue": tissue,
        "licence": licence,
    }
    classifier, card = convert_model(
        source, arch, options.parse_class_labels(malignant, benign), card_fields, weights_key
    )
    return save_imported(directory, classifier, card, None if samples is None else Path(samples))
