"""Synthesize H&E-like tissue at 1 µm/px, as concentrations of the two stains."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from models.bundle.preprocessing import Pixels

Mask = NDArray[np.bool_]

BACKGROUND_LEVEL = 244
_HEMATOXYLIN = np.array([0.62, 0.86, 0.36], np.float32)
_EOSIN = np.array([0.10, 0.80, 0.36], np.float32)


class SyntheticTissue:
    """A canvas on which each `draw_*` method paints one tissue type inside `mask`."""

    def __init__(self, height: int, width: int, rng: Generator) -> None:
        self._rng = rng
        self._hematoxylin, self._eosin = np.zeros((2, height, width), np.float32)

    def draw_stroma(self, mask: Mask) -> None:
        rows, columns = np.asarray(np.indices(mask.shape), np.float32)
        wavy = rows + 0.3 * columns + 60 * self._generate_noise(260) + 4 * self._generate_noise(30)
        stretched = np.asarray(columns / 14)
        fibers = cv2.remap(
            self._generate_noise(2.5),
            stretched,
            wavy,
            cv2.INTER_LINEAR,
            borderMode=cv2.BORDER_REFLECT,
        )
        self._paint(
            mask, 0.04, np.clip(0.48 + 0.17 * fibers + 0.08 * self._generate_noise(200), 0.05, None)
        )
        for x, y in self._sample_points(mask, spacing_um=42):
            self._draw_nucleus(x, y, (self._rng.uniform(4, 7), 1.5), self._rng.normal(-17, 15), 0.9)

    def draw_tumor(self, mask: Mask) -> None:
        """Crowded nests of large, pale, uneven nuclei with nucleoli."""
        mask = mask & (np.abs(self._generate_noise(110)) > 0.1)
        self._paint(
            mask, 0.2 + 0.05 * self._generate_noise(3), 0.42 + 0.09 * self._generate_noise(5)
        )
        for x, y in self._sample_points(mask, spacing_um=14):
            radius, intensity = self._rng.uniform(3.6, 6.6), self._rng.uniform(0.4, 0.85)
            axes, angle = (radius, radius * self._rng.uniform(0.65, 1)), self._rng.uniform(0, 180)
            self._draw_nucleus(x, y, axes, angle, intensity + 0.35)
            self._draw_nucleus(x, y, (axes[0] - 1, axes[1] - 1), angle, intensity)
            self._draw_nucleus(x + self._rng.normal(), y + self._rng.normal(), (0.9, 0.9), 0, 1.5)

    def draw_lymphocytes(self, mask: Mask) -> None:
        for x, y in self._sample_points(mask, spacing_um=7.5):
            self._draw_nucleus(
                x, y, (2.6, 2.4), self._rng.uniform(0, 180), self._rng.uniform(1.3, 1.9)
            )

    def draw_fat(self, mask: Mask) -> None:
        centers = np.ones(mask.shape, np.uint8)
        for x, y in self._sample_points(mask, spacing_um=72):
            centers[int(y), int(x)] = 0
        _, cells = cv2.distanceTransformWithLabels(centers, cv2.DIST_L2, cv2.DIST_MASK_5)
        walls = cv2.morphologyEx(cells.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0
        self._paint(mask, 0.1 * walls, 0.45 * walls)

    def render(self) -> Pixels:
        chromatin = self._hematoxylin * (1 + 0.16 * self._generate_noise(1.6))
        density = chromatin[..., None] * _HEMATOXYLIN + self._eosin[..., None] * _EOSIN
        return np.clip(
            cv2.GaussianBlur(BACKGROUND_LEVEL * np.exp(-density), (0, 0), 0.55), 0, 255
        ).astype(np.uint8)

    def _generate_noise(self, grain_um: float) -> np.ndarray:
        height, width = self._eosin.shape
        coarse = self._rng.standard_normal(
            (int(height / grain_um) + 2, int(width / grain_um) + 2), np.float32
        )
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

    def _paint(
        self, mask: Mask, hematoxylin: float | np.ndarray, eosin: float | np.ndarray
    ) -> None:
        np.copyto(self._hematoxylin, hematoxylin, "same_kind", mask)
        np.copyto(self._eosin, eosin, "same_kind", mask)

    def _sample_points(self, mask: Mask, spacing_um: float) -> list[list[float]]:
        height, width = mask.shape
        lattice = np.mgrid[0:width:spacing_um, 0:height:spacing_um].reshape(2, -1).T  # type: ignore[misc]
        points = np.clip(
            lattice + self._rng.normal(0, spacing_um / 4, lattice.shape), 0, [width - 1, height - 1]
        )
        return points[mask[points[:, 1].astype(int), points[:, 0].astype(int)]].tolist()

    def _draw_nucleus(
        self, x: float, y: float, axes: tuple[float, float], angle: float, intensity: float
    ) -> None:
        cv2.ellipse(
            self._hematoxylin, ((x, y), (2 * axes[0], 2 * axes[1]), angle), intensity, cv2.FILLED
        )
