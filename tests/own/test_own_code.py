"""A user's module, loss, metrics and observer in `train`."""

import json
import traceback
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from dense_support import brief, dense_job
from ladder_support import EVERY_STAGE, Job, climbed, draw, save_weights, steered, summary_of, train_in_pieces
from own_support import LOSSES, METRICS, TASKS, failing, module_for, train_own
from pretend_cuda import pretend_cuda
from ranks import finish_ranks, start_ranks
from sklearn.metrics import log_loss, r2_score
from torch import nn
from training_support import Crash, Tiny, assert_same_run, lines_of, snapshot, weights_of

import visgraft
from visgraft.core.errors import ConfigError, ModelError, RunError
from visgraft.models.given import looks_trained
from visgraft.runs.store import CheckpointStore


@pytest.fixture
def classify(data_for):
    return partial(train_own, "classify", data_for("classify"))


@pytest.mark.parametrize("task", TASKS)
def test_a_killed_run_with_all_four_continues_to_the_same_bits(task, data_for, unbroken, tmp_path):
    def kill(record):
        if record["step"] == 5:
            raise Crash

    with pytest.raises(Crash):
        train_own(task, data_for(task), tmp_path, "checkpoint.every_steps=2", observe=kill)
    seen, drawn_anew = [], module_for(task, data_for(task), seed=7)
    train_own(task, data_for(task), tmp_path, model=drawn_anew, observe=seen.append)
    assert_same_run(unbroken(task).folder, tmp_path)
    assert seen == lines_of(tmp_path)[4:]


@pytest.mark.parametrize("task", TASKS)
def test_all_four_work_on_the_pretend_device(task, data_for, unbroken, tmp_path):
    with pretend_cuda():
        result = train_own(task, data_for(task), tmp_path, "device=cuda")
    assert result.history[0]["loss"] == pytest.approx(unbroken(task).history[0]["loss"], rel=0.3)
    assert np.isfinite(result.metrics["mine"])


@pytest.mark.parametrize("task", TASKS)
def test_the_run_loads_into_a_new_instance(task, data_for, unbroken):
    result = unbroken(task)
    with pytest.raises(ModelError, match=r"visgraft.load\(run, module="):
        visgraft.load(result.folder)
    module = module_for(task, data_for(task), seed=3)
    for _ in range(2):
        found = visgraft.load(result.folder, module).evaluate(data_for(task))
        name = next(iter(found))
        assert found[name] == pytest.approx(result.metrics[name], rel=1e-4)


@pytest.mark.parametrize(
    ("task", "ours"), [("classify", "accuracy"), ("regress", "mae"), ("segment", "pixel_accuracy")]
)
def test_a_metric_gets_the_whole_validation_set(task, ours, unbroken):
    result = unbroken(task)
    assert result.metrics["mine"] == pytest.approx(result.metrics[ours], rel=1e-5)
    assert "val_mine" in result.history[-1]


def test_the_metric_of_a_detector_gets_every_true_box(data_for, unbroken):
    val = visgraft.open_dataset(data_for("detect"), "val")
    assert unbroken("detect").metrics["mine"] == sum(len(each.boxes) for each in val)


def test_the_steps_are_those_of_a_plain_loop_on_the_users_instance(data_for, classify, tmp_path):
    torch.manual_seed(0)
    module, twin = Tiny(plain=True), Tiny(plain=True)
    twin.load_state_dict(module.state_dict())
    module.layer1.requires_grad_(False)
    seen = []

    def loss(outputs, batch, of=module):
        return F.multi_margin_loss(outputs, batch.labels) + of.fc.weight.abs().sum() / 10

    def recording(outputs, batch):
        seen.extend([batch] * module.training)
        return loss(outputs, batch)

    plain = ["optim.name=sgd", "optim.lr=0.1", "optim.weight_decay=0", "optim.schedule=constant", "final_model=last"]
    classify(tmp_path, *plain, "model.freeze=layer10.0.bias", "batch_size=8", model=module, loss=recording)
    twin.layer1.requires_grad_(False), twin.layer10[0].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    for batch in seen:
        optimizer.zero_grad()
        loss(twin(batch.images), batch, twin).backward()
        optimizer.step()
    assert len(seen) == 6
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    torch.testing.assert_close(weights_of(tmp_path), twin.state_dict())
    assert module.layer10[0].bias.requires_grad and not module.layer1[0].bias.requires_grad


