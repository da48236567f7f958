"""Keras's layers as torch functions, at inference. Values keep Keras's layout between them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.weights.formats.graphs import ops
from visgraft.weights.formats.keras.config import Layer
from visgraft.weights.network import CannotRun

ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Subtract": torch.sub,
    "Multiply": torch.mul,
    "TrueDivide": torch.div,
}

_ALIASES = {
    "Divide": "TrueDivide", "Truediv": "TrueDivide", "AddV2": "Add", "Mul": "Multiply", "Sub": "Subtract",
    "BiasAdd": "Add", "RealDiv": "TrueDivide", "SyncBatchNormalization": "BatchNormalization",
    "BatchNormalizationV1": "BatchNormalization",
    **dict.fromkeys(("Dropout", "SpatialDropout2D", "GaussianNoise", "GaussianDropout", "AlphaDropout"), "Identity"),
    **dict.fromkeys(("ActivityRegularization", "Cast"), "Identity"),
}  # fmt: skip
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "gelu", "elu", "selu", "silu", "mish", "softplus")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh")},
    **dict.fromkeys(("hard_swish", "hard_silu"), F.hardswish),
    "swish": F.silu,
    "hard_sigmoid": F.hardsigmoid,
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "softmax": partial(F.softmax, dim=-1),
    "linear": lambda x: x,
}


def kind_of(layer: Layer) -> str:
    """Keras 2 wraps an operator on tensors, such as `x / 255`, in a layer that names its function."""
    kind = layer.kind
    if kind == "TFOpLambda":
        kind = str(layer.options.get("function")).rpartition(".")[2].title().replace("_", "")
    return _ALIASES.get(kind, kind)


@dataclass(frozen=True)
class Call:
    """A layer's options, and while it runs, its variables by role."""

    options: Mapping[str, object]
    roles: tuple[str, ...]
    is_legacy: bool
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    def run(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """`values` are its variables, and then its inputs."""
        call = replace(self, weights=dict(zip(self.roles, values, strict=False)))
        return call.activate(function(call, *values[len(self.roles) :]))

    def activate(self, x: Tensor) -> Tensor:
        name = self.options.get("activation") or "linear"
        name = name.get("config") if isinstance(name, dict) else name
        if name == "hard_sigmoid" and self.is_legacy:
            return F.hardtanh(x * 0.2 + 0.5, 0, 1)
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise CannotRun(f"it has the activation {str(name)[:40]}")
        return _ACTIVATIONS[name](x)

    def number(self, key: str, default: float = 0.0) -> float:
        value = self.options.get(key)
        return default if value is None else float(cast(float, value))

    def sizes(self, key: str) -> list[int]:
        value = self.options[key]
        value = value["config"] if isinstance(value, dict) else value
        return [int(each) for each in value] if isinstance(value, list) else [int(cast(int, value))]

    def constant(self, key: str, like: Tensor) -> Tensor:
        value = self.options.get(key, 0)
        return torch.tensor(value["config"]["value"] if isinstance(value, dict) else value).to(like.device, like.dtype)

    @property
    def is_channels_first(self) -> bool:
        return self.options.get("data_format") == "channels_first"

    def padding(self, x: Tensor, kernel: ops.Sizes, dilations: ops.Sizes = (1, 1)) -> ops.Padding:
        same = ops.same_padding(x.shape[2:], kernel, self.sizes("strides"), dilations)
        return {"same": same, "valid": [(0, 0)] * len(same)}[str(self.options["padding"]).lower()]


def _on_maps(function: Callable[[Call, Tensor], Tensor]) -> Callable[[Call, Tensor], Tensor]:
    def moved(call: Call, x: Tensor) -> Tensor:
        if call.is_channels_first:
            return function(call, x)
        return function(call, x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    return moved


def _convolution(call: Call, x: Tensor) -> Tensor:
    """Plain, depthwise or separable."""
    weights, bias, dilations = call.weights, call.weights.get("bias"), call.sizes("dilation_rate")
    kernel = weights["kernel"] if "kernel" in weights else weights["depthwise_kernel"].flatten(2).unsqueeze(2)
    pointwise, kernel = weights.get("pointwise_kernel"), kernel.permute(3, 2, 0, 1)
    padding, groups = call.padding(x, kernel.shape[2:], dilations), x.shape[1] // kernel.shape[1]
    x = ops.convolve(x, kernel, bias if pointwise is None else None, call.sizes("strides"), padding, dilations, groups)
    if pointwise is None:
        return x
    return ops.convolve(x, pointwise.permute(3, 2, 0, 1), bias, (1, 1), [(0, 0)] * 2, (1, 1), 1)


def _transposed_convolution(call: Call, x: Tensor) -> Tensor:
    kernel, strides = call.weights["kernel"].permute(3, 2, 0, 1), call.sizes("strides")
    if call.options.get("output_padding") is not None or set(call.sizes("dilation_rate")) != {1}:
        raise CannotRun("it has a Conv2DTranspose layer with output padding or dilation")
    spare = [side - stride for side, stride in zip(kernel.shape[2:], strides, strict=True)]
    is_same = call.options["padding"] == "same"
    cut = [(total // 2, total - total // 2) if is_same and total > 0 else (0, min(total, 0)) for total in spare]
    return ops.convolve_transposed(x, kernel, call.weights.get("bias"), strides, cut, (1, 1), 1)


def _along_channels(function: Callable[[Call, Tensor], Tensor]) -> Callable[[Call, Tensor], Tensor]:
    def moved(call: Call, x: Tensor) -> Tensor:
        (axis,) = call.sizes("axis")
        return function(call, x.movedim(axis, 1)).movedim(1, axis)

    return moved


def _batch_norm(call: Call, x: Tensor) -> Tensor:
    mean, variance, scale, centre = map(call.weights.get, ("moving_mean", "moving_variance", "gamma", "beta"))
    return F.batch_norm(x, mean, variance, scale, centre, False, 0.0, call.number("epsilon"))


def _group_norm(call: Call, x: Tensor) -> Tensor:
    groups = x.shape[1] if call.number("groups") < 0 else int(call.number("groups"))
    return F.group_norm(x, groups, call.weights.get("gamma"), call.weights.get("beta"), call.number("epsilon"))


def _layer_norm(call: Call, x: Tensor) -> Tensor:
    if [axis % x.ndim for axis in call.sizes("axis")] != [x.ndim - 1] or call.options.get("rms_scaling"):
        raise CannotRun("it has a LayerNormalization layer that is no plain one over the last axis")
    return F.layer_norm(x, x.shape[-1:], call.weights.get("gamma"), call.weights.get("beta"), call.number("epsilon"))


def _attention(call: Call, query: Tensor, value: Tensor, key: Tensor | None = None) -> Tensor:
    if query.ndim != 3 or any(call.options.get(name) for name in ("use_causal_mask", "use_gate", "sliding_window")):
        raise CannotRun("it has a MultiHeadAttention layer that is no plain one over tokens")

    def project(name: str, x: Tensor) -> Tensor:
        kernel, bias = call.weights[f"{name}/kernel"], call.weights.get(f"{name}/bias")
        y = ops.linear(x, kernel.flatten(1).t(), None if bias is None else bias.flatten())
        return y.unflatten(-1, kernel.shape[1:]).transpose(1, 2)

    query, key, value = project("query", query), project("key", value if key is None else key), project("value", value)
    ops.require_room([*query.shape[:3], key.shape[2]], query.shape[3] + value.shape[3])
    mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    kernel = call.weights["attention_output/kernel"]
    return ops.linear(mixed, kernel.flatten(0, 1).t(), call.weights.get("attention_output/bias"))


def _relu(call: Call, x: Tensor) -> Tensor:
    top, slope = call.number("max_value", torch.inf), call.number("negative_slope")
    if call.number("threshold"):
        raise CannotRun("it has a ReLU layer with a threshold")
    if top == 6 and not slope:
        return F.relu6(x)
    x = F.leaky_relu(x, slope) if slope else F.relu(x)
    return x if top == torch.inf else x.clamp(max=top)


def _per_channel(call: Call, key: str, x: Tensor, axis: int = -1) -> Tensor:
    values = call.weights[key] if key in call.weights else call.constant(key, x)
    if values.numel() not in (1, x.shape[axis]):
        raise CannotRun("it scales by a value for each pixel")
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _normalization(call: Call, x: Tensor) -> Tensor:
    (axis,) = call.sizes("axis") if call.options.get("axis") else (-1,)
    mean, std = _per_channel(call, "mean", x, axis), _per_channel(call, "variance", x, axis).sqrt().clamp(min=1e-7)
    return x * std + mean if call.options.get("invert") else (x - mean) / std


def _pool(function: Callable[..., Tensor], call: Call, x: Tensor) -> Tensor:
    return function(x, call.sizes("pool_size"), call.sizes("strides"), call.padding(x, call.sizes("pool_size")))


def _global_pool(function: Callable[..., Tensor], call: Call, x: Tensor) -> Tensor:
    first = 2 if call.is_channels_first else 1
    return function(x, tuple(range(first, first + x.ndim - 2)), keepdim=bool(call.options.get("keepdims")))


def _border(key: str, sign: int, call: Call, x: Tensor) -> Tensor:
    return ops.pad(x, [(sign * before, sign * after) for before, after in cast(ops.Padding, call.options[key])])


def _upsample(call: Call, x: Tensor) -> Tensor:
    size = [side * factor for side, factor in zip(x.shape[2:], call.sizes("size"), strict=True)]
    mode = str(call.options.get("interpolation", "nearest"))
    return ops.resize(x, size, {"nearest": "nearest", "bilinear": "bilinear"}[mode])


def _merge(function: Callable[[Tensor, Tensor], Tensor], call: Call, *values: Tensor) -> Tensor:
    """Keras's merging layers give a vector for each image the axes of a map."""
    rank = max(value.ndim for value in values)
    widened = (each.unflatten(0, (-1, *[1] * (rank - 2))) if each.ndim == 2 < rank else each for each in values)
    return reduce(ops.broadcasting(function), widened)


LAYERS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("Conv2D", "DepthwiseConv2D", "SeparableConv2D"), _on_maps(_convolution)),
    **{kind: partial(_merge, function) for kind, function in ARITHMETIC.items()},
    **{f"GlobalAveragePooling{rank}D": partial(_global_pool, torch.mean) for rank in (1, 2)},
    **{f"GlobalMaxPooling{rank}D": partial(_global_pool, torch.amax) for rank in (1, 2)},
    **dict.fromkeys(("Activation", "Identity"), lambda call, x: x),
    "Conv2DTranspose": _on_maps(_transposed_convolution),
    "Dense": lambda call, x: ops.linear(x, call.weights["kernel"].t(), call.weights.get("bias")),
    "MultiHeadAttention": _attention,
    "BatchNormalization": _along_channels(_batch_norm),
    "GroupNormalization": _along_channels(_group_norm),
    "LayerNormalization": _layer_norm,
    "ReLU": _relu,
    "LeakyReLU": lambda call, x: F.leaky_relu(x, call.number("negative_slope", call.number("alpha"))),
    "ELU": lambda call, x: F.elu(x, call.number("alpha")),
    "Softmax": lambda call, x: F.softmax(x, *call.sizes("axis")),
    "MaxPooling2D": _on_maps(partial(_pool, ops.max_pool)),
    "AveragePooling2D": _on_maps(partial(_pool, ops.average_pool)),
    "ZeroPadding2D": _on_maps(partial(_border, "padding", 1)),
    "Cropping2D": _on_maps(partial(_border, "cropping", -1)),
    "UpSampling2D": _on_maps(_upsample),
    "Average": lambda call, *values: _merge(torch.add, call, *values) / len(values),
    "Concatenate": lambda call, *values: ops.concatenate(values, *call.sizes("axis")),
    "Flatten": lambda call, x: (x.movedim(1, -1) if call.is_channels_first else x).flatten(1),
    "Reshape": lambda call, x: x.reshape(len(x), *call.sizes("target_shape")),
    "Permute": lambda call, x: x.permute(0, *call.sizes("dims")),
    "Rescaling": lambda call, x: x * _per_channel(call, "scale", x) + _per_channel(call, "offset", x),
    "Normalization": _normalization,
    # These two are keras.applications' own.
    "LayerScale": lambda call, x: _merge(torch.mul, call, x, *call.weights.values()),
    "StochasticDepth": lambda call, x: x,
}
