"""Expert review of heatmaps in Label Studio, following the protocol of Fomina et al. (2022).

Tiles are sampled from results and written as tasks, and the exported answers are scored.
"""

import itertools
import logging
import math
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from explain.methods.attribution import ATTRIBUTION_TITLE, to_display_attribution
from models.devices import count_cpus
from models.errors import format_validation_error
from models.tables import read_table
from models.threads import prefetch_map
from slidemaps.analysis.tile_table import TileTable
from slidemaps.api import SlideResult, open_results
from slidemaps.output_directory import OutputDirectory, write_csv, write_json
from slidemaps.rendering.layers import ATTRIBUTION_LIMIT_LABELS
from slidemaps.rendering.styles import (
    ATTRIBUTION_COLORMAP,
    HEATMAP_COLORMAP,
    Colormap,
    blend_heatmap,
    encode_image,
)
from slidemaps.results import layout
from slidemaps.results.map_store import ATTRIBUTION
from slidemaps.results.source_slide import open_source_slide
from slidemaps.results.tile_store import TileStore, open_tile_store
from wsi.errors import SlideError
from wsi.geometry import Pixels
from wsi.slide import Slide

log = logging.getLogger(__name__)

KEY_FILE = "key.csv"
KEY_COLUMNS = ["item", "model", "method", "label", "p_malignant", "slide", "x", "y"]
IMAGE_DIRECTORY = "images"
CONFIG_FILE = "labelling-config.xml"
ANSWER_FIELD, YES, NO = "verdict", "Yes", "No"

LABELING_CONFIG = f"""<View>
  <Header value="$question"/>
  <View style="display: flex; gap: 12px">
    <View style="flex: 1"><Image name="tile" value="$tile" maxWidth="100%"/></View>
    <View style="flex: 1"><Image name="heatmap" value="$heatmap" maxWidth="100%"/></View>
  </View>
  <Choices name="{ANSWER_FIELD}" toName="heatmap" choice="single" required="true" showInline="true">
    <Choice value="{YES}" hotkey="y"/>
    <Choice value="{NO}" hotkey="n"/>
  </Choices>
</View>
"""

_IMAGE_SIDE_PX = 384

_SCORES_FILE = "scores.json"
_MAX_EXPORT_BYTES = 256_000_000
_Z_95 = statistics.NormalDist().inv_cdf(0.975)

# By item and then by rater: yes, no, or None for skipped.
Answers = dict[str, dict[str, bool | None]]
"""By item and then by rater: yes, no, or None for skipped."""


class _Heatmap(NamedTuple):
    """A heatmap under review: one model's Grad-CAM or Rollout, or the ensemble's attribution."""

    name: str  # in key.csv, in the scores and in the task file's name
    identity: str
    method: str
    title: str
    model: int | None  # the model's index, or None for the ensemble


class _ReviewItem(NamedTuple):
    sort_key: float  # random, so the lowest keys are a uniform sample of the cohort
    slide: str
    heatmap: _Heatmap
    label: str
    p_malignant: float
    row: int
    column: int

    @property
    def name(self) -> str:
        """An opaque id, so that an image's URL does not reveal the model."""
        return layout.hash_text(
            repr((*self[:2], self.heatmap.identity, self.heatmap.name, *self[3:])), 16
        )


def _build_task_data(item: _ReviewItem, blind: bool) -> dict[str, str]:
    color, note = "highlighted", "" if blind else f" ({item.heatmap.title})"
    if item.heatmap.method == ATTRIBUTION and not blind:
        color = "yellow to red" if item.label == "malignant" else "blue"
        low, high = ATTRIBUTION_LIMIT_LABELS
        note = f" ({ATTRIBUTION_TITLE}, from {low} in deep blue to {high} of malignancy in red)"
    return {
        "item": item.name,
        "question": f"Do most of the {color} areas belong to {item.label} tissue?{note}",
        **{
            name: f"/data/local-files/?d={IMAGE_DIRECTORY}/{item.name}-{name}.png"
            for name in ("tile", "heatmap")
        },
    }


