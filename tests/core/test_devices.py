import pytest
import torch
from pretend_cuda import pretend_cuda

from visgraft.core import devices
from visgraft.core.batch import Batch
from visgraft.core.devices import pick_device, pick_precision
from visgraft.core.errors import ConfigError


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:-1", "0", ""])
def test_an_unknown_device_lists_the_known(name):
    with pytest.raises(ConfigError, match="Use auto, cpu, cuda"):
        pick_device(name)


def test_a_missing_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device(" CPU ") == torch.device("cpu")
    with pytest.raises(ConfigError, match="finds none here"):
        pick_device("cuda")


def test_each_process_takes_its_own_gpu(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert pick_device("auto") == pick_device("cuda") == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ConfigError, match="one process for each GPU"):
        pick_device("auto")


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_precision_is_mixed_only_on_cuda(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert pick_precision("auto", torch.device("cuda")) == expected
    assert pick_precision("auto", torch.device("cpu")) == "fp32"
    with pytest.raises(ConfigError, match="Did you mean"):
        pick_precision("bfloat16", torch.device("cpu"))


@pytest.mark.parametrize(("has_driver", "is_built"), [(True, False), (True, True), (False, False)])
def test_a_gpu_that_this_torch_cannot_use_is_pointed_out_once(monkeypatch, caplog, has_driver, is_built):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr("shutil.which", lambda name: name if has_driver else None)
    devices._warn_of_idle_gpu.cache_clear()
    is_idle = has_driver and not is_built
    assert pick_device("cpu").type == "cpu" and not caplog.text
    assert pick_device().type == pick_device().type == "cpu"
    assert caplog.text.count("built without CUDA") == is_idle
    with pytest.raises(ConfigError, match="built without CUDA" if is_idle else "finds none here"):
        pick_device("cuda")


def test_only_a_copy_to_cuda_goes_on_in_the_background(monkeypatch):
    """MPS may read the source later, when the loader has filled it with another batch."""
    copies = []

    def record(tensor, device, non_blocking=False):
        copies.append((str(device), non_blocking, tensor.is_pinned()))
        return tensor

    batch = Batch(torch.zeros(1, 3, 2, 2), None, ["a"], torch.tensor([[2, 2]]))
    with pretend_cuda(), monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", record)
        for device in ("mps", "cpu", "cuda"):
            batch.to(device, non_blocking=True)
    assert set(copies) == {("mps", False, False), ("cpu", False, False), ("cuda", True, True)}
