"""What a segmenter says about an image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.report.draw import draw_class_map, palette
from visgraft.report.markup import Html
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.intervals import resampled
from visgraft.tasks.presenter import DIGITS, ExportGraph, PredictOptions, Presenter, Result, Show
from visgraft.tasks.segment.metrics import mean_overlap
from visgraft.tasks.segment.objective import class_map
from visgraft.tasks.segment.report import segmenter_sections

# In a mask of 8 bits, 255 means unlabelled.
_MOST_IN_A_PALETTE = 255


@dataclass(frozen=True, eq=False)
class Mask:
    """`class_map` is int16, with an index into the model's classes for each pixel of the upright photo.

    `shares` has the share of the pixels of each class that was found, from the largest down.
    """

    path: str
    shares: dict[str, float]
    class_map: NDArray[np.int16] = field(repr=False)

    def as_json(self) -> dict[str, object]:
        height, width = self.class_map.shape
        return {"path": self.path, "width": width, "height": height, "shares": self._rounded()}

    def as_rows(self) -> list[list[object]]:
        return [[self.path, *item] for item in self._rounded().items()]

    def _rounded(self) -> dict[str, float]:
        return {name: round(share, DIGITS) for name, share in self.shares.items()}


class SegmentPresenter(Presenter[Tensor]):
    predict_options = frozenset({"draw", "files"})
    drawn = "mask"

    def results(self, outputs: Tensor, batch: Batch, options: PredictOptions) -> list[Mask]:
        assert batch.targets is not None
        self.require_finite(outputs)
        found = class_map(outputs, batch.targets[0]["original_size"]).cpu().numpy()
        counts = np.bincount(found.ravel())
        largest = (at for at in np.argsort(-counts, kind="stable").tolist() if counts[at])
        return [Mask(batch.keys[0], {self.spec.classes[at]: int(counts[at]) / found.size for at in largest}, found)]

    def columns(self, options: PredictOptions) -> list[str]:
        return ["path", "label", "share"]

    def file(self, result: Result) -> Image.Image:
        assert isinstance(result, Mask)
        if len(self.spec.classes) > _MOST_IN_A_PALETTE:
            return Image.fromarray(result.class_map.astype(np.uint16))
        picture = Image.fromarray(result.class_map.astype(np.uint8))
        picture.putpalette(palette(256).tobytes())
        return picture

    def picture(self, result: Result, pixels: Pixels) -> Image.Image:
        assert isinstance(result, Mask)
        return draw_class_map(pixels, result.class_map, self.spec.classes)

    def tile(self, pixels: Pixels, sample: Batch) -> tuple[Image.Image, str]:
        assert sample.class_maps is not None
        return draw_class_map(pixels, sample.class_maps[0].numpy(), self.spec.classes), sample.keys[0]

    def sections(self, metrics: Metrics, predictions: Arrays, val: Dataset, show: Show) -> dict[str, Html]:
        return segmenter_sections(metrics, predictions, val)

    def bounds(self, metrics: Metrics, predictions: Arrays, val: Dataset) -> tuple[list[float], float]:
        counts, pixels = predictions["counts"], [row["pixels"] for row in metrics["per_class"].values()]
        interval = resampled(
            lambda weights: mean_overlap(np.tensordot(weights, counts, 1)), metrics["miou"], len(val), counts.size
        )
        return interval, max(pixels) / sum(pixels) / len(pixels) if pixels else 0.0

    def beside_truth(self, predictions: Arrays, val: Dataset) -> tuple[list[str], Iterable[Sequence[object]]]:
        right, labelled, _ = predictions["counts"].sum(axis=2).T.tolist()
        return ["miou", "pixel_accuracy", "labelled_pixels"], (
            (round(overlap, DIGITS), round(hits / pixels, DIGITS), pixels) if pixels else ("", "", 0)
            for overlap, hits, pixels in zip(predictions["overlaps"].tolist(), right, labelled, strict=True)
        )

    def exported(self, model: nn.Module) -> ExportGraph:
        words = (
            "Output `logits`: (batch, class, height, width), at the input's size. Resize them bilinearly to the photo; "
            "each pixel's class is that of the largest."
        )
        return ExportGraph(_AtFullSize(model), ("logits",), words)


class _AtFullSize(nn.Module):
    def __init__(self, segmenter: nn.Module) -> None:
        super().__init__()
        self.segmenter = segmenter
        self.train(segmenter.training)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (F.interpolate(self.segmenter(images), images.shape[2:], mode="bilinear"),)
