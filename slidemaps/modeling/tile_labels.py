"""Assign tile classes from a slide's annotations."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from models.bundle.class_labels import BinaryLabel, ClassLabelMapping, normalize_class_name
from tiling.selection import Coverage
from wsi.annotations import Annotations, Area
from wsi.geometry import BoxesPx, Mask

UNCLASSIFIED = "unclassified"
# Annotations are freehand, so one that covers this fraction of another encloses it.
_ENCLOSED_FRACTION = 0.9
_NUMBERING_PATTERN = re.compile(r"(?i)(layer|region|area|roi|annotation|no\.?|#|[a-z])?[\s\d._\-]*")


class TileClass(NamedTuple):
    name: str
    binary_label: BinaryLabel


@dataclass(frozen=True)
class TileLabeler:
    label_mapping: ClassLabelMapping
    min_fraction: float
    rest_benign: bool = False
    preserve_classes: bool = False

    @property
    def _has_mask_classes(self) -> bool:
        mapping = self.label_mapping
        return any(name.strip().isdigit() for name in (*mapping.malignant, *mapping.benign))

    def get_class(self, area: Area) -> tuple[str, BinaryLabel | None]:
        """Return the area's most specific informative name, and its binary label."""
        if area.mask_value is not None and self._has_mask_classes:
            name = str(area.mask_value)  # even of a mask with one value, such as a benign slide's
            if label := self.label_mapping.get_explicit_label(name):
                return name, label
            if not self.label_mapping.get_explicit_label(UNCLASSIFIED):
                return name, None
        for name in area.names:
            if (
                binary_label := self.label_mapping.get_label(name)
            ) or not _NUMBERING_PATTERN.fullmatch(name.strip()):
                return name, binary_label
        binary_label = self.label_mapping.get_explicit_label(UNCLASSIFIED)
        values = (
            [] if binary_label else [name for name in area.names if name.isdigit()]
        )  # as in a mask
        return next(iter(values), UNCLASSIFIED), binary_label

    def label(self, boxes: BoxesPx, annotations: Annotations) -> dict[TileClass, Mask]:
        """Return a tile mask per class. In overlaps, only an enclosed annotation gives a label."""
        known, others = self._group_areas(annotations.areas)
        tumour = [
            part for c, parts in known.items() if c.binary_label == "malignant" for part in parts
        ]
        is_off_tumour = Coverage(boxes, tumour).is_untouched
        labels: dict[TileClass, Mask] = {}
        for tile_class, parts in known.items():
            competitors = [
                part
                for other, other_parts in known.items()
                if other != tile_class
                for part in other_parts
            ]
            conflicts = find_conflicts(parts, competitors, include_ties=True)
            labels[tile_class] = Coverage(boxes, parts).is_covered(self.min_fraction)
            if tile_class.binary_label == "malignant":
                conflicts += find_conflicts(parts, others["unknown"], include_ties=False)
            else:  # whatever is unknown may be tumour, so a benign tile touches none of it
                unknown = find_conflicts(parts, others["unknown"], include_ties=True)
                labels[tile_class] &= is_off_tumour & Coverage(boxes, unknown).is_untouched
            labels[tile_class] &= Coverage(boxes, conflicts).fraction <= 1 - self.min_fraction
        if self.rest_benign:
            is_rest = Coverage(boxes, others["unknown"] + others[UNCLASSIFIED]).is_untouched
            if others["frame"]:
                is_rest &= Coverage(boxes, others["frame"]).is_covered(self.min_fraction)
            is_rest &= is_off_tumour & ~np.any([np.zeros_like(is_rest), *labels.values()], axis=0)
            rest = next(
                (c for c in known if normalize_class_name(c.name) == "benign"),
                TileClass("benign", "benign"),
            )
            labels[rest] = labels.get(rest, False) | is_rest
        is_clear = Coverage(boxes, annotations.ignored).is_untouched & (sum(labels.values()) == 1)
        return {tile_class: labels[tile_class] & is_clear for tile_class in sorted(labels)}

    def _group_areas(
        self, areas: Sequence[Area]
    ) -> tuple[dict[TileClass, list[BaseGeometry]], dict[str, list[BaseGeometry]]]:
        """Group polygons by class, and the rest as frame, unclassified or unknown."""
        known: dict[TileClass, list[BaseGeometry]] = defaultdict(list)
        others: dict[str, list[BaseGeometry]] = defaultdict(list)
        spelling: dict[str, str] = {}  # `Stroma` and `stroma` are one class
        for area in areas:
            (name, binary_label), parts = (
                self.get_class(area),
                shapely.get_parts(area.geometry).tolist(),
            )
            if binary_label:
                class_name = (
                    spelling.setdefault(normalize_class_name(name), name)
                    if self.preserve_classes
                    else binary_label
                )
                known[TileClass(class_name, binary_label)] += parts
            else:
                others[
                    "frame" if area.is_frame else name if name == UNCLASSIFIED else "unknown"
                ] += parts
        return known, others


def find_conflicts(
    areas: list[BaseGeometry], competitors: list[BaseGeometry], include_ties: bool
) -> list[BaseGeometry]:
    """Return overlaps with competitors that do not enclose the area. A tie is an equal polygon."""
    tree, conflicts = shapely.STRtree(competitors), []
    for area in areas:
        for competitor in tree.geometries[tree.query(area, "intersects")]:
            overlap = area.intersection(competitor)
            is_enclosing = overlap.area >= _ENCLOSED_FRACTION * area.area
            is_tie = overlap.area >= _ENCLOSED_FRACTION * competitor.area
            if overlap.area and (not is_enclosing or (include_ties and is_tie)):
                conflicts.append(overlap.buffer(0))  # without the lines where they only touch
    return conflicts
