"""Loaded by each worker of a batch job, so that a node without slidemaps fails at its start."""

import os
from typing import TYPE_CHECKING

from slidemaps.cluster.tls import isolate_tls_errors

if TYPE_CHECKING:
    from distributed import Worker


def dask_setup(worker: "Worker") -> None:
    isolate_tls_errors()


def dask_teardown(worker: "Worker") -> None:
    """Exit if a task is running: dask reassigns it, and two must not write the same files."""
    if worker.active_keys:
        os._exit(0)
