"""Folding all that a file has in pieces and the model has whole."""

from collections.abc import Collection

from torch import nn

from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.folding.folded import Folded
from visgraft.weights.folding.lora import fold_adapters
from visgraft.weights.folding.patch_merging import reorder_merged_patches
from visgraft.weights.folding.reparametrised import fold_reparametrised
from visgraft.weights.target import tensors_of


def fold(checkpoint: Checkpoint, model: nn.Module, left_out: Collection[str] = ()) -> Folded:
    """The checkpoint's tensors, as `model` has them. The ones in `left_out` stay as they are."""
    file, own = Folded(checkpoint.tensors), tensors_of(model)
    fold_reparametrised(file, {name: tuple(tensor.shape) for name, tensor in own.items()}, left_out)
    fold_adapters(file, checkpoint.adapter_config, own, left_out)
    reorder_merged_patches(file, model, own)
    return file
