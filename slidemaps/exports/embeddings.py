"""Export of a slide's embeddings as HDF5, in the layout of CLAM and TRIDENT."""

import bisect
from pathlib import Path

import h5py
import numpy as np

from slidemaps.exports.feature_directories import get_slide_stem
from slidemaps.output_directory import OutputDirectory
from slidemaps.results import layout
from slidemaps.results.tile_store import TileStore, open_tile_store

_TILE_BATCH_SIZE = 50_000
# The pixel sizes at which TRIDENT's nominal magnification changes.
_MPP_BOUNDS, _MAGNIFICATIONS = (0.16, 0.2, 0.3, 0.6, 1.2), (80, 60, 40, 20, 10, 5)


def write_embeddings(directory: Path, slide_name: str) -> None:
    """Write one file per model into the slide's result directory."""
    store, files = open_tile_store(directory / layout.TILE_STORE), OutputDirectory(directory)
    store.require_embeddings(slide_name)
    names = [layout.EMBEDDINGS.format(model=model.name) for model in store.record.models]
    files.require_free(names)
    for model, name in enumerate(names):
        with files.write(name) as path, h5py.File(path, "w") as file:
            _write_datasets(file, store, model, get_slide_stem(slide_name))


def _write_datasets(file: h5py.File, store: TileStore, model: int, stem: str) -> None:
    grid, record = store.grid, store.record.models[model]
    rows, columns = store.get_scored_indices()
    features = file.create_dataset(
        "features", (len(rows), store.get_embedding_size(model)), np.float32
    )
    for start in range(0, len(rows), _TILE_BATCH_SIZE):
        batch = slice(start, start + _TILE_BATCH_SIZE)
        features[batch] = store.gather_embeddings(model, rows[batch], columns[batch]).astype(
            np.float32
        )
    features.attrs.update(name=stem, encoder=record.name, weights_sha256=record.weights_sha256)
    coords = file.create_dataset(
        "coords", data=grid.get_boxes(rows, columns)[:, :2].astype(np.int64)
    )
    # CLAM measures `patch_size` at `patch_level`, and TRIDENT at `target_magnification`. With both
    # at level 0, either reads the same field of view.
    magnification = _MAGNIFICATIONS[bisect.bisect(_MPP_BOUNDS, grid.spacing.x)]
    coords.attrs.update(
        name=stem,
        level0_magnification=magnification,
        target_magnification=magnification,
        overlap=round(grid.overlap * grid.tile.width),
        patch_level=0,
        patch_size=grid.tile.width,
        patch_size_level0=grid.tile.width,
        level0_width=grid.slide.width,
        level0_height=grid.slide.height,
        level0_mpp=grid.spacing.x,
    )
