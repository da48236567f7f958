import json
import shutil

import numpy as np
import pytest
from report_support import Page
from sklearn.metrics import average_precision_score, f1_score
from table_support import FITTED, TAGS, draw_tagged, pretrained, read_table, validation_of, write_table
from training_support import command, run, train

import visgraft


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return draw_tagged(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="module", params=["fitted", "from scratch"])
def result(request, table, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return train(table, out, *FITTED, **pretrained()) if request.param == "fitted" else train(table, out, "epochs=6")


def load(folder):
    return visgraft.load(folder, device="cpu", trust_code=True)


def test_the_metrics_are_scikit_learns_on_what_predict_writes(table, result, tmp_path):
    paths, truth = validation_of(table, TAGS)
    job = run(command("predict", result.folder, *paths, "--out", tmp_path / "tags.csv", "--trust-code"))
    assert job.returncode == 0, job.stderr
    rows = read_table(tmp_path / "tags.csv")
    assert list(rows[0]) == ["path", "labels", *TAGS]
    probabilities = [[float(row[name]) for name in TAGS] for row in rows]
    given = [[name in row["labels"].split(";") for name in TAGS] for row in rows]
    assert (
        result.metrics["map"] == pytest.approx(average_precision_score(truth, probabilities))
        and result.metrics["map"] > 0.7
    )
    assert result.metrics["f1"] == pytest.approx(f1_score(truth, given, average="macro"))
    assert load(result.folder).evaluate(table, batch_size=8) == result.metrics
    assert visgraft.open_dataset(tmp_path / "tags.csv").task == "multilabel"


def test_the_model_file_alone_has_the_thresholds_and_one_can_be_given_instead(table, result, tmp_path):
    predictor = load(shutil.copy(result.folder / "model.safetensors", tmp_path))
    thresholds = dict(zip(TAGS, predictor.spec.thresholds, strict=True))
    assert thresholds == {name: row["threshold"] for name, row in result.metrics["per_class"].items()}
    assert set(thresholds.values()) != {0.5}
    for each in predictor.predict(table.parent):
        reached = [name for name, value in each.probabilities.items() if value >= thresholds[name]]
        assert each.labels == sorted(reached, key=each.probabilities.get, reverse=True)
    assert [
        len(each.labels) for bound in (0, 1) for each in predictor.predict(table.parent / "0.png", threshold=bound)
    ] == [3, 0]
    with pytest.raises(visgraft.VisgraftError, match="top_k does not apply to this model, whose task is multilabel"):
        predictor.predict(table.parent, top_k=2)


@pytest.mark.parametrize("is_fitted", [True, False])
def test_validation_labels_have_no_say_in_the_thresholds(table, tmp_path, is_fitted):
    rows = [list(row.values()) for row in read_table(table)]
    turned = [[*row[:2], *(1 - int(cell) if row[1] == "val" else cell for cell in row[2:])] for row in rows]
    other = write_table(table.with_name(f"turned-{is_fitted}.csv"), ["image", "split", *TAGS], turned)
    settings, arguments = (FITTED, pretrained()) if is_fitted else (["final_model=last"], {})
    first, second = (train(each, tmp_path / each.stem, *settings, **arguments) for each in (table, other))
    assert load(first.folder).spec.thresholds == load(second.folder).spec.thresholds
    assert first.metrics["map"] != second.metrics["map"]


def test_a_tag_that_validation_never_shows_is_left_out_with_one_note(table, tmp_path, caplog):
    rows = [[*row.values(), int(number in (0, 1))] for number, row in enumerate(read_table(table))]
    rare = write_table(table.with_name("rare.csv"), ["image", "split", *TAGS, "<b>rare"], rows)
    metrics = train(rare, tmp_path, *FITTED, **pretrained()).metrics
    assert list(metrics["per_class"]) == TAGS
    assert metrics["map"] == pytest.approx(np.mean([row["ap"] for row in metrics["per_class"].values()]))
    assert caplog.text.count("leave out the tags that no validation image has: '<b>rare'") == 1
    assert "No validation image has <b>rare" in Page(tmp_path / "report.html").text["tags"]


def test_the_report_has_each_tags_figures_and_the_worst_misses_first(table, result):
    page = Page(result.folder / "report.html")
    for name, _, threshold, precision, recall, *_ in page.rows["tags"][1:]:
        row = result.metrics["per_class"][name]
        assert [float(each) for each in (threshold, precision, recall)] == pytest.approx(
            [row["threshold"], row["precision"], row["recall"]], abs=1e-3
        )
    assert len(page.rows["tags"]) == 4
    paths, truth = validation_of(table, TAGS)
    errors = {}
    for path, wanted, each in zip(paths, truth, load(result.folder).predict(paths), strict=True):
        if wrong := [
            abs(each.probabilities[name] - bit)
            for name, bit in zip(TAGS, wanted, strict=True)
            if (name in each.labels) != bit
        ]:
            errors[path.name] = max(wrong)
    assert errors and list(page.pictures()) == sorted(errors, key=errors.get, reverse=True)


def test_json_has_the_labels_and_every_probability(table, result, tmp_path):
    predictor = load(result.folder)
    predictor.write(table.parent / "0.png", tmp_path / "tags.json")
    ((entry,), (each,)) = json.loads((tmp_path / "tags.json").read_text()), predictor.predict(table.parent / "0.png")
    assert entry["labels"] == each.labels and entry["probabilities"] == pytest.approx(each.probabilities, abs=1e-6)


@pytest.mark.hub
def test_the_default_recipe_on_part_of_the_scenes(shared_data, tmp_path):
    rows = read_table(shared_data / "scenes/lists.csv")[::5]
    part = [(shared_data / "scenes/images" / row["Filenames"], row["labels"]) for row in rows]
    table = write_table(tmp_path / "part.csv", ["image", "labels"], part)
    assert visgraft.train(table, epochs=0, seed=0, out=tmp_path / "run").metrics["map"] > 0.9
