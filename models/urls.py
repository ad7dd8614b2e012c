"""Recognize a URL that was given as a path, and format it without its credentials."""

import os
import re

# One slash suffices, since `pathlib` collapses two. The prefix is an fsspec chain: `zip::s3://`.
_SCHEME = re.compile(r"\s*(?:\w+::)*([a-z][a-z0-9+.-]+):/+", re.IGNORECASE)
_PARAMETER_START = re.compile(r"[?#;]")


def describe_url_error(value: object) -> str | None:
    """Return an error message if `value` is a string or path that holds a URL, or else None."""
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not (match := _SCHEME.match(text)):
        return None
    user_info, _, location = text[match.end() :].rpartition("@")
    # An @ after such a character may be in a password or in a query, so neither side is safe.
    location = "…" if _PARAMETER_START.search(user_info) else _PARAMETER_START.split(location)[0]
    return (
        f"{match[1]}://{location} is a URL, and slidemaps reads and writes only local paths; "
        "mount the storage or copy the files"
    )