def test_accumulated_parts_add_up_to_the_whole_batch(classify, tmp_path):
    for parts in (1, 4):
        torch.manual_seed(0)
        module = Tiny(plain=True)
        classify(tmp_path / str(parts), f"optim.accumulate={parts}", "optim.name=sgd", model=module)
    torch.testing.assert_close(weights_of(tmp_path / "1"), weights_of(tmp_path / "4"))


def test_the_validation_loss_is_the_users_and_torchs_own_losses_get_the_labels(data_for, classify, tmp_path):
    result = classify(tmp_path, "final_model=last", loss=nn.MultiMarginLoss(margin=3))
    predictor, val = visgraft.load(tmp_path, Tiny()), visgraft.open_dataset(data_for("classify"), "val")
    logs = torch.from_numpy(predictor.probabilities(val)).log() / predictor.spec.output_scale.spread[0]
    expected = F.multi_margin_loss(logs, torch.tensor(val.labels), margin=3)
    assert result.history[-1]["val_loss"] == pytest.approx(expected.item(), rel=1e-4)


class _Fragile(Tiny):
    breaks_at, steps = None, 0

    def forward(self, images):
        scores = super().forward(images)
        self.steps += self.training
        if self.steps == self.breaks_at:
            raise KeyError("my own mistake")
        return scores


def _fragile(breaks_at):
    torch.manual_seed(0)
    module = _Fragile()
    module.breaks_at = breaks_at
    return module


@pytest.mark.parametrize(
    ("broken", "saved"),
    [
        (lambda: {"loss": failing(LOSSES["classify"], lambda count, *_: count == 3)}, 1),
        (lambda: {"loss": failing(LOSSES["classify"], lambda count, *_: count == 5)}, 3),
        (lambda: {"metrics": {"mine": failing(METRICS["classify"], lambda count, *_: count == 2)}}, 6),
        (lambda: {"observe": failing(len, lambda _, record: record["step"] == 4)}, 4),
        (lambda: {"model": _fragile(5)}, 4),
    ],
    ids=["loss", "loss in validation", "metric", "observer", "module"],
)
def test_an_error_in_users_code_keeps_its_traceback_and_loses_nothing(broken, saved, classify, tmp_path):
    with pytest.raises(KeyError, match="my own mistake") as raised:
        classify(tmp_path / "run", **{"model": _fragile(None), **broken()})
    assert "my own mistake" in traceback.extract_tb(raised.tb)[-1].line and raised.value.__context__ is None
    assert CheckpointStore(tmp_path / "run").newest_step() == saved
    for name in ("run", "whole"):
        classify(tmp_path / name, model=_fragile(None))
    assert_same_run(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"loss": lambda outputs, batch: outputs.sum(dim=1)}, r"the loss returns .* shape \(8,\)"),
        ({"loss": lambda outputs, batch: outputs.sum().item()}, "the loss returns a float"),
        ({"loss": lambda outputs, batch: outputs.sum() / 0}, "the loss is inf"),
        ({"loss": lambda outputs, batch: outputs.detach().sum()}, "no gradient"),
        ({"loss": nn.Linear(2, 2)}, "has parameters"),
        ({"loss": "focal"}, "Give a function"),
        ({"metrics": [len]}, "map names to functions"),
        ({"metrics": {"accuracy": len}}, "reports 'accuracy' itself"),
        ({"model": Tiny(1000)}, r"module/Tiny returns the shape \(1, 1000\).*b, g, r"),
        ({"model": nn.Sequential(nn.Flatten(), nn.LazyLinear(3))}, "lazy layers"),
    ],
)
def test_unfit_code_is_named_before_anything_is_written(own, words, classify, tmp_path):
    with pytest.raises((ConfigError, ModelError), match=words):
        classify(tmp_path / "run", **own)
    assert not (tmp_path / "run").exists()


