"""The workers of a run: local processes, a running scheduler's, or batch jobs."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from slidemaps.cluster.dispatcher import Workers
from slidemaps.cluster.tls import isolate_tls_errors
from slidemaps.errors import UsageError
from wsi.errors import SlideError

if TYPE_CHECKING:
    from distributed import Client, Future

    from slidemaps.cluster.batch_cluster import BatchCluster

log = logging.getLogger(__name__)

# One task running and one waiting on each thread keeps it busy, and loses little to a crash.
_TASKS_PER_THREAD = 2
_RECOUNT_INTERVAL_S = 2
_CONNECT_TIMEOUT_S = 15
# A crashed worker is back within seconds. A user's own cluster may take longer to replace one.
_NO_WORKERS_WARNING_S = 10
_LOCAL_WORKERS_TIMEOUT_S = 90
_REMOTE_WORKERS_TIMEOUT_S = 300
_LOST_SCHEDULER = "the connection to the scheduler is lost; run the same command to resume"


@dataclass(frozen=True)
class ClusterOptions:
    workers: int | None = None
    scheduler: str | None = None
    system: str | None = None
    config: Path | None = None

    def __post_init__(self) -> None:
        if self.scheduler and (self.system or self.workers):
            raise UsageError(
                "--scheduler brings its own workers; leave out --cluster and --workers"
            )
        if self.config and not self.system:
            raise UsageError("--cluster-config needs --cluster")


class WorkerRequirements(NamedTuple):
    """The inputs that determine the number of local workers, and the memory of batch jobs."""

    prepare_device: Callable[[], str]  # called only before workers start on this machine
    weights_bytes: int  # of the models, which every worker on a CPU holds


class DaskWorkers(Workers):
    """Starts on first use, so that a batch with no remaining work starts no workers."""

    def __init__(
        self,
        options: ClusterOptions,
        requirements: WorkerRequirements,
        work_directory: Path,
    ) -> None:
        self._options, self._requirements = options, requirements
        self._work_directory = work_directory
        self._resources = ExitStack()
        self._client: Client | None = None
        self._batch: BatchCluster | None = None
        self._expected_threads = self._threads = 1
        self._counted_at_s = 0.0
        self._had_workers_at_s: float | None = None
        self._has_warned = False

    def submit(self, call: Callable[[], Any], name: str) -> "Future":
        self._client = self._client or self._start()
        return self._client.submit(call, key=f"{name}-{uuid.uuid4().hex}")

    def get_capacity(self) -> int:
        if self._options.scheduler:
            self._refresh_thread_count()
        return _TASKS_PER_THREAD * max(self._threads, self._expected_threads)

    def require_alive(self) -> None:
        if self._client and self._client.status != "running":
            raise SlideError(_LOST_SCHEDULER)
        if self._batch:
            self._batch.require_alive()
        else:
            self._require_workers()

    def has_job_ended(self, worker_name: str) -> bool:
        return self._batch is not None and self._batch.has_job_ended(worker_name)

    def get_killed_worker(self, error: Exception) -> str | None:
        from distributed import KilledWorker

        return str(error.last_worker.name) if isinstance(error, KilledWorker) else None

    def cancel(self, future: "Future") -> None:
        future.release()

    def close(self) -> None:
        self._resources.close()

    def _refresh_thread_count(self) -> None:
        if not self._client or time.monotonic() < self._counted_at_s + _RECOUNT_INTERVAL_S:
            return
        try:
            self._threads = sum(self._client.nthreads().values())
        except (OSError, AttributeError) as error:  # a closed client has None for a scheduler
            raise SlideError(_LOST_SCHEDULER) from error
        self._counted_at_s = time.monotonic()
        if self._threads:
            self._had_workers_at_s, self._has_warned = self._counted_at_s, False

    def _require_workers(self) -> None:
        self._refresh_thread_count()
        if self._had_workers_at_s is None:  # a scheduler's first workers may be in a queue
            return
        absent_s, scheduler = self._counted_at_s - self._had_workers_at_s, self._options.scheduler
        if not scheduler:
            if absent_s > _LOCAL_WORKERS_TIMEOUT_S:
                raise SlideError(
                    "every worker process has died and none could be restarted; memory may be too "
                    "short. Run the same command to resume, perhaps with fewer --workers"
                )
        elif absent_s > _REMOTE_WORKERS_TIMEOUT_S:
            raise SlideError(
                f"the scheduler at {scheduler} has lost all its workers; see their logs, start "
                "new ones, and run the same command to resume"
            )
        elif absent_s > _NO_WORKERS_WARNING_S and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The scheduler at %s has lost all its workers; waiting %d s for new ones.",
                scheduler,
                _REMOTE_WORKERS_TIMEOUT_S,
            )

    def _start(self) -> "Client":
        from distributed import Client

        isolate_tls_errors()
        options, requirements = self._options, self._requirements
        if options.scheduler:
            target: Any = options.scheduler
        elif options.system:
            from slidemaps.cluster.batch_cluster import start_batch_cluster

            self._batch = self._resources.enter_context(
                start_batch_cluster(
                    options.system,
                    options.config,
                    options.workers,
                    requirements.weights_bytes,
                    self._work_directory,
                )
            )
            target, self._expected_threads = self._batch.cluster, self._batch.threads
        else:
            from slidemaps.cluster.local_cluster import start_local_cluster

            target, self._expected_threads = self._resources.enter_context(
                start_local_cluster(
                    options.workers, requirements.prepare_device(), requirements.weights_bytes
                )
            )
        try:
            client = Client(target, set_as_default=False, timeout=_CONNECT_TIMEOUT_S)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise SlideError(f"cannot reach the dask scheduler at {target}: {error}") from error
        self._resources.callback(client.close)
        if not options.scheduler or client.nthreads():
            self._had_workers_at_s = time.monotonic()
        else:
            log.warning("The scheduler at %s has no workers yet; waiting for some.", target)
        return client
