"""Biases that only one side has. Each is let through only where the outputs stay the same."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor, nn

from visgraft.core.errors import first_few
from visgraft.weights.adapting.key_bias import keys_that_count
from visgraft.weights.adapting.rows import share_rows
from visgraft.weights.flow import each_turn
from visgraft.weights.matching.layers import Layer, Part
from visgraft.weights.matching.match import Match, Pair
from visgraft.weights.matching.projections import key_rows
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.matching.words import Path, template
from visgraft.weights.patterns import split_name
from visgraft.weights.steps import Entry, combined, step

_ADVICE = "Use the model that the file was made for, or {} in a `transform`."


def bias_parts(layer: Layer) -> tuple[Part, ...]:
    """Its own, or zeros in their place."""
    return layer.parts.get("bias") or tuple(Part(None, part.shape[:1]) for part in layer.parts["weight"])


@dataclass
class Biases:
    """Judges the pairs of a match whose biases differ, and collects notes."""

    found: Match
    model: nn.Module
    tensors: Mapping[str, Tensor]
    notes: dict[str, None]

    def settle(self, pairs: Sequence[Pair], entries: dict[str, Entry]) -> None:
        """Raises `Refusal` unless `entries`, with what this changes in them, compute what the file's layers do."""
        keys: dict[str, tuple[int, int]] = {}
        for pair in pairs:
            if "weight" not in pair.target.parts or "bias" not in pair.source.parts | pair.target.parts:
                continue
            theirs, ours = bias_parts(pair.source), bias_parts(pair.target)
            if all(part.name for part in (*theirs, *ours)):
                continue
            if any(part.name in entries for part in ours):
                self._require_left_out_on_purpose(pair, theirs, ours)
            for start, entry in self._dropped(theirs, ours):
                value = entry.value(self.tensors, None)
                if not value.any():
                    self.notes["biases that are zero in the file have no place in the model"] = None
                elif (
                    (norm := self._norm_after(pair.target)) and norm.name in entries and len(value) == prod(norm.shape)
                ):
                    mean = entries[norm.name]
                    bias = combined("", [entry], [step("reshape", *norm.shape)])
                    entries[mean.target] = combined(mean.target, [mean, bias], [step("add", -1)], mean.reason)
                    self.notes["biases that the model lacks are taken off the means of the norms after them"] = None
                else:
                    keys |= self._key_of(pair, entry, start + value.flatten().nonzero().flatten())
        if keys and (counting := keys_that_count(self.model, keys)):
            raise Refusal(
                f"the model has no key bias for {first_few(counting)}, and the file's is not zero and may count",
                _ADVICE.format("set it to zero"),
            )
        if keys:
            self.notes["the file's key biases are left out: they move all of a query's scores alike"] = None

    def _dropped(self, theirs: Sequence[Part], ours: Sequence[Part]) -> Iterator[tuple[int, Entry]]:
        """What the file has for the rows to which the model adds nothing, each with its first row."""
        if not any(part.name for part in ours):
            ours = [Part(None, (sum(part.shape[0] for part in theirs),))]
        start = 0
        for part, entry in zip(ours, share_rows(theirs, ours, ""), strict=True):
            if part.name is None and any(entry.sources):
                yield start, entry
            start += part.shape[0]

    def _require_left_out_on_purpose(self, pair: Pair, theirs: Sequence[Part], ours: Sequence[Part]) -> None:
        """A file that has lost a tensor must not pass for one whose layer never had it."""
        missing = _rows_without(theirs) - _rows_without(ours)
        if not missing:
            return
        if strays := self._strays(pair.source):
            raise Refusal(
                f"{pair.source.name} has no bias in the file, unless {first_few(strays)} is one",
                "Give it the name of one with `rename`, or remove it in a `transform`.",
            )
        self.notes["biases that the file's layers do not have are zero"] = None
        if missing <= set(key_rows(pair.target) or ()) or self._norm_after(pair.target):
            return
        alike = self._alike[template(pair.source.path), pair.source.shape]
        is_odd = any(_rows_without(bias_parts(layer)) != _rows_without(theirs) for layer in alike)
        if is_odd or (len(alike) == 1 and pair.reason == "name" and not pair.source.is_bare):
            raise Refusal(
                f"the file has nothing for {first_few(part.name for part in ours if part.name)}",
                _ADVICE.format("add zeros"),
            )

    def _strays(self, layer: Layer) -> list[str]:
        """The file's lone vectors that stand beside the layer, have its length and went nowhere."""
        parent = split_name(layer.tensor_names[0])[: -1 if layer.is_bare else -2]
        return [
            name
            for name, path in self._unused.items()
            if path[: len(parent)] == parent and self.tensors[name].shape == layer.shape[:1]
        ]

    @cached_property
    def _unused(self) -> dict[str, Path]:
        """Those of the file's tensors that are in no pair, and are no part of a layer with a weight."""
        used = {name for pair in self.found.pairs for name in pair.source.tensor_names}
        paths = {name: split_name(name) for name in self.tensors if name not in used}
        owners = {path[:-1] for path in paths.values() if path[-1] in ("weight", "kernel")}
        return {name: path for name, path in paths.items() if path[:-1] not in owners}

    def _key_of(self, pair: Pair, entry: Entry, rows: Tensor) -> dict[str, tuple[int, int]]:
        """The model's weight that makes the keys and its rows that do, if `rows` are among those."""
        span, start = key_rows(pair.target), 0
        if span and torch.all((rows >= span.start) & (rows < span.stop)):
            for part in pair.target.parts["weight"]:
                if part.name and start <= span.start < start + part.shape[0]:
                    return {part.name: (span.start - start, span.stop - start)}
                start += part.shape[0]
        raise Refusal(
            f"the model has no place for {first_few(filter(None, entry.sources))}, which is not zero",
            _ADVICE.format("remove it"),
        )

    def _norm_after(self, layer: Layer) -> Part | None:
        """The running mean of the BatchNorm that takes the layer's output as it is, where nothing else takes it."""
        readers = self._readers.get(layer.use.turns, []) if layer.use else []
        if len(readers) != 1 or "mean" not in (norm := readers[0]).parts or norm.shape != layer.shape[:1]:
            return None
        assert norm.use is not None and layer.use is not None
        return norm.parts["mean"][0] if norm.use.feeders == layer.use.turns and not norm.use.route else None

    @cached_property
    def _readers(self) -> dict[int, list[Layer]]:
        readers = defaultdict(list)
        for layer in (*(pair.target for pair in self.found.pairs), *self.found.new):
            for turn in each_turn(layer.use.feeders if layer.use else 0):
                readers[turn].append(layer)
        return readers

    @cached_property
    def _alike(self) -> dict[tuple[Path, tuple[int, ...]], list[Layer]]:
        """The file's layers that have one place in repeated blocks."""
        alike = defaultdict(list)
        for pair in self.found.pairs:
            if "weight" in pair.source.parts:
                alike[template(pair.source.path), pair.source.shape].append(pair.source)
        return alike


def _rows_without(parts: Sequence[Part]) -> set[int]:
    named = [part.name is not None for part in parts for _ in range(part.shape[0])]
    return {row for row, has_bias in enumerate(named) if not has_bias}
