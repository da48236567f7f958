"""Full disks, closed pipes, terminals and encodings."""

import io
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from disk_support import disk_full_at
from processes import Process
from training_support import train

from visgraft import load
from visgraft.data import write_tsv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and odd names")

PRINTING = [
    "--version",
    "train --help",
    "predict r d --trust-code",
    "evaluate r d --trust-code",
    "weights show r",
    "data check d",
    "data index a.tsv",
    "data pack d --out p",
]


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def home(photos, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").symlink_to(photos)
    Path("r").symlink_to(trained)
    write_tsv([["a", "b"]], "a.tsv")


@pytest.fixture(scope="module")
def odd(photos, tmp_path_factory):
    """A run and its data, with odd class names."""
    folder = tmp_path_factory.mktemp("odd")
    for name, odd_name in zip(("red", "green", "blue"), ("a\x1b[31mred", "猫", os.fsdecode(b"caf\xe9")), strict=True):
        shutil.copytree(photos / "train" / name, folder / "d" / odd_name)
    return train(folder / "d", folder / "r", "epochs=1").folder, folder / "d"


@pytest.mark.parametrize("buffering", [1, -1])
@pytest.mark.parametrize("words", PRINTING)
def test_a_full_standard_output_is_one_message(visgraft, home, words, buffering):
    with Path("/dev/full").open("w", buffering) as full, redirect_stdout(full):
        status, _, error = visgraft(*words.split())
    assert status == 2 and error.splitlines()[-1].startswith("error: cannot write to standard output: No space")


@pytest.mark.parametrize("words", PRINTING)
def test_a_reader_that_leaves_ends_the_command_quietly(visgraft, home, words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe):
        status, _, error = visgraft(*words.split())
    assert status == 141 and "error" not in error


def test_predict_without_a_standard_output(visgraft, home):
    with redirect_stdout(None):
        assert visgraft(*PRINTING[2].split())[0] == 0


def test_a_mistake_is_status_2_when_no_stream_takes_it():
    code = "import os; [os.dup2(os.open('/dev/full', os.O_WRONLY), fd) for fd in (1, 2)]\n"
    assert Process([sys.executable, "-c", code + "import visgraft.__main__", "--version"]).wait() == 2


@pytest.mark.parametrize(
    "words",
    [
        "predict r d --trust-code --out new/p.csv",
        "predict r d --trust-code --out new/p.json",
        "data preview d --model test_resnet --image-size 16 --count 1 --out new/p.jpg",
        "data preview d --model test_resnet --image-size 16 --count 1 --out new/p.png",
        "weights convert r --into training_support:tiny --out new/m.safetensors",
    ],
)
def test_a_full_disk_leaves_no_file_cut_short(visgraft, home, words):
    with disk_full_at(300):
        status, _, error = visgraft(*words.split())
    assert status == 2 and f"cannot write {words.split()[-1]}" in error
    assert [path.suffix for path in Path("new").iterdir()] == [".progress"] * words.startswith("predict")


def test_a_deleted_working_folder_is_named(visgraft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert "working folder has been deleted" in visgraft("data", "check", "d")[2]


def test_a_link_to_itself_is_one_message(visgraft, home):
    Path("loop").symlink_to("loop")
    assert visgraft("evaluate", "r", "loop", "--trust-code")[0] == 2


def test_a_file_gets_utf8_and_names_as_they_are(visgraft, odd):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as file:
        assert visgraft("predict", *odd, "--top-k", 3, "--trust-code")[0] == 0
    row = file.buffer.getvalue().splitlines()[1].split(b",")
    assert set(row[1::2]) == {b"a\x1b[31mred", "猫".encode(), b"caf\xe9"}


@pytest.mark.parametrize(("encoding", "cat"), [("utf-8", "猫"), ("cp1252", r"\u732b")])
def test_a_terminal_gets_names_spelt_out(visgraft, odd, encoding, cat, tmp_path):
    commands = [["predict", *odd, "--trust-code"], ["data", "check", odd[1]]]
    for words in [*commands, ["data", "pack", odd[1] / "猫", "--out", tmp_path / "猫a\x1b[31mred"]]:
        with redirect_stdout(Terminal(io.BytesIO(), encoding)) as terminal:
            assert visgraft(*words)[0] == 0
        shown = terminal.buffer.getvalue().decode(encoding)
        assert r"a\x1b[31mred" in shown and cat in shown and "\x1b" not in shown


def test_python_spells_names_out_on_a_terminal_too(odd):
    with redirect_stdout(Terminal(io.BytesIO(), "utf-8", write_through=True)) as terminal:
        load(odd[0], trust_code=True).write(odd[1])
    assert rb"a\x1b[31mred" in terminal.buffer.getvalue()


def test_under_torchrun_each_message_is_given_once(visgraft, tmp_path, monkeypatch):
    def error_of(rank, data):
        (folder := tmp_path / f"attempt_0/{rank}").mkdir(parents=True)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(folder / "error.json"))
        status, _, error = visgraft("train", data)
        assert status == 2
        return error

    assert "nowhere" in error_of(1, "nowhere") and error_of(0, "nowhere") == ""
    assert "elsewhere" in error_of(2, "elsewhere")
