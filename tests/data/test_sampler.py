from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from visgraft import Sampler, VisgraftError


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 4), st.integers(0, 5), st.data())
def test_any_number_of_processes_shares_the_same_steps(count, batch_size, processes, epoch, data):
    alone = [batch.tolist() for batch in Sampler(count, batch_size, seed=3).batches(epoch)]
    assert sorted(index for batch in alone for index in batch) == list(range(count))
    start = data.draw(st.integers(0, len(alone)))
    ranks = [Sampler(count, batch_size, seed=3, rank=rank, world_size=processes) for rank in range(processes)]
    steps = zip(*(rank.batches(epoch, start) for rank in ranks), strict=True)
    assert [sorted(index for part in parts for index in part) for parts in steps] == list(map(sorted, alone[start:]))


@given(st.integers(0, 30), st.integers(1, 8), st.integers(0, 2))
def test_the_length_is_what_iteration_gives(count, batch_size, rank):
    sampler = Sampler(count, batch_size, shuffle=False, rank=rank, world_size=3)
    assert len(sampler) == len([batch for batch in sampler])  # noqa: C416 - list() would ask for the length


def test_steps_round_up_or_down():
    assert (Sampler(10, 4).steps_per_epoch, Sampler(10, 4, drop_last=True).steps_per_epoch) == (3, 2)
    assert [len(batch) for batch in Sampler(10, 4, drop_last=True)] == [4, 4]


def test_each_seed_and_epoch_has_its_own_order():
    orders = {tuple(next(Sampler(50, 50, seed=seed).batches(epoch))) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9


def test_it_drives_a_plain_data_loader():
    sampler = Sampler(range(10), 4, seed=1)
    sampler.set_epoch(2, start=1)
    batches = [batch.tolist() for batch in DataLoader(range(10), batch_sampler=sampler)]
    assert batches == [batch.tolist() for batch in sampler.batches(2)][1:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sampler(10, 0), "batch_size"),
        (lambda: Sampler(3, 4, drop_last=True), "leaves no batch"),
        (lambda: Sampler(10, 4).batches(0, 4), "an epoch has 3 steps"),
        (lambda: Sampler(10, 4, rank=2, world_size=2), "rank"),
        (lambda: iter(Sampler(9, 4, world_size=2)), "drop_last=True"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(VisgraftError, match=message):
        make()


@given(st.lists(st.floats(0.2, 5), max_size=40), st.integers(1, 9), st.integers(1, 3), st.booleans(), st.data())
def test_grouped_steps_hold_each_sample_once_on_any_number_of_processes(aspects, size, processes, shuffle, data):
    make = partial(Sampler, len(aspects), size, seed=3, shuffle=shuffle)
    alone = [sorted(batch) for batch in make(aspects=aspects).batches(1)]
    assert sorted(index for batch in alone for index in batch) == list(range(len(aspects)))
    assert list(map(len, alone)) == list(map(len, make().batches(1)))
    start = data.draw(st.integers(0, len(alone)))
    ranks = [make(aspects=aspects, rank=rank, world_size=processes).batches(1, start) for rank in range(processes)]
    assert [sorted(np.concatenate(parts)) for parts in zip(*ranks, strict=True)] == alone[start:]


def test_grouped_batches_are_still_random():
    aspects = np.geomspace(0.5, 2, 203)
    epochs = [list(Sampler(203, 8, aspects=aspects, drop_last=True).batches(epoch)) for epoch in range(20)]
    assert len({frozenset(batch) for batches in epochs for batch in batches}) > 0.95 * 20 * 25
    steps, shapes = zip(*((step, batch.mean()) for each in epochs for step, batch in enumerate(each)), strict=True)
    assert abs(np.corrcoef(steps, shapes)[0, 1]) < 0.15
    assert np.bincount(np.ravel(epochs), minlength=203).min() >= 16


@pytest.mark.parametrize("aspects", [[1, 1], [1, 0, 1], [1, np.nan, 1], "wide"])
def test_bad_aspects_are_named(aspects):
    with pytest.raises(VisgraftError, match="width over the height"):
        Sampler(3, 2, aspects=aspects)
