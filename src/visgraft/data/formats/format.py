"""What a data format is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgraft.core.errors import ConfigError
from visgraft.data.dataset import Dataset
from visgraft.data.group_column import NO_COLUMN
from visgraft.data.targets.legend import Unlabelled

# By the name of the split. Data without splits is under None.
Splits = dict[str | None, Dataset]
ColumnOption = str | Sequence[str] | None
COLUMN_OPTIONS = ("path_column", "label_column", "split_column", "group_column")


@dataclass(frozen=True)
class DataOptions:
    """What the user or a model has settled. A format takes what helps it, and need not refuse the rest.

    Attributes:
        task: None if the data is to tell it.
        names: The classes, tags or target columns of the model or the training data that this data must match.
        group_column: None for one that is plainly such, and `NO_COLUMN` for none.
        format: The name of the format that the user chose, perhaps with one of its variants after a colon.
        unlabelled: The values, colours or classes of masks that stand for no class.
        prefer: Names of formats. The first that claims the path reads it unasked, as it did for an earlier run.
        version: That of the run whose data this is. For 1, a format reads as the first release did, right or wrong,
            and refuses nothing that it took then: the run's fingerprint holds that reading.
    """

    task: str | None = None
    names: Sequence[str] = ()
    path_column: str | None = None
    label_column: ColumnOption = None
    split_column: str | None = None
    group_column: str | None = None
    format: str | None = None
    unlabelled: Unlabelled = None
    prefer: Sequence[str] = ()
    version: int = 2

    @property
    def columns(self) -> list[str]:
        """The names of the column options that are set."""
        return given_columns(vars(self))

    def variant(self, name: str, *known: str) -> str:
        """What the user wrote after `name:` as the format, which must be one of `known`. Empty if nothing."""
        chosen, _, variant = (self.format or "").partition(":")
        if chosen == name and variant not in ("", *known):
            raise ConfigError(f"the format {name} has no variant {variant!r}. After {name}:, write {', '.join(known)}.")
        return variant if chosen == name else ""


NO_OPTIONS = DataOptions()


def given_columns(options: Mapping[str, object]) -> list[str]:
    """The names of the options that name a column."""
    given = [name for name in COLUMN_OPTIONS if options.get(name)]
    return [name for name in given if (name, options[name]) != ("group_column", NO_COLUMN)]


def as_read_before(version: int, name: str | None) -> dict[str, Any]:
    """The options that repeat a run's reading of its data. Version 1 stored no format, but took the first that fit."""
    prefer = ("tsv", "coco", "voc", "folder", "table") if version == 1 else (name,) if name else ()
    return {"prefer": prefer, "version": version}


@dataclass(frozen=True)
class DataFormat:
    """One way in which datasets are stored.

    Attributes:
        name: What `--format` calls it.
        description: For the message that lists what can be opened.
        claims: A short phrase for what it sees at a path, such as "120 YOLO label files in labels/", or None.
        open: Reads a path that it claims.
        label_suffixes: The endings of the files that it reads or tells of. Other label files are noted as unused.
        tasks: Those that its data can serve. Empty for all.
        has_columns: Whether the column options mean anything to it.
        search: As `claims`, from all the images and other files under a folder. It is asked if no format claims that.
    """

    name: str
    description: str
    claims: Callable[[Path, DataOptions], str | None]
    open: Callable[[Path, DataOptions], Splits]
    label_suffixes: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    has_columns: bool = False
    search: Callable[[Path, Sequence[str], Sequence[str], DataOptions], str | None] | None = None
