"""Unpack the public data, and write the label tables that training and benchmarks read.

Usage: prepare_public_data.py ARCHIVES DIRECTORY
"""

import sys
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
import pandas as pd
from PIL import Image

from models.data.datasets import LabeledImage, find_labeled_images, validate_images
from models.data.splits import assign_splits
from wsi.files import compute_fingerprint

PCAM_MPP = 0.972
# Estimates: neither set states a reliable pixel size.
BREAKHIS_FIELD_WIDTH_UM_AT_100X = 630
ATLAS_MPP = 0.95
# The largest case of adenosis: without it, training would see few benign breast glands.
BREAKHIS_ALWAYS_IN_TRAINING = "22549"
# The atlas's three cancer slides are too few to split, so only benign slides are held out.
ATLAS_HELD_OUT = {"fistula": "valid", "ischemia-gangrenous-cholecystitis": "test"}
COLUMNS = ["path", "label", "patient", "site", "split", "mpp"]
BOX = ["left", "top", "right", "bottom"]
BENIGN_FIELD_PX = 384


def load_breakhis(directory: Path) -> list[LabeledImage]:
    magnification = pd.read_csv(directory / "labels.csv", index_col="path")["magnification"]
    images = []
    for image in assign_splits(
        validate_images(find_labeled_images(directory)), (0.64, 0.16, 0.2), seed=0
    ):
        zoom = magnification[image.path.relative_to(directory).as_posix()] / 100
        mpp = BREAKHIS_FIELD_WIDTH_UM_AT_100X / zoom / image.size_px[0]
        split = "train" if image.patient == BREAKHIS_ALWAYS_IN_TRAINING else image.split
        images.append(replace(image, mpp=round(mpp, 3), split=split))
    return images


def load_atlas(directory: Path) -> list[LabeledImage]:
    return [
        replace(image, split=ATLAS_HELD_OUT.get(str(image.patient), "train"))  # type: ignore[arg-type]
        for image in find_labeled_images(directory, ATLAS_MPP)
    ]


def collect_published_labels(directory: Path) -> pd.DataFrame:
    sources = {
        "pcam": find_labeled_images(directory / "pcam", PCAM_MPP),
        "breakhis": load_breakhis(directory / "breakhis"),
        "atlas": load_atlas(directory / "other-organs"),
    }
    rows = [
        (i.path.relative_to(directory).as_posix(), i.label, i.patient, site, i.split, i.mpp)
        for site, images in sources.items()
        for i in images
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def iter_biopsies(archives: Path) -> Iterator[tuple[str, str, Image.Image, float]]:
    """Yield each biopsy's name, label, pixels and pixel size."""
    for row in pd.read_csv(archives / "biopsies/manifest.csv").itertuples():
        with openslide.OpenSlide(archives / "biopsies" / row.slide) as slide:
            pixels = slide.read_region((0, 0), 0, slide.dimensions).convert("RGB")
            yield row.slide, row.label, pixels, float(slide.properties["openslide.mpp-x"])


def get_case_id(biopsy_name: str) -> str:
    return Path(biopsy_name).stem.rstrip("-123")


def hash_biopsies(archives: Path) -> pd.DataFrame:
    slides = sorted((archives / "biopsies").glob("*.svs"))
    rows = [(get_case_id(slide.name), compute_fingerprint(slide)) for slide in slides]
    return pd.DataFrame(rows, columns=["patient", "fingerprint"])


def iter_tissue_boxes(pixels: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    for top in range(0, pixels.height - BENIGN_FIELD_PX, BENIGN_FIELD_PX):
        for left in range(0, pixels.width - BENIGN_FIELD_PX, BENIGN_FIELD_PX):
            box = (left, top, left + BENIGN_FIELD_PX, top + BENIGN_FIELD_PX)
            if (np.ptp(np.asarray(pixels.crop(box).reduce(8)), axis=2) > 15).mean() > 0.4:
                yield box


def extract_pure_fields(archives: Path, directory: Path, published: pd.DataFrame) -> pd.DataFrame:
    """Extract the bundled models' training images, whose label holds for the entire image.

    Half of the images from cancer cases show no tumor, and from those a network learns to recognize
    the slide. They are model-labelled: a vision-language model's boxes replace the case's label,
    and regions that it found mixed or unclear are excluded.
    """
    boxes, rows = pd.read_csv(Path(__file__).with_name("model-labelled.csv")), []
    (directory / "fields").mkdir(exist_ok=True)

    def save_crop(source: str, pixels: Image.Image, box: tuple[int, ...]) -> str:
        name = f"fields/{Path(source).stem}-{box[0]}-{box[1]}.png"
        pixels.crop(box).save(directory / name, compress_level=1)
        return name

    is_weak = (published["site"] != "pcam") & (published["label"] == "malignant")
    for row in boxes.merge(published[is_weak].drop(columns="label")).itertuples():
        box = (row.left, row.top, row.right, row.bottom)
        path = save_crop(row.path, Image.open(directory / row.path), box)
        rows.append((path, row.label, row.patient, row.site, row.mpp))
    for name, label, pixels, mpp in iter_biopsies(archives):
        slide_boxes = boxes[boxes["path"] == f"biopsies/{name}"]
        labeled = zip(slide_boxes["label"], slide_boxes[BOX].itertuples(index=False), strict=True)
        if label == "benign":
            labeled = ((label, box) for box in iter_tissue_boxes(pixels))
        case = get_case_id(name)
        rows += [
            (save_crop(name, pixels, box), label, case, "biopsies", mpp) for label, box in labeled
        ]
    more = pd.read_csv(directory / "more-breast/labels.csv", dtype={"patient": str})
    crops = pd.DataFrame(rows, columns=["path", "label", "patient", "site", "mpp"])
    return pd.concat([published[~is_weak], more.assign(path="more-breast/" + more["path"]), crops])


def main(archives: Path, directory: Path) -> None:
    for path in sorted(archives.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(directory)
    table = collect_published_labels(directory)
    for site, rows in table.groupby("site"):
        rows.to_csv(directory / f"{site}.csv", index=False)
    fields = extract_pure_fields(archives, directory, table)
    fields.to_csv(directory / "fields.csv", index=False)
    hash_biopsies(archives).to_csv(directory / "biopsy-fingerprints.csv", index=False)
    table.to_csv(directory / "labels.csv", index=False)  # last, since make takes it for done
    print(fields.groupby(["site", "label"]).patient.agg(images="size", patients="nunique"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
