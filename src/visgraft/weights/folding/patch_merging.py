"""OpenMMLab's Swin merges four patches with `nn.Unfold`, which orders their values unlike every other Swin.

Its names tell it: the attention is inside a `w_msa`. A file's metadata does not, since Swin's authors also trained
their own code with OpenMMLab's tools.
"""

from collections.abc import Collection

from torch import nn

from visgraft.weights.folding.folded import Folded
from visgraft.weights.steps import step


def reorder_merged_patches(file: Folded, model: nn.Module, model_names: Collection[str]) -> None:
    """Channel by channel and then row by row on the one side, and column by column and then channels on the other."""
    theirs, ours = (any(".w_msa." in name for name in names) for names in (file, model_names))
    if theirs == ours or (theirs and any(isinstance(module, nn.Unfold) for module in model.modules())):
        return
    for name in [name for name in file if name.endswith(".reduction.weight")]:
        if len(file.shape(name)) != 2 or (inputs := file.shape(name)[1]) % 4:
            continue
        axes = (inputs // 4, 2, 2) if theirs else (2, 2, inputs // 4)
        owner = name.removesuffix("reduction.weight")
        for each in (name, f"{owner}norm.weight", f"{owner}norm.bias"):
            if each in file and (shape := file.shape(each))[-1:] == (inputs,):
                apart = step("reshape", shape[0] if each == name else 1, *axes)
                file.fold(each, [each], apart, "permute 0 3 2 1", step("reshape", *shape))
        file.notes["merged patches are reordered: OpenMMLab's Swin lists their values in another order"] = None
