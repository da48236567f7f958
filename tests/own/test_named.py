"""`optim.loss` and `optim.schedule`, against torch and torchvision."""

import pytest
import torch
import torch.nn.functional as F
from own_support import SETTINGS
from torch.optim import lr_scheduler
from torchvision.ops import sigmoid_focal_loss
from training_support import assert_same_run, lines_of, train

from visgraft.config.schema import OptimSettings
from visgraft.core.errors import ConfigError
from visgraft.tasks.classify.objective import Classification
from visgraft.tasks.losses import focal
from visgraft.tasks.multilabel.objective import Tagging
from visgraft.training.schedules import schedule_of

TORCHS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 30),
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 10),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 30, cycle_momentum=False),
}


@pytest.mark.parametrize("name", TORCHS)
def test_a_schedule_has_torchs_rates(name):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    theirs, ours = TORCHS[name](optimizer), schedule_of(OptimSettings(schedule=name, warmup=0))
    for step in range(30):
        assert ours(step, 30) == pytest.approx(theirs.get_last_lr()[0], abs=1e-9)
        optimizer.step(), theirs.step()
    assert all(0 < ours(step, steps) <= 1 for steps in range(1, 8) for step in range(steps))


def test_the_focal_loss_is_the_papers():
    generator = torch.Generator().manual_seed(0)
    scores, tags = 4 * torch.randn(9, 5, generator=generator), torch.randint(2, (9, 5), generator=generator).float()
    tagging, classification = (kind(None, None, None) for kind in (Tagging, Classification))
    tagging.named_loss = classification.named_loss = focal(1.5)
    expected = sigmoid_focal_loss(scores, tags, alpha=-1, gamma=1.5, reduction="sum")
    torch.testing.assert_close(tagging.summed_loss(scores, tags), expected)
    labels = torch.arange(9) % 5
    right = scores.softmax(dim=1)[range(9), labels]
    for given in (labels, F.one_hot(labels).float()):
        torch.testing.assert_close(classification.summed_loss(scores, given), -((1 - right) ** 1.5 * right.log()).sum())


@pytest.mark.parametrize(
    ("task", "name"), [("classify", "focal"), ("multilabel", "focal"), ("regress", "mse"), ("segment", "focal")]
)
def test_a_named_loss_reaches_the_steps(task, name, data_for, tmp_path):
    for loss in ("null", name):
        train(data_for(task), tmp_path / loss, *SETTINGS, "epochs=1", f"optim.loss={loss}", task=task)
    plain, named = (lines_of(tmp_path / each)[0]["loss"] for each in ("null", name))
    assert named > plain if name == "mse" else named < 0.9 * plain


def hinge(margin=1.0):
    return lambda outputs, batch: plain_hinge(outputs, batch, margin)


def plain_hinge(outputs, batch, margin=1.0):
    return F.multi_margin_loss(outputs, batch.labels, margin=margin)


def halving(step, steps, first=1.0):
    return first / 2**step


def test_a_config_can_name_a_users_factory_or_function(data_for, tmp_path):
    schedule = [f"optim.schedule={__name__}:halving", "optim.schedule_options={first: 0.5}"]
    for name in ("hinge", "plain_hinge"):
        loss = [f"optim.loss={__name__}:{name}", "optim.loss_options={margin: 9}"]
        train(data_for("classify"), tmp_path / name, *loss, *schedule)
    assert_same_run(tmp_path / "hinge", tmp_path / "plain_hinge")
    lines = lines_of(tmp_path / "hinge")
    assert [each["lr"] for each in lines[:3]] == [0.01, 0.005, 0.0025] and lines[0]["loss"] > 5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["optim.loss=mse"], "classify has no loss 'mse'.*focal"),
        (["optim.loss=focal", "optim.loss_options={gama: 1}"], "Did you mean gamma"),
        (["optim.loss=focal", "optim.loss_options={gamma: -1}"], "gamma must be"),
        (["optim.loss_options={gamma: 1}"], "Name one"),
        (["optim.loss=given"], "Pass it again"),
        (["optim.schedule=stepp"], "Did you mean step"),
        (["optim.schedule=step", "optim.schedule_options={drops: [30, 60]}"], "shares of the run"),
    ],
)
def test_a_mistake_shows_before_anything_is_written(settings, words, data_for, tmp_path):
    with pytest.raises(ConfigError, match=words):
        train(data_for("classify"), tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()
