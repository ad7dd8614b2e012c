"""Resolve the inputs of `teach`, and collect labeled samples from slide results.

Samples come from viewer corrections, annotations, edited regions and slide labels.
"""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.bundle.class_labels import LABELS, ClassLabelMapping, normalize_class_name
from models.bundle.reference_embeddings import MAX_REFERENCES
from models.data.datasets import LabeledImage, find_labeled_images, validate_images
from models.finetuning.samples import LabeledSample
from slidemaps.api import Results, SlideResult, resolve_results
from slidemaps.console import ProgressBar
from slidemaps.corrections.annotations import (
    SlideSelections,
    TileSelection,
    has_edited_regions,
    read_edits,
    read_selections,
)
from slidemaps.corrections.training_set import (
    StoredSlide,
    TileIndices,
    TrainingSet,
    compute_tile_budget,
    sample_indices,
    sample_top_and_random,
)
from slidemaps.errors import UsageError
from slidemaps.modeling.tile_labels import TileLabeler
from slidemaps.output_directory import PathLike, to_path
from slidemaps.pipeline.inputs import Source
from slidemaps.results import layout
from slidemaps.validation.ground_truth import Case, find_cases
from wsi.annotations import ANNOTATION_SUFFIXES, AnnotationNotFoundError
from wsi.errors import SlideError

log = logging.getLogger(__name__)

_MAX_TILES_PER_POLYGON = 256
_HEAD_CHECK_TILES = 64


