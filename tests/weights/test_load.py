import pytest
import safetensors.torch
import torch
from torch import nn
from weight_models import chain, prefixed, refusal, small_resnet, their_resnet
from weight_oracle import error, images, randomise, shuffled

from visgraft import WeightsError, load_weights, match_weights


def test_equal_names_load_exactly_and_matching_changes_nothing():
    source, model = small_resnet(), small_resnet(seed=1)
    assert match_weights(model, shuffled(source)).status == "exact"
    assert error(model, source, images()) > 0.1
    plan = load_weights(model, shuffled(source))
    assert (plan.status, plan.initialised, plan.unused) == ("exact", (), ())
    assert error(model, source, images()) == 0


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.", "model.backbone.0.body."])
def test_a_prefix_is_seen_through(prefix):
    source, model = small_resnet(), small_resnet(seed=1)
    assert load_weights(model, prefixed(prefix, shuffled(source))).status == "exact"
    assert error(model, source, images()) == 0


@pytest.mark.parametrize("prefix", ["", "module."])
def test_compiled_parts_in_the_middle_of_keys(prefix):
    source, model = small_resnet(), small_resnet(seed=1)
    tensors = {prefix + name.replace("layer2.", "layer2._orig_mod."): value for name, value in shuffled(source).items()}
    assert load_weights(model, tensors).status == "exact"
    assert error(model, source, images()) == 0


@pytest.mark.parametrize("twin", ["_orig_mod.conv1.weight", "module.conv1.weight", "conv1._orig_mod.weight"])
def test_two_keys_that_collapse_into_one_raise(twin):
    message = refusal(small_resnet(), shuffled(small_resnet(seed=1)) | {twin: torch.zeros(8, 3, 3, 3)})
    assert twin in message and "both stand for conv1.weight" in message


def test_a_model_with_a_module_of_its_own_called_module():
    def build(seed):
        return randomise(chain(a=nn.Linear(4, 4), module=chain(a=nn.Linear(4, 4))), seed=seed)

    source, model = build(0), build(1)
    load_weights(model, shuffled(source))
    assert error(model, source, torch.ones(1, 4)) == 0


def test_wrapped_models_of_another_type():
    source, model = small_resnet(), small_resnet(seed=1).double()
    layer = model.layer2
    model.layer2 = torch.compile(layer)
    plan = load_weights(nn.DataParallel(torch.compile(model)), shuffled(source))
    assert "layer2.0.conv1.weight" in {entry.target for entry in plan.entries}
    assert torch.equal(layer[0].conv1.weight, source.layer2[0].conv1.weight.double())


def test_a_backbone_goes_into_a_model_that_wraps_it():
    source, backbone = small_resnet(), small_resnet(seed=1)[:-1]
    plan = load_weights(chain(backbone=backbone, classifier=nn.Linear(64, 3)), shuffled(source))
    assert plan.initialised == ("classifier.weight", "classifier.bias")
    assert error(backbone, source[:-1], images()) == 0


def test_sorted_keys_and_other_names(tmp_path):
    """safetensors sorts its keys, which puts layer10 before layer2."""
    source = randomise(chain(**{f"layer{index}": nn.Linear(4, 4) for index in range(1, 13)}))
    safetensors.torch.save_file(source.state_dict(), tmp_path / "w.safetensors")
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    assert load_weights(model, tmp_path / "w.safetensors").status == "inferred"
    assert all(torch.equal(ours.weight, theirs.weight) for ours, theirs in zip(model, source, strict=True))


def test_what_does_not_exist_or_fit_raises(tmp_path):
    assert "nope.pth" in refusal(small_resnet(), tmp_path / "nope.pth")
    assert "the file has none" in refusal(small_resnet(), {"a.weight": torch.ones(7, 7)})
    assert "none of its tensors" in refusal(nn.Linear(3, 2), {"a.weight": torch.ones(7, 7)})
    with pytest.raises(WeightsError, match="model first"):
        load_weights("weights.pth", small_resnet())


@pytest.mark.parametrize("name", ["layer2.1.conv1.weight", "bn1.running_var", "layer4.0.bn2.bias", "fc.bias"])
def test_a_missing_tensor_raises(name):
    tensors = shuffled(small_resnet(seed=1))
    del tensors[name]
    assert name.rpartition(".")[0] in refusal(small_resnet(), tensors)


