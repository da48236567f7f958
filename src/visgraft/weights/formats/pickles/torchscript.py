"""The tensors of a TorchScript archive. Its program is parsed for their order and their layers' settings, never run."""

import ast
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from visgraft.weights.formats.containers import MAX_DEPTH, MAX_ENTRIES, too_large
from visgraft.weights.formats.pickles.arrays import Arrays
from visgraft.weights.formats.pickles.content import entries_of
from visgraft.weights.formats.pickles.inert import Record
from visgraft.weights.formats.stored import Stored, Unreadable
from visgraft.weights.stated import Order, Settings, listed, settings_among

# A parsed program takes about a hundred times its size. A traced ViT-L has 0.4 MB.
_MOST_CODE_BYTES = 8 * 2**20
_MOST_STEPS = 2_000_000
# Where the functions of a traced program take a layer's settings.
_SETTINGS = {
    **{name: {"stride": 3, "padding": 4, "dilation": 5} for name in ("_convolution", "conv2d")},
    **{name: {"eps": 4} for name in ("layer_norm", "group_norm")},
    "batch_norm": {"eps": 7},
}
_DEFAULT_EPS = ast.Constant(1e-5)


def read_program(root: object, arrays: Arrays, archive: zipfile.ZipFile, folder: str) -> Stored:
    """`root` is the archive's unpickled module."""
    members = dict(_members(root, "", 0, iter(range(MAX_ENTRIES))))
    if any(name.endswith("_packed_params") for name in members):
        raise Unreadable("its weights are quantised. Give the model from before it was quantised.")
    tensors = {name: tensor for name, value in members.items() if (tensor := arrays.tensor(value)) is not None}
    if not tensors:
        raise Unreadable(
            "it is a frozen TorchScript program, whose weights have no names and are merged with their norms. "
            "Give the model from before torch.jit.freeze or optimize_for_mobile."
        )
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        program = _Program(_classes(archive, folder), {"": root} | members)
        tensors = {name: tensor for name, tensor in tensors.items() if program.is_in_state_dict(name)}
        program.follow("", "forward")
        settings = [(tensors[name], found) for name, found in program.settings if name in tensors]
        ordered = _in_order(tensors, program.used)
        is_run = not any(tensors[name].is_floating_point() for name in program.doubtful if name in tensors)
        order = listed(ordered, is_run=is_run) if ordered else Order()
        return Stored(ordered or tensors, order=order, settings=settings)
    return Stored(tensors)


def _members(module: object, prefix: str, depth: int, allowance: Iterator[int]) -> Iterator[tuple[str, object]]:
    for name, value in entries_of(module.state if isinstance(module, Record) else None).items():
        if depth >= MAX_DEPTH or next(allowance, None) is None:
            raise too_large()
        if isinstance(value, Record):
            yield prefix + name, value
            if value.name.startswith("__torch__."):
                yield from _members(value, f"{prefix}{name[:200]}.", depth + 1, allowance)


def _classes(archive: zipfile.ZipFile, folder: str) -> dict[str, ast.ClassDef]:
    start = f"{folder}code/"
    files = [each for each in archive.infolist() if each.filename.startswith(start) and each.filename.endswith(".py")]
    if sum(each.file_size for each in files) > _MOST_CODE_BYTES:
        raise ValueError("too much code")
    with warnings.catch_warnings(action="ignore"):
        return {
            f"{each.filename[len(start) : -3].replace('/', '.')}.{node.name}": node
            for each in files
            for node in ast.parse(archive.read(each)).body
            if isinstance(node, ast.ClassDef)
        }


def _in_order(tensors: dict[str, Tensor], used: dict[str, None]) -> dict[str, Tensor] | None:
    """None unless every layer's place is known. A counter that is never read goes with its layer."""
    places: dict[str, int] = {}
    for place, name in enumerate(name for name in used if name in tensors):
        places[name] = place
        places.setdefault(name.rpartition(".")[0], place)
    if any(name not in places and tensor.is_floating_point() for name, tensor in tensors.items()):
        return None
    return dict(
        sorted(tensors.items(), key=lambda item: places.get(item[0], places.get(item[0].rpartition(".")[0], 0)))
    )


