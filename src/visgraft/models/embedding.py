"""One row of features for each image, from a model of any kind."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from visgraft.core.errors import ModelError
from visgraft.models.dense.neck import DenseModel
from visgraft.models.head import find_head
from visgraft.models.outputs import scores_of

# While its context lasts, each pass of the model adds its (images, features) to the list.
Recorder = Callable[[], AbstractContextManager[list[Tensor]]]


def embedder(model: Any, example: Tensor, has_classes: bool) -> Callable[[Tensor], Tensor]:
    """What the head reads of the model's last stage."""
    if not has_classes:
        return lambda images: as_rows(scores_of(model(images)))
    if isinstance(model, DenseModel):
        size = getattr(model, "tile", None)
        return lambda images: as_rows(model.encode(_shrunk(images, size))[-1])
    if hasattr(model, "normalisers") and not hasattr(model, "recording"):
        return lambda images: as_rows(model.model(pixel_values=images).last_hidden_state)
    return partial(_recorded, recorder(model, example), model)


def recorder(model: Any, example: Tensor) -> Recorder:
    """Of what the head reads, for a model that gives a row of scores. An exported file brings its own."""
    if hasattr(model, "recording"):
        return model.recording
    if (head := find_head(model, example=example)) is None:
        raise ModelError(f"{type(model).__name__} has no single last layer whose input could serve as its features.")
    return partial(_inputs_of, head)


@contextmanager
def _inputs_of(head: nn.Module) -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []
    thread = threading.get_ident()

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # Several threads may run one model.
            seen.append(as_rows(inputs[0]))

    # It comes before the hook that widens a head, whose other parts have scales of their own.
    with head.register_forward_pre_hook(note, prepend=True):
        yield seen


def _recorded(record: Recorder, model: nn.Module, images: Tensor) -> Tensor:
    with record() as seen:
        model(images)
    return seen[-1]


def _shrunk(images: Tensor, size: tuple[int, int] | None) -> Tensor:
    return images if size is None else nn.functional.interpolate(images, size, mode="bilinear", antialias=True)


def as_rows(values: Tensor) -> Tensor:
    """Maps and tokens are averaged over their places."""
    return (values.mean(dim=(2, 3)) if values.ndim == 4 else values.mean(dim=1) if values.ndim == 3 else values).float()
