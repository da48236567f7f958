import json
import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from ranks import finish_ranks, start_ranks
from torch import nn

import visgraft
from visgraft import Run
from visgraft.core.errors import ConfigError, RunError

STEPS = 6


@pytest.fixture(autouse=True)
def world():
    world = visgraft.setup(0, "cpu")
    yield world
    world.close()


def train(folder, stop=STEPS):
    """Draws from all three generators. Returns the step it began at, and all that it ends with."""
    visgraft.setup(0, "cpu")
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Dropout(0.5)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": None}
    with Run(folder) as run:
        start = run.resume(**state)
        for step in range(start + 1, stop + 1):
            loss = (model(torch.randn(2, 3, 4, 4) + np.random.randn()) - random.gauss()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            run.log(step, loss=loss)
            run.save(step, **state)
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return start, (weights, (folder / "metrics.jsonl").read_text())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))[1]


def checkpoints(folder):
    return sorted((folder / "checkpoints").iterdir())


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@contextmanager
def disk_room(size):
    """Writes past `size` bytes of a file fail in the system itself, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("stop", range(1, STEPS + 1))
def test_resume_from_every_step_is_bit_identical(tmp_path, unbroken, stop):
    train(tmp_path, stop)
    assert train(tmp_path) == (stop, unbroken)
    assert [path.name for path in checkpoints(tmp_path)] == [f"step-00000000{n}.safetensors" for n in (4, 5, 6)]


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_warns_and_falls_back(tmp_path, unbroken, caplog, damage):
    train(tmp_path, 4)
    DAMAGE[damage](checkpoints(tmp_path)[-1])
    assert train(tmp_path) == (3, unbroken)
    (warning,) = caplog.messages
    assert "step-000000004" in warning and "Using step-000000003" in warning


def test_when_all_are_damaged_nothing_is_changed(tmp_path):
    train(tmp_path, 2)
    for path in checkpoints(tmp_path):
        DAMAGE["flipped"](path)
    before = checkpoints(tmp_path), logged(tmp_path)
    with pytest.raises(RunError, match=r"every checkpoint in .* is damaged"):
        train(tmp_path)
    assert (checkpoints(tmp_path), logged(tmp_path)) == before


def test_a_full_disk_warns_and_keeps_the_checkpoint_before(tmp_path, unbroken, caplog):
    train(tmp_path, 2)
    with disk_room(10_000):
        assert train(tmp_path) == (2, unbroken)
    assert "step 3 was not saved" in caplog.text
    assert len(checkpoints(tmp_path)) == 2
    assert train(tmp_path) == (2, unbroken)


def test_lines_wait_while_the_disk_is_full(tmp_path, caplog):
    run = Run(tmp_path)
    with disk_room(2000):
        for step in range(5):
            run.log(step, note="x" * 700)
        assert len(logged(tmp_path)) == 2 and len(caplog.messages) == 1
    assert run.save(5)
    assert [line["step"] for line in logged(tmp_path)] == list(range(5))


def test_what_a_kill_leaves_behind_is_cleared(tmp_path, unbroken):
    train(tmp_path, 2)
    for name in (".step-000000003.safetensors.ab.partial", ".tmpAb12Cd"):
        (tmp_path / "checkpoints" / name).write_bytes(b"half")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 1}\n{"step": 4, "lo')
    assert train(tmp_path) == (2, unbroken)
    assert len(checkpoints(tmp_path)) == 3


def test_lines_from_before_the_first_checkpoint_are_not_doubled(tmp_path, unbroken):
    Run(tmp_path).log(1, loss=9)
    assert train(tmp_path) == (0, unbroken)


def test_a_line_logged_after_its_save_is_neither_lost_nor_doubled(tmp_path):
    run = Run(tmp_path)
    run.save(1)
    run.log(1, loss=1)
    run.log(1, accuracy=0.5)
    run.log(2, loss=2)
    for _ in range(2):
        run = Run(tmp_path)
        run.save(run.resume())
    run.log(1, accuracy=0.75)
    assert logged(tmp_path) == [{"step": 1, "loss": 1}, {"step": 1, "accuracy": 0.75}]


def test_a_cut_log_warns_and_stays_readable(tmp_path, caplog):
    train(tmp_path, 3)
    os.truncate(tmp_path / "metrics.jsonl", 50)
    train(tmp_path)
    assert [line["step"] for line in logged(tmp_path)] == [1, 4, 5, 6]
    assert "may lack some steps" in caplog.text


def test_resume_does_not_read_the_log_before_its_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n' * 10_000)
    Run(tmp_path).save(1_000_000)
    parsed = []
    monkeypatch.setattr("visgraft.runs.metrics._subject", parsed.append)
    assert Run(tmp_path).resume() == 1_000_000
    assert not parsed and len(logged(tmp_path)) == 10_000


def test_the_log_is_strict_json(tmp_path):
    run = Run(tmp_path)
    run.log(np.int64(1), loss=torch.tensor(float("nan")), ap={3: np.float32(0.5)}, sizes=np.arange(2))
    assert logged(tmp_path) == [{"step": 1, "loss": None, "ap": {"3": 0.5}, "sizes": [0, 1]}]
    with pytest.raises(RunError, match="cannot log model"):
        run.log(2, model=nn.ReLU())


def test_dicts_are_restored_in_place(tmp_path):
    saved = {"ema": {"w": torch.ones(2)}, "history": [1, 2], "low": torch.tensor(1), "high": torch.tensor(2)}
    Run(tmp_path).save(1, progress=saved)
    tensor, history, placeholder = torch.zeros(2), [], torch.tensor(0)
    live = {"ema": {"w": tensor}, "history": history, "low": placeholder, "high": placeholder, "stale": 1}
    run = Run(tmp_path)
    assert run.peek("progress")["history"] == [1, 2] and run.peek("other") is None
    run.resume(progress=live)
    assert repr(live) == repr(saved) and tensor.tolist() == [1, 1] and history == [1, 2]


def test_a_dict_does_not_write_through_to_the_model(tmp_path):
    last, best, model = (nn.Linear(1, 1) for _ in range(3))
    Run(tmp_path).save(1, model=last, best=best.state_dict())
    kept = model.state_dict()
    Run(tmp_path).resume(model=model, best=kept)
    assert (model.weight.item(), kept["weight"].item()) == (last.weight.item(), best.weight.item())


def test_private_generators_are_stateful(tmp_path):
    own = {"a": torch.Generator(), "b": np.random.default_rng(), "c": random.Random()}
    Run(tmp_path).save(1, **own)
    draws = []
    for _ in range(2):
        draws.append((torch.rand(1, generator=own["a"]), own["b"].random(), own["c"].random()))
        Run(tmp_path).resume(**own)
    assert draws[0] == draws[1]


def test_mistakes_are_named_before_anything_changes(tmp_path, caplog):
    run = Run(tmp_path)
    run.save(5, model=nn.Linear(2, 3), progress={"epoch": 1})
    progress = {}
    with pytest.raises(RunError, match=r"weight has the shape \(4, 2\), and \(3, 2\) in the checkpoint"):
        run.resume(progress=progress, model=nn.Linear(2, 4))
    with pytest.raises(RunError, match=r"but no modell\. Did you mean model"):
        run.resume(progress=progress, modell=nn.Linear(2, 3))
    assert progress == {}
    with pytest.raises(RunError, match=r"epoch is a int.*put it in a dict"):
        run.save(6, epoch=3)
    with pytest.raises(RunError, match=r"from a later step\. Call resume"):
        run.save(1, progress=progress)
    run.resume(progress=progress)
    assert "also holds model" in caplog.text


@pytest.mark.parametrize("options", [{"keep": 0}, {"every_steps": 0}, {"every_seconds": -1}, {"every_seconds": "1"}])
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Run(tmp_path, **options)


def test_a_drawn_seed_gives_way_to_the_runs_own(tmp_path, caplog):
    seed, first_draw = visgraft.setup(device="cpu").seed, torch.rand(1)
    Run(tmp_path).save(1)
    world = visgraft.setup(device="cpu")
    run = Run(tmp_path)
    assert (world.seed, torch.rand(1)) == (seed, first_draw)
    run.resume()
    assert not caplog.messages
    assert visgraft.setup(device="cpu").seed != seed
    Run(tmp_path).resume()
    assert "used world.seed before" in caplog.text


def test_due_by_steps_and_by_time(tmp_path, monkeypatch):
    now = 0.0
    monkeypatch.setattr("visgraft.runs.run.time", type("Clock", (), {"monotonic": lambda: now}))
    by_steps, by_default, by_both = (
        Run(tmp_path / str(index), **options)
        for index, options in enumerate([{"every_steps": 4}, {}, {"every_steps": 4, "every_seconds": 10}])
    )
    now = 30.0
    assert (by_default.due(1), by_both.due(1)) == (False, True)
    now = 61.0
    assert [step for step in range(10) if by_steps.due(step)] == [4, 8]
    assert by_default.due(1)

    class Slow(nn.Module):
        def state_dict(self):
            nonlocal now
            now += 2
            return {}

    by_default.save(1, slow=Slow())
    now += 199
    assert not by_default.due(2)
    now += 2
    assert by_default.due(2)


HOLDER = """
import os, sys, visgraft
run = visgraft.Run(sys.argv[1])
if os.fork():
    print("locked", flush=True)
