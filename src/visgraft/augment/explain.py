"""Says which op runs where."""

from typing import Any

import numpy as np
import torch

from visgraft.augment.backends import AUTO_ON_CUDA
from visgraft.augment.engine import Engine, can_offload
from visgraft.augment.ops.base import Draws, write_ops
from visgraft.augment.params import Params
from visgraft.core.errors import PipelineError


class _Outline(Params):
    """A dry run that also notes which ops come after the resampling, and which set the scale."""

    def __init__(self) -> None:
        super().__init__(np.ones((1, 2), np.int64), None)
        self.stepping: set[str] = set()
        self.scaling_ops: dict[str, None] = {}

    def add_steps(self, *args: Any, **options: Any) -> None:
        super().add_steps(*args, **options)
        self.stepping.add(self.op)

    def rescale(self, *args: Any, **options: Any) -> None:
        super().rescale(*args, **options)
        self.scaling_ops[self.op] = None


def explain(engine: Engine, device: torch.device | str) -> str:
    """A line for each pass of a `Loader` that delivers to `device`, which this machine need not have."""
    try:
        target = torch.device(device)
    except (RuntimeError, TypeError):
        raise PipelineError(f"device must be a name such as cpu, cuda or cuda:1, not {device!r}.") from None
    outline = _Outline()
    write_ops(engine.ops, outline, Draws(0, 0, [0]))
    cpu = f"cpu ({'torch' if engine.backend == 'torch' else 'numba'})"
    *earlier, last = [["a Python function" if op == "Call" else op for op in each.ops] for each in outline.passes]
    passes = [(cpu, ops) for ops in earlier]
    is_remote = target.type != "cpu"
    is_offloaded = is_remote and engine.backend != "numba" and can_offload(outline)
    if is_offloaded:
        passes.append((cpu, [op for op in last if op not in outline.stepping]))
        last = [op for op in last if op in outline.stepping]
    automatic = AUTO_ON_CUDA if target.type == "cuda" else "torch"
    place = f"{target} ({automatic if engine.backend == 'auto' else engine.backend})" if is_offloaded else cpu
    passes.append((place, [*last, *outline.scaling_ops]))

    output = f"{str(engine.dtype).removeprefix('torch.')} {engine.layout}"
    lines = [f"{len(passes)} pass{'es' * (len(passes) != 1)}, giving {output} on {target}"]
    lines += [f"  pass {at} on {where}: {', '.join(ops) or 'a copy'}" for at, (where, ops) in enumerate(passes, 1)]
    if is_offloaded:
        lines.insert(-1, f"  uint8 crosses to {target}")
    if outline.mixing_ops:
        lines.append(f"  then on the whole batch: {', '.join(dict.fromkeys(outline.mixing_ops))}")
    if is_remote and not is_offloaded:
        reason = 'the backend is "numba"' if engine.backend == "numba" else "an erased box comes before the last pass"
        lines.append(f"  the finished batch crosses to {target}, because {reason}")
    return "\n".join(lines)
