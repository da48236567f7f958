"""This process's share of its machine."""

import os

_MOST_THREADS = 12


def processes_on_this_machine() -> int:
    """They share its cores, memory and disk. torchrun sets the variable."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def default_workers() -> int:
    """One thread for each core that falls to this process, up to 12."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // processes_on_this_machine(), 1), _MOST_THREADS)
