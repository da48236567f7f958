"""Which split each row of a label table or of a shard is in."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.names import is_plain_folder, named_splits, words
from visgraft.data.formats.delimited.split_words import cell_split, split_option
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import flag_share, flag_value, is_one_hot
from visgraft.data.formats.label_table.numbers import number_counts
from visgraft.data.splits import SPLITS, split_name

_SPLIT_WORD = re.compile(r"(split|set|subset|partition|fold)s?")
# These match a header's words.
_ONLY_FOR_SPLITS = re.compile(r"((data|dataset|eval|official|train|val|test) )*(split|partition)( (id|name|type))?")
_FLAG_FILLER = re.compile(r"is|in|for|used?|flag|split|sample|row")


def may_hold_splits(head: Cells, column: int) -> bool:
    """From a table's first rows, whether a column is worth reading for this."""
    is_named = any(map(_SPLIT_WORD.fullmatch, words(head.name(column))))
    return is_named or bool(_flagged_split(head, column)) or any(map(cell_split, set(head.columns[column])))


def find_splits(cells: Cells, options: DataOptions) -> tuple[list[int], list[str]]:
    """The columns that give the splits, and each row's split. Both are empty if there is no such column."""
    name, meanings = split_option(options.split_column)
    split_of = cell_split if options.version > 1 else split_name
    # A column called "set" or "stage" may well hold something else.
    columns = [
        column
        for column in cells.layout.split
        if name is not None
        or any(map(split_of, set(cells.columns[column])))
        or (cells.name(column).lower() == "split" and any(cells.columns[column]) and not _is_a_tag(cells, column))
    ]
    if name is not None and not meanings and (flagged := _flags_among(cells, columns)):
        return _from_flags(cells, flagged)
    if not columns and options.version > 1:
        taken = cells.layout.label + (cells.layout.path if cells.layout.is_path_named else [])
        free = [column for column in cells.columns if column not in taken]
        if not (columns := [column for column in free if _holds_splits(cells, column)]):
            return _from_flags(cells, _split_flags(cells, free, options))
    if not columns:
        return [], []
    # Of a number and a word for the same thing, the word.
    columns = [column for column in columns if any(map(cell_split, set(cells.columns[column])))] or columns
    splits = _read_splits(cells, columns[0], meanings)
    if any(list(map(cell_split, cells.columns[column])) != splits for column in columns[1:]):
        raise cells.ambiguous("split", columns)
    return columns, splits


def folder_split(key: str) -> str | None:
    """The split that the folders at the start of a path name, as in images/train/1.jpg."""
    for folder in key.split("/")[:-1]:
        if not is_plain_folder(folder):
            break
        if len(splits := named_splits(folder)) == 1:
            return splits.pop()
    return None


def splits_by_folder(keys: Sequence[str]) -> list[str]:
    """Each image's split, if all of them lie in train/ and the folders of other splits. Otherwise none."""
    of_folder = {folder: folder_split(f"{folder}/") for folder in {key.rpartition("/")[0] for key in keys}}
    found = set(of_folder.values())
    if None in found or "train" not in found or len(found) < 2:
        return []
    return [str(of_folder[key.rpartition("/")[0]]) for key in keys]


def _read_splits(cells: Cells, column: int, meanings: Mapping[str, str]) -> list[str]:
    texts = cells.columns[column]
    splits = {
        text: meanings.get(text.casefold()) or cell_split(text) or meanings.get("*") for text in dict.fromkeys(texts)
    }
    if unknown := [text for text, split in splits.items() if split is None]:
        example = ",".join(f"{text:.40}=SPLIT" for text in sorted(unknown[:3]))
        raise DataError(
            f"{cells.place(texts.index(unknown[0]))} has the split {unknown[0]!r:.80} in the column "
            f"{cells.listed([column])}. Write train, val or test, or give the split_column option as "
            f"'{cells.name(column):.80}:{example}' with one of those for each SPLIT. There, *=train covers the rest."
        )
    return [str(splits[text]) for text in texts]


