"""A plan as a short table: the layers of repeated blocks share one row."""

import re
from collections import Counter
from collections.abc import Iterable

from visgraft.core.errors import first_few
from visgraft.weights.steps import Entry

_MOST_ROWS = 24


def tabulate(all_entries: Iterable[Entry]) -> list[str]:
    """The table's lines, with its heading."""
    rows: dict[tuple[str, str, str], list[Entry]] = {}
    for entry in all_entries:
        rows.setdefault(_row(entry), []).append(entry)
    table = [("model", "file", "tensors", "steps", "paired by")]
    for (target, source, steps), entries in list(rows.items())[:_MOST_ROWS]:
        reasons = ", ".join(reason for reason, _ in Counter(entry.reason for entry in entries).most_common())
        table.append((target, source, str(len(entries)), steps, reasons))
    widths = [max(len(row[column]) for row in table) for column in range(len(table[0]))]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if len(rows) > _MOST_ROWS:
        lines.append(f"  and {len(rows) - _MOST_ROWS} more rows; a saved plan lists every tensor")
    return lines


def printable(text: str) -> str:
    """Names come from strangers' files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def summarise(names: Iterable[str]) -> str:
    """The first few names, those of repeated blocks as one."""
    names = list(names)
    return first_few(names if len(names) <= 5 else dict.fromkeys(map(_layer, names)))


def _row(entry: Entry) -> tuple[str, str, str]:
    steps = ", ".join(text.split()[0] for text in entry.steps if text.strip())
    sources = [name or "zeros" for name in entry.sources]
    if not steps and len(sources) == 1 and sources[0].endswith(entry.target):
        return "*", sources[0].removesuffix(entry.target) + "*", ""
    layers = [_layer(name) for name in sources]
    return _layer(entry.target), " + ".join(layers[:1] + [layer.rpartition(".")[2] for layer in layers[1:]]), steps


def _layer(name: str) -> str:
    layer = re.sub(r"[./](weight|bias|gamma|beta|W|b|mean|var|(running|moving|num_batches)_\w+)$", "", name)
    return re.sub(r"\d+", "#", layer) if re.search(r"\d.*[./]", layer) else layer
