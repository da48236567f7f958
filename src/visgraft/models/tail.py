"""The last stages of any model, run alone on what the stages before them gave."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from visgraft.models.head import find_head
from visgraft.models.outputs import scores_of
from visgraft.models.stages import stage_layers
from visgraft.models.trial import run_without_effect


class Tail(nn.Module):
    """Takes the input of stage `first`, and gives the model's output.

    The model's own `forward` runs on one blank image, for which the earlier stages give a remembered result, and the
    real activations take its place at that stage. So nothing needs to be known of how the model joins its parts.
    """

    def __init__(self, model: nn.Module, first: int, blank: Tensor) -> None:
        super().__init__()
        layers = stage_layers(model)
        self.model, self._blank = model, blank
        self._entry = (layers[first][0],)  # In a tuple, or it would count as a child a second time.
        self._remembered: dict[nn.Module, object] = {}
        with ExitStack() as hooks:
            for layer in (layer for stage in layers[:first] for layer in stage):
                hooks.enter_context(layer.register_forward_hook(self._remember))
            run_without_effect(model, blank)

    def forward(self, activations: Tensor) -> object:
        def swap(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return activations.to(inputs[0].dtype), *inputs[1:]

        try:
            for layer, output in self._remembered.items():
                vars(layer)["forward"] = partial(_constant, output)
            with self._entry[0].register_forward_pre_hook(swap):
                return self.model(self._blank)
        finally:
            for layer in self._remembered:
                del vars(layer)["forward"]

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collects what the tail would take, while the whole model runs."""
        seen: list[Tensor] = []
        with self._entry[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone())):
            yield seen

    def _remember(self, layer: nn.Module, _: object, output: object) -> None:
        self._remembered[layer] = output


def find_tail(model: nn.Module, first: int, example: Tensor) -> tuple[Tail, Tensor] | None:
    """The tail and its input for the one image of `example`. None if it gives other results than the whole model."""
    images = torch.cat([example.flip(-1), example.flip(-2) / 2, -example])
    try:
        tail = Tail(model, first, example)
        with tail.recording() as seen:
            expected = _features(model, model, images)
        (activations,) = seen
        found = _features(tail, model, activations)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model that has counted its images before that stage fails in any way.
        return None
    is_same = len(activations) == len(images) and _agree(found, expected)
    return (tail, activations[:1]) if is_same else None


def _features(module: nn.Module, model: nn.Module, inputs: Tensor) -> Tensor:
    """What the head of `model` takes as `module` runs. Scores tell less: a new head may be all zeros."""
    head, seen = find_head(model), []
    with nullcontext() if head is None else head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        scores = scores_of(run_without_effect(module, inputs))
    return seen[-1] if seen else scores


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() < 1e-3 * expected.abs().max())


def _constant(value: object, *_: object, **__: object) -> object:
    return value
