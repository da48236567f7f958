"""Where the images of a COCO file are."""

from pathlib import Path

from visgraft.data.archives.path import exists, is_file
from visgraft.data.formats.delimited.names import named_splits, table_split
from visgraft.data.formats.delimited.search import locate, matches
from visgraft.data.formats.other_places import ends, is_of_another_place, unshared
from visgraft.data.images.listing import list_images

_FILES_TRIED = 16


def find_files(path: Path, files: list[str], top: Path | None, *, as_written: bool) -> tuple[Path, list[str]]:
    """The first usual folder that holds the most of a sample of the images, and their paths from it.

    Unless they are wanted `as_written`, paths into a labelling tool's own storage are cut to the end that is here,
    and images that are in no usual folder are looked for under `top`.
    """
    folders, sample = _usual_folders(path.absolute()), files[:: max(len(files) // _FILES_TRIED, 1)]
    counts = {folder: sum(is_file(folder / name) for name in sample) for folder in folders}
    folder = max(counts, key=counts.__getitem__)
    if as_written:
        return folder, files
    if not counts[folder]:
        hits = {each: sum(_existing_end(each, name) is not None for name in sample) for each in folders}
        if not hits[folder := max(hits, key=hits.__getitem__)]:
            return (top and _searched(path, files, top)) or (folder, files)
    movable = (name for name in set(files) if not counts[folder] or is_of_another_place(name))
    moved = {name: end for name in movable if (end := _existing_end(folder, name) or _in_images(folder, name))}
    moved = unshared(files, moved)
    return folder, [moved.get(name, name) for name in files]


def _searched(path: Path, files: list[str], top: Path) -> tuple[Path, list[str]] | None:
    """Splits may reuse file names, so the folder of another split is not looked in."""
    split = table_split(path)
    images = [key for key in list_images(top)[0] if not split or named_splits(key.rpartition("/")[0]) <= {split}]
    return (top.absolute(), locate(files, images, path, split)) if matches(set(files), images) else None


def _usual_folders(path: Path) -> list[Path]:
    beside = path.parent
    names = dict.fromkeys([path.stem.rpartition("_")[2], path.stem.partition("_")[2], path.stem])
    homes = [beside, beside.parent] if beside.name.lower().startswith("annotation") else [beside]
    named = [home / middle / name for home in homes for middle in ("", "images") for name in names if name]
    general = [home / name for home in (beside, beside.parent) for name in ("", "images", "data", "JPEGImages")]
    # Splits may reuse file names, so a folder named for this file comes before the general ones.
    return [folder for folder in named + general if exists(folder) and folder.is_dir()]


def _existing_end(folder: Path, name: str) -> str | None:
    return next((end for end in ends(name) if is_file(folder / end)), None)


def _in_images(folder: Path, name: str) -> str | None:
    """For a file in which only some of the paths start at images/."""
    return (end := _existing_end(folder / "images", name)) and f"images/{end}"
