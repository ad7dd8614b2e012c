"""The report's metrics and tables, each with a description for non-specialists."""

from collections.abc import Sequence
from typing import NamedTuple

from slidemaps.analysis.statistics import Part
from slidemaps.rendering.markers import NUMBERED_REGION_COUNT
from slidemaps.results import messages
from slidemaps.results.label_map import Region
from slidemaps.results.messages import format_count, format_fraction, format_measurement
from slidemaps.results.summary import SiouStatistics, Summary
from tiling.measurements import DEBRIS

_MAX_PARTS, _MAX_NAMED_FRAGMENTS = 100, 8
_MIN_CLEAR_SIOU_EXCESS = 0.1  # mean sIoU minus its chance level


class ReportField(NamedTuple):
    name: str
    value: str
    description: str = ""


class ReportTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str


def list_identity_fields(summary: Summary) -> list[ReportField]:
    """List the fields that identify the slide when the report is mailed or printed."""
    return [
        ReportField("Patient", summary.patient or "not given"),
        ReportField("Site", summary.site or "not given"),
        ReportField("Mapped on", summary.provenance.mapped_on or "not recorded"),
    ]


def list_key_metrics(summary: Summary, parts: Sequence[Part]) -> list[ReportField]:
    """List the metrics that open the report, under the slide's label."""
    fragments_text = f", in {format_count(summary.pieces, 'piece')}" if summary.pieces else ""
    scope = "A region only" if summary.has_roi else f"The whole slide{fragments_text}"
    total_text = (
        ""
        if summary.has_roi or not summary.unscored_mm2
        else f" of {format_measurement(summary.tissue_mm2)}"
    )
    fields = [
        ReportField("Scored", f"{format_measurement(summary.scored_mm2)}{total_text} mm²", scope)
    ]
    if summary.malignant_fraction is None:
        return fields
    fraction_text = f"{format_fraction(summary.malignant_fraction)} of the scored tissue"
    fields.append(
        ReportField(
            "Called malignant", f"{format_measurement(summary.malignant_mm2)} mm²", fraction_text
        )
    )
    if not summary.malignant_mm2:
        return fields
    if (confident_mm2 := summary.sure_malignant_mm2) is not None:
        fraction_text = (
            f"{format_fraction(confident_mm2 / summary.malignant_mm2)} of what is called malignant"
        )
        fields.append(
            ReportField("Of that, sure", f"{format_measurement(confident_mm2)} mm²", fraction_text)
        )
    diameter_text = (
        f"{format_measurement(summary.largest_malignant_mm)} mm across; "
        if summary.largest_malignant_mm
        else ""
    )
    region_count = format_count(summary.regions.malignant, "region")
    region_text = f"{diameter_text}{region_count} in all{_format_fragment_list(parts)}"
    return [
        *fields,
        ReportField(
            "Largest region",
            f"{format_measurement(summary.regions.largest_malignant_mm2)} mm²",
            region_text,
        ),
    ]


def _format_fragment_list(parts: Sequence[Part]) -> str:
    fragments = [part for part in parts if part.kind == "piece" and part.name != str(DEBRIS)]
    names = [fragment.name for fragment in fragments if fragment.malignant_mm2]
    if len(fragments) < 2 or not names:
        return ""
    if len(names) > _MAX_NAMED_FRAGMENTS:
        return f", in {len(names)} of {len(fragments)} pieces"
    return f", in piece{'s' * (len(names) > 1)} {', '.join(names)}"


def build_tables(
    summary: Summary, regions: Sequence[Region], parts: Sequence[Part]
) -> list[ReportTable]:
    candidates = (
        _build_region_table(summary, regions),
        _build_part_table(parts),
        _build_class_table(summary),
    )
    return [table for table in candidates if table.rows]


def _build_region_table(summary: Summary, regions: Sequence[Region]) -> ReportTable:
    malignant, rows = [region for region in regions if region.label == "malignant"], []
    for number, region in enumerate(malignant[:NUMBERED_REGION_COUNT], 1):
        x, y = region.polygon.point_on_surface().coords[0]
        mean = "–" if region.mean_p_malignant is None else f"{region.mean_p_malignant:.2f}"
        rows.append([str(number), format_measurement(region.area_mm2), mean, f"{x:.0f}, {y:.0f}"])
    note = "A region is connected tissue that is called malignant, and has its number on the maps "
    note += "above; x and y are a point in it, in the slide's pixels. "
    if summary.min_region_mm2:
        note += f"Those under {summary.min_region_mm2:g} mm² count as benign. "
    if len(malignant) > NUMBERED_REGION_COUNT:
        note += f"These are the {len(rows)} largest of {len(malignant):,} in regions.geojson."
    headings = ["Region", "Area, mm²", "Mean probability", "At x, y"]
    return ReportTable("Regions called malignant", headings, rows, note)


def _build_part_table(parts: Sequence[Part]) -> ReportTable:
    def format_row(part: Part) -> list[str]:
        name = "Crumbs" if part.name == str(DEBRIS) else f"Piece {part.name}"
        name = part.name if part.kind == "region" else name
        if part.malignant_fraction is None:
            return [name, "not scored", *["–"] * 4]
        length_text = "–"
        if part.length_mm and part.malignant_length_mm is not None and not part.outside_roi_mm2:
            length_text = " of ".join(
                map(format_measurement, (part.malignant_length_mm, part.length_mm))
            )
        areas = map(format_measurement, (part.scored_mm2, part.malignant_mm2))
        return [
            name,
            *areas,
            format_fraction(part.malignant_fraction),
            format_measurement(part.largest_malignant_mm),
            length_text,
        ]

    note = (
        "A piece is a core or a section; crumbs are fragments too small to number. The length is "
        "how much of the piece's centre line has tissue called malignant beside it."
    )
    if len(parts) > _MAX_PARTS:
        note += f" These are the first {_MAX_PARTS} of {len(parts):,} in parts.csv."
    headings = [
        "Part", "Scored, mm²", "Called malignant, mm²", "Share", "Widest region, mm", "Length, mm",
    ]  # fmt: skip
    has_annotations = any(part.kind == "region" for part in parts)
    title = "Pieces of tissue" + ", and the outlines given" * has_annotations
    return ReportTable(title, headings, list(map(format_row, parts[:_MAX_PARTS])), note)


