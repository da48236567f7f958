"""Moving rows from the tensors that hold them in the file to those that hold them in the model."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from visgraft.weights.matching.layers import Part
from visgraft.weights.steps import Entry, combined, step


def entry_of(part: Part) -> Entry:
    return Entry("", (part.name,), part.steps)


def share_rows(sources: Sequence[Part], targets: Sequence[Part], reason: str) -> Iterator[Entry]:
    """One entry for each of `targets`. That of a part without a name has no target."""
    starts = [0, *accumulate(part.shape[0] for part in sources)]
    start = 0
    for target in targets:
        stop = start + target.shape[0]
        chosen = [index for index in range(len(sources)) if starts[index] < stop and starts[index + 1] > start]
        operands = [entry_of(sources[index]) for index in chosen]
        offset, rows = starts[chosen[0]], starts[chosen[-1] + 1] - starts[chosen[0]]
        named = next((sources[index] for index in chosen if sources[index].name), None)
        if named is None:
            yield Entry(target.name or "", (None,), (), reason)
        else:
            # Zeros take the shape of the first tensor that has a name, unless a step gives them another.
            for place, index in enumerate(chosen):
                if sources[index].name is None and (named.steps or sources[index].shape != named.shape):
                    operands[place] = Entry("", (None,), (step("zeros", *sources[index].shape),))
            steps = ["join"] * (len(chosen) > 1)
            if rows != target.shape[0]:
                steps.append(step("rows", start - offset, stop - offset))
            if named.shape[1:] != target.shape[1:]:
                steps.append(step("reshape", *target.shape))
            yield combined(target.name or "", operands, steps, reason)
        start = stop


def halves_swapped(parts: Sequence[Part]) -> tuple[Part, ...]:
    if len(parts) == 2:
        return parts[1], parts[0]
    ((name, (rows, *rest), steps),) = parts
    half = rows // 2
    return tuple(Part(name, (half, *rest), (*steps, step("rows", start, start + half))) for start in (half, 0))