def test_a_new_class_count_does_not_trip_on_the_optimiser_or_ema(tmp_path):
    source, averaged, model = small_resnet(), small_resnet(seed=2), small_resnet(classes=3, seed=1)
    optimiser = torch.optim.Adam(source.parameters(), lr=0)
    source(images()).sum().backward()
    optimiser.step()
    state = {"model": source.state_dict(), "model_ema": averaged.state_dict(), "optimizer": optimiser.state_dict()}
    torch.save(state, tmp_path / "last.pth")
    head = model.fc.weight.clone()
    for ema, truth in ((False, source), (True, averaged)):
        plan = load_weights(model, tmp_path / "last.pth", ema=ema)
        assert plan.initialised == ("fc.weight", "fc.bias") and "as initialised (2): fc.weight, fc.bias" in str(plan)
        assert error(model[:-1], truth[:-1], images()) == 0 and torch.equal(model.fc.weight, head)


def test_skip_takes_the_names_of_either_side():
    source = their_resnet()
    for skip in (["fc"], "classifier", ["fc.*"]):
        assert load_weights(small_resnet(), shuffled(source), skip=skip).initialised == ("fc.weight", "fc.bias")
    plan = load_weights(small_resnet(), shuffled(source), skip=["conv1|layer2.*.conv2"])
    assert plan.initialised == ("conv1.weight", "layer2.0.conv2.weight", "layer2.1.conv2.weight")
    assert "Did you mean" in refusal(small_resnet(), shuffled(source), skip=["layr2"])


@pytest.mark.parametrize("prefix", ["", "model.backbone."])
def test_skip_excuses_a_layer_of_another_shape(prefix):
    source, model = small_resnet(), small_resnet(seed=1)
    model.layer2[1].conv1 = nn.Conv2d(16, 16, 5, padding=2, bias=False)
    tensors = prefixed(prefix, shuffled(source))
    assert "(16, 16, 3, 3) where the model has layer2.1.conv1 (16, 16, 5, 5)" in refusal(model, tensors)
    assert load_weights(model, tensors, skip=["layer2.1.conv1"]).initialised == ("layer2.1.conv1.weight",)
    assert torch.equal(model.layer2[1].conv2.weight, source.layer2[1].conv2.weight)


def test_renames_come_before_equal_names_even_from_the_models_own_state():
    model = randomise(chain(a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 2)))
    a, b = model.a.weight.clone(), model.b.weight.clone()
    load_weights(model, model.state_dict(), rename={"a": "b", "b": "a"})
    assert torch.equal(model.a.weight, b) and torch.equal(model.b.weight, a)
    assert "matches no name" in refusal(model, model.state_dict(), rename={"z": "a"})
    assert "both stand for" in refusal(model, model.state_dict(), rename={"a": "b"})


def test_a_transform_runs_before_matching():
    source, model = small_resnet(), small_resnet(seed=1)
    load_weights(model, shuffled(source), transform=lambda t: t | {"conv1.weight": t["conv1.weight"].flip(1)})
    assert torch.allclose(model(images()), source(images().flip(1)), atol=2e-5)
    assert "must return a dict" in refusal(model, shuffled(source), transform=lambda tensors: None)


def test_tied_tensors():
    def build(seed):
        model = randomise(chain(a=nn.Linear(4, 4, bias=False), b=nn.Linear(4, 4, bias=False)), seed=seed)
        model.b.weight = model.a.weight
        return model

    source, model = build(0), build(1)
    assert load_weights(model, {"b.weight": source.b.weight}).initialised == ()
    assert torch.equal(model.a.weight, source.a.weight)
    assert "one tensor in the model" in refusal(model, {"a.weight": torch.ones(4, 4), "b.weight": torch.zeros(4, 4)})


def test_buffers_are_loaded_by_name_or_reported():
    source, model = small_resnet(), small_resnet(seed=1)
    model.register_buffer("mean", torch.zeros(3))
    assert load_weights(model, shuffled(source)).initialised == ("mean",)
    load_weights(model, prefixed("net.", shuffled(source) | {"mean": torch.ones(3)}))
    assert model.mean.tolist() == [1, 1, 1]


def test_tensors_without_values_and_quantised_weights_are_refused():
    tensors = shuffled(small_resnet())
    with pytest.raises(WeightsError, match="meta device"):
        load_weights(small_resnet().to("meta"), tensors)
    assert "int8" in refusal(small_resnet(), tensors | {"conv1.weight": torch.ones(8, 3, 3, 3, dtype=torch.int8)})
    with pytest.raises(WeightsError, match="Run the model once"):
        load_weights(nn.LazyLinear(2), tensors)


def test_a_loaded_model_still_trains():
    model = small_resnet(seed=1).train()
    load_weights(model, shuffled(small_resnet()))
    model(images()).sum().backward()
    assert model.training and model.conv1.weight.grad.any()


def test_weights_that_hold_nan_are_reported(caplog):
    load_weights(torch.nn.Linear(2, 1), {"weight": torch.tensor([[1, torch.nan]]), "bias": torch.zeros(1)})
    assert "1 of the tensors" in caplog.text and "NaN" in caplog.text
