"""The tensors of a weight file, and what its format says about them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Format = Literal["safetensors", "torch", "mindspore", "nnabla", "npz", "mapping"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's weights as a file holds them.

    Attributes:
        tensors: Names as in the file, without containers such as `state_dict`; shapes and types as stored.
            They are memory-mapped where the format allows, and writing to one never changes the file.
        format: Says which conventions hold. A safetensors file with MindSpore's names counts as "mindspore".
        name: How the user named the source, for messages.
        set_aside: Entries that are not the chosen weights: optimiser state, counters, the other of EMA and plain.
        ordered: True only where the order of `tensors` is known to be the order in which they were created.
        metadata: The text that a safetensors file carries in its header.
    """

    tensors: Mapping[str, Tensor] = field(repr=False)
    format: Format
    name: str
    set_aside: tuple[str, ...] = ()
    ordered: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
