"""Split labelled images into training, validation and test sets, by patient."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

from models.data.datasets import SPLITS, LabeledImage, Split
from models.errors import ModelError


def assign_splits(
    images: list[LabeledImage], fractions: tuple[float, float, float], seed: int
) -> list[LabeledImage]:
    """Assign a split to every image. Existing splits are kept, and no patient is divided."""
    targets = dict(zip(SPLITS, fractions, strict=True))
    assigned = {image.group: image.split for image in images if image.split}
    if assigned and all(image.group in assigned for image in images):
        targets["test"] = 0
        if "valid" not in assigned.values():  # validation then comes out of the training set
            assigned = {group: split for group, split in assigned.items() if split != "train"}

    labels_by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for image in sorted(images, key=lambda image: image.digest):  # whatever the order of files
        if image.group not in assigned:
            labels_by_group[image.group][image.label] += 1
    assigned |= _assign_groups(labels_by_group, targets, seed)
    return [replace(image, split=assigned[image.group]) for image in images]


def _assign_groups(
    labels_by_group: dict[str, Counter[str]], fractions: dict[Split, float], seed: int
) -> dict[str, Split]:
    """Assign each group to the split that has the largest deficit of the group's rarest class."""
    totals: Counter[str] = Counter()
    for labels in labels_by_group.values():
        totals.update(labels)
    rarest = {
        group: min(labels, key=lambda name: totals[name])
        for group, labels in labels_by_group.items()
    }
    groups = list(labels_by_group)
    random.Random(seed).shuffle(groups)
    # Rare classes go first; within one, its largest group goes to training.
    largest: dict[str, str] = {}
    for group in groups:
        incumbent = largest.setdefault(rarest[group], group)
        if labels_by_group[group].total() > labels_by_group[incumbent].total():
            largest[rarest[group]] = group
    groups.sort(key=lambda group: (totals[rarest[group]], group != largest[rarest[group]]))

    counts: dict[Split, Counter[str]] = {
        split: Counter() for split in SPLITS if fractions[split] > 0
    }
    assignment = {}
    for group in groups:
        label = rarest[group]
        assignment[group] = min(counts, key=lambda split: counts[split][label] / fractions[split])
        counts[assignment[group]].update(labels_by_group[group])
    return assignment


def require_every_class(images: list[LabeledImage]) -> None:
    """Require at least two classes, each present in the training and validation splits."""
    classes = sorted({image.label for image in images})
    if len(classes) < 2:
        raise ModelError(
            f"the data has only one class ({', '.join(classes) or 'none'}); training needs two or "
            "more"
        )
    for split in ("train", "valid"):
        present = {image.label for image in images if image.split == split}
        if missing := [name for name in classes if name not in present]:
            raise ModelError(
                f"the {split} split has no {missing[0]} images; each class needs images from "
                "at least two patients, or a split column that puts it in train and valid"
            )
