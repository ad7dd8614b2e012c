"""`slidemaps figure`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import ACCEPTS_OBJECTS, command, make_list_option, make_option
from slidemaps.commands.printing import print_message

if TYPE_CHECKING:
    from slidemaps.api import SlideResult

    ResultArgument = options.PathArgument | SlideResult
else:
    ResultArgument = str


def _print_path(path: Path, _: dict[str, Any]) -> bool:
    print_message(f"Wrote {path}")
    return True


@command(_print_path)
def figure(
    result: Annotated[
        ResultArgument,
        make_option("one slide's result directory, or a run's, to chart all its slides"),
        ACCEPTS_OBJECTS,
    ],
    out: Annotated[
        options.PathArgument, make_option("a .png, .pdf or .svg file", name=["--out", "-o"])
    ],
    *,
    layers: Annotated[
        Sequence[str],
        make_list_option(
            "a panel each: slide, labels, certainty, classes, attribution, attribution_class_NAME, "
            "probability, gradcam, rollout or siou; NAME+labels adds outlines, and NAME+numbers "
            "the regions' numbers (default: slide, labels+numbers and the heatmaps)"
        ),
    ] = (),
    box: Annotated[
        tuple[float, float, float, float] | None,
        make_option("x, y, width and height in level-0 pixels (default: all the tissue)"),
    ] = None,
    region: Annotated[
        int | None, make_option("show this malignant region instead of a box; 1 is the largest")
    ] = None,
    width_mm: Annotated[float, make_option("the figure's width in print")] = 180,
    dpi: Annotated[int, make_option("the resolution of the histology, and of a PNG")] = 300,
    columns: Annotated[int | None, make_option("panels in a row (default: what fits)")] = None,
    slides: options.MovedSlides = None,
) -> Path:
    """Draw a publication figure, with a scale bar, editable text and vector outlines.

    For several slides, it is a chart of each slide's score, call and malignant fraction.

    Returns:
        The path of the figure.

    Raises:
        SlideError: If an argument is invalid, `result` has no finished slide, a layer or region
            does not exist, or `box` or `region` needs a slide file that is not found.
    """
    from slidemaps.api import resolve_results
    from slidemaps.exports.figure import FigureSettings, write_cohort_figure, write_figure
    from slidemaps.output_directory import to_path
    from wsi.errors import SlideError

    settings = FigureSettings(layers, box, region, width_mm, dpi, columns, slides)
    if len(results := resolve_results(result)) > 1:
        if layers or box is not None or region is not None or columns is not None:
            raise SlideError(
                f"--layers, --box, --region and --columns need one slide, but {result} holds "
                f"several slides; name one, such as {results[0].directory}"
            )
        return write_cohort_figure([slide.outcome for slide in results], to_path(out), settings)
    slide = results[0]
    return write_figure(slide.directory, slide.name, slide.finished_summary, to_path(out), settings)
