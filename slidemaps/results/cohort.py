"""Build the rows of slides.csv and patients.csv, and detect slides that are not comparable."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from explain.ensemble import SlideLabel
from slidemaps.results import messages
from slidemaps.results.summary import Outcome, Summary

_PREFIX = "manifest_"

Row = dict[str, Any]

_AREA_COLUMNS = ("tissue_mm2", "scored_mm2", "unscored_mm2", "malignant_mm2", "malignant_fraction")
_STATUSES = ("ok", "unreadable", "ink", "blurred")
FORMAT_1_SLIDE_COLUMNS = [
    "slide", "patient", "site", "status", "error", *_AREA_COLUMNS, "malignant_regions",
    "largest_malignant_mm2", *(f"tiles_{status}" for status in _STATUSES), "siou_mean",
    "siou_median", "siou_chance", "model_disagreement", "threshold", "precision", "mpp", "path",
    "models", "model_hashes", "warnings",
]  # fmt: skip
_FORMAT_2_COLUMNS = (
    "slide_score", "slide_call", "sure_malignant_mm2", "unfamiliar_mm2", "largest_malignant_mm",
    "pieces", "malignant_pieces", "outside_roi_mm2",
)  # fmt: skip
_FORMAT_3_COLUMNS = (
    "siou_malignant", "siou_malignant_chance", "attribution_siou", "attribution_siou_chance",
)  # fmt: skip
SLIDE_COLUMNS = [*FORMAT_1_SLIDE_COLUMNS, *_FORMAT_2_COLUMNS, *_FORMAT_3_COLUMNS]
PATIENT_COLUMNS = [
    "patient", "site", "slides", "slides_failed", "patient_call", "patient_score",
    "malignant_slides", "pieces", "malignant_pieces", *_AREA_COLUMNS, "sure_malignant_mm2",
    "unfamiliar_mm2", "outside_roi_mm2", "malignant_regions", "largest_malignant_mm2",
    "largest_malignant_mm", "slide_names", "warnings",
]  # fmt: skip

_SUMMED_FIELDS = (
    "pieces", "malignant_pieces", "tissue_mm2", "scored_mm2", "unscored_mm2", "malignant_mm2",
)  # fmt: skip
_SUMMED_WHERE_SCORED = ("sure_malignant_mm2", "unfamiliar_mm2")


def resolve_column_names(
    manifest_columns: Iterable[str], output_columns: Collection[str]
) -> dict[str, str]:
    """Map each manifest column to its output name, prefixed if it clashes with `output_columns`."""
    manifest_columns, reserved = (
        list(dict.fromkeys(manifest_columns)),
        {column.casefold() for column in output_columns},
    )
    used_names, resolved = reserved | {column.casefold() for column in manifest_columns}, {}
    for column in manifest_columns:
        candidate = column
        if column.casefold() in reserved:
            while candidate.casefold() in used_names:
                candidate = _PREFIX + candidate
            used_names.add(candidate.casefold())
        resolved[column] = candidate
    return resolved


def join_unique(cells: Iterable[str | None]) -> str | None:
    """Join the distinct non-empty values with semicolons. Return None if there are none."""
    return "; ".join(dict.fromkeys(filter(None, cells))) or None


def merge_manifest_rows(rows: Iterable[Mapping[str, str]]) -> dict[str, str]:
    rows = list(rows)
    columns = dict.fromkeys(column for row in rows for column in row)
    return {column: join_unique(row.get(column) for row in rows) or "" for column in columns}


def build_slide_rows(outcomes: Mapping[str, Outcome]) -> tuple[list[str], list[Row]]:
    """Return the columns of slides.csv and one row per result directory."""
    duplicates = find_duplicate_slides(outcomes)
    rows = [
        _build_slide_row(name, outcome, duplicates.get(name)) for name, outcome in outcomes.items()
    ]
    columns = list(dict.fromkeys([*SLIDE_COLUMNS, *(column for row in rows for column in row)]))
    return add_manifest_columns(columns, rows, [outcome.manifest for outcome in outcomes.values()])


def add_manifest_columns(
    columns: Sequence[str], rows: Sequence[Row], manifest_rows: Sequence[Mapping[str, str]]
) -> tuple[list[str], list[Row]]:
    """Append the manifest's extra columns to a table, and fill missing cells with None."""
    reserved = [*columns, *SLIDE_COLUMNS, *PATIENT_COLUMNS]  # the same in both tables
    headings = resolve_column_names(
        (heading for manifest_row in manifest_rows for heading in manifest_row), reserved
    )
    all_columns = [*columns, *headings.values()]
    return all_columns, [
        dict.fromkeys(all_columns)
        | row
        | {headings[name]: cell or None for name, cell in manifest_row.items()}
        for row, manifest_row in zip(rows, manifest_rows, strict=True)
    ]


