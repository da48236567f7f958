"""What the names of columns, tables and folders say."""

import re
from pathlib import Path

from visgraft.data.splits import split_name

_PLAIN_WORD = re.compile(r"(image|img|photo|picture|pic|frame|jpe?g|png|tiff?|file|set|part|batch|data|dataset)s?|all")


def words(name: str) -> list[str]:
    """In lower case: trainLabels_2 has train, labels and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def named_splits(name: str) -> set[str]:
    return {split for word in words(name) if (split := split_name(word))}


def table_split(table: Path) -> str | None:
    """The one split that a table's name gives, or else its folder's."""
    splits = named_splits(table.stem) or named_splits(table.parent.name)
    return splits.pop() if len(splits) == 1 else None


def is_plain_folder(name: str) -> bool:
    """Whether a folder's name says no more than that it holds images, perhaps those of a split or a year."""
    letters = [word for word in words(name) if not word.isdigit()]
    return bool(letters) and all(split_name(word) or _PLAIN_WORD.fullmatch(word) for word in letters)
