"""A `Loader` in the place of a `DataLoader`."""

from collections import Counter

import numpy as np
import pytest
import torch
from detection_support import draw_scenes
from training_support import draw_photos

import visgraft
from visgraft import augment as A
from visgraft.core.errors import ConfigError

PIPELINE = A.Pipeline([A.RandomResizedCrop(12), A.Rescale()])


@pytest.fixture(scope="module")
def unbalanced(tmp_path_factory):
    """30 blue photos, 10 green and 2 red."""
    folder = draw_photos(tmp_path_factory.mktemp("unbalanced") / "data", 30)
    for name, count in (("green", 10), ("red", 2)):
        for path in sorted((folder / name).iterdir())[count:]:
            path.unlink()
    return folder


def pixels(batches):
    return torch.cat([batch.images for batch in batches])


def test_each_pass_is_the_next_epoch_even_after_a_break(unbalanced):
    loader = visgraft.Loader(unbalanced, PIPELINE, 8, split="train")
    assert loader.dataset.key_list() == visgraft.open_dataset(unbalanced, "train").key_list()
    assert torch.equal(pixels(loader), pixels(loader.epoch(0)))
    images, labels = next(iter(loader))
    assert (images.shape, labels.shape) == ((8, 3, 12, 12), (8,))
    assert torch.equal(pixels(loader), pixels(loader.epoch(2)))
    loader.sampler.set_epoch(7)
    assert torch.equal(pixels(loader), pixels(loader.epoch(7)))


@pytest.mark.parametrize("taken", [2, 6, 7])
def test_its_state_continues_at_the_next_batch(taken, unbalanced):
    first, second = (visgraft.Loader(unbalanced, PIPELINE, 8, weights="sqrt") for _ in range(2))
    stream = (batch for _ in range(3) for batch in first)
    for _ in range(taken):
        next(stream)
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert rest and torch.equal(pixels(rest), pixels(next(stream) for _ in rest))


@pytest.mark.parametrize(
    ("weights", "due"),
    [
        ("balanced", [14, 14, 14]),
        ({"blue": 0, "red": 5}, [0, 21, 21]),
        ([0.0] * 40 + [1, 1], [0, 0, 42]),
    ],
)
def test_weights_set_each_classs_share_and_repeats_are_augmented_anew(weights, due, unbalanced):
    loader = visgraft.Loader(unbalanced, PIPELINE, 8, weights=weights)
    epochs = [list(loader) for _ in range(20)]
    counts = [torch.cat([batch.labels for batch in each]).bincount(minlength=3).numpy() for each in epochs]
    assert np.mean(counts, axis=0) == pytest.approx(due, abs=1)
    assert len(pixels(epochs[0]).unique(dim=0)) >= 41
    assert len({key for each in epochs for batch in each for key in batch.keys}) == np.dot(np.sign(due), [30, 10, 2])


def test_ranks_share_the_weighted_batches_of_one_process(unbalanced):
    def first_batch(**ranks):
        return next(iter(visgraft.Loader(unbalanced, PIPELINE, 8, weights="balanced", **ranks))).images

    assert all(torch.equal(first_batch(rank=rank, world_size=2), first_batch()[rank::2]) for rank in range(2))


def test_boxes_are_weighed_by_their_classes_and_keep_their_index(tmp_path):
    data = visgraft.open_dataset(draw_scenes(tmp_path / "data", 12))
    loader = visgraft.Loader(data, A.Pipeline([A.Rescale()]), 4, pad=True, weights={data.classes[0]: 1000})
    drawn = Counter(target["index"] for _, targets in loader for target in targets)
    assert drawn.total() == 12 and all(0 in data[index].box_labels for index in drawn)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": "even"}, "Use balanced"),
        ({"weights": {"rad": 2}}, "Did you mean red"),
        ({"weights": [1, 2, 3]}, "there are 42 samples"),
        ({"weights": {"red": -1}}, "negative"),
        ({"weights": "balanced", "shuffle": False}, "shuffle is off"),
    ],
)
def test_unfit_weights_are_refused(options, words, unbalanced):
    with pytest.raises(ConfigError, match=words):
        visgraft.Loader(unbalanced, PIPELINE, **options)
