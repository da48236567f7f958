"""From a backbone's maps, of any number, width and stride, to one fine map."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

_COARSE_WIDTH, _PIXEL_WIDTH = 96, 32
# Maps from about this stride on are mixed on one grid, where a wide layer is cheap.
_COARSE_STRIDE = 12
_DROPOUT = 0.1


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """Its norm keeps no statistics, so a step is the same for any split over processes and accumulated parts."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.SiLU())


def resized(values: Tensor, size: Sequence[int]) -> Tensor:
    return values if values.shape[2:] == size else F.interpolate(values, size, mode="bilinear")


class Neck(nn.Module):
    """The backbone says what is there, and thin layers on the pixels say where its edges are. `stride` is 4 or 8."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self._first_coarse = next((at for at, each in enumerate(strides) if each >= _COARSE_STRIDE), 0)
        self.dropout = nn.Dropout2d(_DROPOUT)
        self.lateral = nn.ModuleList(
            block(count, width if at < self._first_coarse else _COARSE_WIDTH, 1) for at, count in enumerate(channels)
        )
        self.context = nn.Sequential(block(_COARSE_WIDTH, _COARSE_WIDTH, 3, 2), block(_COARSE_WIDTH, _COARSE_WIDTH))
        self.coarse = nn.Sequential(block(_COARSE_WIDTH, _COARSE_WIDTH), nn.Conv2d(_COARSE_WIDTH, width, 1))
        self.pixels = nn.Sequential(block(inputs, _PIXEL_WIDTH, 4, 4), block(_PIXEL_WIDTH, width, 3, stride // 4))
        self.fine = block(width, width)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        levels = [layer(self.dropout(each)) for layer, each in zip(self.lateral, maps, strict=True)]
        coarse = _added(*levels[self._first_coarse :])
        coarse = self.coarse(_added(coarse, self.context(coarse)))
        return self.fine(_added(self.pixels(images), coarse, *levels[: self._first_coarse]))


def _added(first: Tensor, *others: Tensor) -> Tensor:
    """At the size of the first."""
    return sum((resized(each, first.shape[2:]) for each in others), first)


class DenseModel(nn.Module):
    """A backbone with a neck. `backbone` gives a list of maps, of which the last three are used."""

    def __init__(self, backbone: Any, inputs: int, width: int, stride: int, prefers_channels_last: bool) -> None:
        super().__init__()
        self.backbone, self.prefers_channels_last = backbone, prefers_channels_last
        count, self._has_one_scale = len(backbone.strides), len(set(backbone.strides)) == 1
        self._levels = spaced_depths(count) if self._has_one_scale else range(count)[-3:]
        channels, strides = ([each[at] for at in self._levels] for each in (backbone.channels, backbone.strides))
        self.neck = Neck(channels, strides, inputs, width, stride)

    def encode(self, images: Tensor) -> list[Tensor]:
        """All that depends on the backbone, which `forward` takes back as `features`."""
        maps = self.backbone(images)
        return [_normalised(maps[at]) if self._has_one_scale else maps[at] for at in self._levels]

    def fine_map(self, images: Tensor, features: Sequence[Tensor] | None) -> Tensor:
        return self.neck(self.encode(images) if features is None else features, images)


def spaced_depths(count: int) -> list[int]:
    """A transformer has one scale, so its middle, its third quarter and its end stand in for three."""
    return list(range(count)) if count <= 3 else sorted({count // 2 - 1, count * 3 // 4 - 1, count - 1})


def _normalised(values: Tensor) -> Tensor:
    """Some tokens of a transformer grow a hundred times as long as the others."""
    return F.layer_norm(values.permute(0, 2, 3, 1), values.shape[1:2]).permute(0, 3, 1, 2)
