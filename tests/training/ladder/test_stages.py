"""Ladders that are steered through each of their stages."""

import shutil
import tempfile
from functools import cache
from unittest.mock import patch

import pytest
import torch
from ladder_support import (
    EVERY_STAGE,
    ONE_SIZE,
    TASKS,
    TWO_STAGES,
    climbed,
    crashing_after,
    draw,
    steered,
    summary_of,
    train_in_pieces,
)
from ranks import finish_ranks, start_ranks
from table_support import read_table, write_table
from training_support import assert_same_run, lines_of, same_weights, weights_of

import visgraft
from visgraft.core.errors import ConfigError
from visgraft.training import activations

LARGE = [("head", 16), ("last_blocks", 16), ("resolution", 32), ("last_blocks", 32), ("all_layers", 32)]
LARGE += [("all_images", 32)]
SAVING = "checkpoint.every_steps=2"


@pytest.fixture(scope="module")
def unbroken(job_for, tmp_path_factory):
    @cache
    def run(task):
        job, folder = job_for(task, noise=0.3).but(*EVERY_STAGE), tmp_path_factory.mktemp("unbroken")
        with steered(pools=True):
            job.train(folder)
        return job, folder

    return run


@pytest.mark.parametrize("task", TASKS)
def test_every_stage_runs_and_the_file_gives_the_figures_of_the_summary(unbroken, task):
    job, folder = unbroken(task)
    summary, lines = summary_of(folder), lines_of(folder)
    assert climbed(folder) == LARGE and summary["not_tried"] == {}
    assert [each["pooling"] for each in summary["stages"][:3]] == ["mean+max", "own", "mean+max"]
    assert [line["step"] for line in lines if "loss" in line] == list(range(1, summary["steps"] + 1))
    assert [any(name.startswith("val_") for name in line) for line in lines].index(True) == len(lines) - 1
    first, figure = next(iter(summary["metrics"].items()))
    assert visgraft.load(folder).evaluate(job.data)[first] == pytest.approx(figure, rel=1e-4)


def test_a_run_that_crashes_after_every_checkpoint_ends_the_same(unbroken, tmp_path):
    """Its starting weights are deleted at the first crash."""
    job, folder = unbroken("classify")
    job = job.but(weights=shutil.copy(job.weights, tmp_path / "start.safetensors"))
    with steered(pools=True):
        crashes = train_in_pieces(job, tmp_path / "run", lambda: job.weights.unlink(missing_ok=True))
    assert crashes == 9
    assert_same_run(folder, tmp_path / "run")


@pytest.mark.parametrize(
    ("task", "setting"), [("multilabel", "data.cache=disk"), ("regress", "data.cache_gib=0.00001")]
)
def test_crashes_within_stages_and_a_cache_on_disk_change_nothing(unbroken, task, setting, tmp_path):
    job, folder = unbroken(task)
    with steered(pools=True), patch.object(activations, "tempfile", wraps=tempfile) as files:
        for saves in (2, 4):
            with crashing_after(saves):
                job.but(setting, SAVING).train(tmp_path)
        job.but(setting).train(tmp_path)
    assert files.TemporaryFile.call_count == 4
    assert_same_run(folder, tmp_path)


def test_the_stored_settings_repeat_the_run(unbroken, tmp_path):
    _, folder = unbroken("classify")
    with steered(pools=True):
        visgraft.train(config=folder / "config.yaml", out=tmp_path)
    assert_same_run(folder, tmp_path)


@pytest.mark.parametrize("task", TASKS)
def test_small_images_tune_every_layer_at_about_their_own_size(job_for, task, tmp_path, inputs_seen):
    with steered():
        job_for(task, side=8, images=48).but(*EVERY_STAGE, "model.own_head=true").train(tmp_path)
    assert climbed(tmp_path) == [("head", 16), ("last_blocks", 16), ("all_layers", 8), ("all_images", 8)]
    # The class token and half of the 16 others, and then pixels.
    assert list(inputs_seen) == [(17, 16), (3, 8, 8)]
    assert visgraft.load(tmp_path).spec.preprocessing.size == (8, 8)


