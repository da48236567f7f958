"""Folds BatchNorm into the convolution before it, for a while and without changing the model's tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from visgraft.models.trial import run_without_effect

Pair = tuple[nn.Conv2d, nn.BatchNorm2d]


def foldable_pairs(model: nn.Module, example: Tensor, *, frozen_only: bool = False) -> list[Pair]:
    """Each convolution whose output goes straight to a BatchNorm, or none if folding changes the model's output."""
    layers = [layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)]
    if frozen_only:
        layers = [layer for layer in layers if not any(tensor.requires_grad for tensor in layer.parameters())]
    norms = [layer for layer in layers if getattr(layer, "running_mean", None) is not None]
    if not norms:
        return []
    pairs: list[Any] = []
    latest: list[Any] = [None, None, None]

    def note_output(convolution: nn.Module, _: object, output: Tensor) -> None:
        latest[:] = convolution, output, output._version

    def note_input(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # The version tells an activation that worked in place.
        if inputs[0] is latest[1] and inputs[0]._version == latest[2]:
            pairs.append((latest[0], norm))

    hooks = [layer.register_forward_hook(note_output) for layer in layers if isinstance(layer, nn.Conv2d)]
    hooks += [norm.register_forward_pre_hook(note_input) for norm in norms]
    try:
        with torch.inference_mode(False):
            expected = run_without_effect(model, example)
    finally:
        for hook in hooks:
            hook.remove()
    with folded(pairs):
        found = run_without_effect(model, example)
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return []
    # They differ where something else reads the convolution's output too, such as a shortcut.
    return pairs if (found - expected).abs().max() <= 1e-3 * expected.abs().max() else []


@contextmanager
def folded(pairs: Sequence[Pair]) -> Iterator[None]:
    """Within the block, each convolution does its norm's work with the running statistics, and gets no gradient."""
    try:
        for convolution, norm in pairs:
            assert norm.running_mean is not None
            assert norm.running_var is not None
            with torch.no_grad():
                weight, bias = fuse_conv_bn_weights(
                    convolution.weight,
                    convolution.bias,
                    norm.running_mean,
                    norm.running_var,
                    norm.eps,
                    norm.weight,
                    norm.bias,
                )
            vars(convolution)["forward"] = partial(convolution._conv_forward, weight=weight.data, bias=bias.data)
            vars(norm)["forward"] = partial(_after_the_norm, norm)
        yield
    finally:
        for pair in pairs:
            for layer in pair:
                vars(layer).pop("forward", None)


def _after_the_norm(norm: nn.Module, values: Tensor) -> Tensor:
    return norm.act(norm.drop(values)) if isinstance(norm, BatchNormAct2d) else values
