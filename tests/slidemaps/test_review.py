"""The answers here are scripted; none is an expert's."""

import json

import numpy as np
import pandas as pd
import pytest
from label_studio_sdk.label_interface import LabelInterface
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import cohen_kappa_score

import slidemaps
from slidemaps.rendering.styles import ATTRIBUTION_COLORMAP, blend_heatmap
from tests.support import slides
from tests.support.outputs import hash_outputs, run_cli


@pytest.fixture(scope="module")
def output_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    for name in "ab":
        slides.write_svs_slide(directory / f"in/{name}.svs")
    run(directory / "in", directory / "out")
    return directory / "out"


def make_answer(rater, choice, **extra_fields):
    value = {
        "from_name": "verdict",
        "to_name": "heatmap",
        "type": "choices",
        "value": {"choices": [choice]},
    }
    return {"completed_by": rater, "result": [value] if choice else []} | extra_fields


def test_export_passes_label_studio_validation(output_directory, tmp_path):
    files = slidemaps.review_export(output_directory, tmp_path, count=10)
    assert [path.name for path in files] == [
        "tasks-attribution-cnn-vit.json",
        "tasks-cnn.json",
        "tasks-vit.json",
    ]
    interface = LabelInterface((tmp_path / "labelling-config.xml").read_text())
    interface.validate()
    assert interface.validate_prediction(
        {"result": make_answer(1, "Yes")["result"], "score": 1, "model_version": "x"}
    )
    key = pd.read_csv(tmp_path / "key.csv", dtype={"item": str}).set_index("item")
    assert key.groupby(["model", "label"]).size().tolist() == [10, 8] * 3
    for task in (task for path in files for task in json.loads(path.read_text())):
        assert interface.validate_task(task)
        tile, heatmap = (
            Image.open(tmp_path / task["data"][n].split("?d=")[1]) for n in ("tile", "heatmap")
        )
        label = "malignant" if np.array(tile)[..., 1].mean() < 100 else "benign"
        assert tile.size == heatmap.size and label in task["data"]["question"]
        assert key.label[task["data"]["item"]] == label


