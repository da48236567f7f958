"""Runs work ahead on threads and hands it over in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Task = Callable[[], None]

_JOBS_AHEAD = 2


def in_order(jobs: Iterable[tuple[Job, Iterable[Task]]], workers: int) -> Generator[Job, None, None]:
    """Yield each job once all its tasks have run. A task's error is raised when its job is due.

    With no workers, tasks run on the calling thread. Otherwise two jobs are under way beyond the one that is due,
    or more if that many would leave a thread idle.
    """
    if not workers:
        for job, tasks in jobs:
            for task in tasks:
                task()
            yield job
        return

    pending: deque[tuple[Job, list[Future[None]]]] = deque()

    def finish_oldest() -> Job:
        job, futures = pending.popleft()
        for future in futures:
            future.result()
        return job

    owner = threading.get_ident()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="visgraft-loader")
    try:
        for job, tasks in jobs:
            pending.append((job, [pool.submit(task) for task in tasks]))
            if len(pending) > _JOBS_AHEAD and sum(len(futures) or 1 for _, futures in pending) > 2 * workers:
                yield finish_oldest()
        while pending:
            yield finish_oldest()
    finally:
        # The garbage collector may close an abandoned generator on a worker, which cannot wait for itself.
        pool.shutdown(wait=threading.get_ident() == owner, cancel_futures=True)
