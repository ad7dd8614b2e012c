"""Fine-tuning of heads on synthetic embedding clusters."""

import numpy as np
import pytest

from models.bundle.card import Calibration, Int8Validation
from models.errors import ModelError
from models.finetuning.card_update import create_finetuned_card, narrow_confident_ranges
from models.finetuning.finetuner import finetune_heads
from models.finetuning.head import Head
from models.finetuning.samples import LabeledSample, assign_folds
from models.finetuning.solver import find_contradictions, select_diverse
from tests.support.bundles import make_card
from tests.support.finetuning import CONFIDENT_RANGES

FEATURES = 32
AXES = np.eye(FEATURES)
# The head reads the first feature alone, so it is wrong about the last two.
CENTERS = {
    "stroma": -3 * AXES[0],
    "fat": -3 * AXES[0] + 4 * AXES[3],
    "tumour": 3 * AXES[0],
    "inflamed": 2 * AXES[0] + 4 * AXES[1],
    "lobular": -2 * AXES[0] + 4 * AXES[2],
}
CARD = make_card("test_resnet", calibration=Calibration(scale=2, bias=0.5), sure=CONFIDENT_RANGES)
HEAD = Head(CARD, "fc", np.float32(0.7 * AXES[:1]), np.float32([-0.25]))


@pytest.fixture
def tiles():
    rng = np.random.default_rng(0)
    return lambda name, count=200: np.float32(rng.normal(CENTERS[name], 0.5, (count, FEATURES)))


@pytest.fixture
def finetune(tiles):
    references = np.concatenate([tiles("stroma"), tiles("tumour")])
    return lambda samples, **options: finetune_heads([HEAD], [references], samples, **options)[0]


def compute_positive_rate(head, embeddings):
    return (head.compute_p_malignant(embeddings) >= 0.5).mean()


def make_samples(tiles, name, label, count=10, size=1, **details):
    return [LabeledSample([tiles(name, size)], label, **details) for _ in range(count)]


def test_benign_samples_remove_false_positives(tiles, finetune):
    result = finetune(make_samples(tiles, "inflamed", "benign"))
    assert (
        compute_positive_rate(HEAD, tiles("inflamed")) > 0.99
        and compute_positive_rate(result.head, tiles("inflamed")) < 0.05
    )
    assert (
        compute_positive_rate(result.head, tiles("tumour")) > 0.99 and not result.constrained_labels
    )
    assert result.folds.count == 5 and np.isfinite(result.held_out_logits).all()


def test_underconfident_model_has_confident_references(tiles):
    underconfident = Head(CARD, "fc", np.float32(0.1 * AXES[:1]), np.float32([-0.25]))
    references = np.concatenate([tiles("stroma"), tiles("tumour")])
    assert underconfident.compute_p_malignant(references).max() < 0.75
    [result] = finetune_heads(
        [underconfident], [references], make_samples(tiles, "inflamed", "benign")
    )
    assert result.references.select_confident("malignant").sum() == 100
    assert compute_positive_rate(result.head, tiles("tumour")) > 0.95


def test_agreeing_samples_change_little(tiles, finetune):
    result = finetune(
        make_samples(tiles, "stroma", "benign") + make_samples(tiles, "tumour", "malignant")
    )
    assert np.abs(result.references.after - result.references.before).mean() < 0.01


def test_references_constrain_mislabeled_tumor(tiles, finetune):
    result = finetune(make_samples(tiles, "tumour", "benign", count=60, size=20))
    assert (
        result.constrained_labels == ["malignant"]
        and compute_positive_rate(result.head, tiles("tumour")) > 0.97
    )


def test_slide_labels_recover_missed_tumor(tiles, finetune):
    def make_slide_sample(number, label, tumor_tiles):
        embeddings = np.concatenate([tiles("stroma"), tiles("fat"), tiles("lobular", tumor_tiles)])
        return LabeledSample([embeddings], label, "slide", group=f"patient {number}")

    samples = [make_slide_sample(n, "benign", 0) for n in range(3)] + [
        make_slide_sample(n, "malignant", 20) for n in (3, 4, 5)
    ]
    result = finetune(samples)
    assert (
        compute_positive_rate(HEAD, tiles("lobular")) < 0.01
        and compute_positive_rate(result.head, tiles("lobular")) > 0.95
    )
    assert (
        compute_positive_rate(result.head, tiles("fat"))
        == compute_positive_rate(result.head, tiles("stroma"))
        == 0
    )
    assert result.folds.is_grouped


