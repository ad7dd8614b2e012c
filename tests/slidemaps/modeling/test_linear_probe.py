"""`train --encoder`, and its bundles in every other command."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import shapely
import torch

import slidemaps
from models.bundle.loader import open_bundle
from models.bundle.registry import NAMED_ENCODERS
from models.data.datasets import LabeledImage
from models.networks.weights import load_classifier
from models.training.linear_probe import choose_folds
from models.training.sampling import ImageSet
from tests.support import encoders, images, slides
from tests.support.bundles import make_card
from tests.support.slides import PINK, PURPLE

TUMOR_MM2 = 0.192**2


def write_tiles(directory, colors, patients=12, tiles_per_patient=6):
    """Write tiles and labels.csv, assigning classes to patients round-robin."""
    rng, rows = np.random.default_rng(0), []
    for patient, index in np.ndindex(patients, tiles_per_patient):
        label = list(colors)[patient % len(colors)]
        shade = colors[label] + rng.normal(0, 6, 3)
        tile = slides.paint_box(slides.make_background(96, 96), (0, 0, 96, 96), shade)
        rows.append(
            (images.save_image(directory / f"{patient}-{index}.png", tile).name, label, patient)
        )
    pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(
        directory / "labels.csv", index=False
    )
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"), {"benign": PINK, "malignant": PURPLE})


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    encoders.save_tiny_encoder(directory := tmp_path_factory.mktemp("encoder"))
    return directory


@pytest.fixture(scope="module")
def head(data, encoder, tmp_path_factory):
    return slidemaps.train(data, tmp_path_factory.mktemp("out") / "head", encoder=encoder, mpp=1)


@pytest.fixture(scope="module")
def slide_result(run, head, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mapped")
    [result] = run(
        slides.write_svs_slide(directory / "a.svs"), directory / "out", model=head.directory
    )
    return result


def test_bundle_stores_only_head(head, encoder):
    stored = safetensors.numpy.load_file(head.directory / "weights.safetensors")
    assert {n: t.shape for n, t in stored.items()} == {"head.weight": (1, 96), "head.bias": (1,)}
    card = open_bundle(head.directory).card
    assert (card.encoder.source, card.heatmap.method) == (str(encoder), "rollout")
    assert card.training["validation_roc_auc"] == 1 and card.training["folds"] == 5
    assert card.familiarity and card.palette and card.sure.malignant_from


def test_evaluate_uses_only_test_patients(head, data, tmp_path):
    slidemaps.evaluate(head.directory, data, tmp_path, mpp=1, explain_tiles=4)
    splits = pd.read_csv(head.directory.with_name("head-private") / "splits.csv")
    assert set(splits["split"]) == {"train", "test"}
    assert len(pd.read_csv(tmp_path / "scores.csv")) == (splits["split"] == "test").sum()
    assert json.loads((tmp_path / "metrics.json").read_text())["roc_auc"] == 1


def test_run_maps_slide_and_exports_encoder_embeddings(slide_result, head):
    [row] = pd.read_csv(slide_result.directory.parent / "slides.csv").itertuples()
    assert row.malignant_mm2 == pytest.approx(TUMOR_MM2, rel=0.05) and row.slide_call != "benign"
    assert (slide_result.tiles["certainty"] == "sure").mean() > 0.9
    slidemaps.export(slide_result.directory.parent, embeddings=True)
    classifier, tiles = load_classifier(head), torch.tensor(slide_result.tile_images().compute())
    with h5py.File(slide_result.directory / "embeddings-head.h5") as file:
        expected = classifier.embed(classifier.encode(tiles))
        np.testing.assert_allclose(file["features"][:], expected, rtol=1e-3, atol=1e-3)


def test_head_can_be_finetuned(slide_result, head, data, tmp_path):
    output_directory = shutil.copytree(slide_result.directory.parent, tmp_path / "out")
    correction = slides.make_feature(shapely.box(576, 384, 768, 576), "Benign")
    slides.write_geojson(
        output_directory / slide_result.directory.name / "corrections.geojson", correction
    )
    [finetuned] = slidemaps.teach(
        output_directory, tmp_path / "taught", model=head.directory
    ).bundles
    continued = slidemaps.train(data, tmp_path / "continued", start_from=head.directory, mpp=1)
    tiles = torch.tensor(
        np.array([slides.make_background(28, 28, color) for color in (PINK, PURPLE)])
    )
    for bundle in (finetuned, continued):
        assert bundle.card.encoder == head.card.encoder
        assert (load_classifier(bundle)(tiles)[:, 0] > 0).tolist() == [False, True]


def test_moved_or_modified_encoder_raises(head, encoder, data, tmp_path):
    copy, moved = shutil.copytree(head.directory, tmp_path / "head"), tmp_path / "moved"
    card = json.loads((copy / "card.json").read_text())
    card["encoder"]["source"] = str(moved)
    (copy / "card.json").write_text(json.dumps(card))
    with pytest.raises(slidemaps.ModelError, match=r"is missing; if they are in another directory"):
        slidemaps.predict(data / "0-0.png", model=copy)
    assert slidemaps.list_models(copy)[0].identity == head.identity

    shutil.copytree(encoder, moved)
    assert slidemaps.predict(data / "1-0.png", model=copy)["label"].tolist() == ["malignant"]
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\0\0")
    with pytest.raises(slidemaps.ModelError, match="encoder of head has changed"):
        slidemaps.predict(data / "0-0.png", model=copy)


def test_offline_node_uses_pinned_revision(tmp_path, monkeypatch):
    """Also three classes, and no pixel size."""
    encoders.use_offline_hub(monkeypatch, tmp_path / "hub")
    encoders.save_tiny_encoder(
        snapshot := encoders.create_hub_snapshot(tmp_path / "hub", "lab/tiny")
    )
    colors = {"normal": PINK, "stroma": (120, 200, 160), "tumour": PURPLE}
    data = write_tiles(tmp_path / "tiles", colors, patients=9, tiles_per_patient=2)
    bundle = slidemaps.train(data, tmp_path / "head", encoder="lab/tiny")
    assert (bundle.card.encoder.revision, bundle.card.field_um) == (encoders.COMMIT, None)
    assert bundle.card.input_px == 56  # twice the encoder's own size

    (snapshot.parents[1] / "refs" / "main").write_text("f" * 40)
    tiles = torch.tensor(
        np.array([slides.make_background(56, 56, color) for color in colors.values()])
    )
    assert load_classifier(bundle)(tiles).argmax(1).tolist() == [0, 1, 2]
    shutil.rmtree(snapshot)
    with pytest.raises(slidemaps.ModelError, match=f"lab/tiny --revision {encoders.COMMIT}"):
        load_classifier(bundle)


@pytest.mark.parametrize(
    "option", [{"arch": "resnet18"}, {"epochs": 3}, {"recipe": "wu-2024"}, {"from_scratch": True}]
)
def test_inapplicable_options_are_rejected(data, encoder, tmp_path, option):
    flag = next(iter(option)).replace("_", "-")
    with pytest.raises(slidemaps.SlideError, match=f"--{flag} does not apply"):
        slidemaps.train(data, tmp_path / "head", encoder=encoder, **option)


def test_all_layers_is_rejected_for_frozen_encoder(head, data, tmp_path):
    with pytest.raises(slidemaps.SlideError, match="is frozen"):
        slidemaps.train(data, tmp_path / "all", start_from=head.directory, all_layers=True, mpp=1)


@pytest.mark.parametrize(
    ("patients", "tiles_per_patient"), [(4, 1), (4, 5), (7, 3), (30, 2), (8, 60)]
)
def test_folds_group_patients_and_retain_all_classes(patients, tiles_per_patient):
    labels, splits = ("benign", "malignant"), ["valid"] * 2 + ["train"] * patients
    labeled_images = [
        LabeledImage(Path(f"{p}-{n}"), labels[p % 2], patient=str(p), split=splits[p])
        for p, n in np.ndindex(patients, tiles_per_patient)
    ]
    data = ImageSet(labeled_images, make_card("test_vit"), full_images=False)
    folds, patient = choose_folds(data, seed=0), np.arange(patients).repeat(tiles_per_patient)
    for fold in folds.held_out:
        assert fold.any() and not set(patient[fold]) & set(patient[~fold])
        assert set(data.labels[~fold]) == {0, 1}
    # A large validation split is kept apart, and otherwise every image is held out once.
    times_held_out = np.sum(folds.held_out, axis=0)
    assert (times_held_out == (patient < 2 if tiles_per_patient == 60 else 1)).all()
    assert (folds.is_fitted == (patient >= 2 if tiles_per_patient == 60 else True)).all()


def test_models_list_prints_encoders(head, encoder, capsys):
    slidemaps.list_models.print_result([head], {})
    stdout = capsys.readouterr().out
    assert set(NAMED_ENCODERS) <= set(stdout.splitlines()) and f"a head on {encoder}" in stdout
