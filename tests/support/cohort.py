"""A small cohort with every kind of result, for the report and rendering tests."""

import json
import shutil

import cv2
import pandas as pd
import shapely

from tests.support import slides
from tests.support.slides import PURPLE, make_background, paint_box

TUMOR_BOX = (384, 288, 960, 768)  # left, top, right and bottom: 6 × 5 tiles
SMALL_TUMOR_BOX = (1536, 192, 1632, 288)
BLURRED_BOX = (1344, 768, 1536, 864)
STROMA_ROI = (1152, 384, 1728, 672)
SPECIAL_CHARACTER_NAME = "ward 3/<b>$x$ é#1.svs"
LIMITATION = "It knows only <dark> squares."
METRICS = {
    "colon-test": {
        "images": 1200,
        "patients": 40,
        "accuracy": 0.9,
        "malignant_sensitivity": 0.93,
        "malignant_specificity": 0.76,
        "intervals_95": {"malignant_specificity": [0.7, 0.81]},
    }
}


def make_benign_pixels():
    return paint_box(make_background(1920, 1152), (96, 96, 1824, 1056))


def make_tumor_pixels():
    """Return tissue with a large tumor, a one-tile tumor and two blurred tiles."""
    pixels, (left, top, right, bottom) = (
        paint_box(make_benign_pixels(), TUMOR_BOX, PURPLE),
        BLURRED_BOX,
    )
    paint_box(pixels, SMALL_TUMOR_BOX, PURPLE)
    for x in range(left, right, 24):
        paint_box(pixels, (x, top, x + 12, bottom), PURPLE)
    pixels[top:bottom, left:right] = cv2.GaussianBlur(pixels, (0, 0), 5)[top:bottom, left:right]
    return pixels


def map_cohort(run, model_pair, directory):
    """Map the cohort. The first model's card has error rates and a limitation."""
    models = [shutil.copytree(model, directory / "models" / model.name) for model in model_pair]
    card = json.loads((models[0] / "card.json").read_text("utf-8"))
    (models[0] / "card.json").write_text(
        json.dumps(card | {"metrics": METRICS, "limits": [LIMITATION]})
    )
    pixels_by_name = {
        "Case 1.svs": make_tumor_pixels(),
        "Case 2.svs": make_benign_pixels(),
        "Case 10.svs": slides.make_section(),
        "region.svs": paint_box(make_benign_pixels(), TUMOR_BOX, PURPLE),
        "partial.svs": slides.make_section(1056),
    }
    for name, pixels in pixels_by_name.items():
        slides.write_svs_slide(directory / "in" / name, pixels)
    slides.corrupt_tile(directory / "in/partial.svs", 7)
    (directory / "in/unopenable.svs").write_bytes(bytes(999))
    roi = slides.write_geojson(
        directory / "roi.geojson", slides.make_feature(shapely.box(*STROMA_ROI))
    )
    names = [*pixels_by_name, "unopenable.svs"]
    manifest = {
        "slide": names,
        "patient": [f"P-{index}" for index in range(len(names))],
        "site": "St Mary's",
        "roi": [roi if name == "region.svs" else None for name in names],
    }
    pd.DataFrame(manifest).to_csv(directory / "in/manifest.csv", index=False)
    run(directory / "in/manifest.csv", directory / "out", model=models)
    slides.write_svs_slide(directory / "more" / SPECIAL_CHARACTER_NAME, slides.make_section(1152))
    run(directory / "more", directory / "out", model=models)
    return directory / "out"
