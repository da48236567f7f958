"""A list of operations, as Keras's configs and ONNX's graphs both become."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from visgraft.weights.formats.graphs.ops import MOST_VALUES, require_room
from visgraft.weights.network import CannotRun, Network

MOST_NODES = 100_000
MOST_SECONDS = 60
_MOST_LIVE_VALUES = 4 * MOST_VALUES
_LARGEST_SIDE = 2048
MOST_COLOURS = 4

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Node:
    """One operation. An input of "" is left out.

    Attributes:
        title: For messages: "a Lambda layer".
        function: None if we have none for it.
        on_pixels: Whether it "scales" or shifts by a constant, or only "moves" values, so that it may be a part of the
            preprocessing.
    """

    title: str
    function: Callable[..., Tensor | Sequence[Tensor]] | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    on_pixels: Literal["scales", "moves"] | None = None


@dataclass(frozen=True)
class Graph:
    """Nodes in running order, from one batch of images.

    Attributes:
        shape: Of the input without the batch, in its own layout; 0 where it is not stated.
        weights: For the values that are the checkpoint's tensors, their names there.
        batch: The only number of images that it takes, or 0.
    """

    nodes: Sequence[Node]
    input: str
    outputs: Sequence[str]
    shape: tuple[int, ...]
    is_channels_last: bool
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, str] = field(default_factory=dict)
    normalisation: Normalisation | None = None
    batch: int = 0

    def network(self, origin: str) -> Network:
        height, width = self.shape[:2] if self.is_channels_last else self.shape[1:]
        size = (height, width) if 0 < height <= _LARGEST_SIDE and 0 < width <= _LARGEST_SIDE else None
        known = self._known_nodes()
        start = Network(origin, replace(self, nodes=known, outputs=()).run) if len(known) < len(self.nodes) else None
        return Network(origin, self.run, size, self.normalisation, start)

    def _known_nodes(self) -> list[Node]:
        nodes: list[Node] = []
        lacking: set[str] = set()
        for node in self.nodes:
            if node.function is None or not lacking.isdisjoint(node.inputs):
                lacking |= set(filter(None, node.outputs))
            else:
                nodes.append(node)
        return nodes

    def run(self, tensors: Mapping[str, Tensor], images: Tensor) -> Tensor | tuple[Tensor, ...]:
        if unknown := next((node for node in self.nodes if node.function is None), None):
            raise CannotRun(f"it has {unknown.title}")
        if missing := next((name for name in self.weights.values() if name not in tensors), None):
            raise CannotRun(f"its tensor {missing} is missing")
        if self.batch <= 0 or self.batch == len(images):
            outputs = self._run(tensors, images)
        else:
            outputs = self._run_in_batches(tensors, images)
        return outputs[0] if len(outputs) == 1 else outputs

    def _run_in_batches(self, tensors: Mapping[str, Tensor], images: Tensor) -> tuple[Tensor, ...]:
        """The images are repeated to fill the last one."""
        count = -(-len(images) // self.batch) * self.batch
        require_room([count, *images.shape[1:]])
        parts = [self._run(tensors, part) for part in images[torch.arange(count) % len(images)].split(self.batch)]
        if any(output.shape[:1] != (self.batch,) for output in parts[0]):
            raise CannotRun(f"it takes only batches of {self.batch}")
        return tuple(torch.cat(outputs)[: len(images)] for outputs in zip(*parts, strict=True))

    def _run(self, tensors: Mapping[str, Tensor], images: Tensor) -> tuple[Tensor, ...]:
        given = {**self.constants, **{key: tensors[name] for key, name in self.weights.items()}}
        values = {self.input: images.permute(0, 2, 3, 1) if self.is_channels_last else images}
        last_use = {key: node for node in self.nodes for key in node.inputs if key not in self.outputs}
        live, deadline = 0, time.monotonic() + MOST_SECONDS

        def value(key: str) -> Tensor:
            tensor = values[key] if key in values else given[key]
            return tensor.to(images.device, images.dtype) if tensor.is_floating_point() else tensor

        for node in self.nodes:
            assert node.function is not None
            try:
                result = node.function(*(value(key) if key else None for key in node.inputs))
                results = dict(zip(node.outputs, [result] if isinstance(result, Tensor) else result, strict=False))
            except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise CannotRun(f"{node.title} fails on images of {images.shape[2]}x{images.shape[3]}") from error
            values |= results
            live += sum(tensor.numel() for tensor in results.values())
            live -= sum(values.pop(key).numel() for key in node.inputs if last_use.get(key) is node and key in values)
            if live > _MOST_LIVE_VALUES or time.monotonic() > deadline:
                raise CannotRun("it is too large to run as a check")
        if any(key not in values for key in self.outputs):
            raise CannotRun("its graph does not lead to its outputs")
        return tuple(values[key] for key in self.outputs)


def cannot_run(origin: str, why: str) -> Network:
    def run(tensors: Mapping[str, Tensor], images: Tensor) -> Tensor:
        raise CannotRun(why)

    return Network(origin, run)


def without_preprocessing(graph: Graph) -> Graph:
    """Take the scaling of the pixels out of the graph, and state it as a mean and a std."""
    front = _front(graph)
    colours = graph.shape[-1 if graph.is_channels_last else 0] or 3
    if colours > MOST_COLOURS or not any(node.on_pixels == "scales" for node in front):
        return graph
    alone = replace(graph, nodes=front, outputs=front[-1].outputs[:1], weights={})
    try:
        outputs = [alone.run({}, torch.full((1, colours, 1, 1), level, dtype=torch.float64)) for level in (0, 1, 2)]
    except CannotRun:
        return graph
    zero, one, two = (output.flatten() for output in outputs if isinstance(output, Tensor))
    if len(zero) != colours or not bool((one > zero).all()) or not torch.allclose(two - one, one - zero):
        return graph
    mean, std = -zero / (one - zero), 1 / (one - zero)
    # The file does not say whether pixels come as 0..255, but no one shifts or divides values of 0..1 by this much.
    top = 255 if mean.max() > 2 or std.max() > 8 else 1
    scaling = {id(node) for node in front if node.on_pixels == "scales"}
    nodes = [
        Node(node.title, lambda x: x, tuple(key for key in node.inputs if key not in graph.constants), node.outputs)
        if id(node) in scaling
        else node
        for node in graph.nodes
    ]
    mean_of, std_of = (tuple(round(value, 6) or 0.0 for value in (each / top).tolist()) for each in (mean, std))
    return replace(graph, nodes=nodes, normalisation=(mean_of, std_of))


def _front(graph: Graph) -> list[Node]:
    """The chain of nodes that only scale or move the pixels."""
    readers = defaultdict(list)
    for node in graph.nodes:
        for key in node.inputs:
            readers[key].append(node)
    front: list[Node] = []
    key = graph.input
    while len(following := readers.pop(key, [])) == 1 and (node := following[0]).on_pixels and node.outputs:
        others = [graph.constants.get(other) for other in node.inputs if other != key]
        if any(other is None or other.numel() > MOST_COLOURS for other in others):
            break
        front.append(node)
        key = node.outputs[0]
    return front
