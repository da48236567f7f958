"""What a file says of its network where that cannot be run: the order of its layers, and their settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# From the outermost list inwards, the list's name and the number in it. Two lists say nothing of each other's order.
Place = tuple[tuple[str, int], ...]
Settings = Mapping[str, object]


@dataclass(frozen=True)
class Order:
    """Where a file lists its tensors, by their names.

    Attributes:
        is_run: Whether the lists are known to follow the run. If not, they may follow the author's definitions.
        is_whole: Whether there is one list, which is also the order of the file's tensors.
    """

    places: Mapping[str, Place] = field(default_factory=dict)
    is_run: bool = False
    is_whole: bool = False


def listed(names: Iterable[str], *, is_run: bool) -> Order:
    return Order({name: (("", number),) for number, name in enumerate(names)}, is_run, is_whole=True)


def comes_before(one: Place, other: Place) -> bool:
    first, second = next((pair for pair in zip(one, other, strict=False) if pair[0] != pair[1]), (("", 0),) * 2)
    return first[0] == second[0] and first[1] < second[1]


def settings_among(attributes: Mapping[str, object]) -> Settings:
    """Of a layer's attributes, those that the shapes of its weights cannot show. Two equal sides count as one."""
    settings: dict[str, object] = {}
    for name in ("stride", "padding", "dilation"):
        value = attributes.get(name)
        if isinstance(value, list | tuple) and len(value) in (1, 2) and all(isinstance(side, int) for side in value):
            settings[name] = value[0] if value[0] == value[-1] else tuple(value)
    if isinstance(eps := attributes.get("eps"), float):
        settings["eps"] = eps
    return settings
