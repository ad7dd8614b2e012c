"""`teach`. The tiny models score dark tissue as malignant, so mauve is a false positive."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import shapely

import slidemaps
from explain.ensemble import Ensemble
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.loader import find_bundles
from models.bundle.reference_embeddings import load_reference_embeddings
from models.finetuning.head import read_head
from models.networks.weights import load_classifier
from slidemaps.cli import build_app
from slidemaps.corrections.report import has_tumor_loss
from slidemaps.corrections.training_set import StoredSlide
from slidemaps.modeling.provenance import read_training_records
from tests.support import slides
from tests.support.images import save_image
from tests.support.slides import PINK, PURPLE, make_feature, write_geojson

MAUVE = (150, 103, 165)
FALSE_POSITIVE_BOX, TUMOR_BOX = (576, 384, 768, 576), (288, 192, 480, 384)
FALSE_POSITIVE, TUMOR = shapely.box(*FALSE_POSITIVE_BOX), shapely.box(*TUMOR_BOX)
SQUARE_MM2 = 0.192**2


def make_tile(color, seed=0):
    return slides.paint_box(slides.make_background(96, 96), (0, 0, 96, 96), np.add(color, seed))


@pytest.fixture(scope="module")
def base_models(finetunable_models):
    return finetunable_models


@pytest.fixture(scope="module")
def mapped_output(run, base_models, tmp_path_factory):
    """Both slides have the false positive, and smith.svs also has a tumor."""
    directory = tmp_path_factory.mktemp("mapped")
    slides.write_svs_slide(
        directory / "slides/smith.svs",
        slides.paint_box(slides.make_section(), FALSE_POSITIVE_BOX, MAUVE),
    )
    healthy = slides.paint_box(slides.make_section(), TUMOR_BOX, PINK)
    slides.write_svs_slide(
        directory / "slides/jones.svs", slides.paint_box(healthy, FALSE_POSITIVE_BOX, MAUVE)
    )
    run(directory / "slides", directory / "out", model=base_models)
    shutil.rmtree(directory / "slides")  # fine-tuning reads no slide
    return directory / "out"


@pytest.fixture
def output_directory(mapped_output, tmp_path):
    return shutil.copytree(mapped_output, tmp_path / "out")


@pytest.fixture
def finetune(base_models, tmp_path):
    def run_finetuning(source, name="ours", **options):
        return slidemaps.teach(source, tmp_path / name, **{"model": base_models} | options)

    return run_finetuning


def write_corrections(output_directory, *features, slide="jones.svs"):
    return write_geojson(
        output_directory / slide / "corrections.geojson",
        *features or [make_feature(FALSE_POSITIVE, "Benign")],
    )


def count_malignant_squares(finetuned, when="after"):
    """Return the number of malignant squares on jones.svs and smith.svs."""
    return (finetuned.areas[f"malignant_mm2_{when}"] / SQUARE_MM2).round(1).tolist()


def predict_with_network(bundle, *colors):
    """Return logits and predictions from the saved network, including its fine-tuned head."""
    scores = TorchRuntime(load_classifier(bundle), bundle.card)(list(map(make_tile, colors)))
    assert np.abs(scores.maps).max() > 0
    head = read_head(bundle, scores.embeddings, scores.logits)
    return scores.logits, (head.compute_p_malignant(scores.embeddings) >= 0.5).tolist()


def test_correction_generalizes_and_preserves_tumor(output_directory, finetune, base_models):
    write_corrections(output_directory)
    finetuned = finetune(output_directory)
    assert count_malignant_squares(finetuned, "before") == [1, 2] and count_malignant_squares(
        finetuned
    ) == [0, 1]
    assert not finetuned.figures["warnings"] and "No benign call" in finetuned.figures["notes"][0]
    bundles = find_bundles(finetuned)
    assert [bundle.card.name for bundle in bundles] == ["ours-cnn", "ours-vit"]
    for bundle in bundles:
        assert predict_with_network(bundle, PINK, MAUVE, PURPLE)[1] == [False, False, True]
        assert len(load_reference_embeddings(bundle)) == 96 + 4
    bundle_bytes = b"".join(
        p.read_bytes() for p in finetuned.directory.rglob("*") if p.is_file()
    ).lower()
    assert (
        b"jones" not in bundle_bytes
        and b"smith" not in bundle_bytes
        and b"1 benign outline" in bundle_bytes
    )
    assert read_training_records(bundles[0])[0].marks


def test_cli_prints_report_without_importing_torch(output_directory, base_models, tmp_path):
    write_corrections(output_directory)
    arguments = [
        "teach",
        output_directory,
        "-o",
        tmp_path / "ours",
        "--model",
        base_models[0],
        "--model",
        base_models[1],
    ]
    program = "import sys, slidemaps.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    for text in ("benign: 0% -> 100%", "100.0% of 48 malignant", "smith.svs: 0.07 -> 0.04"):
        assert text in process.stdout


def test_repeated_finetuning_retains_previous_corrections(output_directory, finetune):
    corrections = write_corrections(output_directory)
    first = finetune(output_directory)
    corrections.unlink()
    write_corrections(output_directory, make_feature(TUMOR, "Tumor"), slide="smith.svs")
    with pytest.raises(slidemaps.ModelError, match="--overwrite"):
        finetune(output_directory, model=first)
    second = finetune(output_directory, model=first, overwrite=True)
    assert count_malignant_squares(second, "before") == count_malignant_squares(second) == [0, 1]
    assert [bundle.card.name for bundle in find_bundles(second)] == ["ours-cnn", "ours-vit"]


def test_small_annotations_count_and_unknown_classes_warn(output_directory, finetune, tmp_path):
    (annotation_directory := tmp_path / "drawn").mkdir()
    dots = [make_feature(shapely.Point(x, 430).buffer(5), "Stroma") for x in (600, 700)]
    background = make_feature(shapely.box(0, 0, 50, 50), "Benign")
    write_geojson(
        annotation_directory / "smith.geojson", *dots, background, make_feature(TUMOR, "Necrosis")
    )
    finetuned = finetune(output_directory, annotations=annotation_directory)
    assert finetuned.marks.tiles.tolist() == [1, 1] and count_malignant_squares(finetuned) == [0, 1]
    assert finetuned.figures["cross_validated_by"] == "mark"
    assert all(
        text in str(finetuned.figures["warnings"]) for text in ("Necrosis", "no scored tissue")
    )


@pytest.mark.parametrize("edit", ["reclassify", "delete", "draw over"])
def test_edited_regions_become_samples(output_directory, finetune, edit):
    path = output_directory / "smith.svs/regions.geojson"
    features = json.loads(path.read_text())["features"]
    [false_positive] = [
        f for f in features if shapely.geometry.shape(f["geometry"]).equals(FALSE_POSITIVE)
    ]
    if edit == "reclassify":
        false_positive["properties"]["classification"]["name"] = "Benign"
    elif edit == "delete":
        features.remove(false_positive)
    else:
        features.append(make_feature(FALSE_POSITIVE.buffer(20), "Benign"))
    write_geojson(path, *features)
    finetuned = finetune(output_directory)
    assert finetuned.figures["marks"] == "1 benign edited region" and count_malignant_squares(
        finetuned
    ) == [0, 1]
    assert finetuned.marks.query("kind == 'edit'").tiles.tolist() == [4]


def reexport_regions(path, dropped_properties=()):
    """Return the features as QuPath saves them: with ids, and with their rings reversed."""
    features = json.loads(path.read_text())["features"]
    for index, feature in enumerate(features):
        feature["id"] = f"00000000-0000-4000-8000-{index:012}"
        feature["geometry"]["coordinates"] = [r[::-1] for r in feature["geometry"]["coordinates"]]
        for name in dropped_properties:
            del feature["properties"][name]
    return {shapely.geometry.shape(f["geometry"]).bounds: f for f in features}


def count_labeled_tiles(finetuned):
    return finetuned.marks.query("kind != 'unchanged'")[["label", "tiles"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("edit", "dropped_properties"),
    [
        ("draw over", []),
        ("reclassify", ["measurements"]),
        ("delete", []),
        ("reshape", []),
        ("draw over", ["metadata"]),
        ("reclassify", ["metadata"]),
        ("reclassify", ["metadata", "measurements"]),
    ],
)
def test_exported_regions_in_corrections_are_not_labels(
    output_directory, finetune, edit, dropped_properties
):
    features = reexport_regions(output_directory / "smith.svs/regions.geojson", dropped_properties)
    if edit == "draw over":
        features[None] = make_feature(FALSE_POSITIVE, "Stroma")
    elif edit == "reclassify":
        features[FALSE_POSITIVE_BOX]["properties"]["classification"]["name"] = "Benign"
    else:
        del features[FALSE_POSITIVE_BOX]
    if edit == "reshape":
        benign = features[96, 96, 864, 672]
        benign["geometry"] = shapely.geometry.mapping(shapely.box(96, 96, 864, 672) - TUMOR)
    write_corrections(output_directory, *features.values(), slide="smith.svs")
    finetuned = finetune(output_directory)
    assert count_labeled_tiles(finetuned) == [["benign", 4]]
    assert count_malignant_squares(finetuned) == [0, 1]


def test_regions_of_another_map_are_not_labels(output_directory, finetune, tmp_path):
    """The regions of jones.svs call the tumor of smith.svs benign."""
    features = reexport_regions(output_directory / "jones.svs/regions.geojson")
    (directory := tmp_path / "drawn").mkdir()
    write_geojson(directory / "smith.geojson", *features.values())
    with pytest.raises(slidemaps.SlideError, match="nothing to learn"):
        finetune(output_directory, annotations=directory)


def test_selected_benign_region_deletes_no_tumor(output_directory, finetune):
    benign = reexport_regions(output_directory / "smith.svs/regions.geojson")[96, 96, 864, 672]
    write_corrections(output_directory, benign, slide="smith.svs")
    write_corrections(output_directory)
    finetuned = finetune(output_directory)
    assert count_labeled_tiles(finetuned) == [["benign", 4]]
    assert "taken for a selection" in finetuned.figures["warnings"][0]


def test_keep_classes_adds_slide_labels(output_directory, finetune):
    manifest = pd.DataFrame({"slide": ["jones.svs", "smith.svs"], "label": ["colon", "stomach"]})
    options = {"manifest": manifest, "keep_classes": True}
    with pytest.raises(slidemaps.SlideError, match=r"'colon'.*'stomach' malignant or benign"):
        finetune(output_directory, **options)
    bundle = finetune(output_directory, benign="colon", malignant="stomach", **options).bundles[0]
    logits, predictions = predict_with_network(bundle, MAUVE, PURPLE)
    ensemble = Ensemble([bundle.card])
    classes = ensemble.predict_classes(
        ensemble.compute_probabilities([logits]).by_class, np.array(predictions)
    )
    assert [bundle.card.class_names[index] for index in classes] == ["colon", "stomach"]


def test_region_subset_is_not_a_deletion(output_directory, finetune):
    write_geojson(
        output_directory / "smith.svs/regions.geojson", make_feature(FALSE_POSITIVE, "Benign")
    )
    assert finetune(output_directory).marks.tiles.tolist() == [4]


def test_slide_labels_suffice(output_directory, finetune):
    labels = {"slide": ["jones.svs", "smith.svs"], "label": ["benign", "carcinoma"]}
    manifest = pd.DataFrame(labels | {"patient": ["P1", "P2"]})
    finetuned = finetune(output_directory, manifest=manifest)
    assert (
        count_malignant_squares(finetuned) == [0, 1]
        and finetuned.figures["cross_validated_by"] == "patient"
    )
    assert finetune(output_directory, "one", manifest=manifest[:1]).areas.slide.tolist() == [
        "jones.svs"
    ]
    with pytest.raises(slidemaps.SlideError, match="nothing to learn"):
        finetune(output_directory, "none", manifest=manifest, slide_labels=False)


def test_contradictions_and_lost_tumor_warn(output_directory, finetune):
    write_corrections(output_directory, make_feature(FALSE_POSITIVE, "Malignant"))
    write_corrections(output_directory, make_feature(FALSE_POSITIVE, "Benign"), slide="smith.svs")
    assert "contradict each other" in finetune(output_directory).figures["warnings"][0]
    write_corrections(
        output_directory,
        make_feature(TUMOR, "Benign"),
        make_feature(TUMOR, "Tumor"),
        slide="smith.svs",
    )
    assert "contradict other outlines" in finetune(output_directory, "tie").figures["warnings"][0]
    write_corrections(output_directory, make_feature(TUMOR, "Benign"), slide="smith.svs")
    finetuned = finetune(output_directory, "wrong")
    assert "disagrees with 1 of 2 marks: smith.svs at" in str(finetuned.figures["warnings"])
    assert count_malignant_squares(finetuned)[1] >= 1


def test_loss_of_unannotated_confident_tumor_is_detected(output_directory, base_models):
    slide = StoredSlide(
        slidemaps.open_results(output_directory)["smith.svs"], find_bundles(base_models)
    )
    before, no_indices = slide.table, np.empty(0, int)
    cleared = before.copy_with(threshold=1)
    assert has_tumor_loss(before, cleared, no_indices) and not has_tumor_loss(
        before, before, no_indices
    )
    assert not has_tumor_loss(before, cleared, np.flatnonzero(before.is_malignant))


def test_suggestions_are_unannotated_and_unclassified(output_directory, finetune, tmp_path):
    write_corrections(output_directory, make_feature(TUMOR, "Tumor"), slide="smith.svs")
    suggestions = finetune(output_directory, suggest=3).suggestions
    assert len(suggestions) == 3 and "unfamiliar" in set(suggestions.reason)
    assert all(
        FALSE_POSITIVE.contains(shapely.Point(p.x + 48, p.y + 48)) for p in suggestions.itertuples()
    )
    files = list((tmp_path / "ours-private/suggestions").glob("*.geojson"))
    features = [
        suggestion for file in files for suggestion in json.loads(file.read_text())["features"]
    ]
    assert len(features) == 3 and all("classification" not in f["properties"] for f in features)


@pytest.fixture
def images(tmp_path):
    for name, color in (("normal", PINK), ("adenosis", MAUVE), ("invasive", PURPLE)):
        for seed in range(4):
            save_image(tmp_path / f"images/{name}/{seed}.png", make_tile(color, seed))
    return tmp_path / "images"


def test_finetuning_on_images_adds_classes(images, finetune, base_models):
    [bundle] = finetune(images, model=base_models[0], mpp=1, keep_classes=True).bundles
    names = bundle.card.class_names
    assert names == ["benign", "malignant", "adenosis", "invasive", "normal"]
    logits, predictions = predict_with_network(bundle, PINK, MAUVE, PURPLE)
    ensemble = Ensemble([bundle.card])
    classes = ensemble.predict_classes(
        ensemble.compute_probabilities([logits]).by_class, np.array(predictions)
    )
    assert predictions == [False, False, True]
    assert [names[index] for index in classes] == ["normal", "adenosis", "invasive"]
    (images / "adenosis").rename(images / "atypia")
    with pytest.raises(slidemaps.ModelError, match="is 'atypia' malignant or benign"):
        finetune(images, "other", mpp=1)


def test_start_from_uses_reference_embeddings_and_reports(base_models, tmp_path, capsys):
    for seed in range(10):
        save_image(tmp_path / f"data/benign/{seed}.png", make_tile(MAUVE, seed - 5))
        save_image(tmp_path / f"data/malignant/{seed}.png", make_tile(PURPLE, seed - 5))
    arguments = [
        tmp_path / "data",
        "-o",
        tmp_path / "next",
        "--start-from",
        base_models[0],
        "--mpp",
        1,
    ]
    train, bound_arguments, _ = build_app().parse_args(["train", *map(str, arguments)])
    bundle = train(*bound_arguments.args, **bound_arguments.kwargs)
    assert predict_with_network(bundle, PINK, MAUVE, PURPLE)[1] == [False, False, True]
    assert train.print_result(bundle, {}) and "100.0% of 48 malignant" in capsys.readouterr().out
    assert "test" in set(pd.read_csv(tmp_path / "next-private/splits.csv").split)


def test_missing_references_fall_back_to_unannotated_slides(output_directory, finetune, model_pair):
    write_corrections(output_directory)
    with pytest.raises(slidemaps.ModelError, match="no anchors of tumour"):
        finetune(output_directory / "jones.svs", model=model_pair)
    finetuned = finetune(output_directory, model=model_pair)
    assert (
        "unmarked slides stood in" in str(finetuned.figures["warnings"])
        and count_malignant_squares(finetuned)[1] >= 1
    )


def test_invalid_input_error_names_cause(output_directory, finetune, base_models, tmp_path):
    with pytest.raises(slidemaps.SlideError, match="nothing to learn"):
        finetune(output_directory)
    write_corrections(output_directory)
    with pytest.raises(slidemaps.SlideError, match="was mapped by cnn and vit"):
        finetune(output_directory, model=None)
    with pytest.raises(slidemaps.SlideError, match="with --annotations"):
        finetune(output_directory / "jones.svs/corrections.geojson")
    with pytest.raises(slidemaps.ModelError, match="not one linear layer"):
        [bundle] = find_bundles(base_models[0])
        read_head(bundle, load_reference_embeddings(bundle), np.full((96, 1), 100))
    assert not (tmp_path / "ours").exists()


def test_exported_embeddings_match_scored_tiles(output_directory, base_models):
    slide = slidemaps.export(output_directory, embeddings=True)["smith.svs"]
    scored, embeddings = slide.tiles.query("status == 'ok'"), slide.embeddings("vit")
    head = read_head(find_bundles(base_models[1])[0], embeddings)
    assert np.allclose(head.compute_p_malignant(embeddings), scored.p_vit, atol=0.01)
    slidemaps.export(output_directory, threshold=0.6)
    with h5py.File(slide.directory / "embeddings-vit.h5") as file:
        assert np.array_equal(file["features"], embeddings)
        assert np.array_equal(file["coords"], scored[["x", "y"]])
        assert file["coords"].attrs["patch_size_level0"] == 96
    with h5py.File(output_directory / "features_vit/h5_files/smith.h5") as file:
        assert np.array_equal(file["features"], embeddings)
        attributes = file["coords"].attrs
        downsample = attributes["level0_magnification"] / attributes["target_magnification"]
        assert (attributes["name"], attributes["patch_size"] * downsample) == ("smith", 96)
    with pytest.raises(slidemaps.SlideError, match="mapped by cnn, vit"):
        slide.embeddings("uni")


def test_rescoring_preserves_corrections_and_drops_embeddings(run, tmp_path):
    slide, output_directory = slides.write_svs_slide(tmp_path / "jones.svs"), tmp_path / "out"
    run(slide, output_directory)
    content = (corrections := write_corrections(output_directory)).read_bytes()
    slidemaps.export(output_directory, embeddings=True)
    assert len(list(output_directory.rglob("*.h5"))) == 4
    run(slide, output_directory, overwrite=True, overlap=0.5)
    assert corrections.read_bytes() == content and not list(output_directory.rglob("*.h5"))
