"""parts.csv, patients.csv and extra manifest columns."""

import csv
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely import affinity

import slidemaps
from slidemaps.results.cohort import build_patient_rows
from slidemaps.results.summary import Outcome
from tests.support import formats, slides
from tests.support.slides import PURPLE, make_background, make_feature, paint_box, write_geojson
from tiling.measurements import TissueAreas, TissueFragments
from tiling.tissue import find_tissue
from wsi.slide import Slide

AREA_COLUMNS = ["tissue_mm2", "scored_mm2", "unscored_mm2", "malignant_mm2"]
# Three cores in reading order, and their tumors, aligned with the tile grid.
CORE_BOXES = [(288, 288, 1440, 576), (288, 864, 768, 1152), (1056, 864, 1440, 1152)]
TUMOR_BOXES = [(384, 288, 672, 576), (960, 384, 1152, 480), (1152, 960, 1344, 1152)]


def make_core_pixels():
    pixels = make_background(1536, 1280)
    for box in CORE_BOXES:
        paint_box(pixels, box)
    for box in TUMOR_BOXES:
        paint_box(pixels, box, PURPLE)
    return pixels


@pytest.fixture(scope="module")
def cohort(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    slides.write_tiff(directory / "cores.tiff", make_core_pixels())
    slides.write_svs_slide(directory / "section.svs")
    slides.write_svs_slide(
        directory / "healthy.svs", paint_box(make_background(480, 480), (96, 96, 384, 384))
    )
    (directory / "manifest.csv").write_text(
        "slide,patient,label,Status,manifest_Status,z,=note\n"
        "cores.tiff,007,malignant,alive,a,-1.5,=1+1\n"
        "section.svs,007,DCIS,alive,a,2,\n"
        "healthy.svs,@P2,benign,,,,<b>\n"
        "lost.svs,@P2,benign,,,,\n"
    )
    return run(directory / "manifest.csv", directory / "out")


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_core_areas_and_lengths_match_ground_truth(cohort):
    result, parts = cohort["cores.tiff"], cohort["cores.tiff"].parts
    assert parts.name.tolist() == ["1", "2", "3"] and set(parts.kind) == {"piece"}
    expected = {
        "tissue_mm2": [1.152 * 0.288, 0.48 * 0.288, 0.384 * 0.288],
        "malignant_mm2": [0.288**2 + 0.192 * 0.096, 0, 0.192**2],
        "largest_malignant_mm2": [0.288**2, 0, 0.192**2],
        "malignant_regions": [2, 0, 1],
    }
    for column, values in expected.items():
        assert parts[column].tolist() == pytest.approx(values)
    expected_mm = {
        "length_mm": [1.152, 0.48, 0.384],
        "malignant_length_mm": [0.288 + 0.192, 0, 0.192],
        "malignant_span_mm": [0.768, 0, 0.192],
        "largest_malignant_mm": [0.288 * 2**0.5, 0, 0.192 * 2**0.5],
    }
    for column, values in expected_mm.items():
        assert parts[column].tolist() == pytest.approx(values, abs=0.012)
    assert result.tiles.piece.value_counts().to_dict() == {1: 36, 2: 15, 3: 12}
    row = cohort.table.iloc[0]
    assert (row.pieces, row.malignant_pieces) == (3, 2)
    assert row.largest_malignant_mm == parts.largest_malignant_mm.max()


def test_named_regions_match_polygon_intersection(run, tmp_path):
    path = formats.write_leica_scn(
        tmp_path / "a.scn", [(make_core_pixels()[256:, 256:], (256, 256), 1)]
    )
    regions = {
        "=left": shapely.Polygon([(300, 200), (900, 250), (700, 700), (260, 640)]),
        "Stroma": shapely.Point(1250, 1050).buffer(230),
    }
    roi_features = [
        make_feature(affinity.translate(s, -256, -256), "Stroma") for s in regions.values()
    ]
    roi_features[0]["properties"]["name"] = "=left"
    roi = write_geojson(tmp_path / "roi.geojson", *roi_features)
    run(path, tmp_path / "out", roi=roi, overlap=0.5)
    roi.unlink()
    [result] = slidemaps.export(tmp_path / "out", threshold=0.6)

    tissue = shapely.union_all(shapely.box(*np.transpose(CORE_BOXES)))
    malignant = tissue.intersection(
        shapely.union_all([r.polygon for r in result.malignant_regions])
    )
    parts = result.parts.set_index("name")
    assert parts.annotation_class.dropna().to_dict() == dict.fromkeys(regions, "Stroma")
    shapes = regions | {str(n): shapely.box(*core) for n, core in enumerate(CORE_BOXES, 1)}
    for name, shape in shapes.items():
        part, malignant_area = parts.loc[name], malignant.intersection(shape)
        corners = shapely.get_coordinates(malignant_area)
        longest_px = np.linalg.norm(corners[:, None] - corners, axis=2).max(initial=0)
        assert part.malignant_mm2 == pytest.approx(malignant_area.area / 1e6, abs=0.003)
        assert part.largest_malignant_mm == pytest.approx(longest_px / 1000, abs=0.016)
        all_tissue_mm2 = part.tissue_mm2 + np.nan_to_num(part.outside_roi_mm2)
        assert all_tissue_mm2 == pytest.approx(tissue.intersection(shape).area / 1e6, rel=0.04)
    assert parts.scored_mm2["2"] == 0 < parts.malignant_mm2["3"]
    outside_mm2 = pd.read_csv(tmp_path / "out/slides.csv").outside_roi_mm2[0]
    assert outside_mm2 == pytest.approx(parts.outside_roi_mm2.sum()) and outside_mm2 > 0.2
    assert read_rows(result.directory / "parts.csv")[3]["name"] == "'=left"


@pytest.mark.parametrize("seed", [0, 3])
def test_fragment_areas_sum_to_slide(run, tmp_path, seed):
    rng, pixels = np.random.default_rng(seed), make_background(1003, 891)
    for color, max_size_px in [(slides.PINK, 330)] * 5 + [(PURPLE, 200)] * 4:
        corner = rng.integers(0, 850, 2)
        paint_box(pixels, (*corner, *(corner + rng.integers(40, max_size_px, 2))), color)
    paint_box(pixels, (420, 0, 620, 891), slides.BACKGROUND, noise_amplitude=0)
    path = slides.write_tiff(tmp_path / "a.tiff", pixels, (1.1, 0.9), compression="zlib")
    if seed == 3:
        slides.corrupt_tile(path, 4)
    [result] = run(path, tmp_path / "out", overlap=seed % 2 / 2)
    parts = result.parts
    assert len(parts) > 1 and (result.summary["unscored_mm2"] > 0 or seed != 3)
    assert parts[AREA_COLUMNS].sum().tolist() == pytest.approx(
        [result.summary[name] for name in AREA_COLUMNS]
    )
    assert set(result.tiles.piece) <= set(parts.name.astype(int))
    assert not (parts.malignant_length_mm > parts.malignant_span_mm + 1e-9).any()
    assert not (parts.malignant_span_mm > parts.length_mm + 1e-9).any()


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["A", "B", "a", None])), min_size=1))
def test_slide_metrics_sum_to_patient(cohort, choices):
    outcomes = {
        f"s{index}": cohort[slide_index].outcome.model_copy(update={"patient": patient})
        for index, (slide_index, patient) in enumerate(choices)
    }
    _, rows = build_patient_rows(outcomes)
    assert sorted(n for row in rows for n in row["slide_names"].split("; ")) == sorted(outcomes)
    assert len({row["patient"] for row in rows}) == len({patient for _, patient in choices})
    for row in rows:
        patient_outcomes = [outcomes[name] for name in row["slide_names"].split("; ")]
        finished = [outcome for outcome in patient_outcomes if type(outcome) is not Outcome]
        assert {outcome.patient for outcome in patient_outcomes} == {row["patient"]}
        assert (row["slides"], row["slides_failed"]) == (
            len(patient_outcomes),
            len(patient_outcomes) - len(finished),
        )
        for column in (*AREA_COLUMNS, "pieces"):
            assert (row[column] or 0) == pytest.approx(sum(getattr(s, column) for s in finished))
        assert row["patient_score"] == max((s.slide_score for s in finished), default=None)
        is_benign = all(
            getattr(outcome, "slide_call", None) == "benign" for outcome in patient_outcomes
        )
        assert (row["patient_call"] == "benign") == is_benign


