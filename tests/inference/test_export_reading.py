"""Opening ONNX files: ours of every age, and those that are foreign or damaged."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from manual_support import documented_prepare
from PIL import Image

import visgraft
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.pixel_rules import FIRST_RULES, PUBLISHED_RULES, PixelRules
from visgraft.inference.export_metadata import describe, described
from visgraft.inference.onnx_graph import sealed
from visgraft.inference.predictor import Predictor
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.tasks.framing import Framing
from visgraft.tasks.presenter import ExportGraph

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST = FIXTURES / "export_v1.onnx"


def metadata_of(spec, pads=False):
    return describe(spec, Framing(spec.preprocessing, pads), ExportGraph(None, (), ""))[0]


def test_a_file_of_the_first_release_predicts_as_the_manual_says(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)).save(photo := tmp_path / "a.png")
    session, predictor = onnxruntime.InferenceSession(FIRST), visgraft.load(FIRST, image_size=24)
    metadata = session.get_modelmeta().custom_metadata_map
    (logits,) = session.run(None, {"images": documented_prepare()(photo, json.loads(metadata["preprocessing"]))[None]})
    np.testing.assert_allclose(predictor.probabilities(photo), torch.tensor(logits).softmax(1), atol=1e-5)
    assert (predictor.spec.classes, predictor.spec.pixel_rules) == (json.loads(metadata["classes"]), FIRST_RULES)
    with pytest.raises(ModelError, match="gives no features"):
        predictor.embed(photo)
    with pytest.raises(ConfigError, match="exported for images of 24x24"):
        visgraft.load(FIRST, image_size=32)
    with pytest.raises(ConfigError, match="Leave out `module`"):
        visgraft.load(FIRST, torch.nn.Identity())


@pytest.mark.parametrize(
    ("own", "rules"),
    [
        (Preprocessing((224, 224), 0.95), FIRST_RULES),
        (Preprocessing((37, 101), 0.83, crop_rounding="floor"), PUBLISHED_RULES),
        (Preprocessing((37, 101), 0.83, "squash", "nearest"), PixelRules((5, 4095), 40)),
        (Preprocessing((64, 96), 1.0, "squash"), PixelRules()),
        (Preprocessing((64, 64), 1.15, "border"), PixelRules()),
        (Preprocessing((64, 106), 1.0, "bounded", round_down_to=16), PixelRules()),
        (Preprocessing((64, 96), 1.0, "within"), PixelRules()),
        (Preprocessing((64, 96), 1.0, "none"), PixelRules()),
    ],
)
def test_the_plain_keys_are_enough_to_prepare_images(own, rules):
    metadata = metadata_of(ModelSpec(model="any", classes=["a", "b"], preprocessing=own, pixel_rules=rules))
    del metadata["visgraft"]
    spec = described(metadata | {"threshold": "0.3"}, "a file")
    assert metadata_of(spec)["preprocessing"] == metadata["preprocessing"]
    assert (spec.pixel_rules, spec.thresholds) == (rules, (0.3, 0.3))


def test_the_description_names_no_folder():
    options = {"table": "/home/ann/table.npy", "more": [{"at": "C:\\Users\\ann\\b.pt"}, "~ann/c"], "name": "org/vit"}
    metadata = metadata_of(ModelSpec(model="own:factory", options=options, classes=["/m/01"]))
    assert described(metadata, "a file").classes == ["/m/01"]
    assert described(metadata, "a file").options == {
        "table": "table.npy", "more": [{"at": "b.pt"}, "c"], "name": "org/vit"
    }  # fmt: skip


def with_key(key, value):
    def change(model):
        onnx.helper.set_model_props(model, {each.key: each.value for each in model.metadata_props} | {key: value})

    return change


def keep_outside(tensor):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="beside.bin")


def keep_outside_in_a_branch(model):
    keep_outside(model.graph.node[0].attribute.add(name="then_branch").g.node.add().attribute.add(name="value").t)


def flip_a_bit(model):
    model.ParseFromString(sealed(model))
    weights = model.graph.initializer[0]
    weights.raw_data = bytes([weights.raw_data[0] ^ 1]) + weights.raw_data[1:]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.ClearField("metadata_props"), "did not export"),
        (lambda model: model.Clear(), "no ONNX file"),
        (lambda model: model.graph.node.pop(0), "damaged"),
        (lambda model: setattr(model.graph.node[0], "domain", "com.microsoft"), "no part of ONNX"),
        (lambda model: keep_outside(model.graph.initializer[0]), "in another file"),
        (keep_outside_in_a_branch, "in another file"),
        (flip_a_bit, "weights in .* are damaged"),
        (with_key("format_version", "2"), "Upgrade visgraft"),
        (with_key("preprocessing", "[]"), "description in .* is damaged"),
        (with_key("thresholds", "[7]"), "description in .* is damaged"),
        (with_key("visgraft", "{"), "description in .* is damaged"),
        (with_key("task", "sing"), "does not know"),
    ],
)
def test_a_foreign_or_damaged_file_is_named(tmp_path, change, words):
    change(model := onnx.load(FIRST))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(visgraft.VisgraftError, match=words) as raised:
        visgraft.load(tmp_path / "m.onnx")
    assert "m.onnx" in str(raised.value)


def test_so_is_one_that_is_cut_short_or_missing(tmp_path):
    (tmp_path / "m.onnx").write_bytes(FIRST.read_bytes()[:2000])
    with pytest.raises(ModelError, match=r"m\.onnx is damaged"):
        visgraft.load(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=r"cannot read .*other\.onnx"):
        visgraft.load(tmp_path / "other.onnx")


def test_a_file_chooses_neither_code_nor_options_of_the_runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    monkeypatch.chdir(tmp_path)
    model, spec = onnx.load(FIRST), replace(visgraft.load(FIRST).spec, model="no_such_package:factory")
    with_key("ort_config", json.dumps({"session_options": {"enable_profiling": 1}}))(model)
    with_key("visgraft", spec.to_metadata()["visgraft"])(model)
    onnx.save(model, "m.onnx")
    assert len(visgraft.load("m.onnx").predict(np.zeros((8, 8, 3), np.uint8))) == 1
    assert [each.name for each in tmp_path.iterdir()] == ["m.onnx"]


class Seeing(torch.nn.Module):
    """Keeps what `predict` gives it."""

    def forward(self, images):
        self.seen = images[0].numpy().copy()
        return torch.zeros(len(images), 2)


def gap_to_predict(path, spec):
    """In levels of 255."""
    Predictor(module := Seeing(), spec, torch.device("cpu"), None).predict(path, workers=0)
    documented = documented_prepare()(path, json.loads(metadata_of(spec)["preprocessing"]))
    return abs(documented - module.seen).max() * 255 * max(spec.preprocessing.std)


@pytest.mark.parametrize(("size", "orientation"), [((1023, 1100), 1), ((1301, 1027), 6), ((2051, 2100), 3)])
def test_the_manual_prepares_a_large_photo_as_predict_does(tmp_path, size, orientation):
    (exif := Image.Exif())[274] = orientation
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 2, (45, 45, 3), np.uint8) * 255)
    coarse.resize(size, Image.Resampling.NEAREST).save(tmp_path / "a.jpg", exif=exif)
    spec = ModelSpec(model="any", classes=["a", "b"], preprocessing=Preprocessing((64, 64), interpolation="bicubic"))
    assert gap_to_predict(tmp_path / "a.jpg", spec) < 0.01


def test_and_every_kind_of_file(tmp_path):
    import imagecodecs
    import tifffile

    rng = np.random.default_rng(0)
    values = rng.integers(0, 4096, (12, 16, 4), np.uint16)
    (tmp_path / "deep.jp2").write_bytes(imagecodecs.jpeg2k_encode(values[..., :3].copy(), bitspersample=12))
    tifffile.imwrite(tmp_path / "premultiplied.tif", np.sort(values * 16), photometric="rgb", extrasamples=[1])
    tifffile.imwrite(tmp_path / "grey.tif", values[..., :2] * 16, photometric="minisblack", extrasamples=[2])
    files = [*tmp_path.iterdir(), *(FIXTURES / "images").iterdir()]
    rules, own = PixelRules((0, 4095)), Preprocessing((20, 20), 1.0, "squash")
    spec = ModelSpec(model="any", classes=["a", "b"], preprocessing=own, pixel_rules=rules)
    gaps = {each.name: gap_to_predict(each, spec) for each in files if each.name not in ("README.md", "five_bands.tif")}
    assert {name: gap for name, gap in gaps.items() if gap > 1.01} == {}