def _holds_splits(cells: Cells, column: int) -> bool:
    """Most cells name splits. Train beside other words is a vehicle, unless the column's name says otherwise."""
    counts, name = Counter(cells.columns[column]), cells.name(column)
    splits = {text: split for text in counts if (split := cell_split(text))}
    if len(set(splits.values())) > 1:
        return 2 * sum(counts[text] for text in splits) > counts.total() - counts[""]
    if not splits:  # CelebA's partition holds 0, 1 and 2. A wall of that name is a tag among others.
        is_tag = flag_share(cells.columns[column]) == 1 and len(words(name)) == 1 and not cells.layout.label
        is_named = bool(_ONLY_FOR_SPLITS.fullmatch(" ".join(words(name)))) and not _flagged_split(cells, column)
        return is_named and 1 < len(counts) <= len(SPLITS) and not is_tag and not cells.layout.starts_as_predictions
    is_named = any(map(_SPLIT_WORD.fullmatch, words(name))) or len(named_splits(name)) > 1
    return is_named and len(counts) > len(splits)


def _flags_among(cells: Cells, columns: Sequence[int]) -> dict[int, str]:
    """Columns such as test or fastai's is_valid, and the split of each."""
    flagged = {column: split for column in columns if (split := _flagged_split(cells, column))}
    return {column: split for column, split in flagged.items() if flag_share(cells.columns[column]) == 1}


def _split_flags(cells: Cells, free: list[int], options: DataOptions) -> dict[int, str]:
    """Those flags that are not about what an image shows."""
    shares = {column: len(_marked(cells, column)) / len(cells.lines) for column in _flags_among(cells, free)}
    # Where most rows are valid, the word means sound.
    flagged = {
        column: split
        for column, split in _flags_among(cells, free).items()
        if 0 < shares[column] < (0.5 if "valid" in words(cells.name(column)) else 1)
        and not _is_a_class(cells, column, options)
    }
    if set(flagged.values()) != {"train"}:
        return flagged
    # Beside is_bus, is_train may be a tag, and so may train beside any flag.
    column = next(iter(flagged))
    start = words(cells.name(column))[:-1]
    others = [each for each in cells.columns if each not in flagged and flag_share(cells.columns[each]) == 1]
    if not (others := [each for each in others if words(cells.name(each))[: len(start)] == start]):
        return flagged
    if is_one_hot(cells, [column, *others]) or (shares[column] <= 0.5 and not cells.layout.label):
        return {}
    if cells.layout.label:
        return flagged
    raise DataError(
        f"the column {cells.listed([column])} of {cells.table} could mark the training rows, or be a tag as "
        f"{cells.listed(others)} may be. Name it with the split_column option, or name all tags with the label_column "
        "option."
    )


def _is_a_class(cells: Cells, column: int, options: DataOptions) -> bool:
    """Whether a flag has the name of a class, or is all that the table says."""
    if not cells.layout.label:
        return len(cells.layout.header) < 3 or cells.name(column) in options.names
    name = words(cells.name(column))[-1]
    labels = {text for each in cells.layout.label for text in cells.columns[each]}
    is_bare = len(words(cells.name(column))) == 1
    return is_bare and (cells.layout.starts_as_predictions or any(name in words(text) for text in labels))


def _from_flags(cells: Cells, flagged: dict[int, str]) -> tuple[list[int], list[str]]:
    if not flagged:
        return [], []
    splits = ["test" if "train" in flagged.values() else "train"] * len(cells.lines)
    for column in sorted(flagged, key=lambda column: flagged[column] != "train"):
        for row in _marked(cells, column):
            splits[row] = flagged[column]
    return list(flagged), splits


def _marked(cells: Cells, column: int) -> list[int]:
    yes = {text for text in set(cells.columns[column]) if flag_value(text) == 1}
    return [row for row, text in enumerate(cells.columns[column]) if text in yes]


def _flagged_split(cells: Cells, column: int) -> str | None:
    """The split of a name such as test, is_valid, in_train_set or is_training_image."""
    name = [word for word in words(cells.name(column)) if not _FLAG_FILLER.fullmatch(word)]
    splits = [split for word in name if (split := cell_split(word))]
    rest = [word for word in name if not cell_split(word)]
    return splits[0] if len(splits) == 1 and all(map(is_plain_folder, rest)) else None


def _is_a_tag(cells: Cells, column: int) -> bool:
    return cells.layout.starts_as_predictions and not all(
        map(float.is_integer, number_counts(cells.columns[column]) or ())
    )
