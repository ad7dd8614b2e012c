"""The text of the report and the index, which must not mislead."""

import datetime
import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely

import slidemaps
from explain.methods.heatmaps import compute_excess_interval, compute_shuffled_siou, compute_siou
from models.bundle.limitations import parse_evaluations
from models.bundle.loader import find_bundles
from slidemaps.analysis.slide_map import SlideMap
from slidemaps.exports import report_tables
from slidemaps.results import messages
from slidemaps.results.summary import ModelRecord
from slidemaps.results.tile_store import open_tile_store
from tests.support import bundles, cohort
from tests.support.outputs import read_features, read_shapes
from tests.support.stored_formats import extract_format_1


def read_page_text(page):
    markup = re.sub(r"(?s)<(style|script)>.*?</\1>", "", page.read_text("utf-8"))
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def load_summary(output_directory, name="Case 1.svs", **overrides):
    return slidemaps.open_results(output_directory)[name].finished_summary.model_copy(
        update=overrides
    )


def replace_cards(summary, cards):
    models = [ModelRecord.from_card(card, card.name) for card in cards]
    return summary.model_copy(
        update={"provenance": summary.provenance.model_copy(update={"models": models})}
    )


def test_report_starts_with_prediction_and_error_rates(cohort_output):
    text, summary = (
        read_page_text(cohort_output / "Case 1.svs/report.html"),
        load_summary(cohort_output),
    )
    day = datetime.date.fromisoformat(summary.provenance.mapped_on)
    assert abs((datetime.date.today() - day).days) <= 1
    opening = [
        f"Patient P-0 Site St Mary's Mapped on {day}",
        "A model's call, not a finding",
        f"Called malignant Its most suspicious spot scores {summary.slide_score:.2f}",
        "The whole slide",
        f"Called malignant {summary.malignant_mm2:.2f} mm²",
        "Of that, sure 0.00 mm²",
        f"Largest region {summary.regions.largest_malignant_mm2:.2f} mm²",
        "On colon-test (1,200 images, 40 patients), cnn alone",
        "7% of malignant samples were missed",
        "24% of benign samples were called malignant (19% to 30%)",
        cohort.LIMITATION,
        "Regions called malignant",
    ]
    offsets = [text.find(phrase) for phrase in opening]
    assert min(offsets) >= 0 and offsets == sorted(offsets)
    assert not re.search(r"Malignant:|p = |undefined", text)


def test_index_shows_threshold_largest_region_and_caveats(cohort_output):
    text = read_page_text(cohort_output / "index.html")
    for phrase in ("threshold of 0.5", "not findings", "24% of benign samples", cohort.LIMITATION):
        assert phrase in text
    assert "Largest region, mm²" in text and "partial Partial result:" in text


def test_pair_error_rates_require_both_models(cohort_output):
    cards = [bundle.card for bundle in find_bundles(None)]
    false_positive_rate = cards[0].metrics["the pair"]["BACH: normal called malignant"]["value"]
    pair_summary = replace_cards(load_summary(cohort_output), cards)
    [lines] = [
        lines for heading, lines in messages.format_error_rates(pair_summary) if "BACH" in heading
    ]
    assert any(
        line.startswith(f"{false_positive_rate:.0%} of normal samples were") for line in lines
    )
    assert any("invasive samples were missed" in line for line in lines)
    other_threshold_rates = messages.format_error_rates(
        pair_summary.model_copy(update={"threshold": 0.7})
    )
    assert all("at a threshold of 0.5" in heading for heading, _ in other_threshold_rates)
    for others in ([], [bundles.make_card("test_vit")]):
        other_summary = replace_cards(pair_summary, [cards[0], *others])
        assert not messages.format_error_rates(
            other_summary
        ) and "do not hold here" in messages.format_error_caveat(other_summary)


def test_report_states_missing_error_rates(cohort_output, tmp_path):
    malformed_metrics = {
        "a": 1,
        "b": {"accuracy": "high"},
        "c": [],
        "d": {"images": "?"},
        "the pair": {"x": 1},
    }
    card = bundles.make_card("test_resnet", metrics=malformed_metrics)
    assert parse_evaluations(card) == []
    assert "no measured error rate" in messages.format_error_caveat(
        replace_cards(load_summary(cohort_output), [card])
    )
    slidemaps.export(extract_format_1(tmp_path) / "out")
    text = read_page_text(tmp_path / "out/synthetic.svs/report.html")
    assert "How often this model is wrong is unknown" in text and "Mapped on not recorded" in text


def test_all_outputs_report_roi_restriction(cohort_output):
    results = slidemaps.open_results(cohort_output)
    summary = results["region.svs"].finished_summary
    assert summary.outside_roi_mm2 == pytest.approx(1.728 * 0.96 - 0.576 * 0.288, rel=0.05)
    notice = f"Only a region was scored. {summary.outside_roi_mm2:.2f} mm² of tissue"
    report = read_page_text(cohort_output / "region.svs/report.html")
    table = pd.read_csv(cohort_output / "slides.csv").set_index("slide")
    for text in (report, messages.format_headline(summary), table.warnings["region.svs"]):
        assert notice in text
    assert f"region only {notice}" in read_page_text(cohort_output / "index.html")
    assert "Scored region called benign" in report and "Where the region lies" in report
    assert "Not scored: outside the region" in report and "The whole slide" not in report
    assert "Only a region of region.svs" in (cohort_output / "patients.csv").read_text("utf-8")
    assert (
        "outside_roi_mm2" in results._repr_html_()
        and "region only" in messages.format_short_summary(summary)
    )


