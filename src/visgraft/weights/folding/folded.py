"""A file's tensors as they would be with everything folded in. Each is computed when it is asked for."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.steps import Entry, combined


class Folded(Mapping[str, Tensor]):
    """Starts as the file's own tensors.

    Attributes:
        notes: What was folded, in words.
        problems: For a tensor that could not be folded, the refusal that using it brings.
    """

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self.stored = stored
        self.notes: dict[str, None] = {}
        self.problems: dict[str, Refusal] = {}
        self._recipes = {name: Entry(name, (name,)) for name in stored}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}
        self._places = {name: place for place, name in enumerate(stored)}

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._recipes[name].value(self.stored, None)
        except ValueError as error:
            raise Refusal(f"the pieces of {name} do not fit together: {error}", "Save the file again.") from error

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._recipes, key=self._places.__getitem__))

    def __len__(self) -> int:
        return len(self._recipes)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def origins(self, name: str) -> list[str]:
        """The stored tensors that it is made from."""
        return list(filter(None, self._recipes[name].sources))

    def fold(self, name: str, pieces: list[str], *steps: str) -> None:
        """Put `name` in the place of `pieces`. It has the shape of the first."""
        recipe = self.as_stored(Entry(name, tuple(pieces), steps), refuse=False)
        self._shapes[name], self._places[name] = self._shapes[pieces[0]], self._places[pieces[0]]
        for piece in pieces:
            del self._recipes[piece]
            if piece in self.problems:
                self.problems[name] = self.problems.pop(piece)
        self._recipes[name] = recipe

    def drop(self, name: str) -> None:
        del self._recipes[name]

    def as_stored(self, entry: Entry, refuse: bool = True) -> Entry:
        """The same entry, made from the tensors that the file holds."""
        for name in entry.sources:
            if refuse and name in self.problems:
                raise self.problems[name]
        operands = [Entry("", (None,)) if name is None else self._recipes[name] for name in entry.sources]
        return combined(entry.target, operands, entry.steps, entry.reason)
