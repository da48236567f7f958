import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from visgraft.runs import StopRequest


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_signal_sets_the_flag_and_a_second_ctrl_c_stops(number):
    before = handlers()
    with StopRequest() as stop:
        assert stop.signal is None
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)
        assert stop.signal == number
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert handlers() == before


def test_off_the_main_thread_it_does_nothing():
    def inside():
        with StopRequest() as stop:
            return stop.signal, handlers()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(inside).result() == (None, handlers())


def test_a_forked_worker_can_still_be_ended():
    with StopRequest():
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["nohup", "own"])
def test_a_hangup_that_is_ignored_or_handled_stays_so(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with StopRequest() as stop:
            signal.raise_signal(signal.SIGHUP)
            assert stop.signal is None and signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, before)
