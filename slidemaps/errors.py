"""Exceptions of the commands and the viewer, and their formatting for users."""

from models.errors import ModelError
from models.urls import describe_url_error
from wsi.errors import SlideError


class UsageError(SlideError):
    """An option's value is invalid, regardless of the input files."""


def describe_error(error: BaseException) -> str:
    """Format the cause of `error` as one line."""
    if isinstance(error, SlideError | ModelError):
        text = str(error)
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        text = f"unexpected {type(error).__name__}: {error}"
    return " ".join(text.splitlines())


def describe_value(value: object) -> str:
    """Describe a value for a type error. Tables and arrays are described by type only."""
    if value is None:
        return "None"
    kind = type(value).__name__
    return f"the {kind} {value!r:.60}" if isinstance(value, str | bytes | int | float) else kind


def require_between(option: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise UsageError(f"{option} must be between {low:g} and {high:g}, not {value:g}")


def reject_url(value: object) -> None:
    if problem := describe_url_error(value):
        raise UsageError(problem)


class NotFoundError(SlideError):
    """The requested slide, layer or Deep Zoom tile does not exist."""


class StaleVersionError(SlideError):
    """The request names a version of the results or annotations that has been replaced."""

    def __init__(self) -> None:
        super().__init__("these results have changed")
