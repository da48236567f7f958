"""The checked datasets of a run."""

from dataclasses import dataclass
from typing import Any

from visgraft.config.schema import Config
from visgraft.core.errors import DataError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import as_read_before
from visgraft.data.open import open_splits
from visgraft.data.screening import Skipped, fingerprint, screen
from visgraft.runs.record import RunRecord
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

    @property
    def formats(self) -> dict[str, str]:
        return {"train": self.train.format, "val": self.val.format}


def open_inputs(data: Any, val: Any, config: Config, world: World, record: RunRecord | None = None) -> Inputs:
    """Open and check the data on every rank, and make sure that they all see the same.

    With the `record` of a run that is continued, the data is read as that run read it.
    """
    opened: list[Inputs] = []
    # Rank 0 goes first: it reports any fault once, and those that share its cache need not read the images again.
    world.on_main(lambda: opened.append(_open(data, val, config, record)))
    inputs = opened[0] if opened else _open(data, val, config, record)
    expected, *others = world.gather(inputs.fingerprints)
    if unlike := [rank for rank, found in enumerate(others, 1) if found != expected]:
        raise DataError(f"rank {unlike[0]} finds other data than rank 0 does. Give every machine the same files.")
    return inputs


def _open(data: Any, val: Any, config: Config, record: RunRecord | None) -> Inputs:
    settings = config.data
    options = settings.columns()
    if record:
        options |= as_read_before(record.format_version, record.formats.get("train"))
        options["pixel_rules"] = record.pixel_rules
        options["val_options"] = as_read_before(record.format_version, record.formats.get("val"))
    splits = open_splits(data, val, task=config.task, val_fraction=settings.val_fraction, **options)
    (train, skipped), (val, more) = (screen(split, settings.on_error, workers=config.workers) for split in splits)
    return Inputs(train, val, skipped + more, {"train": fingerprint(train), "val": fingerprint(val)})
