"""The tile store (tiles.zarr): the network outputs for each tile, and the ROI of the run.

Each chunk is one block, so only the task for that block writes it. The checksums have a section
for the plan, one per block, and one per cached image.
"""

import functools
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from explain.precision.rescoring import TileScores
from models.bundle.probabilities import Floats
from slidemaps.output_directory import write_text_atomically
from slidemaps.results import integrity
from slidemaps.results.integrity import RECORD_FILE, DamagedStoreError, StoreChecksums
from slidemaps.results.roi import write_roi
from slidemaps.results.run_record import RunRecord
from slidemaps.results.summary import RESULT_FORMAT_VERSION, Summary
from tiling.grid import Block, TileStatus, count_tiles_by_block
from tiling.measurements import TissueAreas
from wsi.annotations import Area
from wsi.errors import SlideError
from wsi.geometry import Mask, Pixels

Window = tuple[slice, slice]
CLOSE_UP_ARRAY = "close_up"
_PLAN_SECTION = "plan"
_PLAN_ARRAYS = ("planned", "tissue", "preview")
# Every other array of the store has one chunk per block.
_IMAGE_ARRAYS = ("pictured_tiles", "pictures", CLOSE_UP_ARRAY)
_FULL_WINDOW = np.s_[:, :]
_FLOAT16_MAX = np.finfo(np.float16).max


def open_tile_store(directory: Path) -> "TileStore":
    """Open a finished store. Raise `DamagedStoreError` unless it is complete and unchanged."""
    store = open_unverified_tile_store(directory)
    if not store.is_intact():
        raise DamagedStoreError(directory)
    return store


def open_unverified_tile_store(directory: Path) -> "TileStore":
    """Open a store that is being written or repaired, or whose scores will not be read."""
    try:
        fields = json.loads((directory / RECORD_FILE).read_bytes())
        if (version := fields["format_version"]) > RESULT_FORMAT_VERSION:
            raise SlideError(
                f"{directory} is in result format {version}; upgrade slidemaps to read it"
            )
        record = RunRecord.model_validate(fields)
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise DamagedStoreError(directory) from error
    return (_Format1Store if record.format_version == 1 else TileStore)(directory, record)


