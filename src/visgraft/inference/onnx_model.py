"""An ONNX file of ours as a module, which stands in for the model that it came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from visgraft.core.errors import ModelError
from visgraft.core.extras import require_extra
from visgraft.core.files import PathLike, expanded
from visgraft.inference.export_metadata import described
from visgraft.inference.onnx_graph import CHECKSUM_KEY, FEATURES, INPUT, LARGEST_FILE, UNRESIZED, checksum, open_session
from visgraft.models.spec import ModelSpec, describe_fault

_AGAIN = "Copy the file again, or export the model again."


class OnnxModel(nn.Module):
    """Gives what the model gave, in the user's units. onnxruntime runs it on the CPU.

    Attributes:
        size: The one height and width that it takes, or None if they are free.
        checksum: That of its weights.
    """

    def __init__(self, model: Any, name: str) -> None:
        """`model` is a `ModelProto`, which gets more outputs."""
        super().__init__()
        graph, self._name = model.graph, name
        self.checksum = checksum(graph)
        makers = {output: node for node in graph.node for output in node.output}
        self._outputs = [UNRESIZED] if UNRESIZED in makers else [each.name for each in graph.output]
        self._has_features = FEATURES in makers
        self._recordings: list[list[Tensor]] = []
        for hidden in {FEATURES, UNRESIZED} & makers.keys() - {each.name for each in graph.output}:
            graph.output.add(name=hidden)
        # onnxruntime can take options from there, such as files to write.
        del model.metadata_props[:]
        self._session = open_session(model.SerializeToString())
        ((_, _, height, width),) = (each.shape for each in self._session.get_inputs())
        self.size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
        # A detector that has such a class cuts its scores out of a softmax.
        cut = makers[self._outputs[0]]
        self.has_no_object_class = cut.op_type == "Slice" and makers[cut.input[0]].op_type == "Softmax"

    def forward(self, images: Tensor, padding_mask: Tensor | None = None, targets: object = None) -> Any:
        """A file has no loss, so with `targets` a detector's last result is not a number."""
        if padding_mask is not None and padding_mask.any():
            raise ModelError(f"{self._name} takes no padding. Give it images of one size, or one at a time.")
        feed = {INPUT: images.detach().float().cpu().contiguous().numpy()}
        try:
            arrays = self._session.run([*self._outputs, *[FEATURES] * bool(self._recordings)], feed)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise ModelError(
                f"{self._name} cannot run on images of the shape {tuple(images.shape)}: {describe_fault(error)}. "
                "Give it the shape that it was exported for, or export the model again."
            ) from error
        results = [torch.from_numpy(each).to(images.device) for each in arrays]
        for recording in self._recordings:
            recording.append(results[-1])
        if len(self._outputs) == 1:
            return results[0]
        return (*results[: len(self._outputs)], *([] if targets is None else [images.new_full((2,), torch.nan)]))

    def normalisers(self, image_count: int, box_count: int) -> tuple[float, float]:
        return 1.0, 1.0

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Each pass within the block adds its float32 (images, features) to the list."""
        if not self._has_features:
            raise ModelError(
                f"{self._name} gives no features: an older visgraft wrote it, or its model has no single last layer. "
                "Export the model again, or use the model itself."
            )
        recording: list[Tensor] = []
        self._recordings.append(recording)
        try:
            yield recording
        finally:
            self._recordings = [each for each in self._recordings if each is not recording]


def is_onnx(source: PathLike) -> bool:
    """Whether it names a local ONNX file. "hf:org/name/model.onnx" names weights."""
    path = expanded(source)
    return path.suffix.lower() == ".onnx" and not path.is_dir() and (path.exists() or ":" not in str(source)[2:])


def read_onnx(source: PathLike) -> tuple[OnnxModel, ModelSpec]:
    """It runs only ONNX's own operators, and opens no other file."""
    require_extra("onnx", f"running {source}", "onnx", "onnxruntime")
    try:
        with expanded(source).open("rb") as file:
            content = file.read(min(expanded(source).stat().st_size, LARGEST_FILE))
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error.strerror}. Check the path and permissions.") from error
    return onnx_model_of(content, str(source))


def onnx_model_of(content: bytes, name: str) -> tuple[OnnxModel, ModelSpec]:
    """As `read_onnx`, from the file's bytes."""
    import onnx

    try:
        model = onnx.load_model_from_string(content)
        if not model.graph.node:
            raise ValueError("it has no graph")
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        spec = described(metadata, name)
        _require_self_contained(model, name)
        module = OnnxModel(model, name)
        if metadata.get(CHECKSUM_KEY, module.checksum) != module.checksum:
            raise ModelError(f"the weights in {name} are damaged, or another program has changed them. {_AGAIN}")
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # Neither protobuf nor onnxruntime has a base class for its errors.
        raise ModelError(f"{name} is damaged, or no ONNX file ({describe_fault(error)}). {_AGAIN}") from error
    return module.eval(), spec


def _require_self_contained(message: Any, name: str) -> None:
    """Tensors and nodes may lie at any depth, as in the branches of an If."""
    kind = message.DESCRIPTOR.name
    if kind == "TensorProto":
        if message.data_location or message.external_data:
            raise ModelError(f"{name} keeps weights in another file, which no export of visgraft does. {_AGAIN}")
    elif kind == "NodeProto" and message.domain not in ("", "ai.onnx"):
        raise ModelError(f"{name} uses {message.op_type!r} of {message.domain!r}, which is no part of ONNX. {_AGAIN}")
    elif kind != "ValueInfoProto":
        for field, value in message.ListFields():
            for part in () if field.message_type is None else [value] if hasattr(value, "ListFields") else value:
                _require_self_contained(part, name)
