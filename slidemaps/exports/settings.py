"""Settings that can change without rescoring any tile."""

from dataclasses import dataclass, field
from typing import Any

from explain.ensemble import DEFAULT_THRESHOLD
from slidemaps.results.summary import Summary

_SUMMARY_FIELDS = {
    "slide",
    "patient",
    "site",
    "manifest",
    "threshold",
    "min_region_mm2",
    "hot_spot_level",
}


@dataclass(frozen=True)
class ExportSettings:
    slide: str
    patient: str | None = None
    site: str | None = None
    manifest: dict[str, str] = field(default_factory=dict)
    threshold: float = DEFAULT_THRESHOLD
    min_region_mm2: float = 0
    hot_spot_level: float = 0.5

    @classmethod
    def from_summary(cls, summary: Summary) -> "ExportSettings":
        return cls(**summary.model_dump(include=_SUMMARY_FIELDS))

    def to_summary_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SUMMARY_FIELDS}
