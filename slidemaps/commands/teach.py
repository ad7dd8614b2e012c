"""`slidemaps teach`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import (
    ACCEPTS_OBJECTS,
    Bounds,
    command,
    make_list_option,
    make_option,
)
from slidemaps.commands.printing import print_finetuning_metrics, print_message

if TYPE_CHECKING:
    import pandas as pd

    from slidemaps.api import Results, SlideResult
    from slidemaps.corrections.report import Taught
    from slidemaps.output_directory import PathLike

    type SourceArgument = PathLike | Results | SlideResult
    type Sources = SourceArgument | Iterable[SourceArgument]
    type Manifest = PathLike | pd.DataFrame
else:  # the types that cyclopts parses
    Sources, Manifest = list[str], str

_MAX_PRINTED_SLIDES, _MAX_PRINTED_SUGGESTIONS = 10, 6


def _print_report(result: "Taught", arguments: dict[str, Any]) -> bool:
    from slidemaps.modeling.provenance import get_private_directory

    print_finetuning_metrics(result.figures, result.figures["anchors"])
    changes = sorted(
        result.remapped.slides, key=lambda s: -abs(s.malignant_mm2_after - s.malignant_mm2_before)
    )
    if changes:
        qualifier = " (those that change most)" if len(changes) > _MAX_PRINTED_SLIDES else ""
        print_message(f"Malignant mm² of each slide, before and after{qualifier}")
    for change in changes[:_MAX_PRINTED_SLIDES]:
        areas = f"{change.malignant_mm2_before:.2f} -> {change.malignant_mm2_after:.2f}"
        print_message(f"  {change.slide}: {areas}, of {change.scored_mm2:.2f}")
    if suggestions := result.remapped.suggestions:
        print_message("Where to look next")
    for suggestion in suggestions[:_MAX_PRINTED_SUGGESTIONS]:
        left, top = result.remapped.qupath_origins[suggestion.slide]
        x, y = (
            suggestion.x + suggestion.width // 2 - left,
            suggestion.y + suggestion.height // 2 - top,
        )
        print_message(f"  {suggestion.slide} at ({x}, {y}): {suggestion.reason}")
    for note in result.figures["notes"]:
        print_message(note)
    report_directory = get_private_directory(result.directory)
    print_message(f"Use it with --model {arguments['out']}. The report is in {report_directory}")
    return True


@command(_print_report)
def teach(
    sources: Annotated[
        Sources,
        make_list_option("directories of runs, of slides' results, or of labelled images"),
        ACCEPTS_OBJECTS,
    ],
    out: options.OutputDirectory,
    *,
    model: options.Models = None,
    mpp: options.Mpp = None,
    annotations: Annotated[
        options.PathArgument | None,
        make_option(
            "more annotations to learn from: a file or mask, a directory of them, or 'beside'"
        ),
    ] = None,
    manifest: Annotated[
        Manifest | None,
        make_option("use only these slides, with their labels, patients and annotation files"),
        ACCEPTS_OBJECTS,
    ] = None,
    slide_labels: Annotated[
        bool, make_option("learn from the slides' label column", negative="--no-slide-labels")
    ] = True,
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    keep_classes: Annotated[
        bool, make_option("make each named class one of the model's, within its label")
    ] = False,
    suggest: Annotated[
        int, make_option("how many locations to suggest for review"), Bounds(0, 1000)
    ] = 12,
    tissue: options.Tissue = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    progress: options.Progress = True,
) -> "Taught":
    """Fine-tune a model on corrections in seconds, without letting it forget.

    It learns from corrections.geojson, annotations, an edited regions.geojson, slide labels and
    labelled images. From results, it reads no slide and runs no network.

    Returns:
        The fine-tuned model with its report. It can be passed wherever a model's path is accepted.

    Raises:
        SlideError: If an argument is invalid, or a result or an annotation file cannot be read.
        ModelError: If a model cannot be fine-tuned, or the output directory is invalid.
    """
    from slidemaps.corrections.finetuning import FinetuneSettings, require_finetunable
    from slidemaps.corrections.sources import find_sources
    from slidemaps.corrections.training_set import merge_model_labels
    from slidemaps.corrections.workflow import finetune_models
    from slidemaps.modeling.model_resolver import find_models
    from slidemaps.pipeline.inputs import to_source

    require_finetunable(base_models := find_models(model, with_encoders=False))
    class_labels = merge_model_labels(options.parse_class_labels(malignant, benign), base_models)
    table = None if manifest is None else to_source(manifest)
    training_sources = find_sources(sources, mpp, annotations, table, slide_labels, class_labels)
    card_fields = {"tissue": tissue} if tissue else {}
    settings = FinetuneSettings(
        class_labels, keep_classes, suggest, device, overwrite, progress, card_fields
    )
    return finetune_models(base_models, training_sources, out, settings)
