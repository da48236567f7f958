"""A float32 ONNX graph with smaller weights, and with integer arithmetic where that is quick and harmless.

Only the body changes: what the model's features depend on. Heads, necks and the decoding of boxes are small and
sensitive, so they stay in float32.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from visgraft.inference.onnx_graph import FEATURES, INPUT, upstream

Images = Sequence[NDArray[np.float32]]

# Without VNNI, x86 adds two products of a byte and a weight in 16 bits, which weights of 8 bits would overflow.
_SEVEN_BITS, _EIGHT_BITS = 64, 127
_MOST_COLOURS = 4
# Between convolutions, these keep the values in integers.
_LINKS = ("Add", "Relu", "Clip", "MaxPool", "Concat")


@dataclass(frozen=True)
class Form:
    """One way to make a model smaller."""

    words: str
    build: Callable[[], ModelProto]


def forms(model: ModelProto, precision: str, calibration: Callable[[], Images]) -> Iterator[Form]:
    """From the quickest to the most faithful. `calibration` is asked only if the model needs images."""
    if precision == "fp32":
        yield Form("float32", lambda: model)
        return
    if precision == "fp16":
        yield Form("float16 weights, float32 arithmetic", partial(_built, model, _store_halves))
        return
    linear = ["linear layers"] * any(node.op_type == "MatMul" for node, _ in _layers(model.graph))
    if _convolutions(model.graph) and (images := calibration()):
        yield Form(
            f"int8 {' and '.join(['convolutions', *linear])}",
            lambda: _built(_calibrated(model, images), _multiply_in_integers, _store_bytes),
        )
    if linear:
        yield Form("int8 linear layers", partial(_built, model, _multiply_in_integers, _store_bytes))
    yield Form("int8 weights, float32 arithmetic", partial(_built, model, _store_bytes))


class _Edit:
    """Collects the nodes and constants that stand in for one value, under names that start with its own."""

    def __init__(self, graph: GraphProto, name: str) -> None:
        self.nodes: list[NodeProto] = []
        self._graph, self._name = graph, name

    def constant(self, values: Any) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name := self._new_name()))
        return name

    def node(self, kind: str, *inputs: str, last: bool = False, **attributes: Any) -> str:
        name = self._new_name()
        self.nodes.append(helper.make_node(kind, inputs, [self._name if last else name], name, **attributes))
        return self._name if last else name

    def _new_name(self) -> str:
        return f"{self._name}/{len(self.nodes)}.{len(self._graph.initializer)}"


def _built(original: ModelProto, *steps: Callable[[GraphProto], None]) -> ModelProto:
    model = deepcopy(original)
    for step in steps:
        step(model.graph)
    return model


def _body(graph: GraphProto) -> list[NodeProto]:
    names = [each.name for each in graph.output]
    return upstream(graph, [FEATURES] if FEATURES in names else names)


def _layers(graph: GraphProto) -> list[tuple[NodeProto, TensorProto]]:
    """Those of the body that have float32 weights, with these."""
    weights = {each.name: each for each in graph.initializer if each.data_type == TensorProto.FLOAT}
    ranks = {"Conv": (3, 4, 5), "Gemm": (2,), "MatMul": (2,)}
    layers = [node for node in _body(graph) if node.op_type in ranks and node.input[1] in weights]
    return [
        (node, weights[node.input[1]]) for node in layers if len(weights[node.input[1]].dims) in ranks[node.op_type]
    ]


def _convolutions(graph: GraphProto) -> list[NodeProto]:
    """Without the first, and those of one channel at a time, which gain little and lose much."""
    return [node for node, weight in _layers(graph) if node.op_type == "Conv" and weight.dims[1] > _MOST_COLOURS]


def _calibrated(model: ModelProto, images: Images) -> ModelProto:
    """Convolutions in integers, at the ranges that `images` show. Finding ranges while running would be slower."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        feeds = iter([{INPUT: each} for each in images])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    chosen = _convolutions(model.graph)
    in_integers = {name for node in chosen for name in (node.input[0], *node.output)}
    for node in _body(model.graph):
        if node.op_type in _LINKS and in_integers.issuperset(node.input[:1] if node.op_type == "Clip" else node.input):
            chosen.append(node)
            in_integers.update(node.output)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save_model(_built(model, _round_convolutions), source := Path(folder, "float.onnx"))
        quantize_static(
            source, target := Path(folder, "int8.onnx"), Reader(), per_channel=True, reduce_range=True,
            op_types_to_quantize=["Conv", *_LINKS], nodes_to_quantize=[node.name for node in chosen],
            activation_type=QuantType.QUInt8, weight_type=QuantType.QInt8,
        )  # fmt: skip
        quantised = onnx.load_model(target)
    # The quantiser also declares operator sets that it does not use, and signs the file.
    return _built(model, lambda graph: graph.CopyFrom(quantised.graph))


