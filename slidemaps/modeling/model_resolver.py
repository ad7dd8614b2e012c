"""Open the models that a command was given. A WSInfer model on the hub is imported on first use."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from models.bundle.class_labels import ClassLabelMapping
from models.bundle.hub import download_snapshot, is_hub_id
from models.bundle.loader import (
    CARD_FILE,
    ENSEMBLE_FILE,
    Bundle,
    ModelSource,
    derive_model_name,
    find_bundles,
    list_sources,
    open_bundle,
    resolve_encoder_weights,
)
from models.bundle.registry import PUBLISHED_MODELS
from models.cache.entries import (
    create_cache_directory,
    create_staging_directory,
    get_cache_directory,
)
from models.cache.locks import lock_for_building
from models.errors import ModelError

log = logging.getLogger(__name__)

_CONFIG_FILE = "config.json"


def find_models(
    sources: ModelSource | Sequence[ModelSource] | None, with_encoders: bool = True
) -> list[Bundle]:
    """Open the models, fetching and verifying frozen encoders so that workers find them cached."""
    bundles = find_bundles([_import_if_needed(source) for source in list_sources(sources)])
    for bundle in bundles:
        if with_encoders and bundle.card.encoder:
            resolve_encoder_weights(bundle)
    return bundles


def _import_if_needed(source: ModelSource) -> ModelSource:
    if not is_hub_id(source):
        return source
    hub_id = str(source)
    snapshot = download_snapshot(hub_id, [CARD_FILE, ENSEMBLE_FILE, _CONFIG_FILE])
    is_bundle = any((snapshot / name).is_file() for name in (CARD_FILE, ENSEMBLE_FILE))
    if is_bundle or not (snapshot / _CONFIG_FILE).is_file():
        return source
    config = _read_wsinfer_config(hub_id, snapshot / _CONFIG_FILE)
    # A snapshot is named after its commit, so a new revision is imported anew.
    revision = hashlib.sha256(f"{hub_id} {snapshot.name}".encode()).hexdigest()[:16]
    directory = get_cache_directory() / "imported" / revision
    # Results refer to this directory, so it is not among the entries that the cache evicts.
    if not _is_valid_bundle(directory):
        create_cache_directory()
        with lock_for_building(directory, f"the bundle of {hub_id}"):
            if not _is_valid_bundle(directory):  # the previous holder may have imported it
                with create_staging_directory(directory) as staging_directory:
                    _import_model(hub_id, config, staging_directory)
                    for path in filter(Path.is_file, sorted(staging_directory.iterdir())):
                        path.replace(directory / path.name)
    return directory


def _is_valid_bundle(directory: Path) -> bool:
    try:
        open_bundle(directory)
    except ModelError:
        return False
    return True


def _read_wsinfer_config(hub_id: str, path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"the {_CONFIG_FILE} of {hub_id} is not valid JSON: {error}") from error
    if not (isinstance(config, dict) and {"class_names", "spacing_um_px"} <= config.keys()):
        raise ModelError(
            f"{hub_id} is neither a slidemaps bundle nor a WSInfer model, so it states no pixel "
            "size; convert it with `slidemaps models import`"
        )
    return config


def _import_model(hub_id: str, config: dict[str, Any], directory: Path) -> None:
    from models.importing.conversion import convert_model  # torch, which later runs do without
    from slidemaps.modeling.bundle_writer import BundleWriter
    from slidemaps.modeling.finalization import save_imported

    log.info("Importing %s. This happens once.", hub_id)
    overrides, label_mapping = {"name": derive_model_name(Path(hub_id))}, ClassLabelMapping()
    if published := PUBLISHED_MODELS.get(hub_id):
        overrides |= {"tissue": published.tissue, "licence": published.licence}
        label_mapping = published.get_label_mapping(config["class_names"])
    try:
        classifier, card = convert_model(hub_id, None, label_mapping, overrides)
    except ModelError as error:
        raise ModelError(
            f"{hub_id} cannot be used as it is; `slidemaps models import` has the options that may "
            f"be needed: {error}"
        ) from error
    save_imported(BundleWriter(directory, overwrite=False), classifier, card, samples=None)
