"""Exported folders, opened by timm and transformers alone."""

import json
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
import yaml
from dense_support import write_stored_model
from detection_support import publish
from ladder_support import Job, draw, save_weights, steered
from PIL import Image
from training_support import command, run

import visgraft
from visgraft.core.errors import ConfigError, ModelError, WriteError
from visgraft.inference.export_folder import export_folder
from visgraft.models.build import graft_model
from visgraft.models.file import save_model
from visgraft.models.output_scale import OutputScale
from visgraft.models.spec import ModelSpec, Preprocessing

VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 8, "patch_size": 8}
MODELS = {"test_vit": {"depth": 2, "patch_size": 8}, "test_resnet": {}, "transformers/vit": VIT}
WHOLE = Preprocessing((32, 64), 1.0, "squash", "bicubic", (0.3, 0.4, 0.5), (0.2, 0.25, 0.3))
CLASSES = ["b\N{LATIN SMALL LETTER A WITH DIAERESIS}r", "``` <b>", "2"]


@pytest.fixture(scope="module")
def photo():
    noise = np.random.default_rng(1).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(noise).resize((208, 160), Image.Resampling.BICUBIC)


def stored(folder, name, preprocessing=WHOLE, **fields):
    torch.manual_seed(0)
    graft = graft_model(name, weights=False, num_classes=3, image_size=preprocessing.size, options=MODELS.get(name))
    with torch.no_grad():
        for parameter in graft.module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    spec = ModelSpec(model=graft.name, options=graft.options, classes=CLASSES, preprocessing=preprocessing, **fields)
    save_model(graft.module, spec, folder / "stored.safetensors")
    return folder / "stored.safetensors"


@pytest.mark.parametrize("preprocessing", [WHOLE, Preprocessing((32, 32), 0.8)], ids=["whole", "crop"])
@pytest.mark.parametrize("name", MODELS)
def test_the_pipeline_gives_our_probabilities(name, preprocessing, photo, tmp_path):
    model = stored(tmp_path, name, preprocessing)
    assert export_folder(model, tmp_path / "out", "transformers") < 1e-5
    found = {
        each["label"]: each["score"]
        for each in transformers.pipeline("image-classification", str(tmp_path / "out"))(photo)
    }
    assert [found[name] for name in CLASSES] == pytest.approx(visgraft.load(model).probabilities(photo)[0], abs=2e-3)


@pytest.mark.parametrize("name", ["test_vit", "transformers/vit"])
def test_the_pipeline_gives_tags_and_values_in_their_units(name, photo, tmp_path):
    scale = OutputScale((5e5, -3.0, 0.0), (1e5, 0.5, 1.0), (False,) * 3)
    for fields in ({"task": "multilabel", "thresholds": (0.2, 0.5, 0.7)}, {"task": "regress", "output_scale": scale}):
        export_folder(model := stored(tmp_path, name, **fields), tmp_path / "out", "transformers")
        (ours,) = visgraft.load(model).rows(photo)
        theirs = transformers.pipeline("image-classification", str(tmp_path / "out"))(photo)
        assert all(each["score"] == pytest.approx(ours[each["label"]], rel=2e-3, abs=2e-3) for each in theirs)


@pytest.mark.parametrize("name", ["test_resnet", "transformers/vit"])
def test_the_pipeline_gives_calibrated_confidences(name, photo, tmp_path):
    plain = visgraft.load(stored(tmp_path, name)).probabilities(photo)[0]
    model = stored(tmp_path, name, output_scale=OutputScale((0.0,) * 3, (6.0,) * 3, (False,) * 3))
    export_folder(model, tmp_path / "out", "transformers")
    found = transformers.pipeline("image-classification", str(tmp_path / "out"))(photo)
    assert [each["score"] for each in found][::-1] == pytest.approx(np.sort(plain**6 / (plain**6).sum()), abs=5e-3)


