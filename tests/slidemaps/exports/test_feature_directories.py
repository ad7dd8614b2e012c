"""`export --embeddings` writes the files that CLAM's and TRIDENT's loaders open."""

import shutil

import h5py
import numpy as np
import pytest
import torch

from slidemaps.exports.feature_directories import discard_stale_features, write_feature_directories
from slidemaps.output_directory import OutputDirectory
from slidemaps.results import layout
from wsi.errors import SlideError

SLIDE_NAMES = ["TCGA-01.DX1.svs", "1.2.840", "a/HE.svs", "b/he.ndpi"]


@pytest.fixture
def results(tmp_path, monkeypatch):
    for index, name in enumerate(SLIDE_NAMES):
        directory = OutputDirectory(tmp_path / name)
        with directory.write("embeddings-uni.h5") as path, h5py.File(path, "w") as file:
            file["features"] = np.full((3, 4), index, np.float32)
    monkeypatch.setattr(layout, "read_cohort_outcomes", lambda _: dict.fromkeys(SLIDE_NAMES))
    return tmp_path


def list_stems(directory):
    return sorted(path.stem for path in directory.iterdir())


def test_files_are_named_by_unique_stem(results, caplog):
    write_feature_directories(results)
    slide_ids = ["TCGA-01.DX1", "1.2.840"]
    slide_ids += [f"HE-{layout.hash_text('a/HE.svs')}", f"he-{layout.hash_text('b/he.ndpi')}"]
    for index, slide_id in enumerate(slide_ids):
        features = torch.load(results / f"features_uni/pt_files/{slide_id}.pt")
        with h5py.File(results / f"features_uni/h5_files/{slide_id}.h5") as file:
            assert np.array_equal(file["features"], features) and features[0, 0] == index
    assert f"a/HE.svs is {slide_ids[2]}" in caplog.text


def test_stale_files_are_deleted_and_user_files_retained(results):
    write_feature_directories(results)
    (results / "features_uni/h5_files/mine.h5").write_text("mine")
    (results / "1.2.840/embeddings-uni.h5").unlink()
    shutil.rmtree(results / "a")
    discard_stale_features(OutputDirectory(results), SLIDE_NAMES[:2])
    assert list_stems(results / "features_uni/pt_files") == ["TCGA-01.DX1"]
    assert list_stems(results / "features_uni/h5_files") == ["TCGA-01.DX1", "mine"]


def test_user_file_is_not_replaced(results):
    (path := results / "features_uni/h5_files/1.2.840.h5").parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(SlideError, match="is not from slidemaps"):
        write_feature_directories(results)
    assert path.read_text() == "mine"
