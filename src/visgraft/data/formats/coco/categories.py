"""Which of a COCO dataset's categories are classes, and what they are called."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from visgraft.data.targets.class_column import spelling_key

Id = int | str


class Category(NamedTuple):
    name: str
    parent: str

    @property
    def key(self) -> tuple[str, str]:
        return spelling_key(self.name), spelling_key(self.parent)


def class_names(
    files: Sequence[Mapping[Id, Category]], used: Collection[Category], known: Collection[str]
) -> list[dict[Id, str]]:
    """For the categories of each file, the names of those that are classes.

    A parent that has no box in any split is none. Roboflow puts one, named after the project, above all classes.
    Namesakes with different parents stay apart, as "mouse (animal)", unless a model has `known` them as one.
    """
    has_boxes = {category.key for category in used}
    parents = {category.key[1] for file in files for category in file.values()}
    kept = [
        {
            number: category
            for number, category in file.items()
            if (key := category.key) in has_boxes or key[0] not in parents or key[0] == key[1]
        }
        for file in files
    ]
    counts = (Counter(name for name, _ in {category.key for category in file.values()}) for file in kept)
    shared = {name for each in counts for name, count in each.items() if count > 1}
    names = set(known)

    def called(category: Category) -> str:
        full = f"{category.name} ({category.parent})" if category.parent else category.name
        return full if full in names or (category.key[0] in shared and category.name not in names) else category.name

    return [{number: called(category) for number, category in file.items()} for file in kept]
