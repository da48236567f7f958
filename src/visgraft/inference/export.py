"""A model as one ONNX file, which is put in place only once onnxruntime gives the model's own outputs from it."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from visgraft.core.checks import one_of
from visgraft.core.console import log
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.extras import require_extra
from visgraft.core.files import PathLike, expanded
from visgraft.core.outputs import Output
from visgraft.inference.export_graph import with_inner_values
from visgraft.inference.export_metadata import describe
from visgraft.inference.export_trial import Measured, Trial
from visgraft.inference.onnx_graph import INPUT, LARGEST_FILE, open_session, sealed
from visgraft.inference.onnx_model import is_onnx
from visgraft.models.file import read_model
from visgraft.models.spec import ModelSpec, describe_fault
from visgraft.tasks.framing import Framing
from visgraft.tasks.presenter import ExportGraph
from visgraft.tasks.table import task_named

Shape = tuple[int, ...]

PRECISIONS = ("fp32", "fp16", "int8")
# The lowest that the exporter writes without converting, so that older runtimes can read the file.
_OPSET = 18
# As a share of the output's size. Rounding stays far below it, and a wrong graph lands far above.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Exported:
    """`shape` is the input's, with a name for each free size. `difference` is the largest share that was found.

    That is of the float32 graph. `measured` tells how the file does on data.
    """

    shape: tuple[int | str, ...]
    difference: float
    measured: Measured | None = None

    def __str__(self) -> str:
        shape = ", ".join(map(str, self.shape))
        agreement = f"onnxruntime agrees within {self.difference:.1e} of the outputs' size"
        return f"takes normalised float32 images ({shape}); {self.measured or agreement}"


def export_onnx(
    model: PathLike,
    out: PathLike,
    *,
    precision: str = "fp32",
    data: Any = None,
    trust_code: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a run folder, a model file or "hf:org/name" to `out`. If anything fails, `out` stays as it was.

    The file is measured against the model on `data`. For another `precision` than fp32, a run's own is the default.
    """
    path, precision = expanded(out), one_of("--precision", precision.lower(), PRECISIONS)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ConfigError(f"cannot export to {out}. Give --out a file that ends in .onnx, or choose a --format.")
    require_original(model)
    output = Output(path, "export", inputs=[model], overwrite=overwrite)
    require_extra("onnx", "export", "onnx", "onnxruntime", "onnxscript")
    module, spec = read_model(model, trust_code=trust_code)
    size = sum(tensor.nbytes for tensor in [*module.parameters(), *module.buffers()])
    if size > LARGEST_FILE:
        raise ModelError(f"{model} takes {size / 2**30:.1f} GiB, and one ONNX file holds 2. Use a smaller model.")

    task = task_named(spec.task, f"the task of {model}")
    trial = None if data is None and precision == "fp32" else Trial(model, module, spec, data, precision)
    graph, framing = task.presenter(spec).exported(module), task.framing(spec, module)
    with output.writing() as draft, torch.no_grad():
        log.info("Exporting %s.", spec.model)
        proto, exported = _at_any_size(partial(_checked, graph, module, spec, model), framing, spec.model)
        content, measured = trial.best_file(proto) if trial else (sealed(proto), None)
        draft.write_bytes(content)
    return replace(exported, measured=measured)


def require_original(model: PathLike) -> None:
    if is_onnx(model):
        raise ConfigError(f"{model} is an export already. Give the run folder or the model file that it came from.")


def _at_any_size(
    export: Callable[[Framing], tuple[Any, Exported]], framing: Framing, name: str
) -> tuple[Any, Exported]:
    """Or else at one."""
    try:
        return export(framing)
    except ModelError:
        if not framing.preprocessing.keeps_shape:
            raise
    fixed = replace(framing, preprocessing=replace(framing.preprocessing, crop_mode="squash", round_down_to=None))
    exported = export(fixed)
    log.warning(
        "%s cannot be exported with a free height and width. The file takes images squashed to %dx%d, "
        "so its boxes differ from those of predict for images of another shape.",
        name, *fixed.preprocessing.size,
    )  # fmt: skip
    return exported


