"""What a run has learnt about when its model can be trusted, as the model file stores it."""

import base64
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from visgraft.core.errors import ModelError


@dataclass(frozen=True)
class Familiar:
    """Where the training images lie among the features that the head reads.

    Attributes:
        centres: Directions of `width` float16 values each, in base64. Each is the mean of several images.
        typical: The median distance of a validation image from the nearest centre.
        limit: From this distance on, an image is unfamiliar.
        blank: So is one whose input has a lower standard deviation than this in every channel.
    """

    centres: str = field(repr=False)
    width: int
    typical: float
    limit: float
    blank: float

    def __post_init__(self) -> None:
        values = np.frombuffer(base64.b64decode(self.centres), "<f2")
        is_whole = self.width > 0 and len(values) and len(values) % self.width == 0 and np.isfinite(values).all()
        if not (is_whole and -1 < self.typical < self.limit < math.inf):
            raise ModelError("familiar must have whole, finite centres, and a limit above the typical distance.")

    @classmethod
    def of(cls, centres: Tensor, typical: float, limit: float, blank: float) -> "Familiar":
        text = base64.b64encode(centres.numpy().astype("<f2").tobytes()).decode()
        return cls(text, centres.shape[1], typical, limit, blank)

    def directions(self) -> Tensor:
        values = np.frombuffer(base64.b64decode(self.centres), "<f2")
        return torch.from_numpy(values.astype(np.float32)).view(-1, self.width)


@dataclass(frozen=True)
class Risks:
    """The error to expect among the images whose confidence reaches each of `thresholds`, which rise.

    Attributes:
        images: The number of validation images that this was measured on, and `gap` their mean confidence
            less their accuracy. The two tell those images from others.
        ece: Their calibration error, with each image left out of the fit of its own confidence.
    """

    thresholds: tuple[float, ...] = field(repr=False)
    errors: tuple[float, ...] = field(repr=False)
    images: int
    gap: float
    ece: float | None = None

    def __post_init__(self) -> None:
        are_shares = all(0 <= each <= 1 for each in (*self.thresholds, *self.errors))
        if not (are_shares and len(self.thresholds) == len(self.errors) > 0):
            raise ModelError("risks must have an error for each threshold, all from 0 to 1.")
