"""A model's optimiser."""

import torch
from torch import nn
from torch.optim import Optimizer

from visgraft.config.schema import OptimSettings
from visgraft.core.errors import ConfigError
from visgraft.core.plugins import registry_for
from visgraft.models.freeze import matching_parameters
from visgraft.models.stages import list_stages
from visgraft.tasks.optimizers import OPTIMIZERS


def build_optimizer(model: nn.Module, settings: OptimSettings) -> Optimizer:
    """An optimiser for every parameter, frozen ones too: it skips them, and so an unfreeze needs no new group."""
    exempt = set(model.no_weight_decay()) if hasattr(model, "no_weight_decay") else set()  # type: ignore[operator]
    exempt |= {name for pattern in settings.no_decay for name in matching_parameters(model, pattern)}
    # Where patterns overlap, the later one counts.
    scales = {name: scale for key, scale in settings.lr_scales.items() for name in matching_parameters(model, key)}
    depths = _depths(model) if settings.layer_decay != 1 else {}
    members: dict[tuple[float, bool], list[nn.Parameter]] = {(1.0, True): [], (1.0, False): []}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            decays = parameter.ndim > 1 and name not in exempt
            scale = scales.get(name, 1.0) * settings.layer_decay ** depths.get(name, 0)
            members.setdefault((scale, decays), []).append(parameter)
    groups = [
        {"params": parameters, "weight_decay": settings.weight_decay if decays else 0.0, "lr_scale": scale}
        for (scale, decays), parameters in members.items()
    ]
    if misplaced := {"lr", "weight_decay"} & settings.options.keys():
        raise ConfigError(f"set optim.{min(misplaced)}, not optim.options.{min(misplaced)}.")
    options = {**settings.options, "lr": settings.lr}
    try:
        optimizer = registry_for(settings.name, OPTIMIZERS).build(
            settings.name, options, [group for group in groups if group["params"]]
        )
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigError(f"cannot build the optimizer {settings.name!r} with {options}: {error}.") from error
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optim.name is {settings.name!r}, which gives no torch.optim.Optimizer.")
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"] * group.get("lr_scale", 1.0)
    return optimizer


def _depths(model: nn.Module) -> dict[str, int]:
    """How many stages before the head each parameter lies."""
    return {name: depth for depth, stage in enumerate(reversed(list_stages(model)), 1) for name in stage}


def match_state_layout(optimizer: Optimizer) -> None:
    """Fused optimisers walk state and parameter as if laid out alike, and a run may continue in another layout."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
