"""What model files and ONNX files say about themselves. Other programs read it."""

import json
from dataclasses import replace

import pytest
from pin_support import DETECTOR, command_line, pairs, samples_with_boxes
from safetensors import safe_open

import visgraft
from visgraft.core.pixel_rules import FIRST_RULES
from visgraft.models import ModelSpec

MODELS = {
    "own": (pairs(12), {"name": "training_support:tiny", "options": {"plain": True}}),
    "timm": ([(image, ["b", 'a"', "緑"][label]) for image, label in pairs(12)], {"name": "test_resnet"}),
    "detector": (samples_with_boxes(10), DETECTOR),
}


def trained(name, folder):
    data, model = MODELS[name]
    settings = {"weights": False, "epochs": 0, "image_size": 32, "seed": 0, "device": "cpu"}
    # The release cropped, which is now a choice.
    config = {"model": model, "framing": None if name == "detector" else "crop"}
    return visgraft.train(data, config=config, out=folder, **settings).folder


@pytest.mark.parametrize("name", MODELS)
def test_a_model_file(tmp_path, pinned, name):
    with safe_open(trained(name, tmp_path) / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["visgraft"])["pixel_rules"] == {
        "levels": None,
        "ground": 255,
        "profiles": True,
        "revision": 2,
    }
    # With the pixel rules and the rounding of the release, and no more fields, the description is the release's.
    spec = ModelSpec.from_metadata(metadata, name)
    as_released = replace(spec.preprocessing, round_down_to=None)
    found = replace(
        spec,
        pixel_rules=FIRST_RULES,
        preprocessing=as_released,
        thresholds=None,
        output_scale=None,
        familiar=None,
        risks=None,
        trained_on=None,
    ).to_metadata()
    assert found == pinned(found)


@pytest.mark.parametrize("name", ["own", "detector"])
def test_an_onnx_file(tmp_path, pinned, name):
    onnx = pytest.importorskip("onnx")
    command_line("export", trained(name, tmp_path / "run"), "--out", tmp_path / "model.onnx", "--trust-code")
    model = onnx.load(tmp_path / "model.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata.pop("visgraft_version") == visgraft.__version__
    for added in ("threshold", "visgraft", "weights_checksum"):
        metadata.pop(added, None)
    steps = json.loads(metadata["preprocessing"])
    assert steps.pop("reduce_jpeg_to") == 512
    assert [steps.pop(added) for added in ("levels", "color_profiles", "ground", "second_ground")] == [
        None,
        True,
        255,
        0,
    ]
    assert steps.pop("round_down_to", None) == (1 if name == "detector" else None)
    metadata["preprocessing"] = json.dumps(steps)
    found = {
        "metadata": metadata,
        "opset": model.opset_import[0].version,
        "inputs": {
            each.name: [axis.dim_param or axis.dim_value for axis in each.type.tensor_type.shape.dim]
            for each in model.graph.input
        },
        "outputs": [each.name for each in model.graph.output],
    }
    assert found == pinned(found)
