"""Kills `visgraft train` at seeded random moments, and checks that it ends bit-identical to an unbroken run.

python benchmarks/kill_sweep.py [--kills 200] [--tasks classify detect] [--processes 1 2] [--empty-caches 2] [--seed 0]

The kills are shared among one run for each task and process count. A run has random augmentation, EMA, accumulation
and an unfreeze half way, and each restart has another worker count. A kill is SIGKILL, SIGTERM or SIGHUP, to all
ranks or to one. It comes during the start, after new steps, during a save, or while the results are written.
SIGTERM and SIGHUP must lose no step. The task `ladder` is a classifier that is made to run and keep every stage.

To be cheap, each process is a fork of this one, which has imported the libraries but has not run them. It gets the
variables that torchrun would give it. The kernels are compiled once at the start, and once for each emptied cache.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, VAL_IMAGES, BATCH = 20, 6, 4
STEPS_AN_EPOCH = IMAGES // BATCH
STEPS_A_KILL = 6
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
COMPARED = ("model.safetensors", "metrics.jsonl", "summary.json")
PATIENCE_SECONDS = 900

RESNET = {"name": "test_resnet", "options": {"drop_rate": 0.1}, "freeze": ["layer1"]}
BACKBONE = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
DETR = {
    "name": "transformers/detr",
    "freeze": ["backbone"],
    "options": {
        "backbone_config": BACKBONE | {"out_features": ["stage1"]}, "num_queries": 4, "d_model": 8,
        "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8,
        "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    },
}  # fmt: skip
# Each task's model, its ops, and the columns of its table for an image that is bright in some channels.
TASKS = {
    "classify": (
        RESNET | {"fit_head": True}, ["RandomResizedCrop", "HorizontalFlip", "RandAugment"],
        lambda bright: {"label": f"class{bright.sum() % 3}"},
    ),
    "ladder": (
        {"name": "test_resnet", "options": {"drop_rate": 0.1}, "batchnorm": "hold"}, None,
        lambda bright: {"label": f"class{bright.sum() % 3}"},
    ),
    "multilabel": (
        RESNET, ["RandomResizedCrop", "HorizontalFlip"],
        lambda bright: dict(zip(("red", "green", "blue"), bright, strict=True)),
    ),
    "regress": (
        RESNET | {"fit_head": True}, ["HorizontalFlip", {"name": "ColorJitter", "contrast": 0.4}],
        lambda bright: {"value": bright @ (1.5, 2.25, 4.125)},
    ),
    "detect": (
        DETR, ["HorizontalFlip"],
        lambda bright: {"xmin": 4, "ymin": 4 + 8 * bright[1], "xmax": 24, "ymax": 28, "class": f"class{bright[0]}"},
    ),
}  # fmt: skip


def draw_data(folder):
    """A folder of noisy pictures, with a table for each task."""
    rng, rows = np.random.default_rng(0), {task: [] for task in TASKS}
    for number in range(IMAGES + VAL_IMAGES):
        bright = np.array([number >> bit & 1 for bit in range(3)])
        pixels = rng.normal(60 + 120 * bright, 30, (*rng.integers(32, 48, 2), 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
        for task, (*_, columns) in TASKS.items():
            rows[task].append(
                {"image": f"{number}.jpg", "split": "train" if number < IMAGES else "val"} | columns(bright)
            )
    for task, table in rows.items():
        lines = [table[0], *(row.values() for row in table)]
        (folder / f"{task}.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def write_config(folder, task, epochs):
    model, augment, _ = TASKS[task]
    config = {
        "task": task, "data": {"path": str(folder / f"{task}.csv")}, "epochs": epochs, "batch_size": BATCH,
        "image_size": 32, "seed": 7, "device": "cpu", "validate_every": 2, "augment": augment,
        "model": model | {"pretrained": False, "unfreeze": [{"epoch": epochs // 2}]},
        "optim": {"ema": 0.9, "accumulate": 2}, "checkpoint": {"every_steps": 3},
    }  # fmt: skip
    if task == "ladder":
        # Three stages without the held-out images, and a short one with them, take about as many steps.
        config |= {"task": "classify", "image_size": 16, "epochs": -(-epochs * STEPS_AN_EPOCH // 12)}
        config |= {
            "stages": ["head", "last_blocks", "resolution", "all_layers"],
            "model": model | {"pretrained": False},
        }
    (path := folder / f"{task}.json").write_text(json.dumps(config))
    return path


def preload(tasks):
    """All that a start would spend on imports. It must leave no thread behind, and load no kernel of ours."""
    import numba

    names = ["visgraft.cli.app", "visgraft.training.train", "timm", "torch._dynamo"]
    names += ["transformers.models.detr.modeling_detr", "pycocotools.cocoeval", "scipy.optimize"] * ("detect" in tasks)
    for name in names:
        import_module(name)
    climb = import_module("visgraft.training.ladder.climb")
    climb.Standing.objection, climb.is_better = lambda *_: None, lambda *_: True
    numba.njit(lambda: 0)()
    gc.freeze()


def be_a_rank(words, variables, log):
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # In case the sweep runs under nohup.
    os.environ.update(variables)
    sys.argv = ["visgraft", *words]
    import_module("visgraft.cli.app").main()


class Job:
    """One start of the command."""

    def __init__(self, config, out, processes, workers):
        self.out, self.log = out, out.with_suffix(".log")
        self.log.write_text("")
        self.started, self.first_steps, self.old_drafts = time.monotonic(), self.steps(), self.drafts()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
        words = ["train", "--config", str(config), "--out", str(out), "--workers", str(workers)]
        self.ranks = [
            multiprocessing.get_context("fork").Process(
                target=be_a_rank, args=(words, shared | {"RANK": rank, "LOCAL_RANK": rank}, self.log), daemon=True
            )
            for rank in map(str, range(processes))
        ]
        for rank in self.ranks:
            rank.start()

    def steps(self):
        with suppress(FileNotFoundError, IndexError, ValueError):
            return json.loads((self.out / "metrics.jsonl").read_bytes().split(b"\n")[-2])["step"]
        return 0

    def saved_step(self):
        return max((int(path.stem[5:]) for path in self.out.glob("checkpoints/step-*.safetensors")), default=None)

    def drafts(self):
        return {*self.out.glob(".*.partial"), *self.out.glob("checkpoints/.*.partial")}

    def is_writing(self, prefix=""):
        return any(path.name.startswith(f".{prefix}") for path in self.drafts() - self.old_drafts)

    def wait_for(self, condition, pause=0.005):
        """Or until a rank ends."""
        while not condition() and all(rank.exitcode is None for rank in self.ranks):
            if time.monotonic() - self.started > PATIENCE_SECONDS:
                self.fail("the run hangs")
            time.sleep(pause)

    def send(self, number, ranks):
        for rank in ranks:
            if rank.exitcode is None:
                os.kill(rank.pid, number)

    def end(self):
        """The ranks' statuses. As under torchrun, the others do not outlive one that was killed."""
        self.wait_for(lambda: False, 0.02)
        if any((rank.exitcode or 0) < 0 for rank in self.ranks):
            self.send(signal.SIGKILL, self.ranks)
        for rank in self.ranks:
            rank.join(PATIENCE_SECONDS)
        return [rank.exitcode for rank in self.ranks]

    def finish(self):
        if (statuses := self.end()) != [0] * len(statuses):
            self.fail(f"the run ended with {statuses}")

    def fail(self, reason):
        self.send(signal.SIGKILL, self.ranks)
        raise SystemExit(f"{self.out.name}: {reason}. Its output:\n{self.log.read_text()}")