def _round_convolutions(graph: GraphProto) -> None:
    """To the steps that the quantiser will choose, but with our rounding."""
    names = {node.input[1] for node in _convolutions(graph)}
    for weight in graph.initializer:
        if weight.name in names:
            weight.CopyFrom(numpy_helper.from_array(np.multiply(*_in_steps(weight, 0, _SEVEN_BITS)), weight.name))


def _multiply_in_integers(graph: GraphProto) -> None:
    """Each token gets a scale of its own as it comes.

    onnxruntime's dynamic quantiser finds one for the whole batch, which makes an image's result depend on the others.
    """
    replaced = {}
    for node, weight in _layers(graph):
        if node.op_type != "MatMul":
            continue
        edit, (steps, scales) = _Edit(graph, node.output[0]), _in_steps(weight, 1, _SEVEN_BITS)
        largest = edit.node("ReduceMax", edit.node("Abs", node.input[0]), edit.constant(np.array([-1], np.int64)))
        largest = edit.node("Max", largest, edit.constant(np.float32(1e-20)))
        step, zero = edit.constant(np.float32(1 / _EIGHT_BITS)), edit.constant(np.uint8(128))
        tokens = edit.node("QuantizeLinear", edit.node("Div", node.input[0], largest), step, zero)
        sums = edit.node("Cast", edit.node("MatMulInteger", tokens, edit.constant(steps), zero), to=TensorProto.FLOAT)
        edit.node("Mul", edit.node("Mul", sums, edit.constant(scales[0] / _EIGHT_BITS)), largest, last=True)
        replaced[node.output[0]] = edit.nodes
    _set_nodes(graph, (new for node in graph.node for new in replaced.get(node.output[0], [node])))


def _store_bytes(graph: GraphProto) -> None:
    """A runtime works out these nodes once, as it opens the file. onnxruntime repeats a DequantizeLinear each run."""
    edits: dict[str, _Edit] = {}
    for node, weight in _layers(graph):
        if weight.name not in edits:
            is_by_rows = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
            steps, scales = _in_steps(weight, 0 if is_by_rows else 1, _EIGHT_BITS)
            edit = edits[weight.name] = _Edit(graph, weight.name)
            edit.node(
                "Mul", edit.node("Cast", edit.constant(steps), to=TensorProto.FLOAT), edit.constant(scales), last=True
            )
    _set_nodes(graph, [*(node for edit in edits.values() for node in edit.nodes), *graph.node])


def _store_halves(graph: GraphProto) -> None:
    """Arithmetic in float16 can overflow on a GPU, which no check on a CPU would show."""
    edits: dict[str, _Edit] = {}
    for _, weight in _layers(graph):
        if weight.name not in edits and abs(values := numpy_helper.to_array(weight)).max() <= np.finfo(np.float16).max:
            edit = edits[weight.name] = _Edit(graph, weight.name)
            edit.node("Cast", edit.constant(values.astype(np.float16)), last=True, to=TensorProto.FLOAT)
    _set_nodes(graph, [*(node for edit in edits.values() for node in edit.nodes), *graph.node])


def _in_steps(weight: TensorProto, axis: int, most: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Whole numbers up to `most`, and their scale for each output, which lie along `axis`."""
    values = numpy_helper.to_array(weight)
    others = tuple(each for each in range(values.ndim) if each != axis)
    scales = (abs(values).max(axis=others, keepdims=True).clip(1e-20) / most).astype(np.float32)
    exact = values / scales
    if axis == 1:
        return np.ascontiguousarray(_rounded_evenly(exact.T).T), scales
    kernel = math.prod(values.shape[2:])
    rows = exact.reshape(-1, kernel) if kernel > 1 else exact.reshape(len(values), -1)
    return _rounded_evenly(rows).reshape(values.shape), scales


def _rounded_evenly(rows: NDArray[np.float32]) -> NDArray[np.int8]:
    """Each row keeps its sum: of the values that were rounded too far its way, the farthest go the other way.

    The inputs under one kernel are alike, so errors that cancel in its weights also cancel in its output.
    """
    rounded = np.rint(rows)
    excess = np.rint((rounded - rows).sum(axis=1, keepdims=True))
    ranks = ((rows - rounded) * np.sign(excess)).argsort(axis=1).argsort(axis=1)
    return (rounded - np.sign(excess) * (ranks < abs(excess))).astype(np.int8)


def _set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Constants that a node now gives, or that none reads any more, are dropped."""
    listed = [deepcopy(node) for node in nodes]
    unread = {name for node in graph.node for name in node.input} - {name for node in listed for name in node.input}
    gone = unread | {name for node in listed for name in node.output}
    del graph.node[:]
    graph.node.extend(listed)
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in gone:
            del graph.initializer[position]