def test_malignant_bags_preserve_benign_tiles(tiles, finetune):
    slide = np.concatenate([tiles("fat"), tiles("tumour", 10)])
    assert (
        compute_positive_rate(
            finetune([LabeledSample([slide], "malignant", "slide")]).head, tiles("fat")
        )
        == 0
    )


def test_new_classes_subdivide_labels(tiles, finetune):
    samples = make_samples(tiles, "fat", "benign", class_name="Fat")
    samples += make_samples(tiles, "lobular", "malignant", class_name="ILC")
    head = finetune(samples, new_classes={"Fat": "benign", "ILC": "malignant"}).head
    assert head.card.malignant_classes == ["malignant", "ILC"] and head.card.logit_count == 4
    expected = {"stroma": "benign", "tumour": "malignant", "fat": "Fat", "lobular": "ILC"}
    for tissue, name in expected.items():
        assert (
            head.compute_logits(tiles(tissue)).argmax(1) == head.card.class_names.index(name)
        ).mean() > 0.9


def test_benign_samples_without_references_raise(tiles):
    no_references, benign = [tiles("tumour", 0)], make_samples(tiles, "inflamed", "benign", size=20)
    with pytest.raises(ModelError, match="mark some tumour too"):
        finetune_heads([HEAD], no_references, benign)
    [result] = finetune_heads(
        [HEAD], no_references, benign + make_samples(tiles, "tumour", "malignant", size=20)
    )
    assert (
        compute_positive_rate(result.head, tiles("tumour"))
        > 0.95
        > 0.05
        > compute_positive_rate(result.head, tiles("inflamed"))
    )


def test_confidence_requires_opposing_samples(tiles, finetune):
    samples = make_samples(tiles, "inflamed", "benign")
    one_sided = narrow_confident_ranges(finetune(samples), samples)
    assert (
        one_sided.benign_up_to is None
        and one_sided.malignant_from >= CONFIDENT_RANGES.malignant_from
    )
    samples += make_samples(tiles, "tumour", "malignant")
    assert (
        0
        < narrow_confident_ranges(finetune(samples), samples).benign_up_to
        <= CONFIDENT_RANGES.benign_up_to
    )


def test_finetuned_card_scales_int8_margin_and_drops_metrics(tiles):
    int8 = Int8Validation(ranges={"Conv 0": (0, 1)}, margin=0.1, check={"tiles": 512})
    card = CARD.model_copy(update={"int8": int8, "metrics": {"test": 1}, "weights_sha256": "a"})
    samples, references = make_samples(tiles, "inflamed", "benign"), [tiles("tumour")]
    [result] = finetune_heads([Head(card, "fc", HEAD.weights, HEAD.bias)], references, samples)
    finetuned = create_finetuned_card("ours", result, samples, {}, {})
    assert finetuned.int8.ranges == int8.ranges and finetuned.int8.margin > 0.1
    assert not finetuned.int8.check and not finetuned.metrics and finetuned.encoder_sha256 == "a"
    assert finetuned.training_data == ["Taught from 10 benign outlines"]


def test_find_contradictions_requires_similarity(tiles):
    kinds = [("inflamed", "benign"), ("lobular", "malignant"), ("inflamed", "malignant")]
    samples = [LabeledSample([tiles(name, 50)], label) for name, label in kinds]
    assert find_contradictions(samples, range(3), [tiles("stroma")]) == [(0, 2)]


def test_folds_group_by_patient(tiles):
    samples = [
        LabeledSample([tiles("fat", 1)], "benign", group=f"patient {n % 3}") for n in range(9)
    ]
    assert assign_folds(samples).indices.tolist() == [0, 1, 2] * 3
    assert assign_folds(samples[:1]).count == 0


def test_select_diverse_alternates_criteria():
    points = np.array([[0], [0.01], [0.02], [5], [9], [20]])
    priorities = [np.array([1, 0.99, 0.98, 0.5, 0, 0]), np.array([0, 0, 0, 0, 1, 0])]
    assert select_diverse(points, priorities, 3) == [(0, 0), (4, 1), (3, 0)]
    assert len(select_diverse(points, priorities, 10)) == 5
