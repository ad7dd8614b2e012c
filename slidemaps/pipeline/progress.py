"""Report the progress of a batch: live during a run, or from its output directory alone."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import Timeout

from slidemaps.api import SlideResult
from slidemaps.console import ProgressBar
from slidemaps.exports.cohort_index import rebuild_cohort_table
from slidemaps.output_directory import write_json
from slidemaps.pipeline.inputs import SlideInput
from slidemaps.pipeline.workspace import Workspace
from slidemaps.results import layout, messages
from slidemaps.results.cohort import describe_mixed_settings
from slidemaps.results.integrity import DamagedStoreError
from slidemaps.results.summary import Outcome, Summary
from wsi.errors import SlideError

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_MIN_TABLE_INTERVAL_S = 30


def record_batch(output_directory: Path, slides: Sequence[SlideInput]) -> None:
    """Record the requested slides, so that `status` can count those not yet started."""
    names = [slide.name for slide in slides]
    directory = output_directory / layout.BATCHES
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / f"{layout.hash_text(json.dumps(names), 16)}.json", names)


def read_batch_status(root: Path) -> "pd.DataFrame":
    import pandas as pd

    if not (root / layout.BATCHES).is_dir() and not (root / layout.COHORT_TABLE).is_file():
        raise SlideError(f"{root} holds no run; pass the directory of `slidemaps run -o`")
    outcomes = layout.read_cohort_outcomes(root)
    for warning in describe_mixed_settings(outcomes.values()):
        log.warning("%s", warning)
    names = set(outcomes)
    for batch in (root / layout.BATCHES).glob("[!.]*.json"):
        names.update(json.loads(batch.read_bytes()))
    columns = ["slide", "status", "tiles_done", "tiles", "error"]
    table = pd.DataFrame(
        [{"slide": name} | _read_slide_status(root, name) for name in sorted(names)],
        columns=columns,
    )
    return table.astype({"tiles_done": "Int64", "tiles": "Int64"})


def _read_slide_status(output_directory: Path, name: str) -> dict[str, Any]:
    workspace = Workspace(output_directory, name)
    is_running = workspace.root.exists() and _is_locked(workspace)
    if (workspace.result_directory / layout.SUMMARY).is_file() and not is_running:
        outcome = layout.read_slide_outcome(output_directory, name)
        tile_count = sum(outcome.tiles.values()) if isinstance(outcome, Summary) else None
        return {
            "status": outcome.status,
            "tiles_done": tile_count,
            "tiles": tile_count,
            "error": outcome.error,
        }
    if not workspace.root.exists():
        return {"status": "waiting"}
    return {"status": "running" if is_running else "interrupted"} | _count_tiles(workspace)


def _is_locked(workspace: Workspace) -> bool:
    try:
        with workspace.lock.acquire(blocking=False):
            return False
    except Timeout:
        return True


def _count_tiles(workspace: Workspace) -> dict[str, int]:
    from slidemaps.results.tile_store import open_unverified_tile_store

    try:
        store = open_unverified_tile_store(workspace.staging_directory / layout.TILE_STORE)
        return {
            "tiles_done": int((store.read_status() > 0).sum()),
            "tiles": int((store.get_array("planned")[:] > 0).sum()),
        }
    except (DamagedStoreError, FileNotFoundError, RuntimeError):  # unplanned, moved or undecodable
        return {}


def log_outcome(outcome: Outcome, suffix: str = "") -> None:
    if isinstance(outcome, Summary):
        log.info("%s%s: %s", outcome.slide, suffix, messages.format_headline(outcome))
        for warning in outcome.warnings:
            log.warning("%s: %s", outcome.slide, warning)
    if outcome.error:
        log.error("%s", outcome.error)


class BatchProgress:
    def __init__(self, output_directory: Path, slide_count: int, bar: ProgressBar) -> None:
        self.results: dict[str, SlideResult] = {}
        self._output_directory, self._slide_count, self._bar = output_directory, slide_count, bar
        self._planned_slides = self._planned_tiles = self._scored_tiles = self._skipped_slides = 0
        self._locked_slides: set[str] = set()
        self._next_table_update = time.monotonic() + _MIN_TABLE_INTERVAL_S

    def add_planned_tiles(self, tile_count: int) -> None:
        self._planned_slides += 1
        self._planned_tiles += tile_count
        self._update_bar()

    def add_scored_tiles(self, tile_count: int) -> None:
        self._scored_tiles += tile_count
        self._update_bar()

    def log_lock_wait(self, name: str) -> None:
        if name not in self._locked_slides:
            self._locked_slides.add(name)
            log.info("%s: another run is working on it; waiting.", name)

    def report_outcome(self, outcome: Outcome, is_new: bool) -> None:
        name = outcome.slide
        self.results[name] = SlideResult(self._output_directory / name, outcome)
        self._skipped_slides += not is_new or outcome.status == "failed"
        log_outcome(outcome, "" if is_new else " (up to date)")
        self._update_bar()
        if (started := time.monotonic()) > self._next_table_update:
            rebuild_cohort_table(self._output_directory)
            # Rebuild a growing table less often, so that it takes about 1% of the run time.
            self._next_table_update = started + max(
                _MIN_TABLE_INTERVAL_S, 100 * (time.monotonic() - started)
            )

    def _update_bar(self) -> None:
        # Extrapolate the total from the mean tile count of the planned slides.
        unplanned_count = max(0, self._slide_count - self._planned_slides - self._skipped_slides)
        expected = self._planned_tiles * (1 + unplanned_count / max(1, self._planned_slides))
        self._bar.update(
            self._scored_tiles, round(expected), f"{len(self.results)}/{self._slide_count} slides"
        )