def test_a_segmenter_with_the_wrong_channels_is_named(data_for, tmp_path):
    with pytest.raises(ModelError, match=r"returns the shape \(1, 9, 32, 32\)"):
        train_own("segment", data_for("segment"), tmp_path, model=nn.Conv2d(3, 9, 1))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"model": Tiny(plain=True)}, "other layers"),
        ({"model": None}, "model.name was 'module/Tiny'"),
        ({"loss": lambda outputs, batch: F.multi_margin_loss(outputs, batch.labels, p=2)}, "another loss"),
        ({"loss": None}, "optim.loss was 'given'"),
    ],
)
def test_continuing_with_other_code_is_refused(other, words, classify, unbroken):
    before = snapshot(folder := unbroken("classify").folder)
    with pytest.raises(RunError, match=words):
        classify(folder, **other)
    assert snapshot(folder) == before


def test_a_finished_run_gives_its_weights_to_the_instance(classify, unbroken):
    classify(folder := unbroken("classify").folder, model=(module := Tiny()))
    torch.testing.assert_close(module.state_dict(), weights_of(folder), rtol=0, atol=0)


@pytest.mark.parametrize(("select_by", "step"), [("Mine", 6), ("-Mine", 9)])
def test_a_users_metric_can_choose_the_model(select_by, step, classify, tmp_path):
    values = iter([0.5, 7, 0.1, np.nan])
    result = classify(tmp_path, "epochs=4", f"select_by={select_by}", metrics={"Mine": lambda *_: next(values)})
    assert summary_of(tmp_path)["model_step"] == step and result.history[-1]["val_Mine"] is None


def test_a_metric_without_a_value_leaves_strict_json(classify, tmp_path):
    classify(tmp_path, metrics={"mine": lambda *_: np.nan})
    assert json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)["metrics"]["mine"] is None


@pytest.mark.parametrize("final_model", ["best", "last"])
@pytest.mark.parametrize("step", [2, 3])
def test_the_observer_ends_the_run_with_a_validated_model(step, final_model, classify, tmp_path):
    seen = []
    result = classify(
        tmp_path, f"final_model={final_model}", observe=lambda line: seen.append(line) or line["step"] == step
    )
    assert seen == result.history and summary_of(tmp_path)["steps"] == seen[-1]["step"] == step
    assert result.metrics["accuracy"] == seen[-1]["val_accuracy"]


def test_only_true_ends_the_run(classify, tmp_path):
    assert len(classify(tmp_path, observe=lambda line: "logged").history) == 6


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    return Job(draw(folder / "data", noise=0.4), save_weights(folder / "start.safetensors")).but(*EVERY_STAGE)


@pytest.mark.parametrize(("stage", "ran"), [("head", 1), ("last_blocks", 2)])
def test_the_observer_ends_a_ladder_even_across_a_crash(stage, ran, job, tmp_path):
    own = {"observe": lambda line: line.get("stage") == stage, "metrics": {"mine": METRICS["classify"]}}
    with steered():
        result = job.but("select_by=mine").train(tmp_path / "whole", **own)
        train_in_pieces(job.but("select_by=mine"), tmp_path / "pieces", **own)
    assert len(climbed(result.folder)) == ran and "observer" in summary_of(result.folder)["not_tried"]["all_layers"]
    assert result.metrics["mine"] == result.metrics["accuracy"]
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")


