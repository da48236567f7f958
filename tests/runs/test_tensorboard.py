import sys

import pytest

from visgraft import VisgraftError
from visgraft.runs.tensorboard import TensorBoardLog, require_tensorboard


def shown(folder, name):
    """What TensorBoard's own reader makes of the folder."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload().Tensors(name)
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_a_resume_replaces_the_steps_after_its_checkpoint(tmp_path):
    killed = TensorBoardLog(tmp_path, 1)
    for step in range(1, 6):
        killed.add(step, {"loss": 1.0, "note": "text", "absent": None})
    assert len(shown(tmp_path, "loss")) == 5
    killed.close()
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-7])

    resumed = TensorBoardLog(tmp_path, 3)
    resumed.add(3, {"loss": 2})
    resumed.close()
    assert shown(tmp_path, "loss") == [(1, 1.0), (2, 1.0), (3, 2.0)]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "taken").touch()
    board = TensorBoardLog(tmp_path / "taken", 1)
    board.add(1, {"loss": 1.0})
    board.close()
    assert len(caplog.records) == 1 and "without TensorBoard" in caplog.text


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(VisgraftError, match=r'pip install "visgraft\[tensorboard\]"'):
        require_tensorboard()


def test_a_resume_on_a_machine_whose_clock_is_behind_still_comes_last(tmp_path, monkeypatch):
    for clock, first, last, loss in ((2e9, 1, 5, 1.0), (2e9 - 60, 3, 3, 2.0)):
        monkeypatch.setattr("time.time", lambda clock=clock: clock)
        board = TensorBoardLog(tmp_path, first)
        for step in range(first, last + 1):
            board.add(step, {"loss": loss})
        board.close()
    assert shown(tmp_path, "loss") == [(1, 1.0), (2, 1.0), (3, 2.0)]
