"""Which folders are splits and which are classes, told from how their names and contents repeat."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.tree import Tree, mostly_in, split_folders, split_word
from visgraft.data.splits import SPLITS, split_name
from visgraft.data.targets.class_column import spelling_key

# For each split, the folder whose subfolders are its classes. One without subfolders has no labels.
Layout = dict[str | None, Tree]
VARIANTS = ("classes", "splits", "inner")


def find_layout(root: Path, tree: Tree, variant: str, known: Collection[str]) -> Layout:
    """The one layout that fits. The user's `variant`, or else the spelling keys of `known` classes, settle a tie."""
    base = _base(tree, known)
    if variant == "classes":
        return {None: base}
    if not variant and base.children and all(spelling_key(name) in known for name in base.children):
        return _splits_in_classes(root, base) or {None: base}
    parts, is_sure = _find_splits(root, base)
    layout = _at_classes(parts, known)
    if variant:
        return _one_level_down(layout) if variant == "inner" else layout
    readings: dict[str, Layout] = {} if is_sure else {"classes": {None: base}}
    readings["classes" if None in layout else "splits"] = layout
    top = leading(layout)
    if _have_the_same_subfolders(top) or _is_nearly_one_folder(top) or _is_an_index(top):
        readings["inner"] = _one_level_down(layout)
    fitting = [each for each in readings.values() if all(spelling_key(name) in known for name in _classes(each))]
    if len(choices := fitting or list(readings.values())) == 1:
        return choices[0]
    lines = "".join(f"\n  --format folder:{name}: {_describe(each)}" for name, each in readings.items())
    if None in layout and len(top.children) <= len(SPLITS) and _have_the_same_subfolders(top):
        largest, *rest = sorted(top.children.values(), key=lambda child: -child.count)
        lines += (
            f"\nIf {first_few(top.children)} are splits, neither is right. Rename them to train, val or test, or give "
            f"the training folder and another apart, as in: {root / largest.path} --val {root / rest[0].path}"
        )
    raise DataError(f"{root} can be read in {len(readings)} ways. Choose one (`format=` in Python):{lines}")


def version_1_layout(root: Path, tree: Tree) -> Layout:
    """What the runs of version 1 hold a fingerprint of: splits only at the top, and only by their plain names."""
    named = [name for name in tree.children if split_name(name)]
    lone = tree.children[named[0]] if len(named) == 1 < len(tree.children) else None
    if not named or (lone and lone.own and len(lone.children) < 2):
        return {None: tree}
    by_split = {split: [name for name in named if split_name(name) == split] for split in SPLITS}
    return {split: _only(root, tree, split, names) for split, names in by_split.items() if names}


def leading(layout: Layout) -> Tree:
    """The split that says what the classes are."""
    return next(layout[split] for split in (None, *SPLITS) if split in layout)


def _base(tree: Tree, known: Collection[str]) -> Tree:
    """The folder that the data starts in, below those that only wrap it."""
    if all(spelling_key(name) in known for name in tree.children):
        return tree
    holders = [child for child in tree.children.values() if _holds_splits_of_classes(child.unwrapped())]
    if len(holders) == 1 and 2 * holders[0].count > tree.count and "train" not in map(split_name, tree.children):
        return holders[0].unwrapped()
    if (child := tree.wrapped()) is None:
        return tree
    return tree if split_name(next(iter(tree.children))) and not holders else _base(child, known)


def _holds_splits_of_classes(tree: Tree) -> bool:
    named = split_folders(tree)
    return len(named) > 1 and any(len(tree.children[names[0]].inner_names()) > 1 for names in named.values())


def _find_splits(root: Path, base: Tree) -> tuple[Layout, bool]:
    """The folder of each split, and whether those might not as well be classes."""
    named = split_folders(base)
    if by_name := _classes_in_split_names(base, named):
        return by_name, True
    # Folders such as test_easy and test_hard are left for the user to name.
    named = {
        split: names for split, names in named.items() if split == "train" or not names[1:] or split_name(names[0])
    }
    parts: Layout = {split: _only(root, base, split, names) for split, names in named.items()}
    taken = {names[0] for names in named.values()}
    others = {name: child for name, child in base.children.items() if name not in taken}
    is_alone = len(parts) == 1
    if "train" in parts and len(parts["train"].inner_names()) < 2 and len(others) > (0 if is_alone else 1):
        others[named["train"][0]] = parts.pop("train")  # Photos of trains, between "bus" and "truck".
    if not parts:
        return _splits_in_classes(root, base) or {None: base}, True
    inner = set().union(*(part.inner_names() for part in parts.values()))
    alike = [child for child in others.values() if mostly_in(child.inner_names(), inner)]
    if "train" in parts or not others:
        return parts, not is_alone or len(alike) == len(others)
    if len(alike) == 1:
        return {"train": alike[0], **parts}, len(others) == 1 or not is_alone
    rest = Tree.of_folders(base.path, dict(sorted(others.items())))
    return {"train": rest, **parts}, mostly_in(inner, rest.inner_names())


def _only(root: Path, tree: Tree, split: str, names: list[str]) -> Tree:
    if len(names) > 1:
        raise DataError(
            f"{root / tree.path} has two {split} splits, {names[0]} and {names[1]}. Merge them, or move one."
        )
    return tree.children[names[0]]


