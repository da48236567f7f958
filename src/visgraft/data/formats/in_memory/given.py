"""The targets that a user's own dataset gives, in any usual form, and the kind that they turn out to be."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from visgraft.core.errors import DataError
from visgraft.data.formats.format import DataOptions
from visgraft.data.images.images import Images
from visgraft.data.targets.class_column import look_like_classes
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import LARGEST_VALUE, Values, unnamed_targets

MAX_NUMBERED_CLASSES = 1_000_000

Item = int | float | str


@dataclass(frozen=True)
class Flags:
    """A vector of 0 and 1, kept as the positions of its ones, since it may be thousands long."""

    length: int
    ones: tuple[int, ...]
    has_integers: bool


# None is a missing target.
Given = Item | tuple[Item, ...] | Flags | None


def as_given(value: Any, location: str) -> Given:
    """A target as plain, comparable values. It may be a name, a number, or a list, array or tensor of them."""
    if hasattr(value, "reshape") and hasattr(value, "tolist"):
        flat = value.reshape(-1).tolist()
        if len(flat) != 1 and sum(side > 1 for side in value.shape) > 1:
            raise _refusal(value, location)
        value = flat[0] if len(flat) == 1 else flat
    if value is None or isinstance(value, Item):
        return value
    if not isinstance(value, list | tuple | set | frozenset):
        raise _refusal(value, location)
    items = list(value)
    if not (kinds := set(map(type, items))) <= {bool, int, float, str}:
        items = [as_given(item, location) if not isinstance(item, list | tuple) else None for item in items]
        if not all(isinstance(item, Item) for item in items):
            raise _refusal(value, location)
        kinds = set(map(type, items))
    if isinstance(value, set | frozenset):
        return tuple(sorted(items, key=str))
    if items and set(items) <= {0, 1}:
        return Flags(len(items), tuple(np.flatnonzero(items).tolist()), int in kinds)
    return tuple(items)


def shown(given: Given) -> str:
    """A target, for a message."""
    return f"{list(_items(given)) if isinstance(given, tuple | Flags) else given!r}"[:80]


def as_tag_numbers(given: Given) -> Given:
    """For `Sample.tags`, where [0, 1] is two tags. A longer vector of 0 and 1 can only be multi-hot."""
    is_list = isinstance(given, Flags) and given.has_integers and len(set(_items(given))) == given.length
    return _items(given) if is_list else given


def read_targets(given: Sequence[Given], images: Images, own_names: list[str], options: DataOptions) -> Targets:
    """The targets of all items. `own_names` are the dataset's `classes`, if it has them."""
    if None in given:
        raise DataError(f"the target of {images.location(given.index(None))} is missing. Give it one, or remove it.")
    has_names = [isinstance(item, str) for each in given for item in ([0] if isinstance(each, Flags) else _items(each))]
    if any(has_names) and not all(has_names):
        raise DataError(f"{images.source} has both names and numbers as labels. Use one kind.")
    task = options.task
    if task not in (ClassLabels.task, Tags.task, Values.task):
        task = _task_of(given, images, own_names, has_names=any(has_names), must_tell=task is None)
    if task == Values.task:
        return _values(given, images, own_names, options.names)
    if task == Tags.task:
        return _tags(given, images, own_names)
    if all(isinstance(each, Item) for each in given):
        if any(has_names):
            return ClassLabels.from_names(names := [str(each) for each in given], sorted(set(names)))
        return ClassLabels(given, numbered_classes(map(_items, given), images, own_names))  # type: ignore[arg-type]
    tags = _tags(given, images, own_names)
    for index in range(len(tags)):
        if len(tags.of(index)) != 1:
            raise DataError(f"{images.location(index)} has {len(tags.of(index))} classes. Pass task='multilabel'.")
    return ClassLabels([tags.of(index)[0] for index in range(len(tags))], tags.names)


def numbered_classes(labels_of_each_item: Iterable[Iterable[Any]], images: Images, own_names: list[str]) -> list[str]:
    """The class list for labels that are numbers, after a check of each."""
    limit, highest = len(own_names) or MAX_NUMBERED_CLASSES, 0
    for index, labels in enumerate(labels_of_each_item):
        for label in labels:
            if not 0 <= label < limit or label != int(label):
                raise DataError(
                    f"{images.location(index)} has the label {label}. Labels must be whole numbers from 0 to "
                    f"{limit - 1}. For numbers to predict, pass task='regress'."
                )
            highest = max(highest, int(label))
    return own_names or [str(number) for number in range(highest + 1)]


