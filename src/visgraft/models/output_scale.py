"""Between values in the user's units, and the numbers near zero that a network learns best."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from visgraft.core.devices import to_device
from visgraft.core.errors import ModelError


@dataclass(frozen=True)
class OutputScale:
    """One entry a target. Its value is `output * spread + centre`, or, with `log`, e to that power."""

    centre: tuple[float, ...]
    spread: tuple[float, ...]
    log: tuple[bool, ...]

    def __post_init__(self) -> None:
        is_even = len(self.centre) == len(self.spread) == len(self.log)
        if not (is_even and all(map(math.isfinite, self.centre)) and all(0 < each < math.inf for each in self.spread)):
            raise ModelError("the output scale must have one finite centre, positive spread and log for each target.")

    def restore(self, outputs: Tensor) -> Tensor:
        """In float32 at the least, since half precision ends at 65,504."""
        outputs = outputs if outputs.dtype == torch.float64 else outputs.float()
        values = outputs * outputs.new_tensor(self.spread) + outputs.new_tensor(self.centre)
        if not any(self.log):
            return values
        log = torch.tensor(self.log, device=outputs.device)
        # The inner choice keeps the other targets from overflowing, which would spoil their gradients.
        return torch.where(log, torch.where(log, values, 0.0).exp(), values)

    def standardise(self, values: Tensor) -> Tensor:
        """The inverse of `restore`. A value that has no logarithm counts as one far below all that were seen."""
        centre, spread = to_device(torch.tensor([self.centre, self.spread], dtype=values.dtype), values.device)
        logs = torch.where(values <= 0, centre - 10 * spread, values.log())
        return (torch.where(to_device(torch.tensor(self.log), values.device), logs, values) - centre) / spread
