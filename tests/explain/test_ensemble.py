import numpy as np
import pytest

from explain.ensemble import CONFIDENT, OOD, UNCERTAIN, Ensemble
from models.bundle.card import ConfidentRanges, Heatmap
from models.errors import ModelError
from tests.support.bundles import make_card

CLASSES = ("malignant", "benign", "invasive")
LOGITS = np.log([[0.25, 0.4, 0.35]])


def test_threshold_applies_to_malignant_sum_and_class_matches_label():
    ensemble = Ensemble([make_card("test_resnet", classes=CLASSES)])
    result = ensemble.compute_probabilities([LOGITS])
    assert result.malignant == pytest.approx([0.6])
    for threshold, name in ((0.5, "invasive"), (0.7, "benign")):
        is_malignant = ensemble.is_malignant(result.malignant, threshold)
        assert CLASSES[ensemble.predict_classes(result.by_class, is_malignant)[0]] == name


def test_classes_match_by_name_or_fall_back_to_binary():
    first, reversed_card = (
        make_card("test_resnet", classes=names) for names in (CLASSES, CLASSES[::-1])
    )
    result = Ensemble([first, reversed_card]).compute_probabilities([LOGITS, LOGITS[:, ::-1]])
    assert result.by_class == pytest.approx(np.exp(LOGITS))
    mixed = Ensemble([first, make_card("test_resnet")])
    assert mixed.compute_probabilities([LOGITS, np.zeros((1, 1))]).by_class[0] == pytest.approx(
        [0.45, 0.55]
    )
    with pytest.raises(ModelError, match="different classes"):
        Ensemble([first, make_card("test_resnet", classes=("cat", "dog"))])


def test_display_heatmap_uses_label_or_sign():
    heatmaps = (Heatmap(method=method, cells=1, display_max=2) for method in ("gradcam", "rollout"))
    ensemble = Ensemble([make_card("test_resnet", heatmap=heatmap) for heatmap in heatmaps])
    raw = np.ones((1, 1))
    assert [
        ensemble.to_display_heatmap(0, raw, False, positive).item() for positive in (True, False)
    ] == [0.5, 0]
    assert ensemble.to_display_heatmap(1, raw, [True, False]).tolist() == [[0.5, 0]]


def test_pair_confidence_ranges_do_not_apply_to_single_model():
    ranges = ConfidentRanges(benign_up_to=0.1, malignant_from=0.8, models=2)
    card, p = make_card("test_resnet", sure=ranges), np.array([0.05, 0.3, 0.85, 0.85])
    is_ood = np.array([False, False, False, True])
    pair, single = (Ensemble([card] * n).classify_confidence(p, p >= 0.5, is_ood) for n in (2, 1))
    assert pair.tolist() == [CONFIDENT, UNCERTAIN, CONFIDENT, OOD]
    assert single.tolist() == [UNCERTAIN, UNCERTAIN, UNCERTAIN, OOD]


def test_slide_just_under_threshold_is_not_benign():
    single = Ensemble([make_card("test_resnet")])
    labels = [single.classify_slide(score, score, 0, 0.5) for score in (0.3, 0.46, 0.6, 0.95)]
    assert labels == ["benign", "unsure", "unsure", "malignant"]
