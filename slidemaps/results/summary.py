"""The schema of summary.json: the outcome of one slide, and the metadata of its models."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from explain.ensemble import SlideLabel
from explain.methods.heatmaps import METHOD_TITLES
from models.bundle.card import AttributionMethod, ModelCard, OutputSpec
from models.bundle.limitations import EvaluationRecord, parse_evaluations
from models.bundle.loader import Bundle
from slidemaps.output_directory import write_json
from wsi.errors import SlideError

RESULT_FORMAT_VERSION = 3


class ModelRecord(OutputSpec):
    name: str
    architecture: str
    identity: str
    weights_sha256: str
    encoder_sha256: str | None = None
    tissue: str
    # Format 1 stored one calibrated probability, which these defaults describe.
    class_names: list[str] = ["benign", "malignant"]  # noqa: RUF012 (pydantic copies it)
    malignant_classes: list[str] = ["malignant"]  # noqa: RUF012
    logit_count: int = 1
    dense: bool = False
    attribution: AttributionMethod | None = None  # None in formats 1 and 2, which have none
    limits: list[str] = []  # noqa: RUF012
    trials: list[EvaluationRecord] | None = None  # None in results that predate this field

    @classmethod
    def from_bundle(cls, bundle: Bundle, name: str) -> "ModelRecord":
        return cls.from_card(bundle.card, name, bundle.identity)

    @classmethod
    def from_card(cls, card: ModelCard, name: str, identity: str = "") -> "ModelRecord":
        card_fields = card.model_dump(include=set(cls.model_fields))
        overrides = {
            "name": name,
            "identity": identity,
            "attribution": card.attribution,
            "trials": parse_evaluations(card),
        }
        return cls.model_validate(card_fields | overrides)

    @property
    def channel(self) -> str:
        return f"{self.heatmap.method} {self.name}"

    @property
    def title(self) -> str:
        return f"{METHOD_TITLES[self.heatmap.method]}, {self.name}"


class _SummaryModel(BaseModel):
    model_config = ConfigDict(extra="allow")  # preserve keys that a user added


class SlideLocation(_SummaryModel):
    path: str


class SlideMetadata(SlideLocation):
    fingerprint: str
    reader: str
    width_px: int
    height_px: int
    mpp_x: float
    mpp_y: float
    qupath_origin_px: list[int]


class MinimalProvenance(_SummaryModel):
    slide: SlideLocation


class Provenance(MinimalProvenance):
    key: str
    slide: SlideMetadata
    models: list[ModelRecord]
    precision: str
    tiles_in_float32: int
    options: dict[str, Any]
    versions: dict[str, str]
    mapped_on: str | None = None  # an ISO 8601 date


class RegionMetrics(_SummaryModel):
    benign: int
    malignant: int
    largest_malignant_mm2: float


class ClassMetrics(_SummaryModel):
    label: str
    area_mm2: float
    regions: int
    tiles: int


class SiouStatistics(_SummaryModel):
    mean: float | None
    median: float | None
    q1: float | None
    q3: float | None
    chance: float | None
    tiles: int
    undefined_tiles: int


class SiouSummary(SiouStatistics):
    siou_as_printed: float | None
    compares: list[str]
    benign: SiouStatistics
    malignant: SiouStatistics


class Outcome(_SummaryModel):
    """The fields that every slide has, and the only fields of a failed slide."""

    format_version: int = RESULT_FORMAT_VERSION
    slide: str
    patient: str | None = None
    site: str | None = None
    manifest: dict[str, str] = {}  # the slide's values in the manifest's extra columns
    status: Literal["done", "partial", "failed"] = "failed"
    error: str | None
    provenance: MinimalProvenance | None = None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump()

    def write(self, path: Path) -> None:
        write_json(path, self.to_dict())


class Summary(Outcome):
    """The outcome of a slide with results. Defaults cover the fields that format 1 lacks."""

    warnings: list[str]
    threshold: float
    min_region_mm2: float
    hot_spot_level: float
    areas_of: Literal["tissue", "tiles"] = "tiles"
    tissue_mm2: float
    scored_mm2: float
    unscored_mm2: float
    malignant_mm2: float
    malignant_fraction: float | None
    slide_score: float | None = None  # None where nothing was scored
    slide_call: SlideLabel | None = None
    sure_malignant_mm2: float | None = None
    unfamiliar_mm2: float | None = None
    regions: RegionMetrics
    largest_malignant_mm: float | None = None  # the maximum Feret diameter of a region
    pieces: int | None = None  # tissue fragments, excluding debris
    malignant_pieces: int | None = None
    outside_roi_mm2: float | None = None
    classes: dict[str, ClassMetrics] = {}  # empty unless there are over two classes
    tiles: dict[str, int]  # by status
    labels_in_doubt: int | None = None  # labels that may differ from those of float32
    siou: SiouSummary | None
    siou_excess_95: list[float] | None = None  # 95% interval of malignant mean minus chance
    attribution_siou: SiouStatistics | None = None  # of the positive parts, on malignant tiles
    attribution_siou_excess_95: list[float] | None = None
    model_disagreement: float | None
    model_disagreement_malignant: float | None = None  # among the tiles called malignant
    provenance: Provenance
    seconds: dict[str, float] = {}

    @property
    def has_roi(self) -> bool:
        return bool(self.provenance.options.get("roi_sha256"))


def read_outcome(path: Path) -> Outcome | None:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) > RESULT_FORMAT_VERSION:
            raise SlideError(f"{path} is in result format {version}; upgrade slidemaps to read it")
        return (Outcome if fields["status"] == "failed" else Summary).model_validate(fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise SlideError(
            f"{path} is damaged or not from slidemaps; move its directory away"
        ) from error
