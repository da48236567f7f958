"""The tensors of a weight file, and what its format says about them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from visgraft.weights.conventions import Conventions
from visgraft.weights.network import Network
from visgraft.weights.stated import Order, Settings

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's weights as a file holds them.

    Attributes:
        tensors: Names as in the file, without containers such as `state_dict`; shapes and types as stored.
            They are memory-mapped where the format allows, and writing to one never changes the file.
        format: Its name in the table of formats, or "mapping". MindSpore's safetensors count as "mindspore".
        name: How the user named the source, for messages.
        set_aside: Entries that are not the chosen weights: optimiser state, counters, the other of EMA and plain.
        order: What the file records of the order of its layers.
        settings: The stride, eps and the like of each weight's layer, where the file states them.
        metadata: The text that a safetensors file carries in its header.
        conventions: Those of its format.
        adapter_config: What peft saved beside the file, if anything.
        beside: The small state dicts that stand beside the chosen one, such as a classifier's, under their keys.
        network: The network that the tensors belong to, if it can be run.
        read_config: Gives the `config.json` beside the weights, or {}.
        read_card: Gives the licence's fields in the model card beside the weights, or {}.
        aspect: Width over height of the inputs that the weights were trained on, if known.
    """

    tensors: Mapping[str, Tensor] = field(repr=False)
    format: str
    name: str
    set_aside: tuple[str, ...] = ()
    order: Order = field(default_factory=Order, repr=False)
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    conventions: Conventions = field(default_factory=Conventions)
    network: Network | None = field(default=None, repr=False)
    adapter_config: Mapping[str, object] | None = field(default=None, repr=False)
    beside: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    settings: Mapping[str, Settings] = field(default_factory=dict, repr=False)
    read_config: Callable[[], Mapping[str, Any]] = field(default=dict, repr=False)
    read_card: Callable[[], Mapping[str, object]] = field(default=dict, repr=False)
    aspect: float | None = None
