"""Declare commands and their options, and define the options that several commands share.

Type annotations supply the help text and the limits, for both the CLI and the Python API.
"""

import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar

from cyclopts import Parameter

from slidemaps.errors import UsageError, describe_value, reject_url, require_between

if TYPE_CHECKING:
    from models.bundle.class_labels import ClassLabelMapping
    from slidemaps.output_directory import PathLike
    from slidemaps.pipeline.inputs import Sources

    PathArgument = PathLike
    Paths = PathLike | Iterable[PathLike]
    ModelNames = PathLike | Sequence[PathLike]
    OneOrMoreModels = ModelNames | None
else:  # the types that cyclopts parses
    PathArgument, Paths, ModelNames, OneOrMoreModels = str, list[str], list[str], str
    Sources = list[str]  # the Python API also accepts DataFrames

Function = TypeVar("Function", bound=Callable[..., Any])
# Prints a command's result, given that and the command's arguments. Returns whether it succeeded.
ResultPrinter = Callable[[Any, dict[str, Any]], bool]
# Marks an option that also accepts Python objects, which the command validates itself.
ACCEPTS_OBJECTS = "accepts objects"
_ACCEPTED_TYPES: dict[type, tuple[Any, str]] = {
    float: (int | float, "a number"),
    int: (int, "an integer"),
    bool: (int, "True or False"),
    str: (str | os.PathLike, "a string or a path"),
}

# Every other string parameter may name a path, and `pathlib` would turn a URL into a local one.
_URL_PARAMETERS = {"scheduler", "address", "listen", "licence", "tissue"}

_OUT_FLAGS = {"name": ["--out", "-o"]}
_THRESHOLD_HELP = "the probability from which the label is malignant"


class Bounds(NamedTuple):
    low: float
    high: float


def make_option(help: str, **parameter_options: Any) -> Parameter:
    return Parameter(help=help, **parameter_options)


def make_list_option(help: str, **parameter_options: Any) -> Parameter:
    """Declare an option with one or more values. A value in brackets is not parsed as JSON."""
    parameter_options.setdefault("consume_multiple", 1)
    return Parameter(help=help, json_list=False, **parameter_options)


def command(print_result: ResultPrinter) -> Callable[[Function], Function]:
    """Make a decorator that validates a command's arguments and documents them.

    The docstring gets an `Args` section from the options' help. The CLI calls `print_result`.
    """

    def decorate_function(function: Function) -> Function:
        # cyclopts would evaluate the return annotation, whose imports would slow `--help`.
        del function.__annotations__["return"]

        @functools.wraps(function)
        def validate_and_call(*arguments: Any, **options: Any) -> Any:
            signature = inspect.signature(function)
            bound = signature.bind(*arguments, **options)
            for name, value in bound.arguments.items():
                parameter = signature.parameters[name]
                is_omitted = value is None and parameter.default is None
                if typing.get_origin(parameter.annotation) is Annotated and not is_omitted:
                    bound.arguments[name] = _validate_argument(name, value, parameter.annotation)
            return function(*bound.args, **bound.kwargs)

        validate_and_call.__annotations__ = (
            function.__annotations__
        )  # `wraps` would restore "return"
        validate_and_call.__doc__ = _add_args_section(function)
        validate_and_call.print_result = print_result  # type: ignore[attr-defined]
        return typing.cast(Function, validate_and_call)

    return decorate_function


def _add_args_section(function: Callable[..., Any]) -> str:
    """Return the docstring of `function`, with each option's help inserted before `Returns`."""
    lines = ["Args:"]
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            [keywords] = typing.get_args(parameter.annotation)
            hints = typing.get_type_hints(keywords, include_extras=True)
            lines += [f"    **{name}: {keywords.__doc__}", ""]
            lines += [f"        - `{key}`: {_get_help(hint)}" for key, hint in hints.items()]
        else:
            lines.append(f"    {name}: {_get_help(parameter.annotation)}")
    description, heading, sections = (inspect.getdoc(function) or "").partition("Returns:")
    return description + "\n".join(lines).rstrip() + "\n\n" + heading + sections


def _get_help(annotation: Any) -> str | None:
    return next(item.help for item in annotation.__metadata__ if isinstance(item, Parameter))


def _validate_argument(name: str, value: Any, annotation: Any) -> Any:
    base_type, *metadata = typing.get_args(annotation)
    flag, is_optional = f"--{name.replace('_', '-')}", types.NoneType in typing.get_args(base_type)
    if ACCEPTS_OBJECTS not in metadata:
        value = _validate_type(
            name, value, typing.get_args(base_type)[0] if is_optional else base_type
        )
    if name not in _URL_PARAMETERS:
        for item in value if isinstance(value, list | tuple | set) else [value]:
            reject_url(item)
    for bounds in (item for item in metadata if isinstance(item, Bounds)):
        require_between(flag, value, *bounds)
    for member_type in (base_type, *typing.get_args(base_type)):
        if typing.get_origin(member_type) is Literal and value not in (
            choices := typing.get_args(member_type)
        ):
            raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
    return value


