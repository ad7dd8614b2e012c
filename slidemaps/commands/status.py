"""`slidemaps status`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidemaps.commands import options
from slidemaps.commands.options import command
from slidemaps.commands.printing import format_counts, iter_rows, print_message

if TYPE_CHECKING:
    import pandas as pd


def _print_status(table: "pd.DataFrame", _: dict[str, Any]) -> bool:
    for row in iter_rows(table):
        if row.status not in ("done", "waiting"):
            detail = row.error or (f"{row.tiles_done} of {row.tiles} tiles" if row.tiles else "")
            print_message(f"{row.status:<12} {row.slide}  {detail}")
    print_message(format_counts(table["status"]))
    return not table["status"].isin(["failed", "partial"]).any()


@command(_print_status)
def status(out: options.RunDirectory) -> "pd.DataFrame":
    """Show the progress of a batch.

    A slide is done, partial, failed, running, interrupted or waiting.

    Returns:
        A table with the columns `slide`, `status`, `tiles_done`, `tiles` and `error`.

    Raises:
        SlideError: If `out` is not the output directory of a run.
    """
    from slidemaps.pipeline.progress import read_batch_status

    return read_batch_status(Path(out))
