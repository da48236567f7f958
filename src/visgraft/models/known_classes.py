"""Going on from a model of ours that gives a row of scores: the classes that it knows keep their rows, by name."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from visgraft.core.console import log
from visgraft.models.blueprint import Blueprint
from visgraft.models.detector_head import kept_rows, with_new_classes
from visgraft.models.head import head_names
from visgraft.models.spec import ModelSpec
from visgraft.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class KnownClasses:
    """`rows` has, for each class, its row in the `earlier` model, or None if it is new."""

    earlier: ModelSpec
    rows: list[int | None]

    @property
    def dropped(self) -> list[str]:
        kept = set(self.rows)
        return [name for row, name in enumerate(self.earlier.classes) if row not in kept]


def keep_known_rows(module: nn.Module, blueprint: Blueprint, classes: Sequence[str], task: str) -> KnownClasses | None:
    """Copies them into the head of `module`. None if there are none, or the head now reads other features."""
    checkpoint = blueprint.weights
    if not isinstance(checkpoint, Checkpoint):
        return None
    earlier = ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name)
    rows = kept_rows(earlier.classes, classes) if earlier and earlier.task == task else []
    if earlier is None or rows.count(None) == len(rows):
        return None
    heads, stored = tuple(f"{name}." for name in head_names(module)), checkpoint.tensors
    own = {name: value for name, value in module.named_parameters() if name.startswith(heads)}
    if not own or any(name not in stored or stored[name].shape[1:] != each.shape[1:] for name, each in own.items()):
        log.warning("the head now reads other features than that of %s, so no class keeps its row.", checkpoint.name)
        return None
    made = with_new_classes({name: stored[name] for name in own}, own, rows)
    with torch.no_grad():
        for name, parameter in own.items():
            parameter.copy_(made[name])
    return KnownClasses(earlier, rows)
