import pytest
import torch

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
