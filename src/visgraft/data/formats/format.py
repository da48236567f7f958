"""What a data format is given, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from visgraft.data.dataset import Dataset

# By the name of the split. Data without splits is under None.
Splits = dict[str | None, Dataset]
ColumnOption = str | Sequence[str] | None


@dataclass(frozen=True)
class DataOptions:
    """What the user or a model has settled. A format takes what helps it, and need not refuse the rest.

    Attributes:
        task: None if the data is to tell it.
        names: The classes, tags or target columns of the model or the training data that this data must match.
    """

    task: str | None = None
    names: Sequence[str] = ()
    path_column: str | None = None
    label_column: ColumnOption = None
    split_column: str | None = None


NO_OPTIONS = DataOptions()


@dataclass(frozen=True)
class DataFormat:
    """`description` is for the message that lists what can be opened. `open` reads a path that `claims` accepts."""

    description: str
    claims: Callable[[Path, DataOptions], bool]
    open: Callable[[Path, DataOptions], Splits]
