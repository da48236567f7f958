"""The operations that can give more than they get. Each checks its size first. Maps are NCHW."""

from collections.abc import Callable, Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.weights.network import CannotRun

# Of one operation: 512 MiB of floats, and a few seconds of products.
MOST_VALUES = 2**27
MOST_PRODUCTS = 2**37

Sizes = Sequence[int]
# For each spatial axis, what is added before and after.
Padding = Sequence[tuple[int, int]]


def require_room(shape: Sizes, products_each: int = 1) -> None:
    values = prod(max(size, 1) for size in shape)
    if values > MOST_VALUES or values * products_each > MOST_PRODUCTS:
        raise CannotRun("one of its layers is too large to run as a check")


def broadcasting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*values: Tensor) -> Tensor:
        shapes = [(1, *value.shape)[::-1] for value in values]
        require_room(
            [max(shape[axis] for shape in shapes if axis < len(shape)) for axis in range(max(map(len, shapes)))]
        )
        return function(*values)

    return checked


def same_padding(sizes: Sizes, kernel: Sizes, strides: Sizes, dilations: Sizes = (1, 1, 1)) -> Padding:
    """TensorFlow's: as much as keeps the size, with the odd pixel after."""
    totals = [
        max((-(-size // stride) - 1) * stride + (side - 1) * dilation + 1 - size, 0)
        for size, side, stride, dilation in zip(sizes, kernel, strides, dilations, strict=False)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def pad(x: Tensor, padding: Padding, mode: str = "constant", value: float = 0.0) -> Tensor:
    """`padding` is for the last axes."""
    if not any(map(any, padding)):
        return x
    kept = x.ndim - len(padding)
    require_room([*x.shape[:kept], *(size + sum(ends) for size, ends in zip(x.shape[kept:], padding, strict=True))])
    return F.pad(x, [end for ends in reversed(padding) for end in ends], mode, value if mode == "constant" else None)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sizes, padding: Padding, dilations: Sizes, groups: int
) -> Tensor:
    x, even = _pad_unevenly(x, padding, 0.0)
    sizes = [-(-(size + 2 * ends) // stride) for size, ends, stride in zip(x.shape[2:], even, strides, strict=True)]
    # torch may unfold the patches first.
    require_room([max(len(weight), prod(weight.shape[1:]) // 4), *sizes])
    require_room([len(x), len(weight), *sizes], prod(weight.shape[1:]))
    function = {3: F.conv1d, 4: F.conv2d}[x.ndim]
    return function(x, weight, bias, tuple(strides), even, tuple(dilations), groups)


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sizes, cut: Padding, dilations: Sizes, groups: int
) -> Tensor:
    """`cut` is taken off the whole result. A negative end adds to it."""
    extra = tuple(max(-after, 0) for _, after in cut)
    sides = zip(x.shape[2:], strides, weight.shape[2:], dilations, strict=True)
    sizes = [size * stride + side * dilation for size, stride, side, dilation in sides]
    require_room([len(x), weight.shape[1] * groups, *sizes])
    require_room([*x.shape[2:], *weight.shape[1:]], len(x) * len(weight))
    y = F.conv_transpose2d(x, weight, bias, tuple(strides), 0, extra, groups, tuple(dilations))
    return pad(y, [(-before, min(-after, 0)) for before, after in cut])


def max_pool(x: Tensor, kernel: Sizes, strides: Sizes, padding: Padding, ceil: bool = False) -> Tensor:
    x, even = _pad_unevenly(x, padding, -torch.inf)
    _require_room_to_pool(x, kernel, strides, even)
    function = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}[x.ndim]
    return function(x, tuple(kernel), tuple(strides), even, ceil_mode=ceil)


def average_pool(
    x: Tensor, kernel: Sizes, strides: Sizes, padding: Padding, ceil: bool = False, counts_padding: bool = False
) -> Tensor:
    def pool(maps: Tensor) -> Tensor:
        maps, even = _pad_unevenly(maps, padding, 0.0)
        _require_room_to_pool(maps, kernel, strides, even)
        function = {3: F.avg_pool1d, 4: F.avg_pool2d, 5: F.avg_pool3d}[x.ndim]
        return function(maps, tuple(kernel), tuple(strides), even, ceil, counts_padding)

    if counts_padding or all(before == after for before, after in padding):
        return pool(x)
    return pool(x) / pool(torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device))


def resize(x: Tensor, size: Sizes, mode: str, align_corners: bool = False) -> Tensor:
    require_room([*x.shape[:2], *size])
    return F.interpolate(x, tuple(size), mode=mode, align_corners=None if "nearest" in mode else align_corners)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is (outputs, inputs)."""
    require_room([*x.shape[:-1], len(weight)], x.shape[-1])
    return F.linear(x, weight, bias)


def matmul(first: Tensor, second: Tensor) -> Tensor:
    if second.ndim == 2:
        return linear(first, second.t())
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    require_room([*batch, *first.shape[-2:-1], second.shape[-1]], first.shape[-1])
    # An operand that is broadcast is copied.
    require_room([*batch, first.shape[-1], max(*first.shape[-2:-1], second.shape[-1], 1)])
    return first @ second


def concatenate(values: Sequence[Tensor], axis: int) -> Tensor:
    require_room([sum(value.numel() for value in values)])
    return torch.cat(list(values), axis)


def _pad_unevenly(x: Tensor, padding: Padding, value: float) -> tuple[Tensor, tuple[int, ...]]:
    """torch's layers pad both ends alike. Gives the input for one, and the padding that is left to it."""
    if all(before == after for before, after in padding):
        return x, tuple(before for before, _ in padding)
    return pad(x, padding, value=value), (0,) * len(padding)


def _require_room_to_pool(x: Tensor, kernel: Sizes, strides: Sizes, even: Sizes) -> None:
    sides = zip(x.shape[2:], even, kernel, strides, strict=True)
    sizes = [(size + 2 * ends - side) // stride + 2 for size, ends, side, stride in sides]
    # A window's step costs many times a product.
    require_room([*x.shape[:2], *sizes], 32 * prod(kernel))
