"""A class with an unknown name is never labeled benign."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.bundle.class_labels import ClassLabelMapping, normalize_class_name
from models.errors import ModelError

MALIGNANT = [
    "IDC", "ILC", "DCIS", "mets", "adenocarcinoma", "Invasive ductal carcinoma",
    "carcinoma_in_situ",
    "carcinoma, lobular, invasive", "InSitu", "01_TUMOR", "TUM", "non-small cell lung carcinoma",
    "non-invasive carcinoma", "Tumor: Invasive", "Tumor: Front", "lymph node metastasis",
    "Gleason 4", "high-grade DCIS", "tumour cells", "invasive carcinoma, no special type",
]  # fmt: skip
BENIGN = [
    "normal", "Benign", "no_tumor", "notumor", "non-tumour", "tumour-free", "not Tumor", "STR",
    "negative for malignancy", "normal breast tissue", "Immune cells", "benign tumour", "0_normal",
]  # fmt: skip
UNKNOWN = [
    "pos", "neg", "0", "1", "abnormal", "atypical", "suspicious for carcinoma", "tumor stroma",
    "Tumor: Necrosis", "Tumor: Stroma", "Tumor: Negative", "Stroma: Tumor", "tumor?", "tumor-",
    "tumor 0", "non-invasive", "no DCIS", "non-squamous carcinoma", "non-breast cancer",
    "not normal", "normal adjacent to tumor", "tumor bed", "pre-malignant", "stromal tumor", "",
]  # fmt: skip


def select_malignant(classes, malignant=(), benign=()):
    return ClassLabelMapping(malignant, benign).select_malignant(classes)


@pytest.mark.parametrize(
    ("names", "binary_label"), [(MALIGNANT, "malignant"), (BENIGN, "benign"), (UNKNOWN, None)]
)
def test_label_inferred_from_name(names, binary_label):
    assert {name: ClassLabelMapping().get_label(name) for name in names} == dict.fromkeys(
        names, binary_label
    )


@given(st.sampled_from(BENIGN), st.text("qxzjw", min_size=3), st.booleans())
def test_unknown_word_prevents_label(name, word, is_first):
    assert ClassLabelMapping().get_label(f"{word} {name}" if is_first else f"{name} {word}") is None


def test_unknown_class_requires_explicit_label():
    classes = ["IDC", "ADH", "normal"]
    with pytest.raises(ModelError, match=r"'ADH'.*--malignant.*--benign"):
        select_malignant(classes)
    assert (
        select_malignant(classes, benign=["adh"]) == select_malignant(classes, ["IDC"]) == ["IDC"]
    )
    assert select_malignant(classes, ["IDC", "ADH"]) == ["IDC", "ADH"]


def test_malignant_list_must_include_cancer_classes():
    with pytest.raises(ModelError, match="leaves out IDC"):
        select_malignant(["IDC", "ADH", "normal"], ["ADH"])
    assert select_malignant(["IDC", "DCIS", "normal"], ["IDC"], ["DCIS"]) == ["IDC"]


def test_other_is_benign_only_with_generic_cancer():
    assert select_malignant(["Other", "Tumor"]) == ["Tumor"]
    for classes in (["Other", "DCIS"], ["Other", "Tumor", "Stroma"]):
        with pytest.raises(ModelError, match="'Other'"):
            select_malignant(classes)


def test_normalize_class_name_preserves_trailing_sign():
    assert normalize_class_name("In-Situ") == normalize_class_name(
        "in situ"
    ) and normalize_class_name("HER2-") != normalize_class_name("HER2")
