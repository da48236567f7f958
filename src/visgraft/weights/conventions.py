"""How a framework names and lays out its tensors, where that differs from PyTorch."""

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Conventions:
    """The defaults are PyTorch's.

    Attributes:
        transposed: The last segment of the names of linear weights that are stored as (inputs, outputs).
        scopes: Segments that the framework itself puts between a layer's name and its tensors' names.
        spare_class_last: Of 1001 classes, the one that ImageNet lacks is the last, and not the first.
        counters: A regular expression for the names of training state that stands among the weights.
        kernels_last: Keras's and Flax's names hold, and a tensor called `kernel` is (..., inputs, outputs).
        channels_last: A map that is flattened for a linear layer has each pixel's channels together.
        mirrors_transposed: A transposed convolution's kernel may be that of the plain one which computes the same.
        folds_norms: Its exporters merge BatchNorm into the convolution before it.
    """

    transposed: str | None = None
    scopes: tuple[str, ...] = ()
    spare_class_last: bool = False
    counters: str | None = None
    kernels_last: bool = False
    channels_last: bool = False
    mirrors_transposed: bool = False
    folds_norms: bool = False


NNABLA = Conventions(transposed="W", scopes=("affine", "depthwise_conv"))
MINDSPORE = Conventions(
    spare_class_last=True,
    counters=r"scale_sense|loss_scale|updates|global_step|(epoch|step)_num|cur_(epoch|step)_num|lr"
    r"|learning_rate(_group_\d+)?|momentum|beta[12]_power|(current|last_overflow)_iterator_step",
)
KERAS = Conventions(kernels_last=True, channels_last=True)
FLAX = replace(KERAS, mirrors_transposed=True, counters=r"step|(opt_state|chrono|(opt|optimizer)(?!/target/))/.*")
ONNX = Conventions(transposed="kernel", folds_norms=True)


def told_by_names(stated: Conventions, names: Collection[str], model_leaves: Collection[str]) -> Conventions:
    """`stated`, and what the tensors' names add: weights keep their framework's layout when saved in another format.

    `model_leaves` are the last segments of the model's own names.
    """
    if "W" not in model_leaves and any(name.endswith(("/W", "affine.W")) for name in names):
        stated = replace(stated, transposed=NNABLA.transposed, scopes=NNABLA.scopes)
    leaves = {name.replace("/", ".").rpartition(".")[2].removesuffix(":0") for name in names}
    if "kernel" in leaves and "weight" not in leaves and "kernel" not in model_leaves and stated == Conventions():
        stated = FLAX if leaves.isdisjoint(("gamma", "beta", "moving_mean")) else KERAS
    if "moving_variance" in leaves and not stated.kernels_last:
        stated = replace(stated, spare_class_last=True)
    return stated
