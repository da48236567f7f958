from itertools import chain

import numpy as np
import pytest
import timm
import torch
from torch import nn
from training_support import lines_of, train, weights_of

import visgraft
from visgraft.config.schema import OptimSettings
from visgraft.data.views import Subset
from visgraft.tasks.classify.objective import class_weights
from visgraft.tasks.tuning import even_batch_size
from visgraft.training.optimizers import build_optimizer
from visgraft.training.stepper import Stepper


@pytest.fixture(scope="module")
def start():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", zero_init_last=False).state_dict()


def fine_tune(photos, out, start, *overrides, **arguments):
    """Returns the resolved settings, the top-level parts that changed, and the side of each step's images."""
    sides, step = [], Stepper.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Stepper, "step", lambda self, *given: sides.append(given[1].images.shape[3]) or step(self, *given)
        )
        settings = ["final_model=last", "device=cpu", *overrides]
        visgraft.train(photos, "test_resnet", weights=start, out=out, overrides=settings, **arguments)
    changed = {name.split(".")[0] for name, value in weights_of(out).items() if not torch.equal(value, start[name])}
    return visgraft.load_config(out / "config.yaml"), changed, sides


def test_the_default_trains_the_last_stages_on_smaller_crops_first(photos, tmp_path, start):
    config, changed, sides = fine_tune(photos, tmp_path, start, epochs=4)
    assert changed == {"layer4", "fc"}
    assert sides == [128, 128, 128, 160] and (config.early_size, config.image_size) == (128, 160)
    assert ["val_loss" in line for line in lines_of(tmp_path)] == [False, True, False, True]
    assert visgraft.load(tmp_path, device="cpu").spec.preprocessing.size == (160, 160)


@pytest.mark.parametrize(("epochs", "expected"), [(1, [160]), (2, [128, 160]), (3, [128, 128, 160])])
def test_the_last_epoch_is_always_at_the_full_size(photos, tmp_path, start, epochs, expected):
    assert fine_tune(photos, tmp_path, start, epochs=epochs)[2] == expected


def test_only_the_recipes_own_choice_of_layers_gets_the_higher_rates(photos, tmp_path, start):
    steps = {"epochs": 6, "batch_size": 4, "image_size": 32}
    chosen = fine_tune(photos, tmp_path / "chosen", start, **steps)[0].optim
    wider = fine_tune(photos, tmp_path / "wider", start, "model.freeze_stages=1", **steps)[0].optim
    given = fine_tune(photos, tmp_path / "given", start, **steps, lr=1e-4)[0].optim
    assert 2 <= chosen.lr / wider.lr <= 4.5 and chosen.lr_scales == {"fc": 5}
    assert (wider.lr_scales, given.lr_scales, given.lr) == ({}, {}, 1e-4)


def test_a_run_of_two_steps_warms_up_to_the_usual_rate(photos, tmp_path, start):
    optim = fine_tune(photos, tmp_path, start, epochs=2, image_size=32)[0].optim
    assert optim.lr <= 1e-3 and not optim.lr_scales
    assert [line["lr"] for line in lines_of(tmp_path)] == [optim.lr / 2, optim.lr]


def flat_net(num_classes=3):
    blocks = ([nn.Conv2d(width, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()] for width in (3, 8, 8))
    return nn.Sequential(*chain(*blocks), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes))


def test_a_flat_model_trains_its_last_convolution_and_not_only_its_head(photos, tmp_path):
    visgraft.models.MODELS.register(flat_net)
    before = flat_net().state_dict()
    settings = {"epochs": 2, "image_size": 32, "device": "cpu", "overrides": ["final_model=last"]}
    visgraft.train(photos, "flat_net", weights=before, out=tmp_path, **settings)
    after = weights_of(tmp_path)
    assert {name.split(".")[0] for name in after if not torch.equal(after[name], before[name])} == {"6", "7", "11"}
    assert not any(name.startswith("11.") for stage in visgraft.models.list_stages(flat_net()) for name in stage)


def test_the_chosen_batch_size_leaves_no_step_to_a_few_images():
    for images in range(1, 5000):
        size = even_batch_size(images)
        assert 16 < size <= 32 and (images <= size or (images - 1) % size + 1 >= size / 2)
    assert [even_batch_size(images) for images in (20, 640, 675)] == [32, 32, 31]


