"""Kills `visgraft train` at seeded random moments, and checks that it ends bit-identical to an unbroken run.

python benchmarks/kill_sweep.py [--kills 20] [--processes 2] [--seed 0]

The run has random augmentation, dropout, BatchNorm, EMA, accumulation and an unfreeze half way. Each restart has
another worker count. Every other kill waits until a checkpoint is being written.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

STEPS_AN_EPOCH = 10


def command(out, options, workers):
    launcher = ["torch.distributed.run", f"--nproc-per-node={options.processes}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m"]
    settings = [
        "model.pretrained=false", "model.options.drop_rate=0.1", "checkpoint.every_steps=3", "optim.ema=0.99",
        "optim.accumulate=2", "final_model=last", "validate_every=4",
        f"model.unfreeze=[{{epoch: {options.kills // 2}}}]",
        "augment=[RandomResizedCrop, HorizontalFlip, RandAugment]",
    ]  # fmt: skip
    return [
        sys.executable, "-m", *(launcher if options.processes > 1 else []), "visgraft", "train", "demo",
        "--model", "test_resnet", "--image-size", "32", "--epochs", str(options.kills), "--batch-size", "32",
        "--seed", "7", "--freeze", "layer1", "--workers", str(workers), "--out", str(out),
        *(word for setting in settings for word in ("--set", setting)),
    ]  # fmt: skip


def start(words):
    return subprocess.Popen(words, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL)


def logged_steps(out):
    with suppress(FileNotFoundError):
        return (out / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def unfinished_saves(out):
    return set(out.glob("checkpoints/.*.partial"))


def kill_after(job, out, step, delay, during_save):
    """Returns whether the kill left a checkpoint half written."""
    leftovers = unfinished_saves(out)
    while logged_steps(out) < step and job.poll() is None:
        time.sleep(0.002)
    if job.poll() is not None:
        raise SystemExit(f"the run ended with status {job.returncode} before step {step}")
    family = [*psutil.Process(job.pid).children(recursive=True), job]
    time.sleep(delay)
    while during_save and not unfinished_saves(out) - leftovers and job.poll() is None:
        pass
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    return bool(unfinished_saves(out) - leftovers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        if start(command(unbroken, options, 2)).wait():
            raise SystemExit("the unbroken run failed")
        mid_save = 0
        for kill in range(options.kills):
            step = max(logged_steps(broken) + 1, kill * (STEPS_AN_EPOCH - 1) + rng.randint(1, STEPS_AN_EPOCH - 1))
            job = start(command(broken, options, kill % 4))
            mid_save += kill_after(job, broken, step, rng.uniform(0, 0.03), during_save=kill % 2)
            if (broken / "summary.json").exists():
                raise SystemExit(f"the run finished before kill {kill + 1}")
        if start(command(broken, options, 1)).wait():
            raise SystemExit("the last restart failed")
        names = ("model.safetensors", "metrics.jsonl")
        different = [name for name in names if (broken / name).read_bytes() != (unbroken / name).read_bytes()]
    print(f"{options.processes} process(es), {options.kills} kills, {mid_save} of them during a save: ", end="")
    print(f"{' and '.join(different)} DIFFER" if different else "weights and metrics are bit-identical")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
