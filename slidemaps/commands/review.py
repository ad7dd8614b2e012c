"""`slidemaps review`: have experts rate heatmaps in Label Studio."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import Bounds, command, make_list_option, make_option
from slidemaps.commands.printing import format_metric, print_message
from slidemaps.errors import UsageError

_LABELS = ("malignant", "benign")


def _print_task_files(paths: list[Path], _: dict[str, Any]) -> bool:
    print_message("\n".join(f"Tasks for one project: {path}" for path in paths))
    return True


@command(_print_task_files)
def review_export(
    results: options.RunDirectory,
    out: options.OutputDirectory,
    *,
    count: Annotated[int, make_option("tiles per heatmap and label"), Bounds(1, 100_000)] = 100,
    labels: Annotated[Sequence[str], make_list_option("the predicted labels to sample")] = _LABELS,
    blind: Annotated[
        bool, make_option("mix the heatmaps in one project, and hide which is which")
    ] = False,
    seed: Annotated[int, make_option("the random seed for sampling tiles"), Bounds(0, 2**32)] = 0,
    slides: options.MovedSlides = None,
) -> list[Path]:
    """Sample tiles and heatmaps as Label Studio tasks.

    Returns:
        The task files, one per Label Studio project.

    Raises:
        SlideError: If an argument is invalid, `out` is not empty, the results have no matching
            tile with a heatmap, or a slide file is not found.
    """
    from slidemaps.review import export_tasks

    if not labels or set(labels) - set(_LABELS):
        raise UsageError(f"--labels must be malignant, benign or both, not {' '.join(labels)!r}")
    slide_directory = None if slides is None else Path(slides)
    return export_tasks(Path(results), Path(out), count, labels, blind, seed, slide_directory)


def _print_scores(scores: dict[str, Any], _: dict[str, Any]) -> bool:
    for group in scores["groups"]:
        yes_fraction = format_metric(group["yes_share"], group["wilson_95"])
        print_message(
            f"{group['model']}, {group['label']}: yes {yes_fraction} of {group['answered']}; "
            f"{group['skipped']} skipped, {group['unanswered']} unanswered"
        )
    for pair in scores["agreement"]:
        print_message(
            f"Raters {' and '.join(pair['raters'])}: equal on {pair['equal']:.0%} of "
            f"{pair['tasks']}, kappa {format_metric(pair['kappa'])}"
        )
    return True


@command(_print_scores)
def review_score(
    review: Annotated[
        options.PathArgument, make_option("the directory that `review export` wrote")
    ],
    answers: Annotated[options.Paths, make_list_option("Label Studio's JSON exports")],
) -> dict[str, Any]:
    """Score the raters' answers, and write scores.json.

    Returns:
        The content of scores.json.

    Raises:
        SlideError: If a file in `answers` is not a JSON export of this review.
        ModelError: If the review's key.csv cannot be read.
    """
    from slidemaps.output_directory import to_paths
    from slidemaps.review import score_answers

    return score_answers(Path(review), to_paths(answers))
