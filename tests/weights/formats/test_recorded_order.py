import ast
import re
from collections import OrderedDict
from itertools import permutations

import h5py
import pytest
import torch
from torch import nn

from visgraft import WeightsError, load_weights

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


class Chain(nn.Module):
    """Runs its like layers in the order of `names`."""

    def __init__(self, *names):
        super().__init__()
        self.stem, self.names = nn.Conv2d(3, 4, 3, padding=1), names
        for name in sorted(names):
            self.add_module(name, nn.Conv2d(4, 4, 3, padding=1))

    def forward(self, images):
        x = self.stem(images)
        for name in self.names:
            x = getattr(self, name)(x.tanh())
        return x


class Siamese(Chain):
    def forward(self, one, other):
        return super().forward(one - other)


def offers(error):
    return [ast.literal_eval(each) for each in re.findall(r"rename=(\{.*?\})", str(error.value))]


def keras_weights(path, origin, model_name, has_input):
    """As Keras 3 saves weights alone: groups that count through the model's list, with each layer's own name."""
    with h5py.File(path, "w") as file:
        file.create_group("vars").attrs["name"] = model_name
        if has_input:
            file.create_group("layers/input_layer/vars")
        for number, name in enumerate(["stem", *origin.names]):
            layer, group = getattr(origin, name), file.create_group(f"layers/conv2d_{number}/vars".replace("_0", ""))
            group["0"], group["1"] = layer.weight.detach().permute(2, 3, 1, 0), layer.bias.detach()
            group.attrs["name"] = name
    return path


@pytest.mark.parametrize("names", list(permutations(["conv1", "conv2", "conv3"])), ids="-".join)
@pytest.mark.parametrize("own", [("a1", "a2", "a3"), ("a3", "a2", "a1")], ids="-".join)
def test_torchscript_is_paired_as_it_ran(tmp_path, names, own):
    torch.jit.trace(origin := Chain(*names), IMAGES).save(tmp_path / "a.pt")
    load_weights(model := Chain(*own), tmp_path / "a.pt")
    torch.testing.assert_close(model(IMAGES), origin(IMAGES))


def test_equal_names_that_run_in_another_order_are_refused(tmp_path):
    torch.jit.trace(Chain("conv2", "conv1"), IMAGES).save(tmp_path / "a.pt")
    assert load_weights(Chain("conv2", "conv1"), tmp_path / "a.pt").status == "exact"
    with pytest.raises(WeightsError, match="runs conv1 before conv2, and the file the other way round"):
        load_weights(Chain("conv1", "conv2"), tmp_path / "a.pt")


class Picking(nn.Module):
    """Runs its list backwards, in the way that a script has to."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Conv2d(3, 3, 3) for _ in range(2))

    def forward(self, x):
        for turn in range(2):
            for number, stage in enumerate(self.stages):
                if number == 1 - turn:
                    x = stage(x)
        return x


def test_a_script_that_picks_its_layers_does_not_claim_to_know_their_run(tmp_path):
    torch.jit.script(origin := Picking()).save(tmp_path / "a.pt")
    load_weights(model := Picking(), tmp_path / "a.pt")
    torch.testing.assert_close(model(IMAGES), origin(IMAGES))


def test_a_shorter_model_does_not_get_the_stages_with_the_lowest_numbers(tmp_path):
    def stages(*names):
        units = ((name, nn.Sequential(nn.Conv2d(3, 3, 3), nn.GroupNorm(1, 3))) for name in names)
        return nn.Sequential(OrderedDict(units))

    torch.jit.trace(origin := stages("stage3", "stage2", "stage1"), IMAGES).save(tmp_path / "a.pt")
    with pytest.raises(WeightsError):
        load_weights(model := stages("a1", "a2"), tmp_path / "a.pt")
    load_weights(model, tmp_path / "a.pt", skip=["stage1"])
    torch.testing.assert_close(model(IMAGES), origin[:2](IMAGES))


@pytest.mark.parametrize(("name", "has_input"), [("mine", True), ("sequential_3", False)])
def test_keras_groups_outweigh_the_order_of_creation(tmp_path, name, has_input):
    origin = Chain("conv2d_7", "conv2d_9", "conv2d_8")
    load_weights(model := Chain("a1", "a2", "a3"), keras_weights(tmp_path / "a.h5", origin, name, has_input))
    torch.testing.assert_close(model(IMAGES), origin(IMAGES))


def test_keras_groups_that_may_not_be_the_run_tie_with_the_names(tmp_path):
    path = keras_weights(tmp_path / "a.h5", origin := Chain("conv2d_7", "conv2d_9", "conv2d_8"), "mine", False)
    with pytest.raises(WeightsError, match="records them in another order") as error:
        load_weights(model := Chain("a1", "a2", "a3"), path)
    by_record, by_names = offers(error)
    assert by_names == {"conv2d_8": "a2", "conv2d_9": "a3"}
    load_weights(model, path, rename=by_record)
    torch.testing.assert_close(model(IMAGES), origin(IMAGES))


def test_a_graph_of_two_inputs_keeps_its_order(tmp_path):
    inputs = (IMAGES, IMAGES.flip(0))
    torch.onnx.export(origin := Siamese("block2", "block1"), inputs, tmp_path / "a.onnx", dynamo=False)
    load_weights(model := Siamese("a1", "a2"), tmp_path / "a.onnx")
    torch.testing.assert_close(model(*inputs), origin(*inputs))


def test_the_numbers_of_a_model_that_does_not_run_tie_with_the_record(tmp_path):
    torch.jit.trace(Chain("block2", "block1"), IMAGES).save(tmp_path / "a.pt")
    (model := Chain("a1", "a2")).names = None
    with pytest.raises(WeightsError, match="records them in another order"):
        load_weights(model, tmp_path / "a.pt")
