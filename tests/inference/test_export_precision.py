"""Exports in each precision, measured on data, and run again by `load`."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from dense_support import STORED, draw_masks
from detection_support import draw_scenes
from training_support import COLOURS, draw_photos, train
from typer.testing import CliRunner

import visgraft
from visgraft.cli.app import app
from visgraft.core.errors import ConfigError, ModelError
from visgraft.inference import export, export_trial
from visgraft.inference.export import export_onnx
from visgraft.inference.export_trial import Change
from visgraft.models.file import save_model
from visgraft.models.output_scale import OutputScale
from visgraft.models.providers import construct
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.tasks.figures import Metric

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TINY = {"model": "training_support:tiny", "options": {"num_classes": 3}, "classes": list(COLOURS)}
SMALL = Preprocessing((16, 16), 1.0, "squash")


def stored_spec(kind, **options):
    spec = ModelSpec.from_metadata(json.loads(STORED.read_text())[kind]["metadata"], kind)
    return replace(spec, options=spec.options | options)


SPECS = {
    "classify": ModelSpec(
        model="test_vit", options={"num_classes": 3, "depth": 1, "patch_size": 4, "image_size": [16, 16]},
        classes=list(COLOURS), preprocessing=SMALL, trained_on="digests", license="mit",
        output_scale=OutputScale((0.0,) * 3, (2.5,) * 3, (False,) * 3),
    ),
    "multilabel": ModelSpec(**TINY, task="multilabel", preprocessing=SMALL, thresholds=(0.2, 0.5, 0.7)),
    "regress": ModelSpec(
        **TINY, task="regress", preprocessing=SMALL,
        output_scale=OutputScale((5e5, 1.0, 0.0), (1e5, 0.5, 1.0), (False, True, False)),
    ),
    "detect": stored_spec("detect", depth=1),
    "segment": stored_spec("segment"),
}  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def each_model_is_traced_once():
    checked, graphs = export._checked, {}

    def once(graph, module, spec, *rest):
        if (key := repr(spec)) not in graphs:
            graphs[key] = checked(graph, module, spec, *rest)
        return graphs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "_checked", once)
        yield


def draw_table(folder):
    photos = sorted(draw_photos(folder, 4).glob("*/*"))
    rows = [f"{path},{','.join(str(int(path.parent.name == name)) for name in COLOURS)}" for path in photos]
    (folder / "labels.csv").write_text("\n".join([f"path,{','.join(COLOURS)}", *rows]))
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """For a task: a random model's file, labelled data, and some images."""

    @cache
    def of(task):
        folder = tmp_path_factory.mktemp(task)
        torch.manual_seed(0)
        save_model(construct(SPECS[task].model, SPECS[task].options), SPECS[task], folder / "model.safetensors")
        draw = {"classify": draw_photos, "detect": draw_scenes, "segment": draw_masks}.get(task)
        data = draw(folder / "data", 4) if draw else draw_table(folder / "data")
        return folder / "model.safetensors", data, sorted((folder / "data").rglob("*.png"))[:3]

    return of


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return train(draw_photos(folder / "data", 10), folder / "run", "epochs=6").folder


def first_output(predictor, images):
    with torch.no_grad():
        found = predictor.module(images)
    return found if isinstance(found, torch.Tensor) else found[0]


