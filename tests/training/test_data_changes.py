"""Images and labels that change between two starts of a run, or under it."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from pin_support import DETECTOR, samples_with_boxes
from ranks import finish_ranks, start_ranks
from table_support import draw_tagged, draw_valued, read_table, write_table
from training_support import assert_same_run, draw_photos, lines_of, settings, snapshot, train, train_until

import visgraft
from visgraft import VisgraftError
from visgraft.data.inventory import Inventory
from visgraft.training.stepper import Stepper

OFTEN, ACCEPT = "checkpoint.every_steps=1", "data.on_change=accept"


@pytest.fixture
def data(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "data")


def paint(path, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (24, 24, 3), np.uint8)).save(path)


def changes_of(folder):
    return json.loads((folder / "data_changes.json").read_text())


def sides_of(folder):
    inventory = Inventory.read(folder)
    return set(inventory.train.keys), set(inventory.val.keys)


def test_a_change_is_named_then_accepted_and_the_run_resumes_exactly(data, tmp_path):
    run, twin = tmp_path / "run", tmp_path / "twin"
    train_until(4, data, run, OFTEN, "epochs=3")
    paint(data / "train/red/0.png")
    (data / "val/blue/1.jpg").unlink()
    for number in range(8):
        paint(data / f"train/green/new{number}.png", number + 1)
    before = snapshot(run)
    named = r"21 images and now has 29; changed: \S*red/0.png; added: \S*new0.png.* 3 more.*missing: \S*blue/1.jpg"
    with pytest.raises(VisgraftError, match=f"{named}.*--set {ACCEPT}"):
        train(data, run, "epochs=3")
    assert snapshot(run) == before

    shutil.copytree(run, twin)
    assert train(data, twin, "epochs=3", ACCEPT).metrics["count"] == 6
    train_until(7, data, run, OFTEN, "epochs=3", ACCEPT)
    train(data, run, "epochs=3")
    assert_same_run(run, twin)
    (change,) = changes_of(run)
    assert (change["step"], change["train"]["added"]["count"], len(lines_of(run))) == (4, 8, 9)


def test_the_best_model_is_scored_again_on_the_new_validation_images(data, tmp_path):
    ruinous = ("model.fit_head=true", "optim.weight_decay=45", OFTEN)
    train_until(2, data, tmp_path / "run", *ruinous)
    (data / "val/blue/1.jpg").unlink()
    result = train(data, tmp_path / "run", *ruinous, ACCEPT)
    assert json.loads((result.folder / "summary.json").read_text())["model_step"] == 0
    assert result.metrics["count"] == 6


def test_held_out_images_stay_held_out_whatever_is_added_renamed_or_relabelled(tmp_path):
    data, run = draw_photos(tmp_path / "data", 10), tmp_path / "run"
    train_until(1, data, run, OFTEN)
    trained, held = sides_of(run)
    for number in range(30):
        paint(data / f"red/new{number}.png", number)
    for key in [*sorted(trained)[:5], "blue/7.jpg"]:
        (data / key).unlink()
    held.remove("blue/7.jpg")
    (data / min(held)).rename(data / "green/renamed.png")
    held = held - {min(held)} | {"green/renamed.png"}
    divided = set(visgraft.open_dataset(data, "val").key_list())
    assert held - divided and divided & trained  # A fresh division would move images both ways.
    for stop in (2, 4):
        train_until(stop, data, run, OFTEN, ACCEPT)
        now_trained, now_held = sides_of(run)
        assert held <= now_held and not now_held & trained and len(now_trained | now_held) == 54
    assert train(data, run).metrics["count"] == len(now_held)
    assert len(changes_of(run)) == 1


def test_images_that_the_user_moves_between_splits(data, tmp_path, caplog):
    train_until(1, data, tmp_path / "run", OFTEN)
    (data / "train/red/4.png").rename(data / "val/red/was_trained.png")
    (data / "val/blue/0.png").rename(data / "train/blue/was_held.png")
    train_until(2, data, tmp_path / "run", OFTEN, ACCEPT)
    assert "was_trained.png, which the run has trained on" in caplog.text
    assert "was_held.png, on which it has validated" in caplog.text
    assert train(data, tmp_path / "run").metrics["count"] == 6


@pytest.mark.parametrize("draw", [draw_tagged, draw_valued])
def test_a_changed_target_is_named(tmp_path, draw):
    table, run = draw(tmp_path, count=24), tmp_path / "run"
    train_until(1, table, run, OFTEN)
    sides, rows = sides_of(run), read_table(table)
    other = next(row for row in rows if list(row.values())[1:] != list(rows[0].values())[1:])
    rows[0] = other | {"image": rows[0]["image"]}
    write_table(table, list(other), [list(row.values()) for row in rows])
    with pytest.raises(VisgraftError, match=rf"\(changed: {rows[0]['image']}\)"):
        train(table, run)
    train(table, run, ACCEPT)
    assert sides_of(run) == sides


def test_a_detector_goes_on_with_more_images(tmp_path):
    def detect(count, *more, call=train):
        settings = (f"model.name={DETECTOR['name']}", "image_size=32", "batch_size=4", "optim.lr=0.001", OFTEN, *more)
        return call(samples_with_boxes(count), tmp_path, *settings, config={"model": DETECTOR})

    detect(10, call=lambda *arguments, **keywords: train_until(1, *arguments, **keywords))
    trained, held = sides_of(tmp_path)
    detect(16, ACCEPT)
    assert trained <= sides_of(tmp_path)[0] and held <= sides_of(tmp_path)[1] and len(lines_of(tmp_path)) == 4


def test_other_classes_cannot_be_accepted(data, tmp_path):
    train_until(1, data, tmp_path / "run", OFTEN)
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / "auburn")
    with pytest.raises(VisgraftError, match=r"its classes \(auburn, red\)"):
        train(data, tmp_path / "run", ACCEPT)


def test_a_run_without_a_list_of_its_images_can_still_accept(data, tmp_path):
    train_until(1, data, tmp_path / "run", OFTEN)
    (tmp_path / "run/images.npz").write_bytes(b"PK")
    paint(data / "train/red/0.png")
    with pytest.raises(VisgraftError, match="an image, name or label differs"):
        train(data, tmp_path / "run")
    train(data, tmp_path / "run", ACCEPT)
    assert changes_of(tmp_path / "run")[0]["step"] == 1 and Inventory.read(tmp_path / "run")


def meddle(monkeypatch, step, action):
    take_step = Stepper.step

    def step_and_act(self, current, *rest):
        if current == step:
            action()
        return take_step(self, current, *rest)

    monkeypatch.setattr(Stepper, "step", step_and_act)


@pytest.mark.parametrize(
    ("name", "action", "cache"),
    [("train/red/0.png", paint, "memory"), ("train/red/0.png", os.unlink, "off"), ("val/red/0.png", paint, "memory")],
)
def test_a_change_under_the_run_costs_no_step(data, tmp_path, monkeypatch, name, action, cache):
    run, common = tmp_path / "run", ("epochs=3", "workers=0", f"data.cache={cache}")
    whole = train(data, tmp_path / "whole", *common).folder
    original = (data / name).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(VisgraftError, match=rf"red/0.png\).*{ACCEPT}"):
        meddle(patch, 2 + name.startswith("val"), lambda: action(data / name))
        train(data, run, *common)
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{len(lines_of(run)):09d}.safetensors"]
    (data / name).write_bytes(original)
    assert_same_run(train(data, run, *common).folder, whole)


def test_under_accept_the_run_goes_on_by_itself_and_a_touch_is_no_change(data, tmp_path, monkeypatch):
    meddle(monkeypatch, 0, lambda: [path.touch() for path in data.rglob("*.jpg")])
    meddle(monkeypatch, 2, lambda: paint(data / "train/red/0.png"))
    train(data, tmp_path / "run", "workers=0", ACCEPT)
    (change,) = changes_of(tmp_path / "run")
    assert change["train"]["changed"]["count"] == 1 and len(lines_of(tmp_path / "run")) == 6


MEDDLING = """
import shutil, sys, visgraft
from visgraft.training.stepper import Stepper
data, out, *settings = sys.argv[1:]
take_step = Stepper.step
def step(self, current, *rest):
    if current == 2 and self._world.is_main:
        shutil.copy(f"{data}/train/red/2.png", f"{data}/train/red/0.png")
    return take_step(self, current, *rest)
Stepper.step = step
visgraft.train(data, out=out, overrides=settings)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forks")
def test_all_ranks_hear_of_a_change_that_one_finds(data, tmp_path):
    ends = finish_ranks(start_ranks(2, "-c", MEDDLING, data, tmp_path / "run", *settings("workers=0", ACCEPT)))
    assert [status for status, *_ in ends] == [0, 0], ends
    assert len(changes_of(tmp_path / "run")) == 1 and len(lines_of(tmp_path / "run")) == 6
