"""From a pair of layers to the entries of a plan: which rows go where, and what must change on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import isqrt, prod

from torch import nn

from visgraft.weights.matching.heads import is_positions
from visgraft.weights.matching.layers import Part, Shape
from visgraft.weights.matching.match import Pair
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.steps import Entry, step

_MOST_LEADING_TOKENS = 8


@dataclass
class Adapter:
    """Writes the entries for one model and file, and collects notes on what it changed."""

    model: nn.Module
    keep_classes: Sequence[int] | None
    spare_class_last: bool
    notes: list[str]

    def entries(self, pair: Pair) -> Iterator[Entry]:
        for role, targets in pair.target.parts.items():
            sources = pair.source.parts[role]
            if len(sources) == len(targets) == 1:
                (source,), (target,) = sources, targets
                assert target.name is not None
                steps = [*source.steps, *self._fit(pair, source, target)]
                yield Entry(target.name, (source.name,), tuple(steps), pair.reason)
            else:
                yield from _share_rows(sources, targets, pair.reason)

    def _fit(self, pair: Pair, source: Part, target: Part) -> list[str]:
        have, want = source.shape, target.shape
        steps = []
        if pair.is_output and (self.keep_classes is not None or have[0] != want[0]):
            steps, have = [self._choose_classes(pair, have[0], want[0])], (want[0], *have[1:])
        elif prod(have) != prod(want) and is_positions(pair.source):
            steps, have = self._resize_positions(pair, have, want)
        elif prod(have) != prod(want) and len(have) == len(want) == 4:
            self._note(f"{pair.target.name}: {have[1]} input channels became {want[1]}")
            steps, have = [step("channels", want[1])], want
        return [*steps, step("reshape", *want)] if have != want else steps

    def _choose_classes(self, pair: Pair, have: int, want: int) -> str:
        name = pair.target.name
        if self.keep_classes is not None:
            if len(self.keep_classes) != want:
                raise Refusal(
                    f"`keep_classes` has {len(self.keep_classes)} classes and {name} has {want}",
                    f"Build the model with {len(self.keep_classes)} classes.",
                )
            if max(self.keep_classes) >= have:
                raise Refusal(
                    f"`keep_classes` asks for class {max(self.keep_classes)}, and {pair.source.name} has {have}",
                    f"Number the classes from 0 to {have - 1}.",
                )
            self._note(f"{name}: kept {want} of the file's {have} classes")
            return step("pick", *self.keep_classes)
        if self.spare_class_last:
            self._note(
                f"{name}: kept the first {want} of {have} classes, as MindSpore's models have the spare one last"
            )
            return step("rows", 0, want)
        self._note(f"{name}: dropped the first of {have} classes, the background")
        return step("rows", 1, have)

    def _resize_positions(self, pair: Pair, have: Shape, want: Shape) -> tuple[list[str], Shape]:
        old, new = (tuple(size for size in shape[:-1] if size != 1) for shape in (have, want))
        options: list[tuple[int, ...]]
        if len(old) == len(new) == 2:
            options = [(0, *old, *new)]
        else:
            options = list(self._grids(prod(old), prod(new))) if len(old) == len(new) else []
        if len(options) != 1:
            raise Refusal(
                f"cannot tell how to resize the positions {pair.source} to {pair.target}",
                "Resize them in a `transform`, or build the model for the file's image size.",
            )
        _, height, width, new_height, new_width = options[0]
        self._note(f"{pair.target.name}: resized from {height}x{width} to {new_height}x{new_width} positions")
        return [step("resize", *options[0])], (1, prod(new), want[-1])

    def _grids(self, old: int, new: int) -> Iterator[tuple[int, ...]]:
        """The ways to read both counts as some class tokens and a grid. The file's grid has to be square."""
        stated = [grid for module in self.model.modules() if (grid := _stated_grid(module))]
        for leading in range(min(_MOST_LEADING_TOKENS, old - 1, new - 1) + 1):
            side, new_side = isqrt(old - leading), isqrt(new - leading)
            height, width = stated[0] if stated else (new_side, new_side)
            if side * side == old - leading and height * width == new - leading:
                yield leading, side, side, height, width

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _stated_grid(module: nn.Module) -> tuple[int, int] | None:
    """The grid of a patch embedding, as timm's and transformers' state it."""
    grid, image, patch = (getattr(module, name, None) for name in ("grid_size", "image_size", "patch_size"))
    if isinstance(grid, tuple | list) and len(grid) == 2:
        return grid[0], grid[1]
    if isinstance(image, tuple | list) and isinstance(patch, tuple | list):
        return image[0] // patch[0], image[1] // patch[1]
    return None


def _share_rows(sources: Sequence[Part], targets: Sequence[Part], reason: str) -> Iterator[Entry]:
    """Join or split query, key and value."""
    source_starts = [0, *accumulate(part.shape[0] for part in sources)]
    start = 0
    for target in targets:
        stop = start + target.shape[0]
        chosen = [
            index for index in range(len(sources)) if source_starts[index] < stop and source_starts[index + 1] > start
        ]
        names = tuple(sources[index].name for index in chosen)
        offset, rows = source_starts[chosen[0]], source_starts[chosen[-1] + 1] - source_starts[chosen[0]]
        steps = [*sources[0].steps, *["join"] * (len(chosen) > 1)]
        if rows != target.shape[0]:
            steps.append(step("rows", start - offset, stop - offset))
        if sources[0].shape[1:] != target.shape[1:]:
            steps.append(step("reshape", *target.shape))
        # An entry without a target stands for a key bias that the model lacks. The caller checks that it is zero.
        yield Entry(target.name or "", names, tuple(steps), reason)
        start = stop
