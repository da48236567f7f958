import errno
import os
import shutil
import stat

import pytest

from visgraft.core.errors import WriteError
from visgraft.core.outputs import Output


@pytest.fixture(autouse=True, params=["attributes", "cache"])
def receipts(request, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.chdir(tmp_path)
    if request.param == "cache":
        for name in ("setxattr", "getxattr"):
            monkeypatch.setattr(os, name, unsupported, raising=False)


def write(path, text="a,cat\n", kind="predict", **options):
    output = Output(path, kind, **options)
    with output.writing() as partial:
        partial.write_text(text)
    return output.path


def test_a_command_can_run_again():
    write("new/p.csv")
    assert write("new/../new/p.csv", "a,dog\n").read_text() == "a,dog\n"


def test_a_correction_of_the_same_size_and_time_is_kept():
    before = (path := write("p.csv")).stat()
    path.write_text("a,dog\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(WriteError, match=r"p\.csv exists.*--overwrite"):
        Output(path, "predict")
    assert write(path, "new", overwrite=True).read_text() == "new"
    assert write(path, "newer").read_text() == "newer"


def test_a_correction_far_into_a_large_file_is_kept():
    before = (path := write("p.csv", "x" * 2**21)).stat()
    path.write_text("x" * (2**21 - 1) + "y")
    os.utime(path, ns=(0, before.st_mtime_ns + 10**9))
    with pytest.raises(WriteError, match="your own work"):
        Output(path, "predict")


@pytest.mark.parametrize("adopt", [shutil.copy2, os.rename, os.link])
def test_an_output_under_another_name_is_the_users(adopt):
    adopt(write("p.csv"), "labels.csv")
    with pytest.raises(WriteError, match="your own work"):
        Output("labels.csv", "predict")


def test_another_commands_output_and_a_protected_one_are_kept():
    path = write("p.csv")
    with pytest.raises(WriteError, match="earlier `data audit`"):
        Output(path, "data audit")
    path.chmod(0o444)
    with pytest.raises(WriteError, match="write-protected"):
        Output(path, "predict")


@pytest.mark.parametrize("given", ["p.csv", "./in/../p.csv", "soft", "hard", "here/p.csv", "~/p.csv"])
def test_an_input_is_kept_by_any_name(given, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("p.csv")
    (tmp_path / "in").mkdir()
    (tmp_path / "soft").symlink_to("p.csv")
    (tmp_path / "here").symlink_to(".")
    (tmp_path / "hard").hardlink_to("p.csv")
    with pytest.raises(WriteError, match="an input"):
        Output("p.csv", "predict", inputs=["hf:org/name", "a\0b", given])


def test_the_file_behind_a_link_is_never_written(tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    (tmp_path / "p.csv").symlink_to("labels.csv")
    with pytest.raises(WriteError, match="your own work"):
        Output("p.csv", "predict")
    assert write("p.csv", "new", overwrite=True).read_text() == "new"
    assert (tmp_path / "labels.csv").read_text() == "mine"


def test_a_file_saved_during_the_work_is_kept():
    path = write("p.csv")
    with pytest.raises(WriteError, match="your own work"), Output(path, "predict").writing() as partial:
        partial.write_text("new")
        path.write_text("corrected")
    assert path.read_text() == "corrected"


def test_the_mode_is_kept_and_the_draft_is_private(tmp_path):
    (path := tmp_path / "p.csv").touch()  # As mktemp leaves it.
    path.chmod(0o640)
    with Output(path, "predict").writing() as partial:
        partial.write_text("new")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("name", ["folder", "pipe", "file/p.csv", "loop", "x" * 300, "a\0b", "\ud800"], ids=range(7))
def test_a_place_that_takes_no_file_is_refused_at_once(name, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo("pipe")
    with pytest.raises(WriteError, match="cannot write"):
        Output(name, "predict", overwrite=True)


def test_the_longest_name_can_be_written():
    assert write("猫" * 83 + ".csv").exists()
