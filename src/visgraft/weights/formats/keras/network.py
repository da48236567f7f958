"""From a model's config to a graph. Nested models are laid out flat."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from graphlib import TopologicalSorter
from typing import NamedTuple

import torch
from torch import Tensor

from visgraft.weights.formats.graphs.graph import MOST_NODES, Graph, Node, cannot_run, without_preprocessing
from visgraft.weights.formats.keras.config import Layer
from visgraft.weights.formats.keras.layers import ARITHMETIC, LAYERS, Call, kind_of
from visgraft.weights.network import CannotRun, Network

_ORIGIN = "its Keras config"
_INPUT = "the images"
# In front of the network, these only tell its size.
_RESIZING = ("Resizing", "CenterCrop", "RandomCrop")


class _Source(NamedTuple):
    """A value: an output of one of the calls of a layer."""

    layer: str
    call: int
    output: int


def network_of(model: Layer, names: Sequence[str], constants: Mapping[str, Tensor]) -> Network:
    """`names` are those of the checkpoint's tensors, and `constants` the variables that are no part of it."""
    if not model.layers:
        return cannot_run(_ORIGIN, f"it is a model of the class {model.kind}, whose code the file does not hold")
    layers = [layer for _, layer in model.leaves()]
    try:
        builder = _Builder(dict(constants), _is_legacy(layers))
        for name in [*names, *constants]:
            for owner, role in _owners(name):
                builder.variables[owner][role] = name
        outputs = builder.add_model(model, "", [_INPUT])
        is_channels_last = all(layer.options.get("data_format") != "channels_first" for layer in layers)
        shape = _input_shape(model, layers, builder.size, is_channels_last)
        graph = Graph(builder.nodes, _INPUT, outputs, shape, is_channels_last, builder.constants)
        return replace(without_preprocessing(graph), weights={name: name for name in names}).network(_ORIGIN)
    except CannotRun as why:
        return cannot_run(_ORIGIN, str(why))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return cannot_run(_ORIGIN, "its layers are joined in a way that we do not read")


def _owners(name: str) -> Iterator[tuple[str, str]]:
    """Attention's variables are one level down, and a layer's only variable may bear its name."""
    segments = name.split("/")
    for depth in range(max(len(segments) - 2, 1), len(segments) + 1):
        yield "/".join(segments[:depth]), "/".join(segments[depth:])


def _is_legacy(layers: Sequence[Layer]) -> bool:
    """Whether Keras 2 wrote it. Keras 3 renamed the input's shape."""
    return not any("batch_shape" in layer.options for layer in layers)


def _input_shape(
    model: Layer, layers: Sequence[Layer], size: tuple[int, int] | None, is_channels_last: bool
) -> tuple[int, ...]:
    stated = [each.options.get(key) for each in (*layers[:1], model) for key in ("batch_shape", "batch_input_shape")]
    shape = next((list(each[1:]) for each in stated if isinstance(each, list)), [0, 0, 0])
    if len(shape) != 3:
        raise CannotRun("it takes no images")
    if size:
        shape = [*size, shape[2]] if is_channels_last else [shape[0], *size]
    return tuple(int(side or 0) for side in shape)


