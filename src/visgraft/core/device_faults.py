"""Tells a fault of the device from one of the model or the data. torch gives most of them no class of their own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from visgraft.core.errors import RunError, VisgraftError

_USE_THE_CPU = "or use --device cpu."
_NO_MEMORY = (
    r"^\w*MemoryError|out of memory|_ALLOC_FAILED|DefaultCPUAllocator|Invalid buffer size|std::bad_alloc"
    r"|Cannot allocate memory|can't start new thread"
)
# What to look for in the error's class and first line, the cause, and the fix. The first that matches counts.
_FAULTS = (
    (
        _NO_MEMORY,
        "the device ran out of memory",
        "Close other programs that use it, or give a smaller --batch-size or --image-size.",
    ),
    (
        r"^(InductorError|BackendCompilerFailed|TritonMissing|GPUTooOldForTriton)",
        "torch.compile does not work here",
        "It needs a C++ compiler, and on a GPU Triton. Install those, or give a new --out and --set compile=false.",
    ),
    (
        r"no kernel image",
        "this build of torch has no code for this GPU",
        f"Install one that has, from https://pytorch.org/get-started/locally/, {_USE_THE_CPU}",
    ),
    (
        r"NVIDIA driver|driver version is insufficient",
        "the GPU's driver does not suit this build of torch",
        f"Update the driver, {_USE_THE_CPU}",
    ),
    (
        r"not currently implemented for the MPS device",
        "the device mps lacks an operation that the model needs",
        f"Set the variable PYTORCH_ENABLE_MPS_FALLBACK=1, which runs that one on the CPU, {_USE_THE_CPU}",
    ),
    (
        r"Could not run '.+' with arguments from the '\w+' backend",
        "the device lacks an operation that the model needs",
        "Use another --device or another model.",
    ),
    (
        r"not implemented for '(Half|BFloat16)'|does not support bfloat16",
        "the device lacks an operation in half precision",
        "Train in a new --out with --set precision=fp32.",
    ),
    (
        r"does not have a deterministic implementation",
        "the device has no repeatable kernel for an operation that the model needs",
        f"Use --set deterministic=false, after which a resume agrees only to rounding, {_USE_THE_CPU}",
    ),
    (
        r"on the same device|indices should be either on|not been allocated on MPS|device type tensor to numpy"
        r"|Input type \(.*(cuda|MPS).*should be the same",
        "a tensor is on the wrong device",
        f"In a model of your own, keep tensors as buffers or make them on the input's device; {_USE_THE_CPU}",
    ),
    (
        r"\bNCCL\b|gloo/transport",
        "this process lost touch with the others",
        "Look for the first error in their output. If there is none, check the network between the machines.",
    ),
    (
        r"^AcceleratorError|\b(CUDA|CUDA driver|cuDNN|HIP) error|\bMPS\b",
        "the device failed",
        f"Check that it is in order and free, and try again, {_USE_THE_CPU}",
    ),
)


def is_out_of_memory(error: Exception) -> bool:
    return bool(re.search(_NO_MEMORY, f"{type(error).__name__}: {error}".partition("\n")[0]))


def raise_device_fault(error: Exception) -> None:
    """Raise a `RunError` that names the cause and the fix, if `error` is the device's. Otherwise do nothing."""
    if isinstance(error, VisgraftError):
        return
    line = str(error).strip().partition("\n")[0]
    for pattern, cause, fix in _FAULTS:
        if re.search(pattern, f"{type(error).__name__}: {line}"):
            # torch's later sentences give advice for programmers.
            raise RunError(f"{cause} ({line.partition('. ')[0][:200].rstrip('.')}). {fix}") from error


@contextmanager
def naming_device_faults() -> Iterator[None]:
    """Turns a device's fault into a `RunError`, and lets every other error through."""
    try:
        yield
    except (RuntimeError, TypeError, MemoryError) as error:
        raise_device_fault(error)
        raise
