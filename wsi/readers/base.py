"""The interface of every slide reader, and retries for transient disk and network errors."""

import errno
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from wsi.errors import StorageError
from wsi.geometry import Pixels, PointPx, Scene, SizePx, SpacingUm

# From a 200× to a 1× objective. Print resolutions, the usual false values, lie above.
PLAUSIBLE_MPP = (0.05, 10.0)
# Scanners' pixels are nearly square. A false extent divided by the pixel counts gives the rest.
_MAX_PIXEL_ASPECT_RATIO = 1.3
_GLASS_SLIDE_MM = (26, 76)

RETRY_DELAYS_S = (0.1, 0.4, 1.5)
# These result from seeking to an invalid offset that was read from the file itself.
_CORRUPTION_ERRNOS = (errno.EINVAL, errno.EOVERFLOW)


class Downsample(NamedTuple):
    """Level-0 pixels per pixel of a level, along each axis."""

    x: float
    y: float


class Reader(ABC):
    name: str
    level_sizes: list[SizePx]
    level_downsamples: list[Downsample]
    declared_spacing: SpacingUm | None = None
    # Why the declared pixel size is rejected, as a message to be prefixed with the path.
    spacing_warning: str | None = None
    # QuPath crops a slide to its scanned bounds, which moves the origin of its coordinates.
    qupath_origin: PointPx = PointPx(0, 0)
    # The corner of a sparse generic TIFF's stored tiles, to which only QuPath 0.8 and later crop.
    sparse_origin: PointPx | None = None

    def __init__(self) -> None:
        self.scenes: list[Scene] = []  # empty for a file of one scan
        self.notes: list[str] = []  # complete sentences, shown to the user
        self.open_files = ExitStack()

    @abstractmethod
    def read(self, level: int, origin: PointPx, size: SizePx) -> Pixels:
        """Read RGB pixels inside a level, in that level's coordinates. Gaps are background."""

    def set_declared_spacing(self, spacing: SpacingUm | None, warning: str | None = None) -> None:
        """Set `declared_spacing`, or `spacing_warning` if it is false for `level_sizes`."""
        self.spacing_warning = warning or describe_spacing_problem(spacing, self.level_sizes[0])
        self.declared_spacing = None if self.spacing_warning else spacing

    def close(self) -> None:
        self.open_files.close()


def parse_spacing(x_um: float | str | None, y_um: float | str | None) -> SpacingUm | None:
    """Build a spacing from metadata values, which may cover only one axis."""
    declared = x_um or y_um
    return SpacingUm(float(declared), float(y_um or declared)) if declared else None


def is_plausible(spacing: SpacingUm) -> bool:
    return all(PLAUSIBLE_MPP[0] <= um <= PLAUSIBLE_MPP[1] for um in spacing)


def describe_spacing_problem(spacing: SpacingUm | None, size: SizePx) -> str | None:
    """Return why a declared pixel size within `PLAUSIBLE_MPP` cannot be true, if so."""
    if spacing is None or not is_plausible(spacing):
        return None
    if max(spacing) > _MAX_PIXEL_ASPECT_RATIO * min(spacing):
        return f"states pixels of {spacing.x:.4g}×{spacing.y:.4g} µm, which are far from square"
    exceeds_glass = any(
        px > 1000 * mm for px, mm in zip(sorted(size), _GLASS_SLIDE_MM, strict=True)
    )
    if spacing == (1, 1) and exceeds_glass:
        return (
            "states exactly 1 µm/px, a converter's placeholder that makes it "
            f"{size.width / 1000:.0f}×{size.height / 1000:.0f} mm, larger than a glass slide"
        )
    return None


def format_focal_plane_note(count: int, selected_plane: str) -> str:
    return f"The file holds {count} focal planes; only {selected_plane} is read."


def find_io_error(error: BaseException | None) -> OSError | None:
    """Find the system error in the cause chain, if any. An OSError from a codec has no errno."""
    while error is not None:
        if isinstance(error, OSError) and error.errno and error.errno not in _CORRUPTION_ERRNOS:
            return error
        error = error.__cause__
    return None


def retry_on_io_error[Result](
    path: Path, operation: Callable[[], Result], recover: Callable[[], None] = lambda: None
) -> Result:
    """Call `operation`; after an I/O error, wait, call `recover` and retry."""
    io_error = None
    for delay_s in (0, *RETRY_DELAYS_S):
        try:
            if io_error:
                time.sleep(delay_s)
                recover()
            return operation()
        except StorageError:
            raise
        except Exception as error:
            if (io_error := find_io_error(error)) is None:
                raise
    assert io_error is not None
    raise StorageError(
        f"{path} cannot be read ({io_error.strerror}), after {len(RETRY_DELAYS_S) + 1} tries; "
        "check its disk or network, then run it again"
    ) from io_error


def read_exactly(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    content = file.read(length)
    if len(content) < length:  # it was long enough when it was opened
        raise OSError(errno.EIO, "the file ended early")
    return content
