"""`slidemaps export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from slidemaps.commands import options
from slidemaps.commands.options import Bounds, command, make_option
from slidemaps.commands.printing import print_results

if TYPE_CHECKING:
    from slidemaps.api import Results


@command(print_results)
def export(
    out: options.RunDirectory,
    *,
    threshold: options.ThresholdOverride = None,
    min_region_mm2: Annotated[
        float | None,
        make_option("count smaller malignant regions as benign, and list no smaller region"),
        Bounds(0, 1e6),
    ] = None,
    hot_spot_level: Annotated[
        float | None,
        make_option("the heatmap value, from 0 to 1, at which a hot spot begins (initially 0.5)"),
        Bounds(0.01, 1),
    ] = None,
    embeddings: Annotated[
        bool, make_option("also write each model's embeddings as HDF5, for CLAM and TRIDENT")
    ] = False,
) -> "Results":
    """Regenerate the maps and exports from stored scores, without a model.

    An omitted setting keeps its current value.

    Returns:
        The results of every slide in `out`. A slide whose export fails has the status `failed`
        here, and its files keep their previous settings.

    Raises:
        SlideError: If an argument is invalid, or `out` is not the output directory of a run.
        ModelError: If `embeddings` is set and the `encoders` extra is not installed.
    """
    from slidemaps.pipeline.reexport import export_batch

    return export_batch(
        Path(out),
        embeddings,
        threshold=threshold,
        min_region_mm2=min_region_mm2,
        hot_spot_level=hot_spot_level,
    )
