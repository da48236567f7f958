"""Finding the shards at a path, and the split of each."""

import glob
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from visgraft.core.errors import DataError, first_few
from visgraft.data.archives.path import ArchivePath, exists, is_file, locate
from visgraft.data.formats.tree import split_word
from visgraft.data.images.listing import IMAGE_SUFFIXES, is_litter, packed_folder, visible_entries
from visgraft.data.splits import split_name

MAX_SHARDS = 1_000_000

_DEPTH = 3
# A folder with so many images is one of images, and need not be listed to its end.
_MANY_IMAGES = 100
_RANGE = re.compile(r"(-?\d{1,30})\.\.(-?\d{1,30})")
_NUMBERED = re.compile(r"(.*?)[-_.]*(\d+)-of-(\d+)")


@dataclass
class Found:
    """The shards under `root`, sorted, and whether loose images lie there too."""

    root: Path
    shards: list[Path]
    has_images: bool = False


def is_pattern(path: Path) -> bool:
    """Whether `path` stands for shards as `train-{000..099}.tar` or `train-*.parquet` do."""
    return _pattern_suffix(path) in (".tar", ".parquet") and bool({"{", "*"} & set(str(path))) and not exists(path)


def find_shards(path: Path, suffix: str) -> Found:
    """The shards that a file, a folder or a pattern gives. A tar is a shard though it has been opened as a folder."""
    if is_pattern(path):
        return _expand(path) if _pattern_suffix(path) == suffix else Found(path, [])
    if suffix == ".tar" and isinstance(path, ArchivePath) and (place := locate(path)):
        file = next(each for each in map(Path, (path, *path.parents)) if is_file(each))
        is_whole_tar = place.archive.kind == "tar" and path in (file, packed_folder(ArchivePath(file)))
        return Found(file.parent, [file] if is_whole_tar else [])
    if is_file(path) or not exists(path):
        return Found(path.parent, [path] if is_file(path) and path.suffix.lower() == suffix else [])
    found = Found(path, [])
    if path.is_dir():
        _search(path, suffix, _DEPTH, found)
    found.shards.sort()
    return found


def by_split(found: Found, path: Path, notes: list[str]) -> dict[str | None, list[Path]]:
    """The shards of each split, by the words in their names or else in their folders'."""
    if len(found.shards) == 1 and not (path.is_dir() and found.root == path):
        return {None: found.shards}
    series: dict[_Series, list[Path]] = defaultdict(list)
    for shard in found.shards:
        series[_series(shard.relative_to(found.root))].append(shard)
    configs = sorted({each.config for each in series})
    if len(configs) > 1 and not is_pattern(path):
        raise _several_folders(path, configs, found.shards[-1].relative_to(found.root))
    splits: dict[str | None, list[_Series]] = defaultdict(list)
    for each in series:
        splits[each.split].append(each)
    if len(splits) > 1:
        splits.pop(None, None)
    chosen = {split: _one_series(candidates, series, path) for split, candidates in splits.items()}
    used = [each for candidates in chosen.values() for each in candidates]
    if rest := [shards[0].relative_to(found.root) for each, shards in series.items() if each not in used]:
        notes.append(f"{path}: left out shards that are not plainly train, val or test, such as {first_few(rest)}.")
    for each in used if not is_pattern(path) else ():
        if each.total and len(series[each]) < each.total:
            notes.append(f"{path} has only {len(series[each])} of the {each.total} shards like {series[each][0].name}.")
    return {split: sorted(shard for each in chosen[split] for shard in series[each]) for split in chosen}


def _several_folders(path: Path, configs: list[str], shard: Path) -> DataError:
    listed = first_few((each or "." for each in configs), 12)
    if all("=" in each for each in configs):
        return DataError(
            f"{path} keeps a column in the names of its folders, which are not read: {listed}. Write the shards "
            "again without partitioning by that column."
        )
    one = path / configs[-1] if (path / configs[-1]).is_dir() else path / shard.parent
    return DataError(
        f"{path} has shards in several folders, as a data set with several configurations does: {listed}. "
        f"Give one of them, such as {one}, or a pattern for shards that belong together, such as "
        f"'{path}{'/*' * len(shard.parts)}{shard.suffix}'."
    )