def noise(spec):
    return torch.randn(3, 3, *spec.preprocessing.size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("task", SPECS)
def test_a_file_does_all_that_its_model_does(task, job, tmp_path):
    model, data, photos = job(task)
    export_onnx(model, tmp_path / "m.onnx", trust_code=True)
    ours, theirs = visgraft.load(model, trust_code=True, device="cpu"), visgraft.load(tmp_path / "m.onnx")
    assert theirs.spec == ours.spec == SPECS[task]
    options = {"threshold": 0} if task == "detect" else {}
    for wanted, found in zip(ours.rows(photos, **options)[:3], theirs.rows(photos, **options)[:3], strict=True):
        near = {"rel": 1e-4, "abs": 0.011 if task == "detect" else 1e-4}
        assert found == {
            name: each if isinstance(each, str) else pytest.approx(each, **near) for name, each in wanted.items()
        }
    wanted, found = ({name: value for name, value in each.evaluate(data).items() if isinstance(value, float)}
                     for each in (ours, theirs))  # fmt: skip
    assert wanted and found == pytest.approx(wanted, rel=1e-4, nan_ok=True)
    np.testing.assert_allclose(theirs.embed(photos), ours.embed(photos), atol=1e-4)
    with theirs.module.recording() as features:
        outputs = first_output(theirs, noise(ours.spec))
    theirs.predict(photos)
    torch.testing.assert_close(outputs, first_output(ours, noise(ours.spec)), atol=1e-4, rtol=1e-4)
    assert [(len(each), each.dtype) for each in features] == [(3, torch.float32)]
    assert len(onnxruntime.InferenceSession(tmp_path / "m.onnx").get_outputs()) == 1 + (task == "detect")


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("task", SPECS)
def test_a_smaller_file_is_near_its_model_and_scores_as_reported(task, precision, job, tmp_path, monkeypatch):
    monkeypatch.setattr(export_trial, "_SMALL_LOSS", 1)
    monkeypatch.setattr(export_trial, "_MOST_LOSS", 1)
    model, data, photos = job(task)
    measured = export_onnx(model, tmp_path / "m.onnx", precision=precision, data=data, trust_code=True).measured
    ours, theirs = visgraft.load(model, trust_code=True, device="cpu"), visgraft.load(tmp_path / "m.onnx")
    assert measured.sizes[0] == (tmp_path / "m.onnx").stat().st_size and theirs.spec == ours.spec
    metric, _, target = measured.change.name.partition(" of ")
    for predictor, reported in ((ours, measured.change.before), (theirs, measured.change.after)):
        metrics = predictor.evaluate(data)
        assert (metrics["per_target"][target] if target else metrics)[metric] == pytest.approx(reported)
    wanted = ours.embed(photos)
    assert 0 < abs(theirs.embed(photos) - wanted).max() < {"int8": 0.1, "fp16": 0.005}[precision] * abs(wanted).max()
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert str(tmp_path.parent).encode() not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize("kind", ["linear layers", "convolutions"])
def test_int8_cannot_saturate_nor_depend_on_the_batch(kind, job, run, tmp_path, monkeypatch):
    monkeypatch.setattr(export_trial, "_SMALL_LOSS", 1)
    model, data = (run, None) if kind == "convolutions" else job("classify")[:2]
    measured = export_onnx(model, tmp_path / "m.onnx", precision="int8", data=data, trust_code=True).measured
    assert measured.form == f"int8 {kind}"
    graph = onnx.load(tmp_path / "m.onnx").graph
    used = {name for node in graph.node if node.op_type in ("MatMulInteger", "DequantizeLinear") for name in node.input}
    weights = [onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name in used and each.dims[1:]]
    assert weights and all(each.dtype == np.int8 and abs(each).max() <= 64 for each in weights)
    predictor = visgraft.load(tmp_path / "m.onnx")
    images = noise(predictor.spec) * torch.tensor([1, 5, 0.0]).view(3, 1, 1, 1)
    torch.testing.assert_close(predictor.module(images), torch.cat([predictor.module(each[None]) for each in images]))


def test_rounding_keeps_each_kernels_sum():
    from visgraft.inference.quantise import _in_steps

    values = np.random.default_rng(0).normal(size=(8, 6, 3, 3)).astype(np.float32)
    steps, scales = _in_steps(onnx.numpy_helper.from_array(values), 0, 64)
    errors = steps - values / scales
    assert abs(errors).max() < 1 and abs(errors.sum(axis=(2, 3))).max() < 0.501 and abs(steps).max() == 64


def test_calibration_never_sees_a_scored_image(run, tmp_path, caplog):
    def calibration(model, data):
        predictor = visgraft.load(model, trust_code=True, device="cpu")
        trial = export_trial.Trial(model, predictor.module, predictor.spec, data, "int8")
        return [{each.tobytes() for each in images} for images in (trial._calibration(), trial._inputs(trial._scored))]

    new = draw_photos(tmp_path / "new", 5, seed=9)
    for data, count in ((None, 6), (new, 15)):
        images, scored = calibration(run, data)
        assert (len(images), len(scored)) == (24, count) and not images & scored
    assert not calibration(shutil.copy(run / "model.safetensors", tmp_path), new)[0]
    assert "also has a train split" in caplog.text


def test_the_command_measures_on_the_runs_own_data(run, tmp_path):
    words = ["export", str(run), "--out", str(tmp_path / "m.onnx"), "--precision", "int8", "--trust-code"]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    assert [line.split()[0] for line in printed.splitlines()[1:]] == ["size", "latency", "score"]
    assert "accuracy 1.0000, against the model's 1.0000 (+0.0000) on 6 images" in printed
    with pytest.raises(ConfigError, match="are for ONNX files"):
        CliRunner().invoke(app, [*words, "--format", "timm"], catch_exceptions=False)


def test_a_form_that_loses_gives_way_and_a_file_that_loses_is_refused(run, tmp_path, monkeypatch):
    from visgraft.inference import quantise

    out = tmp_path / "m.onnx"
    monkeypatch.setattr(quantise, "_round_convolutions", lambda graph: 1 / 0)
    assert "float32 arithmetic" in export_onnx(run, out, precision="int8", trust_code=True).measured.form
    before = out.read_bytes()
    monkeypatch.setattr(quantise, "_rounded_evenly", lambda rows: np.zeros(rows.shape, np.int8))
    with pytest.raises(ModelError, match=r"accuracy 0\.3333, against the model's 1\.0000 .* at most 0\.02\. .*fp16"):
        export_onnx(run, out, precision="int8", trust_code=True)
    assert out.read_bytes() == before and list(tmp_path.iterdir()) == [out]


def test_an_error_is_judged_by_its_worst_target_as_a_share():
    before, after = ({"mae": 5e4, "per_target": {"price": {"mae": 1e5}, "age": {"mae": age}}} for age in (2.0, 2.1))
    change = export_trial._worst_change(Metric("mae", higher_is_better=False), before, after)
    assert str(change) == "mae of age 2.1000, against the model's 2.0000 (+5.0%)"
    assert Change("accuracy", False, 0.9, 0.88).loss == 0.02 and Change("ap", False, 0.5, float("nan")).loss > 1


def test_missing_data_is_named_before_the_slow_part(run, job, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_checked", None)
    out, moved = tmp_path / "m.onnx", shutil.copytree(run, tmp_path / "run")
    (moved / "run.json").write_text((run / "run.json").read_text().replace(str(run.parent / "data"), "gone"))
    for model, options, words in (
        (job("classify")[0], {"precision": "fp16"}, "no run that names any. Pass --data"),
        (moved, {"precision": "int8"}, "no longer at gone. Pass --data"),
        (run, {"precision": "int8", "data": tmp_path / "nothing"}, "nothing"),
        (run, {"precision": "int4"}, "int8"),
        (tmp_path / "other.onnx", {}, "is an export already"),
    ):
        with pytest.raises(visgraft.VisgraftError, match=words):
            export_onnx(model, out, trust_code=True, **options)
