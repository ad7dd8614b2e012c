"""A store with a lost or corrupt file is refused by every reader, and repaired by `run`."""

import contextlib
import os
import shutil

import pytest

import slidemaps
from slidemaps.results.integrity import DamagedStoreError
from slidemaps.results.map_store import MapStore
from slidemaps.results.tile_store import open_tile_store
from tests.support import slides
from tests.support.corruption import CORRUPTIONS, truncate_file, truncate_to_empty, write_zeros
from tests.support.inline_workers import InlineWorkers
from tests.support.outputs import hash_outputs
from tests.support.stored_formats import extract_format_1, extract_format_2

OPENERS = {"tiles.zarr": open_tile_store, "maps.zarr": MapStore}


@pytest.fixture(scope="module")
def finished_run(run, tmp_path_factory):
    """A slide of two blocks, with tumour in the second."""
    directory = tmp_path_factory.mktemp("integrity")
    pixels = slides.paint_box(slides.make_background(2400, 384), (0, 0, 2400, 288))
    slides.paint_box(pixels, (2016, 0, 2304, 288), slides.PURPLE)
    assert run(slides.write_svs_slide(directory / "a.svs", pixels), directory / "out").all_done
    return directory


@pytest.fixture
def output_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run / "out", tmp_path / "out")


def assert_detects_damage(result_directory, pattern, damages):
    for name, open_store in OPENERS.items():
        store = result_directory / name
        paths = sorted(filter(os.path.isfile, store.rglob(pattern)))
        assert paths
        for path in paths:
            content = path.read_bytes()
            for damage in damages:
                damage(path)
                if not path.exists() or path.read_bytes() != content:
                    with contextlib.suppress(DamagedStoreError):
                        open_store(store)
                        pytest.fail(f"{damage.__name__} of {path} was not detected")
                path.write_bytes(content)
        open_store(store)


def test_damage_to_any_file_is_detected(output_directory):
    shutil.rmtree(output_directory / "a.svs/.slidemaps")  # as `cp out/a.svs/*` leaves it
    assert_detects_damage(output_directory / "a.svs", "*", [os.unlink, write_zeros])


def test_format_2_is_verified_by_its_file_manifest(tmp_path):
    directory = extract_format_2(tmp_path) / "out/tumor.svs"
    assert_detects_damage(directory, "[0-9]*", [os.unlink, *CORRUPTIONS])


def test_format_1_is_verified_by_its_structure(tmp_path):
    directory = extract_format_1(tmp_path) / "out/synthetic.svs"
    assert_detects_damage(directory, "[0-9]*", [os.unlink, truncate_file, truncate_to_empty])


def test_format_2_without_hidden_files_is_verified_by_its_structure(tmp_path):
    directory = extract_format_2(tmp_path) / "out/tumor.svs"
    shutil.rmtree(directory / ".slidemaps")
    assert_detects_damage(directory, "[0-9]*", [os.unlink, truncate_file])


def test_stores_of_another_result_are_refused(output_directory, cohort_output):
    for name, open_store in OPENERS.items():
        shutil.rmtree(store := output_directory / "a.svs" / name)
        shutil.copytree(cohort_output / "Case 1.svs" / name, store)
        with pytest.raises(DamagedStoreError):
            open_store(store)


def test_readers_refuse_and_run_scores_only_the_damaged_block(
    finished_run, output_directory, model_pair, tmp_path, monkeypatch
):
    (output_directory / "a.svs/tiles.zarr/models/cnn/logits/0.1.0").unlink()
    before, [result] = hash_outputs(output_directory), slidemaps.open_results(output_directory)
    for read in (
        result.embeddings,
        result.tile_images,
        result.plot,
        lambda: slidemaps.review_export(output_directory, tmp_path / "review", count=1),
    ):
        with pytest.raises(slidemaps.SlideError, match=r"tiles\.zarr is damaged"):
            read()
    [exported] = slidemaps.export(output_directory, embeddings=True)
    assert "tiles.zarr is damaged" in exported.error and hash_outputs(output_directory) == before

    workers = InlineWorkers().install(monkeypatch)
    assert slidemaps.run(finished_run / "a.svs", output_directory, model=model_pair).all_done
    assert workers.task_names.count("score_block") == 1
    assert hash_outputs(output_directory) == hash_outputs(finished_run / "out")


def test_run_repairs_format_2(run, tmp_path):
    stored = extract_format_2(tmp_path)
    (stored / "out/tumor.svs/tiles.zarr/status/0.0").unlink()
    expected_mm2 = slidemaps.open_results(stored / "out")["tumor.svs"].summary["malignant_mm2"]
    models = [stored / "models/cnn", stored / "models/vit"]
    [result] = run(stored / "slides/tumor.svs", stored / "out", model=models)
    assert result.summary["malignant_mm2"] == expected_mm2 and len(result.embeddings()) == 48


def test_truncated_tile_table_is_refused(output_directory):
    truncate_file(output_directory / "a.svs/tiles.csv")
    with pytest.raises(slidemaps.SlideError, match="rows for 75 tiles"):
        _ = slidemaps.open_results(output_directory)[0].tiles
