"""Label semantics in `train` and `evaluate`, and safeguards against optimistic metrics."""

import shutil

import numpy as np
import pandas as pd
import pytest

import slidemaps
from tests.support import bundles, slides
from tests.support.images import make_image, save_image, write_labeled_dataset

FAST_SETTINGS = {"arch": "test_resnet", "from_scratch": True, "epochs": 1, "batch_size": 8}


def write_class_directories(directory, *names):
    for index, seed in np.ndindex(len(names), 10):
        save_image(
            directory / f"{names[index]}/{seed}.png", make_image(index > 0, 10 * index + seed)
        )
    return directory


def run_evaluation(model, data, output_directory, **options):
    metrics = slidemaps.evaluate(model, data, output_directory, explain_tiles=0, **options)
    return metrics, pd.read_csv(output_directory / "scores.csv")


def edit_table(data, transform):
    transform(pd.read_csv(data / "labels.csv")).to_csv(data / "labels.csv", index=False)
    return data


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    data = edit_table(
        write_labeled_dataset(directory / "data"), lambda t: t.assign(slide=t.patient + ".svs")
    )
    return slidemaps.train(data, directory / "model", **FAST_SETTINGS).directory, data


def get_split_patients(model, split):
    splits = pd.read_csv(model.with_name(f"{model.name}-private") / "splits.csv")
    return set(splits[splits.split == split].patient)


def regenerate_tiles(data, directory, columns):
    """Copy the dataset with new pixels for the same patients and slides."""
    table = pd.read_csv(shutil.copytree(data, directory) / "labels.csv")
    for seed, row in enumerate(table.itertuples(), 1000):
        save_image(directory / row.path, make_image(row.label == "malignant", seed))
    return edit_table(directory, lambda table: table[["path", "label", *columns]])


def test_train_maps_cancer_classes_to_malignant_and_logs_it(tmp_path, caplog):
    caplog.set_level("INFO")
    data = write_class_directories(tmp_path / "data", "normal", "IDC", "DCIS")
    card = slidemaps.train(data, tmp_path / "model", **FAST_SETTINGS).card
    assert card.malignant_classes == ["DCIS", "IDC"]
    assert "malignant: DCIS, IDC; benign: normal" in caplog.text


def test_train_rejects_unknown_class(tmp_path):
    data = write_class_directories(tmp_path / "data", "normal", "IDC", "ADH")
    for train in (slidemaps.train, slidemaps.federate_simulate):
        with pytest.raises(slidemaps.ModelError, match="'ADH' malignant or benign"):
            train(data, tmp_path / "model", arch="test_resnet")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("names", [("neg", "pos"), ("0", "1")])
def test_train_warns_of_uninformative_class_names(tmp_path, monkeypatch, caplog, names):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("slidemaps.modeling.training.fit_classifier", stop)
    with pytest.raises(KeyboardInterrupt):
        slidemaps.train(
            write_class_directories(tmp_path / "data", *names),
            tmp_path / "model",
            **FAST_SETTINGS,
            mpp=1,
        )
    assert "--malignant" in caplog.text


@pytest.mark.slow
def test_run_warns_if_model_counts_cancer_as_benign(run, tmp_path):
    card = bundles.make_card("test_resnet", classes=("IDC", "normal", "invasive"))
    model = bundles.save_test_bundle(
        tmp_path / "model", bundles.make_random_classifier(card), card
    ).directory
    [result] = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out", model=model)
    assert "counts IDC as benign" in " ".join(result.summary["warnings"])


@pytest.mark.slow
def test_threshold_is_independent_of_class_order(tmp_path):
    card = bundles.make_card("test_resnet", classes=("malignant", "normal"))
    classifier = bundles.make_darkness_cnn(card)
    classifier.network.fc.weight.zero_()
    classifier.network.fc.bias[0] = np.log(0.4 / 0.6)  # so every image is 0.6 malignant
    model = bundles.save_test_bundle(tmp_path / "model", classifier, card).directory
    for index, name in enumerate(card.class_names):
        save_image(tmp_path / f"data/{name}/a.png", make_image(0, index, 96))
    for threshold, predicted_label in ((0.55, "malignant"), (0.65, "normal")):
        _, scores = run_evaluation(model, tmp_path / "data", tmp_path / "out", threshold=threshold)
        assert set(scores.predicted) == {predicted_label}


def test_evaluate_rejects_unknown_label(model_pair, tmp_path):
    for seed, name in enumerate(("IDC", "normal", "ADH")):
        save_image(tmp_path / f"data/{name}/a.png", make_image(0, seed, 96))
    with pytest.raises(slidemaps.ModelError, match=r"'ADH'.*--benign"):
        run_evaluation(model_pair, tmp_path / "data", tmp_path / "out")
    _, scores = run_evaluation(model_pair, tmp_path / "data", tmp_path / "out", benign=["ADH"])
    assert scores.truth.tolist() == ["benign", "malignant", "benign"]


