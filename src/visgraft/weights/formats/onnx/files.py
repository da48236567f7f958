"""Reading an ONNX file: its constants, with those that lie in a file beside it, and its nodes."""

import re
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from visgraft.core.errors import WeightsError
from visgraft.core.extras import require_extra
from visgraft.weights.conventions import ONNX
from visgraft.weights.formats.graphs.graph import (
    MOST_COLOURS,
    MOST_NODES,
    Graph,
    Node,
    cannot_run,
    without_preprocessing,
)
from visgraft.weights.formats.onnx.names import name_weights
from visgraft.weights.formats.onnx.operation import Operation
from visgraft.weights.formats.onnx.operators import OPERATORS, PIECE
from visgraft.weights.formats.stored import (
    Probe,
    Stored,
    Unreadable,
    WeightFormat,
    check_unpacked_size,
    damaged,
    tensor_from_bytes,
)
from visgraft.weights.stated import listed

if TYPE_CHECKING:
    import onnx

_ORIGIN = "its ONNX graph"
# The version of the format, and then the producer's name or one of the fields that follow it.
_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]")
_QUANTISED = re.compile(r".*[qQ]uantize.*|Q[A-Z].*|.*Integer.*|MatMul(NBits|Bnb4)")


def _read(probe: Probe) -> Stored:
    require_extra("onnx", "reading ONNX files", "onnx", error=WeightsError)
    import onnx

    try:
        model = onnx.load_model(probe.path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise damaged(error) from error
    graph = model.graph
    if not model.opset_import or not graph.node:
        raise damaged("it has no graph")
    if len(graph.node) > MOST_NODES:
        raise Unreadable(f"its graph has over {MOST_NODES:,} nodes. Save the model's state_dict().")
    if quantised := next((node.op_type for node in graph.node if _QUANTISED.fullmatch(node.op_type)), None):
        raise Unreadable(f"its weights are quantised ({quantised}). Give the model from before it was quantised.")
    tensors = _Tensors(probe.path)
    constants = {each.name: tensors.read(each) for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in constants]
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    operations: list[Operation] = []
    splits: dict[str, Operation] = {}
    for operation in (_operation(node, opset, tensors) for node in graph.node):
        if operation.kind == "Constant" and (value := next(iter(operation.attributes.values()))) is not None:
            constants[operation.outputs[0]] = torch.as_tensor(value)
        # torch stores equal parameters once, and copies them to their other names.
        elif operation.kind == "Identity" and operation.inputs[0] in constants:
            constants[operation.outputs[0]] = constants[operation.inputs[0]]
        elif operation.kind == "SplitToSequence":
            splits[operation.outputs[0]] = operation
        elif operation.kind == "SequenceAt" and (split := splits.get(operation.inputs[0])):
            given = [operation.inputs[1], *split.inputs]
            operations.append(replace(split, kind=PIECE, inputs=given, outputs=operation.outputs))
        else:
            operations.append(operation)

    weights = name_weights(operations, constants, is_torch=model.producer_name == "pytorch")
    shape = tuple(side.dim_value for side in inputs[0].type.tensor_type.shape.dim)[1:] if inputs else ()
    is_channels_last = len(shape) == 3 and 0 < shape[2] <= MOST_COLOURS and not 0 < shape[0] <= MOST_COLOURS
    if len(inputs) == 1 and len(shape) == 3:
        outputs = [each.name for each in graph.output]
        whole = Graph(list(map(_node, operations)), inputs[0].name, outputs, shape, is_channels_last, constants)
        whole = without_preprocessing(whole)
        used = {key for node in whole.nodes for key in node.inputs}
        weights = {key: name for key, name in weights.items() if key in used}
        others = {key: tensor for key, tensor in constants.items() if key not in weights}
        batch = inputs[0].type.tensor_type.shape.dim[0].dim_value
        network = replace(whole, constants=others, weights=weights, batch=batch).network(_ORIGIN)
    else:
        network = cannot_run(_ORIGIN, "it takes more than the images, or no images")
    if len(set(weights.values())) < len(weights):
        raise Unreadable("two of its weights have one name. Save the model's state_dict().")
    turns = _turns(operations, {each.name for each in inputs})
    content = {weights[key]: constants[key] for key in sorted(weights, key=lambda key: turns.get(key, 0))}
    conventions = replace(ONNX, channels_last=is_channels_last)
    return Stored(content, order=listed(content, is_run=True), network=network, conventions=conventions)


def _turns(operations: list[Operation], data: set[str]) -> dict[str, int]:
    """When each value first meets the inputs. A node that only casts or turns a weight may stand anywhere before."""
    for each in operations:
        if not data.isdisjoint(each.inputs):
            data.update(filter(None, each.outputs))
    turns: dict[str, int] = {}
    for turn, each in reversed(list(enumerate(operations))):
        if data.isdisjoint(each.inputs):
            turn = min((turns[key] for key in each.outputs if key in turns), default=len(operations))
        turns |= {key: min(turn, turns.get(key, turn)) for key in each.inputs if key}
    return turns


def _operation(node: "onnx.NodeProto", opset: int, tensors: "_Tensors") -> Operation:
    import onnx

    attributes = {
        each.name: tensors.read(each.t) if each.type == each.TENSOR else onnx.helper.get_attribute_value(each)
        for each in node.attribute
    }
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    # The names of the modules that it lies in, from the outermost, and then its own.
    scopes = next((each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), "")
    module = next(iter(re.findall(r"'([^']*)'", scopes)[-2:-1]), None)
    return Operation(kind, node.name, list(node.input), tuple(node.output), attributes, opset, module)


def _node(operation: Operation) -> Node:
    kind, function = operation.kind, OPERATORS.get(operation.kind)
    return Node(
        f"a {kind} node",
        # Before opset 7, operands were broadcast by attributes.
        partial(function, operation) if function and operation.opset >= 7 else None,
        tuple(operation.inputs),
        operation.outputs,
        "scales"
        if kind in ("Add", "Sub", "Mul", "Div")
        else "moves"
        if kind in ("Transpose", "Cast", "Identity")
        else None,
    )


class _Tensors:
    """Reads the tensors of one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0

    def read(self, proto: "onnx.TensorProto") -> Tensor:
        import onnx

        dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
        name = "bfloat16" if proto.data_type == proto.BFLOAT16 else dtype.str
        if name != "bfloat16" and dtype.type.__module__ != "numpy":
            raise Unreadable(f"its weights are quantised ({dtype}). Give the model from before it was quantised.")
        if dtype.kind == "O":
            return torch.zeros(0, dtype=torch.int64)
        size = prod(proto.dims) * dtype.itemsize
        if proto.data_location == proto.EXTERNAL:
            data = self._external({each.key: each.value for each in proto.external_data}, size)
        else:
            data = proto.raw_data or onnx.numpy_helper.to_array(proto).tobytes()
        return tensor_from_bytes(data, name, list(proto.dims))

    def _external(self, place: dict[str, str], size: int) -> bytes:
        name = place["location"].removeprefix("./")
        path = self._path.parent / name
        # In the Hub's cache both are links into one folder.
        if set(name) & set("/\\:") or path.resolve().parent not in (
            self._path.parent.resolve(),
            self._path.resolve().parent,
        ):
            raise Unreadable(f"its weights are in {name!r}, which is outside its folder. Put that file beside it.")
        if not path.is_file():
            raise Unreadable(f"its weights are in {name}, which is missing. Put that file beside it.")
        self._size += size
        check_unpacked_size(self._size)
        with path.open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            return file.read(size)


FORMAT = WeightFormat("onnx", "ONNX", lambda probe: bool(_START.match(probe.start)), _read, ONNX)
