"""The class list of a dataset with boxes, whose names people may have typed in several ways."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from visgraft.core.errors import first_few
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.class_column import found_classes, spelling_key

# The variant of a format that changes nothing of what its files say.
LITERAL = "literal"


def settle_classes(
    tables: Mapping[str | None, AnnotationTable], declared: Sequence[str], known: Sequence[str], way_out: str | None
) -> tuple[list[str], list[str]]:
    """Give each class one spelling in all `tables`. Return the class list and notes.

    Args:
        declared: The names that the dataset lists. Without them, the classes are those of the training boxes.
        known: The names of a model. These are never respelt, and come before the data's own commonest spelling.
        way_out: The format that keeps spellings apart, or None if it was chosen.
    """
    counts = Counter(dict.fromkeys(declared, 0))
    for table in tables.values():
        counts.update(dict(zip(table.names.first_places, np.bincount(table.names.codes).tolist(), strict=True)))
    chosen: dict[str, str] = {}
    for name in (*known, *sorted(counts, key=lambda name: (-counts[name], not name.isascii(), name))):
        chosen.setdefault(spelling_key(name), name)
    respelt = {name: chosen[spelling_key(name)] for name in counts.keys() - known} if way_out else {}
    respelt = {old: new for old, new in sorted(respelt.items()) if old != new}
    for table in tables.values():
        table.rename(respelt)
    classes = list(dict.fromkeys(respelt.get(name, name) for name in declared))
    pairs = first_few(f"{old!r} as {new!r}" for old, new in respelt.items())
    notes = [f"taking {pairs}. To keep such names apart, pass --format {way_out}."] if respelt else []
    return classes or found_classes({split: table.names for split, table in tables.items()}), notes
