"""The other reading of a plan that rests on order: that the file counts its layers from the other end."""

from collections import defaultdict
from collections.abc import Iterable

from visgraft.weights.matching.words import Path, counted
from visgraft.weights.steps import Entry

# Each costs a match and a run.
_MOST_READINGS = 3


def other_directions(entries: Iterable[Entry]) -> list[dict[str, str]]:
    """For the outermost modules of the file whose children were paired by number, the `rename` that reverses them."""
    rows: dict[Path, dict[Path, dict[tuple[int, ...], tuple[str, str]]]] = defaultdict(lambda: defaultdict(dict))
    for entry in entries:
        if entry.reason in ("name", "rename", "shape", "graph") or len(entry.sources) != 1 or not entry.sources[0]:
            continue
        theirs, ours = entry.sources[0].rpartition(".")[0], entry.target.rpartition(".")[0]
        path = tuple(theirs.split("."))
        for depth, (family, numbers) in enumerate(map(counted, path)):
            if numbers:
                rows[path[:depth]][family, *path[depth + 1 :]][numbers] = theirs, ours
    renames = []
    for module in sorted(rows, key=len):
        rename: dict[str, str] = {}
        for row in rows[module].values():
            sources, targets = zip(*(row[numbers] for numbers in sorted(row)), strict=True)
            rename |= zip(sources, reversed(targets), strict=True) if len(row) > 1 else ()
        renames += [rename] * bool(rename)
    return renames[:_MOST_READINGS]
