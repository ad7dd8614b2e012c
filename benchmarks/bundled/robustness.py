"""Robustness of the map to changes of stain, scanner and grid offset."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import openslide
import pandas as pd
import simplejpeg
from scipy.ndimage import convolve

import slidemaps
from benchmarks.bundled.metrics import Metric, Metrics
from benchmarks.harness import get_directories
from explain.faithfulness import compute_seam_ratio
from models.bundle.preprocessing import Pixels, read_image
from slidemaps.api import SlideResult
from slidemaps.synthetic_slide import write_svs

_CORE_BOX_PX = (6144, 3328, 3072, 1536)  # the tumour of breast-10x.svs, with stroma around it
_SHIFT_PX, _CELL_PX, _TILE_CELLS, _LOCAL_MEAN_CELLS = 64, 16, 6, 7


def _make_stain_transform(strength: float) -> Callable[[Pixels], np.ndarray]:
    def scale_stain(pixels: Pixels) -> np.ndarray:
        background = np.percentile(pixels[::8, ::8], 99, axis=(0, 1))
        return background * (pixels / background) ** strength

    return scale_stain


_PERTURBATIONS: dict[str, Callable[[Pixels], np.ndarray]] = {
    "as it is": lambda pixels: pixels,
    "stain × 0.5": _make_stain_transform(0.5),
    "stain × 1.8": _make_stain_transform(1.8),
    "blue cast": lambda pixels: pixels * [0.88, 0.94, 1],
    "pink cast": lambda pixels: pixels * [1, 0.88, 0.94],
    "JPEG quality 35": lambda pixels: simplejpeg.decode_jpeg(
        simplejpeg.encode_jpeg(pixels, 35, colorsubsampling="420")
    ),
    "blur of 1.2 px": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 1.2),
}


def _read_core(shift_px: int = 0) -> Pixels:
    left, top, *size = _CORE_BOX_PX
    with openslide.OpenSlide(get_directories()[0] / "slides/breast-10x.svs") as slide:
        return np.array(
            slide.read_region((left + shift_px, top + shift_px), 0, size).convert("RGB")
        )


def _run_slides(
    name: str, slides: list[Pixels], mpp: float, models: list[Path]
) -> list[SlideResult]:
    directory = get_directories()[1] / "checked" / name
    paths = [
        write_svs(directory / f"slides/{i}.svs", pixels, mpp) for i, pixels in enumerate(slides)
    ]
    return list(slidemaps.run(paths, directory / "maps", model=models, overwrite=True))


def measure_area_ratios(models: list[Path]) -> Metrics:
    """Measure the malignant area after each perturbation, relative to the original."""
    regions = [
        np.asarray(read_image(p))
        for p in sorted((get_directories()[1] / "data/bcss").glob("*.jpg"))
    ]
    metrics = {}
    for name, originals, mpp in (("lobular core", [_read_core()], 1.0), ("BCSS", regions, 0.8)):
        perturbed = [
            perturbation(pixels).clip(0, 255).astype(np.uint8)
            for perturbation in _PERTURBATIONS.values()
            for pixels in originals
        ]
        areas_mm2 = [
            result.finished_summary.malignant_mm2
            for result in _run_slides(name, perturbed, mpp, models)
        ]
        before, *after = np.reshape(areas_mm2, (len(_PERTURBATIONS), -1)).sum(axis=1)
        pairs = zip(list(_PERTURBATIONS)[1:], after, strict=True)
        metrics |= {
            f"{name}, {perturbation}: area ratio": Metric(a / before) for perturbation, a in pairs
        }
    return metrics


def measure_grad_cam_stability(models: list[Path]) -> Metrics:
    unshifted, shifted = (
        np.asarray(result.maps()["gradcam breast-resnet18"])
        for result in _run_slides("shifted", [_read_core(), _read_core(_SHIFT_PX)], 1.0, models)
    )
    # Unlike a running sum, this is NaN only beside cells that were not scored.
    box = np.full((_LOCAL_MEAN_CELLS,) * 2, _LOCAL_MEAN_CELLS**-2)
    first, second = (cells - convolve(cells, box) for cells in (unshifted, shifted))
    cells = _SHIFT_PX // _CELL_PX
    details = pd.Series(first[cells:, cells:].ravel()), pd.Series(second[:-cells, :-cells].ravel())
    return {
        "Grad-CAM: seam ratio": Metric(compute_seam_ratio(unshifted, _TILE_CELLS)),
        "Grad-CAM: detail after a 64 px shift, r": Metric(details[0].corr(details[1])),
    }


def evaluate_mosaics(models: list[Path]) -> Metrics:
    """Measure the fraction of attribution in the malignant quadrant, using `evaluate`."""
    work, metrics = get_directories()[1], {}
    bach = pd.read_csv(work / "data/bach/labels.csv").query("`class` in ('normal', 'invasive')")
    pcam = pd.read_csv(work / "data/pcam.csv").query("split == 'test'")
    bach["path"] = "bach/" + bach["path"]
    for name, table in (("BACH", bach), ("PatchCamelyon", pcam)):
        table_path = work / f"data/mosaics-{name}.csv"
        table.groupby("label").sample(24, random_state=0)[["path", "label", "mpp"]].to_csv(
            table_path, index=False
        )
        evaluation = slidemaps.evaluate(
            models, table_path, work / f"checked/mosaics-{name}", explain_tiles=24
        )
        for model in evaluation["explanations"]["models"].values():
            inside = model["localisation"]["mosaics"]["heat_inside"]
            metrics[f"{name} mosaics: {model['method']} in the malignant quarter"] = Metric(inside)
    return metrics