def _build_slide_row(name: str, outcome: Outcome, duplicate_of: str | None) -> Row:
    row = {"slide": name} | outcome.model_dump(include={"patient", "site", "status", "error"})
    row["path"] = outcome.provenance and outcome.provenance.slide.path
    if not isinstance(outcome, Summary):
        return row
    models, siou = outcome.provenance.models, outcome.siou
    warnings = (
        [f"It is an exact copy of {duplicate_of}; count only one of them."] if duplicate_of else []
    )
    if outcome.outside_roi_mm2 is not None:
        warnings.append(messages.format_roi_notice(outcome))
    return row | {
        **outcome.model_dump(include={*_AREA_COLUMNS, "model_disagreement", "threshold"}),
        "malignant_regions": outcome.regions.malignant,
        "largest_malignant_mm2": outcome.regions.largest_malignant_mm2,
        **{f"tiles_{status}": outcome.tiles[status] for status in _STATUSES},
        **{
            f"siou_{statistic}": siou and getattr(siou, statistic)
            for statistic in ("mean", "median", "chance")
        },
        "precision": outcome.provenance.precision,
        "mpp": outcome.provenance.slide.mpp_x,
        "models": " ".join(model.name for model in models),
        "model_hashes": " ".join(model.weights_sha256[:12] for model in models),
        "warnings": " ".join(warnings + outcome.warnings) or None,
        **{column: getattr(outcome, column) for column in _FORMAT_2_COLUMNS},
        **_get_malignant_siou_cells(outcome),
        **{f"class_{name}_mm2": metrics.area_mm2 for name, metrics in outcome.classes.items()},
    }


def _get_malignant_siou_cells(summary: Summary) -> Row:
    values = [
        getattr(statistics, field, None)
        for statistics in (summary.siou and summary.siou.malignant, summary.attribution_siou)
        for field in ("mean", "chance")
    ]
    return dict(zip(_FORMAT_3_COLUMNS, values, strict=True))


def find_duplicate_slides(outcomes: Mapping[str, Outcome]) -> dict[str, str]:
    """Map each slide whose content duplicates a previous slide's to the name of that slide."""
    first_by_fingerprint: dict[str, str] = {}
    originals = {
        name: first_by_fingerprint.setdefault(outcome.provenance.slide.fingerprint, name)
        for name, outcome in outcomes.items()
        if isinstance(outcome, Summary)
    }
    return {name: first for name, first in originals.items() if name != first}


def _format_model_names(summary: Summary) -> str:
    return " with ".join(f"{m.name} {m.identity[:6]}" for m in summary.provenance.models)


class _Setting(NamedTuple):
    title: str
    tag_template: str  # formats one slide's value
    get_value: Callable[[Summary], object]
    remedy: str


_SETTINGS = [
    _Setting("thresholds", "threshold {}", attrgetter("threshold"), "export --threshold"),
    _Setting(
        "smallest regions", "smallest region {} mm²", attrgetter("min_region_mm2"),
        "export --min-region-mm2",
    ),
    _Setting(
        "hot spot levels", "hot spot level {}", attrgetter("hot_spot_level"),
        "export --hot-spot-level",
    ),
    _Setting("models", "model {}", _format_model_names, "run --overwrite"),
    _Setting("kinds of area", "areas of {}", attrgetter("areas_of"), "run --overwrite"),
]  # fmt: skip


def describe_mixed_settings(outcomes: Iterable[Outcome]) -> list[str]:
    """Return a warning for each setting that differs between slides and so biases comparisons."""
    finished, warnings = [outcome for outcome in outcomes if isinstance(outcome, Summary)], []
    for title, _, get_value, remedy in _SETTINGS:
        if len(counts := Counter(map(get_value, finished))) > 1:
            values = ", ".join(f"{value} for {count}" for value, count in counts.most_common())
            warnings.append(
                f"These slides have different {title} ({values}); `slidemaps {remedy}` evens them."
            )
    return warnings


