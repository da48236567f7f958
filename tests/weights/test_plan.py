import json
from pathlib import Path

import pytest
import torch
from torch import nn
from weight_models import chain, refusal, small_resnet, small_vit, their_vit
from weight_oracle import error, images, shuffled

from visgraft import WeightPlan, WeightsError, load_weights, match_weights

FIXTURE = Path(__file__).parents[1] / "fixtures/weight_plan_v1.json"


def test_save_load_apply(tmp_path):
    source, model = their_vit(), small_vit()
    plan = match_weights(model, shuffled(source))
    plan.save(tmp_path / "plan.json")
    again = WeightPlan.load(tmp_path / "plan.json")
    assert again == plan and again.status == "inferred"
    again.apply(model, shuffled(source))
    assert error(model, source, images()) < 2e-5


def test_the_table_is_short_and_inert():
    text = str(match_weights(small_vit(depth=12), shuffled(their_vit(depth=12)) | {"aux\x1b[2J": torch.ones(1)}))
    assert len(text.splitlines()) < 20 and "\x1b" not in text
    assert "vit.layers.#.attention.q_proj + k_proj + v_proj" in text


def stored_case():
    model = chain(qkv=nn.Linear(2, 3, bias=False), head=nn.Linear(3, 2), extra=nn.Linear(2, 2, bias=False))
    tensors = {name: torch.full((2, 1), float(index)) for index, name in enumerate("qv", 1)}
    return model, tensors | {"fc.weight": torch.arange(9.0).reshape(3, 3), "fc.bias": torch.arange(3.0)}


def test_a_checked_plan_of_version_1_stays_verified(tmp_path):
    (tmp_path / "plan.json").write_text(FIXTURE.read_text().replace('"verified": false', '"verified": true'))
    assert WeightPlan.load(tmp_path / "plan.json").status == "verified"


@pytest.mark.parametrize(("version", "evidence"), [(1, "names"), (2, "consistent")])
def test_each_version_loads(version, evidence):
    (model, tensors), path = stored_case(), FIXTURE.with_name(f"weight_plan_v{version}.json")
    assert WeightPlan.load(path).evidence == evidence
    assert load_weights(model, tensors, plan=path).initialised == ("extra.weight",)
    assert model.qkv.weight.tolist() == [[1, 1], [0, 0], [2, 2]]
    assert model.head.weight.tolist() == [[6, 7, 8], [0, 1, 2]] and model.head.bias.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "Upgrade visgraft"),
        ('"version": 1', '"version": 1, "version": 1', "twice"),
        ('"format"', '"formal"', "not a weight plan"),
        ('"steps"', '"stpes"', "stpes"),
        ('"entries"', "entries", "as JSON"),
        ('["fc.bias"]', '["fc.bais"]', "Did you mean fc.bias"),
        ('"head.bias"', '"head.bais"', "which the model lacks"),
        ('"head.bias"', '"head.weight"', "twice"),
        ('"extra.weight"', "", "neither in"),
        ("pick 2 0", "pick 3 0", "rows 0 to 2"),
        ("pick 2 0", "pick 2", "its source gives"),
        ("pick 2 0", "eval 2", "is not a step"),
        (', "join"', "", "need the step"),
    ],
)
def test_a_bad_edit_changes_nothing(tmp_path, old, new, message):
    (tmp_path / "plan.json").write_text(FIXTURE.read_text().replace(old, new))
    assert message in refusal(*stored_case(), plan=tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edit_is_carried_out(tmp_path, encoding):
    source, model = small_resnet(), small_resnet(seed=1)
    match_weights(model, shuffled(source)).save(tmp_path / "plan.json")
    content = json.loads((tmp_path / "plan.json").read_text())
    next(entry for entry in content["entries"] if entry["target"] == "bn1.bias")["sources"] = ["bn1.weight"]
    (tmp_path / "plan.json").write_text(json.dumps(content), encoding=encoding)
    WeightPlan.load(tmp_path / "plan.json").apply(model, shuffled(source))
    assert torch.equal(model.bn1.bias, source.bn1.weight)


def test_a_plan_remembers_ema_and_transform(tmp_path):
    plain, averaged, model = small_resnet(), small_resnet(seed=2), small_resnet(seed=1)
    source = {"model": plain.state_dict(), "model_ema": averaged.state_dict()}
    plan = match_weights(model, source, ema=True, transform=lambda tensors: tensors | {"fc.bias": torch.ones(10)})
    plan.apply(model, source)
    assert torch.equal(model.fc.weight, averaged.fc.weight) and model.fc.bias.tolist() == [1] * 10
    plan.save(tmp_path / "plan.json")
    assert "same function" in refusal(model, source, plan=tmp_path / "plan.json")
    assert "Leave out" in refusal(model, source, plan=plan, skip=["fc"])
    with pytest.raises(WeightsError, match="cannot read the plan"):
        WeightPlan.load(tmp_path / "none.json")
