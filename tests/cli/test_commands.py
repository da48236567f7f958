import csv
import json
import shutil
import sys

import pytest
from training_support import command, run, train_command


def test_help_imports_neither_torch_nor_numba():
    job = run([sys.executable, "-X", "importtime", "-m", "visgraft", "train", "--help"])
    imported = {line.rpartition("|")[2].strip() for line in job.stderr.splitlines()}
    assert "--epochs" in job.stdout and "typer" in imported and not imported & {"torch", "numba"}


def test_train_evaluate_and_predict(visgraft, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / "=red, dark")
    status, output, _ = visgraft(*train_command(data, tmp_path / "run", "epochs=8")[3:])
    figures, bounds = output.splitlines()
    assert (
        status == 0 and figures.startswith(f"{tmp_path / 'run'}: accuracy 1.0000,") and figures.endswith("on 7 images")
    )
    assert bounds == "The 95% interval of accuracy is 0.646 to 1.000. Ignoring the images would give 0.429."

    status, _, error = visgraft("evaluate", tmp_path / "run", data)
    assert status == 2 and "--trust-code" in error
    _, output, _ = visgraft("evaluate", tmp_path / "run", data, "--json", "--trust-code")
    assert json.loads(output) == json.loads((tmp_path / "run/summary.json").read_text())["metrics"]

    predict = ["predict", tmp_path / "run", data / "val", "--trust-code"]
    assert visgraft(*predict, "--out", tmp_path / "out.csv")[:2] == (0, "")
    assert visgraft(*predict)[1] == (tmp_path / "out.csv").read_text()
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["path", "label", "confidence"]
    assert [row[1] for row in rows] == ["'=red, dark"] * 2 + ["blue"] * 3 + ["green"] * 2
    visgraft(*predict, "--out", tmp_path / "out.json", "--top-k", 2)
    first = json.loads((tmp_path / "out.json").read_text())[0]
    assert (first["path"], first["label"], len(first["top"])) == (rows[0][0], "=red, dark", 2)

    before = (tmp_path / "out.csv").read_text()
    (data / "val/green/empty.jpg").touch()
    assert visgraft(*predict, "--out", tmp_path / "out.csv", "--batch-size", 1)[0] == 2
    assert visgraft(*predict, "--out", data / "val/blue/0.png")[0] == 2
    assert (tmp_path / "out.csv").read_text() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "nowhere"], "nowhere"),
        (["train", "empty"], "empty"),
        (["train", "single"], "one class"),
        (["train"], "no data"),
        (["train", "single", "--set", "optim.lrr=1"], "Did you mean optim.lr"),
        (["train", "single", "--config", "none.yaml"], "none.yaml"),
        (["evaluate", "empty", "single"], "empty"),
        (["predict", "nowhere", "single"], "nowhere"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(visgraft, photos, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    shutil.copytree(photos / "train/red", tmp_path / "single/red")
    status, output, error = visgraft(*words)
    assert (status, output) == (2, "") and error.startswith("error: ") and message in error
    assert not (tmp_path / "runs").exists()


def test_without_a_network_the_message_gives_both_ways_out(photos, tmp_path):
    job = run(command("train", photos, "--out", tmp_path / "run"), HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert job.returncode == 2 and "Traceback" not in job.stderr
    assert "--weights FILE" in job.stderr and "--set model.pretrained=false" in job.stderr


@pytest.mark.hub
def test_the_demo_says_that_it_is_drawn_and_learns(visgraft, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert visgraft("train", "demo", "--epochs", 1, "--seed", 0)[0] == 0
    assert "drawn" in caplog.text
    metrics = json.loads(visgraft("evaluate", "runs/demo", "demo", "--json")[1])
    assert metrics == json.loads((tmp_path / "runs/demo/summary.json").read_text())["metrics"]
    assert metrics["accuracy"] > 0.85
