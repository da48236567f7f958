"""The order in which a Keras file lists its layers.

A functional or sequential model lists them from the input on. A subclass lists them as they were assigned.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from visgraft.weights.formats.keras.names import LISTS
from visgraft.weights.stated import Order, listed

_NUMBERED = re.compile(r"(.*?)(?:_(\d{1,9}))?", re.DOTALL)


def order_of_layers(names: Collection[str], layers: Sequence[str]) -> Order:
    """For the `.h5` layout, which lists the model's `layers`, but not those inside a nested model."""
    places = {layer: place for place, layer in enumerate(layers)}
    owners = {name: name.rpartition("/")[0] for name in names}
    if not names or not places.keys() >= set(owners.values()):
        return Order()
    is_functional = layers[0].startswith("input") and layers[0] not in owners.values()
    return listed(sorted(names, key=lambda name: places[owners[name]]), is_run=is_functional)


def order_of_groups(names: Mapping[str, str], stated: Mapping[str, str], has_group: Callable[[str], bool]) -> Order:
    """For the layout of `.keras` and `.weights.h5`, which numbers the layers of each class in a model's list.

    `names` are the tensors' by their paths, and `stated` the layers' by their groups.
    """
    places, lists = {}, set()
    for path, name in names.items():
        segments = path.replace("\\", "/").split("/")[:-2]
        depths = {depth for depth in range(1, len(segments)) if segments[depth - 1] in LISTS}
        lists |= {("/".join(segments[: depth - 1]), "/".join(segments[:depth])) for depth in depths}
        places[name] = tuple(_counted(each) if depth in depths else (each, 0) for depth, each in enumerate(segments))

    def follows_the_run(model: str, layers: str) -> bool:
        kinds = (_counted(name)[0] for name in (model.rpartition("/")[2], stated.get(model or "vars", "")))
        return has_group(f"{layers}/input_layer") or "sequential" in kinds

    return Order(places, is_run=all(follows_the_run(*each) for each in lists))


def _counted(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    assert match is not None
    return match[1], int(match[2] or 0)
