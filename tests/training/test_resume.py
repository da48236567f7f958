import errno
import json
import os
import shutil
import signal
import time
from functools import partial

import pytest
from processes import Process
from safetensors.torch import save_file
from training_support import (
    assert_same_run,
    run,
    same_weights,
    snapshot,
    tiny,
    train,
    train_command,
    train_until,
)

import visgraft
from visgraft import VisgraftError
from visgraft.runs.store import CheckpointStore

EVERYTHING = [
    "epochs=3",
    "checkpoint.every_steps=1",
    "optim.ema=0.9",
    "optim.accumulate=2",
    "optim.clip=1",
    "model.freeze=layer1",
    "model.unfreeze=[{epoch: 1}]",
    "augment=[RandomResizedCrop, HorizontalFlip, {name: ColorJitter, contrast: 0.4}]",
]


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return train(photos, tmp_path_factory.mktemp("unbroken"), *EVERYTHING).folder


@pytest.mark.parametrize("step", range(9))
def test_resuming_from_every_step_is_exact(photos, tmp_path, unbroken, step):
    train_until(step, photos, tmp_path, *EVERYTHING, "workers=0")
    train(photos, tmp_path, *EVERYTHING, "workers=3", "checkpoint.every_steps=4")
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("more", [["precision=fp16"], ["model.name=test_resnet", "image_size=32"]], ids=str)
def test_resuming_is_exact_with_a_loss_scale_and_with_channels_last_weights(photos, tmp_path, more):
    settings = ["checkpoint.every_steps=2", "final_model=last", *more]
    train(photos, tmp_path / "unbroken", *settings)
    train_until(5, photos, tmp_path / "broken", *settings)
    train(photos, tmp_path / "broken", *settings)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_drawn_seed_and_a_fitted_head_come_back(photos, tmp_path):
    save_file(tiny(10).state_dict(), tmp_path / "start.safetensors")
    settings = ["seed=null", "model.pretrained=true", f"model.weights={tmp_path / 'start.safetensors'}"]
    train_until(2, photos, tmp_path / "broken", *settings)
    train(photos, tmp_path / "broken", *settings)
    visgraft.train(config=tmp_path / "broken/config.yaml", out=tmp_path / "unbroken")
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_first(photos, tmp_path, unbroken, number, caplog, request):
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))  # nohup
    rare = "checkpoint.every_steps=100"
    ended = train_until(4, photos, tmp_path, *EVERYTHING, rare, action=lambda: os.kill(os.getpid(), number))
    assert isinstance(ended, KeyboardInterrupt) if number == signal.SIGINT else ended.code == 128 + number
    train(photos, tmp_path, *EVERYTHING)
    assert "Continuing from step 5 of 9" in caplog.text
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_newest_checkpoint_falls_back(photos, tmp_path, unbroken, damage, caplog):
    train_until(5, photos, tmp_path, *EVERYTHING)
    newest = max(path for path in (tmp_path / "checkpoints").iterdir() if path.suffix == ".safetensors")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 4
    newest.unlink()
    if damage != "delete":
        newest.write_bytes(content if damage == "flip" else content[:1000])
    train(photos, tmp_path, *EVERYTHING)
    assert "Continuing from step 4" in caplog.text
    assert any(record.levelname == "WARNING" and newest.name in record.getMessage() for record in caplog.records)
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_during_a_save_costs_only_that_checkpoint(photos, tmp_path, unbroken, monkeypatch, caplog):
    write, sync = CheckpointStore.write, os.fsync

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_to_a_disk_that_fills(self, step, *rest):
        monkeypatch.setattr(os, "fsync", fail if step == 5 else sync)
        try:
            write(self, step, *rest)
        finally:
            monkeypatch.setattr(os, "fsync", sync)

    monkeypatch.setattr(CheckpointStore, "write", write_to_a_disk_that_fills)
    train_until(5, photos, tmp_path, *EVERYTHING)
    train(photos, tmp_path, *EVERYTHING)
    assert "step 5 was not saved" in caplog.text and "Continuing from step 4" in caplog.text
    assert_same_run(tmp_path, unbroken)


def test_a_finished_run_says_so_and_changes_nothing(photos, unbroken, caplog):
    before = snapshot(unbroken)
    assert train(photos, unbroken, *EVERYTHING).metrics["count"] == 7
    assert "already finished" in caplog.text and snapshot(unbroken) == before


def test_a_lost_model_file_is_made_again(photos, tmp_path, unbroken):
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    (copy / "model.safetensors").unlink()
    train(photos, copy, *EVERYTHING)
    assert_same_run(copy, unbroken)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*EVERYTHING, "optim.lr=0.5"], "optim.lr was 0.02 and is now 0.5"),
        ([*EVERYTHING, "seed=9", "epochs=4"], "epochs was 3 and is now 4; seed was 1 and is now 9"),
        ([*EVERYTHING, "optim.warmup=0.5"], "optim.warmup was 0.1"),
        (EVERYTHING[:-1], "augment was .* and is now not set"),
    ],
)
def test_changed_settings_are_named_and_refused(photos, unbroken, settings, message):
    before = snapshot(unbroken)
    with pytest.raises(VisgraftError, match=message):
        train(photos, unbroken, *settings)
    assert snapshot(unbroken) == before


def test_changed_data_is_refused_but_moved_data_is_not(photos, tmp_path, unbroken):
    train_until(4, photos, tmp_path / "run", *EVERYTHING)
    moved, changed = (shutil.copytree(photos, tmp_path / name) for name in ("moved", "changed"))
    shutil.copy(changed / "val/red/0.png", changed / "val/blue/0.png")
    with pytest.raises(VisgraftError, match="validation data has changed"):
        train(changed, tmp_path / "run", *EVERYTHING)
    (changed / "train/red/0.png").unlink()
    with pytest.raises(VisgraftError, match="had 21 images and now has 20"):
        train(changed, tmp_path / "run", *EVERYTHING)
    train(moved, tmp_path / "run", *EVERYTHING)
    assert_same_run(tmp_path / "run", unbroken)


def test_changed_starting_weights_are_refused(photos, tmp_path):
    train_until(1, photos, tmp_path, "model.pretrained=true", weights=tiny().state_dict())
    with pytest.raises(VisgraftError, match="starting weights have changed"):
        train(photos, tmp_path, "model.pretrained=true", weights={k: v + 1 for k, v in tiny().state_dict().items()})


def test_the_command_survives_sigkill_and_keeps_a_second_one_out(photos, tmp_path):
    settings = [*EVERYTHING, "epochs=60"]
    broken, log = tmp_path / "broken", tmp_path / "broken/metrics.jsonl"
    with Process(train_command(photos, broken, *settings)) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 10):
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(VisgraftError, match="in use by another run"):
                train(photos, broken, *settings)
        finally:
            process.kill()
    assert not (broken / "summary.json").exists()
    assert run(train_command(photos, broken, *settings, "workers=3"), cold=True).returncode == 0
    assert run(train_command(photos, tmp_path / "unbroken", *settings)).returncode == 0
    assert_same_run(broken, tmp_path / "unbroken")
    assert len(json.loads((broken / "provenance.json").read_text())["restarts"]) == 1


@pytest.mark.cuda
def test_resuming_on_cuda_is_exact_when_deterministic(photos, tmp_path):
    settings = [*EVERYTHING, "device=cuda", "deterministic=true"]
    train(photos, tmp_path / "unbroken", *settings)
    train_until(4, photos, tmp_path / "broken", *settings)
    train(photos, tmp_path / "broken", *settings)
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")
