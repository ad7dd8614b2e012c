"""The map store (maps.zarr): OME-Zarr 0.4 maps, aligned with the origin of the slide.

Each chunk is stitched from the tile store, with blending where tiles overlap.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from explain.ensemble import Ensemble
from explain.methods.attribution import ATTRIBUTION_DISPLAY_MAX
from explain.methods.heatmaps import METHOD_TITLES, resample_maps
from models.bundle.probabilities import Floats
from slidemaps.results import integrity, layout, palette
from slidemaps.results.integrity import DamagedStoreError, StoreChecksums
from slidemaps.results.run_record import RunRecord
from slidemaps.results.summary import Summary
from slidemaps.results.tile_store import TileStore, open_tile_store
from tiling.grid import Block, TileGrid, TileStatus, blend_tiles, stitch_tiles

CHUNK_CELLS = 512
BENIGN, MALIGNANT = 1, 2
PREDICTION, EXCLUDED, CLASS = "labels/prediction", "labels/excluded", "labels/class"
_CHECKSUM_SECTION = "maps"
ATTRIBUTION = "attribution"


def get_attribution_channel(class_name: str | None) -> str:
    """Return the channel of a class's attribution; None means malignancy."""
    return ATTRIBUTION if class_name is None else f"{ATTRIBUTION}_class_{class_name}"


def get_channel_names(record: RunRecord) -> list[str]:
    heatmaps = [record.models[index].channel for index in record.ensemble.heatmap_indices]
    classes = [f"p_class_{name}" for name in record.mapped_classes]
    attributions = list(map(get_attribution_channel, _list_attribution_targets(record)))
    siou = ["siou"] if len(heatmaps) > 1 else []
    return ["probability", *attributions[:1], *heatmaps, *siou, *attributions[1:], *classes]


def _list_attribution_targets(record: RunRecord) -> list[str | None]:
    return [None, *record.mapped_classes] if record.has_attribution else []


def assign_heatmap_layer_ids(methods: Sequence[str]) -> list[str]:
    """Name each layer after its method, numbering repeats from the second, as `gradcam2`."""
    counts = [methods[: index + 1].count(method) for index, method in enumerate(methods)]
    return [f"{m}{count}" if count > 1 else m for m, count in zip(methods, counts, strict=True)]


def get_class_values(record: RunRecord) -> np.ndarray:
    """Return each class's value in `CLASS`. Malignant ones are highest, to survive downsampling."""
    return 1 + np.argsort(record.ensemble.is_malignant_class, stable=True).argsort()


def _build_legends(record: RunRecord) -> dict[str, dict[int, tuple[str, palette.Color]]]:
    """Return the name and colour of each value of each label image."""
    names = {
        PREDICTION: {BENIGN: "benign", MALIGNANT: "malignant"},
        EXCLUDED: {int(status): status.label for status in TileStatus if status > TileStatus.OK},
    }
    legends = {
        i: {v: (n, palette.COLORS[n]) for v, n in name_by_value.items()}
        for i, name_by_value in names.items()
    }
    if colors := record.class_colors:
        legends[CLASS] = dict(
            sorted(zip(get_class_values(record).tolist(), colors.items(), strict=True))
        )
    return legends


def write_map_checksums(directory: Path, summary: Summary) -> None:
    files = integrity.list_zarr_files(directory)
    StoreChecksums(directory).write_section(_CHECKSUM_SECTION, _format_map_key(summary), files)


def _format_map_key(summary: Summary) -> str:
    return f"{summary.provenance.key} {float(summary.threshold)} {float(summary.min_region_mm2)}"


def is_map_store_intact(directory: Path) -> bool:
    """Return whether a finished store is complete, unchanged, and agrees with the summary."""
    summary, checksums = integrity.read_result_summary(directory), StoreChecksums(directory)
    if checksums.exists():
        key = _format_map_key(summary) if summary else None
        return checksums.is_intact(_CHECKSUM_SECTION, key)
    if (is_unchanged := integrity.matches_file_manifest(directory)) is not None:
        return is_unchanged
    try:
        return integrity.has_well_formed_files(directory) and _has_chunks(directory, summary)
    except (FileNotFoundError, KeyError):  # the metadata of a group or array
        return False


