"""What a run decides by itself: how far to climb, when to stop, which model to keep, and whether to flip."""

import logging
import math
from dataclasses import replace

import numpy as np
import pytest
from ladder_support import ONE_SIZE, TASKS, TWO_STAGES, climbed, crashing_after, draw, steered, summary_of
from PIL import Image
from table_support import write_table
from training_support import assert_same_run, lines_of, train

import visgraft
from visgraft.core.errors import ConfigError
from visgraft.tasks.table import task_named
from visgraft.training.ladder import climb
from visgraft.training.ladder.figures import is_better
from visgraft.training.ladder.rules import Standing, Trial

TOO_FEW = "there are too few images to measure a gain"


def standing(figure, *later, fold=2000, has_larger_images=True, is_accelerated=False):
    return Standing(
        [Trial("head", (8, 8), 0, True, figure), *later], True, fold, False, has_larger_images, is_accelerated
    )


def tuned(shift):
    return Trial("last_blocks", (8, 8), 9, False, 0.5, shift=shift)


@pytest.mark.parametrize(
    ("known", "stage", "objection"),
    [
        (standing(0.5), "last_blocks", None),
        (standing(0.5), "resolution", None),
        (standing(0.5, tuned(0.2)), "all_layers", None),
        (standing(0.999), "last_blocks", "too little is left to gain"),
        (standing(0.5, tuned(0)), "all_layers", "changing the features has gained too little"),
        (standing(0.5, fold=3), "last_blocks", TOO_FEW),
        (standing(0.5, has_larger_images=False), "resolution", "the images or the model allow no larger input"),
        (standing(0.5, tuned(0.08), fold=20), "all_layers", "a gain would not show on 20 held-out images"),
    ],
)
def test_the_reasons_to_stop(known, stage, objection):
    assert known.objection(stage) == objection


def test_an_accelerator_climbs_wherever_a_cpu_does_and_further():
    def climbs(is_accelerated):
        known = {each: standing(each, is_accelerated=is_accelerated) for each in np.linspace(0, 1, 201)}
        return {figure for figure, each in known.items() if not each.objection("last_blocks")}

    assert climbs(False) < climbs(True)


def test_a_gain_must_be_both_large_and_steady():
    old = np.full(21, 0.5)
    assert is_better(old + 0.1, old) and not is_better(old + 0.001, old)
    assert not is_better(old + np.append(0.1, np.tile([0.05, 0.15], 10)), old)


