"""DistributedDataParallel, set up so that a resumed run adds its gradients in the same order."""

import warnings

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class _WithSpare(nn.Module):
    """The model and one parameter that no output depends on. Without one, DDP prints advice to stop searching.

    The spare also shifts the gradients within their bucket, which decides the order in which three or more ranks add
    them. So stopped runs continue to the same bits only while it stays as it is.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.spare = nn.Parameter(torch.zeros(1, device=device))
        self.model = model

    def forward(self, *inputs: object, **options: object) -> object:
        # DDP waits for the device in a step that leaves a parameter without a gradient, to ask whether other ranks
        # have one. A gradient from before the output is searched counts, as those of accumulation do.
        self.spare.backward(torch.zeros_like(self.spare))
        return self.model(*inputs, **options)


def synchronised(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    """`model`, with the gradients of the parameters that are now trainable averaged over the ranks."""
    # DDP also compares the strides of axes of length 1, as in a 1x1 convolution, where they mean nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # Searching for unused parameters also stops DDP from regrouping gradients after its first step,
    # which would make a resumed run add them up in another order.
    return DistributedDataParallel(_WithSpare(model, device), find_unused_parameters=True)
