"""One row of features for each image, from a model of any kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from visgraft.core.errors import ModelError
from visgraft.models.dense.neck import DenseModel
from visgraft.models.head import find_head
from visgraft.models.outputs import scores_of


def embedder(model: Any, example: Tensor, has_classes: bool) -> Callable[[Tensor], Tensor]:
    """What the head reads of the model's last stage. Maps and tokens are averaged over their places."""
    if not has_classes:
        return lambda images: _pooled(scores_of(model(images)))
    if isinstance(model, DenseModel):
        size = getattr(model, "tile", None)
        return lambda images: _pooled(model.encode(_shrunk(images, size))[-1])
    if hasattr(model, "normalisers"):
        return lambda images: _pooled(model.model(pixel_values=images).last_hidden_state)
    if (head := find_head(model, example=example)) is None:
        raise ModelError(f"{type(model).__name__} has no single last layer whose input could serve as its features.")
    return partial(_input_of, head, model)


def _input_of(head: nn.Module, model: nn.Module, images: Tensor) -> Tensor:
    seen: list[Tensor] = []
    # It comes before the hook that widens a head, whose other parts have scales of their own.
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]), prepend=True):
        model(images)
    return _pooled(seen[-1])


def _shrunk(images: Tensor, size: tuple[int, int] | None) -> Tensor:
    return images if size is None else nn.functional.interpolate(images, size, mode="bilinear", antialias=True)


def _pooled(values: Tensor) -> Tensor:
    return (values.mean(dim=(2, 3)) if values.ndim == 4 else values.mean(dim=1) if values.ndim == 3 else values).float()
