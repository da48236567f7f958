"""The splits of photos with masks, from the names of their folders or from lists."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.layout import usual_columns
from visgraft.data.formats.masks.rules import WORD, says_mask, says_photo
from visgraft.data.formats.split_files import read_lines
from visgraft.data.formats.tree import split_word
from visgraft.data.splits import SPLITS, split_name

_LIST = re.compile(r"(?i)(train|val|valid|validation|test|trainval)(_?(list|set|ids|files))?\.(txt|lst|csv)")


def splits_by_folder(photos: Sequence[str], masks: Mapping[str, str]) -> dict[str, str | None]:
    """The split of each photo, which its own folders name, or else its mask's."""
    folders = {key.rpartition("/")[0] for key in (*photos, *masks.values())}
    words = {name: word for folder in folders for name in folder.split("/") if (word := split_word(name))}
    by_rest = defaultdict(set)
    for word in words.values():
        by_rest[word.rest.lower()].add(word.split)
    # A name such as test_tube needs a second sign.
    named = {
        name: word.split
        for name, word in words.items()
        if len(by_rest[word.rest.lower()]) > 1
        or all(each.isdigit() or says_mask(each) or says_photo(each) for each in WORD.findall(word.rest.lower()))
    }
    # The last counts: data/train_set/val is validation data.
    of_folder = {each: next(filter(None, map(named.get, reversed(each.split("/")))), None) for each in folders}
    return {
        photo: of_folder[photo.rpartition("/")[0]] or of_folder[masks.get(photo, photo).rpartition("/")[0]]
        for photo in photos
    }


def splits_by_list(root: Path, files: Sequence[str], photos: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The split of each photo that a list such as train.txt names, and those lists."""
    lists = [file for file in files if _LIST.fullmatch(file.rpartition("/")[2])]
    # VOC has other lists for its other tasks.
    lists = [file for file in lists if "/segmentation/" in f"/{file.lower()}"] or lists
    by_stem = defaultdict(list)
    tables = [file for file in files if file.lower().endswith((".csv", ".tsv"))]
    for photo in photos if lists or tables else ():
        by_stem[PurePosixPath(photo).stem].append(photo)
    listed: dict[str, tuple[str, set[str]]] = {}
    for file in lists:
        word = WORD.findall(file.rpartition("/")[2].lower())[0]
        split = "trainval" if word.startswith("trainval") else next(filter(None, [split_word(word)])).split
        found = {number: _photo(line, by_stem) for number, line in read_lines(root / file)}
        if not (named := set(filter(None, found.values()))):
            continue
        # A header may come first. The official test lists name images that come apart.
        if (lost := [number for number in list(found)[1:] if not found[number]]) and split != "test":
            raise DataError(
                f"line {lost[0]} of {root / file} names no photo, or several. Correct or remove the line, or add the "
                "photo."
            )
        if listed.setdefault(split, (file, named))[1] != named:
            raise DataError(f"{root} has several lists of {split} images: {listed[split][0]} and {file}. Keep one.")
    for file in () if listed else tables:
        listed = listed or {split: (file, named) for split, named in _in_column(root / file, by_stem).items()}
    if (both := listed.pop("trainval", None)) and "train" not in listed:
        listed["train"] = both[0], both[1] - listed.get("val", ("", set()))[1]
    split_of: dict[str, str] = {}
    for split in filter(listed.__contains__, reversed(SPLITS)):
        if split == "train" and (twice := sorted(listed[split][1] & split_of.keys())):
            raise DataError(
                f"{root / listed[split][0]} and {listed[split_of[twice[0]]][0]} both name {first_few(twice, 3)}. "
                "Remove them from one of the lists."
            )
        split_of |= dict.fromkeys(listed[split][1], split)
    return split_of, sorted({file for file, _ in listed.values()})


def _in_column(table: Path, by_stem: Mapping[str, list[str]]) -> dict[str, set[str]]:
    """The photos of each split, from a table that has a column of splits."""
    found: dict[str, set[str]] = defaultdict(set)
    column = None
    for _, line in read_lines(table):
        cells = [cell.strip('" ') for cell in re.split("[,;\t]", line)]
        if column is None:
            column = next(iter(usual_columns(cells, "split")), None)
        elif column < len(cells) and (split := split_name(cells[column])):
            # A file's name is surer than an id, which may be the number of the row.
            photos = (_photo(cell, by_stem) for cell in sorted(filter(None, cells), key=lambda cell: "." not in cell))
            found[split].update(islice(filter(None, photos), 1))
    return found


def _photo(line: str, by_stem: Mapping[str, list[str]]) -> str | None:
    """A line starts with a stem, a file's name or a path."""
    for cell in (line, re.split("[,;\t]", line)[0], *line.split()[:1]):
        path = PurePosixPath(cell.replace("\\", "/").strip('" '))
        found = by_stem.get(path.name) or by_stem.get(path.stem) or []
        if len(found) > 1:
            found = [photo for photo in found if PurePosixPath(photo).parent.name == path.parent.name]
        if len(found) == 1:
            return found[0]
    return None
