"""Figures that can be relied on, the review queue and explanations, from a run to its files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ladder_support import TASKS, Job, draw, save_weights
from PIL import Image
from report_support import Page
from table_support import read_table
from training_support import COLOURS, command, draw_photos, run, same_weights, train

import visgraft
from visgraft import VisgraftError
from visgraft.inference.export import export_onnx

FIXTURES = Path(__file__).parents[1] / "fixtures"


def load(model):
    return visgraft.load(model, device="cpu", trust_code=True)


def paint(folder, colour, count, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(seed).normal(colour, 40, (count, 24, 24, 3))):
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{seed}-{number}.png")
    return folder


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A run whose label smoothing leaves it far less sure than it is right."""
    root = tmp_path_factory.mktemp("colours")
    draw_photos(root / "data/train", 20)
    draw_photos(root / "data/val", 30, seed=1)
    return train(root / "data", root / "run", "epochs=6", "optim.label_smoothing=0.3", "model.options.plain=true")


@pytest.fixture(scope="module")
def data(colours):
    return colours.folder.parent / "data"


def test_the_confidence_is_the_share_that_is_right(colours, data, tmp_path):
    predictor, new = load(colours.folder), draw_photos(tmp_path / "new", 20, seed=7)
    found = predictor.predict(new)
    assert all(each.label == Path(each.path).parent.name for each in found)
    assert np.mean([each.confidence for each in found]) > 0.97 and colours.metrics["ece"] < 0.03
    bare = visgraft.build_model("training_support:tiny", colours.folder, options={"plain": True}, num_classes=3)
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(bare.eval()(images), predictor.module(images))
    assert predictor.spec.output_scale.spread[0] > 1.5
    assert predictor.evaluate(data) == colours.metrics


def test_a_class_that_is_never_found_is_said_first(colours, tmp_path):
    paint(tmp_path / "new/red", COLOURS["red"], 30)
    paint(tmp_path / "new/blue", COLOURS["red"], 5, seed=1)
    job = run(command("evaluate", colours.folder, tmp_path / "new", "--json", "--out", tmp_path / "o", "--trust-code"))
    metrics = json.loads(job.stdout)
    assert metrics["accuracy"] == metrics["baseline"] == 30 / 35 and metrics["balanced_accuracy"] == 0.5
    assert metrics["interval"] == pytest.approx([0.706, 0.937], abs=0.001)
    assert metrics["never_found"] == ["blue"] and metrics["per_class"]["blue"]["recall"] == 0
    assert "never finds 'blue'" in next(line for line in job.stderr.splitlines() if line.startswith("warning"))
    page = Page(tmp_path / "o/report.html")
    assert page.text[""].index("never finds 'blue'") < page.text[""].index("0.857")
    assert page.text["mistakes"].count("nearest red") == 15
    assert {each.size for each in page.pictures().values()} == {(5 * 128 + 4 * 4, 128)}
    rows = read_table(tmp_path / "o/predictions.csv")
    assert list(rows[0]) == ["path", "truth", "label", "confidence", "correct", "novelty", "review"]
    assert [(row["truth"], row["label"], row["correct"]) for row in rows[4:6]] == [
        ("blue", "red", "0"),
        ("red", "red", "1"),
    ]
    assert all(Path(row["path"]).is_file() for row in rows)


@pytest.mark.parametrize(("rare", "chosen_by"), [(3, "balanced_accuracy"), (8, None)])
def test_unbalanced_classes_are_chosen_for_by_a_balanced_metric(tmp_path, rare, chosen_by):
    paint(tmp_path / "data/red", COLOURS["red"], 16)
    paint(tmp_path / "data/blue", COLOURS["blue"], rare, seed=1)
    folder = train(tmp_path / "data", tmp_path / "run", "epochs=1").folder
    assert json.loads((folder / "run.json").read_text())["settings"]["select_by"] == chosen_by


def test_an_evaluation_replaces_only_its_own_files(colours, data, tmp_path):
    predictor, before = load(colours.folder), (colours.folder / "report.html").read_bytes()
    assert predictor.evaluate(data, out=tmp_path) == predictor.evaluate(data, out=tmp_path)
    assert "These images chose the thresholds" in Page(tmp_path / "report.html").text["review"]
    with pytest.raises(VisgraftError, match="may be your own work"):
        predictor.evaluate(data, out=colours.folder)
    with pytest.raises(VisgraftError, match="Give --out a folder"):
        predictor.evaluate(data, out=tmp_path / "rows.csv")
    assert (colours.folder / "report.html").read_bytes() == before


