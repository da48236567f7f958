"""The folders that hold images, as a tree, and which of them are splits."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Self

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.names import is_plain_folder
from visgraft.data.splits import SPELLINGS, split_name
from visgraft.data.targets.class_column import spelling_key

MAX_DEPTH = 100
_WORDS = {**SPELLINGS, "eval": "val", "evaluation": "val", "holdout": "test"}
_ANY_WORD = "|".join(sorted(_WORDS, key=len, reverse=True))
_WHOLE_WORD = re.compile(rf"(?<![a-z])({_ANY_WORD})(?![a-z])")
_GLUED_WORD = re.compile(rf"(?<![a-z])({_ANY_WORD})|({_ANY_WORD})(?![a-z])")


@dataclass
class Tree:
    """A folder. `own` are the images directly in it, and `count` is the number at any depth."""

    path: str = ""
    own: list[str] = field(default_factory=list)
    children: dict[str, "Tree"] = field(default_factory=dict)
    count: int = 0

    @classmethod
    def of_images(cls, keys: Iterable[str]) -> Self:
        by_folder: dict[str, list[str]] = {}
        for key in keys:
            by_folder.setdefault(key.rpartition("/")[0], []).append(key)
        root = cls()
        for folder, own in by_folder.items():
            if folder.count("/") >= MAX_DEPTH:
                raise DataError(f"{own[0]:.200} lies more than {MAX_DEPTH} folders deep. Move it higher.")
            node: Tree = root
            for name in folder.split("/") if folder else ():
                node.count += len(own)
                node = node.children.setdefault(name, Tree(f"{node.path}{name}/"))
            node.own, node.count = own, node.count + len(own)
        return root

    @classmethod
    def of_folders(cls, path: str, children: dict[str, "Tree"]) -> Self:
        return cls(path, [], children, sum(child.count for child in children.values()))

    def walk(self) -> Iterator["Tree"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def images(self) -> list[str]:
        return list(chain.from_iterable(node.own for node in self.walk()))

    def unwrapped(self, classes: Collection[str] = ()) -> "Tree":
        """Past the lone folders that only hold further folders. `classes` are spelling keys of names that do not."""
        node = self
        while (child := node.wrapped()) and spelling_key(next(iter(node.children))) not in classes:
            node = child
        return node

    def wrapped(self) -> "Tree | None":
        """The only subfolder, if most images lie deeper still."""
        child = next(iter(self.children.values())) if len(self.children) == 1 else None
        return child if child and 2 * (child.count - len(child.own)) > self.count else None

    def inner_names(self) -> set[str]:
        """The spelling keys of what would be this folder's classes."""
        return set(map(spelling_key, self.unwrapped().children))


class SplitWord(NamedTuple):
    """A name such as "seg_train": the split that it speaks of, and the `rest` of it."""

    split: str
    rest: str
    is_whole: bool


def split_word(name: str) -> SplitWord | None:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    for pattern in (_WHOLE_WORD, _GLUED_WORD):
        if match := pattern.search(spaced.lower()):
            rest = f"{spaced[: match.start()]} {spaced[match.end() :]}".strip(" _-.")
            return SplitWord(_WORDS[match.group()], rest, pattern is _WHOLE_WORD)
    return None


def split_folders(tree: Tree) -> dict[str, list[str]]:
    """The subfolders that stand for each split.

    A name that only holds a split's word may be a class, as "test_tube" is. It needs a second sign: another split's
    folder with the same rest of the name or the same subfolders, that splits are much of what lies here, or a rest
    that says nothing, as in "test_images" and "test1".
    """
    words = {name: word for name in tree.children if (word := split_word(name))}
    inner = {name: tree.children[name].inner_names() for name in words}
    by_rest = Counter(rest for _, rest in {(word.split, word.rest.lower()) for word in words.values()})
    by_inner = Counter(each for _, each in {(words[name].split, each) for name in words for each in inner[name]})
    are_common = 3 * len(words) >= len(tree.children) and any(len(names) > 1 for names in inner.values())
    are_all = len(words) == len(tree.children) and any(map(split_name, words))
    plain: dict[str, list[str]] = {}
    adorned: dict[str, list[str]] = {}
    for name, word in words.items():
        shares_folders = 2 * sum(by_inner[each] > 1 for each in inner[name]) > len(inner[name]) > 1
        says_no_more = word.rest.isdigit() or is_plain_folder(word.rest)
        if split_name(name):
            plain.setdefault(word.split, []).append(name)
        elif (
            by_rest[word.rest.lower()] > 1
            or shares_folders
            or says_no_more
            or (word.is_whole and (are_common or are_all))
        ):
            adorned.setdefault(word.split, []).append(name)
    return adorned | plain


def mostly_in(names: Collection[str], others: Collection[str]) -> bool:
    """Whether at least half of `names`, and at least one, are among `others`."""
    return 2 * sum(name in others for name in names) >= max(len(names), 1)
