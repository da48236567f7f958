"""Unpickle without importing, building or calling anything: each object that a pickle asks for becomes a record."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, ClassVar, cast

from visgraft.weights.formats.stored import damaged


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """What a pickle asked for: the class or function `name`, called with `args`, then given `state` and `items`.

    With no `args` it is the class or function itself.
    """

    name: str
    args: tuple[object, ...] = ()
    state: object = None
    items: dict[object, object] = field(default_factory=dict)

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def _drop(self, _: object) -> None:
        """No weights are looked for in lists or sets."""

    extend = add = _drop


class _NestedTuple(tuple[object, ...]):
    """Hashing a tuple that holds another twice, which holds another twice, and so on, would never end."""

    __hash__ = object.__hash__


# The C unpickler can only be given callables. This one's opcodes can be replaced.
class _Reader(pickle._Unpickler):
    stack: list[object]
    read: Callable[[int], bytes]
    dispatch: ClassVar[dict[int, Callable[..., None]]]

    def __init__(self, file: IO[bytes], outside: list[Record]) -> None:
        # Python 2 wrote bytes as text, which Latin-1 gives back.
        super().__init__(file, encoding="latin1")
        self._outside = outside

    def find_class(self, module: str, name: str) -> Record:
        return Record(f"{module[:200]}.{name[:200]}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Record("an extension"))

    def persistent_load(self, key: object) -> Record:
        self._outside.append(Record("persistent id", key if isinstance(key, tuple) else (key,)))
        # Early files name each module's class in this way, with its source code.
        kind, *rest = self._outside[-1].args[:2]
        return rest[0] if kind == "module" and isinstance(rest[0], Record) else self._outside[-1]

    def _instantiate(self, called: object, args: object) -> None:
        # TorchScript calls an enum with its bare value.
        args = (args,) if isinstance(args, str | int | float) else args
        if not isinstance(called, Record) or not isinstance(args, tuple | list):
            raise pickle.UnpicklingError("it calls what is no function")
        self.stack.append(Record(called.name, args if isinstance(args, tuple) else tuple(args)))

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(record := self.stack[-1], Record):
            raise pickle.UnpicklingError("it gives a state to what is no object")
        record.state = state

    def _bytearray(self) -> None:
        """The usual one fills as much memory as the pickle says, before it reads any."""
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


def _tuple(opcode: int) -> Callable[[_Reader], None]:
    def load(reader: _Reader) -> None:
        pickle._Unpickler.dispatch[opcode](cast(pickle.Unpickler, reader))
        if isinstance(made := reader.stack[-1], tuple) and any(isinstance(item, tuple) for item in made):
            reader.stack[-1] = _NestedTuple(made)

    return load


_Reader.dispatch = {
    **pickle._Unpickler.dispatch,
    **{opcode: _tuple(opcode) for opcode in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3},
    **dict.fromkeys(pickle.REDUCE + pickle.NEWOBJ, _Reader._call),
    pickle.NEWOBJ_EX[0]: _Reader._call_with_keywords,
    pickle.BUILD[0]: _Reader._build,
    pickle.BYTEARRAY8[0]: _Reader._bytearray,
}


def read_pickle(file: IO[bytes], outside: list[Record] | None = None) -> object:
    """Plain values and containers, and a `Record` in place of all else. `outside` gets those of data kept apart."""
    try:
        return _Reader(file, [] if outside is None else outside).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise damaged(f"its pickle does not parse: {type(error).__name__}") from error
