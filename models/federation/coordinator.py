"""Coordinate federated averaging: site registration, rounds, checkpoints and calibration.

Replies from sites are untrusted, and are validated before use.
"""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from models.bundle.card import HueRange, ModelCard
from models.bundle.limitations import add_chance_test
from models.errors import ModelError
from models.federation.aggregation import (
    average_weights,
    find_incompatibility,
    negotiate_card,
    validate_weights,
)
from models.federation.protocol import (
    MIN_VALIDATION_IMAGES,
    Appearance,
    Introduction,
    Message,
    Request,
    SampleCount,
    Transport,
    Update,
    Validation,
    pack_message,
    unpack_message,
)
from models.networks.classifier import Classifier
from models.training import calibration
from models.training.config import FederatedConfig
from models.training.model_spec import DatasetSummary, initialize_classifier
from models.training.runner import Checkpoint

log = logging.getLogger(__name__)

_POLL_S = 0.5

ALL_SITES = "(all)"
ROUND_COLUMNS = [
    "round", "site", "left_out", "samples", "train_loss",
    "valid_images", "valid_loss", "valid_accuracy", "valid_roc_auc",
]  # fmt: skip
_UNVALIDATED = (
    f"No site had {MIN_VALIDATION_IMAGES} validation images, so this is the last round's model, "
    "and its probabilities are not calibrated."
)

Row = dict[str, Any]
LossesBySite = dict[str, list[float]]  # summed over images, for each candidate calibration


class SiteRegistry:
    card: ModelCard  # of the model in training, once that is decided

    def __init__(
        self, link: Transport, config: FederatedConfig, min_sites: int, wait_s: float
    ) -> None:
        self.min_sites, self.names = min_sites, link.names
        self.problems: dict[str, str] = {}  # why a site was last left out
        self._link, self._config, self._wait_s = link, config, wait_s

    def negotiate_card(
        self, classes: Sequence[str], design: Callable[[DatasetSummary], ModelCard]
    ) -> ModelCard:
        """Wait for all sites, or until the timeout, and negotiate with those connected."""
        log.info("Waiting up to %g s (--wait) for every site to join", self._wait_s)
        deadline = time.monotonic() + self._wait_s
        while len(self._link.list_available()) < len(self.names) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        if not (summaries := self._request_summaries(self._link.list_available())):
            raise self.make_quorum_error("joined", 0)
        return negotiate_card(summaries, classes, self._config, design)

    def wait_for_sites(self) -> list[str]:
        """Return the compatible sites. Each is queried again, since its data may have changed."""
        deadline, has_waited = time.monotonic() + self._wait_s, False
        while True:
            names = []
            for name, data in self._request_summaries(self._link.list_available()).items():
                if reason := find_incompatibility(data, self.card, self._config):
                    self.exclude_site(name, f"refused: {reason}")
                    self.dismiss_sites(reason, [name])
                else:
                    names.append(name)
            if len(names) >= self.min_sites:
                return names
            is_quorum_impossible = (
                len(names) + len(self.names) - len(self._link.list_available()) < self.min_sites
            )
            if is_quorum_impossible or time.monotonic() > deadline:
                raise self.make_quorum_error("can take part", len(names))
            if not has_waited:
                log.info("Waiting up to %g s (--wait) for more sites", self._wait_s)
            has_waited = True
            time.sleep(min(10 * _POLL_S, self._wait_s))

    def send_request[Kind: Message](
        self,
        names: list[str],
        request: Request,
        reply_type: type[Kind],
        weights: ArrayRecord | None,
    ) -> dict[str, tuple[Kind, ArrayRecord | None]]:
        """Return valid replies in the order of `names`, so that sums are deterministic."""
        replies, valid_replies = self._link.send_request(names, pack_message(request, weights)), {}
        for name in names:
            reply = replies[name]
            try:
                if isinstance(reply, str):
                    raise ModelError(reply)
                message, trained = unpack_message(reply, reply_type), None
                if request.step == "train" and weights is not None:
                    trained = validate_weights(reply.array_records.get("weights"), weights)
                valid_replies[name] = (message, trained)
            except ModelError as error:
                self.exclude_site(name, str(error))
        return valid_replies

    def send_final_model(self, card: ModelCard, weights: dict[str, Any]) -> None:
        """Send the trained model to the compatible sites."""
        summaries = self._request_summaries(self._link.list_available())
        names = [
            name
            for name, data in summaries.items()
            if not find_incompatibility(data, card, self._config)
        ]
        self.send_request(
            names,
            Request(step="keep", recipe=self._config, card=card),
            Message,
            ArrayRecord(weights),
        )

    def dismiss_sites(self, reason: str, names: list[str] | None = None) -> None:
        request = Request(step="leave", recipe=self._config, reason=reason[:2000])
        self._link.send_request(
            self._link.list_available() if names is None else names, pack_message(request)
        )

    def exclude_site(self, name: str, reason: str) -> None:
        log.warning("Left out %s: %s", name, reason)
        self.problems[name] = reason

    def make_quorum_error(self, action: str, count: int) -> ModelError:
        reasons = "".join(f"; {name}: {reason}" for name, reason in self.problems.items())
        return ModelError(
            f"only {count} of {len(self.names)} sites {action}, and {self.min_sites} are needed "
            f"(--min-sites){reasons}. Run the same command again to resume"
        )

    def _request_summaries(self, names: list[str]) -> dict[str, DatasetSummary]:
        replies = self.send_request(
            names, Request(step="introduce", recipe=self._config), Introduction, None
        )
        return {name: message.data for name, (message, _) in replies.items()}


