import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from manual_support import documented_prepare
from PIL import Image
from torch import nn
from training_support import Tiny, command, run

import visgraft
from visgraft.inference import export
from visgraft.inference.export import export_onnx
from visgraft.inference.export_metadata import describe
from visgraft.models.file import save_model
from visgraft.models.providers import construct
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.tasks.framing import Framing
from visgraft.tasks.presenter import ExportGraph

onnxruntime = pytest.importorskip("onnxruntime")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "export_v1.onnx"
CLASSES = ["blue", 'gr"een, 緑', "red"]
CENTER = Preprocessing(size=(24, 24), crop_fraction=0.75, mean=(0.2, 0.4, 0.6), std=(0.5, 0.25, 0.125))
SQUASH = Preprocessing(size=(16, 24), crop_fraction=0.8, crop_mode="squash", interpolation="bicubic")


def saved(folder, preprocessing=CENTER, change=lambda model: None):
    torch.manual_seed(0)
    model = Tiny()
    with torch.no_grad():
        model.fc.weight *= 20
        change(model)
    spec = ModelSpec(
        model="training_support:tiny", options={"num_classes": 3}, classes=CLASSES, preprocessing=preprocessing
    )
    save_model(model, spec, folder / "model.safetensors")
    return folder / "model.safetensors"


