"""Convert annotation polygons, and a user's edits to exported regions, into labeled tiles.

Exported regions are predictions in whichever file they are saved, so only their edits are labels.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from models.bundle.class_labels import LABELS, BinaryLabel, normalize_class_name
from models.errors import format_list
from models.finetuning.samples import SampleKind
from slidemaps.analysis.regions import polygonize_cells
from slidemaps.corrections.training_set import StoredSlide, TileIndices
from slidemaps.modeling.tile_labels import TileLabeler
from slidemaps.output_directory import OutputDirectory
from slidemaps.results import layout
from slidemaps.results.map_store import BENIGN, MALIGNANT, PREDICTION, MapStore
from tiling.measurements import extract_polygons
from tiling.selection import Coverage
from wsi.annotations import Annotations, Area, Provenance, read_annotations
from wsi.annotations.provenance import compute_checksums

log = logging.getLogger(__name__)

MIN_COVERAGE = 0.5  # the fraction of a tile that a polygon must cover

_VALUES: dict[BinaryLabel, int] = {"benign": BENIGN, "malignant": MALIGNANT}
# A file that covers less of the benign map is a partial export, so nothing counts as deleted.
_MIN_COMPLETE_FRACTION = 0.9


@dataclass(frozen=True)
class TileSelection:
    """The tiles of a labeled sample, before their embeddings are read."""

    tiles: TileIndices
    label: BinaryLabel
    kind: SampleKind
    class_name: str | None = None


@dataclass
class SlideSelections:
    selections: list[TileSelection] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def extend(self, other: "SlideSelections") -> None:
        self.selections += other.selections
        self.warnings += other.warnings

    def warn_unknown_classes(self, path: Path, names: Iterable[str]) -> None:
        if listed := sorted(set(names)):
            self.warnings.append(
                f"left out the outlines of {format_list(listed, 5)} in {path.name}; to use a "
                "class, give it with --malignant or --benign"
            )


def _read_slide_annotations(slide: StoredSlide, path: Path) -> Annotations:
    annotations = read_annotations(path, slide.store.record.extent)
    if annotations.areas:  # there are none once every correction has been undone
        annotations.require_on_slide(slide.grid.slide)
    return annotations


def read_selections(slide: StoredSlide, path: Path, labeling: TileLabeler) -> SlideSelections:
    """Return the selections of the user's polygons, then those of edits to exported regions."""
    annotations, stored_map = _read_slide_annotations(slide, path), _StoredMap(slide)
    areas = stored_map.identify_regions(annotations.areas)
    parsed = SlideSelections(warnings=[note.removesuffix(".") for note in annotations.notes])
    drawn = [area for area in areas if area.provenance is Provenance.USER]
    if drawn:
        parsed.extend(_select_polygons(slide, replace(annotations, areas=drawn), labeling))
    if len(drawn) < len(areas):
        log.info(
            "%s: %d regions in %s are predictions, so only your edits to them are learned.",
            slide.name, len(areas) - len(drawn), path.name,
        )  # fmt: skip
        # The map may be newer than the file, so an unmodified region is never compared with it.
        derived = [area for area in areas if area.provenance is Provenance.DERIVED]
        parsed.extend(
            _select_edits(stored_map, replace(annotations, areas=areas), derived, labeling)
        )
    return parsed


def _select_polygons(
    slide: StoredSlide, annotations: Annotations, labeling: TileLabeler
) -> SlideSelections:
    """Return a selection per polygon. One smaller than a tile selects the tile under it."""
    path, parsed = annotations.path, SlideSelections()
    areas, covered, unknown, off_tissue = [], [], [], 0
    for area in annotations.areas:
        name, binary_label = labeling.get_class(area)
        if binary_label is None:
            areas.append(area)
            unknown += [] if area.is_frame else [name]
            continue
        for part in extract_polygons(area.geometry):
            polygon, tiles = _snap_to_tiles(slide, part)
            areas.append(replace(area, geometry=polygon))
            covered.append((name, binary_label, tiles))
            off_tissue += not len(tiles)

    # Label only the tiles under a polygon, which are a small part of a large slide.
    candidates = np.unique(
        np.concatenate([np.empty(0, np.intp), *(tiles for *_, tiles in covered)])
    )
    labeled = labeling.label(slide.boxes[candidates], replace(annotations, areas=areas))
    has_class: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(slide), bool))
    for tile_class, mask in labeled.items():
        has_class[normalize_class_name(tile_class.name)][candidates[mask]] = True
    conflict_count = 0
    for name, binary_label, tiles in covered:
        retained = tiles[
            has_class[normalize_class_name(name if labeling.preserve_classes else binary_label)][
                tiles
            ]
        ]
        conflict_count += bool(len(tiles) and not len(retained))
        if len(retained):
            class_name = name if labeling.preserve_classes else None
            parsed.selections.append(TileSelection(retained, binary_label, "outline", class_name))
    parsed.warn_unknown_classes(path, unknown)
    for count, cause in (
        (off_tissue, "lie on no scored tissue"),
        (conflict_count, "contradict other outlines of the same tiles"),
    ):
        if count:
            parsed.warnings.append(f"left out {count} outlines in {path.name} that {cause}")
    return parsed


