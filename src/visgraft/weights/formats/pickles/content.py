"""From a pickle's records to mappings of tensors. Other objects become None."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from visgraft.weights.formats.containers import MAX_DEPTH, MAX_ENTRIES, too_large
from visgraft.weights.formats.pickles.arrays import RESAVE_ADVICE, Arrays
from visgraft.weights.formats.pickles.inert import Record
from visgraft.weights.formats.stored import Stored, Unreadable
from visgraft.weights.stated import Settings, settings_among


def content_of(root: object, arrays: Arrays) -> Stored:
    """What a pickle holds. A pickled module gives what its `state_dict()` would."""
    walk = _Walk(arrays)
    content = walk.convert(root, 0)
    if not isinstance(content, Mapping):
        kind = root.name if isinstance(root, Record) else type(root).__name__
        kind = "Tensor" if isinstance(content, Tensor) else kind
        raise Unreadable(f"it holds a {kind}, not named tensors. Save the model's state_dict().")
    return Stored(content, settings=walk.settings)


def entries_of(value: object) -> dict[str, object]:
    """The named values in a mapping of any class."""
    items: Mapping[object, object] = value if isinstance(value, dict) else {}
    if isinstance(value, Record):
        first = value.args[0] if value.args else None
        if value.items or isinstance(first, dict):
            items = value.items or entries_of(first)  # type: ignore[assignment]
        elif isinstance(first, list) and value.name.endswith("OrderedDict"):
            items = {pair[0]: pair[1] for pair in first if isinstance(pair, list | tuple) and len(pair) == 2}
    return {name: item for key, item in items.items() if (name := _name(key)) is not None}


def _name(key: object) -> str | None:
    if isinstance(key, bytes):
        return key.decode("latin1")
    # Flax's flattened trees have tuples as keys.
    if isinstance(key, tuple) and all(isinstance(part, str) for part in key):
        return "/".join(part[:200] for part in key[:MAX_DEPTH])
    return str(key) if isinstance(key, str | int | float) else None


def _attributes(value: object) -> dict[str, object]:
    """An object's state. torch.fx gives a module's as an argument."""
    return (entries_of(value.state) or entries_of(value)) if isinstance(value, Record) else {}


def _is_module(value: object) -> bool:
    states = (value.state, *value.args[:1]) if isinstance(value, Record) else ()
    return any(isinstance(state, dict) and "_modules" in state and "_parameters" in state for state in states)


class _Walk:
    def __init__(self, arrays: Arrays) -> None:
        self.settings: list[tuple[Tensor, Settings]] = []
        self._arrays = arrays
        self._done: dict[int, object] = {}
        self._entries = 0

    def convert(self, value: object, depth: int) -> object:
        if not isinstance(value, dict | Record):
            return None
        if id(value) not in self._done:
            # What leads back to itself, as a trainer does through its callbacks, ends here.
            self._done[id(value)] = None
            self._done[id(value)] = self._convert(value, depth)
        return self._done[id(value)]

    def _convert(self, value: object, depth: int) -> object:
        if (tensor := self._arrays.tensor(value)) is not None:
            return tensor
        if _is_module(value):
            # Flat, so that a child called "model" is not taken for the only one that matters.
            return dict(self._state_dict(value, "", ()))
        entries = entries_of(value)
        if not entries and isinstance(value, Record):
            # A learner or an averager holds its model. The tensors of any other object are not the weights.
            self._count(len(state := _attributes(value)), 0)
            entries = {name: item for name, item in state.items() if not depth or _is_module(item)}
            if not entries:
                return None
        self._count(len(entries), depth)
        return {
            name: self._weight(name, item) if name.endswith((".weight", ".bias")) else self.convert(item, depth + 1)
            for name, item in entries.items()
        }

    def _state_dict(self, module: object, prefix: str, above: tuple[object, ...]) -> Iterator[tuple[str, Tensor]]:
        state = _attributes(module)
        own, children = entries_of(state.get("_parameters")), entries_of(state.get("_modules"))
        own |= entries_of(state.get("_buffers"))
        self._count(len(state) + len(own) + len(children), len(above))
        computed = state.get("_non_persistent_buffers_set")
        computed = computed.args[0] if isinstance(computed, Record) and computed.args else computed
        for name, item in own.items():
            is_computed = isinstance(computed, list | set) and name in computed
            if not is_computed and (tensor := self._weight(prefix + name, item)) is not None:
                if name == "weight":
                    self.settings.append((tensor, settings_among(state)))
                yield prefix + name, tensor
        for name, child in children.items():
            if isinstance(child, Record) and child not in (*above, module):
                yield from self._state_dict(child, f"{prefix}{name[:200]}.", (*above, module))

    def _weight(self, name: str, value: object) -> Tensor | None:
        """Passing over a weight of a class that we do not know would make a partial load."""
        tensor = self._arrays.tensor(value)
        if tensor is None and isinstance(value, Record):
            raise Unreadable(f"{name[:200]} is a {value.name}, which only its own code can read. {RESAVE_ADVICE}")
        return tensor

    def _count(self, entries: int, depth: int) -> None:
        self._entries += entries
        if depth >= MAX_DEPTH or self._entries > MAX_ENTRIES:
            raise too_large()
