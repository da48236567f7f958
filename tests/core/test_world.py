import json
import random
import sys
from contextlib import closing, suppress
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from ranks import finish_ranks, start_ranks

import visgraft
from visgraft.core import world as worlds
from visgraft.core.errors import ConfigError, RunError, VisgraftError
from visgraft.core.world import setup


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_a_seed_fixes_all_three_generators():
    drawn = setup(device="cpu").seed
    first = draws()
    assert setup(drawn, "cpu").seed == drawn and draws() == first
    setup(2**40, "cpu")
    assert all(a != b for a, b in zip(first, draws(), strict=True))


@pytest.mark.parametrize("seed", [-1, 1.5, "1", True, 2**63])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ConfigError, match="whole number"):
        setup(seed)


def test_one_process_needs_no_group():
    world = setup(0, "cpu", "bf16")
    assert (world.rank, world.size, world.local_size, world.is_main) == (0, 1, 1, True)
    assert (world.gather("a"), world.on_main(lambda: 3), world.sum(torch.tensor(2)).item()) == (["a"], 3, 2)
    with world.autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_half_an_environment_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(RunError, match="MASTER_ADDR"):
        setup(device="cpu")


SCRIPT = """
import json, torch, visgraft
from visgraft.core.console import log
from visgraft.core.errors import DataError

def fail():
    raise DataError("no images")

visgraft.setup()
world = visgraft.setup()
log.warning("said once")
seen = {"seed": world.seed, "draw": torch.rand(1).item(), "sizes": [world.size, world.local_size]}
seen |= {"sum": world.sum(torch.tensor(world.rank + 1.0)).item(), "gather": world.gather(world.rank)}
seen |= {"main": world.on_main(lambda: world.rank), "any": [world.any(world.rank), world.any(False)]}
for function in (fail, lambda: 1 / 0):
    try:
        world.on_main(function)
    except Exception as error:
        seen.setdefault("errors", []).append(type(error).__name__)
print(json.dumps(seen))
if world.rank == 1:
    raise ValueError("rank 1 broke")
world.barrier()
"""


def test_two_ranks_agree_and_end_together():
    statuses, outputs, notes = zip(*finish_ranks(start_ranks(2, "-c", SCRIPT)), strict=True)
    first, second = map(json.loads, outputs)
    assert (first.pop("errors"), second.pop("errors")) == (
        ["DataError", "ZeroDivisionError"],
        ["DataError", "RunError"],
    )
    assert first == second
    assert first | {"sizes": [2, 2], "sum": 3, "gather": [0, 1], "main": 0, "any": [True, False]} == first
    assert "said once" in notes[0] and "said once" not in notes[1]
    assert statuses == (1, 1) and "rank 0 lost touch" in notes[0] and "rank 1 broke" in notes[1]


@pytest.fixture
def rank_of_two(monkeypatch):
    """This process as a rank whose calls of `torch.distributed` go nowhere. Returns those calls."""
    calls = Mock(**{"is_initialized.return_value": False, "get_rank.return_value": 0, "get_world_size.return_value": 2})
    calls.init_process_group.side_effect = lambda *_: calls.configure_mock(**{"is_initialized.return_value": True})
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(worlds, "dist", calls)
    monkeypatch.setattr(worlds, "_Process", type("Process", (worlds._Process,), {"started_group": False}))
    monkeypatch.delattr(sys, "last_value", raising=False)
    return calls


@pytest.mark.parametrize("ending", ["well", "uncaught", "caught", "finally", "lost touch"])
def test_the_group_is_ended_only_after_success(rank_of_two, monkeypatch, tmp_path, ending):
    world = setup(0, "cpu")
    if ending == "uncaught":
        monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    elif ending == "caught":
        with pytest.raises(VisgraftError):
            visgraft.train(tmp_path / "no such data", out=tmp_path / "run", device="cpu")
    elif ending == "lost touch":
        rank_of_two.all_reduce.side_effect = RuntimeError("Connection closed by peer")
        with pytest.raises(RunError):
            world.barrier()
    with suppress(ZeroDivisionError), closing(world):
        assert 1 / (ending != "finally")
    assert rank_of_two.destroy_process_group.called == (ending == "well")


@pytest.mark.parametrize("call", ["init_process_group", "new_group"])
def test_a_host_name_that_leads_to_loopback_names_the_variable(rank_of_two, call):
    getattr(rank_of_two, call).side_effect = RuntimeError("Gloo connectFullMesh failed with ... remote=[127.0.1.1]\n#0")
    with pytest.raises(RunError, match=r"127\.0\.1\.1\]\. Set GLOO_SOCKET_IFNAME"):
        setup(0, "cpu")
