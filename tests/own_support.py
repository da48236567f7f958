"""A user's own module, loss, metric and observer for each task."""

import numpy as np
import torch
import torch.nn.functional as F
from dense_support import draw_masks
from detection_support import draw_scenes
from ladder_support import draw
from torch import nn
from training_support import Tiny

import visgraft

TASKS = ["classify", "multilabel", "regress", "detect", "segment"]
SETTINGS = ["image_size=32", "device=cpu", "precision=fp32", "seed=1", "workers=0", "epochs=2", "batch_size=6"]


def draw_for(task, folder):
    """Each has 18 images or so for training, which makes 3 steps an epoch."""
    if task in ("detect", "segment"):
        return (draw_scenes if task == "detect" else draw_masks)(folder, 22)
    return draw(folder, task, images=24)


def module_for(task, data, seed=0):
    torch.manual_seed(seed)
    count = len(visgraft.open_dataset(data, task=task).classes)
    if task != "segment":
        return Tiny(count)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, count, 1))


LOSSES = {
    "classify": lambda outputs, batch: F.multi_margin_loss(outputs, batch.labels),
    "multilabel": lambda outputs, batch: F.mse_loss(outputs.sigmoid(), batch.labels),
    "regress": lambda outputs, batch: F.l1_loss(outputs, batch.labels),
    "detect": lambda outputs, batch: outputs.loss + outputs.scores.mean(),
    "segment": lambda outputs, batch: F.cross_entropy(outputs, batch.class_maps, ignore_index=-1),
}


def _pixels_right(predicted, truth):
    found, wanted = (np.concatenate([each.ravel() for each in maps]) for maps in (predicted, truth))
    return (found == wanted)[wanted >= 0].mean()


METRICS = {
    "classify": lambda predicted, truth: (predicted == truth).mean(),
    "multilabel": lambda predicted, truth: np.abs(predicted - truth).mean(),
    "regress": lambda predicted, truth: np.abs(predicted - truth).mean(),
    "detect": lambda predicted, truth: sum(len(each["boxes"]) for each in truth),
    "segment": _pixels_right,
}


def train_own(task, data, out, *overrides, **own):
    """With all four of a user's objects, but for those that are given."""
    usual = {"model": module_for(task, data), "loss": LOSSES[task], "metrics": {"mine": METRICS[task]}}
    arguments = usual | {"observe": lambda record: None} | own
    return visgraft.train(data, out=out, task=task, overrides=[*SETTINGS, *overrides], **arguments)


def failing(function, when):
    """`function`, but for an error in the calls for which `when(count, *arguments)` holds."""
    calls = []

    def fragile(*arguments):
        calls.append(1)
        if when(len(calls), *arguments):
            raise KeyError("my own mistake")
        return function(*arguments)

    return fragile
