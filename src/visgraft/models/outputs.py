"""The scores among whatever a model returns."""

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from visgraft.core.batch import map_tensors
from visgraft.models.output_scale import OutputScale


def scores_of(output: Any) -> Any:
    """Some models add auxiliary outputs, and some wrap their scores in an object or a dict."""
    if isinstance(output, tuple | list):
        return output[0]
    if isinstance(output, Mapping):  # torchvision's segmenters say "out".
        return output.get("logits", output.get("out", output))
    return getattr(output, "logits", output)


def with_scores(output: Any, scores: Any) -> Any:
    """`output` in float32, with other `scores`. Just those, unless it is a dict, a tuple or a list."""
    if not isinstance(output, MutableMapping | tuple | list):
        return scores
    own = scores_of(output)
    return map_tensors(
        output, lambda each: scores if each is own else each.float() if each.is_floating_point() else each
    )


class ScoresAlone(nn.Module):
    """A model without its wrappers and auxiliary outputs, as an exporter needs it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor]:
        scores = scores_of(self.model(images))
        return (scores if scores.ndim > 1 else scores.reshape(images.shape[0], -1),)


def give_units(model: nn.Module, scale: OutputScale | None) -> None:
    """Make `model` give calibrated scores, or the user's units. A hook leaves the names of its tensors as they are."""
    if scale is not None:
        model.register_forward_hook(partial(_in_units, scale))


def _in_units(scale: OutputScale, model: nn.Module, inputs: object, output: object) -> Any:
    return with_scores(output, scale.restore(scores_of(output)))
