"""Chooses what `evaluate` scores, so that a run's own training images never pass for validation."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from os.path import realpath
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.errors import DataError, first_few
from visgraft.core.files import expanded
from visgraft.core.rng import text_digests
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.division import divide
from visgraft.data.formats.format import Splits, as_read_before
from visgraft.data.formats.table import read_splits
from visgraft.data.inventory import Inventory, read_aloud, warn_of_twins
from visgraft.data.open import open_for_evaluation, part_for_evaluation
from visgraft.data.pack.originals import with_originals
from visgraft.data.passed import Digests
from visgraft.data.screening import content_digests, fingerprint
from visgraft.data.splits import split_name
from visgraft.data.views import Subset
from visgraft.models.spec import ModelSpec
from visgraft.runs.record import RunRecord, read_record

_PROBES = 64

Contents = Callable[[Dataset], Digests]


def evaluation_data(
    data: Any,
    spec: ModelSpec,
    run_folder: Path | None,
    split: str | None,
    on_error: str | None,
    columns: Mapping[str, Any],
    workers: int | None = None,
    world: World | None = None,
) -> tuple[Dataset, str]:
    """The dataset, and what to do about its damaged images. A run's own data is read as the run read it."""
    columns = {"pixel_rules": spec.pixel_rules, **columns}
    open_plainly = partial(open_for_evaluation, data, spec.classes, task=spec.task, split=split, **columns)
    if run_folder is None or (record := read_record(run_folder)) is None:
        return open_plainly(), on_error or "raise"
    if (unlabelled := record.settings["data"].get("unlabelled")) is not None and columns.get("unlabelled") is None:
        columns["unlabelled"] = unlabelled
        open_plainly = partial(open_plainly, unlabelled=unlabelled)
    listed = read_aloud(run_folder)
    contents = partial(_contents, listed=listed, workers=workers, world=world)
    options, settings = _as_the_run_read(record, columns), record.settings["data"]
    fraction, is_in_place = options.pop("val_fraction"), _is_at(data, settings["path"])
    read = partial(read_splits, data, spec.task, spec.classes, **options)
    splits = read() if is_in_place else _if_a_copy(read, record, listed, contents)
    name = split and split_name(split)
    if splits is None:
        dataset = open_plainly()
        if listed and name != "train":
            dataset = _untrained(dataset, listed, contents, is_own=_is_at(data, settings["val"]))
        return dataset, on_error or "raise"

    part = partial(part_for_evaluation, classes=spec.classes, val_fraction=fraction, version=record.format_version)
    is_divided = not settings["val"] and ("val" not in splits or len(splits) == 1)
    wants_held_out = is_divided and (name == "val" or (split is None and (is_in_place or len(splits) == 1)))
    if listed is None:
        # A lone split that is called val was divided like any other.
        dataset = part({None: _first(splits)}, split="val") if wants_held_out else part(splits, split=split)
        if split is None and is_in_place:
            _require_no_doubt(splits, dataset, record, contents, is_divided=is_divided)
    elif name == "train" and None in splits:
        dataset = part(splits, split=None)
        trained = _was_trained(dataset, listed, contents(dataset), by_name=is_divided, keeps_twins=is_divided)
        dataset = Subset(dataset, trained)
    elif name == "train":
        dataset = part(splits, split=split)
    else:
        whole = part({None: _first(splits)} if wants_held_out else splits, split=None if wants_held_out else split)
        is_own = _is_at(data, settings["val"]) if settings["val"] else wants_held_out or name in (None, "val")
        dataset = _untrained(whole, listed, contents, is_own=is_own, is_divided=wants_held_out)
    return dataset, on_error or settings["on_error"]


def _contents(dataset: Dataset, listed: Inventory | None, workers: int | None, world: World | None) -> Digests:
    found = content_digests(dataset, workers, world)
    return with_originals(dataset, found, np.append(listed.train.ever, listed.val.ever)) if listed else found


