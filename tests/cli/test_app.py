import io
import os
import shutil
import sys

import pytest
from training_support import train_command

import visgraft
from visgraft.cli.app import main


def output_of(*words):
    """The bytes that a successful command writes to a strict UTF-8 standard output."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["visgraft", *map(str, words)])
        patch.setattr(sys, "stdout", output)
        main()
    assert ended.value.code == 0
    return output.buffer.getvalue()


def test_version():
    assert output_of("--version") == f"visgraft {visgraft.__version__}\n".encode()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_names_reach_standard_output(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, photo = os.fsdecode(b"~no-such-user-\xe9"), os.fsdecode(b"caf\xe9.png")
    shutil.copy(photos / "val/red/0.png", photo)
    assert output_of(*train_command(photos, out, "epochs=1")[3:]).startswith(b"~no-such-user-")
    assert b"\ncaf\xe9.png," in output_of("predict", (tmp_path / out).rename("run"), photo, "--trust-code")


def test_a_config_in_the_home_of_an_unknown_user_is_just_missing():
    with pytest.raises(visgraft.VisgraftError, match="~no-such-user"):
        visgraft.load_config("~no-such-user/job.yaml")
