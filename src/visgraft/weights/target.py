"""The model that weights go into: its tensors by their plain names, whatever wraps it."""

from torch import Tensor, nn

from visgraft.core.errors import WeightsError


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise WeightsError(f"weights go into a torch.nn.Module, not a {type(model).__name__}. Pass the model first.")
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def plain_name(name: str) -> str:
    """A name without the segments that torch.compile adds, so that a plan fits a model compiled or not."""
    return ".".join(segment for segment in name.split(".") if segment != "_orig_mod")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and stored buffers, not copies, in the order of their definition."""
    state = unwrap(model).state_dict(keep_vars=True)
    tensors = {plain_name(name): value for name, value in state.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise WeightsError(f"{name} has no shape yet. Run the model once, then load the weights.")
    return tensors
