import json
import math
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from visgraft.core.errors import RunError
from visgraft.runs.tree import flatten, unflatten


def round_trip(value):
    tree, tensors = flatten({"value": value})
    return unflatten(json.loads(json.dumps(tree, allow_nan=False))["value"], load(save(tensors)))


KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=4)
VALUES = st.recursive(
    KEYS | st.floats(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=12,
)


@given(VALUES)
def test_plain_values_come_back_exactly(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "tensor", 1: math.nan, "1": -math.inf},
        Counter({30: 2}),
        deque([1.5], maxlen=3),
        {2},
        [np.float32(0.1), np.float64(0.1), np.uint64(2**63), np.bool_(True), np.str_("a"), np.str_("")],
        [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2)), np.array(3), np.array(["a", "bc"])],
        [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), Path("a/b"), 1j],
        [torch.tensor(2.5, dtype=torch.bfloat16), torch.zeros(0, 4), torch.tensor([True]), torch.ones(1).expand(3)],
        {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    ],
)
def test_types_are_kept(value):
    assert repr(round_trip(value)) == repr(value)


def test_tied_and_channels_last_tensors_keep_values_and_layout():
    weight = torch.randn(4, 3, 2, 2)
    tensors = [weight, weight, weight[1], weight.to(memory_format=torch.channels_last), weight[0, 0].T]
    for found, tensor in zip(round_trip(tensors), tensors, strict=True):
        assert torch.equal(found, tensor) and found.stride() == tensor.stride()


def test_layer_versions_are_kept():
    assert round_trip(torch.nn.BatchNorm1d(2).state_dict())._metadata == {"": {"version": 2}}


@pytest.mark.parametrize("value", [len, np.array([len]), torch.eye(2).to_sparse()])
def test_what_would_need_pickle_is_named(value):
    with pytest.raises(RunError, match=r"cannot save value\.groups\.0:"):
        round_trip({"groups": [value]})
