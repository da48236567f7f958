"""What the benchmarks share. Import it before torch, NumPy or OpenCV, since it may hold them to one thread."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def use_one_thread():
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", NO_ALBUMENTATIONS_UPDATE="1")


def describe_machine(*packages):
    cpu = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpu.read_text()) if cpu.exists() else None
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", *packages))
    print(f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores; {versions}")


def medians(contenders, rounds):
    """The median seconds of each function, after one warm-up. They take turns, so that noise hits all alike."""
    times = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, function in contenders.items():
            started = time.perf_counter()
            function(turn)
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def show(title, seconds, peer, per=1):
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:44}{value / per * 1e3:9.2f} ms{seconds[peer] / value:8.2f}x {peer}")


def timed_process(*words, **environment):
    """Run Python with `words`. Returns its whole time in seconds, its peak memory in GB, and what it printed."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output
