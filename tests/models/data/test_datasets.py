from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.data.datasets import LabeledImage, find_labeled_images, validate_images
from models.data.splits import assign_splits
from tests.support.images import make_image, save_image, write_labeled_dataset

FRACTIONS = (0.8, 0.1, 0.1)


def test_class_directories_with_splits(tmp_path):
    for name in ("Training/Benign/a.png", "Testing/benign/x/b.PNG", "val/InSitu/c.jpg"):
        save_image(tmp_path / name, make_image(0, 0))
    (tmp_path / "Training/Benign/._a.png").write_text("resource fork")
    actual = [(image.label, image.split) for image in find_labeled_images(tmp_path)]
    assert actual == [("benign", "test"), ("benign", "train"), ("InSitu", "valid")]


def test_burnasyan_layout(tmp_path):
    rows = [
        "IDX,Num,age,Dia,Dia2,obj10_300",
        "1,7,50,x,Benign,1",
        "2,7,50,x,InSitu,1",
        "3,9,6,x,Invasive,1",
    ]
    (tmp_path / "burnasyan_Br.csv").write_text("\n".join(rows))
    for name in ("1/ув10__300", "1/ув4__300", "2/ув10__500", "3/ув10__300"):
        save_image(tmp_path / name / "a.jpg", make_image(0, 0))
    assert [(i.label, i.patient, i.mpp) for i in find_labeled_images(tmp_path)] == [
        ("benign", "7", 0.92), ("malignant", "7", 0.92), ("malignant", "9", 0.92),
    ]  # fmt: skip


def test_duplicates_removed_across_splits_and_formats(tmp_path):
    for name, seed in (
        ("train/a/1.png", 0),
        ("test/a/2.bmp", 0),
        ("train/a/3.png", 1),
        ("test/b/4.png", 1),
    ):
        save_image(tmp_path / name, make_image(0, seed))
    assert [image.path.name for image in validate_images(find_labeled_images(tmp_path))] == [
        "2.bmp"
    ]


def test_every_split_has_every_class(tmp_path):
    images = assign_splits(
        validate_images(find_labeled_images(write_labeled_dataset(tmp_path))), FRACTIONS, seed=0
    )
    assert len({(image.split, image.label) for image in images}) == 6


@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from("abc")), min_size=1, max_size=60),
    st.dictionaries(st.integers(0, 9), st.sampled_from(["valid", "test"])),
    st.integers(0, 5),
)
def test_assign_splits_preserves_patients_and_fixed_splits(rows, fixed_splits, seed):
    images = [
        LabeledImage(
            Path(str(i)),
            label,
            patient=str(patient),
            split=fixed_splits.get(patient),
            digest=str(i),
        )
        for i, (patient, label) in enumerate(rows)
    ]
    split, splits_by_patient = assign_splits(images, FRACTIONS, seed), defaultdict(set)
    for before, after in zip(images, split, strict=True):
        assert after.split and before.split in (None, after.split)
        splits_by_patient[after.patient].add(after.split)
    assert all(len(splits) == 1 for splits in splits_by_patient.values())
    assert assign_splits(images[::-1], FRACTIONS, seed)[::-1] == split


@pytest.mark.parametrize("fractions", [FRACTIONS, (0.5, 0.25, 0.25)])
def test_split_fractions_without_patients(fractions):
    images = [LabeledImage(Path(str(i)), "ab"[i % 2], digest=str(i)) for i in range(200)]
    splits = [image.split for image in assign_splits(images, fractions, 0)]
    counts = [splits.count(name) for name in ("train", "valid", "test")]
    assert counts == pytest.approx([200 * fraction for fraction in fractions], abs=2)
