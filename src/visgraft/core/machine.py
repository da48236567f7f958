"""This process's share of its machine."""

import os

from visgraft.core.errors import RunError

_MOST_THREADS = 12


def processes_on_this_machine() -> int:
    """They share its cores, memory and disk. torchrun sets the variable."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def default_workers() -> int:
    """One thread for each core that falls to this process, up to 12."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // processes_on_this_machine(), 1), _MOST_THREADS)


def refuse_unjoined_tasks() -> None:
    """Raise if srun started this process as one of several that know nothing of each other."""
    variables = os.environ
    # A batch script and an interactive shell are one process, though they are told the tasks of the whole job.
    is_alone = variables.get("ENVIRONMENT") == "BATCH" or "SLURM_PROCID" not in variables
    name = "SLURM_STEP_NUM_TASKS" if is_alone or "SLURM_STEP_NUM_TASKS" in variables else "SLURM_NTASKS"
    if (
        variables.get(name, "") not in ("", "1")
        and not variables.get("WORLD_SIZE")
        and "SLURM_PTY_PORT" not in variables
    ):
        raise RunError(
            f"{name} is {variables[name]}, but nothing joins these tasks, so each would train alone. Let srun start "
            "torchrun, with --ntasks-per-node=1. If each task is a run of its own, set WORLD_SIZE=1."
        )