def _task_of(given: Sequence[Given], images: Images, own_names: list[str], *, has_names: bool, must_tell: bool) -> str:
    are_single = all(isinstance(each, Item) for each in given)
    if has_names:
        return ClassLabels.task if are_single else Tags.task
    if _vector_length(given, own_names):
        is_one_hot = all(isinstance(each, Flags) and len(each.ones) == 1 for each in given)
        return ClassLabels.task if is_one_hot else Tags.task
    numbers = Counter(item for each in given for item in _items(each) if not isinstance(item, str))
    if not all(isinstance(number, int) or number.is_integer() for number in numbers):
        return Values.task
    if are_single:
        are_floats = any(isinstance(number, float) for number in numbers)
        if (own_names and not (are_floats and len(own_names) == 1)) or look_like_classes(numbers) or not must_tell:
            return ClassLabels.task
        others = "task='classify' if they are classes"
    elif len({len(_items(each)) for each in given}) > 1:
        return Tags.task
    elif any(isinstance(number, float) for number in numbers) or not must_tell:
        return Values.task
    else:
        others = "task='multilabel' if they are the numbers of tags"
    raise DataError(
        f"the task of {images.source} is unclear: its targets are whole numbers, such as {shown(given[0])}. "
        f"Pass task='regress' to predict them, or {others}."
    )


def _vector_length(given: Sequence[Given], own_names: list[str]) -> int:
    """The length of the targets if they are all multi-hot vectors, else 0."""
    first = given[0]
    if not isinstance(first, Flags) or not all(
        isinstance(each, Flags) and each.length == first.length for each in given
    ):
        return 0
    # [0] and [1] are the numbers of two tags, unless there is only one.
    return first.length if first.length > 1 or len(own_names) == 1 or not first.has_integers else 0


def _tags(given: Sequence[Given], images: Images, own_names: list[str]) -> Tags:
    if length := _vector_length(given, own_names):
        names = _one_name_each(images, own_names, length) or [str(number) for number in range(length)]
        lists: list[tuple[Any, ...]] = [each.ones for each in given if isinstance(each, Flags)]
    else:
        lists = [_items(each) for each in given]
        if found := {tag for tags in lists for tag in tags if isinstance(tag, str)}:
            return Tags.from_names(lists, own_names if found <= set(own_names) else sorted(found))
        _refuse_broken_vectors(lists, images)
        names = numbered_classes(lists, images, own_names)
    return Tags(list(map(len, lists)), [tag for tags in lists for tag in tags], names)


def _refuse_broken_vectors(lists: list[tuple[Any, ...]], images: Images) -> None:
    """Read as the numbers of tags, the vector [0, 0, 1] would silently become the tags 0 and 1."""
    if vector := next((tags for tags in lists if len(tags) > 2 and set(tags) <= {0, 1}), None):
        odd = next(index for index, tags in enumerate(lists) if len(tags) != len(vector) or set(tags) - {0, 1})
        raise DataError(
            f"{images.location(odd)} has the target {shown(lists[odd])}, but others have {len(vector)} zeros and "
            "ones. Give every item a 0 or a 1 for each tag, or list each of its tags once."
        )


def _values(given: Sequence[Given], images: Images, own_names: list[str], known: Sequence[str]) -> Values:
    rows = [_items(each) for each in given]
    width = len(rows[0])
    names = _one_name_each(images, own_names, width) or (list(known) if len(known) == width else [])
    names = names or unnamed_targets(width)
    for index, row in enumerate(rows):
        if len(row) != width or not row:
            raise DataError(
                f"{images.location(index)} has {len(row)} values, and item 0 has {width}. "
                "Give every item one for each target."
            )
        for name, value in zip(names, row, strict=True):
            if isinstance(value, str) or not abs(value) <= LARGEST_VALUE:
                raise DataError(
                    f"{images.location(index)}: the target {name!r} is {value!r:.80}. "
                    "To regress, give a finite number there, or remove the item."
                )
    return Values(rows, names)


def _one_name_each(images: Images, own_names: list[str], count: int) -> list[str]:
    if own_names and len(own_names) != count:
        raise DataError(
            f"{images.source} has {len(own_names)} names in `classes`, but its targets have {count} entries. "
            "Give one name for each entry."
        )
    return own_names


def _items(given: Given) -> tuple[Item, ...]:
    if isinstance(given, Flags):
        ones, kind = set(given.ones), int if given.has_integers else float
        return tuple(kind(position in ones) for position in range(given.length))
    return given if isinstance(given, tuple) else () if given is None else (given,)


def _refusal(value: Any, location: str) -> DataError:
    return DataError(
        f"{location} has the label {value!r:.80}. Give a class number or a name, a list of tags, a multi-hot vector, "
        "numbers to predict, or a mask; for boxes, return a Sample."
    )