def strike(job, moment, step, start_seconds, rng, tally):
    """Kill `job` at the `moment`, once it has logged `step`. False if it had finished by then."""
    if moment == "start":
        due = job.started + rng.uniform(0.02, start_seconds)
        job.wait_for(lambda: time.monotonic() > due or job.steps() > job.first_steps)
    elif moment == "finish":
        file = rng.choice(["model", "report", "step", "summary"])
        job.wait_for(lambda: (job.out / "model.safetensors").exists() or job.is_writing("model"), 0.0005)
        job.wait_for(lambda: job.is_writing(file), 0.0005)
    else:
        job.wait_for(lambda: job.steps() >= max(step, job.first_steps + 1))
        time.sleep(rng.uniform(0, 0.02))
        job.wait_for(lambda: moment != "save" or job.is_writing("step"), 0.0005)
    number = rng.choice(SIGNALS)
    job.send(number, rng.choice([job.ranks, [rng.choice(job.ranks)]]))
    statuses = job.end()
    if (job.out / "summary.json").exists():
        return False
    if min(statuses) >= 0:
        if not set(statuses) <= {128 + number, 128 + signal.SIGTERM}:
            job.fail(f"after {number.name} the run ended with {statuses}")
        if (job.saved_step() or 0) != job.steps():
            job.fail(f"{number.name} came after step {job.steps()}, but step {job.saved_step()} is the last saved")
    elif moment in ("step", "save") and number != signal.SIGKILL and job.saved_step() != job.steps():
        job.fail(f"{number.name} ended the run without a save")
    tally.update([number.name, moment, *["left a file half written"] * job.is_writing()])
    return True


