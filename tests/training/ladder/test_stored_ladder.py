"""A ladder's run folder of version 2, stopped while it tunes the last blocks, and a model file with a pooled head."""

import json
import shutil

import numpy as np
import pytest
import torch
from pin_support import FIXTURES, pixels
from training_support import lines_of, weights_of

import visgraft

STORED = FIXTURES / "run_v2" / "ladder"
OPTIONS = {"depth": 4, "embed_dim": 4, "num_heads": 1, "mlp_ratio": 1, "patch_size": 4}


def train(out):
    """The starting weights are gone, as they may be."""
    pairs = [(np.roll(pixels(number % 9), number // 9, axis=number % 2), "abc"[number % 3]) for number in range(120)]
    settings = {
        "stages": ["head", "last_blocks"], "epochs": 2, "image_size": 8, "seed": 0, "precision": "fp32",
        "device": "cpu", "workers": 0, "checkpoint": {"every_steps": 2, "keep": 1},
        "model": {"name": "test_vit", "options": OPTIONS, "weights": "ladder-start.safetensors", "check": False},
    }  # fmt: skip
    return visgraft.train(pairs, config=settings, out=out)


def test_a_stopped_ladder_ends_as_it_would_have(tmp_path, caplog):
    folder = train(shutil.copytree(STORED / "stopped", tmp_path / "run")).folder
    assert "Continuing from step 2, after the head" in caplog.text
    torch.testing.assert_close(weights_of(folder), weights_of(STORED), atol=1e-3, rtol=1e-4)
    tuned = lines_of(folder)[-2]
    assert (tuned["stage"], tuned["step"], tuned["held_out_loss"]) == ("last_blocks", 6, pytest.approx(0.443, abs=2e-3))


def test_a_pooled_head_gives_what_it_gave():
    predictor = visgraft.load(STORED, device="cpu")
    assert predictor.spec.options["pooled_stages"] == [0, 1, 2, 3]
    (result,) = predictor.predict(pixels(40))
    label, confidence = json.loads((STORED / "prediction.json").read_text())
    assert (result.label, result.confidence) == (label, pytest.approx(confidence, rel=1e-3))
