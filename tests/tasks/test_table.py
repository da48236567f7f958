"""A new task needs nothing but its line in the table, and nothing outside asks which task it has."""

import ast
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from compass_support import add_format
from image_sets import encode
from PIL import Image
from pin_support import command_line
from report_support import Page
from training_support import assert_same_run, lines_of, train, train_until

import visgraft
from visgraft.inference.export import export_onnx
from visgraft.models.outputs import ScoresAlone
from visgraft.report.markup import note
from visgraft.tasks.evaluate import in_dataset_order, truth_rows
from visgraft.tasks.figures import Evaluation, Metric
from visgraft.tasks.presenter import ExportGraph, Presenter
from visgraft.tasks.score_objective import ScoreObjective
from visgraft.tasks.score_recipe import ScoreRecipe
from visgraft.tasks.table import TASKS
from visgraft.tasks.task import Task


class Orientation(ScoreObjective):
    def summed_loss(self, scores, labels):
        return (1 - (scores - labels.deg2rad()).cos()).sum()

    def score(self, outputs, batch):
        return {"degrees": outputs.rad2deg()}

    def summarise(self, parts, dataset):
        found = in_dataset_order(parts)
        miss = float(np.abs((found["degrees"] - truth_rows(dataset) + 180) % 360 - 180).mean())
        return Evaluation({"miss": miss, "count": len(dataset)}, miss, found)


@dataclass
class Heading:
    path: str
    degrees: float

    as_json = asdict

    def as_rows(self):
        return [[self.path, self.degrees]]


class Headings(Presenter):
    def results(self, outputs, batch, options):
        return list(map(Heading, batch.keys, outputs.rad2deg()[:, 0].tolist()))

    def columns(self, options):
        return ["path", "degrees"]

    def tile(self, pixels, sample):
        return Image.fromarray(pixels), str(sample.labels.item())

    def bounds(self, metrics, predictions, val):
        return [0.0, 180.0], 90.0

    def beside_truth(self, predictions, val):
        return ["degrees"], predictions["degrees"].tolist()

    def sections(self, metrics, predictions, val, show):
        return {"Headings": note(f"{len(predictions['degrees'])} headings")}

    def exported(self, model):
        return ExportGraph(ScoresAlone(model).eval(), ("radians",), "Output `radians`.")


@pytest.fixture
def compass(tmp_path, monkeypatch):
    add_format(monkeypatch)
    monkeypatch.setitem(TASKS, "orient", Task("orient", (Metric("miss", False),), ScoreRecipe(), Orientation, Headings))
    with zipfile.ZipFile(tmp_path / "a.compass", "w") as archive:
        for angle in range(0, 120, 4):
            archive.writestr(f"{angle}.png", encode(np.full((16, 16, 3), 2 * angle, np.uint8)))
    return tmp_path / "a.compass"


def test_a_toy_task_trains_resumes_predicts_reports_and_exports(compass, tmp_path):
    settings = ["epochs=8", "optim.lr=0.1", "checkpoint.every_steps=1"]
    result = train(compass, tmp_path / "run", *settings)
    misses = [line["val_miss"] for line in lines_of(result.folder) if "val_miss" in line]
    assert result.metrics["miss"] == min(misses) < max(misses) / 2
    train_until(10, compass, tmp_path / "broken", *settings)
    train(compass, tmp_path / "broken", *settings)
    assert_same_run(tmp_path / "broken", result.folder)
    assert "6 headings" in Page(result.folder / "report.html").text["headings"]

    predictor, image = visgraft.load(result.folder, device="cpu", trust_code=True), np.zeros((16, 16, 3), np.uint8)
    assert predictor.evaluate(compass) == result.metrics
    (heading,) = predictor.predict(image)
    predictor.write(image, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == f"path,degrees\nimage 0,{heading.degrees}\n"

    export_onnx(result.folder, tmp_path / "model.onnx", trust_code=True)
    images = torch.rand(2, 3, 16, 16)
    (radians,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["radians"], {"images": images.numpy()})
    np.testing.assert_allclose(radians, predictor.module(images).detach(), atol=1e-4)
    command_line("data", "preview", compass, "--model", "test_resnet", "--out", tmp_path / "preview.png")
    assert Image.open(tmp_path / "preview.png").width > 600


def test_a_model_of_an_unknown_task_is_named(compass, tmp_path, monkeypatch):
    train(compass, tmp_path / "run", "epochs=1")
    monkeypatch.delitem(TASKS, "orient")
    with pytest.raises(visgraft.VisgraftError, match="run is 'orient', which this visgraft does not know"):
        visgraft.load(tmp_path / "run", trust_code=True)


def test_no_code_outside_tasks_and_data_compares_a_tasks_name():
    root = Path(visgraft.__file__).parent
    asking = [
        f"{path.relative_to(root)}:{node.lineno}"
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] not in ("tasks", "data")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(each, ast.Constant) and each.value in TASKS for each in ast.walk(node))
    ]
    assert not asking