def test_format_fraction_never_rounds_to_0_or_100_percent(cohort_output):
    counts = {"ok": 28_227, "blurred": 2, "ink": 0, "unreadable": 0}
    areas = {"tissue_mm2": 260, "scored_mm2": 259.98, "unscored_mm2": 0.02, "malignant_mm2": 0.004}
    summary = load_summary(cohort_output, tiles=counts, malignant_fraction=0.004 / 260, **areas)
    assert "<0.01 mm² is called malignant (<0.1% of" in messages.format_areas(summary)
    assert (
        "<0.1%" in messages.format_short_summary(summary)
        and messages.format_fraction(0.9999) == ">99.9%"
    )
    assert messages.format_unscored_tiles(summary) == "2 of 28,229 tiles (<0.1%) are out of focus"
    assert not messages.collect_warnings(summary)
    assert messages.format_probability(0.4996, 0.5) == "0.499"


def test_gallery_contains_only_matching_tiles(cohort_output):
    assert "Most malignant" not in read_page_text(cohort_output / "Case 2.svs/report.html")
    table = SlideMap.from_store(
        open_tile_store(cohort_output / "Case 10.svs/tiles.zarr"), 0.5
    ).table
    notable = table.select_gallery_tiles(6)
    assert table.is_malignant[notable["Most malignant"]].tolist() == [True] * 4
    assert "Most disputed" not in notable
    # A threshold between the two models' probabilities for the tumor tiles makes them disagree.
    threshold = float(table.p_by_model[table.is_malignant].mean())
    table = SlideMap.from_store(
        open_tile_store(cohort_output / "Case 10.svs/tiles.zarr"), threshold
    ).table
    disputed = table.p_by_model[table.select_gallery_tiles(6)["Most disputed"]]
    assert (disputed >= threshold).sum(axis=1).tolist() == [1] * 4


def test_report_region_count_matches_geojson(cohort_output, tmp_path):
    directory = shutil.copytree(cohort_output / "Case 1.svs", tmp_path / "Case 1.svs")
    for min_region_mm2, count in ((0, "2 regions"), (0.05, "1 region")):
        slidemaps.export(tmp_path, min_region_mm2=min_region_mm2)
        assert f"{count} in all" in read_page_text(directory / "report.html")
        assert len(read_shapes(directory / "regions.geojson", "Malignant")) == int(count[0])


def test_hot_spots_lie_within_malignant_regions(cohort_output, tmp_path):
    directory = shutil.copytree(cohort_output / "Case 1.svs", tmp_path / "Case 1.svs")
    [result] = slidemaps.export(tmp_path, min_region_mm2=0.05, hot_spot_level=0.01)
    features = read_features(directory / "hotspots.geojson")
    names = [feature["properties"]["classification"]["name"] for feature in features]
    assert list(dict.fromkeys(names)) == ["Attribution", "Grad-CAM, cnn", "Attention Rollout, vit"]
    [region] = result.malignant_regions  # the one-tile tumor is too small
    assert all(region.polygon.covers(shapely.geometry.shape(f["geometry"])) for f in features)
    assert "Regions under 0.05 mm² count as benign" in read_page_text(directory / "report.html")
    assert "in regions of at least 0.05 mm²" in read_page_text(tmp_path / "index.html")
    assert not read_features(cohort_output / "Case 2.svs/hotspots.geojson")


def test_disagreement_is_reported_for_malignant_tiles(cohort_output):
    result = slidemaps.open_results(cohort_output)["Case 1.svs"]
    slide_map = SlideMap.from_store(open_tile_store(result.directory / "tiles.zarr"), 0.5)
    by_model = slide_map.table.p_by_model.copy()
    by_model[np.flatnonzero(slide_map.table.is_malignant)[:10]] = 0.9, 0.3
    probabilities = slide_map.table.probabilities._replace(
        by_model=by_model, malignant=by_model.mean(axis=1)
    )
    summary = slide_map.copy_with(probabilities=probabilities).build_summary(
        result.finished_summary
    )
    disputed = report_tables.list_tissue_metrics(summary)[-1].value
    assert disputed.startswith(f"{10 / 31:.1%} of the tiles called malignant, and {10 / 178:.1%}")


@pytest.mark.parametrize(
    ("noise", "tiles", "expected"),
    [(0.1, 200, "Yes"), (4, 400, "Only a little"), (1e6, 200, "No more"), (0.1, 10, "Too few")],
)
def test_heatmap_agreement_is_relative_to_tumor_chance_level(cohort_output, noise, tiles, expected):
    first, other = np.random.default_rng(1).random((2, tiles, 6, 6)) ** 2
    second = first + noise * 2 * other
    observed, shuffled, summary = (
        compute_siou(first, second),
        compute_shuffled_siou(first, second),
        load_summary(cohort_output),
    )
    summary.siou.chance = 0.99
    summary.siou.malignant.mean, summary.siou.malignant.chance = observed.mean(), shuffled.mean()
    summary.siou_excess_95 = compute_excess_interval(observed, shuffled)
    conclusion, explanation = report_tables.describe_heatmap_agreement(summary)
    assert (
        conclusion.startswith(expected) and f"reach {shuffled.mean():.2f} by chance" in explanation
    )


def test_tumor_chance_level_is_independent_of_sampling(cohort_output, tmp_path, monkeypatch):
    monkeypatch.setattr("slidemaps.analysis.statistics._CHANCE_SAMPLE_TILES", 4)
    shutil.copytree(cohort_output / "Case 1.svs", tmp_path / "Case 1.svs")
    [sampled] = slidemaps.export(tmp_path)
    assert sampled.finished_summary.siou.malignant == load_summary(cohort_output).siou.malignant
    assert sampled.finished_summary.siou_excess_95
