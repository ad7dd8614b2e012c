"""Text about a slide for reports, images and logs. It never states a prediction as a finding."""

import math
from typing import get_args

from explain.ensemble import Ensemble
from models.bundle.limitations import ErrorRate, ErrorType, EvaluationRecord
from slidemaps.results.summary import Summary

RESEARCH_USE_NOTICE = "For research only, and not for diagnosis."
GALLERY_DESCRIPTIONS = {
    "Most malignant": "The tiles called malignant that have the highest probability.",
    "Most uncertain": "The unsure or unfamiliar tiles that are closest to the threshold.",
    "Most disputed": "Tiles that one model alone would call malignant, and another benign.",
}
UNSCORED_CAUSES = {"blurred": "out of focus", "ink": "under ink", "unreadable": "unreadable"}
_PRECISION_NAMES = {
    "fp32": "full precision (fp32)",
    "int8": "8-bit arithmetic (int8)",
}
_MIN_WARNING_FRACTION = 0.01  # of unscored or out-of-distribution tissue
_SAMPLE_KIND_NAMES = {"insitu": "in situ"}


def format_fraction(value: float) -> str:
    """Format a fraction as a percentage that is never rounded to 0% or 100%."""
    if 0 < value < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < value < 1 else f"{value:.1%}"


def format_measurement(value: float) -> str:
    """Format an area in mm² or a length in mm, without the unit."""
    return "<0.01" if 0 < value < 0.01 else f"{value:.2f}"


def format_probability(value: float, *bounds: float) -> str:
    """Format with two decimals, or three where two would hide which side of a bound it is on."""
    is_close = any(f"{value:.2f}" == f"{bound:.2f}" for bound in bounds)
    return f"{math.floor(1000 * value) / 1000:.3f}" if is_close else f"{value:.2f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_slide_label(summary: Summary) -> str:
    if summary.malignant_fraction is None:
        return "No tissue was scored"
    if summary.slide_call is None:
        return "These results hold no call for the slide"
    if summary.slide_call == "unsure":
        return "The model is unsure" + " of the scored region" * summary.has_roi
    return f"{'Scored region called' if summary.has_roi else 'Called'} {summary.slide_call}"


def explain_slide_label(summary: Summary) -> str:
    """Explain the slide's label by its score. Return "" if it has no score."""
    if (score := summary.slide_score) is None:
        return ""
    benign_below, malignant_from = Ensemble(summary.provenance.models).get_slide_bounds(
        summary.threshold
    )
    score_text = format_probability(score, benign_below, malignant_from)
    scored = f"Its most suspicious spot scores {score_text}, on a scale of 0 to 1."
    if summary.slide_call == "malignant":
        return f"{scored} A malignant call needs {malignant_from:.2f}."
    if summary.slide_call == "benign":
        return f"{scored} A benign call needs under {benign_below:.2f}, and cannot rule out cancer."
    if score >= malignant_from:
        return f"{scored} But that spot is unlike the tissue that the model was trained on."
    if score < benign_below:
        return f"{scored} But too much tissue is unscored or unfamiliar for a benign call."
    return (
        f"{scored} A benign call needs under {benign_below:.2f}, and a malignant one "
        f"{malignant_from:.2f}."
    )


def format_label_rule(summary: Summary) -> str:
    """State the threshold and the smallest malignant region that the labels were made with."""
    rule = f"Tissue is called malignant from a probability of {summary.threshold:g}."
    if summary.min_region_mm2:
        return f"{rule} Regions under {summary.min_region_mm2:g} mm² count as benign."
    return f"{rule} There is no minimum region size."


def format_areas(summary: Summary) -> str:
    if summary.malignant_fraction is None:
        return f"{format_measurement(summary.unscored_mm2)} mm² of tissue could not be scored."
    scored = f"the {format_measurement(summary.scored_mm2)} mm² scored"
    if not summary.malignant_mm2:
        return f"None of {scored} is called malignant."
    malignant_text = (
        f"{format_measurement(summary.malignant_mm2)} mm² is called malignant "
        f"({format_fraction(summary.malignant_fraction)} of {scored})"
    )
    if (confident_mm2 := summary.sure_malignant_mm2) is None:
        return f"{malignant_text}."
    confident_text = f"{format_measurement(confident_mm2)} mm²" if confident_mm2 else "none"
    return f"{malignant_text}; the model is sure of {confident_text} of it."


def format_roi_notice(summary: Summary) -> str:
    """Return a notice that only a region of interest was scored, or "" for a whole slide."""
    if not summary.has_roi:
        return ""
    if (outside_mm2 := summary.outside_roi_mm2) is None:
        return "Only a region was scored. Nothing is known of the tissue outside it."
    percentage = format_fraction(outside_mm2 / ((outside_mm2 + summary.tissue_mm2) or 1))
    return (
        f"Only a region was scored. {format_measurement(outside_mm2)} mm² of tissue "
        f"({percentage} of the slide's) lies outside it, and was not looked at."
    )


def format_headline(summary: Summary) -> str:
    score = "" if summary.slide_score is None else f" (score {summary.slide_score:.2f})"
    has_call = summary.slide_call or summary.malignant_fraction is None
    sentences = [f"{format_slide_label(summary)}{score}." * bool(has_call), format_areas(summary)]
    if summary.unscored_mm2 and summary.scored_mm2:
        sentences.append(f"{format_measurement(summary.unscored_mm2)} mm² is unscored.")
    return " ".join(filter(None, [*sentences, format_roi_notice(summary)]))


