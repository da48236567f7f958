"""What each format makes of a path, or of the folders below it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Dataset
from visgraft.data.formats.format import DataFormat, DataOptions, Splits
from visgraft.data.formats.joining import for_task, join_sources
from visgraft.data.formats.leftovers import NOT_IMAGES
from visgraft.data.formats.mentions import Contents
from visgraft.data.formats.tree import MAX_DEPTH, Tree, split_folders, split_word
from visgraft.data.images.listing import IMAGE_SUFFIXES, visible_entries
from visgraft.data.splits import SPLITS

_MOST_SEARCHED = 50


@dataclass(frozen=True)
class Reading:
    """A format's `splits`, or the `fault` that it met.

    Attributes:
        parts: The datasets as the format gave them, before any were joined.
        is_of_siblings: It joins folders that lie side by side as classes do, or was found by a search among them.
        lists: The files that gave it its splits afterwards.
    """

    format: DataFormat
    seen: str
    splits: Splits = field(default_factory=dict)
    parts: Sequence[Dataset] = ()
    fault: DataError | None = None
    is_of_siblings: bool = False
    lists: Sequence[str] = ()

    @property
    def task(self) -> str:
        return next((part.task for part in self.splits.values() if part.task), "")

    @property
    def leaves_files(self) -> bool:
        """Whether class folders were read among other files. If not, a second listing to look at those is spared."""
        return any(NOT_IMAGES in note for part in self.splits.values() for note in part.notes)

    @property
    def can_train(self) -> bool:
        return any(part.truth is not None and not part.truth.training_fault(part) for part in self.splits.values())


def read_at(path: Path, formats: Sequence[DataFormat], options: DataOptions) -> list[Reading]:
    """The reading of each format that claims `path`."""
    return [_read(path, each, seen, options) for each in formats if (seen := each.claims(path, options))]


def read_below(path: Path, formats: Sequence[DataFormat], options: DataOptions, depth: int = 0) -> list[Reading]:
    """The readings of data that is wrapped in a folder, or has a folder for each split or each batch."""
    if not formats or depth == MAX_DEPTH:
        return []
    names = sorted(entry.name for entry in visible_entries(path) if entry.is_dir())
    names = [name for name in names if _may_hold_images(path / name)] or names
    if len(names) == 1 and not _has_loose_images(path):
        below = path / names[0]
        return read_at(below, formats, options) or read_below(below, formats, options, depth + 1)
    if len(names) < 2:
        return []
    named = split_folders(Tree.of_folders("", {name: _outline(path / name, name) for name in names}))
    folders: dict[str, str | None] = {name: split for split in SPLITS for name in named.get(split, ())}
    if "train" not in named:
        folders = dict.fromkeys(names)
    readings = []
    for each in formats:
        needed = named.get("train") or folders
        if all(each.claims(path / name, options) for name in needed):
            readings.append(_read_together(path, folders, each, options))
    return readings


def read_searched(contents: Contents, formats: Sequence[DataFormat], options: DataOptions) -> list[Reading]:
    """The readings of annotations that lie in no usual place."""
    if not (searches := [(each, each.search) for each in formats if each.search]):
        return []
    path, (images, files) = contents.root, contents.listed
    found = [(each, seen) for each, search in searches if (seen := search(path, images, files, options))]
    return [replace(_read(path, each, seen, options), is_of_siblings=True) for each, seen in found]


def _may_hold_images(folder: Path) -> bool:
    """False only for a small folder without any, such as one of scripts."""
    pending = [folder]
    for searched, each in enumerate(pending):
        for entry in visible_entries(each):
            if searched == _MOST_SEARCHED or entry.name.lower().endswith(IMAGE_SUFFIXES):
                return True
            if entry.is_dir():
                pending.append(each / entry.name)
    return False


def _has_loose_images(folder: Path) -> bool:
    """More than a cover picture or two."""
    return sum(entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in visible_entries(folder)) > 2


def _outline(folder: Path, name: str) -> Tree:
    """As much of a folder as tells a split from a class."""
    inner = (entry.name for entry in visible_entries(folder) if entry.is_dir()) if split_word(name) else ()
    return Tree.of_folders(f"{name}/", {each: Tree() for each in inner})


def _read(path: Path, data_format: DataFormat, seen: str, options: DataOptions) -> Reading:
    try:
        splits = {split: for_task(part, options.task) for split, part in data_format.open(path, options).items()}
    except DataError as fault:
        return Reading(data_format, seen, fault=fault)
    for part in splits.values():
        part.format = data_format.name
    return Reading(data_format, seen, splits, list(splits.values()))


def _read_together(
    path: Path, folders: dict[str, str | None], data_format: DataFormat, options: DataOptions
) -> Reading:
    """`folders` has the split of each, or None where they are only pieces of the data."""
    found = {name: each for name in folders for each in read_at(path / name, [data_format], options)}
    seen = f"{data_format.description} in each of {first_few(found)}"
    together = Reading(data_format, seen, is_of_siblings=not any(folders.values()))
    try:
        sources = []
        for name, each in found.items():
            if each.fault:
                raise each.fault
            split = folders[name]
            sources += [(name, {split or own: part}) for own, part in each.splits.items()]
        splits = join_sources(sources, str(path))
    except DataError as fault:
        return replace(together, fault=fault)
    return replace(together, splits=splits, parts=[part for each in found.values() for part in each.parts])
