"""The compiled entry points. One call runs a pass over many images, so the GIL is released once for all of them."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numba.core import event
from numba.core.caching import FunctionCache

from visgraft.augment import params
from visgraft.augment import steps as step_table
from visgraft.augment.backends.fused.canvas import Target
from visgraft.augment.backends.fused.simd import finish_streaming, start_of
from visgraft.augment.backends.fused.sweep import plain_sweep, plan, set_up, sweeps
from visgraft.augment.backends.fused.whole import TABLE_SIZE
from visgraft.core.console import log


class _DispensableCache(FunctionCache):
    """Numba's own fails on a damaged file at every start, and on a full disk after all the compiling."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling raises errors of almost any type.
            with suppress(OSError):
                self.flush()  # Saving reads the index first.
            return None

    def save_overload(self, sig: object, data: object) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:
            log.warning("cannot keep the kernels in %s (%s). Set NUMBA_CACHE_DIR elsewhere.", self.cache_path, error)


def cached(dispatcher: Any) -> Any:
    """As `cache=True`, but no fault of the cache stops the program."""
    # Neither the package's folder nor the user's cache may be writable, as in some containers.
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _DispensableCache(dispatcher.py_func)
    return dispatcher


def _compile(name: str, has_steps: bool) -> Any:
    # Numba's cache notices changes to this file and to closure values, but not to the files that it calls into.
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(params.__file__), Path(step_table.__file__)]
    version = sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
    version_number = int(version, 16)

    def run_pass(
        sources: Any, from_bytes: bool, extents: Any, channels: int, windows: Any, flips: Any, kind: int, steps: Any,
        arguments: Any, targets: Any, to_bytes: bool, streams: bool, scaling: Any,
    ) -> int:  # fmt: skip
        """`sources` are addresses. Each row of `targets` is an address, a row stride and a plane stride."""
        room = 0
        for sample in range(len(sources)):
            room = max(room, plan(windows[sample], channels, steps[sample])[3])
        scratch, counts = np.zeros(room, np.float32), np.empty(TABLE_SIZE, np.int64)
        for sample in range(len(sources)):
            address, row_stride, plane_stride = targets[sample, 0], targets[sample, 1], targets[sample, 2]
            target = Target(address, to_bytes, streams, row_stride, plane_stride, start_of(scaling))
            source, shape, space, tables = set_up(
                sources[sample], from_bytes, extents[sample], channels, windows[sample], flips[sample], kind,
                steps[sample], scratch, counts,
            )  # fmt: skip
            if has_steps:  # A constant, so Numba compiles only one branch.
                sweeps(source, shape, space, steps[sample], start_of(arguments[sample]), target, tables)
            else:
                plain_sweep(source, shape, space, target, tables)
        finish_streaming()
        return version_number

    # The cache names its files so. Two processes that each add to one index could mix up their kernels.
    run_pass.__qualname__ = name
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cached(njit(**options)(run_pass))


class _CompileNotice(event.Listener):
    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"] in (run_pass, run_plain_pass):
            log.info("Compiling the image kernels for this processor. They are kept for later runs.")

    def on_end(self, compiling: Any) -> None:
        pass


run_pass = _compile("run_pass", has_steps=True)
# For a pass that only resizes, crops and flips, as those of `predict` and the default recipe do. It compiles sooner.
run_plain_pass = _compile("run_plain_pass", has_steps=False)
event.register("numba:compile", _CompileNotice())
