"""Runs of our detector and segmenter: their stages, and that they go on exactly."""

import json
import logging
import shutil

import pytest
import torch
from dense_support import dense_job
from ladder_support import climbed, crashing_after, summary_of, train_in_pieces
from pretend_cuda import pretend_cuda
from ranks import finish_ranks, start_ranks
from safetensors.torch import load_file
from training_support import assert_same_run, lines_of, weights_of

import visgraft
from visgraft.core.errors import ConfigError, ModelError
from visgraft.models.dense.neck import DenseModel
from visgraft.tasks.table import TASKS
from visgraft.training.ladder import cached_maps, dense

BOTH = ["stages=[head, all_layers]", "epochs=1"]


def stages(folder):
    return [name for name, _ in climbed(folder)]


def test_a_head_learns_on_a_frozen_backbone(task, trained, jobs):
    result = trained(task)
    assert result.metrics["ap50" if task == "detect" else "miou"] > (0.6 if task == "detect" else 0.8)
    assert stages(result.folder) == ["head", "head"]
    assert "too few images" in summary_of(result.folder)["not_tried"]["all_layers"]
    start, end = load_file(jobs[task].weights), weights_of(result.folder)
    assert torch.equal(end["backbone.model.blocks.3.mlp.fc1.weight"], start["blocks.3.mlp.fc1.weight"])


def test_the_backbone_runs_once_for_a_head(task, jobs, briefly, tmp_path, monkeypatch):
    encode, seen = DenseModel.encode, []
    monkeypatch.setattr(DenseModel, "encode", lambda model, images: seen.append(len(images)) or encode(model, images))
    jobs[task].but("stages=[head]").train(tmp_path)
    assert stages(tmp_path) == ["head", "all_images"] and 30 <= sum(seen) <= 36


@pytest.mark.parametrize("more", [BOTH, ["epochs=2", "optim.accumulate=2"]], ids=["ladder", "one schedule"])
def test_a_run_goes_on_exactly_from_each_checkpoint(task, jobs, briefly, tmp_path, more):
    job = jobs[task].but(*more, "checkpoint.every_steps=4")
    job.train(tmp_path / "run")
    assert train_in_pieces(job.but("data.cache=off"), tmp_path / "broken") >= 2
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_two_processes_go_on_exactly(task, jobs, tmp_path):
    """A batch of 23 leaves one of them without an image in the last stage."""
    job = jobs[task].but(*BOTH, "batch_size=23")
    script = f"""
from pathlib import PosixPath
from dense_support import brief
from ladder_support import *
budget, fold = brief(120)
with budget, fold:
    {job!r}.train({str(tmp_path / "run")!r})
    for saves in (2, 99):
        with crashing_after(saves):
            {job!r}.train({str(tmp_path / "broken")!r})
"""
    ranks = finish_ranks(start_ranks(2, "-c", script))
    assert [status for status, *_ in ranks] == [0, 0], ranks
    assert stages(tmp_path / "run") == ["head", "all_layers", "all_images"]
    assert_same_run(tmp_path / "run", tmp_path / "broken")


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ([0.9], ["head"]),
        ([0.3, 0.2], ["head", "all_layers"]),
        ([0.3, 0.4, 0.41], ["head", "all_layers", "all_layers"]),
        ([0.1, 0.2, 0.3, 0.4], ["head", "all_layers", "all_layers", "all_layers"]),
    ],
)
def test_the_backbone_trains_while_it_pays(jobs, briefly, tmp_path, monkeypatch, figures, expected):
    evaluate, left = dense.DenseLadder._evaluate, list(figures)

    def steered(*arguments):
        evaluation = evaluate(*arguments)
        evaluation.metrics["miou"] = left.pop(0)
        return evaluation

    monkeypatch.setattr(dense.DenseLadder, "_evaluate", steered)
    monkeypatch.setattr(type(TASKS["segment"].recipe), "reached", lambda _, found: found["miou"])
    jobs["segment"].train(tmp_path)
    assert stages(tmp_path) == [*expected, "all_images"]
    name = "blocks.0.mlp.fc1.weight"
    is_frozen = torch.equal(weights_of(tmp_path)[f"backbone.model.{name}"], load_file(jobs["segment"].weights)[name])
    assert is_frozen == (max(figures) == figures[0])


@pytest.mark.parametrize(("well_learnt", "rounds"), [(0, 1), (1.1, 2)])
def test_a_head_that_has_more_to_learn_gets_a_second_round(jobs, briefly, tmp_path, monkeypatch, well_learnt, rounds):
    monkeypatch.setattr(dense, "_HEAD_ROUNDS", 2)
    monkeypatch.setattr(type(TASKS["segment"].recipe), "well_learnt", well_learnt)
    job = jobs["segment"].but("stages=[head]", "checkpoint.every_steps=4")
    job.train(tmp_path / "run")
    assert stages(tmp_path / "run") == ["head"] * rounds + ["all_images"]
    train_in_pieces(job, tmp_path / "broken")
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_images_that_the_cache_cannot_hold_still_train(jobs, briefly, tmp_path, monkeypatch):
    monkeypatch.setattr(cached_maps.CachedMaps, "most_images", 12)
    monkeypatch.setattr(type(TASKS["segment"].recipe), "good_enough", ("miou", 0))
    jobs["segment"].train(tmp_path)
    assert stages(tmp_path)[:2] == ["head", "all_layers"]


