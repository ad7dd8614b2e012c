"""The training images of the bundled models, and the sampling of windows from them."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from PIL import Image

from models.bundle.preprocessing import SCALE_TOLERANCE, Pixels, read_image
from models.training import augmentation

# Each half is excluded from one ablation model, which is then evaluated on it.
BIOPSY_HALVES = (("coeliac", "endometrial-polyp"), ("crohn", "gastritis"))
BENIGN_BIOPSIES = (*BIOPSY_HALVES[0], *BIOPSY_HALVES[1])
# With PatchCamelyon's validation split, these set the calibration and the confident ranges.
VALIDATION_PATIENTS = (
    "14134", "22704", "16184", "2523", "3909", "5695", "10147", "9146",  # BreakHis
    "ucsb-ytma12", "ischemia-gangrenous-cholecystitis", "pancreas-carcinoma",
)  # fmt: skip
# Sampling weights of benign and malignant windows per source. Each scanner has both labels where
# possible, or the scanner would predict the label.
_SOURCE_WEIGHTS = {
    "breakhis": (20, 17),
    "ucsb": (11, 8),
    "brecahad": (0, 4),
    "atlas": (16, 4),
    "biopsies": (12, 5),
    "pcam": (3, 3),
}
_MOSAIC_FRACTION = 0.38
_PCAM_MOSAIC_FRACTION = 0.75
_CELL_RADII_UM = ((2, 3.2), (4, 6))  # of inflammatory cells, and of carcinoma cells
_MAX_DOWNSCALE = 1.5  # lobular carcinoma has smaller cells than most
_ORIGINAL_COLOR_FRACTION = 0.15  # of windows without stain augmentation


class Window(NamedTuple):
    pixels: Pixels
    quarters: np.ndarray  # 2 × 2: whether each is malignant
    is_mosaic: bool  # if not, the label holds for the whole, and perhaps not for every quarter


def read_fields(directory: Path, split: str, excluded: tuple[str, ...] = ()) -> pd.DataFrame:
    table = pd.read_csv(directory / "fields.csv", dtype={"patient": str})
    by_patient = np.where(table["patient"].isin(VALIDATION_PATIENTS), "valid", "train")
    splits = table["split"].where(table["site"] == "pcam", by_patient)
    table = table[(splits == split) & ~table["patient"].isin(excluded)]
    return table.assign(
        path=[directory / path for path in table["path"]],
        patient=table["patient"].fillna("unknown"),
        is_malignant=table["label"] == "malignant",
    )


@functools.cache
def read_at_1_um(path: Path, mpp: float) -> Pixels:
    image = read_image(path)
    if abs(mpp - 1) > SCALE_TOLERANCE:
        size = round(image.width * mpp), round(image.height * mpp)
        image = image.resize(size, Image.Resampling.BICUBIC)
    return np.asarray(image)


def compute_sampling_weights(fields: pd.DataFrame) -> np.ndarray:
    """Weight each patient by the square root of their number of images."""
    patient_weights = fields.groupby(["site", "label", "patient"])["path"].transform("size") ** -0.5
    group_totals = patient_weights.groupby([fields["site"], fields["label"]]).transform("sum")
    pairs = zip(fields["site"], fields["is_malignant"], strict=True)
    weights = (
        patient_weights / group_totals * [_SOURCE_WEIGHTS[site][label] for site, label in pairs]
    ).to_numpy()
    return weights / weights.sum()


class WindowSampler:
    def __init__(self, fields: pd.DataFrame) -> None:
        self._rows, self._weights = list(fields.itertuples()), compute_sampling_weights(fields)
        self._is_pcam = (fields["site"] == "pcam").to_numpy()
        self._is_benign = ~fields["is_malignant"].to_numpy()

    def sample_crop(
        self, side_px: int, rng: Generator, mask: np.ndarray | bool = True
    ) -> tuple[Pixels, bool]:
        totals = np.cumsum(self._weights * mask)
        row = self._rows[totals.searchsorted(rng.random() * totals[-1])]
        pixels = read_at_1_um(row.path, row.mpp)
        x, y = (
            (length - 1) / 2 + rng.uniform(-0.5, 0.5) * max(0, length - side_px)
            for length in pixels.shape[1::-1]
        )
        return augmentation.crop_tile(
            pixels, (x, y), side_px, rng, _MAX_DOWNSCALE
        ), row.is_malignant

    def sample_window(self, side_px: int, rng: Generator, scatter_fraction: float) -> Window:
        if rng.random() < _MOSAIC_FRACTION:
            return self._sample_mosaic(side_px // 2, rng)
        pixels, is_malignant = self.sample_tissue(side_px, rng, scatter_fraction)
        return Window(augment_appearance(pixels, rng), np.full((2, 2), is_malignant), False)

    def sample_tissue(
        self, side_px: int, rng: Generator, scatter_fraction: float
    ) -> tuple[Pixels, bool]:
        """Return a crop, sometimes pasted over stroma as islands or single cells."""
        pixels, is_malignant = self.sample_crop(side_px, rng)
        if rng.random() < scatter_fraction:
            background = self._sample_stroma(side_px, rng)
            if rng.random() < 0.5:
                pixels = augmentation.paste_islands(pixels, background, rng)
            else:
                radius_px = rng.uniform(*_CELL_RADII_UM[is_malignant])
                pixels = augmentation.paste_cells(pixels, background, radius_px, rng)
        return pixels, is_malignant

    def _sample_stroma(self, side_px: int, rng: Generator) -> Pixels:
        """Return the one of three benign crops with the fewest nuclei, avoiding background."""
        crops = [
            self.sample_crop(side_px, rng, self._is_benign & ~self._is_pcam)[0] for _ in range(3)
        ]
        reds = [crop[::4, ::4, 0] for crop in crops]
        nuclei = [np.mean(red < 0.8 * np.median(red)) + (np.median(red) > 235) for red in reds]
        return crops[np.argmin(nuclei)]

    def _sample_mosaic(self, quarter_px: int, rng: Generator) -> Window:
        """Return a 2 × 2 mosaic, which supervises localization with four labels."""
        mask = self._is_pcam if rng.random() < _PCAM_MOSAIC_FRACTION else ~self._is_pcam
        crops, labels = zip(
            *(self.sample_crop(quarter_px, rng, mask) for _ in range(4)), strict=True
        )
        a, b, c, d = (augment_appearance(crop, rng) for crop in crops)
        pixels = np.vstack([np.hstack([a, b]), np.hstack([c, d])])
        return Window(pixels, np.reshape(labels, (2, 2)), True)


def corrupt_window(window: Window, rng: Generator) -> Window:
    return window._replace(pixels=augmentation.apply_artifact(window.pixels, rng))


def augment_appearance(pixels: Pixels, rng: Generator) -> Pixels:
    skips_stain = rng.random() < _ORIGINAL_COLOR_FRACTION
    return augmentation.augment_scanner(
        pixels if skips_stain else augmentation.augment_stain(pixels, rng), rng
    )
