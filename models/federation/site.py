"""The site side of federated training, and a simulation of several sites in one process."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from models.bundle.card import ModelCard
from models.bundle.preprocessing import Pixels
from models.bundle.stain_colors import compute_hue_range
from models.data.datasets import LabeledImage
from models.data.splits import assign_splits
from models.errors import ModelError
from models.federation import protocol
from models.federation.protocol import Request, pack_message
from models.metrics import Predictions
from models.networks.classifier import Classifier
from models.training import calibration
from models.training.config import FederatedConfig
from models.training.model_spec import summarize_dataset
from models.training.sampling import ImageSet, Sampler
from models.training.trainer import Trainer, run_steps

log = logging.getLogger(__name__)

DescribeHeatmap = Callable[[Classifier, ModelCard, Pixels], ModelCard]

PARTITIONS = ("equal", "site", "skewed")
_DIRICHLET_ALPHA = 0.5  # the common benchmark for non-IID label distributions


class _RoundState(NamedTuple):
    """A round in progress. Its optimizer persists across parts."""

    number: int
    next_part: int
    trainer: Trainer
    steps: Iterator[Tensor]


class Site:
    """Keeps only caches between rounds, so that a restarted site loses nothing."""

    def __init__(
        self,
        images: Sequence[LabeledImage],
        device: str,
        describe_heatmap: DescribeHeatmap,
        is_split: bool = False,
    ) -> None:
        self._images, self._device, self._describe_heatmap = list(images), device, describe_heatmap
        self._is_split = is_split
        self._prepared_for: tuple[ModelCard, FederatedConfig] | None = None
        self._active_round: _RoundState | None = None

    def split_images(self, config: FederatedConfig) -> list[LabeledImage]:
        if self._is_split:
            return self._images
        return assign_splits(self._images, config.split_shares, config.seed)

    def handle_request(self, record: RecordDict) -> RecordDict:
        try:
            request = protocol.unpack_message(record, Request)
            if request.step == "introduce":
                return pack_message(
                    protocol.Introduction(data=summarize_dataset(self._images, request.recipe))
                )
            if request.card is None or request.step in ("keep", "leave"):
                return pack_message(protocol.Message())
            self._prepare(request.card, request.recipe)
            if request.step == "count":
                return pack_message(
                    protocol.SampleCount(
                        samples=Sampler(self._train_set, request.recipe).crop_count
                    )
                )
            weights = record.array_records["weights"].to_torch_state_dict()
            self._classifier.network.load_state_dict(weights)
            steps = {"train": self._train, "validate": self._validate, "describe": self._describe}
            return steps[request.step](request)
        except Exception as error:  # the cause may name a patient's file, so it stays here
            log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
            failure = f"it failed with {type(error).__name__}; the cause is in the site's own log"
            return pack_message(protocol.Failure(failure=failure))

    def _prepare(self, card: ModelCard, config: FederatedConfig) -> None:
        if self._prepared_for == (card, config):
            return
        images = self.split_images(config)
        self._train_set, self._valid_set = ImageSet.from_splits(images, card, config.whole_images)
        self._classifier, self._prepared_for = Classifier(card), (card, config)

    def _create_trainer(self, config: FederatedConfig, epoch_steps: int | None = None) -> Trainer:
        return Trainer(
            self._classifier, self._train_set, config, self._device, epoch_steps=epoch_steps
        )

    def _start_round(self, request: Request) -> _RoundState:
        config = request.recipe
        trainer = self._create_trainer(config, request.steps_per_epoch)
        trainer.epochs_done = (request.round - 1) * config.local_epochs
        is_late = request.round > config.local_batch_norm_rounds
        epochs = (trainer.iter_epoch_steps(is_late) for _ in range(config.local_epochs))
        return _RoundState(request.round, 0, trainer, itertools.chain.from_iterable(epochs))

    def _train(self, request: Request) -> RecordDict:
        state = self._active_round if request.part else self._start_round(request)
        self._active_round = None
        if state is None or (state.number, state.next_part) != (request.round, request.part):
            raise ModelError(f"this site missed part of round {request.round}; it joins the next")
        state.trainer.set_proximal_weights()
        loss = run_steps(itertools.islice(state.steps, request.recipe.local_steps))
        if request.part + 1 < request.parts_per_round:
            self._active_round = state._replace(next_part=request.part + 1)
        update = protocol.Update(samples=state.trainer.sampler.crop_count, loss=loss)
        return pack_message(update, ArrayRecord(self._classifier.network.state_dict()))

    def _validate(self, request: Request) -> RecordDict:
        data, card = self._valid_set, self._valid_set.card
        if len(data) < protocol.MIN_VALIDATION_IMAGES:
            return pack_message(protocol.Validation(images=0))
        logits = self._create_trainer(request.recipe).predict_images(data)
        predictions = Predictions(data.labels, calibration.pool_probabilities(card, logits))
        metrics = predictions.compute_summary(np.ones(len(data)))
        candidates = calibration.list_calibration_candidates(card, request.recipe.calibrate)
        return pack_message(
            protocol.Validation(
                images=len(data),
                loss=calibration.compute_mean_loss(card, logits, data.labels),
                accuracy=metrics["accuracy"],
                roc_auc=min(1.0, metrics["roc_auc"]) if np.isfinite(metrics["roc_auc"]) else None,
                candidate_losses=calibration.compute_candidate_losses(
                    candidates, logits, data.labels
                ),
            )
        )

    def _describe(self, request: Request) -> RecordDict:
        tiles, card = self._train_set.sample_tiles(), self._train_set.card
        self._prepared_for = None  # building the explainer modifies the classifier
        heatmap = self._describe_heatmap(self._classifier.cpu(), card, tiles).heatmap
        return pack_message(protocol.Appearance(heatmap=heatmap, colours=compute_hue_range(tiles)))


class LocalLink:
    def __init__(self, sites: Mapping[str, Site]) -> None:
        self._sites, self.names = sites, sorted(sites)

    def list_available(self) -> list[str]:
        return self.names

    def send_request(self, names: list[str], request: RecordDict) -> Mapping[str, RecordDict | str]:
        return {name: self._sites[name].handle_request(request) for name in names}


def partition_images(
    images: Sequence[LabeledImage], partition: str, count: int | None, seed: int
) -> dict[str, list[LabeledImage]]:
    """Return each site's images. All images of a patient go to one site."""
    shards = (
        _partition_by_site(images, count)
        if partition == "site"
        else _partition_randomly(images, partition, count or 3, seed)
    )
    for name, shard in shards.items():
        if sum(image.split == "train" for image in shard) < 2:
            raise ModelError(
                f"{name} gets fewer than two training images; use fewer --sites or another --seed"
            )
    return shards


