import numpy as np
import pandas as pd
import pytest
import torch

import slidemaps
from models.bundle.class_labels import ClassLabelMapping
from models.data.datasets import find_labeled_images, validate_images
from models.data.splits import assign_splits
from models.errors import ModelError
from models.federation import protocol
from models.federation.aggregation import (
    ArrayRecord,
    average_weights,
    find_incompatibility,
    negotiate_card,
)
from models.federation.site import Site, partition_images
from models.training.config import FederatedConfig
from models.training.model_spec import DatasetSummary, create_card, initialize_classifier
from models.training.trainer import Trainer
from tests.support.bundles import make_card
from tests.support.images import write_labeled_dataset

QUICK = {"arch": "test_resnet", "from_scratch": True, "rounds": 3, "batch_size": 8, "mpp": 1}
QUICK["split_shares"] = (0.6, 0.3, 0.1)  # enough for each site to validate


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_labeled_dataset(tmp_path_factory.mktemp("data"), patients=30, images_per_patient=4)


def read_rounds(directory):
    return pd.read_csv(directory / "training/rounds.csv")


def test_average_weights_uses_sample_counts():
    sent = [([1.0, -2.0], 1, 10), ([3.0, 0.0], 2, 30), ([0.0, 4.0], 8, 60)]
    mean = average_weights(
        [
            (ArrayRecord({"w": torch.tensor(values), "batches": torch.tensor(batches)}), samples)
            for values, batches, samples in sent
        ]
    ).to_torch_state_dict()
    assert mean["w"].tolist() == pytest.approx([0.1 + 0.9, -0.2 + 2.4])
    assert mean["batches"].item() == 6  # 0.1 + 0.6 + 4.8 = 5.5, rounded and not cut off
    assert (mean["w"].dtype, mean["batches"].dtype) == (torch.float32, torch.int64)


def test_simulation_learns_and_logs_rounds(data, tmp_path):
    settings = QUICK | {"rounds": 8, "local_epochs": 2, "learning_rate": 3e-3, "augment": False}
    bundle = slidemaps.federate_simulate(data, tmp_path / "model", **settings)
    metrics = slidemaps.evaluate(bundle.directory, data, tmp_path / "out", mpp=1, explain_tiles=0)
    assert metrics["accuracy"] == 1 and metrics["images"] < 20
    last = read_rounds(bundle.directory).query("round == 8").set_index("site")
    sites, overall = last.drop("(all)"), last.loc["(all)"]
    assert list(sites.index) == bundle.card.training["sites"] == ["site-1", "site-2", "site-3"]
    assert overall.train_loss == pytest.approx(np.average(sites.train_loss, weights=sites.samples))


@pytest.mark.slow
def test_local_steps_equal_and_synchronized(data, tmp_path, monkeypatch):
    take_step, steps = Trainer._run_step, []

    def record_step(self, step, *batch):
        steps.append(
            (self.sampler.crop_count, step, self.final_model.network.fc.weight.sum().item())
        )
        return take_step(self, step, *batch)

    monkeypatch.setattr(Trainer, "_run_step", record_step)
    settings = QUICK | {"rounds": 2, "local_steps": 2, "batch_size": 6, "partition": "skewed"}
    slidemaps.federate_simulate(data, tmp_path, **settings)
    taken = pd.DataFrame(steps, columns=["site", "step", "weights"]).pivot(
        index="step", columns="site", values="weights"
    )
    assert max(taken.columns) > 1.5 * min(taken.columns)
    assert taken.notna().all(axis=None) and len(taken) == 8  # 24 images a site, in batches of 6
    assert taken.nunique(axis=1).tolist() == [1, 3] * 4


@pytest.mark.slow
def test_failed_site_rejoins_next_round(data, tmp_path, monkeypatch):
    train, restarted = Site._train, []

    def drop_round_state(self, request):
        if request.part == 1 and not restarted:
            restarted.append(self)
            self._active_round = None
        return train(self, request)

    monkeypatch.setattr(Site, "_train", drop_round_state)
    slidemaps.federate_simulate(data, tmp_path, **QUICK | {"rounds": 2, "local_steps": 1})
    rounds = read_rounds(tmp_path)
    assert rounds.dropna(subset="left_out")[["round", "site"]].values.tolist() == [[1, "site-1"]]
    assert rounds.query("round == 2").train_loss.count() == 4


def test_small_validation_set_reports_no_metrics(tmp_path):
    data = write_labeled_dataset(tmp_path / "data", patients=20, images_per_patient=2)
    bundle = slidemaps.federate_simulate(data, tmp_path / "model", **QUICK | {"rounds": 1})
    assert read_rounds(bundle.directory).valid_loss.isna().all()
    assert "not calibrated" in bundle.card.limits[-1]


