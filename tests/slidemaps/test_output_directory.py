"""No command replaces or deletes a file that the user made or changed."""

import functools
import json
import random
import shutil

import pandas as pd
import pytest
import safetensors.torch
import shapely

import slidemaps
from models.data.datasets import find_labeled_images
from slidemaps.pipeline import reexport
from tests.support import slides
from tests.support.images import make_image, save_image, write_labeled_dataset
from tests.support.outputs import hash_outputs
from tests.support.slides import make_feature, write_geojson

PROJECT_ERRORS = (slidemaps.SlideError, slidemaps.ModelError)
FAST_SETTINGS = {"arch": "test_resnet", "from_scratch": True, "batch_size": 8}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, run):
    directory = tmp_path_factory.mktemp("inputs")
    slides.write_svs_slide(directory / "slides/a.svs")
    areas = (
        make_feature(shapely.box(288, 192, 480, 384), "Tumor"),
        make_feature(shapely.box(576, 96, 768, 288), "Fat"),
    )
    write_geojson(directory / "slides/a.geojson", *areas)
    write_labeled_dataset(directory / "tiles", images_per_patient=2)
    write_labeled_dataset(directory / "fields", patients=2, images_per_patient=1, side_px=96)
    run(directory / "slides", directory / "out")
    return directory


@pytest.fixture(scope="module")
def commands(inputs, run, model_pair):
    """Functions of (output_directory, overwrite, iteration). Odd iterations change a setting."""
    slide_directory, weights = inputs / "slides", model_pair[0] / "weights.safetensors"

    def run_export(output_directory, overwrite, iteration):
        if not (output_directory / "a.svs").exists():
            run(slide_directory, output_directory)
        slidemaps.export(output_directory, threshold=0.4 + iteration / 10, embeddings=True)

    def run_review(output_directory, overwrite, iteration):
        if overwrite or not output_directory.exists():
            slidemaps.review_export(inputs / "out", output_directory, count=1)
        (inputs / "answers.json").write_text("[]")
        slidemaps.review_score(output_directory, inputs / "answers.json")

    def run_training(function, output_directory, overwrite, iteration, **settings):
        function(
            inputs / "tiles",
            output_directory,
            overwrite=overwrite,
            seed=iteration,
            **FAST_SETTINGS,
            **settings,
        )

    def run_validation(output_directory, overwrite, iteration):
        manifest = pd.DataFrame({"slide": ["a.svs"], "patient": ["P1"], "label": ["malignant"]})
        slidemaps.validate(
            inputs / "out", output_directory, annotations=slide_directory, manifest=manifest,
            against=None if iteration % 2 else inputs / "out",
        )  # fmt: skip

    def run_finetuning(output_directory, overwrite, iteration):
        slidemaps.teach(
            inputs / "out", output_directory, model=model_pair, annotations=slide_directory,
            overwrite=overwrite,
            suggest=iteration,
        )  # fmt: skip

    cohort = pd.DataFrame({"slide": [slide_directory / "a.svs"], "patient": ["P1"]})
    return {
        "validate": run_validation,
        "teach": run_finetuning,
        "run": lambda output_directory, overwrite, iteration: run(
            cohort, output_directory, overwrite=overwrite, overlap=iteration % 2 / 2
        ),
        "demo": lambda output_directory, overwrite, iteration: slidemaps.demo(
            output_directory, **run.keywords, roi=slide_directory / "a.geojson",
            threshold=0.4 + iteration / 10
        ),
        "export": run_export,
        "info": lambda output_directory, overwrite,
        iteration: slidemaps.info(slide_directory, output_directory, mpp=1 + iteration / 100),
        "predict": lambda output_directory, overwrite, iteration: slidemaps.predict(
            inputs / "fields", output_directory, model=model_pair, threshold=0.4 + iteration / 10
        ),
        "dataset": lambda output_directory, overwrite, iteration: slidemaps.dataset(
            slide_directory, output_directory, overwrite=overwrite, tile_px=96 - iteration % 2 * 32
        ),
        "train": functools.partial(run_training, slidemaps.train, epochs=1),
        "federate": functools.partial(run_training, slidemaps.federate_simulate, rounds=1, sites=2),
        "evaluate": lambda output_directory, overwrite, iteration: slidemaps.evaluate(
            model_pair[0], inputs / "fields", output_directory, explain_tiles=1 - iteration % 2
        ),
        "import": lambda output_directory, overwrite, iteration: slidemaps.import_model(
            weights, output_directory, arch="test_resnet", classes=["benign", "malignant"],
            tile_px=96,
            mpp=1 + iteration, mean=[0.5] * 3, std=[0.25] * 3, overwrite=overwrite,
        ),
        "review": run_review,
        "keys": lambda output_directory, overwrite, iteration: slidemaps.federate_keys(
            output_directory, address="localhost:8443", sites=["leeds", f"site{iteration}"]
        ),
    }  # fmt: skip