@pytest.mark.parametrize("key", ["held_out_accuracy", "val_loss"])
def test_an_observers_error_between_stages_loses_nothing(key, job, tmp_path):
    job = job.but("stages=[head, last_blocks]")
    with steered():
        with pytest.raises(KeyError):
            job.train(tmp_path / "run", observe=failing(len, lambda _, line: key in line))
        assert CheckpointStore(tmp_path / "run").newest_step() is not None
        for name in ("run", "whole"):
            job.train(tmp_path / name, observe=len)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_loss_makes_a_classifier_fine_tune_and_a_dense_ladder_train_by_it(job, tmp_path):
    result = replace(job, more=()).train(tmp_path / "tuned", loss=LOSSES["classify"])
    assert "stages" not in summary_of(result.folder) and summary_of(result.folder)["steps"]
    with brief()[0], brief()[1]:
        result = dense_job(tmp_path, "segment").train(
            tmp_path / "dense", loss=lambda o, b: 50 + LOSSES["segment"](o, b)
        )
    assert result.history[0]["stage"] == "head" and result.history[0]["loss"] > 50


def test_trained_weights_are_told_from_random_ones():
    torch.manual_seed(0)
    for name in ("test_vit", "test_resnet", "test_convnext", "test_efficientnet"):
        assert not looks_trained(timm.create_model(name))
    module = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    optimizer, directions = torch.optim.Adam(module.parameters(), 0.01), torch.randn(32, 2) @ torch.randn(2, 32)
    assert not looks_trained(module)
    for inputs in torch.randn(100, 16, 32):
        optimizer.zero_grad()
        F.mse_loss(module(inputs), inputs @ directions).backward()
        optimizer.step()
    assert looks_trained(module)


_ON_RANKS = """
import os, sys
from own_support import *
data, out, breaks = sys.argv[1:]
rank = int(os.environ["RANK"])
loss = failing(LOSSES["classify"], lambda count, *_: breaks == "yes" and rank == 1 and count == 3)
module = module_for("classify", data, seed=rank)
observe = lambda line: print("line") or line["step"] == 5
train_own("classify", data, out, "optim.ema=0.9", model=module, loss=loss, observe=observe)
"""


def test_on_two_processes_an_error_on_one_is_saved_and_only_the_first_observes(data_for, tmp_path):
    def ranks(name, breaks):
        return finish_ranks(start_ranks(2, "-c", _ON_RANKS, str(data_for("classify")), str(tmp_path / name), breaks))

    first, second = ranks("run", "yes")
    assert "on another rank, the loss failed" in first[2] and "KeyError: 'my own mistake'" in second[2]
    assert CheckpointStore(tmp_path / "run").newest_step() == 1
    assert [status for status, _, _ in ranks("run", "no")] == [0, 0]
    assert [output.count("line") for _, output, _ in ranks("whole", "no")] == [6, 0]
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_scikit_learns_metrics_get_the_truth_first_and_probabilities_if_they_ask(data_for, classify, tmp_path):
    values = train_own("regress", data_for("regress"), tmp_path / "values", metrics={"mine": r2_score}).metrics
    assert values["mine"] == pytest.approx(values["r2"], rel=1e-4)
    result = classify(tmp_path / "classes", "final_model=last", metrics={"mine": log_loss}, loss=F.cross_entropy)
    assert result.metrics["mine"] == pytest.approx(result.history[-1]["val_loss"], rel=1e-4)


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss()])
def test_torchs_losses_pass_over_unlabelled_pixels(loss, data_for, unbroken, tmp_path):
    train_own("segment", data_for("segment"), tmp_path, loss=loss)
    assert_same_run(unbroken("segment").folder, tmp_path)


class _TwoHeads(Tiny):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(3, 3)

    def forward(self, images):
        return {"side": self.side(images.mean((2, 3))), "logits": super().forward(images)}


def test_a_loss_gets_all_that_the_module_returns(classify, tmp_path):
    before = (module := _TwoHeads()).side.bias.clone()
    classify(tmp_path, model=module, loss=lambda outputs, y: sum(F.cross_entropy(each, y) for each in outputs.values()))
    assert not torch.equal(module.side.bias, before)
    with pytest.raises(ModelError, match=r"differs .* in side.bias"):
        visgraft.load(tmp_path, Tiny())
