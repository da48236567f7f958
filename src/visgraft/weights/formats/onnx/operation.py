"""A node of an ONNX graph, apart from protobuf."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast


@dataclass(frozen=True, eq=False)
class Operation:
    """`module` is the name of the torch module that it came from, if the file records that."""

    kind: str
    name: str
    inputs: list[str]
    outputs: tuple[str, ...]
    attributes: Mapping[str, object]
    opset: int
    module: str | None = None

    def whole(self, key: str, default: int = 0) -> int:
        return int(cast(int, self.attributes.get(key, default)))

    def real(self, key: str, default: float) -> float:
        return float(cast(float, self.attributes.get(key, default)))

    def text(self, key: str, default: str) -> str:
        value = self.attributes.get(key)
        return value.decode() if isinstance(value, bytes) else default

    def wholes(self, key: str, default: tuple[int, ...] = ()) -> list[int]:
        return list(cast(list[int], self.attributes.get(key, default)))
