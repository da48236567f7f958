"""Another framework's names and axis orders, read as PyTorch's."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from math import prod

from visgraft.weights.conventions import Conventions
from visgraft.weights.matching.words import Path, tokens
from visgraft.weights.steps import step

Shape = tuple[int, ...]
Layout = tuple[Shape, tuple[str, ...]]

# Flax keeps a norm's statistics in a tree of their own, beside that of the parameters.
_COLLECTIONS = frozenset({"params", "batch_stats"})
_SEPARABLE = {"depthwise_kernel": "depthwise", "pointwise_kernel": "pointwise"}
_CAFFE2_ROLES = {"w": "weight", "s": "weight", "b": "bias", "rm": "running_mean", "riv": "running_var"}
_CAFFE2_NAME = re.compile(rf"(\w+)_({'|'.join(_CAFFE2_ROLES)})")


def respelled(paths: Mapping[str, Path], conventions: Conventions) -> dict[str, Path]:
    """Another framework's names, with each layer's tensors under one name and its number spelled out."""
    blobs = {name: match for name in paths if (match := _CAFFE2_NAME.fullmatch(name))}
    if 2 * len(blobs) > len(paths):
        return dict(paths) | {name: (match[1], _CAFFE2_ROLES[match[2]]) for name, match in blobs.items()}
    if not conventions.kernels_last:
        return dict(paths)
    plain = {
        name: (*(segment for segment in path[:-1] if segment not in _COLLECTIONS), path[-1].removesuffix(":0"))
        for name, path in paths.items()
    }
    present = set(plain.values())
    numbers = defaultdict(set)
    for path in present:
        for depth, segment in enumerate(path[:-1]):
            stem, _, number = segment.rpartition("_")
            if number.isdecimal():
                numbers[*path[:depth], stem].add(number)
    spelled = {}
    for name, path in plain.items():
        # Keras counts "conv2d", "conv2d_1", "conv2d_2".
        owner = [
            segment if "0" in numbers.get(path[: depth + 1], "0") else f"{segment}_0"
            for depth, segment in enumerate(path[:-1])
        ]
        if (*path[:-1], "pointwise_kernel") in present:
            owner.append(_SEPARABLE.get(path[-1], "pointwise"))
        spelled[name] = (*owner, path[-1])
    return spelled


def foreign_role(path: Path, shape: Shape, present: Collection[Path], conventions: Conventions) -> str | None:
    """The role of a tensor whose name has none in PyTorch."""
    leaf = path[-1]
    if leaf == conventions.transposed:
        return "weight"
    if not conventions.kernels_last:
        return None
    if leaf == "kernel" or leaf in _SEPARABLE or (leaf in ("embedding", "embeddings") and len(shape) == 2):
        return "weight"
    if leaf == "scale" and shape and prod(shape) == shape[-1]:
        return "weight"
    # A norm may have its scale or its centre alone.
    is_batch_norm = (*path[:-1], "moving_mean") in present
    return "bias" if leaf == "beta" else "weight" if leaf == "gamma" and is_batch_norm else None


def layout_of(name: str, shape: Shape, conventions: Conventions) -> Layout:
    """A tensor's shape in PyTorch, and the steps that give it. Its name in the file tells, whatever `rename` says."""
    path = tuple(re.split(r"[./]", name.removesuffix(":0")))
    owner, leaf = path[:-1], path[-1]
    if leaf == conventions.transposed:
        if len(shape) == 2 and path[-2:] != ("embed", "W"):
            return shape[::-1], ("transpose",)
        if owner[-1:] == ("depthwise_conv",) and len(shape) == 3:
            return _reshaped((shape[0], 1, *shape[1:]))
    if not conventions.kernels_last or len(shape) < 2:
        return shape, ()
    said = set(tokens(owner[-1])) if owner else set()
    if said & {"q", "k", "v"} and len(shape) == {"kernel": 3, "bias": 2}.get(leaf):
        return _outputs_first(*_reshaped((*shape[:-2], shape[-2] * shape[-1])))
    if leaf == "kernel" and len(shape) == 3 and "out" in said and "conv" not in said:
        return _outputs_first(*_reshaped((shape[0] * shape[1], shape[2])))
    if leaf == "depthwise_kernel":
        return _outputs_first(*_reshaped((*shape[:-2], 1, shape[-2] * shape[-1])))
    # Keras's transposed convolutions have inputs and outputs the other way round, and so have PyTorch's.
    return _outputs_first(shape, ()) if leaf in ("kernel", "pointwise_kernel") else (shape, ())


def _reshaped(shape: Shape) -> Layout:
    return shape, (step("reshape", *shape),)


def _outputs_first(shape: Shape, steps: tuple[str, ...]) -> Layout:
    """From (..., inputs, outputs) to (outputs, inputs, ...)."""
    rank = len(shape)
    if rank < 2:
        return shape, steps
    axes = (rank - 1, rank - 2, *range(rank - 2))
    return tuple(shape[axis] for axis in axes), (*steps, "transpose" if rank == 2 else step("permute", *axes))
