"""Train one bundled network. Each stage is saved, so an interrupted run resumes from the last.

Stage 1 excludes all benign biopsies. Stage 2 runs twice, each time without half of them, so that
they can be evaluated on networks that never saw them. Stage 3 includes all. A final consistency
stage trains each of these three to score a window and its corrupted copy the same.

Usage: python -m scripts.bundled.train NAME DATA START_WEIGHTS DIRECTORY
"""

import copy
import math
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.random import Generator
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from models.filesystem import write_atomically
from models.networks.classifier import Classifier
from scripts.bundled.dataset import (
    BENIGN_BIOPSIES,
    BIOPSY_HALVES,
    WindowSampler,
    corrupt_window,
    read_fields,
)
from scripts.bundled.losses import Batch
from scripts.bundled.networks import NETWORKS, BundledNetwork, Stage

_BATCH_SIZE = 16
_WARMUP_STEPS = 40
_EMA_FRACTION = 0.2
_STEPS_PER_REPORT = 100


def train_network(
    network: BundledNetwork, data: Path, start_weights: Path, directory: Path
) -> None:
    def run_stage(
        name: str, stage: Stage, start: Classifier, excluded: tuple[str, ...]
    ) -> Classifier:
        if not (path := directory / f"{name}.safetensors").exists():
            print(f"Training {name} for {network.card.name}", flush=True)
            sampler = WindowSampler(read_fields(data, "train", excluded))
            fitted = _fit_stage(network, start, sampler, stage, seed=sum(name.encode()))
            weights = {key: values.contiguous() for key, values in fitted.state_dict().items()}
            with write_atomically(path) as temporary_path:
                safetensors.torch.save_file(weights, temporary_path)
        return network.read_stage(path)

    stages, start, ablations = network.stages, network.load_start_weights(start_weights), []
    first = run_stage("no-biopsies", stages.no_biopsies, start, BENIGN_BIOPSIES)
    for i, half in enumerate(BIOPSY_HALVES):
        ablations.append(run_stage(f"without-{i}", stages.half_of_biopsies, first, half))
        run_stage(f"steady-without-{i}", stages.steadying_a_trial, ablations[-1], half)
    one, other = ablations
    _blend_weights(
        one, other, fraction=0.5
    )  # they have the same initialization, so they can be averaged
    run_stage("steady", stages.steadying, run_stage("final", stages.all_biopsies, one, ()), ())


def _fit_stage(
    network: BundledNetwork, start: Classifier, sampler: WindowSampler, stage: Stage, seed: int
) -> Classifier:
    """Train one stage and return the moving average of the weights."""
    steps, rate = stage.steps, stage.peak_learning_rate
    model = copy.deepcopy(start).to(memory_format=torch.channels_last).train()
    averaged, losses = copy.deepcopy(model), []
    for name in network.frozen_layers:
        model.network.get_submodule(name).requires_grad_(False).eval()
    if stage.is_paired:  # half a batch is too few windows for its statistics
        model.eval()
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0.05, fused=True)
    for step in range(steps):
        rng = np.random.default_rng([seed, step])
        loss = network.loss(model, _sample_batch(sampler, network.window_px, stage, rng))
        optimizer.param_groups[0]["lr"] = rate * _compute_rate_factor(step + 1, steps)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 3)
        optimizer.step()
        _blend_weights(averaged, model, fraction=1 / max(1, min(step / 4, _EMA_FRACTION * steps)))
        losses.append(loss.item())
        if len(losses) % _STEPS_PER_REPORT == 0:
            mean = np.mean(losses[-_STEPS_PER_REPORT:])
            print(f"Step {len(losses)} of {steps}: loss {mean:.3f}", flush=True)
    return averaged


def _sample_batch(sampler: WindowSampler, side_px: int, stage: Stage, rng: Generator) -> Batch:
    count = _BATCH_SIZE // 2 if stage.is_paired else _BATCH_SIZE
    windows = [sampler.sample_window(side_px, rng, stage.scattered_share) for _ in range(count)]
    if stage.is_paired:
        windows += [corrupt_window(window, rng) for window in windows]
    pixels, quarters, is_mosaic = (torch.tensor(np.stack(p)) for p in zip(*windows, strict=True))
    return Batch(pixels, quarters.float(), is_mosaic, stage.is_paired)


def _compute_rate_factor(step: int, steps: int) -> float:
    return min(1, step / _WARMUP_STEPS) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def _blend_weights(target: Classifier, other: Classifier, fraction: float) -> None:
    target_tensors, source_tensors = (
        [values for values in model.state_dict().values() if values.is_floating_point()]
        for model in (target, other)
    )
    get_ema_multi_avg_fn(1 - fraction)(target_tensors, source_tensors, None)


if __name__ == "__main__":
    train_network(NETWORKS[sys.argv[1]], *map(Path, sys.argv[2:5]))
