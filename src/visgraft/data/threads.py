"""A pass over every sample of a dataset, on threads."""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import progress
from visgraft.core.item_draws import drawing
from visgraft.core.machine import default_workers

_CHUNK = 16
_BLOCK, _LOOK_EVERY = 4096, 32
# A file's status comes from memory in a few microseconds. One that takes this long comes from a disk or a network.
_WAIT_SECONDS = 50e-6

Result = TypeVar("Result")


def map_samples(
    work: Callable[[int], Result], indices: Sequence[int], title: str, workers: int | None = None
) -> Generator[Result, None, None]:
    """Yield `work(index)` in order, under a progress bar. Little is queued, so memory is flat and Ctrl-C quick."""
    workers = default_workers() if workers is None else max(workers, 1)
    starts = deque(range(0, len(indices), _CHUNK))
    running: deque[Future[list[Result]]] = deque()

    def run(chunk: Sequence[int]) -> list[Result]:
        with drawing():
            return list(map(work, chunk))

    with progress(title, len(indices)) as advance, ThreadPoolExecutor(workers) as pool:
        while starts or running:
            while starts and len(running) < 2 * workers:
                start = starts.popleft()
                running.append(pool.submit(run, indices[start : start + _CHUNK]))
            results = running.popleft().result()
            advance(len(results))
            yield from results


def map_blocks(
    work: Callable[[NDArray[np.intp]], NDArray[np.uint64]], count: int, title: str, workers: int | None = None
) -> NDArray[np.uint64]:
    """`work` on all indices below `count`, a block at a time. Threads would slow it down, unless it has to wait."""
    results, must_wait = np.zeros(count, np.uint64), False
    workers = default_workers() if workers is None else max(workers, 1)
    with progress(title, count) as advance, ThreadPoolExecutor(workers) as pool:
        for start in range(0, count, _BLOCK):
            block = np.arange(start, min(start + _BLOCK, count))
            # It looks again now and then, since a busy machine can seem to be waiting too.
            if must_wait and start // _BLOCK % _LOOK_EVERY:
                results[block] = np.concatenate(list(pool.map(work, np.array_split(block, workers))))
            else:
                idle = time.monotonic() - time.thread_time()
                results[block] = work(block)
                must_wait = time.monotonic() - time.thread_time() - idle > _WAIT_SECONDS * len(block)
            advance(len(block))
    return results
