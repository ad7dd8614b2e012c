"""Training configurations, and the presets that `--recipe` selects."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from models.bundle.card import MarginPx, Positive, SidePx
from models.errors import ModelError, format_validation_error

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class TrainingConfig(BaseModel):
    """The settings that central and federated training share."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    batch_size: int = Field(default=32, ge=2)
    optimiser: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive | None = None  # None: by architecture
    weight_decay: float = Field(default=0.05, ge=0)
    cosine_schedule: bool = True
    label_smoothing: UnitInterval = 0.05
    from_scratch: bool = False
    pool_patches: bool = True  # a ViT's head reads the patch mean beside the class token
    augment: bool = True
    balance: bool = True
    # The fraction of tiles whose center is pasted on benign tissue; see `paste_center`.
    focus_share: UnitInterval = 0.0
    scatter_share: UnitInterval = 0.0  # likewise, for `paste_islands`
    most_shrinking: float = Field(default=1.25, ge=1, le=4)
    # For images larger than a tile; see `Sampler._mine_crops`.
    positive_share: UnitInterval = 0.35
    plain_share: UnitInterval = 0.3
    hard_negative_weight: float = Field(default=3, ge=0, allow_inf_nan=False)
    # Keeps the tile grid out of Grad-CAM; see `compute_position_bias`.
    position_penalty: float = Field(default=0.1, ge=0)
    calibrate: bool = True
    tile_px: SidePx | None = None  # None: the images' most common size
    tile_mpp: Positive | None = None  # None: the images' most common pixel size
    context_px: MarginPx | None = None  # None: none, or that of the model that it starts from
    whole_images: bool = False
    split_shares: tuple[Positive, Positive, UnitInterval] = (0.8, 0.1, 0.1)
    half_weights: bool = False
    seed: int = Field(default=0, ge=0)


# The fields that apply to a linear probe on a frozen encoder.
LINEAR_PROBE_FIELDS = {
    "tile_px", "tile_mpp", "context_px", "whole_images", "augment", "balance", "calibrate",
    "split_shares", "seed",
}  # fmt: skip


class CentralConfig(TrainingConfig):
    epochs: int = Field(default=10, ge=1)
    average_weights: bool = True


class FederatedConfig(TrainingConfig):
    rounds: int = Field(default=20, ge=1)
    local_epochs: int = Field(default=1, ge=1)
    # Average every this many steps within a round: non-IID sites diverge over a full epoch.
    local_steps: int | None = Field(default=None, ge=1)
    client_fraction: float = Field(default=1, gt=0, le=1)
    # In this final fraction of the rounds, batch norm is frozen at the averaged statistics.
    # Otherwise each site trains on local statistics, and the averaged weights suit none of them.
    shared_statistics_share: UnitInterval = 0.75
    proximal_mu: float = Field(default=0, ge=0, allow_inf_nan=False)  # FedProx; 0 is FedAvg

    @property
    def local_batch_norm_rounds(self) -> int:
        return max(1, int((1 - self.shared_statistics_share) * self.rounds))


# As both papers train: whole images and random Xavier weights, with none of our additions.
_PAPER_BASELINE: dict[str, Any] = {
    "weight_decay": 0,
    "cosine_schedule": False,
    "average_weights": False,
    "label_smoothing": 0,
    "from_scratch": True,
    "pool_patches": False,
    "augment": False,
    "balance": False,
    "position_penalty": 0,
    "calibrate": False,
    "whole_images": True,
}
_WU_SPLIT = (0.675, 0.075, 0.25)
_BUNDLED: dict[str, Any] = {
    "batch_size": 64,
    "focus_share": 0.12,
    "tile_px": 96,
    "tile_mpp": 1.0,
    "half_weights": True,
}
# Each kind of training takes the settings that it has.
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "unlike-sites": {"local_steps": 3, "learning_rate": 6e-4, "shared_statistics_share": 0.25},
    "fomina-2022": dict(**_PAPER_BASELINE, epochs=30, tile_px=256),
    "wu-2024": dict(
        **_PAPER_BASELINE,
        optimiser="sgd",
        learning_rate=0.01,
        rounds=30,
        local_epochs=5,
        shared_statistics_share=0,
        tile_px=224,
        split_shares=_WU_SPLIT,
    ),
    # For two cores. In short trials, AdamW validated better than the paper's plain SGD.
    "wu-2024-small": {
        "whole_images": True,
        "augment": False,
        "balance": False,
        "calibrate": False,
        "rounds": 20,
        "learning_rate": 1e-3,
        "shared_statistics_share": 0,
        "tile_px": 64,
        "split_shares": _WU_SPLIT,
    },
    "bundled": dict(**_BUNDLED, epochs=8),
    # Its second stage, whose malignant images are mostly tumour.
    "bundled-refined": dict(
        **_BUNDLED,
        epochs=3,
        learning_rate=1.5e-4,
        positive_share=0.75,
        plain_share=0,
        hard_negative_weight=1,
        scatter_share=0.2,
        most_shrinking=1.6,  # lobular carcinoma has smaller cells than most
        seed=1,
    ),
}


def load_preset[Kind: TrainingConfig](config_type: type[Kind], name: str, **changes: Any) -> Kind:
    """Return the preset `name` with `changes` applied; None values are ignored."""
    if name not in PRESETS:
        raise ModelError(f"unknown recipe {name!r}; use {', '.join(PRESETS)}")
    preset = {key: value for key, value in PRESETS[name].items() if key in config_type.model_fields}
    overrides = {key: value for key, value in changes.items() if value is not None}
    try:
        return config_type.model_validate(preset | overrides)
    except ValidationError as error:
        raise ModelError(f"bad training setting: {format_validation_error(error)}") from error
