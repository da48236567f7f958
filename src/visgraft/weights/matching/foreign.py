"""What another framework's layers need that only the model can tell."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import isqrt, prod

from torch import nn

from visgraft.core.modules import plain_name
from visgraft.weights.conventions import Conventions
from visgraft.weights.flow import UNKNOWN_ORDER, Flattening
from visgraft.weights.matching.layers import Layer, Part, signature_of
from visgraft.weights.matching.match import Match
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.matching.words import words
from visgraft.weights.steps import step

_BY_HAND = "Give it PyTorch's layout in a `transform`, under the name {}.weight."


@contextmanager
def translated(
    source: list[Layer], target: Sequence[Layer], model: nn.Module, conventions: Conventions
) -> Iterator[list[Layer]]:
    """The file's layers, changed into those that the model has in their place. A failed match gets its true cause."""
    wanted = {layer.signature for layer in target}
    if conventions.kernels_last:
        for layer in source:
            if layer.signature not in wanted and ("mean" in layer.parts or layer.parts.keys() == {"bias"}):
                _complete_norm(layer, wanted)
    if conventions.mirrors_transposed:
        transposed = {layer.shape for layer in _transposed(target, model)}
        shapes = {layer.shape for layer in target}
        for layer in filter(_has_foreign_kernel, source):
            is_named = "transpose" in words(layer.path[-1:])
            if (layer.shape[1::-1] + layer.shape[2:]) in transposed and (is_named or layer.shape not in shapes):
                _mirror(layer)
    try:
        yield source
    except Refusal as refusal:
        raise _folded_norms(source, target, conventions) or refusal from None


def _folded_norms(source: Sequence[Layer], target: Sequence[Layer], conventions: Conventions) -> Refusal | None:
    """The reason for a failed match, if it is that the exporter merged the norms into the convolutions."""
    missing = sum("mean" in layer.parts for layer in target) - sum("mean" in layer.parts for layer in source)
    theirs, ours = (sum(len(_stored_shape(layer)) == 4 for layer in side) for side in (source, target))
    if not conventions.folds_norms or missing <= 0 or theirs < ours:
        return None
    return Refusal(
        f"the export merged BatchNorm into the convolutions, so the file lacks {missing} of the model's norms",
        "Give the checkpoint that it was exported from, or export it with torch.onnx.export(..., optimize=False).",
    )


def finish(found: Match, target: Sequence[Layer], model: nn.Module, conventions: Conventions) -> None:
    """Give the file's layers the order of features that their partners take, or raise `Refusal`."""
    suspects = set(_perhaps_flattening(target)) if conventions.channels_last else set()
    transposed = set(_transposed(target, model)) if conventions.mirrors_transposed else set()
    for source, layer in ((pair.source, pair.target) for pair in found.pairs):
        if _has_foreign_kernel(source):
            is_mirrored = any(text.startswith("flip") for text in source.parts["weight"][0].steps)
            if layer.shape[0] == layer.shape[1] if layer in transposed else is_mirrored:
                raise Refusal(
                    f"{source} may be a transposed convolution's with or without Flax's transpose_kernel",
                    _BY_HAND.format(source.name),
                )
        is_foreign = conventions.channels_last and not any(name.endswith("weight") for name in source.tensor_names)
        theirs, ours = _flattening(source, layer), _flattening(layer, source)
        if is_foreign and (source.use is None or theirs):
            if ours == UNKNOWN_ORDER or (ours is None and layer in suspects):
                if source.use is not None and layer.use is not None:
                    continue  # Running both will tell.
                raise Refusal(
                    f"{source} may take a map with its channels last, and {layer.name} does not show how it takes one",
                    _BY_HAND.format(source.name),
                )
            theirs = theirs or (ours and Flattening("hwc", ours.sizes))
        if theirs and ours and theirs.order and ours.order and theirs.order != ours.order:
            _reorder(source, theirs.order, ours)


