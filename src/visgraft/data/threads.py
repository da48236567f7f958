"""A pass over every sample of a dataset, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from visgraft.core.console import progress
from visgraft.core.machine import default_workers

_CHUNK = 16

Result = TypeVar("Result")


def map_samples(
    work: Callable[[int], Result], indices: Sequence[int], title: str, workers: int | None = None
) -> Generator[Result, None, None]:
    """Yield `work(index)` in order, under a progress bar. Little is queued, so memory is flat and Ctrl-C quick."""
    workers = default_workers() if workers is None else max(workers, 1)
    starts = deque(range(0, len(indices), _CHUNK))
    running: deque[Future[list[Result]]] = deque()
    with progress(title, len(indices)) as advance, ThreadPoolExecutor(workers) as pool:
        while starts or running:
            while starts and len(running) < 2 * workers:
                start = starts.popleft()
                running.append(pool.submit(lambda chunk: list(map(work, chunk)), indices[start : start + _CHUNK]))
            results = running.popleft().result()
            advance(len(results))
            yield from results