def _build_class_table(summary: Summary) -> ReportTable:
    rows = [
        [
            name,
            metrics.label,
            format_measurement(metrics.area_mm2),
            f"{metrics.regions:,}",
            f"{metrics.tiles:,}",
        ]
        for name, metrics in summary.classes.items()
    ]
    note = "A tile's class is the likeliest of those that fit its label."
    return ReportTable(
        "Classes", ["Class", "Counts as", "Area, mm²", "Regions", "Tiles"], rows, note
    )


def list_tissue_metrics(summary: Summary) -> list[ReportField]:
    tile_count = format_count(summary.tiles["ok"], "tile")
    scored = f"{format_measurement(summary.scored_mm2)} mm², in {tile_count}"
    fields = [
        ReportField("Scored", scored, "The model calls the tissue in small squares, or tiles.")
    ]
    if causes := messages.format_unscored_tiles(summary):
        description = f"{causes}. Tissue that was not scored has no label: it is not benign."
        fields.append(
            ReportField(
                "Not scored", f"{format_measurement(summary.unscored_mm2)} mm²", description
            )
        )
    if summary.outside_roi_mm2 is not None:
        area = f"{format_measurement(summary.outside_roi_mm2)} mm²"
        fields.append(
            ReportField("Outside the region", area, "It is in none of this report's figures.")
        )
    if summary.unfamiliar_mm2:
        description = (
            "Unlike the tissue that the model was trained on, so its calls there mean little."
        )
        fields.append(
            ReportField(
                "Unfamiliar", f"{format_measurement(summary.unfamiliar_mm2)} mm²", description
            )
        )
    if summary.model_disagreement is not None:
        disagreement_text = f"{format_fraction(summary.model_disagreement)} of all scored tiles"
        if (malignant_fraction := summary.model_disagreement_malignant) is not None:
            percentage = format_fraction(malignant_fraction)
            disagreement_text = (
                f"{percentage} of the tiles called malignant, and {disagreement_text}"
            )
        description = "One model alone would call these malignant, and another benign. The mean of "
        fields.append(
            ReportField(
                "Models disagree on",
                disagreement_text,
                description + "their probabilities decides.",
            )
        )
    return fields


def describe_heatmap_agreement(summary: Summary) -> list[str]:
    """Say whether the models' Grad-CAM or Rollout maps agree beyond chance."""
    if summary.siou is None:
        return []
    return _describe_agreement(summary, summary.siou.malignant, summary.siou_excess_95)


def describe_attribution_agreement(summary: Summary) -> list[str]:
    """Say whether the models' attributions agree beyond chance."""
    if summary.attribution_siou is None:
        return []
    return _describe_agreement(
        summary, summary.attribution_siou, summary.attribution_siou_excess_95
    )


def _describe_agreement(
    summary: Summary, statistics: SiouStatistics, excess_95: Sequence[float] | None
) -> list[str]:
    """Return a conclusion, then its explanation."""
    if not summary.malignant_mm2:
        return ["No tissue is called malignant, so there is nothing to compare."]
    if statistics.mean is None or statistics.chance is None or excess_95 is None:
        conclusion = "Too few tiles are called malignant to tell."
    elif excess_95[0] <= 0:
        conclusion = "No more than chance, so do not rely on where in a tile either one points."
    elif statistics.mean - statistics.chance < _MIN_CLEAR_SIOU_EXCESS:
        conclusion = "Only a little more than chance, so read their fine detail with care."
    else:
        conclusion = "Yes, clearly more than chance."
    explanation = "Their overlap (sIoU) runs from 0, for none, to 1, for the same heatmap twice."
    if statistics.mean is not None:
        tile_count = format_count(statistics.tiles, "tile")
        explanation += f" In {tile_count} called malignant its mean is {statistics.mean:.2f}."
    if statistics.chance is not None:
        explanation += (
            f" Heatmaps of different such tiles reach {statistics.chance:.2f} by chance alone."
        )
    if statistics.undefined_tiles:
        explanation += (
            f" In {statistics.undefined_tiles:,} more, one heatmap is blank, so they are left out."
        )
    return [conclusion, explanation]


def list_provenance_fields(summary: Summary) -> list[ReportField]:
    provenance, slide = summary.provenance, summary.provenance.slide
    size = f"{slide.width_px:,} × {slide.height_px:,} pixels of {slide.mpp_x:.4g} µm"
    overlap = provenance.options.get("overlap")
    return [
        ReportField("Slide", f"{size}, read by {slide.reader}"),
        *(
            ReportField(
                "Model", f"{model.name} ({model.architecture}), weights {model.weights_sha256[:12]}"
            )
            for model in provenance.models
        ),
        ReportField(
            "Tiles", f"Overlap by {overlap:.0%}" if overlap else "Side by side, without overlap"
        ),
        ReportField("Computed in", messages.format_precision(summary)),
        ReportField(
            "Versions",
            ", ".join(f"{name} {version}" for name, version in provenance.versions.items()),
        ),
    ]
