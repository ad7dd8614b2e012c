"""`validate` on a cohort: diagnoses, intervals and a second run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from shapely import box
from sklearn.metrics import roc_auc_score

import slidemaps
from models.data.datasets import LabeledImage
from slidemaps import cli
from slidemaps.modeling.provenance import PROVENANCE_FILE, TrainingProvenance, TrainingRecord
from tests.support import slides
from tests.support.outputs import read_shapes
from tests.support.slides import make_background, make_feature, paint_box, write_geojson
from tests.support.validation import compute_confusion_areas


@pytest.fixture(scope="module")
def cohort(run, tmp_path_factory):
    """Eight slides of six patients. One tumour is too pale to be found, and one fold is dark."""
    directory = tmp_path_factory.mktemp("cohort")
    rows = [
        ("P1", "malignant", 384), ("P1", "benign", 0), ("P2", "DCIS", 288), ("P3", "cancer", 0),
        ("P4", "normal", 0), ("P5", "benign", 384), ("P6", "benign", 0), ("P6", "atypical", 0),
    ]  # fmt: skip
    for index, (_, label, dark_px) in enumerate(rows):
        pixels = paint_box(make_background(768, 576), (96, 96, 672, 480), noise_amplitude=8 + index)
        paint_box(pixels, (96, 96, 96 + dark_px, 96 + dark_px), (105, 50 + index, 145))
        slides.write_tiff(directory / f"{index}.tiff", pixels)
        if label in ("malignant", "DCIS", "cancer"):
            write_geojson(
                directory / f"{index}.geojson", make_feature(box(96, 96, 432, 432), "Tumor")
            )
    manifest = pd.DataFrame([row[:2] for row in rows], columns=["patient", "label"])
    run(manifest.assign(slide=sorted(directory.glob("*.tiff"))), directory / "out")
    return directory


@pytest.fixture
def main(monkeypatch):
    """The CLI entry point, patched to leave logging and signal handlers unchanged."""
    monkeypatch.setattr(cli, "log_to_terminal", lambda verbose: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    return cli.main


def test_slide_and_patient_metrics_match_labels(cohort, tmp_path, main, capsys, caplog):
    assert main(["validate", str(cohort / "out"), "-o", str(tmp_path)]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    scores = pd.read_csv(cohort / "out/slides.csv").slide_score[:7]
    patient_scores = pd.read_csv(cohort / "out/patients.csv").patient_score[:5]
    assert metrics["slide_roc_auc"] == pytest.approx(roc_auc_score([1, 0, 1, 1, 0, 0, 0], scores))
    assert metrics["patient_roc_auc"] == pytest.approx(
        roc_auc_score([1, 1, 1, 0, 0], patient_scores)
    )
    assert metrics["diagnoses"]["by_patient"]["confusion"] == {
        "benign": {"malignant": 1, "unsure": 0, "benign": 1},
        "malignant": {"malignant": 2, "unsure": 0, "benign": 1},
    }
    assert (metrics["slide_sensitivity"], metrics["slide_specificity"]) == pytest.approx(
        (2 / 3, 3 / 4)
    )
    low, high = metrics["intervals_95"]["slide_roc_auc"]
    assert low < metrics["slide_roc_auc"] < high and metrics["interval_unit"] == "patient"
    assert metrics["dice"] is metrics["froc"] is None and (tmp_path / "roc.png").is_file()
    assert "ROC AUC by patient" in capsys.readouterr().out and "'atypical'" in caplog.text


def copy_summaries(cohort, output_directory, patients):
    """Write one summary for each of `patients`, cycling through the first six slides."""
    for index, patient in enumerate(patients):
        (directory := output_directory / f"copy-{index}").mkdir(parents=True)
        summary = json.loads((cohort / f"out/{index % 6}.tiff/summary.json").read_text())
        changes = {"slide": directory.name, "patient": patient}
        (directory / "summary.json").write_text(json.dumps(summary | changes))
    return output_directory


def test_repeated_patients_do_not_narrow_interval(cohort, tmp_path):
    cohorts = {"few": list("ABCDEF"), "same": list("ABCDEF") * 4, "many": map(str, range(24))}
    few, same, many = (
        slidemaps.validate(copy_summaries(cohort, tmp_path / name, patients), tmp_path / "v")
        for name, patients in cohorts.items()
    )
    intervals = [metrics["intervals_95"]["slide_roc_auc"] for metrics in (few, same, many)]
    assert intervals[0] == pytest.approx(intervals[1])
    assert np.ptp(intervals[2]) < 0.7 * np.ptp(intervals[0])


def test_corrupt_result_fails_only_that_slide(cohort, tmp_path, main):
    output_directory = shutil.copytree(cohort / "out", tmp_path / "out")
    for name in "34567":
        shutil.rmtree(output_directory / f"{name}.tiff")
    shutil.rmtree(output_directory / "2.tiff/maps.zarr")
    arguments = ["validate", output_directory, "-o", tmp_path / "v", "--annotations", cohort]
    assert main(list(map(str, arguments))) == 1
    metrics = json.loads((tmp_path / "v/metrics.json").read_text())
    assert list(metrics["errors"]) == ["2.tiff"] and metrics["outlines"]["slides"] == 2


def test_suggested_threshold_achieves_reported_dice(cohort, tmp_path):
    output_directory = tmp_path / "out"
    for name in ("0.tiff", "5.tiff"):  # a tumour, and a dark fold
        shutil.copytree(cohort / "out" / name, output_directory / name)
    slidemaps.export(output_directory, threshold=0.001)
    before = slidemaps.validate(output_directory, tmp_path / "v", annotations=cohort)
    best = before["suggested_threshold"]
    slidemaps.export(output_directory, threshold=best["threshold"])
    after = slidemaps.validate(output_directory, tmp_path / "v", annotations=cohort)
    assert after["dice"] == pytest.approx(best["dice"], abs=0.01)
    assert after["dice"] > before["dice"]


def test_paired_comparison_handles_different_model(run, cohort, tmp_path):
    results, indices = slidemaps.open_results(cohort / "out"), (0, 2, 3, 4, 5)
    model = shutil.copytree(run.keywords["model"][0], tmp_path / "wide")
    card = json.loads((model / "card.json").read_text())
    (model / "card.json").write_text(json.dumps(card | {"tile_px": 128}))
    fingerprint = results[2].finished_summary.provenance.slide.fingerprint
    images = [
        LabeledImage(tmp_path, "benign", digest="0" * 16, **source)
        for source in ({"patient": "p-04"}, {"slide_fingerprint": fingerprint})
    ]
    (model / PROVENANCE_FILE).parent.mkdir()
    provenance = TrainingProvenance(trainings=[TrainingRecord.from_images(images, "slide")])
    (model / PROVENANCE_FILE).write_text(provenance.model_dump_json())
    paths = [shutil.copy(cohort / f"{n}.tiff", tmp_path / f"renamed-{n}.tiff") for n in indices]
    other_results = run(paths, tmp_path / "out", model=model)
    shutil.rmtree(model)
    metrics = slidemaps.validate(results, tmp_path / "v", annotations=cohort, against=other_results)

    areas_mm2, other_areas_mm2, only_here_mm2 = np.zeros(4), np.zeros(4), 0
    for index, other_result in zip(indices, other_results, strict=True):
        predicted, other_predicted = (
            shapely.union_all([region.polygon for region in result.malignant_regions])
            for result in (results[index], other_result)
        )
        tissue = box(96, 96, 672, 480)
        tumor = box(96, 96, 432, 432) if index < 4 else shapely.Polygon()
        areas_mm2 += compute_confusion_areas(predicted, tumor, tissue - tumor, tissue)
        other_areas_mm2 += compute_confusion_areas(other_predicted, tumor, tissue - tumor, tissue)
        only_here_mm2 += (predicted - other_predicted).intersection(tissue).area / 1e6
    expected_dice, other_dice = (
        2 * tp / (2 * tp + fp + fn) for tp, fp, fn, _ in (areas_mm2, other_areas_mm2)
    )
    against, dice = metrics["against"], metrics["against"]["figures"]["dice"]
    assert [dice["this"], dice["other"]] == pytest.approx([expected_dice, other_dice], abs=0.01)
    assert (
        dice["difference"] == pytest.approx(dice["this"] - dice["other"])
        and expected_dice != other_dice
    )
    assert dice["interval_95"][0] < dice["difference"] < dice["interval_95"][1]
    assert np.ptp(dice["interval_95"]) < np.ptp(metrics["intervals_95"]["dice"]) / 2
    disputed_mm2 = against["only_here_malignant_mm2"] + against["scored_by_one_mm2"]
    assert against["only_here_malignant_mm2"] - 0.01 <= only_here_mm2 <= disputed_mm2
    assert read_shapes(tmp_path / "v/differences/0.tiff.geojson", "Only in this run")
    warnings = " ".join(metrics["warnings"])
    assert against["slides"] == 5 and "The other run lacks 3 slides" in warnings
    assert "the other run was trained or tuned on 2 of these slides" in warnings
    assert "flattered: 2.tiff, 4.tiff" in warnings and not metrics["slides_seen_in_training"]


def test_unused_manifest_columns_are_logged_once(cohort, tmp_path, caplog):
    manifest = pd.DataFrame({"slide": [cohort / "0.tiff"], "label": ["benign"], "grade": [2]})
    with caplog.at_level("INFO", "slidemaps"):
        slidemaps.validate(cohort / "out", tmp_path, manifest=manifest)
    [warning] = [message for message in caplog.messages if "grade" in message]
    assert warning.endswith("not used here: grade.")
