import json

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

from visgraft import WeightsError, read_weights

TENSORS = {"a.weight": torch.ones(2, 2), "b.weight": torch.zeros(3)}


@pytest.fixture
def sharded(tmp_path):
    homes = {name: f"model-{number}.safetensors" for number, name in enumerate(TENSORS)}
    for name, shard in homes.items():
        save_file({name: TENSORS[name]}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return tmp_path


def test_shards_by_folder_and_by_index(sharded):
    for source in (sharded, sharded / "model.safetensors.index.json"):
        torch.testing.assert_close(read_weights(source), TENSORS)


def test_a_missing_shard_is_named(sharded):
    (sharded / "model-1.safetensors").unlink()
    with pytest.raises(WeightsError, match=r"model-1\.safetensors: No such file"):
        read_weights(sharded)


@pytest.mark.parametrize(
    ("homes", "cause"),
    [
        ({"a.weight": "../x.safetensors"}, "outside its folder"),
        ({"c": "model-0.safetensors"}, "lack c"),
        ([], "no weight_map"),
    ],
)
def test_a_wrong_index_is_refused(sharded, homes, cause):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(WeightsError, match=cause):
        read_weights(sharded)


def test_a_folder_must_leave_no_doubt(tmp_path):
    with pytest.raises(WeightsError, match=r"no model\.safetensors"):
        read_weights(tmp_path)
    torch.save(TENSORS, tmp_path / "best.pth")
    (tmp_path / "best.onnx").touch()
    torch.testing.assert_close(read_weights(tmp_path), TENSORS)
    torch.save(TENSORS, tmp_path / "last.pth")
    with pytest.raises(WeightsError, match=r"best\.pth, last\.pth"):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("bset.pth", r"Did you mean best\.pth"),
        ("microsoft/resnet-50", "write hf:microsoft/resnet-50"),
        ("", "no such file"),
        ("hf:resnet", "not a Hub id"),
        (torch.nn.Linear(1, 1), r"state_dict\(\)"),
        ({"epoch": 3}, "no named tensors"),
    ],
)
def test_a_wrong_source_gets_a_hint(tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    torch.save(TENSORS, "best.pth")
    with pytest.raises(WeightsError, match=cause):
        read_weights(source)


def test_a_local_file_is_held_to_its_checksum(tmp_path):
    save_file(TENSORS, tmp_path / "a")
    with pytest.raises(WeightsError, match="fails its checksum"):
        read_weights(tmp_path / "a", checksum="00000000")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


def test_without_a_network_the_hubs_cache_serves(offline, tmp_path):
    with pytest.raises(WeightsError, match=r"cannot download hf:org/net.*local copy"):
        read_weights("hf:org/net")
    snapshot = tmp_path / "models--org--net/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    save_file(TENSORS, snapshot / "model.safetensors")
    (tmp_path / "models--org--net/refs").mkdir()
    (tmp_path / "models--org--net/refs/main").write_text("a" * 40)
    torch.testing.assert_close(read_weights("hf:org/net"), TENSORS)


@pytest.mark.hub
def test_a_hub_id_with_a_revision_and_a_file():
    tensors = read_weights("hf:timm/resnet18.a1_in1k@main/model.safetensors")
    assert tensors["fc.weight"].shape == (1000, 512)
    with pytest.raises(WeightsError, match=r"Did you mean model\.safetensors"):
        read_weights("hf:timm/resnet18.a1_in1k/model.safetensor")
