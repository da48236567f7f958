"""The state of a match: cells of layers that may still pair with each other.

Layers start in one cell for each signature. Evidence only ever splits a cell, and a cell with one layer on each
side is a pair. Nothing is guessed, so a cell that no evidence splits is an ambiguity to report.
"""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from visgraft.weights.matching.layers import Layer, by_signature, subtrees
from visgraft.weights.matching.words import Path


@dataclass(eq=False)
class Cell:
    """Each of `target` pairs with one of `source`, which may hold more layers. The dicts are ordered sets.

    `tag` is a random number, so that equal sums of tags mean equal collections of cells.
    """

    source: dict[Layer, None]
    target: dict[Layer, None]
    tag: int

    @property
    def has_surplus(self) -> bool:
        return len(self.source) > len(self.target)


class Partition:
    """The cells over a file's layers and a model's. The file must have enough layers of each signature."""

    def __init__(self, source: Iterable[Layer], target: Sequence[Layer]) -> None:
        self.source = sorted(source, key=lambda layer: layer.path)
        self.target = list(target)
        self.place = {layer: index for index, layer in enumerate(target)}
        self.source_tree = subtrees(self.source)
        self.cell_of: dict[Layer, Cell] = {}
        self.image: dict[Layer, Layer] = {}
        self.origin: dict[Layer, Layer] = {}
        self.reason: dict[Layer, str] = {}
        self._open: dict[Cell, None] = {}
        self._tags = random.Random(0)
        wanted = by_signature(target)
        for signature, layers in by_signature(self.source).items():
            self._add(layers, wanted.get(signature, []), "shape")

    def open_cells(self) -> list[Cell]:
        return list(self._open)

    def split(self, source: Collection[Layer], target: Collection[Layer], reason: str) -> bool:
        """Move layers of one cell into a cell of their own, if that leaves a source for every target."""
        cell = self.cell_of[next(iter(source))]
        spare, spare_moved = len(cell.source) - len(cell.target), len(source) - len(target)
        if (
            cell not in self._open
            or any(self.cell_of[layer] is not cell for layer in (*source, *target))
            or len(source) == len(cell.source)
            or not 0 <= spare_moved <= spare
        ):
            return False
        for layer in source:
            del cell.source[layer]
        for layer in target:
            del cell.target[layer]
        self._review(cell, "elimination")
        self._add(source, target, reason)
        return True

    def spans(self) -> dict[Path, tuple[int, int]]:
        """For each module of the file, the first and last place in the model of its layers that are paired."""
        spans: dict[Path, tuple[int, int]] = {}
        for source, target in self.image.items():
            place = self.place[target]
            for depth in range(len(source.path) + 1):
                first, last = spans.get(source.path[:depth], (place, place))
                spans[source.path[:depth]] = (min(first, place), max(last, place))
        return spans

    def _add(self, source: Collection[Layer], target: Collection[Layer], reason: str) -> None:
        in_order = sorted(target, key=self.place.__getitem__)
        cell = Cell(dict.fromkeys(source), dict.fromkeys(in_order), self._tags.getrandbits(96))
        self.cell_of.update(dict.fromkeys((*source, *target), cell))
        self._open[cell] = None
        self._review(cell, reason)

    def _review(self, cell: Cell, reason: str) -> None:
        if len(cell.source) == len(cell.target) == 1:
            (source,), (target,) = cell.source, cell.target
            self.image[source], self.origin[target], self.reason[target] = target, source, reason
        elif cell.target:
            return
        del self._open[cell]
