"""Splits that are given by lists of images beside the data, as in Food-101, DTD and CUB."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.names import words
from visgraft.data.formats.format import Splits
from visgraft.data.formats.label_table.submission import is_submission
from visgraft.data.formats.leftovers import NOT_IMAGES, left_out, paths_under
from visgraft.data.formats.mentions import LIST_SUFFIXES, Contents, are_many
from visgraft.data.formats.reading import Reading
from visgraft.data.formats.tree import split_word
from visgraft.data.splits import SPLITS
from visgraft.data.views import Subset

_FLAG = re.compile(r"(\S+?)[\s,;]+([01])")
# For each split, the files that list it and their images.
_Lists = dict[str, dict[str, frozenset[str]]]


def with_listed_splits(reading: Reading, contents: Contents, *, is_folder: bool) -> Reading:
    """A reading without splits, divided as lists say. One that they do not concern comes back as it is."""
    if list(reading.splits) != [None] or (whole := reading.splits[None]).files() is None:
        return reading
    files = [file for file in contents.texts if _splits_named(file) and not is_submission(contents.root / file)]
    files = [file for file in files if is_folder or file.lower().endswith(LIST_SUFFIXES)]
    if not is_folder and all(_splits_named(file) == ["train"] for file in files):
        return reading
    keys = paths_under(contents.root, whole, contents.images) if files else []
    way_out = "pass --format folder:classes to see no splits" if is_folder else "give the file of labels itself"
    try:
        lists, read = _find_lists(contents, files, set(keys) - {""}, is_folder=is_folder)
        split_of = _split_of(lists := _first_fold(lists))
        if (
            list(lists) == ["train"]
            and is_folder
            and are_many([*filter(lambda key: key not in split_of, keys)], len(keys))
        ):
            raise DataError(f"{min(lists['train'])} names only {len(split_of)} of the {len(keys)} images")
    except DataError as fault:
        error = DataError(f"the splits of {contents.root} are unclear: {fault}. Mend or move the lists, or {way_out}.")
        return replace(reading, splits={}, fault=error)
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[split_of.get(key, "" if "train" in lists else "train")].append(row)
    if not rows["train"] or not (rows["val"] or rows["test"]):
        return reading
    used = list(dict.fromkeys(min(lists[split]) for split in SPLITS if split in lists))
    notes = [f"{contents.root}: the splits are those of {first_few(used)}."]
    notes += left_out(contents.root, "images that are in none of those lists", [keys[row] for row in rows[""]])
    if is_folder:
        notes += left_out(contents.root, NOT_IMAGES, [file for file in contents.files if file not in read])
    splits: Splits = {split: Subset(whole, rows[split]) for split in SPLITS if rows[split]}
    for part in splits.values():
        part.notes = [*(note for note in part.notes if NOT_IMAGES not in note), *notes]
    return replace(reading, splits=splits, lists=read)


def _splits_named(file: str) -> list[str]:
    """In the order of the name: trainval.txt has train and val."""
    splits, rest = [], PurePosixPath(file).stem
    while (word := split_word(rest)) and (word.is_whole or split_word(word.rest) or not _has_more(word.rest)):
        splits.append(word.split)
        rest = word.rest
    return list(dict.fromkeys(splits))


def _has_more(rest: str) -> bool:
    """Whether a split's word is only part of another, as in "values" and "latest"."""
    return not any(re.fullmatch("list|set|data|im(age|g)s?|files?|ids?|split", word) for word in words(rest))


def _find_lists(contents: Contents, files: list[str], keys: set[str], *, is_folder: bool) -> tuple[_Lists, list[str]]:
    """The lists, and every file that went into them."""
    lists: _Lists = defaultdict(dict)
    both: dict[str, frozenset[str]] = {}
    read: list[str] = []
    for file in files:
        named = _splits_named(file)
        if len(named) == 2 and (flagged := _flags(contents, file, read)):
            for split, flag in zip(named, "10", strict=True):
                lists[split][file] = frozenset(keys.intersection(key for key in flagged if flagged[key] == flag))
        elif (len(named) == 1 or set(named) == {"train", "val"}) and _is_list(
            contents, file, keys, is_folder=is_folder
        ):
            found = [mention.key for mention in contents.mentions(file, whole=True)]
            if "" in found and (is_folder or 2 * found.count("") < len(found)):
                raise DataError(f"{file} has names that fit several images, or only in part ({found.count('')})")
            (lists[named[0]] if len(named) == 1 else both)[file] = frozenset(keys.intersection(found))
        else:
            continue
        read.append(file)
    if both and "train" not in lists:
        held = frozenset().union(*lists.get("val", {}).values())
        lists["train"] = {file: listed - held for file, listed in both.items()}
    return dict(lists), read


def _is_list(contents: Contents, file: str, keys: set[str], *, is_folder: bool) -> bool:
    """Whether a file names some of `keys`, and is no model's answers or a remark about an image or two."""
    found = [each for each in contents.mentions(file) if each.key in keys or (is_folder and not each.key)]
    lines = contents.lines(file)
    is_about_them = 2 * len(found) >= len(lines) or are_many(found, len(keys))
    return bool(found) and is_about_them and "confidence" not in lines[0]


def _flags(contents: Contents, file: str, read: list[str]) -> dict[str, str]:
    """The 0 or 1 of each image. The file names it, or gives the id that it has in a list of ids and paths."""
    rows = [_FLAG.fullmatch(line) for line in contents.lines(file, whole=True)]
    if not (flags := {row[1]: row[2] for row in rows if row}) or not all(rows[1:]):
        return {}
    for index in (each for each in contents.texts if each.lower().endswith(LIST_SUFFIXES) and each != file):
        head = contents.mentions(index)
        if head and all(key and len(cells) == 1 and cells[0] in flags for key, cells in head):
            key_of = {cells[0]: key for key, cells in contents.mentions(index, whole=True) if cells}
            if key_of.keys() == flags.keys():
                read.append(index)
                return {key_of[name]: flag for name, flag in flags.items()}
    return {key: flag for name, flag in flags.items() if (key := contents.image(name))}


def _first_fold(lists: _Lists) -> _Lists:
    """Of train1.txt to train10.txt and their partners, those with the lowest number."""
    numbers = {file: [*map(int, re.findall(r"\d{1,9}", file))] for files in lists.values() for file in files}
    chosen = {}
    for split, files in lists.items():
        are_folds = len({re.sub(r"\d+", "", file) for file in files}) == 1
        has_partners = any(
            numbers[file] == numbers[max(files)] for other in lists if other != split for file in lists[other]
        )
        first = min(files, key=numbers.__getitem__)
        chosen[split] = {first: files[first]} if are_folds and has_partners else files
    return chosen


def _split_of(lists: _Lists) -> dict[str, str]:
    split_of: dict[str, str] = {}
    for split, files in lists.items():
        if len(set(files.values())) > 1:
            raise DataError(f"{first_few(files)} give different {split} images")
        for key in sorted(files[min(files)]):
            # Data with one held-out part may list it under both names.
            if (other := split_of.setdefault(key, split)) != split and "train" in (split, other):
                raise DataError(f"{key} is in both {min(lists[other])} and {min(files)}")
            if split == "val":
                split_of[key] = split
    return split_of
