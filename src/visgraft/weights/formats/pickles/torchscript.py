"""The tensors of a TorchScript archive. Its program is parsed for the order in which it uses them, and never run."""

import ast
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from visgraft.weights.formats.containers import MAX_DEPTH, MAX_ENTRIES, too_large
from visgraft.weights.formats.pickles.arrays import Arrays
from visgraft.weights.formats.pickles.content import entries_of
from visgraft.weights.formats.pickles.inert import Record
from visgraft.weights.formats.stored import Stored, Unreadable
from visgraft.weights.stated import listed

# A parsed program takes about a hundred times its size. A traced ViT-L has 0.4 MB.
_MOST_CODE_BYTES = 8 * 2**20
_MOST_STEPS = 2_000_000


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
        if ordered := _in_order(tensors, program.used):
            return Stored(ordered, order=listed(ordered, is_run=True))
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
    """`members` are the modules and tensors by name. `used` fills with those that are passed to a function."""

    classes: dict[str, ast.ClassDef]
    members: dict[str, object]
    used: dict[str, None] = field(default_factory=dict)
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
        for node in self._body(module):
            if isinstance(node, ast.FunctionDef) and node.name == method and node.args.args:
                self._read(node, {node.args.args[0].arg: module})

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
            case ast.Call(function, args):
                given = [self._read(argument, variables) for argument in args]
                self.used.update(dict.fromkeys(filter(None, given)))
                if method := self._read(function, variables):
                    self.follow(*method.rpartition(".")[::2])
            case _:
                given = [self._read(child, variables) for child in ast.iter_child_nodes(node)]
                self.used.update(dict.fromkeys(filter(None, given)))
        return None
