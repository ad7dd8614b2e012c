"""Submit, monitor and replace the batch jobs that run dask workers.

The pool scales with the remaining work, and replaces each job that ends. The workers of a job
are named JOB, or JOB-0, JOB-1 and so on.

dask's adaptive scaling sees a job only through its workers. It cannot distinguish a job that failed
at startup from a queued one, so this module also queries the batch system.
"""

import logging
import math
import re
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Scheduler, SchedulerPlugin, SpecCluster

from slidemaps.cluster.job_queue import JobId, JobQueue, QueueError
from slidemaps.cluster.job_script import EXIT_MESSAGE, BatchConfig
from wsi.errors import SlideError

log = logging.getLogger(__name__)

_LISTING_INTERVAL_S = 10
_REASON_INTERVAL_S = 30
_UNLISTED_TIMEOUT_S = 120  # a listing may lag, as where a site caches squeue's output
_RESUBMIT_AFTER_S = 60
_WORKER_RESTART_S = 90
_SURPLUS_TIMEOUT_S = 60
_MAX_OUTAGE_S = 900
# Jobs that fail together are one round. Those that connect get more rounds, since it takes
# several to find and drop a slide that kills its job.
_MAX_ROUNDS_UNCONNECTED = 3
_MAX_ROUNDS_CONNECTED = 8


class _Worker(NamedTuple):
    address: str
    name: str
    is_busy: bool


def get_job_name(worker_name: object) -> str:
    return str(worker_name).partition("-")[0]


class JobWorkers(SchedulerPlugin):
    def __init__(self, cluster: SpecCluster) -> None:
        self._cluster = cluster
        self._scheduler: Scheduler = cluster.scheduler
        self.connected_jobs: set[str] = set()
        self.productive_jobs: set[str] = set()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """Record that the worker's job has connected at least once."""
        self.connected_jobs.add(get_job_name(scheduler.workers[worker].name))

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        """Record a job that finished a task. A worker killed by its task is no longer listed."""
        worker = self._scheduler.workers.get(details.get("worker", ""))
        if worker and finish in ("memory", "erred"):
            self.productive_jobs.add(get_job_name(worker.name))

    def count_tasks(self) -> int:
        return len(self._scheduler.tasks)

    def get_names(self) -> set[str]:
        return {worker.name for worker in self._list_workers()}

    def count_per_job(self) -> Counter[str]:
        return Counter(get_job_name(name) for name in self.get_names())

    def get_busy_jobs(self) -> set[str]:
        return {get_job_name(worker.name) for worker in self._list_workers() if worker.is_busy}

    def retire(self, job: str) -> None:
        """Remove the job's workers as expected, so that the scheduler blames no task."""
        for worker in self._list_workers():
            if get_job_name(worker.name) == job:
                self._cluster.sync(
                    self._scheduler.remove_worker, worker.address, expected=True, stimulus_id=job
                )

    def _list_workers(self) -> list[_Worker]:
        async def read_workers() -> list[_Worker]:
            return [
                _Worker(address, str(worker.name), bool(worker.processing))
                for address, worker in self._scheduler.workers.items()
            ]

        return self._cluster.sync(read_workers)


@dataclass(eq=False)
class _Job:
    job_id: JobId
    log: Path
    round: int  # 1, or one more than the rounds that had failed when it was submitted
    complete_at_s: float | None = None  # when it first connected, or last had all its workers
    has_finished_task: bool = False
    unlisted_since_s: float | None = None

    @property
    def name(self) -> str:
        return self.log.stem


