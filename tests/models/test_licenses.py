import json
from dataclasses import replace

import pytest
import timm
from pin_support import command_line
from safetensors.torch import save_file
from training_support import tiny, train, train_until

import visgraft
from visgraft.models import graft_model, read_model
from visgraft.models.convert import convert_weights
from visgraft.models.licenses import is_permissive
from visgraft.weights.sources import locate

TINY, STRICT = "training_support:tiny", "cc-by-nc-4.0"


def publish(folder, card=None, module=None):
    folder.mkdir()
    save_file((module or tiny()).state_dict(), folder / "model.safetensors")
    if card is not None:
        (folder / "README.md").write_bytes(card.encode())
    return folder


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\ntags:\n- a\nlicense: mit\nlibrary_name: timm\n---\nlicense: other\n", "mit"),
        ("\ufeff---\r\nlicense: 'cc-by-nc-4.0' # so far\r\n---\r\n", STRICT),
        ("---\nlicense: other\nlicense_name: dinov3-license\nlicense_link: LICENSE\n---\n", "dinov3-license"),
        ("---\nlicense:\n- mit\n- cc-by-nc-4.0\n---\n", STRICT),
        ("---\ntitle: a: {b\nlicense: gpl-3.0\n---\n", "gpl-3.0"),
        ("---\nlicense: [\n---\n", None),
        ("---\nlicense:\n---\n", None),
        ("# Notes\nlicense: mit\n", None),
        (None, None),
    ],
)
def test_a_card_states_the_licence(tmp_path, card, expected):
    assert graft_model(TINY, weights=publish(tmp_path / "net", card), num_classes=3).license == expected


def test_only_licences_that_ask_for_credit_alone_are_permissive():
    assert all(map(is_permissive, ["apache-2.0", "Apache License 2.0", "MIT", "bsd-3-clause", "cc-by-4.0", "cc0-1.0"]))
    others = [STRICT, "cc-by-sa-4.0", "cc-by-nd-4.0", "agpl-3.0", "openrail", "other", "unknown", "mit-non-commercial"]
    assert not any(map(is_permissive, others))


def test_timms_licence_is_that_of_its_own_weights_alone(tmp_path, monkeypatch, caplog):
    folder = publish(tmp_path / "net", "---\nlicense: mit\n---\n", timm.create_model("convnextv2_atto"))
    monkeypatch.setattr("visgraft.weights.read.locate", lambda _: locate(folder))
    graft = graft_model("convnextv2_atto", num_classes=2, image_size=32)
    assert graft.license == timm.get_pretrained_cfg("convnextv2_atto").license == STRICT
    assert graft_model("convnextv2_atto", weights=False, num_classes=2).license is None
    visgraft.build_model("convnextv2_atto", weights=folder)
    assert "licence" not in caplog.text
    visgraft.build_model("convnextv2_atto")
    assert f"the licence {STRICT!r}" in caplog.text


def test_a_folder_that_timm_saved_states_its_licence(tmp_path):
    module = timm.create_model("test_resnet")
    module.pretrained_cfg = replace(timm.get_pretrained_cfg("test_resnet"), license=STRICT).to_dict()
    timm.models._hub.save_for_hf(module, tmp_path, safe_serialization=True)
    assert read_model(tmp_path)[1].license == graft_model(tmp_path, num_classes=2).license == STRICT


def test_the_licence_reaches_the_run_its_model_and_all_that_is_made_of_it(tmp_path, photos, caplog):
    onnx = pytest.importorskip("onnx")
    weights, run = publish(tmp_path / "net", f"---\nlicense: {STRICT}\n---\n"), tmp_path / "run"
    arguments = (photos, run, "model.pretrained=true", "checkpoint.every_steps=1")
    train_until(2, *arguments, weights=weights)
    assert caplog.text.count(f"the licence {STRICT!r}") == 1
    (weights / "README.md").unlink()
    train(*arguments, weights=weights)
    assert json.loads((run / "run.json").read_text())["license"] == STRICT
    assert graft_model(run, num_classes=2, trust_code=True).license == STRICT
    convert_weights(run, TINY, tmp_path / "converted.safetensors")
    assert read_model(tmp_path / "converted.safetensors", trust_code=True)[1].license == STRICT
    caplog.clear()
    command_line("export", run, "--out", tmp_path / "m.onnx", "--trust-code")
    assert {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}["license"] == STRICT
    assert caplog.text.count(f"the licence {STRICT!r}") == 1
