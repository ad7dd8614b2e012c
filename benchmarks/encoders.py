"""A head on DINOv2-S from 70 fields of BreakHis: its time, and its ROC AUC on other patients.

Usage: python -m benchmarks.encoders DATA WORK [no-scale]
"""

import json
import sys

import pandas as pd

from benchmarks.harness import (
    extract_dataset,
    get_directories,
    print_table,
    run_slidemaps,
    time_process,
)
from models.importing.foundation_models import open_encoder
from tests.support.outputs import build_command

ENCODER = "facebook/dinov2-small"
TRAINING_IMAGES = 70
MAX_TEST_IMAGES_PER_PATIENT = 5
MPP = 0.85  # estimated visually: BreakHis declares no pixel size


def split_by_patient() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Assign 60% of each label's patients to the training set, and the rest to the test set."""
    directory = extract_dataset("breakhis")
    table = pd.read_csv(directory / "labels.csv").query("magnification == 100")
    table = table.assign(path=[directory / path for path in table["path"]])
    table = table[["path", "label", "patient"]].sample(frac=1, random_state=0)
    patients = table.drop_duplicates("patient").groupby("label").sample(frac=0.6, random_state=0)
    is_training = table["patient"].isin(patients["patient"])
    train = table[is_training].groupby("label").head(TRAINING_IMAGES // 2)
    return train, table[~is_training].groupby("patient").head(MAX_TEST_IMAGES_PER_PATIENT)


def main() -> None:
    work, (train, test) = get_directories()[1], split_by_patient()
    scale = [] if "no-scale" in sys.argv[3:] else ["--mpp", MPP]
    train_table, test_table = work / "encoder-train.csv", work / "encoder-test.csv"
    train.to_csv(train_table, index=False)
    test.to_csv(test_table, index=False)
    bundle, scores = (work / f"encoder-{name}-{len(scale)}" for name in ("head", "scores"))
    open_encoder(ENCODER)  # so that no download is timed
    cost = time_process(
        build_command("train", train_table, "-o", bundle, "--encoder", ENCODER, *scale), bundle
    )
    run_slidemaps("evaluate", bundle, test_table, "-o", scores, "--explain-tiles", 0, *scale)
    metrics = json.loads((scores / "metrics.json").read_text())
    descriptions = [
        f"{len(subset)} of {subset['patient'].nunique()} patients" for subset in (train, test)
    ]
    print_table(
        ["training images", "test images", "seconds", "ROC AUC", "accuracy"],
        [
            [
                *descriptions,
                f"{cost.seconds:.0f}",
                f"{metrics['roc_auc']:.2f}",
                f"{metrics['accuracy']:.2f}",
            ]
        ],
    )


if __name__ == "__main__":
    main()
