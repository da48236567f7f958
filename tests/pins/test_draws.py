"""Every random choice is keyed on a purpose's name. A changed draw would make a continued run another run."""

import json

import numpy as np
import pytest
import torch
from pin_support import pixels
from ranks import finish_ranks, start_ranks
from torch import nn

import visgraft
from visgraft import augment

ASPECTS = [1 + number % 5 / 50 for number in range(23)]


@pytest.mark.parametrize("aspects", [None, ASPECTS], ids=["plain", "by aspect"])
@pytest.mark.parametrize("drop_last", [False, True], ids=["all", "drop_last"])
def test_the_order_of_samples(pinned, aspects, drop_last):
    sampler, found = visgraft.Sampler(23, 4, seed=5, drop_last=drop_last, aspects=aspects), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        found.append(list(sampler))
    assert found == pinned(found)


def test_the_part_of_a_rank(pinned):
    found = list(visgraft.Sampler(23, 6, seed=2**62, rank=1, world_size=3))
    assert found == pinned(found)


def roll(image, rng):
    return np.roll(image, rng.integers(len(image)), axis=0)


RANDOM_OPS = {
    "AutoContrast": augment.AutoContrast(0.5),
    "ColorJitter": augment.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "CutMix": augment.CutMix(p=0.9, num_classes=8),
    "CutOut": augment.CutOut(9, 2),
    "Equalize": augment.Equalize(0.5),
    "GaussianBlur": augment.GaussianBlur(7, (0.1, 3), 0.7),
    "Grayscale": augment.Grayscale(0.5),
    "HorizontalFlip": augment.HorizontalFlip(),
    "MixUp": augment.MixUp(p=0.9, num_classes=8),
    "Mosaic": augment.Mosaic(0.9, num_classes=8),
    "Posterize": augment.Posterize(2, 0.5),
    "RandAugment": augment.RandAugment(interpolation="bilinear"),
    "RandomAffine": augment.RandomAffine(20, (0.2, 0.2), (0.8, 1.2), 10, "bilinear"),
    "RandomApply": augment.RandomApply([augment.HorizontalFlip(), augment.VerticalFlip()], 0.7),
    "RandomChoice": augment.RandomChoice([augment.HorizontalFlip(), augment.CutOut(12), augment.Solarize()]),
    "RandomCrop": augment.RandomCrop(16, 3),
    "RandomErasing": augment.RandomErasing(0.7),
    "RandomErasing with noise": [
        augment.Normalize(0, 1),
        augment.RandomErasing(1, value="random"),
        augment.Rescale(255),
    ],
    "RandomResize": augment.RandomResize([12, 16, 20, 30]),
    "RandomResizedCrop": augment.RandomResizedCrop(16),
    "RandomRotation": augment.RandomRotation(40, "bilinear"),
    "RandomSizeCrop": augment.RandomSizeCrop(8, 24),
    "Sharpness": augment.Sharpness((0, 8)),
    "Solarize": augment.Solarize(100, 0.5),
    "TrivialAugment": augment.TrivialAugment(interpolation="bilinear"),
    "VerticalFlip": augment.VerticalFlip(),
    "a function": roll,
    "one op twice": [augment.CutOut(6), augment.HorizontalFlip(), augment.CutOut(10)],
}
# Half a grey level in the mean of a picture: far above rounding, and far below another draw.
ROUNDING = 0.5


