import pytest

from visgraft.core.errors import RunError
from visgraft.runs import find_last_checkpoint

FILES = ["model_0002500.pth", "model_0012000.pth", "checkpoint-0009000/model.bin", "model.bin"]


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("text", "name", "step"),
    [
        ("model_0002500.pth", "model_0002500.pth", 2500),
        ("\ufeff./output/model_0002500.pth\r\n", "model_0002500.pth", 2500),
        ("/cluster/checkpoint-5/run/model_0002500.pth\n", "model_0002500.pth", 2500),
        ("D:\\runs\\checkpoint-0009000\\model.bin", "checkpoint-0009000/model.bin", 9000),
        ("out/checkpoint-0009000/", "checkpoint-0009000", 9000),
        ("", "model_0012000.pth", 12000),
    ],
)
def test_follows_the_pointer_wherever_it_was_written(folder, caplog, text, name, step):
    (folder / "last_checkpoint").write_bytes(text.encode())
    assert find_last_checkpoint(folder) == (folder / name, step)
    assert not caplog.messages


def test_the_final_model_has_no_step_in_its_name(folder):
    (folder / "model_final.pth").touch()
    assert find_last_checkpoint(folder) == (folder / "model_final.pth", None)
    (folder / "last_checkpoint").write_text("out/model_final.pth")
    assert find_last_checkpoint(folder) == (folder / "model_final.pth", None)


def test_a_stale_pointer_warns_and_takes_the_newest(folder, caplog):
    (folder / "last_checkpoint").write_text("checkpoint-0020000/model.bin")
    assert find_last_checkpoint(folder) == (folder / "model_0012000.pth", 12000)
    assert "which is not there" in caplog.text


def test_nothing_to_find(tmp_path):
    assert find_last_checkpoint(tmp_path) is None and find_last_checkpoint(tmp_path / "absent") is None
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    with pytest.raises(RunError, match="no other checkpoint"):
        find_last_checkpoint(tmp_path)
