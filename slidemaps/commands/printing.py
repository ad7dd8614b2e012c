"""Console output of the commands' results."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from slidemaps.console import escape_unprintable

if TYPE_CHECKING:
    import pandas as pd

    from models.bundle.loader import Bundle
    from slidemaps.api import Results


def print_message(text: str) -> None:
    print(escape_unprintable(text), flush=True)  # noqa: T201


def format_metric(value: float | None, interval: list[float] | None = None) -> str:
    interval_text = " ({:.3f} to {:.3f})".format(*interval) if interval else ""
    return "undefined" if value is None else f"{value:.3f}{interval_text}"


def format_counts(values: Iterable[str]) -> str:
    return ", ".join(f"{count} {value}" for value, count in Counter(values).items()) or "no slides"


def iter_rows(table: "pd.DataFrame") -> Iterable[Any]:
    """Iterate over the rows as named tuples, with None for missing values."""
    return table.astype(object).where(table.notna(), None).itertuples()


def print_results(results: "Results", arguments: dict[str, Any]) -> bool:
    print_message(
        f"{format_counts(slide.status for slide in results)}. See {arguments['out']}/slides.csv"
    )
    return results.all_done


def print_finetuning_metrics(metrics: dict[str, Any], retention_by_model: dict[str, Any]) -> None:
    print_message(f"Taught from {metrics['marks']}")
    unit, stage = metrics["cross_validated_by"], "held_out"
    if unit is None:
        print_message(
            "Marks called rightly, before and after (too few to hold any out, so this flatters)"
        )
        stage = "after"
    else:
        print_message(f"Marks called rightly, before and after (cross-validated by {unit})")
    for label, accuracy in metrics["right"].items():
        change = f"{accuracy['before']:.0%} -> {accuracy[stage]:.0%}"
        print_message(f"  {label}: {change}, of {accuracy['marks']:,}")
    if (roc_auc := metrics["roc_auc"])["held_out"] is not None:
        print_message(
            f"  ROC AUC of whole labels: {roc_auc['before']:.3f} -> {roc_auc['held_out']:.3f}"
        )
    print_message("Anchors that keep their label (cross-validated)")
    for name, by_label in retention_by_model.items():
        retained = [
            f"{retention['kept']:.1%} of {retention['anchors']:,} {label}"
            for label, retention in by_label.items()
            if retention["anchors"]
        ]
        print_message(f"  {name}: {', '.join(retained) or 'it has none'}")


def print_trained_bundle(bundle: "Bundle | None", _: dict[str, Any]) -> bool:
    from models.bundle.limitations import get_chance_warnings

    if bundle is None:
        print_message("The training has finished.")
        return True
    training = bundle.card.training
    if finetuning := training.get("teaching"):
        print_finetuning_metrics(finetuning, {bundle.card.name: finetuning["anchors"]})
        print_message(f"Saved in {bundle.directory}")
        return True
    step = "epoch" if "best_epoch" in training else "round"
    roc_auc = format_metric(training.get("validation_roc_auc"))
    best = training[f"best_{step}"]
    print_message(f"Kept {step} {best} in {bundle.directory} (validation ROC AUC {roc_auc})")
    for warning in get_chance_warnings(bundle.card):
        print_message(warning)
    return True
