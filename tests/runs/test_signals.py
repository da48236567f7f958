import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from visgraft.runs import StopRequest


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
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
