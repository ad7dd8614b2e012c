"""Metadata of a slide's run, fixed before any tile is scored."""

import dataclasses
import datetime
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from explain.ensemble import Ensemble
from models.bundle.card import Precision
from slidemaps.results import palette
from slidemaps.results.summary import ModelRecord
from tiling.tile_reader import TileSource
from wsi.geometry import PointPx, Scene, SizePx, SlideExtent

# Each class needs a map channel and a colour that is distinguishable from the others.
MAX_MAPPED_CLASSES = 32


class RunRecord(BaseModel):
    format_version: Literal[1, 2, 3] = 3
    key: str
    source: TileSource
    fingerprint: str
    reader: str
    qupath_origin: PointPx
    sparse_origin: PointPx | None = None  # QuPath 0.8's origin, where it differs
    scenes: list[Scene] = []  # empty unless the file has several scenes
    preview_box_px: tuple[int, int, int, int]
    tissue_step_px: SizePx = SizePx(1, 1)  # level-0 pixels per pixel of the tissue mask
    models: list[ModelRecord]
    precision: Precision
    rescored_near: float | None = None  # format 1: the threshold at which labels match float32
    options: dict[str, Any]
    versions: dict[str, str]
    warnings: list[str]
    has_ood_stain: bool = False  # every tile is then out of distribution
    mapped_on: datetime.date | None = None

    def replace_source(self, path: Path, fingerprint: str) -> "RunRecord":
        source = dataclasses.replace(self.source, path=path)
        return self.model_copy(update={"source": source, "fingerprint": fingerprint})

    def replace_models(self, models: Sequence[ModelRecord]) -> "RunRecord":
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        # `model_copy` would keep the cached `ensemble`.
        return self.model_validate(fields | {"models": list(models)})

    @property
    def extent(self) -> SlideExtent:
        bounds_origin = self.sparse_origin or self.qupath_origin
        return SlideExtent(self.source.grid.slide, self.qupath_origin, bounds_origin)

    @property
    def has_roi(self) -> bool:
        return bool(self.options.get("roi_sha256"))

    @functools.cached_property
    def ensemble(self) -> Ensemble:
        return Ensemble(self.models)

    @functools.cached_property
    def mapped_classes(self) -> list[str]:
        """The classes that outputs show in addition to benign and malignant, if any."""
        names = list(self.ensemble.class_names)
        return names if 2 < len(names) <= MAX_MAPPED_CLASSES else []

    @property
    def has_attribution(self) -> bool:
        return self.ensemble.has_attribution and all(model.attribution for model in self.models)

    @property
    def class_colors(self) -> dict[str, palette.Color]:
        return palette.assign_class_colors(self.mapped_classes, self.ensemble.is_malignant_class)
