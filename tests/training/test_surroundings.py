"""A run on a machine that is not kind to it."""

import errno
import fcntl
import os
import subprocess
import sys
import time

import pytest
from training_support import assert_same_run, train, train_until

import visgraft
from visgraft import VisgraftError
from visgraft.core.files import cache_folder

OFTEN = "checkpoint.every_steps=2"


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return train(photos, tmp_path_factory.mktemp("unbroken")).folder


def lost_stream(kind):
    if kind == "full":
        return os.open("/dev/full", os.O_WRONLY)
    near, far = os.pipe() if kind == "pipe" else os.openpty()
    os.close(near)
    return far


@pytest.mark.parametrize("kind", ["full", "pipe", "terminal"])
def test_a_lost_standard_error_costs_nothing(photos, tmp_path, unbroken, kind, monkeypatch):
    with os.fdopen(lost_stream(kind), "wb", buffering=0) as stream, monkeypatch.context() as patch:
        patch.setattr("logging.root.handlers", [])  # pytest's would get the notes instead.
        patch.setattr(sys, "stderr", type(sys.__stderr__)(stream, write_through=True))
        train(photos, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_notes_that_were_never_written_do_not_change_the_exit_status():
    code = "from visgraft.core.console import log; log.info('lost'); print('done')"
    with os.fdopen(lost_stream("full"), "wb") as stream:
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        assert subprocess.check_output([sys.executable, "-c", code], stderr=stream, env=variables) == b"done\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_folder_whose_name_is_not_utf8(photos, tmp_path, unbroken, caplog):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    train_until(3, photos, folder, OFTEN)
    train(photos, folder)
    assert "Continuing from step 2" in caplog.text
    assert_same_run(folder, unbroken)
    assert len(visgraft.load(folder, trust_code=True).predict(photos / "val")) == 7


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_mount_without_locks_gets_a_warning(photos, tmp_path, unbroken, number, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    train_until(3, photos, tmp_path, OFTEN)
    train(photos, tmp_path)
    assert caplog.text.count("cannot be locked") == 2
    assert_same_run(tmp_path, unbroken)


def test_the_drafts_of_killed_writers_go(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    train_until(3, photos, tmp_path / "run", OFTEN)
    cache_folder("weights").mkdir()
    dead = [tmp_path / each / ".model.safetensors.0badf00d.partial" for each in ("run", "cache/weights")]
    others = [tmp_path / "run/.notes.partial", tmp_path / "cache/weights/.live.0badf00d.partial"]
    for path in (*dead, *others):
        path.touch()
    os.utime(dead[1], (0, time.time() - 86_400))
    train(photos, tmp_path / "run")
    cache_folder("weights")
    assert not any(path.exists() for path in dead) and all(path.exists() for path in others)


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, "SLURM_STEP_NUM_TASKS is 2"),
        ({}, "SLURM_NTASKS is 4"),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "1"}, None),
        ({"ENVIRONMENT": "BATCH"}, None),
        ({"SLURM_PTY_PORT": "44263"}, None),
    ],
)
def test_slurm_tasks_that_nothing_joins_are_refused(monkeypatch, variables, named):
    for name, value in ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    if named is None:
        assert visgraft.setup(device="cpu").size == 1
    else:
        with pytest.raises(VisgraftError, match=f"{named}.*torchrun"):
            visgraft.setup(device="cpu")
