"""The model card: everything about a model except its weights."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    SerializerFunctionWrapHandler,
    computed_field,
    model_serializer,
    model_validator,
)

CARD_FORMAT_VERSION = 3
MAX_SIDE_PX = 4096
# Any other field or option makes a card format 2, unless it is at its default.
_FORMAT_1_FIELDS = {
    "name", "class_names", "malignant_classes", "logit_count", "calibration", "heatmap",
    "architecture", "architecture_options", "tile_px", "spacing_um_px", "input_px", "resampling",
    "mean", "std", "pooling_top_share", "colours", "tissue", "training_data", "training", "metrics",
    "limits", "licence", "intended_use", "weights_sha256", "int8",
}  # fmt: skip
_FORMAT_1_OPTIONS = {"img_size", "final_stride", "global_pool"}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
SidePx = Annotated[int, Field(ge=16, le=MAX_SIDE_PX)]
MarginPx = Annotated[int, Field(ge=0, le=1024)]
ArchitectureOption = Literal[
    "img_size", "final_stride", "final_kernel", "global_pool", "depth", "patch_size", "embed_dim",
    "num_heads", "mlp_ratio", "norm_eps",
]  # fmt: skip
# timm's arguments, and two that stand for layers: `swiglu` and `norm_eps`.
EncoderOption = Literal[
    "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias", "qk_norm",
    "init_values", "class_token", "no_embed_class", "reg_tokens", "pre_norm", "fc_norm",
    "global_pool", "act_layer", "swiglu", "norm_eps",
]  # fmt: skip
OptionValue = bool | int | float | str
EncoderFile = Literal["model.safetensors", "pytorch_model.bin"]
Resampling = Literal["nearest", "bilinear", "bicubic"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]
Explanation = Literal["gradcam", "rollout", "none"]
# The source of a model's class maps: the head on each cell that it pools, the head on patches that
# it was trained on but does not pool, or direct logit attribution.
AttributionMethod = Literal["cells", "patch_head", "class_token", "none"]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Calibration(_StrictModel):
    """Calibrated logits are `scale * logits + bias`."""

    scale: Positive = 1.0
    bias: FiniteFloat = 0.0


class Heatmap(_StrictModel):
    """The explanation method and the fixed display scale of the model's heatmaps."""

    method: Explanation
    cells: int = Field(ge=0, description="cells along one side of a tile's heatmap")
    display_max: Positive


class HueRange(_StrictModel):
    """The hue range of the training images' stains, in degrees; it may extend past 360."""

    hue_from_deg: FiniteFloat
    hue_to_deg: FiniteFloat


class Int8Validation(_StrictModel):
    """The measured agreement of int8 with float32 inference on real tiles."""

    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]] = {}  # legacy; unused
    margin: Positive = Field(description="a bound on the error in the log-odds of malignancy")
    check: dict[str, FiniteFloat] = {}


class ConfidentRanges(_StrictModel):
    """Ranges of `p_malignant` with reliable held-out predictions; None if there is none."""

    benign_up_to: Annotated[float, Field(ge=0, le=0.5)] | None
    malignant_from: Annotated[float, Field(ge=0.5, le=1)] | None
    models: int = Field(default=1, ge=1, description="size of the ensemble they hold for")


class OodConfig(_StrictModel):
    """A tile is OOD if its embedding is over `max_distance` from every reference embedding."""

    max_distance: Positive
    anchors_sha256: str


class Palette(_StrictModel):
    """A tile is OOD if its color descriptor is over `max_distance` from each one in `tiles`."""

    max_distance: Positive
    tiles: list[Annotated[str, Field(pattern="^[0-9a-f]{18}$")]] = Field(
        min_length=1, max_length=1000
    )


class Encoder(_StrictModel):
    """A frozen encoder. Its weights stay where they are, and the bundle holds the head alone."""

    source: str = Field(description="a Hugging Face id, or an absolute directory path")
    revision: str | None = Field(default=None, description="the commit on Hugging Face")
    file: EncoderFile
    sha256: str
    options: dict[EncoderOption, OptionValue] = {}
    licence: str = "not stated"


class OutputSpec(_StrictModel):
    """How to interpret a network's logits. Results store it, so they open without the model."""

    name: str = Field(pattern=r"^\w[\w.\-]*$", max_length=100)
    class_names: list[str] = Field(min_length=2)
    malignant_classes: list[str] = []
    logit_count: int = Field(ge=1, description="1 means one logit, for the second of two classes")
    calibration: Calibration = Calibration()
    heatmap: Heatmap = Heatmap(method="none", cells=0, display_max=1)
    sure: ConfidentRanges | None = None

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        classes = set(self.class_names)
        if len(classes) != len(self.class_names):
            raise ValueError("class names must be unique")
        if not set(self.malignant_classes) < classes:
            raise ValueError(
                f"the malignant classes must be some, not all, of {', '.join(self.class_names)}"
            )
        if max(self.logit_count, 2) != len(classes):
            raise ValueError(f"{self.logit_count} logits do not fit {len(classes)} classes")
        return self

    @property
    def is_malignant(self) -> list[bool]:
        """For each class, whether it counts as malignant."""
        return [name in self.malignant_classes for name in self.class_names]


