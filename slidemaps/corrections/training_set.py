"""The training set for fine-tuning: labeled samples, and the stored tiles that they refer to.

Large annotations are subsampled, which bounds the size of the fit.
"""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely
from numpy.typing import NDArray

from explain.ensemble import Ensemble, Probabilities
from models.bundle.card import ModelCard
from models.bundle.class_labels import ClassLabelMapping, get_class_labels
from models.bundle.loader import Bundle
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import load_reference_embeddings
from models.data.datasets import LabeledImage
from models.errors import ModelError
from models.finetuning.head import Head, read_head
from models.finetuning.samples import LabeledSample
from slidemaps.analysis.tile_table import TileTable
from slidemaps.api import SlideResult
from slidemaps.results import layout
from slidemaps.results.summary import ModelRecord
from slidemaps.results.tile_store import open_tile_store
from wsi.errors import SlideError
from wsi.geometry import BoxesPx

log = logging.getLogger(__name__)

_TOTAL_TILES = 24_000
_MIN_TILES, _MAX_TILES = 16, 2048
_TOP_FRACTION = 0.25

TileIndices = NDArray[np.intp]
"""Indices into a slide's scored tiles."""


def merge_model_labels(
    label_mapping: ClassLabelMapping, bundles: Sequence[Bundle]
) -> ClassLabelMapping:
    """Add the labels in the models' cards, and raise if the user's labels contradict them."""
    declared = {name: label for b in bundles for name, label in get_class_labels(b.card).items()}
    for name, label in declared.items():
        if (explicit := label_mapping.get_explicit_label(name)) not in (None, label):
            raise ModelError(f"--{explicit} names {name!r}, which the model counts as {label}")
    additions = {n: label for n, label in declared.items() if label_mapping.get_label(n) != label}
    return ClassLabelMapping(
        [*label_mapping.malignant, *(name for name in additions if additions[name] == "malignant")],
        [*label_mapping.benign, *(name for name in additions if additions[name] == "benign")],
    )


