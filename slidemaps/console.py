"""Messages and the progress bar. rich is imported on first use, which `--help` does without."""

import functools
import logging
import sys
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.console import Console

_LEVELS = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "red")}


@functools.cache
def get_console() -> "Console":
    from rich.console import Console

    # No markup, since file names can hold square brackets and colons.
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def escape_unprintable(text: str) -> str:
    """Escape control and unencodable characters, which file names may contain."""
    escaped = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = _LEVELS.get(record.levelno, ("", None))
        get_console().print(escape_unprintable(prefix + self.format(record)), style=style)


def log_to_terminal(verbose: bool) -> None:
    for package in ("slidemaps", "models", "explain"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_TerminalHandler()], False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)


class ProgressBar:
    """Shows the rate and the time left on a terminal or in a notebook, and nothing elsewhere."""

    def __init__(self, unit: str, enabled: bool = True) -> None:
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn(f"{{task.completed:,}} {unit}, {{task.fields[rate]:,.1f}} {unit}/s,"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=get_console(),
            disable=not (enabled and (get_console().is_terminal or get_console().is_jupyter)),
            refresh_per_second=4,
            speed_estimate_period=120,
        )
        self._task = self._progress.add_task("Starting", total=None, rate=0)
        self._first: tuple[float, int] | None = None

    def update(self, done: int, total: int, description: str = "") -> None:
        self._first = started, done_at_start = self._first or (time.monotonic(), done)
        rate = (done - done_at_start) / max(1e-3, time.monotonic() - started)
        self._progress.update(
            self._task, completed=done, total=total or None, description=description, rate=rate
        )

    def __enter__(self) -> Self:
        self._progress.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._progress.disable:
            self._progress.stop()
