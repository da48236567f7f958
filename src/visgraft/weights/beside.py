"""A head that a training script saved in a state dict of its own, beside the backbone's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.matching.heads import is_head_name
from visgraft.weights.matching.refusal import Refusal


def needless_beside(
    checkpoint: Checkpoint,
    model: Mapping[str, Tensor],
    renamed: Collection[str],
    skipped: Collection[str],
    picks_rows: bool,
) -> set[str]:
    """The tensors of those state dicts that have no layer which the model needs and the chosen one lacks."""
    groups = defaultdict(list)
    for name in checkpoint.beside:
        groups[name.partition(".")[0]].append(name)
    if not groups:
        return set()
    chosen = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in checkpoint.beside}
    lacking = Counter(map(_size, model.values())) - Counter(map(_size, chosen.values()))
    last = next((name for name in reversed(list(model)) if model[name].ndim > 1), None)
    needless = set()
    for key, names in groups.items():
        matrices = [
            checkpoint.beside[name] for name in names if checkpoint.beside[name].ndim > 1 and name not in skipped
        ]
        is_head = is_head_name((key,))
        if any(name in renamed for name in names) or any(_size(each) in lacking for each in matrices):
            continue
        if is_head and picks_rows:
            continue
        needless.update(names)
        if is_head and last and len(matrices) == 1 and matrices[0].shape == model[last].shape:
            rivals = [name for name, tensor in chosen.items() if tensor.shape == matrices[0].shape]
            if rivals and not any(torch.equal(chosen[name].cpu(), matrices[0].cpu()) for name in rivals):
                rival, head = rivals[-1].rpartition(".")[0], last.rpartition(".")[0]
                raise Refusal(
                    f"{rival} and {key} in the file could each be the model's head",
                    f"For {rival} pass skip={[key]}. For {key}, rename it to {head!r} and {rival} to 'aux'.",
                )
    return needless


def _size(tensor: Tensor) -> tuple[int, ...]:
    return tuple(size for size in tensor.shape if size != 1)