def _partition_by_site(
    images: Sequence[LabeledImage], count: int | None
) -> dict[str, list[LabeledImage]]:
    shards = defaultdict(list)
    for image in images:
        if not image.site:
            raise ModelError(f"{image.path} has no site; --partition site needs a site column")
        shards[image.site].append(image)
    if count not in (None, len(shards)):
        raise ModelError(f"the data has {len(shards)} sites, not {count}; leave out --sites")
    return shards


def _partition_randomly(
    images: Sequence[LabeledImage], partition: str, count: int, seed: int
) -> dict[str, list[LabeledImage]]:
    rng, groups = np.random.default_rng(seed), defaultdict(list)
    for image in sorted(images, key=lambda image: image.digest):
        groups[image.group].append(image)
    class_fractions = {
        label: rng.dirichlet([_DIRICHLET_ALPHA] * count)
        if partition == "skewed"
        else np.ones(count)
        for label in sorted({image.label for image in images})
    }
    counts: list[Counter[tuple[str | None, str]]] = [Counter() for _ in range(count)]
    shards: list[list[LabeledImage]] = [[] for _ in range(count)]
    members = list(groups.values())
    for group in (members[index] for index in rng.permutation(len(members))):
        stratum = (group[0].split, group[0].label)
        site = min(
            range(count),
            key=lambda s: (
                counts[s][stratum] / (class_fractions[stratum[1]][s] + 1e-9),
                len(shards[s]),
            ),
        )
        counts[site][stratum] += len(group)
        shards[site] += group
    return {f"site-{index + 1}": shard for index, shard in enumerate(shards)}