@pytest.mark.parametrize("local_steps", [None, 2])
@pytest.mark.slow
def test_simulation_resume_is_deterministic(data, tmp_path, monkeypatch, local_steps):
    settings = QUICK | {"client_fraction": 0.7, "local_steps": local_steps}
    uninterrupted = slidemaps.federate_simulate(data, tmp_path / "a", **settings)
    train, trained = Site._train, []

    def train_until_stopped(self, request):
        if request.part == request.parts_per_round - 1:
            trained.append(request.round)
            if len(trained) == 4:
                raise KeyboardInterrupt
        return train(self, request)

    monkeypatch.setattr(Site, "_train", train_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        slidemaps.federate_simulate(data, tmp_path / "b", **settings)
    resumed = slidemaps.federate_simulate(data, tmp_path / "b", **settings)
    assert trained == [1, 1, 2, 2, 2, 2, 3, 3]
    assert resumed.card.weights_sha256 == uninterrupted.card.weights_sha256
    assert read_rounds(resumed.directory).equals(read_rounds(uninterrupted.directory))


def corrupt_sites(monkeypatch, corrupt, count):
    train, corrupted = Site._train, []

    def train_and_corrupt(self, request):
        reply = train(self, request)
        if self not in corrupted and len(corrupted) < count:
            corrupted.append(self)
        if self in corrupted:
            weights = reply["weights"].to_torch_state_dict()
            corrupt(weights)
            reply["weights"] = ArrayRecord(weights)
        return reply

    monkeypatch.setattr(Site, "_train", train_and_corrupt)


def raise_os_error(weights):
    raise OSError("/images/Jane Doe.png is gone")


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda weights: weights["fc.bias"].fill_(np.nan), "fc.bias holds NaN"),
        (lambda weights: weights.update({"fc.bias": torch.zeros(5)}), "wrong shape"),
        (lambda weights: weights.pop("fc.bias"), "not those of this architecture"),
        (raise_os_error, "failed with OSError"),
    ],
)
@pytest.mark.slow
def test_invalid_update_excludes_site(data, tmp_path, monkeypatch, corrupt, reason):
    corrupt_sites(monkeypatch, corrupt, count=1)
    bundle = slidemaps.federate_simulate(data, tmp_path, **QUICK | {"rounds": 1})
    excluded = read_rounds(tmp_path).set_index("site").left_out.dropna()
    assert list(excluded.index) == ["site-1"]
    assert reason in excluded.iloc[0] and "Jane" not in excluded.iloc[0]
    assert bundle.card.training["sites"] == ["site-2", "site-3"]


def test_too_few_sites_raises(data, tmp_path, monkeypatch):
    corrupt_sites(monkeypatch, raise_os_error, count=2)
    with pytest.raises(ModelError, match="only 1 of 3 sites finished round 1"):
        slidemaps.federate_simulate(data, tmp_path, **QUICK)
    assert not (tmp_path / "card.json").exists()


def test_fedprox_reduces_drift(data):
    card, site = (
        make_card("test_resnet", 32),
        Site(validate_images(find_labeled_images(data, 1)), "cpu", None),
    )
    start = initialize_classifier(
        card, FederatedConfig(from_scratch=True), False
    ).network.state_dict()

    def measure_drift(proximal_mu):
        config = FederatedConfig(batch_size=8, rounds=1, proximal_mu=proximal_mu)
        request = protocol.Request(step="train", recipe=config, card=card, round=1)
        reply = site.handle_request(protocol.pack_message(request, ArrayRecord(start)))
        return (reply["weights"].to_torch_state_dict()["fc.weight"] - start["fc.weight"]).norm()

    assert measure_drift(1000) < measure_drift(0) / 3


@pytest.mark.parametrize("partition", ["equal", "skewed"])
def test_partition_does_not_split_patients(data, partition):
    images = assign_splits(validate_images(find_labeled_images(data)), (0.8, 0.1, 0.1), 0)
    shards = list(partition_images(images, partition, 3, seed=1).values())
    assert sum(len({image.patient for image in shard}) for shard in shards) == 30
    assert sum(map(len, shards)) == len(images)
    spread = np.ptp([np.mean([i.label == "benign" for i in shard]) for shard in shards])
    assert spread < 0.25 if partition == "equal" else spread > 0.4


def make_summary(classes=("benign", "malignant"), side_px=96, mpp=1.0):
    return DatasetSummary(
        classes=list(classes), side_px=side_px, mpp=mpp, width_um=mpp and side_px * mpp
    )


@pytest.mark.parametrize(
    ("outlier", "reason"),
    [
        (make_summary(["normal", "tumour"]), "its class 'normal' is none of the model's"),
        (make_summary(mpp=0.5), "0.5 µm/px"),
        (make_summary(side_px=48), "span 48 µm"),
        (make_summary(mpp=None), "pixel size"),
    ],
)
def test_incompatible_site_is_rejected(outlier, reason):
    def propose_card(data):
        return create_card("model", "test_resnet", data, FederatedConfig(), ClassLabelMapping())

    sites = {
        "a": outlier,
        "b": make_summary(),
        "c": make_summary(["Benign"], mpp=0.97),
        "d": make_summary(),
    }
    if outlier.side_px == 48:  # larger tiles can be cropped, so the others would fit its design
        card = propose_card(make_summary())
    else:
        card = negotiate_card(sites, [], FederatedConfig(), propose_card)
        with pytest.raises(ModelError, match="no majority"):
            negotiate_card({"a": outlier, "b": make_summary()}, [], FederatedConfig(), propose_card)
    assert reason in find_incompatibility(outlier, card, FederatedConfig())
    assert [find_incompatibility(sites[name], card, FederatedConfig()) for name in "bcd"] == [
        None
    ] * 3
