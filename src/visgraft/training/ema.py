"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import nn


class Ema:
    """`module` is the averaged twin of `model`. What does not change in the model stays exactly equal in it."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.module = copy.deepcopy(model).requires_grad_(False)
        self._model, self._decay = model, decay

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Blend in the model as it is after `step` steps."""
        # A short memory at first, or a short run would end close to its starting weights.
        share = 1 - min(self._decay, step / (step + 9))
        averages, values = [], []
        for average, value in zip(_tensors(self.module), _tensors(self._model), strict=True):
            if average.is_floating_point():
                averages.append(average)
                values.append(value)
            else:
                average.copy_(value)
        torch._foreach_lerp_(averages, values, share)


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    # Buffers outside the state dict are constants, and may hold infinities.
    unique = {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}
    return [tensor for tensor in unique.values() if isinstance(tensor, torch.Tensor)]
