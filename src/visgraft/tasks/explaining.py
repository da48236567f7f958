"""Why a model answered as it did: the image as it saw it, where it looked, and the nearest training images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.console import log
from visgraft.core.errors import DataError, ModelError
from visgraft.core.products import quick_products
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.models.embedding import Recorder, recorder
from visgraft.models.saliency import saliency
from visgraft.report.pictures import Facts, Picture, thumbnail
from visgraft.tasks.presenter import Presenter
from visgraft.tasks.review import with_features
from visgraft.tasks.task import Objective

_NEIGHBOURS, _KEY_LETTERS = 3, 32
_REPORT_SIDE, _GAP = 128, 4
# A backward pass holds every activation, so it takes only this many pixels at once.
_PIXELS_AT_ONCE = 120_000


@dataclass(frozen=True)
class Neighbours:
    """Training `images`, with a row of `features` each."""

    images: Dataset
    features: Tensor

    def nearest(self, features: Tensor) -> list[list[int]]:
        likeness = F.normalize(features.float().cpu(), dim=1) @ F.normalize(self.features.float(), dim=1).T
        return likeness.topk(min(_NEIGHBOURS, len(self.features)), dim=1).indices.tolist()


@dataclass(frozen=True)
class Explanation:
    """`heat` is None for a model without gradients. `nearest` has the key, truth and pixels of training images."""

    seen: Pixels
    heat: np.ndarray | None
    nearest: list[tuple[str, str, Pixels]]

    def panels(self, side: int) -> list[tuple[Image.Image, str]]:
        """Pictures of that height, with their captions."""
        width = min(max(round(side * self.seen.shape[1] / self.seen.shape[0]), 1), 4 * side)
        seen = Image.fromarray(self.seen).resize((width, side), Image.Resampling.BICUBIC)
        panels = [(seen, "as the model saw it")]
        if self.heat is not None:
            heat = Image.fromarray((self.heat * 255).astype(np.uint8)).resize(seen.size, Image.Resampling.BILINEAR)
            glow = ImageOps.colorize(heat, "#001040", "#ffe838", mid="#e03020")
            panels.append((Image.blend(seen.convert("L").convert("RGB"), glow, 0.6), "where it looked"))
        fitted = partial(ImageOps.pad, size=(side, side), color="white")
        for key, truth, pixels in self.nearest:
            panels.append((fitted(Image.fromarray(pixels)), f"nearest: {truth}\n{key[-_KEY_LETTERS:]}"))
        return panels


@dataclass(frozen=True)
class Explainer:
    """A report gets at `most` that many explanations."""

    model: nn.Module
    objective: Objective[Any]
    presenter: Presenter[Any]
    device: torch.device
    neighbours: Neighbours | None = None
    most: int | None = None

    @property
    def has_gradients(self) -> bool:
        """An exported file has none."""
        return next(self.model.parameters(), None) is not None

    def explain(self, images: Dataset, side: int) -> Iterator[Explanation]:
        """Each image in turn. Training images are read for pictures of that `side`."""
        framing, record = self.objective.framing, None
        if self.neighbours:
            with suppress(ModelError):
                record = recorder(self.model, framing.example(self.device))
        at_once = max(_PIXELS_AT_ONCE // int(np.prod(framing.preprocessing.size)), 1)
        for batch in Loader(images, framing.pipeline(), at_once, shuffle=False, workers=0, cache="off").epoch(0):
            mean, std = (torch.tensor(each)[:, None, None] for each in framing.normalisation)
            seen = ((batch.images * std + mean) * 255).round().clamp(0, 255).byte().expand(-1, 3, -1, -1)
            heats, nearest = self._look(batch.to(self.device), record)
            for pixels, heat, indices in zip(seen.permute(0, 2, 3, 1).numpy(), heats, nearest, strict=True):
                yield Explanation(pixels, heat, self._read(indices, side))

    def illustrate(self, images: Dataset, chosen: Sequence[tuple[int, Facts]]) -> list[Picture]:
        """For a report. Where the model cannot be explained, the images are shown plainly."""
        pictures, first = list[Picture](), chosen[: self.most]
        try:
            explanations = self.explain(Subset(images, [index for index, _ in first]), _REPORT_SIDE)
            for (index, facts), each in zip(first, explanations, strict=True):
                gap = np.full((_REPORT_SIDE, _GAP, 3), 255, np.uint8)
                panels = [np.asarray(panel) for panel, _ in each.panels(_REPORT_SIDE)]
                strip = np.hstack([part for panel in panels for part in (gap, panel)][1:])
                nearest = [("nearest", f"{truth} ({key})") for key, truth, _ in each.nearest]
                pictures.append(Picture(strip, images.key(index), [*facts, *nearest]))
        except Exception as error:  # A user's module or dataset can raise anything, and no picture is worth a run.
            if not isinstance(error, DataError):  # The plain picture names the image.
                log.warning("the report cannot show where the model looked: %s", error)
        return pictures + [thumbnail(images, *each) for each in chosen[len(pictures) :]]

    def _look(self, batch: Batch, record: Recorder | None) -> tuple[Sequence[Any], list[list[int]]]:
        nearest: list[list[int]] = [[] for _ in batch.keys]

        def answer(images: Tensor) -> Tensor:
            forward = partial(self.objective.outputs, self.model.eval(), Batch(images, None, batch.keys, batch.sizes))
            if not (record and self.neighbours):
                return self.presenter.answer(forward())
            scores, features = with_features(record, forward)
            nearest[:] = self.neighbours.nearest(features.detach())
            return self.presenter.answer(scores)

        if self.has_gradients:
            heats = saliency(self.model, batch.images, answer, both_ways=self.presenter.probabilities is None)
            return list(heats.numpy()), nearest
        with quick_products(self.device):
            answer(batch.images)
        return [None] * len(batch), nearest

    def _read(self, indices: list[int], side: int) -> list[tuple[str, str, Pixels]]:
        found = []
        for index in indices:
            assert self.neighbours
            images = self.neighbours.images
            with suppress(DataError):  # It may be gone since.
                found.append((images.key(index), self.presenter.truth(images, index), images.image(index, side)))
        return found