def test_manifest_columns_reach_both_tables_as_text(cohort):
    output_directory = cohort[0].directory.parent
    by_slide = {row["slide"]: row for row in read_rows(output_directory / "slides.csv")}
    manifest_columns = ["label", "manifest_manifest_Status", "manifest_Status", "z", "'=note"]
    cells = [by_slide["cores.tiff"][column] for column in ("status", *manifest_columns)]
    assert cells == ["done", "malignant", "alive", "a", "-1.5", "'=1+1"]
    assert (by_slide["lost.svs"]["status"], by_slide["lost.svs"]["label"]) == ("failed", "benign")
    first, second = read_rows(output_directory / "patients.csv")
    assert (first["patient"], first["label"], first["z"]) == ("007", "malignant; DCIS", "'-1.5; 2")
    assert (second["patient"], second["patient_call"]) == ("'@P2", "unsure")
    assert "lost.svs failed" in second["warnings"]
    assert list(first)[-5:] == list(by_slide["cores.tiff"])[-5:] == manifest_columns


def test_manifest_values_survive_export_and_update(run, cohort, tmp_path, caplog):
    directory = cohort[0].directory.parents[1]
    output_directory = shutil.copytree(directory / "out", tmp_path / "out")
    shutil.rmtree(output_directory / "healthy.svs")
    slidemaps.export(output_directory, threshold=0.6)
    frame = pd.DataFrame({"slide": [directory / "section.svs"], "patient": [7], "grade": [3.0]})
    run(frame, output_directory, scheduler="no such scheduler")
    table = slidemaps.open_results(output_directory).table.set_index("slide")
    assert table.label["cores.tiff"] == "malignant" and table.grade["section.svs"] == "3"
    assert [row["patient"] for row in read_rows(output_directory / "patients.csv")] == [
        "007",
        "7",
        "'@P2",
    ]
    assert "spell them alike: 007 and 7" in caplog.text


def test_user_patient_table_is_preserved_without_patients(run, tmp_path):
    (tmp_path / "patients.csv").write_text("mine")
    [result] = run(
        slides.write_svs_slide(tmp_path / "in/glass.svs", make_background(300, 300)), tmp_path
    )
    assert result.summary["pieces"] == 0 and result.parts.empty
    assert (tmp_path / "patients.csv").read_text() == "mine"


@pytest.mark.slow
def test_real_biopsies_have_expected_fragment_counts(real_data):
    for name, count in {"lung-carcinoma-2": 2, "pancreas-carcinoma-1": 2, "gastritis": 6}.items():
        with Slide(real_data / f"biopsies/{name}.svs") as slide:
            detection = find_tissue(slide)
            areas = TissueAreas(slide.spacing, detection.tissue, detection.thumbnail.step)
            assert len(TissueFragments(areas, slide.size).get_label_points_px()) == count
