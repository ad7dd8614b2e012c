"""Process slides in subprocesses, so that a reader's crash or hang affects only one slide."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from loky import ProcessPoolExecutor

from models.devices import count_cpus
from slidemaps.cluster.dispatcher import Dispatcher, Task, TaskGenerator, Workers
from wsi.errors import SlideError

_MAX_PROCESSES = 8
_TIMEOUT_S = 4 * 3600


def map_in_subprocesses(
    function: Callable[..., Any],
    items: Sequence[Any],
    *arguments: Any,
    on_result: Callable[[Any, Any], None],
) -> None:
    """Call `on_result(item, function(item, *arguments))` in order; a crash gives None."""
    pending: dict[int, Any] = {}
    next_index = 0

    def run_item(index: int) -> TaskGenerator:
        nonlocal next_index
        try:
            [(pending[index], _)] = yield [Task(function, (items[index], *arguments))]
        except SlideError:
            pending[index] = None
        while next_index in pending:
            on_result(items[next_index], pending.pop(next_index))
            next_index += 1

    with contextlib.closing(
        _ProcessWorkers(min(len(items), count_cpus(), _MAX_PROCESSES))
    ) as workers:
        Dispatcher(workers, _TIMEOUT_S).run(map(run_item, range(len(items))))


class _ProcessWorkers(Workers):
    """A process pool, which starts much faster than dask workers."""

    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ProcessPoolExecutor(count)

    def submit(self, call: Callable[[], Any], name: str) -> Future:
        try:
            return self._pool.submit(call)
        except BrokenProcessPool:  # one crash ends the whole pool
            self.close()
            self._pool = ProcessPoolExecutor(self._count)
            return self._pool.submit(call)

    def get_capacity(self) -> int:
        return 2 * self._count

    def get_killed_worker(self, error: Exception) -> str | None:
        return "a process" if isinstance(error, BrokenProcessPool) else None

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
