"""From many candidate boxes to the final ones, in shapes that do not depend on the image."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torchvision.ops import nms

_OVERLAP = 0.55


class Found(NamedTuple):
    """For each image, `boxes` (count, 4) in shares of it, and the `scores` and `labels` of as many."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def likeliest(self, count: int) -> Self:
        scores, order = self.scores.topk(min(count, self.scores.shape[1]), dim=1)
        return type(self)(boxes_at(self.boxes, order), scores, self.labels.gather(1, order))


def boxes_at(boxes: Tensor, places: Tensor) -> Tensor:
    """`take_along_dim` would fix the batch size of an export."""
    return boxes.gather(1, places[..., None].expand(-1, -1, 4))


def suppressed(found: Found) -> Found:
    """A box that overlaps a likelier one of its class gets a score of 0."""
    # Boxes lie within 0..1, so on these diagonal places no two classes meet.
    apart = found.boxes + 2.0 * torch.stack([found.labels % 32, found.labels // 32] * 2, dim=2)
    is_kept = torch.zeros_like(found.scores)
    if torch.onnx.is_in_onnx_export():
        most, overlap = torch.tensor([found.scores.shape[1]]), torch.tensor([_OVERLAP])
        # Only a length that depends on the data keeps onnxruntime from giving two such results one buffer.
        unknown = found.scores.nonzero().shape[0]
        rows = torch.onnx.ops.symbolic(
            "::NonMaxSuppression", (apart, found.scores[:, None], most, overlap), dtype=torch.int64,
            shape=(unknown, 3),
        )  # fmt: skip
        is_kept = is_kept.index_put((rows[:, 0], rows[:, 2]), is_kept.new_ones(()))
    else:
        for position, (boxes, scores) in enumerate(zip(apart, found.scores, strict=True)):
            is_kept[position, nms(boxes, scores, _OVERLAP)] = 1
    return found._replace(scores=found.scores * is_kept)
