import json
import signal
import time
from pathlib import Path

import pytest
from ranks import finish_ranks, start_ranks
from safetensors.torch import load_file

from visgraft.runs import fingerprint_tensors

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"


def run_example(folder, size, *, signal_number=None, after_step=0):
    ranks = start_ranks(size, EXAMPLE, folder)
    if signal_number:
        while len(steps(folder)) < after_step and ranks[0].poll() is None:
            time.sleep(0.002)
        ranks[-1].send_signal(signal_number)
    return finish_ranks(ranks)


def steps(folder):
    return (folder / "metrics.jsonl").read_text().splitlines() if (folder / "metrics.jsonl").exists() else []


def newest(folder):
    return max(folder.glob("checkpoints/step-*"))


@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_loop_ends_bit_identical(tmp_path, size):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert run_example(unbroken, size)[0][0] == 0
    assert run_example(broken, size, signal_number=signal.SIGKILL, after_step=25)[-1][0] == -signal.SIGKILL
    if size == 1:
        note = run_example(broken, size, signal_number=signal.SIGTERM, after_step=len(steps(broken)) + 13)[0][2]
        stopped = len(steps(broken))
        assert f"Stopped at step {stopped}." in note and newest(broken).name == f"step-{stopped:09d}.safetensors"
    assert run_example(broken, size)[0][0] == 0
    assert fingerprint_tensors(load_file(newest(broken))) == fingerprint_tensors(load_file(newest(unbroken)))
    assert steps(broken) == steps(unbroken)
    assert [json.loads(line)["step"] for line in steps(broken)] == list(range(1, 321))
