"""A pretend CUDA device, on which `device=cuda` runs without a GPU. The arithmetic is the CPU's.

    with pretend_cuda() as device:          # or the fixture `pretend_device`
        train(photos, out, "device=cuda")
    assert device.waits("Stepper.step") == {}

As CUDA does, it refuses tensors from two devices, `numpy()` of its own, and in deterministic mode the ops that have no
such kernel. It notes where the host would wait. It sees only the thread that entered it, and shows nothing of streams,
memory, speed, CUDA's own rounding, Triton, `torch.compile` or NCCL.
"""

import os
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
_ANSWERS = {Tensor.device.__get__: DEVICE, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_NOT_CALLERS = (__file__, f"{Path(torch.__file__).parent}{os.sep}")

# The 2D ones among those that the docstring of `torch.use_deterministic_algorithms` says will throw.
# Bilinear resizing is not here, because on CUDA `interpolate` then takes a slower way that is repeatable.
_UNREPEATABLE = {
    "_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "fractional_max_pool2d_backward", "max_unpool2d",
    "upsample_linear1d_backward", "upsample_bicubic2d_backward", "_upsample_bilinear2d_aa_backward",
    "_upsample_bicubic2d_aa_backward", "reflection_pad1d_backward", "reflection_pad2d_backward",
    "grid_sampler_2d_backward", "histc",
}  # fmt: skip
# The host needs these kernels' results, or the size of them, before it can go on.
_READ_BY_THE_HOST = {
    "_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "unique_dim",
    "unique_consecutive", "bincount",
}  # fmt: skip
# These take only the shape or the identity of their second tensor.
_MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}