def export_tasks(
    results: Path,
    directory: Path,
    count: int,
    labels: Sequence[str],
    blind: bool,
    seed: int,
    slide_directory: Path | None,
) -> list[Path]:
    """Sample `count` tiles per heatmap and predicted label, and return the task files."""
    if directory.exists() and any(directory.iterdir()):
        raise SlideError(
            f"{directory} is not empty; a review's answers need its key, so choose another"
        )
    finished = {
        result.name: result for result in open_results(results) if result.status != "failed"
    }
    items = _sample_items(list(finished.values()), count, labels, seed)

    by_slide = defaultdict(list)
    for item in items:
        by_slide[item.slide].append(item)
    (directory / IMAGE_DIRECTORY).mkdir(parents=True)
    try:
        key_rows = [
            row
            for n, slide_items in by_slide.items()
            for row in _write_item_images(
                finished[n], slide_items, directory, slide_directory, blind
            )
        ]
    except BaseException:
        shutil.rmtree(directory / IMAGE_DIRECTORY)
        raise
    write_csv(directory / KEY_FILE, KEY_COLUMNS, key_rows)
    (directory / CONFIG_FILE).write_text(LABELING_CONFIG, encoding="utf-8")

    projects = defaultdict(list)
    for item in sorted(items, key=lambda item: item.name):
        file_name = "tasks.json" if blind else f"tasks-{item.heatmap.name}.json"
        projects[directory / file_name].append({"data": _build_task_data(item, blind)})
    for path, tasks in projects.items():
        write_json(path, tasks)
    return sorted(
        projects, key=lambda path: (not path.name.startswith(f"tasks-{ATTRIBUTION}"), path)
    )


def _list_heatmaps(store: TileStore) -> list[_Heatmap]:
    """List the heatmaps. Attribution is last, so that a seed samples the same tiles without it."""
    models, heatmaps = store.record.models, []
    for index in store.ensemble.heatmap_indices:
        model = models[index]
        heatmaps.append(
            _Heatmap(model.name, model.identity, model.heatmap.method, model.title, index)
        )
    if store.has_attribution:
        name = "-".join([ATTRIBUTION, *(model.name for model in models)])
        identity = " ".join(model.identity for model in models)
        heatmaps.append(_Heatmap(name, identity, ATTRIBUTION, ATTRIBUTION_TITLE, None))
    return heatmaps


def _sample_items(
    results: list[SlideResult], count: int, labels: Sequence[str], seed: int
) -> list[_ReviewItem]:
    reservoirs: dict[tuple[str, str], list[_ReviewItem]] = defaultdict(list)
    identities: dict[str, str] = {}
    for result in results:
        store = open_tile_store(result.directory / layout.TILE_STORE)
        table = TileTable(store, result.finished_summary.threshold)
        rng = np.random.default_rng([seed, int(layout.hash_text(result.name), 16)])
        for heatmap in _list_heatmaps(store):
            if identities.setdefault(heatmap.name, heatmap.identity) != heatmap.identity:
                raise SlideError(
                    f"two different models are named {heatmap.name}; review separately"
                )
            p_malignant = (
                table.p_malignant if heatmap.model is None else table.p_by_model[:, heatmap.model]
            )
            sort_keys = rng.random(len(p_malignant))
            is_malignant = store.ensemble.is_malignant(p_malignant, table.threshold)
            for label in set(labels):
                tiles = np.flatnonzero(table.is_scored & (is_malignant == (label == "malignant")))
                sampled = [
                    _ReviewItem(
                        float(sort_keys[t]), result.name, heatmap, label, float(p_malignant[t]),
                        int(table.rows[t]), int(table.columns[t]),
                    )
                    for t in tiles[np.argsort(sort_keys[tiles])[:count]]
                ]  # fmt: skip
                group = heatmap.name, label
                reservoirs[group] = sorted(reservoirs[group] + sampled)[:count]
    if not any(reservoirs.values()):
        raise SlideError(f"these results have no {' or '.join(labels)} tile with a heatmap")
    for (name, label), items in sorted(reservoirs.items()):
        if len(items) < count:
            log.warning("Only %d tiles are called %s for %s.", len(items), label, name)
    return [item for _, items in sorted(reservoirs.items()) for item in items]


def _write_item_images(
    result: SlideResult,
    items: list[_ReviewItem],
    directory: Path,
    slide_directory: Path | None,
    blind: bool,
) -> list[list[object]]:
    """Write each item's tile and heatmap images, and return the items' rows of key.csv."""
    store = open_tile_store(result.directory / layout.TILE_STORE)
    rows, columns = np.array([(item.row, item.column) for item in items]).T
    boxes = store.grid.get_boxes(rows, columns)
    heatmaps = _compute_display_heatmaps(store, items, blind)

    def write_images(indexed_tile: tuple[int, Pixels]) -> list[object]:
        index, tile = indexed_tile
        item = items[index]
        for name, image in (("tile", tile), ("heatmap", blend_heatmap(tile, *heatmaps[index]))):
            path = directory / IMAGE_DIRECTORY / f"{item.name}-{name}.png"
            path.write_bytes(encode_image(image, ".png"))
        prediction = [item.label, round(item.p_malignant, 6)]
        location = [item.slide, *boxes[index, :2].tolist()]
        return [item.name, item.heatmap.name, item.heatmap.method, *prediction, *location]

    with open_source_slide(store, result.name, slide_directory) as slide:
        tiles = (_read_tile(slide, box) for box in boxes)
        return list(prefetch_map(write_images, enumerate(tiles), count_cpus()))


