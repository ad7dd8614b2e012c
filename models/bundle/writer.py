"""Write a bundle's files."""

from pathlib import Path

from models.bundle.card import ModelCard
from models.bundle.loader import (
    CARD_FILE,
    REFERENCES_FILE,
    WEIGHTS_FILE,
    Bundle,
    hash_file,
    serialize_card,
)
from models.bundle.reference_embeddings import ReferenceEmbeddings


def write_bundle(
    directory: Path, weights: bytes, card: ModelCard, references: ReferenceEmbeddings | None
) -> Bundle:
    """Write a bundle into an empty directory. `weights` are in the safetensors format."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / WEIGHTS_FILE).write_bytes(weights)
    if references:
        (directory / REFERENCES_FILE).write_bytes(references.to_bytes())
    card = card.model_copy(update={"weights_sha256": hash_file(directory / WEIGHTS_FILE)})
    (directory / CARD_FILE).write_text(serialize_card(card), encoding="utf-8")
    return Bundle(directory.resolve(), card)
