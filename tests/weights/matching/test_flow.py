"""What running the model settles, and what it shows to be open."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from weight_models import chain, refusal, small_resnet, small_vit
from weight_oracle import error, images, randomise, shuffled

from visgraft import load_weights
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.network import Network


class Wired(nn.Module):
    """Defines `layers` in the order given, and runs them as `run` says."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, values):
        return self.run(self, values)


def conv(inputs=4, outputs=4):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def in_order(*names):
    def run(model, values):
        for name in names:
            values = getattr(model, name)(values).tanh()
        return values

    return run


def test_the_run_outweighs_the_order_of_definition():
    source = randomise(Wired(in_order("c1", "c2", "c3"), c1=conv(3), c2=conv(), c3=conv()))
    model = Wired(in_order("entry", "mix", "blend"), blend=conv(), entry=conv(3), mix=conv())
    load_weights(model, shuffled(source))
    assert error(model, source, images()) == 0


def test_numbers_that_count_against_the_run_are_a_tie():
    source = Wired(None, stem=conv(3), a1=conv(), a2=conv())
    model = Wired(in_order("stem", "b2", "b1"), stem=conv(3), b1=conv(), b2=conv())
    assert refusal(model, shuffled(source)).count("rename=") == 2


def test_a_model_that_cannot_run_goes_by_names_and_shapes_alone():
    tensors = shuffled(Wired(None, c1=conv(3), c2=conv(), c3=conv()))
    assert "equally well" in refusal(Wired(None, entry=conv(3), mix=conv(), blend=conv()), tensors)
    plan = load_weights(Wired(None, k1=conv(3), k2=conv(), k3=conv()), tensors)
    assert "unverified" in str(plan) and "does not run" in plan.grounds


@pytest.mark.parametrize("numbers", [(1, 2, 3), (3, 2, 1)])
def test_a_decoder_may_be_numbered_either_way(numbers):
    def run(model, values):
        values = model.stem(values)
        for stage in model.decoder:
            values = stage(functional.interpolate(values, scale_factor=2))
        return values

    def build():
        return Wired(run, stem=conv(3), decoder=nn.ModuleList(chain(c=conv(), n=nn.BatchNorm2d(4)) for _ in range(3)))

    source, model = randomise(build(), images(4)), build()
    tensors = shuffled(source)
    for place, number in enumerate(numbers):
        tensors = {name.replace(f"decoder.{place}", f"up{number}"): value for name, value in tensors.items()}
    assert refusal(model, tensors).count("rename=") == 2
    load_weights(model, tensors, check=(images(4), source))
    assert error(model, source, images(4)) == 0


@pytest.mark.parametrize("form", ["gate{}", "gates.{}", "extra_{}"])
@pytest.mark.parametrize(("prefix", "classes"), [("", 10), ("", 3), ("backbone.", 3)])
def test_modules_between_the_stages_are_no_spare_head(form, prefix, classes):
    tensors = {prefix + name: value for name, value in shuffled(small_resnet()).items()}
    for stage, width in enumerate((8, 16, 32)):
        gate = nn.Sequential(nn.Conv2d(width, 2, 1), *(conv(2, 2) for _ in range(4)), nn.Conv2d(2, width, 1))
        tensors |= {f"{form.format(stage)}.{name}": value for name, value in gate.state_dict().items()}
    assert form[:4] in refusal(small_resnet(classes=classes), tensors)


def test_one_gate_or_a_list_of_adapters_under_a_new_head():
    def with_squeezes(model, width, *names):
        squeeze = nn.Sequential(nn.Linear(width, 3), nn.Linear(3, width)).state_dict()
        return shuffled(model) | {f"{name}.{key}": value for name in names for key, value in squeeze.items()}

    assert "attend" in refusal(small_resnet(classes=3), with_squeezes(small_resnet(), 16, "attend"))
    assert "extras.0" in refusal(small_vit(num_classes=0), with_squeezes(small_vit(), 24, "extras.0", "extras.1"))
    assert load_weights(small_resnet(classes=3), with_squeezes(small_resnet(), 64, "projector")).unused


@pytest.mark.parametrize("name", ["neck", "bottleneck"])
def test_a_norm_between_the_backbone_and_its_head(name):
    tensors = shuffled(small_resnet()) | {
        f"{name}.{key}": value for key, value in nn.BatchNorm1d(64).state_dict().items()
    }
    assert name in refusal(small_resnet(), tensors)


