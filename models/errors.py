"""Exceptions for models and labeled data, and the check for missing optional dependencies."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ModelError(Exception):
    """A problem with a model or its data that the user can fix."""


def format_list(items: Sequence[object], max_items: int = 3) -> str:
    """Join the first `max_items` items and count the rest, to keep a message on one line."""
    listed = ", ".join(str(item) for item in items[:max_items])
    return listed if len(items) <= max_items else f"{listed} and {len(items) - max_items} more"


def summarize_error(error: BaseException) -> str:
    """Return the start of an exception's message, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def format_validation_error(error: "ValidationError") -> str:
    """Condense a schema error into one line."""
    return format_list(
        [
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            for problem in error.errors()
        ]
    )


def require_extra(extra: str, module: str, feature: str) -> None:
    if find_spec(module) is None:
        raise ModelError(f"{feature} needs {module}; install slidemaps with its [{extra}] extra")
