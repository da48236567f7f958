"""A second look at a box: each edge moves by what the fine map shows where it lies."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH, _HIDDEN = 32, 64
# An edge is looked at, and moves, in steps of this share of the box and this many pixels more.
_STEP_SHARE, _STEP_PIXELS = 0.1, 3.0
_STEPS_ACROSS, _SHARES_ALONG = 3, (0.3, 0.7)


class Edges(nn.Module):
    """The point that gave a box is too far from its edges to see them well. All four share their weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(width, _WIDTH, 1)
        self.hidden = nn.Linear(_STEPS_ACROSS * _WIDTH, _HIDDEN, bias=False)
        self.side = nn.Parameter(torch.zeros(4 * _HIDDEN))
        self.move = nn.Parameter(torch.zeros(_HIDDEN))

    def forward(self, narrowed: Tensor, boxes: Tensor, owners: Tensor, size: tuple[int, int]) -> Tensor:
        """`narrowed` is from `narrow`. `boxes` is (count, 4) in the pixels of `size`, in the images `owners`."""
        near, sides = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        step = sides * _STEP_SHARE + _STEP_PIXELS
        outward = torch.cat([-step, step], dim=1)
        offsets = torch.arange(_STEPS_ACROSS, device=boxes.device) - _STEPS_ACROSS // 2
        across = (boxes[..., None] + outward[..., None] * offsets).view(-1, 2, 2, _STEPS_ACROSS, 1)
        along = torch.stack([near + sides * share for share in _SHARES_ALONG], dim=2)[:, None, :, None]
        # Each is (count, near or far edge, step across, place along).
        x_of_upright, y_of_upright, x_of_level, y_of_level = torch.broadcast_tensors(
            across[:, :, 0], along[:, :, 1], along[:, :, 0], across[:, :, 1]
        )
        x, y = torch.stack([x_of_upright, x_of_level], dim=2), torch.stack([y_of_upright, y_of_level], dim=2)
        seen = sampled(narrowed, owners.view(-1, 1, 1, 1, 1), x / size[1], y / size[0]).mean(dim=4)
        hidden = F.silu(self.hidden(seen.flatten(1, 2).flatten(2)) + self.side.view(4, -1))
        return boxes + outward * (hidden @ self.move)


def sampled(maps: Tensor, owners: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The channels at shares `x` and `y` of the images `owners`. `grid_sample` has no repeatable gradient on CUDA."""
    channels, height, width = maps.shape[1:]
    cells, weights = [], []
    for row, row_weight in _neighbours(y, height):
        for column, column_weight in _neighbours(x, width):
            cells.append((owners * height + row) * width + column)
            weights.append(row_weight * column_weight)
    values = maps.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, torch.stack(cells).flatten())
    return (values.view(4, *x.shape, channels) * torch.stack(weights)[..., None]).sum(dim=0)


def _neighbours(shares: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """The two cells around each place, with their weights. There is nothing outside the map."""
    places = shares.nan_to_num() * count - 0.5
    cells = places.floor(), places.floor() + 1
    return [(at.clamp(0, count - 1).long(), (1 - (places - at).abs()) * ((at >= 0) & (at < count))) for at in cells]
