"""Every public member of `Results` and `SlideResult`, for each kind of model and of cohort."""

import inspect
import shutil

import numpy as np
import pandas as pd
import pytest

import slidemaps
from slidemaps.results.map_store import assign_heatmap_layer_ids
from slidemaps.synthetic_slide import draw_slide
from tests.support import bundles, slides

SLIDE_NAMES = ["a.svs", "b.svs"]
PATIENTS = {"no_patients": [None, None], "one_patient": ["P1", None], "all_patients": ["P1", "P1"]}


@pytest.fixture(scope="module", params=["256_px", pytest.param("bundled", marks=pytest.mark.slow)])
def mapped_cohort(request, run, tmp_path_factory):
    """The cohort's directory, the models, their tile size and their heatmap layers."""
    directory = tmp_path_factory.mktemp("api")
    if request.param == "bundled":
        model, tile_px, layers = None, 96, ["gradcam", "rollout"]
        pixels = draw_slide(1152, 768).pixels
    else:
        card = bundles.make_card("test_resnet", tile_px=256, name="wide")
        model = bundles.save_test_bundle(
            directory / "wide", bundles.make_darkness_cnn(card), card
        ).directory
        tile_px, layers = 256, ["gradcam"]
        pixels = slides.paint_box(slides.make_background(1280, 768), (0, 0, 1024, 512))
        slides.paint_box(pixels, (256, 0, 512, 256), slides.PURPLE)
    slides.write_svs_slide(directory / "in/a.svs", pixels)
    slides.write_svs_slide(directory / "in/b.svs", np.ascontiguousarray(pixels[:512, :768]))
    run(directory / "in", directory / "out", model=model)
    return directory, model, tile_px, layers


@pytest.fixture(scope="module", params=PATIENTS)
def patients(request):
    return PATIENTS[request.param]


@pytest.fixture(scope="module")
def results(run, mapped_cohort, patients, tmp_path_factory):
    directory, model, _, _ = mapped_cohort
    if not any(patients):
        return slidemaps.open_results(directory / "out")
    output_directory = shutil.copytree(directory / "out", tmp_path_factory.mktemp("api") / "out")
    paths = [str(directory / "in" / name) for name in SLIDE_NAMES]
    return run(pd.DataFrame({"slide": paths, "patient": patients}), output_directory, model=model)


def call_public_members(instance):
    """Each member's value by name. Methods are called with their default arguments."""
    members = {name: getattr(instance, name) for name in dir(instance) if name[0] != "_"}
    return {name: value() if inspect.ismethod(value) else value for name, value in members.items()}


def to_optional_strings(column):
    return [None if pd.isna(value) else value for value in column]


def test_results_members(results, patients):
    members = call_public_members(results)
    assert members["all_done"] and len(results) == 2
    assert [slide.name for slide in results] == members["table"].slide.tolist() == SLIDE_NAMES
    assert results["b.svs"] is results[1] and "b.svs" in results._repr_html_()
    assert to_optional_strings(members["table"].patient) == patients
    assert members["patients"].slides.tolist() == ([2] if all(patients) else [1, 1])

    parts = members["parts"]
    assert list(parts) == ["slide", "patient", *results[0].parts]
    assert parts.index.tolist() == list(range(sum(len(slide.parts) for slide in results)))
    for slide, patient in zip(results, patients, strict=True):
        slide_parts = parts[parts.slide == slide.name]
        assert set(to_optional_strings(slide_parts.patient)) == {patient}
        assert slide_parts.tissue_mm2.sum() == pytest.approx(slide.summary["tissue_mm2"], abs=1e-4)


def test_slide_result_members(results, mapped_cohort):
    _, _, tile_px, _ = mapped_cohort
    slide = results[0]
    members = call_public_members(slide)
    assert (members["name"], members["status"], members["error"]) == ("a.svs", "done", None)
    scored_count = (members["tiles"].status == "ok").sum()
    assert scored_count == members["summary"]["tiles"]["ok"] == len(members["embeddings"]) > 0
    assert members["tile_images"].compute().shape == (scored_count, tile_px, tile_px, 3)
    malignant, benign = members["malignant_regions"], members["benign_regions"]
    assert malignant and benign and len(malignant) + len(benign) == len(members["regions"])
    assert malignant[0].polygon.area > 0 and members["class_regions"] == []
    assert members["plot"].axes and "<img" in slide._repr_html_()


def test_maps_and_plot_use_same_layer_names(mapped_cohort):
    directory, _, _, heatmap_layers = mapped_cohort
    slide = slidemaps.open_results(directory / "out")[0]
    maps = slide.maps()
    for layer in heatmap_layers:
        [stored_name] = [name for name in maps if name.startswith(f"{layer} ")]
        assert np.array_equal(maps[layer].compute(), maps[stored_name].compute(), equal_nan=True)
    assert (maps["labels"] == maps["prediction"]).all().compute()
    layers = ["labels", "probability", *heatmap_layers]
    assert len(slide.plot(layers, region=1).axes) >= len(layers)


def test_repeated_heatmap_methods_are_numbered():
    layer_ids = assign_heatmap_layer_ids(["gradcam", "rollout", "gradcam"])
    assert layer_ids == ["gradcam", "rollout", "gradcam2"]
