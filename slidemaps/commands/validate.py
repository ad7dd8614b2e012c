"""`slidemaps validate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import ACCEPTS_OBJECTS, Bounds, command, make_option
from slidemaps.commands.printing import format_metric, print_message
from slidemaps.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

    from slidemaps.api import Results
    from slidemaps.output_directory import PathLike
    from slidemaps.validation.report import ValidationResult

    Run = PathLike | Results
    type Manifest = PathLike | pd.DataFrame
else:  # the type that cyclopts parses
    Run = Manifest = str


def _print_metrics(metrics: "ValidationResult", arguments: dict[str, Any]) -> bool:
    from slidemaps.validation.report import METRIC_TITLES

    annotated = (metrics["partial_outlines"] or {}).get("only_annotated", {})
    if annotated:
        print_message("The outlines appear to be partial, so areas are measured in two ways.")
    print_message(f"{metrics['slides']} slides; 95% intervals are by {metrics['interval_unit']}")
    for name, title in METRIC_TITLES.items():
        if metrics[name] is not None:
            value = format_metric(metrics[name], metrics["intervals_95"][name])
            if annotated.get(name) is not None:
                value += f"; {annotated[name]:.3f} with --only-annotated"
            print_message(f"  {title:<33} {value}")
    _print_heatmaps(metrics["heatmaps"])
    if diagnoses := metrics["diagnoses"]:
        _print_diagnoses(diagnoses)
    if (best := metrics["suggested_threshold"]) and not annotated:
        print_message(
            f"`export --threshold {best['threshold']:g}` would give the best Dice, about "
            f"{best['dice']:.3f}. It is fitted to these slides, so test it on others."
        )
    if comparison := metrics["against"]:
        print_message(f"This run minus the other, on {comparison['slides']} slides")
        for name, pair in comparison["figures"].items():
            if pair["difference"] is not None:
                difference = format_metric(pair["difference"], pair["interval_95"])
                subtraction = f"{pair['this']:.3f} - {pair['other']:.3f} = {difference}"
                print_message(f"  {METRIC_TITLES[name]:<33} {subtraction}")
        print_message(
            f"  {'Dice between the two maps':<33} {format_metric(comparison['dice_between_maps'])}"
        )
    print_message(f"See {arguments['out']}/table.csv")
    return not metrics["errors"]


def _print_heatmaps(heatmaps: dict[str, dict[str, Any]]) -> None:
    for kind, title in (("pixel_auc", "Pixel AUC in mixed tiles"), ("deletion", "Deletion")):
        if measured := {name: m for name, m in heatmaps.items() if m[kind] is not None}:
            print_message(title)
        for name, scores in measured.items():
            print_message(
                f"  {name:<33} {scores[kind]:.3f}, at random {scores[f'{kind}_random']:.3f}"
            )


def _print_diagnoses(diagnoses: dict[str, Any]) -> None:
    for unit in ("slide", "patient"):
        for label, counts in diagnoses[f"by_{unit}"]["confusion"].items():
            if count := sum(counts.values()):
                counts_text = ", ".join(f"{n} {prediction}" for prediction, n in counts.items())
                print_message(f"{count} {label} {unit}s were called: {counts_text}")
    if best := diagnoses["by_slide"]["best_cut_off"]:
        print_message(
            f"These slides are best parted at a {diagnoses['score']} of {best['score']:.4g}: "
            f"sensitivity {best['sensitivity']:.3f}, specificity {best['specificity']:.3f}."
        )


@command(_print_metrics)
def validate(
    results: Annotated[Run, make_option("the output directory of a run"), ACCEPTS_OBJECTS],
    out: options.OutputDirectory,
    *,
    annotations: Annotated[
        options.PathArgument | None,
        make_option(
            "the ground truth: a file or mask, a directory of them, or 'beside' each slide"
        ),
    ] = None,
    manifest: Annotated[
        Manifest | None,
        make_option("the slides' labels, patients or annotation files (default: the run's labels)"),
        ACCEPTS_OBJECTS,
    ] = None,
    against: Annotated[
        Run | None, make_option("compare with this other run of the same slides"), ACCEPTS_OBJECTS
    ] = None,
    only_annotated: Annotated[
        bool, make_option("evaluate annotated tissue only, instead of taking the rest as benign")
    ] = False,
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    explain_tiles: Annotated[
        int,
        make_option("evaluate heatmaps by deletion on this many tumour tiles; 0 skips that"),
        Bounds(0, 2000),
    ] = 12,
    progress: options.Progress = True,
) -> "ValidationResult":
    """Evaluate maps against annotations, diagnoses or another run.

    It writes metrics.json, tables and error maps. Only the deletion metric needs the models and the
    slides, and is omitted without them.

    Returns:
        The content of metrics.json, as a dict whose `table` property holds table.csv. Slides that
        could not be evaluated are listed under `errors`.

    Raises:
        SlideError: If an argument is invalid, there is nothing to compare the maps with, or an
            output would replace a file that slidemaps did not write.
    """
    from slidemaps.api import resolve_results
    from slidemaps.pipeline.inputs import to_source
    from slidemaps.validation.runner import validate_results

    if only_annotated and annotations is None and manifest is None:
        raise UsageError("--only-annotated needs --annotations")
    return validate_results(
        resolve_results(results),
        Path(out),
        annotations,
        None if manifest is None else to_source(manifest),
        None if against is None else resolve_results(against),
        options.parse_class_labels(malignant, benign),
        only_annotated,
        explain_tiles,
        progress,
    )
