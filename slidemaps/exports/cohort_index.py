"""Rebuild slides.csv, patients.csv and index.html from the summaries of the slides.

index.html lists the slides that need attention first.
"""

import logging
import os
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock
from natsort import natsorted, ns

from models.data.datasets import normalize_patient_id
from models.errors import format_list
from models.filesystem import create_lock
from slidemaps.exports.feature_directories import discard_stale_features
from slidemaps.exports.templating import write_page
from slidemaps.output_directory import WORK_DIRECTORY, OutputDirectory, write_csv
from slidemaps.results import cohort, layout, messages
from slidemaps.results.cohort import (
    PATIENT_COLUMNS,
    SLIDE_COLUMNS,
    build_slide_rows,
    describe_mixed_settings,
    find_atypical_settings,
    find_duplicate_slides,
)
from slidemaps.results.summary import Outcome, Summary

log = logging.getLogger(__name__)

_FAILED, _PARTIAL, _WARNED, _NORMAL = range(4)
_LABEL_SORT_KEYS = {"malignant": 3, "unsure": 2, "benign": 1}

_STAGING_PURPOSE = "cohort"
_FILE_SIGNATURES = {
    layout.COHORT_TABLE: ",".join(SLIDE_COLUMNS[:6]),
    layout.COHORT_PAGE: "· slidemaps</title>",
    layout.PATIENT_TABLE: ",".join(PATIENT_COLUMNS[:4]),
}


class _MetricCell(NamedTuple):
    text: str
    value: float | None = None  # the sort key


# Each column's heading and description.
_METRIC_COLUMNS = {
    "Score": "from 0 to 1, that of the slide's most suspicious spot, which decides its call",
    "Largest region, mm²": "the largest connected area that is called malignant",
    "Called malignant, mm²": "all the tissue that is called so, rightly or not",
    "Share": "that, as a share of the scored tissue",
    "Sure, mm²": "what is called malignant at probabilities that were reliable in validation",
    "Scored, mm²": "the tissue that has a label",
}


def write_index(path: Path, outcomes: Mapping[str, Outcome]) -> None:
    finished = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Summary)}
    atypical, duplicates = find_atypical_settings(finished), find_duplicate_slides(outcomes)
    names = natsorted(outcomes, alg=ns.IGNORECASE)
    rows = [
        _build_index_row(name, outcomes[name], atypical.get(name, []), duplicates.get(name))
        for name in names
    ]
    typical_summaries = [summary for name, summary in finished.items() if name not in atypical]
    statuses = Counter(outcome.status for outcome in outcomes.values())
    write_page(
        path,
        layout.COHORT_PAGE,
        status_counts=", ".join(
            f"{count:,} {status}" for status, count in sorted(statuses.items())
        ),
        warnings=describe_mixed_settings(outcomes.values()),
        typical=next(iter(typical_summaries or finished.values()), None),
        is_mixed=bool(atypical),
        columns=_METRIC_COLUMNS,
        has_patients=any(outcome.patient for outcome in outcomes.values()),
        rows=sorted(rows, key=lambda row: row["priority"]),
    )


def _build_index_row(
    name: str, outcome: Outcome, atypical: Sequence[str], duplicate_of: str | None
) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "patient": outcome.patient or "", "link": None}
    if not isinstance(outcome, Summary):
        failure = {"priority": _FAILED, "label": "failed", "label_order": "", "tags": []}
        return (
            row
            | failure
            | {"metrics": [_MetricCell("")] * len(_METRIC_COLUMNS), "warnings": [outcome.error]}
        )
    is_partial = outcome.status == "partial"
    tags = ["partial"] * is_partial + ["region only"] * outcome.has_roi + list(atypical)
    warnings = messages.collect_warnings(outcome) + [f"An exact copy of {duplicate_of}."] * bool(
        duplicate_of
    )
    if not outcome.scored_mm2:
        warnings.insert(0, f"{messages.format_slide_label(outcome)}.")
    return row | {
        "link": f"./{urllib.parse.quote(os.fsencode(name))}/{layout.REPORT}",
        "priority": _PARTIAL if is_partial else _WARNED if tags or warnings else _NORMAL,
        "label": outcome.slide_call or "none",
        "label_order": _LABEL_SORT_KEYS.get(outcome.slide_call or "", ""),
        "metrics": _format_metric_cells(outcome),
        "tags": tags,
        "warnings": warnings,
    }


