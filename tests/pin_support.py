"""What the pins share. They use only public names, the command line and stored files."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import visgraft

FIXTURES = Path(__file__).parent / "fixtures"

_BACKBONE = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
DETECTOR = {
    "name": "transformers/detr",
    "options": {
        "backbone_config": _BACKBONE | {"out_features": ["stage1"]}, "num_queries": 4, "d_model": 8,
        "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8,
        "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    },
}  # fmt: skip


class _Begun(BaseException):
    pass


def record_of(data, out, *overrides, **arguments):
    """The `run.json` of a new run, which is left before it trains."""

    def leave(*_, **__):
        raise _Begun

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Begun):
        patch.setattr(visgraft.Run, "resume", leave)
        visgraft.train(data, out=out, overrides=overrides, **arguments)
    return json.loads((out / "run.json").read_text())


class _CalledCuda(str):
    """To torch this is the CPU, and to a recipe, which asks for its type, a GPU."""

    type, index = "cuda", 0


def pretend_cuda(monkeypatch):
    """From here on, runs choose their settings as on a GPU. They cannot train."""
    device = property(lambda _: _CalledCuda("cpu"), lambda *_: None)
    monkeypatch.setattr(type(visgraft.setup(0, "cpu")), "device", device, raising=False)


def command_line(*words):
    """Run `visgraft WORDS` in this process."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["visgraft", *map(str, words)])
        runpy.run_module("visgraft", run_name="__main__")
    assert not ended.value.code


def pixels(number, height=20, width=24):
    """An image from whole-number arithmetic alone. `number % 3` is its brightest channel."""
    ramp = np.arange(height * width * 3).reshape(height, width, 3)
    return (ramp * (number + 1) % 97 + 120 * (np.arange(3) == number % 3)).astype(np.uint8)


def pairs(count):
    return [(pixels(number), number % 3) for number in range(count)]


def samples_with_boxes(count):
    """Each has a bright rectangle, whose class is 0 or 1."""
    samples = []
    for number in range(count):
        image = pixels(number, 32, 32 + 8 * (number % 3))
        left, top = 2 + number % 5, 3 + number % 4
        image[top : top + 20, left : left + 22] = 250
        boxes = np.array([[left, top, left + 22, top + 20]], np.float32)
        samples.append(visgraft.Sample(f"scene {number}", image, boxes=boxes, box_labels=np.array([number % 2])))
    return samples