@dataclass
class _Program:
    """`members` are the modules and tensors by name. `used` fills with those that are passed to a function.

    Those that are first used under a condition are `doubtful`: a script picks one of a list's modules in that way.
    """

    classes: dict[str, ast.ClassDef]
    members: dict[str, object]
    used: dict[str, None] = field(default_factory=dict)
    doubtful: set[str] = field(default_factory=set)
    settings: list[tuple[str, Settings]] = field(default_factory=list)
    followed: set[tuple[str, str]] = field(default_factory=set)
    steps: Iterator[int] = field(default_factory=lambda: iter(range(_MOST_STEPS)))

    def is_in_state_dict(self, name: str) -> bool:
        """A scripted module also stores tensors that are plain attributes."""
        owner, _, leaf = name.rpartition(".")
        lists = [
            ast.literal_eval(node.value)
            for node in self._body(owner)
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") in ("__parameters__", "__buffers__")
        ]
        return len(lists) != 2 or any(leaf in names for names in lists)

    def follow(self, module: str, method: str) -> None:
        if (module, method) in self.followed:
            return
        self.followed.add((module, method))
        # A scripted layer has its settings as constants of its class.
        constants = {
            node.target.id: node.value
            for node in self._body(module)
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value
        }
        self._note(f"{module}.weight".removeprefix("."), constants)
        for node in self._body(module):
            if isinstance(node, ast.FunctionDef) and node.name == method and node.args.args:
                self._read(node, {node.args.args[0].arg: module})

    def _note(self, weight: str, written: dict[str, ast.expr]) -> None:
        values = {}
        for name, node in written.items():
            with suppress(ValueError, TypeError):
                values[name] = ast.literal_eval(node)
        if settings := settings_among(values):
            self.settings.append((weight, settings))

    def _note_call(self, function: ast.expr, args: list[ast.expr], weight: str | None) -> None:
        if weight and isinstance(function, ast.Attribute) and (places := _SETTINGS.get(function.attr)):
            # Arguments that have their defaults are left out at the end.
            written = {name: args[place] for name, place in places.items() if place < len(args)}
            self._note(weight, {"eps": _DEFAULT_EPS} | written if "eps" in places else written)

    def _body(self, module: str) -> Iterator[ast.stmt]:
        record = self.members.get(module)
        if isinstance(record, Record) and record.name in self.classes:
            for node in self.classes[record.name].body:
                self._step()
                yield node

    def _step(self) -> None:
        if next(self.steps, None) is None:
            raise ValueError("too many steps")

    def _read(self, node: ast.AST, variables: dict[str, str]) -> str | None:
        """Go through `node` as it would be evaluated. Gives the member that it stands for, if any."""
        self._step()
        match node:
            case ast.Name(name):
                return variables.get(name)
            case ast.Attribute(owner, leaf) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(leaf))]):
                module = self._read(owner, variables)
                return None if module is None else f"{module}.{leaf}".removeprefix(".")
            case ast.Assign([ast.Name(name)], value):
                if (member := self._read(value, variables)) is not None:
                    variables[name] = member
            case ast.If(test, body, orelse):
                self._read(test, variables)
                known = len(self.used)
                for child in (*body, *orelse):
                    self._read(child, variables)
                self.doubtful.update(islice(reversed(self.used), len(self.used) - known))
            case ast.Call(function, args):
                given = [self._read(argument, variables) for argument in args]
                self.used.update(dict.fromkeys(filter(None, given)))
                self._note_call(function, args, next(filter(None, given[1:3]), None))
                if method := self._read(function, variables):
                    self.follow(*method.rpartition(".")[::2])
            case _:
                given = [self._read(child, variables) for child in ast.iter_child_nodes(node)]
                self.used.update(dict.fromkeys(filter(None, given)))
        return None
