"""Taking the state of a user's objects, and putting it back."""

import random
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

from visgraft.core.device_faults import raise_device_fault
from visgraft.core.errors import RunError, VisgraftError, first_few
from visgraft.core.modules import unwrap

_GENERATORS = (torch.Generator, np.random.Generator, random.Random)


def check_stateful(stateful: Mapping[str, Any]) -> dict[str, Any]:
    """The objects to save or restore. None is left out, so that an optional scaler needs no `if`."""
    for name, value in stateful.items():
        if not (value is None or _has_state_dict(value) or isinstance(value, (MutableMapping, *_GENERATORS))):
            raise RunError(
                f"{name} is a {type(value).__name__}, which cannot be restored in place. Pass an object with "
                f'state_dict and load_state_dict, or put it in a dict: progress={{"{name}": ...}}.'
            )
    given = {name: value for name, value in stateful.items() if value is not None}
    return {name: unwrap(value) if isinstance(value, nn.Module) else value for name, value in given.items()}


def take_state(value: Any) -> Any:
    """The state of an object that `check_stateful` has passed."""
    if _has_state_dict(value):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) else value


def restore_states(stateful: Mapping[str, Any], states: Mapping[str, Any], source: object) -> None:
    """Restore every object. Models are compared first, as they are the likeliest to have changed."""
    fix = "Build it as the saved run did, or use another folder."
    filled: set[int] = set()
    for name, value in stateful.items():
        if isinstance(value, nn.Module):
            live = value.state_dict()
            if difference := _difference(live, states[name]):
                raise RunError(f"{name} does not fit {source}: {difference}. Nothing was changed. {fix}")
            # A dict may start out as {"best": model.state_dict()}, and must not write through to the model.
            filled.update(tensor.data_ptr() for tensor in live.values() if type(tensor) is torch.Tensor)
    for name, value in stateful.items():
        try:
            _restore(value, states[name], filled)
        except VisgraftError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise_device_fault(error)
            raise RunError(f"{name} does not fit {source}: {str(error).rstrip('.')}. {fix}") from error


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _difference(live: Mapping[str, Any], saved: Any) -> str:
    saved = saved if isinstance(saved, Mapping) else {}
    if missing := [key for key in live if key not in saved]:
        return f"the checkpoint lacks {first_few(missing)}"
    if extra := [key for key in saved if key not in live]:
        return f"only the checkpoint has {first_few(extra)}"
    for key, tensor in live.items():
        # Lazy layers and quantisation observers are empty until they are loaded.
        has_shape = isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor) and tensor.numel() > 1
        if has_shape and isinstance(saved[key], torch.Tensor) and tensor.shape != saved[key].shape:
            return f"{key} has the shape {tuple(tensor.shape)}, and {tuple(saved[key].shape)} in the checkpoint"
    return ""


def _restore(value: Any, state: Any, filled: set[int]) -> None:
    if _has_state_dict(value):
        value.load_state_dict(state)
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(state, Mapping):
        _refill(value, state, filled)
    else:
        raise TypeError(f"it is a dict, but a {type(state).__name__} was saved")


def _refill(live: Any, saved: Any, filled: set[int]) -> Any:
    """`saved`, poured into `live` where it fits, since the program may hold other references to what is inside."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        # One placeholder may stand under several keys, and can take the value of only one.
        fits = (live.shape, live.dtype) == (saved.shape, saved.dtype) and 0 not in live.stride()
        if not fits or live.data_ptr() in filled:
            return saved.to(live.device)
        filled.add(live.data_ptr())
        live.detach().copy_(saved)
        return live
    if id(live) in filled:
        return saved
    if isinstance(live, MutableMapping) and isinstance(saved, Mapping):
        filled.add(id(live))
        items = {key: _refill(live.get(key), item, filled) for key, item in saved.items()}
        live.clear()
        live.update(items)
        return live
    if isinstance(live, list) and isinstance(saved, list):
        filled.add(id(live))
        live[:] = [_refill(old, new, filled) for old, new in zip(live, saved, strict=False)] + saved[len(live) :]
        return live
    return saved