def test_blind_export_is_seeded_and_hides_model(output_directory, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        [tasks] = slidemaps.review_export(
            output_directory, tmp_path / name, count=3, blind=True, seed=seed
        )
    assert (
        hash_outputs(tmp_path / "a") == hash_outputs(tmp_path / "b") != hash_outputs(tmp_path / "c")
    )
    assert not any(
        word in tasks.read_text().lower()
        for word in ("cnn", "vit", "cam", "rollout", "attribution", "blue", ".svs")
    )
    with pytest.raises(slidemaps.SlideError, match="not empty"):
        slidemaps.review_export(output_directory, tmp_path / "a")


def test_score_counts_answers_and_measures_agreement(output_directory, tmp_path):
    path = slidemaps.review_export(output_directory, tmp_path, count=8, labels=["malignant"])[1]
    tasks = json.loads(path.read_text())
    first, second = ["Yes", "Yes", "Yes", "No", "No"], ["Yes", "Yes", "No", "No", "No"]
    for task, a, b in zip(tasks, first, second, strict=False):
        task["annotations"] = [
            make_answer(1, a, updated_at="2027-01-02"),
            make_answer({"id": 2}, b),
        ]
    tasks[0]["annotations"].append(make_answer(1, "No", updated_at="2027-01-01"))  # changed later
    tasks[5]["annotations"] = [make_answer(1, "Yes", was_cancelled=True)]
    tasks[6]["annotations"] = [make_answer(1, None)]
    (tmp_path / "answers.json").write_text(json.dumps(tasks))

    scores = slidemaps.review_score(tmp_path, tmp_path / "answers.json")
    _, rated, unrated = scores["groups"]
    assert [rated[n] for n in ("answered", "skipped", "unanswered", "yes_share")] == [5, 2, 1, 0.5]
    assert rated["raters"]["1"]["wilson_95"] == pytest.approx(
        binomtest(3, 5).proportion_ci(method="wilson")
    )
    assert (unrated["yes_share"], unrated["unanswered"]) == (None, 8)
    [agreement] = scores["agreement"]
    assert (agreement["equal"], agreement["kappa"]) == pytest.approx(
        (0.8, cohen_kappa_score(first, second))
    )
    assert (
        "cnn, malignant: yes 0.500"
        in run_cli("review", "score", tmp_path, tmp_path / "answers.json").stdout
    )

    for content, cause in (
        ([{"data": {"item": "x"}}], "another review"),
        ([{"item": "x"}], "JSON-MIN"),
    ):
        (tmp_path / "answers.json").write_text(json.dumps(content))
        with pytest.raises(slidemaps.SlideError, match=cause):
            slidemaps.review_score(tmp_path, tmp_path / "answers.json")


def test_raters_are_distinguished_by_server_and_deduplicated(output_directory, tmp_path):
    path = slidemaps.review_export(
        output_directory, tmp_path / "review", count=4, labels=["malignant"]
    )[0]
    for name, day, choices in (("a", 1, "YYNN"), ("b", 2, "YNNN"), ("a-later", 1, "YYNN")):
        tasks = json.loads(path.read_text())
        for task, choice in zip(tasks, choices, strict=True):
            answer = {"Y": "Yes", "N": "No"}[choice]
            task["annotations"] = [make_answer(1, answer, created_at=f"2027-01-0{day}")]
        (tmp_path / f"{name}.json").write_text(json.dumps(tasks))
    [agreement] = slidemaps.review_score(tmp_path / "review", tmp_path.glob("*.json"))["agreement"]
    assert (agreement["tasks"], agreement["equal"], agreement["kappa"]) == (4, 0.75, 0.5)


@pytest.mark.parametrize("blind", [False, True])
def test_review_attribution_matches_stored_map(output_directory, tmp_path, blind):
    files = slidemaps.review_export(
        output_directory, tmp_path, count=1, labels=["benign"], blind=blind
    )
    key = pd.read_csv(tmp_path / "key.csv", dtype={"item": str})
    [item] = key.query("method == 'attribution'").itertuples()
    cells = np.s_[item.y // 16 : item.y // 16 + 6, item.x // 16 : item.x // 16 + 6]
    values = slidemaps.open_results(output_directory)[item.slide].maps()["attribution"][cells] / 6
    tile, exported = (
        np.array(Image.open(tmp_path / f"images/{item.item}-{n}.png")) for n in ("tile", "heatmap")
    )
    values = values.compute().clip(-1, 1)
    expected = (
        blend_heatmap(tile, -values) if blind else blend_heatmap(tile, values, ATTRIBUTION_COLORMAP)
    )
    assert np.abs(exported.astype(int) - expected).max() <= 1 and (exported != tile).any()
    assert ("log-odds" in files[0].read_text("utf-8")) != blind


def test_review_heatmap_matches_displayed_rollout(output_directory, tmp_path):
    slidemaps.review_export(output_directory, tmp_path, count=1, labels=["malignant"])
    [item] = (
        pd.read_csv(tmp_path / "key.csv", dtype={"item": str}).query("model == 'vit'").itertuples()
    )
    maps = slidemaps.open_results(output_directory)[item.slide].maps()
    cells = np.s_[item.y // 16 : item.y // 16 + 6, item.x // 16 : item.x // 16 + 6]
    summary = slidemaps.open_results(output_directory)[item.slide].summary
    display_max = summary["provenance"]["models"][1]["heatmap"]["display_max"]
    display_heatmap = (maps["rollout vit"][cells] / display_max).compute().clip(0, 1)
    tile, exported = (
        np.array(Image.open(tmp_path / f"images/{item.item}-{n}.png")) for n in ("tile", "heatmap")
    )
    assert np.abs(exported.astype(int) - blend_heatmap(tile, display_heatmap)).max() <= 1
