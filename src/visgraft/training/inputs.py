"""The checked datasets of a run."""

from dataclasses import dataclass
from typing import Any

from visgraft.config.schema import Config
from visgraft.core.errors import DataError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.open import open_splits
from visgraft.data.screening import Skipped, fingerprint, screen
from visgraft.tasks.table import task_named
from visgraft.tasks.task import Task


@dataclass(frozen=True)
class Inputs:
    train: Dataset
    val: Dataset
    skipped: list[Skipped]
    fingerprints: dict[str, str]

    @property
    def task(self) -> Task:
        return task_named(self.train.task)

    @property
    def counts(self) -> dict[str, int]:
        return {"train": len(self.train), "val": len(self.val)}


def open_inputs(data: Any, val: Any, config: Config, world: World) -> Inputs:
    """Open and check the data on every rank, and make sure that they all see the same."""
    opened: list[Inputs] = []
    # Rank 0 goes first: it reports any fault once, and those that share its cache need not read the images again.
    world.on_main(lambda: opened.append(_open(data, val, config)))
    inputs = opened[0] if opened else _open(data, val, config)
    expected, *others = world.gather(inputs.fingerprints)
    if unlike := [rank for rank, found in enumerate(others, 1) if found != expected]:
        raise DataError(f"rank {unlike[0]} finds other data than rank 0 does. Give every machine the same files.")
    return inputs


def _open(data: Any, val: Any, config: Config) -> Inputs:
    settings = config.data
    splits = open_splits(data, val, task=config.task, val_fraction=settings.val_fraction, **settings.columns())
    (train, skipped), (val, more) = (screen(split, settings.on_error, workers=config.workers) for split in splits)
    return Inputs(train, val, skipped + more, {"train": fingerprint(train), "val": fingerprint(val)})
