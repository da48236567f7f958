"""A user's dataset with random transforms."""

import random

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomResizedCrop
from training_support import assert_same_run, draw_photos, train, train_until

import visgraft
from visgraft import augment as A
from visgraft.core.errors import DataError
from visgraft.data.screening import fingerprint


class Drawing:
    """Each channel of an image is a draw from one of the three generators."""

    classes = ("a", "b")

    def __len__(self):
        return 22

    def __getitem__(self, index):
        colour = random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))
        return np.full((4, 4, 3), colour, np.uint8), index % 2


class Wandering(Drawing):
    def __getitem__(self, index):
        left, image = int(torch.randint(14, ())), np.zeros((4, 16, 3), np.uint8)
        image[:2, left : left + 2] = 255
        return visgraft.Sample(str(index), image, boxes=[[left, 0, left + 2, 2]], box_labels=[0])


def colours(data, epoch=0, start=0, **options):
    found = {}
    for batch in visgraft.Loader(data, A.Pipeline([]), **{"batch_size": 5, "seed": 1} | options).epoch(epoch, start):
        found |= dict(zip(batch.keys, batch.images[:, :, 0, 0].tolist(), strict=True))
        torch.rand(100), np.random.rand(), random.random()  # As a step's dropout does.
    return found


@pytest.mark.parametrize("pad", [False, True])
def test_an_item_depends_on_seed_epoch_and_index_alone(pad):
    expected = colours(Drawing(), workers=0, pad=pad)
    assert len({tuple(each) for each in expected.values()}) == 22
    assert sum(len(set(each)) == 3 for each in expected.values()) > 18
    assert colours(Drawing(), workers=3, batch_size=9, cache="memory", pad=pad) == expected
    assert colours(Drawing(), start=2, rank=1, world_size=2, pad=pad).items() < expected.items()
    for other in (colours(Drawing(), epoch=1, pad=pad), colours(Drawing(), seed=2, pad=pad)):
        assert all(np.mean([other[key][axis] == expected[key][axis] for key in other]) < 0.2 for axis in range(3))


def test_the_programs_own_draws_are_left_as_they_were():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    visgraft.setup(0, "cpu")
    expected = [draws() for _ in range(5)]
    visgraft.setup(0, "cpu")
    fingerprint(data := visgraft.open_dataset(Drawing()))
    assert [draws() for _ in visgraft.Loader(data, A.Pipeline([]), 5, workers=2).epoch(0)] == expected


def test_outside_a_loader_and_beside_cached_files_items_still_vary(tmp_path):
    own = visgraft.open_dataset(Drawing())
    assert len({own[0].image.tobytes() for _ in range(5)}) > 1
    joined = visgraft.open_dataset([draw_photos(tmp_path, 1), own])
    loader = visgraft.Loader(joined, A.Pipeline([A.Resize((4, 4))]), 25, shuffle=False, cache="memory")
    first, second = (next(loader.epoch(epoch)).images for epoch in (0, 1))
    assert (first == second).flatten(1).all(1).tolist() == [True] * 3 + [False] * 22


def test_validation_sees_the_boxes_that_it_is_scored_against():
    val = visgraft.open_dataset(Wandering(), "val")
    (batch,) = visgraft.Loader(val, A.Pipeline([]), 22, seed=7, shuffle=False, workers=2).epoch(0)
    assert batch.images[:, 0, 0].argmax(1).tolist() == [val.annotation(n).boxes[0, 0] for n in range(len(val))]


def test_a_failing_item_costs_no_earlier_batch():
    class Failing(Drawing):
        targets = (0, 1) * 11

        def __getitem__(self, index):
            return super().__getitem__(index) if index != 11 else 1 / 0

    batches = visgraft.Loader(Failing(), A.Pipeline([]), 5, shuffle=False, workers=2).epoch(0)
    next(batches), next(batches)
    with pytest.raises(DataError, match="item 11"):
        next(batches)


def test_only_a_generator_that_cannot_be_seeded_is_warned_of(caplog):
    class Private(Drawing):
        rng = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.rng.integers(256, size=(4, 4, 3), dtype=np.uint8), index % 2

    fingerprint(visgraft.open_dataset(Drawing()))
    assert not caplog.text
    fingerprint(visgraft.open_dataset(Private()))
    assert "the Private dataset draws from a generator of its own" in caplog.text


def test_a_run_with_torchvisions_transform_repeats_and_resumes_exactly(tmp_path):
    data = ImageFolder(draw_photos(tmp_path / "data", 7), RandomResizedCrop(20))
    train(data, tmp_path / "whole", workers=0)
    train_until(4, data, tmp_path / "stopped", "checkpoint.every_steps=2", workers=2)
    train(data, tmp_path / "stopped", workers=3)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