def run_federation(
    registry: SiteRegistry,
    config: FederatedConfig,
    work_directory: Path,
    overwrite: bool,
    on_round: Callable[[list[Row]], None],
    data_key: object = None,
) -> tuple[Classifier, ModelCard]:
    """Run all rounds, resuming from any checkpoint. `on_round` receives all metric rows so far.

    `data_key` identifies the sites' data, if known, so that a run never resumes on other data.
    """
    card = registry.card
    design = card.model_dump(
        include={"architecture", "class_names", "malignant_classes", "tile_px", "spacing_um_px"}
    )
    checkpoint = Checkpoint(work_directory, design, config.model_dump(), data_key)
    state = checkpoint.read(overwrite)
    classifier = initialize_classifier(card, config, resuming=bool(state))
    if state:
        log.info("Resuming after round %d", state["round"])
    state = state or {
        "round": 0,
        "weights": classifier.network.state_dict(),
        "rows": [],
        "best": {},
    }
    candidates = calibration.list_calibration_candidates(card, config.calibrate)
    while state["round"] < config.rounds:
        request = Request(step="train", recipe=config, card=card, round=state["round"] + 1)
        weights, rows, losses = _run_round(
            registry, request, ArrayRecord(state["weights"]), len(candidates)
        )
        state |= {"round": request.round, "weights": weights.to_torch_state_dict()}
        state["rows"] += rows
        if _is_better(losses, state["best"].get("losses", {})):
            state["best"] = {"round": request.round, "weights": state["weights"], "losses": losses}
        checkpoint.write(state)
        on_round(state["rows"])

    best = state["best"]
    classifier.network.load_state_dict(best["weights"])
    appearance = _collect_appearance(
        registry, Request(step="describe", recipe=config, card=card), best["weights"]
    )
    if best["losses"]:
        card = candidates[int(np.sum(list(best["losses"].values()), axis=0).argmin())]
    else:
        log.warning(_UNVALIDATED)
        card = card.model_copy(update={"limits": [*card.limits, _UNVALIDATED]})
    contributors = {row["site"] for row in state["rows"] if row.get("samples")} - {ALL_SITES}
    record = {
        "recipe": config.model_dump(mode="json"),
        "best_round": best["round"],
        "sites": sorted(contributors),
    }
    card = card.model_copy(update=appearance | {"training": record})
    [best_row] = [r for r in state["rows"] if (r["round"], r["site"]) == (best["round"], ALL_SITES)]
    half = best_row["valid_images"] // 2  # sites do not say how many images each class has
    return classifier.eval(), add_chance_test(card, best_row.get("valid_roc_auc"), [half, half])


