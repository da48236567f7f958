"""Matches that names and shapes would let through, although another reading or a missing layer makes them wrong."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from weight_models import refusal
from weight_oracle import images, randomise

from visgraft import load_weights


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, values):
        return self.run(self, values)


def conv(inputs=4, outputs=4, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def renamed(model, **names):
    pattern = "|".join(map(re.escape, names))
    return {re.sub(f"^({pattern})", lambda old: names[old[0]], key): value for key, value in model.state_dict().items()}


def require_equal(model, source):
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def classifier(classes=3, **more):
    def run(model, values):
        return model.fc(model.stage2(model.stage1(model.stem(values))).mean((2, 3)))

    return Net(run, stem=conv(3), stage1=conv(4, 6), stage2=conv(6, 8), fc=nn.Linear(8, classes), **more)


@pytest.mark.parametrize("classes", [3, 5])
@pytest.mark.parametrize(("name", "shape"), [("act.weight", (1,)), ("pool.p", (1,)), ("pos_embed", (1, 4, 9, 9))])
def test_a_lone_tensor_among_the_layers_is_part_of_the_network(name, shape, classes):
    tensors = classifier().state_dict() | {name: torch.ones(shape)}
    assert f"skip={[name.partition('.')[0]]}" in refusal(classifier(classes), tensors)


def test_what_training_keeps_is_only_unused():
    extra = {"logit_scale": torch.ones(()), "queue": torch.ones(5, 7)}
    assert set(load_weights(classifier(), classifier().state_dict() | extra).unused) == extra.keys()


def pyramid():
    def run(model, values):
        maps = [values := stage(values) for stage in model.stages]
        return torch.cat([layer(each).flatten(1) for layer, each in zip(model.out, maps, strict=True)], 1)

    stages = nn.ModuleList([conv(3, 4, 2), nn.Conv2d(4, 4, 2, 2), nn.Conv2d(4, 4, 1, 2)])
    return Net(run, stages=stages, out=nn.ModuleList(conv(4, 6) for _ in range(3)))


def decoder():
    def run(model, values):
        values = model.stem(values)
        for stage in model.out:
            values = stage(functional.interpolate(values, scale_factor=2))
        return model.head(values)

    return Net(run, stem=conv(3, 4, 4), out=nn.ModuleList(conv() for _ in range(3)), head=nn.Conv2d(4, 2, 1))


@pytest.mark.parametrize("build", [pyramid, decoder])
@pytest.mark.parametrize("spelling", ["smooth{}", "output.{}"])
@pytest.mark.parametrize("numbers", [(0, 1, 2), (2, 1, 0)])
def test_levels_under_another_name_have_no_direction(build, spelling, numbers):
    source, model, inputs = randomise(build()), build(), images()
    tensors = renamed(source, **{f"out.{index}": spelling.format(number) for index, number in enumerate(numbers)})
    assert refusal(model, tensors).count("rename=") == 2
    load_weights(model, tensors, check=(inputs, source(inputs)))
    require_equal(model, source)


def test_a_failed_check_tries_the_numbers_the_other_way():
    def build():
        return nn.Sequential(conv(3), conv(), conv(), conv(), nn.Conv2d(4, 2, 1))

    source, model, inputs = randomise(build()), build(), images()
    tensors = renamed(source, **{"0": "stem", "1": "conv3", "2": "conv2", "3": "conv1", "4": "last"})
    assert "check failed" in refusal(model, tensors, check=(inputs, -source(inputs)))
    assert load_weights(model, tensors, check=(inputs, source(inputs))).status == "verified"
    require_equal(model, source)


def with_heads(**sizes):
    def run(model, values):
        features = model.body(values).mean((2, 3))
        return [getattr(model, name)(features) for name in sizes]

    heads = {name: nn.Linear(8, size) for name, size in sizes.items()}
    return Net(run, body=nn.Sequential(conv(3), conv(4, 8)), **heads)


@pytest.mark.parametrize(("chosen", "other"), [("age", "race"), ("race", "age")])
def test_a_head_that_fits_two_is_a_tie(chosen, other):
    source, model = with_heads(emotion=5, gender=2), with_heads(age=5, gender=2, race=5)
    assert f"rename={ {'emotion': chosen} }" in refusal(model, source.state_dict())
    plan = load_weights(model, source.state_dict(), rename={"emotion": chosen})
    assert plan.initialised == (f"{other}.weight", f"{other}.bias")
    assert torch.equal(getattr(model, chosen).weight, source.emotion.weight)


def test_a_backbone_takes_several_new_heads():
    plan = load_weights(with_heads(colour=3, size=7), with_heads(fc=5).state_dict())
    assert {name.partition(".")[0] for name in plan.initialised} == {"colour", "size"}


def test_a_copy_under_other_names_is_a_rival():
    student, teacher, model, inputs = randomise(classifier()), classifier(), classifier(), images()
    tensors = {f"student.{key}": value for key, value in renamed(student, stage="s").items()}
    tensors |= teacher.state_dict(prefix="teacher.")
    assert refusal(model, tensors).count("rename=") == 2
    for source in (student, teacher):
        load_weights(model, tensors, check=(inputs, source(inputs)))
        require_equal(model, source)


def test_a_new_layer_may_not_feed_a_loaded_one():
    model = classifier(head_proj=nn.Linear(8, 8))
    model.run = lambda net, values: net.fc(net.head_proj(net.stage2(net.stage1(net.stem(values))).mean((2, 3))))
    assert "nothing for head_proj" in refusal(model, classifier().state_dict())


def test_projections_may_have_other_names():
    def build():
        def run(model, values):
            tokens = model.patch(values).flatten(2).mT
            return functional.scaled_dot_product_attention(model.theta(tokens), model.phi(tokens), model.g(tokens))

        return Net(run, patch=conv(3, 4, 4), g=nn.Linear(4, 4), theta=nn.Linear(4, 4), phi=nn.Linear(4, 4))

    source, model, inputs = randomise(build()), build(), images()
    tensors = renamed(source, theta="query", phi="key", g="value")
    assert "equally well" in refusal(model, tensors)
    load_weights(model, tensors, check=(inputs, source(inputs)))
    require_equal(model, source)


def test_a_shared_layer_may_be_stored_for_each_use():
    def build(*order):
        layers = [conv(), conv()]
        return nn.Sequential(conv(3), *(layers[index] for index in order), nn.Conv2d(4, 2, 1))

    source, model = randomise(build(0, 1, 0)), build(0, 1, 0)
    tensors = {f"layer{key}": value.clone() for key, value in source.state_dict().items()}
    assert not load_weights(model, tensors).unused
    require_equal(model, source)
    assert "differ in the file" in refusal(build(0, 1, 1), tensors)
