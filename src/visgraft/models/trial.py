"""Trial runs, which learn something about a model and leave it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from visgraft.core.device_faults import raise_device_fault
from visgraft.core.errors import ModelError
from visgraft.models.spec import describe_fault


def run_without_effect(module: nn.Module, example: Tensor) -> object:
    """Run the model once, leaving its statistics and each layer's mode as they were."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            return module.eval()(example)
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def blaming_the_size(name: str, images: Tensor) -> Iterator[None]:
    """Around a trial of the model `name` on `images`: a failure that is not the device's becomes a `ModelError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        raise_device_fault(error)
        height, width = images.shape[2:]
        raise ModelError(
            f"{name} cannot take images of {height}x{width}: {describe_fault(error)}. Try another --image-size."
        ) from error


def require_size(module: nn.Module, name: str, channels: int, size: tuple[int, int]) -> None:
    """Raise a `ModelError` unless the model, which is on the CPU, takes images of that height and width."""
    images = torch.zeros(1, channels, *size)
    with blaming_the_size(name, images):
        run_without_effect(module, images)
