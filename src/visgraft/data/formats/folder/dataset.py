"""Image folders: a folder a class, with or without folders for the splits."""

from itertools import repeat
from pathlib import Path

from visgraft.core.errors import ConfigError, DataError, first_few, suggest
from visgraft.data.archives.members import ARCHIVE_SUFFIXES
from visgraft.data.dataset import Paired
from visgraft.data.formats.folder.copies import find_copies
from visgraft.data.formats.folder.flat_split import listed_classes
from visgraft.data.formats.folder.layout import VARIANTS, Layout, find_layout, leading, version_1_layout
from visgraft.data.formats.format import NO_OPTIONS, DataOptions, Splits
from visgraft.data.formats.leftovers import NOT_IMAGES, is_paperwork, left_out
from visgraft.data.formats.tree import Tree, split_word
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import IMAGE_SUFFIXES, list_images, visible_entries
from visgraft.data.splits import split_name
from visgraft.data.targets.class_column import class_list, respelling, spelling_key, spelt_twice
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets

# The class of each image of a split, or "" for all of them.
Labels = dict[str, str]
# Above this share of photos in several classes, they are more than slips.
_MOST_COPIES = 0.02


def claims_folder(path: Path, options: DataOptions = NO_OPTIONS) -> str | None:
    return "folders of images" if path.is_dir() else None


def open_folder_splits(root: Path, options: DataOptions = NO_OPTIONS) -> Splits:
    """Open each split of an image folder. Images that lie in no class folder give a split without labels."""
    variant = (options.format or "").partition(":")[2]
    if variant and variant not in VARIANTS:
        known = [f"folder:{name}" for name in VARIANTS]
        raise ConfigError(f"there is no format {options.format}.{suggest(variant, VARIANTS)} Use {first_few(known)}.")
    is_new = options.version > 1
    images, others = list_images(root)
    if not is_new:  # The first release did not count these as images.
        others = sorted(others + [key for key in images if key.lower().endswith(".hif")])
        images = [key for key in images if not key.lower().endswith(".hif")]
    every_other, tree = others, Tree.of_images(images)
    hidden = _hidden_images(root, tree)
    # No program's own folder starts as .308 or .22 does.
    dotted = {folder: name for folder in hidden if (name := folder.rpartition("/")[2])[1].isdigit()}
    numbers = [key for each, name in dotted.items() if name in (options.names or [name]) for key in hidden[each]]
    if is_new and numbers:
        tree = Tree.of_images(images := sorted(images + numbers))
    if not images:
        found = f" It holds {first_few(others)}." if others else ""
        if archives := [file for file in others if file.lower().endswith(ARCHIVE_SUFFIXES)]:
            raise DataError(f"{root} holds no images.{found} {_archive_advice(root, archives)}")
        raise DataError(f"{root} holds no images.{found} Put the images of each class into a folder of its own.")

    try:
        layout = _layout(root, tree, variant, options) if is_new else version_1_layout(root, tree)
    except DataError:
        if not (is_new and "folder" in options.prefer):
            raise
        # The doubt is newer than the run, whose fingerprint tells whether this is still its data.
        layout = _layout(root, tree, variant or "splits", options)
    labels = {split: _labels(folder) for split, folder in layout.items()}
    names = class_list(leading(layout).children)
    for split, folder in layout.items():
        if is_new and split and names and not folder.children:
            file, listed = listed_classes(root, split, folder, others, names) or ("", labels[split])
            labels[split], others = dict(sorted(listed.items())), [each for each in others if each != file]
    present = set[str]().union(*(each.values() for each in labels.values()))
    if is_new and (other := respelling(present, names)):  # val/Cat is train/cat.
        labels = {split: {key: other.get(name, name) for key, name in each.items()} for split, each in labels.items()}
        present = {other.get(name, name) for name in present}
    classes = class_list(present - {""})

    is_hidden = {key for keys in hidden.values() for key in keys}
    unused = is_hidden.union(images if sum(map(len, labels.values())) != len(images) else ())
    for each in labels.values():
        unused = {key for key in unused if key not in each}
    notes = [
        *left_out(root, "images without a class or split", sorted(unused - is_hidden)),
        *left_out(root, "images in hidden folders, whose names start with a dot", sorted(unused & is_hidden)),
        *left_out(root, NOT_IMAGES, [file for file in others if not is_paperwork(file)]),
        *left_out(root, "empty folders", _empty_folders(root, tree, layout, every_other)),
    ]
    if None in layout and not variant:
        notes += [f"{root}: {name} is taken for a class, not a split." for name in classes if split_name(name)]
    if twice := spelt_twice(classes):
        notes.append(f"{root}: {twice[0]!r} and {twice[1]!r} are taken for two classes.")
    splits: Splits = {}
    for split, each in labels.items():
        keys, truth = _targets(root, each, classes, options, notes)
        splits[split] = Paired(ImageFiles(root, root, keys), truth, classes=classes, notes=notes)
    return splits


