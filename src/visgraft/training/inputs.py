"""The checked datasets of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from visgraft.config.schema import Config
from visgraft.core.errors import DataError, VisgraftError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.division import HeldOut
from visgraft.data.formats.format import as_read_before
from visgraft.data.open import open_splits
from visgraft.data.screening import Checked, Skipped, check_images
from visgraft.data.watched import Watched
from visgraft.runs.record import RunRecord
from visgraft.tasks.figures import Metric
from visgraft.tasks.own_code import OwnCode
from visgraft.tasks.table import task_named
from visgraft.tasks.task import Task

Value = TypeVar("Value")


@dataclass(frozen=True)
class Inputs:
    """The training and the validation data, and the user's `own` code.

    Attributes:
        is_divided: The run chose the validation images itself.
        epoch_length: After a change of the data, the number of training images that the run began with.
    """

    checked: tuple[Checked, Checked]
    is_divided: bool
    epoch_length: int | None = None
    own: OwnCode = field(default_factory=OwnCode)

    @cached_property
    def train(self) -> Watched:
        return Watched(self.checked[0])

    @cached_property
    def val(self) -> Watched:
        return Watched(self.checked[1])

    @property
    def skipped(self) -> list[Skipped]:
        return [each for split in self.checked for each in split.skipped]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"train": self.checked[0].fingerprint, "val": self.checked[1].fingerprint}

    @property
    def task(self) -> Task:
        """With the user's metrics."""
        task = task_named(self.train.task)
        return replace(task, metrics=(*task.metrics, *map(Metric, self.own.metrics)))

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
    inputs = Inputs((first, second), is_divided=isinstance(splits[1], HeldOut))
    expected, *others = world.gather(inputs.fingerprints)
    if unlike := [rank for rank, found in enumerate(others, 1) if found != expected]:
        raise DataError(f"rank {unlike[0]} finds other data than rank 0 does. Give every machine the same files.")
    return inputs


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
