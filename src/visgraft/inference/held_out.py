"""Chooses what `evaluate` scores, so that a model's own training images never pass for new ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os.path import realpath
from pathlib import Path
from typing import Any

import numpy as np

from visgraft.core.console import log, muted
from visgraft.core.errors import DataError, first_few
from visgraft.core.files import expanded
from visgraft.core.rng import text_digests
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.division import divide, groups_of
from visgraft.data.formats.format import Splits, as_read_before
from visgraft.data.formats.table import read_splits, require_columns_used
from visgraft.data.inventory import Inventory, read_aloud
from visgraft.data.leaks.known import KnownImages
from visgraft.data.leaks.sides import Marks
from visgraft.data.open import part_for_evaluation, with_model_classes
from visgraft.data.originals import originals_of
from visgraft.data.overlap import MOST_SEARCHED, find_overlap, too_good
from visgraft.data.screening import Checked, Findings, examine, fingerprint
from visgraft.data.splits import split_name
from visgraft.data.views import Subset
from visgraft.models.spec import ModelSpec
from visgraft.runs.record import RunRecord, read_record

_PROBES = 64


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
    """The dataset, and what to do about its damaged images. A run's own data is read as the run read it.

    Classes that a classifier lacks follow its own in the dataset's list.
    """
    record = None if run_folder is None else read_record(run_folder)
    listed = read_aloud(run_folder) if run_folder and record else None
    # A run of version 1 that was continued has the list only in its folder.
    trained_on = spec.trained_on or (listed.trained_on if listed else None)
    known = KnownImages.from_text(trained_on, run_folder or "the model file")
    model = _Model(known, record, listed, partial(examine, workers=workers, world=world), world)
    settings = record.settings["data"] if record else {}
    options: dict[str, Any] = {"pixel_rules": spec.pixel_rules, "unlabelled": settings.get("unlabelled")}
    options |= {name: value for name, value in columns.items() if value is not None}
    fraction = options.pop("val_fraction", settings.get("val_fraction", 0.2))
    read, is_in_place = partial(read_splits, data, spec.task, spec.classes), _is_at(data, settings.get("path"))

    splits, is_own = None, False
    if record:
        with suppress(*() if is_in_place else (DataError,)):  # Other data need not be in the run's format.
            splits = read(**_as_the_run_read(record) | options)
            is_own = is_in_place or model.was_trained_on(splits)
    if splits is None or not is_own:
        # Other data need not have the run's group column.
        splits = read(**{"group_column": settings.get("group_column")} | options)
        require_columns_used(options, splits.values())
        is_own = not record and model.was_trained_on(splits)

    name = split and split_name(split)
    part = partial(part_for_evaluation, val_fraction=fraction, version=record and is_own and record.format_version)
    is_divided = is_own and not settings.get("val") and ("val" not in splits or len(splits) == 1)
    wants_held_out = is_divided and (name == "val" or (split is None and (is_in_place or len(splits) == 1)))
    # A lone split that is called val was divided like any other.
    whole: Splits = {None: _first(splits)}
    if not known:
        dataset = part(whole, "val") if wants_held_out else part(splits, split)
        if record and split is None and is_in_place:
            _require_no_doubt(splits, dataset, record, model.look, is_divided=is_divided)
        elif not record and name != "train":
            log.info("The model does not list its training images, so any of them in this data are scored too.")
    elif name == "train":
        dataset = (
            model.trained_part(part(whole, None), is_divided) if is_own and None in splits else part(splits, split)
        )
    else:
        dataset = part(whole, None) if wants_held_out else part(splits, split)
        training = partial(training_data, spec, record) if not is_own else partial(_first, splits)
        dataset = model.untrained_part(dataset, wants_held_out and bool(record), training)
    dataset = with_model_classes(dataset, spec.classes)
    return dataset, on_error or (settings.get("on_error") if is_own else None) or "raise"


@dataclass(frozen=True)
class _Model:
    """What a model's file knows of its images, and what its run folder adds."""

    known: KnownImages
    record: RunRecord | None
    listed: Inventory | None
    look: Callable[[Dataset], Findings]
    world: World | None

    def was_trained_on(self, splits: Splits) -> bool:
        """Whether this is the training data in another place, perhaps with some changes."""
        first, record = _first(splits), self.record
        if self.known:
            probes = Subset(first, np.arange(0, len(first), len(first) // _PROBES + 1))
            share = 1 - record.settings["data"]["val_fraction"] if record else 0.8
            return bool(self.known.trained(self.look(probes), originals_of(probes)).mean() >= share / 2)
        if record is None or None not in splits or not 0.5 <= len(first) / sum(record.counts.values()) <= 2:
            return False
        return _keeps_a_side(first, record, self.look)

    def trained_part(self, dataset: Dataset, by_name: bool) -> Dataset:
        is_trained = self.known.trained(self.look(dataset), originals_of(dataset))
        return Subset(dataset, is_trained | (self._has_its_name(dataset) & by_name))

    def untrained_part(self, dataset: Dataset, is_divided: bool, training: Callable[[], Dataset | None]) -> Dataset:
        """In the data that the run `is_divided` itself, an image that was edited since is known by its name.

        Where the `training` data is at hand, it shows more kin than the model's digests do.
        """
        found, originals = self.look(dataset), originals_of(dataset)
        is_seen = self.known.trained(found, originals) | self.known.related(found, originals)
        notes = list(dataset.notes)
        if (by_name := self._has_its_name(dataset) & is_divided & ~is_seen).any():
            notes.append(
                f"{by_name.sum()} of {len(dataset)} images are left out, since they have the names of training images "
                f"and may be edits of them: {first_few(dataset.key_list(np.flatnonzero(by_name)))}. If they are new "
                "photos, evaluate the run's model.safetensors from another folder."
            )
        is_seen |= by_name
        if (scored := self._scored_regardless(dataset, found, is_seen, is_divided)) is not None:
            if (twins := is_seen & scored).any():
                log.warning("%s", too_good(Subset(dataset, rest := scored | ~is_seen), twins[rest]))
            is_seen &= ~scored
        find_kin = partial(self._kin, dataset, found, is_seen, training)
        # Other machines may lack the training data.
        is_kin, of_kin = self.world.on_main(find_kin) if self.world else find_kin()
        notes += of_kin
        if (is_seen | is_kin)[found.digests != 0].all() and (is_seen | is_kin).any():
            raise DataError(
                f"the model was trained on all {len(dataset)} of these images of {dataset.source}, or on their copies "
                "or groups, so a score would say nothing about new ones. Give other images. (`evaluate --split train` "
                "scores them all the same.)"
            )
        # That the run's own data holds its training images is no news.
        is_news = self._new_in_their_groups(dataset, found, is_seen) if is_divided else is_seen
        if is_news.any():
            notes.append(
                f"{is_news.sum()} of {len(dataset)} images are left out, since the model was trained on them, or on "
                f"their copies or groups: {first_few(dataset.key_list(np.flatnonzero(is_news)))}."
            )
        others = Subset(dataset, ~(is_seen | is_kin | is_news))
        others.notes = notes
        return others

    def _kin(
        self, dataset: Dataset, found: Findings, is_seen: Marks, training: Callable[[], Dataset | None]
    ) -> tuple[Marks, Sequence[str]]:
        """What a run would leave out of its validation, and why. It has judged its own validation images already."""
        is_kin, is_open = np.zeros(len(dataset), bool), ~is_seen & (found.digests != 0)
        if self.listed:
            is_open &= ~np.isin(found.contents, self.listed.val.contents)
        if not is_open.any() or (train := training()) is None or len(train) > MOST_SEARCHED:
            return is_kin, ()
        of_train = found if train is dataset else examine(train)
        if not (is_trained := self.known.has(of_train.digests) | self.known.has(originals_of(train))).any():
            return is_kin, ()
        trained = Checked(Subset(train, is_trained), [], of_train.select(is_trained), "trained")
        others = Checked(Subset(dataset, is_open), [], found.select(is_open), "others")
        overlap = find_overlap(trained, others, KnownImages(), is_divided=False, may_leave_out=True, needs_some=False)
        is_kin[np.flatnonzero(is_open)[overlap.left_out]] = True
        return is_kin, overlap.notes

    def _new_in_their_groups(self, dataset: Dataset, found: Findings, is_seen: Marks) -> Marks:
        """The images that were added since the run, and that it would have kept with its training images."""
        if self.listed is None:
            return np.zeros(len(dataset), bool)
        was_held = np.isin(found.contents, self.listed.val.contents)
        if not (is_new := ~is_seen & ~was_held & (found.digests != 0)).any() or not was_held.any():
            return np.zeros(len(dataset), bool)
        groups = groups_of(dataset, found, dataset.groups)
        # A group with both sides in it is not one that the run heeded.
        return is_new & np.isin(groups, groups[is_seen]) & ~np.isin(groups, groups[was_held])

    def _has_its_name(self, dataset: Dataset) -> Marks:
        if self.listed is None:
            return np.zeros(len(dataset), bool)
        names, listed = text_digests(dataset.key_list()), self.listed
        return np.isin(names, text_digests(listed.train.keys)) & ~np.isin(names, text_digests(listed.val.keys))

    def _scored_regardless(self, dataset: Dataset, found: Findings, is_seen: Marks, is_divided: bool) -> Marks | None:
        """The run's own validation images, if it left none out: it is of version 1, or none would have been left."""
        if self.listed is None or self.record is None:
            return None
        scored = np.isin(found.contents, self.listed.val.contents)
        if is_divided:
            scored &= np.isin(text_digests(dataset.key_list()), text_digests(self.listed.val.keys))
        elif not scored[found.contents != 0].all():
            return None
        is_whole = scored.sum() == len(self.listed.val.contents)
        return scored if is_whole and (self.record.format_version == 1 or is_seen[scored].all()) else None


def _first(splits: Splits) -> Dataset:
    """The one that a run trains on."""
    return next(iter(splits.values()))


def training_data(spec: ModelSpec, record: RunRecord | None) -> Dataset | None:
    """That of the run, if it is still in its place."""
    if record and (path := record.settings["data"]["path"]):
        with suppress(DataError), muted():
            options = {"pixel_rules": spec.pixel_rules, "unlabelled": record.settings["data"].get("unlabelled")}
            return _first(read_splits(path, spec.task, spec.classes, **_as_the_run_read(record) | options))
    return None


def _is_at(data: Any, known: str | None) -> bool:
    return known is not None and isinstance(data, str | Path) and realpath(expanded(data)) == realpath(known)


def _keeps_a_side(whole: Dataset, record: RunRecord, look: Callable[[Dataset], Findings]) -> bool:
    """Whether dividing the data again gives the run's validation images, or else its training images."""
    train, val = divide(whole, record.settings["data"]["val_fraction"], record.format_version)
    sides = ((Subset(part, look(part).contents != 0), side) for part, side in ((val, "val"), (train, "train")))
    return any(fingerprint(sound) == record.fingerprints[side] for sound, side in sides)


def _require_no_doubt(
    splits: Splits, dataset: Dataset, record: RunRecord, look: Callable[[Dataset], Findings], *, is_divided: bool
) -> None:
    """For a run that has only fingerprints, as those of version 1 have."""
    whole = _first(splits)
    if is_divided and not _keeps_a_side(whole, record, look):
        raise DataError(
            f"{whole.source} has changed since the run, which keeps no list of its images, so the part that is held "
            "out now may have some that it was trained on. Give other images, or pass --split val to score that part."
        )
    if record.settings["data"]["val"] and len(splits) == 1 and len(dataset) >= record.counts["train"]:
        raise DataError(
            f"{whole.source} is the data that the run was trained on. Give its validation data, "
            f"{record.settings['data']['val']}, or pass --split train to score training images all the same."
        )


def _as_the_run_read(record: RunRecord) -> dict[str, Any]:
    settings = record.settings["data"]
    options = {name: value for name, value in settings.items() if name.endswith("_column") or name == "format"}
    return options | as_read_before(record.format_version, record.formats.get("train"))
