"""Tiny stand-ins for pretrained models, data for each task, and ways to steer a ladder through its stages."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from table_support import write_table
from training_support import Crash

import visgraft
from visgraft.runs.run import Run
from visgraft.training.ladder import climb, heads
from visgraft.training.ladder.rules import Standing
from visgraft.training.train import write_results

TASKS = ["classify", "multilabel", "regress"]
MODELS = {
    "test_vit": {"depth": 4, "embed_dim": 16, "patch_size": 4, "drop_path_rate": 0.1},
    "test_resnet": {"channels": [8, 8, 8, 16], "stem_width": 8},
}
EVERY_STAGE = ["stages=[head, last_blocks, resolution, all_layers]", "epochs=1"]
TWO_STAGES = ["stages=[head, last_blocks]", "epochs=1", "model.own_head=true"]
ONE_SIZE = [*TWO_STAGES, "stages=[head, last_blocks, all_layers]"]
_WRITING = "visgraft.training.train.write_results"


def draw(folder, task="classify", images=120, side=32, noise=0.0, seed=0):
    """Pictures of one colour each, of which a quarter is for validation. Their channels' levels give the truth.

    `noise` is how far the colours stray from the levels.
    """
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(images):
        levels = np.eye(3)[number % 3] if task == "classify" else rng.random(3)
        levels = levels.round() if task == "multilabel" else levels
        colour = 60 + 130 * rng.normal(levels, noise)
        pixels = rng.normal(colour, 25, (side, side, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        truth = {"classify": ["rgb"[number % 3]], "multilabel": levels.astype(int), "regress": 100 * levels[:2]}[task]
        rows.append([f"{number}.png", "val" if number % 4 == 3 else "train", *truth])
    columns = {"classify": ["label"], "multilabel": ["red", "green", "blue"], "regress": ["heat", "damp"]}[task]
    return write_table(folder / "labels.csv", ["image", "split", *columns], rows)


def save_weights(path, model="test_vit"):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sized = {"img_size": 16} if model == "test_vit" else {"zero_init_last": False}
        save_file(timm.create_model(model, num_classes=0, **MODELS[model], **sized).state_dict(), path)
    return path


@dataclass(frozen=True)
class Job:
    data: Path
    weights: Path
    model: str = "test_vit"
    more: tuple = ()

    @property
    def settings(self):
        model = [f"model.name={self.model}", f"model.options={json.dumps(MODELS[self.model])}"]
        basics = [f"model.weights={self.weights}", "image_size=16", "device=cpu", "precision=fp32", "seed=1"]
        return [*model, *basics, "workers=0", "model.check=false", *self.more]

    def but(self, *more, **fields):
        return replace(self, more=(*self.more, *more), **fields)

    def train(self, out, **arguments):
        return visgraft.train(self.data, out=out, overrides=self.settings, **arguments)


@contextmanager
def steered(keeps=lambda stage, side: True, pools=False):
    """Every stage that can run does, and a higher resolution pays. `keeps` says which tuned models are better."""
    judged = climb.Ladder._judged

    def objection(standing, stage):
        return "no larger input" if stage == "resolution" and not standing.has_larger_images else None

    def verdict(ladder, trial, *rest):
        return replace(judged(ladder, trial, *rest), is_kept=keeps(trial.stage, trial.size[0]), shift=0.1)

    with (
        patch.object(Standing, "objection", objection),
        patch.object(climb.Ladder, "_judged", verdict),
        patch.object(climb, "is_better", lambda *_: True),
        patch.object(climb.Ladder, "_is_spoilt", lambda *_: False),
        patch.object(heads, "is_better", lambda *_: pools),
        patch.object(heads, "_FEWEST_TO_CHOOSE", 0),
    ):
        yield


@contextmanager
def crashing_after(saves):
    """The run goes on until it would save once more, or write its results. Gives a list that tells if it crashed."""
    save, taken, crashed = Run.save, count(1), []

    def counted(function):
        def call(*arguments, **keywords):
            if next(taken) > saves:
                raise Crash
            return function(*arguments, **keywords)

        return call

    with patch.object(Run, "save", counted(save)), patch(_WRITING, counted(write_results)):
        try:
            yield crashed
        except Crash:
            crashed.append(True)


def train_in_pieces(job, out, between=lambda: None, **arguments):
    """Continues from each checkpoint in turn, losing all the work up to the next. Returns the number of crashes."""
    for crashes in range(20):
        with crashing_after(1) as crashed:
            job.train(out, **arguments)
        if not crashed:
            return crashes
        between()
    raise AssertionError("the run makes no progress")


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def climbed(folder):
    """Each stage that ran, with the side of its input."""
    return [(each["stage"], each["image_size"][0]) for each in summary_of(folder)["stages"]]
