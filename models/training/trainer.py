"""The training loop, with its loss functions and prefetching data loaders."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset

from models.bundle.preprocessing import Pixels, cut_tiles, pad_symmetric
from models.bundle.probabilities import Floats, to_p_malignant
from models.devices import count_cpus
from models.errors import ModelError
from models.networks.classifier import Classifier
from models.threads import prefetch_map
from models.training.config import CentralConfig, FederatedConfig, TrainingConfig
from models.training.sampling import Crop, ImageSet, Sampler

_MAX_PROCESSES = 16

Batch = tuple[Pixels, NDArray[np.int64]]

_WARMUP_FRACTION = 0.05
_REWARMUP_STEPS = 20
_EMA_FRACTION = 0.08  # span of the weights' moving average, as a fraction of all steps


def compute_training_loss(
    classifier: Classifier, tiles: Tensor, labels: Tensor, config: TrainingConfig
) -> Tensor:
    network = classifier.network
    features = network.forward_features(classifier.normalize(tiles))
    logits = network.forward_head(features).float()
    if logits.shape[1] == 1:  # against a zero logit, this is binary cross-entropy
        logits = functional.pad(logits, (1, 0))
    loss = functional.cross_entropy(logits, labels, label_smoothing=config.label_smoothing)

    head = network.get_classifier()
    reads_cells = (
        features.ndim == 4 and isinstance(head, nn.Linear) and head.in_features == features.shape[1]
    )
    if config.position_penalty and reads_cells:
        cell_logits = functional.linear(features.permute(0, 2, 3, 1), head.weight).float()
        loss = loss + config.position_penalty * compute_position_bias(cell_logits, labels)
    return loss


def compute_position_bias(cell_logits: Tensor, labels: Tensor) -> Tensor:
    """Return the spatial variance of the class means of `cell_logits` (tile, y, x, logit).

    Zero padding lets a CNN infer position, and it then activates the same cells whatever the
    tissue. Stitched over a slide, that gives a grid artifact instead of an explanation.
    """
    deviations = cell_logits - cell_logits.mean((1, 2), keepdim=True)
    same_class = (labels[:, None] == labels).to(cell_logits.dtype)
    with torch.autocast(cell_logits.device.type, enabled=False):
        class_means = same_class / same_class.sum(1, keepdim=True) @ deviations.flatten(1)
    return class_means.square().mean()


def choose_worker_count(device: torch.device) -> int:
    """Return 0 on a CPU, where training needs the cores and one loader thread is enough."""
    return 0 if device.type == "cpu" else min(_MAX_PROCESSES, count_cpus() - 1)


def load_batches(
    sampler: Sampler, crops: Sequence[Crop], seed: list[int], processes: int
) -> Iterator[Batch]:
    """Yield batches in order. Each has its own seed, so the worker count does not affect it."""
    batches = _BatchDataset(sampler, crops, seed)
    if processes:
        sampler.data.fill_cache(threads=processes)
        loaded = _load_in_workers(batches, min(processes, len(batches)))
    else:
        loaded = prefetch_map(batches.__getitem__, range(len(batches)), threads=1)
    for batch in loaded:
        if isinstance(batch, ModelError):
            raise batch
        yield batch


class _BatchDataset(Dataset[Batch | ModelError]):
    def __init__(self, sampler: Sampler, crops: Sequence[Crop], seed: list[int]) -> None:
        self._sampler, self._crops, self._seed = sampler, list(sampler.iter_batches(crops)), seed

    def __len__(self) -> int:
        return len(self._crops)

    def __getitem__(self, index: int) -> Batch | ModelError:
        rng = np.random.default_rng([*self._seed, 1 + index])
        try:
            return self._sampler.load(self._crops[index], rng)
        except ModelError as error:  # if raised, torch would add a traceback to its message
            return error


def _load_in_workers(batches: _BatchDataset, processes: int) -> Iterator[Batch | ModelError]:
    loader = DataLoader(
        batches,
        batch_size=None,
        num_workers=processes,
        # Forked processes share the cache of images, and do not run the user's script again.
        multiprocessing_context="fork",
        # Arrays come through pipes. Tensors would need /dev/shm, of which containers have little.
        collate_fn=_collate_identity,
        generator=torch.Generator(),  # it would otherwise draw from the one that dropout uses
    )
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's threads do not survive a fork, and it would wait for them
    try:
        return iter(loader)
    finally:
        cv2.setNumThreads(threads)


def _collate_identity(batch: Any) -> Any:
    return batch


class Trainer:
    """Trains a classifier an epoch at a time. Between epochs, its state can be saved."""

    def __init__(
        self,
        classifier: Classifier,
        data: ImageSet,
        config: CentralConfig | FederatedConfig,
        device: str,
        is_trained: bool = False,
        epoch_steps: int | None = None,
        loader_processes: int | None = None,
    ) -> None:
        self._is_trained = is_trained
        self.device = torch.device(device)
        self._loader_processes = (
            choose_worker_count(self.device) if loader_processes is None else loader_processes
        )
        self.epochs_done = 0
        self._steps_taken = 0  # since the optimiser was made
        self._model = classifier.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if isinstance(config, CentralConfig):
            epochs, self._proximal_mu = config.epochs, 0.0
            self.final_model = copy.deepcopy(self._model) if config.average_weights else self._model
        else:  # one schedule spans all rounds, and averaging over sites replaces the EMA
            epochs, self._proximal_mu = config.rounds * config.local_epochs, config.proximal_mu
            self.final_model = self._model
        if config.whole_images or data.card.field_um is None:
            # Tiles fall anywhere on tissue, but a photograph's subject truly is in its middle.
            config = config.model_copy(update={"position_penalty": 0})
        self._card, self._config = data.card, config
        self.sampler = Sampler(data, config, epoch_steps)
        self._total_steps = epochs * self.sampler.batches_per_epoch
        is_transformer = hasattr(classifier.network, "patch_embed")
        self._peak_rate = config.learning_rate or (2e-4 if is_transformer else 4e-4)
        optimizer = torch.optim.SGD if config.optimiser == "sgd" else torch.optim.AdamW
        self._optimizer = optimizer(
            param_groups_weight_decay(self._model, config.weight_decay), fused=True
        )
        self._proximal_weights: list[tuple[Tensor, Tensor]] = []
        self._autocast_dtype = get_autocast_dtype(self.device)
        self._scaler = torch.amp.GradScaler(
            self.device.type, enabled=self._autocast_dtype == torch.float16
        )

    def set_proximal_weights(self) -> None:
        """Set the reference point of the FedProx penalty to the current weights."""
        parameters = self._model.parameters() if self._proximal_mu else ()
        self._proximal_weights = [(weights, weights.detach().clone()) for weights in parameters]

    def train_epoch(self, on_batch: Callable[[], None] = lambda: None) -> float:
        """Train one epoch and return its mean loss."""
        return run_steps(self.iter_epoch_steps(), on_batch)

    def iter_epoch_steps(self, freeze_batch_norm: bool = False) -> Iterator[Tensor]:
        """Run one epoch lazily, yielding each loss. Weights may be replaced between steps."""
        # Seeding by epoch and batch makes a resumed training equal an unbroken one.
        seed = [self._config.seed, self.epochs_done]
        rng = np.random.default_rng(seed)
        torch.manual_seed(int(rng.integers(2**31)))
        can_rank_crops = self.epochs_done or self._is_trained
        crops = self.sampler.plan_epoch(rng, self._predict_p_malignant if can_rank_crops else None)
        batches = load_batches(self.sampler, crops, seed, self._loader_processes)
        self._model.train()
        for layer in self._model.modules() if freeze_batch_norm else ():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        first_step = self.epochs_done * self.sampler.batches_per_epoch
        for step, (tiles, labels) in enumerate(batches, first_step):
            self._steps_taken += 1
            # A new AdamW takes large first steps, which frozen batch norm does not dampen.
            rewarmup = min(1.0, self._steps_taken / _REWARMUP_STEPS) if freeze_batch_norm else 1.0
            rate = rewarmup * self._get_learning_rate(step)
            yield self._run_step(step, self._to_tensor(tiles), self._to_tensor(labels), rate)
        self.epochs_done += 1

    def _run_step(self, step: int, tiles: Tensor, labels: Tensor, rate: float) -> Tensor:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        with self.create_autocast():
            loss = compute_training_loss(self._model, tiles, labels, self._config)
        self._optimizer.zero_grad()
        drift = sum(
            (weights - reference).square().sum() for weights, reference in self._proximal_weights
        )
        self._scaler.scale(loss + self._proximal_mu / 2 * drift).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if self.final_model is not self._model:
            span = max(1.0, min(_EMA_FRACTION * self._total_steps, step / 5))
            self._update_ema(decay=1 - 1 / span)
        return loss.detach()

    def _update_ema(self, decay: float) -> None:
        averaged, current = (
            [values for values in model.state_dict().values() if values.is_floating_point()]
            for model in (self.final_model, self._model)
        )
        get_ema_multi_avg_fn(decay)(averaged, current, None)

    def _get_learning_rate(self, step: int) -> float:
        if not self._config.cosine_schedule:
            return self._peak_rate
        warmup = min(1.0, (step + 1) / (_WARMUP_FRACTION * self._total_steps))
        return self._peak_rate * warmup * (1 + math.cos(math.pi * step / self._total_steps)) / 2

    def predict_tiles(
        self, tiles: Iterable[Pixels], exact: bool = False, dense: bool = False
    ) -> Floats:
        """Return the final model's logits. `exact` uses float32, as slide inference does."""
        self.final_model.eval()
        remaining, logits = iter(tiles), []
        predict = self._predict_dense if dense else self._predict_windows
        with torch.no_grad(), self.create_autocast(enabled=not exact):
            while batch := list(itertools.islice(remaining, self._config.batch_size)):
                logits.append(predict(batch).float().cpu().numpy())
        return np.concatenate(logits)

    def _predict_windows(self, windows: list[Pixels]) -> Tensor:
        return self.final_model(self._to_tensor(np.stack(windows)))

    def _predict_dense(self, windows: list[Pixels]) -> Tensor:
        """Pad by reflection, since on a slide a dense network sees tissue beyond a window."""
        padded = np.stack([pad_symmetric(window, self._card.halo_px) for window in windows])
        features = self.final_model.encode(self._to_tensor(padded))
        halo = features.shape[2] * self._card.halo_px // padded.shape[1]
        return self.final_model.head(nn.functional.pad(features, [-halo] * 4))

    def predict_images(self, data: ImageSet, exact: bool = False) -> list[Floats]:
        """Return, per image, the logits of the windows that cover it."""
        counts = []

        def iter_tiles() -> Iterable[Pixels]:
            for index in range(len(data)):
                covering = cut_tiles(data.get_pixels(index), self._card.input_px)
                counts.append(len(covering))
                yield from covering

        logits = self.predict_tiles(iter_tiles(), exact, self._card.dense)
        return np.split(logits, np.cumsum(counts)[:-1])

    def _predict_p_malignant(self, tiles: Iterable[Pixels]) -> Floats:
        return to_p_malignant(self._card, self.predict_tiles(tiles))

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def create_autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(
            self.device.type, self._autocast_dtype, enabled and self._autocast_dtype is not None
        )

    def _get_components(self) -> dict[str, Any]:
        return {
            "live": self._model,
            "result": self.final_model,
            "optimiser": self._optimizer,
            "scaler": self._scaler,
        }

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._get_components().items()}
        return states | {"epochs_done": self.epochs_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._get_components().items():
            part.load_state_dict(state[name])
        self.epochs_done = state["epochs_done"]


def run_steps(steps: Iterable[Tensor], on_step: Callable[[], None] = lambda: None) -> float:
    """Exhaust `steps` and return the mean loss."""
    losses = []
    for loss in steps:
        losses.append(loss)
        on_step()
    if not math.isfinite(mean_loss := float(torch.stack(losses).mean())):
        raise ModelError("the training loss is no longer a number; lower --learning-rate")
    return mean_loss


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the half-precision dtype that the device supports natively, if any."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if native else None