def is_on_device(tensor):
    """The mark is on the memory, so that views and `.data` share it."""
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_device")


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _tensors(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


class PretendDevice(TorchFunctionMode):
    """Runs each call of torch on the CPU, by the rules that CUDA would apply to it."""

    def __init__(self):
        super().__init__()
        self.is_running = False  # Whether the call in progress would run on the device.
        self._waits = Counter()

    def waits(self, *within):
        """How often the host waited, by "folder/file.py:line cause". `within` names functions that were running."""
        found = Counter()
        for (place, callers), count in self._waits.items():
            if callers.issuperset(within):
                found[place] += count
        return dict(found)

    def wait(self, cause):
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        code, line = next((code, line) for code, line in stack if not code.co_filename.startswith(_NOT_CALLERS))
        place = f"{'/'.join(Path(code.co_filename).parts[-2:])}:{line} {cause}"
        self._waits[place, frozenset(code.co_qualname for code, _ in stack)] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return _ANSWERS[function] if function in _ANSWERS and is_on_device(args[0]) else function(*args)
        if name == "__deepcopy__":
            return self._run(any(map(is_on_device, args[:1])), Tensor.clone, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return self._from_data(function, args, kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "one_hot" and is_on_device(args[0]) and kwargs.get("num_classes", (*args, -1)[1]) > 0:
            # Only the CPU's kernel reads the labels, to check their range.
            return self._run(True, Tensor.clone, function(*args, **kwargs))

        is_there = any(map(is_on_device, _tensors(args, kwargs)))
        if kwargs.get("device") is not None:
            is_there = _take_device(kwargs)
        elif is_there:
            self._check(name, args, kwargs)
        pins = kwargs.pop("pin_memory", False)
        result = self._run(is_there, function, *args, **kwargs)
        return _pinned(result) if pins else result

    def _run(self, is_there, function, /, *args, **kwargs):
        before, self.is_running = self.is_running, is_there
        try:
            return function(*args, **kwargs)
        finally:
            self.is_running = before

    def _check(self, name, args, kwargs):
        """For a call that was given a tensor of the device."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "tolist":
            self.wait(name)
        elif name == "copy_":
            self._note_copy(args[1], is_on_device(args[0]), kwargs.get("non_blocking", any(args[2:])))
        elif name in ("__getitem__", "__setitem__") and is_on_device(args[0]):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if _host_arrays(args[1:]) or any(isinstance(index, list) for index in indices):
                self.wait("blocking copy")
        elif name not in _MAY_MIX and _host_arrays(args, kwargs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu!")

    def _move(self, name, tensor, /, *args, copy=False, **kwargs):
        args = args or ([name] if name in ("cpu", "cuda") and "device" not in kwargs else [])
        place, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if models := _tensors(args):
            is_there = is_on_device(models[0])
        else:
            is_there = place.type == "cuda" if place else is_on_device(tensor)
        self._note_copy(tensor, is_there, non_blocking)
        options = {"copy": copy or is_there != is_on_device(tensor), "dtype": dtype or tensor.dtype}
        options |= {"memory_format": memory_format or torch.preserve_format, "device": _real(place or tensor.device)}
        return self._run(is_there, Tensor.to, tensor, **options)

    def _note_copy(self, source, to_device, non_blocking):
        if not isinstance(source, Tensor) or is_on_device(source) == to_device or not source.numel():
            return
        if not non_blocking:
            self.wait("blocking copy")
        elif to_device and not _is_pinned(source):
            # The driver first stages it in pinned memory, and may wait for the stream to do so.
            self.wait("copy from pageable memory")

    def _from_data(self, function, args, kwargs):
        """torch builds these on the host, and then copies them over."""
        is_there = any(map(is_on_device, _tensors(args[:1] if function is Tensor.new_tensor else args, kwargs)))
        if kwargs.get("device") is not None:
            is_there = _take_device(kwargs)
        pins = kwargs.pop("pin_memory", False)
        was_there = any(map(is_on_device, _tensors(args[-1:])))
        result = self._run(was_there, function, *args, **kwargs)
        if is_there != is_on_device(result):
            self._note_copy(result, is_there, non_blocking=False)
            result = self._run(is_there, torch.Tensor.detach(result).clone).requires_grad_(result.requires_grad)
        return _pinned(result) if pins else result


def _host_arrays(*nested):
    """A tensor without axes counts as a number, which may go with any device."""
    return any(tensor.ndim and not is_on_device(tensor) for tensor in _tensors(nested))


def _real(device):
    return torch.device("cpu") if torch.device(device).type == "cuda" else device


def _take_device(kwargs):
    is_there = torch.device(kwargs["device"]).type == "cuda"
    kwargs["device"] = _real(kwargs["device"])
    return is_there


class _Kernels(TorchDispatchMode):
    """Below autograd, so it also sees the backward pass. It marks the memory that the device would own."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not self._device.is_running:
            return op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if _is_unrepeatable(name, args):
            torch._prims_common.alert_not_deterministic(f"{name} on CUDA")
        if _is_read_by_the_host(name, args) and is_on_device(args[0]):
            self._device.wait(name)
        result = op(*args, **kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in _tensors(args, kwargs)}
        for tensor in _tensors(result):
            if id(storage := tensor.untyped_storage()) not in given:
                storage.on_device = True
        return result


def _is_unrepeatable(name, args):
    is_reduced_over_pixels = name == "nll_loss2d_forward" and args[3] != 0
    return name in _UNREPEATABLE or is_reduced_over_pixels


def _is_read_by_the_host(name, args):
    if name in ("index", "index_put_", "index_put"):
        fills = name != "index" and not args[2].ndim
        return not fills and any(index.dtype == torch.bool for index in _tensors(args[1]))
    return name in _READ_BY_THE_HOST


class _Stream:
    """Work is done as it is asked for, so there is never any to wait for."""

    def __init__(self, device=None):
        pass

    def record_event(self):
        pass

    def wait_event(self, event):
        pass


def _patches(device):
    """What does not pass through a mode: questions about the hardware, and calls from the loader's threads."""
    empty, autocast, group = torch.empty, torch.autocast.__init__, torch._C._group_tensors_by_device_and_dtype

    def answer(value):
        return lambda *args, **kwargs: value

    def empty_or_pinned(*args, pin_memory=False, **kwargs):
        return _pinned(empty(*args, **kwargs)) if pin_memory else empty(*args, **kwargs)

    def autocast_on_the_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    def group_by_pretended_device(*args):
        # Optimisers and clipping move their numbers to the device that this names.
        return {(_tensors(lists)[0].device, dtype): lists for (_, dtype), lists in group(*args).items()}

    facts = {"is_available": True, "device_count": 1, "current_device": 0, "set_device": None}
    facts |= {"is_bf16_supported": True, "get_device_name": "pretend", "is_current_stream_capturing": False}
    return [
        patch.multiple(torch.cuda, **{name: answer(fact) for name, fact in facts.items()}),
        patch.multiple(torch.cuda, Stream=_Stream, current_stream=_Stream, stream=nullcontext),
        patch("torch.cuda.synchronize", lambda *args: device.wait("synchronize")),
        patch.multiple(Tensor, pin_memory=lambda self: _pinned(self.clone()), is_pinned=_is_pinned),
        patch.object(Tensor, "record_stream", answer(None)),
        patch("torch.empty", empty_or_pinned),
        patch("torch.autocast.__init__", autocast_on_the_cpu),
        patch("torch._C._group_tensors_by_device_and_dtype", group_by_pretended_device),
        patch("torch.accelerator.current_accelerator", answer(None)),
        # A world, or a stream, of the pretend device must not outlive it.
        patch("visgraft.core.world._Process.world", None),
        patch("visgraft.loading.transfer._copy_stream", _Stream),
    ]


@contextmanager
def pretend_cuda():
    device = PretendDevice()
    with ExitStack() as stack:
        for context in (*_patches(device), device, _Kernels(device)):
            stack.enter_context(context)
        yield device
