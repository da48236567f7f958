"""Making a plan: sort both sides' tensors, match the learned ones as layers, and account for the rest."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from visgraft.core.errors import WeightsError, first_few
from visgraft.core.modules import plain_name
from visgraft.weights.adapting.adapter import Adapter
from visgraft.weights.beside import needless_beside
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.constants import constants_in_file, constants_in_model, is_real
from visgraft.weights.conventions import Conventions, told_by_names
from visgraft.weights.flow import UNTRACED, Flow, Flows, joint_use
from visgraft.weights.folding.fold import fold
from visgraft.weights.matching import foreign
from visgraft.weights.matching.gated import stack_gates
from visgraft.weights.matching.layers import Layer, Shape, group_layers
from visgraft.weights.matching.layouts import respelled
from visgraft.weights.matching.match import Match, match_layers, may_feed_loaded_layers
from visgraft.weights.matching.projections import fused_alike
from visgraft.weights.matching.refusal import Refusal, Tie
from visgraft.weights.matching.words import Path, shared_depth, unfolded
from visgraft.weights.patterns import find, rename_paths, split_name
from visgraft.weights.plan import WeightPlan
from visgraft.weights.steps import Entry
from visgraft.weights.target import tensors_of

_MOST_SEGMENTS = 64


@dataclass
class _Side:
    """The tensors of the file or of the model, with the names that they are compared by."""

    tensors: Mapping[str, Tensor]
    paths: dict[str, Path]
    flow: Flow
    written: dict[str, Path] = field(default_factory=dict)

    def layers(self, names: Iterable[str], conventions: Conventions) -> list[Layer]:
        paths = {name: self.paths[name] for name in names}
        shapes: dict[str, Shape] = {name: tuple(self.tensors[name].shape) for name in paths}
        return group_layers(shapes, paths, conventions)

    def locate(self, layers: Iterable[Layer]) -> None:
        """Give each layer its place in the run, and the name that it had before `rename`."""
        for layer in layers:
            layer.use = joint_use(self.flow, layer.tensor_names)
            first = layer.tensor_names[0]
            before, after = self.written.get(first, self.paths[first]), self.paths[first]
            if before != after:
                before, after = unfolded(before), unfolded(after)
                kept = shared_depth(after, layer.path)
                layer.renamed_from = (*before[: len(before) - len(after) + kept], *layer.path[kept:]) or before


def make_plan(
    model: nn.Module,
    checkpoint: Checkpoint,
    rename: Mapping[str, str],
    skip: Sequence[str],
    keep_classes: Sequence[int] | None,
    flows: Flows = UNTRACED,
) -> WeightPlan:
    """Plan the load into an unwrapped model, or raise `Refusal`."""
    tensors, may_trace = tensors_of(model), flows is UNTRACED
    target = _Side(tensors, _paths(tensors, ()), flows.model)
    conventions = told_by_names(checkpoint.conventions, checkpoint.tensors, {p[-1] for p in target.paths.values()})
    file = fold(checkpoint, model, _left_out(skip, target.paths, checkpoint.tensors))
    written = _paths(file, tensors)
    # A model that has the file's own names needs no translation.
    written = written if written.keys() <= tensors.keys() else respelled(written, conventions)
    skipped_in_model, skipped_in_file, only_in_file = _skipped(skip, target.paths, written)
    flows = flows._replace(file={name: use for name in file if (use := flows.file.get(file.origins(name)[0]))})
    source = _Side(file, rename_paths(written, rename), flows.file, written)
    _require_distinct({name: path for name, path in source.paths.items() if name not in skipped_in_file})

    stand_ins, copies = _ties(target, source)
    constants = constants_in_model(model, tensors, target.paths)
    passed_over = constants_in_file(model, tensors, target.paths, file, source.paths)
    renamed = {name for name, path in source.paths.items() if path != written[name]}
    passed_over |= needless_beside(checkpoint, tensors, renamed, skipped_in_file, keep_classes is not None)
    in_model = [name for name in tensors if name not in constants and name not in stand_ins]
    in_file = [
        name for name in source.paths if name not in only_in_file and name not in copies and name not in passed_over
    ]

    def match(file_names: Iterable[str], model_names: Iterable[str]) -> Match:
        stored, layers = fused_alike(source.layers(file_names, conventions), target.layers(model_names, Conventions()))
        source.locate(stored)
        target.locate(layers)
        groups = {plain_name(name): getattr(module, "groups", 1) for name, module in model.named_modules()}
        for layer in layers:
            stated = groups.get(layer.tensor_names[0].rpartition(".")[0])
            layer.groups = stated if isinstance(stated, int) else 1
        with foreign.translated(stored, layers, model, conventions) as theirs:
            found = match_layers(
                *stack_gates(theirs, layers, flows),
                picks_rows=keep_classes is not None,
                record=checkpoint.order,
                pruned=any(type(module).__name__ == "FeatureGetterNet" for module in model.modules()),
            )
        foreign.finish(found, layers, model, conventions)
        return found

    try:
        # Skipped layers take part if they can: they hold their neighbours in place.
        found = match(in_file, in_model)
    except Refusal as refusal:
        if skipped_in_model:
            found = match(
                [name for name in in_file if name not in skipped_in_file],
                [name for name in in_model if name not in skipped_in_model],
            )
        elif stand_ins and not copies and not isinstance(refusal, Tie):
            # The file may hold a shared layer once for each use, under other names. Its turns then order nothing.
            shared = {*stand_ins, *stand_ins.values()}
            target.flow = {name: use for name, use in target.flow.items() if name not in shared}
            try:
                found = match(in_file, [name for name in tensors if name not in constants])
            except Refusal:
                raise refusal from None
        else:
            raise
    if may_trace and may_feed_loaded_layers(found):
        raise Refusal("a layer that the file lacks may lie inside the model", "Match again with the model's run.")
    if keep_classes is not None and not any(pair.is_output for pair in found.pairs):
        raise Refusal("`keep_classes` needs a head that reads the same features in both", "Leave `keep_classes` out.")

    notes = [f"{layer} stays as initialised: {why}" for layer, why in found.new.items()]
    adapter = Adapter(model, keep_classes, conventions.spare_class_last, dict(file.notes), checkpoint.aspect)
    entries = adapter.entries(found, file, skipped_in_model)
    notes += adapter.notes
    entries += _constant_entries(constants, found, source, target, skipped_in_file)
    by_target = {entry.target: entry for entry in entries if entry.target not in skipped_in_model}
    for name, first in stand_ins.items():
        if name in by_target and first in by_target and name not in constants:
            copies |= _require_equal(source, by_target[first], by_target[name])
    by_target |= {
        name: Entry(name, by_target[first].sources, by_target[first].steps, by_target[first].reason)
        for name, first in stand_ins.items()
        if first in by_target
    }
    entries = [file.as_stored(by_target[name]) for name in tensors if name in by_target]
    if not entries:
        raise Refusal("`skip` leaves nothing to load", "Skip less.")
    used = {name for entry in entries for name in entry.sources}
    used |= {origin for name in copies for origin in file.origins(name)}
    taken = {key for name in checkpoint.beside.keys() & used for key in (name, name.partition(".")[0])}
    rest = [name for name in tensors if name not in by_target]
    kept = dict.fromkeys(name for name in rest if name in constants and not is_real(tensors[name]))
    if unloaded := [name for name in rest if name in constants and name not in kept and name not in skipped_in_model]:
        notes.append(f"the file has nothing for the buffers {first_few(unloaded)}")
    return WeightPlan(
        source=checkpoint.name,
        model=type(model).__name__,
        entries=tuple(entries),
        initialised=tuple(name for name in rest if name not in kept),
        kept=tuple(kept),
        unused=tuple(name for name in checkpoint.tensors if name not in used and name not in checkpoint.beside),
        set_aside=tuple(key for key in checkpoint.set_aside if key not in taken),
        notes=tuple(notes),
    )


def _paths(names: Iterable[str], model_names: Collection[str]) -> dict[str, Path]:
    paths = {name: split_name(name) for name in names}
    for name, path in paths.items():
        if len(path) > _MOST_SEGMENTS:
            raise Refusal(f"{name[:80]}... is nested more than {_MOST_SEGMENTS} deep", "Check the file.")
    # A model may have both "a" and "module.a" of its own.
    if len(set(paths.values())) < len(paths) and (not model_names or all(name in model_names for name in paths)):
        return {name: tuple(name.split(".")) for name in paths}
    return paths


def _require_distinct(paths: Mapping[str, Path]) -> None:
    seen: dict[Path, str] = {}
    for name, path in paths.items():
        if seen.setdefault(path, name) != name:
            raise Refusal(
                f"{seen[path]} and {name} in the file both stand for {'.'.join(path)}",
                "Remove one of them in a `transform`, or correct `rename`.",
            )


def _skipped(
    skip: Sequence[str], model: Mapping[str, Path], file: Mapping[str, Path]
) -> tuple[set[str], set[str], set[str]]:
    """The names skipped in the model, those skipped in the file, and those of them whose pattern fits only the file."""
    in_model: set[str] = set()
    in_file: set[str] = set()
    only_in_file: set[str] = set()
    for pattern in skip:
        found = find(pattern, {*model.values(), *file.values()}, "skip")
        here = {name for name, path in model.items() if path in found}
        there = {name for name, path in file.items() if path in found}
        if not there:
            # A prefix may stand before the same names in the file. The shortest one that fits is it.
            ends = {model[name] for name in here}
            fits = [(cut, name) for name, path in file.items() for cut in range(len(path)) if path[cut:] in ends]
            shortest = min((cut for cut, _ in fits), default=0)
            there = {name for cut, name in fits if cut == shortest}
        in_model |= here
        in_file |= there
        only_in_file |= set() if here else there
    return in_model, in_file, only_in_file


def _left_out(skip: Sequence[str], model: Mapping[str, Path], stored: Iterable[str]) -> set[str]:
    """The stored tensors that `skip` takes out before any are folded. A pattern may name only folded ones."""
    names: set[str] = set()
    for pattern in skip:
        with suppress(WeightsError):
            names |= _skipped([pattern], model, _paths(stored, model))[2]
    return names


def _ties(target: _Side, source: _Side) -> tuple[dict[str, str], set[str]]:
    """Where the model has one tensor under several names: each name's stand-in, and the file's needless copies."""
    by_path = {path: name for name, path in source.paths.items()}
    in_file = {name: by_path.get(path) or by_path.get(path[1:]) for name, path in target.paths.items()}
    names_of: dict[int, list[str]] = {}
    for name, tensor in target.tensors.items():
        names_of.setdefault(id(tensor), []).append(name)
    stand_ins, copies = {}, set()
    for names in names_of.values():
        first, *others = sorted(names, key=lambda name: in_file[name] is None)
        for name in others:
            stand_ins[name] = first
            copy, original = in_file[name], in_file[first]
            if copy and original and copy != original:
                copies |= _require_equal(source, Entry(first, (original,), (), ""), Entry(name, (copy,), (), ""))
    return stand_ins, copies


def _require_equal(source: _Side, first: Entry, other: Entry) -> set[str]:
    """For two names of one tensor of the model, the file's copies that go with the second."""
    originals, copies = ([name for name in entry.sources if name is not None] for entry in (first, other))
    if len(originals) != len(copies) or not all(
        torch.equal(source.tensors[one], source.tensors[copy]) for one, copy in zip(originals, copies, strict=True)
    ):
        raise Refusal(
            f"{first.target} and {other.target} are one tensor in the model and differ in the file",
            "Untie them in the model, or remove one in a `transform`.",
        )
    return set(copies)


def _constant_entries(
    constants: Collection[str], found: Match, source: _Side, target: _Side, skipped: Collection[str]
) -> list[Entry]:
    """A constant is loaded where the file has one of its name and shape in the module that its own is paired with."""
    modules: dict[Path, set[Path]] = {(): {()}}
    for pair in found.pairs:
        theirs, ours = source.paths[pair.source.tensor_names[0]], target.paths[pair.target.tensor_names[0]]
        for up in range(1, min(len(theirs), len(ours)) + 1):
            modules.setdefault(ours[:-up], set()).add(theirs[:-up])
    in_file = {path: name for name, path in source.paths.items() if name not in skipped}
    entries = []
    for name in constants:
        path = target.paths[name]
        depth = max(depth for depth in range(len(path)) if path[:depth] in modules)
        options = {(*module, *path[depth:]) for module in modules[path[:depth]]} & in_file.keys()
        if len(options) > 1:
            options.discard(path)
        if len(options) == 1:
            other = in_file[options.pop()]
            if source.tensors[other].shape == target.tensors[name].shape:
                entries.append(Entry(name, (other,), (), "name"))
    return entries
