"""The ablation of Wu et al. 2024 on brain MRI, with three clients, sized for two cores."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.sparse.csgraph import connected_components

from benchmarks.harness import (
    ensure_bundle,
    extract_dataset,
    get_directories,
    print_table,
    run_slidemaps,
)
from models.bundle.preprocessing import iter_image_files, read_image

RECIPE = os.environ.get("ABLATION_RECIPE", "wu-2024-small")
PAPER_ACCURACY = {
    "resnet18": 91.24,
    "cbam-resnet18": 95.50,
    "cbam-resnet18-leaky": 95.85,
    "cbam-resnet18-leaky-x3": 97.32,
    "cbam-resnet18-leaky-parallel": 97.10,
    "cbam-dipc-resnet18": 97.78,
    "cbam-dipc-resnet18-linear": None,
}
_DUPLICATE_CORRELATION = 0.98


def write_tables(image_directory: Path) -> tuple[Path, Path]:
    """Write one table that groups duplicate images, and one that lets them leak across splits."""
    grouped, leaky = image_directory / "grouped.csv", image_directory / "leaky.csv"
    if leaky.exists():
        return grouped, leaky
    paths = [
        path
        for directory in ("Training", "Testing")
        for path in iter_image_files(image_directory / directory)
    ]
    images = [read_image(path) for path in paths]
    # The set also holds resized and recompressed copies, which no checksum finds.
    thumbnails = np.float32([np.ravel(p.convert("L").resize((32, 32))) for p in images])
    _, groups = connected_components(
        np.corrcoef(thumbnails, dtype=np.float32) > _DUPLICATE_CORRELATION
    )
    print(f"{len(paths)} images, of {groups.max() + 1} different pictures")
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table.assign(patient=groups).to_csv(grouped, index=False)
    # slidemaps drops exact duplicates, so encode each image's index in its low bits.
    (image_directory / "marked").mkdir(exist_ok=True)
    table["path"] = [image_directory / f"marked/{index}.png" for index in range(len(paths))]
    for index, (image, path) in enumerate(zip(images, table["path"], strict=True)):
        pixels = np.array(image)
        pixels[0, :16, 0] = pixels[0, :16, 0] & 254 | (index >> np.arange(16)) & 1
        Image.fromarray(pixels).save(path, compress_level=1)
    table.to_csv(leaky, index=False)
    return grouped, leaky


def train_and_evaluate(architecture: str, table: Path) -> dict:
    bundle = get_directories()[1] / RECIPE / f"{architecture}-{table.stem}"
    options = ["--arch", architecture, "--sites", 3, "--recipe", RECIPE]
    ensure_bundle(bundle, "federate", "simulate", table, *options)
    if not (metrics := bundle / "test/metrics.json").exists():
        run_slidemaps("evaluate", bundle, table, "-o", metrics.parent, "--explain-tiles", 0)
    rounds = pd.read_csv(bundle / "training/rounds.csv").query("site == '(all)'")
    return json.loads(metrics.read_text()) | {"valid_loss": rounds["valid_loss"].min()}


def format_row(title: str, metrics: dict, paper_accuracy: float | None) -> list[object]:
    accuracy = "{:.2f} ({:.1f}–{:.1f})".format(
        *np.multiply([metrics["accuracy"], *metrics["intervals_95"]["accuracy"]], 100)
    )
    macro = (f"{100 * metrics[name]:.2f}" for name in ("precision", "recall", "f1"))
    return [
        title,
        f"{metrics['valid_loss']:.3f}",
        accuracy,
        *macro,
        f"{paper_accuracy:.2f}" if paper_accuracy else "",
    ]


if __name__ == "__main__":
    grouped, leaky = write_tables(extract_dataset("brain-mri"))
    results = {name: train_and_evaluate(name, grouped) for name in PAPER_ACCURACY}
    with_copies, full = (
        train_and_evaluate("cbam-dipc-resnet18", leaky),
        results["cbam-dipc-resnet18"],
    )
    print_table(
        [
            "`--arch`",
            "validation loss",
            "accuracy %",
            "precision",
            "recall",
            "F1",
            "paper's accuracy",
        ],
        [
            *(
                format_row(f"`{name}`", results[name], paper_accuracy)
                for name, paper_accuracy in PAPER_ACCURACY.items()
            ),
            format_row("`cbam-dipc-resnet18`, copies left in", with_copies, None),
        ],
    )
    print_table(
        ["true \\ predicted", *full["classes"]],
        (
            [name, *counts]
            for name, counts in zip(full["classes"], full["confusion_matrix"], strict=True)
        ),
    )
