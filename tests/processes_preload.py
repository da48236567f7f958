"""What the server of `processes` does once. It must start no thread, since a fork has only one."""

import gc
from contextlib import suppress

import numpy as np
import processes  # noqa: F401
import torch.distributed.run  # noqa: F401

import visgraft
import visgraft.cli.app

for name in visgraft.__all__:
    getattr(visgraft, name)
with suppress(ImportError):
    import transformers.models.detr.modeling_detr  # noqa: F401
# This loads the compiled kernels.
for ops in ([], [visgraft.augment.Sharpness()]):  # One for each kernel.
    visgraft.augment.Pipeline(ops)(np.zeros((1, 1, 1, 3), np.uint8))
gc.freeze()