class TileStore:
    has_confidence = True

    def __init__(self, directory: Path, record: RunRecord) -> None:
        self.directory, self.record = directory, record
        self.grid, self.ensemble = record.source.grid, record.ensemble
        self.block_side = record.source.block_side
        self.get_array = functools.cache(functools.partial(_open_array, directory))
        self.checksums = StoreChecksums(directory)

    @staticmethod
    def exists(directory: Path) -> bool:
        return (directory / RECORD_FILE).is_file()

    @staticmethod
    def read_record_bytes(directory: Path) -> bytes:
        return (directory / RECORD_FILE).read_bytes()

    @staticmethod
    def is_same_run(first: Path, second: Path) -> bool:
        records = [directory / RECORD_FILE for directory in (first, second)]
        return all(map(Path.is_file, records)) and len(set(map(Path.read_bytes, records))) == 1

    @staticmethod
    def invalidate(directory: Path) -> None:
        (directory / RECORD_FILE).unlink(missing_ok=True)

    @classmethod
    def create(
        cls,
        directory: Path,
        record: RunRecord,
        planned: NDArray[np.uint8],
        tissue: Mask,
        preview: Pixels,
        embedding_sizes: list[int],
        roi: Sequence[Area] = (),
    ) -> "TileStore":
        root = zarr.open_group(zarr.storage.LocalStore(directory), mode="w", zarr_format=2)
        side, models = record.source.block_side, root.create_group("models")

        def add_array(group: Any, name: str, dtype: str, *tile_shape: int) -> None:
            group.create_array(
                name,
                shape=(*planned.shape, *tile_shape),
                chunks=(side, side, *tile_shape),
                dtype=dtype,
                fill_value=0 if dtype == "uint8" else np.nan,
            )

        add_array(root, "status", "uint8")
        add_array(root, "margins", "float32", len(record.models))
        add_array(root, "novelty", "float32", len(record.models))
        add_array(root, "siou", "float32", 2)  # for a benign label and for a malignant label
        for model, embedding_size in zip(record.models, embedding_sizes, strict=True):
            group = models.create_group(model.name, attributes={"classes": model.class_names})
            add_array(group, "logits", "float32", model.logit_count)
            add_array(group, "embeddings", "float16", embedding_size)
            if cells := model.heatmap.cells:
                add_array(group, "heatmaps", "float32", cells, cells)
                add_array(group, "class_maps", "float16", cells, cells, model.logit_count)
        root.create_array("planned", data=planned, chunks=(1024, 1024))
        for name, image in (("tissue", tissue), ("preview", preview)):
            root.create_array(name, data=image, chunks=image.shape)
        if roi:
            write_roi(directory, roi)
        store = cls(directory, record)
        store.checksums.write_section(
            _PLAN_SECTION, record.key, integrity.list_zarr_files(directory)
        )
        store.write_record(record)  # last, because the record marks the store as complete
        return store

    def write_record(self, record: RunRecord) -> None:
        with write_text_atomically(self.directory / RECORD_FILE) as file:
            file.write(record.model_dump_json(indent=2))

    def write_block(
        self, block: Block, status: NDArray[np.uint8], scores: TileScores | None
    ) -> None:
        """Write one block. `scores` covers the block's `OK` tiles, in row-major order."""
        for name, values in (self._build_arrays(scores) if scores else {}).items():
            array = self.get_array(name)
            chunk = np.full((*status.shape, *values.shape[1:]), np.nan, array.dtype)
            chunk[status == TileStatus.OK] = values
            array[block.window] = chunk
        self.get_array("status")[block.window] = status
        self.commit_block(block)

    def commit_block(self, block: Block) -> None:
        """Record the checksums of a block's chunks, which marks it as finished."""
        files = filter(Path.is_file, self._get_chunk_paths(block).values())
        self.checksums.write_section(block.name, self.record.key, files)

    @functools.cached_property
    def _block_arrays(self) -> list[str]:
        paths = (
            path.parent.relative_to(self.directory) for path in self.directory.rglob(".zarray")
        )
        return sorted({path.as_posix() for path in paths} - {*_PLAN_ARRAYS, *_IMAGE_ARRAYS})

    def _get_chunk_paths(self, block: Block) -> dict[str, Path]:
        return {name: self._get_chunk_path(name, block) for name in self._block_arrays}

    def _get_chunk_path(self, name: str, block: Block) -> Path:
        indices = (block.row, block.column, *[0] * self.get_array(name).ndim)
        return self.directory / name / ".".join(map(str, indices[: self.get_array(name).ndim]))

    def _build_arrays(self, scores: TileScores) -> dict[str, Floats]:
        maps = [model_scores.maps for model_scores in scores.by_model]
        siou_by_label = np.column_stack(
            [self.ensemble.compute_siou(maps, label) for label in (False, True)]
        )
        arrays = {"margins": scores.margins, "novelty": scores.ood_scores, "siou": siou_by_label}
        for model, model_scores in enumerate(scores.by_model):
            arrays[self._get_array_path(model, "logits")] = model_scores.logits
            arrays[self._get_array_path(model, "embeddings")] = model_scores.embeddings.clip(
                -_FLOAT16_MAX, _FLOAT16_MAX
            )
            if model in self.ensemble.heatmap_indices:
                arrays[self._get_array_path(model, "heatmaps")] = model_scores.maps
                # Attribution takes its mean from the logits, so float16 need not hold that.
                class_maps = model_scores.class_maps
                centered = class_maps - class_maps.mean(axis=(1, 2), keepdims=True)
                arrays[self._get_array_path(model, "class_maps")] = centered.clip(
                    -_FLOAT16_MAX, _FLOAT16_MAX
                )
        return arrays

    def _get_array_path(self, model: int, array: str) -> str:
        return f"models/{self.record.models[model].name}/{array}"

    def count_planned_tiles(self) -> dict[Block, int]:
        return count_tiles_by_block(self.get_array("planned")[:] > 0, self.block_side)

    def has_intact_plan(self) -> bool:
        return self.checksums.is_intact(_PLAN_SECTION, self.record.key)

    def find_unfinished_blocks(self) -> dict[Block, int]:
        """Return the tile count of each planned block that is unscored or damaged."""
        return {
            block: tile_count
            for block, tile_count in self.count_planned_tiles().items()
            if not self.checksums.is_intact(block.name, self.record.key)
        }

    def _find_damaged_images(self) -> list[str]:
        return [
            name
            for name in _IMAGE_ARRAYS
            if (self.directory / name).exists()
            and not self.checksums.is_intact(name, self.record.key)
        ]

    def discard_damaged_files(self) -> dict[Block, int]:
        """Delete damaged images and the chunks of unfinished blocks, and return those blocks."""
        for name in self._find_damaged_images():
            shutil.rmtree(self.directory / name)
        blocks = self.find_unfinished_blocks()
        for block in blocks:
            for path in self._get_chunk_paths(block).values():
                path.unlink(missing_ok=True)
        return blocks

    def is_intact(self) -> bool:
        """Return whether the store is complete, unchanged, and the source of the summary."""
        summary = integrity.read_result_summary(self.directory)
        if summary and summary.provenance.key != self.record.key:
            return False
        if self.checksums.exists():
            return self.has_intact_plan() and not (
                self.find_unfinished_blocks() or self._find_damaged_images()
            )
        if (is_unchanged := integrity.matches_file_manifest(self.directory)) is not None:
            return is_unchanged
        try:
            return integrity.has_well_formed_files(self.directory) and self._has_chunks(summary)
        except FileNotFoundError:  # an array's metadata
            return False

    def _has_chunks(self, summary: Summary | None) -> bool:
        """Return whether a store without checksums has every chunk that its content implies."""
        status, planned = self.read_status(), self.get_array("planned")[:]
        is_scored = status == TileStatus.OK
        if not np.array_equal(status > 0, planned > 0) or not self.get_array("preview")[:].any():
            return False
        if summary and (
            (sum(summary.tiles.values()), summary.provenance.tiles_in_float32)
            != (np.count_nonzero(status), self.count_float32_tiles())
        ):
            return False
        tissue = self.read_tissue_areas().tissue
        if tissue is not None and planned.any() and not tissue.any():
            return False
        cached = [
            self.get_array(name) for name in _IMAGE_ARRAYS if (self.directory / name).exists()
        ]
        names = self._list_score_arrays(summary)
        return all(array.nchunks_initialized or array.size == 1 for array in cached) and all(
            all(self._get_chunk_path(name, block).is_file() for name in names)
            and self._has_siou(block)
            for block in count_tiles_by_block(is_scored, self.block_side)
        )

    def _list_score_arrays(self, summary: Summary | None) -> list[str]:
        """List the arrays that have a chunk for every block with a scored tile."""
        # A model without reference embeddings has no OOD scores.
        has_ood_scores = self.get_array("novelty").nchunks_initialized or (
            summary and summary.unfamiliar_mm2
        )
        optional = {"siou"} if has_ood_scores else {"siou", "novelty"}
        logits = [self._get_array_path(m, "logits") for m in range(len(self.record.models))]
        return list({*self._block_arrays, *logits} - optional)

    def _has_siou(self, block: Block) -> bool:
        """Return whether the block has a chunk of sIoU values, or has no defined value."""
        indices = self.ensemble.heatmap_indices[:2]
        if self._get_chunk_path("siou", block).is_file() or len(indices) < 2:
            return True
        is_scored = self.read_status(block.window) == TileStatus.OK
        maps: Any = {m: self.read_heatmaps(m, block.window)[is_scored] for m in indices}
        return all(np.isnan(self.ensemble.compute_siou(maps, x)).all() for x in (False, True))

    def read_status(self, window: Window = _FULL_WINDOW) -> NDArray[np.uint8]:
        return self.get_array("status")[window]

    def read_logits(self, window: Window = _FULL_WINDOW) -> list[Floats]:
        """Read each model's logits, which are NaN for unscored tiles."""
        return [
            self.get_array(self._get_array_path(m, "logits"))[window]
            for m in range(len(self.record.models))
        ]

    def read_heatmaps(self, model: int, window: Window = _FULL_WINDOW) -> Floats:
        return self.get_array(self._get_array_path(model, "heatmaps"))[window]

    def gather_heatmaps(self, model: int, rows: np.ndarray, columns: np.ndarray) -> Floats:
        """Read the heatmaps of the tiles at `rows` and `columns`, loading each block once."""
        cells = self.record.models[model].heatmap.cells
        maps = np.empty((len(rows), cells, cells), np.float32)
        return self._gather_by_block(
            maps, functools.partial(self.read_heatmaps, model), rows, columns
        )

    @property
    def has_attribution(self) -> bool:
        return self.record.has_attribution

    @property
    def attribution_classes(self) -> list[str]:
        """The classes that have an attribution map in addition to that of malignancy."""
        return self.record.mapped_classes if self.has_attribution else []

    def read_attribution(
        self, window: Window, class_name: str | None = None, model: int | None = None
    ) -> Floats:
        """Read the attribution on the grid's cells; by default the ensemble's, of malignancy."""
        [attribution] = self.read_attributions(window, [class_name], model)
        return attribution

    def read_attributions(
        self, window: Window, class_names: Sequence[str | None], model: int | None = None
    ) -> list[Floats]:
        """Return `read_attribution` for each of `class_names`, reading the store once."""
        ensemble = self.ensemble
        outputs = {
            index: (
                self.get_array(self._get_array_path(index, "logits"))[window],
                self.get_array(self._get_array_path(index, "class_maps"))[window]
                if index in ensemble.heatmap_indices
                else None,
            )
            for index in (range(len(ensemble.models)) if model is None else [model])
        }
        indices = (None if n is None else ensemble.class_names.index(n) for n in class_names)
        return [ensemble.compute_attribution(outputs, self.grid.tile_cells, i) for i in indices]

    def gather_attribution(
        self,
        rows: np.ndarray,
        columns: np.ndarray,
        class_name: str | None = None,
        model: int | None = None,
    ) -> Floats:
        """Return `read_attribution` for the tiles at `rows` and `columns`."""
        maps = np.empty((len(rows), self.grid.tile_cells, self.grid.tile_cells), np.float32)
        read = functools.partial(self.read_attribution, class_name=class_name, model=model)
        return self._gather_by_block(maps, read, rows, columns)

    def gather_logits(self, model: int, rows: np.ndarray, columns: np.ndarray) -> Floats:
        return self._gather_array(self._get_array_path(model, "logits"), rows, columns)

    def gather_embeddings(self, model: int, rows: np.ndarray, columns: np.ndarray) -> Floats:
        """Read the float16 embeddings of the tiles at `rows` and `columns`."""
        return self._gather_array(self._get_array_path(model, "embeddings"), rows, columns)

    def get_embedding_size(self, model: int) -> int:
        return self.get_array(self._get_array_path(model, "embeddings")).shape[-1]

    def require_embeddings(self, slide: str) -> None:
        if self.record.format_version == 1:
            raise SlideError(
                f"{slide} has no embeddings, since results of format 1 keep none; run it again "
                "with --overwrite"
            )

    def get_scored_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the grid rows and columns of the scored tiles, in tile table order."""
        rows, columns = np.nonzero(self.read_status() == TileStatus.OK)
        return rows, columns

    def _gather_array(self, name: str, rows: np.ndarray, columns: np.ndarray) -> Floats:
        array = self.get_array(name)
        values = np.empty((len(rows), *array.shape[2:]), array.dtype)
        return self._gather_by_block(values, array.__getitem__, rows, columns)

    def _gather_by_block(
        self,
        values: Floats,
        read: Callable[[Window], Floats],
        rows: np.ndarray,
        columns: np.ndarray,
    ) -> Floats:
        side = self.block_side
        blocks = rows // side * self.grid.shape[1] + columns // side
        order = np.argsort(blocks, kind="stable")
        for tiles in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            if len(tiles):
                block = Block(int(rows[tiles[0]]) // side, int(columns[tiles[0]]) // side, side)
                values[tiles] = read(block.window)[rows[tiles] % side, columns[tiles] % side]
        return values

    def read_margins(self, threshold: float) -> Floats:
        """Read the bound on the log-odds error at `threshold`, per tile and model."""
        return self.get_array("margins")[:]

    def count_float32_tiles(self) -> int:
        return int((self.get_array("margins")[:] == 0).all(axis=-1).sum())

    def read_ood_scores(self, window: Window = _FULL_WINDOW) -> Floats:
        """Read the out-of-distribution score per tile and model."""
        return self.get_array("novelty")[window]

    def read_siou(self, window: Window = _FULL_WINDOW) -> Floats:
        """Read each tile's sIoU. The last axis is the Grad-CAM target: benign, malignant."""
        return self.get_array("siou")[window]

    def read_tissue_areas(self) -> TissueAreas:
        return TissueAreas(
            self.grid.spacing, self.get_array("tissue")[:], self.record.tissue_step_px
        )

    def save_tile_images(self, row_indices: NDArray[np.intp], images: Pixels) -> None:
        """Cache tile images by their tile table rows, in case the slide file goes missing."""
        self.save_image_array("pictured_tiles", row_indices)
        self.save_image_array("pictures", images)

    def save_image_array(self, name: str, values: np.ndarray, **attributes: Any) -> None:
        zarr.create_array(
            zarr.storage.LocalStore(self.directory / name),
            data=values,
            chunks=values.shape,
            attributes=attributes,
            zarr_format=2,
            overwrite=True,
        )
        if self.checksums.exists():
            files = integrity.list_zarr_files(self.directory / name)
            self.checksums.write_section(name, self.record.key, files)

    def load_tile_images(self) -> dict[int, Pixels]:
        if not all((self.directory / name).is_dir() for name in ("pictured_tiles", "pictures")):
            return {}
        tiles, images = (self.get_array(name)[:] for name in ("pictured_tiles", "pictures"))
        return dict(zip(tiles.tolist(), images, strict=True))

    def copy_to(self, directory: Path) -> "TileStore":
        shutil.copytree(self.directory, directory, ignore=shutil.ignore_patterns(RECORD_FILE))
        shutil.copyfile(self.directory / RECORD_FILE, directory / RECORD_FILE)
        return open_unverified_tile_store(directory)