class JobPool:
    def __init__(
        self,
        queue: JobQueue,
        workers: JobWorkers,
        config: BatchConfig,
        build_script: Callable[[Path], str],
        log_directory: Path,
    ) -> None:
        self._queue, self._workers, self._config = queue, workers, config
        self._build_script, self._log_directory = build_script, log_directory
        self._jobs: list[_Job] = []
        self._failed_rounds = 0
        self._last_failed: _Job | None = None
        self._listed_at_s = self._rejected_at_s = self._all_needed_at_s = -math.inf
        self._outage_since_s: float | None = None
        self._reason_queried_at_s = self._reason_since_s = -math.inf
        self._last_warning = self._last_reason = ""

    def submit(self) -> None:
        log_file = self._log_directory / f"job{uuid.uuid4().hex[:10]}.log"
        job_id = self._queue.submit(self._build_script(log_file))
        self._jobs.append(_Job(job_id, log_file, self._failed_rounds + 1))

    def update(self, now_s: float) -> None:
        """Submit and cancel jobs. Call once a second; raises `SlideError` if none can run."""
        self._record_progress(now_s)
        self._drop_incomplete(now_s)
        self._drop_ended(now_s)
        self._check_pending_reason(now_s)
        needed = min(
            self._config.max_jobs, math.ceil(self._workers.count_tasks() / self._config.cores)
        )
        # The first job is submitted before the first task.
        if needed >= len(self._jobs) or self._all_needed_at_s == -math.inf:
            self._all_needed_at_s = now_s
            self._scale_up(needed, now_s)
        elif now_s - self._all_needed_at_s > _SURPLUS_TIMEOUT_S:
            self._drop_surplus(needed)

    def has_job(self, job_name: str) -> bool:
        return any(job.name == job_name for job in list(self._jobs))

    def close(self) -> None:
        self._queue.cancel([job.job_id for job in self._jobs])
        self._queue.cancel_unconfirmed_jobs()

    def _record_progress(self, now_s: float) -> None:
        connected = self._workers.count_per_job()
        for job in self._jobs:
            is_new = job.complete_at_s is None and job.name in self._workers.connected_jobs
            if is_new or connected[job.name] >= self._config.cores:
                job.complete_at_s = now_s
            if not job.has_finished_task and job.name in self._workers.productive_jobs:
                job.has_finished_task = True
                self._reset_failures()

    def _drop_incomplete(self, now_s: float) -> None:
        """Drop jobs that lack a worker for longer than a restart takes: it retired or is lost."""
        for job in list(self._jobs):
            if job.complete_at_s is not None and now_s - job.complete_at_s > _WORKER_RESTART_S:
                self._record_end(job)
                self._drop(job)

    def _drop_ended(self, now_s: float) -> None:
        connected = self._workers.count_per_job()
        disconnected = [job for job in self._jobs if not connected[job.name]]
        if not disconnected or now_s - self._listed_at_s < _LISTING_INTERVAL_S:
            return
        self._listed_at_s = now_s
        try:
            active = self._queue.select_active_jobs(job.job_id for job in disconnected)
        except QueueError as error:
            self._handle_outage(error, now_s, is_stuck=not connected)
            return
        self._outage_since_s = None
        for job in disconnected:
            if job.job_id in active:
                job.unlisted_since_s = None
                continue
            if job.unlisted_since_s is None:
                job.unlisted_since_s = now_s
            if (
                job.complete_at_s is not None
                or now_s - job.unlisted_since_s > _UNLISTED_TIMEOUT_S
                or EXIT_MESSAGE in (_read_log(job.log) or "")
            ):
                self._record_end(job)
                self._drop(job)

    def _check_pending_reason(self, now_s: float) -> None:
        """While no job has connected, log why the oldest is pending, or raise if it cannot run."""
        is_waiting = self._jobs and all(job.complete_at_s is None for job in self._jobs)
        if not is_waiting:
            self._last_reason = ""
        if not is_waiting or now_s - self._reason_queried_at_s < _REASON_INTERVAL_S:
            return
        self._reason_queried_at_s, job_id = now_s, self._jobs[0].job_id
        if (reason := self._queue.get_pending_reason(job_id)) is None:
            return
        if reason.text != self._last_reason:
            log.info("Job %s is pending: %s", job_id.number, reason.text)
            self._last_reason, self._reason_since_s = reason.text, now_s
        if now_s - self._reason_since_s >= reason.timeout_s:
            raise SlideError(
                f"job {job_id.number} can never start: {reason.text}. It requests "
                f"walltime_minutes = {self._config.walltime_minutes}, cores = {self._config.cores} "
                f"and memory_gb = {self._config.memory_gb:g}; change these, queue, account or "
                "directives in --cluster-config"
            )

    def _drop_surplus(self, needed: int) -> None:
        busy = self._workers.get_busy_jobs()
        idle = [job for job in self._jobs if job.name not in busy]
        idle.sort(key=lambda job: job.complete_at_s is not None)  # those still queued go first
        for job in idle[: len(self._jobs) - needed]:
            self._drop(job)

    def _drop(self, job: _Job) -> None:
        self._workers.retire(job.name)
        self._queue.cancel([job.job_id])
        self._jobs.remove(job)

    def _scale_up(self, needed: int, now_s: float) -> None:
        if failed := self._last_failed:
            has_connected = failed.complete_at_s is not None
            limit = _MAX_ROUNDS_CONNECTED if has_connected else _MAX_ROUNDS_UNCONNECTED
            if self._failed_rounds >= limit:
                if self._jobs:  # one of them may yet work
                    return
                raise SlideError(self._describe_failure(failed))
        if now_s - self._rejected_at_s < _RESUBMIT_AFTER_S:
            return
        try:
            while len(self._jobs) < needed:
                self.submit()
                self._outage_since_s = None
        except QueueError as error:
            self._rejected_at_s = now_s
            self._handle_outage(error, now_s, is_stuck=not self._jobs)

    def _record_end(self, job: _Job) -> None:
        if job.has_finished_task:
            self._reset_failures()
        elif job.round > self._failed_rounds:
            self._failed_rounds, self._last_failed = job.round, job
            log.warning(
                "Job %s ended before it had done any work; see %s", job.job_id.number, job.log
            )

    def _reset_failures(self) -> None:
        self._failed_rounds, self._last_failed = 0, None
        for job in self._jobs:
            job.round = 1

    def _handle_outage(self, error: QueueError, now_s: float, is_stuck: bool) -> None:
        """Tolerate transient failures, such as a controller restart or a full queue quota."""
        if str(error) != self._last_warning:
            log.warning("%s; trying again", error)
            self._last_warning = str(error)
        if not is_stuck or self._outage_since_s is None:
            self._outage_since_s = now_s
        elif now_s - self._outage_since_s > _MAX_OUTAGE_S:
            raise SlideError(
                f"no job has run for {_MAX_OUTAGE_S // 60} minutes, and {error}; run the same "
                f"command to resume. The jobs' logs are in {self._log_directory}"
            )

    def _describe_failure(self, job: _Job) -> str:
        symptom, settings = (
            ("before their workers reached this machine", "prologue and interface")
            if job.complete_at_s is None
            else ("before they finished any task", "memory_gb and walltime_minutes")
        )
        return (
            f"batch jobs ended {symptom}, {self._failed_rounds} times in a row; check {settings} "
            f"in --cluster-config, and the logs in {self._log_directory}. {_summarize_log(job.log)}"
        )


def _read_log(log_file: Path) -> str | None:
    try:
        return log_file.read_text(errors="replace")
    except OSError:
        return None


def _summarize_log(log_file: Path) -> str:
    """Quote the line of a job's log that most likely gives the cause."""
    if (text := _read_log(log_file)) is None:
        return "The last job wrote no log, so it never started or cannot access that directory."
    lines = text.replace(EXIT_MESSAGE, "").strip().splitlines()
    # The first exception is the cause, and the later ones follow from it.
    exceptions = [line for line in lines if re.match(r"[\w.]*Error: ", line)]
    line = exceptions[0] if exceptions else lines[-1] if lines else "nothing"
    return f"{log_file.name} says: {line.strip()}"