def list_files(directory):
    paths = (path for path in directory.rglob("*") if ".slidemaps" not in path.parts)
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def add_user_files(directory, rng, previous):
    """Edit some outputs, add user files and directories, and return the contents written."""
    contents, outputs = [], [p for p in list_files(directory) if p.read_bytes() not in previous]
    directories = sorted({path.parent for path in list_files(directory)})
    outside_stores = [path for path in outputs if ".zarr" not in str(path)]
    for path in rng.sample(outside_stores, (len(outside_stores) * 2 + 2) // 3):
        # Trailing whitespace leaves most formats readable, so that the command proceeds.
        contents.append(path.read_bytes() + bytes(rng.choices(b" \n", k=40)))
        path.write_bytes(contents[-1])
    for parent in (
        *rng.choices(directories, k=3),
        *(p for p in directories if p.suffix == ".zarr"),
    ):
        path = parent / rng.choice(["mine.png", "my folder/notes.csv", "metrics.kept.json"])
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            contents.append(rng.randbytes(20))
            path.write_bytes(contents[-1])
    return contents


@pytest.mark.parametrize(
    "name",
    ["run", "demo", "export", "info", "predict", "dataset", "train", "federate", "evaluate",
     "import", "review", "keys", "validate", "teach"],
)  # fmt: skip
def test_commands_preserve_user_files_and_edits(commands, tmp_path, name):
    rng, output_directory, user_contents, rejections = random.Random(name), tmp_path / "out", [], []
    commands[name](output_directory, False, 0)
    for iteration, overwrite in enumerate((False, True, True), 1):
        user_contents += add_user_files(tmp_path, rng, user_contents) if iteration < 3 else []
        before = hash_outputs(tmp_path)
        try:
            commands[name](output_directory, overwrite, iteration)
        except PROJECT_ERRORS:
            rejections.append(overwrite)
            assert hash_outputs(tmp_path) == before
        present = {path.read_bytes() for path in list_files(tmp_path)}
        assert all(content in present for content in user_contents)
    assert True not in rejections or name == "review"  # it never resamples its tiles


@pytest.mark.parametrize(
    ("name", "output"),
    [("run", "slides.csv"), ("run", "index.html"), ("info", "info.csv"),
     ("info", "contact-sheet-1.png"), ("predict", "predictions.csv"), ("dataset", "labels.csv"),
     ("predict", "pictures/benign/0-0.png.explained.jpg"), ("evaluate", "metrics.json"),
     ("evaluate", "roc.png"), ("train", "weights.safetensors"), ("train", "card.json"),
     ("train", "training/checkpoint.pt"), ("federate", "training/rounds.csv"),
     ("import", "weights.safetensors"), ("run", "patients.csv"), ("validate", "metrics.json"),
     ("validate", "errors/a.svs.geojson"), ("teach", "ensemble.json"),
     ("teach", "vit/weights.safetensors")],
)  # fmt: skip
def test_user_file_at_output_path_is_rejected(commands, tmp_path, name, output):
    (path := tmp_path / "out" / output).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(PROJECT_ERRORS, match="would be replaced"):
        commands[name](tmp_path / "out", True, 0)
    assert path.read_text() == "mine"


def test_input_is_never_overwritten(inputs, model_pair, tmp_path):
    shutil.copytree(inputs / "fields", tmp_path, dirs_exist_ok=True)
    (tmp_path / "labels.csv").rename(tmp_path / "scores.csv")
    (tmp_path / "info.csv").write_text(f"slide\n{inputs}/slides/a.svs\n")
    safetensors.torch.save_file({}, tmp_path / "weights.safetensors")
    before = hash_outputs(tmp_path)
    for command in (
        lambda: slidemaps.evaluate(model_pair, tmp_path / "scores.csv", tmp_path),
        lambda: slidemaps.info(tmp_path / "info.csv", tmp_path),
        lambda: slidemaps.import_model(tmp_path / "weights.safetensors", tmp_path),
    ):
        with pytest.raises(slidemaps.SlideError, match="is an input"):
            command()
    assert hash_outputs(tmp_path) == before


def test_user_images_survive_after_failed_dataset(inputs, tmp_path):
    failed = slidemaps.dataset(inputs / "slides", tmp_path, tile_px=512)
    assert "labels no tile" in failed.error[0]
    user_file = save_image(tmp_path / "benign/mine.png", make_image(0, 0))
    with pytest.raises(slidemaps.SlideError, match="did not cut"):
        slidemaps.dataset(inputs / "slides", tmp_path, overwrite=True)
    assert user_file.exists()


def test_dataset_overwrite_removes_only_generated_tiles(commands, tmp_path, caplog):
    commands["dataset"](tmp_path, False, 0)
    user_file = save_image(tmp_path / "benign/more/mine.png", make_image(0, 0))
    commands["dataset"](tmp_path, True, 1)
    tile_paths = {tmp_path / path for path in pd.read_csv(tmp_path / "labels.csv").path}
    assert set(tmp_path.rglob("*.png")) == {user_file, *tile_paths}
    assert len(find_labeled_images(tmp_path)) == len(tile_paths) and "mine.png" in caplog.text


@pytest.fixture
def output_directory(inputs, tmp_path):
    return shutil.copytree(inputs / "out", tmp_path / "out")


def test_edited_exports_are_backed_up_and_logged(run, inputs, output_directory, caplog):
    (output_directory / "a.svs/regions.geojson").write_text("corrected")
    pd.read_csv(output_directory / "slides.csv").assign(grade=2).to_csv(
        output_directory / "slides.csv", index=False
    )
    assert (
        run(inputs / "slides", output_directory).all_done
        and slidemaps.export(output_directory).all_done
    )
    assert sorted(path.name for path in output_directory.rglob("*.kept*")) == [
        "regions.kept.geojson", "slides.kept.csv",
    ]  # fmt: skip
    assert (output_directory / "a.svs/regions.kept.geojson").read_text() == "corrected"
    assert "kept as regions.kept.geojson" in caplog.text and "slides.kept.csv" in caplog.text


@pytest.mark.parametrize("deleted", ["tiles.csv", "maps.zarr", "summary.json", "tiles.zarr"])
def test_deleted_output_is_regenerated_with_export_settings(run, inputs, output_directory, deleted):
    [previous] = slidemaps.export(output_directory, threshold=0.9, min_region_mm2=0.05)
    before, seconds, path = (
        hash_outputs(output_directory),
        previous.summary["seconds"],
        output_directory / "a.svs" / deleted,
    )
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    [result] = run(inputs / "slides", output_directory)
    assert hash_outputs(output_directory) == before
    elapsed = (timings["elapsed_before_export"] for timings in (seconds, result.summary["seconds"]))
    assert deleted == "tiles.zarr" or len(set(elapsed)) == 1  # so it was not scored again


def test_run_retains_exported_threshold_by_default(run, inputs, tmp_path):
    run(inputs / "slides", tmp_path, threshold=0.3)
    slidemaps.export(tmp_path, threshold=0.7)
    [result] = run(inputs / "slides", tmp_path, scheduler="no such scheduler")
    assert result.status == "done" and result.summary["threshold"] == 0.7
    assert run(inputs / "slides", tmp_path, threshold=0.3)[0].summary["threshold"] == 0.3


def test_export_reports_failures_and_continues(run, tmp_path, caplog):
    for name in "ac":
        slides.write_svs_slide(tmp_path / f"in/{name}.svs")
    (tmp_path / "in/b.svs").write_text("notes")
    run(tmp_path / "in", tmp_path / "out")
    shutil.rmtree(tmp_path / "out/a.svs/tiles.zarr")
    caplog.clear()
    results = slidemaps.export(tmp_path / "out", threshold=0.7)
    assert [result.status for result in results] == ["failed", "failed", "done"]
    assert "a.svs could not be exported" in caplog.text and "b.svs has nothing" in caplog.text


def test_interrupted_export_warns_of_mixed_thresholds(run, tmp_path, monkeypatch, caplog):
    for name in "ab":
        slides.write_svs_slide(tmp_path / f"in/{name}.svs")
    run(tmp_path / "in", tmp_path / "out")
    export_again = reexport.rebuild_exports

    def stop_at_b(final, *others):
        if final.name == "b.svs":
            raise KeyboardInterrupt
        return export_again(final, *others)

    monkeypatch.setattr(reexport, "rebuild_exports", stop_at_b)
    with pytest.raises(KeyboardInterrupt):
        slidemaps.export(tmp_path / "out", threshold=0.7)
    assert "Only 1 of 2 slides" in caplog.text
    caplog.clear()
    slidemaps.status(tmp_path / "out")
    for text in (caplog.text, (tmp_path / "out/index.html").read_text()):
        assert "different thresholds (0.7 for 1, 0.5 for 1)" in text


@pytest.mark.parametrize("command", ["train", "federate"])
def test_bundle_contains_no_file_or_patient_names(tmp_path, command):
    data = write_labeled_dataset(tmp_path / "Jones", images_per_patient=2)
    table = pd.read_csv(data / "labels.csv")
    table.assign(patient="Smith" + table.patient, slide="Biopsy" + table.patient).to_csv(
        data / "labels.csv", index=False
    )
    if command == "train":
        slidemaps.train(data, tmp_path / "model", **FAST_SETTINGS, epochs=1)
    else:
        slidemaps.federate_simulate(data, tmp_path / "model", **FAST_SETTINGS, rounds=1, sites=2)
    shared = b"".join(p.read_bytes() for p in (tmp_path / "model").rglob("*") if p.is_file())
    assert not any(word in shared.lower() for word in (b"smith", b"jones", b"biopsy", b"0-0.png"))
    assert json.loads((tmp_path / "model/training/seen.json").read_text())["format_version"] == 1
    assert "SmithP0" in (tmp_path / "model-private/splits.csv").read_text()