def _checked(
    graph: ExportGraph, module: nn.Module, spec: ModelSpec, model: PathLike, framing: Framing
) -> tuple[Any, Exported]:
    """The float32 `ModelProto`, whose outputs end with its inner values."""
    free_sizes, (traced, *checked) = _input_shapes(framing)
    try:
        # ONNX has no op for transformers' checks on values.
        with silence(), patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
            with with_inner_values(graph, module, _noise((1, *traced[1:]))) as whole:
                proto = _convert(whole, spec, framing, traced, free_sizes)
            difference = _compare(graph, proto.SerializeToString(), checked)
    except OSError:
        raise
    except Exception as error:  # The exporter and the runtime share no base class for what they cannot do.
        raise ModelError(
            f"cannot export {model}: {describe_fault(_root_cause(error))}. Nothing was written. The model must "
            "give finite outputs, and work with torch.onnx.export at any batch size."
        ) from error
    return proto, Exported(tuple(free_sizes.get(axis, side) for axis, side in enumerate(traced)), difference)


def _input_shapes(framing: Framing) -> tuple[dict[int, str], list[Shape]]:
    """The axes whose size is free, then a shape to trace and others to check, which differ from it on those axes."""
    channels, (first, second) = framing.channels, framing.preprocessing.size
    # The exporter takes a size of 1 for a constant, so the traced batch is 2.
    if not framing.preprocessing.keeps_shape:
        return {0: "batch"}, [(count, channels, first, second) for count in (2, 1, 3)]
    sizes = [(2, first, first + 32), (1, first, second), (3, first + 19, first * 2 // 3)]
    if framing.preprocessing.pad_size:  # The graph then pads, and takes no image that is larger.
        tall, wide = framing.preprocessing.pad_size
        sizes = [(2, tall * 3 // 4, wide * 7 // 8), (1, tall, wide * 2 // 3), (3, tall * 2 // 3 + 1, wide)]
    return {0: "batch", 2: "height", 3: "width"}, [(count, channels, *sides) for count, *sides in sizes]


def _convert(graph: ExportGraph, spec: ModelSpec, framing: Framing, shape: Shape, free_sizes: dict[int, str]) -> Any:
    import onnx

    program = torch.onnx.export(
        graph.module,
        (_noise(shape),),
        input_names=[INPUT],
        output_names=graph.outputs,
        dynamic_shapes=(free_sizes,),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    # Stack traces would publish the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    proto = program.model_proto
    del proto.graph.metadata_props[:]
    metadata, proto.doc_string = describe(spec, framing, graph)
    onnx.helper.set_model_props(proto, metadata)
    return proto


def _compare(graph: ExportGraph, content: bytes, shapes: list[Shape]) -> float:
    """The largest relative difference between the file and the model. Raises if rounding cannot explain it."""
    session, names, largest = open_session(content), graph.outputs, 0.0
    for shape in shapes:
        images = _noise(shape)
        results = [torch.from_numpy(each) for each in session.run(names, {INPUT: images.numpy()})]
        outputs = graph.module(images)
        for name, found, wanted in zip(names, results, outputs, strict=True):
            if not wanted.isfinite().all():
                raise ModelError(f"its {name} are not finite, so its weights are damaged")
            if found.shape != wanted.shape:
                raise ModelError(f"for an input of {shape}, the file's {name} have the wrong shape, {[*found.shape]}")
        for name, found, wanted in zip(names, graph.in_order_of(outputs, results), outputs, strict=True):
            sizes = graph.sizes(wanted).clamp(min=torch.finfo(torch.float32).tiny)
            difference = float(((found - wanted).abs() / sizes).max())
            if not difference <= _TOLERANCE:
                raise ModelError(
                    f"for an input of {shape}, the file's {name} differ from the model's by {difference:.2g} "
                    "of their size"
                )
            largest = max(largest, difference)
    return largest


def _noise(shape: Shape) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _root_cause(error: Exception) -> Exception:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


@contextmanager
def silence() -> Iterator[None]:
    """The exporter prints, logs and warns about its own workings, none of which a user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
