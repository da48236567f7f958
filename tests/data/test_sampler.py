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
