"""A weight format that is defined here and only added to the table."""

import json

import pytest
import torch
from torch import nn

from visgraft import WeightsError, load_weights, read_weights
from visgraft.weights.conventions import Conventions
from visgraft.weights.formats.stored import Stored, WeightFormat
from visgraft.weights.formats.table import FORMATS


def read_toy(probe):
    lists = json.loads(probe.path.read_bytes().removeprefix(b"TOY"))
    return Stored({name: torch.tensor(values) for name, values in lists.items()})


@pytest.fixture(autouse=True)
def toy_format():
    conventions = Conventions(transposed="weight", scopes=("dense",), counters="ticks")
    FORMATS.append(WeightFormat("toy", "Toy", lambda probe: probe.start.startswith(b"TOY"), read_toy, conventions))
    yield
    FORMATS.pop()


def network():
    # A square matrix fits either way round, so only the format can tell that it is transposed.
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))


def test_it_loads_by_its_conventions(tmp_path):
    original, inputs = network(), torch.rand(3, 4)
    lists = {name.replace(".", ".dense."): tensor.t().tolist() for name, tensor in original.state_dict().items()}
    (tmp_path / "a").write_text("TOY" + json.dumps(lists | {"ticks": 7}))
    plan = load_weights(model := network(), tmp_path / "a")
    assert torch.equal(model(inputs), original(inputs))
    assert (plan.status, plan.set_aside) == ("exact", ("ticks",))


@pytest.mark.parametrize(("content", "cause"), [("TOY{", "damaged or cut short"), ("other", r"\.npz or Toy file")])
def test_its_errors_are_like_any_others(tmp_path, content, cause):
    (tmp_path / "a").write_text(content)
    with pytest.raises(WeightsError, match=cause):
        read_weights(tmp_path / "a")
