"""Groups of near-copies, and the fold that keeps them whole."""

import numpy as np
import pytest
import torch

import visgraft
from visgraft.data.views import Subset
from visgraft.tasks.mirror import handedness
from visgraft.tasks.near_copies import near_copy_groups
from visgraft.training.ladder.figures import Folds


def features_of(sources, spread, width=64, seed=0):
    """Each image lies about `spread` from its source, and the sources lie about 1 from zero."""
    rng = np.random.default_rng(seed)
    return torch.as_tensor(rng.normal(rng.normal(size=(sources.max() + 1, width))[sources], spread)).float()


def are_together(groups, sources):
    return all(len(set(groups[sources == each])) == 1 for each in set(sources))


def test_the_frames_of_a_clip_stay_together_though_its_ends_differ():
    rng, clips = np.random.default_rng(0), np.arange(12).repeat(30)
    frames = rng.normal(size=(12, 1, 64)) + rng.normal(0, 0.2, (12, 30, 64)).cumsum(axis=1)
    order = rng.permutation(len(clips))
    groups = near_copy_groups(torch.as_tensor(frames).flatten(0, 1)[order], clips[order] % 2)
    assert are_together(groups, clips[order]) and len(set(groups)) == 12


@pytest.mark.parametrize("truth", ["classes", "other labels", "tags", "values"])
def test_copies_stay_together_whatever_their_truth(truth):
    rng, sources = np.random.default_rng(0), np.arange(120) % 40
    rows = {
        "classes": sources % 4, "other labels": rng.integers(0, 4, 120), "tags": rng.integers(0, 2, (40, 5))[sources],
        "values": rng.normal(size=(120, 2)),
    }[truth]  # fmt: skip
    groups = near_copy_groups(features_of(sources, 0.02), rows)
    assert are_together(groups, sources) and len(set(groups)) == 40


@pytest.mark.parametrize("spread", [0, 0.01])
def test_a_class_whose_images_all_look_alike_keeps_several_groups(spread):
    labels = np.repeat([0, 1, 2], [9, 60, 300])
    groups = near_copy_groups(features_of(labels, spread), labels)
    assert min(len(set(groups[labels == each])) for each in range(3)) >= 3


def dataset_of(labels):
    return visgraft.open_dataset([(np.zeros((1, 1, 3), np.uint8), int(label)) for label in labels])


@pytest.mark.parametrize("sizes", [[200, 200, 200], [500, 30, 2, 1], [4] * 50, [30, 30]])
def test_the_fold_takes_whole_groups_and_leaves_each_class_most_of_its_images(sizes):
    labels = np.repeat(range(len(sizes)), sizes)
    groups = near_copy_groups(features_of(np.arange(len(labels)) // 2, 0.02), labels)
    held = Folds.draw(dataset_of(labels), groups, seed=0).is_held_out
    assert are_together(held, groups) and 0.1 < held.mean() <= 0.2
    assert (np.bincount(labels, held) < np.array(sizes) / 2).all()


def test_the_fold_knows_its_images_by_name():
    dataset = dataset_of(np.arange(120) % 2)
    folds, later = Folds.draw(Subset(dataset, np.arange(100)), np.arange(100), seed=0), np.arange(119, 9, -1)
    groups, held = folds.of(Subset(dataset, later))
    assert held.any() and held.tolist() == np.append(folds.is_held_out, [False] * 20)[later].tolist()
    assert len(set(groups)) == len(later)


@pytest.mark.parametrize("copies", [1, 4])
def test_where_a_flip_is_harmless_the_evidence_against_it_is_noise(copies):
    """Copies widen its spread, which errs on the safe side."""
    sources, found = np.arange(96) // copies, []
    for seed in range(60):
        views = features_of(sources, 0.02, seed=seed).chunk(2, dim=1)
        found.append(handedness(*views, torch.as_tensor(sources % 3), sources))
    assert abs(np.mean(found)) < 0.4 * copies and 0.7 < np.std(found) / copies < 1.3
