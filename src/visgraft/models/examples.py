"""A few of the user's images as a model takes them, to test a graft on before there is a pipeline."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from visgraft.core.sample import Pixels
from visgraft.models.spec import Preprocessing

Examples = Callable[[], Sequence[Pixels]]


def as_inputs(examples: Examples, preprocessing: Preprocessing) -> Tensor:
    height, width = preprocessing.size
    resized = np.stack([np.asarray(Image.fromarray(each).resize((width, height))) for each in examples()])
    mean, std = (torch.tensor(values).float() for values in (preprocessing.mean, preprocessing.std))
    return ((torch.from_numpy(resized) / 255 - mean) / std).permute(0, 3, 1, 2)