def compute_tile_budget(source_count: int) -> int:
    """Return the number of tiles per slide or image."""
    return min(_MAX_TILES, max(_MIN_TILES, _TOTAL_TILES // max(1, source_count)))


def sample_indices(count: int, tile_budget: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:tile_budget])


def sample_top_and_random(p_malignant: Floats, tile_budget: int) -> np.ndarray:
    """Sample a bag, always including its top tiles: the false positives or the small tumor."""
    ranked = np.argsort(-p_malignant, kind="stable")
    top, rest = np.split(ranked, [min(len(ranked), int(_TOP_FRACTION * tile_budget))])
    return np.sort(np.concatenate([top, rest[sample_indices(len(rest), tile_budget - len(top))]]))


_FIELD_TOLERANCE = 0.05
_CHUNK_SIZE = 50_000


class StoredSlide:
    def __init__(self, result: SlideResult, bundles: Sequence[Bundle]) -> None:
        self.name, self.directory, self.summary = (
            result.name,
            result.directory,
            result.finished_summary,
        )
        self.store = open_tile_store(result.directory / layout.TILE_STORE)
        self.store.require_embeddings(self.name)
        self.grid = self.store.grid
        self._model_indices = [self._find_model_index(bundle.card) for bundle in bundles]
        # The models that produced the stored logits; they may be fine-tuned variants of `bundles`.
        self.records = [self.store.record.models[model] for model in self._model_indices]
        self.table = table = TileTable(self.store, self.summary.threshold)
        self._cached_embeddings: list[Floats] | None = None
        self._rows, self._columns = table.rows[table.is_scored], table.columns[table.is_scored]
        self.boxes, self.p_malignant = (
            table.boxes[table.is_scored],
            table.p_malignant[table.is_scored],
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def _find_model_index(self, card: ModelCard) -> int:
        models = self.store.record.models
        field_um = self.grid.tile.width * self.grid.spacing.x
        is_same_view = math.isclose(field_um, card.field_um or 0, rel_tol=_FIELD_TOLERANCE)
        compatible = [
            i
            for i, m in enumerate(models)
            if is_same_view and get_encoder_hash(m) == get_encoder_hash(card)
        ]
        if not compatible:
            raise SlideError(
                f"{self.name} was mapped by {' and '.join(model.name for model in models)}, so its "
                f"embeddings are not those of {card.name}; give the model that mapped it with "
                "--model, or run the slide again"
            )
        return min(compatible, key=lambda i: models[i].weights_sha256 != card.weights_sha256)

    @functools.cached_property
    def tile_index(self) -> shapely.STRtree:
        return build_box_index(self.boxes)

    def cache_embeddings(self) -> None:
        """Load all embeddings into memory, for a slide that is rescored repeatedly."""
        if self._cached_embeddings is None:
            self._cached_embeddings = self.read_embeddings(np.arange(len(self)))

    def read_embeddings(self, tiles: TileIndices) -> list[Floats]:
        """Return one array of shape (tile, feature) per model."""
        if self._cached_embeddings is not None:
            return [values[tiles] for values in self._cached_embeddings]
        rows, columns = self._rows[tiles], self._columns[tiles]
        by_model = [
            self.store.gather_embeddings(model, rows, columns) for model in self._model_indices
        ]
        if any(np.isnan(values[:, 0]).any() for values in by_model):  # as zarr reads a lost chunk
            raise SlideError(
                f"{self.store.directory} is damaged; run the slide again with --overwrite"
            )
        return by_model

    def rescore(self, *ensembles: Sequence[Head]) -> list[TileTable]:
        """Return a tile table for each ensemble of heads, reading the embeddings once."""
        parts = []
        for tiles in np.array_split(np.arange(len(self)), 1 + len(self) // _CHUNK_SIZE):
            embeddings = [values.astype(np.float32) for values in self.read_embeddings(tiles)]
            parts.append([predict_with_heads(heads, embeddings) for heads in ensembles])
        return list(map(self._build_table, ensembles, zip(*parts, strict=True)))

    def _build_table(self, heads: Sequence[Head], parts: Sequence[Probabilities]) -> TileTable:
        def expand_rows(*chunks: Floats) -> Floats:
            values = np.full((len(self.table.boxes), *chunks[0].shape[1:]), np.nan, np.float32)
            values[self.table.is_scored] = np.concatenate(chunks)
            return values

        pairs = zip(heads, self.records, strict=True)
        return self.table.copy_with(
            models=[ModelRecord.from_card(head.card, record.name) for head, record in pairs],
            probabilities=Probabilities(*map(expand_rows, *parts)),
        )

    def read_logits(self, tiles: TileIndices) -> list[Floats]:
        rows, columns = self._rows[tiles], self._columns[tiles]
        return [self.store.gather_logits(model, rows, columns) for model in self._model_indices]

    def read_ood_scores(self) -> Floats:
        """Return an array of shape (tile, model)."""
        return self.store.read_ood_scores()[self._rows, self._columns][:, self._model_indices]

    @functools.cached_property
    def tissue_fractions(self) -> Floats:
        """The fraction of each tile's area that is tissue."""
        areas, corners = self.store.read_tissue_areas(), self.boxes[:, :2]
        return areas.measure_boxes_mm2(corners, corners + self.boxes[:, 2:]) / self._tile_mm2

    @property
    def step_mm2(self) -> float:
        """The area that one tile stands for, which is less than its own where tiles overlap."""
        return self._tile_mm2 * (1 - self.grid.overlap) ** 2

    @property
    def _tile_mm2(self) -> float:
        return math.prod(self.grid.tile) * math.prod(self.grid.spacing) / 1e6


def predict_with_heads(heads: Sequence[Head], embeddings: Sequence[Floats]) -> Probabilities:
    logits = [head.compute_logits(values) for head, values in zip(heads, embeddings, strict=True)]
    return Ensemble([head.card for head in heads]).compute_probabilities(logits)


def build_box_index(boxes: BoxesPx) -> shapely.STRtree:
    x, y, width, height = boxes.T
    return shapely.STRtree(shapely.box(x, y, x + width, y + height))


def get_encoder_hash(model: ModelCard | ModelRecord) -> str:
    return model.encoder_sha256 or model.weights_sha256


@dataclass
class TrainingSet:
    bundles: Sequence[Bundle]
    samples: list[LabeledSample] = field(default_factory=list)
    # Every slide, with its labeled tiles, which are excluded from suggestions.
    slides: list[tuple[SlideResult, TileIndices]] = field(default_factory=list)
    source_images: list[LabeledImage] = field(default_factory=list)  # slides too
    # Embeddings by unlabeled slide and model: the fallback for a model without references.
    unlabeled: list[Sequence[Floats]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    logs_warnings: bool = True
    checked_heads: dict[int, Head] = field(default_factory=dict)  # by model

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            if self.logs_warnings:
                log.warning("%s", warning)

    def extend(self, other: "TrainingSet") -> None:
        self.samples += other.samples
        self.slides += other.slides
        self.source_images += other.source_images
        self.unlabeled += other.unlabeled
        self.checked_heads = other.checked_heads | self.checked_heads
        for warning in other.warnings:
            self.warn(warning)

    @property
    def has_samples(self) -> bool:
        return any(sample.kind != "unchanged" for sample in self.samples)

    @property
    def needs_fallback_references(self) -> bool:
        return not all(bundle.card.familiarity for bundle in self.bundles)

    @property
    def has_checked_heads(self) -> bool:
        return len(self.checked_heads) == len(self.bundles)

    def check_head(self, model_index: int, embeddings: Floats, logits: Floats) -> None:
        """Identify a model's head from its own embeddings and logits of some tiles."""
        if model_index not in self.checked_heads:
            self.checked_heads[model_index] = read_head(
                self.bundles[model_index], embeddings, logits
            )

    def get_heads(self) -> list[Head]:
        """Return the heads. One without stored logits was verified by an earlier fine-tuning."""
        return [
            self.checked_heads.get(model_index)
            or read_head(bundle, self.samples[0].embeddings[model_index])
            for model_index, bundle in enumerate(self.bundles)
        ]

    def get_references(self) -> list[Floats]:
        by_model = []
        for model_index, bundle in enumerate(self.bundles):
            if (references := load_reference_embeddings(bundle)) is None:
                empty = self.samples[0].embeddings[model_index][:0]
                references = np.concatenate(
                    [empty, *(embeddings[model_index] for embeddings in self.unlabeled)]
                )
            by_model.append(references.astype(np.float32))
        return by_model
