"""`slidemaps dataset`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import Bounds, command, make_option
from slidemaps.commands.printing import print_message

if TYPE_CHECKING:
    import pandas as pd


def _print_tile_counts(table: "pd.DataFrame", arguments: dict[str, Any]) -> bool:
    benign, malignant = table["benign"].sum(), table["malignant"].sum()
    print_message(f"{benign} benign and {malignant} malignant tiles in {arguments['out']}")
    for column in table.columns[table.columns.str.startswith("class_")]:
        print_message(f"  {table[column].sum()} {column.removeprefix('class_')}")
    return bool(table["error"].isna().all())


@command(_print_tile_counts)
def dataset(
    inputs: options.Slides,
    out: options.OutputDirectory,
    *,
    slides: options.ManifestSlides = None,
    annotations: Annotated[
        options.PathArgument,
        make_option("an annotation file or mask, a directory of them, or 'beside' each slide"),
    ] = "beside",
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    keep_classes: Annotated[
        bool,
        make_option("keep classes such as DCIS, invasive and stroma apart, under their own names"),
    ] = False,
    rest_benign: Annotated[
        bool, make_option("take unannotated tissue as benign; only if all tumour is annotated")
    ] = False,
    mpp: options.Mpp = None,
    tile_px: Annotated[int, make_option("a tile's side in pixels"), Bounds(16, 4096)] = 96,
    tile_mpp: Annotated[float, make_option("a tile's pixel size in µm"), Bounds(0.05, 20)] = 1.0,
    context_px: Annotated[
        int, make_option("also keep this many pixels on each side of a tile"), Bounds(0, 1024)
    ] = 0,
    min_share: Annotated[
        float, make_option("the fraction of a tile that its class must cover"), Bounds(0.01, 1)
    ] = 0.75,
    max_tiles: Annotated[
        int, make_option("the maximum number of tiles per slide and class"), Bounds(1, 1e9)
    ] = 2000,
    overwrite: options.Overwrite = False,
    progress: options.Progress = True,
) -> "pd.DataFrame":
    """Extract labelled tiles from annotated slides.

    It writes the tiles and labels.csv, which `train` reads.

    Returns:
        A table with one row per slide: its tile counts, or its `error` if it failed.

    Raises:
        SlideError: If an argument is invalid, no slide is found, or an output would replace a
            file that slidemaps did not write.
    """
    from slidemaps.modeling.tile_dataset import ExtractionConfig, write_dataset
    from slidemaps.modeling.tile_labels import TileLabeler
    from slidemaps.pipeline.inputs import filter_paths, find_inputs, to_sources
    from slidemaps.pipeline.workspace import assign_unique_names

    label_policy = TileLabeler(
        options.parse_class_labels(malignant, benign), min_share, rest_benign, keep_classes
    )
    sources = to_sources(inputs)
    settings = ExtractionConfig(tile_px, tile_mpp, max_tiles, label_policy, context_px)
    slide_inputs = assign_unique_names(
        find_inputs(sources, mpp, annotations, slide_directory=slides)
    )
    return write_dataset(
        slide_inputs, Path(out).resolve(), settings, filter_paths(sources), overwrite, progress
    )