class _Format1Store(TileStore):
    """Format 1 has probabilities instead of logits, and no embeddings, margins or tissue mask."""

    has_confidence = False

    def _list_score_arrays(self, summary: Summary | None) -> list[str]:
        return ["probability", *(f"heatmap{model}" for model in self.ensemble.heatmap_indices)]

    def read_logits(self, window: Window = _FULL_WINDOW) -> list[Floats]:
        p = self.get_array("probability")[window].astype(np.float64).clip(1e-300, 1 - 1e-15)
        return [logit[..., None] for logit in np.moveaxis(np.log(p) - np.log1p(-p), -1, 0)]

    def read_heatmaps(self, model: int, window: Window = _FULL_WINDOW) -> Floats:
        return self.get_array(f"heatmap{model}")[window]

    def read_margins(self, threshold: float) -> Floats:
        is_exact = (self.get_array("in_float32")[:] > 0) | (threshold == self.record.rescored_near)
        return np.where(is_exact, 0, np.inf)[..., None]

    def count_float32_tiles(self) -> int:
        return int(self.get_array("in_float32")[:].sum())

    def read_ood_scores(self, window: Window = _FULL_WINDOW) -> Floats:
        return np.full((*self.grid.shape, 1), np.nan)[window]

    def read_tissue_areas(self) -> TissueAreas:
        return TissueAreas(self.grid.spacing, None, self.record.tissue_step_px)


def _open_array(directory: Path, name: str) -> Any:
    return zarr.open_array(zarr.storage.LocalStore(directory / name), mode="r+", zarr_format=2)
