"""`visgraft.load`: opens a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from visgraft.core.console import log
from visgraft.core.devices import pick_device
from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike, expanded
from visgraft.core.modules import unwrap
from visgraft.inference.onnx_model import OnnxModel, is_onnx, read_onnx
from visgraft.inference.predictor import Predictor
from visgraft.models.file import read_model
from visgraft.models.given import is_given, lent, name_for
from visgraft.models.licenses import warn_of_license
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.models.trial import require_size
from visgraft.tasks.framing import checked_size
from visgraft.tasks.table import task_named


def load(
    model: PathLike,
    module: nn.Module | None = None,
    *,
    device: str | torch.device = "auto",
    image_size: int | Sequence[int] | str | None = None,
    trust_code: bool = False,
) -> Predictor:
    """Open a run folder, a model file or "hf:org/name". A bare backbone, also by its timm name, can only `embed`.

    An .onnx file that visgraft exported opens too, and runs on the CPU.
    `module` is for a run that was given an instance: one that is built alike, which gets the weights.
    `image_size` replaces the model's own: a side or (height, width), or the shorter side for DETR's kind.
    A file that names code of its own, such as "package.module:factory", opens only with `trust_code`.
    """
    chosen = pick_device(device)
    if is_onnx(model):
        return _load_exported(model, module, chosen, image_size)
    with lent(given := None if module is None else unwrap(module)):
        module, spec = read_model(model, trust_code=trust_code, takes_backbones=True)
    if given is not None and not is_given(spec.model):
        raise ConfigError(f"{model} holds a {spec.model}, which visgraft builds itself. Leave out `module`.")
    task = task_named(spec.task, f"the task of {model}")
    if image_size is not None:
        framing = task.framing(spec, module).at_size(size := checked_size(image_size))
        require_size(module, spec.model, framing.channels, size if isinstance(size, tuple) else (size, size))
        spec = _resized(spec, framing.preprocessing)
    return Predictor(module, spec, chosen, folder_of(model), str(model))


def _resized(spec: ModelSpec, preprocessing: Preprocessing) -> ModelSpec:
    """What a review goes by holds only at the size at which it was measured."""
    if preprocessing == spec.preprocessing:
        return spec
    return replace(spec, preprocessing=preprocessing, familiar=None, risks=None)


def folder_of(model: PathLike) -> Path | None:
    """Where the model's run would be."""
    path = expanded(model)
    return path if path.is_dir() else path.parent if path.exists() else None


class OnnxPredictor(Predictor):
    def __init__(self, module: OnnxModel, spec: ModelSpec, folder: Path | None, name: str) -> None:
        # To a task it is a module of the user's, of which only the outputs are known.
        super().__init__(module, replace(spec, model=name_for(module)), torch.device("cpu"), folder, name)
        self.spec = spec


def _load_exported(model: PathLike, given: nn.Module | None, device: torch.device, image_size: object) -> Predictor:
    if given is not None:
        raise ConfigError(f"{model} holds its whole model. Leave out `module`.")
    module, spec = read_onnx(model)
    task = task_named(spec.task, f"the task of {model}")
    warn_of_license(spec.license, model)
    if image_size is not None:
        own = task.framing(spec, module).at_size(checked_size(image_size)).preprocessing
        if own != spec.preprocessing and (module.size or own.pad_size):
            height, width = module.size or spec.preprocessing.pad_size or own.size
            raise ConfigError(f"{model} was exported for images of {height}x{width}. Leave out --image-size.")
        spec = _resized(spec, own)
    if device.type != "cpu":
        log.info("%s runs on the CPU, as every ONNX file does here.", model)
    return OnnxPredictor(module, spec, folder_of(model), str(model))
