"""What each recipe chooses, and which settings a run records as the user's own."""

import pytest
import timm
import torch
from pin_support import DETECTOR, FIXTURES, pairs, pixels, pretend_cuda, record_of, samples_with_boxes

DETECTOR_WEIGHTS = str(FIXTURES / "stopped_v1" / "detector.safetensors")
NEW = ("framing", "stages")
# Each pin holds the settings that differ from these. A setting that was added since is not compared.
USUAL = {
    "preset": "default", "epochs": None, "batch_size": 32, "image_size": None, "early_size": None, "early_epochs": 0,
    "seed": 3, "drop_last": False, "final_model": "best", "validate_every": 1, "workers": None, "device": "cpu",
    "precision": "auto", "deterministic": False, "compile": False, "tensorboard": False,
    "data.val": None, "data.val_fraction": 0.2, "data.on_error": "raise", "data.cache": "auto", "data.cache_gib": None,
    "data.offload": False, "data.path_column": None, "data.label_column": None, "data.split_column": None,
    "model.name": None, "model.options": {}, "model.pretrained": True, "model.weights": None,
    "model.weights_ema": False, "model.checksum": None, "model.rename": {}, "model.skip": [],
    "model.keep_classes": None, "model.fit_head": True, "model.batchnorm": "hold", "model.freeze": [],
    "model.freeze_stages": None, "model.unfreeze": [],
    "augment": [{"name": "RandomResizedCrop", "scale": [0.35, 1.0]}, {"name": "HorizontalFlip"}],
    "optim.name": "adamw", "optim.options": {}, "optim.lr": None, "optim.lr_scales": {}, "optim.weight_decay": 0.05,
    "optim.warmup": 0.1, "optim.accumulate": 1, "optim.clip": None, "optim.ema": None, "optim.layer_decay": 1.0,
    "optim.class_weights": "none", "optim.label_smoothing": 0.1,
    "checkpoint.every_steps": None, "checkpoint.every_seconds": None, "checkpoint.keep": 3,
}  # fmt: skip


def resnet_weights():
    """No generator draws them, so their size, which sets the learning rate, is the same everywhere."""
    tensors = timm.create_model("test_resnet").state_dict()
    for tensor in tensors.values():
        if tensor.ndim > 1:
            tensor.copy_((torch.arange(tensor.numel()) % 17 - 8).view_as(tensor) / 128)
    return tensors | {"fc.bias": torch.arange(1000) / 1024}


def resnet(*overrides, data=None):
    return lambda: (data or pairs(45), overrides, {"model": "test_resnet", "weights": resnet_weights()})


def detector(*overrides, weights=DETECTOR_WEIGHTS):
    return lambda: (samples_with_boxes(10), overrides, {"config": {"model": DETECTOR}, "weights": weights})


def default_model(data, *overrides):
    return lambda: (data, overrides, {})


CASES = {
    "a few images": resnet(),
    "enough steps for higher rates": resnet(data=pairs(330)),
    "unbalanced": resnet(data=[(pixels(number), int(number < 5)) for number in range(45)]),
    "probe": resnet("preset=probe"),
    "full": resnet("preset=full"),
    "sgd": resnet("optim.name=sgd"),
    "kept classes": resnet("model.keep_classes=[5, 6, 7]"),
    "own choices": resnet("epochs=30", "batch_size=4", "image_size=64", "optim.lr=0.01", "model.freeze=layer1"),
    "nulls": resnet("epochs=null", "early_size=null", "model.freeze_stages=null", "optim.clip=null", "optim.ema=null"),
    "defaults spelt out": resnet("validate_every=1", "optim.warmup=0.1", "optim.layer_decay=1", "optim.lr_scales={}"),
    "from scratch": default_model(pairs(45), "model.pretrained=false", "image_size=32"),
    "the demo": default_model("demo", "model.pretrained=false", "model.name=test_resnet"),
    "detector": detector(),
    "detector with sgd": detector("optim.name=sgd", "image_size=32"),
    "detector from scratch": detector("image_size=32", weights=False),
    "detector with own choices": detector("image_size=32", "model.freeze=[]", "optim.clip=null", "validate_every=1"),
}
FROM_THE_HUB = {
    "default classifier": default_model(pairs(45)),
    "default detector": default_model(samples_with_boxes(10), "image_size=64"),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.hub) for name in FROM_THE_HUB)])
def test_settings(tmp_path, monkeypatch, pinned, name, device):
    data, overrides, arguments = (CASES | FROM_THE_HUB)[name]()
    if device == "cuda":
        pretend_cuda(monkeypatch)
    # The release cropped and had one schedule, which are now choices.
    overrides += () if "detector" in name else ("framing=crop", "stages=null")
    # It also flipped any images, even ramps like these, which all rise to the right.
    monkeypatch.setattr("visgraft.training.flips.allows_a_flip", lambda *_: True)
    # And its detector was DETR, whatever the objects.
    monkeypatch.setattr("visgraft.tasks.detect.recipe.finds_the_boxes", lambda *_: True)
    overrides += ("stages=null",) if name == "default detector" else ()
    record = record_of(data, tmp_path, *overrides, seed=3, device="cpu", **arguments)
    settings = {}
    for key, usual in USUAL.items():
        section, _, field = key.rpartition(".")
        value = record["settings"].get(section, record["settings"])[field]
        if value != usual:
            settings[key] = "as given" if value in (DETECTOR["options"], DETECTOR_WEIGHTS) else value
    found = {"settings": settings, "given": [each for each in record["given"] if each not in NEW]}
    if record["settings"]["model"]["pretrained"]:
        found |= {part: record["fingerprints"][part][:23] for part in ("weights", "normalisation")}
    assert found == pinned(found)
