"""The settings and job description that workers receive for a slide."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from models.bundle.card import Precision
from models.bundle.loader import Bundle, hash_file
from models.devices import resolve_device
from slidemaps.cluster.preload import DEVICE_VARIABLE
from slidemaps.exports.settings import ExportSettings
from slidemaps.pipeline.inputs import SlideInput
from slidemaps.pipeline.workspace import is_same_slide
from slidemaps.results.summary import RESULT_FORMAT_VERSION, Summary
from tiling.grid import Block


@dataclass(frozen=True)
class RunSettings:
    bundles: tuple[Bundle, ...]
    overlap: float
    threshold: float | None  # None keeps the previous threshold
    device: str
    precision: str
    task_timeout_s: float
    overwrite: bool = False

    def get_local_device(self) -> str:
        """Return the device. Local workers get it from the environment, without loading torch."""
        return os.environ.get(DEVICE_VARIABLE) or resolve_device(self.device)

    def resolve_device_and_precision(self) -> tuple[str, Precision]:
        """Resolve the device and precision on the calling machine."""
        from explain.scorer import choose_precision

        device = self.get_local_device()
        return device, choose_precision(self.bundles, device, may_reduce=self.precision == "auto")


@dataclass(frozen=True)
class SlideJob:
    slide: SlideInput
    settings: RunSettings
    directory: Path  # the hidden staging directory
    fingerprint: str
    stat_hash: str  # changes with every write to the slide's files, even one that is undone
    options: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", self.read_options())

    def read_options(self) -> dict[str, Any]:
        """Return the options that affect the scores, with the annotation file's current hash."""
        roi = self.slide.resolve_annotation_file()
        return {
            "mpp": self.slide.mpp,
            "roi_sha256": hash_file(roi) if roi else None,
            "overlap": float(self.settings.overlap),
            "precision": self.settings.precision,
        }

    @property
    def key(self) -> str:
        """The resume key: jobs with equal keys produce equal scores."""
        models = [bundle.identity for bundle in self.settings.bundles]
        inputs = [RESULT_FORMAT_VERSION, self.fingerprint, models, self.options]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def merge_export_settings(self, previous: ExportSettings) -> ExportSettings:
        """Override `previous` with the requested threshold and the slide's manifest row."""
        slide, settings = self.slide, replace(previous, slide=self.slide.name)
        if slide.is_in_manifest:
            settings = replace(
                settings, patient=slide.patient, site=slide.site, manifest=dict(slide.manifest)
            )
        if self.settings.threshold is not None:
            settings = replace(settings, threshold=self.settings.threshold)
        return settings

    def list_changed_inputs(self, summary: Summary, result_directory: Path) -> list[str]:
        """List the inputs that differ from those of the finished result in `result_directory`."""
        previous, identities = summary.provenance, [b.identity for b in self.settings.bundles]
        is_unchanged = {
            "slide": is_same_slide(summary, result_directory, self.slide.path, self.fingerprint),
            "model": [model.identity for model in previous.models] == identities,
            **{f"--{n.split('_')[0]}": previous.options[n] == v for n, v in self.options.items()},
        }
        return [name for name, is_same in is_unchanged.items() if not is_same]


class SlidePlan(NamedTuple):
    blocks: dict[Block, int]  # unscored blocks, with their tile counts
    chunks: list[Block]
