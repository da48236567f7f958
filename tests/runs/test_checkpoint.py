import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from visgraft import Run
from visgraft.core.errors import RunError
from visgraft.runs import checkpoint
from visgraft.runs.checkpoint import DamagedCheckpointError, verify_checkpoint, write_checkpoint


@pytest.fixture
def path(tmp_path):
    write_checkpoint(tmp_path / "file", {"model": {"weight": torch.arange(3.0)}}, {"step": 7})
    return tmp_path / "file"


def test_it_is_plain_safetensors_with_the_documented_checksum(path):
    with safe_open(path, "pt") as file:
        assert file.get_tensor("model.weight").tolist() == [0, 1, 2]
        stated = file.metadata()["crc32"]
    blank = path.read_bytes().replace(f'"crc32":"{stated}"'.encode(), b'"crc32":"00000000"')
    assert zlib.crc32(blank) == int(stated, 16)
    assert verify_checkpoint(path) == {"step": 7}


def test_every_flipped_bit_and_every_cut_is_noticed(path):
    whole = path.read_bytes()
    for index in range(len(whole)):
        flips = [whole[:index] + bytes([whole[index] ^ 1 << bit]) + whole[index + 1 :] for bit in (1, index % 8)]
        for content in (*flips, whole[:index]):
            path.write_bytes(content)
            with pytest.raises(DamagedCheckpointError):
                verify_checkpoint(path)


def test_a_newer_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, Run(tmp_path) as run:
        run.save(1)
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        run.save(2)
    with pytest.raises(RunError, match=r"format 2.*Upgrade visgraft"), Run(tmp_path) as run:
        run.resume()
    assert len(list(tmp_path.glob("checkpoints/*.safetensors"))) == 2


def test_a_run_of_format_1_continues(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "checkpoint_v1", tmp_path / "run")
    model, progress = torch.nn.Linear(2, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with Run(folder) as run:
        assert run.resume(model=model, optimizer=optimizer, progress=progress) == 1
    assert model.weight.tolist() == [[0.5, 1.5]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 1]]
    assert progress == {"best": -math.inf, "sizes": (1, 2), 3: np.float32(0.5)}
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(5)))
    assert (folder / "metrics.jsonl").read_text() == '{"step": 1, "loss": 3.0}\n'
