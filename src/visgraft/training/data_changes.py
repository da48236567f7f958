"""Data that has changed since its run began: refused by name, or accepted and recorded."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import DataError, RunError, first_few
from visgraft.core.files import write_json
from visgraft.core.world import World
from visgraft.data.inventory import NEITHER, Inventory, Listing, Sides, listed_fingerprints, regrouped
from visgraft.data.watched import DataChangedError, Watched
from visgraft.runs.record import RunRecord
from visgraft.training.inputs import Inputs
from visgraft.training.plan import OtherInputsError

Item = TypeVar("Item")

FILE_NAME = "data_changes.json"
_MOST_NAMED = 100
_WORDS = {"train": "training", "val": "validation"}


@dataclass(frozen=True)
class DataHistory:
    """What a run has trained on.

    Attributes:
        accepted: The changes so far, as the folder lists them.
        pending: One that this start accepts, which lacks its step.
    """

    accepted: tuple[dict[str, Any], ...] = ()
    pending: dict[str, Any] | None = None

    @property
    def has_changed(self) -> bool:
        return bool(self.accepted or self.pending)

    def write(self, folder: Path, inputs: Inputs, step: int) -> None:
        """Call it on rank 0, once the run stands at `step`. A kill between the two files is mended by the next call."""
        if self.pending:
            write_json(folder / FILE_NAME, [*self.accepted, {"step": step, **self.pending}])
        if listed_fingerprints(folder) != inputs.fingerprints:
            _inventory(inputs, Inventory.read(folder) if self.has_changed else None).write(folder)


def reconcile(
    inputs: Inputs, record: RunRecord, folder: Path, world: World, *, accepts: bool, is_finished: bool
) -> tuple[Inputs, DataHistory]:
    """The data to go on with. Raises if it has changed, unless the user `accepts` that. Nothing is written."""
    sides, history = world.on_main(lambda: _compare(inputs, record, folder, accepts, is_finished))
    if not history.has_changed:
        return inputs, history
    # The epochs keep their length, so that steps, rates and unfreezing stay as they were planned.
    return replace(_with_sides(inputs, sides), epoch_length=record.counts["train"]), history


def unchanged_batches(
    batches: Iterator[Item], steps: range, val: object, world: World, save: Callable[[int], object]
) -> Iterator[Item]:
    """The batches of the `steps` that end an epoch. Where a rank finds a changed image, all `save` and raise.

    The validation images are looked at before the last step, since there is no saving in the middle of a validation.
    """
    for step in steps:
        failure = None
        try:
            batch = next(batches)
            if step == steps[-1] and isinstance(val, Watched):
                val.require_unchanged(world.rank, world.size)
        except DataChangedError as error:
            failure = str(error)
        if world.any(failure):
            shared = DataChangedError(next(filter(None, world.gather(failure))))
            shared.is_shared = True
            save(step)
            raise shared
        yield batch


def _compare(
    inputs: Inputs, record: RunRecord, folder: Path, accepts: bool, is_finished: bool
) -> tuple[Sides | None, DataHistory]:
    accepted = _read_accepted(folder)
    last = accepted[-1] if accepted else vars(record)
    others = [split for split, found in inputs.fingerprints.items() if found != last["fingerprints"][split]]
    if not others and not accepted:
        return None, DataHistory()
    before = Inventory.read(folder)
    sides = None if before is None else before.sides(*inputs.checked, is_divided=inputs.is_divided)
    if not others:
        if before is None and inputs.is_divided:
            log.warning("the run's list of images is lost, so a few may have changed sides for the validation.")
        return sides, DataHistory(accepted)

    now = _with_sides(inputs, sides)
    found = {} if before is None else _differences(before, now)
    others = [split for split in found if any(found[split].values())] or others
    change = _in_words(others, last["counts"], now.counts, found)
    if before is not None and (old := list(before.classes)) != (new := inputs.train.classes):
        names = first_few(sorted(set(old) ^ set(new))) or "their order"
        raise _refusal(folder, f"{change} So have its classes ({names}), to which the model is tied.", False)
    if not accepts:
        raise _refusal(folder, change, not is_finished)
    if is_finished:
        return None, DataHistory()
    if not all(now.counts.values()):
        raise DataError(f"{change} That leaves no images for training or for validation. Put some of them back.")
    log.warning("%s The run goes on with that.", change)
    _warn_of_moves(before, inputs, now, sides, len(others))
    listed = {
        split: {kind: {"count": len(keys), "first": keys[:_MOST_NAMED]} for kind, keys in each.items()}
        for split, each in found.items()
    }
    return sides, DataHistory(accepted, {"fingerprints": inputs.fingerprints, "counts": now.counts, **listed})


def _read_accepted(folder: Path) -> tuple[dict[str, Any], ...]:
    path = folder / FILE_NAME
    try:
        changes = tuple(json.loads(path.read_text(encoding="utf-8", errors="surrogateescape")))
        if any(_WORDS.keys() - each[name].keys() for each in changes for name in ("fingerprints", "counts")):
            raise ValueError("an entry lacks a split")
    except FileNotFoundError:
        return ()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"cannot read {path}: {error}. Restore it, or delete it and accept the change again.") from error
    return changes


def _with_sides(inputs: Inputs, sides: Sides | None) -> Inputs:
    return inputs if sides is None else replace(inputs, checked=regrouped(*inputs.checked, sides))


def _inventory(inputs: Inputs, before: Inventory | None) -> Inventory:
    train, val = inputs.checked
    listings = Listing.of(train, before.train if before else None), Listing.of(val, before.val if before else None)
    return Inventory(inputs.fingerprints, inputs.train.classes, *listings, inputs.overlap.known.as_text())


def _differences(before: Inventory, inputs: Inputs) -> dict[str, dict[str, list[str]]]:
    now = _inventory(inputs, None)
    return {"train": now.train.differences(before.train), "val": now.val.differences(before.val)}


def _in_words(
    splits: list[str], then: Mapping[str, int], now: Mapping[str, int], found: Mapping[str, Mapping[str, list[str]]]
) -> str:
    parts = []
    for split in splits:
        how = [f"it had {then[split]} images and now has {now[split]}"] * (then[split] != now[split])
        how += [f"{kind}: {first_few(keys)}" for kind, keys in found.get(split, {}).items() if keys]
        unnamed = "an image's place or the order differs" if found else "an image, name or label differs"
        parts.append(f"the {_WORDS[split]} data has changed ({'; '.join(how) or unnamed})")
    return f"{', and '.join(parts)}."


def _refusal(folder: Path, change: str, can_accept: bool) -> OtherInputsError:
    accept = ", --set data.on_change=accept to go on with the data as it is" * can_accept
    return OtherInputsError(
        f"{folder} holds a run, but {change} Nothing was changed. "
        f"Use the originals to continue it{accept}, or another --out to start a new run."
    )


def _warn_of_moves(before: Inventory | None, found: Inputs, now: Inputs, sides: Sides | None, splits: int) -> None:
    if before is None or sides is None:
        if splits > 1:
            log.warning("this run has no list of its images, so some may have moved between training and validation.")
        return
    if len(dropped := np.flatnonzero(sides[len(found.train) :] == NEITHER)):
        log.warning("validation leaves out %s, which the run has trained on.", first_few(found.val.key_list(dropped)))
    if len(moved := np.flatnonzero(before.was_only_validated(now.checked[0].found.contents))):
        log.warning("the run now trains on %s, on which it has validated.", first_few(now.train.key_list(moved)))
