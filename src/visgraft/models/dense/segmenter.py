"""A semantic segmenter on any backbone.

    logits = module(images)

`images` is float (count, 3, height, width). `logits` is (count, classes, height / 4, width / 4): resize them bilinearly
to the photo, and each pixel's class is that of the largest.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from visgraft.models.dense.neck import DenseModel

STRIDE = 4
# The last layer must be wide enough to tell many classes apart.
_WIDTH, _WIDTH_FOR_MANY, _MANY = 32, 64, 24


class Segmenter(DenseModel):
    def __init__(self, backbone: Any, classes: int, inputs: int, prefers_channels_last: bool) -> None:
        width = _WIDTH if classes < _MANY else _WIDTH_FOR_MANY
        super().__init__(backbone, inputs, width, STRIDE, prefers_channels_last)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor, features: Sequence[Tensor] | None = None) -> Tensor:
        return self.head(self.fine_map(images, features)).float()
