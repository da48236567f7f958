"""Choosing a device and a precision."""

import os

import torch

from visgraft.core.errors import ConfigError, suggest

AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_DEVICES = "Use auto, cpu, cuda, cuda:N or mps."


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device for "auto", "cpu", "cuda", "cuda:N" or "mps". Under torchrun, "cuda" is this process's own GPU."""
    text = str(name).strip().lower()
    if text == "auto":
        is_alone = int(os.environ.get("WORLD_SIZE") or 1) == 1
        text = "cuda" if torch.cuda.is_available() else "mps" if is_alone and torch.mps.is_available() else "cpu"
    kind, colon, number = text.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not number.isdecimal()):
        raise ConfigError(f"unknown device {name!r}. {_DEVICES}")
    if not getattr(torch, kind).is_available():
        raise ConfigError(f"cannot use the device {text}: torch {torch.__version__} finds none here. Use cpu or auto.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if index >= (count := torch.cuda.device_count()):
        fix = "Choose a lower number." if number else "Start one process for each GPU."
        raise ConfigError(f"cannot use cuda:{index}: this machine shows {count} GPUs, counted from 0. {fix}")
    return torch.device("cuda", index)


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
