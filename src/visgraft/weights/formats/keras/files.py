"""Whole models and weights alone, as `.h5`, `.weights.h5` and `.keras`."""

import re
import zipfile
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from visgraft.weights.conventions import KERAS
from visgraft.weights.formats.graphs.graph import MOST_COLOURS
from visgraft.weights.formats.hdf5 import MAGIC, datasets_in, open_hdf5, tensor_of, text_of
from visgraft.weights.formats.keras.config import MOST_CONFIG_BYTES, Layer, parse_config
from visgraft.weights.formats.keras.names import name_by_place, name_by_scope
from visgraft.weights.formats.keras.network import network_of
from visgraft.weights.formats.keras.order import order_of_groups, order_of_layers
from visgraft.weights.formats.stored import Probe, Stored, Unreadable, WeightFormat
from visgraft.weights.stated import Order

if TYPE_CHECKING:
    import h5py

_WEIGHTS = "model.weights.h5"
_VARIABLE = re.compile(r"(.*[/\\])?vars/\d+")
_TRAINING_STATE = re.compile(r"(.*/)?(\w*optimizer\w*|_?(compile_|compiled_)?metrics|_loss_tracker|seed_generator\w*)/")


def _claims(probe: Probe) -> bool:
    if not probe.start.startswith(MAGIC):
        return _WEIGHTS in probe.members
    with open_hdf5(probe) as file:
        is_marked = not {"keras_version", "layer_names", "layer_names0", "model_config"}.isdisjoint(file.attrs)
        return is_marked or not {"vars", "layers", "model_weights"}.isdisjoint(file.keys())


def _read(probe: Probe) -> Stored:
    model = None
    if "config.json" in probe.members:
        with zipfile.ZipFile(probe.path) as archive, archive.open(probe.members["config.json"]) as config:
            model = parse_config(config.read(MOST_CONFIG_BYTES + 1))
    elif probe.path.name == _WEIGHTS and (beside := probe.path.with_name("config.json")).is_file():
        # On the Hub, a .keras archive lies unpacked.
        with beside.open("rb") as config:
            text = config.read(MOST_CONFIG_BYTES + 1)
        model = parse_config(text) if b'"class_name"' in text else None
    with open_hdf5(probe, _WEIGHTS if probe.members else None) as file:
        if "model_config" in file.attrs:
            model = parse_config(text_of(file.attrs["model_config"]))
        if text_of(file.attrs.get("backend", "")) == "theano":
            raise Unreadable("Keras wrote it on Theano, whose kernels are mirrored. Save it on TensorFlow.")
        tensors, aside, order = _tensors(file, model)
    if order.is_whole:
        tensors = {name: tensors[name] for name in order.places}
    if any(tensor.dtype in (torch.int8, torch.uint8) and tensor.ndim > 1 for tensor in tensors.values()):
        raise Unreadable("its weights are quantised. Give the model from before it was quantised.")
    # A Normalization layer on the image's colours is preprocessing.
    owners = {name.removesuffix("variance") for name in tensors if name.endswith("/variance")}
    names = [
        o + role
        for o in owners
        if tensors[f"{o}variance"].numel() <= MOST_COLOURS
        for role in ("mean", "variance", "count")
    ]
    constants = {name: tensors.pop(name) for name in sorted(names) if name in tensors}
    network = network_of(model, list(tensors), constants) if model else None
    return Stored({**tensors, **dict.fromkeys([*aside, *constants])}, order=order, network=network)


def _tensors(file: "h5py.File", model: Layer | None) -> tuple[dict[str, Tensor], list[str], Order]:
    """The weights by name, the groups of training state, and what is known of the order."""
    stored = {}
    aside: dict[str, None] = {}
    for path, dataset in datasets_in(file).items():
        if state := _TRAINING_STATE.match(path.replace("\\", "/")):
            aside[state[0].rstrip("/")] = None
        else:
            stored[path.removeprefix("model_weights/")] = tensor_of(dataset)
    if all(map(_VARIABLE.fullmatch, stored)):
        stated = {}

        def note_name(path: str, item: "h5py.HLObject") -> None:
            if "name" in item.attrs:
                stated[path.removesuffix("/vars")] = text_of(item.attrs["name"])

        file.visititems(note_name)
        names = dict(name_by_place(stored, model, stated.get))
        order = order_of_groups(names, stated, file.__contains__)
    else:
        names = dict(name_by_scope(list(stored), model))
        lists = file.get("model_weights", file).attrs
        order = order_of_layers(names.values(), [text_of(name) for name in lists.get("layer_names", ())])
    if len(set(names.values())) < len(names):
        raise Unreadable("two of its layers have one name. Give each its own, and save it again.")
    return {name: stored[path] for path, name in names.items()}, list(aside), order


FORMAT = WeightFormat("keras", "Keras", _claims, _read, KERAS)
