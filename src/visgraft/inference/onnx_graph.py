"""The names in our ONNX graphs, and what writing and reading them share."""

from collections.abc import Iterable
from copy import deepcopy
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

# An ONNX file is one protobuf message, and none can be larger.
LARGEST_FILE = 2**31 - 1
CHECKSUM_KEY = "weights_checksum"
INPUT = "images"
# A file computes these, but does not list them as outputs, since programs unpack its list. The second is what the
# model itself returns, where the file's output is that resized.
FEATURES, UNRESIZED = "features", "unresized"


def upstream(graph: "GraphProto", names: Iterable[str]) -> list["NodeProto"]:
    """The nodes that the values `names` depend on, in their order."""
    wanted, nodes = set(names), []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            nodes.append(node)
            wanted.update(filter(None, node.input))
    return nodes[::-1]


def sealed(model: "ModelProto") -> bytes:
    """The file of a graph that has its inner values as outputs."""
    model = deepcopy(model)
    for position in reversed(range(len(model.graph.output))):
        if model.graph.output[position].name in (FEATURES, UNRESIZED):
            del model.graph.output[position]
    model.metadata_props.add(key=CHECKSUM_KEY, value=checksum(model.graph))
    return bytes(model.SerializeToString())


def checksum(graph: "GraphProto") -> str:
    """Of the weights. Damage to anything else seldom leaves a file that runs."""
    digest = sha256()
    for tensor in graph.initializer:
        digest.update(tensor.raw_data)
    return f"sha256:{digest.hexdigest()}"


def open_session(content: bytes) -> Any:
    """On the CPU, with as many threads as torch has. It takes bytes, since onnxruntime needs a path to be UTF-8."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between runs take the cores from those that decode images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise the content could pass itself off as onnxruntime's own format, which nobody has checked.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Its fallback would print each error, and try the CPU once more.
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"], enable_fallback=False)
