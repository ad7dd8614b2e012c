"""Labeled images that any model learns in seconds: malignant ones have dark spots."""

import numpy as np
from PIL import Image

from tests.support import slides


def make_image(is_malignant, seed, side_px=32):
    rng = np.random.default_rng(seed)
    pixels = rng.normal(slides.PINK, 8, (side_px, side_px, 3))
    for x, y in rng.integers(0, side_px - 6, (side_px // 3 * is_malignant, 2)):
        pixels[y : y + 6, x : x + 6] = slides.PURPLE
    return np.clip(pixels, 0, 255).astype(np.uint8)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_labeled_dataset(directory, patients=8, images_per_patient=6, side_px=32):
    """Write images and labels.csv. Odd-numbered patients are malignant."""
    lines = ["path,label,patient"]
    for patient, index in np.ndindex(patients, images_per_patient):
        label = ("benign", "malignant")[patient % 2]
        name = f"{label}/{patient}-{index}.png"
        save_image(
            directory / name, make_image(patient % 2, patient * images_per_patient + index, side_px)
        )
        lines.append(f"{name},{label},P{patient}")
    (directory / "labels.csv").write_text("\n".join(lines) + "\n")
    return directory
