"""Choosing a device and a precision."""

import os
import shutil
from functools import cache

import torch

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, suggest

AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_DEVICES = "Use auto, cpu, cuda, cuda:N or mps."
_NO_CUDA_BUILD = (
    "this machine has an NVIDIA driver, but torch was built without CUDA. "
    "Install a build with CUDA from https://pytorch.org/get-started/locally/, or choose the device cpu."
)


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device for "auto", "cpu", "cuda", "cuda:N" or "mps". Under torchrun, "cuda" is this process's own GPU."""
    text = str(name).strip().lower()
    if text == "auto":
        is_alone = int(os.environ.get("WORLD_SIZE") or 1) == 1
        text = "cuda" if torch.cuda.is_available() else "mps" if is_alone and torch.mps.is_available() else "cpu"
        if text == "cpu" and _lacks_cuda_build():
            _warn_of_idle_gpu()
    kind, colon, number = text.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not number.isdecimal()):
        raise ConfigError(f"unknown device {name!r}. {_DEVICES}")
    if kind == "cuda" and not torch.cuda.is_available() and _lacks_cuda_build():
        raise ConfigError(f"cannot use the device {text}: {_NO_CUDA_BUILD}")
    if not getattr(torch, kind).is_available():
        raise ConfigError(f"cannot use the device {text}: torch {torch.__version__} finds none here. Use cpu or auto.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if index >= (count := torch.cuda.device_count()):
        fix = "Choose a lower number." if number else "Start one process for each GPU."
        raise ConfigError(f"cannot use cuda:{index}: this machine shows {count} GPUs, counted from 0. {fix}")
    return torch.device("cuda", index)


def _lacks_cuda_build() -> bool:
    """As after `pip install` on Windows. The driver brings nvidia-smi."""
    return not torch.backends.cuda.is_built() and shutil.which("nvidia-smi") is not None


@cache
def _warn_of_idle_gpu() -> None:
    if int(os.environ.get("LOCAL_RANK") or 0) == 0:
        log.warning("using the CPU: %s", _NO_CUDA_BUILD)


def pick_precision(name: str, device: torch.device) -> str:
    """Resolve "auto": bf16 on a GPU that has it in hardware, fp16 on an older one, and fp32 on other devices."""
    text = str(name).strip().lower()
    if text != "auto" and text not in AUTOCAST_TYPES:
        raise ConfigError(f"unknown precision {name!r}.{suggest(text, AUTOCAST_TYPES)} Use auto, fp32, bf16 or fp16.")
    if text != "auto":
        return text
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def has_bf16_cpu() -> bool:
    """Whether this CPU multiplies in bf16. Any other only imitates that, more slowly than it does float32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """`tensor` on `device`. The host does not wait for a copy to CUDA, and does for every other.

    Only CUDA keeps the source's memory from being used again until the copy is done.
    """
    if torch.device(device).type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A copy from pageable memory may wait for the stream. `pin_memory()` refuses expanded tensors.
    pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)
