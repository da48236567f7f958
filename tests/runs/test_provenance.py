import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from visgraft.core.errors import RunError
from visgraft.runs import fingerprint_tensors, write_provenance


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def record(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))

    def record(seed=1, **options):
        write_provenance(
            tmp_path / "run", seed=seed, fingerprints={"data": "abc"}, device="cpu", processes=2, **options
        )
        return json.loads((tmp_path / "run" / "provenance.json").read_text())

    return record


def test_the_users_commit_and_diff_restore_their_code(record, tmp_path):
    git("init", "-b", "trial")
    git("config", "color.ui", "always")
    git("config", "diff.noprefix", "true")
    Path("train.py").write_text("lr = 1\n")
    git("add", ".")
    assert record()["git"]["commit"] is None
    git("commit", "-m", "Start")
    Path("notes.txt").touch()
    clean = {"commit": git("rev-parse", "HEAD"), "branch": "trial", "dirty": False, "diff": None}
    clean |= {"changed": [], "diff_sha256": None}
    assert record()["restarts"][-1]["git"] == clean | {"untracked": ["notes.txt"]}
    Path("train.py").write_text("lr = 2\n")
    state = record(save_diff=True)["restarts"][-1]["git"]
    assert state["dirty"]
    saved = tmp_path / "run" / state["diff"]
    assert saved.stat().st_mode & 0o777 == 0o600
    assert hashlib.sha256(saved.read_bytes()).hexdigest() == state["diff_sha256"]
    Path("train.py").write_text("lr = 1\n")
    git("apply", tmp_path / "run" / state["diff"])
    assert Path("train.py").read_text() == "lr = 2\n"


def test_uncommitted_changes_are_known_by_name_and_digest_alone(record, tmp_path):
    git("init")
    git("remote", "add", "origin", "https://me:SECRET@example.invalid/code.git")
    Path(".env").write_text("KEY=\n")
    git("add", ".")
    git("commit", "-m", "Start")
    Path(".env").write_text("KEY=SECRET\n")
    first = record()["git"]
    Path(".env").write_text("KEY=OTHER SECRET\n")
    second = record()["restarts"][0]["git"]
    assert (first["dirty"], first["changed"], first["diff"]) == (True, [".env"], None)
    assert first["diff_sha256"] != second["diff_sha256"]
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["provenance.json"]
    assert "SECRET" not in (tmp_path / "run/provenance.json").read_text()


def test_no_repository_and_no_git_are_fine(record, monkeypatch):
    first = record()
    assert (first["git"], first["seed"], first["fingerprints"]) == (None, 1, {"data": "abc"})
    assert (first["versions"]["torch"], first["hardware"]["processes"]) == (torch.__version__, 2)
    git("init")
    monkeypatch.setenv("PATH", "")
    second = record(seed=2)
    assert second | {"restarts": []} == first
    assert [(start["seed"], start["git"]) for start in second["restarts"]] == [(2, None)]


def test_secrets_stay_out_of_the_command(record, monkeypatch):
    words = {
        "--weights=https://me:p@ss@example.com/a.pth?sig=abc": "--weights=https://***@example.com/a.pth?***",
        "--hf-token": "--hf-token",
        "abc": "***",
        "log.api_key=abc": "log.api_key=***",
        "tokenizer=roberta": "tokenizer=roberta",
        "hf:org/name@main": "hf:org/name@main",
    }
    monkeypatch.setattr(sys, "argv", list(words))
    assert record()["command"] == list(words.values())


def test_a_record_of_format_1_is_continued_and_a_newer_refused(record, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "checkpoint_v1", tmp_path / "run")
    continued = record()
    assert (continued["seed"], len(continued["restarts"])) == (5, 1)
    (tmp_path / "run" / "provenance.json").write_text('{"format_version": 2}')
    with pytest.raises(RunError, match="newer visgraft"):
        record()


def test_a_damaged_record_is_set_aside(record, tmp_path):
    record()
    (tmp_path / "run" / "provenance.json").write_text("{")
    assert record(seed=3)["seed"] == 3
    assert (tmp_path / "run" / "provenance.json.damaged").read_text() == "{"


def test_a_fingerprint_follows_the_values_and_not_their_layout():
    weight = torch.arange(6.0).reshape(2, 3)
    rest = {"count": torch.tensor(1), "none": torch.zeros(0), "half": torch.ones(4, dtype=torch.bfloat16)[::4]}
    same = fingerprint_tensors({"w": weight, **rest})
    assert fingerprint_tensors({**rest, "w": torch.nn.Parameter(weight.T.contiguous().T)}) == same
    changes = [{"v": weight}, {"w": weight + 1}, {"w": weight.reshape(3, 2)}, {"w": weight.view(torch.int32)}]
    assert same not in [fingerprint_tensors(change | rest) for change in changes]
