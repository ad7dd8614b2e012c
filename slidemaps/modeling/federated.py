"""Train across sites: simulated, as their coordinator, or as one of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from explain.heatmap_scale import add_heatmap_spec
from models.bundle.loader import Bundle
from models.data.datasets import find_labeled_images, validate_images
from models.devices import resolve_device
from models.errors import ModelError
from models.federation.coordinator import ROUND_COLUMNS, SiteRegistry, run_federation
from models.federation.keys import Keys
from models.federation.protocol import Request, Transport, unpack_message
from models.federation.site import LocalLink, Site, partition_images
from models.networks.classifier import Classifier
from models.networks.weights import load_classifier
from models.training.config import FederatedConfig
from models.training.runner import discard_checkpoint
from slidemaps.modeling.bundle_writer import ROUNDS_FILE, BundleWriter
from slidemaps.modeling.training import SplitData, TrainingJob, save_trained
from slidemaps.output_directory import write_csv


def simulate_federation(
    job: TrainingJob[FederatedConfig],
    data: SplitData,
    partition: str,
    count: int | None,
    device: str,
) -> Bundle:
    card, device = job.create_card(data), resolve_device(device)
    # So that the sites resample their images, as `train` does.
    job.config = job.config.model_copy(update={"tile_mpp": card.spacing_um_px})
    shards = partition_images(data.group_by_unit(), partition, count, job.config.seed)
    sites = {
        name: Site(shard, device, add_heatmap_spec, is_split=True) for name, shard in shards.items()
    }
    data_key = {
        name: [(i.digest, i.label, i.split, i.mpp) for i in s] for name, s in shards.items()
    }
    with job.writer.lock_work_directory() as work_directory:
        registry = SiteRegistry(
            LocalLink(sites), job.config, min_sites=min(2, len(shards)), wait_s=0
        )
        registry.card = card
        return _train_federated(job, registry, work_directory, data, data_key)


def coordinate_sites(
    job: TrainingJob[FederatedConfig],
    work_directory: Path,
    link: Transport,
    classes: Sequence[str],
    min_sites: int,
    wait_s: float,
) -> Bundle:
    registry = SiteRegistry(link, job.config, min_sites, wait_s)
    try:
        registry.card = job.annotate_card(registry.negotiate_card(classes, job.create_base_card))
        bundle = _train_federated(job, registry, work_directory)
    except ModelError:
        registry.dismiss_sites("the training failed; ask the coordinator's operator")
        raise
    registry.send_final_model(bundle.card, load_classifier(bundle).network.state_dict())
    return bundle


def join_federation(
    keys: Keys,
    data: Path,
    mpp: float | None,
    device: str,
    wait_s: float,
    writer: BundleWriter | None,
) -> Bundle | None:
    from models.federation.client import run_client  # a simulation needs no network libraries

    site = Site(
        validate_images(find_labeled_images(data, mpp)), resolve_device(device), add_heatmap_spec
    )
    record = run_client(keys, site.handle_request, wait_s)
    request = unpack_message(record, Request)
    if writer is None or request.card is None:
        return None
    classifier = Classifier(request.card)
    classifier.network.load_state_dict(record.array_records["weights"].to_torch_state_dict())
    with writer.lock_work_directory():
        split = SplitData.from_images(site.split_images(request.recipe))
        return save_trained(writer, classifier, request.card, request.recipe, split)


def _train_federated(
    job: TrainingJob[FederatedConfig],
    registry: SiteRegistry,
    work_directory: Path,
    data: SplitData | None = None,
    data_key: object = None,
) -> Bundle:
    def write_rounds(rows: list[dict[str, Any]]) -> None:
        with job.writer.files.write(ROUNDS_FILE) as path:
            write_csv(path, ROUND_COLUMNS, ([row.get(c) for c in ROUND_COLUMNS] for row in rows))

    classifier, card = run_federation(
        registry, job.config, work_directory, job.overwrite, write_rounds, data_key
    )
    bundle = save_trained(job.writer, classifier, card, job.config, data)
    discard_checkpoint(work_directory)
    return bundle