def test_what_the_user_gave_stays(photos, tmp_path, start):
    given = {"epochs": 2, "image_size": 192, "lr": 0.01, "freeze": "layer4"}
    config, changed, sides = fine_tune(photos, tmp_path, start, "validate_every=1", **given)
    assert changed == {"conv1", "bn1", "layer1", "layer2", "layer3", "fc"}
    assert (sides, config.optim.lr, config.validate_every) == ([192, 192], 0.01, 1)


def test_probe_trains_the_head_and_full_trains_everything(photos, tmp_path, start):
    assert fine_tune(photos, tmp_path / "probe", start, "preset=probe")[1:] == ({"fc"}, [])
    config, changed, sides = fine_tune(photos, tmp_path / "full", start, "preset=full", epochs=1)
    assert changed == {name.split(".")[0] for name in start} and sides == [160] and config.optim.layer_decay < 1


def test_a_probe_with_no_head_to_fit_is_refused(photos, tmp_path, start):
    with pytest.raises(visgraft.VisgraftError, match="nothing would be trained"):
        fine_tune(photos, tmp_path / "run", start, "preset=probe", freeze="fc")
    assert not (tmp_path / "run").exists()


def test_the_rate_follows_the_size_of_the_weights(photos, tmp_path, start):
    small = {name: value / 4 if value.ndim > 1 else value for name, value in start.items()}
    rates = [fine_tune(photos, tmp_path / str(id(each)), each, epochs=0)[0].optim.lr for each in (start, small)]
    assert 3 <= rates[0] / rates[1] <= 6


def test_layer_decay_lowers_the_rate_stage_by_stage():
    model = timm.create_model("test_resnet")
    optimizer = build_optimizer(model, OptimSettings(lr=1.0, weight_decay=0.1, layer_decay=0.5))
    rates = {id(tensor): group["peak_lr"] for group in optimizer.param_groups for tensor in group["params"]}
    parts = (model.fc, model.layer4, model.layer3, model.layer1, model.conv1)
    assert [{rates[id(each)] for each in part.parameters()} for part in parts] == [
        {1},
        {0.5},
        {0.25},
        {1 / 16},
        {1 / 32},
    ]


@pytest.mark.parametrize(("weights", "share"), [("none", 0.1), ("null", 0.25), ("balanced", 0.5)])
def test_class_weights_set_what_a_model_believes_of_a_rare_class(tmp_path, monkeypatch, weights, share):
    """All images are alike, so the best that a head can do is to give each class its weighted share."""
    # As near-copies, a third of a class would be left out at once, which changes the shares.
    monkeypatch.setattr("visgraft.training.fine_tune.groups_of", lambda _, truth, __: np.arange(len(truth)))
    pairs = [(np.zeros((16, 16, 3), np.uint8), int(index < 20)) for index in range(200)]
    train(
        pairs,
        tmp_path,
        "preset=probe",
        "epochs=0",
        "optim.label_smoothing=0",
        f"optim.class_weights={weights}",
        val=pairs,
    )
    predictor = visgraft.load(tmp_path, device="cpu", trust_code=True)
    uncalibrated = predictor.probabilities(pairs[0][0])[0] ** (1 / predictor.spec.output_scale.spread[0])
    assert uncalibrated[1] / uncalibrated.sum() == pytest.approx(share, abs=0.01)
    assert class_weights(np.array([0, 0, 0, 1]), 2, "balanced").tolist() == pytest.approx([2 / 3, 2])


def test_mixing_erasing_and_tensorboard_work_in_a_run(photos, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ops = "augment=[RandomResizedCrop, {name: RandomErasing, value: random}, MixUp]"
    assert train(photos, tmp_path, ops, "epochs=12", "tensorboard=true").metrics["accuracy"] == 1.0
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(each.step, each.value) for each in logged] == [(line["step"], line["loss"]) for line in lines_of(tmp_path)]


@pytest.mark.hub
def test_one_epoch_on_part_of_the_flowers(shared_data, tmp_path):
    splits = [visgraft.open_dataset(shared_data / "flowers", split) for split in ("train", "val")]
    few, checked = (Subset(split, np.arange(0, len(split), 5)) for split in splits)
    assert visgraft.train(few, val=checked, epochs=1, seed=0, out=tmp_path).metrics["accuracy"] >= 0.88
    assert visgraft.load_config(tmp_path / "config.yaml").model.weights == "hf:facebook/dinov2-small"
