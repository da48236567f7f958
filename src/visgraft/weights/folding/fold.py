"""Folding all that a file has in pieces and the model has whole."""

from collections.abc import Collection, Mapping

from torch import Tensor

from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.folding.folded import Folded
from visgraft.weights.folding.lora import fold_adapters
from visgraft.weights.folding.reparametrised import fold_reparametrised


def fold(checkpoint: Checkpoint, model: Mapping[str, Tensor], left_out: Collection[str] = ()) -> Folded:
    """The checkpoint's tensors, for a model that has those in `model`. The ones in `left_out` stay as they are."""
    file = Folded(checkpoint.tensors)
    fold_reparametrised(file, {name: tuple(tensor.shape) for name, tensor in model.items()}, left_out)
    fold_adapters(file, checkpoint.adapter_config, model, left_out)
    return file
