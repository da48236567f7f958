"""Small models and photo sets for the tests of training. Runs name the models as "training_support:tiny"."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import ENVIRONMENT, Process
from ranks import finish_ranks, start_ranks
from safetensors.torch import load_file
from torch import nn

import visgraft
from visgraft.training.stepper import Stepper

COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 70), "red": (210, 50, 40)}


class Tiny(nn.Module):
    def __init__(self, num_classes=3, plain=False):
        super().__init__()
        norm = nn.Identity if plain else nn.BatchNorm2d
        self.layer1 = nn.Sequential(nn.Conv2d(3, 6, 3, 2), norm(6), nn.ReLU())
        self.layer10 = nn.Sequential(nn.Conv2d(6, 8, 3, 2), norm(8), nn.ReLU())
        self.dropout = nn.Dropout(0.0 if plain else 0.2)
        self.fc = nn.Linear(8, num_classes)

    def forward(self, images):
        return self.fc(self.dropout(self.layer10(self.layer1(images)).mean((2, 3))))


def tiny(num_classes=3, plain=False):
    return Tiny(num_classes, plain)


def draw_photos(folder, count, seed=0):
    """`count` noisy pictures of different sizes for each colour."""
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.normal(colour, 40, (*rng.integers(20, 40, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.{'jpg' if number % 2 else 'png'}")
    return folder


def settings(*overrides):
    """A run of 2 epochs; with 7 photos of each colour that is 6 steps, the last of each epoch being short."""
    basics = ["model.name=training_support:tiny", "model.pretrained=false", "image_size=16", "device=cpu"]
    return [*basics, "epochs=2", "batch_size=8", "seed=1", "optim.lr=0.02", *overrides]


def train(data, out, *overrides, **arguments):
    return visgraft.train(data, out=out, overrides=settings(*overrides), **arguments)


def command(*words, processes=1):
    launcher = ["torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m"]
    return [sys.executable, "-m", *(launcher if processes > 1 else []), "visgraft", *map(str, words)]


def train_command(data, out, *overrides, processes=1):
    sets = [word for override in settings(*overrides) for word in ("--set", override)]
    return command("train", data, "--out", out, *sets, processes=processes)


def environment(**more):
    return os.environ | ENVIRONMENT | more


def run(words, *, cold=False, **more):
    """Run a command to its end. One from `command` is a fork, and forked ranks stand in for its torchrun.

    Any other starts as a user's would. So does one that is `cold`, or has `more` variables, which imports may read.
    """
    words = list(map(str, words))
    size = next((int(word.partition("=")[2]) for word in words if word.startswith("--nproc-per-node=")), 1)
    start = command(processes=size)
    if cold or more or words[: len(start)] != start:
        return subprocess.run(words, env=environment(**more), capture_output=True, text=True, timeout=300, check=False)
    arguments = ["-m", "visgraft", *words[len(start) :]]
    ranks = start_ranks(size, *arguments, LOCAL_WORLD_SIZE=str(size)) if size > 1 else [Process(words)]
    statuses, outputs, notes = zip(*finish_ranks(ranks), strict=True)
    return subprocess.CompletedProcess(words, max(statuses, key=abs), "".join(outputs), "".join(notes))


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def same_weights(first, second):
    first, second = weights_of(first), weights_of(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def lines_of(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Crash(BaseException):
    pass


def train_until(step, *arguments, action=None, **keywords):
    """Crash, or do `action`, just before `step` (from 0) is taken."""
    take_step = Stepper.step

    def maybe_crash(self, current, *rest):
        if current == step and not action:
            raise Crash
        if current == step:
            action()
        return take_step(self, current, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises((Crash, KeyboardInterrupt, SystemExit)) as ended:
        patch.setattr(Stepper, "step", maybe_crash)
        train(*arguments, **keywords)
    return ended.value


def assert_same_run(first, second):
    for name in ("model.safetensors", "metrics.jsonl", "summary.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
