import copy
import io
import sys
from collections import OrderedDict

import pytest
import timm
import torch
import torchvision
from processes import Process
from torch import nn

from visgraft import VisgraftError, freeze, unfreeze
from visgraft.models import freeze_stages, list_stages
from visgraft.models.freeze import matching_parameters


def block():
    return nn.Sequential(OrderedDict(conv1=nn.Conv2d(3, 3, 1, bias=False), bn=nn.BatchNorm2d(3)))


@pytest.fixture
def model():
    return nn.Sequential(OrderedDict(conv1=nn.Conv2d(3, 3, 1), layer1=block(), layer2=block(), layer10=block()))


def changed_by_training(model):
    before = copy.deepcopy(model.state_dict())
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    model.eval().train()(torch.randn(4, 3, 5, 5)).square().mul(torch.rand(4, 3, 5, 5)).sum().backward()
    optimiser.step()
    return {name.split(".")[0] for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        *(
            (form, "layer1.conv1 layer1.bn")
            for form in ("layer1", "layer1.*", r"^layer1\.", "layer1.", "module.layer1")
        ),
        *((form, "conv1 layer1.conv1 layer1.bn") for form in ("layer1|conv1", "conv1, layer1", ["conv1", "layer1"])),
        *((form, "layer1.bn layer2.bn layer10.bn") for form in ("bn", "layer*.bn", ".*bn.*", r"layer\d+\.bn")),
        *((form, "layer1.bn layer2.bn") for form in ("layer[1-2].bn", "layer(1|2).bn")),
        ("*conv1", "conv1 layer1.conv1 layer2.conv1 layer10.conv1"),
        ("bias", "conv1 layer1.bn layer2.bn layer10.bn"),
    ],
)
def test_patterns_match_whole_segments(model, pattern, layers):
    assert {name.rpartition(".")[0] for name in matching_parameters(model, pattern)} == set(layers.split())


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [("layer1|cnov1", "Did you mean conv1"), ("layer", "layer1"), ("", "parts are conv1"), ("layer(", "ill-formed")],
)
def test_a_typo_raises_and_freezes_nothing(model, pattern, hint):
    with pytest.raises(VisgraftError, match=hint):
        freeze(model, pattern)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_frozen_weights_and_statistics_stay_equal_until_unfrozen(model):
    changed_by_training(model)
    freeze(model, "layer1|conv1")
    assert changed_by_training(model) == {"layer2", "layer10"}
    unfreeze(model, "layer1")
    assert model.layer1.bn.training
    assert changed_by_training(model) == {"layer1", "layer2", "layer10"}


def test_copies_stay_frozen_and_are_their_own(model):
    freeze(model, "layer1")
    buffer = io.BytesIO()
    torch.save(model, buffer)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
        assert "layer1" not in changed_by_training(other)
        unfreeze(other, "layer1")
        assert other.train().layer1.bn.training
        assert not model.train().layer1.bn.training


def test_statistics_move_on_request_or_while_the_layer_trains(model):
    freeze(model, "layer1", hold_statistics=False)
    freeze(model, "layer2.bn.bias")
    assert model.train().layer1.bn.training
    assert model.layer2.bn.training


def test_a_norm_without_parameters_is_held(model):
    model.layer1.bn = nn.BatchNorm2d(3, affine=False)
    freeze(model, "layer1")
    assert "layer1" not in changed_by_training(model)


def test_through_compile_wrappers(model):
    model.layer1 = torch.compile(model.layer1, backend="eager")
    wrapped = torch.compile(model, backend="eager")
    assert freeze(wrapped, "layer1.bn") == ["layer1.bn.weight", "layer1.bn.bias"]
    assert not wrapped.train().layer1.bn.training


TWO_RANKS = """
import sys, torch, torch.distributed as dist
from visgraft import freeze, unfreeze

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
freeze(model, "0")
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
history = []
for change, pattern in ((freeze, "0"), (unfreeze, "0"), (freeze, "*"), (unfreeze, "0")):
    change(wrapped, pattern)
    for _ in range(3 * (pattern != "*")):
        optimiser.zero_grad()
        wrapped(torch.randn(4, 3)).square().mean().backward()
        optimiser.step()
    history.append(torch.stack([layer.weight.detach() for layer in model]))
torch.save(torch.stack(history), f"{rank}.pt")
dist.destroy_process_group()
"""


def test_ranks_stay_equal_through_a_distributed_wrapper(tmp_path):
    ranks = [Process([sys.executable, "-c", TWO_RANKS, str(rank)], cwd=tmp_path) for rank in range(2)]
    try:
        assert [process.wait(timeout=180) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    assert first.diff(dim=0).flatten(2).any(2).tolist() == [[True, True], [False, False], [True, False]]


def test_freezing_a_resnet_up_to_a_stage():
    model = torchvision.models.resnet18()
    assert freeze_stages(model, 2) == matching_parameters(model, "conv1|bn1|layer1|layer2")
    assert [model.train().get_submodule(name).training for name in ("layer2.1.bn2", "layer3.0.bn1")] == [False, True]
    with pytest.raises(VisgraftError, match="has 4"):
        freeze_stages(model, 5)


@pytest.mark.parametrize(
    ("build", "first_names"),
    [
        (lambda: timm.create_model("vit_tiny_patch16_224", depth=3), "cls_token blocks.0. blocks.1. blocks.2."),
        (lambda: timm.create_model("convnext_atto"), "stem. stages.0. stages.1. stages.2. stages.3."),
        (lambda: timm.create_model("regnetx_002"), "stem. s1. s2. s3. s4."),
        (torchvision.models.regnet_x_400mf, "stem. " + " ".join(f"trunk_output.block{n}." for n in range(1, 5))),
        (torchvision.models.mobilenet_v3_small, " ".join(f"features.{n}." for n in range(13))),
    ],
)
def test_stages_of_other_families(build, first_names):
    stages = list_stages(build())
    assert all(stage[0].startswith(name) for stage, name in zip(stages, first_names.split(), strict=True))