def _archive_advice(root: Path, archives: list[str]) -> str:
    by_split = {word.split: file for file in reversed(archives) if (word := split_word(Path(file).name))}
    if len(archives) > 1 and "train" not in by_split:
        return "Give one archive if it has all the data. Else unpack each into a folder of its own, and give this path."
    val = f" --val {root / by_split['val']}" if "val" in by_split and "train" in by_split else ""
    test = " The test archive is for `visgraft evaluate`." if "test" in by_split and "train" in by_split else ""
    return f"Give an archive itself, such as {root / by_split.get('train', archives[0])}{val}.{test}"


def _layout(root: Path, tree: Tree, variant: str, options: DataOptions) -> Layout:
    """Raises where the folders may well mean something else than classes, unless a variant or a model says they do."""
    are_classes = bool(tree.children) and set(class_list(tree.children)) <= set(options.names)
    layout = find_layout(root, tree, variant, set(map(spelling_key, options.names)))
    top, way_out = leading(layout), f"--format folder:{'classes' if None in layout else 'splits'}"
    if not variant and (twice := spelt_twice(top.children)) and not set(twice) <= set(options.names):
        raise DataError(
            f"{root / top.path} has the folders {twice[0]!r} and {twice[1]!r}, which look like one class. "
            f"Merge them, or pass {way_out} if they are two."
        )
    if not variant and not are_classes and top.children and 2 * len(top.own) > top.count:
        raise DataError(
            f"{len(top.own)} of the {top.count} images in {root / top.path} lie in no class folder, such as "
            f"{top.own[0]}. Sort them into classes or give a label table, or pass {way_out} to leave them out and "
            f"take {first_few(top.children)} for the classes."
        )
    return layout


def _labels(folder: Tree) -> Labels:
    labels: Labels = {}
    for name, child in folder.children.items():
        labels.update(zip(child.images(), repeat(name)))
    if (keys := sorted(labels)) != list(labels):
        labels = {key: labels[key] for key in keys}
    return labels or dict.fromkeys(folder.own, "")


def _targets(
    root: Path, labels: Labels, classes: list[str], options: DataOptions, notes: list[str]
) -> tuple[list[str], Targets | None]:
    if not any(labels.values()):
        return list(labels), None
    if options.task == Tags.task:
        tags = {key: [name] for key, name in labels.items()}
        for first, *later in find_copies(root, labels, quickly=False):
            tags[first] += [tags.pop(key)[0] for key in later]
        return list(tags), Tags.from_names(list(tags.values()), classes)
    if options.task is None and options.version > 1 and (copies := find_copies(root, labels, quickly=True)):
        found = f"{root} has photos in several class folders ({len(copies)}), such as {' and '.join(copies[0][:2])}."
        # Tags that every photo has would be no reading at all.
        tell_nothing = sum(len(group) for group in copies if len(group) == len(classes)) == len(labels)
        if len(copies) > _MOST_COPIES * len(labels) and not tell_nothing:
            raise DataError(
                f"{found} Pass --task multilabel if the folders are tags, or --task classify to take each copy as a "
                "sample."
            )
        notes.append(f"{found} Each copy is taken as a sample.")
    return list(labels), ClassLabels.from_names(list(labels.values()), classes)


def _hidden_images(root: Path, tree: Tree) -> dict[str, list[str]]:
    """The images of each hidden folder that lies beside other folders of images."""
    found = {}
    levels = [node.path for node in tree.walk() if node.children or node is tree]
    # A split may have only such classes.
    levels += [f"{name}/" for name in _subfolders(root) if split_name(name) and name not in tree.children]
    for level in levels:
        for folder in sorted(each for each in (root / level).iterdir() if each.name.startswith(".")):
            # A repository or an environment is not searched, nor is a folder that cannot be listed.
            try:
                if folder.name[1].isdigit() or any(
                    each.name.lower().endswith(IMAGE_SUFFIXES) for each in visible_entries(folder)
                ):
                    path = level + folder.name
                    found[path] = [f"{path}/{key}" for key in list_images(folder)[0]]
            except DataError:
                continue
    return found


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if entry.is_dir()]


def _empty_folders(root: Path, tree: Tree, layout: Layout, files: list[str]) -> list[str]:
    """The folders at the levels of splits and classes that hold neither images nor other `files`."""
    filled = Tree.of_images(files).walk()
    taken = {node.path for node in (*filled, *tree.walk())}
    levels = {"", *(folder.path for folder in layout.values())}
    present = (level + name for level in levels for name in _subfolders(root / level))
    return sorted(folder for folder in present if f"{folder}/" not in taken)
