from hashlib import blake2b

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visgraft.core.errors import ConfigError
from visgraft.data.splits import held_out


def chosen(samples, fraction=0.2):
    keys, labels = zip(*samples, strict=True)
    return {key for key, held in zip(keys, held_out(keys, labels, fraction), strict=True) if held}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.floats(0.01, 0.99), st.randoms())
def test_the_part_is_stratified_and_ignores_order_prefix_and_class_numbers(sizes, fraction, random):
    samples = [(f"{label}/{number}.jpg", label) for label, size in enumerate(sizes) for number in range(size)]
    part = chosen(samples, fraction)
    for label, size in enumerate(sizes):
        count = sum(key.startswith(f"{label}/") for key in part)
        assert count == 0 if size == 1 else 0 < count < size and abs(count - size * fraction) < 1
    random.shuffle(samples)
    assert chosen([(f"../photos/{key}", 9 - label) for key, label in samples], fraction) == {
        f"../photos/{key}" for key in part
    }


def test_a_new_file_moves_at_most_one_other():
    samples = [(f"{number}.jpg", 0) for number in range(100)]
    for count in range(2, 100):
        assert len((chosen(samples[:count]) ^ chosen(samples[: count + 1])) - {samples[count][0]}) <= 1


def test_the_choice_never_changes_between_versions():
    assert np.flatnonzero(held_out([f"{number}.jpg" for number in range(20)], None)).tolist() == [6, 10, 12, 13]


def test_repeats_stay_together_and_equal_file_names_are_told_apart():
    keys = [f"{number}/image.png" for number in range(10)]
    held = held_out(keys * 3, None).reshape(3, 10)
    assert held[0].sum() == 2 and (held == held[0]).all()
    assert held_out(keys[::-1], None).tolist() == held[0, ::-1].tolist()


@pytest.mark.parametrize("fraction", [0, 1, 20, float("nan")])
def test_a_fraction_must_lie_between_0_and_1(fraction):
    with pytest.raises(ConfigError, match="between 0 and 1"):
        held_out(["a", "b"], None, fraction)


@given(st.lists(st.tuples(st.text("ab/", max_size=6), st.sampled_from([0, 1, 70_000])), min_size=1, max_size=40))
def test_ties_are_broken_by_the_folder_and_then_by_the_whole_key(samples):
    def rank(key):
        parts = (key.split("/")[-1], "/".join(key.split("/")[-2:]), key)
        return [int.from_bytes(blake2b(part.encode(), digest_size=8).digest(), "little") for part in parts]

    expected = set()
    for label in {label for _, label in samples}:
        keys = sorted({key for key, each in samples if each == label}, key=rank)
        expected |= {(key, label) for key in keys[: min(max(round(len(keys) / 2), 1), len(keys) - 1)]}
    assert held_out(*zip(*samples, strict=True), 0.5).tolist() == [sample in expected for sample in samples]
