import numpy as np
import pytest
from sklearn import metrics as reference

from models.metrics import Predictions, compute_metrics


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics_match_sklearn(classes):
    rng = np.random.default_rng(0)
    ground_truth = rng.integers(classes, size=300)
    scores = rng.integers(1, 9, (300, classes)) + 3.1 * np.eye(classes)[ground_truth]  # with ties
    scores /= scores.sum(axis=1, keepdims=True)
    predictions = Predictions(ground_truth, scores)
    metrics = compute_metrics(predictions, list("abcd")[:classes], [str(i) for i in range(300)])

    predicted = predictions.predicted
    macro = reference.precision_recall_fscore_support(ground_truth, predicted, average="macro")[:3]
    auc = reference.roc_auc_score(
        ground_truth, scores[:, 1] if classes == 2 else scores, multi_class="ovr"
    )
    assert [metrics[name] for name in ("precision", "recall", "f1", "roc_auc")] == pytest.approx(
        [*macro, auc]
    )
    assert metrics["accuracy"] == pytest.approx((ground_truth == scores.argmax(axis=1)).mean())
    assert (
        metrics["confusion_matrix"] == reference.confusion_matrix(ground_truth, predicted).tolist()
    )
    assert metrics["per_class"]["b"]["recall"] == pytest.approx(
        (predicted[ground_truth == 1] == 1).mean()
    )
    curve = reference.roc_curve(ground_truth == 1, scores[:, 1], drop_intermediate=False)
    assert np.array(predictions.compute_roc_curve(1)) == pytest.approx(np.array(curve))


def test_binary_metrics_first_and_macro_averages_listed():
    ground_truth, predicted = np.array([0, 0, 0, 0, 1, 1, 2, 2, 2]), [0, 0, 1, 2, 2, 0, 2, 2, 1]
    predictions = Predictions(
        ground_truth, np.eye(3)[predicted], is_malignant_class=[False, True, True]
    )
    metrics = compute_metrics(predictions, ["normal", "in situ", "invasive"], list("abcdefghi"))
    assert list(metrics.items())[:3] == [
        ("malignant_sensitivity", 4 / 5), ("malignant_specificity", 2 / 4),
        ("malignant_precision", 4 / 6),
    ]  # fmt: skip
    assert metrics["macro_averages"] == ["precision", "recall", "f1", "roc_auc"]


def test_calibration_error():
    predictions = Predictions(np.array([1, 1, 1, 0]), np.tile([0.05, 0.95], (4, 1)))
    assert compute_metrics(predictions, "ab", list("wxyz"))["calibration_error"] == pytest.approx(
        0.2
    )


def test_bootstrap_resamples_patients():
    patients = np.repeat(np.arange(10), 50)
    is_correct = patients < 7
    predictions = Predictions(patients % 2, np.eye(2)[(patients + ~is_correct) % 2])
    by_patient, by_image = (
        np.ptp(compute_metrics(predictions, "ab", groups.astype(str))["intervals_95"]["accuracy"])
        for groups in (patients, np.arange(500))
    )
    assert by_patient > 5 * by_image > 0


def test_undefined_auc_and_interval_are_none():
    metrics = compute_metrics(
        Predictions(np.zeros(3, int), np.tile([0.9, 0.1], (3, 1))), "ab", ["p"] * 3
    )
    assert metrics["roc_auc"] is None and metrics["intervals_95"]["accuracy"] is None


@pytest.mark.parametrize(("patients", "has_interval"), [(2, False), (4, False), (10, True)])
def test_perfect_score_uses_clopper_pearson(patients, has_interval):
    groups = np.repeat(np.arange(patients), 50)
    metrics = compute_metrics(
        Predictions(groups % 2, np.eye(2)[groups % 2]), "ab", groups.astype(str)
    )
    expected = pytest.approx([0.025 ** (1 / 5), 1]) if has_interval else None
    assert metrics["roc_auc"] == 1 and metrics["intervals_95"]["roc_auc"] == expected
