"""The network that a file's weights came from, where the file or its config says enough to run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor


class CannotRun(Exception):
    """Why a network cannot be run, as a phrase: "it has a Lambda layer". The load goes on without it."""


@dataclass(frozen=True)
class Network:
    """Only our own code or a library's runs. Nothing in the file does.

    Attributes:
        origin: What describes it, for messages: "config.json", "its ONNX graph".
        run: From the file's tensors by name and a batch of NCHW images to its outputs. It computes with torch's
            functions on those very tensors, so that a trace can follow each of them.
        size: The height and width that it was made for, if it states them.
        normalisation: The mean and std, on the 0..1 scale, of what it does to pixels before its first layer.
            `run` leaves that out.
        start: If `run` stops at a layer that we do not know, the network without that and all that follows it.
    """

    origin: str
    run: Callable[[Mapping[str, Tensor], Tensor], object]
    size: tuple[int, int] | None = None
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    start: "Network | None" = None