def _stored_shape(layer: Layer) -> tuple[int, ...]:
    return layer.parts["weight"][0].shape if "weight" in layer.parts else ()


def _has_foreign_kernel(layer: Layer) -> bool:
    return len(_stored_shape(layer)) == 4 and bool(layer.parts["weight"][0].steps)


def _transposed(target: Sequence[Layer], model: nn.Module) -> list[Layer]:
    modules = {plain_name(name) for name, module in model.named_modules() if isinstance(module, nn.ConvTranspose2d)}
    return [layer for layer in target if layer.tensor_names[0].rpartition(".")[0] in modules]


def _complete_norm(layer: Layer, wanted: Collection[object]) -> None:
    """A norm without a scale or a centre is one with ones or zeros."""
    (like,) = layer.parts.get("mean") or layer.parts["bias"]
    neutral = {role: (like._replace(steps=(step("fill", value),)),) for role, value in (("weight", 1), ("bias", 0))}
    parts = neutral | layer.parts
    if signature_of(parts) in wanted and ("mean" in parts or layer.tensor_names[0].endswith("beta")):
        layer.parts, layer.signature = parts, signature_of(parts)


def _mirror(layer: Layer) -> None:
    """Flax's transposed convolution is a plain one over a map with gaps, so PyTorch's has its kernel mirrored."""
    (part,) = layer.parts["weight"]
    steps = (step("permute", 2, 3, 0, 1), step("flip", 2, 3))
    layer.parts["weight"] = (Part(part.name, (part.shape[1], part.shape[0], *part.shape[2:]), steps),)
    layer.signature = signature_of(layer.parts)


def _flattening(layer: Layer, partner: Layer) -> Flattening | None:
    """A convolution over a whole map stands for a linear layer on the flattened one."""
    shape = _stored_shape(layer)
    if len(shape) == 4 and prod(shape[2:]) > 1 and len(_stored_shape(partner)) == 2:
        return Flattening("chw", (shape[1], shape[2], shape[3]))
    return layer.use.flattening if layer.use else None


def _perhaps_flattening(target: Sequence[Layer]) -> Iterator[Layer]:
    """The linear layers that may take a flattened map although no run has shown it."""
    weighted = [layer for layer in target if len(_stored_shape(layer)) > 1 and "free" not in layer.signature.roles]
    # A model without convolutions may have been traced on vectors.
    for first in weighted[:1]:
        if len(shape := _stored_shape(first)) == 2 and shape[1] > 3 and 3 * isqrt(shape[1] // 3) ** 2 == shape[1]:
            yield first
    for earlier, layer in pairwise(weighted):
        before, shape = _stored_shape(earlier), _stored_shape(layer)
        if layer.use is None and (len(before), len(shape)) == (4, 2) and shape[1] not in before[:2]:
            yield layer


def _reorder(layer: Layer, order: str, wanted: Flattening) -> None:
    sizes = dict(zip("chw", wanted.sizes, strict=True))

    def reordered(part: Part) -> Part:
        if part.name is None or part.shape[-1:] != (prod(wanted.sizes),):
            return part
        rows = prod(part.shape[:-1])
        steps = (
            step("reshape", rows, *(sizes[axis] for axis in order)),
            step("permute", 0, *(order.index(axis) + 1 for axis in wanted.order)),
            step("reshape", *part.shape),
        )
        return part._replace(steps=(*part.steps, *steps))

    if len(_stored_shape(layer)) == 4:
        (part,) = layer.parts["weight"]
        flat = (part.shape[0], prod(part.shape[1:]))
        layer.parts["weight"] = (Part(part.name, flat, (*part.steps, step("reshape", *flat))),)
    # A linear layer's bias belongs to its outputs.
    for role in ["weight"] if len(_stored_shape(layer)) == 2 else layer.parts:
        layer.parts[role] = tuple(map(reordered, layer.parts[role]))