def test_a_review_marks_strangers_and_leaves_the_usual(colours, tmp_path):
    model = shutil.copy(colours.folder / "model.safetensors", tmp_path)
    usual, strange = paint(tmp_path / "a", COLOURS["red"], 30), paint(tmp_path / "b", (250, 250, 0), 5)
    job = run(command("predict", model, usual, strange, "--review", "--out", tmp_path / "o.csv", "--trust-code"))
    rows = read_table(tmp_path / "o.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "novelty", "review"], job.stderr
    assert [row["review"] for row in rows[:30]].count("") >= 27
    assert all(row["review"] == "unfamiliar" and float(row["novelty"]) > 0.5 for row in rows[30:])
    plain, marked = (load(model).predict(strange, **options)[0] for options in ({}, {"review": True}))
    assert marked.as_json() == plain.as_json() | {"novelty": round(marked.novelty, 6), "review": "unfamiliar"}
    assert marked.confidence == plain.confidence and not hasattr(plain, "review")


def test_a_blank_frame_is_unfamiliar_whatever_its_features(colours):
    (blank,) = load(colours.folder).predict(np.full((24, 24, 3), COLOURS["red"], np.uint8), review=True)
    assert (blank.label, blank.review) == ("red", "unfamiliar") and blank.novelty > 0.9


def test_evaluate_tests_a_limit_on_labelled_images(colours, tmp_path, caplog):
    paint(tmp_path / "red", COLOURS["red"], 20)
    paint(tmp_path / "green", (250, 250, 0), 4, seed=1)
    review = load(colours.folder).evaluate(tmp_path, max_error=0.05)["review"]
    assert (
        review["unmarked"]["error"] == 0 and review["unmarked"]["images"] >= 18 and review["unfamiliar"]["images"] >= 4
    )
    assert "cannot show" not in caplog.text
    load(colours.folder).evaluate(tmp_path, max_error=0.005)
    assert "90 validation images cannot show an error under 0.005" in caplog.text and "--max-error 0.011" in caplog.text


def test_classes_that_the_model_lacks_are_counted_apart(colours, tmp_path):
    paint(tmp_path / "new/RED", COLOURS["red"], 6)
    paint(tmp_path / "new/amber", (250, 250, 0), 4, seed=1)
    paint(tmp_path / "new/rouge", COLOURS["red"], 1, seed=2)
    job = run(command("evaluate", colours.folder, tmp_path / "new", "--out", tmp_path / "o", "--trust-code"))
    assert "accuracy 1.0000" in job.stdout and "on 6 images" in job.stdout and "unknown class" in job.stdout
    assert (
        "leave out 5 images of 'amber', 'rouge'" in job.stderr and "flags 4 of them, and 0 of the other 6" in job.stderr
    )
    page = Page(tmp_path / "o/report.html")
    assert page.rows["unknown"][1:] == [["amber", "4", "4", "0"], ["rouge", "1", "0", "0"]] and not page.pictures()
    assert [row["truth"] for row in read_table(tmp_path / "o/predictions.csv")].count("amber") == 4


def test_a_lower_max_error_marks_more_and_leaves_fewer_errors(tmp_path):
    job = Job(draw(tmp_path / "data", images=800, side=16, noise=0.4), save_weights(tmp_path / "w.safetensors"))
    predictor, new = load(job.but("preset=probe").train(tmp_path / "run").folder), tmp_path / "new"
    draw(new, images=600, side=16, noise=0.4, seed=1)

    def coverage_and_error(max_error):
        found = predictor.predict([new / f"{at}.png" for at in range(600)], max_error=max_error)
        wrong = [each.label != "rgb"[at % 3] for at, each in enumerate(found) if each.review != "unsure"]
        return len(wrong) / 600, np.mean(wrong)

    strict, lax = coverage_and_error(0.03), coverage_and_error(0.3)
    assert 0.3 < strict[0] < 0.9 < lax[0] and strict[1] < 0.05 < lax[1]


@pytest.mark.parametrize("max_error", [0, 2, -0.1, "few", float("nan")])
def test_a_max_error_that_is_no_share_is_refused(colours, data, max_error):
    with pytest.raises(VisgraftError, match="Give a share between 0 and 1"):
        load(colours.folder).predict(data, max_error=max_error)


def test_a_model_of_the_first_release_says_what_it_lacks(data):
    with pytest.raises(VisgraftError, match=r"has no calibrated confidence.*visgraft train DATA --model"):
        load(FIXTURES / "model_v1.safetensors").predict(data, review=True)


def test_the_command_that_the_refusal_names_adds_a_review_and_changes_no_weight(colours, data, tmp_path):
    module, spec = visgraft.models.read_model(colours.folder, trust_code=True)
    old = replace(spec, output_scale=None, familiar=None, risks=None)
    visgraft.models.save_model(module, old, tmp_path / "old.safetensors")
    new = visgraft.train(data, tmp_path / "old.safetensors", epochs=0, out=tmp_path / "new", trust_code=True).folder
    assert same_weights(new, colours.folder)
    found, wanted = (load(each).predict(data / "val", review=True) for each in (new, colours.folder))
    assert [each.result for each in found] == [each.result for each in wanted]
    # Going on from a model may note its training images in bf16.
    assert [each.novelty for each in found] == pytest.approx([each.novelty for each in wanted], abs=0.05)
    with pytest.raises(VisgraftError, match="Leave out any --image-size"):
        visgraft.load(new, image_size=24, trust_code=True).predict(data, review=True)


def test_an_exported_file_is_calibrated_and_reviewed_as_its_model_is(colours, data, tmp_path):
    pytest.importorskip("onnxscript")
    export_onnx(colours.folder, tmp_path / "m.onnx", trust_code=True)
    exported, images = load(tmp_path / "m.onnx"), [data / "val/red", paint(tmp_path / "b", (250, 250, 0), 3)]
    found, wanted = (each.rows(images, review=True) for each in (exported, load(colours.folder)))
    assert found == [pytest.approx(row, abs=1e-3) for row in wanted] and found[-1]["review"] == "unfamiliar"
    paint(tmp_path / "new/blue", COLOURS["red"], 2)
    assert exported.evaluate(tmp_path / "new", out=tmp_path / "o")["accuracy"] == 0
    assert {each.size for each in Page(tmp_path / "o/report.html").pictures().values()} == {(128, 128)}
    with pytest.raises(VisgraftError, match="Give --explain the run"):
        exported.write(images, explain=tmp_path / "why")


def test_an_explanation_has_the_nearest_training_images_while_they_are_there(tmp_path, caplog):
    data = draw_photos(tmp_path / "data", 8)
    predictor, image = (
        load(train(data, tmp_path / "run", "epochs=4").folder),
        paint(tmp_path / "new", COLOURS["red"], 1),
    )
    predictor.write(image, tmp_path / "o.csv", explain=tmp_path / "why")
    picture = np.asarray(Image.open(tmp_path / "why/0-0.explained.jpg"))
    centres = picture[120:180].reshape(60, -1, 3)[:, [134 + 262 * at for at in (0, 2, 3, 4)]].mean(axis=0)
    assert picture.shape == (322, 1316, 3) and np.abs(centres - COLOURS["red"]).max() < 50
    for path in (data / "red").iterdir():
        Image.new("RGB", (9, 9), "white").save(path)
    predictor.write(image, tmp_path / "o.csv", explain=tmp_path / "why")
    assert np.asarray(Image.open(tmp_path / "why/0-0.explained.jpg"))[150, 134 + 262 * 2].min() < 150
    shutil.rmtree(data)
    predictor.write(image, tmp_path / "o.csv", explain=tmp_path / "why")
    assert Image.open(tmp_path / "why/0-0.explained.jpg").width == 530
    assert "nearest training images are not shown" in caplog.text


@pytest.mark.parametrize("task", TASKS)
def test_each_task_of_whole_images_is_bounded_reviewed_and_explained(tmp_path, task):
    table = draw(tmp_path / "data", task, noise=0.5)
    result = Job(table, save_weights(tmp_path / "w.safetensors")).but("preset=probe").train(tmp_path / "run")
    predictor, (name, value) = load(result.folder), next(iter(result.metrics.items()))
    assert predictor.evaluate(table, out=tmp_path / "o")["interval"] == pytest.approx(result.metrics["interval"])
    assert result.metrics["interval"][0] < value < result.metrics["interval"][1]
    assert (value < result.metrics["baseline"]) == (name == "mae")
    rows = read_table(tmp_path / "o/predictions.csv")
    same = predictor.rows([row["path"] for row in rows], review=True)
    assert len(rows) == 30 and [row["review"] for row in rows] == [row["review"] for row in same]
    assert [float(row["novelty"]) for row in rows] == pytest.approx([row["novelty"] for row in same], abs=1e-3)
    for page in (Page(folder / "report.html") for folder in (result.folder, tmp_path / "o")):
        assert {each.width for each in page.pictures().values()} == {656} and ("review" in page.text) == (name != "mae")
    predictor.write(tmp_path / "data/0.png", tmp_path / "one.json", explain=tmp_path / "why")
    assert Image.open(tmp_path / "why/0.explained.jpg").size == (1316, 322)
