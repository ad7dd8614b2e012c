"""End-to-end timings of slidemaps, WSInfer, baseline scripts and slidemaps at 8bbade0.

Usage: python -m benchmarks.speed DATA WORK [NAME ...]

The slidemaps timings include heatmaps and all exports.
"""

import functools
import io
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import external_models, wsinfer_models
from benchmarks.harness import get_directories
from benchmarks.mosaics import write_mosaic
from benchmarks.timing import TimedCommand, compare_commands, get_output_directory, print_agreement
from benchmarks.wsinfer_models import BASELINES_DIRECTORY, ensure_wsinfer_python
from models.devices import count_gpus
from tests.support import slides
from tests.support.outputs import build_command
from wsi.geometry import PointPx, SizePx
from wsi.slide import Slide

FULL_SIZE, TEN_TILES_SIZE = SizePx(117_528, 55_248), SizePx(1895, 758)
_FIRST_RELEASE = "8bbade0"
_FLOAT32_OPTIONS = ("--precision", "fp32")
# These limit the instruction set of OpenVINO only, not of ONNX Runtime or the baselines.
_WITHOUT_BFLOAT16 = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}
_AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
_PREDICTED_TILES = 600


def write_full_size_slide() -> Path:
    """Write a mosaic slide. With a GPU it is far larger, to amortize the start-up time."""
    data, work = get_directories()
    size, copies = (SizePx(400_000, 400_000), 1000) if count_gpus() else (FULL_SIZE, 7)
    (work / "full-size").mkdir(exist_ok=True)
    return write_mosaic(
        work / "full-size/mosaic.svs", data / "slides/breast-40x-crop.svs", size, copies
    )


def write_ten_tile_slide() -> Path:
    data, work = get_directories()
    with Slide(data / "slides/breast-40x-crop.svs") as slide:
        pixels = slide.reader.read(0, PointPx(6000, 2000), TEN_TILES_SIZE)
    return slides.write_svs_slide(work / "ten-tiles.svs", pixels, mpp=0.2528)


def prepare_slidemaps_command(
    name: str,
    slide: Path,
    model: Sequence[object],
    title: str,
    options: Sequence[str] = (),
    environment: dict[str, str] | None = None,
) -> TimedCommand:
    """Build the command, and run it once on a small slide to compile its models."""
    out, small = (
        get_output_directory(name, title),
        get_directories()[0] / "slides/CMU-1-Small-Region.svs",
    )
    warmup_arguments, timed_arguments = (
        build_command("run", source, "-o", out, *model, *options) for source in (small, slide)
    )
    timed_command = TimedCommand(
        title, timed_arguments, out, out / slide.name / "tiles.csv", environment or {}
    )
    replace(timed_command, arguments=warmup_arguments).run()
    return timed_command


