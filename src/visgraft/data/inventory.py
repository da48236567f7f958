"""The images of a run, one by one: to name what has changed, and to keep each image on its side of the split."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.files import atomic_path
from visgraft.core.npz import DAMAGE, json_array, open_npz
from visgraft.core.rng import scramble, text_digests
from visgraft.data.dataset import Dataset
from visgraft.data.passed import Digests
from visgraft.data.screening import Checked
from visgraft.data.views import Joined, Subset

FILE_NAME = "images.npz"
TRAIN, VAL, NEITHER = range(3)
_SPLITS = ("train", "val")
_CELLS_AT_ONCE = 2**22

Sides = NDArray[np.int8]


@dataclass(frozen=True, eq=False)
class Listing:
    """One split. `contents` are those of `Findings`, and `former` those of images that it had earlier."""

    keys: Sequence[str]
    contents: Digests
    targets: NDArray[np.uint32]
    former: Digests

    @classmethod
    def of(cls, checked: Checked, before: "Listing | None" = None) -> Self:
        known = np.zeros(0, np.uint64) if before is None else before.ever
        dataset, contents = checked.dataset, checked.found.contents
        return cls(dataset.key_list(), contents, _target_digests(dataset), np.setdiff1d(known, contents))

    @property
    def ever(self) -> Digests:
        return np.append(self.contents, self.former)

    def differences(self, before: "Listing") -> dict[str, list[str]]:
        """The keys that are "changed", "added" and "missing"."""
        (names, states), (old_names, old_states) = self._digests(), before._digests()
        is_known, is_left = np.isin(names, old_names), np.isin(old_names, names)
        is_other = ~np.isin(states, old_states) | np.isin(names, old_names[~np.isin(old_states, states)])
        marks = {"changed": (self, is_known & is_other), "added": (self, ~is_known), "missing": (before, ~is_left)}
        return {kind: list(dict.fromkeys(compress(each.keys, mark.tolist()))) for kind, (each, mark) in marks.items()}

    def _digests(self) -> tuple[Digests, Digests]:
        names = text_digests(self.keys)
        return names, scramble(names ^ self.contents) ^ self.targets


@dataclass(frozen=True, eq=False)
class Inventory:
    """`fingerprints` are those of the data that it lists. `trained_on` is the text of the `KnownImages`."""

    fingerprints: Mapping[str, str]
    classes: Sequence[str]
    train: Listing
    val: Listing
    trained_on: str | None = None

    def write(self, folder: Path) -> None:
        arrays = {"about": json_array({"version": 1, "fingerprints": dict(self.fingerprints), "classes": self.classes})}
        arrays["trained_on"] = json_array(self.trained_on)
        for split in _SPLITS:
            listing = vars(getattr(self, split))
            arrays |= {
                f"{split}_{name}": json_array(each) if name == "keys" else each for name, each in listing.items()
            }
        with atomic_path(folder / FILE_NAME) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the folder has none that is whole, as that of a version 1 run has not."""
        with suppress(*DAMAGE), open_npz(folder / FILE_NAME) as arrays:
            about = json.loads(arrays["about"].tobytes())
            train, val = (
                Listing(
                    json.loads(arrays[f"{split}_keys"].tobytes()),
                    *(arrays[f"{split}_{name}"] for name in ("contents", "targets", "former")),
                )
                for split in _SPLITS
            )
            trained_on = json.loads(arrays["trained_on"].tobytes()) if "trained_on" in arrays else None
            return cls(about["fingerprints"], about["classes"], train, val, trained_on)
        return None

    def sides(self, train: Checked, val: Checked, *, is_divided: bool) -> Sides:
        """Where each image of `train`, and then of `val`, belongs.

        In data that the run `is_divided` itself, a known image keeps its side, also under another name. Splits that
        the user made stay, but an image that was trained on cannot join the validation.
        """
        contents = np.append(train.found.contents, val.found.contents)
        sides = np.repeat(np.array([TRAIN, VAL], np.int8), [len(train.dataset), len(val.dataset)])
        is_trained = np.isin(contents, self.train.ever)
        only_trained = is_trained & ~np.isin(contents, self.val.contents)
        if not is_divided:
            sides[only_trained & (sides == VAL)] = NEITHER
            return sides
        names = np.append(*(text_digests(each.dataset.key_list()) for each in (train, val)))
        in_train, in_val = (np.isin(names, text_digests(each.keys)) for each in (self.train, self.val))
        sides[in_train & ~in_val] = TRAIN
        sides[in_val & ~in_train] = VAL
        sides[only_trained] = TRAIN
        sides[self.was_only_validated(contents)] = VAL
        return sides

    def was_only_validated(self, contents: Digests) -> NDArray[np.bool_]:
        return np.isin(contents, self.val.ever) & ~np.isin(contents, self.train.ever)


def read_aloud(folder: Path) -> Inventory | None:
    """As `Inventory.read`, with a warning if the file is there but damaged."""
    if (listed := Inventory.read(folder)) is None and (folder / FILE_NAME).exists():
        log.warning(
            "%s is damaged, so images that the run was trained on may pass for new ones. Restore it from a copy.",
            folder / FILE_NAME,
        )
    return listed


def listed_fingerprints(folder: Path) -> Mapping[str, str] | None:
    """Those of the folder's inventory. The rest of it is not read."""
    with suppress(*DAMAGE), open_npz(folder / FILE_NAME) as arrays:
        return json.loads(arrays["about"].tobytes())["fingerprints"]
    return None


def regrouped(train: Checked, val: Checked, sides: Sides) -> tuple[Checked, Checked]:
    """The two with their images where `sides` puts them. They keep their fingerprints and what they skipped."""
    count = len(train.dataset)
    if (sides[:count] == TRAIN).all() and (sides[count:] == VAL).all():
        return train, val
    whole = Joined([train.dataset, val.dataset], train.dataset.source)
    found = train.found.then(val.found)

    def part(old: Checked, side: int) -> Checked:
        dataset = Subset(whole, chosen := sides == side)
        dataset.source, dataset.format = old.dataset.source, old.dataset.format
        return replace(old, dataset=dataset, found=found.select(chosen))

    return part(train, TRAIN), part(val, VAL)


def _target_digests(dataset: Dataset) -> NDArray[np.uint32]:
    """Zero for boxes, which the contents cover."""
    digests, stride = np.zeros(len(dataset), np.uint64), max(_CELLS_AT_ONCE // max(len(dataset.classes), 1), 1)
    for start in range(0, len(dataset), stride):
        indices = np.arange(start, min(start + stride, len(dataset)))
        if dataset.truth is None or (rows := dataset.truth.rows(indices)) is None:
            break
        owners, columns = np.nonzero(rows := rows.reshape(len(indices), -1))
        cells = scramble(rows[owners, columns].astype(np.float64).view(np.uint64)) + columns.astype(np.uint64)
        np.add.at(digests, start + owners, scramble(cells))
    return digests.astype(np.uint32)