def test_an_easy_set_stops_at_the_head_and_says_why(job_for, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        result = job_for(images=240, side=8, model="test_resnet").train(tmp_path)
    assert result.metrics["accuracy"] == 1 and climbed(tmp_path) == [("head", 16)]
    assert "Not trying the last blocks, nor every layer: too little is left to gain." in caplog.messages
    assert summary_of(tmp_path)["not_tried"].keys() == {"last_blocks", "all_layers"}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", ["ten images", "identical images"])
def test_a_set_that_supports_no_choice_still_gets_a_head(job_for, task, kind, tmp_path):
    table = draw(tmp_path / "data", task, images=10 if kind == "ten images" else 40, side=8)
    for number in range(40 if kind == "identical images" else 0):
        # Files with the same bytes would not get this far.
        Image.new("RGB", (8 + number, 8), "grey").save(table.parent / f"{number}.png")
    result = job_for(task).but(data=table).train(tmp_path / "run")
    summary = summary_of(tmp_path / "run")
    assert [(each["stage"], each["pooling"]) for each in summary["stages"]] == [("head", "own")]
    assert set(summary["not_tried"].values()) == {TOO_FEW} and math.isfinite(next(iter(result.metrics.values())))


def test_a_class_of_one_image_is_never_held_out(job_for, tmp_path, keys_seen):
    table = draw(tmp_path / "data", images=48, side=8)
    Image.new("RGB", (8, 8), "white").save(table.parent / "lone.png")
    table.write_text(f"{table.read_text()}lone.png,train,white\n")
    with steered():
        job_for().but(*TWO_STAGES, "stages=[head, all_layers]", data=table).train(tmp_path / "run")
    assert "lone.png" in keys_seen[0] < keys_seen[1]
    assert "white" in visgraft.load(tmp_path / "run").spec.classes


def test_copies_do_not_raise_the_held_out_figure(job_for, tmp_path):
    """The labels are random, and each picture comes four times. Told its twin's label, a head would be always right."""
    rng, rows = np.random.default_rng(0), []
    for number in range(44):
        pixels, label = rng.integers(0, 250, (4, 4, 3)), "ab"[number % 2]
        for copy in range(4):
            Image.fromarray((pixels + rng.integers(0, 4, pixels.shape)).astype(np.uint8)).save(
                tmp_path / f"{number}-{copy}.png"
            )
            rows.append([f"{number}-{copy}.png", "train" if number < 40 else "val", label])
    table = write_table(tmp_path / "labels.csv", ["image", "split", "label"], rows)
    job_for(model="test_resnet").but("stages=head", data=table).train(tmp_path / "run")
    assert summary_of(tmp_path / "run")["stages"][0]["held_out"] < 0.72


def test_patience_ends_a_run_and_a_continued_run_at_the_same_step(photos, tmp_path):
    settings = ["epochs=30", "patience=2", "checkpoint.every_steps=3"]
    train(photos, tmp_path / "run", *settings)
    figures = [line["val_accuracy"] for line in lines_of(tmp_path / "run") if "val_accuracy" in line]
    assert len(figures) == np.argmax(figures) + 3 < 30
    for saves in (len(figures) - 1, 1):
        with crashing_after(saves) as crashed:
            train(photos, tmp_path / "broken", *settings)
        assert crashed
    train(photos, tmp_path / "broken", *settings)
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_patience_ends_a_stage_and_the_ladder_goes_on(job_for, tmp_path):
    with steered():
        job_for(images=48).but(*TWO_STAGES, "epochs=8", "patience=1", "optim.lr=1e-12").train(tmp_path)
    epochs = {line["stage"]: line["epoch"] for line in lines_of(tmp_path) if "epoch" in line}
    assert epochs["last_blocks"] == 2 and "all_images" in epochs


def test_select_by_chooses_the_model(photos, tmp_path):
    kept = {}
    for name, best in (("accuracy", max), ("loss", min)):
        train(photos, tmp_path / name, "epochs=6", "optim.lr=0.3", f"select_by={name}")
        figures = {line["step"]: line[f"val_{name}"] for line in lines_of(tmp_path / name) if "val_loss" in line}
        kept[name] = summary_of(tmp_path / name)["model_step"]
        assert kept[name] == best(reversed(figures), key=figures.get)
    assert kept["accuracy"] != kept["loss"]


@pytest.mark.parametrize(("task", "name"), [("classify", "loss"), ("multilabel", "f1"), ("regress", "rmse")])
def test_select_by_is_what_a_ladder_measures(job_for, task, name, tmp_path):
    with steered():
        job_for(task, images=48, side=8).but(*TWO_STAGES, f"select_by=Val_{name}").train(tmp_path)
    figures = [line[f"held_out_{name}"] for line in lines_of(tmp_path) if f"held_out_{name}" in line]
    assert [each["held_out"] for each in summary_of(tmp_path)["stages"]] == pytest.approx([*figures, None])


def test_select_by_names_the_metrics_that_the_task_has(job_for, tmp_path):
    with pytest.raises(ConfigError, match=r"select_by is 'accuracy', which the task regress lacks\. Use mae or rmse"):
        job_for("regress", images=48, side=8).but("select_by=accuracy").train(tmp_path)


def draw_patterns(folder, classes, mirrored, as_tags=False, each=20):
    """Each class is a pattern under noise. With `mirrored`, the second is the first's mirror image.

    Those of all other classes face either way.
    """
    rng, rows = np.random.default_rng(0), []
    patterns = rng.normal(128, 40, (classes, 4, 4, 3))
    patterns[1] = patterns[0][:, ::-1] if mirrored else patterns[1]
    folder.mkdir()
    for number in range(classes * each):
        label = number % classes
        pixels = rng.normal(patterns[label], 30).clip(0, 255).astype(np.uint8)
        faces_left = rng.random() < 0.5 and not (mirrored and label < 2)
        Image.fromarray(pixels[:, :: -1 if faces_left else 1].copy()).save(folder / f"{number}.png")
        truth = [*np.eye(classes, dtype=int)[label], number % 5 // 4] if as_tags else [f"kind {label}"]
        rows.append([f"{number}.png", "val" if number < classes else "train", *truth])
    header = [f"tag {number}" for number in range(classes + 1)] if as_tags else ["label"]
    return write_table(folder / "labels.csv", ["image", "split", *header], rows)


@pytest.mark.parametrize("mirrored", [True, False])
@pytest.mark.parametrize(("classes", "as_tags"), [(2, False), (20, False), (6, True)])
def test_one_schedule_flips_only_what_keeps_its_label(classes, as_tags, mirrored, tmp_path):
    table = draw_patterns(tmp_path / "data", classes, mirrored, as_tags)
    with crashing_after(0):
        train(table, tmp_path / "run", "epochs=1", "batch_size=256")
    ops = visgraft.load_config(tmp_path / "run" / "config.yaml").augment
    assert ({"name": "HorizontalFlip"} in ops) != mirrored


@pytest.mark.parametrize("mirrored", [True, False])
def test_a_ladder_tests_the_flip_once_for_all_its_stages(job_for, mirrored, tmp_path, monkeypatch, caplog):
    flips, loop = [], climb.tuning_loop

    def noted(stage, *rest):
        flips.append({"name": "HorizontalFlip"} in stage.settings["augment"])
        return loop(stage, *rest)

    monkeypatch.setattr(climb, "tuning_loop", noted)
    job = job_for().but(*ONE_SIZE, "model.batchnorm=update", data=draw_patterns(tmp_path / "data", 2, mirrored))
    with steered(), caplog.at_level(logging.INFO):
        job.train(tmp_path / "run")
    assert flips == [not mirrored] * 3 and caplog.text.count("does not flip") == mirrored


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_last_stage_that_spoils_the_model_is_thrown_away(is_spoilt, job_for, tmp_path, monkeypatch):
    judged, last = climb.Ladder._judged, climb.last_stage_settings
    monkeypatch.setattr(Standing, "objection", lambda *_: None)
    monkeypatch.setattr(climb.Ladder, "_judged", lambda *given: replace(judged(*given), is_kept=True))
    upwards = {
        "optim.name": "torch.optim:SGD",
        "optim.options": {"maximize": is_spoilt},
        "optim.lr": 0.1 if is_spoilt else 1e-3,
        "epochs": 8,
    }
    monkeypatch.setattr(climb, "last_stage_settings", lambda *given: last(*given) | upwards)
    result = job_for().but(*TWO_STAGES).train(tmp_path)
    assert summary_of(tmp_path)["stages"][-1]["kept"] != is_spoilt and result.metrics["accuracy"] > 0.9


def test_a_classifier_that_only_guesses_says_so(photos, tmp_path, caplog):
    train(photos, tmp_path / "learnt", "epochs=15")
    assert "commonest class" not in caplog.text
    train(photos, tmp_path / "untrained", "epochs=1", "optim.lr=1e-9")
    assert "no better than always naming the commonest class" in caplog.text


def test_under_a_balanced_metric_a_gain_must_show_on_the_rare_classes():
    metric, labels = task_named("classify").metric("balanced_accuracy"), np.repeat([0, 1, 2], [90, 8, 2])
    assert metric.effective_count(np.repeat([0, 1, 2], 20)) == pytest.approx(60)
    head = Trial("head", (8, 8), 0, True, 0.75)
    plain = Standing([head], True, len(labels), False, False, False)
    assert plain.objection("last_blocks") is None
    assert "would not show" in replace(plain, effective_size=metric.effective_count(labels)).objection("last_blocks")
