"""Ops made of other ops, or of a user's own function."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from visgraft.augment.ops.base import Draws, Op, source_side, write_ops
from visgraft.augment.ops.options import probability
from visgraft.augment.params import Params
from visgraft.core.errors import PipelineError
from visgraft.core.sample import Pixels


class _Nesting(Op):
    """Has the properties of the ops that it holds."""

    @abstractmethod
    def _branches(self) -> tuple[tuple[Op, ...], ...]:
        """The lists of ops, of which each image goes through one."""

    @property
    def resizes(self) -> bool:
        return any(op.resizes for ops in self._branches() for op in ops)

    @property
    def crops(self) -> bool:
        return all(any(op.crops for op in ops) for ops in self._branches())

    @property
    def scales(self) -> bool:
        return any(op.scales for ops in self._branches() for op in ops)

    @property
    def erases(self) -> bool:
        return any(op.erases for ops in self._branches() for op in ops)


class RandomApply(_Nesting):
    """Apply all of `ops` with probability `p`, and else none."""

    def __init__(self, ops: Any, p: float = 0.5) -> None:
        self.ops = as_ops(ops)
        self.p = probability(self, p)

    def write(self, params: Params, draws: Draws) -> None:
        with params.only(draws.uniform()[:, 0] < self.p):
            write_ops(self.ops, params, draws)

    def source_side(self) -> float | None:
        return None if source_side(self.ops) is None else math.inf

    def _branches(self) -> tuple[tuple[Op, ...], ...]:
        return (self.ops,) if self.p == 1 else (self.ops, ())


class RandomChoice(_Nesting):
    """Apply one of `choices`, each as likely as the others. A choice is an op or a list of ops."""

    def __init__(self, choices: Iterable[Any]) -> None:
        self.choices = tuple(map(as_ops, choices)) if isinstance(choices, Iterable) else ()
        if not self.choices:
            raise PipelineError(f"RandomChoice needs a list of at least one choice, not {choices!r}.")

    def write(self, params: Params, draws: Draws) -> None:
        taken = (draws.uniform()[:, 0] * len(self.choices)).astype(int)
        for position, ops in enumerate(self.choices):
            with params.only(taken == position):
                write_ops(ops, params, draws.child(str(position)))

    def _branches(self) -> tuple[tuple[Op, ...], ...]:
        return self.choices


class Call(Op):
    """A plain function in a pipeline. It takes a uint8 HWC array and returns one of the same shape.

    If it has a parameter `rng`, it gets a NumPy generator keyed like every other draw. Boxes stay where they are.
    It may be called from several threads at once.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            self._takes_rng = "rng" in inspect.signature(function).parameters
        except ValueError:  # Compiled functions may state no signature.
            self._takes_rng = False

    def write(self, params: Params, draws: Draws) -> None:
        seeds = (draws.uniform()[:, 0] * 2**53).astype(np.int64)

        def call(sample: int, pixels: Pixels) -> Pixels:
            options = {"rng": np.random.default_rng(seeds[sample])} if self._takes_rng else {}
            returned = self.function(pixels, **options)
            result = np.asarray(returned)
            if result.dtype != np.uint8 or result.shape != pixels.shape:
                raise PipelineError(
                    f"{getattr(self.function, '__name__', self.function)} got uint8 pixels of the shape {pixels.shape} "
                    f"and returned {type(returned).__name__} of {result.dtype} {result.shape}. Return the same type "
                    "and shape, and leave sizes and scales to the ops."
                )
            return result

        params.add_call(call)


def as_ops(given: Any) -> tuple[Op, ...]:
    """One op or function, or a list of them."""
    return tuple(map(_as_op, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]))


def _as_op(given: Any) -> Op:
    if isinstance(given, Op):
        return given
    # torchvision's transforms are modules, and would pass an array through unchanged without a word.
    if callable(given) and not isinstance(given, type | torch.nn.Module):
        return Call(given)
    raise PipelineError(
        f"{given!r} is not an op. Use one of visgraft.augment, such as HorizontalFlip(), or a function of an array."
    )
