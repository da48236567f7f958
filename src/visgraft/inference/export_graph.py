"""A task's graph that also gives what `predict` needs of a model besides its outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from visgraft.inference.onnx_graph import FEATURES, UNRESIZED
from visgraft.models.dense.neck import DenseModel
from visgraft.models.embedding import as_rows
from visgraft.models.head import find_head
from visgraft.models.outputs import scores_of
from visgraft.tasks.presenter import ExportGraph


@contextmanager
def with_inner_values(graph: ExportGraph, model: nn.Module, example: Tensor) -> Iterator[ExportGraph]:
    """Within the block, the `graph` of `model` also gives `FEATURES` and `UNRESIZED`, where it has them.

    Hooks do that, since a wrapper would change the names of the weights.
    """
    seen: dict[str, Any] = {}

    def with_seen(_: nn.Module, inputs: tuple[Tensor, ...], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if FEATURES in names:
            features = as_rows(seen[FEATURES])
            # A detector that sees tiles has the whole images last.
            seen[FEATURES] = features[-inputs[0].shape[0] :] if getattr(model, "tile", None) else features.clone()
        inner = [seen[name] for name in names]
        seen.clear()
        return (*outputs, *inner)

    with ExitStack() as hooks:
        if hook := _hook_for_features(model, example, lambda values: seen.update({FEATURES: values})):
            hooks.enter_context(hook)
        hooks.enter_context(model.register_forward_hook(lambda _, __, own: seen.update({UNRESIZED: scores_of(own)})))
        first = graph.module(example)[0]
        is_resized = first.ndim == 4 and UNRESIZED in seen and seen[UNRESIZED].shape != first.shape
        names = (FEATURES,) * (FEATURES in seen) + (UNRESIZED,) * is_resized
        seen.clear()
        hooks.enter_context(graph.module.register_forward_hook(with_seen))
        yield replace(graph, outputs=graph.outputs + names)


def _hook_for_features(model: Any, example: Tensor, keep: Callable[[Tensor], None]) -> Any:
    """It keeps what `embedder` pools."""
    if isinstance(model, DenseModel):
        return model.neck.register_forward_pre_hook(lambda _, inputs: keep(inputs[0][-1]))
    if hasattr(model, "normalisers"):
        return model.model.register_forward_hook(lambda _, __, output: keep(output.last_hidden_state))
    head = find_head(model, example=example)
    return head and head.register_forward_pre_hook(lambda _, inputs: keep(inputs[0]), prepend=True)