sys.stdin.read()
"""


def test_the_lock_dies_with_its_process_though_a_worker_lives_on(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(RunError, match="in use by another run"):
            Run(tmp_path)
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        assert Run(tmp_path).resume() == 0


def test_within_a_process_only_a_with_block_excludes(tmp_path):
    plain = Run(tmp_path)
    with Run(tmp_path) as run, pytest.raises(RunError, match="in use"):
        Run(tmp_path)
    with pytest.raises(RunError, match="closed"):
        run.log(1)
    assert plain.save(1) and Run(tmp_path).resume() == 1


def test_a_file_is_no_run_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="it is a file"):
        Run(tmp_path / "file")


RANKS = """
import json, sys, torch, visgraft
world = visgraft.setup(0)
run = visgraft.Run(f"{sys.argv[1]}/machine{world.rank}", every_seconds=1e9 * world.rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
seen = {"step": run.resume(model=model), "weight": model.module.weight.item(), "due": run.due(2)}
run.log(2, rank=world.rank)
run.save(2, model=model)
seen["draws"] = [torch.rand(1).item()]
run.resume(model=model)
seen["draws"] += [torch.rand(1).item()]
print(json.dumps(seen))
"""


def test_the_process_count_may_change_and_only_rank_0_has_a_disk(tmp_path):
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 7)
    with Run(tmp_path / "machine0") as run:
        run.save(1, model=model)
    draw = torch.rand(1).item()
    results = finish_ranks(start_ranks(2, "-c", RANKS, tmp_path))
    assert [status for status, _, _ in results] == [0, 0], results
    first, second = (json.loads(output) for _, output, _ in results)
    assert first.pop("draws") == [draw, draw]
    before, after = second.pop("draws")
    assert before == after != draw
    assert first == second == {"step": 1, "weight": 7, "due": True}
    assert not (tmp_path / "machine1").exists() and logged(tmp_path / "machine0") == [{"step": 2, "rank": 0}]
    assert Run(tmp_path / "machine0").resume(model=nn.Linear(1, 1)) == 2
