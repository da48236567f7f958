"""The checked datasets of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from visgraft.config.schema import Config
from visgraft.core.errors import DataError, VisgraftError
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import as_read_before
from visgraft.data.inventory import Inventory
from visgraft.data.leaks.known import KnownImages
from visgraft.data.open import Sources, read_sources
from visgraft.data.overlap import Overlap, find_overlap
from visgraft.data.screening import Checked, Findings, Skipped, check_images, examine
from visgraft.data.views import Subset
from visgraft.data.watched import Watched
from visgraft.runs.record import FORMAT_VERSION, RunRecord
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
        overlap: It takes images out of `val`, which `checked` and `counts` still have.
        version: That of the run.
    """

    checked: tuple[Checked, Checked]
    is_divided: bool
    epoch_length: int | None = None
    own: OwnCode = field(default_factory=OwnCode)
    overlap: Overlap = field(default_factory=Overlap)
    version: int = FORMAT_VERSION

    @cached_property
    def train(self) -> Watched:
        return Watched(self.checked[0])

    @cached_property
    def val(self) -> Watched:
        checked = self.checked[1]
        if len(left_out := self.overlap.left_out):
            kept = ~np.isin(np.arange(len(checked.dataset)), left_out)
            checked = replace(checked, dataset=Subset(checked.dataset, kept), found=checked.found.select(kept))
        val = Watched(checked)
        val.notes = [*val.notes, *self.overlap.notes]
        return val

    @property
    def trained_on(self) -> str | None:
        """For `ModelSpec.trained_on`. A run of version 1 ends with a model file of that version, which has none."""
        return self.overlap.known.as_text() if self.overlap.known and self.version > 1 else None

    def without_overlap(self, earlier: KnownImages, world: World, version: int = FORMAT_VERSION) -> Self:
        """`earlier` is what the model knows already. A run of version 1 goes on scoring all its validation images."""
        find = partial(find_overlap, *self.checked, earlier, is_divided=self.is_divided, may_leave_out=version > 1)
        return replace(self, overlap=world.on_main(find), version=version)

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
        return {"train": len(self.train), "val": len(self.checked[1].dataset)}

    @property
    def formats(self) -> dict[str, str]:
        return {"train": self.train.format, "val": self.val.format}


def open_inputs(
    data: Any, val: Any, config: Config, world: World, record: RunRecord | None = None, folder: Path | None = None
) -> Inputs:
    """Open and check the data on every rank, and make sure that they all see the same.

    With the `record` and `folder` of a run that is continued, the data is read and divided as that run did it.
    """
    opened: list[Sources] = []
    if record is None:  # Rank 0 goes first, since a first opening may write an index that the others then find.
        world.on_main(lambda: opened.append(_read(data, val, config, record)))
    sources = _on_every_rank(world, lambda: opened[0] if opened else _read(data, val, config, record))
    if len(set(world.gather(is_divided := sources.validation is None))) > 1:
        raise DataError("only some ranks find validation data. Give every machine the same files.")
    # The division needs the images, so the ranks share their reading before it, and the check takes it from there.
    found = _on_every_rank(world, lambda: examine(sources.training, config.workers, world)) if is_divided else None
    splits = _on_every_rank(world, lambda: sources.pair(config.data.val_fraction, found))
    check = partial(check_images, on_error=config.data.on_error, workers=config.workers, world=world)
    shares: list[Findings | None] = [None, None]
    if found and isinstance(splits[1], Subset):
        is_held = np.isin(np.arange(len(sources.training)), splits[1].indices)
        shares = [found.select(~is_held), found.select(is_held)]
    first, second = (_on_every_rank(world, partial(check, splits[side], found=shares[side])) for side in (0, 1))
    inputs = Inputs((first, second), is_divided)
    expected, *others = world.gather(inputs.fingerprints)
    if unlike := [rank for rank, found in enumerate(others, 1) if found != expected]:
        raise DataError(f"rank {unlike[0]} finds other data than rank 0 does. Give every machine the same files.")
    if found and record and folder and not _has_fingerprints(inputs, record):
        earlier = _as_listed(inputs, sources.training, found, world.on_main(lambda: _held_keys(folder)))
        return earlier if _has_fingerprints(earlier, record) else inputs
    return inputs


def _has_fingerprints(inputs: Inputs, record: RunRecord) -> bool:
    return all(record.fingerprints[split] == each for split, each in inputs.fingerprints.items())


def _held_keys(folder: Path) -> set[str]:
    return set(listed.val.keys) if (listed := Inventory.read(folder)) else set()


def _as_listed(inputs: Inputs, whole: Dataset, found: Findings, held: set[str]) -> Inputs:
    """The division that the run made. Another release of a decoder may see the near-copies a little otherwise."""
    if not (is_held := np.array([key in held for key in whole.key_list()])).any() or is_held.all():
        return inputs

    def side(fresh: Checked, chosen: NDArray[np.bool_]) -> Checked:
        chosen = chosen & (found.contents != 0)
        return replace(check_images(Subset(whole, chosen), found=found.select(chosen)), skipped=fresh.skipped)

    return replace(inputs, checked=(side(inputs.checked[0], ~is_held), side(inputs.checked[1], is_held)))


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


def _read(data: Any, val: Any, config: Config, record: RunRecord | None) -> Sources:
    options, val_options = config.data.columns(), None
    if record:
        options |= as_read_before(record.format_version, record.formats.get("train"))
        options["pixel_rules"] = record.pixel_rules
        val_options = as_read_before(record.format_version, record.formats.get("val"))
    return read_sources(data, val, config.task, val_options, options)
