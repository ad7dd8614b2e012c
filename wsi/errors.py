"""Exceptions for slides, annotations and results."""


class SlideError(Exception):
    """A problem with a slide or an associated file that the user can fix."""


class RegionDecodeError(SlideError):
    """A region of a slide cannot be decoded; the rest may be intact."""


class StorageError(SlideError):
    """The disk or network failed repeatedly. The slide may be intact, so a later run retries it."""
