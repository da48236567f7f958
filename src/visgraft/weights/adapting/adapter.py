"""From a pair of layers to the entries of a plan: which rows go where, and what must change on the way."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from torch import Tensor, nn

from visgraft.weights.adapting.biases import Biases, bias_parts
from visgraft.weights.adapting.positions import fit_positions, has_other_grid
from visgraft.weights.adapting.rows import halves_swapped, share_rows
from visgraft.weights.matching.gated import is_reversed
from visgraft.weights.matching.heads import is_positions
from visgraft.weights.matching.layers import Part
from visgraft.weights.matching.match import Match, Pair
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.steps import Entry, step


@dataclass
class Adapter:
    """Writes the entries for one model and file, and collects notes on what it changed."""

    model: nn.Module
    keep_classes: Sequence[int] | None
    spare_class_last: bool
    notes: dict[str, None]
    aspect: float | None = None

    def entries(self, found: Match, tensors: Mapping[str, Tensor], skipped: Collection[str]) -> list[Entry]:
        """`tensors` are the file's. Nothing is asked of a layer whose tensors are all among the model's `skipped`."""
        pairs = [pair for pair in found.pairs if any(name not in skipped for name in pair.target.tensor_names)]
        tables = [pair for pair in pairs if self._is_other_table(pair)]
        entries = {entry.target: entry for pair in pairs if pair not in tables for entry in self._entries(pair)}
        for pair in tables:
            changed, notes = fit_positions(pair, found.pairs, self.model, self.aspect)
            entries |= {entry.target: entry for entry in changed}
            self.notes |= dict.fromkeys(notes)
        entries = {name: entry for name, entry in entries.items() if name and name not in skipped}
        Biases(found, self.model, tensors, self.notes).settle(pairs, entries)
        return list(entries.values())

    def _entries(self, pair: Pair) -> Iterator[Entry]:
        swaps = is_reversed(pair.source, pair.target)
        for role, targets in pair.target.parts.items():
            sources = bias_parts(pair.source) if role == "bias" else pair.source.parts[role]
            sources = halves_swapped(sources) if swaps else sources
            if not any(part.name for part in sources):
                yield from (Entry(target.name or "", (None,), (), pair.reason) for target in targets)
            elif len(sources) == len(targets) == 1:
                (source,), (target,) = sources, targets
                assert target.name is not None
                # The only step on the model's side is "transpose", which undoes itself.
                steps = [*source.steps, *self._fit(pair, source, target), *target.steps]
                yield Entry(target.name, (source.name,), tuple(steps), pair.reason)
            else:
                yield from share_rows(sources, targets, pair.reason)

    def _fit(self, pair: Pair, source: Part, target: Part) -> list[str]:
        have, want = source.shape, target.shape
        steps = []
        if pair.is_output and (self.keep_classes is not None or have[0] != want[0]):
            steps, have = [self._choose_classes(pair, have[0], want[0])], (want[0], *have[1:])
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

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def _is_other_table(self, pair: Pair) -> bool:
        is_table = not pair.is_output and (is_positions(pair.source) or is_positions(pair.target))
        return is_table and has_other_grid(pair, self.model, self.aspect)