@pytest.mark.parametrize("kind", ["detr", "yolos", "rt_detr"])
def test_the_pipeline_gives_a_detectors_boxes(kind, photo, tmp_path):
    publish(tmp_path / "source", kind)
    export_folder(tmp_path / "source", tmp_path / "out", "transformers")
    ours = visgraft.load(tmp_path / "source").predict(photo, threshold=0)[0].boxes[0]
    theirs = transformers.pipeline("object-detection", str(tmp_path / "out"))(photo, threshold=0)
    best = max(theirs, key=lambda each: each["score"])
    assert (best["label"], best["score"]) == (ours.label, pytest.approx(ours.confidence, abs=2e-3))


_WITHOUT_US = """
import json, re, sys
sys.modules["visgraft"] = None
from PIL import Image
image, folder = Image.open(sys.argv[2]), sys.argv[1]
exec(re.search("```python(.*?)```", open(folder + "/README.md").read(), re.S)[1].replace("PATH", folder))
print(json.dumps(dict(zip(names, scores.softmax(1)[0].tolist()))))
"""


def test_a_runs_card_has_its_figures_and_code_that_works_without_visgraft(tmp_path):
    job = Job(draw(tmp_path / "data", noise=0.5), save_weights(tmp_path / "start.safetensors"))
    result = job.but("stages=[head]", "model.own_head=true").train(tmp_path / "run")
    assert run(command("export", result.folder, "--format", "timm", "--out", tmp_path / "out")).returncode == 0
    card, image = (tmp_path / "out" / "README.md").read_text(), tmp_path / "data" / "3.png"
    assert f"accuracy: {result.metrics['accuracy']:.3f}" in card and str(tmp_path) not in card
    found = json.loads(run([sys.executable, "-c", _WITHOUT_US, tmp_path / "out", image]).stdout)
    assert found == pytest.approx(dict(visgraft.load(result.folder).predict(image, top_k=3)[0].top), abs=5e-3)
    with pytest.raises(ConfigError, match="no run's"):
        export_folder(result.folder, result.folder, "timm", overwrite=True)


def test_the_card_keeps_the_licence_and_names_as_text(tmp_path):
    export_folder(stored(tmp_path, "test_resnet", license="cc-by-nc-4.0"), tmp_path / "out", "timm")
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert yaml.safe_load(card.split("---")[1])["license"] == "cc-by-nc-4.0"
    assert "````text\n" + "\n".join(CLASSES) + "\n````" in card
    assert timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).pretrained_cfg["label_names"] == CLASSES


def test_an_edited_card_is_kept_and_no_file_of_an_earlier_export_lingers(tmp_path):
    export_folder(stored(tmp_path, "transformers/vit"), tmp_path / "out", "transformers")
    export_folder(stored(tmp_path, "test_vit"), tmp_path / "out", "transformers")
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    (tmp_path / "out" / "README.md").write_text("mine")
    with pytest.raises(WriteError, match="your own work"):
        export_folder(tmp_path / "stored.safetensors", tmp_path / "out", "timm")


def _pooled(folder):
    with steered(pools=True):
        return (
            Job(draw(folder / "data"), save_weights(folder / "w.safetensors"))
            .but("stages=[head]")
            .train(folder / "run")
            .folder
        )


def _dense(folder):
    write_stored_model("detect", folder / "dense.safetensors")
    return folder / "dense.safetensors"


LOGARITHM = {"task": "regress", "output_scale": OutputScale((0.0,) * 3, (1.0,) * 3, (True,) * 3)}


@pytest.mark.parametrize(
    ("make", "library", "words"),
    [
        (lambda folder: stored(folder, "transformers/vit"), "timm", "--format transformers takes it"),
        (lambda folder: stored(folder, "torchvision.models:shufflenet_v2_x0_5"), "transformers", "has no torchvision"),
        (lambda folder: stored(folder, "test_vit", **LOGARITHM), "timm", "logarithm"),
        (_dense, "transformers", "visgraft's own"),
        (_pooled, "timm", "model.own_head=true"),
    ],
)
def test_what_a_library_cannot_express_is_said_with_the_way_out(make, library, words, tmp_path):
    with pytest.raises(ModelError, match=f"{words}.*--out model.onnx"):
        export_folder(make(tmp_path), tmp_path / "out", library)
    assert not (tmp_path / "out").exists()