def _format_metric_cells(summary: Summary) -> list[_MetricCell]:
    """Return a slide's cells, in the order of `_METRIC_COLUMNS`."""
    if not summary.scored_mm2:
        return [_MetricCell("–")] * len(_METRIC_COLUMNS)
    values = [
        ("{:.2f}".format, summary.slide_score),
        (messages.format_measurement, summary.regions.largest_malignant_mm2),
        (messages.format_measurement, summary.malignant_mm2),
        (messages.format_fraction, summary.malignant_fraction),
        (messages.format_measurement, summary.sure_malignant_mm2),
        (messages.format_measurement, summary.scored_mm2),
    ]
    return [
        _MetricCell("–" if value is None else formatter(value), value)
        for formatter, value in values
    ]


def reserve_cohort_table(
    output_directory: Path, inputs: Sequence[Path] = (), has_patients: bool = False
) -> None:
    """Raise if a cohort file would replace a file that slidemaps did not write."""
    directory = OutputDirectory(output_directory)
    names = [layout.COHORT_TABLE, layout.COHORT_PAGE]
    if (output_directory / layout.PATIENT_TABLE).exists() and (
        has_patients or _has_patients(layout.read_cohort_outcomes(output_directory).values())
    ):
        names.append(layout.PATIENT_TABLE)
    for name in names:
        directory.require_free([name], inputs, signatures={name: _FILE_SIGNATURES[name]})
    with _get_table_lock(output_directory):  # this also fails early on a file system without locks
        is_unrecorded = not directory.has_written(layout.COHORT_TABLE)
    if is_unrecorded and (output_directory / layout.COHORT_TABLE).exists():
        # Now, while an unedited table is reproducible.
        _record_format_1_table(directory)
        rebuild_cohort_table(output_directory)


def _record_format_1_table(directory: OutputDirectory) -> None:
    """Add the table as format 1 wrote it to the file manifest, so that it needs no backup."""
    _, rows = build_slide_rows(layout.read_cohort_outcomes(directory.path))
    columns = cohort.FORMAT_1_SLIDE_COLUMNS
    with directory.create_staging(_STAGING_PURPOSE) as staging_directory:
        path = staging_directory / layout.COHORT_TABLE
        write_csv(path, columns, ([row[column] for column in columns] for row in rows))
        directory.record(layout.COHORT_TABLE, path)


def _has_patients(outcomes: Iterable[Outcome]) -> bool:
    return any(outcome.patient for outcome in outcomes)


def _get_table_lock(output_directory: Path) -> BaseFileLock:
    return create_lock(output_directory / WORK_DIRECTORY / "table.lock")


def rebuild_cohort_table(output_directory: Path) -> dict[str, Outcome]:
    # The lock makes the last shard to finish also the last to write.
    with _get_table_lock(output_directory):
        directory = OutputDirectory(output_directory)
        outcomes = layout.read_cohort_outcomes(output_directory)
        discard_stale_features(directory, outcomes.keys())
        tables = {layout.COHORT_TABLE: build_slide_rows(outcomes)}
        if _has_patients(outcomes.values()):
            tables[layout.PATIENT_TABLE] = cohort.build_patient_rows(outcomes)
        else:
            directory.discard([layout.PATIENT_TABLE])
        # The next rebuild empties the staging directory, so a kill leaves no stray patient names.
        with directory.create_staging(_STAGING_PURPOSE) as staging_directory:
            for name, (columns, rows) in tables.items():
                write_csv(staging_directory / name, columns, (row.values() for row in rows))
            write_index(staging_directory / layout.COHORT_PAGE, outcomes)
            for name in (*tables, layout.COHORT_PAGE):
                directory.move_in(staging_directory / name, name)
    return outcomes


def finalize_cohort_table(output_directory: Path) -> None:
    """Rebuild the table, and warn of mixed settings, duplicates and similar patient names."""
    outcomes = rebuild_cohort_table(output_directory)
    for warning in describe_mixed_settings(outcomes.values()):
        log.warning("%s", warning)
    if duplicates := find_duplicate_slides(outcomes):
        pairs = [f"{name} of {first}" for name, first in duplicates.items()]
        log.warning("Some slides are exact copies; count each once: %s.", format_list(pairs))
    spellings = defaultdict(set)
    for patient in filter(None, (outcome.patient for outcome in outcomes.values())):
        spellings[normalize_patient_id(patient)].add(patient)
    if similar_names := [
        " and ".join(sorted(names)) for names in spellings.values() if len(names) > 1
    ]:
        log.warning(
            "These count as different patients in %s; if they are not, spell them alike: %s.",
            layout.PATIENT_TABLE, format_list(similar_names),
        )  # fmt: skip
