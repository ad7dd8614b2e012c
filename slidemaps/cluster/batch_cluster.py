"""Run dask workers as SLURM, PBS, LSF or SGE jobs, with the scheduler in this process."""

import contextlib
import functools
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import dask
import psutil
from distributed import Scheduler, Security, SpecCluster

from slidemaps.cluster.job_pool import JobPool, JobWorkers, get_job_name
from slidemaps.cluster.job_queue import SYSTEMS, JobQueue
from slidemaps.cluster.job_script import build_job_script, read_config, resolve_memory
from slidemaps.cluster.local_cluster import DASK_SETTINGS
from slidemaps.cluster.preload import defer_interrupt
from slidemaps.errors import UsageError
from wsi.errors import SlideError

log = logging.getLogger(__name__)

_UPDATE_INTERVAL_S = 1


@dataclass(frozen=True)
class BatchCluster:
    cluster: SpecCluster
    threads: int  # how many tasks it runs at once when every job has started
    _pool: JobPool
    _workers: JobWorkers
    _monitor: Future[None]

    def require_alive(self) -> None:
        if self._monitor.done():
            self._monitor.result()

    def has_job_ended(self, worker_name: str) -> bool:
        """Block until the worker restarts under the same name (False) or its job ends (True)."""
        while worker_name not in self._workers.get_names():
            if not self._pool.has_job(get_job_name(worker_name)):
                return True
            self.require_alive()
            time.sleep(_UPDATE_INTERVAL_S)
        return False


@contextlib.contextmanager
def start_batch_cluster(
    system: str,
    config_path: Path | None,
    max_jobs: int | None,
    weights_bytes: int,
    work_directory: Path,
) -> Iterator[BatchCluster]:
    config = resolve_memory(read_config(config_path), weights_bytes)
    queue, submit_command = JobQueue(system), SYSTEMS[system].submit
    config.max_jobs = max_jobs or config.max_jobs
    if not shutil.which(submit_command):
        raise SlideError(
            f"there is no {submit_command} here; use --cluster {system} on a submit host"
        )
    log_directory = work_directory / "logs"
    log_directory.mkdir(parents=True, exist_ok=True)
    with (
        # The keys must be readable from the nodes, in a directory that is private to this user.
        tempfile.TemporaryDirectory(prefix="keys-", dir=work_directory) as keys,
        dask.config.set(DASK_SETTINGS),
        contextlib.ExitStack() as stack,
    ):
        key, certificate = Path(keys, "key.pem"), Path(keys, "certificate.pem")
        with defer_interrupt():  # neither a half-started scheduler nor a job may be left behind
            security = _create_temporary_keys(key, certificate)
            cluster = stack.enter_context(_start_scheduler(security, config.interface))
            workers = JobWorkers(cluster)
            cluster.scheduler.add_plugin(workers)
            build_script = functools.partial(
                build_job_script,
                system,
                config,
                queue.job_name,
                cluster.scheduler_address,
                key,
                certificate,
            )
            pool = JobPool(queue, workers, config, build_script, log_directory)
            stack.callback(pool.close)
            pool.submit()  # one job now, so that a wrong configuration is an error at once
        log.info("Waiting for %s jobs; their logs go to %s", system, log_directory)
        with _start_monitor(pool) as monitor:
            threads = config.max_jobs * config.cores * config.threads_per_worker
            yield BatchCluster(cluster, threads, pool, workers, monitor)


def _create_temporary_keys(key: Path, certificate: Path) -> Security:
    """Create one self-signed pair for all roles, and write it to files for the jobs."""
    security = Security.temporary()
    key.write_text(security.tls_worker_key)
    certificate.write_text(security.tls_worker_cert)
    return security


def _start_scheduler(security: Security, interface: str | None) -> SpecCluster:
    if interface and interface not in (interfaces := psutil.net_if_addrs()):
        raise UsageError(
            f"this machine has no network interface {interface}; in --cluster-config, choose "
            f"one of {', '.join(interfaces)}"
        )
    options = {
        "protocol": "tls://",
        "security": security,
        "interface": interface,
        "port": 0,
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": options},
        security=security,
        silence_logs=logging.CRITICAL,
    )


@contextlib.contextmanager
def _start_monitor(pool: JobPool) -> Iterator[Future[None]]:
    """Update `pool` on a background thread, so that a slow batch system blocks no task."""
    stop = threading.Event()

    def update_until_stopped() -> None:
        while not stop.wait(_UPDATE_INTERVAL_S):
            pool.update(time.monotonic())

    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(update_until_stopped)
        finally:
            stop.set()
