"""Every task on the pretend CUDA device, with all that a step can do turned on."""

import logging

import pytest
import torch
from detection_support import draw_scenes, publish
from pretend_cuda import is_on_device, pretend_cuda
from safetensors.torch import save_file
from table_support import FITTED, draw_tagged, draw_valued, pretrained
from training_support import assert_same_run, lines_of, train, train_until, weights_of

import visgraft
from visgraft.core import console
from visgraft.inference.export import export_onnx
from visgraft.training.stepper import Stepper

EVERYTHING = [
    "device=auto", "deterministic=true", "data.offload=true", "optim.ema=0.9", "optim.clip=1", "optim.accumulate=2",
    "checkpoint.every_steps=1", "final_model=last",
]  # fmt: skip
SCORE_TASKS = ["classify", "multilabel", "regress"]
for_score_tasks = pytest.mark.parametrize("task", SCORE_TASKS, indirect=True)


class Job:
    """A run that was trained unbroken, with what the device saw of it."""

    def __init__(self, folder, data, *settings):
        self.data, self.settings, self.seen = data, [*EVERYTHING, *settings], set()
        take_step = Stepper.step

        def watched_step(stepper, step, batch, *rest):
            def note(layer, inputs, output):
                self.seen.add((is_on_device(output), output.dtype))

            first = next(layer for layer in stepper.model.modules() if isinstance(layer, torch.nn.Conv2d))
            self.seen.add(("offloaded", is_on_device(batch.images)))
            with first.register_forward_hook(note):
                return take_step(stepper, step, batch, *rest)

        with pretend_cuda() as self.device, pytest.MonkeyPatch.context() as patch:
            patch.setattr(Stepper, "step", watched_step)
            self.result = train(data, folder, *self.settings)
        self.folder = folder


def _job(task, folder, photos):
    if task == "detect":
        publish(folder / "detr", "conditional_detr")
        data = draw_scenes(folder / "scenes", 3)
        model = [f"model.name={folder / 'detr'}", "model.pretrained=true", "image_size=64", "optim.lr=0.001"]
        return Job(folder / "run", data, *model, f"data.val={data}", "batch_size=2", "epochs=1")
    save_file(pretrained()["weights"], folder / "start.safetensors")
    fitted = [*FITTED, f"model.weights={folder / 'start.safetensors'}"]
    if task == "classify":
        mixing = "augment=[RandomResizedCrop, {name: ColorJitter, contrast: 0.4}, RandomErasing, MixUp]"
        return Job(folder / "run", photos, *fitted, "optim.class_weights=sqrt", mixing)
    return Job(folder / "run", {"multilabel": draw_tagged, "regress": draw_valued}[task](folder, count=20), *fitted)


@pytest.fixture(scope="module", params=[*SCORE_TASKS, "detect"])
def task(request):
    return request.param


@pytest.fixture(scope="module")
def job(task, tmp_path_factory, photos):
    return _job(task, tmp_path_factory.mktemp(task), photos)


def test_steps_run_on_the_device_in_bf16(job):
    assert job.seen == {("offloaded", True), (True, torch.bfloat16)}


@for_score_tasks
def test_the_recipe_is_the_accelerators(job):
    """The CPU's has no layer decay, and validates less often."""
    settings = visgraft.load_config(job.folder / "config.yaml")
    assert settings.optim.layer_decay < 1 and settings.validate_every == 1


def test_a_step_never_waits(job, task):
    waits = job.device.waits("Stepper.step")
    if task == "detect":
        # Boxes are matched to queries on the host, within the model. Nothing around it may add to that.
        assert waits and waits == job.device.waits("Detection.outputs", "Stepper.step")
    else:
        assert waits == {}
        assert job.device.waits("Loader._batches") == {}


def test_resuming_is_exact(job, tmp_path, pretend_device):
    train_until(1, job.data, tmp_path, *job.settings)
    train(job.data, tmp_path, *job.settings)
    assert_same_run(job.folder, tmp_path)


def test_the_model_evaluates_and_predicts_as_on_the_cpu(job, task):
    images = job.data / "val" if task == "classify" else job.data.parent
    options = {"threshold": 0} if task == "detect" else {}

    def results(device):
        predictor = visgraft.load(job.folder, trust_code=True)
        assert next(predictor.module.parameters()).device.type == device
        return predictor.evaluate(job.data), [each.as_json() for each in predictor.predict(images, **options)]

    with pretend_cuda():
        metrics, predictions = results("cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.mps, "is_available", lambda: False)
        on_the_cpu = results("cpu")
    first = next(iter(metrics))
    assert metrics[first] == pytest.approx(job.result.metrics[first], rel=1e-4)
    assert metrics[first] == pytest.approx(on_the_cpu[0][first], rel=1e-4)
    assert predictions and predictions == on_the_cpu[1]


@for_score_tasks
def test_the_model_exports(job, tmp_path):
    """Exporting uses only the CPU. That of a detector is slow, and has tests of its own."""
    assert export_onnx(job.folder, tmp_path / "model.onnx", trust_code=True).difference < 1e-4


@pytest.mark.parametrize("more", [["optim.name=sgd", "data.offload=false"], ["precision=fp16", "optim.clip=1"]])
def test_other_steps_never_wait_either(photos, tmp_path, pretend_device, more):
    train(photos, tmp_path, "device=cuda", "epochs=1", "optim.class_weights=balanced", *more)
    assert len(lines_of(tmp_path)) == 3 and pretend_device.waits("Stepper.step") == {}


def test_the_progress_has_no_loss_until_one_is_read(photos, tmp_path, pretend_device, monkeypatch, caplog):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO):
        train(photos, tmp_path, "device=cuda", "epochs=1")
    notes = [line.partition("epoch 1/1")[2].strip() for line in caplog.messages if line.startswith("Training: ")]
    assert notes == ["", "", f"loss {lines_of(tmp_path)[-1]['loss']:.3f}"]


def test_a_compiled_model_trains_as_the_plain_one_does(photos, tmp_path, monkeypatch):
    """The backend only counts the graphs, since Inductor takes minutes and needs a C++ compiler."""
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile_with(model, backend=backend))
    settings = ["batch_size=7", "optim.ema=0.9", "final_model=last", "checkpoint.every_steps=1"]
    train(photos, tmp_path / "plain", *settings)
    train_until(4, photos, tmp_path / "compiled", *settings, "compile=true")
    train(photos, tmp_path / "compiled", *settings, "compile=true")
    torch.compiler.reset()
    assert graphs
    torch.testing.assert_close(weights_of(tmp_path / "compiled"), weights_of(tmp_path / "plain"))
