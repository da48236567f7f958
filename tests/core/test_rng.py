import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from visgraft.core.rng import derive_seed, permutation, random_bits, uniform


def splitmix64(state):
    """The published generator, in Python's own integers."""
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


@given(st.integers(0, 2**63), st.integers(0, 10**6), st.integers(1, 2**40))
def test_a_samples_draws_are_a_splitmix_stream(seed, epoch, index):
    assert splitmix64(0) == 0xE220A8397B1DCDAF
    stream = splitmix64(derive_seed(seed, epoch, "crop") + (index - 1) * 0x9E3779B97F4A7C15)
    expected = [splitmix64(stream + count * 0x9E3779B97F4A7C15) for count in range(3)]
    assert random_bits(seed, epoch, [0, index], "crop", 3)[1].tolist() == expected


def test_the_order_never_changes_because_stored_runs_depend_on_it():
    assert permutation(0, 0, 8, "order").tolist() == [5, 7, 2, 0, 1, 6, 4, 3]


def test_neighbouring_keys_give_unrelated_uniform_draws():
    keys = [(0, 1, "a"), (1, 0, "a"), (0, 0, "a"), (0, 0, "b")]
    draws = np.hstack([uniform(seed, epoch, range(20_000), purpose, 2) for seed, epoch, purpose in keys])
    draws = np.hstack([draws[1:], draws[:-1]])
    assert np.abs(np.corrcoef(draws.T) - np.eye(16)).max() < 0.03
    assert np.abs(np.histogram(draws[:, :8], 10, (0, 1), density=True)[0] - 1).max() < 0.03
