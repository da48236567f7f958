"""A model and its names without their wrappers: the same on any number of processes, compiled or not."""

from torch import nn

from visgraft.core.errors import ModelError


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"a model is a torch.nn.Module, not a {type(model).__name__}. Pass the model first.")
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def plain_name(name: str) -> str:
    """A tensor's or layer's name without the segments that torch.compile adds."""
    return ".".join(segment for segment in name.split(".") if segment != "_orig_mod")
