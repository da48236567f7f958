"""A Keras model's config, in one form for Keras 2 and 3."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from visgraft.weights.formats.stored import damaged

# NASNet's, the largest among Keras's own, has 1.3 MB.
MOST_CONFIG_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer, or a model with its `layers`. `calls` are its inbound nodes, as the file has them."""

    kind: str
    name: str
    options: dict[str, object]
    calls: list[object] = field(default_factory=list)
    layers: list["Layer"] = field(default_factory=list)

    def leaves(self, prefix: str = "") -> Iterator[tuple[str, "Layer"]]:
        """The layers below it that are no models, by their paths."""
        for layer in self.layers:
            if layer.layers:
                yield from layer.leaves(f"{prefix}{layer.name}/")
            else:
                yield prefix + layer.name, layer


def parse_config(text: str | bytes) -> Layer:
    if len(text) > MOST_CONFIG_BYTES:
        raise damaged(f"its config has over {MOST_CONFIG_BYTES // 2**20} MiB")
    return _layer(json.loads(text))


def _layer(entry: object) -> Layer:
    if not isinstance(entry, dict):
        raise damaged("its config holds what is no layer")
    options = entry.get("config") or {}
    # Before Keras 2.2.3, a Sequential's config was the list of its layers.
    options = {"layers": options} if isinstance(options, list) else dict(options)
    layers = options.get("layers")
    is_model = isinstance(layers, list) and all(isinstance(each, dict) and "class_name" in each for each in layers)
    return Layer(
        str(entry.get("class_name")).rpartition(">")[2],
        str(entry.get("name") or options.get("name", "")),
        options,
        list(entry.get("inbound_nodes") or ()),
        [_layer(each) for each in options["layers"]] if is_model else [],
    )
