"""Image folders: a folder a class, with or without `train/`, `val/` and `test/` above them."""

from collections import Counter, defaultdict
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Paired
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.images.decode import read_encoded
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import list_images, visible_entries
from visgraft.data.splits import split_name
from visgraft.data.targets.class_column import class_list
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets


def claims_folder(path: Path, options: DataOptions = NO_OPTIONS) -> str | None:
    return "folders of images" if path.is_dir() else None


def open_folder_splits(root: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split of an image folder. Images that lie in no class folder give a split without labels."""
    images, others = list_images(root)
    if not images:
        found = f" It holds {first_few(others)}." if others else ""
        raise DataError(f"{root} holds no images.{found} Put the images of each class into a folder of its own.")
    by_top_folder = defaultdict(list)
    for key in images:
        by_top_folder[_class_folder(key, 0)].append(key)
    split_folders = _find_split_folders(root, by_top_folder)
    depth = 1 if split_folders else 0
    keys_by_split: dict[str | None, list[str]] = {None: images}
    strays = []
    if split_folders:
        keys_by_split = {split: by_top_folder.pop(folder) for split, folder in split_folders.items()}
        strays = [key for keys in by_top_folder.values() for key in keys]

    names_by_split = {}
    for split, keys in keys_by_split.items():
        names = [_class_folder(key, depth) for key in keys]
        if any(names):
            strays += [key for key, name in zip(keys, names, strict=True) if not name]
            keys_by_split[split] = [key for key, name in zip(keys, names, strict=True) if name]
            names_by_split[split] = [name for name in names if name]
    classes = class_list(name for names in names_by_split.values() for name in names)

    left_out = {
        "images outside the class folders": sorted(strays),
        "files that are not images": [key for key in others if _class_folder(key, depth)],
        "folders without images": _empty_folders(root, list(split_folders.values()), images),
    }
    notes = [f"{root}: left out {what}: {first_few(names)}." for what, names in left_out.items() if names]
    if not split_folders:
        notes += [f"{root}: {name} is taken for a class, not a split." for name in classes if split_name(name)]
    truths: dict[str | None, Targets] = {}
    for split, names in names_by_split.items():
        if options.task == Tags.task:
            tags = _merge_copies(root, keys_by_split[split], names)
            keys_by_split[split], truths[split] = list(tags), Tags.from_names(list(tags.values()), classes)
        else:
            truths[split] = ClassLabels.from_names(names, classes)
    return {
        split: Paired(ImageFiles(root, root, keys), truths.get(split), classes=classes, notes=notes)
        for split, keys in keys_by_split.items()
    }


def _merge_copies(root: Path, keys: list[str], names: list[str]) -> dict[str, list[str]]:
    """The tags of each image. One with several lies in the folder of each, under the same file name."""
    tags: dict[str, list[str]] = {}
    firsts: dict[tuple[str, bytes], str] = {}
    file_names = Counter(key.rpartition("/")[2] for key in keys)
    for key, name in zip(keys, names, strict=True):
        first, file_name = key, key.rpartition("/")[2]
        if file_names[file_name] > 1 and (root / key).is_file():
            with suppress(DataError):  # The check of the images reports it.
                first = firsts.setdefault((file_name, sha256(read_encoded(root / key)).digest()), key)
        tags.setdefault(first, []).append(name)
    return tags


def _class_folder(key: str, depth: int) -> str:
    """The folder at `depth` in a path, or "" if the file lies higher."""
    parts = key.split("/", depth + 1)
    return parts[depth] if len(parts) > depth + 1 else ""


def _find_split_folders(root: Path, by_top_folder: dict[str, list[str]]) -> dict[str, str]:
    """The folder of each split, or nothing if the top folders are classes."""
    named = {folder: split for folder in by_top_folder if (split := split_name(folder))}
    beside_others = len(named) < len(by_top_folder.keys() - {""})
    # A lone "train" folder of photos between "bus" and "truck" is a class.
    if beside_others and len(named) == 1:
        below = {_class_folder(key, 1) for key in by_top_folder[next(iter(named))]}
        if "" in below and len(below) <= 2:
            return {}
    folders: dict[str, str] = {}
    for folder, split in named.items():
        if folders.setdefault(split, folder) != folder:
            raise DataError(f"{root} has two {split} splits, {folders[split]} and {folder}. Merge them, or move one.")
    return folders


def _empty_folders(root: Path, split_folders: list[str], images: list[str]) -> list[str]:
    """The folders without images at the levels of splits and classes."""
    parents = {key.rpartition("/")[0] for key in images}
    used = {"/".join(parent.split("/")[:levels]) for parent in parents for levels in (1, 2)}
    prefixes = ["", *(f"{folder}/" for folder in split_folders)]
    present = {prefix + entry.name for prefix in prefixes for entry in visible_entries(root / prefix) if entry.is_dir()}
    return sorted(present - used)
