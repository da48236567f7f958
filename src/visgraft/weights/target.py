"""The model that weights go into: its tensors by their plain names, whatever wraps it."""

from torch import Tensor, nn

from visgraft.core.errors import WeightsError
from visgraft.core.modules import plain_name, unwrap


def target_of(model: nn.Module) -> nn.Module:
    """The module that a user's `model` stands for."""
    if not isinstance(model, nn.Module):
        raise WeightsError(f"weights go into a torch.nn.Module, not a {type(model).__name__}. Pass the model first.")
    return unwrap(model)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and stored buffers, not copies, in the order of their definition."""
    state = unwrap(model).state_dict(keep_vars=True)
    tensors = {plain_name(name): value for name, value in state.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise WeightsError(f"{name} has no shape yet. Run the model once, then load the weights.")
    return tensors