def _validate_type(name: str, value: Any, expected_type: Any) -> Any:
    """Check the type of an argument passed from Python. cyclopts converts those of the CLI."""
    if getattr(value, "shape", None) == ():  # a NumPy scalar, which JSON cannot serialize
        value = value.item()
    if expected_type == Sequence[str]:
        # A string is a single value, not a sequence of characters.
        is_collection = isinstance(value, Iterable) and not isinstance(value, str)
        items = list(value) if is_collection else [] if value is None else [value]
        return [_validate_type(f"each of {name}", item, str) for item in items]
    accepted_types, description = _ACCEPTED_TYPES.get(expected_type, (object, "anything"))
    if not isinstance(value, accepted_types) or (
        isinstance(value, bool) and expected_type in (int, float)
    ):
        raise UsageError(f"{name} must be {description}, not {describe_value(value)}")
    return value


OutputDirectory = Annotated[PathArgument, make_option("the output directory", **_OUT_FLAGS)]
OptionalOutputDirectory = Annotated[
    PathArgument | None, make_option("the output directory", **_OUT_FLAGS)
]
RunDirectory = Annotated[PathArgument, make_option("the output directory of a run")]
Slides = Annotated[
    Sources, make_list_option("slides, directories of slides, or manifests (CSV or Excel)")
]
ManifestSlides = Annotated[
    PathArgument | None,
    make_option("the directory in which to find a manifest's slides (default: the manifest's)"),
]
LabelledImages = Annotated[
    PathArgument, make_option("labelled images: a directory per class, or a table")
]
Models = Annotated[
    ModelNames | None,
    make_list_option(
        "a name, a directory or a Hugging Face id; repeatable (default: the bundled pair)",
        consume_multiple=False,
    ),
]
Mpp = Annotated[float | None, make_option("the input's pixel size in µm"), Bounds(0.01, 100)]
Roi = Annotated[
    PathArgument | None,
    make_option(
        "score only these areas: an annotation file or mask, a directory of them, or 'beside'"
    ),
]
Threshold = Annotated[float, make_option(_THRESHOLD_HELP), Bounds(0, 1)]
ThresholdOverride = Annotated[
    float | None,
    make_option(f"{_THRESHOLD_HELP} (default: the current value, or 0.5)"),
    Bounds(0, 1),
]
Device = Annotated[str, make_option("auto, cpu, cuda or cuda:N")]
WorkerCount = Annotated[
    int | None,
    make_option("worker processes (default: one per core); with --cluster, the most jobs"),
    Bounds(1, 10_000),
]
Overwrite = Annotated[
    bool, make_option("replace finished output that was made with other settings")
]
Progress = Annotated[bool, make_option("show a progress bar", parse=False)]
MovedSlides = Annotated[
    PathArgument | None, make_option("the directory that holds the slides now, if they have moved")
]
Malignant = Annotated[Sequence[str], make_list_option("classes that count as malignant")]
Benign = Annotated[Sequence[str], make_list_option("classes that count as benign")]
Tissue = Annotated[
    str | None,
    make_option("a description of the training tissue, for the model's card and reports"),
]
About = Annotated[
    PathArgument | None,
    make_option("a TOML file with the card's tissue, training_data, limits and licence"),
]
Architecture = Annotated[
    str | None,
    make_option(
        "resnet18 (default), 34 or 50, vit-ti-16, vit-s-16, vit-b-16, vit-b-32, vit-l-16, "
        "vit-l-32, cbam-dipc-resnet18, or a timm name"
    ),
]
RecipeName = Annotated[
    str,
    make_option(
        "default, unlike-sites, fomina-2022, wu-2024, wu-2024-small, bundled or bundled-refined"
    ),
]


class RecipeOverrides(TypedDict, total=False):
    """Recipe settings that have a CLI option. The Python API accepts the other settings too."""

    batch_size: Annotated[int, make_option("tiles per step (default: 32)")]
    learning_rate: Annotated[
        float, make_option("the peak learning rate (default: by architecture)")
    ]
    tile_px: Annotated[int, make_option("a tile's side in pixels")]
    context_px: Annotated[
        int, make_option("pixels on each side of a tile that the model sees too (default: 0)")
    ]
    tile_mpp: Annotated[float, make_option("a tile's pixel size in µm")]
    from_scratch: Annotated[
        bool,
        make_option("start from random weights, or from ImageNet's", negative="--from-imagenet"),
    ]
    whole_images: Annotated[
        bool, make_option("resize each image to one tile, instead of cropping it")
    ]
    augment: Annotated[
        bool, make_option("augment the training images, or not", negative="--no-augment")
    ]
    seed: Annotated[int, make_option("the random seed (default: 0)")]


def parse_class_labels(malignant: Sequence[str], benign: Sequence[str]) -> "ClassLabelMapping":
    from models.bundle.class_labels import ClassLabelMapping, normalize_class_name

    if conflicts := set(map(normalize_class_name, malignant)) & set(
        map(normalize_class_name, benign)
    ):
        raise UsageError(f"the class {min(conflicts)!r} is given as both malignant and benign")
    return ClassLabelMapping(malignant, benign)
