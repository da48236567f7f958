"""Rightly or not at all: ties, traps, and files that are nearly the model's."""

import ast
import random
import re
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from weight_models import chain, prefixed, refusal, small_resnet, small_vit, their_resnet, their_vit
from weight_oracle import error, images, randomise, shuffled

from visgraft import WeightsError, load_weights, match_weights


def offers(message):
    return [ast.literal_eval(offer) for offer in re.findall(r"rename=(\{.*?\})", message)]


class Branches(nn.Sequential):
    def forward(self, inputs):
        trunk, *branches = self
        return torch.cat([branch(trunk(inputs)) for branch in branches], 1)


def twins(one, other, rows=3, seed=0):
    layers = OrderedDict({"trunk": nn.Linear(5, 4), one: nn.Linear(4, rows), other: nn.Linear(4, rows)})
    return randomise(Branches(layers), seed=seed)


@pytest.mark.parametrize(
    ("names", "rows"), [(("colour", "shape"), 3), (("a", "b"), 4), (("head_a", "head_b"), 3), (("out1", "out2"), 3)]
)
def test_twin_heads_are_refused_with_the_rename_that_settles_them(tmp_path, names, rows):
    source, model = twins(*names, rows), twins("left", "right", rows, seed=1)
    torch.save(source.state_dict(), tmp_path / "twins.pth")
    message = refusal(model, tmp_path / "twins.pth")
    assert all(name in message for name in (*names, "left", "right"))
    for side, rename in zip(("left", "right"), offers(message), strict=True):
        load_weights(model, tmp_path / "twins.pth", rename=rename)
        assert torch.equal(getattr(model, side).weight, source[1].weight)


def test_one_rename_settles_the_same_tie_in_every_block():
    source, model = randomise(small_vit()), small_vit()
    tensors = {name.replace("norm1", "foo").replace("norm2", "bar"): value for name, value in shuffled(source).items()}
    assert len(offers(refusal(model, tensors))) == 2
    for rename in ({"blocks.0.foo": "blocks.0.norm1"}, {"blocks.*.foo": "blocks.*.norm1"}, {"foo": "norm1"}):
        load_weights(model, tensors, rename=rename)
        assert error(model, source, images()) == 0


@pytest.mark.parametrize("build", [small_resnet, their_resnet])
def test_student_and_teacher(build):
    student, teacher, model = build(), randomise(build(), images(), seed=9), small_resnet(seed=1)
    tensors = prefixed("student.", shuffled(student)) | prefixed("teacher.", shuffled(teacher))
    assert offers(refusal(model, tensors)) == [{"student": ""}, {"teacher": ""}]
    for options, truth in (({"rename": {"student": ""}}, student), ({"skip": ["student"]}, teacher)):
        load_weights(model, tensors, **options)
        assert error(model, truth, images()) < 2e-5


@pytest.mark.parametrize("build", [small_resnet, their_resnet])
@pytest.mark.parametrize("depths", [(1, 3, 1, 1), (1, 1, 1, 1), (2, 1, 1, 1), (1, 2, 1, 2), (2, 2, 1, 1)])
@pytest.mark.parametrize("classes", [10, 3])
def test_another_depth_is_refused(build, depths, classes):
    assert "Nothing was changed" in refusal(small_resnet(classes=classes), shuffled(build(depths)))


def test_a_deeper_transformer_is_refused_unless_its_last_blocks_are_skipped():
    source = their_vit(depth=4)
    assert "has 4 blocks in the file and 3 in the model" in refusal(small_vit(num_classes=0), shuffled(source))
    assert load_weights(small_vit(), shuffled(source), skip=["vit.layers.3"]).initialised == ()


@pytest.mark.parametrize("extra", [{"init_values": 0.1}, {"pre_norm": True}, {"reg_tokens": 1}, {"qk_norm": True}])
@pytest.mark.parametrize("classes", [10, 0])
def test_extra_layers_inside_the_network_are_refused(extra, classes):
    source = small_vit(no_embed_class=True, **extra)
    model = small_vit(no_embed_class=True, num_classes=classes)
    assert "Nothing was changed" in refusal(model, shuffled(source))
    assert "Nothing was changed" in refusal(source, shuffled(model))


