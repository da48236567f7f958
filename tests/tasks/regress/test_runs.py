import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from report_support import Page
from sklearn.metrics import mean_absolute_error, r2_score
from table_support import FITTED, TARGETS, draw_valued, pretrained, read_table, validation_of, write_table
from training_support import command, lines_of, run, train

import visgraft
from visgraft.inference import export


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return draw_valued(tmp_path_factory.mktemp("valued"))


@pytest.fixture(scope="module", params=["fitted", "from scratch"])
def result(request, table, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return train(table, out, *FITTED, **pretrained()) if request.param == "fitted" else train(table, out, "epochs=15")


def load(folder):
    return visgraft.load(folder, device="cpu", trust_code=True)


def test_millions_and_fractions_are_both_learnt_and_written_in_their_units(table, result, tmp_path):
    paths, truth = validation_of(table, TARGETS)
    job = run(command("predict", result.folder, *paths, "--out", tmp_path / "values.csv", "--trust-code"))
    assert job.returncode == 0, job.stderr
    rows = read_table(tmp_path / "values.csv")
    assert list(rows[0]) == ["path", *TARGETS]
    predicted = [[float(row[name]) for name in TARGETS] for row in rows]
    assert r2_score(truth, predicted, multioutput="raw_values").min() > 0.6
    assert result.metrics["mae"] == pytest.approx(mean_absolute_error(truth, predicted), rel=1e-4)
    assert result.metrics["r2"] == pytest.approx(r2_score(truth, predicted), rel=1e-4)
    assert load(result.folder).evaluate(table, batch_size=8) == result.metrics


def test_every_way_to_the_module_gives_the_users_units(result):
    images = torch.rand(2, 3, 16, 16)
    expected = load(result.folder).module(images)
    assert (expected[:, 0].abs() > 1e3).all() and (expected[:, 1].abs() < 0.01).all()
    assert torch.equal(visgraft.models.read_model(result.folder, trust_code=True)[0](images), expected)
    assert torch.equal(visgraft.build_model(result.folder, trust_code=True).eval()(images), expected)
    assert visgraft.build_model(result.folder, num_classes=5, trust_code=True)(images).abs().max() < 100


def test_the_units_do_not_change_what_is_learnt(table, tmp_path):
    rows = [
        [row["image"], row["split"], float(row["price"]) / 2**40, float(row["share"]) * 2**30]
        for row in read_table(table)
    ]
    other = write_table(table.with_name("other units.csv"), ["image", "split", *TARGETS], rows)
    first, second = (
        train(each, tmp_path / each.stem, "final_model=last").metrics["per_target"] for each in (table, other)
    )
    assert [row["r2"] for row in first.values()] == pytest.approx([row["r2"] for row in second.values()], abs=1e-4)


def test_the_model_with_the_least_error_is_kept(table, tmp_path):
    metrics = train(table, tmp_path, "epochs=8", "optim.lr=0.3", "data.label_column=price").metrics
    errors = [line["val_mae"] for line in lines_of(tmp_path) if "val_mae" in line]
    assert metrics["mae"] == min(errors) < max(errors)


def test_a_run_goes_on_from_another_with_a_scale_of_its_own(table, result, tmp_path):
    rows = [[row["image"], row["split"], float(row["share"]), float(row["price"])] for row in read_table(table)]
    swapped = write_table(table.with_name("swapped.csv"), ["image", "split", *TARGETS[::-1]], rows)
    assert load(result.folder).evaluate(swapped, batch_size=8) == result.metrics
    again = train(swapped, tmp_path, *FITTED, f"model.name={result.folder}", trust_code=True)
    assert min(row["r2"] for row in again.metrics["per_target"].values()) > 0.6


def test_a_validation_value_without_a_logarithm_only_counts_as_an_error(table, tmp_path):
    rows = [[row["image"], row["split"], 0 if row["image"] == "3.png" else row["price"]] for row in read_table(table)]
    zero = write_table(table.with_name("zero.csv"), ["image", "split", "price"], rows)
    assert train(zero, tmp_path, *FITTED, **pretrained()).metrics["mae"] < 400_000
    assert load(tmp_path).spec.output_scale.log == (True,)


@pytest.mark.parametrize("is_fitted", [True, False])
def test_an_outlier_is_named_and_spoils_nothing(table, tmp_path, caplog, is_fitted):
    rows = [
        [row["image"], row["split"], 3e38 if row["image"] == "4.png" else row["share"]] for row in read_table(table)
    ]
    spoilt = write_table(table.with_name("outlier.csv"), ["image", "split", "share"], rows)
    result = train(spoilt, tmp_path, *FITTED, **pretrained()) if is_fitted else train(spoilt, tmp_path, "epochs=15")
    assert result.metrics["r2"] > 0.6
    assert "'share' is 3e+38 for" in caplog.text and "4.png (line 6 of" in caplog.text
    assert "median" not in caplog.text


def test_a_model_that_has_learnt_nothing_is_called_that(table, tmp_path, caplog):
    train(table, tmp_path, "optim.lr=1e-9")
    assert "no better than always naming the median for 'price' (MAE" in caplog.text


def test_one_validation_image_is_enough(table, tmp_path):
    rows = [[row["image"], "val" if row["image"] == "3.png" else "train", row["share"]] for row in read_table(table)]
    train(write_table(table.with_name("one.csv"), ["image", "split", "share"], rows), tmp_path)
    assert "NaN" not in (tmp_path / "summary.json").read_text()
    assert Page(tmp_path / "report.html").rows["targets"][1][-1] == "\N{EN DASH}"


def test_an_export_is_checked_for_its_small_target_too(result, tmp_path, monkeypatch):
    assert export.export_onnx(result.folder, tmp_path / "right.onnx", trust_code=True).difference < 1e-4
    convert = export._convert

    def with_a_wrong_share(graph, *rest):
        wrong = deepcopy(graph.module)
        wrong.model.fc.bias[1] += 0.1
        return convert(replace(graph, module=wrong), *rest)

    monkeypatch.setattr(export, "_convert", with_a_wrong_share)
    with pytest.raises(visgraft.VisgraftError, match="differ from the model's"):
        export.export_onnx(result.folder, tmp_path / "wrong.onnx", trust_code=True)


def test_the_report_plots_every_image_and_shows_the_worst_first(table, result):
    page, (paths, truth) = Page(result.folder / "report.html"), validation_of(table, TARGETS)
    predicted = np.array([list(each.values.values()) for each in load(result.folder).predict(paths)])
    rows = {row[0]: row for row in page.rows["targets"][1:]}
    for name, errors in zip(TARGETS, (predicted - truth).T, strict=True):
        assert float(rows[name][1].replace(",", "")) == pytest.approx(np.abs(errors).mean(), rel=0.01)
    assert [each["aria-label"] for each in page.all("svg")][-2:] == [
        "Predicted against true, by true",
        "Residuals, by predicted",
    ]
    points = np.array([[each["cx"], each["cy"]] for each in page.all("circle")[-2 * len(truth) : -len(truth)]], float)
    last = TARGETS.index(list(rows)[-1])
    assert (
        np.corrcoef(points[:, 0], truth[:, last])[0, 1]
        > 0.999
        > -0.999
        > np.corrcoef(points[:, 1], predicted[:, last])[0, 1]
    )
    worst = (np.abs(predicted - truth) / truth.std(axis=0)).max(axis=1).argmax()
    assert next(iter(page.pictures())) == paths[worst].name


def test_evaluate_prints_each_target_with_digits_that_suit_it(table, result):
    lines = run(command("evaluate", result.folder, table, "--trust-code")).stdout.splitlines()
    assert lines[0].split() == ["target", "mae", "rmse", "r2"]
    for line in lines[1:3]:
        name, mae, *_ = line.split()
        assert float(mae) == pytest.approx(result.metrics["per_target"][name]["mae"], rel=0.01)
    assert json.loads((result.folder / "summary.json").read_text())["metrics"] == result.metrics


@pytest.mark.hub
def test_the_default_model_on_part_of_the_houses(shared_data, tmp_path):
    part = [
        (shared_data / "houses" / row["image"], row["price"])
        for row in read_table(shared_data / "houses/prices.csv")[::3]
    ]
    table = write_table(tmp_path / "part.csv", ["image", "price"], part)
    with pytest.raises(visgraft.VisgraftError, match="--task regress"):
        visgraft.train(table, out=tmp_path / "run")
    metrics = visgraft.train(table, task="regress", epochs=0, seed=0, out=tmp_path / "run").metrics
    prices = visgraft.open_dataset(table, "val", task="regress").truth.rows()
    assert metrics["mae"] < np.abs(prices - np.median(prices)).mean()
