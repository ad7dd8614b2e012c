"""Thread utilities: prefetch batches in the background, and limit BLAS to one thread.

Idle BLAS threads spin on cores that inference needs. A fit also alternates between NumPy's and
SciPy's BLAS, whose two thread pools would mostly wait for each other.
"""

import contextlib
import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

_lock = threading.RLock()  # the limit is process-wide and must be restored


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    with (
        _lock,
        _get_threadpool_controller(with_scipy="scipy.linalg" in sys.modules).limit(
            limits=1, user_api="blas"
        ),
    ):
        yield


@functools.cache
def _get_threadpool_controller(with_scipy: bool) -> ThreadpoolController:
    """Cached, since library discovery is slow; `with_scipy` repeats it once SciPy is loaded."""
    return ThreadpoolController()


def prefetch_map[Job, Result](
    prepare: Callable[[Job], Result], jobs: Iterable[Job], threads: int
) -> Iterator[Result]:
    """Like `Executor.map`, but with a bounded number of pending results."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(prepare, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
