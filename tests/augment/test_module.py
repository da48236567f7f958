import copy
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from visgraft import augment as A
from visgraft.augment.module import Module
from visgraft.core.errors import PipelineError

IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (4, 20, 30, 3), dtype=np.uint8))
SCALE = A.Normalize(0.5, 0.25)


def module(*ops, **options):
    return Module(A.Pipeline(ops or [A.RandomResizedCrop(8), A.ColorJitter(0.4), SCALE], "torch"), **options)


def test_each_training_call_draws_anew_and_a_state_dict_resumes_them():
    model, resumed = torch.nn.Sequential(module()), torch.nn.Sequential(module())
    first = model(IMAGES)
    state = load(save(model.state_dict()))
    model.eval()(IMAGES)
    second = model.train()(IMAGES)
    resumed.load_state_dict(state)
    assert not torch.equal(first, second)
    assert torch.equal(resumed(IMAGES), second)
    assert not list(model.buffers())


def test_seeds_and_ranks_have_their_own_draws(monkeypatch):
    first = module()(IMAGES)
    assert torch.equal(module()(IMAGES), first)
    assert not torch.equal(module(seed=1)(IMAGES), first)
    monkeypatch.setenv("RANK", "1")
    assert not torch.equal(module()(IMAGES), first)


@pytest.mark.parametrize(
    ("training", "fixed"),
    [
        ([A.RandomResizedCrop(8), A.HorizontalFlip(), A.RandAugment()], [A.CenterCrop(20), A.Resize(8)]),
        ([A.RandomResizedCrop((4, 12), interpolation="area")], [A.CenterCrop((10, 30)), A.Resize((4, 12), "area")]),
        ([A.RandomCrop(16, 4), A.CutOut(4), SCALE, A.RandomErasing(1.0), A.MixUp()], [A.CenterCrop(16), SCALE]),
        ([A.Grayscale(), A.Solarize(p=0.9), A.GaussianBlur()], [A.Grayscale()]),
        ([A.RandomChoice([[A.Equalize(), A.RandomCrop(9)], A.Resize((9, 9))])], [A.CenterCrop(9)]),
        ([A.RandomApply(A.Equalize(), 0.9), A.RandomApply(A.RandomResize([6, 10]), 1)], [A.Resize(10)]),
    ],
)
def test_eval_keeps_the_size_and_the_preprocessing(training, fixed):
    torch.testing.assert_close(module(*training).eval()(IMAGES), A.Pipeline(fixed, "torch")(IMAGES), atol=1e-3, rtol=0)


def test_a_function_needs_an_evaluation_pipeline():
    with pytest.raises(PipelineError, match="evaluation="):
        module(np.flipud)
    layer = module(np.flipud, evaluation=A.Pipeline([], "torch", layout="nhwc", dtype="uint8"))
    assert torch.equal(layer.eval()(IMAGES), IMAGES)


def test_labels_are_soft_only_in_training():
    layer, labels = module(A.MixUp(num_classes=4)), torch.arange(4)
    assert layer(IMAGES, labels)[1].shape == (4, 4)
    assert torch.equal(layer.eval()(IMAGES, labels)[1], labels)


def test_copies_go_on_from_the_same_call():
    layer = module()
    layer(IMAGES)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    expected = layer(IMAGES)
    assert all(torch.equal(each(IMAGES), expected) for each in copies)


def test_compiling_does_not_freeze_the_draws():
    compiled, plain = torch.compile(torch.nn.Sequential(module(), torch.nn.ReLU()), backend="eager"), module()
    for _ in range(3):
        assert torch.equal(compiled(IMAGES), plain(IMAGES).relu())


def test_bad_input_is_refused_and_not_counted():
    layer = module()
    with pytest.raises(PipelineError, match="NHWC"):
        layer(IMAGES.permute(0, 3, 1, 2))
    with pytest.raises(PipelineError, match="DataParallel"):
        layer._replicate_for_data_parallel()(IMAGES)
    with pytest.raises(PipelineError, match="Pipeline"):
        Module([A.HorizontalFlip()])
    assert layer.calls == 0
