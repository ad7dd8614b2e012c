"""Viewer latency: redrawing 30,000 tiles, and serving Deep Zoom tiles of a gigapixel slide.

Usage: python -m benchmarks.viewer DATA WORK [redraw] [pieces]
"""

import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import slidemaps
from benchmarks.harness import get_directories, print_table
from benchmarks.speed import write_full_size_slide
from slidemaps.exports.settings import ExportSettings
from slidemaps.pipeline.reexport import rebuild_exports
from slidemaps.results import layout
from slidemaps.results.tile_store import TileStore, open_tile_store
from slidemaps.viewer.deep_zoom import DEEP_ZOOM_TILE_PX
from tests.support.browser import launch_chromium
from tests.support.viewer import (
    ViewerClient,
    click_button,
    get_map_key,
    to_screen_point,
    wait_until_idle,
)
from tiling.grid import TileStatus
from wsi.geometry import SizePx

LARGE_SHAPE = (150, 200)
ANNOTATION_COUNT, STROKE_PX, TILES_PER_LAYER = 20, 40, 100
VIEWPORT = {"width": 1920, "height": 1080}


def write_large_result() -> Path:
    """Repeat a real carcinoma's tiles over a large grid, which gives many irregular regions."""
    data, work = get_directories()
    if ((directory := work / "viewed-large/large.svs") / layout.SUMMARY).exists():
        return directory
    [small] = slidemaps.run(data / "biopsies/lung-carcinoma-2.svs", work / "viewed-small")
    real = open_tile_store(small.directory / layout.TILE_STORE)
    tile, record = real.grid.tile, real.record
    size = SizePx(LARGE_SHAPE[1] * tile.width, LARGE_SHAPE[0] * tile.height)
    grid = dataclasses.replace(real.grid, slide=size)
    source = dataclasses.replace(record.source, grid=grid, path=work / "large.svs")
    changes = {"source": source, "tissue_step_px": tile, "preview_box_px": (0, 0, *size)}
    status = np.full(LARGE_SHAPE, TileStatus.OK, np.uint8)
    scores = TileStore.create(
        work / "viewed-scores" / layout.TILE_STORE,
        record.model_copy(update=changes),
        planned=status,
        tissue=status > 0,
        preview=np.full((*LARGE_SHAPE, 3), 220, np.uint8),
        embedding_sizes=[real.get_embedding_size(model) for model in range(len(record.models))],
    )
    rows, columns = (np.resize(indices, LARGE_SHAPE) for indices in real.get_scored_indices())
    kinds = ("logits", "embeddings", "heatmaps")
    model_arrays = [f"models/{model.name}/{kind}" for model in record.models for kind in kinds]
    for name in ("margins", "novelty", "siou", *model_arrays, "status"):
        scores.get_array(name)[:] = real.get_array(name)[:][rows, columns]
    for block in scores.count_planned_tiles():
        scores.commit_block(block)
    settings = dataclasses.replace(
        ExportSettings.from_summary(small.finished_summary), slide=directory.name
    )
    rebuild_exports(scores.directory.parent, directory, small.finished_summary, settings)
    return directory


def benchmark_redraw() -> None:
    """Time each action in Chromium, until the new metrics and all new tiles are displayed."""
    (directory := write_large_result()).joinpath(layout.CORRECTIONS).unlink(missing_ok=True)
    [result] = slidemaps.open_results(directory)
    tiles = result.tiles
    # Controls cover the pane's corners.
    is_central = tiles.x.between(*tiles.x.quantile([0.25, 0.75]))
    sampled_tiles = tiles[is_central & (tiles.label == "malignant")].sample(
        ANNOTATION_COUNT, random_state=0
    )
    with slidemaps.view(directory) as viewer, launch_chromium() as browser:
        page = browser.new_page(viewport=VIEWPORT)
        with page.expect_response("**/api/suggestions?*"):  # the last request on opening a slide
            page.goto(viewer.url)
        wait_until_idle(page)

        def time_action(action: Callable[..., object], *arguments: object) -> tuple[float, float]:
            previous_key = get_map_key(page)
            started, cpu_started = time.perf_counter(), time.process_time()
            with page.expect_response("**/api/map?*"):
                action(*arguments)
            wait_until_idle(page)
            seconds = time.perf_counter() - started, time.process_time() - cpu_started
            assert get_map_key(page) != previous_key
            return seconds

        def time_stroke(x: int, y: int, length_px: int) -> tuple[float, float]:
            left, top = to_screen_point(page, x, y)
            page.mouse.move(left, top)
            page.mouse.down()
            page.mouse.move(left + length_px, top, steps=4)
            return time_action(page.mouse.up)

        set_threshold = page.locator("#threshold").fill
        times = {
            "a move of the slider": [
                time_action(set_threshold, f"0.{n}") for n in (1, 2, 3, 4, 6, 7, 8, 5)
            ]
        }
        click_button(page, "Benign")
        points = [(tile.x + 9, tile.y + 9) for tile in sampled_tiles.itertuples()]
        times["a click"] = [time_stroke(*point, 0) for point in points[: ANNOTATION_COUNT // 2]]
        times["a stroke of the brush"] = [
            time_stroke(*point, STROKE_PX) for point in points[ANNOTATION_COUNT // 2 :]
        ]
    rows = []
    for action, pairs in times.items():
        seconds, cpu_seconds = np.transpose(pairs)
        statistics = np.median(seconds), seconds.max(), np.median(cpu_seconds), cpu_seconds.max()
        rows.append([action, *(f"{value:.2f}" for value in statistics)])
    region_count = result.finished_summary.regions.malignant
    size = f"{len(result.tiles):,} tiles, {region_count:,} malignant regions"
    print_table([size, "median s", "worst s", "server's CPU s, median", "worst"], rows)


def benchmark_tile_requests() -> None:
    """Time requests for tissue tiles at random zoom levels, each over a new connection."""
    [result] = slidemaps.run(write_full_size_slide(), get_directories()[1] / "viewed")
    rng, rows = np.random.default_rng(0), []
    with slidemaps.view(result.directory) as viewer:
        client = ViewerClient(viewer)
        max_zoom = client.get("slide", slide=result.name)["maxZoom"]
        map_response = client.map(result.name)
        key = map_response["key"]
        requests = {"slide": ("slide.jpg", {"slide": key["slide"], "result": key["result"]})} | {
            layer["id"]: ("layer.png", key | {"layer": layer["id"]})
            for layer in map_response["layers"]
        }
        for layer, (path, fields) in requests.items():
            times_ms = []
            for tile in result.tiles.sample(TILES_PER_LAYER, random_state=rng).itertuples():
                zoom = rng.integers(max_zoom + 1)
                side_px, started = DEEP_ZOOM_TILE_PX << (max_zoom - zoom), time.perf_counter()
                client.get(path, z=zoom, x=tile.x // side_px, y=tile.y // side_px, **fields)
                times_ms.append(1000 * (time.perf_counter() - started))
            rows.append([layer, *(f"{ms:.1f}" for ms in np.percentile(times_ms, [50, 95]))])
    print_table(["layer", "median ms", "95th percentile"], rows)


if __name__ == "__main__":
    parts = {"redraw": benchmark_redraw, "pieces": benchmark_tile_requests}
    for part in sys.argv[3:] or parts:
        parts[part]()
