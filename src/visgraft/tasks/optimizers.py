"""Optimisers by name, and which of them can take a recipe's weight decay."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from visgraft.config.schema import OptimSettings
from visgraft.core.plugins import registry_for
from visgraft.core.registry import Registry
from visgraft.tasks.muon import Muon

OPTIMIZERS = Registry("optimizer")

_SGD_DECAY = 1e-4
_TRIAL_RATE, _TRIAL_DECAY, _TRIAL_STEPS = 0.01, 0.3, 12  # RAdam is plain SGD in its first five steps.

Groups = Sequence[dict[str, Any]]


@OPTIMIZERS.register
def adamw(groups: Groups, lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> Optimizer:
    return torch.optim.AdamW(groups, lr, (betas[0], betas[1]), eps, fused=True)


@OPTIMIZERS.register
def muon(groups: Groups, lr: float, momentum: float = 0.9, widest: int = 128) -> Optimizer:
    return Muon(groups, lr, momentum, widest)


@OPTIMIZERS.register
def sgd(groups: Groups, lr: float, momentum: float = 0.9, nesterov: bool = False) -> Optimizer:
    return torch.optim.SGD(groups, lr, momentum, nesterov=nesterov)


def is_sgd(settings: OptimSettings) -> bool:
    return settings.name.lower().endswith("sgd")


def weight_decay_for(settings: OptimSettings, decoupled: float) -> float:
    """A recipe's decay. `decoupled` suits AdamW and its kind, which shrink the weights apart from the gradient.

    Adam adds the decay to the gradient, and so moves a weight with little gradient to zero at the full rate.
    """
    if settings.weight_decay is not None:
        return settings.weight_decay
    if is_sgd(settings):
        return _SGD_DECAY
    return decoupled if settings.name in ("adamw", "muon") or _is_decoupled(settings) else 0.0


def _is_decoupled(settings: OptimSettings) -> bool:
    """Names do not tell, so it is tried: without a gradient, each step must take `lr * decay` of a weight."""
    weight = nn.Parameter(torch.ones(2, 2))
    groups = [{"params": [weight], "weight_decay": _TRIAL_DECAY, "lr_scale": 1.0}]
    try:
        with torch.random.fork_rng(devices=[]):
            options = {**settings.options, "lr": _TRIAL_RATE}
            optimizer = registry_for(settings.name, OPTIMIZERS).build(settings.name, options, groups)
            rate = float(optimizer.param_groups[0]["lr"])
            for _ in range(_TRIAL_STEPS):
                weight.grad = torch.zeros(2, 2)
                optimizer.step()
    except Exception:  # It may be a user's own. If it cannot train either, the run says why.
        return False
    return torch.allclose(1 - weight, torch.tensor(1 - (1 - rate * _TRIAL_DECAY) ** _TRIAL_STEPS), rtol=0.05)


def spared_by_wildcards(model: nn.Module) -> list[str]:
    """The matrices that the model's `no_weight_decay` lists with wildcards, which timm reads as a shell does."""
    listed = set(model.no_weight_decay()) if hasattr(model, "no_weight_decay") else set()  # type: ignore[operator]
    matrices = [name for name, tensor in model.named_parameters() if tensor.ndim > 1 and name not in listed]
    return [name for name in matrices if any(fnmatchcase(name, pattern) for pattern in listed)]