@dataclass
class _Builder:
    constants: dict[str, Tensor]
    is_legacy: bool
    variables: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    nodes: list[Node] = field(default_factory=list)
    size: tuple[int, int] | None = None
    has_learned: bool = False
    calls: int = 0

    def add_model(self, model: Layer, prefix: str, inputs: list[str]) -> list[str]:
        """Add the nodes of one call of `model`, and give its outputs."""
        if "output_layers" not in model.options:
            for layer in model.layers:
                inputs = self._add(layer, prefix, inputs, {})
            return inputs
        layers = {layer.name: layer for layer in model.layers}
        calls = {(layer.name, n): _arguments(call) for layer in model.layers for n, call in enumerate(layer.calls)}
        starts, ends = (_sources(model.options[key]) for key in ("input_layers", "output_layers"))
        if len(starts) != len(inputs):
            raise CannotRun("it takes more than the images")
        self._count(len(layers) + len(calls))
        # Keras 2 counts a nested model's own definition as its first call.
        skipped: dict[str, int] = defaultdict(int)
        for source in [*ends, *(each for given, _ in calls.values() for each in given if isinstance(each, _Source))]:
            skipped[source.layer] = max(
                skipped[source.layer], source.call + 1 - max(len(layers[source.layer].calls), 1)
            )

        def call_of(source: _Source) -> tuple[str, int]:
            return source.layer, source.call - skipped[source.layer]

        values = {(start.layer, 0): [key] for start, key in zip(starts, inputs, strict=True)}
        needs = {key: [call_of(s) for s in given if isinstance(s, _Source)] for key, (given, _) in calls.items()}
        for key in TopologicalSorter(needs).static_order():
            if key not in values:
                given, options = calls[key]
                keys = [values[call_of(s)][s.output] if isinstance(s, _Source) else self._constant(s) for s in given]
                values[key] = self._add(layers[key[0]], prefix, keys, options)
        return [values[call_of(source)][source.output] for source in ends]

    def _add(self, layer: Layer, prefix: str, inputs: list[str], options: Mapping[str, object]) -> list[str]:
        self._count(1)
        if layer.layers:
            return self.add_model(layer, f"{prefix}{layer.name}/", inputs)
        kind, variables = kind_of(layer), self.variables.get(prefix + layer.name, {})
        if kind == "InputLayer" or kind.startswith("Random") or (kind in _RESIZING and not self.has_learned):
            if kind in _RESIZING:
                self.size = int(str(layer.options["height"])), int(str(layer.options["width"]))
            return inputs
        self.has_learned |= any(name not in self.constants for name in variables.values())
        call = Call({**layer.options, **options}, tuple(variables), self.is_legacy)
        scales = kind in ("Rescaling", "Normalization", *ARITHMETIC)
        self.nodes.append(
            Node(
                f"a {kind} layer",
                partial(call.run, LAYERS[kind]) if kind in LAYERS else None,
                (*variables.values(), *inputs),
                (f"value {len(self.nodes)}",),
                "scales" if scales else "moves" if kind == "Identity" else None,
            )
        )
        return list(self.nodes[-1].outputs)

    def _constant(self, value: object) -> str:
        self.constants[key := f"constant {len(self.constants)}"] = torch.tensor(value, dtype=torch.float64)
        return key

    def _count(self, calls: int) -> None:
        """A nested model that is called twice doubles at every level."""
        self.calls += calls
        if self.calls > 3 * MOST_NODES:
            raise CannotRun("it has too many layers to run as a check")


def _arguments(call: object) -> tuple[list[object], dict[str, object]]:
    """A call's values and constants, in order, and its other keywords."""
    if isinstance(call, dict):
        positional, keywords = list(call["args"]), dict(call["kwargs"])
    else:
        assert isinstance(call, list)
        entries = [call] if isinstance(call[0], str) else call
        positional = [entry[2] if entry[0] == "_CONSTANT_VALUE" else entry[:3] for entry in entries]
        keywords = dict(entries[0][3]) if len(entries[0]) > 3 else {}
    positional += [
        keywords.pop(key) for key in ("x1", "x2", "y", "query", "value", "key") if keywords.get(key) is not None
    ]
    if any(_sources(value) for value in keywords.values()):
        raise CannotRun("one of its layers takes a mask or another value that we do not pass")
    given: list[object] = []
    for argument in positional:
        given += _sources(argument) or [argument["config"]["value"] if isinstance(argument, dict) else argument]
    return given, keywords


def _sources(value: object) -> list[_Source]:
    if isinstance(value, dict):
        is_tensor = value.get("class_name") == "__keras_tensor__"
        value = value["config"]["keras_history"] if is_tensor else list(value.values())
    match value:
        case [str(layer), int(call), int(output)]:
            return [_Source(layer, call, output)]
    return [source for item in value for source in _sources(item)] if isinstance(value, list) else []
