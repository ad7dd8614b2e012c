"""Local worker processes, bound to loopback and authenticated with temporary TLS keys."""

import contextlib
import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator
from typing import Any

import dask
import distributed.utils
import loky.backend.context  # noqa: F401 (registers the "loky" start method)
import psutil
from distributed import Nanny, Scheduler, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from models.devices import count_cpus, list_usable_gpus
from slidemaps.cluster import preload
from slidemaps.cluster.preload import (
    DEVICE_VARIABLE,
    THREADS_PER_READER,
    THREADS_VARIABLE,
    defer_interrupt,
    restore_environment,
)
from slidemaps.cluster.tls import isolate_tls_errors
from wsi.errors import SlideError

_LOOPBACK = "127.0.0.1"
_MAX_DEFAULT_WORKERS = 32
_BYTES_PER_WORKER = 1_500_000_000
_WEIGHT_COPIES = 2  # float32 and one reduced-precision variant
DASK_SETTINGS: dict[str, Any] = {
    # A task that kills more workers than this is retried in isolation by `Dispatcher`.
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
}
_LOCAL_SETTINGS: dict[str, Any] = {
    # dask's default gives freed memory back at once, and every block would fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextlib.contextmanager
def start_local_cluster(
    workers: int | None, device: str, weights_bytes: int
) -> Iterator[tuple[SpecCluster, int]]:
    """Yield the cluster and its total thread count."""
    specs = (
        plan_cpu_workers(workers, weights_bytes)
        if device == "cpu"
        else _plan_gpu_readers(workers, device)
    )
    security = Security.temporary()
    private = {
        "host": _LOOPBACK,
        "protocol": "tls",
        "security": security,
        "dashboard_address": f"{_LOOPBACK}:0",
    }
    common = private | {"memory_limit": 0, "silence_logs": logging.CRITICAL, "preload": [__name__]}
    method = {"distributed.worker.multiprocessing-method": preload.start_method}
    # dask would import pandas here, for the sake of a fork server that is running already.
    distributed.utils._forkserver_preload_set = True
    scheduler = {"cls": Scheduler, "options": private | {"port": 0, "dashboard": False}}
    nannies = {i: {"cls": Nanny, "options": common | spec} for i, spec in enumerate(specs)}
    with (
        dask.config.set(DASK_SETTINGS | _LOCAL_SETTINGS | method),
        # dask sets OMP_NUM_THREADS=1 and the like in this process, and would leave them there.
        restore_environment(dask.config.get("distributed.nanny.pre-spawn-environ")),
        contextlib.ExitStack() as stack,
    ):
        with defer_interrupt():  # dask cannot close a cluster that has half started
            try:
                cluster = SpecCluster(
                    nannies, scheduler, security=security, silence_logs=logging.CRITICAL
                )
            except RuntimeError as error:
                raise SlideError(
                    f"cannot start worker processes ({error.__cause__ or error}); memory may be "
                    "too short, so try fewer --workers"
                ) from error
            stack.callback(_kill_workers, cluster)
        yield cluster, sum(spec["nthreads"] for spec in specs)


def dask_setup(worker: object) -> None:
    """Set up a worker (a dask hook). The main process handles Ctrl-C, and stops the workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    isolate_tls_errors()
    if "fork" in multiprocessing.get_all_start_methods():
        # Nothing forks, but a library's lock then leaves no named semaphore behind a killed worker.
        multiprocessing.set_start_method("fork", force=True)


def _kill_workers(cluster: SpecCluster) -> None:
    """Kill the workers: they hold no state, and a graceful stop would wait for running tasks."""
    # dask would report their closed connections, even after the cluster has gone.
    logging.getLogger("distributed.batched").setLevel(logging.WARNING)
    for nanny in cluster.workers.values():
        nanny.close_gracefully()  # so that it starts no replacement
        if nanny.pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(nanny.pid).kill()
    cluster.close()


def plan_cpu_workers(workers: int | None, weights_bytes: int) -> list[dict[str, Any]]:
    count = workers or _limit_by_memory(min(count_cpus(), _MAX_DEFAULT_WORKERS), weights_bytes)
    threads = os.environ.get(THREADS_VARIABLE) or str(max(1, count_cpus() // count))
    return count * [{"nthreads": 1, "env": {THREADS_VARIABLE: threads, DEVICE_VARIABLE: "cpu"}}]


def _plan_gpu_readers(workers: int | None, device: str) -> list[dict[str, Any]]:
    """Plan workers that share the GPUs, reserving one core for each GPU's server process."""
    gpus = [f"cuda:{index}" for index in list_usable_gpus()] if device == "cuda" else [device]
    spare_cores = max(len(gpus), count_cpus() - len(gpus))
    count = workers or _limit_by_memory(min(spare_cores, _MAX_DEFAULT_WORKERS * len(gpus)))
    return [
        {"nthreads": THREADS_PER_READER, "env": {DEVICE_VARIABLE: gpus[index % len(gpus)]}}
        for index in range(count)
    ]


def estimate_worker_bytes(weights_bytes: int) -> int:
    """Estimate the memory of a worker that holds models with `weights_bytes` of weights."""
    return _BYTES_PER_WORKER + _WEIGHT_COPIES * weights_bytes


def _limit_by_memory(workers: int, weights_bytes: int = 0) -> int:
    return max(1, min(workers, MEMORY_LIMIT // estimate_worker_bytes(weights_bytes)))
