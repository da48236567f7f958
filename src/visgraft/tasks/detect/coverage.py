"""Whether a pretrained detector already finds the boxes of a dataset, whatever it calls them."""

import statistics
from importlib.util import find_spec

import torch
from torchvision.ops import box_iou

from visgraft.config.schema import Config
from visgraft.core.console import log, muted
from visgraft.core.errors import WeightsError
from visgraft.core.products import quick_products
from visgraft.core.rng import permutation
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.models.file import read_model
from visgraft.tasks.detect.transformers_recipe import CPU_IMAGE_SIZE
from visgraft.tasks.framing import Framing
from visgraft.tasks.placement import place

PRETRAINED = "hf:facebook/detr-resnet-50"
_IMAGES, _FIRST_IMAGES, _MOST_LOOKED_AT = 16, 4, 1000
_SURE, _OVERLAP = 0.1, 0.5
_ENOUGH, _HOPELESS = 0.65, 0.2


def finds_the_boxes(train: Dataset, settings: Config, device: torch.device) -> bool:
    if not (find_spec("transformers") and find_spec("scipy")):
        log.info("For everyday objects, a pretrained detector may do better: pip install 'visgraft[detect]'")
        return False
    try:
        with muted():
            detector, spec = read_model(PRETRAINED)
    except WeightsError as error:
        log.warning("no pretrained detector was tried: %s", error)
        return False
    side = settings.image_size if isinstance(settings.image_size, int) else CPU_IMAGE_SIZE
    framing = Framing(spec.preprocessing, pads=True, layout=place(detector, device)).at_side(side)
    order = permutation(0, 0, len(train), "coverage")[:_MOST_LOOKED_AT].tolist()
    chosen = [index for index in order if len(train.annotation(index).box_labels)][:_IMAGES]
    shares: list[float] = []
    for batch in Loader(Subset(train, chosen), framing.pipeline(), 1, shuffle=False, workers=0, cache="off").epoch(0):
        assert batch.targets
        with torch.no_grad(), quick_products(device):
            scores, boxes = (each[0].cpu() for each in detector(batch.images.to(device)))
        found = boxes[scores.sum(dim=1) >= _SURE] * batch.sizes[0].flip(0).repeat(2)
        if len(wanted := batch.targets[0]["boxes"]):
            shares.append((box_iou(wanted, found) >= _OVERLAP).any(dim=1).float().mean().item())
        if len(shares) >= _FIRST_IMAGES and statistics.mean(shares) < _HOPELESS:
            break
    share = statistics.mean(shares or [0])
    outcome = "it is given a class head" if share >= _ENOUGH else "our own detector is trained"
    log.info("DETR finds %.0f%% of the boxes in %d training images, so %s.", 100 * share, len(shares), outcome)
    return share >= _ENOUGH