def _snap_to_tiles(slide: StoredSlide, polygon: BaseGeometry) -> tuple[BaseGeometry, TileIndices]:
    """Return the polygon and its tiles or, if it covers none, the tile that it overlaps most."""
    inside = np.sort(slide.tile_index.query(polygon, "covers"))
    if not slide.grid.overlap and slide.boxes[inside, 2:].prod(axis=1).sum() == polygon.area:
        return polygon, inside  # aligned to tiles, as the viewer's annotations are
    touched = np.sort(slide.tile_index.query(polygon, "intersects"))
    coverage = Coverage(slide.boxes[touched], [polygon])
    if (is_covered := coverage.is_covered(MIN_COVERAGE)).any() or coverage.is_untouched.all():
        return polygon, touched[is_covered]
    tile = touched[coverage.fraction.argmax()]
    return slide.tile_index.geometries[tile], np.array([tile])


def has_edited_regions(directory: Path) -> bool:
    exists = (directory / layout.REGIONS).is_file()
    return exists and not OutputDirectory(directory).is_unchanged(layout.REGIONS)


def read_edits(slide: StoredSlide, labeling: TileLabeler) -> SlideSelections:
    """Return the selections of an edited regions.geojson, which always describes the stored map."""
    path, parsed = slide.directory / layout.REGIONS, SlideSelections()
    if not has_edited_regions(slide.directory):
        if backups := sorted(slide.directory.glob(f"{path.stem}.kept*{path.suffix}")):
            parsed.warnings.append(
                f"{backups[0].name} was edited on an earlier map, so it is not used; if all of it "
                f"is right, rename it to {layout.CORRECTIONS}"
            )
        return parsed
    annotations = _read_slide_annotations(slide, path)
    return _select_edits(_StoredMap(slide), annotations, annotations.areas, labeling)


def _select_edits(
    stored_map: "_StoredMap",
    annotations: Annotations,
    compared_areas: Sequence[Area],
    labeling: TileLabeler,
) -> SlideSelections:
    """Return a selection per deletion, and per polygon of `compared_areas` that changes the map.

    The remaining tiles in `annotations` form an `unchanged` selection per label.
    """
    path, parsed = annotations.path, SlideSelections()
    is_covered, is_unknown = np.zeros((2, len(stored_map.values)), bool)
    compared_ids, unknown_names, changes = set(map(id, compared_areas)), [], []
    for polygon in extract_polygons(annotations.ignored or [shapely.Polygon()]):
        is_unknown[stored_map.find_tiles(polygon)] = True
    for area in (area for area in annotations.areas if not area.is_frame):
        name, binary_label = labeling.get_class(area)
        for polygon in extract_polygons(area.geometry):
            is_covered[tiles := stored_map.find_tiles(polygon)] = True
            if binary_label is None:
                is_unknown[tiles] = True
                unknown_names.append(name)
            if binary_label is None or id(area) not in compared_ids:
                continue
            class_name = name if labeling.preserve_classes else None
            changed = stored_map.find_changed_tiles(polygon, tiles, binary_label)
            changes.append(TileSelection(changed, binary_label, "edit", class_name))

    is_benign = stored_map.values == BENIGN
    is_complete = is_benign.any() and is_covered[is_benign].mean() >= _MIN_COMPLETE_FRACTION
    is_malignant = stored_map.values == MALIGNANT
    deleted = np.flatnonzero(is_malignant & ~is_covered & ~is_unknown)
    if (
        len(deleted)
        and is_complete
        and not (path == stored_map.regions_path or is_covered[is_malignant].any())
    ):
        parsed.warnings.append(
            f"{path.name} has none of the malignant regions, so it is taken for a selection; to "
            "mark them as benign, reclassify them instead of deleting them"
        )
    elif len(deleted) and is_complete:
        changes.append(TileSelection(deleted, "benign", "edit"))
        parsed.warnings.append(
            f"{len(deleted)} tiles of malignant regions were deleted from {path.name}, and count "
            "as benign"
        )
    parsed.warn_unknown_classes(path, unknown_names)
    is_changed = np.zeros_like(is_covered)
    for change in changes:
        if len(tiles := change.tiles[~is_unknown[change.tiles]]):
            parsed.selections.append(TileSelection(tiles, change.label, "edit", change.class_name))
            is_changed[tiles] = True
    for label in LABELS:
        is_unchanged = (
            is_covered & ~is_changed & ~is_unknown & (stored_map.values == _VALUES[label])
        )
        if is_unchanged.any():
            parsed.selections.append(
                TileSelection(np.flatnonzero(is_unchanged), label, "unchanged")
            )
    return parsed


