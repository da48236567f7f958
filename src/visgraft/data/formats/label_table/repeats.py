"""Several rows for one image."""

from itertools import groupby

import numpy as np

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.format import DataOptions
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets


def settle_repeats(
    cells: Cells, keys: list[str], rows: list[int], truth: Targets, options: DataOptions
) -> tuple[list[int], Targets, list[str]]:
    """Order the rows that name one image. Where they give it different tags, it becomes one sample with them all.

    `truth` has a target for each of `rows`. The last result is the notes.
    """
    texts = [truth.text(position) or "" for position in range(len(rows))]
    order = sorted(range(len(rows)), key=lambda position: (keys[rows[position]], texts[position]))
    groups = [list(group) for _, group in groupby(order, key=lambda position: keys[rows[position]])]
    mixed = [group for group in groups if texts[group[0]] != texts[group[-1]]]
    notes = []
    if isinstance(truth, Tags) and mixed:
        tags = [[tag for position in group for tag in truth.of(position)] for group in groups]
        merged = Tags(list(map(len, tags)), [tag for each in tags for tag in each], truth.names)
        return [rows[group[0]] for group in groups], merged, []
    if mixed:
        first, last = sorted(cells.lines[rows[mixed[0][end]]] for end in (0, -1))
        conflict = (
            f"{cells.table} gives several labels to {len(mixed)} of its images, such as {keys[rows[mixed[0][0]]]} on "
            f"lines {first} and {last}."
        )
        if options.task is None and options.version > 1:
            as_tags = "--task multilabel if they are tags, or " * isinstance(truth, ClassLabels)
            raise DataError(
                f"{conflict} Remove the wrong lines, or pass {as_tags}--task {truth.task} to take each as a sample."
            )
        notes.append(f"{conflict} Each line is taken as a sample.")
    return [rows[position] for position in order], truth.select(np.array(order)), notes
