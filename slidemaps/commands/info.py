"""`slidemaps info`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidemaps.commands import options
from slidemaps.commands.options import command
from slidemaps.commands.printing import iter_rows, print_message

if TYPE_CHECKING:
    import pandas as pd


def _print_slide_table(table: "pd.DataFrame", _: dict[str, Any]) -> bool:
    for row in iter_rows(table):
        print_message(row.slide)
        if row.reader:
            size = f"{row.width_px} × {row.height_px} px at {row.mpp:.4g} µm/px"
            print_message(f"  {row.reader}, {size}, {row.levels} levels")
        if row.tiles is not None:
            tiles = f"{row.tiles} tiles, {row.tiles_ink} of them under ink"
            print_message(f"  {row.tissue_mm2:.2f} mm² of tissue in {tiles}")
        for severity, message in (("warning", row.warnings), ("error", row.error)):
            if message:
                print_message(f"  {severity}: {message}")
    return bool(table["error"].isna().all())


@command(_print_slide_table)
def info(
    inputs: options.Slides,
    out: options.OptionalOutputDirectory = None,
    *,
    slides: options.ManifestSlides = None,
    model: options.Models = None,
    mpp: options.Mpp = None,
    roi: options.Roi = None,
    progress: options.Progress = True,
) -> "pd.DataFrame":
    """Inspect slides without running a model.

    It reports one row per slide. An output directory receives info.csv and contact sheets.

    Returns:
        A table with the columns of info.csv. A slide that cannot be read has an `error`.

    Raises:
        SlideError: If an argument is invalid, no slide is found, or an output would replace a
            file that slidemaps did not write.
        ModelError: If a model is not found, or cannot be applied to slides.
    """
    from slidemaps.modeling.model_resolver import find_models
    from slidemaps.pipeline.inputs import filter_paths, find_inputs, to_sources
    from slidemaps.pipeline.inspection import inspect_slides
    from slidemaps.pipeline.survey import require_slide_models
    from slidemaps.pipeline.workspace import assign_unique_names

    sources, bundles = to_sources(inputs), find_models(model, with_encoders=False)
    slide_inputs = assign_unique_names(
        find_inputs(sources, mpp, roi, include_extra=True, slide_directory=slides)
    )
    require_slide_models(bundles)
    cards = [bundle.card for bundle in bundles]
    directory = None if out is None else Path(out)
    return inspect_slides(slide_inputs, cards, directory, filter_paths(sources), progress)