@pytest.mark.parametrize("known_by", ["patient", "slide"])
def test_evaluate_excludes_new_tiles_of_training_patients(trained_model, tmp_path, known_by):
    model, data = trained_model
    regenerated, moved = regenerate_tiles(data, tmp_path / "anew", [known_by]), tmp_path / "moved"
    _, scores = run_evaluation(shutil.copytree(model, moved), regenerated, tmp_path / "out")
    assert {f"P{path.rpartition('/')[2][0]}" for path in scores.path} == get_split_patients(
        model, "test"
    )


@pytest.mark.slow
def test_evaluate_excludes_parent_models_patients(trained_model, tmp_path):
    model, data = trained_model
    other_patients = edit_table(
        regenerate_tiles(data, tmp_path / "others", ["patient"]),
        lambda t: t.assign(patient="Q" + t.patient),
    )
    child = slidemaps.train(
        other_patients, tmp_path / "child", start_from=model, epochs=1
    ).directory
    _, scores = run_evaluation(child, data, tmp_path / "out")
    assert set(scores.patient) == get_split_patients(model, "test")
    retrained = slidemaps.train(
        data, tmp_path / "again", start_from=model, epochs=1, seed=3
    ).directory
    assert get_split_patients(retrained, "test") == get_split_patients(model, "test")


def test_evaluate_without_key_uses_splits_table_or_warns(
    trained_model, tmp_path, monkeypatch, caplog
):
    model, data = trained_model
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "colleague"))
    regenerated = regenerate_tiles(data, tmp_path / "anew", ["patient"])
    assert set(
        run_evaluation(model, regenerated, tmp_path / "out")[1].patient
    ) == get_split_patients(model, "test")
    metrics, _ = run_evaluation(
        shutil.copytree(model, tmp_path / "sent"), regenerated, tmp_path / "out"
    )
    assert metrics["split"] == "all" and "cannot be told by name" in caplog.text


def test_splits_table_loads_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_labeled_dataset(tmp_path / "data")
    slidemaps.train("data", "model", **FAST_SETTINGS)
    monkeypatch.chdir(tmp_path / "data")
    _, scores = run_evaluation(tmp_path / "model", "../model-private/splits.csv", tmp_path / "out")
    assert set(scores.patient) == get_split_patients(tmp_path / "model", "test")


def test_evaluate_rejects_undefined_split(model_pair, tmp_path):
    data = write_labeled_dataset(tmp_path / "data", images_per_patient=1, side_px=96)
    with pytest.raises(slidemaps.ModelError, match="add a split column"):
        run_evaluation(model_pair, data, tmp_path / "out", split="test")
    assert run_evaluation(model_pair, data, tmp_path / "out")[0]["split"] == "all"


@pytest.mark.slow
def test_two_slides_give_no_interval_and_record_split_unit(tmp_path):
    data = write_labeled_dataset(tmp_path / "data", patients=2, images_per_patient=30)
    edit_table(data, lambda table: table.rename(columns={"patient": "slide"}))
    bundle = slidemaps.train(data, tmp_path / "model", **FAST_SETTINGS)
    metrics, _ = run_evaluation(bundle.directory, data, tmp_path / "out", record_as="ours")
    assert not any(metrics["intervals_95"].values()) and metrics["split_unit"] == "image"
    card = slidemaps.list_models([bundle.directory])[0].card
    assert card.training["split_unit"] == card.metrics["ours"]["split_unit"] == "image"


@pytest.mark.slow
def test_whole_image_scores_match_predict(tmp_path):
    data = write_labeled_dataset(tmp_path / "data", images_per_patient=2, side_px=80)
    settings = FAST_SETTINGS | {"whole_images": True, "tile_px": 32, "mpp": 1}
    model = slidemaps.train(data, tmp_path / "model", **settings).directory
    save_image(data / "malignant/1-0.png", make_image(1, 99, 200))
    _, scores = run_evaluation(model, data, tmp_path / "out", split="all", mpp=1)
    predicted = slidemaps.predict(scores.path, tmp_path / "p", model=model, mpp=1, pictures=False)
    assert predicted.p_malignant.tolist() == pytest.approx(scores.p_malignant.tolist(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_learnable", [False, True])
def test_train_warns_at_chance_level(tmp_path, caplog, is_learnable):
    for seed in range(200):
        label = ("benign", "malignant")[seed % 2]
        save_image(
            tmp_path / f"data/{label}/{seed}.png", make_image(is_learnable and seed % 2, seed)
        )
    settings = FAST_SETTINGS | {"epochs": 4, "learning_rate": 3e-3, "augment": False}
    card = slidemaps.train(tmp_path / "data", tmp_path / "model", **settings).card
    for text in (caplog.text, " ".join(card.limits)):
        assert ("learnt nothing" in text) != is_learnable
