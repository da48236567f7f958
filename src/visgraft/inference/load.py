"""`visgraft.load`: opens a trained model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from visgraft.core.devices import pick_device
from visgraft.core.errors import ConfigError
from visgraft.core.files import PathLike, expanded
from visgraft.core.modules import unwrap
from visgraft.inference.predictor import Predictor
from visgraft.models.file import read_model
from visgraft.models.given import is_given, lent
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

    `module` is for a run that was given an instance: one that is built alike, which gets the weights.
    `image_size` replaces the model's own: a side or (height, width), or the shorter side for DETR's kind.
    A file that names code of its own, such as "package.module:factory", opens only with `trust_code`.
    """
    chosen = pick_device(device)
    with lent(given := None if module is None else unwrap(module)):
        module, spec = read_model(model, trust_code=trust_code, takes_backbones=True)
    if given is not None and not is_given(spec.model):
        raise ConfigError(f"{model} holds a {spec.model}, which visgraft builds itself. Leave out `module`.")
    task = task_named(spec.task, f"the task of {model}")
    if image_size is not None:
        framing = task.framing(spec, module).at_size(size := checked_size(image_size))
        require_size(module, spec.model, framing.channels, size if isinstance(size, tuple) else (size, size))
        spec = replace(spec, preprocessing=framing.preprocessing)
    path = expanded(model)
    return Predictor(
        module, spec, chosen, path if path.is_dir() else path.parent if path.exists() else None, str(model)
    )
