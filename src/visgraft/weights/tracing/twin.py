"""Running a user's model without a mark on it. Some models keep what they computed, so a copy runs in its place."""

import copy
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from visgraft.weights.tracing.tracer import tensors_in


def twin_of(model: nn.Module, tensor_for: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> nn.Module:
    """A copy of the modules, in eval mode, that holds `tensor_for` each of their tensors."""
    held = {id(tensor): tensor_for(tensor) for module in model.modules() for tensor in tensors_in(vars(module))}
    # A run may write to a buffer, but not to a parameter.
    own = {key: each if isinstance(each, nn.Parameter) else each.detach().clone() for key, each in held.items()}
    twin = copy.deepcopy(model, own)
    # Going through training mode drops what layers have cached from their present weights.
    twin.train()
    twin.eval()
    return twin


def call(model: Callable[..., Any], inputs: Any) -> Any:
    """`inputs` are one argument, or a tuple or dict of them."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def call_on_images(model: nn.Module, images: Tensor) -> Any:
    """A model of two inputs, such as a siamese one, gets the images for each."""
    try:
        return model(images)
    except TypeError:
        return model(images, images)


@contextmanager
def quiet_run(*models: nn.Module) -> Iterator[None]:
    """No gradients, no draws from the caller's generators, no compiling and no warnings."""
    # A hook may reach the modules of the original, which must not update their statistics.
    modes = {module: module.training for model in models for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for module in modes:
                module.training = False
            yield
        finally:
            for module, training in modes.items():
                module.training = training