@pytest.mark.parametrize(
    ("task", "model", "setting", "is_cached"),
    [
        ("classify", "test_resnet", "seed=2", True),
        ("classify", "test_resnet", "model.batchnorm=update", False),
        ("classify", "test_vit", "augment=[HorizontalFlip]", False),
        ("multilabel", "test_vit", None, False),
        ("regress", "test_vit", None, False),
    ],
)
def test_the_last_blocks_alone_change(job_for, task, model, setting, is_cached, tmp_path, inputs_seen, monkeypatch):
    """Without a setting, the activations are too large to keep."""
    if not setting:
        monkeypatch.setattr(activations, "MOST_BYTES", 1000)
    job = job_for(task, model, side=8, images=48).but(*TWO_STAGES, *filter(None, [setting]))
    with steered():
        job.train(tmp_path / "run")
    assert ((3, 16, 16) not in inputs_seen) == is_cached
    start, end = visgraft.read_weights(job.weights), weights_of(tmp_path / "run")
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    last = ("layer4.",) if model == "test_resnet" else ("blocks.3.", "norm.")
    assert changed and all(name.startswith(last) for name in changed)


def test_all_images_go_on_at_the_size_of_the_best_model_and_not_of_the_latest(job_for, tmp_path, inputs_seen):
    job = job_for().but(*TWO_STAGES, "stages=[head, last_blocks, resolution]")
    with steered(keeps=lambda _, side: side == 16):
        with crashing_after(5):
            job.train(tmp_path / "broken")
        inputs_seen.clear()
        job.train(tmp_path / "broken")
        assert list(inputs_seen) == [(17, 16)]
        job.train(tmp_path / "run")
    assert climbed(tmp_path / "run")[-2:] == [("last_blocks", 32), ("all_images", 16)]
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_stages_that_gain_nothing_leave_the_head(job_for, tmp_path):
    with steered(keeps=lambda *_: False):
        job_for().but(*ONE_SIZE).train(tmp_path / "run")
    job_for().but("stages=head", "model.own_head=true").train(tmp_path / "head")
    assert same_weights(tmp_path / "run", tmp_path / "head")
    assert summary_of(tmp_path / "run")["model_step"] == 0


@pytest.mark.parametrize("task", TASKS)
def test_the_validation_labels_have_no_say_in_the_weights(task, job_for, tmp_path):
    """Only the choice to run a stage is steered here, and none of the verdicts."""
    job = job_for(task, noise=0.3).but(*TWO_STAGES, "epochs=2", "patience=1", "optim.lr=0.01")
    rows = [list(row.values()) for row in read_table(job.data)]
    val = [row for row in rows if row[1] == "val"]
    for row, truth in zip(val, [row[2:] for row in val[1:] + val[:1]], strict=True):
        row[2:] = truth
    shutil.copytree(job.data.parent, tmp_path / "data")
    wrong = write_table(tmp_path / "data" / "labels.csv", list(read_table(job.data)[0]), rows)
    with patch("visgraft.training.ladder.rules.Standing.objection", return_value=None):
        results = job.train(tmp_path / "right"), job.but(data=wrong).train(tmp_path / "wrong")
    assert results[0].metrics != results[1].metrics
    assert same_weights(tmp_path / "right", tmp_path / "wrong")
    assert summary_of(tmp_path / "right")["stages"] == summary_of(tmp_path / "wrong")["stages"]


def test_no_stage_but_the_last_trains_on_a_held_out_image(job_for, tmp_path, keys_seen):
    with steered():
        job_for().but(*ONE_SIZE).train(tmp_path)
    keys = visgraft.open_dataset(job_for().data, "train").key_list()
    cached, pixels, last = keys_seen
    assert {keys[int(index)] for index in cached} == pixels < last == set(keys)
    assert len(last - pixels) >= 10


def test_an_unfinished_ladder_predicts_with_its_best_model_and_not_the_one_in_training(job_for, tmp_path):
    job = job_for(noise=0.3)
    with steered(pools=True):
        with crashing_after(2) as crashed:
            job.but(*TWO_STAGES, SAVING, "optim.lr=0.1", "model.own_head=false").train(tmp_path / "run")
        job.but("stages=head").train(tmp_path / "head")
    found, wanted = (visgraft.load(tmp_path / name) for name in ("run", "head"))
    images = torch.randn(4, 3, 16, 16)
    assert crashed and torch.equal(wanted.spec.output_scale.restore(found.module(images)), wanted.module(images))