def as_graph(source, seed):
    """A checkpoint whose names say nothing at all, and whose network runs."""
    owners = list(dict.fromkeys(name.rpartition(".")[0] for name in shuffled(source, seed)))
    names = {
        name: f"{'x' * (owners.index(name.rpartition('.')[0]) + 1)}.{name.rpartition('.')[2]}"
        for name in shuffled(source)
    }

    def run(tensors, inputs):
        return torch.func.functional_call(source, {name: tensors[other] for name, other in names.items()}, inputs)

    tensors = {names[name]: value for name, value in shuffled(source).items()}
    return Checkpoint(tensors, "mapping", "graph", network=Network("its graph", run))


@pytest.mark.parametrize("seed", range(3))
def test_a_graph_pairs_layers_whatever_their_names(seed):
    source, model = small_resnet((2, 2, 1, 1)), small_resnet((2, 2, 1, 1), seed=1)
    assert load_weights(model, as_graph(source, seed)).status == "verified"
    assert error(model, source, images()) == 0


@pytest.mark.parametrize("seed", range(3))
def test_twin_branches_are_tried_against_the_graph(seed):
    def run(model, values):
        values = model.stem(values)
        return model.out(model.gate(values).sigmoid() * model.value(values))

    model = Wired(run, stem=conv(3), gate=conv(), value=conv(), out=conv(4, 2))
    source = randomise(copy.deepcopy(model))
    load_weights(model, as_graph(source, seed))
    assert error(model, source, images()) == 0


def test_a_graph_shows_a_layer_that_the_model_lacks():
    source = Wired(in_order(*"abcde"), a=conv(3), b=conv(4, 5), c=conv(5, 4), d=conv(4, 2), e=nn.BatchNorm2d(2))
    model = Wired(in_order(*"ade"), a=conv(3), d=conv(4, 2), e=nn.BatchNorm2d(2))
    assert "runs inside" in refusal(model, as_graph(randomise(source), 0))


@pytest.mark.parametrize("prefix", ["", "net."])
def test_a_class_layer_beside_a_box_layer_is_new_and_the_rest_loads(prefix):
    def detector(classes, *names):
        def run(model, values):
            shared = model.mix(model.stem(values))
            return [getattr(model, name)(shared) for name in names]

        outputs = dict(zip(names, (conv(6, classes), conv(6, 4)), strict=True))
        return randomise(Wired(run, stem=conv(3, 5), mix=conv(5, 6), **outputs), seed=classes)

    source, model = detector(9, "what", "where"), detector(2, "kinds", "places")
    plan = load_weights(model, {prefix + name: value for name, value in shuffled(source).items()})
    assert plan.initialised == ("kinds.weight", "kinds.bias") and torch.equal(model.places.weight, source.where.weight)


@pytest.mark.parametrize("name", ["query_key_value", "QueryKeyValue", "QKVProj"])
def test_spellings_of_a_fused_projection(name):
    source, model = randomise(small_vit()), small_vit()
    load_weights(model, {key.replace("qkv", name): value for key, value in shuffled(source).items()})
    assert error(model, source, images()) == 0


@pytest.mark.parametrize("join", [tuple, lambda outputs: torch.cat(outputs, 1)])
@pytest.mark.parametrize("order", [("h1", "h2"), ("h2", "h1")])
def test_twin_heads_go_by_the_order_of_the_graphs_outputs(join, order):
    def build(*names):
        def run(model, values):
            shared = model.mix(model.stem(values))
            return join([getattr(model, name)(shared) for name in names])

        return Wired(run, stem=conv(3, 5), mix=conv(5, 4), **{name: conv(4, 2) for name in sorted(names)})

    source, model = randomise(build(*order)), build("out1", "out2")
    network = Network("its graph", lambda tensors, inputs: torch.func.functional_call(source, dict(tensors), inputs))
    load_weights(model, Checkpoint(shuffled(source), "mapping", "graph", network=network))
    assert torch.equal(model.out1.weight, getattr(source, order[0]).weight)


def test_twins_keep_their_names_in_another_letter_case():
    source, model = (Wired(None, **{stem: conv(3)}, h=conv(), proj=conv()) for stem in ("stem", "entry"))
    tensors = {f"net.{name.capitalize()}": value for name, value in shuffled(source).items()}
    tensors = {name.replace("net.H", "net.mix.H").replace("net.P", "net.mix.P"): each for name, each in tensors.items()}
    plan = load_weights(model, tensors)
    assert {entry.target: entry.sources for entry in plan.entries}["h.weight"] == ("net.mix.H.weight",)