class _StoredMap:
    """Regions are traced along cell borders, so a cell's center is never on a region's edge."""

    def __init__(self, slide: StoredSlide) -> None:
        self._slide, self._grid = slide, slide.grid
        self.regions_path = slide.directory / layout.REGIONS

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        return MapStore(self._slide.directory / layout.MAPS).get_level(0, PREDICTION)[:]

    @functools.cached_property
    def _tile_cells(self) -> tuple[np.ndarray, np.ndarray]:
        return self._lookup_cells(self._slide.boxes[:, :2] + self._slide.boxes[:, 2:] / 2)

    @functools.cached_property
    def _centers(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.points(self._tile_cells[0]))

    @property
    def values(self) -> np.ndarray:
        """The map's value at the center of each tile."""
        return self._tile_cells[1]

    def identify_regions(self, areas: list[Area]) -> list[Area]:
        """Mark the map's own regions as predictions, in a copy that has lost its metadata.

        A correction may coincide with one region, so several must match, and cover half the map.
        """
        min_area_px = (
            self._slide.boxes[:, 2:].prod(axis=1).sum() * (1 - self._grid.overlap) ** 2 / 2
        )
        geometries = np.array([area.geometry for area in areas], object)
        has_metadata = any(area.provenance is not Provenance.USER for area in areas)
        if has_metadata or len(areas) < 2 or shapely.area(geometries).sum() < min_area_px:
            return areas
        polygons, values = polygonize_cells(self._grid, self._cells)
        value_by_checksum = dict(zip(compute_checksums(polygons), values.tolist(), strict=True))
        value_by_name = {label.capitalize(): value for label, value in _VALUES.items()}
        is_region = np.equal(
            [value_by_checksum.get(checksum, 0) for checksum in compute_checksums(geometries)],
            [value_by_name.get(area.class_name or "", -1) for area in areas],
        )
        if is_region.sum() < 2 or shapely.area(geometries[is_region]).sum() < min_area_px:
            return areas
        return [
            replace(area, provenance=Provenance.PREDICTION) if is_match else area
            for area, is_match in zip(areas, is_region, strict=True)
        ]

    def _lookup_cells(self, points_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the center and the value of the cell at each (x, y)."""
        last = np.subtract(self._cells.shape[::-1], 1)
        cells = (points_px / self._grid.cell_px).astype(int).clip(0, last)
        centers = np.minimum((cells + 0.5) * self._grid.cell_px, np.subtract(self._grid.slide, 0.5))
        return centers, self._cells[cells[:, 1], cells[:, 0]]

    def find_tiles(self, polygon: shapely.Polygon) -> np.ndarray:
        return np.sort(self._centers.query(polygon, "contains"))

    def find_changed_tiles(
        self, polygon: shapely.Polygon, tiles: np.ndarray, label: BinaryLabel
    ) -> np.ndarray:
        """Return the tiles that `polygon` relabels. A small one selects the nearest tile."""
        if len(tiles):
            return tiles[self.values[tiles] != _VALUES[label]]
        inside = polygon.representative_point()
        [center], [value] = self._lookup_cells(shapely.get_coordinates(inside))
        if value in _VALUES.values() and value != _VALUES[label]:
            return np.array([self._centers.nearest(shapely.Point(center))])
        return tiles
