"""Create the files that the manual's examples assume the reader has."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from shapely import box

from tests.support import encoders, images, slides

TUMOR = slides.make_feature(box(288, 192, 480, 384), "Tumor")  # the dark square of the test slide
STROMA = slides.make_feature(box(576, 96, 864, 672), "Stroma")
NECROSIS = slides.make_feature(box(96, 480, 288, 672), "Necrosis")


def write_slide(path, seed, has_tumor=True):
    """Write a slide of 8 × 6 tiles. Each `seed` gives different pixel values."""
    pixels = slides.paint_box(slides.make_background(960, 768), (96, 96, 864, 672))
    if has_tumor:
        slides.paint_box(pixels, (288, 192, 480, 384), slides.PURPLE)
    noise = np.random.default_rng(seed).integers(0, 4, pixels.shape, np.uint8)
    return slides.write_svs_slide(Path(path), pixels + noise)


def write_annotations(path, *features):
    Path(path).parent.mkdir(exist_ok=True)
    slides.write_geojson(Path(path), *features)


def write_annotated_slides(count):
    for index, name in enumerate("abcdef"[:count]):
        write_slide(f"slides/{name}.svs", index)
        write_annotations(f"slides/{name}.geojson", TUMOR, STROMA)


def write_study_slides():
    for index, name in enumerate("abcd"):
        write_slide(f"scans/{name}.svs", index, has_tumor=name in "ac")
    write_annotations("truth/c.geojson", TUMOR)


def write_labeled_images(directory):
    images.write_labeled_dataset(Path(directory), patients=10, images_per_patient=3)


def write_wsinfer_model(directory):
    torch.manual_seed(0)
    weights = timm.create_model("test_resnet", num_classes=2).state_dict()
    config = {
        "architecture": "test_resnet",
        "class_names": ["notumor", "tumor"],
        "patch_size_pixels": 96,
        "spacing_um_px": 1.0,
        "transform": [{"name": "ToTensor"}],
    }
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, directory / "model.safetensors")


def write_importable_models(hub_cache):
    write_wsinfer_model(Path("wsinfer-folder"))
    hub_id = "kaczmarj/breast-tumor-resnet34.tcga-brca"
    shutil.copytree("wsinfer-folder", encoders.create_hub_snapshot(hub_cache, hub_id))
    torch.save(safetensors.torch.load_file("wsinfer-folder/model.safetensors"), "weights.pth")
    for index in range(64):
        images.save_image(Path(f"some-tiles/{index}.png"), images.make_image(index % 2, index, 96))


def write_encoder(hub_cache):
    encoders.save_tiny_encoder(encoders.create_hub_snapshot(hub_cache, "facebook/dinov2-small"))


def write_review_answers():
    """Write scripted answers to `review/tasks.json` in Label Studio's export format."""
    tasks = json.loads(Path("review/tasks.json").read_text())
    for rater, name in enumerate(("export.json", "anna.json", "ben.json"), start=1):
        for index, task in enumerate(tasks):
            value = {"choices": ["No" if index % (rater + 1) else "Yes"]}
            result = {"from_name": "verdict", "to_name": "heatmap", "type": "choices"}
            task["annotations"] = [{"completed_by": rater, "result": [result | {"value": value}]}]
        Path(name).write_text(json.dumps(tasks))
