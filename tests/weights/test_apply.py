"""A load is all or nothing, whatever stops it."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from weight_models import refusal, small_resnet

from visgraft import load_weights, match_weights


class Disturbed(TorchFunctionMode):
    """Calls `disturb` before those copies that change a tensor and whose count is in `at`."""

    def __init__(self, at, disturb):
        super().__init__()
        self.at, self.disturb, self.count = at, disturb, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and args[0] is not args[1]:
            self.count += 1
            if self.count in self.at:
                self.disturb()
        return function(*args, **kwargs or {})


def raising(kind):
    def disturb():
        raise kind

    return disturb


def is_loaded(model, tensors):
    return all(torch.equal(tensor, tensors[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("with_plan", [False, True])
def test_ctrl_c_held_down_waits_for_the_last_tensor(with_plan, request):
    tensors, model = small_resnet().state_dict(), small_resnet(seed=1)
    load = match_weights(model, tensors).apply if with_plan else load_weights
    # A job in the background starts with the signal ignored.
    handler = signal.default_int_handler
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    with pytest.raises(KeyboardInterrupt), Disturbed(range(9, 999), lambda: signal.raise_signal(signal.SIGINT)):
        load(model, tensors)
    assert is_loaded(model, tensors) and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, MemoryError])
def test_an_exception_in_another_thread_is_raised_after_the_last_tensor(kind):
    tensors, model = small_resnet().state_dict(), small_resnet(seed=1)

    def load():
        with Disturbed({9, 10, 30}, raising(kind)):
            load_weights(model, tensors)

    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(load).exception(), kind)
    assert is_loaded(model, tensors)


def test_a_tensor_that_cannot_be_written_is_found_before_any_is():
    model = small_resnet(seed=1)
    model.fc.bias = nn.Parameter(torch.zeros(1).expand(10))
    assert "fc.bias cannot be written" in refusal(model, small_resnet().state_dict())


def test_a_device_that_fails_for_good_is_not_reported_as_a_refusal():
    tensors, model = small_resnet().state_dict(), small_resnet(seed=1)
    with pytest.raises(RuntimeError, match="only 8 of"), Disturbed(range(9, 999), raising(OSError)):
        load_weights(model, tensors)
