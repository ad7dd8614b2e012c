"""Pack the images of many blocks and slides into batches of fixed shape.

Rounding depends on a batch's shape, and even on an image's row in it. So each image has a fixed
row, determined by its job alone, and its result does not depend on which other jobs are waiting.
"""

import logging
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explain.runtime.tensors import Scores
from models.bundle.preprocessing import Pixels

log = logging.getLogger(__name__)

# Concurrent batches: one being packed and copied in, one computed, and one copied out.
_STREAM_COUNT = 3
# For this long, full batches go ahead of one that would need padding.
_BATCH_TIMEOUT_S = 0.05

Shape = tuple[int, ...]


@dataclass(eq=False)
class Network:
    name: str
    run: Callable[[Pixels], Scores]  # raises MemoryError if the batch is too large
    batch_pixels: int

    def get_batch_size(self, image: Shape) -> int:
        """Return the largest power of two that fits, or one."""
        capacity = max(1, self.batch_pixels // (image[0] * image[1]))
        return 1 << (capacity.bit_length() - 1)


class _Segment(NamedTuple):
    """Consecutive images of a job, and their rows in a batch."""

    job: "_Job"
    images: slice
    rows: slice


class _Job:
    def __init__(self, images: Pixels) -> None:
        self.images, self.submitted_s = images, time.monotonic()
        self.future = Future[Scores]()
        self.is_waiting = np.ones(len(images), bool)
        # A hash of the pixels alone, which spreads small jobs over a batch's rows.
        self._first_row = zlib.crc32(np.ravel(images[0, images.shape[1] // 2]).data)
        self._scores_by_start: dict[int, Scores] = {}

    def claim_rows(self, is_free: NDArray[np.bool_]) -> list[_Segment]:
        """Fill those of a batch's free rows for which an image of this job is waiting."""
        waiting = np.flatnonzero(self.is_waiting)
        rows, first_indices = np.unique(
            (self._first_row + waiting) % len(is_free), return_index=True
        )
        rows, indices = rows[is_free[rows]], waiting[first_indices][is_free[rows]]
        is_free[rows] = self.is_waiting[indices] = False
        breaks = 1 + np.flatnonzero((np.diff(rows) != 1) | (np.diff(indices) != 1))
        return [
            _Segment(self, slice(run[0], run[-1] + 1), slice(batch_rows[0], batch_rows[-1] + 1))
            for run, batch_rows in zip(
                np.split(indices, breaks), np.split(rows, breaks), strict=True
            )
            if len(run)
        ]

    def add_scores(self, start: int, scores: Scores) -> None:
        self._scores_by_start[start] = scores
        if sum(len(segment.logits) for segment in self._scores_by_start.values()) == len(
            self.images
        ):
            segments = [self._scores_by_start[key] for key in sorted(self._scores_by_start)]
            self.future.set_result(
                segments[0] if len(segments) == 1 else Scores.concatenate(segments)
            )


class Batcher:
    """Runs queued jobs in shared batches. An idle device never waits for a batch to fill."""

    def __init__(self, allocate_batch: Callable[[Shape], Pixels]) -> None:
        self._allocate_batch = allocate_batch
        self._queues: dict[tuple[Network, Shape], list[_Job]] = {}
        self._condition = threading.Condition()
        for _ in range(_STREAM_COUNT):
            threading.Thread(target=self._process_batches, daemon=True).start()

    def submit(self, network: Network, images: Pixels) -> Future[Scores]:
        """Queue `images` (image, y, x, RGB), which must not change until the future is done."""
        self._enqueue_job(network, job := _Job(images))
        return job.future

    def _enqueue_job(self, network: Network, job: _Job) -> None:
        with self._condition:
            queue = self._queues.setdefault((network, job.images.shape[1:]), [])
            if job not in queue:
                queue.append(job)
            self._condition.notify_all()

    def _process_batches(self) -> None:
        while True:
            self._run_batch(*self._build_batch())

    def _build_batch(self) -> tuple[Network, Shape, list[_Segment]]:
        with self._condition:
            self._condition.wait_for(lambda: self._queues)
            network, image = key = min(self._queues, key=self._get_deadline)
            is_free, queue = np.ones(network.get_batch_size(image), bool), self._queues.pop(key)
            segments = [
                segment for job in queue if is_free.any() for segment in job.claim_rows(is_free)
            ]
            if remaining := [job for job in queue if job.is_waiting.any()]:
                self._queues[key] = remaining
            return network, (len(is_free), *image), segments

    def _get_deadline(self, key: tuple[Network, Shape]) -> float:
        (network, image), queue = key, self._queues[key]
        waiting = sum(np.count_nonzero(job.is_waiting) for job in queue)
        return queue[0].submitted_s + (
            _BATCH_TIMEOUT_S if waiting < network.get_batch_size(image) else 0
        )

    def _run_batch(self, network: Network, shape: Shape, segments: list[_Segment]) -> None:
        try:
            batch = self._allocate_batch(shape)  # unfilled rows are the padding
            for job, images, rows in segments:
                batch[rows] = job.images[images]
            scores = network.run(batch)
            with self._condition:
                for job, images, rows in segments:
                    job.add_scores(images.start, scores.select(rows))
        except Exception as error:
            with self._condition:
                if isinstance(error, MemoryError) and shape[0] > 1:
                    _halve_batches(network, shape)
                    for job, images, _ in segments:
                        job.is_waiting[images] = True
                        self._enqueue_job(network, job)
                else:
                    for job in {
                        segment.job for segment in segments if not segment.job.future.done()
                    }:
                        job.future.set_exception(error)


def _halve_batches(network: Network, failed_shape: Shape) -> None:
    """Halve the batch size once, even if several threads failed at this size."""
    size, height, width, _ = failed_shape
    if (halved := size // 2 * height * width) < network.batch_pixels:
        network.batch_pixels = halved
        log.warning(
            "The GPU ran out of memory; %s continues in batches of %d.", network.name, size // 2
        )
