"""Runs a script on several ranks, with the environment that torchrun gives them."""

import socket
import sys

from processes import Process

_RESERVED = []


def free_port():
    """A port for a server of the test's own. It stays bound, so that no test in another process is given it too."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _RESERVED.append(holder)
    return holder.getsockname()[1]


def start_ranks(size, *arguments, **variables):
    """Nothing watches over the ranks here, as on separate machines: each has to end by itself."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    shared |= {"CUDA_VISIBLE_DEVICES": ""} | variables
    return [
        Process([sys.executable, *arguments], RANK=rank, LOCAL_RANK=rank, **shared) for rank in map(str, range(size))
    ]


def finish_ranks(processes):
    """Each rank's (exit status, standard output, standard error)."""
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
        return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]
    finally:
        for process in processes:
            process.kill()