def _untrained(
    dataset: Dataset, listed: Inventory, contents: Contents, *, is_own: bool, is_divided: bool = False
) -> Dataset:
    """In data that `is_own`, the run's validation data, the twins of training images stay: the score is the run's."""
    found = contents(dataset)
    is_own = is_own or np.array_equal(np.sort(found[found != 0]), np.sort(listed.val.contents))
    trained = _was_trained(dataset, listed, found, by_name=is_divided, keeps_twins=is_own)
    if trained.all():
        raise DataError(
            f"the run was trained on all {len(dataset)} of these images of {dataset.source}, so a score would say "
            "nothing about new ones. Give other images, or pass --split train to score them all the same."
        )
    if trained.any() and not is_divided:
        keys = first_few(dataset.key_list(np.flatnonzero(trained)))
        log.warning("leaving out the images that the run was trained on (%d): %s.", trained.sum(), keys)
    rest = Subset(dataset, ~trained) if trained.any() else dataset
    warn_of_twins(rest, found[~trained], listed.train.ever)
    return rest


def _was_trained(
    dataset: Dataset, listed: Inventory, found: Digests, *, by_name: bool, keeps_twins: bool
) -> NDArray[np.bool_]:
    """Content counts under any name. `by_name`, so does an image that was edited since, or has other boxes."""
    names = text_digests(dataset.key_list())
    has_its_name = np.isin(names, text_digests(listed.train.keys)) & ~np.isin(names, text_digests(listed.val.keys))
    is_trained = np.isin(found, listed.train.ever)
    return (is_trained & ~(np.isin(found, listed.val.contents) & keeps_twins)) | (has_its_name & (is_trained | by_name))


def _first(splits: Splits) -> Dataset:
    """The one that a run trains on."""
    return next(iter(splits.values()))


def _is_at(data: Any, known: str | None) -> bool:
    return known is not None and isinstance(data, str | Path) and realpath(expanded(data)) == realpath(known)


def _if_a_copy(
    read: Callable[[], Splits], record: RunRecord, listed: Inventory | None, contents: Contents
) -> Splits | None:
    """The splits, if they are the run's own data in another place, perhaps with some changes."""
    with suppress(DataError):  # Other data need not be in the run's format.
        first = _first(splits := read())
        if listed is not None:
            probes = contents(Subset(first, np.arange(0, len(first), len(first) // _PROBES + 1)))
            trained, validated = (np.isin(probes, each.contents) for each in (listed.train, listed.val))
            return splits if (trained & ~validated).any() and (trained | validated).mean() >= 0.5 else None
        is_of_its_size = 0.5 <= len(first) / sum(record.counts.values()) <= 2
        return splits if None in splits and is_of_its_size and _keeps_a_side(first, record, contents) else None
    return None


def _keeps_a_side(whole: Dataset, record: RunRecord, contents: Contents) -> bool:
    """Whether dividing the data again gives the run's validation images, or else its training images."""
    train, val = divide(whole, record.settings["data"]["val_fraction"], record.format_version)
    sides = ((Subset(part, contents(part) != 0), side) for part, side in ((val, "val"), (train, "train")))
    return any(fingerprint(sound) == record.fingerprints[side] for sound, side in sides)


def _require_no_doubt(
    splits: Splits, dataset: Dataset, record: RunRecord, contents: Contents, *, is_divided: bool
) -> None:
    """For a run that has only fingerprints, as those of version 1 have."""
    whole = _first(splits)
    if is_divided and not _keeps_a_side(whole, record, contents):
        raise DataError(
            f"{whole.source} has changed since the run, which keeps no list of its images, so the part that is held "
            "out now may have some that it was trained on. Give other images, or pass --split val to score that part."
        )
    if record.settings["data"]["val"] and len(splits) == 1 and len(dataset) >= record.counts["train"]:
        raise DataError(
            f"{whole.source} is the data that the run was trained on. Give its validation data, "
            f"{record.settings['data']['val']}, or pass --split train to score training images all the same."
        )


def _as_the_run_read(record: RunRecord, columns: Mapping[str, Any]) -> dict[str, Any]:
    settings = record.settings["data"]
    options = {name: value for name, value in settings.items() if name.endswith(("_column", "_fraction"))}
    options["format"] = settings.get("format")
    options |= as_read_before(record.format_version, record.formats.get("train"))
    return options | {name: value for name, value in columns.items() if value is not None}
