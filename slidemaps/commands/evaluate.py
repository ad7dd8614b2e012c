"""`slidemaps evaluate`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from slidemaps.commands import options
from slidemaps.commands.options import ACCEPTS_OBJECTS, Bounds, command, make_option
from slidemaps.commands.printing import format_metric, print_message
from slidemaps.errors import UsageError


def _print_metrics(metrics: dict[str, Any], _: dict[str, Any]) -> bool:
    print_message(f"{metrics['images']} images ({metrics['split']}, by {metrics['split_unit']})")
    unit = metrics["interval_unit"]
    if not any(metrics["intervals_95"].values()):
        print_message(f"Too few {unit}s for intervals: these figures may not hold for others.")
    elif unit != "patient":
        print_message(
            f"No patients are known, so the intervals are by {unit}, and may be too narrow."
        )
    for name, interval in metrics["intervals_95"].items():
        title = f"macro {name}" if name in metrics["macro_averages"] else name
        print_message(f"  {title:<21} {format_metric(metrics[name], interval)}")
    if explanations := metrics["explanations"]:
        if len(explanations["models"]) > 1:
            _print_map_metrics("Attribution of the ensemble", explanations["attribution"])
        for name, scores in explanations["models"].items():
            _print_map_metrics(f"Attribution of {name}", scores["attribution"])
            _print_map_metrics(f"Heatmaps of {name}", scores)
    return True


def _print_map_metrics(title: str, scores: dict[str, Any]) -> None:
    areas = scores["areas"]
    rows = [
        (kind, areas[kind], areas[f"{kind}_random"])
        for kind in ("deletion", "insertion")
        if kind in areas
    ]
    for kind, values in scores["localisation"].items():
        rows.append((f"heat in {kind}", values["heat_inside"], values["chance"]))
        rows.append((f"pixel AUC in {kind}", values["pixel_auc"], values["pixel_auc_random"]))
    print_message(title)
    for name, value, at_random in rows:
        print_message(f"  {name:<21} {format_metric(value)}, at random {format_metric(at_random)}")


@command(_print_metrics)
def evaluate(
    model: Annotated[
        options.OneOrMoreModels,
        make_option("a name, a directory, a Hugging Face id, or 'default' for the bundled pair"),
        ACCEPTS_OBJECTS,
    ],
    data: options.LabelledImages,
    out: options.OutputDirectory,
    *,
    split: Annotated[
        Literal["train", "valid", "test", "all"] | None,
        make_option("the images to score (default: test, if there is one)"),
    ] = None,
    mpp: options.Mpp = None,
    threshold: options.Threshold = 0.5,
    malignant: options.Malignant = (),
    benign: options.Benign = (),
    device: options.Device = "auto",
    record_as: Annotated[
        str | None, make_option("also record the metrics in the model's card, under this name")
    ] = None,
    explain_tiles: Annotated[
        int, make_option("evaluate heatmaps on this many images; 0 skips that"), Bounds(0, 2000)
    ] = 32,
    regions: Annotated[
        options.PathArgument | None,
        make_option("a directory of masks or annotations, named after the images"),
    ] = None,
    region_value: Annotated[
        int | None, make_option("the value in a mask that means inside (default: any but 0)")
    ] = None,
    progress: options.Progress = True,
) -> dict[str, Any]:
    """Evaluate a model on labelled images.

    It writes metrics.json, plots and each image's scores.

    Returns:
        The content of metrics.json.

    Raises:
        SlideError: If an argument is invalid, or an output would replace a file that slidemaps
            did not write.
        ModelError: If the model or an image cannot be read, `split` has no images, or a class of
            the data matches no class of the model.
    """
    from slidemaps.images.evaluation import ImageEvaluation
    from slidemaps.images.heatmap_metrics import GroundTruthMasks
    from slidemaps.images.scoring import ImageScorer
    from slidemaps.modeling.model_resolver import find_models

    ground_truth_masks = None if regions is None else GroundTruthMasks(Path(regions), region_value)
    bundles, class_labels = find_models(model), options.parse_class_labels(malignant, benign)
    if record_as and len(bundles) > 1:
        raise UsageError("--record-as writes to one model's card; evaluate that model alone")
    scorer = ImageScorer(bundles, device, threshold)
    evaluation = ImageEvaluation(scorer, Path(data), Path(out), split, mpp, class_labels)
    return evaluation.run(explain_tiles, ground_truth_masks, record_as, progress)