def _classes_in_split_names(base: Tree, named: Mapping[str, list[str]]) -> Layout:
    """As in train_cat, train_dog, test_cat and test_dog."""
    words = {name: word for name in base.children if (word := split_word(name)) and word.rest}
    is_flat = not any(child.children for child in base.children.values())
    if not is_flat or len(words) < len(base.children) or len(named) < 2 or len(named.get("train", ())) < 2:
        return {}
    parts: dict[str, dict[str, Tree]] = {}
    for name, word in words.items():
        if parts.setdefault(word.split, {}).setdefault(word.rest, base.children[name]) is not base.children[name]:
            return {}
    return {split: Tree.of_folders(base.path, children) for split, children in parts.items()}


def _splits_in_classes(root: Path, base: Tree) -> Layout:
    """As in cat/train and cat/test. Where a class has no training folder, all that is in no other split is that."""
    named = {name: split_folders(child) for name, child in base.children.items()}
    divided = sum(len(splits) > 1 or bool(splits and base.children[name].own) for name, splits in named.items())
    if divided < 2 or 2 * divided < len(named):
        return {}
    parts: dict[str, dict[str, Tree]] = {}
    for name, child in base.children.items():
        for split, names in named[name].items():
            parts.setdefault(split, {})[name] = _only(root, child, split, names)
        taken = {names[0] for names in named[name].values()}
        rest = Tree.of_folders(child.path, {each: tree for each, tree in child.children.items() if each not in taken})
        if "train" not in named[name] and (count := rest.count + len(child.own)):
            parts.setdefault("train", {})[name] = Tree(child.path, child.own, rest.children, count)
    return {split: Tree.of_folders(base.path, children) for split, children in parts.items()}


def _at_classes(parts: Layout, known: Collection[str]) -> Layout:
    """Go down in each split to where its classes are."""
    first = leading(parts)
    top = _without_copies(first.unwrapped(known))
    classes = {*known, *map(spelling_key, top.children)}
    layout: Layout = {}
    for split, part in parts.items():
        node = part.unwrapped(classes)
        # As in test/unknown/ and val/images/. Validation's other classes stay, since training must refuse them.
        is_foreign = top.children and classes.isdisjoint(map(spelling_key, node.children))
        if part is first:
            layout[split] = top
        elif is_foreign and (split == "test" or len(node.children) == 1) and not _have_the_same_subfolders(top):
            layout[split] = Tree(part.path, sorted(part.images()), {}, part.count)
        else:
            layout[split] = node
    return layout


def _without_copies(tree: Tree) -> Tree:
    """A folder that has the other folders' names inside it is a second set of those classes, and not one of them."""
    names = set(map(spelling_key, tree.children))
    inner = {name: child.inner_names() for name, child in tree.children.items()}
    kept = {name: child for name, child in tree.children.items() if len(inner[name] & names) < 2}
    return Tree(tree.path, tree.own, kept, tree.count) if len(kept) > 1 else tree


def _have_the_same_subfolders(tree: Tree) -> bool:
    """As day/ and night/ have, with cat/ and dog/ in each. Either level may then be the classes."""
    inner = [child.unwrapped().children for child in tree.children.values()]
    counts = Counter(spelling_key(name) for children in inner for name in children)
    shared = {name for name, count in counts.items() if count > max(len(inner) / 2, 1)}
    held = sum(child.count for children in inner for name, child in children.items() if spelling_key(name) in shared)
    return len(shared) > 1 and 2 * held > tree.count


def _is_nearly_one_folder(tree: Tree) -> bool:
    """As pets/, with cat/ and dog/ in it, is beside a few pictures in docs/."""
    divided = [child.unwrapped() for child in tree.children.values() if len(child.inner_names()) > 1]
    return len(divided) == 1 < len(tree.children) and divided[0].count - len(divided[0].own) >= 0.9 * tree.count


def _is_an_index(tree: Tree) -> bool:
    """As a/ and b/ are, with airfield/ and arch/ in the first, and bar/ in the second."""
    return (
        len(tree.children) > 1
        and all(
            len(letter) == 1
            and child.children
            and all(name.lower().startswith(letter.lower()) for name in child.children)
            for letter, child in tree.children.items()
        )
        and any(len(child.children) > 1 for child in tree.children.values())
    )


def _one_level_down(layout: Layout) -> Layout:
    lower: Layout = {}
    for split, tree in layout.items():
        by_name: dict[str, dict[str, Tree]] = {}
        for child in tree.children.values():
            for name, folder in child.unwrapped().children.items():
                by_name.setdefault(name, {})[folder.path] = folder
        classes = {name: Tree.of_folders(tree.path, folders) for name, folders in by_name.items()}
        lower[split] = Tree.of_folders(tree.path, classes) if classes else tree
    return lower


def _classes(layout: Layout) -> list[str]:
    return sorted(leading(layout).children)


def _describe(layout: Layout) -> str:
    splits = [split for split in SPLITS if split in layout]
    return f"the classes are {first_few(_classes(layout))}" + (f", in the splits {first_few(splits)}" if splits else "")
