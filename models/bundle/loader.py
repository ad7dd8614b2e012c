"""Find and load model bundles: directories with a JSON card and safetensors weights.

A bundle with a frozen encoder stores only its head. The encoder's weights are located here and
checked against the hash in the card.
"""

import functools
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from models.bundle.card import CARD_FORMAT_VERSION, Encoder, ModelCard
from models.bundle.hub import HUB_ID, download_snapshot, find_cached_snapshot, is_hub_id
from models.errors import ModelError, format_validation_error

CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
REFERENCES_FILE = "anchors.safetensors"
ENSEMBLE_FILE = "ensemble.json"  # lists the bundles of an ensemble directory
BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
BUNDLED_NAMES = ("breast-resnet18", "breast-vit-tiny")
# Card fields that do not affect the model's output.
_DESCRIPTIVE_FIELDS = {
    "tissue",
    "training_data",
    "training",
    "metrics",
    "limits",
    "licence",
    "intended_use",
    "colours",
}

ModelSource = str | os.PathLike[str]
"""A bundled model's name, a bundle or ensemble directory, or a Hugging Face id."""


class _EnsembleManifest(BaseModel):
    models: list[Annotated[str, Field(pattern=r"^\w[\w.\-]*$")]] = Field(min_length=1)


@dataclass(frozen=True)
class Bundle:
    """A model on disk.

    Attributes:
        directory: The absolute path of the bundle.
        card: The model's metadata, read from `card.json`.
    """

    directory: Path
    card: ModelCard

    @property
    def weights_path(self) -> Path:
        return self.directory / WEIGHTS_FILE

    @property
    def identity(self) -> str:
        """The SHA-256 of the weights and of every setting that affects the model's scores."""
        excluded: dict[str, Any] = dict.fromkeys(_DESCRIPTIVE_FIELDS, True)
        excluded["encoder"] = {"source", "revision", "licence"}  # its sha256 identifies it
        card = self.card.model_copy(update={"patch_head": False})  # it affects attribution alone
        settings = card.model_dump(mode="json", exclude=excluded)
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def open_bundle(directory: Path) -> Bundle:
    """Read a bundle's card and verify the checksums of its files, or raise `ModelError`."""
    card = _read_card(directory)
    checksums = {WEIGHTS_FILE: card.weights_sha256}
    if card.familiarity:
        checksums[REFERENCES_FILE] = card.familiarity.anchors_sha256
    for name, sha256 in checksums.items():
        if not (directory / name).is_file():
            raise ModelError(f"the bundle {directory} is damaged: {name} is missing; copy it again")
        if hash_file(directory / name) != sha256:
            raise ModelError(
                f"the bundle {directory} is damaged: {name} does not match its checksum; copy it "
                "again"
            )
    return Bundle(directory.resolve(), card)