class ModelCard(OutputSpec):
    """All metadata of a model: architecture, preprocessing, calibration and provenance."""

    # A bare timm name: a prefix such as "hf-hub:" would let a card start a download.
    architecture: str = Field(pattern=r"^[\w.\-]+$")
    architecture_options: dict[ArchitectureOption, int | FiniteFloat | str] = {}
    encoder: Encoder | None = None
    patch_head: bool = Field(
        default=False,
        description="a class-token head was also trained on the patches that enter the last block",
    )

    tile_px: SidePx
    spacing_um_px: Positive | None
    context_px: MarginPx = Field(
        default=0, description="tile pixels on each side of a tile that make up its window"
    )
    input_px: SidePx = Field(description="a window is resized to this before the network sees it")
    dense: bool = Field(default=False, description="the network runs over many windows at once")
    halo_px: MarginPx = Field(
        default=0, description="input pixels beyond a window that reach a dense network's cells"
    )
    resampling: Resampling = "bicubic"
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    std: tuple[Positive, Positive, Positive]

    # Format 1 pooled the mean logit of this fraction of an image, not its top-scoring window.
    pooling_top_share: Annotated[float, Field(ge=0, le=1)] | None = None
    familiarity: OodConfig | None = None
    palette: Palette | None = None
    colours: HueRange | None = None

    tissue: str = "tissue not stated"
    training_data: list[str] = []
    training: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    limits: list[str] = []
    licence: str = "not stated"
    intended_use: str = "Research use only. Not for diagnosis."
    weights_sha256: str = ""
    encoder_sha256: str | None = Field(
        default=None, description="if fine-tuned, the hash of the weights with the same encoder"
    )
    int8: Int8Validation | None = None

    @model_validator(mode="before")
    @classmethod
    def _strip_format_version(cls, fields: Any) -> Any:
        """Validate and drop `format_version`, which is computed from the fields in use."""
        if not isinstance(fields, dict):
            return fields
        if fields.get("format_version", 1) not in range(1, CARD_FORMAT_VERSION + 1):
            raise ValueError(f"format_version must be from 1 to {CARD_FORMAT_VERSION}")
        return {name: value for name, value in fields.items() if name != "format_version"}

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if self.context_px * self.input_px % self.window_px:
            raise ValueError(
                f"in a {self.window_px} px window resized to {self.input_px} px, {self.context_px} "
                "px of context is not a whole number of pixels"
            )
        if self.context_px * self.heatmap.cells % self.tile_px:
            raise ValueError(
                f"{self.context_px} px of context is not a whole number of heatmap cells, of which "
                f"a {self.tile_px} px tile has {self.heatmap.cells}"
            )
        if self.halo_px and not self.dense:
            raise ValueError("only a dense model has a halo")
        return self

    def _find_unused_v2_fields(self) -> set[str]:
        return {
            name
            for name, field in type(self).model_fields.items()
            if name not in _FORMAT_1_FIELDS and getattr(self, name) == field.default
        }

    @computed_field  # type: ignore[prop-decorator]
    @property
    def format_version(self) -> int:
        """The earliest format that can hold this card."""
        if self.patch_head or self.architecture_options.get("global_pool") == "token_avg":
            return 3
        used = type(self).model_fields.keys() - self._find_unused_v2_fields()
        is_format_1 = (
            used <= _FORMAT_1_FIELDS and set(self.architecture_options) <= _FORMAT_1_OPTIONS
        )
        return 1 if is_format_1 and self.pooling_top_share is not None else 2

    @model_serializer(mode="wrap")
    def _drop_unused_v2_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit defaults of newer fields, so that older cards keep their JSON and identity."""
        unused = self._find_unused_v2_fields()
        return {name: value for name, value in dump(self).items() if name not in unused}

    @property
    def attribution(self) -> AttributionMethod:
        if self.heatmap.method != "rollout":
            return "cells" if self.heatmap.cells else "none"
        if self.patch_head:
            return "patch_head"
        options = self.encoder.options if self.encoder else self.architecture_options
        default_pooling = "avg" if "_gap_" in self.architecture else "token"  # as in timm
        return "class_token" if options.get("global_pool", default_pooling) == "token" else "cells"

    @property
    def window_px(self) -> int:
        """The side of a tile with its context, in tile pixels."""
        return self.tile_px + 2 * self.context_px

    @property
    def context_input_px(self) -> int:
        return self.context_px * self.input_px // self.window_px

    @property
    def tile_input_px(self) -> int:
        """The side of the tile alone, as the network sees it."""
        return self.input_px - 2 * self.context_input_px

    @property
    def cell_px(self) -> int:
        """The side of a dense model's heatmap cell, in input pixels."""
        return self.tile_input_px // self.heatmap.cells

    @property
    def uses_context(self) -> bool:
        """Whether pixels outside a tile affect its score."""
        return bool(self.context_px) or self.dense

    @property
    def field_um(self) -> float | None:
        """The side of one tile on the slide."""
        return None if self.spacing_um_px is None else self.tile_px * self.spacing_um_px