def test_changed_data_is_accepted_in_any_stage(briefly, tmp_path):
    job = dense_job(tmp_path, "segment").but(*BOTH, "data.on_change=accept", "checkpoint.every_steps=4")
    numbers = iter(range(100, 200))

    def add_an_image():
        number = next(numbers)
        for folder in ("images", "masks"):
            shutil.copy(job.data / folder / f"{number - 100}.png", job.data / folder / f"{number}.png")

    assert train_in_pieces(job, tmp_path / "run", add_an_image) >= 3
    assert stages(tmp_path / "run") == ["head", "all_layers", "all_images"]


def test_an_unfinished_head_predicts_with_what_it_has_learnt(jobs, briefly, tmp_path):
    heads = []
    for _ in range(2):
        with crashing_after(1):
            jobs["detect"].but("checkpoint.every_steps=1").train(tmp_path)
        heads.append(visgraft.load(tmp_path).module.head.weight)
    assert not torch.equal(*heads)


def test_a_time_limit_that_is_too_short_says_what_is_needed(jobs, tmp_path):
    with pytest.raises(ConfigError, match="the time limit is 1s, but"):
        jobs["detect"].train(tmp_path, time_limit=1)


def test_steps_on_a_device_never_wait(task, jobs, briefly, tmp_path):
    more = ["device=cuda", "precision=auto", "deterministic=true", "data.offload=true"]
    with pretend_cuda() as device:
        result = jobs[task].but(*BOTH, *more).train(tmp_path)
    assert device.waits("Stepper.step") == {} and stages(tmp_path) == ["head", "all_layers", "all_images"]
    first = next(iter(result.metrics))
    assert visgraft.load(tmp_path, device="cpu").evaluate(jobs[task].data)[first] == pytest.approx(
        result.metrics[first]
    )


@pytest.mark.parametrize("given", ["model", "weights"])
def test_a_run_goes_on_from_a_model_of_ours_and_known_classes_keep_their_rows(trained, jobs, tmp_path, given):
    old = trained("detect").folder
    shutil.copytree(jobs["detect"].data.parent, tmp_path / "data")
    content = json.loads((tmp_path / "data/boxes.json").read_text())
    content["categories"] = [{"id": 0, "name": "zebra"}, {"id": 1, "name": "RED"}]
    (tmp_path / "data/boxes.json").write_text(json.dumps(content))
    visgraft.train(tmp_path / "data/boxes.json", out=tmp_path / "run", epochs=0, image_size=(32, 48), **{given: old})
    before, after = weights_of(old), weights_of(tmp_path / "run")
    row = visgraft.load(tmp_path / "run").spec.classes.index("RED")
    assert torch.equal(after["head.weight"][row], before["head.weight"][1])
    assert torch.equal(after["neck.fine.0.weight"], before["neck.fine.0.weight"])


def test_a_detector_lends_its_backbone_to_a_segmenter_but_is_no_classifier(trained, jobs, photos, tmp_path):
    old, name = trained("detect").folder, "backbone.model.blocks.0.mlp.fc1.weight"
    visgraft.train(jobs["segment"].data, old, out=tmp_path / "run", epochs=0, image_size=32)
    assert torch.equal(weights_of(tmp_path / "run")[name], weights_of(old)[name])
    with pytest.raises(ModelError, match="is a detector or segmenter, where a classifier is due"):
        visgraft.train(photos, old, out=tmp_path / "other")


def test_a_size_that_the_maps_do_not_cover_is_rounded(jobs, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        visgraft.train(jobs["detect"].data, "test_resnet", weights=False, out=tmp_path, image_size=70, epochs=1)
    assert visgraft.load(tmp_path).spec.preprocessing.size == (64, 64) and "The input is 64x64" in caplog.text
    assert lines_of(tmp_path)[-1]["val_ap"] >= 0


def test_stages_of_other_tasks_are_refused(task, jobs, tmp_path):
    with pytest.raises(ConfigError, match=f"the task {task} has no stage last_blocks"):
        jobs[task].but("stages=[head, last_blocks]").train(tmp_path)


def test_a_background_that_is_right_does_not_make_masks_good_enough():
    rows = {"0": {"iou": 0.999, "pixels": 10**6}, "scratch": {"iou": 0.23, "pixels": 900}}
    assert TASKS["segment"].recipe.reached({"miou": 0.615, "per_class": rows}) == 0.23
