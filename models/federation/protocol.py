"""The messages between the coordinator and a site: a JSON body and optional serialized weights.

No message contains code, a file name or data about a single image.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, Protocol

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from models.bundle.card import Heatmap, HueRange, ModelCard
from models.errors import ModelError, format_validation_error
from models.training.config import FederatedConfig, UnitInterval
from models.training.model_spec import DatasetSummary

Count = Annotated[int, Field(ge=0, le=10**9)]
MIN_VALIDATION_IMAGES = 5  # metrics on fewer would disclose single images


def pack_weights(record: RecordDict) -> RecordDict:
    """Pack all tensors into one array, since Flower makes two requests per array."""
    if "weights" not in record:
        return record
    weights = record.array_records["weights"]
    arrays = {name: np.asarray(array.numpy(), order="C") for name, array in weights.items()}
    blob = np.frombuffer(safetensors.numpy.save(arrays), np.uint8)
    return RecordDict({**record, "weights": ArrayRecord([blob])})


def unpack_weights(record: RecordDict) -> RecordDict:
    if "weights" not in record:
        return record
    [blob] = record.array_records["weights"].to_numpy_ndarrays()
    arrays = safetensors.numpy.load(blob.tobytes())
    weights = ArrayRecord({name: Array(values) for name, values in arrays.items()})
    return RecordDict({**record, "weights": weights})


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    protocol: Literal[2] = 2


class Request(Message):
    step: Literal["introduce", "count", "train", "validate", "describe", "keep", "leave"]
    recipe: FederatedConfig
    card: ModelCard | None = None
    round: int = Field(default=0, ge=0)
    # With `recipe.local_steps`, a round's training comes in several equal parts.
    parts_per_epoch: int | None = Field(default=None, ge=1)
    part: int = Field(default=0, ge=0)
    reason: str = Field(default="", max_length=2000)  # why the site is to leave

    @property
    def steps_per_epoch(self) -> int | None:
        """None where each site takes as many steps as its own data has batches."""
        if self.recipe.local_steps and self.parts_per_epoch:
            return self.recipe.local_steps * self.parts_per_epoch
        return None

    @property
    def parts_per_round(self) -> int:
        return self.parts_per_epoch * self.recipe.local_epochs if self.parts_per_epoch else 1


class Introduction(Message):
    data: DatasetSummary


class SampleCount(Message):
    samples: Annotated[Count, Field(ge=1)]


class Update(SampleCount):
    loss: FiniteFloat


class Validation(Message):
    images: Count
    loss: FiniteFloat = 0
    accuracy: UnitInterval = 0
    roc_auc: UnitInterval | None = None
    candidate_losses: list[FiniteFloat] = []  # one per `list_calibration_candidates` entry


class Appearance(Message):
    """The scale of the finished model's heatmaps, and the colours of a site's images."""

    heatmap: Heatmap
    colours: HueRange | None


class Failure(Message):
    failure: str = Field(max_length=200)


class Transport(Protocol):
    """The coordinator's connection to its sites."""

    names: list[str]

    def list_available(self) -> list[str]:
        """Return the sites that are connected and not busy with a timed-out request."""

    def send_request(self, names: list[str], request: RecordDict) -> Mapping[str, RecordDict | str]:
        """Return each site's reply, or the reason for its failure."""


def pack_message(message: Message, weights: ArrayRecord | None = None) -> RecordDict:
    record = RecordDict({"note": ConfigRecord({"json": message.model_dump_json()})})
    if weights is not None:
        record["weights"] = weights
    return record


def unpack_message[Kind: Message](record: RecordDict, message_type: type[Kind]) -> Kind:
    text = record.config_records.get("note", ConfigRecord()).get("json")
    if not isinstance(text, str):
        raise ModelError("its message is not from slidemaps")
    try:
        return message_type.model_validate_json(text)
    except ValidationError as error:
        problems = error.errors()
        if any(problem["loc"] == ("protocol",) for problem in problems):
            raise ModelError("it runs another version of slidemaps") from error
        if any(problem["loc"] == ("failure",) for problem in problems):
            raise ModelError(
                unpack_message(record, Failure).failure
                if message_type is not Failure
                else "it failed"
            ) from error
        raise ModelError(f"its message is not valid ({format_validation_error(error)})") from error
