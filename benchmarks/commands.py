"""Every command, on a small and a large input, from the shell and from Python.

Usage: python -m benchmarks.commands DATA WORK [COMMAND ...]
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
import tifffile
import torch

import slidemaps
from benchmarks import external_models
from benchmarks.harness import get_directories, print_table, time_process
from benchmarks.mosaics import write_mosaic
from benchmarks.speed import FULL_SIZE, TEN_TILES_SIZE, write_full_size_slide, write_ten_tile_slide
from models.bundle.class_labels import ClassLabelMapping
from models.data.datasets import find_labeled_images, validate_images
from models.training.config import CentralConfig
from models.training.model_spec import create_card, initialize_classifier, summarize_dataset
from models.training.sampling import ImageSet
from models.training.trainer import Trainer
from slidemaps.cli import build_app
from tests.support import slides
from tests.support.outputs import build_command
from tests.support.viewer import ViewerClient
from wsi.geometry import PointPx, SizePx
from wsi.slide import Slide


def write_inputs(directory: Path) -> None:
    source = get_directories()[0] / "slides/breast-40x-crop.svs"
    with Slide(source) as slide:
        pixels = slide.reader.read(0, PointPx(0, 0), slide.size)
    directory.mkdir()
    slides.write_svs_slide(
        directory / "half-micron.svs", np.tile(pixels[::2, ::2], (3, 2, 1)), mpp=0.5056
    )
    write_mosaic(directory / "no-pyramid.svs", source, SizePx(49_152, 24_576), 2, factors=(1,))
    with tifffile.TiffWriter(directory / "jpeg2000.svs") as file:
        for width in (16384, 4096, 1024):
            file.write(
                slides.resize_to_width(pixels, width), tile=(256, 256), compression=33005,
                metadata=None,
                compressionargs={"level": 38, "codecformat": "j2k", "reversible": False},
                description="Aperio Image Library\ncrop|MPP = 0.2528",
            )  # fmt: skip
    for name, middle_px, size in (
        ("halves", 45_000, FULL_SIZE),
        ("ten-tiles-halves", 1137, TEN_TILES_SIZE),
    ):
        halves = [shapely.box(0, 0, middle_px, size.height), shapely.box(middle_px, 0, *size)]
        slides.write_geojson(
            directory / f"{name}.geojson", *map(slides.make_feature, halves, ("Tumor", "Stroma"))
        )


class CommandCase(NamedTuple):
    """In `arguments`, `@` starts a path that the command writes, and `=` one that it only reads."""

    title: str
    arguments: list[object]


def list_slide_cases(inputs: Path) -> list[CommandCase]:
    """List the cases in dependency order: later ones read the outputs of earlier ones."""
    small, large = write_ten_tile_slide(), write_full_size_slide()
    biopsy, halves = get_directories()[0] / "slides/breast-10x.svs", inputs / "halves.geojson"
    cases = [
        CommandCase("ten tiles", ["run", small, "-o", "@small"]),
        CommandCase("core biopsy, 1 µm/px", ["run", biopsy, "-o", "@other"]),
        CommandCase("JPEG 2000", ["run", inputs / "jpeg2000.svs", "-o", "@other"]),
        CommandCase("0.5 µm/px", ["run", inputs / "half-micron.svs", "-o", "@other"]),
        CommandCase(
            "1.2 gigapixels, no pyramid", ["run", inputs / "no-pyramid.svs", "-o", "@other"]
        ),
        CommandCase("full-size slide", ["run", large, "-o", "@large"]),
    ]
    for title, slide, out, annotation_path in (
        ("ten tiles", small, "=small", inputs / "ten-tiles-halves.geojson"),
        ("full-size slide", large, "=large", halves),
    ):
        annotation_options = ["--annotations", annotation_path, "-o", "@other/new"]
        cases += [
            CommandCase(title, arguments)
            for arguments in (
                ["info", slide],
                ["status", out],
                ["export", out, "--threshold", 0.6, "--embeddings"],
                ["figure", f"{out}/{slide.name}", "-o", "@other/figure.pdf"],
                ["teach", out, *annotation_options],
                ["validate", out, *annotation_options],
                ["review", "export", out, "-o", "@other"],
                ["dataset", slide, *annotation_options],
            )
        ]
    return cases


def list_image_cases(work: Path) -> list[CommandCase]:
    pcam = pd.read_csv(work / "data/pcam.csv").sample(frac=1, random_state=0)
    one_image, output_options = work / "data" / pcam["path"].iloc[0], ["-o", "@other/new"]
    cases = [
        CommandCase("one tile", ["predict", one_image, *output_options]),
        CommandCase("the bundled pair", ["models", "list"]),
        CommandCase(
            "a ResNet18",
            ["models", "import", external_models.build_wsinfer_resnet(), *output_options],
        ),
    ]
    for count in (60, 600):
        tiles = pcam.groupby(["split", "label"]).head(count // 6)
        tiles.to_csv(table := work / f"data/pcam-{count}.csv", index=False)
        cases += [
            CommandCase(f"{count} tiles", arguments)
            for arguments in (
                ["predict", *(work / "data" / path for path in tiles["path"]), *output_options],
                ["evaluate", "default", table, "--split", "all", *output_options],
                ["teach", table, *output_options],
                ["train", table, "--epochs", 1, *output_options],
                ["train", table, "--encoder", "dinov2-small", *output_options],
                ["federate", "simulate", table, "--rounds", 1, *output_options],
            )
        ]
    return cases


def time_shell_and_python(arguments: list[object], directory: Path) -> list[str]:
    """Time a subprocess, then the same call in this process, which excludes import time."""
    templates = list(map(str, arguments))
    output_path = next(
        (
            directory / Path(template[1:]).parts[0]
            for template in templates
            if template.startswith("@")
        ),
        None,
    )
    tokens = [str(directory / token[1:]) if token[0] in "@=" else token for token in templates]
    shell_s = time_process(build_command(*tokens), output_path).seconds
    function, parsed, _ = build_app().parse_args(tokens)
    if output_path:
        shutil.rmtree(output_path)
    started = time.perf_counter()
    function(*parsed.args, **parsed.kwargs)
    return [f"{shell_s:.1f}", f"{time.perf_counter() - started:.1f}"]


def time_cold_start(slide: Path, out: Path) -> str:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"SLIDEMAPS_CACHE": cache}
        cost = time_process(build_command("run", slide, "-o", out), out, env=environment)
        return f"{cost.seconds:.0f}"


def time_first_tile(out: Path) -> str:
    started = time.perf_counter()
    with slidemaps.view(out) as viewer:
        client = ViewerClient(viewer)
        client.get_tile_image(client.get("slides")["slides"][0]["name"])
        return f"{time.perf_counter() - started:.1f}"


def measure_training_efficiency() -> float:
    """Return an epoch's throughput, with loading and augmentation, relative to a bare loop's."""
    images, config = (
        validate_images(find_labeled_images(get_directories()[1] / "data/pcam/valid", 1)),
        CentralConfig(),
    )
    card = create_card(
        "timed", "resnet18", summarize_dataset(images, config), config, ClassLabelMapping()
    )
    data = ImageSet(images, card, full_images=False)
    trainer = Trainer(initialize_classifier(card, config, False), data, config, "cpu")
    network = initialize_classifier(card, config, False).network.to(
        memory_format=torch.channels_last
    )
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    batch = torch.randn(config.batch_size, 3, 96, 96).to(memory_format=torch.channels_last)

    def run_bare_epoch() -> None:
        for _ in range(trainer.sampler.batches_per_epoch):
            with trainer.create_autocast():
                loss = network(batch).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    seconds = []
    for epoch in (trainer.train_epoch, run_bare_epoch) * 2:
        started = time.perf_counter()
        epoch()
        seconds.append(time.perf_counter() - started)
    return seconds[3] / seconds[2]


def iter_rows(work: Path, selected: list[str]) -> Iterator[list[str]]:
    """Yield a table row per case of the `selected` commands, or of all if it is empty."""
    inputs, outputs = work / "width-inputs", work / "width"
    if not inputs.exists():
        write_inputs(inputs)
    slidemaps.run(write_ten_tile_slide(), outputs / "warm", overwrite=True)
    yield [
        "`--help`",
        "",
        f"{min(time_process(build_command('--help')).seconds for _ in range(3)):.2f}",
        "",
    ]
    if not selected or "run" in selected:
        first_s = time_cold_start(write_ten_tile_slide(), outputs / "other")
        yield ["`run`", "ten tiles, with nothing compiled", first_s, ""]
    for title, arguments in list_slide_cases(inputs) + list_image_cases(work):
        if not selected or arguments[0] in selected:
            name = f"{arguments[0]}{' --encoder' * ('--encoder' in arguments)}"
            yield [f"`{name}`", title, *time_shell_and_python(arguments, outputs)]
    for title, name in (("ten tiles", "small"), ("full-size slide", "large")):
        yield ["`view`", title, "", time_first_tile(outputs / name)]


if __name__ == "__main__":
    print_table(
        ["command", "input", "shell, s", "Python, s"], iter_rows(get_directories()[1], sys.argv[3:])
    )
    if not sys.argv[3:]:
        print(f"\nTraining keeps {measure_training_efficiency():.0%} of a bare loop's rate.")
