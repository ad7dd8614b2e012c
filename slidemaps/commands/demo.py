"""`slidemaps demo`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from slidemaps.commands import options
from slidemaps.commands.options import command
from slidemaps.commands.printing import print_message
from slidemaps.commands.run import run

if TYPE_CHECKING:
    from slidemaps.api import Results

log = logging.getLogger(__name__)


class _RunOptions(TypedDict):
    """Any other option of `run`. The command line does not offer these."""


def _print_report_path(results: "Results", _: dict[str, Any]) -> bool:
    if results.all_done:
        print_message(f"Mapped a synthetic slide. Open {results[0].directory / 'report.html'}")
    return results.all_done


@command(_print_report_path)
def demo(
    out: options.OutputDirectory = "slidemaps-demo",
    *,
    device: options.Device = "auto",
    workers: options.WorkerCount = None,
    **run_options: Unpack[_RunOptions],
) -> "Results":
    """Generate a synthetic slide and map it.

    Returns:
        The results of the synthetic slide.

    Raises:
        SlideError: If an argument is invalid, or an output would replace a file that slidemaps
            did not write.
        ModelError: If a model cannot be loaded, or `device` is not available.
    """
    from slidemaps.synthetic_slide import write_demo_slide

    slide = Path(out) / "input" / "synthetic.svs"
    if not slide.exists():
        write_demo_slide(slide)
    log.info(
        "%s is synthetic: drawn by a program, from no patient. It says nothing of accuracy.", slide
    )
    remaining_options: dict[str, Any] = {"overwrite": True, **run_options}
    return run(slide, out, device=device, workers=workers, **remaining_options)
