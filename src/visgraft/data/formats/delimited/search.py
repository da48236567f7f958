"""Finding the images of a table whose paths lack their folder or their extension, or are those of another machine."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from posixpath import dirname, splitext

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.names import is_plain_folder, named_splits, words
from visgraft.data.formats.other_places import ends, is_of_another_place, unshared
from visgraft.data.images.listing import IMAGE_SUFFIXES

# By the folder from which they lead, the files that each name could mean.
Matches = dict[str, dict[str, list[str]]]


def matches(names: Collection[str], files: Sequence[str]) -> Matches:
    """A name means each file whose path ends in it. One of another place is cut to its longest end that does."""
    found = _ending_in(names, files)
    known = {name for by_name in found.values() for name in by_name}
    lost = {name: list(ends(name)) for name in names if name not in known and (not found or is_of_another_place(name))}
    if not lost:
        return found
    homes: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for folder, by_end in _ending_in({end for each in lost.values() for end in each}, files).items():
        for end, hits in by_end.items():
            homes[end][folder] = hits
    here = {part for folder in {dirname(file) for file in files} for part in folder.split("/")}
    for name, candidates in lost.items():
        end = next((end for end in candidates if end in homes), "")
        for folder, hits in homes.get(end, {}).items():
            if hits == [end] or (is_of_another_place(name) and _may_be_renamed(name.removesuffix(end), folder, here)):
                found[folder][name] += hits
    return found


def _may_be_renamed(written: str, folder: str, here: Collection[str]) -> bool:
    """A missing cats/1.jpg is not dogs/1.jpg, nor is val/1.jpg the one in train/."""
    last = written.rstrip("/").rpartition("/")[2]
    return not (last and last in here) and not (named_splits(last) and named_splits(folder) - named_splits(last))


def _ending_in(names: Collection[str], files: Sequence[str]) -> Matches:
    found: Matches = defaultdict(lambda: defaultdict(list))
    for file in files:
        for tail in _tails(file):
            stem = splitext(tail)[0]
            # A spreadsheet drops the zeros in front of a number.
            for name in {tail, stem, (stem.lstrip("0") or "0") if stem.isdigit() else stem}:
                if name in names:
                    found[file.removesuffix(tail)][name].append(file)
    return found


def locate(names: Sequence[str], files: Sequence[str], table: Path, split: str | None) -> list[str]:
    """The file of each name. One that has none gets the path where it should be, so that it is reported as missing."""
    found = _choose_folders(matches(set(names), files), table, split)
    file_of = {}
    for by_name in found.values():
        for name, (file, *more) in by_name.items():
            if more:
                raise DataError(f"{name!r} in {table} could be {file} or {more[0]}. Write the whole file names there.")
            file_of[name] = file
    # Only these may have been cut.
    if cut := {name: file for name, file in file_of.items() if "/" in name and not file.endswith(name)}:
        kept = unshared([*(file_of[name] for name in file_of.keys() - cut.keys()), *cut], cut)
        file_of = {name: file for name, file in file_of.items() if name in kept or name not in cut}
    file_of |= {name: name for name in names if name not in file_of and is_of_another_place(name)}
    folder = max(found, key=lambda folder: len(found[folder]), default="")
    suffix = Path(next(iter(file_of.values()), "")).suffix
    return [file_of.get(name) or folder + name + suffix * (not name.lower().endswith(IMAGE_SUFFIXES)) for name in names]


def _choose_folders(found: Matches, table: Path, split: str | None) -> Matches:
    """Splits may reuse file names, and masks or thumbnails always do. Folders that share no name all count."""
    splits = {folder: named_splits(folder) for folder in found}
    if any(split in each for each in splits.values()):
        found = {folder: found[folder] for folder in found if split in splits[folder] or not splits[folder]}
    most = max(map(len, found.values()), default=0)
    preferences: list[Callable[[str], bool]] = [
        lambda folder: splits[folder] <= {split, "train"},
        lambda folder: folder.lower() == f"{table.stem.lower()}/",
        lambda folder: all(map(is_plain_folder, folder.split("/")[:-1])),
        lambda folder: all(map(is_plain_folder, words(folder))),
        lambda folder: 2 * len(found[folder]) > most,
    ]
    for is_preferred in preferences:
        if not _overlap(found):
            return found
        found = {folder: found[folder] for folder in found if is_preferred(folder)} or found
    if _overlap(found):
        raise DataError(
            f"the images of {table} could be those in {first_few(folder[:-1] or '.' for folder in sorted(found))}. "
            "Put the folder's name in front of each path."
        )
    return found


def _overlap(found: Matches) -> bool:
    return len({name for names in found.values() for name in names}) < sum(map(len, found.values()))


def _tails(path: str) -> Iterator[str]:
    """a/b/c, b/c and c."""
    while path:
        yield path
        path = path.partition("/")[2]