class TileBudget(NamedTuple):
    """The maximum numbers of one slide's tiles that enter the fit."""

    labeled_tiles: int
    fallback_references: int

    @classmethod
    def from_counts(cls, slide_count: int, labeled_slide_count: int) -> "TileBudget":
        return cls(
            compute_tile_budget(labeled_slide_count), max(1, MAX_REFERENCES // max(1, slide_count))
        )


def has_label_sources(case: Case) -> bool:
    """Return whether the slide may yield samples, without opening its stores."""
    directory = case.result.directory
    has_edits = (directory / layout.CORRECTIONS).exists() or has_edited_regions(directory)
    return bool(case.ground_truth or has_edits or find_case_annotations(case))


def find_case_annotations(case: Case) -> Path | None:
    try:
        return case.slide.resolve_annotation_file()
    except AnnotationNotFoundError:
        return None  # not every slide need be annotated


def collect_slides(
    training_set: TrainingSet,
    cases: Sequence[Case],
    labeling: TileLabeler,
    keep_classes: bool,
    progress: bool,
) -> None:
    tile_budget = TileBudget.from_counts(len(cases), sum(map(has_label_sources, cases)))
    with ProgressBar("slides", progress) as bar:
        for done, case in enumerate(cases, 1):
            if case.result.status == "failed":
                training_set.warn(f"{case.result.name} is left out, since its run failed.")
            else:
                slide = StoredSlide(case.result, training_set.bundles)
                collect_slide(training_set, slide, case, labeling, tile_budget, keep_classes)
            bar.update(done, len(cases), "Reading marks")


def _check_models(training_set: TrainingSet, slide: StoredSlide) -> None:
    tiles = np.arange(min(len(slide), _HEAD_CHECK_TILES))
    for model, (bundle, record) in enumerate(zip(training_set.bundles, slide.records, strict=True)):
        if record.weights_sha256 != bundle.card.weights_sha256:
            if record.encoder_sha256 and not bundle.card.encoder_sha256:
                training_set.warn(
                    f"Some slides were mapped by {record.name}, but teaching starts again from "
                    f"{bundle.card.name}; to keep what was taught before, give that with --model."
                )
        elif not training_set.has_checked_heads:
            training_set.check_head(
                model, slide.read_embeddings(tiles)[model], slide.read_logits(tiles)[model]
            )


def collect_slide(
    training_set: TrainingSet,
    slide: StoredSlide,
    case: Case,
    labeling: TileLabeler,
    tile_budget: TileBudget,
    keep_classes: bool = False,
) -> None:
    if not len(slide):
        training_set.warn(f"{slide.name} is left out, since none of it was scored.")
        return
    _check_models(training_set, slide)
    parsed = _read_annotated(slide, case, labeling)
    parsed.extend(_apply_slide_label(slide, case, parsed.selections))
    if keep_classes:
        parsed.selections = [_inherit_slide_class(s, case) for s in parsed.selections]
    for warning in parsed.warnings:
        training_set.warn(f"{slide.name}: {warning}.")
    is_labeled = np.zeros(len(slide), bool)
    for selection in parsed.selections:
        is_malignant_bag = selection.kind == "slide" and selection.label == "malignant"
        is_labeled[selection.tiles] |= not (is_malignant_bag or selection.kind == "unchanged")
    training_set.slides.append((case.result, np.flatnonzero(is_labeled)))
    if parsed.selections:
        training_set.samples += _load_samples(
            slide, parsed.selections, case.group, tile_budget.labeled_tiles
        )
        training_set.source_images.append(_to_labeled_image(slide, case))
    elif training_set.needs_fallback_references:
        training_set.unlabeled.append(
            slide.read_embeddings(sample_indices(len(slide), tile_budget.fallback_references))
        )


def _read_annotated(slide: StoredSlide, case: Case, labeling: TileLabeler) -> SlideSelections:
    """Read annotated tiles. Corrections override annotations, which override edited regions."""
    files = [read_selections(slide, path, labeling) for path in _list_annotation_files(slide, case)]
    files.append(read_edits(slide, labeling))
    parsed = SlideSelections(warnings=list(dict.fromkeys(w for f in files for w in f.warnings)))
    # Polygons override the edits in their file, and predictions never override a label.
    order = [*product(files, ("outline", "edit")), *product(files, ("unchanged",))]
    is_taken = np.zeros(len(slide), bool)
    for file, kind in order:
        if kind == "unchanged" and not parsed.selections:
            break
        group = [selection for selection in file.selections if selection.kind == kind]
        free = (replace(s, tiles=s.tiles[~is_taken[s.tiles]]) for s in group)
        parsed.selections += [selection for selection in free if len(selection.tiles)]
        for selection in group:
            is_taken[selection.tiles] = True
    return parsed


def _list_annotation_files(slide: StoredSlide, case: Case) -> list[Path]:
    corrections = slide.directory / layout.CORRECTIONS
    files = [corrections] if corrections.exists() else []
    if annotation_file := find_case_annotations(case):
        case.slide.require_one_scan(len(slide.store.record.scenes), annotation_file)
        files.append(annotation_file)
    return files


def _apply_slide_label(
    slide: StoredSlide, case: Case, annotated: Sequence[TileSelection]
) -> SlideSelections:
    """Give the slide's label to its unannotated tiles, unless tumor is annotated."""
    if case.ground_truth is None:
        unknown = f"its label {case.label!r} is not used; give it with --malignant or --benign"
        return SlideSelections(warnings=[unknown] if case.label else [])
    explicit = [selection for selection in annotated if selection.kind != "unchanged"]
    if any(selection.label == "malignant" for selection in explicit):
        conflict = (
            "its label is benign, which contradicts its malignant marks; only the marks are used"
        )
        return SlideSelections(warnings=[conflict] if case.ground_truth == "benign" else [])
    is_unlabeled = np.ones(len(slide), bool)
    for selection in explicit:
        is_unlabeled[selection.tiles] = False
    if not is_unlabeled.any():
        conflict = "its label is malignant, which contradicts its marks: they call all of it benign"
        return SlideSelections(warnings=[conflict] if case.ground_truth == "malignant" else [])
    return SlideSelections(
        [TileSelection(np.flatnonzero(is_unlabeled), case.ground_truth, "slide")]
    )


def _inherit_slide_class(selection: TileSelection, case: Case) -> TileSelection:
    """Give the slide's class to a selection that has the slide's binary label and no class."""
    has_class = normalize_class_name(selection.class_name or selection.label) not in LABELS
    if has_class or selection.kind == "unchanged" or selection.label != case.ground_truth:
        return selection
    return replace(selection, class_name=case.label)


def _load_samples(
    slide: StoredSlide, selections: Sequence[TileSelection], group: str, tile_budget: int
) -> list[LabeledSample]:
    if any(selection.kind == "slide" and selection.label == "benign" for selection in selections):
        selections = [
            selection for selection in selections if selection.kind != "unchanged"
        ]  # superseded
    per_polygon = min(_MAX_TILES_PER_POLYGON, max(1, tile_budget // len(selections)))

    def select_tiles(selection: TileSelection) -> TileIndices:
        if selection.kind == "slide":
            return selection.tiles[
                sample_top_and_random(slide.p_malignant[selection.tiles], tile_budget)
            ]
        return selection.tiles[sample_indices(len(selection.tiles), per_polygon)]

    sampled_tiles = list(map(select_tiles, selections))
    ends = np.cumsum(list(map(len, sampled_tiles)))[:-1]
    by_model = [
        np.split(model_embeddings, ends)
        for model_embeddings in slide.read_embeddings(np.concatenate(sampled_tiles))
    ]
    return [
        LabeledSample(
            embeddings,
            selection.label,
            selection.kind,
            selection.class_name,
            group,
            _format_location(slide, selection),
        )
        for selection, *embeddings in zip(selections, *by_model, strict=True)
    ]


def _format_location(slide: StoredSlide, selection: TileSelection) -> str:
    """Format the location in QuPath's coordinates, in which the user annotated it."""
    if selection.kind in ("slide", "unchanged"):
        return slide.name
    box = slide.boxes[selection.tiles[len(selection.tiles) // 2]]
    x, y = box[:2] + box[2:] // 2 - slide.store.record.qupath_origin
    return f"{slide.name} at ({x}, {y})"


def _to_labeled_image(slide: StoredSlide, case: Case) -> LabeledImage:
    """Describe the slide for the training provenance."""
    metadata = slide.summary.provenance.slide
    return LabeledImage(
        Path(metadata.path),
        label=case.label or "",
        patient=case.slide.patient,
        slide=slide.summary.slide,
        digest=hashlib.sha256(metadata.fingerprint.encode()).hexdigest(),
        slide_fingerprint=metadata.fingerprint,
    )


@dataclass
class Sources:
    cases: list[Case] = field(default_factory=list)
    images: list[LabeledImage] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # which no output may replace


def find_sources(
    inputs: object,
    mpp: float | None,
    annotations: PathLike | None,
    manifest: "Source | None",
    uses_slide_labels: bool,
    label_mapping: ClassLabelMapping,
) -> Sources:
    is_collection = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Results)
    results: dict[Path, SlideResult] = {}
    sources = Sources(files=[manifest] if isinstance(manifest, Path) else [])
    for source in inputs if is_collection else [inputs]:  # type: ignore[attr-defined]
        if isinstance(source, Results | SlideResult) or _contains_results(to_path(source)):
            results |= {result.directory.resolve(): result for result in resolve_results(source)}
        else:
            sources.images += _find_images(Path(source), mpp)
            sources.files.append(Path(source))
    if results:
        sources.cases = _select_cases(list(results.values()), annotations, manifest, label_mapping)
    elif annotations is not None or manifest is not None:
        raise UsageError("--annotations and --manifest are for results, and none were given")
    if not uses_slide_labels:
        sources.cases = [replace(case, label=None, ground_truth=None) for case in sources.cases]
    sources.images = validate_images(sources.images)
    return sources


def _contains_results(path: Path) -> bool:
    return path.is_dir() and bool(
        layout.is_slide_result(path) or (path / layout.BATCHES).is_dir() or _has_stores(path)
    )


def _has_stores(directory: Path) -> bool:
    """Detect results copied without hidden files. It does not search recursively."""
    has_cohort = all(
        (directory / name).is_file() for name in (layout.COHORT_PAGE, layout.COHORT_TABLE)
    )
    return has_cohort or any(directory.glob(f"*/{layout.TILE_STORE}"))


def _find_images(path: Path, mpp: float | None) -> list[LabeledImage]:
    if not os.path.lexists(path):
        raise SlideError(f"{path} does not exist; give an output directory, or labelled images")
    if path.is_file() and path.name.lower().endswith(ANNOTATION_SUFFIXES):
        raise UsageError(
            f"{path} holds annotations; give the slide's results, and it with --annotations"
        )
    images = find_labeled_images(path, mpp)
    if test_count := sum(image.split == "test" for image in images):
        log.info("Left out the %d test images of %s.", test_count, path)
    return [replace(image, split="train") for image in images if image.split != "test"]


def _select_cases(
    results: list[SlideResult],
    annotations: PathLike | None,
    manifest: "Source | None",
    label_mapping: ClassLabelMapping,
) -> list[Case]:
    cases = find_cases(Results(results), annotations, manifest, label_mapping)
    if manifest is not None:  # the run's other slides may be those that will test the model
        cases = [case for case in cases if case.slide.is_in_manifest]
    if annotations is not None and not any(map(find_case_annotations, cases)):
        raise SlideError(
            f"no slide has a file in --annotations {annotations}; name each after its slide, as in "
            f"{cases[0].slide.path.stem}.geojson"
        )
    # Two runs may hold slides of one name, and the report must tell them apart.
    counts = Counter(case.result.name for case in cases)
    for number, case in enumerate(cases, 1):
        if counts[case.result.name] > 1:
            case.result.name = f"{number}/{case.result.name}"
    return cases
