"""A picture of the first training images, as the model gets them but with the normalisation undone."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from visgraft.augment.declared import build_ops
from visgraft.augment.ops.resize import Resize
from visgraft.augment.ops.scale import Normalize
from visgraft.augment.pipeline import Pipeline
from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.errors import ConfigError
from visgraft.core.files import atomic_path, expanded
from visgraft.core.world import World, setup
from visgraft.data.open import open_splits
from visgraft.loading.loader import Loader
from visgraft.models.build import graft_model
from visgraft.models.spec import ModelSpec
from visgraft.report.draw import draw_boxes
from visgraft.tasks.classify import Classification
from visgraft.training import recipe, recipe_detect

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_DETECTOR_SIDES = (800, 1333)
_SMALLEST_CELL, _LARGEST_CELL = 128, 640
_GAP, _CAPTION_HEIGHT = 6, 18


def write_preview(config: Config, path: Path, count: int) -> int:
    """Draw the first `count` images of a run with these settings, and return how many there were."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"cannot write a picture as {path}. End its name in {', '.join(_FORMATS)}.")
    if config.data.path is None:
        raise ConfigError("there is no data to preview. Give a folder of images, or `demo`.")
    data, seed = config.data, config.seed or 0
    dataset, _ = open_splits(data.path, data.val, val_fraction=data.val_fraction, **data.columns())
    has_boxes = dataset.labels is None
    config = config.model_copy(deep=True)
    world = setup(seed, config.device)
    pipeline = _detector_pipeline(config, world) if has_boxes else _classifier_pipeline(config, world, dataset.classes)
    loader = Loader(dataset, pipeline, min(count, len(dataset)), seed, workers=0, cache="off")
    with closing(loader.epoch(0)) as batches:
        batch = next(batches)
    grid = _grid([_tile(batch, position, dataset.classes) for position in range(len(batch))])
    with atomic_path(expanded(path)) as partial:
        grid.save(partial, _FORMATS[path.suffix.lower()])
    return len(batch)


def _classifier_pipeline(config: Config, world: World, classes: list[str]) -> Pipeline:
    recipe.resolve_model(config, world, has_own_weights=False)
    assert config.model.name is not None
    grafted = graft_model(
        config.model.name, weights=False, num_classes=len(classes), image_size=config.image_size,
        options=config.model.options,
    )  # fmt: skip
    task = Classification(ModelSpec(model=grafted.name, classes=classes, preprocessing=grafted.preprocessing))
    ops = build_ops(["default"] if config.augment is None else config.augment, task.op_defaults())
    mean, std = np.array(grafted.preprocessing.mean), np.array(grafted.preprocessing.std)
    return Pipeline([*task.training_pipeline(ops).ops, Normalize(-mean / std, 1 / (255 * std))])


def _detector_pipeline(config: Config, world: World) -> Pipeline:
    """Framed as DETR frames images, which spares fetching the detector."""
    recipe_detect.resolve_model(config, world)
    shorter, longer = _DETECTOR_SIDES
    size = config.image_size or shorter
    max_size = round(size * longer / shorter)
    ops = build_ops(["flip"] if config.augment is None else config.augment, {"size": size, "max_size": max_size})
    return Pipeline(ops if any(op.resizes for op in ops) else [Resize(size, max_size=max_size), *ops])


def _tile(batch: Batch, position: int, classes: list[str]) -> tuple[Image.Image, str]:
    """One image, without its padding, and its caption."""
    height, width = batch.sizes[position].tolist()
    pixels = batch.images[position, :, :height, :width].round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0).numpy()
    if batch.labels is None:
        assert batch.targets is not None
        target = batch.targets[position]
        names = [classes[label] for label in target["labels"].tolist()]
        return draw_boxes(pixels, target["boxes"].numpy(), names), target.get("text", batch.keys[position])
    label = batch.labels[position]
    if not label.is_floating_point():
        return Image.fromarray(pixels), classes[int(label)]
    shares, chosen = (each.tolist() for each in label.topk(2))
    names = [f"{classes[at]} {share:.0%}" for share, at in zip(shares, chosen, strict=True) if share >= 0.005]
    return Image.fromarray(pixels), ", ".join(names)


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
