"""ONNX's operators as torch functions. Each takes the operation and then its inputs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.weights.formats.graphs import ops
from visgraft.weights.formats.onnx.operation import Operation
from visgraft.weights.network import CannotRun

# By their numbers in ONNX. Floats of any width are computed in that of the images.
_CASTS = {2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64, 9: torch.bool}
_MOST_LISTED = 4096
# A SequenceAt, with the inputs and attributes of the SplitToSequence that it reads.
PIECE = "SequenceAt of a split"


def _list(values: Tensor | None, op: Operation | None = None, key: str = "") -> list[int]:
    """What later opsets pass as an input, and earlier ones as an attribute."""
    if values is None:
        return op.wholes(key) if op else []
    return [int(value) for value in values.flatten()[:_MOST_LISTED].tolist()]


def _window(op: Operation, x: Tensor, kernel: ops.Sizes) -> tuple[list[int], ops.Padding, list[int]]:
    """Its strides, padding and dilations."""
    rank, way = len(kernel), op.text("auto_pad", "NOTSET")
    strides, dilations = op.wholes("strides", (1,) * rank), op.wholes("dilations", (1,) * rank)
    if way.startswith("SAME"):
        same = ops.same_padding(x.shape[2:], kernel, strides, dilations)
        return strides, same if way == "SAME_UPPER" else [(after, before) for before, after in same], dilations
    return strides, _paired(op.wholes("pads", (0,) * 2 * rank)), dilations


def _paired(pads: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _conv(op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.convolve(x, weight, bias, *_window(op, x, weight.shape[2:]), op.whole("group", 1))


def _conv_transpose(op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if "output_shape" in op.attributes or op.text("auto_pad", "").startswith("SAME"):
        raise CannotRun("it has a ConvTranspose node that works out its own padding")
    strides, padding, dilations = _window(op, x, weight.shape[2:])
    cut = [(start, end - more) for (start, end), more in zip(padding, op.wholes("output_padding", (0, 0)), strict=True)]
    return ops.convolve_transposed(x, weight, bias, strides, cut, dilations, op.whole("group", 1))


def _pool(op: Operation, x: Tensor) -> Tensor:
    strides, padding, dilations = _window(op, x, kernel := op.wholes("kernel_shape"))
    if set(dilations) != {1}:
        raise CannotRun("it has a dilated pool")
    if op.kind == "MaxPool":
        return ops.max_pool(x, kernel, strides, padding, bool(op.whole("ceil_mode")))
    return ops.average_pool(
        x, kernel, strides, padding, bool(op.whole("ceil_mode")), bool(op.whole("count_include_pad"))
    )


def _gemm(op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight = x.t() if op.whole("transA") else x, weight if op.whole("transB") else weight.t()
    alpha, beta = op.real("alpha", 1), op.real("beta", 1)
    return ops.linear(x if alpha == 1 else x * alpha, weight, bias if bias is None or beta == 1 else bias * beta)


def _batch_norm(op: Operation, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return F.batch_norm(x, mean, variance, scale, bias, False, 0.0, op.real("epsilon", 1e-5))


def _layer_norm(op: Operation, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, x.shape[op.whole("axis", -1) :], scale, bias, op.real("epsilon", 1e-5))


def _clip(op: Operation, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    least = op.real("min", -torch.inf) if low is None else low.item()
    most = op.real("max", torch.inf) if high is None else high.item()
    return F.relu6(x) if (least, most) == (0, 6) else x.clamp(least, most)


def _softmax(function: Callable[..., Tensor], op: Operation, x: Tensor) -> Tensor:
    if op.opset >= 13:
        return function(x, op.whole("axis", -1))
    return function(x.flatten(op.whole("axis", 1)), -1).reshape(x.shape)


def _reduce(function: Callable[..., Tensor], op: Operation, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if not (chosen := _list(axes, op, "axes")) and op.whole("noop_with_empty_axes"):
        return x
    return function(x, dim=chosen or list(range(x.ndim)), keepdim=bool(op.whole("keepdims", 1)))


def _reshape(op: Operation, x: Tensor, shape: Tensor) -> Tensor:
    keeps = not op.whole("allowzero")
    return x.reshape([x.shape[axis] if size == 0 and keeps else size for axis, size in enumerate(_list(shape))])


def _unsqueeze(op: Operation, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = _list(axes, op, "axes")
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(chosen)) for axis in chosen), x)


def _split(op: Operation, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    axis = op.whole("axis")
    return x.split(_list(sizes, op, "split") or -(-x.shape[axis] // len(op.outputs)), axis)


def _slice(op: Operation, x: Tensor, *given: Tensor | None) -> Tensor:
    padded = (*given, None, None, None, None)
    starts, ends, axes, steps = map(_list, padded[:4], [op] * 4, ("starts", "ends", "axes", "steps"))
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        places = range(x.shape[axis])[start:end:step]
        if step < 0:
            x = x.index_select(axis, torch.arange(places.start, places.stop, step, device=x.device))
        else:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(places.start, places.stop, places.step),)]
    return x


def _gather(op: Operation, x: Tensor, places: Tensor) -> Tensor:
    axis = op.whole("axis") % x.ndim
    ops.require_room([*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]])
    return x[(slice(None),) * axis + (places.long() if places.ndim else int(places),)]


def _places(x: Tensor, places: Tensor) -> tuple[Tensor, ...]:
    """The last axis of `places` runs over the first axes of `x`."""
    ops.require_room([*places.shape[:-1], *x.shape[places.shape[-1] :]])
    return places.long().unbind(-1)


def _gather_nd(op: Operation, x: Tensor, places: Tensor) -> Tensor:
    if op.whole("batch_dims"):
        raise CannotRun("it has a GatherND node with batch axes")
    return x[_places(x, places)]


def _scatter_nd(op: Operation, x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    if op.text("reduction", "none") != "none":
        raise CannotRun("it has a ScatterND node that reduces")
    return x.index_put(_places(x, places), values)


def _piece(op: Operation, position: Tensor, x: Tensor, sizes: Tensor | None = None) -> Tensor:
    axis, lengths = op.whole("axis"), [1] if sizes is None else _list(sizes)
    if sizes is None or not sizes.ndim:
        start = range(0, x.shape[axis], lengths[0])[int(position)]
        piece = x.narrow(axis, start, min(lengths[0], x.shape[axis] - start))
        return piece.squeeze(axis) if sizes is None and not op.whole("keepdims", 1) else piece
    return x.split(lengths, axis)[int(position)]


def _depth_to_space(op: Operation, x: Tensor) -> Tensor:
    side = op.whole("blocksize")
    if op.text("mode", "DCR") == "DCR":
        x = x.unflatten(1, (side * side, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, side)


def _space_to_depth(op: Operation, x: Tensor) -> Tensor:
    return F.pixel_unshuffle(x, op.whole("blocksize")).unflatten(1, (x.shape[1], -1)).transpose(1, 2).flatten(1, 2)


def _einsum(op: Operation, *values: Tensor) -> Tensor:
    equation = op.text("equation", "").replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    if "." in equation or len(values) > 2:
        raise CannotRun("it has an Einsum node with an ellipsis or over two operands")
    sizes: dict[str, int] = {}
    for term, value in zip(terms, values, strict=True):
        sizes |= {letter: max(size, sizes.get(letter, 0)) for letter, size in zip(term, value.shape, strict=True)}
    kept = equation.partition("->")[2] if "->" in equation else [each for each in sizes if equation.count(each) == 1]
    ops.require_room([sizes[each] for each in kept], prod(size for each, size in sizes.items() if each not in kept))
    return torch.einsum(equation, *values)


def _cumulative_sum(op: Operation, x: Tensor, axis: Tensor) -> Tensor:
    if op.whole("exclusive") or op.whole("reverse"):
        raise CannotRun("it has a CumSum node that is exclusive or reversed")
    return x.cumsum(int(axis))


def _product(x: Tensor, dim: Sequence[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % max(x.ndim, 1) for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _expand(op: Operation, x: Tensor, shape: Tensor) -> Tensor:
    ops.require_room(whole := torch.broadcast_shapes(x.shape, _list(shape)))
    return x.expand(whole)


def _tile(op: Operation, x: Tensor, repeats: Tensor) -> Tensor:
    ops.require_room([*x.shape, *_list(repeats)])
    return x.repeat(_list(repeats))


def _range(op: Operation, start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    ops.require_room([int((end.item() - start.item()) / step.item())])
    return torch.arange(start.item(), end.item(), step.item(), dtype=start.dtype)


def _filled(op: Operation, shape: Tensor) -> Tensor:
    value = op.attributes.get("value")
    return _expand(op, value.reshape(()) if isinstance(value, Tensor) else torch.zeros(()), shape)


def _pad(op: Operation, x: Tensor, *given: Tensor | None) -> Tensor:
    pads, value, axes = (*given, None, None, None)[:3]
    chosen = [axis % x.ndim for axis in _list(axes)] or range(x.ndim)
    ends = dict(zip(chosen, _paired(_list(pads, op, "pads")), strict=True))
    padding = [ends.get(axis, (0, 0)) for axis in range(x.ndim)]
    mode = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}[op.text("mode", "constant")]
    padding = padding[2:] if mode != "constant" and padding[:2] == [(0, 0)] * 2 else padding
    return ops.pad(x, padding, mode, op.real("value", 0) if value is None else value.item())


def _resize(op: Operation, x: Tensor, _: Tensor | None, scales: Tensor | None, sizes: Tensor | None = None) -> Tensor:
    if sizes is None and scales is not None:
        sizes = torch.tensor(x.shape[-len(scales) :]) * scales
    mode, grid = op.text("mode", "nearest"), op.text("coordinate_transformation_mode", "half_pixel")
    is_nearest = (mode, grid, op.text("nearest_mode", "")) == ("nearest", "asymmetric", "floor")
    is_smooth = mode in ("linear", "cubic") and grid in ("half_pixel", "pytorch_half_pixel", "align_corners")
    is_exact = sizes is not None and not (sizes % 1).any() and op.real("cubic_coeff_a", -0.75) == -0.75
    if not (is_nearest or is_smooth) or not is_exact or op.whole("antialias") or op.whole("exclude_outside"):
        raise CannotRun("it resizes in a way that torch does not")
    return ops.resize(x, _list(sizes)[-2:], mode if is_nearest else f"bi{mode}", grid == "align_corners")


def _hard_sigmoid(op: Operation, x: Tensor) -> Tensor:
    return F.hardtanh(x * op.real("alpha", 0.2) + op.real("beta", 0.5), 0, 1)


def _cast(op: Operation, x: Tensor) -> Tensor:
    return x.to(_CASTS[op.whole("to")]) if op.whole("to") in _CASTS else x if x.is_floating_point() else x.float()


def _divide(first: Tensor, second: Tensor) -> Tensor:
    return torch.div(first, second, rounding_mode=None if first.is_floating_point() else "trunc")


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda op, *values: function(*values)


_UNARY: dict[str, Callable[..., Tensor]] = {
    "Relu": F.relu, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "HardSwish": F.hardswish, "Mish": F.mish,
    "Softplus": F.softplus, "Erf": torch.erf, "Sqrt": torch.sqrt, "Exp": torch.exp, "Log": torch.log, "Neg": torch.neg,
    "Abs": torch.abs, "Floor": torch.floor, "Ceil": torch.ceil, "Sin": torch.sin, "Cos": torch.cos,
    "Reciprocal": torch.reciprocal, "Not": torch.logical_not, "IsNaN": torch.isnan, "MatMul": ops.matmul,
    "Sign": torch.sign, "Round": torch.round, "Softsign": F.softsign, "Size": lambda x: torch.tensor(x.numel()),
    "CastLike": lambda x, like: x.to(like.dtype),
}  # fmt: skip
_BROADCASTING: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": _divide, "Pow": torch.pow,
    "Max": lambda *values: reduce(torch.maximum, values), "Min": lambda *values: reduce(torch.minimum, values),
    "Equal": torch.eq, "Less": torch.lt, "Greater": torch.gt, "Where": torch.where,
    "LessOrEqual": torch.le, "GreaterOrEqual": torch.ge, "And": torch.logical_and, "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Mean": torch.mean, "Sum": torch.sum, "Max": torch.amax, "Min": torch.amin, "L2": torch.linalg.vector_norm,
    "Prod": _product,
}  # fmt: skip

OPERATORS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    **{kind: _plain(function) for kind, function in _UNARY.items()},
    **{kind: _plain(ops.broadcasting(function)) for kind, function in _BROADCASTING.items()},
    **{f"Reduce{kind}": partial(_reduce, function) for kind, function in _REDUCTIONS.items()},
    **dict.fromkeys(("Identity", "Dropout"), lambda op, x, *_: x),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda op, x, *affine: F.group_norm(
        x, x.shape[1], affine[0], affine[1], op.real("epsilon", 1e-5)
    ),
    "GroupNormalization": lambda op, x, *affine: F.group_norm(
        x, op.whole("num_groups"), affine[0], affine[1], op.real("epsilon", 1e-5)
    ),
    "GlobalAveragePool": lambda op, x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda op, x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "Gelu": lambda op, x: F.gelu(x, approximate=op.text("approximate", "none")),
    "LeakyRelu": lambda op, x: F.leaky_relu(x, op.real("alpha", 0.01)),
    "Elu": lambda op, x: F.elu(x, op.real("alpha", 1)),
    "Celu": lambda op, x: F.celu(x, op.real("alpha", 1)),
    "Selu": lambda op, x: op.real("gamma", 1.050701) * F.elu(x, op.real("alpha", 1.6732632)),
    "IsInf": lambda op, x: (
        (x == torch.inf) & bool(op.whole("detect_positive", 1))
        | (x == -torch.inf) & bool(op.whole("detect_negative", 1))
    ),
    "RMSNormalization": lambda op, x, scale: F.rms_norm(
        x, x.shape[op.whole("axis", -1) :], scale, op.real("epsilon", 1e-5)
    ),
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "Softmax": partial(_softmax, F.softmax),
    "LogSoftmax": partial(_softmax, F.log_softmax),
    "Mod": lambda op, *values: ops.broadcasting(torch.fmod if op.whole("fmod") else torch.remainder)(*values),
    "Flatten": lambda op, x: x.reshape(prod(x.shape[: op.whole("axis", 1)]), -1),
    "Reshape": _reshape,
    "Transpose": lambda op, x: x.permute(op.wholes("perm", tuple(reversed(range(x.ndim))))),
    "Squeeze": lambda op, x, axes=None: x.squeeze(_list(axes, op, "axes") or list(range(x.ndim))),
    "Unsqueeze": _unsqueeze,
    "Concat": lambda op, *values: ops.concatenate(values, op.whole("axis")),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    PIECE: _piece,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Einsum": _einsum,
    "CumSum": _cumulative_sum,
    "Expand": _expand,
    "Tile": _tile,
    "Range": _range,
    "ConstantOfShape": _filled,
    "Shape": lambda op, x: torch.tensor(x.shape[op.whole("start") : op.whole("end", x.ndim)], dtype=torch.int64),
    "Cast": _cast,
    "Pad": _pad,
    "Resize": _resize,
}