def sweep(data, task, processes, kills, empties_cache, rng, tally):
    """One run that is killed `kills` times. Returns the files that differ from those of an unbroken run."""
    # About every eighth kill comes while the run finishes.
    ending = round(kills / 8 + rng.uniform(-0.5, 0.5))
    moments = [rng.choice(["step", "step", "save", "save", "start"]) for _ in range(kills - ending)]
    epochs = 2 + -(-STEPS_A_KILL * len(moments) // STEPS_AN_EPOCH)
    config, unbroken, broken, spare = (
        write_config(data, task, epochs),
        *(data.parent / f"{task}-{processes}-{name}" for name in ("unbroken", "broken", "spare")),
    )
    job = Job(config, unbroken, processes, 1)
    job.wait_for(job.steps)
    start_seconds = min(time.monotonic() - job.started, 3.0)
    job.finish()

    plan, misses = [*moments, *["finish"] * ending], 0
    broken.mkdir()
    for index, moment in enumerate(plan):
        if empties_cache and index == len(moments) // 2:
            shutil.rmtree(os.environ["NUMBA_CACHE_DIR"])
            tally["emptied the kernel cache"] += 1
            moment = "step"
        shutil.rmtree(spare, ignore_errors=True)
        shutil.copytree(broken, spare)
        step = STEPS_A_KILL * index + rng.randint(1, STEPS_A_KILL)
        while not strike(Job(config, broken, processes, index % 4), moment, step, start_seconds, rng, tally):
            # The run got away. Its results count too, and the kill is tried again from where it was.
            if different := differences(broken, unbroken):
                return different
            shutil.rmtree(broken)
            shutil.copytree(spare, broken)
            misses += 1
            moment = "start" if misses % 3 == 0 else moment
    Job(config, broken, processes, 2).finish()
    return differences(broken, unbroken) + [path.name for path in broken.rglob("*.partial")]


def differences(first, second):
    return [name for name in COMPARED if (first / name).read_bytes() != (second / name).read_bytes()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--processes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--empty-caches", type=int, default=2, help="in how many runs the kernel cache is emptied")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, tally, failures = random.Random(options.seed), Counter(), 0
    runs = list(product(options.tasks, options.processes))[: options.kills]
    emptied = rng.sample(runs, min(options.empty_caches, len(runs)))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            OMP_NUM_THREADS="1", NUMBA_CACHE_DIR=f"{scratch}/kernels", VISGRAFT_CACHE=f"{scratch}/cache",
            CUDA_VISIBLE_DEVICES="",
        )  # fmt: skip
        (data := Path(scratch, "data")).mkdir()
        draw_data(data)
        preload(options.tasks)
        for index, (task, processes) in enumerate(runs):
            kills = len(range(index, options.kills, len(runs)))
            different = sweep(data, task, processes, kills, (task, processes) in emptied, rng, tally)
            verdict = f"{', '.join(different)} DIFFER" if different else "bit-identical"
            print(f"{task}, {processes} process(es), {kills} kills: {verdict}", flush=True)
            failures += bool(different)
    print("; ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"{sum(os.times()[:4]):.0f} CPU seconds")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