def _has_chunks(directory: Path, summary: Summary | None) -> bool:
    """Return whether a store without checksums has every chunk that stitching would write."""
    maps = MapStore(directory, is_finished=False)
    if not (summary and (directory.parent / layout.TILE_STORE).exists()):
        return maps.get_level(0).nchunks_initialized > 0
    tile_store = open_tile_store(directory.parent / layout.TILE_STORE)
    for chunk in find_tissue_chunks(tile_store):
        images = stitch_chunk(tile_store, chunk, summary.threshold)
        # zarr stores no chunk that has only fill values.
        channels = np.flatnonzero(np.isfinite(images.pop("")).any(axis=(1, 2)))
        labels = [image for image, values in images.items() if values.any()]
        for level in range(maps.level_count):
            arrays = [f"{level}/{c}" for c in channels] + [f"{i}/{level}" for i in labels]
            name = f"{chunk.row >> level}/{chunk.column >> level}"
            if not all((directory / array / name).is_file() for array in arrays):
                return False
    return True


class MapStore:
    def __init__(self, directory: Path, is_finished: bool = True) -> None:
        """Verify a finished store and open it read-only, or open an unfinished one for writing."""
        if is_finished and not is_map_store_intact(directory):
            raise DamagedStoreError(directory)
        store = zarr.storage.LocalStore(directory)
        self._group: Any = zarr.open_group(store, mode="r" if is_finished else "r+", zarr_format=2)
        self._get_member: Any = functools.cache(self._group.__getitem__)  # opening reads files
        attributes: dict[str, Any] = dict(self._group.attrs)
        self.level_count = len(attributes["multiscales"][0]["datasets"])
        self.channels: list[str] = [entry["label"] for entry in attributes["omero"]["channels"]]
        labels: Any = self._group["labels"]
        self.label_images = [f"labels/{name}" for name in labels.attrs["labels"]]

    @staticmethod
    def create(directory: Path, record: RunRecord) -> None:
        grid = record.source.grid
        shapes = [grid.cell_shape]
        while max(shapes[-1]) > CHUNK_CELLS:
            shapes.append((-(-shapes[-1][0] // 2), -(-shapes[-1][1] // 2)))
        cell_um = (grid.cell_px * grid.spacing)[::-1]
        root = zarr.open_group(zarr.storage.LocalStore(directory), mode="w", zarr_format=2)
        legends, names = _build_legends(record), get_channel_names(record)
        root.create_group("labels").attrs["labels"] = [Path(image).name for image in legends]
        _add_image(
            root, "slidemaps", shapes, cell_um, len(names), {"omero": _build_omero_metadata(record)}
        )
        for image, legend in legends.items():
            attributes = {"image-label": _build_label_metadata(legend)}
            _add_image(root.create_group(image), Path(image).name, shapes, cell_um, 0, attributes)

    def get_level(self, level: int, image: str = "") -> Any:
        """Return one pyramid level of the channels (c, y, x), or of a label image (y, x)."""
        return self._get_member(f"{image}/{level}".lstrip("/"))

    def get_label_names(self, image: str) -> dict[int, str]:
        """Return the name of each value of a label image."""
        properties = self._get_member(image).attrs["image-label"]["properties"]
        return {entry["label-value"]: entry["name"] for entry in properties}

    def get_layer_aliases(self) -> dict[str, str]:
        """Map layer ids to the stored names of channels and label images, where they differ."""
        heatmaps = [name for name in self.channels if name.partition(" ")[0] in METHOD_TITLES]
        layers = assign_heatmap_layer_ids([name.partition(" ")[0] for name in heatmaps])
        labels = {"labels": PREDICTION, "classes": CLASS}
        return dict(zip(layers, heatmaps, strict=True)) | {
            layer: Path(image).name for layer, image in labels.items() if image in self.label_images
        }

    def write_chunk(self, chunk: Block, images: dict[str, np.ndarray], level: int = 0) -> None:
        for image, values in images.items():
            self.get_level(level, image)[(..., *chunk.window)] = values

    def build_pyramid(self, chunks: list[Block]) -> None:
        """Fill the coarser levels that cover the level-0 `chunks`, one chunk at a time."""
        for level in range(1, self.level_count):
            chunks = list(
                {Block(chunk.row // 2, chunk.column // 2, chunk.side) for chunk in chunks}
            )
            finer = {image: self.get_level(level - 1, image) for image in ("", *self.label_images)}
            for chunk in chunks:
                source = (..., *Block(chunk.row, chunk.column, 2 * chunk.side).window)
                self.write_chunk(
                    chunk,
                    {i: _downsample_by_two(array[source]) for i, array in finer.items()},
                    level,
                )


def _downsample_by_two(values: np.ndarray) -> np.ndarray:
    """Pool 2 × 2 cells: the mean of scored values, or for labels the maximum, to keep tumour."""
    is_label = values.dtype == np.uint8
    padding = [(0, 0)] * (values.ndim - 2) + [(0, side % 2) for side in values.shape[-2:]]
    padded = np.pad(values, padding, constant_values=0 if is_label else np.nan)
    quarters = np.stack([padded[..., y::2, x::2] for y in (0, 1) for x in (0, 1)])
    if is_label:
        return quarters.max(axis=0)
    with np.errstate(invalid="ignore"):
        return np.nansum(quarters, axis=0) / np.isfinite(quarters).sum(axis=0, dtype=np.float32)


def _add_image(
    group: Any,
    name: str,
    shapes: list[tuple[int, int]],
    cell_um: np.ndarray,
    channel_count: int,
    attributes: dict[str, Any],
) -> None:
    leading_shape = [channel_count] if channel_count else []
    datasets = []
    for level, shape in enumerate(shapes):
        group.create_array(
            str(level),
            shape=(*leading_shape, *shape),
            chunks=(*[1 for _ in leading_shape], *(min(CHUNK_CELLS, side) for side in shape)),
            dtype="float32" if channel_count else "uint8",
            fill_value=np.nan if channel_count else 0,
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )
        scale = [*[1.0 for _ in leading_shape], *(cell_um * 2**level).tolist()]
        datasets.append(
            {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axes = [{"name": "c", "type": "channel"} for _ in leading_shape]
    axes += [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx"]
    multiscale = {"version": "0.4", "name": name, "axes": axes, "datasets": datasets}
    group.attrs.update({"multiscales": [multiscale], **attributes})


def _build_omero_metadata(record: RunRecord) -> dict[str, Any]:
    heatmaps = {model.channel: model.heatmap for model in record.models}
    channels: list[dict[str, Any]] = []
    for name, color in zip(get_channel_names(record), palette.iter_channel_colors(), strict=False):
        end = heatmaps[name].display_max if name in heatmaps else 1
        lowest = -end if name in heatmaps and heatmaps[name].method == "gradcam" else 0
        window = {"min": lowest, "max": end, "start": 0, "end": end}
        if name.startswith(ATTRIBUTION):
            limits = (-ATTRIBUTION_DISPLAY_MAX, ATTRIBUTION_DISPLAY_MAX)
            window = dict(zip(window, 2 * limits, strict=True))
        channels.append({"label": name, "color": color, "window": window, "active": not channels})
    return {"channels": channels}


def _build_label_metadata(legend: dict[int, tuple[str, palette.Color]]) -> dict[str, Any]:
    return {
        "version": "0.4",
        "colors": [{"label-value": v, "rgba": [*color, 255]} for v, (_, color) in legend.items()],
        "properties": [{"label-value": value, "name": name} for value, (name, _) in legend.items()],
        "source": {"image": "../../"},
    }


class ChunkStitcher:
    """Converts the values of the tiles that overlap a chunk to values of the chunk's cells."""

    def __init__(self, grid: TileGrid, chunk: Block) -> None:
        self._grid, self.tile_window, self.cell_window = (
            grid,
            _get_tile_window(grid, chunk),
            chunk.window,
        )
        self._crop = tuple(
            slice(
                cells.start - first.start * grid.stride_cells,
                min(cells.stop, total) - first.start * grid.stride_cells,
            )
            for cells, first, total in zip(
                self.cell_window, self.tile_window, grid.cell_shape, strict=True
            )
        )

    def blend(self, values: Floats) -> Floats:
        """Blend `values`, whose axes are the rows and columns of `tile_window`, then of cells."""
        return blend_tiles(self._grid, values)[self._crop]

    def stitch_unscored_status(self, status: np.ndarray) -> np.ndarray:
        """Return per cell the status of an unscored tile that covers it, or 0 if none does."""
        unscored_status = np.where(status > TileStatus.OK, status, 0)[..., None, None]
        return stitch_tiles(self._grid, unscored_status, np.maximum)[self._crop]

    def sample_nearest(self, tile_values: np.ndarray) -> np.ndarray:
        """Give each cell the value of the nearest tile. `tile_values` covers the whole grid."""
        grid = self._grid
        margin = (grid.tile_cells - grid.stride_cells) // 2
        rows, columns = (
            np.clip((np.arange(total)[cells] - margin) // grid.stride_cells, 0, tile_count - 1)
            for cells, total, tile_count in zip(
                self.cell_window, grid.cell_shape, grid.shape, strict=True
            )
        )
        return tile_values[rows][:, columns]


def find_tissue_chunks(tile_store: TileStore) -> list[Block]:
    return find_covering_chunks(tile_store.grid, tile_store.get_array("planned")[:])


def find_covering_chunks(grid: TileGrid, status: np.ndarray) -> list[Block]:
    rows, columns = (-(-cells // CHUNK_CELLS) for cells in grid.cell_shape)
    chunks = (Block(row, column, CHUNK_CELLS) for row in range(rows) for column in range(columns))
    return [chunk for chunk in chunks if status[_get_tile_window(grid, chunk)].any()]


def stitch_chunk(tile_store: TileStore, chunk: Block, threshold: float) -> dict[str, np.ndarray]:
    """Return the chunk's channels and label images, keyed by their paths in `MapStore`."""
    grid, ensemble, stitcher = (
        tile_store.grid,
        tile_store.ensemble,
        ChunkStitcher(tile_store.grid, chunk),
    )
    window = stitcher.tile_window
    probabilities = ensemble.compute_probabilities(tile_store.read_logits(window))
    targets = _list_attribution_targets(tile_store.record)
    attributions = tile_store.read_attributions(window, targets) if targets else []
    layers = [probabilities.malignant[..., None, None], *attributions[:1]]
    layers += [
        resample_maps(tile_store.read_heatmaps(m, window), grid.tile_cells)
        for m in ensemble.heatmap_indices
    ]
    if len(ensemble.heatmap_indices) > 1:
        if_benign, if_malignant = np.moveaxis(tile_store.read_siou(window), -1, 0)
        is_malignant = ensemble.is_malignant(probabilities.malignant, threshold)
        layers.append(np.where(is_malignant, if_malignant, if_benign)[..., None, None])
    layers += attributions[1:]
    layers += [
        probabilities.by_class[..., c, None, None]
        for c in range(len(tile_store.record.mapped_classes))
    ]

    channels = np.stack([stitcher.blend(layer) for layer in layers])
    prediction = build_prediction_image(channels[0], threshold)
    excluded = stitcher.stitch_unscored_status(tile_store.read_status(window)) * (prediction == 0)
    labels = {PREDICTION: prediction, EXCLUDED: excluded}
    if tile_store.record.mapped_classes:
        labels[CLASS] = build_class_image(tile_store.record, channels, prediction)
    return {"": channels} | {name: image.astype(np.uint8) for name, image in labels.items()}


def build_prediction_image(p_malignant: Floats, threshold: float) -> np.ndarray:
    is_malignant = Ensemble.is_malignant(p_malignant, threshold)
    return np.where(is_malignant, MALIGNANT, BENIGN) * np.isfinite(p_malignant)


def build_class_image(record: RunRecord, channels: Floats, prediction: np.ndarray) -> np.ndarray:
    p_by_class = np.moveaxis(channels[-len(record.mapped_classes) :], 0, -1)
    class_indices = record.ensemble.predict_classes(p_by_class, prediction == MALIGNANT)
    return (get_class_values(record)[class_indices] * (prediction > 0)).astype(np.uint8)


def _get_tile_window(grid: TileGrid, chunk: Block) -> tuple[slice, slice]:
    stride = grid.stride_cells
    rows, columns = (
        slice(
            max(0, (cells.start - grid.tile_cells) // stride + 1),
            min(count, -(-cells.stop // stride)),
        )
        for cells, count in zip(chunk.window, grid.shape, strict=True)
    )
    return rows, columns
