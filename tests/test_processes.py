"""The forked processes that other tests rely on behave as started ones do."""

import signal
import sys

import pytest
from processes import Process
from training_support import command, run


def test_a_process_has_its_own_arguments_variables_folder_and_exit(tmp_path):
    code = "import atexit, os, sys; atexit.register(print, *sys.argv, os.environ['WORD'], os.getcwd()); sys.exit('bad')"
    process = Process([sys.executable, "-c", code, "one"], cwd=tmp_path, WORD="two")
    assert (*process.communicate(), process.returncode) == (f"-c one two {tmp_path.resolve()}\n", "bad\n", 1)


def test_a_signal_shows_in_the_status():
    with Process([sys.executable, "-c", "import time; time.sleep(300)"]) as process:
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL


def test_the_server_has_imported_the_package_and_shares_no_random_state():
    code = "import sys; assert 'processes_preload' in sys.modules\n"
    code += "import numpy, random, torch; print(numpy.random.rand(), random.random(), torch.initial_seed())"
    first, second = (Process([sys.executable, "-c", code]).communicate()[0].split() for _ in range(2))
    assert len({*first, *second}) == 6


@pytest.mark.parametrize("processes", [1, 2])
def test_a_failed_command_is_reported(tmp_path, processes):
    job = run(command("train", tmp_path / "nothing", "--out", tmp_path / "run", processes=processes))
    assert job.returncode == 2 and job.stderr.count("error: ") == processes
