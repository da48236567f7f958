"""A module that the user has built. It goes by "module/<its class>", and only its owner can supply it again."""

import re
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from hashlib import sha256

import torch
from torch import nn

from visgraft.core.errors import ModelError
from visgraft.models.blueprint import Blueprint
from visgraft.models.provider import ModelProvider, Options
from visgraft.models.timm_models import read_preprocessing

_PREFIX = "module/"
_GIVEN: ContextVar[nn.Module | None] = ContextVar("given", default=None)
_MATRICES, _LEAST_SIDE, _MOST_SIDE = 9, 16, 256
# A random matrix's largest singular value is at most its spread times the sum of the roots of its sides.
_ABOVE_RANDOM = 1.15


class GivenModules(ModelProvider):
    """A whole model is the instance itself, so that a loss can refer to its layers. A backbone is a copy."""

    def owns(self, name: str) -> bool:
        return is_given(name)

    def describe(self, name: str) -> Blueprint:
        module = _given(name)
        config = getattr(module, "pretrained_cfg", None)
        known = read_preprocessing(config) if isinstance(config, dict) and config else {}
        if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
            known["size"] = tuple(size)
        return Blueprint(name, preprocessing=known, is_trained=looks_trained(module))

    def construct(self, name: str, options: Options) -> nn.Module:
        return _given(name) if options.get("num_classes") else deepcopy(_given(name))


def is_given(name: str) -> bool:
    return name.startswith(_PREFIX)


def name_for(module: nn.Module) -> str:
    return _PREFIX + type(module).__name__


@contextmanager
def lent(module: nn.Module | None) -> Iterator[None]:
    """Within the block, its name builds `module`. Whatever is frozen there thaws at the end."""
    parameters, layers = ((), ()) if module is None else (list(module.parameters()), list(module.modules()))
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ModelError("the module has lazy layers that have no weights yet. Run it on one batch first.")
    flags, plain = [each.requires_grad for each in parameters], [each for each in layers if "train" not in vars(each)]
    token = _GIVEN.set(module)
    try:
        yield
    finally:
        _GIVEN.reset(token)
        for parameter, flag in zip(parameters, flags, strict=True):
            parameter.requires_grad_(flag)
        for layer in plain:
            vars(layer).pop("train", None)


def structure_of(module: nn.Module) -> str:
    """A digest of its layers and the shapes of their tensors. Its weights have no part in it."""
    shapes = [(name, tuple(getattr(value, "shape", ()))) for name, value in module.state_dict().items()]
    return "sha256:" + sha256(re.sub(r"0x[0-9a-fA-F]+", "", f"{module!r} {shapes}").encode()).hexdigest()


def looks_trained(module: nn.Module) -> bool:
    """Training gives a layer's weights a few strong directions, which no usual initialisation has."""
    flat = [each.detach().flatten(1) for each in module.parameters() if each.ndim > 1 and each.is_floating_point()]
    large = [each for each in flat if min(each.shape) >= _LEAST_SIDE]
    ratios = []
    for matrix in large[:: max(len(large) // _MATRICES, 1)]:
        part = matrix[:_MOST_SIDE, : 4 * _MOST_SIDE].float().cpu()
        if 0 < (spread := part.std()) < torch.inf:
            ratios.append(float(torch.linalg.matrix_norm(part, 2) / spread / sum(side**0.5 for side in part.shape)))
    return bool(ratios) and statistics.median(ratios) > _ABOVE_RANDOM


def _given(name: str) -> nn.Module:
    if (module := _GIVEN.get()) is None:
        raise ModelError(
            f"{name} was given to visgraft.train as an instance, so only your code can build it. "
            "Pass a new one in Python: visgraft.load(run, module=...) or visgraft.train(data, model=..., weights=run)."
        )
    return module