def _read_card(directory: Path) -> ModelCard:
    if not (directory / CARD_FILE).is_file():
        raise ModelError(
            f"{directory} is not a model bundle (it has no {CARD_FILE}); "
            "convert other models with `slidemaps models import`"
        )
    try:
        fields = json.loads((directory / CARD_FILE).read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > CARD_FORMAT_VERSION:
            raise ModelError(
                f"{directory} is in bundle format {version}; upgrade slidemaps to use it"
            )
        return ModelCard.model_validate(fields)
    except (ValueError, RecursionError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise ModelError(
            f"the bundle {directory} is damaged: {CARD_FILE} is not valid ({cause})"
        ) from error


def serialize_card(card: ModelCard) -> str:
    return card.model_dump_json(indent=2) + "\n"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_sources(sources: ModelSource | Sequence[ModelSource] | None) -> list[ModelSource]:
    listed: list[Any] = [] if sources is None else [sources]
    if isinstance(sources, Iterable) and not isinstance(sources, str | bytes):
        listed = list(sources)
    for source in listed:
        if not isinstance(source, str | os.PathLike):
            raise ModelError(
                f"a model is given by its name or directory, not as {type(source).__name__}"
            )
    return list(listed)


def find_bundles(sources: ModelSource | Sequence[ModelSource] | None) -> list[Bundle]:
    """Open the named models; none, or `default`, means the bundled pair."""
    names = [
        name
        for source in list_sources(sources) or ["default"]
        for name in (BUNDLED_NAMES if source == "default" else [source])
    ]
    return [
        open_bundle(directory)
        for name in names
        for directory in _list_members(_resolve_source(name))
    ]


def _list_members(directory: Path) -> list[Path]:
    """Return an ensemble's bundle directories in order, or `[directory]` for a single bundle."""
    if not (directory / ENSEMBLE_FILE).is_file():
        return [directory]
    try:
        names = _EnsembleManifest.model_validate_json(
            (directory / ENSEMBLE_FILE).read_bytes()
        ).models
    except ValidationError as error:
        raise ModelError(
            f"{directory / ENSEMBLE_FILE} is damaged ({format_validation_error(error)}); copy it "
            "again"
        ) from error
    return [directory / name for name in names]


def serialize_ensemble(names: Sequence[str]) -> str:
    return _EnsembleManifest(models=list(names)).model_dump_json(indent=2) + "\n"


def _resolve_source(source: ModelSource) -> Path:
    path = Path(source)
    if source in BUNDLED_NAMES:
        if (path / CARD_FILE).exists():
            raise ModelError(
                f"{source} is both a bundled model and a directory; use ./{source} for the latter"
            )
        return BUNDLED_DIRECTORY / path
    if path.exists():
        return path
    if is_hub_id(source):
        return _download_bundle(str(source))
    raise ModelError(
        f"there is no model {source}; give a bundle directory, a Hugging Face id, or one of "
        + ", ".join(BUNDLED_NAMES)
    )


def _download_bundle(hub_id: str) -> Path:
    files = [CARD_FILE, WEIGHTS_FILE, REFERENCES_FILE]
    directory = download_snapshot(hub_id, [*files, ENSEMBLE_FILE])
    if (directory / ENSEMBLE_FILE).is_file():
        download_snapshot(
            hub_id,
            [f"{member.name}/{file}" for member in _list_members(directory) for file in files],
        )
    return directory


def require_same_field_of_view(bundles: Sequence[Bundle]) -> None:
    fields = [bundle.card.field_um or 0 for bundle in bundles]
    if max(fields) > 1.01 * min(fields):
        details = ", ".join(
            f"{bundle.card.name}: {f'{um:.4g} µm' if um else 'no scale'}"
            for bundle, um in zip(bundles, fields, strict=True)
        )
        raise ModelError(f"these models need different fields of view ({details}); run them apart")


def make_unique_names(bundles: Sequence[Bundle]) -> list[str]:
    """Return a name for each model's columns and channels, with duplicates numbered."""
    # They are also directory names, and many file systems ignore case.
    counts = Counter(bundle.card.name.casefold() for bundle in bundles)
    reserved = {"malignant"}  # `p_malignant` and `p_class_NAME` are the ensemble's columns
    reserved |= {f"class_{n}".casefold() for bundle in bundles for n in bundle.card.class_names}
    used = reserved | {name for name, count in counts.items() if count == 1}
    names = []
    for index, bundle in enumerate(bundles):
        name = bundle.card.name
        if counts[name.casefold()] > 1 or name.casefold() in reserved:
            numbered = (f"{bundle.card.name}-{number}" for number in itertools.count(index + 1))
            name = next(candidate for candidate in numbered if candidate.casefold() not in used)
            used.add(name.casefold())
        names.append(name)
    return names


def derive_model_name(directory: Path) -> str:
    """Derive a valid model name from the name of its directory."""
    return re.sub(r"[^\w.\-]+", "-", directory.resolve().name).strip("-.")[:100] or "model"


def resolve_encoder_weights(bundle: Bundle) -> Path:
    """Return the path of the verified weights file, downloading it if it is not cached."""
    encoder, name = bundle.card.encoder, bundle.card.name
    assert encoder is not None
    is_local = not HUB_ID.fullmatch(encoder.source)
    path = Path(encoder.source) / encoder.file if is_local else _fetch_weights(encoder)
    if not path.is_file():
        raise ModelError(
            f"{name} needs its encoder's weights, and {path} is missing; if they are in another "
            "directory, set the encoder's source to its full path in "
            f"{bundle.directory / CARD_FILE}"
        )
    if hash_file_cached(path) != encoder.sha256:
        remedy = "restore it, or train again" if is_local else "delete it, to download it again"
        raise ModelError(
            f"the encoder of {name} has changed: {path.resolve()} is not the file that its head "
            f"was fitted on; {remedy}"
        )
    return path


def _fetch_weights(encoder: Encoder) -> Path:
    """Check the cache first, since a request from an offline node can take minutes to fail."""
    arguments = encoder.source, [str(encoder.file)], encoder.revision
    return (find_cached_snapshot(*arguments) or download_snapshot(*arguments)) / encoder.file


def hash_file_cached(path: Path) -> str:
    """Return the file's SHA-256, cached by its size and timestamps."""
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _hash_file_version(path: Path, *_size_and_times: int) -> str:
    return hash_file(path)
