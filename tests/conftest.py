import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import is_hypothesis_test, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Each worker has one core. torch reads this when it is imported, which is later.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_xdist_auto_num_workers(config):
    """`pytest` uses the cores, up to 4. With paths it stays in one process, where a debugger and `-s` work."""
    return 0 if config.args_source is config.ArgsSource.ARGS else min(os.cpu_count() or 1, 4)


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="the first case of each test, without property tests, downloads, public data, processes and exports",
    )
    parser.addoption("--slow", action="store_true", help="also the tests that take about a minute each")


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    firsts = {}
    for item in items:
        needs_data = item.get_closest_marker("hub") or "shared_data" in item.fixturenames
        if not needs_data and not is_hypothesis_test(item.function):
            firsts.setdefault(item.function, item)
    config.hook.pytest_deselected(items=[item for item in items if firsts.get(item.function) is not item])
    items[:] = firsts.values()


@pytest.fixture(scope="session", autouse=True)
def slow_work_skips_a_quick_run(pytestconfig):
    """A test is left out by what it does, so that none needs a mark that someone could forget."""
    start = subprocess.Popen.__init__

    def skip(*_, **__):
        pytest.skip("--quick leaves out tests that start Python or export a model")

    def start_any_but_python(process, words, *more, **options):
        (skip if words[0] == sys.executable else start)(process, words, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr(subprocess.Popen, "__init__", start_any_but_python)
            patch.setattr("processes.Process.__init__", skip)
            patch.setattr("torch.onnx.export", skip)
        yield


def pytest_collection_finish():
    # The libraries' million objects never become garbage, and each full collection would visit them all.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("VISGRAFT_TEST_DATA"):
        pytest.skip("tests that download weights run when VISGRAFT_TEST_DATA is set")
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("slow tests run with --slow")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets."""
    if not os.environ.get("VISGRAFT_TEST_DATA"):
        pytest.skip("VISGRAFT_TEST_DATA is not set")
    return Path(os.environ["VISGRAFT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISGRAFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """An image folder with 21 training and 7 validation photos. Tests must not change it."""
    from training_support import draw_photos

    folder = tmp_path_factory.mktemp("photos")
    draw_photos(folder / "train", 7)
    draw_photos(folder / "val", 3, seed=1)
    for extra in ("green/2.png", "red/2.png"):
        (folder / "val" / extra).unlink()
    return folder


@pytest.fixture
def pretend_device():
    """While the test runs, "cuda" is the device of `pretend_cuda.py`."""
    from pretend_cuda import pretend_cuda

    with pretend_cuda() as device:
        yield device