def install_first_release() -> dict[str, str]:
    """Install the first release, and return the environment variables that select it."""
    checkout = get_directories()[1] / _FIRST_RELEASE
    if not checkout.exists():
        archive = subprocess.run(
            ["git", "archive", _FIRST_RELEASE], capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(checkout, filter="data")
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", checkout]
        subprocess.run([*install, "tiffslide", "wsidicom"], check=True)  # that release's readers
    return {"PYTHONPATH": str(checkout)}


def prepare_wsinfer_command(name: str, slide: Path, model: Path) -> TimedCommand:
    """Build the WSInfer command, which computes labels but no heatmaps."""
    out = get_output_directory(name, "WSInfer")
    arguments = [
        ensure_wsinfer_python(),
        BASELINES_DIRECTORY / "wsinfer_offline.py",
        "run",
        "-i",
        slide.parent,
    ]
    arguments += ["-o", out, "-c", model / "config.json", "-p", wsinfer_models.trace_model(model)]
    return TimedCommand("WSInfer", arguments, out, out / f"model-outputs-csv/{slide.stem}.csv")


def prepare_script_command(
    title: str, slide: Path, bundle: Path, reference: TimedCommand
) -> TimedCommand:
    maps = reference.output_directory.with_name("maps.npy")
    arguments = [
        sys.executable,
        BASELINES_DIRECTORY / "reference_pipeline.py",
        slide,
        reference.table,
        bundle,
        maps,
    ]
    return TimedCommand(title, arguments, maps.with_name("unused"), reference.table)


def benchmark_resnet() -> None:
    source, slide = external_models.build_wsinfer_resnet(), write_full_size_slide()
    bundle = wsinfer_models.import_bundle(source)
    prepare_command = functools.partial(
        prepare_slidemaps_command, "resnet", slide, ("--model", bundle)
    )
    exact = prepare_command("--precision fp32", _FLOAT32_OPTIONS)
    reduced = [
        prepare_command("default"),
        prepare_command("default, without bfloat16", environment=_WITHOUT_BFLOAT16),
        prepare_command("default, with AVX2 alone", environment=_AVX2_ONLY),
    ]
    baseline = prepare_script_command("OpenSlide + pytorch-grad-cam", slide, bundle, exact)
    compare_commands(
        "ResNet18, 256 px",
        [*reduced, exact, baseline],
        [prepare_wsinfer_command("resnet", slide, source)],
    )
    print_agreement(exact, *reduced)
    print(f"\nLargest |Δp| against WSInfer: {wsinfer_models.measure_max_wsinfer_difference():.1e}")


def benchmark_transformer(name: str, also_without_bfloat16: bool = False) -> None:
    data, work = get_directories()
    bundle, core = (
        external_models.build_transformer_bundle(name),
        data / "slides/breast-40x-crop.svs",
    )
    slide = (
        write_full_size_slide()
        if count_gpus()
        else write_mosaic(work / "two.svs", core, FULL_SIZE, 2)
    )
    prepare_command = functools.partial(prepare_slidemaps_command, name, slide, ("--model", bundle))
    exact, reduced = (
        prepare_command("--precision fp32", _FLOAT32_OPTIONS),
        [prepare_command("default")],
    )
    if also_without_bfloat16:
        reduced.append(prepare_command("default, without bfloat16", environment=_WITHOUT_BFLOAT16))
    compare_commands(
        name, [*reduced, exact], [prepare_script_command("hooks", slide, bundle, exact)]
    )
    print_agreement(exact, *reduced)


def benchmark_pair() -> None:
    slide = write_full_size_slide()
    prepare_command = functools.partial(prepare_slidemaps_command, "pair", slide, ())
    reduced, exact = (
        prepare_command("default"),
        prepare_command("--precision fp32", _FLOAT32_OPTIONS),
    )
    previous_release = prepare_command(_FIRST_RELEASE, environment=install_first_release())
    wsinfer_command = prepare_wsinfer_command(
        "pair", slide, wsinfer_models.build_standard_resnet("resnet18-96", 96, 96, 16)
    )
    compare_commands("the bundled pair", [reduced, exact], [previous_release, wsinfer_command])
    print_agreement(exact, reduced)


def benchmark_small_slide() -> None:
    prepare_command = functools.partial(
        prepare_slidemaps_command, "small-slide", write_ten_tile_slide(), ()
    )
    compare_commands(
        "ten tiles",
        [prepare_command("default")],
        [prepare_command(_FIRST_RELEASE, environment=install_first_release())],
    )


def benchmark_predict() -> None:
    images = sorted((get_directories()[1] / "data").glob("pcam/test/*/*.jpg"))[:_PREDICTED_TILES]
    commands = []
    for title, environment in (("today", {}), (_FIRST_RELEASE, install_first_release())):
        out = get_output_directory("predict", title)
        warmup_arguments, timed_arguments = (
            build_command("predict", *source, "-o", out) for source in (images[:1], images)
        )
        commands.append(
            TimedCommand(title, timed_arguments, out, out / "predictions.csv", environment)
        )
        replace(commands[-1], arguments=warmup_arguments).run()
    compare_commands("predict, with pictures", commands[:1], commands[1:])


def compare_precision_on_biopsies() -> None:
    """Compare the default precision with float32 on biopsies from other scanners, untimed."""
    bundle = wsinfer_models.import_bundle(external_models.build_wsinfer_resnet())
    for name in ("slides/breast-10x.svs", "biopsies/lung-carcinoma-1.svs"):
        slide = get_directories()[0] / name
        for title, model in (("ResNet18", ("--model", bundle)), ("the pair", ())):
            prepare_command = functools.partial(
                prepare_slidemaps_command, "real-slides", slide, model
            )
            exact, reduced = (
                prepare_command("fp32", _FLOAT32_OPTIONS),
                prepare_command(f"{title}, {slide.name}"),
            )
            exact.run()
            reduced.run()
            print_agreement(exact, reduced)


BENCHMARKS = {
    "resnet": benchmark_resnet,
    "vit-b-16": functools.partial(benchmark_transformer, "vit-b-16"),
    "dinov2-s": functools.partial(benchmark_transformer, "dinov2-s", also_without_bfloat16=True),
    "pair": benchmark_pair,
    "small-slide": benchmark_small_slide,
    "predict": benchmark_predict,
    "real-slides": compare_precision_on_biopsies,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[3:]) - BENCHMARKS.keys():
        sys.exit(f"unknown benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    for chosen in sys.argv[3:] or BENCHMARKS:
        BENCHMARKS[chosen]()
