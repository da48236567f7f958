"""Finds the operations on the image column in either of MindSpore's JSON forms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from visgraft.core.documents import MAX_DEPTH
from visgraft.core.errors import PipelineError, first_few

_IMAGE = "image"
# What a label or a mask gets too, and so does not mark a column as the images.
_GENERAL_OPS = ("TypeCast", "OneHot", "Fill", "Slice", "Mask", "PadEnd", "Concatenate", "Unique")

Node = Mapping[str, Any]


@dataclass
class _Columns:
    """What has happened to each column so far. A fault matters only if its column is the one that is asked for."""

    first: str
    operations: dict[str, list[Any]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    def rename(self, names: Mapping[str, str]) -> None:
        self.first = names.get(self.first, self.first)
        self.operations = {names.get(name, name): each for name, each in self.operations.items()}
        self.faults = {names.get(name, name): each for name, each in self.faults.items()}


def image_operations(document: Any, column: str | None) -> list[Any]:
    """The operations on `column` in running order. By default it is "image", or else the only one with image ops."""
    nodes = list(_nodes(document, 0))
    named = {name for node in nodes if _has_image_ops(node.get("operations")) for name in _names(node, "input_columns")}
    # A map without columns takes the first, whose name the file may not give.
    first = next(iter(named)) if len(named) == 1 else _IMAGE
    if isinstance(document, Mapping):
        columns = _trace(document, first)
    else:
        columns = _Columns(first)
        for node in reversed(document):
            _apply(node, columns)
    known = [*dict.fromkeys([*columns.operations, *columns.faults])]
    if column is None:
        found = [name for name in known if name in columns.faults or _has_image_ops(columns.operations[name])]
        if _IMAGE not in known and len(found) > 1:
            raise PipelineError(f"it has image ops on the columns {first_few(found)}. Choose one with column=.")
        column = found[0] if found and _IMAGE not in known else _IMAGE
    elif column not in known:
        raise PipelineError(f"no map works on the column {column!r}. There are maps on {first_few(known) or 'none'}.")
    if column in columns.faults:
        raise PipelineError(columns.faults[column])
    return columns.operations.get(column, [])


def _nodes(node: Any, depth: int) -> Iterator[Node]:
    """Every node, checked for its shape."""
    if depth > MAX_DEPTH:
        raise PipelineError(f"it is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(node, list) and not depth:
        children = node
    elif isinstance(node, Mapping) and isinstance(node.get("op_type"), str):
        children = node.get("children", [])
        if not isinstance(children, list) or not isinstance(node.get("operations", []), list):
            raise PipelineError(f"the children and operations of its {node['op_type']} node must be lists.")
        yield node
    else:
        raise PipelineError(
            f"{node!r:.60} is no MindSpore node, which has an op_type. Give what mindspore.dataset.serialize wrote."
        )
    for child in children:
        yield from _nodes(child, depth + 1)


def _trace(node: Node, first: str) -> _Columns:
    branches = [_trace(child, first) for child in node.get("children", [])]
    columns, *others = branches or [_Columns(next(iter(_names(node, "column_names")), first))]
    for other in others:
        columns.faults |= other.faults
        if node["op_type"] == "Zip":
            columns.operations |= other.operations
            continue
        for name in columns.operations.keys() | other.operations.keys():
            if columns.operations.get(name, []) != other.operations.get(name, []):
                columns.faults[name] = (
                    f"the branches of its {node['op_type']} have different maps on {name!r}, and a pipeline treats "
                    "all images alike. Serialize each branch on its own."
                )
    _apply(node, columns)
    return columns


def _apply(node: Node, columns: _Columns) -> None:
    kind, inputs, outputs = node["op_type"], _names(node, "input_columns"), _names(node, "output_columns")
    if kind == "Map":
        inputs = inputs or [columns.first]
        columns.operations.setdefault(inputs[0], []).extend(node.get("operations", []))
        if len(inputs) > 1 or len(outputs) > 1:
            names = first_few(map(operation_name, node.get("operations", [])))
            fault = f"its map of {names} works on several columns at once, which a pipeline cannot. Leave it out."
            columns.faults |= dict.fromkeys([*inputs, *outputs], fault)
    elif kind == "Batch" and (inputs or node.get("per_batch_map")):
        fault = "its Batch has a per_batch_map, a Python function that the file does not hold. Leave it out."
        columns.faults |= dict.fromkeys(inputs or [columns.first], fault)
    elif kind == "Project":
        columns.first = next(iter(_names(node, "columns")), columns.first)
    if kind in ("Map", "Rename") and len(inputs) == len(outputs):
        columns.rename(dict(zip(inputs, outputs, strict=True)))


def _names(node: Node, key: str) -> list[str]:
    names = node.get(key) or []
    return [str(name) for name in (names if isinstance(names, list) else [names])]


def _has_image_ops(operations: Any) -> bool:
    return any(operation_name(operation) not in _GENERAL_OPS for operation in operations or ())


def operation_name(operation: Any) -> str:
    if not isinstance(operation, Mapping) or not isinstance(operation.get("tensor_op_name"), str):
        raise PipelineError(f"the operation {operation!r:.80} has no tensor_op_name. Serialize the dataset again.")
    return operation["tensor_op_name"]
