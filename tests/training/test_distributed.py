"""Jobs of several processes on loopback. The first test and the last use a real torchrun."""

import json
import signal
import sys
import time

import pytest
import torch
from processes import Process
from ranks import finish_ranks, free_port, start_ranks
from training_support import lines_of, run, train, train_command, weights_of

# 21 photos at batch 5 end each epoch with a single one, which leaves the other ranks empty.
COMPARABLE = ["model.options.plain=true", "optim.name=sgd", "batch_size=5", "final_model=last"]


def assert_same_training(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=1e-5, rtol=0)
    torch.testing.assert_close(lines_of(first), lines_of(second), atol=1e-5, rtol=0)
    summaries = [json.loads((each / "summary.json").read_text()) for each in (first, second)]
    for each in summaries:
        del each["metrics"]["ece"]  # Rounding may move an image into the next bin.
    assert summaries[0] == summaries[1]


def signal_a_rank(words, log, number):
    """Start two ranks, and send the last a signal once it is training. Returns their exit statuses."""
    ranks = start_ranks(2, *words[1:], LOCAL_WORLD_SIZE="2")
    while ranks[0].poll() is None and not (log.exists() and log.read_text().count("\n") > 8):
        time.sleep(0.005)
    ranks[-1].send_signal(number)
    return [status for status, _, _ in finish_ranks(ranks)]


def test_three_processes_train_as_one_does(photos, tmp_path):
    settings = [*COMPARABLE, "model.freeze=layer1", "model.unfreeze=[{epoch: 1}]", "optim.accumulate=2"]
    train(photos, tmp_path / "one", *settings)
    job = run(train_command(photos, tmp_path / "three", *settings, processes=3), cold=True)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("on 7 images") == 1 and job.stderr.count("Epoch 2/2") == 1
    assert all("the model" in line for line in job.stderr.lower().splitlines() if "warn" in line)
    assert len(lines_of(tmp_path / "one")) == 10
    assert_same_training(tmp_path / "one", tmp_path / "three")


STEPS = """
import torch, visgraft
from training_support import tiny
from visgraft.training.distributed import synchronised

world = visgraft.setup(0, "cpu")
model = synchronised(tiny(), world.device)
for step in range(3):
    model(torch.ones(2, 3, 16, 16)).sum().backward()
    print(model.reducer._get_local_used_map().unique().tolist(), model._has_rebuilt_buckets)
"""


def test_ddp_keeps_its_buckets_and_has_no_cause_to_wait():
    """It reads the count of ranks that used each parameter only if a rank left one out, and for that it must wait."""
    for status, output, notes in finish_ranks(start_ranks(2, "-c", STEPS)):
        assert (status, output.splitlines()[-3:]) == (0, ["[2] False"] * 3) and "unused" not in notes


LEAVING = """
import pathlib, visgraft

def count():
    return [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")].count("pt_gloo_runloop\\n")

worlds = [visgraft.setup(0, "cpu") for _ in range(2)]
worlds[0].barrier()
before = count()
worlds[1].close()
print(before, count())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_gloo_is_left_to_abort_the_exit():
    for status, output, notes in finish_ranks(start_ranks(2, "-c", LEAVING)):
        assert (status, output.split()[-2:]) == (0, ["4", "0"]), notes


def test_a_channels_last_model_trains_without_a_warning(photos, tmp_path):
    job = run(train_command(photos, tmp_path, "model.name=test_resnet", "image_size=32", "epochs=1", processes=2))
    assert job.returncode == 0 and "warn" not in job.stderr.lower(), job.stderr


def test_a_killed_rank_ends_the_job_and_the_run_continues_exactly(photos, tmp_path):
    settings = ["epochs=30", "checkpoint.every_steps=2", "optim.ema=0.9", "model.freeze=layer1", "final_model=last"]
    settings.append("model.unfreeze=[{epoch: 20}]")
    broken, unbroken = (train_command(photos, tmp_path / name, *settings, processes=2) for name in ("broken", "whole"))
    job = train_command(photos, tmp_path / "broken", *settings)
    assert all(signal_a_rank(job, tmp_path / "broken/metrics.jsonl", signal.SIGKILL))
    assert not (tmp_path / "broken/summary.json").exists()
    assert run([*broken, "--workers", "3"]).returncode == 0 and run(unbroken).returncode == 0
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_stopped_job_continues_on_another_number_of_processes(photos, tmp_path, caplog):
    settings = [*COMPARABLE, "epochs=20", "optim.lr=0.002", "checkpoint.every_steps=9"]
    job = train_command(photos, tmp_path / "mixed", *settings)
    assert signal_a_rank(job, tmp_path / "mixed/metrics.jsonl", signal.SIGTERM) == [143, 143]
    assert not (tmp_path / "mixed/summary.json").exists()
    train(photos, tmp_path / "mixed", *settings)
    assert "Continuing from step" in caplog.text
    train(photos, tmp_path / "one", *settings)
    assert_same_training(tmp_path / "one", tmp_path / "mixed")


def test_two_nodes_agree_on_a_drawn_seed_and_only_the_first_writes(photos, tmp_path):
    port, nodes = free_port(), []
    for node in range(2):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
        launcher += ["--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
        words = train_command(photos, tmp_path / f"node{node}", *COMPARABLE, "seed=null")[1:]
        nodes.append(Process([*launcher, *words]))
    # A torchrun whose peer has failed waits five minutes for it, and would hide what the peer said.
    deadline = time.monotonic() + 240
    while set(statuses := [node.poll() for node in nodes]) in ({None}, {None, 0}) and time.monotonic() < deadline:
        time.sleep(0.05)
    for node in nodes:
        node.send_signal(signal.SIGTERM)
    assert statuses == [0, 0], "\n".join(node.communicate()[1] for node in nodes)
    assert not (tmp_path / "node1").exists()
    seed = json.loads((tmp_path / "node0/provenance.json").read_text())["seed"]
    train(photos, tmp_path / "one", *COMPARABLE, f"seed={seed}")
    assert_same_training(tmp_path / "one", tmp_path / "node0")