def _run_round(
    registry: SiteRegistry, request: Request, weights: ArrayRecord, candidate_count: int
) -> tuple[ArrayRecord, list[Row], LossesBySite]:
    config, registry.problems = request.recipe, {}
    ready = registry.wait_for_sites()
    order = np.random.default_rng([config.seed, request.round]).permutation(len(ready))
    count = max(1, int(config.client_fraction * len(ready) + 1e-9))
    selected = [ready[index] for index in sorted(order[:count])]
    weights, trained = _train_and_average(registry, selected, request, weights)
    rows = {name: trained.get(name, {}) for name in registry.names}
    validators, losses = [name for name in ready if name not in registry.problems], {}
    validation_request = request.model_copy(update={"step": "validate"})
    for name, (message, _) in registry.send_request(
        validators, validation_request, Validation, weights
    ).items():
        if message.images and len(message.candidate_losses) == candidate_count:
            scores = message.model_dump(include={"images", "loss", "accuracy", "roc_auc"})
            rows[name] |= {f"valid_{metric}": value for metric, value in scores.items()}
            losses[name] = [message.images * loss for loss in message.candidate_losses]
    for name in registry.names:
        if name not in ready and name not in registry.problems:
            registry.exclude_site(name, "it is not connected, or is still busy")
        rows[name]["left_out"] = registry.problems.get(name)
    overall = rows[ALL_SITES] = _aggregate_rows(list(rows.values()))
    metrics = ", ".join(
        f"{title} {overall[column]:.4f}"
        for column, title in (
            ("train_loss", "training loss"),
            ("valid_loss", "validation loss"),
            ("valid_accuracy", "accuracy"),
        )
        if column in overall
    )
    log.info("Round %d of %d, %d sites: %s", request.round, config.rounds, len(trained), metrics)
    return weights, [{"round": request.round, "site": n} | row for n, row in rows.items()], losses


def _train_and_average(
    registry: SiteRegistry, names: list[str], request: Request, weights: ArrayRecord
) -> tuple[ArrayRecord, dict[str, Row]]:
    """Return the round's averaged weights and a metrics row per contributing site."""
    config, min_replies = request.recipe, min(registry.min_sites, len(names))

    def send_request[Kind: Message](
        request: Request, reply_type: type[Kind], weights: ArrayRecord | None
    ) -> dict[str, tuple[Kind, ArrayRecord | None]]:
        replies = registry.send_request(
            [n for n in names if n not in registry.problems], request, reply_type, weights
        )
        if len(replies) < min_replies:
            raise registry.make_quorum_error(f"finished round {request.round}", len(replies))
        return replies

    if config.local_steps:
        # Every site takes the mean number of steps. Otherwise a large site would count twice: by
        # its steps and by its weight in the average.
        sizes = send_request(request.model_copy(update={"step": "count"}), SampleCount, None)
        batches = statistics.fmean(size.samples for size, _ in sizes.values()) / config.batch_size
        parts = max(1, round(batches / config.local_steps))
        request = request.model_copy(update={"parts_per_epoch": parts})
    messages = defaultdict(list)
    for part in range(request.parts_per_round):
        updates = send_request(request.model_copy(update={"part": part}), Update, weights)
        weights = average_weights(
            [(sent, message.samples) for message, sent in updates.values() if sent]
        )
        for name, (message, _) in updates.items():
            messages[name].append(message)
    return weights, {
        name: {
            "samples": site_messages[0].samples,
            "train_loss": statistics.fmean(n.loss for n in site_messages),
        }
        for name, site_messages in messages.items()
    }


def _aggregate_rows(rows: list[Row]) -> Row:
    """Sum the counts, and average each metric weighted by its count."""
    overall: Row = {}
    for count, metrics in (
        ("samples", ["train_loss"]),
        ("valid_images", ["valid_loss", "valid_accuracy", "valid_roc_auc"]),
    ):
        overall[count] = sum(row.get(count, 0) for row in rows)
        for metric in metrics:
            if reported := [row for row in rows if row.get(metric) is not None]:
                overall[metric] = statistics.fmean(
                    [row[metric] for row in reported], [row[count] for row in reported]
                )
    return overall


def _is_better(new: LossesBySite, best: LossesBySite) -> bool:
    """Compare only sites present in both rounds, so that a hard site's absence does not win."""
    if not (shared := sorted(new.keys() & best.keys())):
        return bool(new) or not best
    new_loss, best_loss = (
        np.sum([losses[n] for n in shared], axis=0).min() for losses in (new, best)
    )
    return bool(new_loss < best_loss)


def _collect_appearance(
    registry: SiteRegistry, request: Request, weights: dict[str, Any]
) -> dict[str, Any]:
    """Return the median heatmap scale and the union of the sites' hue ranges."""
    replies = registry.send_request(
        registry.wait_for_sites(), request, Appearance, ArrayRecord(weights)
    )
    if not (appearances := [message for message, _ in replies.values()]):
        raise ModelError("no site could explain the finished model; run the same command again")
    by_scale = sorted(
        (entry.heatmap for entry in appearances), key=lambda heatmap: heatmap.display_max
    )
    colors = None
    if ranges := [entry.colours for entry in appearances if entry.colours]:
        colors = HueRange(
            hue_from_deg=min(entry.hue_from_deg for entry in ranges),
            hue_to_deg=max(entry.hue_to_deg for entry in ranges),
        )
    return {"heatmap": by_scale[len(by_scale) // 2], "colours": colors}