def find_atypical_settings(summaries: Mapping[str, Summary]) -> dict[str, list[str]]:
    """Map each slide whose settings differ from the most common ones to tags that name them."""
    tags = {
        name: tuple(
            setting.tag_template.format(setting.get_value(summary)) for setting in _SETTINGS
        )
        for name, summary in summaries.items()
    }
    counts = Counter(tags.values())
    most_common = max(counts, key=counts.__getitem__, default=())
    return {
        name: [tag for tag in slide_tags if tag not in most_common]
        for name, slide_tags in tags.items()
        if slide_tags != most_common
    }


def aggregate_slide_labels(slide_labels: Sequence[SlideLabel | None]) -> SlideLabel | None:
    """Derive a patient's label. A slide without a label may hold tumour, so it excludes benign."""
    if not any(slide_labels):
        return None
    if "malignant" in slide_labels:
        return "malignant"
    return "benign" if set(slide_labels) == {"benign"} else "unsure"


def group_by_patient(outcomes: Mapping[str, Outcome]) -> list[dict[str, Outcome]]:
    """Group slides by patient. A slide without a patient forms its own group, so none is lost."""
    groups: dict[tuple[bool, str], dict[str, Outcome]] = defaultdict(dict)
    for name, outcome in outcomes.items():
        groups[outcome.patient is None, outcome.patient or name][name] = outcome
    return [groups[key] for key in sorted(groups)]


def build_patient_rows(outcomes: Mapping[str, Outcome]) -> tuple[list[str], list[Row]]:
    """Return the columns and rows. A manifest cell lists every value among the patient's slides."""
    patients = group_by_patient(outcomes)
    manifest_rows = [
        merge_manifest_rows(outcome.manifest for outcome in slides.values()) for slides in patients
    ]
    return add_manifest_columns(
        PATIENT_COLUMNS, [_build_patient_row(slides) for slides in patients], manifest_rows
    )


def _build_patient_row(slides: dict[str, Outcome]) -> Row:
    finished = [outcome for outcome in slides.values() if isinstance(outcome, Summary)]
    failed = [name for name, outcome in slides.items() if not isinstance(outcome, Summary)]
    warnings = [f"{name} failed, and is in no figure." for name in failed]
    warnings += [
        f"{a} is an exact copy of {b}; both count."
        for a, b in find_duplicate_slides(slides).items()
    ]
    warnings += [
        f"{outcome.slide} is a result of format 1, which has no call and no pieces."
        for outcome in finished
        if outcome.areas_of == "tiles"
    ]
    warnings += [
        f"Only a region of {outcome.slide} was scored." for outcome in finished if outcome.has_roi
    ]
    slide_labels = [outcome.slide_call for outcome in finished]
    row: Row = {
        "patient_call": aggregate_slide_labels([*slide_labels, *(None for _ in failed)]),
        "malignant_slides": slide_labels.count("malignant") if any(slide_labels) else None,
        "patient": join_unique(outcome.patient for outcome in slides.values()),
        "site": join_unique(outcome.site for outcome in slides.values()),
        "slides": len(slides),
        "slides_failed": len(failed),
        "slide_names": join_unique(slides),
        "warnings": " ".join(warnings) or None,
    }
    return row | (_aggregate_metrics(finished) if finished else {})


def _aggregate_metrics(slides: list[Summary]) -> Row:
    scored = [slide for slide in slides if slide.scored_mm2]
    with_roi = [slide for slide in slides if slide.has_roi]
    row = {field: _aggregate_field(sum, field, slides) for field in _SUMMED_FIELDS}
    row |= {field: _aggregate_field(sum, field, scored) for field in _SUMMED_WHERE_SCORED}
    return row | {
        "patient_score": _aggregate_field(max, "slide_score", scored),
        "malignant_fraction": row["malignant_mm2"] / row["scored_mm2"] if scored else None,
        "outside_roi_mm2": _aggregate_field(sum, "outside_roi_mm2", with_roi),
        "malignant_regions": sum(slide.regions.malignant for slide in slides),
        "largest_malignant_mm2": max(slide.regions.largest_malignant_mm2 for slide in slides),
        "largest_malignant_mm": _aggregate_field(max, "largest_malignant_mm", slides),
    }


def _aggregate_field(
    aggregate: Callable[[list[Any]], Any], field: str, slides: list[Summary]
) -> Any:
    """Aggregate `field`, or return None if any slide lacks it, as results in format 1 may."""
    values = [getattr(slide, field) for slide in slides]
    return aggregate(values) if values and None not in values else None
