"""`slidemaps view`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import Bounds, command, make_list_option, make_option
from slidemaps.commands.printing import print_message
from wsi.errors import SlideError

if TYPE_CHECKING:
    from slidemaps.viewer.server import Viewer


def _serve_until_interrupted(viewer: "Viewer", _: dict[str, Any]) -> bool:
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print_message(f"Open {viewer.url}")
        print_message(
            f"From another machine, first: ssh -L {viewer.port}:127.0.0.1:{viewer.port} THIS-HOST"
        )
        print_message("Ctrl-C stops the viewer.")
        viewer.wait()
    return True


@command(_serve_until_interrupted)
def view(
    out: options.RunDirectory,
    *,
    port: Annotated[
        int, make_option("the port on 127.0.0.1; 0 is any free one"), Bounds(0, 65535)
    ] = 0,
    slides: options.MovedSlides = None,
    annotations: Annotated[
        options.PathArgument | None,
        make_option("annotations to show: a file, mask or directory (default: beside each slide)"),
    ] = None,
    model: Annotated[
        options.ModelNames | None,
        make_list_option(
            "the model to teach; repeatable (default: the one that made the results)",
            consume_multiple=False,
        ),
    ] = None,
) -> "Viewer":
    """View results in a browser, correct them, and save the corrections as a model.

    Returns:
        The running viewer, which serves `url` from a background thread until it is closed.

    Raises:
        SlideError: If an argument is invalid, `out` holds no results, or `port` is in use.
        ModelError: If `model` is not found.
    """
    from slidemaps.modeling.model_resolver import find_models
    from slidemaps.viewer.server import Viewer
    from slidemaps.viewer.state import CohortState

    if slides is not None and not Path(slides).is_dir():
        raise SlideError(f"--slides must be the directory that holds the slides, not {slides}")
    slide_directory = None if slides is None else Path(slides)
    base_models = find_models(model, with_encoders=False) if model else []
    return Viewer(CohortState(Path(out), slide_directory, annotations, base_models), port)