def picture(number):
    """Brighter downwards and to the right, with stripes for a blur to act on."""
    rows, columns = np.mgrid[:24, :32]
    shade = 20 + 3 * rows + 2 * columns + 30 * (columns // 2 % 2)
    return np.stack([shade + 5 * number, shade * 2 // 3 + 20, 200 - shade // 2 - 9 * number], -1).astype(np.uint8)


def summary(images):
    """For each image: its width, the red of its top and of its left, its mean blue, and how rough it is."""
    numbers = []
    for image in images:
        _, height, width = image.shape
        parts = (image[0, : height // 2], image[0, :, : width // 2], image[2], image.diff().abs())
        numbers += [width, *(round(part.mean().item(), 1) for part in parts)]
    return numbers


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_an_op(pinned, name):
    pipeline = augment.Pipeline(RANDOM_OPS[name])

    def drawn(seed):
        images, indices = list(map(picture, range(8))), range(100, 108)
        if name in ("CutMix", "MixUp", "Mosaic"):
            return summary(pipeline(images, seed, epoch=2, indices=indices, labels=range(8))[0])
        # One at a time, since their sizes may differ.
        return summary(pipeline([images[index - 100]], seed, epoch=2, indices=[index])[0] for index in indices)

    found = drawn(7)
    assert found == pytest.approx(pinned(found), abs=ROUNDING)
    assert drawn(8) != pytest.approx(pinned(found), abs=4 * ROUNDING)


def test_every_op_that_draws_is_pinned():
    fixed = {"CenterCrop", "Normalize", "Rescale", "Resize", "SingleChannel"}
    assert set(augment.__all__) - set(RANDOM_OPS) == fixed | {"OPS", "Module", "Pipeline"}


@pytest.mark.parametrize("pad", [False, True], ids=["stacked", "padded"])
def test_a_loader_keys_its_draws_on_the_place_in_the_dataset(pinned, pad):
    data = visgraft.open_dataset([(picture(number), number % 2) for number in range(8)])
    pipeline = augment.Pipeline([augment.RandomResizedCrop(16), augment.HorizontalFlip()])
    batches = visgraft.Loader(data, pipeline, 3, seed=4, workers=0, pad=pad).epoch(1)
    found = summary(image for batch in batches for image in batch.images)
    assert found == pytest.approx(pinned(found), abs=ROUNDING)


@pytest.mark.parametrize("rank", [0, 1])
def test_batches_whose_samples_have_no_index(pinned, monkeypatch, rank):
    monkeypatch.setenv("RANK", str(rank))
    pipeline, images = augment.Pipeline(augment.RandomCrop(12)), torch.tensor(np.stack([picture(0), picture(1)]))
    module = augment.Module(pipeline, seed=3)
    batches = [module(images), module(images), *visgraft.offload([images] * 2, pipeline, device="cpu", seed=3, epoch=1)]
    found = summary(torch.cat(batches))
    assert found == pytest.approx(pinned(found), abs=ROUNDING)


SEEN = set()


class Watcher(nn.Module):
    """Notes the number that each image's colour spells."""

    def __init__(self, num_classes):
        super().__init__()
        self.fc = nn.Linear(3, num_classes)

    def forward(self, images):
        colours = images.mean((2, 3))
        levels = (colours * torch.tensor([0.229, 0.224, 0.225]) + torch.tensor([0.485, 0.456, 0.406])) * 255
        SEEN.update(red * 256 + green for red, green, blue in levels.round().int().tolist() if blue == 255)
        return self.fc(colours)


def test_the_images_that_fit_the_head_of_a_large_set(tmp_path, pinned):
    visgraft.models.MODELS.register(Watcher, "pinned_watcher")
    data = [(np.full((1, 1, 3), (*divmod(number, 256), 255), np.uint8), number % 2) for number in range(20_010)]
    settings = {"image_size": 1, "batch_size": 4096, "seed": 6, "device": "cpu", "workers": 0, "weights": False}
    val = [(pixels(0), 0), (pixels(1), 1)]
    visgraft.train(data, "pinned_watcher", val=val, out=tmp_path, overrides=["preset=probe"], **settings)
    left_out = sorted(set(range(len(data))) - SEEN)
    assert left_out == pinned(left_out)


TWO_RANKS = """
import json, random, sys
import numpy as np, torch, visgraft

seeds = []

class Noting(torch.nn.Linear):
    def forward(self, images):
        if self.training and torch.is_grad_enabled():
            seeds.append(torch.initial_seed())
        return super().forward(images.mean((2, 3)))

visgraft.setup(seed=9, device="cpu")
with visgraft.Run(sys.argv[1] + "/own") as run:
    run.resume()
    resumed = [torch.initial_seed(), random.getrandbits(30), int(np.random.randint(2**30))]

visgraft.models.MODELS.register(lambda num_classes: torch.nn.Sequential(Noting(3, num_classes)), "noting")
data = [(np.full((4, 4, 3), number, np.uint8), number % 2) for number in range(8)]
settings = dict(weights=False, epochs=2, batch_size=4, image_size=4, seed=9, device="cpu")
visgraft.train(data, "noting", val=data, out=sys.argv[1] + "/run", **settings)
print(json.dumps({"steps": seeds, "resumed": resumed}))
"""


def test_the_generators_of_each_rank(tmp_path, pinned):
    """Each step seeds torch for its dropout, and a rank that the checkpoint does not know gets a seed of its own."""
    visgraft.setup(seed=9, device="cpu")
    with visgraft.Run(tmp_path / "own") as run:
        run.save(5)
    statuses, outputs, notes = zip(*finish_ranks(start_ranks(2, "-c", TWO_RANKS, tmp_path)), strict=True)
    assert statuses == (0, 0), notes
    found = list(map(json.loads, outputs))
    assert found == pinned(found)