def _read_tile(slide: Slide, box: np.ndarray) -> Pixels:
    """Read from the slide itself, whose resolution is often higher than the model's input."""
    [tile], [is_readable] = slide.read_boxes(box[None], _IMAGE_SIDE_PX)
    if not is_readable:
        raise SlideError(f"{slide.path} can no longer be decoded; copy it again")
    return tile


def _compute_display_heatmaps(
    store: TileStore, items: list[_ReviewItem], blind: bool
) -> list[tuple[np.ndarray, Colormap]]:
    """Return each item's heatmap and colormap.

    Two colours would reveal the attribution, so if `blind`, it shows only the label's sign.
    """
    rows, columns = np.array([(item.row, item.column) for item in items]).T
    maps = {
        model: store.gather_attribution(rows, columns)
        if model is None
        else store.gather_heatmaps(model, rows, columns)
        for model in {item.heatmap.model for item in items}
    }
    heatmaps = []
    for index, item in enumerate(items):
        model, is_malignant = item.heatmap.model, item.label == "malignant"
        values, colormap = maps[model][index], HEATMAP_COLORMAP
        if model is not None:
            values = store.ensemble.to_display_heatmap(model, values, is_positive=is_malignant)
        elif blind:
            values = to_display_attribution(values if is_malignant else -values)
        else:
            values, colormap = to_display_attribution(values), ATTRIBUTION_COLORMAP
        heatmaps.append((values, colormap))
    return heatmaps


class _Annotation(BaseModel):
    result: list[dict[str, Any]] = []
    was_cancelled: bool = False
    completed_by: int | str | dict[str, Any] | None = None
    created_at: str | None = None
    updated_at: str | None = None
    unique_id: str | None = None

    @property
    def rater(self) -> str:
        user = self.completed_by
        return str(user.get("email") or user.get("id") if isinstance(user, dict) else user)

    @property
    def has_numbered_rater(self) -> bool:
        """Whether the rater is just a number, which is unique only on one Label Studio server."""
        return self.rater.isdigit() or self.rater == "None"

    @property
    def origin(self) -> str:
        """An id of this answer that is the same in every export, even after an edit."""
        return self.unique_id or self.created_at or self.model_dump_json()

    @property
    def is_yes(self) -> bool | None:
        for part in [] if self.was_cancelled else self.result:
            if part.get("from_name") == ANSWER_FIELD:
                for choice in (YES, NO):
                    if part.get("value") == {"choices": [choice]}:
                        return choice == YES
                raise ValueError(f"an answer is neither {YES} nor {NO}")
        return None


class _TaskData(BaseModel):
    item: str


class _Task(BaseModel):
    data: _TaskData
    annotations: list[_Annotation] = []


class _Answer(NamedTuple):
    item: str
    annotation: _Annotation
    is_yes: bool | None


def score_answers(review: Path, exports: list[Path]) -> dict[str, Any]:
    """Join Label Studio's JSON exports with a review's key; write and return `scores.json`."""
    directory = OutputDirectory(review)
    directory.require_free([_SCORES_FILE], exports, signatures={_SCORES_FILE: '"groups"'})
    columns = dict.fromkeys(KEY_COLUMNS, ())
    groups = defaultdict(list)
    for row in read_table(review / KEY_FILE, columns, ["item", "model", "label"]):
        groups[row.get_required("model"), row.get_required("label")].append(
            row.get_required("item")
        )
    answers = _read_answers(exports, set(itertools.chain(*groups.values())))
    scores = {
        "format_version": 1,
        "groups": [
            {"model": model, "label": label}
            | _summarize_group([answers.get(item, {}) for item in items])
            for (model, label), items in sorted(groups.items())
        ],
        "agreement": _compute_rater_agreement(answers),
    }
    with directory.write(_SCORES_FILE) as path:
        write_json(path, scores)
    return scores


def _read_export(path: Path, known_items: set[str]) -> list[_Answer]:
    if path.stat().st_size > _MAX_EXPORT_BYTES:
        raise SlideError(f"{path} is over the limit of {_MAX_EXPORT_BYTES:,} bytes")
    try:
        tasks = TypeAdapter(list[_Task]).validate_json(path.read_text("utf-8-sig"))
        if any(task.data.item not in known_items for task in tasks):
            raise SlideError(f"{path} holds tasks of another review; pass its directory")
        return [
            _Answer(task.data.item, annotation, annotation.is_yes)
            for task in tasks
            for annotation in task.annotations
        ]
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise SlideError(
            f"{path} is no export of this review ({cause}); export it as JSON, not JSON-MIN"
        ) from error


