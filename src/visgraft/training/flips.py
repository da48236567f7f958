"""Keeps a horizontal flip among the default ops only if the training images allow it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.config.request import Request
from visgraft.core.console import log
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.loading.loader import Loader
from visgraft.models.build import Graft
from visgraft.tasks.evaluate import in_dataset_order, of_all_ranks, truth_rows, unpadded_batches
from visgraft.tasks.mirror import handedness
from visgraft.tasks.task import Objective
from visgraft.training.assemble import prepared, spec_of
from visgraft.training.head_fit import groups_of, manageable_part
from visgraft.training.inputs import Inputs

FLIP = {"name": "HorizontalFlip"}
_FEWEST_IMAGES, _IMAGES_A_CLASS, _MOST_IMAGES = 96, 5, 2000
_THUMBNAIL, _THUMBNAILS_A_CLASS = 16, 24
# In standard errors. It is low, since a flip that is wrongly left out costs little.
_CLEAR = 2.5


def with_tested_flip(request: Request, grafted: Graft, inputs: Inputs, world: World) -> Request:
    """For a new run of one schedule. A ladder tests the flip only if it comes to a stage that would use it."""
    config = request.settings
    if "augment" in request.given or not config.epochs or inputs.task.is_dense or FLIP not in (config.augment or ()):
        return request
    objective = prepared(spec_of(grafted, inputs), grafted.module, config, inputs, world)
    if allows_a_flip(grafted.module, objective, inputs.train, world, config.workers):
        return request
    return request.with_defaults({"augment": [op for op in config.augment or () if op != FLIP]})


def allows_a_flip(
    model: nn.Module, objective: Objective[Any], train: Dataset, world: World, workers: int | None
) -> bool:
    """`model` is on the device. All ranks get the same answer."""
    head = objective.head(model.eval(), objective.framing.example(world.device))

    def differs(view: Callable[[Tensor], Tensor], images_a_class: int) -> bool:
        count = min(max(_FEWEST_IMAGES, images_a_class * len(train.classes)), _MOST_IMAGES)
        some = manageable_part(train, world.seed, count, covers=False)
        loader = Loader(
            some, objective.framing.pipeline(), 8 * world.size, shuffle=False, workers=workers, cache="off",
            rank=world.rank, world_size=world.size,
        )  # fmt: skip
        return _evidence(view, loader, world) >= _CLEAR

    # Features that were trained with flips hardly tell left from right, and pixels do. They also cost far less.
    if differs(_thumbnails, _THUMBNAILS_A_CLASS) or (head and differs(lambda x: head.run(x)[0], _IMAGES_A_CLASS)):
        log.info("Left and right differ within these classes, so training does not flip the images.")
        return False
    return True


def _thumbnails(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images.float().cpu(), _THUMBNAIL).flatten(1)


def _evidence(view: Callable[[Tensor], Tensor], loader: Loader, world: World) -> float:
    own = []
    with world.autocast(), quick_products(world.device):
        for indices, batch in unpadded_batches(loader, world.device, "Testing a flip"):
            pairs = torch.stack([view(batch.images), view(batch.images.flip(-1))], dim=1)
            own.append((indices, {"pairs": pairs.float().cpu().nan_to_num(0, 0, 0).numpy()}))
    parts = of_all_ranks(own, world)

    def measure() -> float:
        plain, mirrored = torch.from_numpy(in_dataset_order(parts)["pairs"]).unbind(1)
        truth = truth_rows(loader.dataset)
        # Groups of images that face one way would leave only the pairs that disagree, and so hide the evidence.
        return handedness(plain, mirrored, torch.as_tensor(truth), groups_of([plain + mirrored], truth, world))

    return world.on_main(measure)
