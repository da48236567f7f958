"""The checked datasets of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from visgraft.config.schema import Config
from visgraft.core.errors import DataError, VisgraftError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import as_read_before
from visgraft.data.open import open_splits
from visgraft.data.screening import Skipped, check_images
from visgraft.runs.record import RunRecord
from visgraft.tasks.table import task_named
from visgraft.tasks.task import Task

Value = TypeVar("Value")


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
    opened: list[tuple[Dataset, Dataset]] = []
    if record is None:  # Rank 0 goes first, since a first opening may write an index that the others then find.
        world.on_main(lambda: opened.append(_open(data, val, config, record)))
    splits = _on_every_rank(world, lambda: opened[0] if opened else _open(data, val, config, record))
    check = partial(check_images, on_error=config.data.on_error, workers=config.workers, world=world)
    first, second = (_on_every_rank(world, partial(check, split)) for split in splits)
    fingerprints = {"train": first.fingerprint, "val": second.fingerprint}
    expected, *others = world.gather(fingerprints)
    if unlike := [rank for rank, found in enumerate(others, 1) if found != expected]:
        raise DataError(f"rank {unlike[0]} finds other data than rank 0 does. Give every machine the same files.")
    return Inputs(first.dataset, second.dataset, first.skipped + second.skipped, fingerprints)


def _on_every_rank(world: World, work: Callable[[], Value]) -> Value:
    """If it fails on one rank, all raise that error, and none is left waiting."""
    try:
        result = work()
    except VisgraftError as error:
        world.gather(str(error))
        raise
    for rank, message in enumerate(world.gather("")):
        if message:
            raise DataError(f"on rank {rank}: {message}")
    return result


def _open(data: Any, val: Any, config: Config, record: RunRecord | None) -> tuple[Dataset, Dataset]:
    settings = config.data
    options = settings.columns()
    if record:
        options |= as_read_before(record.format_version, record.formats.get("train"))
        options["pixel_rules"] = record.pixel_rules
        options["val_options"] = as_read_before(record.format_version, record.formats.get("val"))
    return open_splits(data, val, task=config.task, val_fraction=settings.val_fraction, **options)