def _identify_raters(exports: dict[Path, list[_Answer]]) -> Iterator[tuple[str, _Answer]]:
    """Yield each answer with its rater, distinguishing users of different exports.

    The same user number in two exports is two raters if both answered a task independently. A
    repeated export has the same answers, and an export of another project has other tasks.
    """
    raters_by_user: dict[str, list[tuple[str, dict[str, set[str]]]]] = defaultdict(list)
    for path, answers in exports.items():
        by_user = defaultdict(list)
        for answer in answers:
            by_user[answer.annotation.rater].append(answer)
        for user, user_answers in by_user.items():
            origins = defaultdict(set)
            for answer in user_answers:
                origins[answer.item].add(answer.annotation.origin)
            is_numbered = user_answers[0].annotation.has_numbered_rater
            matches = (
                p
                for p in raters_by_user[user]
                if not is_numbered or _has_same_origins(p[1], origins)
            )
            if (rater := next(matches, None)) is None:
                rater = (f"{user} in {path}" if raters_by_user[user] else user, {})
                raters_by_user[user].append(rater)
            rater[1].update(origins)
            yield from ((rater[0], answer) for answer in user_answers)


def _has_same_origins(first: dict[str, set[str]], second: dict[str, set[str]]) -> bool:
    """Return whether every task in both mappings has an answer of the same origin in each."""
    return all(first[item] & second[item] for item in first.keys() & second.keys())


def _read_answers(paths: list[Path], known_items: set[str]) -> Answers:
    exports = {
        path: _read_export(path, known_items) for path in {p.resolve(): p for p in paths}.values()
    }
    dated = [
        (answer.annotation.updated_at or "", answer.item, rater, answer.is_yes)
        for rater, answer in _identify_raters(exports)
    ]
    answers: Answers = defaultdict(dict)
    # A rater's last answer counts, and a skip never overrides an answer.
    for _, item, rater, is_yes in sorted(dated, key=lambda entry: (entry[3] is not None, entry[0])):
        answers[item][rater] = is_yes
    return answers


def _summarize_group(items: list[dict[str, bool | None]]) -> dict[str, Any]:
    """Summarize tasks. Each counts once, because its raters' answers are not independent."""
    answered = [votes for item in items if (votes := [v for v in item.values() if v is not None])]
    raters = sorted({rater for item in items for rater in item})
    return {
        "tasks": len(items),
        "skipped": sum(map(bool, items)) - len(answered),
        "unanswered": sum(not item for item in items),
        **_summarize_votes([statistics.mean(votes) for votes in answered]),
        "raters": {
            rater: _summarize_votes(
                [vote for item in items if (vote := item.get(rater)) is not None]
            )
            | {"skipped": sum(item.get(rater, True) is None for item in items)}
            for rater in raters
        },
    }


def _summarize_votes(votes: list[Any]) -> dict[str, Any]:
    fraction = sum(votes) / len(votes) if votes else None
    interval = None if fraction is None else compute_wilson_interval(fraction, len(votes))
    return {"answered": len(votes), "yes_share": fraction, "wilson_95": interval}


def compute_wilson_interval(fraction: float, count: int) -> list[float]:
    """Compute the 95% Wilson interval. Libraries need integer counts, unlike split votes."""
    correction = _Z_95**2 / count
    half_width = math.sqrt(correction * fraction * (1 - fraction) + correction**2 / 4)
    return [
        min(1, max(0, (fraction + correction / 2 + offset) / (1 + correction)))
        for offset in (-half_width, half_width)
    ]


def _compute_rater_agreement(answers: Answers) -> list[dict[str, Any]]:
    """Compute the fraction of equal answers and Cohen's kappa for each pair of raters."""
    votes_by_pair = defaultdict(list)
    for item in answers.values():
        votes = sorted((rater, vote) for rater, vote in item.items() if vote is not None)
        for (first, a), (second, b) in itertools.combinations(votes, 2):
            votes_by_pair[first, second].append((a, b))
    agreements = []
    for raters, pairs in sorted(votes_by_pair.items()):
        equal = statistics.fmean(a == b for a, b in pairs)
        yes_a, yes_b = map(statistics.fmean, zip(*pairs, strict=True))
        chance = yes_a * yes_b + (1 - yes_a) * (1 - yes_b)
        kappa = (equal - chance) / (1 - chance) if chance < 1 else None
        agreements.append(
            {"raters": list(raters), "tasks": len(pairs), "equal": equal, "kappa": kappa}
        )
    return agreements