def opened(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session, session.get_modelmeta().custom_metadata_map


@pytest.fixture
def photo(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(coarse).resize((93, 62), Image.Resampling.BICUBIC).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize("preprocessing", [CENTER, SQUASH, replace(CENTER, size=(12, 36))])
def test_the_file_alone_gives_what_predict_gives(tmp_path, photo, preprocessing):
    model = saved(tmp_path, preprocessing)
    export_onnx(model, tmp_path / "new" / "m.onnx", trust_code=True)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["m.onnx"]
    assert b"training_support.py" not in (tmp_path / "new" / "m.onnx").read_bytes()

    session, metadata = opened(tmp_path / "new" / "m.onnx")
    image = documented_prepare()(photo, json.loads(metadata["preprocessing"]))
    (logits,) = session.run(["logits"], {"images": np.stack([image] * 5)})
    found = dict(zip(json.loads(metadata["classes"]), torch.tensor(logits[4]).softmax(0).tolist(), strict=True))
    predictor = visgraft.load(model, trust_code=True, device="cpu")
    assert found == pytest.approx(dict(predictor.predict(photo, top_k=3)[0].top), abs=2e-3)
    assert (
        np.abs(predictor._objective.framing.pipeline()([np.array(Image.open(photo))])[0].numpy() - image).max() < 0.05
    )


@pytest.mark.parametrize(
    "change",
    [
        {"crop_mode": "border", "crop_fraction": 1.0},
        {"crop_mode": "border", "crop_fraction": 1.15},
        {"crop_fraction": 1.15},
        {"crop_fraction": 0.77, "crop_rounding": "floor"},
        {"crop_mode": "squash", "crop_fraction": 1.0, "size": (12, 36), "interpolation": "nearest"},
    ],
)
def test_the_metadata_describes_each_framing(photo, change):
    spec = ModelSpec(model="any", classes=CLASSES, preprocessing=replace(CENTER, **change))
    framing = Framing(spec.preprocessing)
    metadata, _ = describe(spec, framing, ExportGraph(Tiny(), ("logits",), ""))
    documented = documented_prepare()(photo, json.loads(metadata["preprocessing"]))
    assert np.abs(framing.pipeline()([np.array(Image.open(photo))])[0].numpy() - documented).max() < 0.05


def test_the_command_is_quiet_and_writes_what_version_1_promised(tmp_path):
    job = run(command("export", saved(tmp_path), "--out", tmp_path / "m.onnx", "--trust-code"))
    assert (job.returncode, job.stderr) == (0, "Exporting training_support:tiny.\n")
    assert "(batch, 3, 24, 24)" in job.stdout and job.stdout.count("\n") == 1

    (new, metadata), (old, promised) = opened(tmp_path / "m.onnx"), opened(FIXTURE)
    del promised["visgraft_version"]
    assert json.loads(promised.pop("preprocessing")).items() <= json.loads(metadata["preprocessing"]).items()
    assert promised.items() <= metadata.items()
    feed = {"images": np.ones((1, 3, 24, 24), np.float32)}
    assert new.run(["logits"], feed)[0].shape == old.run(["logits"], feed)[0].shape == (1, 3)


def test_a_detector_takes_any_batch_and_size(tmp_path, photo):
    pytest.importorskip("transformers")
    backbone = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    options = {
        "backbone_config": backbone | {"out_features": ["stage1"]}, "num_classes": 3, "num_queries": 4, "d_model": 8,
        "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8,
        "encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.5,
    }  # fmt: skip
    torch.manual_seed(0)
    module = construct("transformers/detr", options).eval()
    framing = Preprocessing(size=(48, 64), crop_mode="bounded", crop_fraction=1.0)
    spec = ModelSpec(model="transformers/detr", options=options, task="detect", classes=CLASSES, preprocessing=framing)
    save_model(module, spec, tmp_path / "model.safetensors")
    assert export_onnx(tmp_path, tmp_path / "m.onnx").shape == ("batch", 3, "height", "width")

    session, metadata = opened(tmp_path / "m.onnx")
    image = documented_prepare()(photo, json.loads(metadata["preprocessing"]))
    ours = visgraft.load(tmp_path, device="cpu")._objective.framing.pipeline()([np.array(Image.open(photo))])
    assert metadata["task"] == "detect" and np.abs(ours[0].numpy() - image).max() < 0.05
    for images in (torch.tensor(image[None]), torch.randn(4, 3, 33, 70)):
        found = session.run(["scores", "boxes"], {"images": images.numpy()})
        torch.testing.assert_close(list(map(torch.tensor, found)), module(images), atol=1e-4, rtol=0)

    for size in (None, 40):
        ours, theirs = (visgraft.load(each, device="cpu", image_size=size) for each in (tmp_path, tmp_path / "m.onnx"))
        assert theirs.spec == ours.spec and theirs.module.has_no_object_class
        assert theirs.rows(photo, threshold=0) == [
            pytest.approx(row, abs=0.02) for row in ours.rows(photo, threshold=0)
        ]
        np.testing.assert_allclose(theirs.embed(photo), ours.embed(photo), atol=1e-4)


class Unexportable(nn.Module):
    def forward(self, images):
        return torch.linalg.eigvals(images[:, :, :3, 0].expand(-1, 3, 3)).abs()


@pytest.mark.parametrize("fault", ["differ from the model's", "not finite", "eig"])
def test_a_file_that_fails_its_check_replaces_nothing(tmp_path, monkeypatch, capfd, fault):
    model = saved(tmp_path, change=lambda model: fault == "not finite" and model.fc.bias.fill_(torch.nan))
    convert = export._convert
    stand_in = {"differ from the model's": Tiny().eval(), "eig": Unexportable()}.get(fault)
    monkeypatch.setattr(
        export, "_convert", lambda graph, *rest: convert(replace(graph, module=stand_in or graph.module), *rest)
    )
    (tmp_path / "m.onnx").write_bytes(b"the last good one")
    with pytest.raises(visgraft.VisgraftError, match=fault):
        export_onnx(model, tmp_path / "m.onnx", trust_code=True, overwrite=True)
    assert (tmp_path / "m.onnx").read_bytes() == b"the last good one" and len(list(tmp_path.iterdir())) == 2
    assert capfd.readouterr().out == ""


def test_mistakes_are_named_before_the_slow_part(tmp_path, monkeypatch):
    model = saved(tmp_path)
    monkeypatch.setattr(export, "_convert", None)
    with pytest.raises(visgraft.VisgraftError, match=r"ends in \.onnx"):
        export_onnx(model, model, trust_code=True)
    with pytest.raises(visgraft.VisgraftError, match="--trust-code"):
        export_onnx(model, tmp_path / "m.onnx")
    with pytest.raises(visgraft.VisgraftError, match="cannot write"):
        export_onnx(model, model / "m.onnx", trust_code=True)
    monkeypatch.setattr(export, "LARGEST_FILE", 100)
    with pytest.raises(visgraft.VisgraftError, match="smaller model"):
        export_onnx(model, tmp_path / "m.onnx", trust_code=True)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(visgraft.VisgraftError, match=r'pip install "visgraft\[onnx\]"'):
        export_onnx(model, tmp_path / "m.onnx", trust_code=True)