def test_a_mask_token_is_no_class_token():
    tensors = shuffled(small_vit())
    tensors["mask_token"] = tensors.pop("cls_token")
    assert "mean different things" in refusal(small_vit(), tensors)
    model = small_vit()
    model.mask_token = nn.Parameter(torch.zeros(1, 24))
    assert load_weights(model, shuffled(their_vit())).initialised == ("mask_token",)


def test_equal_indices_by_chance():
    """Without dropout between them, "6" is the fourth layer and not the third."""
    source = randomise(nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(4, 4), nn.Tanh()))))
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(4, 4), nn.Tanh(), nn.Dropout())))
    load_weights(model, shuffled(source))
    assert error(model, source, torch.ones(1, 4)) == 0


def test_the_same_blocks_in_other_stages():
    def build(name, depths):
        return chain(**{name: nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(n))) for n in depths))})

    assert "different stages" in refusal(build("stages", (2, 3)), shuffled(build("layers", (3, 2))))


class InTurns(nn.Module):
    def __init__(self, **lists):
        super().__init__()
        for name, layers in lists.items():
            self.add_module(name, nn.ModuleList(layers))

    def forward(self, values):
        for layers in zip(*self.children(), strict=True):
            for layer in layers:
                values = layer(values)
        return values


def test_lists_that_run_in_turns_are_read_as_they_run():
    source = randomise(nn.Sequential(*(chain(fc1=nn.Linear(4, 4), fc2=nn.Linear(4, 4)) for _ in range(3))))
    model = InTurns(**{name: [nn.Linear(4, 4) for _ in range(3)] for name in ("up", "down")})
    load_weights(model, shuffled(source))
    assert error(model, source, torch.ones(1, 4)) == 0


def test_norms_defined_apart_from_their_convolutions():
    def block(inputs):
        return chain(conv=nn.Conv2d(inputs, 4, 3), norm=nn.BatchNorm2d(4))

    source = randomise(chain(early=block(3), late=block(4)))
    model = InTurns(convs=[nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)], norms=[nn.BatchNorm2d(4), nn.BatchNorm2d(4)])
    assert len(offers(refusal(model, shuffled(source)))) == 2
    plan = load_weights(model, shuffled(source), check=(images(), source))
    assert error(model, source, images()) == 0 and "output" in {entry.reason for entry in plan.entries}


def test_a_bare_square_matrix_is_not_taken_for_a_linear_layer():
    model = chain(stem=nn.Linear(3, 4), mix=nn.Linear(4, 4, bias=False), head=nn.Linear(4, 2))
    tensors = {name.replace("mix.weight", "mix.kernel"): value for name, value in shuffled(model).items()}
    assert "mix" in refusal(model, tensors)


@given(st.integers(0, 10**6))
def test_any_renaming_is_right_or_refused(seed):
    """Replace every word by nonsense and shift every number. The names' old meaning is the truth."""
    draw = random.Random(seed)
    with torch.device("meta"):
        model = small_vit(init_values=0.1, depth=draw.randint(1, 11)) if seed % 2 else _META_RESNET
    nonsense, shift, joiner = {}, draw.randint(0, 9), draw.choice("._/")

    def disguise(name):
        owner, _, leaf = name.rpartition(".")
        owner = re.sub(r"[a-z]+", lambda word: nonsense.setdefault(word[0], "".join(draw.choices("jxyz", k=12))), owner)
        owner = re.sub(r"\d+", lambda number: str(int(number[0]) + shift), owner)
        return f"{owner.replace('.', joiner)}.{leaf}" if owner else leaf

    tensors = {disguise(name): torch.zeros(()).expand(value.shape) for name, value in shuffled(model, seed).items()}
    try:
        plan = match_weights(model, tensors)
    except WeightsError as error:
        assert joiner == "_" and "rename" in str(error)
    else:
        assert not plan.initialised and all(entry.sources == (disguise(entry.target),) for entry in plan.entries)


_META_RESNET = small_resnet((2, 3, 11, 2)).to("meta")