def format_short_summary(summary: Summary) -> str:
    """Summarize a slide in a few words, for a list of slides."""
    if summary.malignant_fraction is None:
        phrases = ["nothing scored"]
    elif summary.slide_call == "malignant":
        phrases = ["called malignant", f"{format_fraction(summary.malignant_fraction)} of tissue"]
    else:
        label_texts = {None: "", "unsure": "unsure", "benign": "called benign"}
        percentage = f"{format_fraction(summary.malignant_fraction)} called malignant"
        phrases = [label_texts[summary.slide_call], percentage]
    tags = ["partial" * (summary.status == "partial"), "region only" * summary.has_roi]
    return " · ".join(filter(None, phrases + tags))


def format_unscored_tiles(summary: Summary) -> str:
    """Return text such as `2 of 28,229 tiles (<0.1%) are out of focus`, or "" if there are none."""
    total = sum(summary.tiles.values())
    return "; ".join(
        f"{count:,} of {format_count(total, 'tile')} ({format_fraction(count / total)}) "
        f"{'is' if count == 1 else 'are'} {cause}"
        for status, cause in UNSCORED_CAUSES.items()
        if (count := summary.tiles[status])
    )


def collect_warnings(summary: Summary) -> list[str]:
    """Return the warnings that qualify the slide's metrics."""
    warnings = [
        format_roi_notice(summary),
        f"Partial result: {summary.error}." if summary.error else "",
    ]
    if summary.unscored_mm2 > _MIN_WARNING_FRACTION * summary.tissue_mm2:
        warnings.append(
            f"{format_measurement(summary.unscored_mm2)} mm² was not scored, and may hold tumour: "
            f"{format_unscored_tiles(summary)}."
        )
    if (ood_mm2 := summary.unfamiliar_mm2 or 0) > _MIN_WARNING_FRACTION * summary.scored_mm2:
        warnings.append(
            f"{format_fraction(ood_mm2 / summary.scored_mm2)} of the scored tissue is unlike any "
            "that the model was trained on, so its calls there mean little."
        )
    return [*filter(None, warnings), *summary.warnings]


def format_training_notice(summary: Summary) -> str:
    tissues = "; ".join(dict.fromkeys(model.tissue for model in summary.provenance.models))
    return f"Trained on {tissues}. It calls any other tissue too, without meaning."


def list_limitations(summary: Summary) -> list[str]:
    models = summary.provenance.models
    return list(dict.fromkeys(limitation for model in models for limitation in model.limits))


def format_precision(summary: Summary) -> str:
    name = summary.provenance.precision
    arithmetic = _PRECISION_NAMES.get(name, f"reduced precision ({name})")
    return arithmetic + ", with doubtful tiles scored again in full precision" * (name != "fp32")


def _collect_evaluations(summary: Summary) -> list[tuple[str, EvaluationRecord]]:
    """Return evaluations with headings. An ensemble's apply only to that exact ensemble."""
    models, by_heading = summary.provenance.models, {}
    for model in models:
        for evaluation in model.trials or []:
            heading = f"On {evaluation.tested_on}"
            if evaluation.threshold != summary.threshold:
                heading += f", at a threshold of {evaluation.threshold:g}"
            if evaluation.models == 1:
                by_heading[heading + f", {model.name} alone" * (len(models) > 1)] = evaluation
            elif evaluation.models == len(models) and all(
                evaluation in (m.trials or []) for m in models
            ):
                by_heading[heading] = evaluation
    return list(by_heading.items())


def _format_error_rate(rate: ErrorRate) -> str:
    def format_percent(value: float) -> str:
        return format_fraction(value) if 0 < value < 0.01 or 0.99 < value < 1 else f"{value:.0%}"

    kind, percentage = (
        _SAMPLE_KIND_NAMES.get(rate.kind or "", rate.kind),
        format_percent(rate.share),
    )
    sentence = {
        "wrong": f"{percentage} of all its calls were wrong",
        "wrong when sure": f"{percentage} of its sure calls were wrong",
        "missed": f"{percentage} of {kind or 'malignant'} samples were missed",
        "false alarm": f"{percentage} of {kind or 'benign'} samples were called malignant",
    }[rate.mistake]
    if rate.interval_95 is None:
        return sentence
    low, high = map(format_percent, rate.interval_95)
    return f"{sentence} ({low} to {high})"


def format_error_rates(summary: Summary) -> list[tuple[str, list[str]]]:
    """Return a heading for each test set, with one line per type of error."""
    order = get_args(ErrorType)
    return [
        (
            heading,
            [
                _format_error_rate(r)
                for r in sorted(evaluation.rates, key=lambda r: order.index(r.mistake))
            ],
        )
        for heading, evaluation in _collect_evaluations(summary)
    ]


def format_error_caveat(summary: Summary) -> str:
    """Return the caveat on the error rates, or the reason why there are none."""
    models, evaluations = (
        summary.provenance.models,
        [evaluation for _, evaluation in _collect_evaluations(summary)],
    )
    if evaluations:
        has_intervals = any(
            rate.interval_95 for evaluation in evaluations for rate in evaluation.rates
        )
        return (
            "These were measured on test images, and not on your lab's slides, where it may be "
            "wrong more often." + " Ranges are 95% confidence intervals." * has_intervals
        )
    if any(model.trials is None for model in models):
        cause = "these results were made before error rates were kept with them"
    elif any(model.trials for model in models):
        cause = "its figures were measured for other models together, and do not hold here"
    else:
        cause = "its card holds no measured error rate"
    return f"How often this model is wrong is unknown: {cause}."
