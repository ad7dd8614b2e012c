"""`slidemaps predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from slidemaps.commands import options
from slidemaps.commands.options import ACCEPTS_OBJECTS, command, make_list_option, make_option
from slidemaps.commands.printing import format_counts, iter_rows, print_message

if TYPE_CHECKING:
    from collections.abc import Iterable

    import pandas as pd
    from numpy.typing import NDArray
    from PIL.Image import Image

    from slidemaps.output_directory import PathLike

    type ImageArgument = PathLike | NDArray[Any] | Image
    type Images = ImageArgument | Iterable[ImageArgument]
else:  # the type that cyclopts parses
    Images = list[str]


def _print_predictions(table: "pd.DataFrame", arguments: dict[str, Any]) -> bool:
    counts = format_counts(table["label"].fillna("failed"))
    if arguments.get("out") is None:
        for row in iter_rows(table):
            probability = "" if row.p_malignant is None else f" {row.p_malignant:.3f}"
            print_message(f"{row.path}: {row.label or 'failed'}{probability}")
    print_message(
        counts
        if arguments.get("out") is None
        else f"{counts}. See {arguments['out']}/predictions.csv"
    )
    return bool(table["error"].isna().all())


@command(_print_predictions)
def predict(
    images: Annotated[
        Images, make_list_option("images, or directories to search"), ACCEPTS_OBJECTS
    ],
    out: options.OptionalOutputDirectory = None,
    *,
    model: options.Models = None,
    mpp: options.Mpp = None,
    threshold: options.Threshold = 0.5,
    device: options.Device = "auto",
    pictures: Annotated[
        bool, make_option("draw each image's heatmaps", negative="--no-pictures")
    ] = True,
    attribution_class: Annotated[
        str | None,
        make_option("draw this class's attribution (default: malignancy, or the predicted class)"),
    ] = None,
    progress: options.Progress = True,
) -> "pd.DataFrame":
    """Classify and explain single images.

    An image that cannot be scored has an `error` and no label. From Python, an image may also be
    a uint8 RGB array, a stack of them, or a PIL image.

    Returns:
        A table with one row per image, as in predictions.csv. Without `out`, no file is written.

    Raises:
        SlideError: If an argument is invalid, or an output would replace a file that slidemaps
            did not write.
        ModelError: If a model cannot be loaded, or a path in `images` holds no image.
    """
    from slidemaps.images.prediction import find_class_index, find_images, predict_images
    from slidemaps.images.scoring import ImageScorer
    from slidemaps.modeling.model_resolver import find_models

    bundles, input_images = find_models(model), find_images(images)
    scorer = ImageScorer(bundles, device, threshold, len(input_images))
    directory = None if out is None else Path(out)
    class_index = (
        None if attribution_class is None else find_class_index(scorer.ensemble, attribution_class)
    )
    return predict_images(input_images, directory, scorer, mpp, pictures, progress, class_index)
