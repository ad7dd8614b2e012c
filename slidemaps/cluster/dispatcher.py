"""Dispatch tasks from many slides' generators to workers, with a bounded number in flight.

Each slide's generator yields the tasks of its next stage, and receives their results or the first
exception. Yielding None postpones the slide. The scheduler thus holds a few tasks per worker,
whether the batch is one huge slide or a thousand small ones.
"""

import functools
import logging
import pkgutil
import queue
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slidemaps.cluster.watchdog import enforce_timeout
from wsi.errors import SlideError

log = logging.getLogger(__name__)

_POLL_S = 0.5
_FETCH_TIMEOUT_S = 30
_IMPORT_TIMEOUT_S = 900


class Task(NamedTuple):
    function: Callable[..., Any] | str  # "module:function" avoids the import in this process
    arguments: tuple[Any, ...]
    tiles: int = 0

    @property
    def name(self) -> str:
        function = self.function
        return function.partition(":")[2] if isinstance(function, str) else function.__name__


class TaskResult(NamedTuple):
    value: Any
    seconds: float


TaskGenerator = Generator[list[Task] | None, list[TaskResult], None]


Future = Any  # dask's, or that of concurrent.futures


class Workers(ABC):
    @abstractmethod
    def submit(self, call: Callable[[], Any], name: str) -> Future: ...

    @abstractmethod
    def get_capacity(self) -> int:
        """Return the number of tasks to keep submitted."""

    @abstractmethod
    def get_killed_worker(self, error: Exception) -> str | None:
        """Return the worker's name if `error` means that a task's worker died."""

    @abstractmethod
    def close(self) -> None: ...

    def has_job_ended(self, worker_name: str) -> bool:
        """Return whether a worker died because its batch job ended, as at the wall time limit."""
        return False

    def require_alive(self) -> None:  # noqa: B027 (a process pool is always alive)
        """Raise `SlideError` if the tasks that were submitted will never run."""

    def cancel(self, future: Future) -> None:  # noqa: B027 (closing a process pool ends its tasks)
        """Cancel an unfinished task."""


@dataclass(eq=False)
class _SlideState:
    steps: TaskGenerator
    queued: deque[Task] = field(default_factory=deque)
    outstanding: int = 0
    results: list[TaskResult] = field(default_factory=list)
    error: BaseException | None = None


def run_with_timeout(
    timeout_s: float, function: Callable[..., Any] | str, *arguments: Any
) -> TaskResult:
    """Run a task, and exit the worker on timeout."""
    with enforce_timeout(_IMPORT_TIMEOUT_S):
        call = pkgutil.resolve_name(function) if isinstance(function, str) else function
    with enforce_timeout(timeout_s):
        started = time.perf_counter()
        return TaskResult(call(*arguments), time.perf_counter() - started)


class Dispatcher:
    def __init__(
        self, workers: Workers, timeout_s: float, on_tiles: Callable[[int], None] = lambda _: None
    ) -> None:
        self._workers, self._timeout_s, self._on_tiles = workers, timeout_s, on_tiles
        self._active: list[_SlideState] = []
        self._postponed: deque[_SlideState] = deque()
        self._running: dict[Future, tuple[_SlideState, Task]] = {}
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        # Tasks whose worker died. Each is retried in isolation, to find the one that crashed it.
        self._retry_queue: deque[tuple[_SlideState, Task]] = deque()
        self._isolated_future: Future | None = None
        self._retried_task: Task | None = None

    def run(self, slides: Iterable[TaskGenerator]) -> None:
        waiting = iter(slides)
        try:
            while True:
                self._fill(waiting)
                if self._running:
                    self._collect()
                elif self._postponed:
                    time.sleep(_POLL_S)
                else:
                    return
        finally:
            for future in self._running:
                self._workers.cancel(future)
            if self._running:  # no task may still be writing when a slide's lock is released
                self._workers.close()
            for slide in (*self._active, *self._postponed):
                slide.steps.close()

    def _fill(self, waiting: Iterable[TaskGenerator]) -> None:
        while self._retry_queue and not self._running:
            slide, task = self._retry_queue.popleft()
            if slide.error:
                self._finish_task(slide)
            else:
                self._isolated_future = self._submit(slide, task)
        retries = len(self._postponed)
        while (
            not (self._retry_queue or self._isolated_future)
            and len(self._running) < self._workers.get_capacity()
        ):
            if ready := next((slide for slide in self._active if slide.queued), None):
                self._submit(ready, ready.queued.popleft())
            elif (steps := next(iter(waiting), None)) is not None:
                self._advance(_SlideState(steps), is_new=True)
            elif retries:
                retries -= 1
                self._advance(self._postponed.popleft())
            else:
                return

    def _submit(self, slide: _SlideState, task: Task) -> Future:
        call = functools.partial(run_with_timeout, self._timeout_s, task.function, *task.arguments)
        future = self._workers.submit(call, task.name)
        self._running[future] = (slide, task)
        future.add_done_callback(self._finished.put)
        return future

    def _collect(self) -> None:
        try:
            future = self._finished.get(timeout=_POLL_S)
        except queue.Empty:
            self._workers.require_alive()
            return
        slide, task = self._running.pop(future)
        was_isolated, self._isolated_future = future is self._isolated_future, None
        try:
            slide.results.append(self._fetch_result(future))
            self._on_tiles(task.tiles)
        except Exception as error:
            if (worker := self._workers.get_killed_worker(error)) is None:
                self._workers.require_alive()
                log.debug("A task failed", exc_info=error)
                slide.error = slide.error or error
            elif was_isolated and (crash_error := self._diagnose_crash(task, worker)):
                slide.error = slide.error or crash_error
            else:
                self._retry_queue.insert(
                    0 if was_isolated else len(self._retry_queue), (slide, task)
                )
                return
        self._finish_task(slide)

    def _fetch_result(self, future: Future) -> TaskResult:
        """Wait for a result. One lost with its worker is recomputed, if any worker remains."""
        while True:
            try:
                return future.result(timeout=_FETCH_TIMEOUT_S)
            except TimeoutError:
                if future.status == "error":  # the task's own
                    raise
                self._workers.require_alive()

    def _diagnose_crash(self, task: Task, worker_name: str) -> SlideError | None:
        """Return the error for a task whose worker died while it ran alone, or None to retry."""
        if not self._workers.has_job_ended(worker_name):
            return SlideError(
                f"it crashed its worker again and again, or hung for over {self._timeout_s:g} s "
                "(--task-timeout); the file may be damaged, or memory too short"
            )
        if task is self._retried_task:
            return SlideError(
                "one batch job after another ended while working on it; see their logs, and "
                "raise memory_gb or walltime_minutes in --cluster-config"
            )
        self._retried_task = task
        return None

    def _finish_task(self, slide: _SlideState) -> None:
        slide.outstanding -= 1
        if slide.error:
            slide.outstanding -= len(slide.queued)
            slide.queued.clear()
        if not slide.outstanding:
            self._advance(slide)

    def _advance(self, slide: _SlideState, is_new: bool = False) -> None:
        if slide not in self._active:
            self._active.append(slide)
        try:
            if slide.error:
                tasks = slide.steps.throw(slide.error)
            else:
                tasks = next(slide.steps) if is_new else slide.steps.send(slide.results)
            while tasks == []:
                tasks = slide.steps.send([])
        except StopIteration:
            self._active.remove(slide)
            return
        if tasks is None:
            self._active.remove(slide)
            self._postponed.append(slide)
        else:
            slide.queued, slide.outstanding, slide.results = deque(tasks), len(tasks), []
