"""One or several numbers an image."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.core.sample import Sample
from visgraft.data.images.images import Images
from visgraft.data.splits import held_out_by_values, like_groups
from visgraft.data.targets.outliers import set_apart
from visgraft.data.targets.targets import Indices, Targets, new_numbers

# Batches hold float32.
LARGEST_VALUE = float(np.finfo(np.float32).max)

_STRATA = 10
_MOST_NOTES = 5


class Values(Targets):
    """`values` has a row for each image and a column for each of `names`. Readers let only finite numbers in."""

    task = "regress"
    noun = "numbers"

    def __init__(self, values: ArrayLike, names: Sequence[str]) -> None:
        self.names = list(names)
        self._values = np.asarray(values, np.float64).reshape(-1, len(names))

    def __len__(self) -> int:
        return len(self._values)

    def rows(self, indices: ArrayLike | None = None) -> NDArray[np.float64]:
        """float64 (count, names)."""
        return self._values.copy() if indices is None else self._values[np.asarray(indices, np.intp)]

    def attach(self, index: int, sample: Sample, images: Images) -> Sample:
        return replace(sample, values=self._values[index].tolist())

    def select(self, indices: Indices) -> Self:
        return type(self)(self._values[indices], self.names)

    def renamed(self, names: Sequence[str]) -> Self:
        return type(self)(self._values[:, new_numbers(names, self.names)], names)

    def join(self, others: Sequence[Self]) -> Self:
        return type(self)(np.concatenate([part._values for part in (self, *others)]), self.names)

    def counts(self) -> dict[str, int]:
        return dict.fromkeys(self.names if len(self) else (), len(self))

    def text(self, index: int) -> str:
        return "; ".join(f"{name} {value:.12g}" for name, value in zip(self.names, self._values[index], strict=True))

    def digest(self) -> bytes:
        return b"values" + super().digest()

    def strata(self) -> NDArray[np.int64]:
        """Up to ten groups of equal size, each of like values."""
        return like_groups(self._values, min(_STRATA, len(self)))

    def held_out(self, keys: Iterable[str], fraction: float) -> NDArray[np.bool_]:
        return held_out_by_values(keys, self.renamed(sorted(self.names))._values, fraction)

    def notes(self, images: Images) -> list[str]:
        apart, notes = set_apart(self._values), []
        for column in np.flatnonzero(apart.any(axis=0))[:_MOST_NOTES]:
            values, rows = self._values[:, column], np.flatnonzero(apart[:, column])
            others = np.delete(values, rows)
            named = first_few((f"{values[row]:.12g} for {images.location(row)}" for row in rows.tolist()), 3)
            notes.append(
                f"the target {self.names[column]!r} is {named}, far from all its other values, which go from "
                f"{others.min():.6g} to {others.max():.6g}. If that is a mistake, correct it or remove the row."
            )
        return notes

    def training_fault(self, images: Images) -> str | None:
        for column in np.flatnonzero((self._values == self._values[0]).all(axis=0)):
            return (
                f"the target {self.names[column]!r} is constant: it is {self._values[0, column]:.12g} for "
                f"{images.location(0)} and for every other training image, so there is nothing to learn. "
                "Correct it, or leave it out; in a table, the label_column option names the targets."
            )
        return None

    def require_names(self, known: Sequence[str], source: str, owner: str) -> None:
        if missing := [name for name in known if name not in self.names]:
            raise DataError(
                f"{source} lacks targets that {owner} has: {first_few(map(repr, missing))}."
                f"{suggest(missing[0], self.names)} Add or rename them; it has {first_few(map(repr, self.names))}."
            )


def unnamed_targets(count: int) -> list[str]:
    """The names of targets that came without any."""
    return ["value"] if count == 1 else [f"value {number}" for number in range(count)]
