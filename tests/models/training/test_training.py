import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import slidemaps
from models.data.datasets import find_labeled_images, validate_images
from models.errors import ModelError
from models.networks.classifier import SHORT_NAMES, resolve_architecture
from models.networks.weights import load_classifier
from models.training.calibration import calibrate_card
from models.training.config import TrainingConfig
from models.training.sampling import ImageSet, Sampler
from models.training.trainer import Trainer
from tests.support.bundles import make_card
from tests.support.images import make_image, save_image, write_labeled_dataset

QUICK = {"arch": "test_resnet", "from_scratch": True, "epochs": 3, "batch_size": 8, "mpp": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_labeled_dataset(tmp_path_factory.mktemp("data"))


def test_training_resume_is_deterministic(data, tmp_path, monkeypatch):
    uninterrupted = slidemaps.train(data, tmp_path / "a", **QUICK)
    step, steps = Trainer._run_step, []

    def run_step_or_interrupt(self, number, *batch):
        steps.append(number)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return step(self, number, *batch)

    monkeypatch.setattr(Trainer, "_run_step", run_step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        slidemaps.train(data, tmp_path / "b", **QUICK)
    with pytest.raises(ModelError, match="other data or settings"):
        slidemaps.train(data, tmp_path / "b", **QUICK, seed=1)
    resumed = slidemaps.train(data, tmp_path / "b", **QUICK)
    assert resumed.card.weights_sha256 == uninterrupted.card.weights_sha256 and steps.count(0) == 1

    curves = EventAccumulator(str(tmp_path / "b/training/tensorboard")).Reload()
    losses = [point.value for point in curves.Scalars("loss/valid")]
    assert len(losses) == 3 and resumed.card.training["best_epoch"] == np.argmin(losses) + 1
    with pytest.raises(ModelError, match="already holds a model"):
        slidemaps.train(data, tmp_path / "b", **QUICK)


def test_fomina_2022_preset(data, tmp_path):
    card = slidemaps.train(
        data, tmp_path, arch="test_vit", recipe="fomina-2022", epochs=1, mpp=1
    ).card
    assert (card.tile_px, card.logit_count, card.field_um) == (256, 1, 32)
    assert card.calibration.scale == 1 and card.heatmap.cells == 16
    assert card.attribution == "class_token"


@pytest.mark.slow
def test_three_classes_without_mpp(tmp_path):
    for seed in range(36):
        pixels = np.roll(make_image(0, seed), seed % 3, axis=2)
        save_image(tmp_path / f"data/{'abc'[seed % 3]}/{seed}.png", pixels)
    settings = QUICK | {"mpp": None, "augment": False, "epochs": 20, "learning_rate": 3e-3}
    bundle = slidemaps.train(tmp_path / "data", tmp_path / "model", **settings)
    metrics = slidemaps.evaluate(bundle.directory, tmp_path / "data", tmp_path / "out")
    assert bundle.card.logit_count == 3 and metrics["accuracy"] == 1 and metrics["images"] < 9
    metrics = slidemaps.evaluate(bundle.directory, tmp_path / "data", tmp_path / "out", split="all")
    maps = metrics["explanations"]["models"]["model"]
    for method in (maps, maps["attribution"]):
        assert method["localisation"]["mosaics"]["mixed_tiles"] == 32
        assert method["curves"]["deletion"][0] > 0.5  # each image's own class is explained


def write_single_class(directory):
    lines = (directory / "labels.csv").read_text().splitlines()
    (directory / "labels.csv").write_text("\n".join(line for line in lines if "malig" not in line))


def write_patient_in_two_splits(directory):
    rows = [
        "path,label,patient,split",
        "benign/0-0.png,benign,P0,train",
        "benign/0-1.png,benign,P0,test",
    ]
    (directory / "labels.csv").write_text("\n".join(rows))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda directory: (directory / "benign/0-1.png").write_text("x"), r"unusable.*0-1\.png"),
        (lambda directory: (directory / "benign/0-1.png").unlink(), r"unusable.*0-1\.png"),
        (write_single_class, r"only one class \(benign\)"),
        (write_patient_in_two_splits, r"two splits.*P0 \(test and train\)"),
    ],
)
def test_invalid_data_raises_before_training(tmp_path, corrupt, cause):
    corrupt(write_labeled_dataset(tmp_path / "data"))
    with pytest.raises(ModelError, match=cause):
        slidemaps.train(tmp_path / "data", tmp_path / "model", **QUICK)
    assert not (tmp_path / "model").exists()


def test_short_names_resolve_to_timm():
    assert [resolve_architecture(name.upper()) for name in SHORT_NAMES] == list(
        SHORT_NAMES.values()
    )
    assert resolve_architecture("ViT-B/16") == resolve_architecture("vit_b_16")


def make_sampler(directory):
    images = validate_images(find_labeled_images(directory, mpp=1))
    return Sampler(
        ImageSet(images, make_card("test_resnet", 32), full_images=False), TrainingConfig()
    )


def test_sampler_balances_rare_class(tmp_path):
    for seed in range(40):
        save_image(
            tmp_path / f"{'benign' if seed > 3 else 'malignant'}/{seed}.png", make_image(0, seed)
        )
    crops = make_sampler(tmp_path).plan_epoch(np.random.default_rng(0), None)
    assert np.mean([crop.label for crop in crops]) == pytest.approx(0.5, abs=0.08)


def test_mining_selects_top_crops(tmp_path):
    for seed in range(8):
        pixels = make_image(0, seed, 192)
        pixels[:, : 80 * (seed % 2)] //= 3
        save_image(tmp_path / f"{('benign', 'malignant')[seed % 2]}/{seed}.png", pixels)

    def score_darkness(tiles):
        return np.array([(tile[..., 1] < 100).mean() for tile in tiles])

    crops = make_sampler(tmp_path).plan_epoch(np.random.default_rng(0), score_darkness)
    assert max(crop.x for crop in crops if crop.label) < 0.45


def test_calibration_corrects_overconfidence():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(0, 2, 2000)
    labels = (rng.random(2000) < 1 / (1 + np.exp(-true_logits))).astype(int)
    card = calibrate_card(
        make_card("test_resnet"), list(4 * true_logits[:, None, None] + 4), labels
    )
    assert (card.calibration.scale, card.calibration.bias) == pytest.approx((0.25, -1), rel=0.15)


def test_start_from_loads_weights(data, tmp_path):
    first = slidemaps.train(data, tmp_path / "first", **QUICK | {"epochs": 1})
    settings = {"start_from": first.directory, "epochs": 1, "learning_rate": 1e-9, "mpp": 1}
    second = slidemaps.train(data, tmp_path / "second", **settings)
    before, after = (load_classifier(bundle).network.fc.weight for bundle in (first, second))
    assert (before - after).abs().max() < 1e-6
    assert second.card.training["started_from"]["weights_sha256"] == first.card.weights_sha256
    with pytest.raises(slidemaps.SlideError, match="leave out --arch"):
        slidemaps.train(data, tmp_path / "third", **settings, tile_px=64)
