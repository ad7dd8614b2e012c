"""Draw the publication figure of a cohort: each slide's score, call and malignant fraction."""

import textwrap
from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from explain.ensemble import Ensemble
from slidemaps.rendering.figure import MM_PER_INCH, RC_PARAMS, PublicationFigure
from slidemaps.results.summary import Summary

_PANEL_HEIGHT_MM, _LINE_MM, _CHARACTER_MM = 48, 3.2, 1.4
_MIN_TICK_SPACING_MM = 3
# The name, colour and marker of each slide label. Markers differ too, for colour-blind readers.
_LABEL_STYLES = {
    "malignant": ("Called malignant", "#c80a14", "^"),
    "unsure": ("Unsure", "#e69500", "D"),
    "benign": ("Called benign", "#005ac8", "o"),
    None: ("No call", "#777777", "s"),
}


def draw_cohort_figure(
    summaries: Mapping[int, Summary], note: str, width_mm: float, dpi: float
) -> Figure:
    """Draw the slides, highest score first. `summaries` is keyed by the row in slides.csv."""
    rows = sorted(
        summaries,
        key=lambda row: (summaries[row].slide_score or 0, summaries[row].malignant_fraction or 0),
        reverse=True,
    )
    ranked = [summaries[row] for row in rows]
    has_scores = any(summary.slide_score is not None for summary in ranked)  # not in format 1
    notes = textwrap.wrap(note, int(width_mm / _CHARACTER_MM))
    size_mm = np.array([width_mm, _PANEL_HEIGHT_MM * (1 + has_scores) + _LINE_MM * len(notes)])
    with mpl.rc_context(RC_PARAMS):
        figure = PublicationFigure(
            tuple(size_mm / MM_PER_INCH), dpi, facecolor="white", layout="constrained"
        )
        panels = figure.subplots(1 + has_scores, sharex=True, squeeze=False)[:, 0]
        for label, (name, color, marker) in _LABEL_STYLES.items():
            if not (
                ranks := [i for i, summary in enumerate(ranked) if summary.slide_call == label]
            ):
                continue
            fractions = [ranked[rank].malignant_fraction for rank in ranks]
            panels[-1].bar(ranks, fractions, color=color, linewidth=0)
            if has_scores:
                scores = np.array([ranked[rank].slide_score for rank in ranks], float)
                legend_text = f"{name} ({len(ranks):,})"
                panels[0].plot(ranks, scores, marker, color=color, markersize=4, label=legend_text)
        if has_scores:
            _format_score_panel(panels[0], ranked)
        panels[-1].set(ylabel="Scored tissue called malignant", xlabel="Slides", xticks=[], ylim=0)
        panels[-1].yaxis.set_major_formatter(PercentFormatter(1))
        if len(rows) * _MIN_TICK_SPACING_MM <= width_mm:
            panels[-1].set_xticks(range(len(rows)), [str(row) for row in rows])
            panels[-1].set_xlabel("Slide, by its row in slides.csv")
        for axes in panels:
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", size="medium", parse_math=False)
    return figure


def _format_score_panel(axes: Axes, summaries: list[Summary]) -> None:
    bounds = {
        Ensemble(summary.provenance.models).get_slide_bounds(summary.threshold)
        for summary in summaries
    }
    if len(bounds) == 1:
        benign_below, malignant_from = bounds.pop()
        for bound, linestyle, text in (
            (malignant_from, "--", f"Malignant from {malignant_from:.2f}"),
            (benign_below, ":", f"Benign under {benign_below:.2f}"),
        ):
            axes.axhline(bound, color="0.4", linewidth=0.6, linestyle=linestyle, label=text)
    axes.set(ylabel="Slide score", ylim=(-0.04, 1.04))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
