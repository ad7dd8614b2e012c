"""A metric with its 95% confidence interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest

from models.metrics import iter_bootstrap_weights


class Metric(NamedTuple):
    value: float
    interval_95: Sequence[float] | None = None

    def __str__(self) -> str:
        interval = " ({:.3f}–{:.3f})".format(*self.interval_95) if self.interval_95 else ""
        return f"{self.value:.3f}{interval}"


Metrics = dict[str, Metric]


def estimate_proportion(outcomes: ArrayLike, groups: ArrayLike | None = None) -> Metric:
    """Bootstrap over `groups`. Without groups, or for constant outcomes, use Wilson's interval."""
    flags = np.asarray(outcomes, bool)
    if groups is None or flags.all() or not flags.any():
        interval = binomtest(int(flags.sum()), len(flags)).proportion_ci(method="wilson")
        return Metric(float(flags.mean()), [float(bound) for bound in interval])
    return estimate_mean(flags, groups)


def estimate_mean(values: ArrayLike, groups: ArrayLike) -> Metric:
    replicates = [
        np.average(values, weights=w) for w in iter_bootstrap_weights(np.asarray(groups).tolist())
    ]
    return Metric(float(np.mean(values)), np.percentile(replicates, [2.5, 97.5]).tolist())
