"""Each type of detector under half precision and in deterministic mode."""

import copy

import pytest
import torch
from detection_support import SETTINGS, draw_scenes, publish, train
from training_support import lines_of

import visgraft
from visgraft.models.build import graft_detector
from visgraft.models.detector_numerics import _Repeatable
from visgraft.models.first_release import as_first_release

SAMPLING = ("deformable_detr", "rt_detr", "rt_detr_v2", "d_fine")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return draw_scenes(tmp_path_factory.mktemp("scenes") / "data", 2)


def under_bf16(module, monkeypatch):
    """The share of the boxes' numbers that bf16 could hold, and the types in which they are matched."""
    types, distances = set(), torch.cdist
    monkeypatch.setattr(torch, "cdist", lambda boxes, *more, p: types.add(boxes.dtype) or distances(boxes, *more, p=p))
    outputs = []
    module.model.register_forward_hook(lambda _, __, output: outputs.append(output.pred_boxes))
    target = {"boxes": torch.tensor([[5.0, 10, 35, 30]]), "labels": torch.tensor([0])}
    with torch.autocast("cpu", torch.bfloat16):
        loss = module.train()(torch.randn(2, 3, 64, 64), None, [target] * 2)[2].sum()
    loss.backward()
    assert loss.isfinite()
    return (outputs[0].bfloat16() == outputs[0]).float().mean(), types


@pytest.mark.parametrize("kind", SETTINGS)
def test_boxes_stay_in_float32_under_autocast(tmp_path, monkeypatch, kind):
    publish(tmp_path, kind)
    module, lowered = copy.deepcopy(graft_detector(tmp_path, classes=["a"]).module), []
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, out, name=name: lowered.extend([name] * (out.itemsize == 2)))
    coarse, types = under_bf16(module, monkeypatch)
    assert coarse < 0.5 and types == {torch.float32}
    assert lowered and not [name for name in lowered if "box" in name]


def test_a_run_of_the_first_release_keeps_its_arithmetic(tmp_path, monkeypatch):
    publish(tmp_path)
    with as_first_release(True):
        module = graft_detector(tmp_path, classes=["a"]).module
    assert under_bf16(module, monkeypatch) == (1, {torch.bfloat16})


@pytest.mark.parametrize("kind", SETTINGS)
def test_deterministic_training_on_cuda_works_or_is_refused_at_once(scenes, tmp_path, pretend_device, kind):
    publish(tmp_path / "model", kind)
    options = ["epochs=1", "device=cuda", "model.freeze=[]", "image_size=96", "deterministic=true"]
    if kind in SAMPLING:
        with pytest.raises(visgraft.VisgraftError, match=f"{kind} cannot train with deterministic=true on CUDA"):
            train(scenes, tmp_path / "model", tmp_path / "run", *options)
        assert not (tmp_path / "run").exists()
    else:
        assert 0 < lines_of(train(scenes, tmp_path / "model", tmp_path / "run", *options).folder)[0]["loss"] < 100


def test_repeatable_kernels_give_the_same_loss_and_gradients(tmp_path):
    publish(tmp_path, "yolos")
    module, images = graft_detector(tmp_path, classes=["a", "b"]).module, torch.randn(2, 3, 48, 80)
    targets = [{"boxes": torch.tensor([[5.0, 10, 35, 30]]), "labels": torch.tensor([label])} for label in (0, 1)]
    plain = module(images, None, targets)[2].sum()
    with _Repeatable():
        repeatable = module(images, None, targets)[2].sum()
    table = module.model.vit.embeddings.position_embeddings
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, table)) for loss in (plain, repeatable)))
