"""What a frozen backbone gave for each image, kept so that a dense head can train without it."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from visgraft.core.batch import Batch
from visgraft.core.console import progress
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.loading.loader import Loader
from visgraft.tasks.evaluate import in_dataset_order, of_all_ranks, unpadded
from visgraft.training.activations import MOST_BYTES, Activations
from visgraft.training.ladder.models import Built


class CachedMaps:
    """For the model's `encode`. Whether an image is cached changes the result, so the bound is the same everywhere."""

    def __init__(self, built: Built, world: World) -> None:
        self._built, self._world = built, world
        with torch.no_grad():
            maps = self._encode(built.objective.training_framing.example(world.device))
        self._shapes = [each.shape[1:] for each in _channels_last(maps)]
        self._example = _as_rows(maps)
        self._rows: Activations | None = None

    @property
    def most_images(self) -> int:
        return max(MOST_BYTES // (2 * self._example.numel()), 1)

    @property
    def is_filled(self) -> bool:
        return self._rows is not None

    def close(self) -> None:
        if self._rows:
            self._rows.close()

    @torch.no_grad()
    def fill(self, loader: Loader, memory: int, after_batch: Callable[[], None] = lambda: None) -> Tensor:
        """From an unshuffled loader. Returns a short description of each image, to tell near-copies by."""
        world, built, described = self._world, self._built, []
        self._rows = Activations(len(loader.dataset), self._example, memory)
        with world.autocast(), quick_products(world.device), progress("Running the backbone", len(loader)) as advance:
            for indices, batch in zip(loader.sampler.batches(0), loader.epoch(0), strict=True):
                batch = batch.to(world.device, non_blocking=True)
                # Padding would change the features, and a CPU is fastest on what fits its caches.
                singly = built.objective.framing.pads or world.device.type == "cpu" or not len(batch)
                parts = [unpadded(batch, at) for at in range(len(batch))] if singly else [batch]
                maps = [torch.cat(each) for each in zip(*(self._encode(part.images) for part in parts), strict=True)]
                self._rows.put(indices, [_as_rows(maps)] if maps else [], world)
                if maps:
                    means = _channels_last(maps)[0].flatten(1, -2).float().mean(dim=1)
                    described.append((indices, {"means": means.cpu().numpy()}))
                after_batch()
                advance()
        return torch.from_numpy(in_dataset_order(of_all_ranks(described, world))["means"])

    def take(self, indices: NDArray[np.intp]) -> list[Tensor]:
        assert self._rows is not None
        rows = self._rows.take(indices)
        rows = rows.float() if self._world.precision == "fp32" else rows
        parts = rows.split([shape.numel() for shape in self._shapes], dim=1)
        maps = (part.contiguous().view(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True))
        return [each.permute(0, 3, 1, 2) if each.ndim == 4 else each for each in maps]

    def _encode(self, images: Tensor) -> list[Tensor]:
        model: Any = self._built.model
        return model.eval().encode(images)


class CachedLoader:
    """Gives the batches of `loader` their features. `indices` says where the cache has each of its images."""

    def __init__(self, loader: Loader, cache: CachedMaps, indices: NDArray[np.intp]) -> None:
        self.sampler = loader.sampler
        self.dataset: Dataset = loader.dataset
        self._loader, self._cache, self._indices = loader, cache, indices

    def __len__(self) -> int:
        return len(self._loader)

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        with closing(self._loader.epoch(epoch, start)) as batches:
            for places, batch in zip(self.sampler.batches(epoch, start), batches, strict=True):
                yield replace(batch, features=self._cache.take(self._indices[places]))


def _channels_last(maps: Sequence[Tensor]) -> list[Tensor]:
    return [each.permute(0, 2, 3, 1) if each.ndim == 4 else each for each in maps]


def _as_rows(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten(1).bfloat16() for each in _channels_last(maps)], dim=1)
