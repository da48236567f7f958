import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from visgraft.core.random_state import DataLoaderDraw, capture_random_state, restore_random_state

STEPS = 3


class Batches:
    def __init__(self):
        self.start = 0
        self.draw = DataLoaderDraw()

    def __iter__(self):
        return self.draw.steadied([[index] for index in range(self.start, STEPS)], starts_epoch=not self.start)


def dropout_draws(step, options):
    """For each step from `step` on, the random state before it and its draw."""
    batches = Batches()
    loader = DataLoader(range(STEPS), batch_sampler=batches, **options)
    states, draws = [capture_random_state()], []
    while step < 2 * STEPS:
        batches.start = step % STEPS
        for _ in loader:
            draws.append(torch.rand(1).item())
            states.append(capture_random_state())
            step += 1
    return states, draws


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_data_loader_does_not_shift_dropout(options):
    torch.manual_seed(0)
    states, unbroken = dropout_draws(0, {})
    for step in (0, 1, STEPS, STEPS + 2):
        restore_random_state(states[step])
        assert dropout_draws(step, options)[1] == unbroken[step:]


def worker_seed(_):
    return get_worker_info().seed


def test_workers_still_get_a_new_seed_each_epoch():
    loader = DataLoader(range(STEPS), batch_sampler=Batches(), num_workers=1, collate_fn=worker_seed)
    assert set(loader) != set(loader)


def test_without_a_loader_nothing_is_drawn_or_undone():
    torch.manual_seed(0)
    batches = iter(Batches())
    torch.rand(5)
    state = torch.get_rng_state()
    assert list(batches) == [[0], [1], [2]]
    assert torch.equal(state, torch.get_rng_state())
