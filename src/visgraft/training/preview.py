"""A picture of the first training images, as the model gets them but with the normalisation undone."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from visgraft.augment.ops.scale import Normalize
from visgraft.augment.pipeline import Pipeline
from visgraft.config.request import Request
from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError
from visgraft.core.outputs import Output
from visgraft.core.sample import Pixels
from visgraft.core.world import setup
from visgraft.data.open import open_splits
from visgraft.loading.loader import Loader
from visgraft.models.spec import ModelSpec
from visgraft.tasks.evaluate import unpadded
from visgraft.tasks.framing import Framing
from visgraft.tasks.table import task_named

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SMALLEST_CELL, _LARGEST_CELL = 128, 640
_GAP, _CAPTION_HEIGHT = 6, 18


def write_preview(request: Request, path: Path, count: int, *, overwrite: bool = False) -> int:
    """Draw the first `count` images of a run with these settings, and return how many there were."""
    settings, data = request.settings, request.settings.data
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"cannot write a picture as {path}. End its name in {', '.join(_FORMATS)}.")
    if data.path is None:
        raise ConfigError("there is no data to preview. Give a folder of images, or `demo`.")
    dataset, val = open_splits(
        data.path, data.val, task=settings.task, val_fraction=data.val_fraction, check=False, **data.columns()
    )
    output = Output(
        path, "data preview", inputs=chain(dataset.paths(), val.paths() if val else ()), overwrite=overwrite
    )
    task, seed = task_named(dataset.task), settings.seed or 0
    request = request.with_defaults({"task": task.name})
    request = task.recipe.choose_model(request, dataset, setup(seed, settings.device), has_own_weights=True)
    settings, (dataset, preprocessing) = request.settings, task.recipe.training_view(request, dataset)
    framing = Framing(preprocessing, preprocessing.keeps_shape, channels=len(preprocessing.mean))
    augment = task.recipe.default_augment(preprocessing) if settings.augment is None else settings.augment
    ops = framing.pipeline(augment).ops
    mean, std = map(np.array, framing.normalisation)
    pipeline = Pipeline([*ops, Normalize(-mean / std, 1 / (255 * std))])

    loader = Loader(dataset, pipeline, min(count, len(dataset)), seed, workers=0, cache="off", pad=framing.pads)
    with closing(loader.epoch(0)) as batches:
        batch = next(batches)
    presenter = task.presenter(ModelSpec(model=str(settings.model.name), task=task.name, classes=dataset.classes))
    samples = (unpadded(batch, position) for position in range(len(batch)))
    grid = _grid([presenter.tile(_pixels(sample), sample) for sample in samples])
    output.write_picture(grid, _FORMATS[path.suffix.lower()])
    return len(batch)


def _pixels(sample: Batch) -> Pixels:
    return sample.images[0].round().clamp(0, 255).to(torch.uint8).expand(3, -1, -1).permute(1, 2, 0).numpy()


def _grid(tiles: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    longest = max(max(picture.size) for picture, _ in tiles)
    # Small inputs grow by a whole factor, unsmoothed, so that they show the pixels that they really have.
    zoom = _LARGEST_CELL / longest if longest > _LARGEST_CELL else math.ceil(_SMALLEST_CELL / longest)
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS
    pictures = [
        picture.resize((math.ceil(picture.width * zoom), math.ceil(picture.height * zoom)), resampling)
        for picture, _ in tiles
    ]
    width = max(picture.width for picture in pictures)
    height = max(picture.height for picture in pictures) + _CAPTION_HEIGHT
    columns = math.ceil(math.sqrt(len(tiles)))
    rows = math.ceil(len(tiles) / columns)
    grid = Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP), "white")
    font = ImageFont.load_default(13)
    for position, (picture, (_, caption)) in enumerate(zip(pictures, tiles, strict=True)):
        cell = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(cell).text((0, 1), " ".join(caption[:200].split()), "black", font)
        cell.paste(picture, (0, _CAPTION_HEIGHT))
        row, column = divmod(position, columns)
        grid.paste(cell, (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP)))
    return grid
