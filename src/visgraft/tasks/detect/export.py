"""A detector as the ONNX exporter can trace it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LEAST_ALIKE, _ALIKE = 0.8, 1e-4


class Traceable(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector
        self.train(detector.training)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # The exporter first runs the code, and where that fixes a size, as in RT-DETR, it tries again with dynamo.
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
            return self.detector(images)
        with _FreeSizes():
            return self.detector(images)


class _FreeSizes(TorchFunctionMode):
    """Deformable DETR gives its maps' sizes to two functions that would fix them at those of the traced image."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is torch.as_tensor and isinstance(args[0], list):
            return torch.tensor(*args, **options)
        if function is torch.linspace and len(args) == 3 and isinstance(args[2], torch.SymInt):
            start, end, count = (torch.scalar_tensor(value) for value in args)
            return start + torch.arange(args[2], **options) * ((end - start) / (count - 1).clamp(min=1))
        return function(*args, **options)


def in_order_of(wanted: Sequence[Tensor], found: Sequence[Tensor]) -> list[Tensor]:
    """`found` with each image's queries as in `wanted`. Some detectors rank theirs, and rounding swaps near ties."""
    from scipy.optimize import linear_sum_assignment

    distances = torch.cdist(torch.cat(list(wanted), dim=2), torch.cat(list(found), dim=2), p=1).nan_to_num(1e9, 1e9)
    order = torch.stack([torch.from_numpy(linear_sum_assignment(each)[1]) for each in distances.numpy()])
    return [output.take_along_dim(order[..., None], dim=1) for output in found]


def nearest_to(wanted: Sequence[Tensor], found: Sequence[Tensor]) -> list[Tensor]:
    """For final boxes. Rounding decides which of two equal ones suppresses the other, so a few rows may be missing."""
    mine, theirs = (torch.cat(list(each), dim=2) for each in (wanted, found))
    distances, order = torch.cdist(mine, theirs, p=float("inf")).min(dim=2)
    # Rows that are left over have no score, and their boxes mean nothing.
    is_used = wanted[0].amax(dim=2) > 0
    is_odd = distances > _ALIKE
    is_excused = ~is_used | (is_odd & ((~is_odd & is_used).sum() >= _LEAST_ALIKE * is_used.sum()))
    nearest = (output.take_along_dim(order[..., None], dim=1) for output in found)
    return [torch.where(is_excused[..., None], own, other) for own, other in zip(wanted, nearest, strict=True)]