class _Series(NamedTuple):
    """What shards have in common that differ only by their numbers. `total` is 0 unless their names give it."""

    config: str
    split: str | None
    name: str
    total: int


def _series(shard: Path) -> _Series:
    numbered = _NUMBERED.match(shard.stem)
    name = numbered[1] if numbered else re.sub(r"[-_.]*\d+$", "", shard.stem)
    folders = shard.parts[:-1]
    split_folders = [folder for folder in folders if _split_in(folder)]
    if not _split_in(name) and split_folders:
        name = split_folders[-1]
    config = "/".join(folder for folder in folders if folder not in split_folders[-1:] or not _is_plain(folder, name))
    return _Series(config, _split_in(name), name, int(numbered[3]) if numbered else 0)


def _is_plain(folder: str, name: str) -> bool:
    """Whether a folder is that of a shard's split. One such as "train_only" may be a configuration instead."""
    return folder == name or split_name(folder) == _split_in(name)


def _split_in(name: str) -> str | None:
    """None too for a name of two splits, such as "train_val" or "trainval"."""
    if (word := split_word(name)) is None or ((other := split_word(word.rest)) and other.split != word.split):
        return None
    return word.split if word.is_whole or re.fullmatch("(?i)set|data|images", word.rest) else None


def _one_series(candidates: list[_Series], series: dict[_Series, list[Path]], path: Path) -> list[_Series]:
    """Series that state their length are whole data sets or splits, and perhaps old copies of each other."""
    if is_pattern(path):
        return candidates
    chosen = [each for each in candidates if split_name(each.name)] or candidates
    names = [series[each][0].name for each in chosen]
    is_repeated = chosen[0].total and len(series[chosen[0]]) > chosen[0].total
    if is_repeated or (len(chosen) > 1 and any(each.total for each in chosen)):
        listed = first_few(names if len(names) > 1 else [shard.name for shard in series[chosen[0]]])
        raise DataError(
            f"{path} has several sets of shards for {chosen[0].split or 'its data'}: {listed}. "
            "Move one away, or give a pattern for those to open, with * or {000..099}."
        )
    return chosen


def _search(folder: Path, suffix: str, depth: int, found: Found) -> None:
    shards, folders, images = [], [], 0
    for entry in visible_entries(folder):
        name = entry.name.lower()
        if entry.is_dir():
            folders.append(entry.name)
        elif name.endswith(suffix):
            shards.append(folder / entry.name)
        elif name.endswith(IMAGE_SUFFIXES) and (images := images + 1) == _MANY_IMAGES:
            shards, folders = [], []
            break
    found.shards += shards
    found.has_images |= bool(images)
    for inner in sorted(folders) if depth else ():
        _search(folder / inner, suffix, depth - 1, found)


def _pattern_suffix(path: Path) -> str:
    # Compressed shards are found too, to be refused for what they are.
    return ".tar" if path.name.lower().endswith((".tgz", ".tar.gz", ".tar.zst")) else path.suffix.lower()


def _expand(pattern: Path) -> Found:
    text, shards = pattern.as_posix(), set()
    too_many = DataError(f"{pattern} is past the limit of {MAX_SHARDS:,} shards. Correct the numbers in it.")
    if any(abs(int(last) - int(first)) >= MAX_SHARDS for first, last in _RANGE.findall(text)) or text.count("{") > 8:
        raise too_many
    try:
        for count, name in enumerate(islice(braceexpand(text, escape=False), MAX_SHARDS + 1)):
            matches = glob.glob(glob.escape(name).replace("[*]", "*"), recursive=True)  # noqa: PTH207
            if count == MAX_SHARDS or not matches:
                raise too_many if matches else DataError(f"{name} does not exist. Correct the pattern {pattern}.")
            shards |= {Path(match) for match in matches if not is_litter(Path(match).name)}
    except ValueError as error:
        raise DataError(f"{pattern} has braces that do not pair. Write a range as {{000..099}}.") from error
    fixed = os.path.dirname(re.split("[{*]", text)[0])  # noqa: PTH120 - Path would drop a last slash
    return Found(Path(fixed), sorted(shards))
