"""The study of Fomina et al. 2022, on photographs of pets. `make bundled` does its histology."""

import json
from pathlib import Path

import slidemaps
from benchmarks.harness import ensure_bundle, extract_dataset, get_directories, print_table

EXPLAINED_TILE_COUNT = 200  # the sample size of the paper's sIoU


def evaluate_models(bundles: list[Path], data: Path, out: Path, **options: object) -> list[dict]:
    """Evaluate each model's classification, then the pair's heatmaps on the same images."""
    for index, model in enumerate([*bundles, bundles]):
        if not (out / f"{index}/metrics.json").exists():
            tiles = EXPLAINED_TILE_COUNT if model is bundles else 0
            slidemaps.evaluate(model, data, out / str(index), explain_tiles=tiles, **options)
    return [json.loads((out / f"{index}/metrics.json").read_text()) for index in range(3)]


def format_rows(title: str, evaluations: list[dict]) -> list[list[str]]:
    explanations = evaluations[2]["explanations"]
    table = []
    for metrics, maps in zip(evaluations, explanations["models"].values(), strict=False):
        areas, localization = maps["areas"], maps["localisation"]
        region_metrics = localization.get("regions") or localization["mosaics"]
        pairs = [
            (explanations["siou"]["mean"], explanations["siou"]["chance"]),
            (areas["deletion"], areas["deletion_random"]),
            (areas["insertion"], areas["insertion_random"]),
            (region_metrics["heat_inside"], region_metrics["chance"]),
        ]
        table.append(
            [
                f"{title}, {maps['method']} ({explanations['tiles']} of {metrics['images']} "
                "images)",
                *(f"{metrics[name]:.3f}" for name in ("accuracy", "roc_auc")),
                *(f"{value:.2f} ({chance:.2f})" for value, chance in pairs),
                f"{maps['correlation_after_shuffling']['all_layers']:.2f}",
            ]
        )
    return table


if __name__ == "__main__":
    work, pets = get_directories()[1], extract_dataset("pets")
    # "cat" is the positive class, which the heatmaps explain.
    options = ["--whole-images", "--tile-px", 224, "--epochs", 2, "--malignant", "cat"]
    pair = [
        ensure_bundle(work / f"pets-{name}", "train", pets / "images", "--arch", name, *options)
        for name in ("resnet18", "vit-ti-16")
    ]
    cats = evaluate_models(
        pair, pets / "images", work / "study-pets", regions=pets / "trimaps", region_value=1
    )
    print_table(
        [
            "",
            "accuracy",
            "ROC AUC",
            "sIoU",
            "deletion",
            "insertion",
            "heat inside",
            "after shuffling",
        ],
        format_rows("cats", cats),
    )