@pytest.mark.parametrize(
    "settings",
    [["optim.ema=0.9", "optim.accumulate=3", "patience=5"], ["optim.name=sgd", "drop_last=true", "batch_size=20"]],
)
def test_other_ways_to_step_resume_exactly(job_for, settings, tmp_path):
    job = job_for().but(*ONE_SIZE, *settings)
    with steered():
        job.train(tmp_path / "run")
        for saves in (2, 3):
            with crashing_after(saves) as crashed:
                job.but(SAVING).train(tmp_path / "broken")
            assert crashed
        job.train(tmp_path / "broken")
    assert_same_run(tmp_path / "run", tmp_path / "broken")
    assert summary_of(tmp_path / "run")["steps"] == (3 + 3 + 4 if "drop_last=true" in settings else 3 + 3 + 3)


@pytest.mark.parametrize(("saves", "removed"), [(2, 30), (2, 117), (3, 30)])
def test_changed_data_is_accepted_in_any_stage(job_for, saves, removed, tmp_path):
    """After 2 saves, a stage has been scored on held-out images, of which some or nearly all then go."""
    table = draw(tmp_path / "data", images=160, side=16)
    header, rows = list(read_table(table)[0]), [list(row.values()) for row in read_table(table)]
    write_table(table, header, rows[:120])
    job = job_for().but(*ONE_SIZE, data=table)
    with steered():
        with crashing_after(saves):
            job.train(tmp_path / "run")
        write_table(table, header, rows[removed:])
        result = job.but("data.on_change=accept").train(tmp_path / "run")
    names = [name for name, _ in climbed(tmp_path / "run")]
    assert (names.count("head"), [*dict.fromkeys(names)][:3]) == (2, ["head", "last_blocks", "all_layers"])
    assert result.metrics["count"] == 40 - removed // 4
    assert result.metrics["accuracy"] == visgraft.load(tmp_path / "run").evaluate(table)["accuracy"] > 0.9


@pytest.mark.parametrize("saves", [1, 3, 5])
def test_accepted_labels_reach_the_model(job_for, saves, tmp_path):
    """The run stops in the first stage that tunes, in the second, and in the last."""
    table = draw(tmp_path / "data", images=160, side=16)
    header, rows = list(read_table(table)[0]), [list(row.values()) for row in read_table(table)]
    job = job_for().but(*ONE_SIZE, data=table)
    with steered(), crashing_after(saves) as crashed:
        job.train(tmp_path / "run")
    assert crashed
    write_table(table, header, [[*row[:2], "gbr"["rgb".index(row[2])]] for row in rows])
    assert job.but("data.on_change=accept").train(tmp_path / "run").metrics["accuracy"] > 0.9


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_on_a_device_no_step_waits(job_for, task, tmp_path, pretend_device):
    stages = EVERY_STAGE if task == "classify" else TWO_STAGES
    job = job_for(task, images=32).but(*stages, "device=cuda", "precision=auto", "deterministic=true")
    with steered(pools=True):
        job.train(tmp_path)
    assert climbed(tmp_path) == (LARGE if task == "classify" else [*LARGE[:2], ("all_images", 16)])
    assert pretend_device.waits("Stepper.step") == {}


def test_two_processes_resume_exactly(job_for, tmp_path):
    """The last batch of the pass, and that of the last stage, leave one of them without an image."""
    job = job_for(noise=0.3).but(*EVERY_STAGE, "batch_size=89")
    script = f"""
from pathlib import PosixPath
from ladder_support import *
with steered(pools=True):
    {job!r}.train({str(tmp_path / "run")!r})
    for saves in (2, 4, 99):
        with crashing_after(saves) as crashed:
            {job!r}.train({str(tmp_path / "broken")!r})
        assert bool(crashed) == (saves < 99)
"""
    ranks = finish_ranks(start_ranks(2, "-c", script))
    assert [status for status, *_ in ranks] == [0, 0], ranks
    assert climbed(tmp_path / "run") == LARGE
    assert_same_run(tmp_path / "run", tmp_path / "broken")


@pytest.mark.parametrize("setting", ["model.freeze=blocks.0", "epochs=0", "model.fit_head=false", "optim.name=nosuch"])
def test_a_setting_that_a_later_stage_cannot_use_is_refused_at_once(job_for, setting, tmp_path):
    with pytest.raises(ConfigError, match=setting.partition("=")[2 if "nosuch" in setting else 0]):
        job_for().but(*TWO_STAGES, setting).train(tmp_path / "run")
    assert not (tmp_path / "run").exists()
