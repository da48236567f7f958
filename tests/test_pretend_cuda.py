"""Each check of the pretend device can fail, and leaves correct code alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from pretend_cuda import DEVICE, is_on_device, pretend_cuda
from torch import nn


def ones(*shape, **options):
    return torch.ones(shape or (3,), device="cuda", **options)


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_results_stay_on_the_device_until_they_are_copied(pretend_device):
    layer, host = nn.Linear(3, 2).to("cuda"), torch.ones(3)
    layer(host.cuda()).sum().backward()
    there = [layer.weight, layer.weight.grad, copy.deepcopy(layer).bias, ones()[1:], ones().new_zeros(2), ones() * 2]
    there += [host.to(ones()), ones().double(), torch.as_tensor(host, device="cuda"), ones().new_tensor([1])]
    assert [(each.device, each.is_cuda, each.is_cpu) for each in there] == [(DEVICE, True, False)] * len(there)
    here = [host, ones().cpu(), ones().to(host), torch.zeros_like(ones(), device="cpu"), torch.tensor([1])]
    assert [each.device.type for each in here] == ["cpu"] * len(here)


def test_tensors_of_two_devices_are_refused(pretend_device):
    for mix in (lambda: ones() + torch.ones(3), lambda: nn.Linear(3, 2)(ones()), lambda: torch.ones(3)[ones().long()]):
        with pytest.raises(RuntimeError, match="on the same device"):
            mix()
    assert (ones() + torch.tensor(1.0)).is_cuda


def test_numpy_needs_a_copy(pretend_device):
    with pytest.raises(TypeError, match="to numpy"):
        ones().numpy()
    assert ones().cpu().numpy().tolist() == [1, 1, 1]


WAITS = {
    "item": (lambda: ones().sum().item(), "_local_scalar_dense"),
    "if": (lambda: bool(ones().any()), "_local_scalar_dense"),
    "tolist": (lambda: ones().tolist(), "tolist"),
    "mask": (lambda: ones()[ones() > 0], "index"),
    "nonzero": (lambda: ones().nonzero(), "nonzero"),
    "synchronize": (lambda: torch.cuda.synchronize(), "synchronize"),
    "cpu": (lambda: ones().cpu(), "blocking copy"),
    "to": (lambda: torch.ones(3).to("cuda"), "blocking copy"),
    "copy_": (lambda: ones().copy_(torch.ones(3)), "blocking copy"),
    "tensor": (lambda: torch.tensor([1], device="cuda"), "blocking copy"),
    "new_tensor": (lambda: ones().new_tensor([1]), "blocking copy"),
    "list index": (lambda: ones()[[0, 2]], "blocking copy"),
    "host index": (lambda: ones()[torch.tensor([0])], "blocking copy"),
    "pageable": (lambda: torch.ones(3).to("cuda", non_blocking=True), "copy from pageable memory"),
}


def test_each_wait_is_noted_with_its_line():
    for name, (action, cause) in WAITS.items():
        with pretend_cuda() as device:
            action()
        assert device.waits() == {f"tests/test_pretend_cuda.py:{action.__code__.co_firstlineno} {cause}": 1}, name


def test_queued_work_is_no_wait(pretend_device):
    torch.ones(3).pin_memory().to("cuda", non_blocking=True)
    torch.empty(3, pin_memory=True)[1:].cuda(non_blocking=True)
    torch.as_tensor(ones()).to("cuda")[ones().long()].where(ones() > 0, 0.0)
    ones()[ones() > 0] = 2.0
    assert F.one_hot(ones().long(), 2).is_cuda
    torch.ones(3).sum().item()
    assert pretend_device.waits() == {}


def test_waits_are_told_apart_by_their_callers(pretend_device):
    def read():
        ones().tolist()

    read()
    ones().cpu()
    assert (len(pretend_device.waits()), len(pretend_device.waits(read.__qualname__))) == (2, 1)


UNREPEATABLE = {
    "grid_sampler_2d_backward": lambda x: F.grid_sample(x, x.new_zeros(1, 2, 2, 2), align_corners=False),
    "upsample_bicubic2d_backward": lambda x: torch._C._nn.upsample_bicubic2d(x, (7, 7), False),
    "_adaptive_avg_pool2d_backward": lambda x: F.adaptive_avg_pool2d(x, 3),
    "nll_loss2d_forward": lambda x: F.cross_entropy(x, x.new_zeros(1, 4, 4, dtype=torch.long)),
}


def test_deterministic_mode_refuses_what_cuda_cannot_repeat(pretend_device, deterministic):
    for name, op in UNREPEATABLE.items():
        deterministic(False)
        op(ones(1, 2, 4, 4, requires_grad=True)).sum().backward()
        deterministic(True)
        op(torch.ones(1, 2, 4, 4, requires_grad=True)).sum().backward()
        with pytest.raises(RuntimeError, match=f"{name} on CUDA does not have a deterministic implementation"):
            op(ones(1, 2, 4, 4, requires_grad=True)).sum().backward()
        deterministic(True, warn_only=True)
        with pytest.warns(UserWarning, match=name):
            op(ones(1, 2, 4, 4, requires_grad=True)).sum().backward()


def test_autocast_lowers_the_precision(pretend_device):
    with torch.autocast("cuda", torch.bfloat16):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.bfloat16


def test_nothing_is_left_behind():
    before = torch.cuda.is_available(), torch.empty, torch.Tensor.is_pinned
    with pretend_cuda():
        assert torch.cuda.is_available()
    assert (torch.cuda.is_available(), torch.empty, torch.Tensor.is_pinned) == before
    assert not is_on_device(torch.ones(1))
