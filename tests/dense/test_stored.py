"""Model files of our dense heads must give what they gave when they were stored."""

import pytest
import torch
from dense_support import ripple, write_stored_model

import visgraft


def sampled_outputs(path):
    predictor = visgraft.load(path, device="cpu")
    with torch.no_grad():
        outputs = predictor.module(torch.from_numpy(ripple((1, 3, *predictor.spec.preprocessing.size))))
    if isinstance(outputs, torch.Tensor):
        return outputs.flatten()[::37].tolist()
    return torch.cat(outputs, dim=2)[0, :3].flatten().tolist()


@pytest.mark.parametrize("kind", ["detect", "tiles", "segment"])
def test_a_stored_model_gives_the_same_outputs(kind, tmp_path):
    expected = write_stored_model(kind, tmp_path / "model.safetensors")
    assert sampled_outputs(tmp_path / "model.safetensors") == pytest.approx(expected, abs=1e-3)
